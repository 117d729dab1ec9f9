"""The host side of the epilogues for sm_90a and sm_80."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import ExtraStrides, Problem
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import BF16, Element, Kind

_MAX_ROW_BROADCASTS = 4
_SUBTILE_COLUMNS, _WARP_ROWS = 64, 16


class EpilogueOperands(Struct):
    all: Annotated[Sequence[Operand], "Operand<4>[COUNT]"]
    extras: Annotated[Sequence[ExtraStrides], "ExtraStrides[COUNT]"]
    sequence: Divisor  # the rows of each sequence in a batch that was merged into m

    @staticmethod
    def of(problem: Problem) -> "EpilogueOperands":
        extras = [problem.extra(number) for number in range(len(problem.operands))]
        operands = [Operand.of(view, 4) for view in problem.operands]
        return EpilogueOperands(all=operands, extras=extras, sequence=Divisor.of(problem.sequence))


class HopperEpilogueParams(Struct):
    input: TensorMap | None  # for the input whose access is TMA_TILE
    last_input: TensorMap | None  # for its last subtile, if that is partial, and loaded a transposed slab at a time
    output: TensorMap | None
    operands: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]


class ReduceScatterParams(Struct):
    base: Annotated[HopperEpilogueParams, "typename Base::Params"]
    splits: Divisor
    patch_blocks: Divisor


class ClusterSplitParams(Struct):
    operands: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]
    splits: int
    patch_blocks: Divisor


def may_defer(problem: Problem) -> bool:
    """Whether the epilogue may overlap the next main loop.

    The accumulators are then saved as bf16, so the results must be bf16 anyway. They leave registers for few operands.
    """
    is_rounded_anyway = problem.result is BF16 and all(view.element is BF16 for view in problem.outputs)
    row_broadcasts = sum(view.strides[2] == 0 for view in problem.inputs)
    is_light = len(problem.operands) <= 4 and row_broadcasts <= 1 and not problem.mixing
    return is_rounded_anyway and is_light and not _has_odd_rows(problem, len(problem.inputs))


def direct_operands(problem: Problem, swaps: bool = False) -> int:
    """Returns how many operands even a large tile must access directly in global memory."""
    return sum(access.startswith("GLOBAL") for access in _hopper_accesses(problem, Tiling(128, 256, swaps=swaps)))


def may_swap(problem: Problem) -> bool:
    """Whether the epilogue is as fast on the transposed product, where only TMA and broadcasts stay coalesced."""
    if len(problem.b) > 1 or not problem.is_elementwise:
        return False
    return not direct_operands(problem.swapped(), swaps=True)


def hopper(problem: Problem, tiling: Tiling, sizes: Sizes, is_ragged: bool) -> Component:
    """Returns the epilogue that the tiling asks for."""
    shape, operands = problem.tile_shape(tiling), EpilogueOperands.of(problem)
    if tiling.in_cluster and not tiling.reduce_scatters(sizes):
        split = ClusterSplitParams(
            operands=operands, splits=tiling.splits, patch_blocks=Divisor.of(tiling.patch_blocks)
        )
        return Component(instance("ClusterSplitEpilogue", problem.body, shape, *_global_lists(problem)), split)
    accesses, inputs = _hopper_accesses(problem, tiling), len(problem.inputs)
    staged = [view.transposed() if tiling.swaps else view for view in problem.operands]
    warps_load = tiling.defers or tiling.ping_pong or tiling.in_cluster  # each its own boxes, in place of the producer
    input_rows = _WARP_ROWS if warps_load else _SUBTILE_COLUMNS if tiling.swaps else tiling.m
    last_rows = tiling.n % _SUBTILE_COLUMNS if tiling.swaps and not warps_load else 0
    box_rows = math.gcd(tiling.n, _WARP_ROWS)
    params = HopperEpilogueParams(
        input=_tensor_map(staged[:inputs], accesses[:inputs], input_rows),
        last_input=_tensor_map(staged[:inputs], accesses[:inputs], last_rows) if last_rows else None,
        output=_tensor_map(staged[inputs:], accesses[inputs:], box_rows),
        operands=operands,
    )
    tables = [problem.extra(number) for number in range(inputs) if accesses[number] == "GLOBAL_PAIRS"]
    shares_tables = [True] if problem.partner and tables and not any(each.head for each in tables) else []
    flags = (is_ragged, tiling.swaps, *shares_tables)
    base = instance("HopperEpilogue", problem.body, shape, *_lists(problem, accesses), *flags)
    columns, subtile_bytes = tiling.n // len(problem.b), tiling.m * _SUBTILE_COLUMNS * 2
    rows = tiling.slabs * max(accesses.count("ROW_BROADCAST"), 1) * ceil_div(columns, 16) * 16 * 4
    if tiling.ping_pong:
        buffers, subtiles = 2 if tiling.n <= 128 else 1, ceil_div(columns, _SUBTILE_COLUMNS)
        shared_bytes = 2 * rows + buffers * subtiles * subtile_bytes
        return Component(instance("PingPongEpilogue", base, buffers), params, shared_bytes)
    if tiling.in_cluster:
        cluster = ReduceScatterParams(
            base=params, splits=Divisor.of(tiling.splits), patch_blocks=Divisor.of(tiling.patch_blocks)
        )
        half_of_subtiles = ceil_div(columns, _SUBTILE_COLUMNS) * subtile_bytes // 2
        return Component(instance("ReduceScatterEpilogue", base), cluster, rows + half_of_subtiles)
    if tiling.defers:
        return Component(instance("DeferredEpilogue", base), params, rows + 2 * subtile_bytes)
    return Component(instance("NonOverlappedEpilogue", base), params, rows)


def ampere(problem: Problem) -> Component:
    """Returns the epilogue for sm_80."""
    return Component(instance("AmpereEpilogue", problem.body, *_global_lists(problem)), EpilogueOperands.of(problem))


def _tma_can_stage(element: Element) -> bool:
    """Whether a subtile of this type can go through shared memory, where fragments move as pairs of 16-bit floats."""
    return element.kind is Kind.FLOAT and element.bits == 16


def _global_access(problem: Problem, operand: int) -> str:
    view, extra = problem.operands[operand], problem.extra(operand)
    is_even = not any(number % 2 for number in (view.shape[3], *extra.strides))
    return "GLOBAL_PAIRS" if is_even and view.has_aligned_rows(view.element.bytes_for(2)) else "GLOBAL_STRIDED"


def _hopper_accesses(problem: Problem, tiling: Tiling) -> list[str]:
    """Returns the `Access` of each input and output. At most one input and one output take TMA."""
    tile_suits_tma = tiling.m % 64 == 0 and not tiling.splits_head(problem.partner)
    accesses: list[str] = []
    for number, view in enumerate(problem.operands):
        is_input, is_matrix = number < len(problem.inputs), problem.is_matrix(number)
        fits_f32 = view.element.kind is Kind.FLOAT and view.element.bits <= 32
        has_room_for_row = fits_f32 and accesses.count("ROW_BROADCAST") < _MAX_ROW_BROADCASTS
        is_taken = "TMA_TILE" in accesses[0 if is_input else len(problem.inputs) :]
        may_stage = tile_suits_tma and not is_taken and not (is_input and (problem.partner > 8 or problem.folds))
        staged = (view.transposed() if tiling.swaps else view).unbroadcast(2)
        may_stage &= is_input or staged.shape[3] % 8 == 0
        if is_input and view.strides[3] == problem.extra(number).head == 0:
            accesses.append("COLUMN_BROADCAST")
        elif is_input and view.strides[2] == problem.extra(number).sequence == 0 and has_room_for_row:
            accesses.append("ROW_BROADCAST")
        elif is_matrix and may_stage and _tma_can_stage(view.element) and TensorMap.can_address(staged):
            accesses.append("TMA_TILE")
        else:
            accesses.append(_global_access(problem, number))
    outputs = range(len(problem.inputs), len(accesses))
    if tile_suits_tma and not tiling.defers and not tiling.swaps and "TMA_TILE" not in accesses[outputs.start :]:
        by_lanes = [(number, "BY_LANES") for number in outputs if _can_stage(problem, number)]
        odd = [(number, "BY_ELEMENTS") for number in outputs if _has_odd_rows(problem, number)]
        for number, access in (by_lanes + odd)[:1]:
            accesses[number] = access
    return accesses


def _can_stage(problem: Problem, operand: int) -> bool:
    """Whether an output with gaps, such as a cache, is made of aligned runs of 8 elements."""
    view = problem.operands[operand]
    sizes = (view.shape[3], problem.head, *problem.extra(operand).strides)
    is_aligned = view.has_aligned_rows() and not any(size % 8 for size in sizes)
    return not problem.is_matrix(operand) and _tma_can_stage(view.element) and is_aligned


def _has_odd_rows(problem: Problem, operand: int) -> bool:
    """Whether a 16-bit output is a matrix with contiguous rows, which are of an odd length or not aligned."""
    view = problem.operands[operand]
    is_plain = problem.is_matrix(operand) and _tma_can_stage(view.element) and view.strides[3] == 1
    return is_plain and (_global_access(problem, operand) == "GLOBAL_STRIDED" or not view.has_aligned_rows())


def _lists(problem: Problem, accesses: Sequence[str]) -> list[str]:
    """Returns the C++ lists of the inputs' accesses, and of the outputs'."""
    return [instance("Accesses", *each) for each in (accesses[: len(problem.inputs)], accesses[len(problem.inputs) :])]


def _global_lists(problem: Problem) -> list[str]:
    return _lists(problem, [_global_access(problem, number) for number in range(len(problem.operands))])


def _tensor_map(views: Sequence[View], accesses: Sequence[str], rows: int) -> TensorMap | None:
    if "TMA_TILE" not in accesses:
        return None
    return TensorMap(views[accesses.index("TMA_TILE")].unbroadcast(2), (1, 1, rows, _SUBTILE_COLUMNS))
