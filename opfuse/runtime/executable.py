"""Runs a launch-level function on the GPU: one plan for each layout of the arguments, kept for the next call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from xdsl.dialects import func

from opfuse.cuda.plan import Machine, Plan, ceil_div
from opfuse.cuda.planner import Planner
from opfuse.cuda.views import ALIGNMENT, Layout, View
from opfuse.runtime import launcher
from opfuse.runtime.arrays import DeviceFramework, Held, cupy_framework
from opfuse.runtime.launcher import Ready
from opfuse.runtime.toolkit import gpu, load_cupy, on_device
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError

_SCRATCH_ALIGNMENT = 512


class LoadedPlan:
    """A plan with its kernels loaded, its constants uploaded, and its scratch laid out in one block."""

    def __init__(self, plan: Plan, device: int, upload: Callable[[Array, int], int]) -> None:
        self.plan, self.device = plan, device
        architecture = gpu(device).architecture_for(plan.machine.target)
        self._functions = launcher.load((launch.variant for launch in plan.launches), device, architecture)
        self._own_results = [view for view in plan.results if isinstance(view, View) and plan.buffers[view.buffer]]
        self._constants: dict[int, int] = {}  # buffer -> address
        self._scratch_offsets: dict[int, int] = {}
        self.scratch_bytes = 0
        results = {view.buffer for view in self._own_results}
        for number, buffer in enumerate(plan.buffers):
            if buffer is not None and buffer.contents is not None:
                self._constants[number] = upload(buffer.contents, device)
            elif buffer is not None and number not in results:
                self._scratch_offsets[number] = self.scratch_bytes
                self.scratch_bytes += (
                    ceil_div(buffer.count * buffer.element.size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
                )
        # Allocators hand out the same addresses again and again, so the packed parameters are worth keeping.
        self.ready = lru_cache(maxsize=32)(self._prepare)

    def allocate(
        self, arguments: Sequence[Held | int], framework: DeviceFramework
    ) -> tuple[list[Any], Any, tuple[int, ...]]:
        """The results, the scratch, and the addresses of the arguments, the new results and the scratch."""
        addresses = [argument.address if isinstance(argument, Held) else 0 for argument in arguments]
        results = []
        for view in self.plan.results:
            if isinstance(view, int):
                results.append(view)
            elif view.buffer < len(arguments):
                donated = arguments[view.buffer]
                assert isinstance(donated, Held)
                results.append(donated.array)
            else:
                array, address = framework.empty(view.shape, view.element, self.device)
                results.append(array)
                addresses.append(address)
        scratch, address = framework.scratch(self.scratch_bytes, self.device) if self.scratch_bytes else (None, 0)
        return results, scratch, (*addresses, address)

    def _prepare(self, given: tuple[int, ...], stream: int) -> list[Ready]:
        arguments = len(given) - len(self._own_results) - 1
        addresses = dict(enumerate(given[:arguments])) | self._constants
        addresses |= {view.buffer: address for view, address in zip(self._own_results, given[arguments:], strict=False)}
        addresses |= {number: given[-1] + offset for number, offset in self._scratch_offsets.items()}
        table = [addresses[number] for number in range(len(self.plan.buffers))]
        overlaps = self.plan.machine.is_hopper
        return [
            launcher.prepare(each, self._functions[each.variant], table, stream, overlaps)
            for each in self.plan.launches
        ]


class Executable:
    def __init__(
        self,
        function: func.FuncOp,
        target: str,
        donations: Mapping[int, int],
        check_sizes: Callable[[Sequence[tuple[int, ...] | int]], None],
        tf32: bool = False,
    ) -> None:
        self._planner = Planner(function, donations)
        self._target, self._tf32 = target, tf32
        self._check_sizes = check_sizes
        self._cupy = load_cupy()
        self._constants: dict[tuple[int, bytes], Any] = {}  # they outlive any plan: a CUDA graph may hold them
        self._loaded = lru_cache(maxsize=256)(self._load)
        self.tuning: dict[str, int] = {}

    def _upload(self, contents: Array, device: int) -> int:
        key = (device, contents.tobytes())
        if key not in self._constants:
            array = cupy_framework().from_host(contents, device)
            self._cupy.cuda.get_current_stream().synchronize()  # any stream may read it from now on
            self._constants.setdefault(key, array)
        return self._constants[key].data.ptr

    def _load(self, device: int, layouts: tuple[Any, ...]) -> LoadedPlan:
        self._check_sizes([layout if isinstance(layout, int) else layout[0] for layout in layouts])
        arguments = [layout if isinstance(layout, int) else Layout(*layout) for layout in layouts]
        machine = Machine(self._target, gpu(device).multiprocessors, self._tf32)
        return LoadedPlan(self._planner.plan(arguments, machine, self.tuning), device, self._upload)

    def plan_for(self, arguments: Sequence[Held | int], device: int) -> LoadedPlan:
        layouts = tuple(
            (argument.shape, argument.strides, argument.address % ALIGNMENT) if isinstance(argument, Held) else argument
            for argument in arguments
        )
        return self._loaded(device, layouts)

    def run(self, arguments: Sequence[Held | int], framework: DeviceFramework, device: int) -> list[Any]:
        """Every array must be on the device already. It returns as soon as the kernels are queued."""
        with on_device(self._cupy, device), _reporting_exhaustion():
            loaded = self.plan_for(arguments, device)
            # Freeing the scratch on return is safe: allocators reuse memory in the order of its stream.
            results, _scratch, addresses = loaded.allocate(arguments, framework)
            launcher.start(loaded.ready(addresses, framework.stream(device)))
        return results


@contextmanager
def _reporting_exhaustion() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's and CuPy's share only their name
            raise
        raise OpfuseError(f"the GPU is out of memory: {str(error).partition(chr(10))[0]}") from None
