"""Calling the CUDA driver, and reporting what it, CuPy or torch says went wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.support.errors import OpfuseError

# torch's and CuPy's errors are known by name, so that neither library need be imported.
_MEANINGS = {
    "OutOfMemoryError": "the GPU is out of memory",
    "MemoryError": "out of memory",
    "CUDARuntimeError": "CUDA failed",
    "CUDADriverError": "CUDA failed",
    "AcceleratorError": "CUDA failed",
}


def checked(outcome: tuple[Any, ...], doing: str) -> Any:
    """The value of a driver call, which returns its status first."""
    status, *values = outcome
    if status:
        raise OpfuseError(f"CUDA failed while {doing}: {status.name}")
    return values[0] if values else None


def explained(error: Exception) -> OpfuseError | None:
    """The error in one line, if it is the machine's failure and not a fault in the code."""
    meaning = next((_MEANINGS[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in _MEANINGS), None)
    first_line = str(error).partition("\n")[0]
    return None if meaning is None else OpfuseError(f"{meaning}: {first_line}")


def new_event() -> Any:
    """One that only orders work, and keeps no time."""
    driver = load_driver()
    return checked(driver.cuEventCreate(int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)), "making an event")


@contextmanager
def beside_captures() -> Iterator[None]:
    """Allows calls that would otherwise spoil a graph that this thread, or another, is capturing."""
    driver, doing = load_driver(), "setting the capture mode"
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed), doing)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(previous)


@contextmanager
def side_stream() -> Iterator[Any]:
    """A stream that waits for no other."""
    driver = load_driver()
    stream = checked(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)), "making a stream")
    try:
        yield stream
    finally:
        driver.cuStreamDestroy(stream)


def allocate_filled(contents: bytes) -> int:
    """Returns the address of new device memory that already holds `contents`. It works during a capture too."""
    driver, doing = load_driver(), "allocating memory"
    with beside_captures(), side_stream() as aside:
        address = checked(driver.cuMemAlloc(len(contents)), doing)
        source = np.frombuffer(contents, np.uint8).ctypes.data
        checked(driver.cuMemcpyHtoDAsync(address, source, len(contents), aside), doing)
        checked(driver.cuStreamSynchronize(aside), doing)
    return int(address)
