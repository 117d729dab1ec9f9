"""Plans a sort or a top-k: which sort suits the rows' length, and whether a selection shortens them first."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View, merge_axes
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.ranking.radix_sort import plan_radix_sort
from opfuse.backends.cuda.kernels.ranking.rows import Sorting, SortRows, check_length, cluster_shape
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import SortSpec

_MERGE_THREADS, _MERGE_ITEMS = 128, 8
_RANK_THREADS = 256
_MAX_BLOCK_BYTES = 64 << 10  # of a row that one block sorts
_MIN_SELECTED = 2048  # items in a row, for a selection to cost less than sorting them all
_MIN_SEGMENTED = 1 << 19  # the same, for one cluster to take too long over it
_MIN_TRANSPOSED = 1 << 18  # elements in a tensor whose strided rows are worth copying


class BlockSortParams(Struct):
    rows: Annotated[SortRows, "SortRows<Spec, RANK>"]
    source: Annotated[View | None, "const Item*"]  # [rows, length]; None to read x
    padded: int  # a row's length in the tile


class RankSortParams(Struct):
    rows: Annotated[SortRows, "SortRows<Spec, RANK>"]
    source: Annotated[View | None, "const Item*"]  # the same
    sizes: Annotated[Sequence[Divisor], "Divisor[RANK]"]  # of the items
    tile_rows: Divisor


class RadixSelectParams(Struct):
    x: Annotated[Operand, "Operand<RANK>"]
    target: Annotated[View, "typename Keys::Item*"]  # [rows, segments, k]
    segments: int
    k: int


def plan_sort(plan: Plan, kernel: Kernel[SortSpec]) -> None:
    given = [*kernel.tensors(), *kernel.outputs]
    axis = kernel.spec.axis % len(given[0].shape)
    order = [*(other for other in range(len(given[0].shape)) if other != axis), axis]
    given = [view.permuted(order) for view in given]
    check_length(given[0].shape[-1])
    views = [plan.allocate(view.shape, view.element) if _is_scattered(view) else view for view in given]
    if views[0] != given[0]:
        plan.copy(given[0], views[0])
    _plan_rows(plan, Sorting(kernel.name, kernel.source, *merge_axes(views, 0, len(order) - 1)))
    restore = sorted(range(len(order)), key=order.__getitem__)
    for view, result in zip(views[1:], given[1:], strict=True):
        if view != result:
            plan.copy(view.permuted(restore), result.permuted(restore))


def _is_scattered(view: View) -> bool:
    """Returns whether a transposing copy costs less than accessing the rows where they are."""
    return view.count >= _MIN_TRANSPOSED and view.shape[-1] >= 32 and abs(view.strides[-1]) >= 8 and 1 in view.strides


def _plan_rows(plan: Plan, sorting: Sorting) -> None:
    if segments := _segments(plan, sorting):
        sorting = _plan_selection(plan, sorting, segments)
    if _suits_ranks(plan, sorting):
        _plan_ranks(plan, sorting)
    elif sorting.length * sorting.item_bytes > _MAX_BLOCK_BYTES:
        plan_radix_sort(plan, sorting)
    elif sorting.length > _max_merged(plan, sorting):
        _plan_block_radix(plan, sorting)
    else:
        _plan_merge(plan, sorting)


def _max_merged(plan: Plan, sorting: Sorting) -> int:
    """Returns the longest rows for the merge sort. It packs rows into blocks, but takes longer over each block."""
    if sorting.rows <= plan.device.multiprocessors:
        return 128
    return 256 if sorting.x.element.size <= 2 else 512


def _segments(plan: Plan, sorting: Sorting) -> int:
    """Returns how many segments of each row to select the top k from, or 0 to sort the whole row."""
    most = sorting.length // (4 * sorting.kept) if sorting.length >= _MIN_SELECTED else 0
    if sorting.length < _MIN_SEGMENTED:
        return min(most, 1)
    segments = min(most, max(plan.device.multiprocessors // (2 * sorting.rows), 1))
    cluster, _ = cluster_shape(plan, max(sorting.rows * segments, 1), sorting.length)
    return segments if 3 * sorting.rows * segments * cluster >= plan.device.multiprocessors else 0


def _plan_selection(plan: Plan, sorting: Sorting, segments: int) -> Sorting:
    """Plans the selection, and returns the sort of what it keeps."""
    items = sorting.allocate_items(plan, segments * sorting.kept)
    cluster, threads = cluster_shape(plan, sorting.rows * segments, sorting.length // segments)
    plan.launch(
        f"{sorting.name}_select",
        "kernels/ranking/select.cuh",
        sorting.source,
        instance("RadixSelect", "Spec", sorting.rank, cluster, threads),
        blocks=sorting.rows * segments * cluster,
        threads=threads,
        cluster=cluster,
        params=RadixSelectParams(x=sorting.params().x, target=items, segments=segments, k=sorting.kept),
    )
    return replace(sorting, items=items)


def _block_threads(plan: Plan, sorting: Sorting) -> int:
    """Returns the threads that sort one row: many for the least latency, or few for the least overhead."""
    per_thread = 2 if sorting.rows < plan.device.multiprocessors else 64 // sorting.item_bytes
    return min(max(power_of_two(ceil_div(sorting.length, per_thread)), 256), 1024)


def _plan_block_radix(plan: Plan, sorting: Sorting) -> None:
    threads = _block_threads(plan, sorting)
    per_thread = ceil_div(sorting.length, threads)
    plan.launch(
        f"{sorting.name}_block",
        "kernels/ranking/block_radix.cuh",
        sorting.source,
        instance("BlockRadixSort", sorting.spec, sorting.rank, threads, per_thread),
        blocks=sorting.rows,
        threads=threads,
        shared_bytes=threads * per_thread * sorting.item_bytes,
        params=BlockSortParams(rows=sorting.params(), source=sorting.items, padded=threads * per_thread),
        is_tuned=True,
    )


def _suits_ranks(plan: Plan, sorting: Sorting) -> bool:
    """Returns whether counting ranks is the fastest. Its work grows with the length, but it starts soonest."""
    views = (sorting.x, sorting.values, sorting.indices)
    if any(
        sum(size * max(abs(step), 1) for size, step in zip(x.shape, x.strides, strict=True)) >= 2**30
        or x.count >= 2**30
        for x in views
    ):
        return False
    is_small = sorting.rows * sorting.length**2 <= (128 << 10) * plan.device.multiprocessors
    return sorting.length <= (128 if is_small else 48)


def _plan_ranks(plan: Plan, sorting: Sorting) -> None:
    tile_rows = _RANK_THREADS // sorting.length
    reads_across, writes_across = (0 < abs(x.strides[-2]) < abs(x.strides[-1]) for x in (sorting.x, sorting.values))
    is_selected = sorting.items is not None
    plan.launch(
        f"{sorting.name}_ranks",
        "kernels/ranking/rank_sort.cuh",
        sorting.source,
        instance("RankSort", sorting.spec, sorting.rank, reads_across and not is_selected, writes_across, is_selected),
        blocks=ceil_div(sorting.rows, tile_rows),
        threads=_RANK_THREADS,
        params=RankSortParams(
            rows=sorting.params(),
            source=sorting.items,
            sizes=[Divisor.of(size) for size in (*sorting.x.shape[:-1], sorting.length)],
            tile_rows=Divisor.of(tile_rows),
        ),
    )


def _plan_merge(plan: Plan, sorting: Sorting) -> None:
    padded = power_of_two(sorting.length)
    plan.launch(
        f"{sorting.name}_merge",
        "kernels/ranking/merge_sort.cuh",
        sorting.source,
        instance("MergeSort", sorting.spec, sorting.rank),
        blocks=ceil_div(sorting.rows * padded, _MERGE_THREADS * _MERGE_ITEMS),
        threads=_MERGE_THREADS,
        params=BlockSortParams(rows=sorting.params(), source=sorting.items, padded=padded),
    )
