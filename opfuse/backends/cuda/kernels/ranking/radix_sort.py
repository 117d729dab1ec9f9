"""Plans a radix sort: a histogram, and then a pass for each byte of the key."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.ranking.rows import Sorting, SortRows
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import I32

_DIGITS = 256
_HISTOGRAM_THREADS, _HISTOGRAM_ITEMS = 1024, 8192
_HEADER = "kernels/ranking/radix_sort.cuh"


class RadixParams(Struct):
    rows: Annotated[SortRows, "SortRows<Spec, RANK>"]
    source: Annotated[View | None, "const Item*"]  # [rows, length]; None to read x
    buffers: Annotated[Sequence[View | None], "Item*[2]"]  # the same; the passes write them in turn
    counts: Annotated[View, "u32*"]  # [rows, parts, passes, digits]; then each digit's first position, in part 0
    needed: Annotated[View, "u32*"]  # for each row, a bit for each pass in whose digit the keys differ
    statuses: Annotated[View, "u32*"]  # [passes, rows, tiles, digits]
    arrivals: Annotated[View | None, "u32*"]  # of the parts of each row
    parts: int  # of a row, in the histogram
    tiles: int  # of a row, in a pass
    digit: int  # the pass's, from the least significant


def _tile(plan: Plan, sorting: Sorting) -> tuple[int, int, int]:
    """Returns a pass's threads, items for each thread, and blocks for each multiprocessor."""
    share, is_wide = sorting.rows * sorting.length // plan.device.multiprocessors, sorting.item_bytes > 8
    # Tiles that start together look back past each other, so one wave of them should be few.
    if share <= 4096:
        return 512, 4, 2
    if share <= 8192 and not is_wide and sorting.length >= 32768:
        return 1024, 8, 1
    return (512, 8, 2) if is_wide else (384, 11, 3)


def plan_radix_sort(plan: Plan, sorting: Sorting) -> None:
    rows, length, passes = sorting.rows, sorting.length, sorting.x.element.size
    threads, per_thread, resident = _tile(plan, sorting)
    tiles = ceil_div(length, threads * per_thread)
    parts = max(min(plan.device.multiprocessors // rows, ceil_div(length, _HISTOGRAM_ITEMS)), 1)
    params = RadixParams(
        rows=sorting.params(),
        source=sorting.items,
        buffers=[sorting.allocate_items(plan, length) if passes > number else None for number in (1, 2)],
        counts=plan.allocate([rows, parts, passes, _DIGITS], I32),
        needed=plan.allocate([rows], I32),
        statuses=plan.allocate([passes, rows, tiles, _DIGITS], I32),
        arrivals=plan.counters(rows) if parts > 1 else None,
        parts=parts,
        tiles=tiles,
        digit=0,
    )
    plan.launch(
        f"{sorting.name}_histogram",
        _HEADER,
        sorting.source,
        instance("RadixHistogram", sorting.spec, sorting.rank),
        blocks=rows * parts,
        threads=_HISTOGRAM_THREADS,
        params=params,
    )
    for digit in range(passes):
        plan.launch(
            f"{sorting.name}_radix",
            _HEADER,
            sorting.source,
            instance("RadixPass", sorting.spec, sorting.rank, threads, per_thread, resident),
            blocks=rows * tiles,
            threads=threads,
            shared_bytes=threads * per_thread * sorting.item_bytes,
            params=replace(params, digit=digit),
            is_tuned=True,
        )
