"""Makes it safe to run on the arrays of other libraries than the one whose stream and allocator a call uses.

They have queued their work on their own streams, and would reuse an array's memory as soon as it is dropped.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import beside_captures, checked, new_event
from opfuse.runtime.arrays import DeviceFramework, Held

_DOING = "ordering streams"
_in_use: list[tuple[Any, list[Held]]] = []  # arrays, and the event after which the GPU is done with them
_lock = threading.Lock()


def _mark(stream: int) -> Any:
    event = new_event()
    checked(load_driver().cuEventRecord(event, stream), _DOING)
    return event


def _wait(stream: int, earlier: int) -> None:
    event = _mark(earlier)
    checked(load_driver().cuStreamWaitEvent(stream, event, 0), _DOING)
    load_driver().cuEventDestroy(event)


@contextmanager
def borrowing(arguments: Sequence[Held | int], framework: DeviceFramework, device: int) -> Iterator[None]:
    """A stream that is being captured cannot wait for another, and the graph's owner keeps its arrays."""
    on_gpu = [each for each in arguments if isinstance(each, Held) and each.device is not None]
    others = [each for each in on_gpu if each.is_lent or each.framework is not framework]
    driver, own = load_driver(), framework.stream(device)
    if not others or checked(driver.cuStreamIsCapturing(own), _DOING):
        yield
        return
    streams = {each.framework.stream(device) for each in others if isinstance(each.framework, DeviceFramework)}
    for stream in streams - {own}:
        _wait(own, stream)
    yield
    for stream in streams - {own}:  # it may be about to read a donated array, or to write any
        _wait(stream, own)
    with _lock, beside_captures():
        for finished in [each for each in _in_use if not driver.cuEventQuery(each[0])[0]]:
            _in_use[:] = [each for each in _in_use if each is not finished]
            driver.cuEventDestroy(finished[0])
        if lent := [each for each in others if each.is_lent]:
            _in_use.append((_mark(own), lent))
