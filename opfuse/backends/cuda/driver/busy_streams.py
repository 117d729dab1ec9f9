"""Keeps CuPy's streams alive while our kernels run on them.

CuPy destroys a stream that is dropped, and the driver gives its handle to the next new one at once. Our counters and
CuPy's pool both go by the handle, so the two streams would share memory with nothing to order them.
"""

import threading
from typing import Any

from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import beside_captures, checked, new_event

_LAST_BUILT_IN = 2  # up to this handle, streams are the driver's own and last for ever
_KEPT_IDLE = 16
_DOING = "marking a stream"

_kept: dict[int, tuple[Any, Any]] = {}  # each stream, and an event after our latest kernel on it
_lock = threading.Lock()


def keep_while_busy(stream: Any) -> None:
    """Call it after queuing the kernels, with the stream's device current."""
    if stream.ptr <= _LAST_BUILT_IN or stream.is_capturing():
        return
    with _lock:
        if id(stream) not in _kept:
            if len(_kept) >= _KEPT_IDLE:
                _release_idle()
            _kept[id(stream)] = stream, new_event()
        checked(load_driver().cuEventRecord(_kept[id(stream)][1], stream.ptr), _DOING)


def _release_idle() -> None:
    driver = load_driver()
    with beside_captures():
        for key, (_, event) in list(_kept.items()):
            if not driver.cuEventQuery(event)[0]:
                del _kept[key]
                driver.cuEventDestroy(event)
