"""The meaning of `unpack` and `dequantize`, in NumPy."""

from collections.abc import Sequence

import numpy as np

from opfuse.support.elements import Array


def field(words: Array, positions: Array, bits: int, signed: bool) -> Array:
    """Returns a field of each word. Its position counts from the lowest, modulo the number of fields."""
    value = words.astype(np.int64) >> (positions * bits % (8 * words.itemsize)) & (2**bits - 1)
    return np.asarray(value - (value >> (bits - 1) << bits) if signed else value).astype("i1" if signed else "u1")


def unpack(words: Array, axis: int, bits: int, signed: bool) -> Array:
    count = 8 * words.itemsize // bits
    fields = [field(words, np.array(position), bits, signed) for position in range(count)]
    return np.stack(fields, axis + 1).reshape(*words.shape[:axis], words.shape[axis] * count, *words.shape[axis + 1 :])


def dequantize(q: Array, scale: Array, zero: Array | None, block: Sequence[int]) -> Array:
    def spread(each: Array) -> Array:
        each = each.astype(np.float64).reshape((1,) * (q.ndim - each.ndim) + each.shape)
        for axis, size in enumerate(block):
            if size > 1 and each.shape[axis] != 1:
                each = each.take(np.arange(q.shape[axis]) // size, axis)
        return each

    return np.asarray((q.astype(np.float64) if zero is None else q - spread(zero)) * spread(scale))
