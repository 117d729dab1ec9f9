"""Borrows the arrays of other libraries, such as JAX, through DLPack, and converts results back to their kind."""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)  # what libraries raise instead of lending
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED = b"dltensor_versioned"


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


class Loan:
    """Stands for an array in `from_dlpack`, and records its flags, since CuPy ignores them and NumPy heeds only one."""

    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__
        self.is_writable = False  # whether writing is allowed, and changes the original

    def __dlpack__(self, **requests: Any) -> Any:
        capsule = self._array.__dlpack__(**requests)
        if _is_named(capsule, _VERSIONED):  # older capsules have no flags, and JAX lends immutable arrays in them
            self.is_writable = not _header_of(capsule, _VERSIONED).contents.flags & (_READ_ONLY | _IS_COPIED)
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
        handed = namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)
        if getattr(handed.dtype, "itemsize", result.itemsize) == result.itemsize:  # JAX halves 64-bit types by default
            return handed
    return result
