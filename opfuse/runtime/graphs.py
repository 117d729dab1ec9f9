"""Replays a call's launches as one CUDA graph."""

import weakref
from collections.abc import Callable
from typing import Any

from opfuse.runtime.toolkit import checked, load_driver


class Replay:
    """Launches with fixed addresses. The first time they run one by one, since the addresses may never recur."""

    def __init__(self, launch_on: Callable[[int], None]) -> None:
        self._launch_on = launch_on
        self._graph: Any = None
        self._has_run = False

    def run(self, stream: int) -> None:
        driver = load_driver()
        if not self._has_run or checked(driver.cuStreamIsCapturing(stream), "asking about a stream"):
            self._has_run = True
            self._launch_on(stream)
            return
        if self._graph is None:
            self._graph = self._capture()
            weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False
        checked(driver.cuGraphLaunch(self._graph, stream), "launching a graph")

    def _capture(self) -> Any:
        """On a stream of its own, since the default one cannot be captured."""
        driver, doing = load_driver(), "capturing a graph"
        aside = checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)), doing)
        try:
            checked(
                driver.cuStreamBeginCapture(aside, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED), doing
            )
            try:
                self._launch_on(int(aside))
            finally:
                recorded = checked(driver.cuStreamEndCapture(aside), doing)
            graph = checked(driver.cuGraphInstantiate(recorded, 0), doing)
            checked(driver.cuGraphDestroy(recorded), doing)
        finally:
            driver.cuStreamDestroy(aside)
        return graph
