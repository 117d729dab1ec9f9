"""Loads a plan into one CUDA context, and allocates the memory of each call."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from opfuse.backends.base.plan import Buffer, Plan
from opfuse.backends.base.scratch import lay_out_scratch, scratch_size, scratch_sizes
from opfuse.backends.base.views import View
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.arrays import CudaFramework
from opfuse.backends.cuda.driver.constants import Constants
from opfuse.backends.cuda.driver.contexts import Context
from opfuse.backends.cuda.driver.discovery import gpu
from opfuse.backends.cuda.driver.host_arguments import HostArguments
from opfuse.backends.cuda.driver.movers import FEWEST_ADDRESSES, MOST_MOVERS, Movers
from opfuse.backends.cuda.driver.parameters import Parameters
from opfuse.backends.cuda.driver.workspace import workspace_address
from opfuse.runtime.signature import AddressCheck
from opfuse.support.elements import Array

_SCRATCH, _WORKSPACE, _ABSOLUTE = -3, -2, -1  # the last entries of a call's addresses; the very last is 0
_KEPT_STREAMS = 16


class Bound(NamedTuple):
    """The launches of a plan with their addresses filled in."""

    launches: list[tuple[Any, Any, int]]  # the arguments of cuLaunchKernelEx
    memory: object  # that they point into


class LoadedPlan:
    """A plan with its kernels loaded, its constants uploaded, and its scratch laid out in one block."""

    scratch_bytes: int
    parameters: Parameters
    _scratch_sizes: dict[int, int]
    _places: tuple[Array, Array]

    def __init__(
        self,
        plan: Plan,
        context: Context,
        constants: Constants,
        check_addresses: AddressCheck,
        host_arguments: HostArguments | None,
        latest: "LoadedPlan | None" = None,
    ) -> None:
        """The context must be current. The layout of the `latest` plan to be loaded is reused where it fits."""
        self.plan, self.context, self.device, self.launches = plan, context, context.device, plan.launches
        self._constants, self._check_addresses, self._host_arguments = constants, check_addresses, host_arguments
        architecture = gpu(self.device).architecture_for(plan.device.target)
        distinct = dict.fromkeys(config for config, _ in self.launches)
        by_variant = launcher.load((config.variant for config in distinct), context, architecture)
        self._functions = {config: by_variant[config.variant] for config in distinct}
        self.functions = [self._functions[config] for config, _ in self.launches]
        self.extents = check_addresses.extents
        self._configs: dict[int, list[Any]] = {}  # by stream
        self.movers: Movers | None = None
        self._checked: tuple[int, ...] | None = None  # the latest addresses to have had the whole check
        self._order_results()
        like = latest if latest and latest.plan.wiring is plan.wiring and latest.context is context else None
        if like and all(like._has_room_for(number, each) for number, each in enumerate(plan.buffers) if each):
            self._scratch_sizes, self.scratch_bytes, self._places = (
                like._scratch_sizes,
                like.scratch_bytes,
                like._places,
            )
        else:
            self._scratch_sizes, (scratch_offsets, self.scratch_bytes) = scratch_sizes(plan), lay_out_scratch(plan)
            self._places = self._place_buffers(scratch_offsets)
        self.parameters = Parameters(self.launches, *self._places, like.parameters if like else None)

    def _order_results(self) -> None:
        """Finds each result's position among the new results, followed by the indices and then the arguments."""
        results, buffers = self.plan.results, self.plan.buffers
        self._new_results = [(x.shape, x.element) for x in results if isinstance(x, View) and buffers[x.buffer]]
        self._index_results = [each for each in results if isinstance(each, int)]
        new, indices = count(), count(len(self._new_results))
        others = len(self._new_results) + len(self._index_results)
        order = [
            next(indices) if isinstance(x, int) else next(new) if buffers[x.buffer] else others + x.buffer
            for x in results
        ]
        self._result_order = None if len(self._new_results) == len(results) else order

    def _has_room_for(self, number: int, buffer: Buffer) -> bool:
        """Whether another plan's buffer takes just the scratch that this plan's does."""
        if buffer is self.plan.buffers[number] or number not in self._scratch_sizes:
            return True
        return scratch_size(buffer) == self._scratch_sizes[number]

    def _place_buffers(self, scratch_offsets: dict[int, int]) -> tuple[Array, Array]:
        """Returns the entry of a call's addresses that each buffer is found from, and its offset from there."""
        plan = self.plan
        bases, offsets = np.arange(len(plan.buffers)), np.zeros(len(plan.buffers), np.int64)
        made = [view.buffer for view in plan.results if isinstance(view, View) and plan.buffers[view.buffer]]
        bases[made] = range(_SCRATCH - len(made), _SCRATCH)
        bases[list(scratch_offsets)], offsets[list(scratch_offsets)] = _SCRATCH, list(scratch_offsets.values())
        constant = self._constants.addresses(plan, self.context)
        bases[list(constant)], offsets[list(constant)] = _ABSOLUTE, list(constant.values())
        if plan.workspace_buffer is not None:
            bases[plan.workspace_buffer] = _WORKSPACE
        return bases, offsets

    @cached_property
    def kernels(self) -> bytes:
        """Identifies the sequence of kernels and cluster sizes, which is all that a graph cannot update."""
        pairs = {config: (id(function), config.cluster) for config, function in self._functions.items()}
        return np.array([each for config, _ in self.launches for each in pairs[config]], np.uint64).tobytes()

    def with_plan(self, plan: Plan) -> "LoadedPlan":
        """Loads another plan for the same arguments."""
        return LoadedPlan(plan, self.context, self._constants, self._check_addresses, self._host_arguments)

    def clusters_fit(self) -> bool:
        """Returns whether the context can schedule each launch's clusters."""
        large = [(config, function) for config, function in self._functions.items() if config.cluster > 2]
        return all(config.cluster <= launcher.max_cluster(config, function) for config, function in large)

    def allocate(
        self, arguments: Sequence[Any], given: Sequence[int], framework: CudaFramework, stream: int, scratch: int
    ) -> tuple[list[Any], Any, tuple[int, ...]]:
        """Allocates a call's results, and queues the upload of the arguments that are passed by value.

        Returns the results, the memory of that upload, and the call's addresses: those of the arguments, the new
        results, the scratch and the workspace, and then 0.
        """
        addresses, made, uploaded = list(given), [], None
        for shape, of in self._new_results:
            array, address = framework.empty(shape, of, self.device)
            made.append(array)
            addresses.append(address)
        if self._result_order is not None:
            made = list(map([*made, *self._index_results, *arguments].__getitem__, self._result_order))
        if self._host_arguments is not None:
            uploaded, address = framework.scratch(self._host_arguments.bytes, self.device)
            self._host_arguments.upload(arguments, addresses, address, stream)
        size = self.plan.workspace_bytes
        return made, uploaded, (*addresses, scratch, workspace_address(size, self.context, stream) if size else 0, 0)

    def bind(self, addresses: tuple[int, ...]) -> Array:
        """Checks the addresses that `allocate` returned, and returns the words of the launches' parameters."""
        if (movers := self.movers) is not None and movers.cover(addresses):
            return movers.bind(addresses)
        table = np.fromiter(addresses, np.int64, len(addresses))
        self._check_addresses.run(table)
        if len(addresses) >= FEWEST_ADDRESSES:
            self._note_movers(addresses, table)
        return self.parameters.bind(table)

    def _note_movers(self, addresses: tuple[int, ...], table: Array) -> None:
        before, self._checked = self._checked, addresses
        if before is not None and len(moved := np.flatnonzero(table != before)) <= MOST_MOVERS:
            known = {*moved.tolist(), *(self.movers.entries if self.movers else ())}
            entries = known if len(known) <= MOST_MOVERS else set(moved.tolist())
            is_safe = self.extents.clear_of_written(table[self.extents.numbers], entries)
            self.movers = Movers(self.parameters, addresses, sorted(entries), is_safe) if is_safe else None

    def configs(self, stream: int) -> list[Any]:
        """Returns each launch's CUlaunchConfig."""
        if (found := self._configs.get(stream)) is None:
            overlaps = self.plan.device.is_hopper
            made = {
                each: launcher.driver_config(
                    each.variant.threads, each.variant.shared_bytes, each.blocks, each.cluster, stream, overlaps
                )
                for each in self._functions
            }
            if len(self._configs) >= _KEPT_STREAMS:
                self._configs.clear()
            found = self._configs[stream] = [made[config] for config, _ in self.launches]
        return found

    def bound(self, addresses: tuple[int, ...], stream: int) -> Bound:
        """Returns the launches for the addresses that `allocate` returned."""
        pointers, table = self.parameters.locate(words := self.bind(addresses))
        return Bound(list(zip(self.configs(stream), self.functions, pointers, strict=True)), (words, table))
