"""Removes the reshapes that a front end puts around a batched product, so that users' rules match across them."""

from xdsl.dialects import func
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.canonicalize.canonicalize import Canonicalize
from opfuse.passes.common.base import load_built_in_rules
from opfuse.passes.common.dimensions import remembering_shapes, traced_shapes
from opfuse.passes.gemm.through_reshape import reshape_operand, survive_reshape
from opfuse.rules.driver import RuleSet
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

_MAX_DISTANCE = 6  # how many elementwise ops may stand between a product and its reshape


@predicate
def splits_first_axis(split: SSAValue, flat: SSAValue) -> bool:
    """Whether one value is the other with its first axis split into several."""
    wide, narrow = traced_shapes(split, flat)
    return rank(split) > rank(flat) >= 2 and wide[1 - rank(flat) :] == narrow[1:]


@predicate
def follows_a_product(x: SSAValue) -> bool:
    """Whether x is a product, or is computed from one by a few elementwise ops."""
    level = {x.owner}
    for _ in range(_MAX_DISTANCE):
        if any(isinstance(op, opf.MatmulOp) for op in level):
            return True
        level = {each.owner for op in level if isinstance(op, opf.ElementwiseOp) for each in op.operands}
    return False


@predicate
def has_one_batch(a: SSAValue, b: SSAValue) -> bool:
    """Whether the product is of two matrices, or of two stacks of matrices of which neither is broadcast."""
    is_stack = rank(a) == 3 and (static_shape(a)[0] == 1) == (static_shape(b)[0] == 1)
    return rank(a) == rank(b) and (rank(a) == 2 or is_stack)


@predicate
def operands_survive(y: OpResult, out: SSAValue) -> bool:
    return survive_reshape(y.op.operands, y, out)


@builder
def matmul_into(rewrite: Rewrite, a: SSAValue, b: SSAValue, model: SSAValue) -> SSAValue:
    """Inserts a product with a matrix, whose element type is the model's."""
    shape = (*static_shape(a)[:-1], static_shape(b)[-1])
    return rewrite.op(opf.MatmulOp, a, b, type=tensor_type(shape, element(model)))


@builder
def reshaped_like(rewrite: Rewrite, x: SSAValue, model: SSAValue) -> SSAValue:
    return rewrite.reshape(x, traced_shapes(model)[0], model.type)


@builder
def batched_product(rewrite: Rewrite, out: SSAValue, product: OpResult) -> SSAValue:
    """Inserts a product that gives `out` directly, by splitting the operands' first axis instead."""
    a, b = product.op.operands
    result, left, right = traced_shapes(out, a, b)
    batch = result[: rank(out) - rank(a) + 1]
    b = rewrite.reshape(b, (*batch, *right[1:])) if rank(b) == 3 else b
    batched = opf.MatmulOp.of([rewrite.reshape(a, (*batch, *left[1:])), b], [out.type])
    return rewrite.insert(batched, product.op.location).results[0]


@builder
def after_reshape(rewrite: Rewrite, y: OpResult, out: SSAValue) -> SSAValue:
    """Rewrites `reshape(op(operands...))` as an op on the reshaped operands."""
    (shape,) = traced_shapes(out)
    operands = [reshape_operand(rewrite, each, static_shape(y), shape) for each in y.op.operands]
    moved = y.op.create(operands=operands, result_types=[out.type], properties=y.op.properties)
    return rewrite.insert(moved, y.op.location).results[0]


def unflatten_products(function: func.FuncOp) -> None:
    cleanup = [rule for rule in Canonicalize.rules() if rule.name in ("drop_identity_view", "merge_reshapes")]
    with remembering_shapes():
        RuleSet([*cleanup, *load_built_in_rules(__name__, "unflatten.rules")]).apply(function)
