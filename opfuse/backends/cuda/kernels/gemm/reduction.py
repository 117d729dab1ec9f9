"""The launch of the split-K reduction in reduction.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.epilogue import EpilogueOperands
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.strided import vector_epilogue
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import BF16

_THREADS = 256


class ReductionParams(Struct):
    epilogue: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]
    partials: Annotated[Sequence[Operand], "Operand<4>[Body::PRODUCTS]"]
    splits: int


def nanoseconds(problem: Problem, splits: int) -> float:
    """Returns the estimated time that this many splits of K add."""
    partials = problem.result.compute.bytes_for(splits * math.prod(problem.domain) * len(problem.b))
    return 1200 + partials / 800 if splits > 1 else 0


def launch(plan: Plan, problem: Problem, partials: Sequence[View], splits: int) -> None:
    """Adds the launch that sums the splits' accumulators, and runs the problem's epilogue on the sums."""
    operands = [Operand.of(view, 4) for view in partials]
    points = math.prod(problem.domain)
    if problem.mixing:
        stored = partials[0].element
        widest = math.gcd(problem.head, problem.partner if problem.partner > 1 else 0, ALIGNMENT // stored.size)
        lanes = min(power_of_two(problem.head // widest), 32)
        header, threads = "kernels/gemm/epilogue_heads.cuh", points // problem.head * lanes
        kernel = instance("HeadReduction", vector_epilogue(problem, widest), stored, lanes)
    else:
        lanes = 32 if splits > 32 and points <= 4096 else 1  # few threads would each wait for many loads in turn
        header, threads = "kernels/gemm/reduction.cuh", points * lanes
        kernel = instance("SplitKReduction", problem.body, lanes)
    plan.launch(
        f"{problem.name}_sum",
        header,
        problem.source,
        kernel,
        blocks=ceil_div(threads, _THREADS),
        threads=_THREADS,
        params=ReductionParams(epilogue=EpilogueOperands.of(problem), partials=operands, splits=splits),
    )


def without_epilogue(plan: Plan, problem: Problem, splits: int) -> Problem:
    """Returns the problem that stores each split's accumulators to scratch, for the reduction kernel to finish."""
    (outer, inner, m, n), accumulator = problem.domain, problem.result.compute
    is_whole = splits == 1 and problem.mixing and problem.result is BF16  # which has f32's range, and half its bytes
    stored = BF16 if is_whole else accumulator
    partials = [plan.allocate_aligned_rows((splits * outer, inner, m, n), stored) for _ in problem.b]
    source = f"struct Body : {instance('StorePartials', accumulator, len(problem.b), stored)} {{}};"
    return Problem("gemm_partial", source, accumulator, problem.a, problem.b, [], partials)
