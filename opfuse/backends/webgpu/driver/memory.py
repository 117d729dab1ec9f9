"""A device's buffers, and their reuse. A new buffer has to be cleared, and needs new bind groups."""

import heapq
import itertools
from collections import defaultdict, deque
from typing import Any, NamedTuple

from opfuse.backends.base.plan import ceil_div, power_of_two
from opfuse.backends.webgpu.limits import check_limit

STORAGE, READBACK = "STORAGE | COPY_SRC | COPY_DST", "MAP_READ | COPY_DST"
_IDLE_BYTES = 1 << 30
_serials = itertools.count(1)


class Buffer(NamedTuple):
    serial: int  # distinct within the process
    handle: Any
    size: int
    usage: str


class Allocation:
    """A buffer that returns to its pool when it is dropped. Work that is already submitted runs before its next use."""

    def __init__(self, buffer: Buffer, returned: deque[Buffer]) -> None:
        self.buffer, self._returned = buffer, returned

    def discard(self) -> None:
        """Keeps the buffer from returning."""
        self._returned = deque()

    def __del__(self) -> None:
        self._returned.append(self.buffer)


def rounded_size(size: int) -> int:
    """Returns the size of the buffer that would hold so many bytes: whole vectors, and less than a quarter more."""
    step = max(power_of_two(size) // 8, 256)
    return max(ceil_div(size, step), 1) * step


class Pool:
    """Hands out buffers. The caller holds the device's lock."""

    def __init__(self, device: Any) -> None:
        self._device, self._limit = device, device.limits["max-buffer-size"] // 256 * 256
        self._returned: deque[Buffer] = deque()  # a finaliser may run on any thread, at any time
        self._idle: dict[tuple[int, str], list[Buffer]] = defaultdict(list)
        self._idle_bytes = 0
        self._handles: dict[int, Any] = {}  # or the collector would free one along with its allocation

    def take(self, size: int, usage: str = STORAGE) -> Allocation:
        """Returns the oldest idle buffer that fits, so that like calls get the same ones, or else a new one."""
        check_limit("a tensor takes {} bytes", size, "max-buffer-size", self._limit)
        while self._returned:
            buffer = self._returned.popleft()
            heapq.heappush(self._idle[buffer.size, buffer.usage], buffer)
            self._idle_bytes += buffer.size
        size = min(rounded_size(size), self._limit)
        if idle := self._idle[size, usage]:
            self._idle_bytes -= size
            return Allocation(heapq.heappop(idle), self._returned)
        if self._idle_bytes > _IDLE_BYTES:
            self.release_idle()
        serial = next(_serials)
        self._handles[serial] = self._device.create_buffer(size=size, usage=usage)
        return Allocation(Buffer(serial, self._handles[serial], size, usage), self._returned)

    def release_idle(self) -> None:
        for buffer in itertools.chain(*self._idle.values()):
            self._handles.pop(buffer.serial).destroy()  # a cached bind group may still refer to it
        self._idle.clear()
        self._idle_bytes = 0
