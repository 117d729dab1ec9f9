"""Translates ATen's elementwise ops, with the type promotion that torch does and `opf` does not."""

import math
import sys
from functools import partial

import numpy as np
import torch
from torch.fx.node import map_arg
from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, rank
from opfuse.frontends.torch.nodes import element_for, example
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Operand, Unsupported, for_element
from opfuse.support.elements import F32, I1, Element, Kind

_SAME_NAMES = (
    *("neg", "abs", "mul", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "tan", "atan2", "tanh", "erf", "erfc", "sigmoid", "relu", "silu"),
)
_OPF_NAMES = {
    "maximum": "max",
    "minimum": "min",
    "fmod": "rem",
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "shift_left"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "shift_right"),
}
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}  # torch computes these powers as roots, which differ from pow at -0 and -inf
_PROMOTES_LIKE = {torch.SymInt: 0, torch.SymFloat: 0.0}  # Python numbers with the same type promotion


def _keeps_f32(name: str, position: int, call: Call) -> bool:
    """Returns whether torch's 16-bit kernel for an op reads a scalar operand as f32, rather than rounding it first."""
    if call.result.is_cuda:
        return name in ("add", "sub", "mul", "div")
    return name in ("mul", "div") and position == 1


def _is_inexact_scalar(x: Operand, of: Element) -> bool:
    """Returns whether x is a number, a size or a tensor of rank 0 that a cast to `of` might round."""
    if isinstance(x, SSAValue):
        return rank(x) == 0 and element(x) not in (of, I1)
    if isinstance(x, Size):
        return True
    with np.errstate(over="ignore"):
        return not math.isnan(x) and float(np.array(float(x)).astype(of.dtype)) != x


def _promote(name: str, call: Call, operands: tuple[Operand, ...], of: Element) -> list[SSAValue]:
    """Returns the operands as tensors of the type `of`, or all in f32 if torch keeps a scalar among them in f32."""
    if any(isinstance(each, complex) for each in operands):
        raise Unsupported("opfuse has no complex numbers")
    ops = call.ops
    kept = [
        of.is_storage_only and _keeps_f32(name, position, call) and _is_inexact_scalar(each, of)
        for position, each in enumerate(operands)
    ]
    if not any(kept):
        return [ops.tensor(each, of) for each in operands]
    return [ops.tensor(each if keep else ops.tensor(each, of), F32) for each, keep in zip(operands, kept, strict=True)]


def arithmetic(name: str, call: Call, *operands: Operand, result: Element | None = None) -> SSAValue:
    """Returns the `opf` op of that name on the promoted operands. `result` defaults to the call's element type."""
    result = result or call.element
    return call.ops.tensor(call.ops(for_element(name, result), *_promote(name, call, operands, result)), result)


def _compare(predicate: str, call: Call, a: Operand, b: Operand) -> SSAValue:
    given = [_PROMOTES_LIKE.get(type(each), each) for each in map_arg(call.node.args, example)]
    of = element_for(torch.result_type(*given))
    if of.kind is Kind.INTEGER and isinstance(b, int) and not of.can_hold(b):
        raise Unsupported(f"{b} is out of the range of {of}")
    return call.ops.compare(call.ops.tensor(a, of), predicate, call.ops.tensor(b, of))


for _name in (*_SAME_NAMES, *_OPF_NAMES):
    translates(_name)(partial(arithmetic, _OPF_NAMES.get(_name, _name)))
