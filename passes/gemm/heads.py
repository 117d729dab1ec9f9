"""Takes the work on a projection's heads, rope and the cache append, into its epilogue."""

from collections.abc import Callable

import numpy as np
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.common.absorb import (
    MAX_INPUTS,
    MAX_RESULTS,
    dependents_between,
    is_read_elsewhere,
    move_after,
    rebuild,
)
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.common.region_builder import Body
from opfuse.passes.common.rope import signed_frequencies
from opfuse.passes.gemm.through_reshape import restate, survive_reshape
from opfuse.rules.predicates import single_use
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import F64, I64


def _gemm_of(heads: SSAValue) -> kernel.GemmOp:
    op = heads.owner.x.owner if isinstance(heads.owner, opf.ReshapeOp) else heads.owner
    assert isinstance(op, kernel.GemmOp)
    return op


@predicate
def splits_into_heads(heads: OpResult) -> bool:
    """Whether the value is a product whose columns are cut into heads, or a reshape that cuts them so."""
    op = _gemm_of(heads)
    if heads.op is op:
        return op.heads is not None
    old, new = static_shape(op.results[0]), static_shape(heads)
    if op.heads is not None or op.own_arguments > 1 or rank(op.b) != 2 or not 2 <= rank(op.a) <= 4:
        return False
    *_, count, size = (None, None, *new)
    if not (count and size and size % 2 == 0 and old[-1] == count * size and 3 <= len(new) <= 5) or 0 in old:
        return False
    is_alone = len(op.results) == 1 and single_use(op.results[0])
    return is_alone and survive_reshape(op.pointwise_inputs(), op.results[0], heads)


@predicate
def has_room_for_heads(heads: OpResult) -> bool:
    op = _gemm_of(heads)
    return op.is_open() and len(op.results) < MAX_RESULTS and len(op.others) + 2 <= MAX_INPUTS


@predicate
def has_no_partner(heads: OpResult) -> bool:
    return not any(isinstance(inner, kernel.PartnerOp) for inner in _gemm_of(heads).block.ops)


@predicate
def come_first(out: OpResult, heads: OpResult, *others: SSAValue | list[SSAValue]) -> bool:
    """Whether the other operands can be had without the product."""
    later = {_gemm_of(heads), *dependents_between(_gemm_of(heads), out.op)}
    return not any(each.owner in later for other in others for each in (other if isinstance(other, list) else [other]))


@predicate
def turns_every_feature(heads: SSAValue, frequencies: list[SSAValue]) -> bool:
    return all(2 * (static_shape(each)[0] or 0) == static_shape(heads)[-1] for each in frequencies)


@predicate
def is_half(part: OpResult, which: int) -> bool:
    """Whether the slice is the first half of the last axis, for 0, or the second, for 1."""
    op = part.op
    assert isinstance(op, opf.SliceOp)
    half = (static_shape(op.x)[-1] or 0) // 2
    is_last = not op.bounds and op.axis_of(op.x) == rank(op.x) - 1
    return is_last and range(2 * half)[op.as_slice([])] == range(which * half, which * half + half)


@predicate
def has_one_row_each(rows: OpResult, axis: int) -> bool:
    """Whether a put along that axis stores each row of a product of two matrices whole."""
    op = _gemm_of(rows)
    return axis % rank(rows) == 0 and rank(op.b) == 2 and rank(rows) == (3 if splits_into_heads(rows) else 2)


def _in_heads(rewrite: Rewrite, heads: OpResult) -> OpResult:
    """The value as the product's own result, with no reshape between."""
    op = _gemm_of(heads)
    if heads.op is op:
        return heads
    early = Rewrite(heads.op)
    early.shapes.visit(op)
    early.shapes.visit(heads.op)
    shape, a = early.shapes[heads], op.a
    if traced_shapes(heads)[0][:-2] != traced_shapes(a)[0][:-1]:
        a = early.reshape(a, (*shape[:-2], early.shapes[a][-1]))
    inputs = [restate(early, value, static_shape(op.results[0]), shape) for value, _ in op.inputs()]
    split = kernel.GemmOp.of([a, op.b, *inputs], [heads.type], op.epilogue.clone(), heads=[shape[-1]])
    early.replace(heads.op, early.insert(split, op.location).results)
    rewrite.touched += early.touched
    return split.results[0]


def _extended(rewrite: Rewrite, heads: OpResult, compute: Callable[[Body, SSAValue], SSAValue]) -> SSAValue:
    """The product's kernel with one more result, which stands for the root's."""
    heads, root = _in_heads(rewrite, heads), rewrite.root
    op = _gemm_of(heads)
    dependents = dependents_between(op, root)
    keep = [result for result in op.results if is_read_elsewhere(result, root)]
    grown = rebuild(rewrite, op, keep, lambda body, at_point: compute(body, at_point[heads]))
    move_after(grown, dependents)
    return grown.results[-1]


def _with_ones(rewrite: Rewrite, x: SSAValue, count: int) -> SSAValue:
    return rewrite.reshape(x, (*rewrite.shapes[x], *[1] * count))


@builder
def turned_in_epilogue(rewrite: Rewrite, out: OpResult, heads: OpResult) -> SSAValue:
    rope = out.op
    assert isinstance(rope, opf.RopeOp)

    def turn(body: Body, x: SSAValue) -> SSAValue:
        partner = body.make(kernel.PartnerOp, [x], element(x), interleaved=rope.interleaved)
        position = body.convert(body.read(_with_ones(rewrite, rope.positions, 2)), F64)
        frequency = body.convert(body.read(signed_frequencies(rewrite, rope)), F64)
        return body.make(kernel.RotateOp, [x, partner, position, frequency], element(x))

    return _extended(rewrite, heads, turn)


@builder
def half_turned_in_epilogue(rewrite: Rewrite, heads: OpResult) -> SSAValue:
    size, of = static_shape(heads)[-1] or 0, element(heads)

    def swap(body: Body, x: SSAValue) -> SSAValue:
        signs = rewrite.constant(np.repeat([-1, 1], size // 2), tensor_type([size], of))
        return body("mul", body.make(kernel.PartnerOp, [x], of), body.read(signs))

    return _extended(rewrite, heads, swap)


@builder
def stored_by_epilogue(rewrite: Rewrite, pool: SSAValue, slots: SSAValue, rows: OpResult) -> SSAValue:
    def store(body: Body, x: SSAValue) -> SSAValue:
        slot = body.cast(body.read(_with_ones(rewrite, slots, rank(pool) - 1)), I64)
        return body.add(kernel.ScatterOp.of([body.whole(pool), x, slot], [pool.type]))

    return _extended(rewrite, rows, store)
