"""Plans a scatter that first groups its updates by ranges of destinations: see binned.cuh."""

import math
from dataclasses import replace
from itertools import count
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.prefetch import Prefetch, plan_prefetch
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.kernels.scatter.shared import (
    RUN_WIDTH,
    enough_cells,
    held_vectors,
    is_aligned_alike,
    most_cells,
)
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import I16

_HEADER = "kernels/scatter/binned.cuh"
_GRANULE = 32  # neighbouring destinations that share a bin
_LARGE_CHUNK = (512, 16)  # threads, and updates for each
_BIN_UPDATES = 10  # for each thread
_LEAST_CHUNKS = 32  # in a batch, for each warp of a bin's block to have one
_FEW_UPDATES = 1 << 16
_SMALL_BELOW = 4096  # updates for each multiprocessor


class BinnedParams(Struct):
    x: Annotated[View, "const void*"]
    x_stride: int  # between batches
    out: Annotated[View, "void*"]
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    cells: Annotated[View, "u16*"]  # [batches, chunks, chunk]: each update's destination within its bin
    terms: Annotated[View, "C*"]  # the same shape
    ends: Annotated[View, "u16*"]  # [batches, chunks, ends_stride]: where each bin ends in each chunk
    ends_stride: int
    rows: int  # of `out`
    columns: Divisor
    chunks: int
    chunk: int
    bins: Divisor
    bin_cells: int
    crowded: int  # more updates of one bin in one chunk than chance explains
    bits: int  # of a term in fixed point
    prefetch: Prefetch
    loads_early: bool = False  # x, before the previous kernel ends


