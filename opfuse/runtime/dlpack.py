"""Borrows the arrays of other libraries, such as JAX, through DLPack, and converts results back to their kind."""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from opfuse.support.elements import F8E4M3FN, F8E5M2, Element, find_element

REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)  # what libraries raise instead of lending
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED, _UNVERSIONED = b"dltensor_versioned", b"dltensor"
_UNSIGNED, _FP8 = 1, {10: F8E4M3FN, 12: F8E5M2}  # of DLDataTypeCode
_CODE_OFFSET = 20  # in a DLTensor, after its address, device and rank


class _Header(ctypes.Structure):
    """The first fields of a DLManagedTensorVersioned, which are the same in every version."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_header_of = _capsule_function("PyCapsule_GetPointer", ctypes.POINTER(_Header))


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """Returns the capsule's own type code. NumPy and CuPy know none for FP8, so it passes through them as bytes."""
    name, start = (_VERSIONED, ctypes.sizeof(_Header)) if _is_named(capsule, _VERSIONED) else (_UNVERSIONED, 0)
    return ctypes.c_uint8.from_address(ctypes.addressof(_header_of(capsule, name).contents) + start + _CODE_OFFSET)


class _Fp8:
    """Lends an FP8 array of NumPy or CuPy."""

    def __init__(self, array: Any, of: Element) -> None:
        self._bytes, self.__dlpack_device__ = array.view(np.uint8), array.__dlpack_device__
        self._code = next(code for code, each in _FP8.items() if each is of)

    def __dlpack__(self, **requests: Any) -> Any:
        _type_code(capsule := self._bytes.__dlpack__(**requests)).value = self._code
        return capsule


class Loan:
    """Stands for an array in `from_dlpack`, and records its flags, since CuPy ignores them and NumPy heeds only one."""

    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__
        self.is_writable = False  # whether writing is allowed, and changes the original
        self.fp8: Element | None = None  # the array's type, if it was lent as bytes

    def __dlpack__(self, **requests: Any) -> Any:
        capsule = self._array.__dlpack__(**requests)
        if _is_named(capsule, _VERSIONED):  # older capsules have no flags, and JAX lends immutable arrays in them
            self.is_writable = not _header_of(capsule, _VERSIONED).contents.flags & (_READ_ONLY | _IS_COPIED)
        if (_is_named(capsule, _VERSIONED) or _is_named(capsule, _UNVERSIONED)) and (
            code := _type_code(capsule)
        ).value in _FP8:
            self.fp8, code.value = _FP8[code.value], _UNSIGNED
        return capsule

    def to_numpy(self) -> Any:
        """Returns a NumPy view of a host array, or a read-only copy if DLPack cannot pass it, as for bf16."""
        self.__dlpack_device__()  # an array that is spread over several devices refuses here
        try:
            return np.from_dlpack(self)
        except REFUSALS:
            if not hasattr(self._array, "__array__"):
                raise
            self.is_writable = False
            return np.asarray(self._array)


def like(original: Any, result: Any) -> Any:
    """Returns the result as an array of `original`'s library, if that has the array API and keeps the element type."""
    if isinstance(result, int) or not hasattr(original, "__array_namespace__"):
        return result
    namespace = original.__array_namespace__()
    with suppress(*REFUSALS):
        of = find_element(result.dtype)
        lent = _Fp8(result, of) if of is not None and of.is_fp8 else result
        handed = namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(lent)
        if getattr(handed.dtype, "itemsize", result.itemsize) == result.itemsize:  # JAX halves 64-bit types by default
            return handed
    return result
