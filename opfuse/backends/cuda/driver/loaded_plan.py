"""A plan made ready for one GPU."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.scratch import lay_out_scratch
from opfuse.backends.base.views import View
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.constants import Constants
from opfuse.backends.cuda.driver.discovery import gpu
from opfuse.backends.cuda.driver.graphs import Replay
from opfuse.backends.cuda.driver.launcher import Ready
from opfuse.backends.cuda.driver.workspace import lasting_memory
from opfuse.runtime.arrays import DeviceFramework

# Allocators hand out the same addresses again and again, so packed parameters and graphs are worth keeping.
_KEPT_ADDRESS_SETS = 64


class LoadedPlan:
    """A plan with its kernels loaded, its constants uploaded, and its scratch laid out in one block."""

    def __init__(
        self, plan: Plan, device: int, constants: Constants, check_addresses: Callable[[Sequence[int]], None]
    ) -> None:
        self.plan, self.device = plan, device
        self._constants, self._check_addresses = constants, check_addresses
        architecture = gpu(device).architecture_for(plan.device.target)
        self._functions = launcher.load((launch.variant for launch in plan.launches), device, architecture)
        self._own_results = [view for view in plan.results if isinstance(view, View) and plan.buffers[view.buffer]]
        self._constant_addresses = {
            number: constants.address_of(buffer.contents, device)
            for number, buffer in enumerate(plan.buffers)
            if buffer is not None and buffer.contents is not None
        }
        self._scratch_offsets, self.scratch_bytes = lay_out_scratch(plan)
        self.ready = lru_cache(maxsize=_KEPT_ADDRESS_SETS)(self._prepare)
        self.replay = lru_cache(maxsize=_KEPT_ADDRESS_SETS)(self._replay)

    def with_plan(self, plan: Plan) -> "LoadedPlan":
        """Another plan for the same arguments."""
        return LoadedPlan(plan, self.device, self._constants, self._check_addresses)

    def allocate(
        self, arguments: Sequence[Any], given: Sequence[int], framework: DeviceFramework, stream: int
    ) -> tuple[list[Any], Any, tuple[int, ...]]:
        """The results, the scratch, and the addresses `given`, then of new results, scratch and lasting memory."""
        addresses, results = list(given), []
        for view in self.plan.results:
            if isinstance(view, int):
                results.append(view)
            elif view.buffer < len(arguments):
                results.append(arguments[view.buffer])
            else:
                array, address = framework.empty(view.shape, view.element, self.device)
                results.append(array)
                addresses.append(address)
        scratch, address = framework.scratch(self.scratch_bytes, self.device) if self.scratch_bytes else (None, 0)
        lasting = lasting_memory(self.plan.workspace_bytes, self.device, stream) if self.plan.workspace_bytes else 0
        return results, scratch, (*addresses, address, lasting)

    def _prepare(self, given: tuple[int, ...], stream: int) -> list[Ready]:
        arguments = len(given) - len(self._own_results) - 2
        self._check_addresses(given[:arguments])
        addresses = dict(enumerate(given[:arguments])) | self._constant_addresses
        addresses |= {view.buffer: address for view, address in zip(self._own_results, given[arguments:], strict=False)}
        addresses |= {number: given[-2] + offset for number, offset in self._scratch_offsets.items()}
        table = [
            given[-1] if number == self.plan.workspace_buffer else addresses[number]
            for number in range(len(self.plan.buffers))
        ]
        overlaps = self.plan.device.is_hopper
        return [
            launcher.prepare(
                config, self._functions[config.variant], tuple([table[each] for each in buffers]), stream, overlaps
            )
            for config, buffers in self.plan.launches
        ]

    def _replay(self, given: tuple[int, ...], _stream: int) -> Replay:
        """One for each stream, so that no graph runs twice at once."""
        return Replay(lambda stream: launcher.start(self._prepare(given, stream)))
