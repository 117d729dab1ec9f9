"""An open WebGPU device: its limits, its pipelines, and the submission of work."""

import re
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opfuse.backends.base.places import without_places
from opfuse.backends.base.plan import LaunchConfig, Variant, ceil_div
from opfuse.backends.webgpu.driver.memory import READBACK, Buffer, Pool
from opfuse.backends.webgpu.limits import FEATURES, AdapterInfo
from opfuse.backends.webgpu.linker import link
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError

_GRID_SIDE = 65535
_KEPT_PIPELINES, _KEPT_BIND_GROUPS = 2048, 512
_LIMITS = {
    "bindings": "max-storage-buffers-per-shader-stage",
    "binding_bytes": "max-storage-buffer-binding-size",
    "shared_bytes": "max-compute-workgroup-storage-size",
    "threads": "max-compute-invocations-per-workgroup",
}
_DEFAULT_LIMITS = {name: getattr(AdapterInfo, field) for field, name in _LIMITS.items()} | {
    "max-buffer-size": 256 << 20
}


def _loop_turns(description: dict[str, Any]) -> int | None:
    """Older versions of Mesa's software driver silently end a thread's loops after a while."""
    version = re.match(r"Mesa (\d+)", description["description"])
    return 65535 if description["vendor"] == "llvmpipe" and version and int(version[1]) < 26 else None


class Dispatch:
    """A launch's pipeline and parameters on the device. Identical layers share one."""

    def __init__(self, device: "Device", config: LaunchConfig) -> None:
        self._device, self._bind_groups = device, dict[tuple[int, ...], Any]()
        self._pipeline, self._layout = device.pipeline(config.variant)
        words = array("I", (value for value in config.params if isinstance(value, int)))
        self._parameters = device.handle.create_buffer_with_data(data=words + array("I", [0] * 3), usage="UNIFORM")
        high = ceil_div(config.blocks, _GRID_SIDE)
        self._grid = (ceil_div(config.blocks, high), high)

    def _bind_group(self, buffers: Sequence[Buffer]) -> Any:
        if (key := tuple([each.serial for each in buffers])) not in self._bind_groups:
            if len(self._bind_groups) >= _KEPT_BIND_GROUPS:
                self._bind_groups.clear()
            limit = self._device.info.binding_bytes
            resources = [
                {"buffer": self._parameters},
                *({"buffer": x.handle, "size": min(x.size, limit)} for x in buffers),
            ]
            entries = [{"binding": number, "resource": each} for number, each in enumerate(resources)]
            self._bind_groups[key] = self._device.handle.create_bind_group(layout=self._layout, entries=entries)
        return self._bind_groups[key]

    def encode(self, compute_pass: Any, buffers: Sequence[Buffer]) -> None:
        compute_pass.set_pipeline(self._pipeline)
        compute_pass.set_bind_group(0, self._bind_group(buffers))
        compute_pass.dispatch_workgroups(*self._grid)


class Device:
    """Use it inside `with device.in_use()`. With `has_default_limits`, it has only what every adapter has."""

    def __init__(self, adapter: Any, has_default_limits: bool) -> None:
        self._errors, self._lock = import_module("wgpu").GPUError, threading.RLock()
        self.name = f"{adapter.info['device']}, through {adapter.info['backend_type']}"
        self.is_software = adapter.info["adapter_type"] == "CPU"
        wanted = {"timestamp-query", *(() if has_default_limits else FEATURES.values())}
        try:
            self.handle = adapter.request_device_sync(
                required_features=sorted(wanted & adapter.features),
                required_limits=_DEFAULT_LIMITS if has_default_limits else {},
            )
        except (self._errors, RuntimeError) as error:
            raise OpfuseError(f"cannot open {self.name}: {error}") from None
        limits = {field: self.handle.limits[name] for field, name in _LIMITS.items()}
        limits["binding_bytes"] = min(limits["binding_bytes"], 1 << 32) // 16 * 16
        limits["bindings"] = min(limits["bindings"], 28)  # Metal has 31 for all kinds of buffer, wgpu's own among them
        types = frozenset(name for name, feature in FEATURES.items() if feature in self.handle.features)
        self.info = AdapterInfo(**limits, types=types, loop_turns=_loop_turns(adapter.info))
        self.pool = Pool(self.handle)
        self.pipeline = lru_cache(maxsize=_KEPT_PIPELINES)(self._pipeline)
        self._compiled = lru_cache(maxsize=_KEPT_PIPELINES)(self._compile)
        self._dispatches: WeakKeyDictionary[LaunchConfig, Dispatch] = WeakKeyDictionary()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps other threads out, and turns wgpu's exceptions into opfuse's."""
        with self._lock:
            try:
                yield
            except self._errors as error:
                self.pool.release_idle()
                raise OpfuseError(f"WebGPU failed on {self.name}: {' '.join(str(error).split())}") from None

    def _pipeline(self, variant: Variant) -> tuple[Any, Any]:
        modes = re.findall(r"@binding\(\d+\) var<storage, (\w+)>", variant.source)
        try:
            return self._compiled(without_places(link(variant)), tuple(modes))
        except self._errors as error:
            raise OpfuseError(f"the WGSL of {variant.name} does not compile: {str(error).strip()}") from None

    def _compile(self, code: str, modes: Sequence[str]) -> tuple[Any, Any]:
        """Returns a pipeline and its layout. An automatic layout would drop the bindings that the code does not use."""
        kinds = ["uniform", *("read-only-storage" if mode == "read" else "storage" for mode in modes)]
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}} for at, kind in enumerate(kinds)]
        layout = self.handle.create_bind_group_layout(entries=entries)
        pipeline = self.handle.create_compute_pipeline(
            layout=self.handle.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.handle.create_shader_module(code=code), "entry_point": "main"},
        )
        return pipeline, layout

    def dispatch(self, config: LaunchConfig) -> Dispatch:
        if config not in self._dispatches:
            self._dispatches[config] = Dispatch(self, config)
        return self._dispatches[config]

    def write(self, buffer: Buffer, data: Array) -> None:
        """Queues bytes for the start of a buffer. They travel with the next submission."""
        whole = len(data) // 4 * 4
        if whole:
            self.handle.queue.write_buffer(buffer.handle, 0, data[:whole])
        if whole < len(data):
            self.handle.queue.write_buffer(buffer.handle, whole, data[whole:].tobytes().ljust(4, b"\0"))

    def submit(self, encoder: Any, wanted: Sequence[tuple[Buffer, int]] = ()) -> list[Array]:
        """Submits the commands, and returns so many bytes of each wanted buffer. It waits only if there are any."""
        sizes = [max(ceil_div(size, 4) * 4, 4) for _, size in wanted]
        staged = [self.pool.take(size, READBACK) for size in sizes]
        handles = [each.buffer.handle for each in staged]
        for (source, _), handle, size in zip(wanted, handles, sizes, strict=True):
            encoder.copy_buffer_to_buffer(source.handle, 0, handle, 0, size)
        self.handle.queue.submit([encoder.finish()])
        contents = []
        for handle, size in zip(handles, sizes, strict=True):
            try:
                handle.map_sync("READ_NOSYNC", 0, size)  # a plain READ would submit again
                contents.append(np.frombuffer(handle.read_mapped(copy=False), np.uint8).copy())
                handle.unmap()
            except BaseException:  # such as Ctrl-C: a buffer that is still mapped must not be reused
                for each in staged:
                    each.discard()
                raise
        return contents
