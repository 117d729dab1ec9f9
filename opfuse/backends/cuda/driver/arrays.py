"""CUDA arrays: torch's, CuPy's, and other libraries' through DLPack."""

import sys
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.driver.contexts import LEGACY_STREAM, PER_THREAD_STREAM, copying_on, on_device
from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.backends.cuda.driver.keep_alive import keep_until_done
from opfuse.runtime import dlpack
from opfuse.runtime.arrays import ArrayInfo, Framework, Torch, is_instance
from opfuse.runtime.footprints import Footprint
from opfuse.support.elements import I8, Array, Element, element_of, find_element

_DLPACK_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_TORCH_TYPE = attrgetter("dtype", "shape")
_CUPY_ADDRESS, _CUPY_LAYOUT = attrgetter("data.ptr"), attrgetter("dtype", "shape", "strides", "data.device_id")


class CudaFramework(Framework):
    """A library whose allocator and current stream a call uses, so that the library's CUDA graphs can capture it."""

    @abstractmethod
    def addresses(self, arrays: Sequence[Any]) -> list[int]: ...

    @abstractmethod
    def layouts(self, arrays: Sequence[Any]) -> Hashable:
        """Returns all that a plan depends on, apart from the arrays' addresses."""

    @abstractmethod
    def key_of_few(self, arrays: Sequence[Any]) -> tuple[tuple[Hashable, None], list[int]] | None:
        """Returns what `KeyReader.read` does. It is the faster way for a few arrays."""

    @abstractmethod
    def empty(self, shape: Sequence[int], of: Element, device: int) -> tuple[Any, int]:
        """Returns a new array and its address."""

    def scratch(self, size: int, device: int) -> tuple[Any, int]:
        return self.empty((size,), I8, device)

    @abstractmethod
    def stream(self, device: int) -> int:
        """Returns the handle of the library's current stream."""

    def keep_stream(self, device: int) -> None:
        """Keeps the stream alive until the kernels just queued on it are done. torch never destroys its own."""

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Tells the library that a kernel has changed these arrays in place."""


class _CudaTorch(Torch, CudaFramework):
    device_type = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self._device = cache(partial(self.torch.device, "cuda"))
        self._tensor = self.torch.Tensor

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        return list(map(self._tensor.data_ptr, arrays))

    def layouts(self, arrays: Sequence[Any]) -> Hashable:
        tensor = self._tensor
        return (
            *map(_TORCH_TYPE, arrays),
            *map(tensor.stride, arrays),
            *map(tensor.get_device, arrays),
            *map(tensor.is_neg, arrays),
        )

    def key_of_few(self, arrays: Sequence[Any]) -> tuple[tuple[Hashable, None], list[int]] | None:
        key: tuple[Hashable, ...] = ()
        addresses = []
        try:
            for x in arrays:
                addresses.append(address := x.data_ptr())
                key += x.dtype, x.shape, x.stride(), x.get_device(), x.is_neg(), address % ALIGNMENT if address else -1
        except RuntimeError:  # a sparse or a nested tensor
            return None
        return (key, None), addresses

    def mark_written(self, arrays: Sequence[Any]) -> None:
        self.torch.autograd.graph.increment_version(arrays)

    def empty(self, shape: Sequence[int], of: Element, device: int) -> tuple[Any, int]:
        array = self.torch.empty(size=shape, dtype=self.dtypes[of], device=self._device(device))
        return array, array.data_ptr()

    def stream(self, device: int) -> int:
        return self.torch._C._cuda_getCurrentRawStream(device) or LEGACY_STREAM  # the public call takes microseconds


class _CuPy(CudaFramework):
    def __init__(self) -> None:
        self.cupy = load_cupy()
        self._captured: list[Any] = []

    def describe(self, array: Any) -> ArrayInfo:
        of: Element | str = find_element(array.dtype) or str(array.dtype)
        if any(stride % array.itemsize for stride in array.strides):
            of = f"misaligned {of}"
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return ArrayInfo(self, array, of, array.shape, array.device.id, array.data.ptr, strides)

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        return list(map(_CUPY_ADDRESS, arrays))

    def layouts(self, arrays: Sequence[Any]) -> Hashable:
        return tuple(map(_CUPY_LAYOUT, arrays))

    def key_of_few(self, arrays: Sequence[Any]) -> tuple[tuple[Hashable, None], list[int]] | None:
        addresses = self.addresses(arrays)
        return ((*map(_CUPY_LAYOUT, arrays), *[each % ALIGNMENT for each in addresses]), None), addresses

    def to_host(self, array: Any) -> Array:
        """Copies the whole span of memory that the array covers, since gathering it would need a CuPy kernel."""
        with copying_on(array.device.id):  # `get` uses the current device's stream
            if array.flags.c_contiguous or array.size == 0:
                return np.asarray(array.get())
            bounds = Footprint(array.shape, self.describe(array).strides, array.itemsize).bounds
            span = self.cupy.ndarray(len(bounds), np.uint8, array.data + bounds.start).get()
        return np.ndarray(array.shape, array.dtype, span, -bounds.start, array.strides)

    def from_host(self, array: Array, device: int | None) -> Any:
        assert device is not None
        with copying_on(device):  # flat, since for rank 0 CuPy would compile and run a kernel of its own
            if (of := element_of(array)).is_fp8:
                return self.bytes_as(self.from_host(array.view(np.uint8), device), of)
            return self.cupy.asarray(array.flatten()).reshape(array.shape)

    def bytes_as(self, array: Any, of: Element) -> Any:
        """CuPy makes no FP8 array of its own, but wraps given memory in one."""
        return self.cupy.ndarray(array.shape, of.dtype, array.data, array.strides)

    def overwrite(self, info: ArrayInfo, contents: Array) -> None:
        with copying_on(info.array.device.id):
            super().overwrite(info, contents)

    def empty(self, shape: Sequence[int], of: Element, device: int) -> tuple[Any, int]:
        array = self.bytes_as(self.cupy.empty(shape, np.uint8), of) if of.is_fp8 else self.cupy.empty(shape, of.dtype)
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
        # CuPy destroys a dropped stream, and the driver reuses its handle at once. Workspaces and CuPy's pool are
        # keyed by the handle, so two unordered streams would share memory.
        stream = self.cupy.cuda.get_current_stream(device)
        if stream.ptr > PER_THREAD_STREAM and not stream.is_capturing():
            keep_until_done(stream, stream.ptr)


_torch = cache(_CudaTorch)
cupy_framework = cache(_CuPy)


def framework_of(kind: type) -> CudaFramework | None:
    """Returns the library whose arrays are of that class, if it is torch or CuPy."""
    if (torch := sys.modules.get("torch")) is not None and issubclass(kind, torch.Tensor):
        return _torch()
    if (cupy := sys.modules.get("cupy")) is not None and issubclass(kind, cupy.ndarray):
        return cupy_framework()
    return None


def describe_cuda_array(array: Any) -> ArrayInfo | None:
    """Returns None unless it is an array on a CUDA device. Another library's array is viewed as CuPy's."""
    if is_instance(array, "torch", "Tensor"):
        return _torch().describe(array) if array.is_cuda else None
    if is_instance(array, "cupy", "ndarray"):
        return cupy_framework().describe(array)
    try:
        kind, device = array.__dlpack_device__()
    except dlpack.REFUSALS:
        return None
    return cupy_framework().describe_lent(array, partial(_from_dlpack, device)) if kind in _DLPACK_DEVICES else None


def _from_dlpack(device: int, loan: dlpack.Loan) -> Any:
    with on_device(device):
        return load_cupy().from_dlpack(loan)
