"""Small helpers over the CUDA driver API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.support.errors import OpfuseError


def checked(outcome: tuple[Any, ...], doing: str) -> Any:
    """Returns the value from a driver call's (status, value) tuple, or raises an error for its status."""
    status, *values = outcome
    if status:
        raise OpfuseError(f"CUDA failed while {doing}: {status.name}")
    return values[0] if values else None


def new_event() -> Any:
    """Returns an event with timing disabled."""
    driver = load_driver()
    return checked(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)), "making an event")


@contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Allows driver calls that would otherwise invalidate a graph that this thread, or another, is capturing."""
    driver, doing = load_driver(), "setting the capture mode"
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed), doing)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(previous)


@contextmanager
def side_stream() -> Iterator[Any]:
    """Yields a temporary non-blocking stream."""
    driver = load_driver()
    stream = checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)), "making a stream")
    try:
        yield stream
    finally:
        driver.cuStreamDestroy(stream)


def allocate_filled(contents: bytes) -> int:
    """Returns the address of new device memory that already holds `contents`. It works during a capture too."""
    driver, doing = load_driver(), "allocating memory"
    with relaxed_capture_mode(), side_stream() as aside:
        address = checked(driver.cuMemAlloc(len(contents)), doing)
        source = np.frombuffer(contents, np.uint8).ctypes.data
        checked(driver.cuMemcpyHtoDAsync(address, source, len(contents), aside), doing)
        checked(driver.cuStreamSynchronize(aside), doing)
    return int(address)
