"""Keeps Python objects alive until the GPU has finished the work that uses them."""

import threading
from typing import Any

from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import checked, new_event, relaxed_capture_mode

_RELEASE_AT = 16  # with this many objects kept, adding one first releases those that are finished

_kept: dict[int, tuple[object, Any]] = {}  # by id: the object, and an event after the latest work that uses it
_lock = threading.RLock()


def keep_until_done(kept: object, stream: int) -> None:
    """Holds a reference until the work now queued on the stream is done. Its device must be current."""
    with _lock:
        if id(kept) not in _kept:
            if len(_kept) >= _RELEASE_AT:
                release_finished()
            _kept[id(kept)] = kept, new_event()
        checked(load_driver().cuEventRecord(_kept[id(kept)][1], stream), "recording an event")


def release_finished() -> None:
    driver = load_driver()
    with _lock, relaxed_capture_mode():
        for key, (_, event) in list(_kept.items()):
            if not driver.cuEventQuery(event)[0]:
                del _kept[key]
                driver.cuEventDestroy(event)
