"""Plans a scatter of whole rows in which each block sorts its share of the indices: see block_sorted.cuh."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.binned import prime_from, prime_up_to
from opfuse.backends.cuda.kernels.scatter.frequent_rows import SAMPLES, plan_add_spare_rows, plan_find_frequent
from opfuse.backends.cuda.kernels.scatter.prefetch import Prefetch, plan_prefetch
from opfuse.backends.cuda.kernels.scatter.problem import MAX_MARKED, Scatter, marked_per_thread
from opfuse.backends.cuda.kernels.scatter.row_bins import (
    MAX_BINNED,
    MAX_BINS,
    MAX_CHUNKS,
    THREADS,
    RowBins,
    digit_bits,
    plan_row_bins,
)
from opfuse.backends.cuda.kernels.scatter.segments import vector_width
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import I32

_RESIDENT = 3  # blocks on a multiprocessor
_MAX_DENSE = 1024  # rows of a block
_MAX_COPIED = 200_000  # short rows with few updates, above which a launch of its own copies them faster
_STRIP_BYTES, _GRANULE_BYTES, _SECTOR = 256, 128, 32
_SHORT_LIST, _LONG_LIST = 2048, 4608  # items in shared memory
_PADDING = 20  # of a list, to align its start and to fill its last step
_TERMS = 4  # for each group of threads, below which more blocks gain nothing
_ALIGNING_BYTES = 4 << 20  # moved, from which wide loads of the updates are worth a copy of x
_SPREAD_BYTES, _SPREAD_LENGTH = 32 << 20, 1 << 18  # from either, the two launches for frequent rows cost little


class Rows(Struct):
    """An operand whose rows are contiguous. Its strides are in bytes."""

    data: Annotated[View, "u8*"]
    batch_stride: int
    stride: int

    @staticmethod
    def of(view: View) -> "Rows":
        batch_stride, stride = (each * view.element.size for each in view.strides[:2])
        return Rows(data=view, batch_stride=batch_stride, stride=stride)


class StripParams(Struct):
    x: Rows
    updates: Rows
    out: Rows
    spare: Annotated[View | None, "void*"]  # [batches, SAMPLES, columns]: see frequent_rows.cuh
    vectors: int  # in a row
    lanes: Divisor  # threads in a group
    groups: Divisor  # in a block


class BlockSortedParams(Struct):
    deal: RowBins
    strip: StripParams
    strips: Divisor  # in a row
    key_bits: int
    frequent: Annotated[View | None, "const FrequentRows*"]
    spilled: Annotated[View | None, "Item*"]  # [batches, strips, 2, spilled_size]
    spilled_size: int
    slack: int  # the room that a list needs for the rows of x, and for padding
    binned: Annotated[View | None, "const Item*"]  # this and the next four: see BinRowsParams
    ends: Annotated[View | None, "const u16*"]
    ends_stride: int
    chunks: int
    chunk: int
    search_step: int  # the greatest power of two below the chunks
    prefetch: Prefetch
    loads_early: bool  # the indices, before the previous kernel ends


@dataclass(frozen=True)
class _Strips:
    """How the threads cover a row."""

    width: int
    vectors: int  # of a thread
    lanes: int
    count: int

    @staticmethod
    def of(scatter: Scatter, width: int) -> "_Strips":
        size, vectors = scatter.x.element.bytes_for(width), scatter.sizes[2] // width
        most = min(ALIGNMENT // size, 8 // width, 4)
        count = ceil_div(vectors, min(_STRIP_BYTES // size, 32 * most))
        each = min(max(vectors // count // 8, 1), most)
        return _Strips(width, each, ceil_div(vectors, count * each), count)

    @property
    def groups(self) -> int:
        return THREADS // self.lanes


@dataclass(frozen=True)
class _Shape:
    strips: _Strips
    deal: RowBins
    blocks: int
    is_dense: bool
    copies_x: bool  # in a launch of its own
    spreads: bool  # frequent rows
    buckets: int


def _has_rows(view: View) -> bool:
    """Returns whether `Rows` can describe the view."""
    return (view.shape[2] == 1 or view.strides[2] == 1) and 0 <= view.strides[1] * view.element.size < 2**32


def _moved_bytes(scatter: Scatter) -> int:
    return scatter.updates.count * scatter.x.element.size + 2 * scatter.copied_bytes


def _bins(plan: Plan, scatter: Scatter, strips: _Strips, terms: int, is_binned: bool) -> int:
    """Returns how many bins fill whole waves of blocks, with lists that fit in shared memory."""
    batches, length, _ = scatter.sizes
    wave = plan.device.multiprocessors / (batches * strips.count)  # the bins that put a block on each
    most = _RESIDENT if is_binned or length <= 16 * THREADS else 1  # as each would read all the indices
    blocks = min(math.ceil(terms / wave / (strips.groups * _TERMS)), most)
    if blocks == _RESIDENT:
        blocks *= math.ceil(terms / wave / _RESIDENT / (0.8 * _LONG_LIST))
    return int(blocks * wave)


def _shape(plan: Plan, scatter: Scatter, is_binned: bool) -> _Shape:
    (batches, length, columns), rows, x, out = scatter.sizes, scatter.rows, scatter.x, scatter.out
    processors, row_bytes, moved = plan.device.multiprocessors, x.element.bytes_for(columns), _moved_bytes(scatter)
    is_large = (moved >= _SPREAD_BYTES or length > _SPREAD_LENGTH) and length >= 16 * SAMPLES
    spreads = is_binned and (is_large or (rows < processors and length >= 4 * SAMPLES))
    is_long_copy = row_bytes <= _SECTOR and batches * rows > _MAX_COPIED and rows > 1.5 * length
    is_sparse = rows > 4 * length if x == out else is_long_copy

    width = vector_width(scatter.updates if _has_rows(scatter.updates) else out, out)
    is_x_narrow = vector_width(x, out) < width and rows < length and moved > _ALIGNING_BYTES
    copies_x = x != out and (is_sparse or is_x_narrow or not _has_rows(x))
    strips = _Strips.of(scatter, width if copies_x else min(width, vector_width(x, out)))

    granule = power_of_two(ceil_div(_GRANULE_BYTES, row_bytes)) if row_bytes < _SECTOR and not is_sparse else 1
    granule = min(granule, power_of_two(rows // (4 * processors) + 1) // 2 or 1)
    granules = ceil_div(rows, granule) + spreads * SAMPLES
    bins = _bins(plan, scatter, strips, length + (min(rows, length) if is_sparse else rows), is_binned)
    least = ceil_div(granules, _MAX_DENSE // granule)
    if not is_sparse and bins < least:  # then in whole waves, if that is more than one
        wave = max(_RESIDENT * processors // (batches * strips.count), 1)
        bins = prime_from(least) if least <= wave else max(ceil_div(least, wave) * wave, prime_from(least))
    bins = prime_up_to(min(bins, granules, MAX_BINS))
    deal = RowBins.of(scatter.distinct_indices, rows, 3 if bins == 2 else bins, granule, spreads * SAMPLES)

    is_dense = not is_sparse and deal.keys <= _MAX_DENSE
    needed = deal.keys if is_dense else 2 * ceil_div(length, bins)
    has_buckets = length <= 2 * rows and needed <= _MAX_DENSE and not spreads and deal.item is I32
    blocks, buckets = batches * strips.count * deal.bins.size, max(power_of_two(needed), THREADS) * has_buckets
    return _Shape(strips, deal, blocks, is_dense, copies_x or (x != out and not is_dense), spreads, buckets)


def block_sorted_nanoseconds(plan: Plan, scatter: Scatter, is_binned: bool) -> float:
    (batches, length, columns), rows, indices = scatter.sizes, scatter.rows, scatter.distinct_indices
    is_too_large = length > (MAX_BINNED if is_binned else MAX_MARKED * THREADS) or max(rows, 8 * columns) >= 2**30
    if indices.shape[2] > 1 or is_too_large or not _has_rows(indices) or not _has_rows(scatter.out):
        return math.inf
    if (shape := _shape(plan, scatter, is_binned)).blocks >= 2**31:
        return math.inf
    lines, blocks = batches * shape.strips.count, shape.blocks / plan.device.multiprocessors
    terms = lines * (length + (rows if shape.is_dense else min(rows, length)))
    finding = 0.0136 * lines * length + (1700 if is_binned else 0.185 * max(blocks, 1) * length)
    sorting = 0 if shape.buckets else 1000 + (0.009 if shape.is_dense else 0.018) * lines * length
    moving = terms * (0.009 + 0.0009 * shape.strips.lanes) + _moved_bytes(scatter) / 5500
    moving = max(moving, terms / shape.blocks * (3 + min(scatter.x.element.bytes_for(columns), _STRIP_BYTES) / 50))
    transposing = 0 if _has_rows(scatter.updates) else 1400 + scatter.updates.distinct_bytes / 2000
    return 1500 + 120 * blocks + finding + sorting + moving + transposing + 1400 * shape.copies_x + 3000 * shape.spreads


def _shared_bytes(scatter: Scatter, shape: _Shape, is_binned: bool, bits: int, capacity: int) -> int:
    found, sort = 8 * MAX_CHUNKS * is_binned + 36 * shape.buckets, THREADS // 8 << bits
    carries = THREADS * (2 * shape.strips.vectors * shape.strips.width * scatter.x.element.compute.size + 1)
    return max(found, sort, carries) + 2 * capacity * shape.deal.item.size + 256


def plan_block_sorted(plan: Plan, scatter: Scatter, is_binned: bool) -> None:
    shape, (batches, length, columns), out = _shape(plan, scatter, is_binned), scatter.sizes, scatter.out
    deal, strips = shape.deal, shape.strips
    updates = scatter.updates if _has_rows(scatter.updates) else plan.contiguous_copy(scatter.updates)
    scatter = replace(scatter, x=plan.copy(scatter.x, out) if shape.copies_x else scatter.x, updates=updates)
    frequent = plan_find_frequent(plan, scatter) if shape.spreads else None
    spare = frequent and plan.allocate([batches, SAMPLES, columns], out.element.compute)
    bins = plan_row_bins(plan, scatter, deal, frequent) if is_binned else None
    cold = (None if is_binned else deal.indices, updates, None if scatter.x == out else scatter.x)
    _, chunks, chunk = bins.items.shape if bins else (0, 0, 0)

    each, keys = (1, deal.keys) if shape.is_dense else (2, 0)  # the terms for each update, and the others of a block
    expected, slack = each * length / deal.bins.size, keys + _PADDING
    depth = min(
        max(power_of_two(math.ceil(1.3 * (expected + keys) / strips.groups)), 2), 8 if strips.vectors < 3 else 4
    )
    key_bits = (deal.keys - 1).bit_length()
    bits = digit_bits(1 << ceil_div(key_bits, ceil_div(key_bits, 10) or 1))
    has_room = _shared_bytes(scatter, shape, is_binned, bits, _LONG_LIST) <= plan.device.shared_bytes
    capacity = _LONG_LIST if has_room and 2 * expected + slack > _SHORT_LIST else _SHORT_LIST
    spilled_size, may_spill = ceil_div(each * length + deal.bins.size * slack, 4) * 4, each * length + slack > capacity

    scanned = 0 if is_binned else marked_per_thread(length, THREADS)
    lists = (deal.indices.element, f"u{deal.item.bits}", scanned, shape.is_dense, bits, shape.buckets, capacity)
    plan.launch(
        f"{scatter.name}_block_sorted",
        "kernels/scatter/block_sorted.cuh",
        scatter.source,
        instance("BlockSortedScatter", "Spec", *lists, strips.width, strips.vectors, depth, shape.spreads),
        blocks=shape.blocks,
        threads=THREADS,
        shared_bytes=_shared_bytes(scatter, shape, is_binned, bits, capacity),
        params=BlockSortedParams(
            deal=deal,
            strip=StripParams(
                x=Rows.of(scatter.x),
                updates=Rows.of(updates),
                out=Rows.of(out),
                spare=spare,
                vectors=columns // strips.width,
                lanes=Divisor.of(strips.lanes),
                groups=Divisor.of(strips.groups),
            ),
            strips=Divisor.of(strips.count),
            key_bits=key_bits,
            frequent=frequent,
            spilled=plan.allocate([batches, strips.count, 2, spilled_size], deal.item) if may_spill else None,
            spilled_size=spilled_size,
            slack=slack,
            binned=bins.items if bins else None,
            ends=bins.ends if bins else None,
            ends_stride=bins.ends.shape[2] if bins else 0,
            chunks=chunks,
            chunk=chunk,
            search_step=power_of_two(chunks) // 2,
            prefetch=plan_prefetch(plan, shape.blocks, *cold),
            loads_early=not is_binned and plan.is_settled(deal.indices),
        ),
        is_tuned=True,
        specialise=True,
    )
    if frequent and spare:
        plan_add_spare_rows(plan, scatter, frequent, spare)
