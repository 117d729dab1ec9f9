"""Replays a call's launches as one CUDA graph."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import checked, relaxed_capture_mode, side_stream
from opfuse.support.errors import OpfuseError


class Replay:
    """Launches with fixed addresses. The first time they run one by one, since the addresses may never recur."""

    def __init__(self, launch_on: Callable[[int], None]) -> None:
        self._launch_on = launch_on
        self._graph: Any = None
        self._has_run = False
        self._lock = threading.Lock()

    def run(self, stream: int) -> None:
        driver = load_driver()
        if not self._has_run or checked(driver.cuStreamIsCapturing(stream), "asking about a stream"):
            self._has_run = True
            self._launch_on(stream)
            return
        with self._lock:  # CUDA graphs are not thread-safe
            if self._graph is None:
                self._graph = self._capture()
                weakref.finalize(self, _destroy, self._graph).atexit = False
            checked(driver.cuGraphLaunch(self._graph, stream), "launching a graph")

    def _capture(self) -> Any:
        """Returns the instantiated graph. It uses a stream of its own, since the default one cannot be captured."""
        driver, doing = load_driver(), "capturing a graph"
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with relaxed_capture_mode(), side_stream() as aside:
            checked(driver.cuStreamBeginCapture(aside, relaxed), doing)
            try:
                self._launch_on(int(aside))
            finally:
                recorded = checked(driver.cuStreamEndCapture(aside), doing)
            try:
                return checked(driver.cuGraphInstantiate(recorded, 0), doing)
            finally:
                driver.cuGraphDestroy(recorded)


def _destroy(graph: Any) -> None:
    """Destroys a graph. The garbage collector may call this at any time, on a thread with no CUDA context."""
    with suppress(OpfuseError), relaxed_capture_mode():
        load_driver().cuGraphExecDestroy(graph)
