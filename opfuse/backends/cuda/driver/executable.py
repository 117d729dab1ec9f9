"""Runs a launch-level function on the GPU, with one plan for each layout of the arguments."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from xdsl.dialects import func

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import ALIGNMENT, Layout
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.constants import Constants
from opfuse.backends.cuda.driver.discovery import gpu, load_cupy, on_device
from opfuse.backends.cuda.driver.loaded_plan import LoadedPlan
from opfuse.backends.cuda.driver.tuner import fastest_option
from opfuse.runtime.arrays import DeviceFramework, Held, arrays_and_addresses
from opfuse.runtime.signature import Signature
from opfuse.support.collector import collector_paused

_KEPT_PLANS = 256


@dataclass(frozen=True)
class Options:
    """Those of `compile` that matter only on a GPU."""

    tf32: bool = False
    autotune: bool = False
    graph: bool = False


class Executable:
    def __init__(
        self,
        function: func.FuncOp,
        target: str,
        donations: Mapping[int, int],
        signature: Signature,
        options: Options,
    ) -> None:
        self._planner = Planner(function, donations)
        self._target, self._signature, self._options = target, signature, options
        self._constants = Constants()
        self._loaded = lru_cache(maxsize=_KEPT_PLANS)(self._load)
        self._tuning: dict[str, str] = {}
        self._warm: dict[tuple[Any, ...], LoadedPlan] = {}
        self._thread = threading.local()  # the framework of its latest call, which also gave it a CUDA context
        self._current_device = load_cupy().cuda.runtime.getDevice

    def _plan(self, device: int, layouts: tuple[Any, ...], tuning: Mapping[str, str]) -> Plan:
        arguments = [layout if isinstance(layout, int) else Layout(*layout) for layout in layouts]
        return self._planner.plan(
            arguments, DeviceInfo(self._target, gpu(device).multiprocessors, self._options.tf32), tuning
        )

    @collector_paused()
    def _load(self, device: int, layouts: tuple[Any, ...]) -> LoadedPlan:
        self._signature.check_sizes([layout if isinstance(layout, int) else layout[0] for layout in layouts])
        check_addresses = self._signature.address_check(layouts)
        return LoadedPlan(self._plan(device, layouts, self._tuning), device, self._constants, check_addresses)

    def plan_for(self, arguments: Sequence[Held | int], device: int) -> LoadedPlan:
        layouts = tuple(
            (argument.shape, argument.strides, argument.address % ALIGNMENT) if isinstance(argument, Held) else argument
            for argument in arguments
        )
        loaded = self._loaded(device, layouts)
        for step in loaded.plan.steps if self._options.autotune else ():
            if step.choice is not None and step.choice.problem not in self._tuning:
                plan_with = partial(self._plan, device, layouts)
                self._tuning[step.choice.problem] = fastest_option(step, plan_with, arguments, loaded)
                self._loaded.cache_clear()
        return self._loaded(device, layouts) if self._options.autotune else loaded

    def run(self, arguments: Sequence[Held | int], framework: DeviceFramework, device: int) -> list[Any]:
        """Every array must be on the device already. It returns as soon as the kernels are queued."""
        arrays, addresses = arrays_and_addresses(arguments)
        with on_device(device):
            loaded = self.plan_for(arguments, device)
            if (seen := framework.glance(arrays)) is not None:
                if len(self._warm) >= _KEPT_PLANS:
                    self._warm.clear()
                self._warm[seen[0]], self._thread.framework = loaded, framework
            return self._launch(loaded, arrays, addresses, framework)

    def run_again(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The short way for arguments like those of an earlier call, which has checked them; None for any others."""
        framework = getattr(self._thread, "framework", None)
        seen = None if framework is None else framework.glance(arguments)
        if framework is None or seen is None or (loaded := self._warm.get(seen[0])) is None:
            return None
        return self._launch(loaded, arguments, seen[1], framework) if loaded.device == self._current_device() else None

    def _launch(
        self, loaded: LoadedPlan, arrays: Sequence[Any], given: Sequence[int], framework: DeviceFramework
    ) -> list[Any]:
        """The device must be the current one."""
        stream = framework.stream(loaded.device)
        # Freeing the scratch on return is safe: allocators reuse memory in the order of its stream.
        results, _scratch, addresses = loaded.allocate(arrays, given, framework, stream)
        if self._options.graph:
            loaded.replay(addresses, stream).run(stream)
        else:
            launcher.start(loaded.ready(addresses, stream))
        framework.keep_stream(loaded.device)
        return results
