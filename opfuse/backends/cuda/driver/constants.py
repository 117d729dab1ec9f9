"""A program's constants on the GPU."""

import threading
import weakref
from typing import NamedTuple

from opfuse.backends.cuda.driver.contexts import Context
from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import allocate_filled, checked, relaxed_capture_mode
from opfuse.support.elements import Array

_RETIRED_BYTES = 64 << 20


class _Allocation(NamedTuple):
    context: Context
    address: int
    size: int


_retired: list[_Allocation] = []  # of dropped programs, which kernels on any stream may still be reading
_releasing = threading.Lock()


class Constants:
    """Uploads each constant once. They outlive any one plan, since a CUDA graph may hold their addresses."""

    def __init__(self) -> None:
        self._allocations: dict[tuple[Context, bytes], _Allocation] = {}
        weakref.finalize(self, _retired.extend, self._allocations.values())

    def address_of(self, contents: Array, context: Context) -> int:
        """Returns the constant's address in the context, which must be current."""
        key = (context, data := contents.tobytes())
        if key not in self._allocations:
            _release_retired(context)
            size = max(len(data), 512)  # the driver's smallest allocation
            self._allocations.setdefault(key, _Allocation(context, allocate_filled(data.ljust(size, b"\0")), size))
        return self._allocations[key].address


def _release_retired(context: Context) -> None:
    """Frees the context's retired constants once there are many, since it has to wait for the GPU first."""
    with _releasing:
        allocations = [each for each in _retired[:] if each.context is context]
        if sum(each.size for each in allocations) > _RETIRED_BYTES:
            with relaxed_capture_mode():
                checked(load_driver().cuCtxSynchronize(), "freeing constants")
                for each in allocations:
                    _retired.remove(each)
                    load_driver().cuMemFree(each.address)
