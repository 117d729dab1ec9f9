"""Moves an elementwise op across a reshape, so that it can fuse into the kernel.gemm before it.

The op's other operands are only reshaped, never copied.
"""

import math
from collections.abc import Sequence

from xdsl.ir import Attribute, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import StaticShape, element, rank, static_shape, tensor_type
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


def _reassociation(old: StaticShape, new: StaticShape) -> list[tuple[range, range]]:
    """Returns the reassociation of a reshape: pairs of ranges of old and new axes that hold the same elements.

    Axes are counted from the end, as -1, -2 and so on. For 6x8 to 2x3x8, the pairs are ([-1], [-1]) and ([-2], [-3,
    -2]). The last dynamic axis and all axes before it form a single group.
    """
    groups, done, i, j = [], (0, 0), 1, 1
    while i <= len(old) and j <= len(new) and all((*old[-i:], *new[-j:])):
        left, right = (math.prod(size or 0 for size in part) for part in (old[-i:], new[-j:]))
        if left == right:
            groups.append((range(-i, -done[0]), range(-j, -done[1])))
            done = (i, j)
        i, j = i + (left <= right), j + (right <= left)
    return [*groups, (range(-len(old), -done[0]), range(-len(new), -done[1]))]


def _spanned_axes(operand: SSAValue, old: StaticShape, new: StaticShape) -> set[int] | None:
    """Returns the axes of `new` along which an operand varies, given that it broadcasts to `old`.

    Returns None if it varies along only some of the axes of a group, since no reshape of it then broadcasts to `new`.
    """
    shape = (1,) * len(old) + static_shape(operand)
    spanned: set[int] = set()
    for old_axes, new_axes in _reassociation(old, new):
        varies = {shape[axis] != 1 for axis in old_axes if old[axis] != 1}
        if len(varies) > 1:
            return None
        spanned.update(new_axes if True in varies else ())
    return spanned


def can_reshape_operands(operands: Sequence[SSAValue], old: StaticShape, new: StaticShape) -> bool:
    return all(_spanned_axes(operand, old, new) is not None for operand in operands)


def reshape_operand(rewrite: Rewrite, operand: SSAValue, old: StaticShape, new: Shape) -> SSAValue:
    """Reshapes an operand that broadcasts to `old` so that it broadcasts to `new`, which is a reshape of `old`."""
    static = tuple(size if isinstance(size, int) else None for size in new)
    spanned = _spanned_axes(operand, old, static) or set()
    shape: list[Dim] = [new[axis] if axis in spanned else 1 for axis in range(min(spanned, default=0), 0)]
    if static_shape(operand) == old:  # keep leading axes of size 1: at a lower rank it would count as broadcast
        shape = list(new)
    return rewrite.reshape(operand, shape)


@predicate
def survive_reshape(others: Sequence[SSAValue], reshaped: SSAValue, y: SSAValue) -> bool:
    """Whether each of `others`, which broadcast to `reshaped`, can be reshaped so that it broadcasts to y."""
    return can_reshape_operands(others, static_shape(reshaped), static_shape(y))


@predicate
def follows_all(y: OpResult, others: Sequence[SSAValue]) -> bool:
    """Whether y's kernel comes after every kernel.gemm that computes one of `others`.

    An op moves only towards the later of two products. Otherwise one that fuses into neither would move back and forth
    for ever.
    """
    return not any(isinstance(each.owner, kernel.GemmOp) and y.op.is_before_in_block(each.owner) for each in others)


@builder
def before_reshape(rewrite: Rewrite, out: OpResult, reshaped: OpResult) -> SSAValue:
    """Rewrites `op(reshape(y), others...)` as `reshape(op(y, others...))`, and returns the new result."""
    view = reshaped.op
    assert isinstance(view, opf.ReshapeOp)
    rewrite.shapes.visit(view)
    source_shape = rewrite.shapes[view.x]

    def unreshaped(operand: SSAValue) -> SSAValue:
        producer = operand.owner
        if (
            isinstance(producer, opf.ReshapeOp)
            and producer.x.owner is view.x.owner
            and producer.sizes == view.sizes
            and producer.result.type == reshaped.type
        ):
            return producer.x
        return reshape_operand(rewrite, operand, static_shape(reshaped), source_shape)

    operands = [unreshaped(operand) for operand in out.op.operands]
    moved = out.op.create(
        operands=operands, result_types=[tensor_type(source_shape, element(out))], properties=out.op.properties
    )
    return rewrite.reshape(rewrite.insert(moved).results[0], rewrite.shapes[reshaped], out.type)


def can_split_rows(op: kernel.GemmOp) -> bool:
    """Whether `with_left_operand` applies to the kernel: a product of two matrices, with one result and a static N."""
    is_simple = op.is_open() and op.heads is None and len(op.results) == 1
    return is_simple and rank(op.a) == rank(op.b) == 2 and bool(static_shape(op.results[0])[-1])


@predicate
def splits_rows(reshaped: SSAValue, y: OpResult) -> bool:
    """Whether the reshape only splits the rows of a product of two matrices into several axes."""
    return (
        isinstance(y.op, kernel.GemmOp) and can_split_rows(y.op) and static_shape(reshaped)[-1:] == static_shape(y)[-1:]
    )


@builder
def batched_gemm(rewrite: Rewrite, reshaped: OpResult, y: OpResult) -> SSAValue:
    """Returns `reshaped` as the direct result of a copy of y's kernel, by reshaping the left operand instead."""
    op = y.op
    assert isinstance(op, kernel.GemmOp)
    rewrite.shapes.visit(op)
    rewrite.shapes.visit(reshaped.op)
    a = rewrite.reshape(op.a, (*rewrite.shapes[reshaped][:-1], rewrite.shapes[op.a][-1]))
    return with_left_operand(rewrite, op, a, reshaped.type)


def with_left_operand(rewrite: Rewrite, op: kernel.GemmOp, a: SSAValue, type: Attribute | None = None) -> SSAValue:
    """Inserts a copy of the kernel that multiplies `a`, and returns its result.

    `a` is the kernel's left operand with its rows split into several axes.
    """
    (y,), shape = op.results, (*rewrite.shapes[a][:-1], rewrite.shapes[op.b][-1])
    inputs = [reshape_operand(rewrite, value, static_shape(y), shape) for value, _ in op.epilogue.inputs()]
    operands, types = [a, *op.operands[1 : op.main_operand_count()], *inputs], [type or tensor_type(shape, element(y))]
    batched = kernel.GemmOp.of(operands, types, op.epilogue.region.clone(), **op.properties)
    return rewrite.insert(batched, op.location).results[0]
