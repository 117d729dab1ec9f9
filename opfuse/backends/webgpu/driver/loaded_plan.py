"""Loads a plan onto a device, and allocates the memory of each call."""

from collections import defaultdict
from collections.abc import Sequence

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.driver.constants import Constants
from opfuse.backends.webgpu.driver.device import Device, Dispatch
from opfuse.backends.webgpu.driver.memory import Allocation, rounded_size
from opfuse.support.errors import OpfuseError


class LoadedPlan:
    """A plan with its pipelines built and its constants uploaded.

    Intermediates do not share one block, as on CUDA: a dispatch cannot both read and write one buffer, even in
    separate ranges. Those of one size take turns in a buffer instead.
    """

    def __init__(self, plan: Plan, device: Device, constants: Constants) -> None:
        self.plan, self._device = plan, device
        self.steps: list[list[tuple[Dispatch, tuple[int, ...]]]] = []
        for step in plan.steps:
            try:
                self.steps.append([(device.dispatch(config), buffers) for config, buffers in step.launches])
            except OpfuseError as error:
                raise OpfuseError(error.message, step.place) from None
        self._constants = constants.memory(plan)
        self._sizes, self._slots = self._assign_slots()

    def _assign_slots(self) -> tuple[list[int], dict[int, int]]:
        """Returns the size of each buffer that a call allocates, and which of them each of the plan's buffers is."""
        launches = self.plan.launches
        results = [view.buffer for view in self.plan.results if isinstance(view, View)]
        last_use = {number: position for position, launch in enumerate(launches) for number in launch.buffers}
        sizes: list[int] = []
        slots: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        for position, numbers in enumerate([*(launch.buffers for launch in launches), results]):
            for number in numbers:
                buffer = self.plan.buffers[number]
                if buffer is not None and buffer.is_per_call and number not in slots:
                    size = buffer.element.bytes_for(buffer.count)
                    slots[number] = idle.pop() if (idle := free[rounded_size(size)]) else len(sizes)
                    sizes += [size] * (slots[number] == len(sizes))
            for number in numbers:
                if number in slots and number not in results and last_use[number] == position:
                    free[rounded_size(sizes[slots[number]])].append(slots[number])
        return sizes, slots

    def allocate(self, arguments: Sequence[Allocation | None]) -> dict[int, Allocation]:
        """Returns the memory of each of the plan's buffers, for one call."""
        taken = [self._device.pool.take(size) for size in self._sizes]
        given = {number: each for number, each in enumerate(arguments) if each is not None}
        return given | self._constants | {number: taken[slot] for number, slot in self._slots.items()}
