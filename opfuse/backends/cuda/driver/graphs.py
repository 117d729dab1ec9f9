"""Replays a call's launches as one CUDA graph, whatever their addresses and sizes.

A graph stands for a sequence of kernels. Before a replay, the nodes whose parameters have changed are updated, which
leaves earlier replays as they were. So arguments and results may move freely. The scratch is kept in place, since every
node uses it, and a small argument that moves and that many nodes read is copied to a fixed place.
"""

import threading
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.arrays import CudaFramework
from opfuse.backends.cuda.driver.contexts import PER_THREAD_STREAM
from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import checked, relaxed_capture_mode, side_stream
from opfuse.backends.cuda.driver.loaded_plan import LoadedPlan
from opfuse.backends.cuda.driver.movers import Movers
from opfuse.support.errors import OpfuseError

_KEPT_GRAPHS = 64  # of one program
_FEWEST_LAUNCHES = 16
_MOST_SCRATCH = 16 << 20  # bytes, which a graph keeps. With larger intermediates, the kernels outlast their launches
_KEPT_ADDRESS_SETS = 4  # of one graph; a loop that feeds a result back takes turns between two


class _Scratch:
    """The scratch memory of all graphs on one stream. They never overlap, since each is queued as a whole."""

    def __init__(self) -> None:
        self._held: tuple[Any, int, int] = None, 0, 0  # the array, its address and its size

    def reserve(self, size: int, framework: CudaFramework, device: int) -> tuple[Any, int]:
        """Returns an array of at least `size` bytes, and its address. Keep the array until the graph is queued."""
        held = self._held
        if held[2] < size:
            size += size // 8 if held[2] else 0  # a growing sequence would otherwise move it at every call
            held = self._held = *framework.scratch(size, device), size
        return held[0], held[1]


_scratches: weakref.WeakValueDictionary[Hashable, _Scratch] = weakref.WeakValueDictionary()


class _Copies:
    """The fixed places of a graph's copies of arguments."""

    def __init__(self, sizes: dict[int, int], framework: CudaFramework, device: int) -> None:
        self._places = [
            (entry, size, *framework.scratch(size + 2 * ALIGNMENT, device)) for entry, size in sizes.items()
        ]

    def make(self, addresses: tuple[int, ...], stream: int) -> Sequence[int]:
        """Queues the copies, and returns the addresses with theirs. Each keeps the alignment that the plan is for."""
        if not self._places:
            return addresses
        replaced = list(addresses)
        for entry, size, _, place in self._places:
            replaced[entry] = place + (addresses[entry] - place) % ALIGNMENT
            if (outcome := load_driver().cuMemcpyDtoDAsync(replaced[entry], addresses[entry], size, stream))[0]:
                checked(outcome, "copying an argument")
        return replaced


