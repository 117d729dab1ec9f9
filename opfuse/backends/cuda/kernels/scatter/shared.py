"""Plans a scatter whose accumulators are in shared memory: see shared.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import I32

_SMALL_BLOCK, _LARGE_BLOCK = 256, 1024  # threads
_UNROLL = 8  # updates that a thread loads at once
_MAX_TILE = 1 << 30  # updates
_SECTOR = 8  # columns that fill a sector of memory, roughly


class SharedScatterParams(Struct):
    x: Annotated[Operand, "Operand<3>"]
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    out: Annotated[Operand, "Operand<3>"]
    grid: Annotated[Sequence[Divisor], "Divisor[4]"]  # batches, slices of the updates, ranges of `out`, and columns
    tile: Annotated[Sequence[Divisor], "Divisor[3]"]  # its sizes in the updates
    bits: int  # of a term in fixed point
    cells: Annotated[Sequence[Divisor], "Divisor[3]"]  # the tile's sizes in `out`
    loads_early: bool = False  # the indices and the updates, before the previous kernel ends
    slice_stride: int = 0  # between the partial results of two slices


@dataclass(frozen=True)
class Tiling:
    """The share of one block."""

    threads: int
    batches: int
    slice: int  # rows of the updates
    range: int  # rows of the result
    columns: int

    def grid(self, scatter: Scatter) -> list[int]:
        batches, length, columns = scatter.updates.shape
        sizes = (batches, max(length, 1), scatter.out.shape[1], columns)
        return [
            ceil_div(*pair) for pair in zip(sizes, (self.batches, self.slice, self.range, self.columns), strict=True)
        ]

    def params(self, scatter: Scatter) -> SharedScatterParams:
        x, indices, updates, out = (
            Operand.of(view, 3) for view in (scatter.x, scatter.indices, scatter.updates, scatter.out)
        )
        return SharedScatterParams(
            x=x,
            indices=indices,
            updates=updates,
            out=out,
            grid=[Divisor.of(size) for size in self.grid(scatter)],
            tile=[Divisor.of(size) for size in (self.batches, self.slice, self.columns)],
            bits=scatter.fixed_point_bits,
            cells=[Divisor.of(size) for size in (self.batches, self.range, self.columns)],
        )


def most_cells(plan: Plan, scatter: Scatter, threads: int) -> int:
    """Returns how many accumulators fit a block's share of shared memory."""
    return (192 if plan.device.is_hopper else 96) * threads // scatter.cell_bytes


