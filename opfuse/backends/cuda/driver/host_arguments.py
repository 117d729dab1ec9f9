"""Passes small host arrays by value: a kernel's parameters carry them into memory of the call's own."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from opfuse.backends.base.plan import Variant, ceil_div
from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.contexts import Context

MAX_BYTES = 4096  # of one array; a larger one is copied in the ordinary way
_CHUNK = 1008  # the bytes that one launch carries
UPLOAD = Variant("upload", "device/upload.cuh", "", instance("Upload", _CHUNK // 8), 16 + _CHUNK, 128, 0, False)


class HostArguments:
    """The arguments of one plan that are passed by value, and where each goes."""

    def __init__(self, sizes: Sequence[tuple[int, int]], context: Context, architecture: str) -> None:
        """`sizes` has the number and the bytes of each argument."""
        self._slots: list[tuple[int, int, int, int]] = []
        self.bytes = 0
        for number, size in sizes:
            room = ceil_div(size or 1, ALIGNMENT) * ALIGNMENT
            self._slots.append((number, self.bytes, size, room))
            self.bytes += room
        self._function = launcher.load([UPLOAD], context, architecture)[UPLOAD]
        self._overlaps = architecture == "sm_90a"

    def upload(self, arguments: Sequence[Any], addresses: list[int], target: int, stream: int) -> None:
        """Queues the upload to `target`, and replaces their host addresses with device ones.

        An argument is a NumPy array with any strides, or else is contiguous at its address.
        """
        payload = b""
        for number, offset, size, room in self._slots:
            given = arguments[number]
            is_numpy = isinstance(given, (np.ndarray, np.generic))
            payload += (given.tobytes() if is_numpy else ctypes.string_at(addresses[number], size)).ljust(room, b"\0")
            addresses[number] = target + offset
        config = launcher.driver_config(UPLOAD.threads, 0, 1, 1, stream, self._overlaps)
        for start in range(0, self.bytes, _CHUNK):
            chunk = payload[start : start + _CHUNK]
            block = array("Q", bytes(24) + chunk.ljust(_CHUNK, b"\0"))  # a pointer to the parameters, then those
            address = block.buffer_info()[0]
            block[0], block[1], block[2] = address + 8, target + start, len(chunk) // 8
            launcher.start([(config, self._function, address)])
