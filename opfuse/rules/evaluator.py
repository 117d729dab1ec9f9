"""Evaluates a rule's `where` conditions, and builds the ops of its `emit` clause."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, cast

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects import opf
from opfuse.dialects.base import Op, signature
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, is_tensor, rank, static_shape, tensor_type
from opfuse.rules import predicates, unknown
from opfuse.rules.checker import emits_its_root
from opfuse.rules.matcher import Bindings
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.syntax import Call, Items, Literal, Name, Operator, Rest, Rule, Term
from opfuse.rules.unknown import Unknown
from opfuse.rules.vocabulary import find_function, find_op
from opfuse.support.elements import Element
from opfuse.support.errors import OpfuseError

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a / b if b else None,
}


def emit(rule: Rule, bindings: Bindings, rewrite: Rewrite) -> list[SSAValue]:
    """Builds and returns the replacements for the root's results. Raises VerifyException if they are not valid."""
    bindings = dict(bindings)
    for step in rule.definitions:
        bindings[step.name] = evaluate(step.term, bindings, rewrite)
    wanted, term = rewrite.root.result_types, rule.emitted
    if isinstance(term, Call) and (op_class := find_op(term.name)):
        results = signature(op_class).results
        types = wanted if results.least <= len(wanted) <= results.most else None
        op = _build_op(op_class, term, bindings, rewrite, types)
        _check_broadcast(op, rewrite.root)
        made: Any = op.results
    else:
        made = evaluate(term, bindings, rewrite)
    if isinstance(made, int | float):
        made = _splat_like_root(made, rewrite)
    values = [made] if isinstance(made, SSAValue) else made
    if not isinstance(values, Sequence) or not values or not all(isinstance(value, SSAValue) for value in values):
        raise OpfuseError(f"expected the rule to emit a value, got {made!r}", term.place)
    read = [operand for op in rewrite.inserted for operand in op.operands]
    if any(value.owner is rewrite.root for value in (*values, *read)):
        raise emits_its_root(rule.steps[-1].name, term)
    for value, type in zip(values, wanted, strict=False):
        if value.type != type:
            raise VerifyException(f"the replacement has type {value.type}, but the result has {type}")
    if any(result.first_use for result in rewrite.root.results[len(values) :]):
        raise VerifyException("the second result is used, but has no replacement")
    return list(values[: len(wanted)])


def _check_broadcast(op: Op, root: Operation) -> None:
    """Raises if the op has size 1 where the root has a `?`. Equal types can hide such a dropped broadcast."""
    if None in static_shape(root.results[0]) and isinstance(root, Op):
        new, old = op.result_shapes(Shapes())[0], root.result_shapes(Shapes())[0]
        for axis, (size, wanted, stated) in enumerate(zip(new, old, static_shape(root.results[0]), strict=False)):
            if stated is None and size == 1 and Size.of(wanted).constant != 1:
                raise VerifyException(f"the replacement has size 1 along axis {axis}, where the result is broadcast")


def _splat_like_root(number: float, rewrite: Rewrite) -> SSAValue:
    root = rewrite.root.results[0]
    if None in static_shape(root):
        return rewrite.broadcast(_constant(number, element(root), rewrite), rewrite.result_shape(), root.type)
    return rewrite.constant(_representable(number, element(root)), root.type)


_BOUND = (Name, Rest)


def evaluate(term: Term, bindings: Bindings, rewrite: Rewrite | None = None) -> Any:
    """Returns the term's value, or None if that is unbound or unknown. Ops and builders need the `rewrite`."""
    return unknown.known(_evaluate(term, bindings, rewrite))


