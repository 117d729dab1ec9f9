"""ATen's elementwise ops. torch promotes their operands, and opf does not."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, rank
from opfuse.frontends.torch.nodes import element_for, example
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Operand, Unsupported, for_element
from opfuse.support.elements import F16, F32, F64, I1, Element, Kind

_UNARY = ("neg", "abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "erfc", "sin", "cos", "sigmoid", "relu", "silu")
_BINARY = {"maximum": "max", "minimum": "min", "fmod": "rem", "mul": "mul"}
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}  # torch takes these powers so, which matters at -0 and -inf
_SYMBOLIC = {torch.SymInt: 0, torch.SymFloat: 0.0}  # numbers that promote as they do


def _is_product(x: Operand) -> bool:
    while isinstance(x, SSAValue) and isinstance(x.owner, opf.ViewOp):
        x = x.owner.operands[0]
    return isinstance(x, SSAValue) and isinstance(x.owner, opf.MatmulOp)


def _may_round(x: Operand, of: Element, operands: Sequence[Operand]) -> bool:
    """Whether a 16-bit op may round x, one of its operands. torch keeps a scalar in f32."""
    if isinstance(x, SSAValue):
        may_overflow = of is F16 and rank(x) == 0 and element(x) not in (F16, I1)
        return not may_overflow or any(map(_is_product, operands))  # casts around its scale would hide an attention
    if isinstance(x, Size):
        return False
    with np.errstate(over="ignore"):
        rounded = float(np.array(x).astype(of.dtype))
    return math.isnan(x) or math.isclose(rounded, x, rel_tol=of.tolerance / 4)


def arithmetic(name: str, call: Call, *operands: Operand, result: Element | None = None) -> SSAValue:
    """Computes in the element of the result, or in f32 if a scalar needs that."""
    if any(isinstance(each, complex) for each in operands):
        raise Unsupported("opfuse has no complex numbers")
    ops, result = call.ops, result or call.element
    of = F32 if result.is_half and not all(_may_round(each, result, operands) for each in operands) else result
    return ops.tensor(ops(for_element(name, of), *(ops.tensor(each, of) for each in operands)), result)


def _logical(name: str, call: Call, *operands: Operand) -> SSAValue:
    return call.ops(name, *(call.ops.tensor(each, I1) for each in operands))


def _compare(predicate: str, call: Call, a: Operand, b: Operand) -> SSAValue:
    given = [_SYMBOLIC.get(type(each), each) for each in map_arg(call.node.args, example)]
    of = element_for(torch.result_type(*given))
    if of.kind is Kind.INTEGER and isinstance(b, int) and not -(2 ** (8 * of.size - 1)) <= b < 2 ** (8 * of.size - 1):
        raise Unsupported(f"{b} is not an {of}")
    return call.ops.compare(call.ops.tensor(a, of), predicate, call.ops.tensor(b, of))


for _name, _own in ({name: name for name in _UNARY} | _BINARY).items():
    translates(_name)(partial(arithmetic, _own))
for _name in ("and", "or", "xor", "not"):
    translates(f"bitwise_{_name}")(partial(arithmetic, _name))
    translates(f"logical_{_name}")(partial(_logical, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    translates(_name)(partial(_compare, _name))


def scaled(call: Call, x: Operand, factor: Any) -> Operand:
    if factor == 1:
        return x
    are_numbers = isinstance(x, int | float) and isinstance(factor, int | float)
    return x * factor if are_numbers else arithmetic("mul", call, x, factor)


@translates("add")
def _add(call: Call, a: Operand, b: Operand, alpha: Any = 1) -> SSAValue:
    return arithmetic("add", call, a, scaled(call, b, alpha))


@translates("sub")
def _sub(call: Call, a: Operand, b: Operand, alpha: Any = 1) -> SSAValue:
    return arithmetic("sub", call, a, scaled(call, b, alpha))


def _overshoots(call: Call, remainder: SSAValue, divisor: SSAValue) -> SSAValue:
    """Where truncating a quotient rounded it up."""
    ops = call.ops
    signs_differ = ops("xor", ops.compare(remainder, "lt", 0), ops.compare(divisor, "lt", 0))
    return ops("and", ops.compare(remainder, "ne", 0), signs_differ)


@translates("div", "true_divide")
def _div(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> SSAValue:
    ops = call.ops
    if rounding_mode is None:
        return arithmetic("div", call, a, b)
    if call.element.kind is Kind.FLOAT:
        raise Unsupported("it rounds a quotient of floats")
    a, b = call.promoted(a), call.promoted(b)
    quotient = ops("div", a, b)
    if rounding_mode == "trunc":
        return quotient
    return ops("select", _overshoots(call, ops("rem", a, b), b), ops("sub", quotient, 1), quotient)


translates("floor_divide")(partial(_div, rounding_mode="floor"))


@translates("remainder")
def _remainder(call: Call, a: Operand, b: Operand) -> SSAValue:
    a, b = call.promoted(a), call.promoted(b)
    remainder = call.ops("rem", a, b)
    return call.ops("select", _overshoots(call, remainder, b), call.ops("add", remainder, b), remainder)


@translates("pow")
def _pow(call: Call, base: Operand, exponent: Operand) -> SSAValue:
    if isinstance(exponent, float) and exponent in _ROOTS:
        return arithmetic(_ROOTS[exponent], call, base)
    scalars = [each for each in (base, exponent) if isinstance(each, int | float)]
    if not call.element.is_half or all(float(call.element.dtype.type(each)) == each for each in scalars):
        return arithmetic("pow", call, base, exponent)
    return call.promoted(call.ops("pow", call.ops.tensor(base, F32), call.ops.tensor(exponent, F32)))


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


@translates("isnan")
def _isnan(call: Call, x: SSAValue) -> SSAValue:
    return call.ops.compare(x, "ne", x)


@translates("isinf")
def _isinf(call: Call, x: SSAValue) -> SSAValue:
    return call.ops.compare(call.ops("abs", call.ops.tensor(x, F64)), "eq", math.inf)


@translates("sign")
def _sign(call: Call, x: SSAValue) -> SSAValue:
    return call.ops("sub", *(call.promoted(call.ops.compare(x, side, 0)) for side in ("gt", "lt")))


translates("trunc")(lambda call, x: call.ops.truncated(x))
translates("floor")(lambda call, x: call.ops.rounded(x, -1))
translates("ceil")(lambda call, x: call.ops.rounded(x, 1))
