"""Expands `unpack` and `dequantize` into the region of a kernel.map."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, rank, splat, static_shape
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.support.elements import I64


def unpacked(body: RegionBuilder, op: opf.UnpackOp) -> SSAValue:
    """Returns the op's element at the point."""
    at, axis = body.coordinates(rank(op.x)), op.axis_of(op.x)
    position, at[axis] = body("rem", at[axis], op.fields_per_word), body("div", at[axis], op.fields_per_word)
    fields = {"bits": op.option("bits"), "signed": op.option("signed")}
    return body.make(kernel.FieldOp, [body.load(op.x, at), position], element(op.result), **fields)


def _of_block(body: RegionBuilder, tensor: SSAValue, block: Sequence[int]) -> SSAValue:
    """Returns the scale or the zero of the point's block."""
    sizes = zip(reversed(static_shape(tensor)), reversed(block), strict=False)
    if splat(tensor) is not None or all(count == 1 or size == 1 for count, size in sizes):
        return body.read(tensor)
    pairs = zip(body.coordinates(len(block)), block, strict=True)
    at = [body("div", each, size) if size > 1 else each if size else body.constant(0, I64) for each, size in pairs]
    return body.load_broadcast(tensor, at)


def dequantized(body: RegionBuilder, op: opf.DequantizeOp) -> SSAValue:
    """Returns the op's element at the point, in the type that its result is computed in."""
    of, block = element(op.result).compute, op.block_sizes()
    value = body.convert(body.read(op.q), of)
    if op.zero is not None:
        value = body("sub", value, body.convert(_of_block(body, op.zero, block), of))
    return body("mul", value, body.convert(_of_block(body, op.scale, block), of))