def _evaluate(term: Term, bindings: Bindings, rewrite: Rewrite | None = None) -> Any:
    """Like `evaluate`, but keeps each `Unknown`, for the operators around the term."""
    if isinstance(term, _BOUND):
        return bindings.get(term.name)
    if isinstance(term, Literal):
        return term.value
    if isinstance(term, Items):
        return _evaluate_list(term.parts, bindings, rewrite)
    if isinstance(term, Operator):
        return _operate(term, bindings)
    assert isinstance(term, Call)
    if rewrite is not None and (op_class := find_op(term.name)):
        return _build_op(op_class, term, bindings, rewrite, None).results[0]
    arguments = _evaluate_list(term.arguments, bindings, rewrite)
    keywords = {name: _evaluate(value, bindings, rewrite) for name, value in term.keywords.items()}
    function, is_builder = find_function(term, rewrite is not None)
    assert function is not None
    try:
        if three_valued := _THREE_VALUED.get(function):
            return three_valued(*arguments, **keywords)
        arguments, keywords = unknown.known(arguments), {name: unknown.known(each) for name, each in keywords.items()}
        return function(rewrite, *arguments, **keywords) if is_builder else function(*arguments, **keywords)
    except (VerifyException, OpfuseError):
        raise
    except Exception as error:  # from a user's function, or from an argument of the wrong type
        raise OpfuseError(f"'{term.name}' raised {type(error).__name__}: {error}", term.place) from error


def _dim(x: SSAValue, axis: int) -> int | Unknown | None:
    size = predicates.dim(x, axis)
    return unknown.dynamic_size(x, axis) if size is None and -rank(x) <= axis < rank(x) else size


def _value(constant: SSAValue | None, default: float | None = None) -> float | Unknown | None:
    number = predicates.value(constant, default)
    return Unknown() if number is None and constant is not None else number


def _equals(constant: SSAValue | None, number: float | Unknown | None) -> bool | Unknown:
    return Unknown() if isinstance(number, Unknown) else predicates.equals(constant, number)


# Versions of the predicates whose result can be unknown. From Python, the originals return None or False instead.
_THREE_VALUED: dict[object, Callable[..., Any]] = {
    predicates.dim: _dim,
    predicates.value: _value,
    predicates.equals: _equals,
}


def _evaluate_list(terms: Sequence[Term], bindings: Bindings, rewrite: Rewrite | None) -> list[Any]:
    values: list[Any] = []
    for term in terms:
        value = _evaluate(term, bindings, rewrite)
        if not isinstance(term, Rest):
            values.append(value)
        elif isinstance(value, list | None):
            values += value or []
        else:
            raise OpfuseError(f"expected '{term.name}...' to stand for operands or a list", term.place)
    return values


def _operate(term: Operator, bindings: Bindings) -> Any:
    """Applies an operator. The logic has three values: the negation of an unknown is unknown too."""
    left = _evaluate(term.parts[0], bindings)
    if term.symbol == "not":
        return _negate(left)
    if term.symbol in ("and", "or") and bool(left) == (term.symbol == "or"):
        return left
    right = _evaluate(term.parts[1], bindings)
    if term.symbol in ("and", "or"):
        return left if isinstance(left, Unknown) and not right else right
    if term.symbol in ("==", "!="):
        equal = _are_equal(left, right, term)
        return equal if term.symbol == "==" else _negate(equal)
    if isinstance(left, Unknown) or isinstance(right, Unknown):
        if term.symbol in _COMPARISONS:
            return unknown.compare(_COMPARISONS[term.symbol], left, right)
        return unknown.combine(_ARITHMETIC[term.symbol], left, right)
    if left is None or right is None:
        return None
    with suppress(TypeError):
        if term.symbol in _COMPARISONS:
            return _COMPARISONS[term.symbol](left, right)
        if term.symbol != "*" or (isinstance(left, Real) and isinstance(right, Real)):  # not Python's repetition
            result = _ARITHMETIC[term.symbol](left, right)
            return float(result) if isinstance(result, int) and result.bit_length() > 64 else result
    message = f"'{term.symbol}' takes numbers: value(c) is a constant's, and ops such as add(a, b) take tensors"
    raise OpfuseError(message, term.place)


