"""Plans a kernel.gemm: chooses the kind of kernel, and then the tiling and the number of launches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View, contiguous_strides
from opfuse.backends.cuda.kernels.gemm import choice, configs, cost, epilogue, mainloop, reduction
from opfuse.backends.cuda.kernels.gemm.few_rows import launch as few_rows
from opfuse.backends.cuda.kernels.gemm.few_rows.codes import problems_of_codes
from opfuse.backends.cuda.kernels.gemm.few_rows.configs import MAX_ROWS
from opfuse.backends.cuda.kernels.gemm.grouped.family import plan_grouped
from opfuse.backends.cuda.kernels.gemm.problem import Problem, problems_of
from opfuse.backends.cuda.kernels.gemm.quantised.planning import is_quantised, plan_quantised
from opfuse.backends.cuda.kernels.gemm.source import epilogues_source
from opfuse.backends.cuda.kernels.gemm.tensor_cores import joint_sizes, launch_ampere, launch_hopper, sizes_of
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.dialects.kernel import GemmSpec, ReduceSpec

_MOST_TRANSPOSED_BYTES = 8 << 20  # of constant weights; the tiled kernels stream larger ones as fast in either layout
_LEAST_IM2COL_BYTES = 128 << 10  # some drivers encode a smaller tensor wrongly


def plan_gemm(plan: Plan, kernel: Kernel[GemmSpec]) -> None:
    if not is_quantised(kernel):
        _plan_stored_factors(plan, kernel)
        return
    problems, scales = problems_of_codes(plan, kernel)
    if config := few_rows.choose(plan, problems, scales=scales):
        _count_work(plan, problems[0].a, problems)
        few_rows.launch(plan, problems, config, scales=scales)
    else:
        plan_quantised(plan, kernel, _plan_stored_factors)


def _plan_stored_factors(plan: Plan, kernel: Kernel[GemmSpec]) -> None:
    if kernel.spec.grouping:
        plan_grouped(plan, kernel)
        return
    problems = _with_constants_k_major(plan, problems_of(plan, kernel))
    _count_work(plan, kernel.tensors()[0], problems)
    if config := few_rows.choose(plan, problems):
        few_rows.launch(plan, problems, config)
        return
    problems = _with_batches_in_rows(plan, problems)
    if not _take_tensor_cores(plan, problems):
        choice.plan_products(plan, problems)
        return

    if len(problems) == 1 and _is_better_transposed(plan, problems[0]):
        problems = [problems[0].swapped()]
    laid_out = [_laid_out(plan, problem) for problem in problems]
    if len(laid_out) > 1 and (together := joint_sizes(plan, [sizes for _, sizes in laid_out])):
        _plan_tensor_cores(plan, [problem for problem, _ in laid_out], together)
        return
    for problem, sizes in laid_out:
        _plan_tensor_cores(plan, [problem], sizes)


def plan_gemm_with_producer(plan: Plan, producer: Kernel[Any], kernel: Kernel[GemmSpec]) -> None:
    """Adds a few-row GEMM that first runs the reduction which computes A, such as a norm, if there is one."""
    a = kernel.tensors()[0]
    if not isinstance(producer.spec, ReduceSpec) or not 0 < math.prod(a.shape[:-1]) <= MAX_ROWS or not a.count:
        return
    if any(len(kernel.tensors()[number].shape) > 2 for part in kernel.spec.parts for number in part.b):
        return
    if is_quantised(kernel):
        problems, scales = problems_of_codes(plan, kernel)
    else:
        problems, scales = _with_constants_k_major(plan, problems_of(plan, kernel), saves_launch=True), None
    config = few_rows.choose(plan, problems, saves_launch=True, scales=scales)
    if config and (prologue := few_rows.prologue_for(producer, problems, config, scales)):
        _count_work(plan, problems[0].a, problems)
        few_rows.launch(plan, problems, config, prologue, scales)


def _with_constants_k_major(plan: Plan, problems: list[Problem], saves_launch: bool = False) -> list[Problem]:
    """Transposes constant weights once, if the few-row kernel then takes the problems. It streams those faster."""
    weights = [view for problem in problems for view in problem.b]
    if not all(view.is_constant and view.strides[3] != 1 and all(view.strides[2:]) for view in weights):
        return problems
    if sum(view.distinct_bytes for view in weights) > _MOST_TRANSPOSED_BYTES:
        return problems

    def with_weights(convert: Callable[[View], View]) -> list[Problem]:
        return [replace(problem, b=list(map(convert, problem.b))) for problem in problems]

    imagined = with_weights(
        lambda view: replace(view, strides=contiguous_strides(view.shape), offset=0, misalignment=0)
    )
    return with_weights(plan.contiguous_copy) if few_rows.choose(plan, imagined, saves_launch) else problems


def _with_batches_in_rows(plan: Plan, problems: list[Problem]) -> list[Problem]:
    """Merges a batch that shares B into m, despite gaps in A, as the pixels of a strided convolution have.

    TMA's im2col mode loads such an A. For the other kernels it is copied, if that fills their tiles much better.
    """
    tall = [merged for each in problems if (merged := each.with_batch_in_rows())]
    if not tall or len(tall) < len(problems) or any(each.a != problems[0].a for each in problems):
        return problems
    a, (_, _, m, _) = problems[0].a, problems[0].domain
    is_loadable = plan.device.is_hopper and TensorMap.can_address(a) and m > 1
    if is_loadable and a.distinct_bytes >= _LEAST_IM2COL_BYTES and _take_tensor_cores(plan, tall):
        return tall if m % 128 else problems
    if ceil_div(m, 64) * 64 < 1.25 * m or sum(each.domain[3] for each in problems) < 32:
        return problems
    merged_a = plan.reshape(a, tall[0].a.shape)
    return [replace(each, a=merged_a, unmerged_a=None) for each in tall]


def _is_better_transposed(plan: Plan, problem: Problem) -> bool:
    """Whether B is the larger operand, and would have to be transposed unless it took A's place."""
    is_plain = len(problem.b) == 1 and problem.is_elementwise and not problem.unmerged_a
    return (
        is_plain and mainloop.suits_registers(plan, b := problem.b[0]) and b.distinct_bytes > problem.a.distinct_bytes
    )


