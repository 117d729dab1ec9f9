"""Translates ATen's gathers and scatters. Indices are not checked. Those for several axes become one flat index."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Dim, Shape, count, maximum, minimum
from opfuse.dialects.values import element, rank, tensor_type
from opfuse.frontends.torch.movement import sliced
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Operand, Unsupported, for_element
from opfuse.support.elements import I1, I64, UI8

_MAX_COMPARED = 8  # indices in a row, up to which comparing each element with them beats a copy and a scatter


@translates("embedding")
def _embedding(call: Call, weight: SSAValue, indices: SSAValue, *_: Any) -> SSAValue:
    return call.ops("take", weight, indices, axis=0)


@translates("index_select")
def _index_select(call: Call, x: SSAValue, dim: int, index: SSAValue) -> SSAValue:
    return call.ops("take", x, index if rank(index) else call.ops.reshape(index, [1]), axis=dim)


def cropped(call: Call, x: SSAValue, shape: Shape, wanted: Shape, keep: int | None = None) -> SSAValue:
    """Returns x, which has `shape`, sliced down to `wanted` along every axis except `keep`."""
    for axis, (size, stop) in enumerate(zip(shape, wanted, strict=True)):
        x = x if axis == keep or size == stop else sliced(call, x, axis, 0, stop)
    return x


@translates("gather")
def _gather(call: Call, x: SSAValue, dim: int, index: SSAValue, sparse_grad: bool = False) -> SSAValue:
    if rank(x) != rank(index) or not rank(x):  # torch treats rank 0 as rank 1, and allows any empty index
        return call.ops("take", call.ops.reshape(x, [count(call.shape_of(0))]), index, axis=0)
    x = cropped(call, x, call.shape_of(0), call.shape, keep=dim % rank(x))
    return call.ops("take_along", x, index, axis=dim)


@dataclass(frozen=True)
class _FlatIndex:
    """A tensor whose indexed axes are merged into one axis, and the linear positions along that axis."""

    x: SSAValue
    axis: int
    positions: SSAValue
    order: list[int]  # the permutation of the original axes that was applied before the merge


def _given(indices: Sequence[SSAValue | None]) -> dict[int, SSAValue]:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(element(index) in (I1, UI8) for index in given.values()):
        raise Unsupported("it is indexed by a mask")
    return given


def _from_the_start(call: Call, index: SSAValue, size: Dim) -> SSAValue:
    """Returns the indices as i64, with the negative ones, which count from the end, made positive."""
    ops, index = call.ops, call.ops.tensor(index, I64)
    return ops("select", ops.compare(index, "lt", 0), ops("add", index, size), index)


def _flatten_index(call: Call, x: SSAValue, shape: Shape, indices: Sequence[SSAValue | None]) -> _FlatIndex:
    """Returns x with its indexed axes merged. As in NumPy, they move to the front unless they are adjacent."""
    ops, given = call.ops, _given(indices)
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(len(shape)) if axis not in given]
    positions = None
    for axis, index in given.items():
        index = _from_the_start(call, index, shape[axis])
        positions = index if positions is None else ops("add", ops("mul", positions, shape[axis]), index)
    assert positions is not None
    x = ops.transposed(x, order := [*others[:first], *given, *others[first:]])
    if len(given) > 1:
        sizes = [shape[axis] for axis in others]
        x = ops.reshape(x, [*sizes[:first], count(tuple(shape[axis] for axis in given)), *sizes[first:]])
    return _FlatIndex(x, first, positions, order)


def _is_outer_product(call: Call, indices: dict[int, SSAValue]) -> bool:
    """Returns whether the indices are for adjacent axes, and each varies along its own only, as `np.ix_` makes them."""
    shapes = [(1,) * (len(indices) - rank(index)) + call.ops.shapes[index] for index in indices.values()]
    are_adjacent = max(indices) - min(indices) + 1 == len(indices) == max(map(rank, indices.values()))
    return are_adjacent and all(
        size == 1 for own, shape in enumerate(shapes) for axis, size in enumerate(shape) if axis != own
    )


@translates("index", "_unsafe_index")
def _index(call: Call, x: SSAValue, indices: Sequence[SSAValue | None]) -> SSAValue:
    ops, shape, given = call.ops, call.shape_of(0), _given(indices)
    if _is_outer_product(call, given):  # as in an interpolation. Merging the axes might take a copy
        for axis, index in given.items():
            index = index if rank(index) == 1 else ops.reshape(index, [call.shape[axis]])
            x = ops("take", x, _from_the_start(call, index, shape[axis]), axis=axis)
        return x
    if x in ops.channels_last and list(given) == list(range(2, rank(x))):
        found = _flatten_index(call, ops.to_channels_last(x), (shape[0], *shape[2:], shape[1]), indices[1:])
        if rank(found.positions) == len(given):
            return ops.from_channels_last(ops("take", found.x, found.positions, axis=found.axis))
    found = _flatten_index(call, x, shape, indices)
    return ops("take", found.x, found.positions, axis=found.axis)


def _put(
    call: Call,
    x: SSAValue,
    axis: int,
    positions: SSAValue,
    updates: Operand,
    may_repeat: bool = False,
    adds: bool = False,
) -> SSAValue:
    """Returns x with the slices at `positions`, which may have any rank, replaced by the broadcast updates.

    Writes to a repeated position race, as they do in torch, unless torch is set to use deterministic algorithms.
    With `adds`, all the updates are added instead.
    """
    ops = call.ops
    before, where, after = ops.shapes[x][:axis], ops.shapes[positions], ops.shapes[x][axis + 1 :]
    may_race = may_repeat and count(where) not in (0, 1) and isinstance(updates, SSAValue) and rank(updates) > 0
    updates = ops.filled((*before, *where, *after), updates, call.element)
    if len(where) != 1:
        positions = ops.reshape(positions, [count(where)])
        updates = ops.reshape(updates, (*before, count(where), *after))
    if adds:
        positions = ops.reshape(positions, (*[1] * len(before), count(where), *[1] * len(after)))
        return ops.scatter_reduce("sum", x, positions, updates, axis)
    if may_race and torch.are_deterministic_algorithms_enabled():
        positions, order = _last_writes(call, positions, count(where))
        updates = ops("take", updates, order, axis=axis)
    return ops("put", x, positions, updates, axis=axis)


def _last_writes(call: Call, positions: SSAValue, length: Dim) -> tuple[SSAValue, SSAValue]:
    """Returns the positions sorted, and the permutation that sorts them.

    Among equal positions, all but the last become -1, which `put` skips. The sort is stable, so the last write wins.
    """
    ops = call.ops
    positions, order = ops("sort", positions, axis=0)
    following = ops("add", ops.iota([length]), 1)
    is_repeated = ops.compare(ops("take", positions, following, axis=0), "eq", positions)
    is_overwritten = ops("and", is_repeated, ops.compare(following, "lt", length))
    return ops("select", is_overwritten, -1, positions), order


@translates("index_put", "_unsafe_index_put")
def _index_put(
    call: Call, x: SSAValue, indices: Sequence[SSAValue | None], values: SSAValue, accumulate: bool = False
) -> SSAValue:
    ops, first = call.ops, indices[0]
    if len(indices) == 1 and first is not None and element(first) is I1 and rank(values) == 0:
        mask = ops.reshape(first, (*ops.shapes[first], *[1] * (rank(x) - rank(first))))
        values = call.promoted(values)
        return ops("select", mask, ops(for_element("add", call.element), x, values) if accumulate else values, x)
    found = _flatten_index(call, x, call.shape, indices)
    updated = _put(call, found.x, found.axis, found.positions, values, may_repeat=True, adds=accumulate)
    if rank(updated) < rank(x):
        updated = ops.reshape(updated, [call.shape[axis] for axis in found.order])
    return ops.transposed(updated, sorted(range(rank(x)), key=found.order.__getitem__))


def flat_positions(call: Call, along: int, index: SSAValue) -> SSAValue:
    """Returns the position in the flattened result for each element of a scatter's index."""
    ops, where, positions = call.ops, call.shape_of(2), call.ops.tensor(0, I64)
    for axis, size in enumerate(call.shape):
        own = ops.tensor(index, I64) if axis == along else ops.along(axis, where[axis], len(where))
        positions = ops("add", ops("mul", positions, size), own)
    return positions


