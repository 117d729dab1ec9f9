"""The predicates and builders of fuse_heads.rules, which fuse rope and the KV cache append into a GEMM's epilogue.

Throughout, `heads` is a projection of shape [..., heads, head size]. It is either the result of a kernel.gemm that has
the attribute `heads`, or a reshape of a kernel.gemm's result.
"""

from collections.abc import Callable

import numpy as np
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_RESULTS, add_result, dependents_between
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.common.rope import signed_frequencies
from opfuse.passes.gemm.through_reshape import reshape_operand, survive_reshape
from opfuse.rules.predicates import single_use
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import F64, I64


def _gemm_of(heads: SSAValue) -> kernel.GemmOp:
    """Returns the kernel.gemm that computes `heads`, looking through a reshape."""
    op = heads.owner.x.owner if isinstance(heads.owner, opf.ReshapeOp) else heads.owner
    assert isinstance(op, kernel.GemmOp)
    return op


@predicate
def splits_into_heads(heads: OpResult) -> bool:
    """Whether the value is a product with its columns split into heads of a static, even size.

    Either the kernel.gemm splits them already, or a reshape does so that can be folded into the kernel.
    """
    op = _gemm_of(heads)
    if heads.op is op:
        return op.heads is not None
    old, new = static_shape(op.results[0]), static_shape(heads)
    if op.heads is not None or op.product_count > 1 or rank(op.b) != 2 or not 2 <= rank(op.a) <= 4:
        return False
    *_, count, size = (None, None, *new)
    if not (count and size and size % 2 == 0 and old[-1] == count * size and 3 <= len(new) <= 5) or 0 in old:
        return False
    has_one_use = len(op.results) == 1 and single_use(op.results[0])
    return has_one_use and survive_reshape(op.epilogue.pointwise_inputs(), op.results[0], heads)


@predicate
def has_room_for_heads(heads: OpResult) -> bool:
    """Whether the epilogue can take one more result and two more inputs."""
    op = _gemm_of(heads)
    return op.is_open() and len(op.results) < MAX_RESULTS and len(op.epilogue.arguments) + 2 <= MAX_INPUTS


@predicate
def has_no_partner(heads: OpResult) -> bool:
    """Whether the epilogue has no kernel.partner, which reads the other element of a rope pair.

    A product supports only one.
    """
    return not any(isinstance(inner, kernel.PartnerOp) for inner in _gemm_of(heads).epilogue.block.ops)


@predicate
def come_first(out: OpResult, heads: OpResult, *others: SSAValue | list[SSAValue]) -> bool:
    """Whether none of `others`, the other operands of `out`, depends on the product."""
    dependents = {_gemm_of(heads), *dependents_between(_gemm_of(heads), out.op)}
    return not any(
        each.owner in dependents for other in others for each in (other if isinstance(other, list) else [other])
    )


@predicate
def turns_every_feature(heads: SSAValue, frequencies: list[SSAValue]) -> bool:
    """Whether the rope rotates the whole head: it has no frequency operand, or a frequency for every pair."""
    return all(2 * (static_shape(each)[0] or 0) == static_shape(heads)[-1] for each in frequencies)


@predicate
def is_half(part: OpResult, which: int) -> bool:
    """Whether the slice is exactly the first half (`which` is 0) or the second half (1) of the last axis."""
    op = part.op
    assert isinstance(op, opf.SliceOp)
    half = (static_shape(op.x)[-1] or 0) // 2
    is_last = not op.bounds and op.axis_of(op.x) == rank(op.x) - 1
    return is_last and range(2 * half)[op.as_slice([])] == range(which * half, which * half + half)


@predicate
def has_one_row_each(rows: OpResult, axis: int) -> bool:
    """Whether a put along `axis` stores each row of a product of two matrices as one slice of its target."""
    op = _gemm_of(rows)
    return axis % rank(rows) == 0 and rank(op.b) == 2 and rank(rows) == (3 if splits_into_heads(rows) else 2)


