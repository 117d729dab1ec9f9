"""Translates the `tensor` dialect."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects.locations import name_of
from opfuse.dialects.sizes import Dim
from opfuse.dialects.values import constant_array, element, rank
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.access import read
from opfuse.passes.importing.linalg.affine import Affine
from opfuse.passes.importing.linalg.context import (
    Ops,
    Scope,
    Value,
    element_of_type,
    mixed_sizes,
    option,
    size_of,
    translates,
)
from opfuse.support.elements import I1, I64


def _declared(op: Operation) -> tuple[int, ...]:
    (type,) = op.result_types
    if not isinstance(type, builtin.TensorType):
        raise Unsupported(f"it has a value of type {type}")
    return type.get_shape()


def _filled(scope: Scope, op: Operation, value: Value, shape: Sequence[Dim]) -> SSAValue:
    return scope.ops.spread(scope.tensor(value, element_of_type(op.result_types[0])), shape)


@translates("tensor.empty")
def _empty(scope: Scope, op: Operation, *sizes: Value) -> SSAValue:
    return _filled(scope, op, Affine(0), mixed_sizes(_declared(op), list(sizes)))


@translates("tensor.splat")
def _splat(scope: Scope, op: Operation, value: Value, *sizes: Value) -> SSAValue:
    return _filled(scope, op, value, mixed_sizes(_declared(op), list(sizes)))


def _generated(scope: Scope, op: Operation, shape: Sequence[Dim]) -> SSAValue:
    """Returns what the op's region yields at each point of a tensor, without broadcasting it."""
    inner, block = scope.nested(shape), op.regions[0].block
    inner.values.update(zip(block.args, inner.indices, strict=True))
    (yielded,) = block.ops.last.operands  # type: ignore[union-attr]
    return inner.tensor(inner.evaluate(yielded, block), element_of_type(yielded.type))


@translates("tensor.generate")
def _generate(scope: Scope, op: Operation, *sizes: Value) -> SSAValue:
    shape = mixed_sizes(_declared(op), list(sizes))
    return scope.ops.spread(_generated(scope, op, shape), shape)


@translates("tensor.from_elements")
def _from_elements(scope: Scope, op: Operation, *elements: Value) -> SSAValue:
    parts = [scope.ops.shaped(scope.tensor_for(each), [1]) for each in op.operands]
    return scope.ops.shaped(scope.ops("concat", *parts, axis=0) if parts[1:] else parts[0], _declared(op))


@translates("tensor.dim")
def _dim(scope: Scope, op: Operation, x: SSAValue, axis: Affine) -> Value:
    if axis.constant is None or axis.constant < 0:
        raise ValueError
    return Affine(scope.ops.shape(x)[axis.constant])


@translates("tensor.cast")
def _cast(scope: Scope, op: Operation, x: SSAValue) -> SSAValue:
    _declared(op)
    return x  # every result is given the static sizes of its type


@translates("tensor.collapse_shape")
def _collapse_shape(scope: Scope, op: Operation, x: SSAValue) -> SSAValue:
    shape = scope.ops.shape(x)
    return scope.ops.shaped(x, [math.prod(shape[axis] for axis in group) for group in option(op, "reassociation")])


@translates("tensor.expand_shape")
def _expand_shape(scope: Scope, op: Operation, x: SSAValue, *sizes: Value) -> SSAValue:
    """A group's only dynamic size follows from the source, which keeps it recognisable. Older MLIR gives no others."""
    stated = option(op, "static_output_shape")
    declared = _declared(op)
    shape: list[Dim] = mixed_sizes(stated, list(sizes)) if stated else list(declared)
    for size, group in zip(scope.ops.shape(x), option(op, "reassociation"), strict=False):
        unknown = [axis for axis in group if declared[axis] < 0]
        if len(unknown) == 1 and (others := math.prod(declared[axis] for axis in group if axis not in unknown)):
            shape[unknown[0]] = size // others
    return scope.ops.shaped(x, shape)


@translates("tensor.reshape")
def _reshape(scope: Scope, op: Operation, x: SSAValue, shape: SSAValue) -> SSAValue:
    source = op.operands[1]
    if isinstance(source, OpResult) and name_of(source.op) == "tensor.from_elements":
        return scope.ops.shaped(x, [size_of(scope.values[each]) for each in source.op.operands])
    listed = constant_array(shape)
    if listed is None and builtin.DYNAMIC_INDEX in _declared(op):
        raise Unsupported("its shape is neither a constant nor a tensor.from_elements")
    return scope.ops.shaped(x, _declared(op) if listed is None else listed.tolist())


@translates("tensor.concat")
def _concat(scope: Scope, op: Operation, *parts: SSAValue) -> SSAValue:
    return _joined(scope, parts, option(op, "dim"))


def _joined(scope: Scope, parts: Sequence[SSAValue], axis: int) -> SSAValue:
    present = [each for each in parts if scope.ops.shape(each)[axis] != 0] or parts[:1]
    return scope.ops("concat", *present, axis=axis) if present[1:] else present[0]


