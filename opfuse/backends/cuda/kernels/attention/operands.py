"""Gives attention's operands the layouts that its kernels load, and chooses the masks and biases to stage."""

import math
from dataclasses import replace

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention.problem import Problem
from opfuse.dialects.kernel.attention import QUERY

_CACHED_BYTES = 16 << 10  # of a staged input that stays in what shared memory leaves of L1
_MOST_USES = {ALIGNMENT: math.inf, 8: 12, 4: 3}  # of each element of a staged input, by the size of its copies


def _per_key(problem: Problem) -> dict[int, View]:
    """Returns the regions' inputs that are read at the point and differ between keys, by position."""
    read = ((position, problem.inputs[position]) for position in problem.spec.pointwise)
    return {position: view for position, view in read if isinstance(view, View) and view.strides[3]}


def _unstaged_mode(problem: Problem, view: View) -> str:
    """Returns the `InputMode` of an input that differs between keys. With few queries, staging hides its latency."""
    if not any(view.strides[1:3]):
        return "BY_KEY"
    is_shared = not view.strides[QUERY] and problem.group == 1
    has_registers = problem.v.shape[3] <= 128
    return "BY_HEAD" if is_shared and has_registers and not problem.is_decode else "BY_SCORE"


def stageable(problem: Problem) -> tuple[int, ...]:
    """Returns the positions of the inputs that differ between rows too, the widest first. See BlockScores."""
    if problem.spec.layout == "packed":  # a sequence's keys start anywhere in a row
        return ()
    inputs = _per_key(problem).items()
    sizes = {position: view.element.size for position, view in inputs if _unstaged_mode(problem, view) == "BY_SCORE"}
    return tuple(sorted(sizes, key=lambda position: -sizes[position]))


def choices_to_stage(problem: Problem) -> list[tuple[int, ...]]:
    """Returns the sets of inputs to try staging, from all to none. The others are read from global memory."""
    positions = stageable(problem)
    return [positions[:count] for count in range(len(positions), -1, -1)]


def staging_bytes(problem: Problem, staged: tuple[int, ...], keys: int) -> int:
    """Returns the shared memory that one warp needs for these inputs."""
    sizes = (view.element.size for position, view in _per_key(problem).items() if position in staged)
    return max(sum(16 * (keys * size + max(8 * size, 16)) for size in sizes), 16)


def input_modes(problem: Problem, staged: tuple[int, ...]) -> str:
    """Returns the C++ `InputModes` of the regions' inputs."""
    modes = dict.fromkeys(problem.inputs, "BY_ROW")
    for position, view in _per_key(problem).items():
        modes[position] = "STAGED" if position in staged else _unstaged_mode(problem, view)
    in_place = (view for position, view in _per_key(problem).items() if position in set(staged) - {*problem.copies})
    widths = (_copy_bytes(problem, view) or ALIGNMENT for view in in_place)
    is_cached = any(_is_hot(problem, _per_key(problem)[position]) for position in staged)
    return instance("InputModes", min(widths, default=ALIGNMENT), is_cached, *modes.values())


def _is_hot(problem: Problem, view: View) -> bool:
    """Returns whether many rows read the same few lines of an input: all of a head's queries, or all of a small one."""
    return (problem.mean_queries > 1 and not view.strides[QUERY]) or view.distinct_bytes <= _CACHED_BYTES


def has_whole_chunks(view: View, width: int = ALIGNMENT) -> bool:
    """Whether each row starts and ends on a multiple of that many bytes, as cp.async needs."""
    return view.has_aligned_rows(width) and view.element.bytes_for(view.shape[3]) % width == 0


def _copy_bytes(problem: Problem, view: View) -> int | None:
    """Returns the size of the copies that stage an input from where it lies, or None if it should be padded first.

    Narrow copies slow every block of keys, while padding an input costs little if many heads or batches share it.
    """
    uses = math.prod(problem.domain) * view.element.size / view.distinct_bytes
    return next((width for width, most in _MOST_USES.items() if uses <= most and has_whole_chunks(view, width)), None)


def padded_copy(plan: Plan, view: View) -> View:
    """Returns a copy whose rows are contiguous and padded to whole chunks. Its broadcast rows are stored once."""
    distinct = view.unbroadcast(3)
    return plan.copy(distinct, plan.allocate_aligned_rows(distinct.shape, view.element)).broadcast(view.shape)


def with_loadable_inputs(plan: Plan, problem: Problem, staged: tuple[int, ...]) -> Problem:
    """Returns the problem with a copy of each mask or bias that the tensor-core kernels cannot load as it is."""
    copies = {
        position: padded_copy(plan, view)
        for position, view in _per_key(problem).items()
        if not (_copy_bytes(problem, view) if position in staged else view.strides[3] == 1)
    }
    return replace(problem, copies=copies) if copies else problem
