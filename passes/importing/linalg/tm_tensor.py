"""Translates the two ops of torch-mlir's own dialect that most of its models hold beside linalg."""

from xdsl.ir import Operation, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import rank, static_shape
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.combiners import defining
from opfuse.passes.importing.linalg.context import Ops, Scope, Value, option, translates
from opfuse.passes.importing.linalg.reductions import KINDS


@translates("tm_tensor.scan")
def _scan(scope: Scope, op: Operation, x: SSAValue, *inits: Value) -> list[Value | None]:
    block = op.regions[0].block
    name, operands = defining(block.ops.last.operands[0])  # type: ignore[union-attr]
    is_plain = KINDS.get(name) in ("sum", "prod") and set(operands) == set(block.args)
    if not is_plain or not option(op, "inclusive") or op.results[1].first_use:
        raise Unsupported("only an inclusive sum or product is, without its second result")
    return [scope.ops(f"cum{KINDS[name]}", x, axis=option(op, "dimension")), None]


def _mask_for_heads(ops: Ops, mask: SSAValue) -> SSAValue:
    """Returns a mask of [batch, queries, keys] for one head. One that all of the batch shares is not repeated."""
    source, shape = mask, ops.shape(mask)
    if isinstance(source.owner, opf.ReshapeOp) and ops.shape(source.owner.x)[-2:] == shape[-2:]:
        source = source.owner.x
    if isinstance(source.owner, opf.BroadcastOp) and set(static_shape(source.owner.x)[:-2]) <= {1}:
        return ops.shaped(source.owner.x, ops.shape(source.owner.x)[-2:])
    return ops.shaped(mask, [shape[0], 1, *shape[1:]])


@translates("tm_tensor.attention")
def _attention(scope: Scope, op: Operation, *operands: SSAValue) -> SSAValue:
    """Its heads are folded into the batch, and its last operand is the init."""
    ops, (*inputs, init) = scope.ops, operands
    known = {"op_name__", "operandSegmentSizes", "scale"}
    if set(map(rank, operands)) != {3} or not known.issuperset({**op.properties, **op.attributes}):
        raise Unsupported("only operands of rank 3 are, with no attribute but a scale")
    q, k, v = (ops.shaped(each, [*ops.shape(each)[:2], 1, ops.shape(each)[2]]) for each in inputs[:3])
    masks = [_mask_for_heads(ops, each) for each in inputs[3:]]
    return ops.shaped(ops("attention", q, k, v, *masks, scale=option(op, "scale")), ops.shape(init))