class _Range(NamedTuple):
    """A slice along one axis."""

    first: Dim | SSAValue  # a tensor of rank 0, if it is computed from a tensor's contents
    length: Dim
    step: int

    def places(self, ops: Ops) -> SSAValue:
        return ops("add", ops("mul", ops.iota([self.length]), self.step), ops.tensor(self.first, I64))

    def of(self, ops: Ops, x: SSAValue, axis: int) -> SSAValue:
        if isinstance(self.first, SSAValue):
            return ops("take", x, self.places(ops), axis=axis)
        return ops.part(x, axis, self.first, self.length, self.step)


def _ranges(op: Operation, dynamic: Sequence[Value]) -> list[_Range]:
    left = list(dynamic)
    given = (left.pop(0) if each == builtin.DYNAMIC_INDEX else Affine(each) for each in option(op, "static_offsets"))
    offsets = [each if isinstance(each, SSAValue) else size_of(each) for each in given]
    sizes, strides = (mixed_sizes(option(op, f"static_{name}"), left) for name in ("sizes", "strides"))
    steps = [each for each in strides if isinstance(each, int) and each]
    if len(steps) < len(strides):
        raise Unsupported("it has a stride that is 0 or dynamic")
    return [_Range(*each) for each in zip(offsets, sizes, steps, strict=True)]


@translates("tensor.extract_slice")
def _extract_slice(scope: Scope, op: Operation, x: SSAValue, *dynamic: Value) -> SSAValue:
    ranges = _ranges(op, dynamic)
    if len(ranges) != rank(x):
        raise ValueError
    for axis, each in enumerate(ranges):
        x = each.of(scope.ops, x, axis)
    sizes = zip(option(op, "static_sizes"), scope.ops.shape(x), strict=True)
    kept = iter(size for stated, size in sizes if stated != 1)  # the result may leave out axes of size 1
    return scope.ops.shaped(x, [1 if stated == 1 else next(kept) for stated in _declared(op)])


def _inserted(scope: Scope, x: SSAValue, target: SSAValue, ranges: Sequence[_Range]) -> SSAValue:
    """Returns the target with x in place of a slice. `ranges` are for the last axes: along the others, x fills it."""
    if not ranges:
        return x
    ops, axis, (first, count, step) = scope.ops, rank(target) - len(ranges), ranges[0]
    x = _inserted(scope, x, ranges[0].of(ops, target, axis), ranges[1:])
    if step != 1 or isinstance(first, SSAValue):
        return ops("put", target, ranges[0].places(ops), x, axis=axis)
    after = ops.shape(target)[axis] - first - count
    return _joined(scope, [ops.part(target, axis, 0, first), x, ops.part(target, axis, first + count, after)], axis)


@translates("tensor.insert_slice")
def _insert_slice(scope: Scope, op: Operation, x: SSAValue, target: SSAValue, *dynamic: Value) -> SSAValue:
    ranges = _ranges(op, dynamic)
    updated = _inserted(scope, scope.ops.shaped(x, [count for _, count, _ in ranges]), target, ranges)
    return scope.ops.shaped(updated, scope.ops.shape(target))


@translates("tensor.extract")
def _extract(scope: Scope, op: Operation, x: SSAValue, *indices: Value) -> SSAValue:
    return read(scope, x, indices)


@translates("tensor.insert")
def _insert(scope: Scope, op: Operation, value: Value, target: SSAValue, *indices: Value) -> SSAValue:
    ops, shape = scope.ops, scope.ops.shape(target)
    is_there = ops.tensor(True, I1)
    for axis, (size, index) in enumerate(zip(shape, indices, strict=True)):
        is_there = ops("and", is_there, ops.compare(ops.along(axis, size, len(shape)), "eq", scope.tensor(index, I64)))
    return ops("select", is_there, scope.tensor(value, element(target)), target)


@translates("tensor.pad")
def _pad(scope: Scope, op: Operation, x: SSAValue, *dynamic: Value) -> SSAValue:
    left, ops = list(dynamic), scope.ops
    lows, highs = (mixed_sizes(option(op, f"static_{side}"), left) for side in ("low", "high"))
    shape = [low + size + high for low, size, high in zip(lows, ops.shape(x), highs, strict=True)]
    padding = _generated(scope, op, shape)
    if rank(padding):  # it depends on the position
        ranges = [_Range(low, size, 1) for low, size in zip(lows, ops.shape(x), strict=True)]
        return ops.shaped(_inserted(scope, x, ops.spread(padding, shape), ranges), shape)
    for axis, widths in enumerate(zip(lows, highs, strict=True)):
        own = ops.shape(x)
        before, after = (ops.spread(padding, [*own[:axis], width, *own[axis + 1 :]]) for width in widths)
        x = _joined(scope, [before, x, after], axis)
    return x
