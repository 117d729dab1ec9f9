"""Device memory for kernels' counters and tags. It starts zeroed and outlives each call, so no launch has to clear it.

Kernels on one stream never overlap in their use of it, so a stream needs one area. A captured graph may be
replayed on any stream, so each capture gets its own. Areas are small, and last as long as the process.
"""

import threading
from collections.abc import Hashable

from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import beside_captures, checked, side_stream

_PER_THREAD_STREAM = 2  # this handle means another stream on each thread

_areas: dict[Hashable, tuple[int, int]] = {}  # the address and size of each


def lasting_memory(size: int, device: int, stream: int) -> int:
    """The address of at least `size` bytes, for the kernels about to be launched on the stream."""
    status, is_capturing, capture, *_ = load_driver().cuStreamGetCaptureInfo(stream)
    checked((status,), "asking about a stream")
    thread = threading.current_thread() if stream == _PER_THREAD_STREAM else None  # its number may be used again
    key = (device, stream, thread, int(capture) if is_capturing else 0)
    address, held = _areas.get(key, (0, 0))
    if held < size:  # the smaller one stays allocated, since queued kernels may still use it
        held = max(size, 2 * held)
        _areas[key] = (address := _allocate(held)), held
    return address


def _allocate(size: int) -> int:
    """A capture would forbid these calls, or record them; they must happen now, and once."""
    driver, doing = load_driver(), "allocating counters"
    with beside_captures(), side_stream() as aside:
        address = checked(driver.cuMemAlloc(size), doing)
        checked(driver.cuMemsetD8Async(address, 0, size, aside), doing)
        checked(driver.cuStreamSynchronize(aside), doing)
    return int(address)
