"""Plans a scatter whose accumulators are in shared memory: see shared.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.prefetch import Prefetch, plan_prefetch
from opfuse.backends.cuda.kernels.scatter.problem import MAX_MARKED, Scatter, marked_per_thread
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import I32

_SMALL_BLOCK, _LARGE_BLOCK = 256, 1024  # threads
_UNROLL = 8  # updates that a thread loads at once
RUN_WIDTH = 4  # cells that a thread stores at once
_LEAST_RANGE = 16  # cells, below which a block's atomics mostly collide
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
    prefetch: Prefetch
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
        return [*map(ceil_div, sizes, (self.batches, self.slice, self.range, self.columns))]

    def params(self, plan: Plan, scatter: Scatter) -> SharedScatterParams:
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
            prefetch=plan_prefetch(plan, math.prod(self.grid(scatter)), scatter.indices, scatter.updates, scatter.x),
        )


def most_cells(plan: Plan, scatter: Scatter, threads: int) -> int:
    """Returns how many accumulators fit a block's share of shared memory."""
    return (192 if plan.device.is_hopper else 96) * threads // scatter.cell_bytes


def held_vectors(scatter: Scatter, cells: int, threads: int) -> int:
    """Returns how many vectors of x a thread loads at once: see runs.cuh."""
    return min(power_of_two(ceil_div(cells, RUN_WIDTH * threads)), 2 if scatter.x.element.size == 8 else 4)


def is_aligned_alike(x: View, out: View) -> bool:
    """Returns whether each vector of x is aligned if that of `out` is."""
    size = x.element.size
    apart = x.misalignment - out.misalignment + size * (x.offset - out.offset)
    return all(each % min(RUN_WIDTH * size, ALIGNMENT) == 0 for each in (apart, size * (x.strides[0] - out.strides[0])))


