"""The host side of the epilogues in epilogue_sm90.cuh and epilogue_sm80.cuh."""

from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import ExtraStrides, Problem
from opfuse.backends.cuda.kernels.gemm.tiles import Tiling
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import BF16, Element, Kind

_MAX_ROW_BROADCASTS = 4
_SUBTILE_COLUMNS, _WARP_ROWS = 64, 16


class EpilogueOperands(Struct):
    all: Annotated[Sequence[Operand], "Operand<4>[COUNT]"]
    extras: Annotated[Sequence[ExtraStrides], "ExtraStrides[COUNT]"]

    @staticmethod
    def of(problem: Problem) -> "EpilogueOperands":
        extras = [problem.extra(number) for number in range(len(problem.operands))]
        return EpilogueOperands(all=[Operand.of(view, 4) for view in problem.operands], extras=extras)


class HopperEpilogueParams(Struct):
    input: TensorMap | None  # for the input whose access is TMA_TILE
    output: TensorMap | None
    operands: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]


def may_defer(problem: Problem) -> bool:
    """Whether the epilogue may overlap the next main loop.

    The accumulators are then saved as bf16, so the results must be bf16 anyway. They leave registers for few operands.
    """
    is_rounded_anyway = problem.result is BF16 and all(view.element is BF16 for view in problem.outputs)
    row_broadcasts = sum(view.strides[2] == 0 for view in problem.inputs)
    return is_rounded_anyway and len(problem.operands) <= 4 and row_broadcasts <= 1 and not problem.partner


def hopper(problem: Problem, tiling: Tiling, is_ragged: bool) -> Component:
    """Returns the deferred or the non-overlapped epilogue, as the tiling says."""
    accesses, inputs = _hopper_accesses(problem, tiling), len(problem.inputs)
    params = HopperEpilogueParams(
        input=_tensor_map(problem.inputs, accesses[:inputs], _WARP_ROWS if tiling.defers else tiling.m),
        output=_tensor_map(problem.outputs, accesses[inputs:], _WARP_ROWS),
        operands=EpilogueOperands.of(problem),
    )
    base = instance("HopperEpilogue", problem.body, problem.tile_shape(tiling), *_lists(problem, accesses), is_ragged)
    rows = tiling.consumers * max(accesses.count("ROW_BROADCAST"), 1) * tiling.n // len(problem.b) * 4
    if tiling.defers:
        return Component(instance("DeferredEpilogue", base), params, rows + 2 * tiling.m * _SUBTILE_COLUMNS * 2)
    return Component(instance("NonOverlappedEpilogue", base), params, rows)


def ampere(problem: Problem) -> Component:
    """Returns the epilogue for sm_80."""
    accesses = [_global_access(problem, number) for number in range(len(problem.operands))]
    return Component(instance("AmpereEpilogue", problem.body, *_lists(problem, accesses)), EpilogueOperands.of(problem))


def _tma_can_stage(element: Element) -> bool:
    """Whether a subtile of this type can go through shared memory, where fragments move as pairs of 16-bit floats."""
    return element.kind is Kind.FLOAT and element.bits == 16


def _global_access(problem: Problem, operand: int) -> str:
    view, extra = problem.operands[operand], problem.extra(operand)
    is_even = not any(number % 2 for number in (view.shape[3], extra.head, extra.slot))
    return "GLOBAL_PAIRS" if is_even and view.has_aligned_rows(view.element.bytes_for(2)) else "GLOBAL_STRIDED"


def _hopper_accesses(problem: Problem, tiling: Tiling) -> list[str]:
    """Returns the `Access` of each input and output. At most one input and one output take TMA."""
    columns = tiling.n // len(problem.b)
    has_subtiles = columns % _SUBTILE_COLUMNS == 0 or (columns > _SUBTILE_COLUMNS and problem.domain[3] % 2 == 0)
    tile_suits_tma = tiling.m % 64 == 0 and has_subtiles and not tiling.splits_head(problem.partner)
    accesses: list[str] = []
    for number, view in enumerate(problem.operands):
        is_input, is_matrix = number < len(problem.inputs), problem.is_matrix(number)
        fits_f32 = view.element.kind is Kind.FLOAT and view.element.bits <= 32
        has_room_for_row = fits_f32 and accesses.count("ROW_BROADCAST") < _MAX_ROW_BROADCASTS
        is_taken = "TMA_TILE" in accesses[0 if is_input else len(problem.inputs) :]
        may_stage = tile_suits_tma and not is_taken and not (is_input and problem.partner > 1)
        if is_matrix and is_input and view.strides[3] == 0:
            accesses.append("COLUMN_BROADCAST")
        elif is_matrix and is_input and view.strides[2] == 0 and has_room_for_row:
            accesses.append("ROW_BROADCAST")
        elif is_matrix and may_stage and _tma_can_stage(view.element) and TensorMap.can_address(view.unbroadcast(2)):
            accesses.append("TMA_TILE")
        else:
            accesses.append(_global_access(problem, number))
    return accesses


def _lists(problem: Problem, accesses: Sequence[str]) -> list[str]:
    """Returns the C++ lists of the inputs' accesses, and of the outputs'."""
    return [instance("Accesses", *each) for each in (accesses[: len(problem.inputs)], accesses[len(problem.inputs) :])]


def _tensor_map(views: Sequence[View], accesses: Sequence[str], rows: int) -> TensorMap | None:
    if "TMA_TILE" not in accesses:
        return None
    return TensorMap(views[accesses.index("TMA_TILE")].unbroadcast(2), (1, 1, rows, _SUBTILE_COLUMNS))
