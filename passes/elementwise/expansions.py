"""Expands each remaining `opf` op into the region of a kernel.map or a kernel.reduce."""

import math
from collections.abc import Sequence
from functools import singledispatch

from xdsl.ir import Operation, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import constant_array, element, rank, splat, static_shape, tensor_type
from opfuse.passes.common.absorb import inline_elementwise
from opfuse.passes.common.norms import normed
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.common.rope import signed_frequencies
from opfuse.passes.elementwise.decoding import dequantized, unpacked
from opfuse.support.elements import F64, I32, I64, Kind


@singledispatch
def expand(op: Operation, body: RegionBuilder) -> SSAValue:
    """Builds a kernel for the op in `body`, and returns the value that replaces the op's result."""
    raise NotImplementedError(f"{op.name} is not a map or a reduction")


def _map(body: RegionBuilder, value: SSAValue, domain: Shape | None = None) -> SSAValue:
    domain = body.rewrite.result_shape() if domain is None else domain
    return body.finish(kernel.MapOp, [value], body.rewrite.root.result_types, domain).results[0]


def _rows(body: RegionBuilder, value: SSAValue, axes: Sequence[int]) -> SSAValue:
    types, domain = body.rewrite.root.result_types, body.rewrite.result_shape()
    return body.finish(kernel.ReduceOp, [_one_op(body, value)], types, domain, axes=axes).results[0]


def _one_op(body: RegionBuilder, value: SSAValue) -> SSAValue:
    """Marks the end of an op's expansion, so that a later decision rounds its result and none of its steps."""
    return body.make(kernel.ConvertOp, [value], element(value))


@expand.register
def _elementwise(op: opf.ElementwiseOp, body: RegionBuilder) -> SSAValue:
    return _map(body, inline_elementwise(body, op, {}))


@expand.register
def _unpack(op: opf.UnpackOp, body: RegionBuilder) -> SSAValue:
    return _map(body, unpacked(body, op))


@expand.register
def _dequantize(op: opf.DequantizeOp, body: RegionBuilder) -> SSAValue:
    return _map(body, body.convert(dequantized(body, op), element(op.result)))


@expand.register
def _iota(op: opf.IotaOp, body: RegionBuilder) -> SSAValue:
    position, of = body.coordinates(rank(op.result))[op.option("axis")], element(op.result)
    return _map(body, body.convert(position, of) if of.kind is Kind.FLOAT else body.cast(position, of))


@expand.register
def _concat(op: opf.ConcatOp, body: RegionBuilder) -> SSAValue:
    axis, at = op.axis_of(op.first), body.coordinates(rank(op.first))

    def read(part: SSAValue, at: Sequence[SSAValue]) -> SSAValue:
        source = part.owner.x if isinstance(part.owner, opf.BroadcastOp) else part
        is_uniform = rank(source) == 0 or splat(source) is not None
        return body.read(source) if is_uniform else body.load(part, at)

    value = read(op.first, at)
    start: Dim = 0
    for previous, part in zip(op.operands, op.others, strict=False):
        start += body.rewrite.shapes[previous][axis]
        within = body("sub", at[axis], body.size(start))
        loaded = read(part, [*at[:axis], within, *at[axis + 1 :]])
        value = body("select", body("compare", within, 0, predicate="ge"), loaded, value)
    return _map(body, value)


def _narrowed(body: RegionBuilder, indices: SSAValue) -> SSAValue:
    """Returns a constant table of i64 indices as i32, if they fit. That halves its loads and their bounds checks."""
    table = constant_array(indices) if element(indices) is I64 and splat(indices) is None else None
    if table is None or (table.astype(I32.dtype) != table).any():
        return indices
    return body.rewrite.constant(table.astype(I32.dtype), tensor_type(table.shape, I32))


@expand.register
def _take(op: opf.TakeOp, body: RegionBuilder) -> SSAValue:
    at, axis = body.coordinates(rank(op.result)), op.axis_of(op.x)
    chosen = slice(axis, axis + rank(op.indices))
    at[chosen] = [body.cast(body.load(_narrowed(body, op.indices), at[chosen]), I64)]
    return _map(body, body.load(op.x, at))


