"""Plans a scatter by atomics, on accumulators in shared memory or in global memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import I8, I32, I64, Kind

_SMALL_BLOCK, _LARGE_BLOCK = 256, 1024  # threads
_CACHED_BYTES = 40 << 20  # of accumulators, past which atomics miss L2
_UNROLL = 8  # updates that a thread loads at once
_SECTOR = 8  # columns that fill a sector of memory, roughly


class AtomicParams(Struct):
    x: Annotated[Operand, "Operand<3>"]
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    out: Annotated[Operand, "Operand<3>"]
    tile: Annotated[Sequence[int], "i64[4]"]  # batches, rows of the updates, rows of `out`, and columns
    grid: Annotated[Sequence[int], "i64[4]"]
    lanes: int  # threads that share the updates of one batch and column
    bits: int  # of a term in fixed point
    is_contiguous: bool = False  # whether a tile is whole batches, which are contiguous in x and `out`
    slice_stride: int = 0  # between the partial results of two slices
    peaks: Annotated[View | None, "void*"] = None  # this and the rest serve accumulators in global memory
    sums: Annotated[View | None, "void*"] = None
    fine_sums: Annotated[View | None, "u64*"] = None  # one is valid only if its peak is not 0
    scales: Annotated[View | None, "u8*"] = None  # the greatest finite exponent in each part of the updates
    scale_count: int = 0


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

    def params(self, scatter: Scatter) -> AtomicParams:
        x, indices, updates, out = (
            Operand.of(view, 3) for view in (scatter.x, scatter.indices, scatter.updates, scatter.out)
        )
        return AtomicParams(
            x=x,
            indices=indices,
            updates=updates,
            out=out,
            tile=(self.batches, self.slice, self.range, self.columns),
            grid=self.grid(scatter),
            lanes=self.threads // (self.batches * self.columns),
            bits=62 - scatter.updates.shape[1].bit_length(),
        )


def has_accumulator(scatter: Scatter) -> bool:
    """Returns whether accumulators.cuh can combine the terms in any order. f64 is too wide for a fixed-point sum."""
    of = scatter.x.element
    return scatter.kind != "prod" and (scatter.kind != "sum" or of.kind is not Kind.FLOAT or of.bits <= 32)


def _word_bytes(scatter: Scatter) -> tuple[int, int]:
    """Returns the sizes of an accumulator's peak and sum. A part that it lacks has size 0."""
    word = max(scatter.x.element.size, 4)
    if scatter.kind != "sum":
        return word, 0
    return (4, 8) if scatter.x.element.kind is Kind.FLOAT else (0, word)


def _passes(scatter: Scatter) -> int:
    return sum(map(bool, _word_bytes(scatter)))


def _cells(plan: Plan, scatter: Scatter, threads: int) -> int:
    """Returns how many accumulators fit a block's share of shared memory."""
    return (192 if plan.device.is_hopper else 96) * threads // sum(_word_bytes(scatter))


