"""Encodes TMA descriptors with cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col.

They are called through ctypes: a descriptor must be aligned to 64 bytes, and cuda-bindings aligns it only to 16.
"""

import ctypes
from collections.abc import Iterable
from ctypes import c_int32, c_uint32, c_uint64, c_void_p
from functools import lru_cache
from typing import Any

from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.driver.discovery import driver_library, load_driver
from opfuse.backends.cuda.driver.driver import checked
from opfuse.backends.cuda.tensor_map import TENSOR_MAP_BYTES, TensorMap
from opfuse.support.errors import OpfuseError

_ANY_ADDRESS = 0x7F12_3456_7890


def _innermost_first(of: Any, values: Iterable[int]) -> Any:
    listed = list(values)[::-1]
    return (of * len(listed))(*listed)


@lru_cache(maxsize=4096)
def without_address(tensor_map: TensorMap) -> bytes:
    """Returns the descriptor after its first 8 bytes. Those are the address, as `tensormap.replace` writes it."""
    description = encode(tensor_map, _ANY_ADDRESS)
    if int.from_bytes(description[:8], "little") != _ANY_ADDRESS:
        raise OpfuseError("this driver lays out TMA descriptors in a way that opfuse does not know; use sm_80")
    return description[8:]


def encode(tensor_map: TensorMap, address: int) -> bytes:
    driver, view = load_driver(), tensor_map.view
    kind = "TFLOAT32" if tensor_map.tf32 else f"UINT{view.element.bits}"  # TMA only moves bits, or rounds
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle > ALIGNMENT else "NONE"
    room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    description = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_BYTES
    if tensor_map.is_im2col:  # with no padding at either corner
        corner, (*_, rows, columns) = _innermost_first(c_int32, [0, 0]), tensor_map.box
        encoder, box = driver_library().cuTensorMapEncodeIm2col, [corner, corner, columns, rows]
    else:
        encoder, box = driver_library().cuTensorMapEncodeTiled, [_innermost_first(c_uint32, tensor_map.box)]
    status = encoder(
        c_void_p(description),
        int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
        len(view.shape),
        c_void_p(address),
        _innermost_first(c_uint64, view.shape),
        _innermost_first(c_uint64, (view.element.bytes_for(stride) or ALIGNMENT for stride in view.strides[:-1])),
        *box,
        _innermost_first(c_uint32, [1] * len(view.shape)),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked((driver.CUresult(status),), "describing a tensor to TMA")
    return ctypes.string_at(description, TENSOR_MAP_BYTES)
