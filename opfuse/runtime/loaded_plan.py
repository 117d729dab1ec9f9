"""A plan made ready for one GPU."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from opfuse.cuda.plan import Plan
from opfuse.cuda.scratch import lay_out_scratch
from opfuse.cuda.views import View
from opfuse.runtime import launcher
from opfuse.runtime.arrays import DeviceFramework, Held
from opfuse.runtime.lasting import lasting_memory
from opfuse.runtime.launcher import Ready
from opfuse.runtime.toolkit import gpu
from opfuse.support.elements import Array


class LoadedPlan:
    """A plan with its kernels loaded, its constants uploaded, and its scratch laid out in one block."""

    def __init__(self, plan: Plan, device: int, upload: Callable[[Array, int], int]) -> None:
        self.plan, self.device = plan, device
        architecture = gpu(device).architecture_for(plan.machine.target)
        self._functions = launcher.load((launch.variant for launch in plan.launches), device, architecture)
        self._own_results = [view for view in plan.results if isinstance(view, View) and plan.buffers[view.buffer]]
        self._constants = {  # the address of each
            number: upload(buffer.contents, device)
            for number, buffer in enumerate(plan.buffers)
            if buffer is not None and buffer.contents is not None
        }
        self._scratch_offsets, self.scratch_bytes = lay_out_scratch(plan)
        # Allocators hand out the same addresses again and again, so the packed parameters are worth keeping.
        self.ready = lru_cache(maxsize=32)(self._prepare)

    def allocate(
        self, arguments: Sequence[Held | int], framework: DeviceFramework
    ) -> tuple[list[Any], Any, tuple[int, ...]]:
        """The results, the scratch, and the addresses of the arguments, new results, scratch and lasting memory."""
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
        size = self.plan.lasting_bytes
        lasting = lasting_memory(size, self.device, framework.stream(self.device)) if size else 0
        return results, scratch, (*addresses, address, lasting)

    def _prepare(self, given: tuple[int, ...], stream: int) -> list[Ready]:
        arguments = len(given) - len(self._own_results) - 2
        addresses = dict(enumerate(given[:arguments])) | self._constants
        addresses |= {view.buffer: address for view, address in zip(self._own_results, given[arguments:], strict=False)}
        addresses |= {number: given[-2] + offset for number, offset in self._scratch_offsets.items()}
        table = [
            given[-1] if number == self.plan.lasting_buffer else addresses[number]
            for number in range(len(self.plan.buffers))
        ]
        overlaps = self.plan.machine.is_hopper
        return [
            launcher.prepare(each, self._functions[each.variant], table, stream, overlaps)
            for each in self.plan.launches
        ]