def enough_cells(plan: Plan, scatter: Scatter, threads: int, needed: int) -> int:
    """Returns how many accumulators to compile for. A block with few can start beside the kernel before it."""
    most = most_cells(plan, scatter, threads)
    return next(cells for cells in (most // 16, most // 3 // 4 * 4, most) if cells >= needed + 4 or cells == most)


def _shared_tiling(plan: Plan, scatter: Scatter, threads: int) -> Tiling:
    (batches, length, columns), rows = scatter.updates.shape, scatter.out.shape[1]
    cells, blocks = most_cells(plan, scatter, threads), plan.device.multiprocessors * _LARGE_BLOCK // threads
    width = min(columns, max(min(cells // rows, threads, power_of_two(batches * columns // blocks)), _SECTOR))
    if columns >= 4 * _SECTOR and rows * 4 * _SECTOR <= cells:
        width = max(width, 4 * _SECTOR)
    height = ceil_div(rows, ceil_div(rows * width, cells - width + 1))
    together = max(min(ceil_div(batches, blocks), cells // (height * width), threads * _UNROLL // (width * length)), 1)
    tiles = ceil_div(batches, together) * ceil_div(columns, width) * ceil_div(rows, height)
    least = threads * (_UNROLL // 4 if scatter.has_atomics else _UNROLL)
    slices = min(blocks // tiles, length * width // max(height * width, least))
    slices = max(slices, ceil_div(length * width, _MAX_TILE))
    return Tiling(threads, together, max(ceil_div(length, slices), 1), height, width)


def _in_ranges(plan: Plan, scatter: Scatter, tiling: Tiling) -> Tiling:
    """Returns a tiling whose blocks each read all of a batch's updates, and share out its rows instead."""
    (batches, length, columns), rows = scatter.updates.shape, scatter.out.shape[1]
    idle = plan.device.multiprocessors // (batches * ceil_div(columns, tiling.columns))
    ranges = max(min(idle, ceil_div(rows * tiling.columns, tiling.threads)), ceil_div(rows, tiling.range))
    return (
        replace(tiling, slice=length, range=ceil_div(rows, ranges))
        if idle > 1 and length < _MAX_TILE // columns
        else tiling
    )


def _shared_nanoseconds(plan: Plan, scatter: Scatter, tiling: Tiling) -> float:
    grid, resident = tiling.grid(scatter), _LARGE_BLOCK // tiling.threads
    updates, cells = (tiling.batches * rows * tiling.columns for rows in (tiling.slice, tiling.range))
    blocks = ceil_div(math.prod(grid), plan.device.multiprocessors)  # on each
    rounds = scatter.passes * (ceil_div(updates, tiling.threads * _UNROLL) - 1) + 1
    latency = ceil_div(blocks, resident) * (
        900 + 250 * scatter.passes + 600 * (rounds + ceil_div(cells, tiling.threads * _UNROLL))
    )
    is_narrow = tiling.columns < min(scatter.out.shape[2], 4 * _SECTOR)
    loading = 0.3 if rounds == 1 else 0.7  # its share of the work on an update, which may be in another range
    each = 0.37 * scatter.passes * (loading + (1 - loading) / grid[2])
    work = each * updates + 0.15 * cells + 0.29 * is_narrow * (updates + cells)
    if scatter.has_atomics:
        combining = 800 * bool(scatter.copied_bytes) + grid[1] * (3 + 0.002 * scatter.out.count)
    else:
        combining = 1600 + 0.008 * grid[1] * scatter.out.count
    return latency + blocks * work + combining * (grid[1] > 1)


def best_shared_tiling(plan: Plan, scatter: Scatter) -> tuple[float, Tiling]:
    """Returns the fastest tiling for accumulators in shared memory, after its estimated time in nanoseconds."""
    tilings = [_shared_tiling(plan, scatter, threads) for threads in (_SMALL_BLOCK, _LARGE_BLOCK)]
    tilings += [_in_ranges(plan, scatter, each) for each in tilings]
    return min(((_shared_nanoseconds(plan, scatter, each), each) for each in tilings), key=lambda pair: pair[0])


def plan_in_shared(plan: Plan, scatter: Scatter, tiling: Tiling) -> None:
    if (is_atomic := tiling.grid(scatter)[1] > 1 and scatter.has_atomics) and scatter.x != scatter.out:
        scatter = replace(scatter, x=plan.copy(scatter.x, scatter.out))
    params, (batches, rows, columns) = tiling.params(scatter), scatter.out.shape
    slices, out = params.grid[1].size, scatter.out
    params = replace(params, loads_early=scatter.loads_early(plan))
    if slices > 1 and not is_atomic:
        partials = plan.allocate([batches, slices, rows * columns], out.element.compute)
        out = plan.reshape(partials.sliced(1, slice(1)), out.shape)
        params = replace(params, x=Operand.of(None, 3), out=Operand.of(out, 3), slice_stride=rows * columns)
    is_run = tiling.columns == columns and (tiling.range == rows or tiling.batches == 1)
    is_contiguous = slices == 1 and is_run and scatter.x.is_contiguous and out.is_contiguous
    index = scatter.indices.element if scatter.indices else I32
    cells = enough_cells(plan, scatter, tiling.threads, tiling.batches * tiling.range * tiling.columns)
    batch = min(power_of_two(ceil_div(tiling.batches * tiling.slice * tiling.columns, tiling.threads)), _UNROLL)
    types = (scatter.updates.element, index, "i32" if scatter.has_short_offsets else "i64", out.element)
    plan.launch(
        f"{scatter.name}_shared",
        "kernels/scatter/shared.cuh",
        scatter.source,
        instance(
            "SharedScatter",
            "Spec",
            *types,
            tiling.threads,
            cells,
            max(batch, 2),
            tiling.batches * tiling.columns == 1,
            is_contiguous,
            is_atomic,
        ),
        blocks=math.prod(tiling.grid(scatter)),
        threads=tiling.threads,
        shared_bytes=cells * scatter.cell_bytes + 32,
        params=params,
    )
    if slices > 1 and not is_atomic:
        x, out = (plan.reshape(view, [batches, 1, rows * columns]) for view in (scatter.x, scatter.out))
        combining = replace(scatter, x=x, indices=None, updates=partials, out=out)
        plan_in_shared(plan, combining, Tiling(_SMALL_BLOCK, 1, slices, 1, min(rows * columns, 4 * _SECTOR)))
