"""Runs a launch-level function on the GPU, with one plan for each layout of the arguments."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import compress, count
from typing import Any, NamedTuple

from opfuse.backends.base.backend import EntryPoint, Executable
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, Step, Variant
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.replanner import Replanner
from opfuse.backends.base.variant_search import find_variants
from opfuse.backends.base.views import ALIGNMENT, Layout, contiguous_strides
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.arrays import CudaFramework
from opfuse.backends.cuda.driver.borrowing import borrowing
from opfuse.backends.cuda.driver.constants import Constants
from opfuse.backends.cuda.driver.contexts import (
    PER_THREAD_STREAM,
    Context,
    context_of,
    current_handle,
    in_context_of,
    on_device,
    pushed,
)
from opfuse.backends.cuda.driver.discovery import Gpu, current_gpu, gpu
from opfuse.backends.cuda.driver.graphs import Graphs
from opfuse.backends.cuda.driver.host_arguments import UPLOAD, HostArguments
from opfuse.backends.cuda.driver.loaded_plan import LoadedPlan
from opfuse.backends.cuda.driver.nvrtc import export_variants, start_compiling
from opfuse.backends.cuda.driver.placement import byte_count, is_on_gpu, place
from opfuse.backends.cuda.driver.plan_keys import Key, KeyReader
from opfuse.backends.cuda.driver.timing import time_steps
from opfuse.backends.cuda.driver.tuner import fastest_option, tunings_to_try
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.runtime.arrays import Argument, ArrayInfo, arrays_and_addresses
from opfuse.support.collector import collector_paused
from opfuse.support.errors import OpfuseError

_KEPT_PLANS, _KEPT_READERS = 1024, 16
_KEPT_ADDRESS_SETS = 64  # allocators hand out the same addresses again and again
_PORTABLE_CLUSTER = 8
_WORTH_GUESSING = 300  # instructions; after a smaller program, torch has too little left to do
_layout = lru_cache(maxsize=1024)(Layout)


class _Checked(NamedTuple):
    """A call that has passed the checks."""

    fixed_key: Hashable  # of the arguments with no `?`
    layouts: tuple[Any, ...]
    by_value: tuple[tuple[int, int], ...]
    context: Context


class CudaExecutable(Executable):
    def __init__(self, entry: EntryPoint) -> None:
        card = current_gpu()
        card.architecture_for(entry.target)  # raises if the card cannot run the target
        self.device_name = card.name
        self._constants, self._report_slow_paths = Constants(entry), entry.report_slow_paths
        self._planner = Planner(entry.function, CUDA_KERNELS, entry.donations, self._constants.layouts)
        self._replanner = Replanner(self._planner)
        self._resizable = frozenset(compress(count(), self._planner.is_resizable))
        self._latest: LoadedPlan | None = None  # to be loaded
        self._checked: _Checked | None = None  # the latest call that had all the checks
        self._target, self._signature, self._options = entry.target, entry.signature, entry.options
        self._donations, self._donated = entry.donations, sorted(entry.donations.values())
        self._loaded = lru_cache(maxsize=_KEPT_PLANS)(self._load)
        self._tuning: dict[int, dict[str, str]] = {}  # by the number of multiprocessors
        self._warm: dict[Key, LoadedPlan] = {}
        self._key_reader = self._key_readers(())
        self._is_guarded = False
        self._guarded_reader: KeyReader | None = None
        self._bound = lru_cache(maxsize=_KEPT_ADDRESS_SETS)(LoadedPlan.bound)
        self._graphs = Graphs() if entry.options.graph else None

    def _key_readers(self, guarded: Collection[int]) -> Callable[[tuple[type, ...]], KeyReader]:
        return lru_cache(_KEPT_READERS)(partial(KeyReader, resizable=self._resizable, guarded=frozenset(guarded)))

    def assume_guarded(self, arguments: Collection[int]) -> None:
        self._key_reader, self._is_guarded = self._key_readers(arguments), True

    def use_graphs_if_launch_bound(self) -> None:
        self._graphs = self._graphs or Graphs(selective=True)

    def _device_info(self, card: Gpu) -> DeviceInfo:
        device = DeviceInfo(self._target, card.multiprocessors, self._options.tf32)
        return replace(device, shared_bytes=card.shared_bytes, has_fast_f64=card.f32_over_f64 <= 2)

    def start_building(self) -> None:
        if len(self._planner.instructions) >= _WORTH_GUESSING and not self._resizable:
            with suppress(OpfuseError):  # the call reports it
                plan = self._planner.main_plan(self._device_info(card := current_gpu()))
                start_compiling(plan.variants, card.architecture_for(self._target))

    def binaries(self) -> dict[str, bytes]:
        device, replanner = self._device_info(card := current_gpu()), Replanner(self._planner)

        def variants(layouts: Sequence[Layout | int]) -> Iterator[Variant]:
            yield from (plan := replanner.plan(layouts, device)).variants
            for tuning in tunings_to_try(plan) if self._options.autotune else ():
                yield from self._planner.plan(layouts, device, tuning).variants

        return export_variants([UPLOAD, *find_variants(self._signature, variants)], card.architecture_for(self._target))

    def _plan(self, device: DeviceInfo, layouts: tuple[Any, ...], tuning: Mapping[str, str]) -> Plan:
        return self._replanner.plan([x if isinstance(x, int) else _layout(*x) for x in layouts], device, tuning)

    @collector_paused()
    def _load(self, context: Context, layouts: tuple[Any, ...], by_value: tuple[tuple[int, int], ...]) -> LoadedPlan:
        self._signature.check_sizes([layout if isinstance(layout, int) else layout[0] for layout in layouts])
        check_addresses, card = self._signature.address_check(layouts), gpu(context.device)
        host_arguments = HostArguments(by_value, context, card.architecture_for(self._target)) if by_value else None
        device = replace(self._device_info(card), multiprocessors=context.multiprocessors)
        if is_partition := context.multiprocessors < card.multiprocessors:
            device = replace(device, max_cluster=_PORTABLE_CLUSTER)
        while True:  # only the driver knows how a partition's multiprocessors are grouped, and it needs the kernel
            plan = self._plan(device, layouts, self._tuning.get(context.multiprocessors, {}))
            loaded = LoadedPlan(plan, context, self._constants, check_addresses, host_arguments, self._latest)
            self._latest = loaded
            if not is_partition or device.max_cluster <= 2 or loaded.clusters_fit():
                self._report_slow_paths(plan)
                return loaded
            device = replace(device, max_cluster=device.max_cluster // 2)

    def _plan_for(self, arguments: Sequence[Argument], context: Context) -> LoadedPlan:
        """Returns the loaded plan for these arguments, after any autotuning. The context must be current."""
        layouts, by_value = _layouts(arguments)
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

    def run(self, arguments: Sequence[Argument]) -> list[Any]:
        if not all(is_on_gpu(each) for each in arguments if isinstance(each, ArrayInfo)):
            self._signature.check_memory(arguments)  # the loaded plan checks only what ends up on the GPU
        placed, framework, device = place(arguments, self._donated, self._signature.names)
        stream = framework.stream(device)
        with on_device(device), borrowing(placed, framework, device), in_context_of(stream, device) as context:
            results = self._run_placed(placed, framework, context)
        first = next((each for each in arguments if isinstance(each, ArrayInfo)), None)
        for position, result in enumerate(results):
            destination = arguments[self._donations[position]] if position in self._donations else first
            if not isinstance(result, int) and not is_on_gpu(destination):
                results[position] = framework.to_host(result)
        return results

    def _run_placed(self, arguments: Sequence[Argument], framework: CudaFramework, context: Context) -> list[Any]:
        """Queues the kernels, and remembers the plan for `run_cached`. The context must be current."""
        arrays, addresses = arrays_and_addresses(arguments)
        loaded = self._plan_for(arguments, context)
        has_arrays = any(isinstance(each, ArrayInfo) for each in arguments)  # otherwise the results go to the host
        if has_arrays and (found := self._key_reader(tuple(map(type, arrays))).read(arrays)) is not None:
            self._remember(found[0], loaded)
            self._checked = _Checked(found[0][0], *_layouts(arguments), context)
        results = self._launch(loaded, arrays, addresses, framework, framework.stream(context.device))
        for donated in (arguments[number] for number in self._donated):
            assert isinstance(donated, ArrayInfo) and isinstance(donated.framework, CudaFramework)
            donated.framework.mark_written([donated.array])
        return results

    def _remember(self, key: Key, loaded: LoadedPlan) -> None:
        if len(self._warm) >= _KEPT_PLANS:  # any one goes, so a longer sequence that repeats still finds many plans
            keys = list(self._warm)
            self._warm.pop(keys[hash(key) % len(keys)], None)
        self._warm[key] = loaded

    def _resized(self, key: Key, arguments: Sequence[Any], framework: CudaFramework) -> LoadedPlan | None:
        """Returns the plan for a call that differs from the latest checked one only in arguments that have a `?`."""
        checked = self._checked
        if checked is None or checked.fixed_key != key[0] or self._options.autotune:
            return None
        layouts, context = list(checked.layouts), checked.context
        if any(number in self._resizable for number, _ in checked.by_value):
            return None
        if context_of(framework.stream(context.device)) is not context:
            return None
        for number in self._resizable:
            if isinstance(given := self._signature.describe_one(number, arguments[number]), ArrayInfo):
                if (given.framework, given.device) != (framework, context.device) or not given.is_writable:
                    return None  # a lazily negated tensor is not writable
                layouts[number] = _layout_on_device(given)
            else:
                layouts[number] = given
        with pushed(context.handle):
            self._remember(key, loaded := self._loaded(context, tuple(layouts), checked.by_value))
        return loaded

    def run_cached(self, arguments: Sequence[Any]) -> list[Any] | None:
        if (reader := self._guarded_reader) is None:
            reader = self._key_reader(tuple(map(type, arguments)))
            self._guarded_reader = reader if self._is_guarded else None
        framework, found = reader.framework, reader.read(arguments)
        if framework is None or found is None:
            return None
        if (loaded := self._warm.get(found[0]) or self._resized(found[0], arguments, framework)) is None:
            return None
        stream = framework.stream(loaded.device)
        if context_of(stream) is not loaded.context:
            return None
        if stream <= PER_THREAD_STREAM or current_handle() == loaded.context.handle:
            results = self._launch(loaded, arguments, found[1], framework, stream)
        else:
            with pushed(loaded.context.handle):
                results = self._launch(loaded, arguments, found[1], framework, stream)
        if self._donated:
            framework.mark_written([arguments[number] for number in self._donated])
        return results

    def time_steps(self, arguments: Sequence[Argument]) -> list[tuple[Step, float]]:
        placed, framework, device = place(arguments, self._donated, self._signature.names)
        with in_context_of(framework.stream(device), device) as context:
            return time_steps(self._plan_for(placed, context), placed)

    def _launch(
        self, loaded: LoadedPlan, arrays: Sequence[Any], given: Sequence[int], framework: CudaFramework, stream: int
    ) -> list[Any]:
        # Freeing memory on return is safe: allocators reuse it in the order of its stream.
        graph = self._graphs and self._graphs.find(loaded, framework, stream)
        if not (size := loaded.scratch_bytes):
            address = 0
        elif graph:
            _scratch, address = graph.scratch.reserve(size, framework, loaded.device)
        else:
            _scratch, address = framework.scratch(size, loaded.device)
        results, _uploaded, addresses = loaded.allocate(arrays, given, framework, stream, address)
        if graph:
            graph.replay(loaded, addresses, stream)
        else:
            bound = self._bound(loaded, addresses, stream)
            launcher.start(bound.launches)
        framework.keep_stream(loaded.device)
        return results


def _layouts(arguments: Sequence[Argument]) -> tuple[tuple[Any, ...], tuple[tuple[int, int], ...]]:
    """Returns each argument's layout on the device, and the number and the bytes of those that are passed by value."""
    tensors = [(number, each) for number, each in enumerate(arguments) if isinstance(each, ArrayInfo)]
    layouts = tuple(_layout_on_device(each) if isinstance(each, ArrayInfo) else each for each in arguments)
    return layouts, tuple((number, byte_count(each)) for number, each in tensors if each.device is None)


def _layout_on_device(array: ArrayInfo) -> tuple[Any, ...]:
    if array.device is None:
        return array.shape, contiguous_strides(array.shape), 0
    return array.shape, array.strides, array.address % ALIGNMENT
