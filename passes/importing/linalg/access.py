"""Reads tensors at the indices that a loop body computes. An affine read is a view, and any other a gather."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.importing.linalg.affine import Affine
from opfuse.passes.importing.linalg.context import Labels, Scope, Value
from opfuse.support.elements import I64

_MAX_INDEX_TABLE = 2**16  # more indices than this are computed, and not listed in a constant


def _arranged(scope: Scope, x: SSAValue, labels: Labels, wanted: Labels) -> SSAValue:
    """Returns x with its axes as `wanted` lists them. Its size is 1 along a loop that it does not have."""
    order = [labels.index(loop) for loop in wanted if loop is not None and loop in labels]
    if order != sorted(order):
        moved = iter(order)
        x = scope.ops.transposed(x, [axis if loop is None else next(moved) for axis, loop in enumerate(labels)])
    return scope.ops.shaped(x, [scope.extents[loop] if loop is not None and loop in labels else 1 for loop in wanted])


def in_loop_order(scope: Scope, x: SSAValue, labels: Labels) -> SSAValue:
    """Returns a tensor whose axes have these labels as a value of the loop body."""
    loops = len(scope.extents)
    first = min([max(loops - rank(x), 0), *(loop for loop in labels if loop is not None)])
    value = _arranged(scope, x, labels, list(range(first, loops)))
    scope.sources[value] = x, labels
    return value


def with_axes(scope: Scope, value: SSAValue, wanted: Labels) -> SSAValue:
    """The inverse of `in_loop_order`. It starts from the tensor that went in, if any, so that no views pile up."""
    loops, count = scope.loops_of(value), len(scope.extents)
    own: Labels = [loop if loop in loops else None for loop in range(count - rank(value), count)]
    return _arranged(scope, *scope.sources.get(value, (value, own)), wanted)


def recomputed_with_axes(scope: Scope, value: SSAValue, wanted: Labels) -> SSAValue:
    """Like `with_axes`, but rearranges what the body's elementwise ops read, and applies them again.

    A layer that was fused into a contraction then has no views inside it, and rules can recognise it.
    """
    inner = [op for op in scope.ops.inserted[scope.start :] if isinstance(op, opf.ElementwiseOp) and rank(op.result)]
    needed, copies = {value}, {}
    for op in reversed(inner):
        needed.update(op.operands if op.result in needed else ())

    def copy_of(x: SSAValue) -> SSAValue:
        if x not in copies:
            first = next((axis for axis, loop in enumerate(wanted) if loop in scope.loops_of(x)), len(wanted))
            copies[x] = with_axes(scope, x, wanted[first:])
        return copies[x]

    for op in (op for op in inner if op.result in needed):
        operands = list(map(copy_of, op.operands))
        type = tensor_type(scope.ops.shapes.broadcast(*map(scope.ops.shape, operands)), element(op.result))
        copies[op.result] = scope.ops.insert(op.of(operands, [type], **op.properties), op.location).results[0]
    return copy_of(value)


def read(scope: Scope, x: SSAValue, indices: Sequence[Value]) -> SSAValue:
    """Returns `x[indices]` at every point of the loop nest. The indices must be in range."""
    if len(indices) != rank(x):
        raise ValueError
    while isinstance(x.owner, opf.BroadcastOp):  # so that it is not seen to depend on the loops that repeat it
        x = x.owner.x
    pairs = zip(static_shape(x), indices[len(indices) - rank(x) :], strict=True)
    indices = [Affine() if size == 1 else index for size, index in pairs]
    used = [set(each.steps if isinstance(each, Affine) else scope.loops_of(each)) for each in indices]
    labels: Labels = []
    for axis, index in enumerate(indices):
        is_alone = all(used[axis].isdisjoint(other) for other in used[:axis] + used[axis + 1 :])
        if isinstance(index, Affine) and len(index.steps) <= 1 and is_alone:
            loop, step = next(iter(index.steps.items()), (None, 1))
            count = 1 if loop is None else scope.extents[loop]
            if (index.offset, step) != (0, 1) or not scope.equal.hold(count, scope.ops.shape(x)[axis]):
                x = scope.ops.part(x, axis, index.offset, count, step)
            labels.append(loop)
        else:
            labels.append(~axis)  # until it is gathered
    for group in _entangled([axis for axis, label in enumerate(labels) if label == ~axis], used):
        x, labels = _gather(scope, x, labels, {~axis: _index_tensor(scope, indices[axis]) for axis in group})
    return in_loop_order(scope, x, labels)


def _index_tensor(scope: Scope, index: Value) -> SSAValue:
    """Returns an index at every point. That of a static window is a constant, which takes no kernel to compute."""
    if isinstance(index, Affine) and isinstance(index.offset, int):
        shape = [size if loop in index.steps else 1 for loop, size in enumerate(scope.extents)]
        if isinstance(count := math.prod(shape), int) and count <= _MAX_INDEX_TABLE:
            along = np.indices(cast(list[int], shape), sparse=True)
            table = index.offset + sum(step * along[loop] for loop, step in index.steps.items())
            return scope.ops.constant(table, tensor_type(shape, I64))
    return scope.tensor(index, I64)


def _entangled(axes: Sequence[int], used: Sequence[set[int]]) -> list[list[int]]:
    """Groups the axes whose indices share a loop, directly or through others."""
    groups: list[list[int]] = []
    for axis in axes:
        joined = [group for group in groups if any(used[axis] & used[other] for other in group)]
        groups = [*(group for group in groups if group not in joined), sorted([axis, *(e for g in joined for e in g)])]
    return groups


def _gather(scope: Scope, x: SSAValue, labels: Labels, indices: dict[int, SSAValue]) -> tuple[SSAValue, Labels]:
    """Gathers along the axes that have these labels, as one flattened axis."""
    ops, axes = scope.ops, [labels.index(label) for label in indices]
    flat, *others = indices.values()
    for axis, index in zip(axes[1:], others, strict=True):
        flat = ops("add", ops("mul", ops.tensor(flat, I64), ops.tensor(ops.shape(x)[axis], I64)), index)
    before, after = list(range(axes[0])), [axis for axis in range(axes[0], rank(x)) if axis not in axes]
    if others:
        shape, count = ops.shape(x), math.prod(ops.shape(x)[axis] for axis in axes)
        x = ops.shaped(ops.transposed(x, before + axes + after), [*shape[: axes[0]], count, *(shape[e] for e in after)])
    loops: Labels = list(scope.loops_of(flat))
    x = ops("take", x, with_axes(scope, flat, loops), axis=axes[0])
    return x, [*labels[: axes[0]], *loops, *(labels[axis] for axis in after)]
