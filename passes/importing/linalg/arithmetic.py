"""Translates `arith`, `math`, `affine` and `cf.assert`. They may work on tensors, or on a loop body's scalars."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from xdsl.dialects import arith, builtin
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineConstantExpr, AffineDimExpr, AffineExpr, AffineMap, AffineSymExpr

from opfuse.dialects import opf
from opfuse.dialects.locations import name_of
from opfuse.dialects.sizes import Dim
from opfuse.dialects.values import element, make_constant, rank, splat, tensor_type
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.affine import Affine, fold, larger, smaller
from opfuse.passes.importing.linalg.context import TRANSLATORS, Ops, Scope, Value, element_of_type, option, translates
from opfuse.support.elements import I1, I8, I64, Element, Kind
from opfuse.text.upstream import COMPARISONS

_RENAMED = {
    **{name: name for name in ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "rsqrt", "erf", "erfc")},
    **{name: name for name in ("sin", "cos", "tan", "tanh", "atan2", "floor", "ceil", "trunc")},
    **{f"{name}{suffix}": name for name in ("add", "sub", "mul", "abs") for suffix in "fi"},
    **{"negf": "neg", "divf": "div", "remf": "rem", "divsi": "div", "remsi": "rem", "powf": "pow", "ipowi": "pow"},
    **{"maximumf": "max", "minimumf": "min", "maxsi": "max", "minsi": "min", "roundeven": "round"},
    **{"andi": "and", "ori": "or", "xori": "xor"},
    **{"shli": "shift_left", "shrsi": "shift_right", "shrui": "shift_right_logical"},
}
_ON_I1 = {"addi": "xor", "subi": "xor", "muli": "and", "maxsi": "and", "minsi": "or", "maxui": "or", "minui": "and"}
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_SIGNED_CASTS = ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "index_cast")
_UNSIGNED_CASTS = ("extui", "uitofp", "fptoui", "index_castui")


def is_nan(ops: Ops, x: SSAValue) -> SSAValue:
    return ops.compare(x, "ne", x)


def _ignoring_nan(ops: Ops, name: str, a: SSAValue, b: SSAValue) -> SSAValue:
    """Returns the max or min of two floats, or the other operand if one is NaN."""
    result = ops(name, a, b)
    for x, other in ((a, b), (b, a)):
        if (number := splat(x)) is None or math.isnan(number):
            result = ops("select", is_nan(ops, x), other, result)
    return result


def _copysign(ops: Ops, a: SSAValue, b: SSAValue) -> SSAValue:
    is_negative = ops("or", ops.compare(b, "lt", 0), ops.compare(ops("div", 1, b), "lt", 0))  # the latter for -0
    return ops("select", is_negative, ops("neg", size := ops("abs", a)), size)


def _round_away(ops: Ops, x: SSAValue) -> SSAValue:
    """Rounds to the nearest integer, and a tie away from zero."""
    is_tie = ops.compare(ops("abs", ops("sub", x, ops("trunc", x))), "eq", 0.5)
    return ops("select", is_tie, ops("add", x, ops("sub", x, ops("trunc", x))), ops("round", x))


def _floor_divide(ops: Ops, a: SSAValue, b: SSAValue, towards: int = -1) -> SSAValue:
    """Divides integers, and rounds down, or up if `towards` is 1."""
    rest, quotient = ops("rem", a, b), ops("div", a, b)
    is_short = ops.compare(ops("xor", rest, b), "lt" if towards < 0 else "ge", 0)
    return ops("select", ops("and", ops.compare(rest, "ne", 0), is_short), ops("add", quotient, towards), quotient)


def _unsigned(ops: Ops, x: SSAValue) -> SSAValue:
    """Returns an integer's unsigned value as an i64. That of an i64 is taken to be below 2^63, as an index's is."""
    wide = ops.tensor(x, I64)
    return wide if element(x) in (I1, I64) else ops("and", wide, 2 ** element(x).bits - 1)


def _in_unsigned_order(ops: Ops, x: SSAValue) -> SSAValue:
    return x if element(x) is I1 else ops("xor", x, -(2 ** (element(x).bits - 1)))


def _unsigned_op(name: str) -> Callable[..., SSAValue]:
    if name in ("max", "min"):
        return lambda ops, *pair: _in_unsigned_order(ops, ops(name, *(_in_unsigned_order(ops, x) for x in pair)))
    return lambda ops, a, b: ops.tensor(ops(name, _unsigned(ops, a), _unsigned(ops, b)), element(a))


def _cosine_of_arcsine(ops: Ops, x: SSAValue) -> SSAValue:
    return ops("sqrt", ops("mul", ops("sub", 1, x), ops("add", 1, x)))


def _asinh(ops: Ops, x: SSAValue) -> SSAValue:
    """Returns log(x + sqrt(x^2 + 1)), in a form that neither cancels near 0 nor overflows in the square."""
    size = ops("abs", x)
    inverse = ops("div", 1, size)
    excess = ops("div", size, ops("add", inverse, ops("sqrt", ops("add", ops("mul", inverse, inverse), 1))))
    return _copysign(ops, ops("log1p", ops("add", size, excess)), x)


def _acosh(ops: Ops, x: SSAValue) -> SSAValue:
    above = ops("sub", x, 1)
    return ops("log1p", ops("add", above, ops("mul", ops("sqrt", above), ops("sqrt", ops("add", x, 1)))))


def _hyperbolic(ops: Ops, x: SSAValue, partner: str) -> SSAValue:
    """Returns sinh or cosh of x, as 2 sinh(x/2) cosh(x/2) or 2 sinh(x/2)^2 + 1, which overflow no sooner than those."""
    up, down = (ops("expm1", ops("mul", x, factor)) for factor in (0.5, -0.5))
    twice_sinh = ops("sub", up, down)
    if partner == "cosh":
        return ops("mul", twice_sinh, ops("add", ops("mul", ops("add", up, down), 0.5), 1))
    return ops("add", ops("mul", twice_sinh, ops("mul", twice_sinh, 0.5)), 1)


_COMPOSED: dict[str, Callable[..., SSAValue]] = {
    "select": lambda ops, holds, a, b: ops("select", holds, a, b),
    "maxnumf": lambda ops, a, b: _ignoring_nan(ops, "max", a, b),
    "minnumf": lambda ops, a, b: _ignoring_nan(ops, "min", a, b),
    "floordivsi": _floor_divide,
    "ceildivsi": lambda ops, a, b: _floor_divide(ops, a, b, 1),
    **{f"{name}ui": _unsigned_op(name) for name in ("max", "min", "div", "rem")},
    "fma": lambda ops, a, b, c: ops("add", ops("mul", a, b), c),
    "fpowi": lambda ops, x, power: ops("pow", x, ops.tensor(power, element(x))),
    "exp2": lambda ops, x: ops("pow", 2, x),
    "cbrt": lambda ops, x: _copysign(ops, ops("pow", ops("abs", x), 1 / 3), x),
    "copysign": _copysign,
    "round": _round_away,
    "atan": lambda ops, x: ops("atan2", x, 1),
    "asin": lambda ops, x: ops("atan2", x, _cosine_of_arcsine(ops, x)),
    "acos": lambda ops, x: ops("atan2", _cosine_of_arcsine(ops, x), x),
    "sinh": lambda ops, x: _hyperbolic(ops, x, "cosh"),
    "cosh": lambda ops, x: _hyperbolic(ops, x, "sinh"),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda ops, x: ops("mul", ops("sub", ops("log1p", x), ops("log1p", ops("neg", x))), 0.5),
    "isnan": is_nan,
    "isinf": lambda ops, x: ops.compare(ops("abs", x), "eq", math.inf),
    "isfinite": lambda ops, x: ops.compare(ops("abs", x), "lt", math.inf),
}


def apply(ops: Ops, name: str, *operands: SSAValue) -> SSAValue:
    """Applies an `arith` or `math` op, named without its dialect, whose operands determine its result's type."""
    if name in _ON_I1 and element(operands[0]) is I1:
        return ops(_ON_I1[name], *operands)
    return ops(_RENAMED[name], *operands) if name in _RENAMED else _COMPOSED[name](ops, *operands)


