"""Queries on an SSA value: its static shape, element type and constant contents."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from xdsl.dialects import arith, builtin
from xdsl.ir import Attribute, SSAValue

from opfuse.support.elements import BY_TYPE, I1, I64, Array, Element, Kind

MAX_SPLAT_ELEMENTS = 2**16  # a larger splat is built as a broadcast, not as a constant

StaticShape = tuple[int | None, ...]  # None is `?`


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.TensorType)


def is_index(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.IndexType)


def static_shape(value: SSAValue) -> StaticShape:
    """Returns the shape in the value's type. A scalar's is empty."""
    if not isinstance(value.type, builtin.TensorType):
        return ()
    return tuple(None if size == builtin.DYNAMIC_INDEX else size for size in value.type.get_shape())


def rank(value: SSAValue) -> int:
    return len(value.type.shape) if isinstance(value.type, builtin.TensorType) else 0


def element(value: SSAValue) -> Element:
    """Returns the element type of a tensor, or the type of a scalar. An `index` counts as `i64`."""
    if isinstance(value.type, builtin.TensorType):
        return BY_TYPE[value.type.element_type]
    return I64 if is_index(value) else BY_TYPE[value.type]


def tensor_type(shape: Sequence[object], of: Element) -> builtin.TensorType:
    """Returns a tensor type in which every size that is not a Python int is dynamic."""
    return _tensor_type(of, *[size if isinstance(size, int) else builtin.DYNAMIC_INDEX for size in shape])


@lru_cache(maxsize=4096, typed=True)  # xDSL verifies each attribute that it builds
def _tensor_type(of: Element, *shape: int) -> builtin.TensorType:
    return builtin.TensorType(of.type, shape)


def stretches(shape: StaticShape, to: StaticShape) -> bool:
    """Returns whether broadcasting `shape` to `to` may add axes or repeat elements."""
    return len(shape) != len(to) or any(a == 1 and b != 1 for a, b in zip(shape, to, strict=True))


def constant_array(value: SSAValue) -> Array | None:
    """Returns the contents of an `arith.constant`, in its own element type, or None for any other value."""
    if not isinstance(value.owner, arith.ConstantOp):
        return None
    attribute, of = value.owner.value, element(value)
    if isinstance(attribute, builtin.DenseIntOrFPElementsAttr):
        flat = np.frombuffer(attribute.data.data, np.uint8 if of is I1 else of.dtype)
        return flat.astype(of.dtype, copy=False).reshape(attribute.get_shape())
    assert isinstance(attribute, builtin.IntegerAttr | builtin.FloatAttr)
    return np.array(attribute.value.data).astype(of.dtype)


def constant_bits(value: SSAValue) -> Array:
    """Returns the contents of a constant tensor as integers of the same size. That needs no import of ml_dtypes."""
    assert isinstance(value.owner, arith.ConstantOp)
    attribute = value.owner.value
    assert isinstance(attribute, builtin.DenseIntOrFPElementsAttr)
    bits = np.frombuffer(attribute.data.data, f"i{element(value).size}").reshape(attribute.get_shape())
    return bits != 0 if element(value) is I1 else bits


def splat(value: SSAValue) -> float | int | None:
    """Returns the value of a splat constant, whose elements are all the same, or None for any other value."""
    array = constant_array(value)
    if array is None or array.size == 0:
        return None
    bits = array.reshape(-1).view(f"u{array.itemsize}")  # as bits, NaN equals NaN and -0 differs from 0
    if (bits != bits[0]).any():
        return None
    return float(array.flat[0]) if element(value).kind is Kind.FLOAT else int(array.flat[0])


def make_constant(contents: float | Array, type: Attribute) -> arith.ConstantOp:
    """Returns a new constant op of a tensor, scalar or `index` type."""
    if isinstance(type, builtin.TensorType):
        with np.errstate(over="ignore"):
            array = BY_TYPE[type.element_type].stored(contents)
        data = np.broadcast_to(array, type.get_shape()).tobytes()
        return arith.ConstantOp(builtin.DenseIntOrFPElementsAttr(type, builtin.BytesAttr(data)))
    if isinstance(type, builtin.IndexType):
        return arith.ConstantOp(builtin.IntegerAttr(int(contents), type))
    of = BY_TYPE[type]
    if of.kind is Kind.FLOAT:
        return arith.ConstantOp(builtin.FloatAttr(float(contents), of.type))
    return arith.ConstantOp(builtin.IntegerAttr(int(contents), of.type))