def prime_from(least: int) -> int:
    """Returns the first prime, or 1, from `least` on. So many parts spread out indices of any stride."""
    return next(n for n in count(max(least, 1)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def prime_up_to(most: int) -> int:
    return next(n for n in range(max(most, 1), 0, -1) if prime_from(n) == n)


def _cells(scatter: Scatter) -> int:
    """Returns the cells of a batch, with those that may be skipped to align the others."""
    return math.prod(scatter.out.shape[1:]) + RUN_WIDTH - 1


def _bins(plan: Plan, scatter: Scatter) -> tuple[int, int]:
    """Returns the bins in a batch, and the threads of each."""
    batches, updates = scatter.out.shape[0], scatter.updates.count // scatter.out.shape[0]
    granules, large_bins = (
        ceil_div(_cells(scatter), _GRANULE),
        ceil_div(_cells(scatter), most_cells(plan, scatter, 1024)),
    )
    # In several waves, two blocks to a multiprocessor overlap their phases. Too many bins leave each too short a list.
    threads = 512 if batches * large_bins > plan.device.multiprocessors and large_bins <= 1024 else 1024
    resident = 1024 // threads
    if scatter.updates.count <= _FEW_UPDATES and batches * large_bins <= plan.device.multiprocessors // 2:
        threads, resident = 512, 1  # more warps would only repeat the search for them
    least = ceil_div(granules, most_cells(plan, scatter, threads) // _GRANULE)
    wanted = max(plan.device.multiprocessors * resident // batches, updates // (_BIN_UPDATES * threads))
    return max(prime_from(least), prime_up_to(min(wanted, granules, 1000))), threads


def _chunk_shape(plan: Plan, updates: View, bins: int) -> tuple[int, int, int]:
    """Returns the threads that group a chunk, the updates of each, and the most bins that they can count."""
    is_few = updates.count // updates.shape[0] < _LEAST_CHUNKS * math.prod(_LARGE_CHUNK) and bins < 128
    is_small = is_few or (updates.count < _SMALL_BELOW * plan.device.multiprocessors and bins < 1024)
    many = updates.count / (512 * plan.device.multiprocessors)
    return (256 if many < 1 else 512, 2 if many < 0.5 else 4, 1023) if is_small else (*_LARGE_CHUNK, 4351)


def binned_nanoseconds(plan: Plan, scatter: Scatter) -> float:
    batches, (bins, _) = scatter.out.shape[0], _bins(plan, scatter)
    threads, per_thread, most_bins = _chunk_shape(plan, scatter.updates, bins)
    padded = batches * threads * per_thread * ceil_div(scatter.updates.count // batches, threads * per_thread)
    if not scatter.has_short_offsets or padded >= 2**31 or bins > most_bins:
        return math.inf
    crowding = 0.5 * padded / min(batches * bins, plan.device.multiprocessors)  # few bins leave the GPU idle
    storing = scatter.out.count * (0.0013 + 0.00035 * scatter.x.element.size)
    return 3800 + max(0.0063 * scatter.passes * padded, crowding) + storing


def _plan_bins(plan: Plan, scatter: Scatter, bins: int) -> BinnedParams:
    """Plans the launch that groups the updates by bin."""
    indices, updates = scatter.distinct_indices, scatter.updates
    (batches, length, columns), rows = updates.shape, scatter.out.shape[1]
    threads, per_thread, _ = _chunk_shape(plan, updates, bins)
    each = next(count for count in (1, 2, 5, 9) if count * threads > bins)
    chunk, term, together = threads * per_thread, updates.element.compute, min(columns, _GRANULE)
    chunks = ceil_div(length * columns, chunk)
    params = BinnedParams(
        x=scatter.x,
        x_stride=scatter.x.strides[0],
        out=scatter.out,
        indices=Operand.of(indices, 3),
        updates=Operand.of(updates, 3),
        cells=plan.allocate([batches, chunks, chunk], I16),
        terms=plan.allocate([batches, chunks, chunk], term),
        ends=plan.allocate([batches, chunks, ends_stride := ceil_div(bins, 16) * 16], I16),
        ends_stride=ends_stride,
        rows=rows,
        columns=Divisor.of(columns),
        chunks=chunks,
        chunk=chunk,
        bins=Divisor.of(bins),
        bin_cells=ceil_div(_cells(scatter), _GRANULE * bins) * _GRANULE,
        crowded=int(chunk / bins + 6 * math.sqrt(chunk / bins * together) + 6 * together),
        bits=scatter.fixed_point_bits,
        prefetch=plan_prefetch(plan, batches * chunks, indices, updates),
    )
    plan.launch(
        f"{scatter.name}_bins",
        _HEADER,
        scatter.source,
        instance("BinUpdates", "Spec", indices.element, threads, per_thread, each),
        blocks=batches * chunks,
        threads=threads,
        shared_bytes=4 * each * threads + chunk * (term.size + 2) + 256,
        params=params,
        specialise=True,
    )
    return params


def plan_binned(plan: Plan, scatter: Scatter) -> None:
    if is_copied := not scatter.x.sliced(0, slice(1)).is_contiguous:
        scatter = replace(scatter, x=plan.copy(scatter.x, scatter.out))
    batches, (bins, threads) = scatter.out.shape[0], _bins(plan, scatter)
    params = _plan_bins(plan, scatter, bins)
    cells = enough_cells(plan, scatter, threads, params.bin_cells)
    busy_warps = ceil_div(params.chunks, min(ceil_div(params.chunks, threads // 32), 32))
    per_lane = 1.2 * scatter.updates.count / (batches * bins * 32 * min(busy_warps, threads // 32))
    batch = next((each for each in (1, 2, 4, 8) if per_lane <= each), 8 if scatter.x.element.size == 8 else 12)
    held = held_vectors(scatter, params.bin_cells, threads)
    prefetch, loads_early = plan_prefetch(plan, batches * bins, scatter.x), not is_copied and plan.is_settled(scatter.x)
    plan.launch(
        f"{scatter.name}_binned",
        _HEADER,
        scatter.source,
        instance("BinnedScatter", "Spec", threads, cells, batch, held, is_aligned_alike(scatter.x, scatter.out)),
        blocks=batches * bins,
        threads=threads,
        shared_bytes=cells * scatter.cell_bytes + 48,
        params=replace(params, prefetch=prefetch, loads_early=loads_early),
        is_tuned=True,
        specialise=True,
    )
