"""The reference for grouped products, and for the sort that makes their groups."""

from collections.abc import Sequence

import numpy as np

from opfuse.reference.numerics import load
from opfuse.support.elements import Array


def group_bounds(offsets: Array, rows: int) -> Array:
    """Returns the offsets clamped to the rows, with each raised to the one before it."""
    return np.maximum.accumulate(np.clip(offsets, 0, rows))


def gathered(a: Array, rows: Array, repeats: int = 1) -> Array:
    return load(a, [rows.astype(np.int64)[:, None] // repeats, np.arange(a.shape[1])])


def by_row(operands: Sequence[Array], inputs: range, offsets: Array, rows: int, groups: int) -> tuple[Array, ...]:
    """Returns a kernel's operands, with a row for each row of the product in those `inputs` that had one by group."""
    group = np.searchsorted(group_bounds(offsets, rows), np.arange(rows), "right") - 1
    return tuple(
        gathered(np.broadcast_to(x[:, 0], (groups, x.shape[2])), group) if number in inputs and np.ndim(x) == 3 else x
        for number, x in enumerate(operands)
    )


def grouped_matmul(a: Array, b: Array, offsets: Array) -> Array:
    out, bounds = np.zeros((len(a), b.shape[2]), a.dtype), group_bounds(offsets, len(a))
    for weight, start, stop in zip(b, bounds, bounds[1:], strict=False):
        out[start:stop] = a[start:stop] @ weight
    return out


def counting_sort(ids: Array, groups: int) -> tuple[Array, ...]:
    order = np.argsort(ids, kind="stable")
    return ids[order], order, np.argsort(order), np.searchsorted(ids[order].astype(np.int64), np.arange(groups + 1))
