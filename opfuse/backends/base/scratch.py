"""Lays a plan's intermediate buffers out in one block, reusing the memory of those that are no longer needed."""

from bisect import insort
from collections import defaultdict

from opfuse.backends.base.plan import Buffer, Plan, ceil_div
from opfuse.backends.base.views import View

_ALIGNMENT = 512


def scratch_size(buffer: Buffer) -> int:
    return ceil_div(buffer.element.bytes_for(buffer.count), _ALIGNMENT) * _ALIGNMENT


def scratch_sizes(plan: Plan) -> dict[int, int]:
    """Returns the bytes that each intermediate buffer takes."""
    results = {view.buffer for view in plan.results if isinstance(view, View)}
    return {
        number: scratch_size(buffer)
        for number, buffer in enumerate(plan.buffers)
        if buffer is not None and buffer.is_per_call and number not in results
    }


def lay_out_scratch(plan: Plan) -> tuple[dict[int, int], int]:
    """Returns each intermediate buffer's offset, and the block's size, in bytes.

    A buffer is live from the first step that uses it to the last. The next step may reuse its memory, since each
    kernel waits for the previous one before it accesses any.
    """
    sizes = scratch_sizes(plan)
    touched = [{number for launch in step.launches for number in launch.buffers} for step in plan.steps]
    last_step = {number: position for position, numbers in enumerate(touched) for number in numbers}
    freed_after: dict[int, list[tuple[int, int]]] = defaultdict(list)
    live: list[tuple[int, int]] = []  # start and end, in order
    offsets: dict[int, int] = {}
    for position, numbers in enumerate(touched):
        new = {number for number in numbers if number in sizes and number not in offsets}
        for number in sorted(new, key=lambda number: (-sizes[number], number)):
            offsets[number] = _first_gap(live, sizes[number])
            insort(live, span := (offsets[number], offsets[number] + sizes[number]))
            freed_after[last_step[number]].append(span)
        for span in freed_after.pop(position, ()):
            live.remove(span)
    total = max((offset + sizes[number] for number, offset in offsets.items()), default=0)
    return dict.fromkeys(sizes, 0) | offsets, total


def _first_gap(live: list[tuple[int, int]], size: int) -> int:
    """Returns the lowest offset at which `size` bytes overlap no live buffer."""
    free = 0
    for start, end in live:
        if start - free >= size:
            break
        free = max(free, end)
    return free
