"""Arrays of other libraries than NumPy, CuPy and torch: taking them through DLPack, and handing results back."""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from opfuse.backends.cuda.driver.contexts import on_device
from opfuse.backends.cuda.driver.discovery import load_cupy

REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)  # what libraries raise instead of lending
_ON_A_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED = b"dltensor_versioned"


class _Header(ctypes.Structure):
    """How a DLManagedTensorVersioned begins, in every version."""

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


class _Loan:
    """Reads the lender's flags as they go by, since CuPy ignores them and NumPy heeds only one."""

    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__
        self.is_writable = False

    def __dlpack__(self, **requests: Any) -> Any:
        capsule = self._array.__dlpack__(**requests)
        if _is_named(capsule, _VERSIONED):  # an older one cannot say, and JAX lends its immutable arrays that way
            self.is_writable = not _header_of(capsule, _VERSIONED).contents.flags & (_READ_ONLY | _IS_COPIED)
        return capsule


def borrow(array: Any) -> tuple[Any, bool]:
    """A NumPy or CuPy array with the same contents, and whether writing it is allowed and changes the original."""
    loan = _Loan(array)
    kind, device = array.__dlpack_device__()
    if kind in _ON_A_GPU:
        with on_device(device):
            return load_cupy().from_dlpack(loan), loan.is_writable
    try:
        return np.from_dlpack(loan), loan.is_writable
    except REFUSALS:  # such as for bf16
        if not hasattr(array, "__array__"):
            raise
        return np.asarray(array), False


def like(original: Any, result: Any) -> Any:
    """Hands a result to the library of `original`, if that has the array API and can hold all of each element."""
    is_ours = type(original).__module__.partition(".")[0] in ("numpy", "cupy", "torch")
    if is_ours or isinstance(result, int) or not hasattr(original, "__array_namespace__"):
        return result
    namespace = original.__array_namespace__()
    with suppress(*REFUSALS):
        handed = namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)
        if getattr(handed.dtype, "itemsize", result.itemsize) == result.itemsize:  # JAX halves 64-bit types by default
            return handed
    return result