def _negate(truth: object) -> bool | Unknown:
    return Unknown() if isinstance(truth, Unknown) else not truth


def _are_equal(left: Any, right: Any, comparison: Term) -> bool | Unknown:
    if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        items = [_are_equal(a, b, comparison) for a, b in zip(left, right, strict=True)]
        return False if False in items else all(items) or Unknown()
    unknowns = [each for each in (left, right) if isinstance(each, Unknown)]
    if not unknowns:
        return bool(left == right)
    if left is None or right is None:  # a written `none` asks whether the other side is unknown
        return any(isinstance(each, Literal) and each.value is None for each in comparison.walk()) or Unknown()
    if len(unknowns) == 1 and not unknowns[0].tensors:  # `value(x) == 0` asks whether x is that constant
        return False
    return unknown.compare(operator.eq, left, right)


def _representable(number: float, of: Element) -> float:
    if not of.can_hold(number):
        raise VerifyException(f"{of} cannot represent {number}")
    return number


def _constant(number: float, of: Element, rewrite: Rewrite) -> SSAValue:
    return rewrite.constant(_representable(number, of), tensor_type((), of))


def _build_op(
    op_class: type[Op], call: Call, bindings: Bindings, rewrite: Rewrite, types: Sequence[Attribute] | None
) -> Op:
    given = [each for each in unknown.known(_evaluate_list(call.arguments, bindings, rewrite)) if each is not None]
    if not all(isinstance(operand, SSAValue | int | float) for operand in given):
        raise OpfuseError(f"expected the operands of '{call.name}' to be values or numbers", call.place)
    # A number gets the element type of the first tensor operand, not counting a select's condition.
    skipped = issubclass(op_class, opf.TableOp) and op_class.ROW.condition
    tensors = [value for value in given[skipped:] if isinstance(value, SSAValue) and is_tensor(value)]
    of = element([*tensors, rewrite.root.results[0]][0])
    operands = [value if isinstance(value, SSAValue) else _constant(value, of, rewrite) for value in given]

    attributes = _attributes(call, bindings)
    try:
        if "like" in call.keywords:
            signature(op_class).operands.check(operands, "operand")
            types = [_type_like(evaluate(call.keywords["like"], bindings), op_class, operands, call)]
        elif types is None and op_class in (opf.CastOp, opf.ReshapeOp, opf.BroadcastOp, opf.IotaOp):
            raise OpfuseError(f"cannot tell the result type of '{call.name}': add like = <a value>", call.place)
        op = rewrite.insert(op_class.of(operands, types, **attributes))
        op.check()
    except VerifyException as error:
        raise VerifyException(f"'{op_class.name}' {error}") from None
    return op


def _attributes(call: Call, bindings: Bindings) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)

    attributes: dict[str, Any] = {}
    if (rest := call.other_attributes) is not None:
        if not isinstance(others := evaluate(rest, bindings), dict | None):
            raise OpfuseError(f"expected '{rest.name}...' to stand for attributes", rest.place)
        attributes |= others or {}
    for name, term in call.attributes.items():
        attributes[name] = value = evaluate(term, bindings)
        if value is not None and not is_plain(value):
            hint = "; value(c) is a constant's number" if isinstance(value, SSAValue) else ""
            raise OpfuseError(f"expected '{name}' to be a number, a string, a flag or a list of them{hint}", term.place)
    return attributes


def _type_like(model: object, op_class: type[Op], operands: Sequence[SSAValue], call: Call) -> Attribute:
    """Returns the result type for `like = model`: its element type for a cast, its shape for a view, else its type."""
    if not isinstance(model, SSAValue):
        raise OpfuseError("expected 'like' to be a matched value", call.place)
    if op_class is opf.CastOp:
        return tensor_type(static_shape(operands[0]), element(model))
    if issubclass(op_class, opf.ViewOp):
        return tensor_type(static_shape(model), element(operands[0]))
    return cast(Attribute, model.type)
