"""The predicates and builders of raise_layers.rules."""

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.rules.predicates import dim, equals, is_float
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@predicate
def same_axis(x: SSAValue, one: int, other: int) -> bool:
    return rank(x) > 0 and one % rank(x) == other % rank(x)


@predicate
def begins_with(perm: list[int], others: list[int]) -> bool:
    return [axis % len(perm) for axis in perm[: len(others)]] == [axis % len(others) for axis in others]


@predicate
def is_mean_of(x: SSAValue, divisor: SSAValue | None, factor: SSAValue | None) -> bool:
    """Whether a row's sum, over `divisor` or times `factor`, is its mean, computed in x's type or a wider float."""
    length, scale = dim(x, -1), divisor or factor
    if not length or scale is None or not is_float(x, scale):
        return False
    if element(scale) is not element(x) and element(scale).bits <= element(x).bits:
        return False
    return equals(divisor, length) or equals(factor, 1 / length)


@predicate
def is_row_for(x: SSAValue, parameter: SSAValue) -> bool:
    """Whether the parameter has one element for each of a row of x."""
    return rank(x) > 0 and static_shape(parameter) == static_shape(x)[-1:]


@builder
def row_of(rewrite: Rewrite, x: SSAValue, number: float) -> SSAValue:
    return rewrite.constant(number, tensor_type(static_shape(x)[-1:], element(x)))


@builder
def norm_like(rewrite: Rewrite, normed: OpResult, *operands: SSAValue | None) -> SSAValue:
    """The same kind of norm, with the same epsilon, on other operands."""
    assert isinstance(normed.op, opf.NormOp)
    given = [operand for operand in operands if operand is not None]
    return rewrite.op(type(normed.op), *given, **normed.op.properties)
