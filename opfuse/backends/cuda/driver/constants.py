"""A program's constants on the GPU."""

import threading
import weakref
from typing import Any

from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.runtime.arrays import cupy_framework
from opfuse.support.elements import Array

_RETIRED_BYTES = 64 << 20

# Those of dropped programs. Kernels on any stream may yet read them, and CuPy's pool would reuse them at once.
_retired: list[Any] = []
_releasing = threading.Lock()


class Constants:
    """They outlive any one plan, since a CUDA graph may hold their addresses."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, bytes], Any] = {}
        weakref.finalize(self, _retired.extend, self._arrays.values())

    def address_of(self, contents: Array, device: int) -> int:
        """The device must be the current one."""
        key = (device, contents.tobytes())
        if key not in self._arrays:
            _release_retired()
            array = cupy_framework().from_host(contents, device)
            load_cupy().cuda.get_current_stream().synchronize()  # any stream may read it from now on
            self._arrays.setdefault(key, array)
        return self._arrays[key].data.ptr


def _release_retired() -> None:
    """It has to wait for the GPU, so it lets them pile up first."""
    with _releasing:
        arrays = _retired[:]
        if sum(array.data.mem.size for array in arrays) > _RETIRED_BYTES:
            for device in {array.device.id for array in arrays}:
                load_cupy().cuda.Device(device).synchronize()
            del _retired[: len(arrays)]
