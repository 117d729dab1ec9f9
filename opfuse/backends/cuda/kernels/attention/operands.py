"""Gives attention's operands the layouts that its kernels load, and chooses the masks and biases to stage."""

from dataclasses import replace

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.attention.problem import Problem
from opfuse.dialects.kernel.attention import is_per_score


def stageable(problem: Problem) -> tuple[str, ...]:
    """Returns the names of the operands that differ between the rows of a tile, the widest first. See BlockScores."""
    names = (name for name, view in problem.extras.items() if is_per_score(name) and any(view.strides[1:3]))
    return tuple(sorted(names, key=lambda name: -problem.extras[name].element.size))


def choices_to_stage(problem: Problem) -> list[tuple[str, ...]]:
    """Returns the sets of operands to try staging, from all to none. The others are read by single elements."""
    names = stageable(problem)
    return [names[:count] for count in range(len(names), -1, -1)]


def staging_bytes(problem: Problem, staged: tuple[str, ...], keys: int) -> int:
    """Returns the shared memory that one warp needs for these operands."""
    sizes = (problem.extras[name].element.size for name in staged)
    return max(sum(16 * (keys * size + max(8 * size, 16)) for size in sizes), 16)


def staged_bits(problem: Problem, staged: tuple[str, ...]) -> int:
    return sum(1 << index for index, name in enumerate(problem.extras) if name in staged)


def has_whole_chunks(view: View) -> bool:
    """Whether each row starts and ends on a 16-byte boundary, as cp.async needs."""
    return view.has_aligned_rows() and view.element.bytes_for(view.shape[3]) % ALIGNMENT == 0


def padded_copy(plan: Plan, view: View) -> View:
    """Returns a copy whose rows are contiguous and padded to whole chunks. Its broadcast rows are stored once."""
    distinct = view.unbroadcast(3)
    return plan.copy(distinct, plan.allocate_aligned_rows(distinct.shape, view.element)).broadcast(view.shape)


def with_loadable_masks(plan: Plan, problem: Problem, staged: tuple[str, ...]) -> Problem:
    """Returns the problem with a copy of each mask or bias that the tensor-core kernels cannot load as it is."""

    def can_load(name: str, view: View) -> bool:
        if name in staged:
            return has_whole_chunks(view)
        return not is_per_score(name) or view.strides[3] == 1 or view.shape[3] <= 1

    extras = {name: view if can_load(name, view) else padded_copy(plan, view) for name, view in problem.extras.items()}
    return replace(problem, extras=extras)
