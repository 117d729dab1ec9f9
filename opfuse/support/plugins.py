"""Loads the packages and files that extend opfuse. They register what they add through `opfuse.extend`."""

import importlib
import runpy
import threading
import traceback
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from opfuse.support.errors import Location, OpfuseError

ENTRY_POINT_GROUP = "opfuse.plugins"
TORCH_OPS: dict[str, Callable[..., Any]] = {}  # from extend.torch_op; kept here so that a plug-in need not load torch
EXTENSIONS: list[str] = []  # what has been added to the compiler; no cache key can cover its Python

_lock = threading.RLock()
_started = False


def load_installed() -> None:
    """Imports each entry point, once, and calls it if it is a function."""
    global _started
    with _lock:
        if _started:  # loading is re-entered when a plug-in parses its rules
            return
        _started = True
        for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
            loaded = _load_plugin(entry.name, entry.load)
            if callable(loaded):
                _load_plugin(entry.name, loaded)


def load_named(name: str) -> None:
    """Runs a .py file, or imports a module."""
    _load_plugin(name, lambda: runpy.run_path(name) if name.endswith(".py") else importlib.import_module(name))


def _load_plugin(name: str, load: Callable[[], object]) -> object:
    try:
        return load()
    except OpfuseError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name]
        place = Location(name, frames[-1].lineno or 1, 1) if frames else None
        raise OpfuseError(f"the plug-in '{name}' failed to load: {type(error).__name__}: {error}", place) from error