def convert(ops: Ops, x: SSAValue, to: Element, is_unsigned: bool = False) -> SSAValue:
    """Casts as `arith` does. There a signed i1 is 0 or -1, and a cast to i1 keeps the lowest bit."""
    if element(x) is to:
        return x
    if not rank(x) and (number := splat(x)) is not None and element(x).kind is to.kind is Kind.FLOAT:
        return ops.tensor(number, to)  # torch-mlir writes every Python float as an f64
    if element(x).kind is not Kind.FLOAT and is_unsigned:
        x = _unsigned(ops, x) if element(x) is not I1 else x
    elif element(x) is I1:
        x = ops("neg", ops.tensor(x, I8))
    elif element(x).kind is Kind.FLOAT and to.kind is not Kind.FLOAT and (is_unsigned or to is I1):
        x = ops.tensor(x, I64)
    return ops.tensor(ops("and", x, 1) if to is I1 else x, to)


def _compare_floats(ops: Ops, predicate: str, a: SSAValue, b: SSAValue) -> SSAValue:
    """A predicate that begins with o is false for NaN, and one that begins with u is true."""
    if isinstance(a.owner, opf.CastOp) and not rank(b) and (number := splat(b)) is not None:
        narrow = element(a.owner.x)  # torch-mlir widens a tensor to compare it with a Python float
        with np.errstate(over="ignore"):
            is_exact = narrow.kind is Kind.FLOAT and float(narrow.dtype.type(number)) == number
        if is_exact and narrow.bits < element(a).bits:
            a, b = a.owner.x, ops.tensor(number, narrow)
    if predicate in ("ord", "uno", "true", "false"):
        either = ops("or", is_nan(ops, a), is_nan(ops, b))
        if predicate in ("true", "false"):
            return ops("or" if predicate == "true" else "and", either, predicate == "true")
        return either if predicate == "uno" else ops("not", either)
    if predicate == "one":
        return ops("or", ops.compare(a, "lt", b), ops.compare(a, "gt", b))
    if predicate[0] == "o" or predicate == "une":
        return ops.compare(a, predicate[1:], b)
    return ops("not", _compare_floats(ops, f"o{_OPPOSITE[predicate[1:]]}", a, b))


