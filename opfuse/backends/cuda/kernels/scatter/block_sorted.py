"""Plans a scatter of whole rows in which each block sorts its share of the indices: see block_sorted.cuh."""

import math
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.binned import BinnedParams, plan_bins, prime_up_to
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.kernels.scatter.segments import row_lanes, vector_width
from opfuse.backends.cuda.params import Operand, Struct

_STATIC_BYTES = 22 << 10  # of shared memory, at most
_CHUNK = 32  # updates that a thread walks, on average
_CAPACITY = 8192  # updates that a block has room to sort, at least
_MAX_BINNED = 1 << 18  # updates; one block takes all those of a row, so a frequent row among more would hold it up
_MAX_PREFETCHED = 4 << 20  # bytes of updates
_MAX_BINS = 4000
_NARROW_BYTES = 8  # of a vector that leaves registers for twice the threads
_MAX_SMALL = 1 << 17  # elements of an x whose rows the blocks copy even if they are not whole sectors


class BlockSortedParams(Struct):
    x: Annotated[View, "const void*"]  # with the strides of `out`
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    out: Annotated[Operand, "Operand<3>"]
    parts: Divisor  # of the destination's rows
    strips: Divisor  # of its columns
    lanes: Divisor  # threads side by side in a row
    number_bits: int  # of an update's number
    bucket_shift: int  # leaves of an item a number below that of the threads
    prefetches: int  # pieces of 64 bytes in the updates, or 0 for no prefetch
    capacity: int  # of shared memory, in items


class BinnedRowsParams(Struct):
    rows: Annotated[BlockSortedParams, "BlockSortedParams"]
    bins: Annotated[BinnedParams, "BinnedParams<i32>"]


@dataclass(frozen=True)
class _Shape:
    threads: int
    lanes: int
    parts: int
    strips: int
    item_bytes: int
    capacity: int
    resident: int  # blocks on a multiprocessor
    depth: int  # updates that a thread loads at once


def _shape(plan: Plan, scatter: Scatter, is_binned: bool) -> _Shape:
    (batches, length, columns), rows = scatter.updates.shape, scatter.out.shape[1]
    vectors = columns // (width := vector_width(scatter.updates, scatter.out))
    threads, lanes = 256 if length <= 2048 or is_binned else 512, row_lanes(vectors, scatter.x.element.bytes_for(width))
    strips, groups = ceil_div(vectors, lanes), threads // lanes
    is_narrow = scatter.x.element.bytes_for(width) <= _NARROW_BYTES and width <= 4
    resident, depth = (1024 if is_narrow else 512) // threads, 4 if is_narrow or threads > 256 else 6
    one_wave = max(plan.device.multiprocessors * resident // (batches * strips), 1)
    chunk = _CHUNK if is_binned else max(_CHUNK, length // threads)  # so that reading the indices is the lesser work
    work = max(length, rows // 4 * bool(scatter.copied_bytes))  # in updates: a row costs less to copy
    waves = ceil_div(work, min(groups * chunk, _CAPACITY // 8) * one_wave)
    parts = min(waves * one_wave, ceil_div(work, min(groups, 16)), rows)
    parts = prime_up_to(min(parts, _MAX_BINS) if is_binned else parts)
    item_bytes = 4 if power_of_two(length) * ceil_div(rows, parts) <= 2**32 else 8
    capacity = _CAPACITY if is_binned else max(power_of_two(length), _CAPACITY)  # one block may get all
    return _Shape(threads, lanes, parts, strips, item_bytes, capacity, resident, depth)


def _rounds_between(scatter: Scatter, shape: _Shape) -> bool:
    """Returns whether a block may take its updates in several rounds, after each of which it rounds its results."""
    is_rounded = scatter.x.element.compute != scatter.x.element and scatter.kind in ("sum", "prod")
    return is_rounded and scatter.sizes[1] > shape.capacity


def block_sorted_nanoseconds(plan: Plan, scatter: Scatter, is_binned: bool) -> float:
    (batches, length, _), rows, shape = scatter.updates.shape, scatter.out.shape[1], _shape(plan, scatter, is_binned)
    fits = shape.capacity * shape.item_bytes + _STATIC_BYTES <= plan.device.shared_bytes and rows < 2**30
    if not fits or scatter.distinct_indices.shape[2] > 1:
        return math.inf
    is_too_many = length > _MAX_BINNED or rows > shape.parts << 16 or not scatter.has_short_offsets
    if is_binned and (is_too_many or _rounds_between(scatter, shape)):
        return math.inf
    waves = ceil_div(batches * shape.parts * shape.strips, shape.resident * plan.device.multiprocessors)
    vectors = scatter.updates.count / vector_width(scatter.updates, scatter.out)
    finding = 2000 + 1400 * waves if is_binned else 0.38 * waves * length
    sorting = (0.045 if is_binned else 0.036) * batches * length * shape.strips
    reading = max(0.0078 * vectors * (not is_binned), scatter.updates.count * scatter.x.element.size / 2900)
    return 2500 + 1300 * waves + finding + sorting + reading + scatter.copied_bytes / 1400


def plan_block_sorted(plan: Plan, scatter: Scatter, is_binned: bool) -> None:
    indices, shape, x = scatter.distinct_indices, _shape(plan, scatter, is_binned), scatter.x
    width = vector_width(scatter.updates, scatter.out)
    is_alike = x.strides == scatter.out.strides and vector_width(x, scatter.out) >= width
    if x != scatter.out and not (is_alike and (x.element.bytes_for(x.shape[2]) % 32 == 0 or x.count < _MAX_SMALL)):
        x = plan.copy(x, scatter.out)
    bins = plan_bins(plan, scatter, shape.parts, True) if is_binned else None
    is_prefetched = scatter.updates.is_contiguous and scatter.updates.distinct_bytes <= _MAX_PREFETCHED
    number_bits, key_bits = (
        (size - 1).bit_length() for size in (scatter.sizes[1], ceil_div(scatter.rows, shape.parts))
    )
    params = BlockSortedParams(
        x=x,
        indices=Operand.of(indices, 3),
        updates=Operand.of(scatter.updates, 3),
        out=Operand.of(scatter.out, 3),
        parts=Divisor.of(shape.parts),
        strips=Divisor.of(shape.strips),
        lanes=Divisor.of(shape.lanes),
        number_bits=number_bits,
        bucket_shift=max(number_bits + key_bits - (shape.threads - 1).bit_length(), 0),
        capacity=shape.capacity,
        prefetches=scatter.updates.distinct_bytes // 64 * is_prefetched,
    )
    plan.launch(
        f"{scatter.name}_block_sorted",
        "kernels/scatter/block_sorted.cuh",
        scatter.source,
        instance(
            "BlockSortedScatter",
            "Spec",
            indices.element,
            f"u{8 * shape.item_bytes}",
            width,
            shape.threads,
            shape.resident,
            shape.depth,
            is_binned,
        ),
        blocks=x.shape[0] * shape.parts * shape.strips,
        threads=shape.threads,
        shared_bytes=shape.capacity * shape.item_bytes,
        params=BinnedRowsParams(rows=params, bins=bins) if bins else params,
    )
