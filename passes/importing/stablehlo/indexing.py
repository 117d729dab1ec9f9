"""StableHLO's gathers and scatters. A gather moves a slice that sticks out back inside; a scatter drops it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from opfuse.dialects.values import rank
from opfuse.passes.importing.stablehlo.regions import combining_kind, formulas
from opfuse.passes.importing.stablehlo.table import Source, shape, translates
from opfuse.support.elements import I64


def _clamped(source: Source, start: SSAValue, most: int) -> SSAValue:
    return source.ops("min", source.ops("max", source.ops.tensor(start, I64), 0), most)


def _window(source: Source, x: SSAValue, axis: int, start: SSAValue, size: int) -> SSAValue:
    return source.ops("add", source.ops.iota([size]), _clamped(source, start, shape(x)[axis] - size))


@translates("dynamic_slice")
def _dynamic_slice(source: Source, x: SSAValue, *starts: SSAValue) -> SSAValue:
    for axis, (start, size) in enumerate(zip(starts, source.shape, strict=True)):
        x = x if size == shape(x)[axis] else source.ops("take", x, _window(source, x, axis, start, size), axis=axis)
    return x


@translates("dynamic_update_slice")
def _dynamic_update_slice(source: Source, x: SSAValue, update: SSAValue, *starts: SSAValue, first: int = 0) -> SSAValue:
    """One axis at a time: the slab that holds the update is taken out, updated along the others, and put back."""
    axis = next((axis for axis in range(first, rank(x)) if shape(update)[axis] != shape(x)[axis]), None)
    if axis is None:
        return update
    at = _window(source, x, axis, starts[axis], shape(update)[axis])
    slab = _dynamic_update_slice(source, source.ops("take", x, at, axis=axis), update, *starts, first=axis + 1)
    return source.ops("put", x, at, slab, axis=axis)


@dataclass(frozen=True)
class _Slices:
    """Slices of x as rows: `rows` is x with the axes that they only partly cover made into its first."""

    rows: SSAValue
    order: list[int]  # of x's axes in `rows`
    positions: SSAValue  # among the rows; -1 for a slice that is dropped
    axes: list[int]  # where the axes of the positions, then the further ones of `rows`, lie among the slices'


def _slices(
    source: Source,
    x: SSAValue,
    indices: SSAValue,
    sizes: Sequence[int],
    numbers: Sequence[Sequence[int]],
    vector_axis: int,
    clamps: bool,
) -> _Slices:
    ops, (window_axes, collapsed, batch_axes, index_batch_axes, indexed) = source.ops, numbers
    if vector_axis == rank(indices):
        indices = ops.reshape(indices, [*shape(indices), 1])
    else:
        indices = ops.moved(indices, vector_axis, -1)
    kept = [axis for axis in range(rank(x)) if axis not in (*collapsed, *batch_axes)]
    whole = [axis for axis in kept if sizes[axis] == shape(x)[axis] and (clamps or axis not in indexed)]
    partial = [axis for axis in kept if axis not in whole]
    picked = [axis for axis in range(rank(x)) if axis not in whole]
    batch = shape(indices)[:-1]
    grid = [*batch, *(sizes[axis] for axis in partial)]

    positions, is_inside = ops.tensor(0, I64), None
    for axis in picked:
        own, most = ops.tensor(0, I64), shape(x)[axis] - sizes[axis]
        if axis in indexed:
            column = ops("slice", indices, axis=-1, start=indexed.index(axis), stop=indexed.index(axis) + 1)
            start = ops.tensor(source.reshaped(column, [*batch, *[1] * len(partial)]), I64)
            own = _clamped(source, start, most)
            fits = ops.compare(own, "eq", start)
            is_inside = fits if is_inside is None else ops("and", is_inside, fits)
        elif axis in batch_axes:
            among = index_batch_axes[batch_axes.index(axis)]
            own = ops.along(among - (among > vector_axis), shape(x)[axis], len(grid))
        if axis in partial:
            own = ops("add", own, ops.along(len(batch) + partial.index(axis), sizes[axis], len(grid)))
        positions = own if axis == picked[0] else ops("add", ops("mul", positions, shape(x)[axis]), own)
    if not clamps and is_inside is not None:
        positions = ops("select", is_inside, positions, -1)

    row_shape = [math.prod(shape(x)[axis] for axis in picked), *(shape(x)[axis] for axis in whole)]
    rows = source.reshaped(ops.transposed(x, picked + whole), row_shape)
    outer = [axis for axis in range(len(batch) + len(kept)) if axis not in window_axes]
    axes = [*outer, *(window_axes[kept.index(axis)] for axis in partial + whole)]
    return _Slices(rows, picked + whole, ops.filled(grid, positions, I64), axes)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@translates("gather")
def _gather(source: Source, x: SSAValue, indices: SSAValue) -> SSAValue:
    given = source("dimension_numbers")
    names = (
        "offset_dims",
        "collapsed_slice_dims",
        "operand_batching_dims",
        "start_indices_batching_dims",
        "start_index_map",
    )
    numbers = [given.get(name, []) for name in names]
    found = _slices(source, x, indices, source("slice_sizes"), numbers, given.get("index_vector_dim", 0), clamps=True)
    return source.ops.transposed(source.ops("take", found.rows, found.positions, axis=0), _inverse(found.axes))


@translates("scatter")
def _scatter(source: Source, x: SSAValue, indices: SSAValue, *updates: SSAValue) -> SSAValue:
    kind = None if formulas(source) == ["$1"] else combining_kind(source)
    ops, given = source.ops, source("scatter_dimension_numbers")
    names = (
        "update_window_dims",
        "inserted_window_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
        "scatter_dims_to_operand_dims",
    )
    numbers = [given.get(name, []) for name in names]
    window = (shape(updates[0])[axis] for axis in numbers[0])
    sizes = [1 if axis in numbers[1] + numbers[2] else next(window, 1) for axis in range(rank(x))]
    found = _slices(source, x, indices, sizes, numbers, given.get("index_vector_dim", 0), clamps=False)
    count = math.prod(shape(found.positions))
    rows = source.reshaped(ops.transposed(updates[0], found.axes), [count, *shape(found.rows)[1:]])
    if kind is None:
        updated = ops("put", found.rows, source.reshaped(found.positions, [count]), rows, axis=0)
    else:
        positions = source.reshaped(found.positions, [count, *[1] * (rank(rows) - 1)])
        updated = ops.scatter_reduce(kind, found.rows, positions, rows, axis=0)
    return ops.transposed(source.reshaped(updated, [shape(x)[axis] for axis in found.order]), _inverse(found.order))
