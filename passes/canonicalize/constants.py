"""What canonicalize.rules calls to fold and shrink constants."""

import math

import numpy as np
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import constant_array, element, rank, splat, static_shape, tensor_type
from opfuse.reference.interpreter import evaluate_alone
from opfuse.rules.predicates import is_constant
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

MAX_FOLDED_ELEMENTS = 4096  # a larger constant would bloat the IR


def _folded(out: OpResult) -> np.ndarray | None:
    if not is_constant(*out.op.operands) or None in static_shape(out):
        return None
    if math.prod(size or 0 for size in static_shape(out)) > MAX_FOLDED_ELEMENTS:
        return None
    shapes = Shapes()
    shapes.visit(out.op)
    if shapes.requirements:  # its constant sizes do not fit, which is for the call to report
        return None
    return evaluate_alone(out.op, [constant_array(operand) for operand in out.op.operands])


@predicate
def can_fold(out: OpResult) -> bool:
    """Whether the op has small constant operands, and its type holds the result as well as a kernel would."""
    exact = _folded(out)
    if exact is None:
        return False
    with np.errstate(all="ignore"):
        held = exact.astype(element(out).dtype).astype(exact.dtype)
        return bool(np.allclose(held, exact, rtol=2.0**-23, atol=0, equal_nan=True))


@builder
def folded(rewrite: Rewrite, out: OpResult) -> SSAValue:
    contents = _folded(out)
    assert contents is not None
    return rewrite.constant(contents, out.type)


@predicate
def can_be_scalar(x: SSAValue) -> bool:
    """Whether x is a constant of rank 1 or more that repeats one number."""
    return rank(x) > 0 and splat(x) is not None


@builder
def scalar_of(rewrite: Rewrite, constant: SSAValue) -> SSAValue:
    number = splat(constant)
    assert number is not None
    return rewrite.constant(np.array(number), tensor_type((), element(constant)))