class Graph:
    """An instantiated graph, and the parameters that its nodes have now. It runs any plan with the same `kernels`."""

    def __init__(self, scratch: _Scratch, framework: CudaFramework) -> None:
        self.scratch, self._framework = scratch, framework
        self._instance: Any = None
        self._latest: tuple[LoadedPlan, Sequence[int]] | None = None  # the plan and the addresses that the nodes have
        self._movers: Movers | None = None  # that cover the latest call's addresses
        self._copies: _Copies | None = None  # of some of those movers
        self._bind = lru_cache(maxsize=_KEPT_ADDRESS_SETS)(LoadedPlan.bind)
        self._lock = threading.Lock()  # CUDA graphs are not thread-safe

    def replay(self, loaded: LoadedPlan, addresses: tuple[int, ...], stream: int) -> None:
        with self._lock:
            if (latest := self._latest) != (loaded, addresses):
                self._latest = None
                if latest is None:  # the first time, or after an update that failed or was interrupted
                    self._capture(loaded, addresses)
                    self._latest = loaded, addresses
                else:
                    before = latest[1] if latest[0] is loaded else None
                    self._latest = loaded, self._update(loaded, addresses, before, stream)
            if (outcome := load_driver().cuGraphLaunch(self._instance, stream))[0]:
                checked(outcome, "launching a graph")

    def _capture(self, loaded: LoadedPlan, addresses: tuple[int, ...]) -> None:
        """Instantiates the graph. It uses a stream of its own, since the default one cannot be captured."""
        driver, doing = load_driver(), "capturing a graph"
        self._words, self._nodes, self._movers, self._copies = loaded.bind(addresses), [], None, None
        pointers, self._memory = loaded.parameters.locate(self._words)
        self._owners = np.searchsorted(loaded.parameters.starts, np.arange(len(self._words)), "right") - 1
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with relaxed_capture_mode(), side_stream() as aside:
            checked(driver.cuStreamBeginCapture(aside, relaxed), doing)
            try:
                for launch in zip(loaded.configs(int(aside)), loaded.functions, pointers, strict=True):
                    launcher.start([launch])
                    checked(info := driver.cuStreamGetCaptureInfo(aside), doing)
                    (node,) = info[4]  # what the next launch would depend on
                    self._nodes.append((node, launcher.node_parameters(*launch)))
            finally:
                recorded = checked(driver.cuStreamEndCapture(aside), doing)
            _destroy_with(self, driver.cuGraphDestroy, recorded)  # it owns the nodes
            self._instance = checked(driver.cuGraphInstantiate(recorded, 0), doing)
            _destroy_with(self, driver.cuGraphExecDestroy, self._instance)

    def _update(
        self, loaded: LoadedPlan, addresses: tuple[int, ...], before: Sequence[int] | None, stream: int
    ) -> Sequence[int]:
        """Returns the addresses that the nodes now have. `before` are those that they had, if for this plan."""
        movers, launches = loaded.movers, loaded.launches
        given: Sequence[int] = addresses
        if before is not None and movers is not None and movers is self._movers and movers.cover(addresses):
            self._copies = self._copies or _Copies(movers.worth_copying(loaded.extents), self._framework, loaded.device)
            changed = movers.move(self._words, before, given := self._copies.make(addresses, stream))
        else:
            self._copies = None
            words, movers = self._bind(loaded, addresses), loaded.movers
            changed = set(self._owners[words != self._words].tolist())
            self._words[:], self._movers = words, movers if movers and movers.cover(addresses) else None
        set_parameters = load_driver().cuGraphExecKernelNodeSetParams
        for number in changed:
            node, parameters = self._nodes[number]
            parameters.gridDimX = launches[number].config.blocks
            if (outcome := set_parameters(self._instance, node, parameters))[0]:
                checked(outcome, "updating a graph")
        return given


class Graphs:
    """One program's graphs, by their kernels and stream. If it is `selective`, only repeated short calls get one."""

    def __init__(self, selective: bool = False) -> None:
        self._graphs: dict[Hashable, Graph] = {}
        self._is_selective = selective
        self._latest: LoadedPlan | None = None

    def find(self, loaded: LoadedPlan, framework: CudaFramework, stream: int) -> Graph | None:
        """Returns the graph for a call, or None during a capture and for kernels that may never run again."""
        if self._is_selective:
            is_repeated, self._latest = loaded is self._latest, loaded  # other sizes would change most of the nodes
            if not is_repeated or len(loaded.launches) < _FEWEST_LAUNCHES or loaded.scratch_bytes > _MOST_SCRATCH:
                return None
        if not loaded.launches or checked(load_driver().cuStreamIsCapturing(stream), "asking about a stream"):
            return None
        queue = loaded.context, framework, stream, threading.current_thread() if stream == PER_THREAD_STREAM else None
        if (graph := self._graphs.get((queue, loaded.kernels))) is None:
            if len(self._graphs) >= _KEPT_GRAPHS:
                self._graphs.clear()
            self._graphs[queue, loaded.kernels] = Graph(_scratches.setdefault(queue, _Scratch()), framework)
        return graph


def _destroy_with(owner: object, destroy: Any, handle: Any) -> None:
    weakref.finalize(owner, _destroy, destroy, handle).atexit = False


def _destroy(destroy: Any, handle: Any) -> None:
    """Destroys a graph. The garbage collector may call this at any time, on a thread with no CUDA context."""
    with suppress(OpfuseError), relaxed_capture_mode():
        destroy(handle)
