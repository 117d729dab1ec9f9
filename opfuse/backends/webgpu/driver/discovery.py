"""Finds the adapter for a target, and opens it once for the process."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from opfuse.backends.webgpu.driver.device import Device
from opfuse.support.errors import OpfuseError

ADAPTER_VARIABLE, LIMITS_VARIABLE = "OPFUSE_WEBGPU_ADAPTER", "OPFUSE_WEBGPU_LIMITS"
_APIS = {"webgpu": ("Vulkan", "Metal", "D3D12"), "vulkan": ("Vulkan",), "metal": ("Metal",)}
_KINDS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}  # the best first; any other is 2
_opening = threading.Lock()


@contextmanager
def _runtime_folder() -> Iterator[None]:
    """Sets XDG_RUNTIME_DIR for a while, if it is unset. Mesa would complain of that, though only a window needs it."""
    if "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["XDG_RUNTIME_DIR"]


@cache
def _all_adapters() -> list[Any]:
    with _runtime_folder():
        found = import_module("wgpu").gpu.enumerate_adapters_sync()
    usable = (each for each in found if each.info["backend_type"] in _APIS["webgpu"])
    return sorted(usable, key=lambda each: _KINDS.get(each.info["adapter_type"], 2))


def _adapters() -> list[Any]:
    if find_spec("wgpu") is None or os.environ.get(ADAPTER_VARIABLE) == "none":
        return []
    return _all_adapters()


def has_gpu() -> bool:
    """Returns whether "auto" should use WebGPU: an adapter is hardware, or the user has named one."""
    if os.environ.get(ADAPTER_VARIABLE, "") not in ("", "none"):
        return True
    with _opening:
        return any(each.info["adapter_type"] != "CPU" for each in _adapters())


@cache
def _open(adapter: Any, has_default_limits: bool) -> Device:
    return Device(adapter, has_default_limits)


def device_for(target: str) -> Device:
    """Returns the device of the best adapter that suits the target and the environment."""
    if find_spec("wgpu") is None:
        raise OpfuseError(f'the {target} target needs wgpu: pip install ".[webgpu]"')
    wanted, limits = os.environ.get(ADAPTER_VARIABLE, ""), os.environ.get(LIMITS_VARIABLE) or "adapter"
    if limits not in ("adapter", "default"):
        raise OpfuseError(f"expected {LIMITS_VARIABLE} to be 'adapter' or 'default', got '{limits}'")
    with _opening:
        for adapter in _adapters():
            if adapter.info["backend_type"] in _APIS[target] and wanted.lower() in adapter.summary.lower():
                return _open(adapter, limits == "default")
        matching = f" that matches {ADAPTER_VARIABLE}={wanted}" if wanted else ""
        others = "; ".join(each.summary for each in _adapters()) or "none"
    raise OpfuseError(f"found no {' or '.join(_APIS[target])} adapter{matching}; this machine has {others}")
