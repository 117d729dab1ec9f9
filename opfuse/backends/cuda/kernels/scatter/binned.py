"""Plans a scatter that first groups its updates by ranges of destinations: see binned.cuh."""

import math
from dataclasses import replace
from itertools import count
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.kernels.scatter.shared import enough_cells, most_cells
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import I16, I32

_HEADER = "kernels/scatter/binned.cuh"
_GRANULE = 32  # neighbouring destinations that share a bin
_SMALL_CHUNK, _LARGE_CHUNK = (256, 4), (512, 16)  # threads, and updates for each
_BIN_UPDATES = 10  # for each thread
_LEAST_CHUNKS = 32  # in a batch, for each warp of a bin's block to have one
_SMALL_BELOW = 4096  # updates for each multiprocessor


class BinnedParams(Struct):
    x: Annotated[View, "const void*"]
    x_stride: int  # between batches
    out: Annotated[View, "void*"]
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    cells: Annotated[View, "u16*"]  # [batches, chunks, chunk]: each update's destination within its bin
    terms: Annotated[View, "C*"]  # the same shape
    starts: Annotated[View, "u16*"]  # [batches, chunks, bins + 1]: where each bin starts in each chunk
    rows: int  # of `out`
    columns: Divisor
    chunks: int
    chunk: int
    bins: Divisor
    bin_cells: int
    crowded: int  # more updates of one bin in one chunk than chance explains
    bits: int  # of a term in fixed point


def prime_from(least: int) -> int:
    """Returns the first prime, or 1, from `least` on. So many parts spread out indices of any stride."""
    return next(n for n in count(max(least, 1)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def prime_up_to(most: int) -> int:
    return next(n for n in range(max(most, 1), 0, -1) if prime_from(n) == n)


def _bins(plan: Plan, scatter: Scatter) -> tuple[int, int]:
    """Returns the bins in a batch, and the threads of each."""
    (batches, rows, columns), updates = scatter.out.shape, scatter.updates.count // scatter.out.shape[0]
    granules, large_bins = ceil_div(rows * columns, _GRANULE), ceil_div(rows * columns, most_cells(plan, scatter, 1024))
    # In several waves, two blocks to a multiprocessor overlap their phases. Too many bins leave each too short a list.
    threads = 512 if batches * large_bins > plan.device.multiprocessors and large_bins <= 1024 else 1024
    least = ceil_div(granules, most_cells(plan, scatter, threads) // _GRANULE)
    wanted = max(plan.device.multiprocessors * 1024 // threads // batches, updates // (_BIN_UPDATES * threads))
    return max(prime_from(least), prime_up_to(min(wanted, granules, 1000))), threads


def chunk_shape(plan: Plan, updates: View, bins: int) -> tuple[int, int, int]:
    """Returns the threads that group a chunk, the updates of each, and the most bins that they can count."""
    is_few = updates.count // updates.shape[0] < _LEAST_CHUNKS * math.prod(_LARGE_CHUNK) and bins < 128
    is_small = is_few or (updates.count < _SMALL_BELOW * plan.device.multiprocessors and bins < 1024)
    return (*_SMALL_CHUNK, 1023) if is_small else (*_LARGE_CHUNK, 4351)


def binned_nanoseconds(plan: Plan, scatter: Scatter) -> float:
    batches, (bins, _) = scatter.out.shape[0], _bins(plan, scatter)
    threads, per_thread, most_bins = chunk_shape(plan, scatter.updates, bins)
    padded = batches * threads * per_thread * ceil_div(scatter.updates.count // batches, threads * per_thread)
    if not scatter.has_short_offsets or padded >= 2**31 or bins > most_bins:
        return math.inf
    waves = ceil_div(batches * bins, plan.device.multiprocessors)
    crowding = 0.5 * padded / min(batches * bins, plan.device.multiprocessors)  # few bins leave the GPU idle
    return 4000 + 1400 * waves + max(0.008 * scatter.passes * padded, crowding) + 0.0032 * scatter.out.count


def plan_bins(plan: Plan, scatter: Scatter, bins: int, by_rows: bool) -> BinnedParams:
    """Plans the launch that groups the updates by bin: single elements, or the numbers of whole rows."""
    indices, updates = scatter.distinct_indices, scatter.updates.sliced(2, slice(1 if by_rows else None))
    (batches, length, columns), rows = updates.shape, scatter.out.shape[1]
    threads, per_thread, most_bins = chunk_shape(plan, updates, bins)
    chunk, term, together = threads * per_thread, I32 if by_rows else updates.element.compute, min(columns, _GRANULE)
    chunks = ceil_div(length * columns, chunk)
    params = BinnedParams(
        x=scatter.x,
        x_stride=scatter.x.strides[0],
        out=scatter.out,
        indices=Operand.of(indices, 3),
        updates=Operand.of(updates, 3),
        cells=plan.allocate([batches, chunks, chunk], I16),
        terms=plan.allocate([batches, chunks, chunk], term),
        starts=plan.allocate([batches, chunks, bins + 1], I16),
        rows=rows,
        columns=Divisor.of(columns),
        chunks=chunks,
        chunk=chunk,
        bins=Divisor.of(bins),
        bin_cells=ceil_div(rows * columns, _GRANULE * bins) * _GRANULE,
        crowded=int(chunk / bins + 6 * math.sqrt(chunk / bins * together) + 6 * together),
        bits=scatter.fixed_point_bits,
    )
    plan.launch(
        f"{scatter.name}_bins",
        _HEADER,
        scatter.source,
        instance("BinUpdates", "Spec", indices.element, threads, per_thread, most_bins, by_rows),
        blocks=batches * chunks,
        threads=threads,
        shared_bytes=4 * most_bins + chunk * (term.size + 2) + 256,
        params=params,
    )
    return params


def plan_binned(plan: Plan, scatter: Scatter) -> None:
    if not scatter.x.sliced(0, slice(1)).is_contiguous:
        scatter = replace(scatter, x=plan.copy(scatter.x, scatter.out))
    batches, (bins, threads) = scatter.out.shape[0], _bins(plan, scatter)
    params = plan_bins(plan, scatter, bins, False)
    cells = enough_cells(plan, scatter, threads, params.bin_cells)
    busy_warps = ceil_div(params.chunks, min(ceil_div(params.chunks, threads // 32), 32))
    per_lane = 1.2 * scatter.updates.count / (batches * bins * 32 * min(busy_warps, threads // 32))
    batch = next((each for each in (1, 2, 4, 8) if per_lane <= each), 8 if scatter.x.element.size == 8 else 12)
    plan.launch(
        f"{scatter.name}_binned",
        _HEADER,
        scatter.source,
        instance("BinnedScatter", "Spec", threads, cells, batch),
        blocks=batches * bins,
        threads=threads,
        shared_bytes=cells * scatter.cell_bytes + 32,
        params=params,
        is_tuned=True,
    )
