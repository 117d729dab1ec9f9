"""Expands `unpack` and `dequantize` into the region of a kernel.map."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, rank, splat
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.vocabulary import predicate


@predicate
def is_multiplied(value: SSAValue) -> bool:
    """Whether the value is a factor of a product, directly or through views and elementwise work."""
    waiting, seen = [value], {value}
    while waiting:
        for use in waiting.pop().uses:
            reader = use.operation
            if isinstance(reader, opf.MatmulOp):
                return True
            if isinstance(reader, kernel.GemmOp) and use.index < reader.main_operand_count():
                return True
            if isinstance(reader, opf.ViewOp | opf.ElementwiseOp | opf.DequantizeOp | kernel.MapOp):
                waiting += [result for result in reader.results if result not in seen]
                seen.update(reader.results)
    return False


def unpacked(body: RegionBuilder, op: opf.UnpackOp) -> SSAValue:
    """Returns the op's element at the point."""
    at, axis = body.coordinates(rank(op.x)), op.axis_of(op.x)
    position, at[axis] = body("rem", at[axis], op.fields_per_word), body("div", at[axis], op.fields_per_word)
    fields = {"bits": op.option("bits"), "signed": op.option("signed")}
    return body.make(kernel.FieldOp, [body.load(op.x, at), position], element(op.result), **fields)


def _of_block(body: RegionBuilder, tensor: SSAValue, block: Sequence[int], may_merge: bool) -> SSAValue:
    """Returns the scale or the zero of the point's block."""
    if splat(tensor) is not None or (may_merge and max(block, default=0) <= 1):
        return body.read(tensor)
    pairs = zip(body.coordinates(len(block)), block, strict=True)
    return body.load_broadcast(tensor, [body("div", at, size) if size > 1 else at for at, size in pairs])


def dequantized(body: RegionBuilder, op: opf.DequantizeOp) -> SSAValue:
    """Returns the op's element at the point.

    On the way to a product, the codes are gathered and not read at the point. The map then stays apart from the kernel
    that computes them, so that the product can read them narrow.
    """
    of, block, may_merge = element(op.result), op.block_sizes(), not is_multiplied(op.result)
    value = body.convert(body.read(op.q) if may_merge else body.load(op.q, body.coordinates(rank(op.q))), of)
    if op.zero is not None:
        value = body("sub", value, body.convert(_of_block(body, op.zero, block, may_merge), of))
    return body("mul", value, body.convert(_of_block(body, op.scale, block, may_merge), of))
