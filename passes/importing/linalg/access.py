"""Reads and writes tensors at the indices that a loop body computes. An affine read is a view, and any other a gather."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import rank, static_shape
from opfuse.passes.importing.linalg.affine import Affine
from opfuse.passes.importing.linalg.context import Scope, Value
from opfuse.support.elements import I64

Labels = list[int | None]  # for each axis of a tensor, the loop that runs along it; None for an axis of size 1


def arranged(scope: Scope, x: SSAValue, labels: Labels, wanted: Labels) -> SSAValue:
    """Returns x with its axes as `wanted` lists them. Its size is 1 along a loop that it does not have."""
    order = [labels.index(loop) for loop in wanted if loop is not None and loop in labels]
    if order != sorted(order):
        moved = iter(order)
        x = scope.ops.transposed(x, [axis if loop is None else next(moved) for axis, loop in enumerate(labels)])
    return scope.ops.shaped(x, [scope.extents[loop] if loop is not None and loop in labels else 1 for loop in wanted])


def labels_of(scope: Scope, x: SSAValue) -> Labels:
    """Returns the labels of a value in the loop body."""
    loops = scope.loops_of(x)
    return [loop if loop in loops else None for loop in range(len(scope.extents) - rank(x), len(scope.extents))]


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
        x, labels = _gather(scope, x, labels, {~axis: scope.tensor(indices[axis], I64) for axis in group})
    first = min((loop for loop in labels if loop is not None), default=len(scope.extents))
    return arranged(scope, x, labels, list(range(first, len(scope.extents))))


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
    x = ops("take", x, arranged(scope, flat, labels_of(scope, flat), loops), axis=axes[0])
    return x, [*labels[: axes[0]], *loops, *(labels[axis] for axis in after)]
