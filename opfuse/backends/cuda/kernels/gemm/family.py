"""Launches for kernel.gemm."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, TensorMap, ceil_div, instance, operands_words, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.gemm import tiles as gemm_tiles
from opfuse.backends.cuda.kernels.gemm.problem import Problem, problems_of
from opfuse.backends.cuda.kernels.gemm.source import epilogues_source
from opfuse.backends.cuda.kernels.gemm.tensor_cores import launch_ampere, launch_hopper
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.dialects.kernel import GemmSpec
from opfuse.support.elements import BF16, ELEMENTS, F32, I8, Element

_PLAIN_SIDE, _PLAIN_THREADS = 64, 256
_LINE_BYTES = 128


def plan_gemm(plan: Plan, kernel: Kernel[GemmSpec]) -> None:
    problems = problems_of(plan, kernel)
    plan.steps[-1].flops = sum(problem.flops for problem in problems)
    plan.steps[-1].bytes = kernel.tensors()[0].distinct_bytes + sum(problem.own_bytes for problem in problems)
    factor, product = kernel.tensors()[0].element, kernel.spec.accumulator.name
    sums = next(F32 if of.is_half else of for of in ELEMENTS if of.name == product)
    suits_tensor_cores = (factor is I8 and product == "i32") or (sums is F32 and (factor.is_half or plan.device.tf32))
    fit = all(each.k and max(*each.domain, each.k) < 2**30 and math.prod(each.domain) < 2**40 for each in problems)
    if not (suits_tensor_cores and fit):
        for problem in problems:
            _plan_plain(plan, problem, sums)
        return

    laid_out = [_laid_out(plan, problem, product) for problem in problems]
    if len(laid_out) > 1 and (together := _joint_sizes(plan, [sizes for _, sizes in laid_out])):
        launch_hopper(plan, [problem for problem, _ in laid_out], _choose(plan, laid_out[0][0], together), together)
        return
    for problem, sizes in laid_out:
        _plan_tensor_cores(plan, problem, sizes, sums)


def _plan_plain(plan: Plan, problem: Problem, sums: Element) -> None:
    product = _partial_products(plan, problem, 1, sums) if problem.partner else problem
    outer, inner, m, n = problem.domain
    plan.launch(
        f"{product.name}_plain",
        "kernels/gemm/gemm_simt.cuh",
        product.source,
        instance("PlainGemm", product.body),
        blocks=outer * inner * ceil_div(m, _PLAIN_SIDE) * ceil_div(n, _PLAIN_SIDE),
        threads=_PLAIN_THREADS,
        words=product.words(),
    )
    if product is not problem:
        _sum_partials(plan, problem, product.outputs, 1)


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


def _may_defer(problem: Problem, product: str) -> bool:
    """The sums then wait in bf16, which has f32's range, and leave the epilogue few registers."""
    is_rounded_anyway = product == "bf16" and all(view.element is BF16 for view in problem.outputs)
    rows = sum(view.strides[2] == 0 for view in problem.inputs)
    return is_rounded_anyway and len(problem.operands) <= 4 and rows <= 1 and not problem.partner


def _laid_out(plan: Plan, problem: Problem, product: str) -> tuple[Problem, Sizes]:
    ((a,), a_is_k_major), (b, b_is_k_major) = _lay_out(plan, [problem.a]), _lay_out(plan, problem.b)
    outer, inner, m, n = problem.domain
    straddles = any(max(view.strides[2:]) * view.element.size % _LINE_BYTES for view in (a, *b))
    partners = (problem.partner,) if problem.partner else ()
    sizes = Sizes(
        outer * inner, m, n, problem.k * a.element.size, len(b), a_is_k_major, b_is_k_major, straddles, partners
    )
    return replace(problem, a=a, b=b), replace(sizes, may_defer=plan.device.is_hopper and _may_defer(problem, product))


def _joint_sizes(plan: Plan, each: Sequence[Sizes]) -> Sizes | None:
    """The sizes of the parts as one product, if a single launch can do them all."""
    alike = len({replace(sizes, n=0, partners=(), straddles_lines=False, may_defer=False) for sizes in each}) == 1
    partners = tuple({partner for sizes in each for partner in sizes.partners})
    joint = replace(each[0], n=sum(sizes.n for sizes in each), partners=partners, may_split=False)
    joint = replace(joint, may_defer=all(sizes.may_defer for sizes in each))
    return joint if plan.device.is_hopper and alike and gemm_tiles.has_tiling(joint) else None


def _choose(plan: Plan, problem: Problem, sizes: Sizes) -> Tiling:
    # What tuning finds holds for nearby numbers of rows too, or each new batch would be tuned afresh.
    similar = replace(sizes, m=ceil_div(sizes.m, 64) * 64 if sizes.m > 64 else power_of_two(sizes.m))
    menu = {f"{each}{'_split' * (each.splits > 1)}": each for each in gemm_tiles.ranked(sizes, plan.device)}
    return plan.choose(f"{problem.name} {problem.a.element} {similar}", menu)


def _plan_tensor_cores(plan: Plan, problem: Problem, sizes: Sizes, sums: Element) -> None:
    reaches_partners = not problem.partner or (plan.device.is_hopper and gemm_tiles.has_tiling(sizes))
    sizes = sizes if reaches_partners else replace(sizes, partners=())
    tiling = _choose(plan, problem, sizes)
    is_whole = tiling.splits == 1 and reaches_partners
    product = problem if is_whole else _partial_products(plan, problem, tiling.splits, sums)
    if plan.device.is_hopper:
        launch_hopper(plan, [product], tiling, sizes)
    else:
        launch_ampere(plan, product, tiling, sizes)
    if not is_whole:
        _sum_partials(plan, problem, product.outputs, tiling.splits)


def _partial_products(plan: Plan, problem: Problem, splits: int, sums: Element) -> Problem:
    """The product alone, into scratch. A second kernel then does what the first could not: see SumPartials."""
    outer, inner, m, n = problem.domain
    partials = [plan.allocate_aligned_rows((splits * outer, inner, m, n), sums) for _ in problem.b]
    source = f"struct Body : {instance('PartialProducts', problem.a.element, sums, len(problem.b))} {{}};"
    return Problem("gemm_partial", source, problem.a, problem.b, [], partials)


def _sum_partials(plan: Plan, problem: Problem, partials: Sequence[View], splits: int) -> None:
    plan.launch(
        f"{problem.name}_sum",
        "kernels/gemm/gemm_simt.cuh",
        problem.source,
        instance("SumPartials", problem.body),
        blocks=ceil_div(math.prod(problem.domain), _PLAIN_THREADS),
        threads=_PLAIN_THREADS,
        words=[*problem.words(splits), *operands_words(partials, 4)],
    )


GEMM = Family(GemmSpec, epilogues_source, plan_gemm)
