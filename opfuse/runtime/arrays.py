"""The caller's arrays: where each one's memory is, and how to make more of the same kind."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.driver.busy_streams import keep_while_busy
from opfuse.backends.cuda.driver.contexts import LEGACY_STREAM, on_device
from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.runtime import dlpack
from opfuse.runtime.footprints import Footprint
from opfuse.support.elements import BF16, ELEMENTS, I8, Array, Element, element_of, find_element


class Held(NamedTuple):
    """An array, and what a call needs to know of it."""

    framework: Framework
    array: Any
    element: Element | str  # or the name of a type that opfuse lacks
    shape: tuple[int, ...]
    device: int | None = None  # None on the host
    address: int = 0
    strides: tuple[int, ...] = ()  # in elements
    is_writable: bool = True  # not if it is read-only, or only a copy of what the caller gave
    is_lent: bool = False  # by another library, through DLPack


class Framework(ABC):
    @abstractmethod
    def hold(self, array: Any) -> Held: ...

    @abstractmethod
    def to_host(self, array: Any) -> Array: ...

    @abstractmethod
    def from_host(self, array: Array, device: int | None) -> Any: ...

    def overwrite(self, held: Held, contents: Array) -> None:
        held.array[...] = self.from_host(contents.reshape(held.shape), held.device)

    def mark_written(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Tells the library that a kernel has changed these arrays in place."""


class DeviceFramework(Framework):
    """Results and scratch come from its allocator, on its current stream, so that its CUDA graphs work."""

    @abstractmethod
    def layout(self, array: Any) -> tuple[tuple[Any, ...], int] | None:
        """All that a plan depends on, as cheaply as can be, and the address; None unless the array is ours."""

    def glance(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], Sequence[int]] | None:
        """The same for all the arguments."""
        layout, keys, addresses = self.layout, [], []
        for each in arguments:
            if type(each) is int:
                keys.append(each)
                addresses.append(0)
            elif seen := layout(each) or _host_layout(each):
                keys.append(seen[0])
                addresses.append(seen[1])
            else:
                return None
        return tuple(keys), addresses

    @abstractmethod
    def empty(self, shape: Sequence[int], of: Element, device: int) -> tuple[Any, int]:
        """An array and its address."""

    def scratch(self, size: int, device: int) -> tuple[Any, int]:
        return self.empty((size,), I8, device)

    @abstractmethod
    def stream(self, device: int) -> int: ...

    def keep_stream(self, device: int) -> None:
        """Keeps the stream for as long as the kernels just queued on it run. torch never destroys its own."""


