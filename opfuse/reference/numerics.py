"""The interpreter's arithmetic. It holds every float as float64, and integers and i1 in their own types."""

from collections.abc import Sequence

import numpy as np

from opfuse.support.elements import Array, Element, Kind


def working_dtype(of: Element) -> np.dtype:
    return np.dtype(np.float64) if of.kind is Kind.FLOAT else of.dtype


def widen(array: Array, of: Element) -> Array:
    return np.asarray(array).astype(working_dtype(of), copy=False)


def round_to(array: Array, of: Element) -> Array:
    return widen(of.stored(array), of)


def convert(array: Array, to: Element) -> Array:
    """Converts as `opf.cast` does, but leaves a float result unrounded."""
    if to.kind is Kind.BOOL:
        return np.asarray(array != 0)
    if to.kind is Kind.INTEGER and array.dtype.kind == "f":
        limits = np.iinfo(to.dtype)
        too_high = array >= float(limits.max)  # as a float, i64's limit is itself out of range
        inside = np.where(too_high | np.isnan(array), 0, np.maximum(array, float(limits.min)))
        return np.where(too_high, to.dtype.type(limits.max), inside.astype(to.dtype))
    return widen(array, to)


def fold(kind: str, x: Array, axes: Sequence[int]) -> Array:
    """Reduces over the axes, and keeps them with size 1. An empty reduction gives the identity."""
    over = tuple(axes)
    if kind in ("argmax", "argmin"):
        (axis,) = over
        return np.asarray(getattr(np, kind)(x, axis=axis, keepdims=True))
    if kind in ("sum", "prod"):
        return np.asarray(getattr(np, kind)(x, axis=over, keepdims=True, dtype=x.dtype))
    if x.dtype.kind in "iu":
        least, greatest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        least, greatest = (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)  # type: ignore[assignment]
    extreme: Array = getattr(np, kind)(x, axis=over, keepdims=True, initial=least if kind == "max" else greatest)
    if x.dtype.kind != "f":
        return extreme
    zero = 0.0 if kind == "max" else -0.0  # IEEE 754 orders -0 below 0, but NumPy returns either
    has_zero = ((x == 0) & (np.signbit(x) == np.signbit(zero))).any(axis=over, keepdims=True)
    return np.where((extreme == 0) & has_zero, zero, extreme)


def _inside(shape: Sequence[int], coordinates: Sequence[Array]) -> Array:
    inside = np.array(True)
    for size, at in zip(shape, coordinates, strict=True):
        inside = inside & (at >= 0) & (at < size)
    return inside


def load(tensor: Array, coordinates: Sequence[Array]) -> Array:
    """Gathers the elements at the coordinates, which broadcast together. Those out of bounds read 0."""
    inside = _inside(tensor.shape, coordinates)
    if tensor.size == 0:
        return np.zeros(inside.shape, tensor.dtype)
    loaded = tensor[tuple(np.where(inside, at, 0) for at in coordinates)]
    return np.where(inside, loaded, tensor.dtype.type(0))


def scatter(tensor: Array, values: Array, coordinates: Sequence[Array]) -> Array:
    """Returns a copy of the tensor with the values stored at the coordinates. Stores out of bounds are dropped."""
    values, inside, *spread = np.broadcast_arrays(values, _inside(tensor.shape, coordinates), *coordinates)
    updated = tensor.copy()
    updated[tuple(at[inside] for at in spread)] = values[inside]
    return updated


def scatter_reduce(tensor: Array, values: Array, coordinates: Sequence[Array], kind: str) -> Array:
    """Returns a copy of the tensor with the values combined into it. Those out of bounds are dropped."""
    values, inside, *spread = np.broadcast_arrays(values, _inside(tensor.shape, coordinates), *coordinates)
    updated, at = tensor.copy(), tuple(each[inside] for each in spread)
    {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[kind].at(updated, at, values[inside])
    if kind in ("max", "min") and tensor.dtype.kind == "f":  # IEEE 754 orders -0 below 0, but NumPy returns either
        zero = 0.0 if kind == "max" else -0.0
        has_zero, is_zero = ((each == 0) & (np.signbit(each) == np.signbit(zero)) for each in (tensor, values[inside]))
        np.logical_or.at(has_zero, at, is_zero)
        updated[(updated == 0) & has_zero] = zero
    return updated
