"""Launches for kernel.gemm."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opfuse.cuda import gemm_tiles
from opfuse.cuda.gemm_problem import Problem, normalize
from opfuse.cuda.gemm_tensor_cores import launch_ampere, launch_hopper
from opfuse.cuda.gemm_tiles import Sizes
from opfuse.cuda.maps import addressable
from opfuse.cuda.plan import Kernel, Plan, TensorMap, ceil_div, instance, operands_words, power_of_two
from opfuse.cuda.views import View
from opfuse.support.elements import F32, I8, I32, Kind

_PLAIN_SIDE, _PLAIN_THREADS = 64, 256
_LINE_BYTES = 128


def plan_gemm(plan: Plan, kernel: Kernel) -> None:
    problem = normalize(plan, kernel)
    plan.steps[-1].flops = 2 * math.prod(problem.domain) * problem.k * len(problem.b)
    factor, product = problem.a.element, kernel.settings["product"]
    suits_tensor_cores = (
        (factor.is_half and product != "f64")
        or (factor is I8 and product == "i32")
        or (factor is F32 and product == "f32" and plan.machine.tf32)
    )
    fits = problem.k > 0 and max(*problem.domain, problem.k) < 2**30 and math.prod(problem.domain) < 2**40
    if suits_tensor_cores and fits:
        _plan_tensor_cores(plan, problem)
    else:
        _plan_plain(plan, problem)


def _plan_plain(plan: Plan, problem: Problem) -> None:
    outer, inner, m, n = problem.domain
    plan.launch(
        f"{problem.name}_plain",
        "gemm_plain.cuh",
        problem.source,
        instance("PlainGemm", "Body"),
        blocks=outer * inner * ceil_div(m, _PLAIN_SIDE) * ceil_div(n, _PLAIN_SIDE),
        threads=_PLAIN_THREADS,
        words=problem.words(),
    )


def _lay_out(plan: Plan, factors: Sequence[View]) -> tuple[list[View], bool]:
    """The factors in memory that TMA can read, all in one layout, and whether that is K-major.

    Tensor cores can transpose 16-bit factors only. A copy keeps the layout where it can, to read in order.
    """
    first = factors[0]
    is_k_major = not first.element.is_half or first.strides[2] != 1 or TensorMap.can_address(first.unbroadcast(2))
    placed = []
    for view in factors:
        stored = addressable(plan, (view if is_k_major else view.transposed()).unbroadcast(2))
        placed.append((stored if is_k_major else stored.transposed()).broadcast(view.shape))
    return placed, is_k_major


def _plan_tensor_cores(plan: Plan, problem: Problem) -> None:
    ((a,), a_is_k_major), (b, b_is_k_major) = _lay_out(plan, [problem.a]), _lay_out(plan, problem.b)
    problem = replace(problem, a=a, b=b)
    outer, inner, m, n = problem.domain
    straddles = any(max(view.strides[2:]) * view.element.size % _LINE_BYTES for view in (a, *b))
    sizes = Sizes(outer * inner, m, n, problem.k * a.element.size, len(b), a_is_k_major, b_is_k_major, straddles)
    # What tuning finds holds for nearby numbers of rows too, or each new batch would be tuned afresh.
    similar = replace(sizes, m=ceil_div(m, 64) * 64 if m > 64 else power_of_two(m))
    menu = {f"{each}{'_split' * (each.splits > 1)}": each for each in gemm_tiles.ranked(sizes, plan.machine)}
    tiling = plan.choose(f"{problem.name} {a.element} {similar}", menu)
    launch = launch_hopper if plan.machine.is_hopper else launch_ampere
    if tiling.splits == 1:
        launch(plan, problem, tiling, sizes)
        return
    sums = F32 if a.element.kind is Kind.FLOAT else I32
    partials = [plan.allocate_aligned_rows((tiling.splits * outer, inner, m, n), sums) for _ in b]
    source = f"struct Body : {instance('PartialProducts', a.element, len(b))} {{}};"
    launch(plan, Problem("gemm_partial", source, a, b, [], partials), tiling, sizes)
    plan.launch(
        f"{problem.name}_sum",
        "gemm_plain.cuh",
        problem.source,
        instance("SumPartials", "Body"),
        blocks=ceil_div(math.prod(problem.domain), _PLAIN_THREADS),
        threads=_PLAIN_THREADS,
        words=[*problem.words(tiling.splits), *operands_words(partials, 4)],
    )
