"""Recognises the ops that quantise a tensor by its extremes, so that they stay together in one reduction."""

from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element
from opfuse.rules.vocabulary import predicate

_MAX_DEPTH = 12  # ops between an extreme and the scale that is computed from it


def _is_extreme(op: object) -> bool:
    return isinstance(op, opf.ReduceOp) and op.option("kind") in ("max", "min")


def _is_scale_of(scale: SSAValue, x: SSAValue, depth: int = _MAX_DEPTH) -> bool:
    """Returns whether the value is computed from an extreme of x."""
    op = scale.owner
    if isinstance(op, opf.ReduceOp) and _is_extreme(op):
        return _source(op.x) is _source(x)
    is_step = depth and isinstance(op, opf.ElementwiseOp | opf.ViewOp)
    return bool(is_step) and any(_is_scale_of(each, x, depth - 1) for each in op.operands)  # type: ignore[union-attr]


def _is_preparation(op: object) -> bool:
    is_widening = isinstance(op, opf.CastOp) and element(op.result).bits > element(op.x).bits
    return is_widening or isinstance(op, opf.ReshapeOp | opf.TABLE_OPS["abs"])


def _source(x: SSAValue) -> SSAValue:
    while isinstance(op := x.owner, Operation) and _is_preparation(op):
        x = op.operands[0]
    return x


def _quantises(op: Operation) -> bool:
    if _is_preparation(op):
        readers = [use.operation for use in op.results[0].uses if use.operation.name != "tensor.dim"]
        return bool(readers) and all(map(_quantises, readers))
    pairs = (op.operands, op.operands[::-1]) if op.name in ("opf.mul", "opf.div") else ()
    return _is_extreme(op) or any(_is_scale_of(scale, x) for x, scale in pairs)


@predicate
def only_quantises(out: OpResult) -> bool:
    """Whether the op only serves to find its operand's extremes, or to scale it by them.

    The reduction reads that operand anyway. In the kernel before, the op would only add a wide copy of it to store.
    """
    return _quantises(out.op)
