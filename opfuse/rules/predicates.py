"""The built-in predicates of the rule language. A name that the match left unbound is passed as None."""

import math
from typing import Any

from xdsl.dialects import tensor
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf, values
from opfuse.reference.interpreter import evaluate_alone
from opfuse.rules.vocabulary import predicate
from opfuse.support.elements import Kind


def _bound(*given: SSAValue | list[SSAValue] | None) -> list[SSAValue]:
    listed = [value for item in given for value in (item if isinstance(item, list) else [item])]
    return [value for value in listed if value is not None]


def constant_number(x: SSAValue, depth: int = 4) -> float | None:
    """Returns the value of a splat constant, or None. It folds up to `depth` views and elementwise ops on the way."""
    op = x.owner
    if depth and isinstance(op, opf.ViewOp):
        return constant_number(op.x, depth - 1)
    if not depth or not isinstance(op, opf.ElementwiseOp):
        return values.splat(x)
    numbers = []
    for operand in op.operands:
        if (number := constant_number(operand, depth - 1)) is None:
            return None
        numbers.append(number)
    folded: float = evaluate_alone(op, numbers).item()
    return folded


@predicate
def matched(name: Any) -> bool:
    """Returns whether the alternative that matched binds the name."""
    return name is not None


@predicate
def single_use(*each: SSAValue | None) -> bool:
    """Returns whether each value has exactly one user, not counting `tensor.dim`."""
    for value in _bound(*each):
        if len({use.operation for use in value.uses if not isinstance(use.operation, tensor.DimOp)}) != 1:
            return False
    return True


@predicate
def is_op(x: SSAValue, name: str) -> bool:
    """Returns whether x is defined by an op of that name, such as "add"."""
    return isinstance(x, OpResult) and x.op.name in (name, f"opf.{name}")


@predicate
def rank(x: SSAValue) -> int:
    return values.rank(x)


@predicate
def dim(x: SSAValue, axis: int) -> int | None:
    """Returns a static size, or none if it is dynamic or the axis is out of range."""
    shape = values.static_shape(x)
    return shape[axis] if -len(shape) <= axis < len(shape) else None


@predicate
def element(x: SSAValue) -> str:
    """Returns the name of the element type, such as "f16"."""
    return values.element(x).name


@predicate
def is_float(*each: SSAValue | None) -> bool:
    return all(values.element(value).kind is Kind.FLOAT for value in _bound(*each))


@predicate
def is_integer(*each: SSAValue | None) -> bool:
    return all(values.element(value).kind is Kind.INTEGER for value in _bound(*each))


@predicate
def is_constant(*each: SSAValue | None) -> bool:
    return all(values.constant_array(value) is not None for value in _bound(*each))


@predicate
def is_splat(*each: SSAValue | None) -> bool:
    """Returns whether each value is a constant that repeats one finite number."""
    return all((number := constant_number(value)) is not None and math.isfinite(number) for value in _bound(*each))


@predicate
def value(constant: SSAValue | None, default: float | None = None) -> float | None:
    """Returns the number that a splat constant repeats, or `default` if the name is unbound."""
    return default if constant is None else constant_number(constant)


@predicate
def equals(constant: SSAValue | None, number: float | None) -> bool:
    """Returns whether a splat constant equals `number`: exactly, or nearly if its type cannot represent that."""
    actual = None if constant is None else constant_number(constant)
    if constant is None or actual is None or number is None:
        return False
    of = values.element(constant)
    if actual == number or of.kind is not Kind.FLOAT or not abs(number) < 1e4:
        return actual == number
    return float(of.dtype.type(number)) != number and math.isclose(actual, number, rel_tol=of.tolerance / 4)


@predicate
def same_type(a: SSAValue, b: SSAValue) -> bool:
    return a.type == b.type


@predicate
def same_element(*each: SSAValue | None) -> bool:
    return len({values.element(value) for value in _bound(*each)}) <= 1


@predicate
def same_shape(result: SSAValue, operand: SSAValue) -> bool:
    """Returns whether the operand has the result's shape without broadcasting."""
    wide, narrow = values.static_shape(result), values.static_shape(operand)
    agree = all(None in (a, b) or a == b for a, b in zip(wide, narrow, strict=False))
    return agree and not values.stretches(narrow, wide) and not values.stretches(wide, narrow)


@predicate
def is_last_axis(x: SSAValue, axis: int | list[int]) -> bool:
    """Returns whether `axis`, or the only entry of a list of axes, is the last axis of x."""
    return axis in (-1, rank(x) - 1, [-1], [rank(x) - 1])
