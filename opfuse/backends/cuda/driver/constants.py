"""A program's constants on the GPU."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opfuse.backends.base.backend import EntryPoint
from opfuse.backends.base.plan import Launch, Plan
from opfuse.backends.base.preparation import prepare
from opfuse.backends.base.views import ALIGNMENT, Layout
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.arrays import CudaFramework
from opfuse.backends.cuda.driver.contexts import Context, on_device
from opfuse.backends.cuda.driver.discovery import gpu, load_driver
from opfuse.backends.cuda.driver.driver import allocate_filled, checked, relaxed_capture_mode, side_stream
from opfuse.backends.cuda.driver.parameters import Parameters
from opfuse.runtime.arrays import ArrayInfo
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError

_RETIRED_BYTES = 64 << 20
_SMALLEST = 512  # of the driver's allocations


class _Allocation(NamedTuple):
    context: Context
    address: int
    size: int


_retired: list[_Allocation] = []  # of dropped programs, which kernels on any stream may still be reading
_releasing = threading.Lock()


class Constants:
    """Holds the constant arguments, the literals, and what plans derive from either.

    They outlive any one plan, since a CUDA graph may hold their addresses.
    """

    def __init__(self, entry: EntryPoint) -> None:
        numbered = enumerate(entry.constants, len(entry.function.args) - len(entry.constants))
        self._arguments = {number: each for number, each in numbered if isinstance(each, ArrayInfo)}
        self.layouts = [
            each if isinstance(each, int) else Layout(each.shape, each.strides, each.address % ALIGNMENT)
            for each in entry.constants
        ]
        self._allocations: dict[Hashable, _Allocation] = {}
        self._derived: dict[Context, dict[Hashable, Sequence[int]]] = {}
        weakref.finalize(self, _retired.extend, self._allocations.values())
        for framework, device in {(each.framework, each.device) for each in self._arguments.values()}:
            assert isinstance(framework, CudaFramework) and device is not None
            _wait_for(framework, device)

    def addresses(self, plan: Plan, context: Context) -> dict[int, int]:
        """Returns the address of each of the plan's constant buffers, filled. The context must be current."""
        for each in self._arguments.values():
            if each.device != context.device:
                raise OpfuseError(f"a constant is on GPU {each.device}, and this call is on GPU {context.device}")
        addresses = {number: each.address for number, each in self._arguments.items()}
        for number, buffer in enumerate(plan.buffers):
            if buffer is not None and buffer.contents is not None:
                addresses[number] = self._address_of(buffer.contents, context)
        architecture = gpu(context.device).architecture_for(plan.device.target)

        def run(launches: Sequence[Launch]) -> None:
            functions = launcher.load((each.variant for each in launches), context, architecture)
            offsets = np.array([addresses.get(number, 0) for number in range(len(plan.buffers))], np.int64)
            parameters = Parameters(launches, np.zeros_like(offsets), offsets)
            pointers, _table = parameters.locate(_words := parameters.bind(np.zeros(1, np.int64)))
            with relaxed_capture_mode(), side_stream() as aside:
                for (each, _), pointer in zip(launches, pointers, strict=True):
                    sizes = (each.variant.threads, each.variant.shared_bytes, each.blocks, each.cluster)
                    config = launcher.driver_config(*sizes, int(aside), False)
                    launcher.start([(config, functions[each.variant], pointer)])
                checked(load_driver().cuStreamSynchronize(aside), "repacking constants")

        prepare(plan, addresses, self._derived.setdefault(context, {}), partial(self._allocate, context), run)
        return addresses

    def _allocate(self, context: Context, size: int) -> int:
        _release_retired(context)
        with relaxed_capture_mode():
            address = int(checked(load_driver().cuMemAlloc(max(size, _SMALLEST)), "allocating memory"))
        self._allocations[context, address] = _Allocation(context, address, size)
        return address

    def _address_of(self, contents: Array, context: Context) -> int:
        key = (context, data := contents.tobytes())
        if key not in self._allocations:
            _release_retired(context)
            size = max(len(data), _SMALLEST)
            self._allocations.setdefault(key, _Allocation(context, allocate_filled(data.ljust(size, b"\0")), size))
        return self._allocations[key].address


def _wait_for(framework: CudaFramework, device: int) -> None:
    """Waits for the work that writes the constants, since calls may read them on any stream."""
    driver, doing, stream = load_driver(), "waiting for the constants", framework.stream(device)
    with on_device(device), relaxed_capture_mode():
        if checked(driver.cuStreamIsCapturing(stream), doing):
            raise OpfuseError("a program with constants cannot be compiled while a CUDA graph is being captured")
        checked(driver.cuStreamSynchronize(stream), doing)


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
