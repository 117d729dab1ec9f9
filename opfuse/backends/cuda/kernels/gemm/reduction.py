"""The launch of the split-K reduction in reduction.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.epilogue import EpilogueOperands
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.strided import vector_epilogue, vector_width
from opfuse.backends.cuda.kernels.gemm.tensor_cores import side_by_side
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import BF16, Element

_THREADS = 256
_FEWEST_POINTS_FOR_VECTORS = 1 << 16
_AMPLE_THREADS = 1 << 18  # enough to fill a GPU


class BlockRange(Struct):
    first_block: int
    blocks: int


class ReductionParams(Struct):
    epilogue: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]
    partials: Annotated[Sequence[Operand], "Operand<4>[Body::PRODUCTS]"]
    splits: int
    scheduler: BlockRange
    pieces: Annotated[Sequence[Divisor], "Divisor[4]"]  # the domain, with its columns counted in heads or vectors


def nanoseconds(problem: Problem, splits: int) -> float:
    """Returns the estimated time that this many splits of K add."""
    partials = problem.result.compute.bytes_for(splits * math.prod(problem.domain) * len(problem.b))
    return 1200 + partials / 800 if splits > 1 else 0


def launch(plan: Plan, problem: Problem, partials: Sequence[View], splits: int) -> None:
    """Adds the launch that sums the splits' accumulators, and runs the problem's epilogue on the sums."""
    launch_together(plan, [(problem, partials, splits)])


def launch_together(plan: Plan, problems: Sequence[tuple[Problem, Sequence[View], int]]) -> None:
    """Adds one such launch for the parts of a kernel.gemm, each with its partial sums and their number."""
    kernels, blocks = [], 0
    for problem, partials, splits in problems:
        name, threads = _kernel(problem, partials[0].element, splits)
        own = BlockRange(first_block=blocks, blocks=ceil_div(threads, _THREADS))
        operands, epilogue = [Operand.of(view, 4) for view in partials], EpilogueOperands.of(problem)
        across = problem.domain[3] // (problem.head or _width(problem))
        pieces = [Divisor.of(size) for size in (*problem.domain[:3], across)]
        params = ReductionParams(epilogue=epilogue, partials=operands, splits=splits, scheduler=own, pieces=pieces)
        kernels.append(Component(name, params))
        blocks += own.blocks
    fused, first = side_by_side(kernels), problems[0][0]
    header = "kernels/gemm/reduction.cuh"
    plan.launch(
        f"{first.name}_sum", header, first.source, fused.instance, blocks=blocks, threads=_THREADS, params=fused.params
    )


def _width(problem: Problem) -> int:
    """Returns the number of neighbours that a thread finishes, if there are no heads."""
    is_large = math.prod(problem.domain) >= _FEWEST_POINTS_FOR_VECTORS
    return vector_width(problem, ALIGNMENT // problem.result.compute.size if is_large else 1)


def _kernel(problem: Problem, stored: Element, splits: int) -> tuple[str, int]:
    """Returns the C++ type that finishes the problem, and the threads that it needs."""
    points = math.prod(problem.domain)
    if not problem.head:
        lanes = 32 if splits > 32 and points <= 4096 else 1  # few threads would each wait for many loads in turn
        epilogue, index = vector_epilogue(problem, width := _width(problem)), "u32" if points < 2**30 else "u64"
        return instance("SplitKReduction", epilogue, lanes, index), points // width * lanes
    widest = math.gcd(problem.head, problem.partner if problem.partner > 1 else 0, ALIGNMENT // stored.size)
    heads, lanes = points // problem.head, min(power_of_two(problem.head // widest), 32)
    # Finding its row is most of a thread's work. But with a norm, one that has several vectors loads each twice.
    while lanes > 4 and heads * lanes > _AMPLE_THREADS and not problem.folds:
        lanes //= 2
    index = "u32" if heads < 2**30 else "u64"
    return instance("HeadReduction", vector_epilogue(problem, widest), stored, lanes, index), heads * lanes


def without_epilogue(plan: Plan, problem: Problem, splits: int) -> Problem:
    """Returns the problem that stores each split's accumulators to scratch, for the reduction kernel to finish."""
    (outer, inner, m, n), accumulator = problem.domain, problem.result.compute
    is_whole = splits == 1 and problem.head and problem.result is BF16  # which has f32's range, and half its bytes
    stored = BF16 if is_whole else accumulator
    partials = [plan.allocate_aligned_rows((splits * outer, inner, m, n), stored) for _ in problem.b]
    body = instance("StorePartials", accumulator, len(problem.b), stored)
    return Problem(
        "gemm_partial", "", accumulator, problem.a, problem.b, [], partials, body, unmerged_a=problem.unmerged_a
    )
