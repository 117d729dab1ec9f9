"""Runs a launch-level function on a WebGPU device, with one plan for each layout of the arguments."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opfuse.backends.base.backend import DeviceLimitError, EntryPoint, Executable
from opfuse.backends.base.plan import Step
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.replanner import Replanner
from opfuse.backends.base.views import Layout, View
from opfuse.backends.webgpu.driver.arrays import WebGpuArray, from_bytes, to_bytes, upload, used_bytes
from opfuse.backends.webgpu.driver.constants import Constants
from opfuse.backends.webgpu.driver.device import Device
from opfuse.backends.webgpu.driver.loaded_plan import LoadedPlan
from opfuse.backends.webgpu.driver.memory import Allocation
from opfuse.backends.webgpu.driver.timing import seconds_for
from opfuse.backends.webgpu.families import WEBGPU_KERNELS
from opfuse.backends.webgpu.linker import wide_types
from opfuse.dialects import launch
from opfuse.dialects.locations import location
from opfuse.dialects.symbols import lookup_symbol
from opfuse.runtime.arrays import Argument, ArrayInfo
from opfuse.support.elements import element_of

_KEPT_PLANS = 256


class WebGpuExecutable(Executable):
    def __init__(self, entry: EntryPoint, device: Device) -> None:
        self.device_name, self._device, self._entry = device.name, device, entry
        self._adapter = replace(device.info, target=entry.target)
        stream = min(self.peak_sizes[1], device.info.binding_bytes // 4)
        self.peak_sizes = (256, 1 << 20) if device.is_software else (self.peak_sizes[0], stream)
        self._check_types()
        self._constants = Constants(entry, device)
        self._planner = Replanner(Planner(entry.function, WEBGPU_KERNELS, entry.donations, self._constants.layouts))
        self._loaded = lru_cache(maxsize=_KEPT_PLANS)(self._load)

    def _check_types(self) -> None:
        for op in self._entry.function.body.block.ops:
            if isinstance(op, launch.RunOp) and isinstance(source := lookup_symbol(op, op.kernel), launch.SourceOp):
                try:
                    self._adapter.check_types(wide_types(source.text))
                except DeviceLimitError as error:
                    raise DeviceLimitError(error.message, location(op)) from None

    def _load(self, layouts: tuple[Layout | int, ...]) -> LoadedPlan:
        self._entry.signature.check_sizes([each if isinstance(each, int) else each.shape for each in layouts])
        plan = self._planner.plan(layouts, self._adapter)
        self._entry.report_slow_paths(plan)
        return LoadedPlan(plan, self._device, self._constants)

    def _is_here(self, argument: Argument | None) -> bool:
        array = argument.array if isinstance(argument, ArrayInfo) else None
        return isinstance(array, WebGpuArray) and array._device is self._device

    def _prepare(
        self, arguments: Sequence[Argument], copied: Sequence[int] = ()
    ) -> tuple[LoadedPlan, dict[int, Allocation]]:
        """Returns the call's plan and its memory. Arguments that are elsewhere, or in `copied`, are uploaded."""
        self._entry.signature.check_memory(arguments)
        layouts: list[Layout | int] = []
        uploads = {}
        for number, each in enumerate(arguments):
            if isinstance(each, int) or (self._is_here(each) and number not in copied):
                layouts.append(each if isinstance(each, int) else each.array._layout)
            else:
                memory, layout = to_bytes(on_host := each.framework.to_host(each.array))
                uploads[number] = (memory, layout, element_of(on_host))
                layouts.append(layout)
        loaded = self._loaded(tuple(layouts))  # first, so that a call that cannot run uploads nothing
        placed = [
            None
            if isinstance(each, int)
            else upload(self._device, *uploads[number])
            if number in uploads
            else each.array
            for number, each in enumerate(arguments)
        ]
        return loaded, loaded.allocate([None if each is None else each._allocation for each in placed])

    def run(self, arguments: Sequence[Argument]) -> list[Any]:
        device, donations = self._device, self._entry.donations
        first = next((each for each in arguments if isinstance(each, ArrayInfo)), None)
        with device.in_use():
            loaded, memory = self._prepare(arguments)
            encoder = device.handle.create_command_encoder()
            compute_pass = encoder.begin_compute_pass()
            for dispatch, numbers in (each for step in loaded.steps for each in step):
                dispatch.encode(compute_pass, [memory[number].buffer for number in numbers])
            compute_pass.end()

            results: list[Any] = list(loaded.plan.results)
            fetched = {}
            for position, view in enumerate(loaded.plan.results):
                if isinstance(view, View):
                    layout = Layout(view.shape, view.strides, offset=view.offset)
                    destination = arguments[donations[position]] if position in donations else first
                    if not self._is_here(destination):
                        fetched[position] = (memory[view.buffer].buffer, layout, view.element)
                    elif isinstance(destination, ArrayInfo) and view.buffer == donations.get(position):
                        results[position] = destination.array
                    else:
                        results[position] = WebGpuArray(device, memory[view.buffer], view.element, layout)
            contents = device.submit(encoder, [(buffer, used_bytes(at, of)) for buffer, at, of in fetched.values()])
        for (position, (_, layout, of)), data in zip(fetched.items(), contents, strict=True):
            results[position] = from_bytes(data, layout, of)
        return results

    def time_steps(self, arguments: Sequence[Argument]) -> list[tuple[Step, float]]:
        with self._device.in_use():
            loaded, memory = self._prepare(arguments, copied=list(self._entry.donations.values()))
            bound = ([(each, [memory[n].buffer for n in numbers]) for each, numbers in step] for step in loaded.steps)
            return [
                (step, seconds_for(self._device, work)) for step, work in zip(loaded.plan.steps, bound, strict=True)
            ]