@translates("scatter.src", "scatter.value")
def _scatter(call: Call, x: SSAValue, dim: int, index: SSAValue, source: Operand) -> SSAValue:
    ops, shape, where = call.ops, call.shape, call.shape_of(2)
    if not shape or len(where) != len(shape):
        raise Unsupported("its input has rank 0, or its index has another rank")
    axis = dim % len(shape)
    picks, is_whole = where[axis], all(where[own] == size for own, size in enumerate(shape) if own != axis)
    if is_whole and not isinstance(source, SSAValue) and isinstance(picks, int) and 0 < picks <= _MAX_COMPARED:
        own = ops.along(axis, shape[axis], len(shape))
        hits = (ops.compare(ops("slice", index, axis=axis, start=n, stop=n + 1), "eq", own) for n in range(picks))
        return ops("select", reduce(lambda a, b: ops("or", a, b), hits), call.promoted(source), x)
    positions = flat_positions(call, axis, index)
    if isinstance(source, SSAValue):
        source = cropped(call, source, call.shape_of(3), where)
    return ops.reshape(_put(call, ops.reshape(x, [count(shape)]), 0, positions, source, may_repeat=True), shape)


@translates("masked_scatter")
def _masked_scatter(call: Call, x: SSAValue, mask: SSAValue, source: SSAValue) -> SSAValue:
    """Each element under the mask takes the next of `source`'s, in row-major order."""
    ops, mask = call.ops, call.ops.filled(call.shape, mask, I1)
    earlier = ops.reshape(ops("cumsum", mask, exclusive=True, type=tensor_type([count(call.shape)], I64)), call.shape)
    return ops("select", mask, ops("take", ops.reshape(source, [count(call.shape_of(2))]), earlier, axis=0), x)


