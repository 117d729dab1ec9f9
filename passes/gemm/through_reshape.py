"""Lets an elementwise op reach a kernel.gemm across a reshape, without copying any operand."""

import math
from collections.abc import Sequence

from xdsl.ir import Attribute, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import StaticShape, element, rank, static_shape, tensor_type
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


def _groups(old: StaticShape, new: StaticShape) -> list[tuple[range, range]]:
    """The runs of axes that hold the same elements in both shapes, counted from the end as -1, -2, ...

    Everything from the last `?` backwards is one run.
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
    """The axes of `new` along which an operand that broadcasts to `old` varies; None if it splits a run."""
    shape = (1,) * len(old) + static_shape(operand)
    spanned: set[int] = set()
    for old_axes, new_axes in _groups(old, new):
        varies = {shape[axis] != 1 for axis in old_axes if old[axis] != 1}
        if len(varies) > 1:
            return None
        spanned.update(new_axes if True in varies else ())
    return spanned


def restate(rewrite: Rewrite, operand: SSAValue, old: StaticShape, new: Shape) -> SSAValue:
    """An operand that broadcasts to the shape `old`, viewed so that it broadcasts to `new`, a reshape of that."""
    static = tuple(size if isinstance(size, int) else None for size in new)
    spanned = _spanned_axes(operand, old, static) or set()
    shape: list[Dim] = [new[axis] if axis in spanned else 1 for axis in range(min(spanned, default=0), 0)]
    if static_shape(operand) == old:  # with any leading ones, or it would count as broadcast
        shape = list(new)
    return rewrite.reshape(operand, shape)


@predicate
def survive_reshape(others: Sequence[SSAValue], reshaped: SSAValue, y: SSAValue) -> bool:
    """Whether operands that broadcast to `reshaped` can be viewed so that they broadcast to y."""
    return all(_spanned_axes(other, static_shape(reshaped), static_shape(y)) is not None for other in others)


@predicate
def follows_all(y: OpResult, others: Sequence[SSAValue]) -> bool:
    """Whether y's product comes after any among the others. An op that neither can take would go to and fro."""
    return not any(isinstance(each.owner, kernel.GemmOp) and y.op.is_before_in_block(each.owner) for each in others)


@builder
def before_reshape(rewrite: Rewrite, out: OpResult, reshaped: OpResult) -> SSAValue:
    """The elementwise op on the reshape's source, and then the reshape."""
    view = reshaped.op
    assert isinstance(view, opf.ReshapeOp)
    rewrite.shapes.visit(view)
    source_shape = rewrite.shapes[view.x]

    def restated(operand: SSAValue) -> SSAValue:
        twin = operand.owner
        if (
            isinstance(twin, opf.ReshapeOp)
            and twin.x.owner is view.x.owner
            and twin.sizes == view.sizes
            and twin.result.type == reshaped.type
        ):
            return twin.x
        return restate(rewrite, operand, static_shape(reshaped), source_shape)

    operands = [restated(operand) for operand in out.op.operands]
    early = out.op.create(
        operands=operands, result_types=[tensor_type(source_shape, element(out))], properties=out.op.properties
    )
    return rewrite.reshape(rewrite.insert(early).results[0], rewrite.shapes[reshaped], out.type)


def can_cut_rows(op: kernel.GemmOp) -> bool:
    """Whether `with_rows_of` takes the kernel: it multiplies two matrices, into one result of a static width."""
    is_plain = op.is_open() and op.heads is None and len(op.results) == 1
    return is_plain and rank(op.a) == rank(op.b) == 2 and bool(static_shape(op.results[0])[-1])


@predicate
def splits_rows(reshaped: SSAValue, y: OpResult) -> bool:
    """Whether the reshape only cuts the rows of a product of two matrices into several axes."""
    return (
        isinstance(y.op, kernel.GemmOp) and can_cut_rows(y.op) and static_shape(reshaped)[-1:] == static_shape(y)[-1:]
    )


@builder
def batched_gemm(rewrite: Rewrite, reshaped: OpResult, y: OpResult) -> SSAValue:
    """The same kernel on a reshaped left operand, so that it gives the reshaped result itself."""
    op = y.op
    assert isinstance(op, kernel.GemmOp)
    rewrite.shapes.visit(op)
    rewrite.shapes.visit(reshaped.op)
    a = rewrite.reshape(op.a, (*rewrite.shapes[reshaped][:-1], rewrite.shapes[op.a][-1]))
    return with_rows_of(rewrite, op, a, reshaped.type)


def with_rows_of(rewrite: Rewrite, op: kernel.GemmOp, a: SSAValue, type: Attribute | None = None) -> SSAValue:
    """A product of two matrices again, on a left operand whose rows are cut into several axes."""
    (y,), shape = op.results, (*rewrite.shapes[a][:-1], rewrite.shapes[op.b][-1])
    inputs = [restate(rewrite, value, static_shape(y), shape) for value, _ in op.inputs()]
    operands, types = [a, *op.operands[1 : op.own_operands], *inputs], [type or tensor_type(shape, element(y))]
    batched = kernel.GemmOp.of(operands, types, op.epilogue.clone(), **op.properties)
    return rewrite.insert(batched, op.location).results[0]