def _count_work(plan: Plan, a: View, problems: Sequence[Problem]) -> None:
    plan.steps[-1].flops = sum(problem.flops for problem in problems)
    plan.steps[-1].bytes = a.distinct_bytes + sum(problem.own_bytes for problem in problems)


def _take_tensor_cores(plan: Plan, problems: Sequence[Problem]) -> bool:
    suit = all(_suits_tensor_cores(plan, problem) for problem in problems)
    return suit and not all(choice.beats_tensor_core_kernels(each, plan.device) for each in problems)


def _suits_tensor_cores(plan: Plan, problem: Problem) -> bool:
    """Whether the tensor-core kernels take the problem's types, and its sizes fit their 32-bit indices."""
    fits = problem.k > 0 and max(*problem.domain, problem.k) < 2**30 and math.prod(problem.domain) < 2**40
    return fits and mainloop.can_multiply(problem, plan.device.tf32)


def _laid_out(plan: Plan, problem: Problem) -> tuple[Problem, Sizes]:
    """Returns the problem with an A and a B that the main loop can load, and the sizes that its tiling depends on."""
    in_registers = mainloop.suits_registers(plan, problem.a) and not problem.mixing
    (a,), a_is_k_major = mainloop.lay_out(plan, [problem.a], in_registers)
    b, b_is_k_major = mainloop.lay_out(plan, problem.b)
    problem = replace(problem, a=a, b=b)
    return problem, sizes_of(plan, problem, a_is_k_major, b_is_k_major)


def _choose(plan: Plan, problem: Problem, sizes: Sizes) -> Tiling:
    """Returns the tiling that tuning found for about this many rows, or else the one that the cost model prefers."""
    similar = replace(sizes, m=ceil_div(sizes.m, 64) * 64 if sizes.m > 64 else power_of_two(sizes.m))
    candidates = {each.label: each for each in configs.ranked(sizes, plan.device)}
    return plan.choose(f"{problem.name} {problem.a.element} {similar}", candidates)


def _mixes_in_tiles(plan: Plan, sizes: Sizes, bare: Sizes) -> bool:
    """Whether rope and a head's norm should run in the GEMM. Tiles of whole heads may be too few to fill the GPU."""
    if not configs.has_tiling(sizes) or not any(mixing.whole_head for mixing in sizes.mixings):
        return configs.has_tiling(sizes)
    fused, alone = (
        cost.streaming_nanoseconds(configs.ranked(each, plan.device)[0], each, plan.device.multiprocessors)
        for each in (sizes, bare)
    )
    return fused < alone + cost.finishing_heads(sizes)


def _plan_tensor_cores(plan: Plan, problems: Sequence[Problem], sizes: Sizes) -> None:
    """Adds one launch for the products, and one for all the epilogues that cannot run in it."""
    direct = max((epilogue.direct_operands(each) for each in problems if not each.mixing), default=0)
    bare = replace(sizes, mixings=(), direct_operands=direct)
    can_mix = not sizes.mixings or (plan.device.is_hopper and _mixes_in_tiles(plan, sizes, bare))
    sizes = sizes if can_mix else bare
    tiling = _choose(plan, problems[0], sizes)
    splits = 1 if tiling.in_cluster else tiling.splits  # of those that are stored

    def is_finished(problem: Problem) -> bool:
        scatters_slowly = problem.head and problem.scattered and not plan.device.is_hopper
        return splits == 1 and (can_mix or not (problem.mixing or scatters_slowly))

    products = [each if is_finished(each) else reduction.without_epilogue(plan, each, splits) for each in problems]
    if plan.device.is_hopper:
        launch_hopper(plan, products, tiling, sizes)
    else:
        launch_ampere(plan, products, tiling, sizes)
    pairs = zip(problems, products, strict=True)
    if left := [(each, product.outputs, splits) for each, product in pairs if product is not each]:
        reduction.launch_together(plan, left)


GEMM = Family(GemmSpec, epilogues_source, plan_gemm, plan_gemm_with_producer, decodes_factors=True)
