"""Launches of the kernels in gemm_simt.cuh: the GEMM without tensor cores, and the split-K reduction."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.epilogue import EpilogueOperands
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.params import Operand, Struct

_TILE, _THREADS = 64, 256


class SimtParams(Struct):
    a: Annotated[Operand, "Operand<4>"]
    b: Annotated[Sequence[Operand], "Operand<4>[Body::PRODUCTS]"]
    epilogue: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]


class ReductionParams(Struct):
    epilogue: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]
    partials: Annotated[Sequence[Operand], "Operand<4>[Body::PRODUCTS]"]
    splits: int


def launch_gemm(plan: Plan, problem: Problem) -> None:
    outer, inner, m, n = problem.domain
    a, b = Operand.of(problem.a, 4), [Operand.of(view, 4) for view in problem.b]
    plan.launch(
        f"{problem.name}_simt",
        "kernels/gemm/gemm_simt.cuh",
        problem.source,
        instance("SimtGemm", problem.a.element, problem.b[0].element, problem.body),
        blocks=outer * inner * ceil_div(m, _TILE) * ceil_div(n, _TILE),
        threads=_THREADS,
        params=SimtParams(a=a, b=b, epilogue=EpilogueOperands.of(problem)),
    )


def launch_reduction(plan: Plan, problem: Problem, partials: Sequence[View], splits: int) -> None:
    """Adds the launch that sums the splits' accumulators, and runs the problem's epilogue on the sums."""
    operands = [Operand.of(view, 4) for view in partials]
    plan.launch(
        f"{problem.name}_sum",
        "kernels/gemm/gemm_simt.cuh",
        problem.source,
        instance("SplitKReduction", problem.body),
        blocks=ceil_div(math.prod(problem.domain), _THREADS),
        threads=_THREADS,
        params=ReductionParams(epilogue=EpilogueOperands.of(problem), partials=operands, splits=splits),
    )
