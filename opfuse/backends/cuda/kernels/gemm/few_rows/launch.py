"""Decides which products the few-row GEMM takes, and adds its launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.choice import beats_tensor_core_kernels
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.epilogue import EpilogueOperands
from opfuse.backends.cuda.kernels.gemm.few_rows import configs
from opfuse.backends.cuda.kernels.gemm.few_rows.configs import STRIP_COLUMNS, THREADS, WARPS, Config, Sizes
from opfuse.backends.cuda.kernels.gemm.few_rows.prologue import copied, matrix, quantised, reduced
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.strided import vector_epilogue
from opfuse.backends.cuda.kernels.gemm.tensor_cores import HorizontalFusionParams
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.dialects.kernel import ReduceSpec
from opfuse.support.elements import BF16, F16, F32, I8

_TUNED_CONFIGS = 24
_BYTES_PER_CLOCK = 2200  # that memory delivers
_UNPACED_BYTES = 16 << 10  # that a block requests at once, to cover memory's latency


class TmaWeightsParams(Struct):
    maps: Annotated[Sequence[TensorMap], "TensorMap[PRODUCTS]"]


class CopiedWeightsParams(Struct):
    b: Annotated[Sequence[Operand], "Operand<2>[PRODUCTS]"]


class NoScalesParams(Struct):
    unused: int = 0


class PartParams(Struct):
    weights: Annotated[Struct, "typename Weights::Params"]
    scales: Annotated[Struct, "typename Scales::Params"]
    tiles: int  # one for each cluster
    epilogue: Annotated[EpilogueOperands, "typename Epilogue::Params"]


class FewRowParams(Struct):
    rows: int
    k: int
    k_per_split: int
    window: int  # how much of K the block has of A at a time
    prefetched_k: int  # how much of its range of K a block requests before the previous kernel ends, if only into L2
    loads_early: bool  # whether B may be loaded before then
    pace: int  # the clocks between the early loads of one warp and the next
    unpaced_turns: int  # how many of those loads start at once
    lets_next_start: bool  # whether the next kernel may start before then
    prologue: Annotated[Struct, "typename Prologue::Params"]
    parts: Annotated[Struct, "typename Parts::Params"]


@dataclass(frozen=True)
class Scales:
    """Those of 8-bit codes, where they change along K."""

    parts: Sequence[Component]  # a BlockScales for each problem
    source: str  # of their decoders
    of_a: Sequence[View]  # what they are computed from
    of_b: Sequence[View]
    stored: View | None  # A's as a matrix of rows and k-blocks, if they are read from one as they are


def choose(
    plan: Plan, problems: Sequence[Problem], saves_launch: bool = False, scales: Scales | None = None
) -> Config | None:
    """Returns the config for the problems of one op, or None if they are better left to another kernel."""
    if not problems or not all(_suits(each) and each.a == problems[0].a for each in problems):
        return None
    if len({view.element for each in problems for view in each.b}) > 1:
        return None
    sizes = _sizes(problems, scales)
    if not _is_faster(plan, problems, sizes, saves_launch):
        return None
    options = {repr(config): config for config in configs.ranked(sizes, plan.device)[:_TUNED_CONFIGS]}
    return plan.choose(f"{problems[0].name} {problems[0].a.element} {sizes}", options) if options else None


def prologue_for(
    producer: Kernel[ReduceSpec], problems: Sequence[Problem], config: Config, scales: Scales | None
) -> Component | None:
    """Returns the prologue that does the work of the reduction that computes A, if there is one."""
    if config.window:
        return None
    whole_rows = reduced(producer, problems, [*scales.of_a, *scales.of_b] if scales else ())
    if whole_rows or not (scales and scales.stored):
        return whole_rows
    return quantised(producer, problems, scales.stored, scales.of_b, config.k_per_split(_sizes(problems, scales)))


def _is_faster(plan: Plan, problems: Sequence[Problem], sizes: Sizes, saves_launch: bool) -> bool:
    """Whether what this kernel saves at its start and end outweighs the tiled kernels' deeper pipeline.

    It streams a K-major B a little slower than they do, or with several rows up to a fifth slower, and any other B at
    under half their rate. The limits are in what the multiprocessors can buffer.
    """
    buffers = sizes.weight_bytes / plan.device.multiprocessors / configs.shared_budget(plan.device)
    loads_early = _loads_early(plan, problems)
    if not loads_early and not saves_launch:
        is_plain = not sizes.runs and sizes.b_size == 2
        return (
            is_plain and buffers < 0.25 and not all(beats_tensor_core_kernels(each, plan.device) for each in problems)
        )
    if sizes.runs:
        return buffers < 0.5
    if sizes.rows == 1 and loads_early:
        return saves_launch or buffers < 6
    return buffers < 1.5


def _loads_early(plan: Plan, problems: Sequence[Problem], scales: Scales | None = None) -> bool:
    return all(
        map(plan.is_settled, [*(view for each in problems for view in each.b), *(scales.of_b if scales else ())])
    )


def _suits(problem: Problem) -> bool:
    (outer, inner, m, n), a, b = problem.domain, problem.a.element, problem.b[0].element
    is_half, are_codes = a in (F16, BF16), [each.is_fp8 or each is I8 for each in (a, b)]
    has_types = (all(are_codes) or (is_half and (b is a or are_codes[1]))) and problem.result.compute is F32
    has_sizes = outer * inner == 1 and m <= configs.MAX_ROWS and STRIP_COLUMNS <= n < 2**30
    has_whole_pieces = b.bytes_for(problem.k) >= configs.LINE_BYTES and b.bytes_for(problem.k) % 16 == 0
    is_n_major = b.size == 2 and n % STRIP_COLUMNS == 0 and all(x.transposed().has_aligned_rows() for x in problem.b)
    is_loadable = problem.a.has_aligned_rows() and (_is_k_major(problem) or is_n_major)
    return has_types and has_sizes and has_whole_pieces and is_loadable


def _is_k_major(problem: Problem) -> bool:
    return all(map(TensorMap.can_address, problem.b))


def _pairs_strips(problem: Problem) -> bool:
    """Whether rope pairs whole strips, and needs nothing else of the head."""
    is_whole = problem.partner % STRIP_COLUMNS == 0 and problem.head % (2 * STRIP_COLUMNS) == 0
    return problem.partner > 0 and is_whole and not problem.folds


def _strips_together(problem: Problem) -> int:
    """Returns the number of consecutive strips among which the epilogue combines sums."""
    if _pairs_strips(problem):
        return 2
    if problem.folds or problem.partner > 1:
        return math.lcm(problem.head, STRIP_COLUMNS) // STRIP_COLUMNS
    return len(problem.b)


def _sizes(problems: Sequence[Problem], scales: Scales | None) -> Sizes:
    strips = tuple(len(each.b) * ceil_div(each.domain[3], STRIP_COLUMNS) for each in problems)
    rows = configs.rounded_rows(problems[0].domain[2])
    runs = max(0 if _is_k_major(each) else 2 if _pairs_strips(each) else len(each.b) for each in problems)
    multiple, first = math.lcm(*map(_strips_together, problems)), problems[0]
    return Sizes(rows, strips, first.k, multiple, runs, first.a.element.size, first.b[0].element.size, bool(scales))


def _weights(plan: Plan, problem: Problem, config: Config, block_k: int) -> Component:
    if not plan.device.is_hopper or problem.k % block_k or not _is_k_major(problem):
        params = CopiedWeightsParams(b=[Operand.of(matrix(view), 2) for view in problem.b])
        return Component(instance("CopiedWeights", "Shape", len(problem.b), _is_k_major(problem)), params)

    def in_k_blocks(b: View) -> View:
        return replace(b, shape=(1, problem.k // block_k, b.shape[2], block_k), strides=(0, block_k, b.strides[2], 1))

    maps = [TensorMap(in_k_blocks(view), (1, config.k_blocks, STRIP_COLUMNS, block_k)) for view in problem.b]
    return Component(instance("TmaWeights", "Shape", len(problem.b)), TmaWeightsParams(maps=maps))


def _part(plan: Plan, config: Config, sizes: Sizes, problem: Problem, strips: int, scales: Component) -> Component:
    points = ceil_div(sizes.rows, config.splits) * config.strips * STRIP_COLUMNS // len(problem.b)
    wanted = 4 if points > 2 * THREADS or (problem.folds and problem.head > 64) else 2
    width = math.gcd(wanted, problem.head, problem.partner if problem.partner > 1 else 0)
    epilogue = instance("FewRowEpilogue", "Shape", vector_epilogue(problem, width), _pairs_strips(problem))
    weights, tiles = _weights(plan, problem, config, sizes.block_k), ceil_div(strips, config.strips)
    params = PartParams(
        weights=weights.params, scales=scales.params, tiles=tiles, epilogue=EpilogueOperands.of(problem)
    )
    return Component(instance("FewRowPart", weights.instance, scales.instance, epilogue), params)


def _claimed_bytes(plan: Plan, config: Config, sizes: Sizes, is_plain: bool) -> int:
    """Returns the shared memory to launch with, which may be more than the kernel uses.

    Blocks that start early crowd onto whichever multiprocessors have room first, and leave others idle. With over half
    of the memory, no two can share one. Nor could those of two such kernels, so only plain products claim that much:
    in a layer, they alternate with those that have a norm or several weights.
    """
    spreads = is_plain and config.waves(sizes, plan.device) == 1 and plan.is_behind_kernel and plan.device.is_hopper
    return plan.device.shared_bytes // 2 + 1024 if spreads else config.shared_bytes(sizes)


def launch(
    plan: Plan,
    problems: Sequence[Problem],
    config: Config,
    prologue: Component | None = None,
    scales: Scales | None = None,
) -> None:
    """Adds one launch for all the problems. With no `prologue`, it reads A from memory."""
    first, sizes = problems[0], _sizes(problems, scales)
    is_plain = prologue is None and len(problems) == len(first.b) == 1
    prologue = prologue or copied(first.a)
    loaders = scales.parts if scales else [Component("NoScales", NoScalesParams())] * len(problems)
    parts = [_part(plan, config, sizes, *each) for each in zip(problems, sizes.strips, loaders, strict=True)]
    numbers = (sizes.rows, config.warp_strips, config.warps_k, config.k_blocks, config.stages, config.splits)
    shape = instance("FewRowShape", first.a.element, first.b[0].element, *numbers)
    bytes_per_turn = config.stage_bytes // WARPS * min(config.blocks(sizes), plan.device.multiprocessors)
    params = FewRowParams(
        rows=first.domain[2],
        k=first.k,
        k_per_split=config.k_per_split(sizes),
        window=config.window or config.k_per_split(sizes),
        prefetched_k=config.stages * config.warps_k * config.k_blocks * sizes.block_k,
        loads_early=_loads_early(plan, problems, scales),
        pace=bytes_per_turn // _BYTES_PER_CLOCK if plan.device.is_hopper else 0,
        unpaced_turns=WARPS * _UNPACED_BYTES // config.stage_bytes,
        lets_next_start=plan.is_behind_kernel,
        prologue=prologue.params,
        parts=reduce(
            lambda rest, part: HorizontalFusionParams(first=part, rest=rest), [each.params for each in parts[::-1]]
        ),
    )
    plan.launch(
        f"{first.name}_few_rows",
        "kernels/gemm/few_rows/few_rows.cuh",
        f"{prologue.source}{first.source}{scales.source if scales else ''}\nusing Shape = {shape};",
        instance("FewRowGemm", "Shape", prologue.instance, instance("FewRowParts", *(x.instance for x in parts))),
        blocks=config.blocks(sizes),
        threads=THREADS,
        cluster=config.splits,
        shared_bytes=_claimed_bytes(plan, config, sizes, is_plain),
        params=params,
        is_tuned=True,
    )