def _compare_integers(ops: Ops, predicate: str, a: SSAValue, b: SSAValue) -> SSAValue:
    if element(a) is I1 and predicate in ("eq", "ne") and not rank(b) and (truth := splat(b)) is not None:
        return a if (predicate == "eq") == truth else ops("not", a)
    if predicate[0] == "u":
        a, b = _in_unsigned_order(ops, a), _in_unsigned_order(ops, b)
    elif predicate[0] == "s" and element(a) is I1:
        a, b = b, a
    return ops.compare(a, predicate[-2:], b)


def comparison(value: SSAValue) -> tuple[str, Sequence[SSAValue]]:
    """Returns the predicate and the operands of the comparison that defines a value, or "" and none."""
    if isinstance(value, OpResult) and (choices := COMPARISONS.get(name_of(value.op))):
        return choices[option(value.op, "predicate")], value.op.operands
    return "", ()


def _simplified_select(scope: Scope, op: Operation, a: Value, b: Value) -> Value | None:
    """Recognises the selects that torch-mlir writes for a clamped size, and for a dynamic broadcast."""
    predicate, operands = comparison(op.operands[0])
    if not predicate:
        return None
    left, right = (scope.values[each] for each in operands)
    if not all(isinstance(each, Affine) for each in (left, right, a, b)):
        return None
    assert isinstance(left, Affine) and isinstance(a, Affine) and isinstance(b, Affine)
    if predicate == "eq" and (right, a) == (Affine(1), Affine(0)) and not left.steps:
        for loop, extent in enumerate(scope.extents):  # where the extent is 1, the index is 0 anyway
            if b == Affine(0, {loop: 1}) and scope.equal.hold(left.offset, extent):
                return b
    if predicate[0] == "s" and not (a.steps or b.steps) and (a, b) in ((left, right), (right, left)):
        takes_larger = (predicate[1] == "g") == (a == left)
        return Affine((larger if takes_larger else smaller)(a.offset, b.offset))
    return None


def _rounded_quotient(scope: Scope, value: SSAValue) -> Affine | None:
    """Recognises `ceil(float(size) / step)`, which is how torch-mlir finds the length of an arange."""

    def operands_of(each: SSAValue, name: str) -> Sequence[SSAValue]:
        return each.op.operands if isinstance(each, OpResult) and name_of(each.op) == name else ()

    for quotient in operands_of(value, "math.ceil"):
        dividend, divisor = operands_of(quotient, "arith.divf") or (quotient, None)
        step = 1 if divisor is None else splat(scope.tensor_for(divisor))
        for size in (scope.values[each] for each in operands_of(dividend, "arith.sitofp")):
            if isinstance(size, Affine) and step and step == int(step):
                return fold("ceildivsi", [size, Affine(int(step))], False)
    return None


