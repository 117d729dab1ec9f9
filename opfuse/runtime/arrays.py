"""Describes the caller's arrays, and converts results to their kind. Each back end adds its own device arrays."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opfuse.runtime import dlpack
from opfuse.support.elements import ELEMENTS, Array, Element, element_of, find_element


class ArrayInfo(NamedTuple):
    """An array, and what a call needs to know of it."""

    framework: Framework
    array: Any
    element: Element | str  # or, for an array that opfuse cannot take, what to call it in the error
    shape: tuple[int, ...]
    device: int | None = None  # the index of one of the framework's devices, or None on the host
    address: int = 0  # on a device without pointers, any nonzero number that keeps distinct buffers apart
    strides: tuple[int, ...] = ()  # in elements
    is_writable: bool = True  # false if it is read-only, or is a copy of what the caller gave
    is_lent: bool = False  # whether it belongs to another library, and came through DLPack


Argument = ArrayInfo | int  # a tensor or an index
DEVICE_DESCRIBERS: list[Callable[[Any], ArrayInfo | None]] = []  # each registered back end's `describe`


class Framework(ABC):
    """An array library on one kind of device, such as torch on the CPU."""

    @abstractmethod
    def describe(self, array: Any) -> ArrayInfo: ...

    @abstractmethod
    def to_host(self, array: Any) -> Array: ...

    @abstractmethod
    def from_host(self, array: Array, device: int | None) -> Any: ...

    def overwrite(self, info: ArrayInfo, contents: Array) -> None:
        info.array[...] = self.from_host(contents.reshape(info.shape), info.device)

    def bytes_as(self, array: Any, of: Element) -> Any:
        """Returns a view of an array of bytes as another type of that size."""
        return array.view(of.dtype)

    def describe_lent(self, array: Any, from_dlpack: Callable[[dlpack.Loan], Any]) -> ArrayInfo:
        """Describes another library's array, which `from_dlpack` turns into one of this framework's."""
        try:
            lent = from_dlpack(loan := dlpack.Loan(array))
            info = self.describe(lent if loan.fp8 is None else self.bytes_as(lent, loan.fp8))
        except dlpack.REFUSALS as error:
            return ArrayInfo(self, array, f"a {type(array).__name__} that DLPack cannot pass: {error}", ())
        return info._replace(is_writable=loan.is_writable and info.is_writable, is_lent=True)


class _NumPy(Framework):
    def describe(self, array: Any) -> ArrayInfo:
        is_writable, array = array.flags.writeable, np.asarray(array)  # a NumPy scalar is not writable
        size = array.itemsize or 1
        if any(stride % size for stride in array.strides):  # a field of packed records
            is_writable, array = False, array.copy()
        of, strides = find_element(array.dtype) or str(array.dtype), tuple(stride // size for stride in array.strides)
        return ArrayInfo(self, array, of, array.shape, None, array.ctypes.data, strides, is_writable)

    def to_host(self, array: Array) -> Array:
        return array

    def from_host(self, array: Array, device: int | None) -> Any:
        return array


class Torch(Framework):
    """torch's CPU tensors. A subclass handles those of another device type."""

    device_type = "cpu"

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.dtypes = {of: getattr(self.torch, of.dtype_name) for of in ELEMENTS}
        self._elements = {dtype: of for of, dtype in self.dtypes.items()}

    def describe(self, array: Any) -> ArrayInfo:
        if kind := self._unsupported_kind(array):
            what = f"a {kind} tensor on {array.device}, not a dense one on a CPU or CUDA device"
            return ArrayInfo(self, array, what, ())
        resolved = array.resolve_neg()  # a lazy negation is not in the memory
        of, device = self._elements.get(array.dtype) or str(array.dtype), None if array.is_cpu else array.get_device()
        address, strides = resolved.data_ptr(), resolved.stride()
        return ArrayInfo(self, resolved, of, tuple(array.shape), device, address, strides, not array.is_neg())

    def _unsupported_kind(self, array: Any) -> str:
        """Returns a word for the kind of tensor, or "" if its elements lie in strided memory on this device type."""
        if array.layout is not self.torch.strided or array.is_nested or array.device.type != self.device_type:
            return "nested" if array.is_nested else str(array.layout)
        if type(array).__torch_dispatch__ is not self.torch.Tensor.__torch_dispatch__:  # such as DTensor
            return type(array).__name__
        try:
            array.data_ptr()
        except RuntimeError:  # as under torch.vmap
            return "wrapped"
        return ""

    def to_host(self, array: Any) -> Array:
        array = array.detach().cpu()
        if (of := self._elements.get(array.dtype)) is None or not of.is_storage_only:
            return np.asarray(array.numpy())
        return np.asarray(array.view(getattr(self.torch, f"int{of.bits}")).numpy().view(of.dtype))  # NumPy lacks most

    def from_host(self, array: Array, device: int | None) -> Any:
        bits = np.array(array, order="C").view(f"i{array.itemsize}")
        tensor = self.torch.from_numpy(bits).view(self.dtypes[element_of(array)])
        return tensor if device is None else tensor.to(self.torch.device(self.device_type, device))

    def overwrite(self, info: ArrayInfo, contents: Array) -> None:
        with self.torch.inference_mode(info.array.is_inference()):  # such a tensor can change in no other mode
            super().overwrite(info._replace(array=info.array.detach()), contents)


NUMPY = _NumPy()
_torch = cache(Torch)


def is_instance(array: Any, library: str, class_name: str) -> bool:
    """Returns whether the array is of that class, without importing its library."""
    return sys.modules.get(library) is not None and isinstance(array, getattr(sys.modules[library], class_name))


def describe(array: Any) -> ArrayInfo | None:
    """Returns what a call needs to know of an array of any library, or None if it is not an array."""
    if isinstance(array, np.ndarray | np.generic):
        return NUMPY.describe(array)
    for describe_on_device in DEVICE_DESCRIBERS:
        if (info := describe_on_device(array)) is not None:
            return info
    if is_instance(array, "torch", "Tensor"):
        return _torch().describe(array)
    return NUMPY.describe_lent(array, dlpack.Loan.to_numpy) if hasattr(array, "__dlpack_device__") else None


def to_host(array: Any) -> Array:
    """Returns the contents of an array of any library."""
    info = describe(array)
    assert info is not None
    return info.framework.to_host(info.array)


def arrays_and_addresses(arguments: Sequence[Argument]) -> tuple[list[Any], list[int]]:
    pairs = [(each.array, each.address) if isinstance(each, ArrayInfo) else (each, 0) for each in arguments]
    return [array for array, _ in pairs], [address for _, address in pairs]


def for_caller(
    results: Sequence[Any], given: Sequence[Any], arguments: Sequence[Argument], donations: Mapping[int, int]
) -> list[Any]:
    """Returns the results as the first array's kind. A NumPy result that replaces a donated argument is copied into it.

    `arguments` describes the `given` ones. A result that is not a NumPy array is already on the right device.
    """
    tensors = [(array, info) for array, info in zip(given, arguments, strict=True) if isinstance(info, ArrayInfo)]
    if not tensors:
        return list(results)
    (original, first), converted = tensors[0], []
    for position, result in enumerate(results):
        donated = arguments[donations[position]] if position in donations else None
        if isinstance(result, np.ndarray):
            if isinstance(donated, ArrayInfo):
                donated.framework.overwrite(donated, result)
            if isinstance(donated, ArrayInfo) and donated.shape == result.shape:
                result = donated.array
            else:
                result = first.framework.from_host(result, first.device)
        converted.append(dlpack.like(original, result) if first.is_lent else result)
    return converted
