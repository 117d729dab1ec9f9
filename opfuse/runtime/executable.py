"""Runs a launch-level function on the GPU, with one plan for each layout of the arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from xdsl.dialects import func

from opfuse.cuda.plan import Machine, Plan
from opfuse.cuda.planner import Planner
from opfuse.cuda.views import ALIGNMENT, Layout
from opfuse.runtime import launcher
from opfuse.runtime.arrays import DeviceFramework, Held, cupy_framework
from opfuse.runtime.loaded_plan import LoadedPlan
from opfuse.runtime.toolkit import gpu, load_cupy, on_device
from opfuse.runtime.tuner import fastest_option
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError


class Executable:
    def __init__(
        self,
        function: func.FuncOp,
        target: str,
        donations: Mapping[int, int],
        check_sizes: Callable[[Sequence[tuple[int, ...] | int]], None],
        tf32: bool,
        autotune: bool,
    ) -> None:
        self._planner = Planner(function, donations)
        self._target, self._tf32, self._autotune = target, tf32, autotune
        self._check_sizes = check_sizes
        self._cupy = load_cupy()
        self._constants: dict[tuple[int, bytes], Any] = {}  # they outlive any plan: a CUDA graph may hold them
        self._loaded = lru_cache(maxsize=256)(self._load)
        self._tuning: dict[str, str] = {}

    def _upload(self, contents: Array, device: int) -> int:
        key = (device, contents.tobytes())
        if key not in self._constants:
            array = cupy_framework().from_host(contents, device)
            self._cupy.cuda.get_current_stream().synchronize()  # any stream may read it from now on
            self._constants.setdefault(key, array)
        return self._constants[key].data.ptr

    def _plan(self, device: int, layouts: tuple[Any, ...], tuning: Mapping[str, str]) -> Plan:
        arguments = [layout if isinstance(layout, int) else Layout(*layout) for layout in layouts]
        return self._planner.plan(arguments, Machine(self._target, gpu(device).multiprocessors, self._tf32), tuning)

    def _load(self, device: int, layouts: tuple[Any, ...]) -> LoadedPlan:
        self._check_sizes([layout if isinstance(layout, int) else layout[0] for layout in layouts])
        return LoadedPlan(self._plan(device, layouts, self._tuning), device, self._upload)

    def plan_for(self, arguments: Sequence[Held | int], device: int) -> LoadedPlan:
        layouts = tuple(
            (argument.shape, argument.strides, argument.address % ALIGNMENT) if isinstance(argument, Held) else argument
            for argument in arguments
        )
        loaded = self._loaded(device, layouts)
        for step in loaded.plan.steps if self._autotune else ():
            if step.choice is not None and step.choice.problem not in self._tuning:
                plan_with = partial(self._plan, device, layouts)
                self._tuning[step.choice.problem] = fastest_option(step, plan_with, arguments, device, self._upload)
                self._loaded.cache_clear()
        return self._loaded(device, layouts) if self._autotune else loaded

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
