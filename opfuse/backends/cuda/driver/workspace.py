"""Persistent workspaces: device memory for kernels' counters and tags.

A workspace starts zeroed and outlives each call, so no launch has to clear it. Kernels on one stream never overlap in
their use of it, so a stream needs one. A captured graph may be replayed on any stream, so each capture gets its own.
Workspaces are small, and are never freed.
"""

import threading
from collections.abc import Hashable

from opfuse.backends.cuda.driver.contexts import PER_THREAD_STREAM, Context
from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import allocate_filled, checked

_workspaces: dict[Hashable, tuple[int, int]] = {}  # the address and size of each


def workspace_address(size: int, context: Context, stream: int) -> int:
    """Returns the address of at least `size` bytes, for the kernels about to be launched on the stream."""
    info = load_driver().cuStreamGetCaptureInfo(stream)
    if info[0]:
        checked(info, "asking about a stream")
    thread = threading.current_thread() if stream == PER_THREAD_STREAM else None  # a thread's id may be reused
    key = (context, stream, thread, int(info[2]) if info[1] else 0)
    address, capacity = _workspaces.get(key, (0, 0))
    if capacity < size:  # the smaller one stays allocated, since queued kernels may still use it
        capacity = max(size, 2 * capacity)
        _workspaces[key] = (address := allocate_filled(bytes(capacity))), capacity
    return address