for _name in ("and", "or", "xor", "not"):
    translates(f"bitwise_{_name}")(partial(arithmetic, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    translates(_name)(partial(_compare, _name))


def scaled(call: Call, x: SSAValue, factor: Operand) -> SSAValue:
    """Returns `x * factor` in x's element type."""
    return x if factor == 1 else arithmetic("mul", call, x, factor, result=element(x))


def _add_or_sub(name: str, call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> SSAValue:
    """Returns `a + alpha * b` or `a - alpha * b`. As in torch, the product is not rounded to 16 bits."""
    if alpha == 1:
        return arithmetic(name, call, a, b)
    ops, of = call.ops, call.opmath_element
    a, b, alpha = (ops.tensor(each, of) for each in _promote(name, call, (a, b, alpha), call.element))
    return call.promoted(ops(for_element(name, of), a, scaled(call, b, alpha)))


translates("add")(partial(_add_or_sub, "add"))
translates("sub")(partial(_add_or_sub, "sub"))


def _was_rounded_up(call: Call, remainder: SSAValue, divisor: SSAValue) -> SSAValue:
    """Returns a mask of the elements where truncating division gave one more than floor division."""
    ops = call.ops
    signs_differ = ops("xor", ops.compare(remainder, "lt", 0), ops.compare(divisor, "lt", 0))
    return ops("and", ops.compare(remainder, "ne", 0), signs_differ)


def _floor_divide_floats(call: Call, a: SSAValue, b: SSAValue) -> SSAValue:
    """Returns Python's `a // b`. It is not `floor(a / b)`, because that quotient may round up to an integer."""
    ops = call.ops
    remainder = ops("rem", a, b)
    is_fraction = ops.compare(a, "eq", remainder)
    multiple = ops("select", ops("or", is_fraction, ops.compare(b, "eq", 0)), a, ops("sub", a, remainder))
    near = ops("div", multiple, b)  # an integer, apart from rounding errors, or else a fraction
    near = ops("select", is_fraction, ops("mul", near, 0), near)  # 0 takes the quotient's sign
    near = ops("select", _was_rounded_up(call, remainder, b), ops("sub", near, 1), near)
    floor = ops("floor", near)
    return ops("select", ops.compare(ops("sub", near, floor), "gt", 0.5), ops("add", floor, 1), floor)


def _floor_divide_halves(call: Call, a: SSAValue, b: SSAValue) -> SSAValue:
    """Returns the same for 16-bit numbers. Where their f32 quotient rounds up to an integer, 16 bits cannot tell."""
    ops = call.ops
    quotient = ops("div", a, b)
    underflows = ops("and", ops.compare(quotient, "eq", 0), _was_rounded_up(call, a, b))
    is_undefined = ops("and", ops.compare(ops("abs", a), "eq", math.inf), ops.compare(b, "ne", 0))
    return ops("select", is_undefined, math.nan, ops("select", underflows, -1, ops("floor", quotient)))


@translates("div", "true_divide")
def divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> SSAValue:
    ops = call.ops
    if rounding_mode is None:
        return arithmetic("div", call, a, b)
    if call.element.kind is Kind.FLOAT:
        has_scalar = not isinstance(b, SSAValue) or rank(b) == 0
        if rounding_mode == "trunc" and not has_scalar:  # torch rounds this quotient to 16 bits before it truncates
            return ops("trunc", ops("div", call.promoted(a), call.promoted(b)))
        b = b if has_scalar else call.promoted(b)
        a, b = (ops.tensor(each, call.opmath_element) for each in (call.promoted(a), b))
        floor = _floor_divide_halves if call.element.is_storage_only and not has_scalar else _floor_divide_floats
        return call.promoted(ops("trunc", ops("div", a, b)) if rounding_mode == "trunc" else floor(call, a, b))
    a, b = call.promoted(a), call.promoted(b)
    quotient = ops("div", a, b)
    if rounding_mode == "trunc":
        return quotient
    return ops("select", _was_rounded_up(call, ops("rem", a, b), b), ops("sub", quotient, 1), quotient)


translates("floor_divide")(partial(divide, rounding_mode="floor"))


@translates("remainder")
def _remainder(call: Call, a: Operand, b: Operand) -> SSAValue:
    is_whole = call.element.kind is Kind.INTEGER
    if is_whole and isinstance(b, int) and b > 0 and b.bit_count() == 1 and call.element.can_hold(b):
        return call.ops("and", call.promoted(a), b - 1)
    a, b = call.promoted(a), call.promoted(b)
    remainder = call.ops("rem", a, b)
    return call.ops("select", _was_rounded_up(call, remainder, b), call.ops("add", remainder, b), remainder)


@translates("pow")
def _pow(call: Call, base: Operand, exponent: Operand) -> SSAValue:
    if isinstance(exponent, float) and exponent in _ROOTS:
        return arithmetic(_ROOTS[exponent], call, base)
    return arithmetic("pow", call, base, exponent)


@translates("logical_not")
def _logical_not(call: Call, x: SSAValue) -> SSAValue:
    return call.ops("not", call.promoted(x))


@translates("reciprocal")
def _reciprocal(call: Call, x: SSAValue) -> SSAValue:
    return arithmetic("div", call, 1, x)


@translates("gelu")
def _gelu(call: Call, x: SSAValue, approximate: str = "none") -> SSAValue:
    return call.ops("gelu", x, approximate=None if approximate == "none" else approximate)


@translates("where.self")
def _where(call: Call, condition: SSAValue, a: Operand, b: Operand) -> SSAValue:
    return call.ops("select", call.ops.tensor(condition, I1), call.promoted(a), call.promoted(b))


@translates("clamp")
def _clamp(call: Call, x: SSAValue, min: Operand | None = None, max: Operand | None = None) -> SSAValue:
    x = x if min is None else arithmetic("max", call, x, min)
    return x if max is None else arithmetic("min", call, x, max)


def _ignoring_nan(name: str, call: Call, a: SSAValue, b: SSAValue) -> SSAValue:
    ops, a, b = call.ops, call.promoted(a), call.promoted(b)
    return ops("select", _isnan(call, a), b, ops("select", _isnan(call, b), a, ops(name, a, b)))


translates("fmax")(partial(_ignoring_nan, "max"))
translates("fmin")(partial(_ignoring_nan, "min"))
translates("exp2")(lambda call, x: arithmetic("pow", call, 2, x))


@translates("isnan")
def _isnan(call: Call, x: SSAValue) -> SSAValue:
    return call.ops.compare(x, "ne", x)


@translates("isinf")
def _isinf(call: Call, x: SSAValue) -> SSAValue:
    if element(x).kind is not Kind.FLOAT:
        return call.ops.filled(call.shape, False, I1)
    return call.ops.compare(call.ops("abs", x), "eq", math.inf)


@translates("sign")
def _sign(call: Call, x: SSAValue) -> SSAValue:
    return call.ops("sub", *(call.promoted(call.ops.compare(x, side, 0)) for side in ("gt", "lt")))


def _to_whole(name: str, call: Call, x: SSAValue) -> SSAValue:
    return call.ops(name, x) if element(x).kind is Kind.FLOAT else x


for _name in ("floor", "ceil", "trunc", "round"):
    translates(f"{_name}.default")(partial(_to_whole, _name))


@translates("round.decimals")
def _round_to_decimals(call: Call, x: SSAValue, decimals: int) -> SSAValue:
    """Scales, rounds and scales back, as torch does. Its CPU kernel works in f32, and its GPU kernel in x's type."""
    if element(x).kind is not Kind.FLOAT:
        return x
    ops, x = call.ops, x if call.result.is_cuda else call.ops.tensor(x, call.opmath_element)
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    power = 10.0 ** abs(decimals) if abs(decimals) <= sys.float_info.max_10_exp else math.inf
    return call.promoted(ops(back, ops("round", ops(there, x, power)), power))