class _NumPy(Framework):
    def hold(self, array: Any) -> Held:
        is_writable, array = array.flags.writeable, np.asarray(array)  # a scalar is not
        size = array.itemsize or 1
        if any(stride % size for stride in array.strides):  # a field of packed records
            is_writable, array = False, array.copy()
        of, strides = find_element(array.dtype) or str(array.dtype), tuple(stride // size for stride in array.strides)
        return Held(self, array, of, array.shape, None, array.ctypes.data, strides, is_writable)

    def to_host(self, array: Any) -> Array:
        return array

    def from_host(self, array: Array, device: int | None) -> Any:
        return array


class _Torch(DeviceFramework):
    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self._dtypes = {of: getattr(self.torch, of.dtype_name) for of in ELEMENTS}
        self._device = cache(partial(self.torch.device, "cuda"))
        self._elements = {dtype: of for of, dtype in self._dtypes.items()}

    def hold(self, array: Any) -> Held:
        if kind := self._odd_kind(array):
            return Held(self, array, f"a {kind} tensor on {array.device}, not a dense one on a CPU or CUDA device", ())
        resolved = array.resolve_neg()  # a lazy negation is not in the memory
        of, device = self._elements.get(array.dtype) or str(array.dtype), array.get_device() if array.is_cuda else None
        address, strides = resolved.data_ptr(), resolved.stride()
        return Held(self, resolved, of, tuple(array.shape), device, address, strides, not array.is_neg())

    def _odd_kind(self, array: Any) -> str:
        """What it is, unless its elements simply lie in memory."""
        if array.layout is not self.torch.strided or array.is_nested or not (array.is_cuda or array.is_cpu):
            return "nested" if array.is_nested else str(array.layout)
        if type(array).__torch_dispatch__ is not self.torch.Tensor.__torch_dispatch__:  # such as DTensor
            return type(array).__name__
        try:
            array.data_ptr()
        except RuntimeError:  # as under torch.vmap
            return "wrapped"
        return ""

    def layout(self, array: Any) -> tuple[tuple[Any, ...], int] | None:
        if not isinstance(array, self.torch.Tensor) or array.is_neg():
            return None
        try:
            address = array.data_ptr()
            misalignment = address % ALIGNMENT if address else -1
            return (array.dtype, array.shape, array.stride(), array.get_device(), misalignment), address
        except RuntimeError:  # a sparse or a nested one
            return None

    def to_host(self, array: Any) -> Array:
        array = array.detach().cpu()
        return (
            array.view(self.torch.int16).numpy().view(BF16.dtype)
            if array.dtype is self.torch.bfloat16
            else array.numpy()
        )

    def from_host(self, array: Array, device: int | None) -> Any:
        bits = np.array(array, order="C").view(f"i{array.itemsize}")
        tensor = self.torch.from_numpy(bits).view(self._dtypes[element_of(array)])
        return tensor if device is None else tensor.cuda(device)

    def overwrite(self, held: Held, contents: Array) -> None:
        with self.torch.inference_mode(held.array.is_inference()):  # such a tensor can change in no other mode
            super().overwrite(held._replace(array=held.array.detach()), contents)

    def mark_written(self, arrays: Sequence[Any]) -> None:
        self.torch.autograd.graph.increment_version(arrays)

    def empty(self, shape: Sequence[int], of: Element, device: int) -> tuple[Any, int]:
        array = self.torch.empty(size=shape, dtype=self._dtypes[of], device=self._device(device))
        return array, array.data_ptr()

    def stream(self, device: int) -> int:
        return self.torch._C._cuda_getCurrentRawStream(device) or LEGACY_STREAM  # the public call takes microseconds


class _CuPy(DeviceFramework):
    def __init__(self) -> None:
        self.cupy = load_cupy()
        self._captured: list[Any] = []

    def hold(self, array: Any) -> Held:
        of: Element | str = find_element(array.dtype) or str(array.dtype)
        if any(stride % array.itemsize for stride in array.strides):
            of = f"misaligned {of}"
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Held(self, array, of, array.shape, array.device.id, array.data.ptr, strides)

    def layout(self, array: Any) -> tuple[tuple[Any, ...], int] | None:
        if not isinstance(array, self.cupy.ndarray):
            return None
        memory = array.data
        return (array.dtype, array.shape, array.strides, memory.device_id, memory.ptr % ALIGNMENT), memory.ptr

    def to_host(self, array: Any) -> Array:
        """Copies the span of memory that the array covers, since gathering it would need a CuPy kernel."""
        with on_device(array.device.id):  # `get` uses the current device's stream
            if array.flags.c_contiguous or array.size == 0:
                return array.get()
            bounds = Footprint(array.shape, self.hold(array).strides, array.itemsize).bounds
            span = self.cupy.ndarray(len(bounds), np.uint8, array.data + bounds.start).get()
        return np.ndarray(array.shape, array.dtype, span, -bounds.start, array.strides)

    def from_host(self, array: Array, device: int | None) -> Any:
        assert device is not None
        with on_device(device):  # flat, since for rank 0 CuPy would compile and run a kernel of its own
            return self.cupy.asarray(array.flatten()).reshape(array.shape)

    def overwrite(self, held: Held, contents: Array) -> None:
        with on_device(held.array.device.id):
            super().overwrite(held, contents)

    def empty(self, shape: Sequence[int], of: Element, device: int) -> tuple[Any, int]:
        array = self.cupy.empty(shape, of.dtype)
        return array, array.data.ptr

    def scratch(self, size: int, device: int) -> tuple[Any, int]:
        array, address = super().scratch(size, device)
        stream = self.cupy.cuda.get_current_stream(device)
        if stream.ptr and stream.is_capturing():  # unlike torch's, this pool would reuse what a graph still writes
            self._captured.append(array)
        return array, address

    def stream(self, device: int) -> int:
        return self.cupy.cuda.get_current_stream(device).ptr or LEGACY_STREAM

    def keep_stream(self, device: int) -> None:
        keep_while_busy(self.cupy.cuda.get_current_stream(device))


NUMPY = _NumPy()
_torch = cache(_Torch)
cupy_framework = cache(_CuPy)


def _host_layout(array: Any) -> tuple[tuple[Any, ...], int] | None:
    """`layout` for a host array beside another library's device arrays. NumPy's are read without their address."""
    if type(array) is np.ndarray or isinstance(array, np.generic):
        return (array.dtype, array.shape), 0
    return _torch().layout(array) if "torch" in sys.modules and getattr(array, "is_cpu", False) else None


def hold(array: Any) -> Held | None:
    """None for what is not an array. Another library's array is seen through NumPy or CuPy."""
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return _torch().hold(array)
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return cupy_framework().hold(array)
    if isinstance(array, np.ndarray | np.generic):
        return NUMPY.hold(array)
    if not hasattr(array, "__dlpack_device__"):
        return None
    try:
        lent, is_writable = dlpack.borrow(array)
    except dlpack.REFUSALS as error:
        return Held(NUMPY, array, f"a {type(array).__name__} that DLPack cannot pass: {error}", ())
    held = (NUMPY if isinstance(lent, np.ndarray) else cupy_framework()).hold(lent)
    return held._replace(is_writable=is_writable and held.is_writable, is_lent=True)


def arrays_and_addresses(arguments: Sequence[Held | int]) -> tuple[list[Any], list[int]]:
    pairs = [(each.array, each.address) if isinstance(each, Held) else (each, 0) for each in arguments]
    return [array for array, _ in pairs], [address for _, address in pairs]