def _shared_tiling(plan: Plan, scatter: Scatter, threads: int) -> Tiling:
    (batches, length, columns), rows = scatter.updates.shape, scatter.out.shape[1]
    cells, blocks = _cells(plan, scatter, threads), plan.device.multiprocessors * _LARGE_BLOCK // threads
    width = min(columns, max(min(cells // rows, threads, power_of_two(batches * columns // blocks)), _SECTOR))
    if columns >= 4 * _SECTOR and rows * 4 * _SECTOR <= cells:
        width = max(width, 4 * _SECTOR)
    height = ceil_div(rows, ceil_div(rows * width, cells - width + 1))
    lanes = power_of_two(ceil_div(length, _UNROLL))
    together = max(min(batches // blocks, cells // (height * width), threads // (width * lanes)), 1)
    tiles = ceil_div(batches, together) * ceil_div(columns, width) * ceil_div(rows, height)
    slices = max(min(blocks // tiles, length * width // max(height * width, threads * _UNROLL)), 1)
    return Tiling(threads, together, max(ceil_div(length, slices), 1), height, width)


def _shared_nanoseconds(plan: Plan, scatter: Scatter, tiling: Tiling) -> float:
    grid, resident = tiling.grid(scatter), _LARGE_BLOCK // tiling.threads
    updates, cells = (tiling.batches * rows * tiling.columns for rows in (tiling.slice, tiling.range))
    steps = _passes(scatter) * ceil_div(updates, tiling.threads * _UNROLL) + ceil_div(cells, tiling.threads * 4)
    latency = ceil_div(math.prod(grid), plan.device.multiprocessors * resident) * steps * 1200
    row_bytes, is_whole = scatter.updates.element.bytes_for(tiling.columns), tiling.columns == scatter.out.shape[2]
    per_item = 0.4 if row_bytes >= 128 else 0.55 if is_whole else 1
    throughput = (
        ceil_div(math.prod(grid), plan.device.multiprocessors) * per_item * (_passes(scatter) * updates + cells)
    )
    partials = 3000 + 0.008 * grid[1] * scatter.out.count if grid[1] > 1 else 0
    return 1500 + max(latency, throughput) + partials


def best_shared_tiling(plan: Plan, scatter: Scatter) -> tuple[float, Tiling]:
    """Returns the faster tiling for accumulators in shared memory, after its estimated time in nanoseconds."""
    tilings = (_shared_tiling(plan, scatter, threads) for threads in (_SMALL_BLOCK, _LARGE_BLOCK))
    return min(((_shared_nanoseconds(plan, scatter, each), each) for each in tilings), key=lambda pair: pair[0])


def plan_in_shared(plan: Plan, scatter: Scatter, tiling: Tiling) -> None:
    params, (batches, rows, columns) = tiling.params(scatter), scatter.out.shape
    slices, out = params.grid[1], scatter.out
    if slices > 1:
        partials = plan.allocate([batches, slices, rows * columns], out.element.compute)
        out = plan.reshape(partials.sliced(1, slice(1)), out.shape)
        params = replace(params, x=Operand.of(None, 3), out=Operand.of(out, 3), slice_stride=rows * columns)
    elif (tiling.range, tiling.columns) == (rows, columns):
        params = replace(params, is_contiguous=scatter.x.is_contiguous and out.is_contiguous)
    index, cells = scatter.indices.element if scatter.indices else I32, _cells(plan, scatter, tiling.threads)
    plan.launch(
        f"{scatter.name}_shared",
        "kernels/scatter/shared.cuh",
        scatter.source,
        instance("SharedScatter", "Spec", scatter.updates.element, index, out.element, tiling.threads, cells),
        blocks=math.prod(params.grid),
        threads=tiling.threads,
        shared_bytes=cells * sum(_word_bytes(scatter)) + 16,
        params=params,
    )
    if slices > 1:
        x, out = (plan.reshape(view, [batches, 1, rows * columns]) for view in (scatter.x, scatter.out))
        combining = replace(scatter, x=x, indices=None, updates=partials, out=out)
        plan_in_shared(plan, combining, Tiling(_SMALL_BLOCK, 1, slices, 1, min(rows * columns, 4 * _SECTOR)))


def global_nanoseconds(scatter: Scatter) -> float:
    """Returns the estimated time for accumulators in global memory, whose cells must have 31-bit numbers."""
    (batches, _, columns), cells, passes = scatter.updates.shape, scatter.out.count, _passes(scatter)
    if cells >= 2**31:
        return math.inf
    per_update = 0.009 * passes * (1.5 if cells * sum(_word_bytes(scatter)) > _CACHED_BYTES else 1)
    least_blocks, cell_bytes = (
        batches * ceil_div(columns, _SMALL_BLOCK),
        2 * (sum(_word_bytes(scatter)) + scatter.out.element.size),
    )
    return (
        2500 * (2 + passes) + per_update * scatter.updates.count + 3 * passes * least_blocks + cell_bytes * cells / 4000
    )


def plan_in_global(plan: Plan, scatter: Scatter) -> None:
    (_, rows, columns), (peak_bytes, sum_bytes) = scatter.out.shape, _word_bytes(scatter)
    assert scatter.indices is not None
    index, cells, is_fixed_point = scatter.indices.element, scatter.out.count, _passes(scatter) > 1
    if is_fixed_point and not scatter.updates.is_contiguous:
        scatter = replace(scatter, updates=plan.contiguous_copy(scatter.updates))
    width = ceil_div(columns, ceil_div(columns, _SMALL_BLOCK))
    steps = min(max(scatter.updates.count // (8 * _SMALL_BLOCK * plan.device.multiprocessors), 2), 2 * _UNROLL)
    parts = 4 * min(ceil_div(max(cells, scatter.updates.count), 16 * _SMALL_BLOCK), plan.device.multiprocessors)
    params = replace(
        Tiling(_SMALL_BLOCK, 1, _SMALL_BLOCK // width * steps, rows, width).params(scatter),
        peaks=plan.allocate([peak_bytes * cells], I8) if peak_bytes else None,
        sums=plan.allocate([sum_bytes * cells], I8) if sum_bytes else None,
        fine_sums=plan.allocate([cells], I64) if is_fixed_point else None,
        scales=plan.allocate([parts], I8) if is_fixed_point else None,
        scale_count=parts,
    )
    tiles, finishing = math.prod(params.grid), ceil_div(cells, 4 * _SMALL_BLOCK)
    for phase, blocks in {
        "PREPARE": parts,
        "ADD": tiles,
        "ADD_FINE": tiles * is_fixed_point,
        "FINISH": finishing,
    }.items():
        plan.launch(
            f"{scatter.name}_{phase.lower()}",
            "kernels/scatter/global.cuh",
            scatter.source,
            instance("GlobalScatter", "Spec", index, phase),
            blocks=blocks,
            threads=_SMALL_BLOCK,
            params=params,
        )
