"""Arrays that stay on a WebGPU device between calls, and the moves to and from the host."""

from typing import Any

import numpy as np

from opfuse.backends.base.views import Layout
from opfuse.backends.webgpu.driver.device import Device
from opfuse.backends.webgpu.driver.discovery import device_for
from opfuse.backends.webgpu.driver.memory import Allocation
from opfuse.runtime.arrays import ArrayInfo, Framework, describe
from opfuse.runtime.footprints import Footprint
from opfuse.support.elements import Array, Element, element_of
from opfuse.support.errors import OpfuseError


class WebGpuArray:
    """An array on a WebGPU device. `opfuse.to_webgpu` makes one, and `numpy()` or `np.asarray` copies it back."""

    def __init__(self, device: Device, allocation: Allocation, element: Element, layout: Layout) -> None:
        self._device, self._allocation, self._element, self._layout = device, allocation, element, layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self._element.dtype

    def numpy(self) -> Array:
        """Waits for the work that writes the array, and returns a copy of it."""
        with self._device.in_use():
            wanted = (self._allocation.buffer, used_bytes(self._layout, self._element))
            (contents,) = self._device.submit(self._device.handle.create_command_encoder(), [wanted])
        return from_bytes(contents, self._layout, self._element)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a WebGpuArray is on a device, so it has to be copied")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"WebGpuArray(shape={self.shape}, dtype={self.dtype}, device={self._device.name!r})"


def used_bytes(layout: Layout, of: Element) -> int:
    """Returns how much of its buffer an array reaches."""
    return (
        0
        if 0 in layout.shape
        else layout.offset * of.size + Footprint(layout.shape, layout.strides, of.size).bounds.stop
    )


def from_bytes(contents: Array, layout: Layout, of: Element) -> Array:
    if 0 in layout.shape:
        return np.empty(layout.shape, of.dtype)
    strides = [stride * of.size for stride in layout.strides]
    return np.asarray(np.ndarray(layout.shape, of.dtype, contents.data, layout.offset * of.size, strides), order="C")


def to_bytes(array: Array) -> tuple[Array, Layout]:
    """Returns the memory to upload, and the array's layout in it. A view with few gaps keeps its strides."""
    of = element_of(array)
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    strides = tuple(stride // of.size for stride in array.strides)
    if not array.size:
        return np.empty(0, np.uint8), Layout(array.shape, strides)
    bounds = Footprint(array.shape, strides, of.size).bounds
    if len(bounds) > 1.25 * distinct.nbytes + 4096 or not array.dtype.isnative:
        return to_bytes(np.broadcast_to(np.array(distinct, of.dtype), array.shape))
    lowest = array[(*(slice(-1, None) if stride < 0 else slice(1) for stride in strides), ...)]
    memory = np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (len(bounds),), (1,))
    return memory, Layout(array.shape, strides, offset=-bounds.start // of.size)


def upload(device: Device, memory: Array, layout: Layout, of: Element) -> WebGpuArray:
    """Queues what `to_bytes` returned for the device, which must be in use."""
    allocation = device.pool.take(len(memory))
    device.write(allocation.buffer, memory)
    return WebGpuArray(device, allocation, of, layout)


def _copied_to(device: Device, array: Array) -> WebGpuArray:
    with device.in_use():
        made = upload(device, *to_bytes(array), element_of(array))
        device.handle.queue.submit([])  # frees the staging memory of earlier uploads
    return made


def on_device(array: ArrayInfo, device: Device) -> WebGpuArray:
    """Returns the array itself if it is on the device, and otherwise a copy there."""
    if isinstance(array.array, WebGpuArray) and array.array._device is device:
        return array.array
    return _copied_to(device, array.framework.to_host(array.array))


def to_webgpu(array: Any, target: str = "webgpu") -> WebGpuArray:
    """Copies an array of any library to the target's device, where programs read it and update it in place."""
    info = describe(array)
    if info is None or isinstance(info.element, str):
        given = type(array).__name__ if info is None else info.element
        raise OpfuseError(f"expected an array of one of opfuse's element types, got {given}")
    on_host = info.framework.to_host(info.array)
    return _copied_to(device_for(target), np.array(on_host, order="C") if 0 in on_host.strides else on_host)


class _Arrays(Framework):
    def __init__(self) -> None:
        self._devices: list[Device] = []

    def describe(self, array: WebGpuArray) -> ArrayInfo:
        if array._device not in self._devices:
            self._devices.append(array._device)
        layout, index = array._layout, self._devices.index(array._device)
        address = (array._allocation.buffer.serial << 36) + layout.offset * array._element.size
        return ArrayInfo(self, array, array._element, layout.shape, index, address, layout.strides)

    def to_host(self, array: WebGpuArray) -> Array:
        return array.numpy()

    def from_host(self, array: Array, device: int | None) -> WebGpuArray:
        return _copied_to(self._devices[device or 0], np.asarray(array, order="C"))

    def overwrite(self, info: ArrayInfo, contents: Array) -> None:
        new = self.from_host(contents.reshape(info.shape), info.device)
        info.array._allocation, info.array._layout = new._allocation, new._layout


ARRAYS = _Arrays()