def _arithmetic(scope: Scope, op: Operation, *operands: Value) -> Value:
    name, to = name_of(op).partition(".")[2], element_of_type(op.result_types[0])
    predicate, of = comparison(op.results[0])[0], element_of_type(op.operand_types[-1])
    if option(op, "roundingmode"):
        raise Unsupported("it does not round to nearest")
    if name == "select" and (simplified := _simplified_select(scope, op, *operands[1:])) is not None:
        return simplified
    if name == "fptosi" and to is I64 and (length := _rounded_quotient(scope, op.operands[0])):
        return length
    symbolic = [each for each in operands if isinstance(each, Affine)]
    is_symbolic = len(symbolic) == len(operands) and to in (of, I1)
    if is_symbolic and (folded := fold(name, symbolic, of is I1, predicate)) and (to is of or predicate):
        return folded
    tensors = list(map(scope.tensor_for, op.operands))
    if predicate:
        return (_compare_floats if name == "cmpf" else _compare_integers)(scope.ops, predicate, *tensors)
    if name in (*_SIGNED_CASTS, *_UNSIGNED_CASTS):
        (x,) = tensors
        return convert(scope.ops, x, to, name in _UNSIGNED_CASTS)
    return apply(scope.ops, name, *tensors)


for _name in (*_RENAMED, *_COMPOSED, *_SIGNED_CASTS, *_UNSIGNED_CASTS, "cmpf", "cmpi"):
    TRANSLATORS[f"arith.{_name}"] = TRANSLATORS[f"math.{_name}"] = _arithmetic


def constant(scope: Scope, value: object) -> Value:
    if isinstance(value, builtin.IntegerAttr) and (of := element_of_type(value.type)) in (I1, I64):
        return Affine(int(value.value.data != 0) if of is I1 else value.value.data)
    if isinstance(value, builtin.IntegerAttr | builtin.FloatAttr):
        of = element_of_type(value.type)
        return scope.ops.constant(np.array(value.value.data), tensor_type((), of))
    if not isinstance(value, builtin.DenseIntOrFPElementsAttr):
        raise Unsupported("its value is not in the file; export the weights as constants or as arguments")
    if isinstance(value.get_element_type(), builtin.IndexType):
        contents = np.reshape(value.get_values(), value.get_shape())
        return scope.ops.insert(make_constant(contents, tensor_type(value.get_shape(), I64))).result
    element_of_type(value.type)
    return scope.ops.insert(arith.ConstantOp(value)).result


@translates("arith.constant")
def _constant(scope: Scope, op: Operation) -> Value:
    return constant(scope, op.get_attr_or_prop("value"))


@translates("cf.assert")
def _assert(scope: Scope, op: Operation, holds: Value) -> list[Value]:
    """An assertion that two of the arguments' sizes are equal is kept, as `opf.dims`. Any other is dropped."""
    predicate, operands = comparison(op.operands[0])
    sizes: list[Dim] = [each.offset for each in map(scope.values.get, operands) if isinstance(each, Affine)]
    if predicate == "eq" and len(sizes) == 2:
        scope.equal.add(*sizes)
    return []


def _integer_op(scope: Scope, name: str, a: Value, b: Value) -> Value:
    folded = fold(name, [a, b], False) if isinstance(a, Affine) and isinstance(b, Affine) else None
    return folded or apply(scope.ops, name, scope.tensor(a, I64), scope.tensor(b, I64))


def evaluate_map(scope: Scope, map: AffineMap, operands: Sequence[Value]) -> list[Value]:
    """Returns the results of an affine map, given its dimensions and then its symbols."""

    def evaluate(expression: AffineExpr) -> Value:
        if isinstance(expression, AffineConstantExpr):
            return Affine(expression.value)
        if isinstance(expression, AffineDimExpr | AffineSymExpr):
            return operands[expression.position + map.num_dims * isinstance(expression, AffineSymExpr)]
        assert isinstance(expression, AffineBinaryOpExpr)
        a, b, kind = evaluate(expression.lhs), evaluate(expression.rhs), expression.kind.name.lower()
        if kind == "mod":
            return _integer_op(scope, "subi", a, _integer_op(scope, "muli", _integer_op(scope, "floordivsi", a, b), b))
        return _integer_op(scope, f"{kind}{'si' if 'div' in kind else 'i'}", a, b)

    return [evaluate(each) for each in map.results]


@translates("affine.apply", "affine.min", "affine.max")
def _affine(scope: Scope, op: Operation, *operands: Value) -> Value:
    results = evaluate_map(scope, option(op, "map").data, operands)
    return reduce(lambda a, b: _integer_op(scope, f"{name_of(op)[-3:]}si", a, b), results)
