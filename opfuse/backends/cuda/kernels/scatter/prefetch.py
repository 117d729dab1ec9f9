"""Plans the prefetch of a small scatter's operands into L2: see prefetch.cuh."""

from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import I8

_MAX_BYTES = 16 << 20  # of all the spans: a third of L2
_PIECE = 512  # bytes


class PrefetchedBytes(Struct):
    data: Annotated[View | None, "const u8*"]
    bytes: int
    share: int  # of a block, in bytes


class Prefetch(Struct):
    spans: Annotated[Sequence[PrefetchedBytes], "PrefetchedBytes[3]"]
    blocks: int  # that take a share


def _aligned_bytes(view: View) -> View:
    """Returns the aligned vectors that lie between the view's first and last bytes."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    start, stop = (view.element.size * (view.offset + each) for each in (0, last + 1))
    start += -(start + view.misalignment) % ALIGNMENT
    size = max(stop - start, 0) // ALIGNMENT * ALIGNMENT
    return View(view.buffer, I8, (size,), (1,), start, view.misalignment)


def plan_prefetch(plan: Plan, blocks: int, *views: View | None) -> Prefetch:
    """Returns the memory of those views that fit, in order. What a kernel has just written is in L2 already."""
    spans, left, blocks = [], _MAX_BYTES, min(blocks, plan.device.multiprocessors)
    for view in views:
        if view is None or view.buffer not in plan.unwritten or min(view.strides) < 0:
            continue
        whole = _aligned_bytes(view)
        if 0 < whole.count <= min(left, 2 * view.distinct_bytes):
            spans.append(
                PrefetchedBytes(data=whole, bytes=whole.count, share=ceil_div(whole.count, _PIECE * blocks) * _PIECE)
            )
            left -= whole.count
    return Prefetch(spans=spans + [PrefetchedBytes(data=None, bytes=0, share=0)] * (3 - len(spans)), blocks=blocks)