def enough_cells(plan: Plan, scatter: Scatter, threads: int, needed: int) -> int:
    """Returns how many accumulators to compile for. A block with few can start beside the kernel before it.

    There are a few more for the cells that are skipped to align the others.
    """
    most = most_cells(plan, scatter, threads)
    return (
        next(cells for cells in (most // 16, most // 3 // 4 * 4, most) if cells >= needed or cells == most)
        + 2 * RUN_WIDTH
    )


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
    wanted = ceil_div(max(rows, 4 * length) * tiling.columns, tiling.threads)
    ranges = max(min(idle, wanted, ceil_div(rows * tiling.columns, _LEAST_RANGE)), ceil_div(rows, tiling.range))
    is_possible = idle > 1 and length < _MAX_TILE // columns
    return replace(tiling, slice=length, range=ceil_div(rows, ranges)) if is_possible else tiling


def _is_filtered(scatter: Scatter, tiling: Tiling) -> bool:
    """Returns whether a block first finds the updates of its range by their indices alone."""
    is_line = tiling.batches * tiling.columns == 1 and scatter.has_short_offsets
    is_line &= scatter.indices is not None and 0 <= scatter.indices.strides[1] < 2**28
    return is_line and tiling.slice <= MAX_MARKED * tiling.threads and tiling.grid(scatter)[2] >= 4


def _is_run(scatter: Scatter, tiling: Tiling) -> bool:
    """Returns whether a block's results are one run of addresses, the same in x and `out`."""
    (_, rows, columns), is_sliced = scatter.out.shape, tiling.grid(scatter)[1] > 1
    is_run = tiling.columns == columns and (tiling.range == rows or tiling.batches == 1)
    return is_run and not is_sliced and scatter.x.is_contiguous and scatter.out.is_contiguous


def _shared_nanoseconds(plan: Plan, scatter: Scatter, tiling: Tiling) -> float:
    (_, slices, ranges, _), threads = (grid := tiling.grid(scatter)), tiling.threads
    updates, cells = (tiling.batches * rows * tiling.columns for rows in (tiling.slice, tiling.range))
    blocks = ceil_div(math.prod(grid), plan.device.multiprocessors)  # on each
    waves = ceil_div(blocks, _LARGE_BLOCK // threads)
    work = cells * (0.09 + 0.028 * scatter.x.element.size + 0.18 * (not _is_run(scatter, tiling)))
    if _is_filtered(scatter, tiling):
        latency = 300 + 600 * scatter.passes + 0.13 * threads + 30 * updates / threads
        work += updates * (0.085 + 2.8 / ranges)
    else:
        rounds = scatter.passes * (ceil_div(updates, threads * _UNROLL) - 1) + 1
        latency = 820 + 0.28 * threads + 510 * rounds + 88 * updates / threads
        is_narrow = tiling.columns < min(scatter.out.shape[2], 4 * _SECTOR)
        work += (0.26 if slices == 1 else 0.4) * scatter.passes * updates + 0.12 * is_narrow * (updates + cells)
    if scatter.has_atomics:
        combining = 800 * bool(scatter.copied_bytes) + slices * (3 + 0.002 * scatter.out.count)
    else:
        combining = 1600 + 0.01 * slices * scatter.out.count
    return 300 + waves * latency + blocks * work + combining * (slices > 1)


def best_shared_tiling(plan: Plan, scatter: Scatter) -> tuple[float, Tiling]:
    """Returns the fastest tiling for accumulators in shared memory, after its estimated time in nanoseconds."""
    tilings = [_shared_tiling(plan, scatter, threads) for threads in (_SMALL_BLOCK, 2 * _SMALL_BLOCK, _LARGE_BLOCK)]
    tilings += [_in_ranges(plan, scatter, each) for each in tilings]
    return min(((_shared_nanoseconds(plan, scatter, each), each) for each in tilings), key=lambda pair: pair[0])


def plan_in_shared(plan: Plan, scatter: Scatter, tiling: Tiling) -> None:
    if (is_atomic := tiling.grid(scatter)[1] > 1 and scatter.has_atomics) and scatter.x != scatter.out:
        scatter = replace(scatter, x=plan.copy(scatter.x, scatter.out))
    params, (batches, rows, columns) = tiling.params(plan, scatter), scatter.out.shape
    slices, out = params.grid[1].size, scatter.out
    params = replace(params, loads_early=scatter.loads_early(plan))
    if slices > 1 and not is_atomic:
        partials = plan.allocate([batches, slices, rows * columns], out.element.compute)
        out = plan.reshape(partials.sliced(1, slice(1)), out.shape)
        params = replace(params, x=Operand.of(None, 3), out=Operand.of(out, 3), slice_stride=rows * columns)
    is_contiguous = _is_run(scatter, tiling)
    index = scatter.indices.element if scatter.indices else I32
    cells = enough_cells(plan, scatter, tiling.threads, tiling.batches * tiling.range * tiling.columns)
    batch = min(power_of_two(ceil_div(tiling.batches * tiling.slice * tiling.columns, tiling.threads)), _UNROLL)
    types = (scatter.updates.element, index, "i32" if scatter.has_short_offsets else "i64", out.element)
    if is_filtered := _is_filtered(scatter, tiling):
        expected = tiling.slice / (tiling.threads * params.grid[2].size)  # marks of a thread
        batch = 2 if expected <= 1 / 16 else 4 if expected <= 1 else _UNROLL
    held = held_vectors(scatter, tiling.batches * tiling.range * tiling.columns, tiling.threads)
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
            marked_per_thread(tiling.slice, tiling.threads) if is_filtered else 0,
            is_contiguous * held,
            is_contiguous and is_aligned_alike(scatter.x, out),
            is_atomic,
        ),
        blocks=math.prod(tiling.grid(scatter)),
        threads=tiling.threads,
        shared_bytes=cells * scatter.cell_bytes + 48,
        params=params,
        specialise=True,
    )
    if slices > 1 and not is_atomic:
        x, out = (plan.reshape(view, [batches, 1, rows * columns]) for view in (scatter.x, scatter.out))
        combining = replace(scatter, x=x, indices=None, updates=partials, out=out)
        plan_in_shared(plan, combining, Tiling(_SMALL_BLOCK, 1, slices, 1, min(rows * columns, 4 * _SECTOR)))