def _fold_reshape(rewrite: Rewrite, heads: OpResult) -> OpResult:
    """Returns `heads` as a direct result of a kernel.gemm, folding its reshape into the kernel if it has one."""
    op = _gemm_of(heads)
    if heads.op is op:
        return heads
    at_reshape = Rewrite(heads.op)
    at_reshape.shapes.visit(op)
    at_reshape.shapes.visit(heads.op)
    shape, a = at_reshape.shapes[heads], op.a
    if traced_shapes(heads)[0][:-2] != traced_shapes(a)[0][:-1]:
        a = at_reshape.reshape(a, (*shape[:-2], at_reshape.shapes[a][-1]))
    inputs = [
        reshape_operand(at_reshape, value, static_shape(op.results[0]), shape) for value, _ in op.epilogue.inputs()
    ]
    split = kernel.GemmOp.of([a, op.b, *inputs], [heads.type], op.epilogue.region.clone(), heads=[shape[-1]])
    at_reshape.replace(heads.op, at_reshape.insert(split, op.location).results)
    rewrite.touched += at_reshape.touched
    return split.results[0]


def _add_result(rewrite: Rewrite, heads: OpResult, compute: Callable[[RegionBuilder, SSAValue], SSAValue]) -> SSAValue:
    """Adds a result to the product's kernel and returns it, as the replacement for the matched op.

    `compute` builds it in the epilogue from the current element of `heads`.
    """
    heads = _fold_reshape(rewrite, heads)
    return add_result(rewrite, _gemm_of(heads), lambda body, elements: compute(body, elements[heads]))


def _append_unit_axes(rewrite: Rewrite, x: SSAValue, count: int) -> SSAValue:
    """Returns x with `count` trailing axes of size 1, so that it broadcasts over the last axes of the heads."""
    return rewrite.reshape(x, (*rewrite.shapes[x], *[1] * count))


@builder
def turned_in_epilogue(rewrite: Rewrite, out: OpResult, heads: OpResult) -> SSAValue:
    """Computes the rope `out` in the epilogue of the product, and returns the kernel's new result."""
    rope = out.op
    assert isinstance(rope, opf.RopeOp)

    def rotate(body: RegionBuilder, x: SSAValue) -> SSAValue:
        distance = 1 if rope.interleaved is not None else (static_shape(heads)[-1] or 0) // 2
        partner = body.make(kernel.PartnerOp, [x], element(x), distance=distance)
        position = body.convert(body.read(_append_unit_axes(rewrite, rope.positions, 2)), F64)
        frequency = body.convert(body.read(signed_frequencies(rewrite, rope)), F64)
        return body.make(kernel.RotateOp, [x, partner, position, frequency], element(x))

    return _add_result(rewrite, heads, rotate)


@builder
def half_turned_in_epilogue(rewrite: Rewrite, heads: OpResult) -> SSAValue:
    """Computes rotate-half, concat(-high, low), in the epilogue of the product, and returns the kernel's new result."""
    size, of = static_shape(heads)[-1] or 0, element(heads)

    def rotate_half(body: RegionBuilder, x: SSAValue) -> SSAValue:
        signs = rewrite.constant(np.repeat([-1, 1], size // 2), tensor_type([size], of))
        return body("mul", body.make(kernel.PartnerOp, [x], of, distance=size // 2), body.read(signs))

    return _add_result(rewrite, heads, rotate_half)


@builder
def stored_by_epilogue(rewrite: Rewrite, pool: SSAValue, slots: SSAValue, rows: OpResult) -> SSAValue:
    """Makes the epilogue write each row of the product to its slot in `pool`, and returns the updated pool."""

    def store(body: RegionBuilder, x: SSAValue) -> SSAValue:
        slot = body.cast(body.read(_append_unit_axes(rewrite, slots, rank(pool) - 1)), I64)
        axes = [kernel.SLOT_AXIS, *range(1, rank(pool))]
        return body.add(kernel.ScatterOp.of([body.whole(pool), x, slot], [pool.type], axes=axes))

    return _add_result(rewrite, rows, store)
