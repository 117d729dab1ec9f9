"""Deals the rows of a scatter's result out to bins, and plans the launch that groups the updates: see row_bins.cuh."""

from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.prefetch import Prefetch, plan_prefetch
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import I16, I32, I64, Element

THREADS = 256
MAX_BINS = MAX_CHUNKS = 1024
MAX_BINNED = MAX_CHUNKS * THREADS * 16  # updates in a batch


class RowBins(Struct):
    indices: Annotated[View, "const u8*"]
    batch_stride: int  # in bytes, as is the next
    stride: int
    length: int  # of the indices
    rows: int  # of the result
    bins: Divisor  # an odd number
    inverse: int  # of that, modulo 2^32
    granules: int  # in a bin, at most
    granule_bits: int
    number_bits: int  # of an update's number

    @staticmethod
    def of(indices: View, rows: int, bins: int, granule: int, spare_rows: int) -> "RowBins":
        return RowBins(
            indices=indices,
            batch_stride=indices.strides[0] * indices.element.size,
            stride=indices.strides[1] * indices.element.size,
            length=indices.shape[1],
            rows=rows,
            bins=Divisor.of(bins),
            inverse=pow(bins, -1, 2**32),
            granules=ceil_div(rows + spare_rows * granule, granule * bins),
            granule_bits=granule.bit_length() - 1,
            number_bits=(indices.shape[1] - 1).bit_length(),
        )

    @property
    def keys(self) -> int:
        """The most rows in a bin."""
        return self.granules << self.granule_bits

    @property
    def item(self) -> Element:
        return I32 if self.keys << self.number_bits < 2**32 else I64


class BinRowsParams(Struct):
    deal: RowBins
    items: Annotated[View, "Item*"]  # [batches, chunks, chunk]
    ends: Annotated[View, "u16*"]  # [batches, chunks, digits]: where each bin ends in each chunk
    chunks: Divisor
    frequent: Annotated[View | None, "const FrequentRows*"]
    prefetch: Prefetch
    loads_early: bool  # before the previous kernel ends


def digit_bits(digits: int) -> int:
    """Returns the bits of a counting sort that takes so many digits, if one does."""
    return min(max((digits - 1).bit_length(), 8), 10)


def _chunk_size(plan: Plan, batches: int, length: int) -> int:
    """Returns how many updates a block groups."""
    many = batches * length / (THREADS * plan.device.multiprocessors)  # for each thread, with a block on each
    per_thread = 2 if many <= 1 else 4 if many <= 8 else 8 if many <= 16 else 16
    return THREADS * max(per_thread, power_of_two(ceil_div(length, THREADS * MAX_CHUNKS)))


def plan_row_bins(plan: Plan, scatter: Scatter, deal: RowBins, frequent: View | None) -> BinRowsParams:
    batches, chunk = scatter.sizes[0], _chunk_size(plan, *scatter.sizes[:2])
    chunks, bits = ceil_div(deal.length, chunk), digit_bits(deal.bins.size)
    params = BinRowsParams(
        deal=deal,
        items=plan.allocate([batches, chunks, chunk], deal.item),
        ends=plan.allocate([batches, chunks, 1 << bits], I16),
        chunks=Divisor.of(chunks),
        frequent=frequent,
        prefetch=plan_prefetch(plan, batches * chunks, deal.indices),
        loads_early=plan.is_settled(deal.indices),
    )
    plan.launch(
        f"{scatter.name}_row_bins",
        "kernels/scatter/row_bins.cuh",
        "",
        instance("BinRows", deal.indices.element, f"u{deal.item.bits}", chunk // THREADS, bits, bool(frequent)),
        blocks=batches * chunks,
        threads=THREADS,
        shared_bytes=(THREADS // 8 << bits) + chunk * deal.item.size + 64,
        params=params,
        is_tuned=True,
        specialise=True,
    )
    return params
