"""Lays a plan's intermediate buffers out in one block, reusing the memory of those that are no longer needed."""

from bisect import insort
from collections import defaultdict

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View

_ALIGNMENT = 512


def lay_out_scratch(plan: Plan) -> tuple[dict[int, int], int]:
    """Each intermediate buffer's offset, and the block's size.

    A buffer lives from the first step that touches it to the last. Steps never overlap in their use of
    memory, since each kernel waits for the one before it.
    """
    results = {view.buffer for view in plan.results if isinstance(view, View)}
    sizes = {
        number: ceil_div(buffer.count * buffer.element.size, _ALIGNMENT) * _ALIGNMENT
        for number, buffer in enumerate(plan.buffers)
        if buffer is not None and buffer.contents is None and number not in results
    }
    touched = [{number for launch in step.launches for number in launch.buffers} for step in plan.steps]
    last_step = {number: position for position, numbers in enumerate(touched) for number in numbers}
    dying: dict[int, list[tuple[int, int]]] = defaultdict(list)
    live: list[tuple[int, int]] = []  # start and end, in order
    offsets: dict[int, int] = {}
    for position, numbers in enumerate(touched):
        born = {number for number in numbers if number in sizes and number not in offsets}
        for number in sorted(born, key=lambda number: (-sizes[number], number)):
            offsets[number] = _first_gap(live, sizes[number])
            insort(live, span := (offsets[number], offsets[number] + sizes[number]))
            dying[last_step[number]].append(span)
        for span in dying.pop(position, ()):
            live.remove(span)
    total = max((offset + sizes[number] for number, offset in offsets.items()), default=0)
    return dict.fromkeys(sizes, 0) | offsets, total


def _first_gap(live: list[tuple[int, int]], size: int) -> int:
    free = 0
    for start, end in live:
        if start - free >= size:
            break
        free = max(free, end)
    return free
