"""Loads a plan into one CUDA context, and allocates the memory of each call."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.scratch import lay_out_scratch
from opfuse.backends.base.views import View
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.arrays import CudaFramework
from opfuse.backends.cuda.driver.constants import Constants
from opfuse.backends.cuda.driver.contexts import Context
from opfuse.backends.cuda.driver.discovery import gpu
from opfuse.backends.cuda.driver.graphs import Replay
from opfuse.backends.cuda.driver.host_arguments import HostArguments
from opfuse.backends.cuda.driver.launcher import Ready
from opfuse.backends.cuda.driver.workspace import workspace_address

# Allocators hand out the same addresses again and again, so packed parameters and graphs are worth keeping.
_KEPT_ADDRESS_SETS = 64


class LoadedPlan:
    """A plan with its kernels loaded, its constants uploaded, and its scratch laid out in one block."""

    def __init__(
        self,
        plan: Plan,
        context: Context,
        constants: Constants,
        check_addresses: Callable[[Sequence[int]], None],
        host_arguments: HostArguments | None,
    ) -> None:
        """The context must be current."""
        self.plan, self.context, self.device = plan, context, context.device
        self._constants, self._check_addresses, self._host_arguments = constants, check_addresses, host_arguments
        architecture = gpu(self.device).architecture_for(plan.device.target)
        self._functions = launcher.load((launch.variant for launch in plan.launches), context, architecture)
        self._own_results = [view for view in plan.results if isinstance(view, View) and plan.buffers[view.buffer]]
        self._constant_addresses = {
            number: constants.address_of(buffer.contents, context)
            for number, buffer in enumerate(plan.buffers)
            if buffer is not None and buffer.contents is not None
        }
        self._scratch_offsets, self._upload_offset = lay_out_scratch(plan)
        self.scratch_bytes = self._upload_offset + (host_arguments.bytes if host_arguments else 0)
        self.ready = lru_cache(maxsize=_KEPT_ADDRESS_SETS)(self._prepare)
        self.replay = lru_cache(maxsize=_KEPT_ADDRESS_SETS)(self._replay)

    def with_plan(self, plan: Plan) -> "LoadedPlan":
        """Loads another plan for the same arguments."""
        return LoadedPlan(plan, self.context, self._constants, self._check_addresses, self._host_arguments)

    def clusters_fit(self) -> bool:
        """Returns whether the context can schedule each launch's clusters."""
        configs = {config for config, _ in self.plan.launches if config.cluster > 2}
        return all(each.cluster <= launcher.max_cluster(each, self._functions[each.variant]) for each in configs)

    def allocate(
        self, arguments: Sequence[Any], given: Sequence[int], framework: CudaFramework, stream: int
    ) -> tuple[list[Any], Any, tuple[int, ...]]:
        """Allocates a call's memory, and queues the upload of the arguments that are passed by value.

        Returns the results, the scratch, and the addresses of the arguments, new results, scratch and workspace.
        """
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
        if self._host_arguments is not None:
            self._host_arguments.upload(arguments, addresses, address + self._upload_offset, stream)
        size = self.plan.workspace_bytes
        return results, scratch, (*addresses, address, workspace_address(size, self.context, stream) if size else 0)

    def _prepare(self, given: tuple[int, ...], stream: int) -> list[Ready]:
        """Checks the addresses that `allocate` returned, and returns the launches with their parameters packed."""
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
        """Returns a graph for these addresses. The stream is in the cache key, so no graph runs twice at once."""
        return Replay(lambda stream: launcher.start(self._prepare(given, stream)))
