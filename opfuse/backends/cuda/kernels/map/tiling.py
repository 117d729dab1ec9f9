"""Orders a kernel's threads in tiles, where its operands lie in memory in different orders.

A thread still moves a vector of the leading operands, and the others an element at a time. But neighbouring threads
step along one of those others, so that a warp uses whole sectors of both. That suits any region and any permutation.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.map.loads import tensor_of
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel.loads import Load

SECTOR_BYTES = 32
_RUN_BYTES = 64  # that memory moves at once
_LEAST_COLUMNS = 12  # with fewer after the operand's contiguous axis, a warp touches few enough cache lines anyway
_LEAST_ODD_POINTS = 1024  # in a matrix with odd rows; a smaller one stays in L1, and partial stores would cost more
_LEAST_SHARE = 16  # an operand with this many times fewer elements than another does not matter
_LONG_AXIS = 16
_MAX_HEIGHT, _HEIGHT_STEP = 64, 16
_MAX_LANES = 8


@dataclass(frozen=True)
class Access:
    """An operand, and how far it moves for a step along each axis of the domain."""

    view: View
    steps: tuple[int, ...]
    is_output: bool = False

    @property
    def count(self) -> int:
        return self.view.distinct_bytes // self.view.element.size

    @property
    def inner_first(self) -> list[int]:
        """The axes along which it moves, from the shortest step to the longest."""
        return sorted(
            (axis for axis in reversed(range(len(self.steps))) if self.steps[axis]), key=self.steps.__getitem__
        )

    def in_order(self, axes: Iterable[int]) -> list[int]:
        """Returns the axes by decreasing step, after those along which it does not move."""
        return sorted(axes, key=lambda axis: -(self.steps[axis] or math.inf))


def large_accesses(domain: Domain, loads: Sequence[Load] = ()) -> list[Access]:
    """Returns the operands that most of the time goes to, the largest first."""
    found = [
        Access(view, tuple(map(abs, view.strides)), number >= domain.inputs)
        for number, view in zip(domain.pointwise, domain.views, strict=True)
    ]
    for load in loads:
        tensor, steps = tensor_of(domain, load), [0] * len(domain.shape)
        for subscript, stride in zip(load.subscripts, tensor.strides, strict=True):
            for axis in subscript.axes:
                steps[axis] += abs(stride) * (domain.shape[axis] > 1)
        found.append(Access(tensor, tuple(steps)))
    found = sorted((each for each in found if any(each.steps)), key=lambda x: (-x.count, -x.view.element.size))
    return [each for each in found if _LEAST_SHARE * each.count >= found[0].count]


class TileOrder(Struct):
    """A matrix that threads cover in bands of rows, and each band in tiles of a few columns: see tile_order.cuh."""

    count: int
    band: Divisor  # its size
    heights: Annotated[Sequence[Divisor], "Divisor[2]"]  # of a band, and of the last one
    last_band: int
    columns: int
    lane_bits: int  # the logarithm of a tile's columns

    @staticmethod
    def of(rows: int = 1, columns: int = 1, height: int = 1, lanes: int = 1) -> "TileOrder":
        last = (rows - 1) // height
        heights = [Divisor.of(height), Divisor.of(rows - last * height)]
        band, bits = Divisor.of(height * columns), lanes.bit_length() - 1
        return TileOrder(
            count=rows * columns, band=band, heights=heights, last_band=last, columns=columns, lane_bits=bits
        )


def lanes_for(size: int, strays_are_stored: bool = False) -> int:
    """Returns how many columns a tile has, if each takes `size` bytes of the leading operand.

    L1 gathers a warp's short loads into whole sectors, but not its stores, so they get more of the lanes.
    """
    return min(power_of_two(ceil_div(SECTOR_BYTES if strays_are_stored else _RUN_BYTES, size)), _MAX_LANES)


@dataclass(frozen=True)
class Tiling:
    """Sees some leading axes of a domain as a matrix. Its columns are the last of them, and its rows the others."""

    row_axes: tuple[int, ...]  # in the order of the operand that the tiles serve
    height: int  # of a tile

    @staticmethod
    def of(shape: Sequence[int], accesses: Iterable[Access]) -> "Tiling | None":
        """Returns the tiling for the first operand that needs one, or None if row-major order suits them all."""
        return next(filter(None, (_tiling_for(shape, each) for each in accesses)), None)

    def order(self, rank: int) -> list[int]:
        """Returns the permutation that the domain needs."""
        return [*self.row_axes, *range(len(self.row_axes), rank)]

    def tiles(self, grid: Sequence[int], lanes: int) -> TileOrder:
        """`grid` counts the threads along each axis of the matrix."""
        rows = math.prod(grid[: len(self.row_axes)])
        return TileOrder.of(rows, math.prod(grid) // rows, min(self.height, rows), lanes)


def _tiling_for(shape: Sequence[int], access: Access) -> Tiling | None:
    axes, run = [axis for axis in access.inner_first if axis < len(shape)], _RUN_BYTES // access.view.element.size
    if axes == sorted(axes, reverse=True):
        return None
    within_run = [axis for axis in axes if access.steps[axis] < run]
    first_column = next((axis for axis in reversed(range(len(shape))) if math.prod(shape[axis:]) >= 2 * run), 0)
    columns = math.prod(shape[first_column + 1 :])
    is_aligned = access.view.element.bytes_for(columns) % ALIGNMENT == 0
    is_large = columns >= 2 * _LEAST_COLUMNS and columns * shape[first_column] >= _LEAST_ODD_POINTS
    if first_column in within_run and (columns >= _LEAST_COLUMNS if is_aligned else is_large):
        first_column += 1
    rows = 1  # that lie together in the operand's memory
    for axis in axes:
        if axis < first_column:
            rows *= shape[axis]
        elif shape[axis] >= _LONG_AXIS and (rows > 1 or math.prod(shape[axis:]) >= run):
            break
    if rows == 1 or all(axis >= first_column for axis in within_run):
        return None
    height = rows if rows <= _MAX_HEIGHT else ceil_div(rows, _HEIGHT_STEP * ceil_div(rows, _MAX_HEIGHT)) * _HEIGHT_STEP
    return Tiling(tuple(access.in_order(range(first_column))), height)
