"""What canonicalize.rules calls to fold and shrink constants."""

import math

import numpy as np
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import constant_array, element, is_tensor, rank, splat, static_shape, tensor_type
from opfuse.reference.interpreter import evaluate_alone
from opfuse.rules.predicates import is_constant
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import Kind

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


def evaluated(x: SSAValue, depth: int = 12) -> np.ndarray | None:
    """Returns the contents of a small tensor that is computed from constants and `iota` alone."""
    op, shape = x.owner, static_shape(x)
    if not is_tensor(x) or None in shape or math.prod(size or 0 for size in shape) > MAX_FOLDED_ELEMENTS or not depth:
        return None
    if not isinstance(op, opf.ElementwiseOp | opf.ViewOp | opf.ConcatOp | opf.IotaOp):
        return constant_array(x)
    operands = []
    for operand in op.operands:
        if (contents := evaluated(operand, depth - 1)) is None:
            return None
        operands.append(contents)
    with np.errstate(all="ignore"):
        return element(x).stored(evaluate_alone(op, operands))


@predicate
def is_formula(table: SSAValue) -> bool:
    return evaluated(table) is not None


@builder
def tabulated(rewrite: Rewrite, table: SSAValue) -> SSAValue:
    contents = evaluated(table)
    assert contents is not None
    return rewrite.constant(contents, table.type)


@predicate
def is_truncated_again(positions: OpResult) -> bool:
    """Whether these floats are a small table, from which constants alone lead to a cast to integers."""
    derived: list[SSAValue] = [positions]
    for value in derived:
        for op in (use.operation for use in value.uses):
            is_derived = all(each in derived or is_constant(each) for each in op.operands)
            if is_derived and isinstance(op, opf.CastOp) and element(op.result).kind is Kind.INTEGER:
                return evaluated(positions) is not None
            if is_derived and isinstance(op, opf.ElementwiseOp | opf.ViewOp) and op.result not in derived:
                derived += [op.result] if element(op.result).kind is Kind.FLOAT else []
    return False


@predicate
def can_be_scalar(x: SSAValue) -> bool:
    """Whether x is a constant of rank 1 or more that repeats one number."""
    return rank(x) > 0 and splat(x) is not None


@builder
def scalar_of(rewrite: Rewrite, constant: SSAValue) -> SSAValue:
    number = splat(constant)
    assert number is not None
    return rewrite.constant(np.array(number), tensor_type((), element(constant)))
