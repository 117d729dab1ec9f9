"""The host side of strided.cuh and epilogue_vector.cuh, which the tiled and the direct GEMM share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.epilogue import EpilogueOperands
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import Element

_WIDTHS = (16, 8, 4, 2, 1)
_LEAST_SPECIALISED_BYTES = 1 << 20


class StridedParams(Struct):
    a: Annotated[Operand, "Operand<4>"]
    b: Annotated[Sequence[Operand], "Operand<4>[Body::PRODUCTS]"]
    epilogue: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]
    tiles: int  # over all batches and splits of K
    k_per_split: int
    goes_down: bool  # whether consecutive tiles lie one above another

    @staticmethod
    def of(problem: Problem, tiles: int, splits: int, k_step: int, goes_down: bool) -> "StridedParams":
        return StridedParams(
            a=Operand.of(problem.a, 4),
            b=[Operand.of(view, 4) for view in problem.b],
            epilogue=EpilogueOperands.of(problem),
            tiles=tiles,
            k_per_split=ceil_div(problem.k, splits * k_step) * k_step,
            goes_down=goes_down,
        )


@dataclass(frozen=True)
class Layout:
    """How a kernel loads A or B: in runs of `width` elements, along K or else along m or n."""

    element: Element
    is_k_major: bool
    width: int
    is_cached: bool = False  # in L1, even when it is copied 16 bytes at a time

    @staticmethod
    def of(views: Sequence[View], rows: int, depth: int) -> "Layout":
        """Returns the widest layout for tiles of `rows` x `depth`."""
        along_k = is_k_major(views[0])
        stored = [view if along_k else view.transposed() for view in views]
        most = depth if along_k else rows
        width = next(each for each in _WIDTHS if each <= most and all(_has_runs(view, each) for view in stored))
        return Layout(views[0].element, along_k, width)

    def __str__(self) -> str:
        return instance("StridedLayout", self.element, self.is_k_major, self.width, self.is_cached)


def is_k_major(view: View) -> bool:
    """Whether A or B is denser along K than along its other axis."""
    rows, depth = view.shape[2:]
    return rows == 1 or (depth > 1 and not 0 < abs(view.strides[2]) < abs(view.strides[3]))


def _has_runs(view: View, width: int) -> bool:
    """Whether the view's rows consist of aligned vectors of this many elements."""
    size = view.element.bytes_for(width)
    return width == 1 or (size <= ALIGNMENT and view.shape[3] % width == 0 and view.has_aligned_rows(size))


def _is_contiguous(problem: Problem, operand: int, width: int) -> bool:
    is_divisible = not any(each % width for each in (problem.head, *problem.extra(operand).strides))
    return width > 1 and is_divisible and _has_runs(problem.operands[operand], width)


def vector_width(problem: Problem, columns: int) -> int:
    """Returns the elements in the widest stores that an epilogue can make, in tiles of this many columns."""
    most = min(columns, ALIGNMENT // max(view.element.size for view in problem.operands), 8)
    return next((each for each in _WIDTHS if each <= most and _is_contiguous(problem, len(problem.inputs), each)), 1)


def vector_epilogue(problem: Problem, columns: int) -> str:
    """Returns the C++ type of the epilogue for tiles of this many columns."""
    width = vector_width(problem, columns)
    contiguous = sum(_is_contiguous(problem, operand, width) << operand for operand in range(len(problem.operands)))
    return instance("EpilogueVector", problem.body, width, contiguous)


def is_worth_specialising(problem: Problem) -> bool:
    """Whether the product is large enough for a binary of its own. Narrow loads spend most on addresses."""
    return problem.a.distinct_bytes + problem.own_bytes >= _LEAST_SPECIALISED_BYTES


def split_counts(k: int, step: int, tiles: int, room: int) -> list[int]:
    """Returns the numbers of splits of K that best fill one, two or three waves of `room` tiles, and no split at all.

    A split takes whole steps, is not empty, and is short enough for a 32-bit index.
    """
    steps, fewest = max(ceil_div(k, step), 1), max(ceil_div(k, 2**30), 1)
    wanted = (max(waves * room // tiles, fewest) for waves in range(4))
    return sorted({ceil_div(steps, ceil_div(steps, each)) for each in wanted})


def overlapped(first: float, second: float) -> float:
    """Returns the time of two activities that run at once. It is more than the longer one's, if they are alike."""
    return math.pow(first**1.7 + second**1.7, 1 / 1.7)