@expand.register
def _take_along(op: opf.TakeAlongOp, body: RegionBuilder) -> SSAValue:
    at = body.broadcast_coordinates(op.x, body.coordinates(rank(op.x)))
    at[op.option("axis")] = body.cast(body.read(op.indices), I64)
    return _map(body, body.load(op.x, at))


@expand.register
def _put(op: opf.PutOp, body: RegionBuilder) -> SSAValue:
    at, axis = body.coordinates(rank(op.x)), op.option("axis")
    at[axis] = body.cast(body.read(op.indices) if rank(op.x) == 1 else body.load(op.indices, [at[axis]]), I64)
    scattered = body.add(kernel.ScatterOp.of([body.whole(op.x), body.read(op.updates), *at], [op.x.type]))
    return _map(body, scattered, body.rewrite.shapes[op.updates])


@expand.register
def _rope(op: opf.RopeOp, body: RegionBuilder) -> SSAValue:
    of, features = element(op.x), body.rewrite.shapes[op.x][-1]
    *leading, head, feature = body.coordinates(rank(op.x))
    pairs = body.size(features // 2 if op.frequencies is None else body.rewrite.shapes[op.frequencies][0])
    if op.interleaved is not None:
        pair, partner = body("div", feature, 2), body("xor", feature, 1)
        is_first = body("compare", feature, partner, predicate="lt")
    else:
        is_first = body("compare", feature, pairs, predicate="lt")
        pair = body("select", is_first, feature, body("sub", feature, pairs))
        partner = body("select", is_first, body("add", feature, pairs), pair)

    if op.frequencies is None and static_shape(op.x)[-1]:
        frequency = body.read(signed_frequencies(body.rewrite, op))
    else:
        if op.frequencies is None:
            decay = body("div", -math.log(op.option("theta")), body.convert(pairs, F64))
            frequency = body("exp", body("mul", body.convert(pair, F64), decay))
        else:
            frequency = body.convert(body.load(op.frequencies, [pair]), F64)
        frequency = body("select", is_first, body("neg", frequency), frequency)
    position = body.convert(body.load_broadcast(op.positions, leading), F64)
    x, other = body.read(op.x), body.load(op.x, [*leading, head, partner])
    rotated = body.make(kernel.RotateOp, [x, other, position, frequency], of)
    if op.frequencies is not None:
        rotated = body("select", body("compare", pair, pairs, predicate="lt"), rotated, x)
        rotated = _one_op(body, rotated)
    return _map(body, rotated)


@expand.register
def _reduce(op: opf.ReduceOp, body: RegionBuilder) -> SSAValue:
    axes, domain = op.reduced_axes(), body.rewrite.shapes[op.x]
    value = body.cast(body.fold(op.option("kind"), body.read(op.x)), element(op.result))
    rows = tensor_type([1 if axis in axes else size for axis, size in enumerate(domain)], element(op.result))
    kept = body.finish(kernel.ReduceOp, [value], [rows], domain, axes=axes).results[0]
    return kept if rows == op.result.type else body.rewrite.reshape(kept, body.rewrite.result_shape(), op.result.type)


@expand.register
def _softmax(op: opf.SoftmaxOp, body: RegionBuilder) -> SSAValue:
    x = body.read(op.x)
    weight = body("exp", body("sub", x, body.fold("max", x)))
    return _rows(body, body("mul", weight, body("div", 1, body.fold("sum", weight))), [op.axis_of(op.x)])


@expand.register
def _norm(op: opf.NormOp, body: RegionBuilder) -> SSAValue:
    (x, *rows), domain = map(body.read, op.operands), body.rewrite.result_shape()
    value = normed(body, op, x, domain[-1], rows)
    return body.finish(kernel.ReduceOp, [value], op.result_types, domain, axes=[len(domain) - 1]).results[0]