@translates("unfold")
def _unfold(call: Call, x: SSAValue, dim: int, size: Dim, step: Dim) -> SSAValue:
    """Gathers the windows, since no `opf` view lets them overlap."""
    if not rank(x):
        return call.ops.filled(call.shape, x, call.element)
    ops, axis = call.ops, dim % rank(x)
    positions = ops("add", ops("mul", ops.along(0, call.shape[axis], 2), step), ops.along(1, size, 2))
    return ops.moved(ops("take", x, positions, axis=axis), axis + 1, -1)


def _nonnegative(index: Dim, size: Dim) -> Dim:
    """Returns a slice's start as an offset of at least 0. A negative index counts from the end."""
    is_negative = minimum(maximum(index * -1, 0), 1)
    return maximum(index + is_negative * size, 0) if index != 0 else 0


@translates("slice_scatter")
def _slice_scatter(
    call: Call, x: SSAValue, source: SSAValue, dim: int = 0, start: Dim | None = None, _: Any = None, step: int = 1
) -> SSAValue:
    ops, dim = call.ops, dim % rank(x)
    if call.shape_of(1) == call.shape:
        return call.promoted(source)
    steps = ops("mul", ops.iota([call.shape_of(1)[dim]]), step)
    return _put(call, x, dim, ops("add", steps, _nonnegative(start or 0, call.shape[dim])), source)


@translates("select_scatter")
def _select_scatter(call: Call, x: SSAValue, source: SSAValue, dim: int, index: Dim) -> SSAValue:
    return _put(call, x, dim % rank(x), call.ops.tensor(_nonnegative(index, call.shape[dim]), I64), source)


@translates("constant_pad_nd")
def _pad(call: Call, x: SSAValue, pad: Sequence[Dim], value: Operand = 0) -> SSAValue:
    """Pads with a gather, since the amounts may be negative or symbolic."""
    ops, old = call.ops, call.shape_of(0)
    for axis, left, right in zip(reversed(range(rank(x))), pad[::2], pad[1::2], strict=False):
        if (left, right) != (0, 0):
            positions = ops("sub", ops.iota([call.shape[axis]]), left)
            x = ops("take", x, positions, axis=axis)
            if value != 0:
                inside = ops("and", ops.compare(positions, "ge", 0), ops.compare(positions, "lt", old[axis]))
                x = ops("select", ops.reshape(inside, (call.shape[axis], *[1] * (rank(x) - 1 - axis))), x, value)
    return x
