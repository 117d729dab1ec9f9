"""Runs a launch-level function on the GPU, with one plan for each layout of the arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from xdsl.dialects import func

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import ALIGNMENT, Layout, contiguous_strides
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.constants import Constants
from opfuse.backends.cuda.driver.contexts import PER_THREAD_STREAM, Context, context_of, current_handle, pushed
from opfuse.backends.cuda.driver.discovery import gpu
from opfuse.backends.cuda.driver.host_arguments import HostArguments
from opfuse.backends.cuda.driver.loaded_plan import LoadedPlan
from opfuse.backends.cuda.driver.tuner import fastest_option
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.runtime.arrays import DeviceFramework, Held, arrays_and_addresses
from opfuse.runtime.signature import Signature
from opfuse.support.collector import collector_paused
from opfuse.support.elements import Element

_KEPT_PLANS = 256
_PORTABLE_CLUSTER = 8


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
        self._planner = Planner(function, CUDA_KERNELS, donations)
        self._target, self._signature, self._options = target, signature, options
        self._constants = Constants()
        self._loaded = lru_cache(maxsize=_KEPT_PLANS)(self._load)
        self._donated = sorted(donations.values())
        self._tuning: dict[int, dict[str, str]] = {}  # by the number of multiprocessors
        self._warm: dict[tuple[Any, ...], LoadedPlan] = {}
        self._framework: DeviceFramework | None = None  # that of the latest call

    def _plan(self, device: DeviceInfo, layouts: tuple[Any, ...], tuning: Mapping[str, str]) -> Plan:
        return self._planner.plan(
            [each if isinstance(each, int) else Layout(*each) for each in layouts], device, tuning
        )

    @collector_paused()
    def _load(self, context: Context, layouts: tuple[Any, ...], by_value: tuple[tuple[int, int], ...]) -> LoadedPlan:
        self._signature.check_sizes([layout if isinstance(layout, int) else layout[0] for layout in layouts])
        check_addresses, card = self._signature.address_check(layouts), gpu(context.device)
        host_arguments = HostArguments(by_value, context, card.architecture_for(self._target)) if by_value else None
        device = DeviceInfo(self._target, context.multiprocessors, self._options.tf32)
        if is_partition := context.multiprocessors < card.multiprocessors:
            device = replace(device, max_cluster=_PORTABLE_CLUSTER)
        while True:  # only the driver knows how a partition's multiprocessors are grouped, and it needs the kernel
            plan = self._plan(device, layouts, self._tuning.get(context.multiprocessors, {}))
            loaded = LoadedPlan(plan, context, self._constants, check_addresses, host_arguments)
            if not is_partition or device.max_cluster <= 2 or loaded.clusters_fit():
                return loaded
            device = replace(device, max_cluster=device.max_cluster // 2)

    def plan_for(self, arguments: Sequence[Held | int], context: Context) -> LoadedPlan:
        """Returns the loaded plan for these arguments. The context must be current."""
        layouts = tuple(_layout_on_device(each) if isinstance(each, Held) else each for each in arguments)
        by_value = tuple(
            (number, byte_count(each))
            for number, each in enumerate(arguments)
            if isinstance(each, Held) and each.device is None
        )
        loaded = self._loaded(context, layouts, by_value)
        if not self._options.autotune:
            return loaded
        tuning = self._tuning.setdefault(context.multiprocessors, {})
        for step in loaded.plan.steps:
            if step.choice is not None and step.choice.problem not in tuning:
                plan_with = partial(self._plan, loaded.plan.device, layouts)
                tuning[step.choice.problem] = fastest_option(step, plan_with, arguments, loaded)
                self._loaded.cache_clear()
        return self._loaded(context, layouts, by_value)

    def run(self, arguments: Sequence[Held | int], framework: DeviceFramework, context: Context) -> list[Any]:
        """Queues the kernels. Host arrays are passed by value, and the context must be current."""
        arrays, addresses = arrays_and_addresses(arguments)
        loaded = self.plan_for(arguments, context)
        if (seen := framework.glance(arrays)) is not None:
            if len(self._warm) >= _KEPT_PLANS:
                self._warm.clear()
            self._warm[seen[0]], self._framework = loaded, framework
        results = self._launch(loaded, arrays, addresses, framework, framework.stream(context.device))
        for donated in (arguments[number] for number in self._donated):
            assert isinstance(donated, Held)
            donated.framework.mark_written([donated.array])
        return results

    def run_again(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Runs a call whose cache key is that of an earlier one, which has checked it. Returns None for any other."""
        framework = self._framework
        seen = None if framework is None else framework.glance(arguments)
        if framework is None or seen is None or (loaded := self._warm.get(seen[0])) is None:
            return None
        stream = framework.stream(loaded.device)
        if context_of(stream) is not loaded.context:
            return None
        if stream <= PER_THREAD_STREAM or current_handle() == loaded.context.handle:
            results = self._launch(loaded, arguments, seen[1], framework, stream)
        else:
            with pushed(loaded.context.handle):
                results = self._launch(loaded, arguments, seen[1], framework, stream)
        if self._donated:
            framework.mark_written([arguments[number] for number in self._donated])
        return results

    def _launch(
        self, loaded: LoadedPlan, arrays: Sequence[Any], given: Sequence[int], framework: DeviceFramework, stream: int
    ) -> list[Any]:
        # Freeing the scratch on return is safe: allocators reuse memory in the order of its stream.
        results, _scratch, addresses = loaded.allocate(arrays, given, framework, stream)
        if self._options.graph:
            loaded.replay(addresses, stream).run(stream)
        else:
            launcher.start(loaded.ready(addresses, stream))
        framework.keep_stream(loaded.device)
        return results


def byte_count(array: Held) -> int:
    assert isinstance(array.element, Element)
    return math.prod(array.shape) * array.element.dtype.itemsize


def _layout_on_device(array: Held) -> tuple[Any, ...]:
    if array.device is None:
        return array.shape, contiguous_strides(array.shape), 0
    return array.shape, array.strides, array.address % ALIGNMENT
