"""The elementwise ops. One row of `TABLE` defines an op, its NumPy reference and its device code.

They take tensors, which broadcast, or scalars inside a kernel's region.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import PureOp, common_element, expect_element
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_index, is_tensor
from opfuse.support.elements import I1, Array, Element, Kind

ANY, BITS, FLOAT, INTEGER, NUMBER = Kind.ANY, Kind.BITS, Kind.FLOAT, Kind.INTEGER, Kind.NUMBER


@dataclass(frozen=True)
class Elementwise:
    """The definition of an elementwise op.

    `numpy` receives floats as float64, and attributes by keyword. `cuda` is a C++ expression that may call math.cuh. In
    it, `{0}` and `{1}` are the operands, in their compute type, and `{name}` is an attribute, or `none` if absent.
    `wgsl` is the same in WGSL, which has no overloads: `{type}` is the operands' WGSL type, and `{bits}` their width.
    """

    name: str
    arity: int
    kinds: Kind
    numpy: Callable[..., Any]
    cuda: str
    cuda_half: str | None = None  # a faster approximation, used for 16-bit results only
    wgsl: str | None = None
    wgsl_half: str | None = None
    attributes: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)  # allowed values; None if optional
    result: Element | None = None  # None for the operands' element type
    commutative: bool = False
    condition: bool = False  # the first operand is an i1
    discrete: bool = False  # it is discontinuous, so float operands must first be rounded to their type


_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: Array, approximate: str | None = None) -> Array:
    if approximate:
        return np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)))
    return np.asarray(0.5 * x * _erfc(-x / math.sqrt(2)))


def _divide(a: Array, b: Array) -> Array:
    # NumPy's integer fmod and floor division both give 0 for a divisor of 0.
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _maximum(a: Array, b: Array) -> Array:
    """Returns IEEE 754's maximum, in which 0 is greater than -0. NumPy's returns either zero."""
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def _minimum(a: Array, b: Array) -> Array:
    return np.where((a == b) & np.signbit(b), b, np.where(a == b, a, np.minimum(a, b)))


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.power(a, b)
    whole = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (a != 1) & (a != -1), 0, whole)  # a negative power truncates to 0


def _shift_right_logical(a: Array, count: Array) -> Array:
    unsigned = np.dtype(f"u{a.itemsize}")
    return np.asarray(a.astype(unsigned) >> count.astype(unsigned)).astype(a.dtype)


_PREDICATES = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

TABLE = (
    Elementwise("neg", 1, NUMBER, np.negative, "op::neg({0})", wgsl="neg_{type}({0})"),
    Elementwise("abs", 1, NUMBER, np.abs, "op::abs({0})", wgsl="abs_{type}({0})"),
    Elementwise("exp", 1, FLOAT, np.exp, "exp({0})", "approx::exp({0})", wgsl="exp_{type}({0})"),
    Elementwise("log", 1, FLOAT, np.log, "log({0})", wgsl="log_{type}({0})"),
    Elementwise("expm1", 1, FLOAT, np.expm1, "expm1({0})", wgsl="expm1_{type}({0})"),
    Elementwise("log1p", 1, FLOAT, np.log1p, "log1p({0})", wgsl="log1p_{type}({0})"),
    Elementwise("log2", 1, FLOAT, np.log2, "log2({0})", wgsl="log2_{type}({0})"),
    Elementwise("log10", 1, FLOAT, np.log10, "log10({0})", wgsl="log10_{type}({0})"),
    Elementwise("sqrt", 1, FLOAT, np.sqrt, "sqrt({0})", "approx::sqrt({0})", wgsl="sqrt_{type}({0})"),
    Elementwise("rsqrt", 1, FLOAT, lambda x: 1 / np.sqrt(x), "rsqrt({0})", wgsl="rsqrt_{type}({0})"),
    Elementwise("tanh", 1, FLOAT, np.tanh, "tanh({0})", "approx::tanh({0})", wgsl="tanh_{type}({0})"),
    Elementwise("erf", 1, FLOAT, _erf, "erf({0})", wgsl="erf_{type}({0})"),
    Elementwise("erfc", 1, FLOAT, _erfc, "erfc({0})", wgsl="erfc_{type}({0})"),
    Elementwise("sin", 1, FLOAT, np.sin, "sin({0})", wgsl="sin_{type}({0})"),
    Elementwise("cos", 1, FLOAT, np.cos, "cos({0})", wgsl="cos_{type}({0})"),
    Elementwise("tan", 1, FLOAT, np.tan, "tan({0})", wgsl="tan_{type}({0})"),
    Elementwise("floor", 1, FLOAT, np.floor, "floor({0})", wgsl="floor({0})", discrete=True),
    Elementwise("ceil", 1, FLOAT, np.ceil, "ceil({0})", wgsl="ceil({0})", discrete=True),
    Elementwise("trunc", 1, FLOAT, np.trunc, "trunc({0})", wgsl="trunc({0})", discrete=True),
    Elementwise("round", 1, FLOAT, np.rint, "rint({0})", wgsl="round({0})", discrete=True),
    Elementwise("sigmoid", 1, FLOAT, _sigmoid, "op::sigmoid({0})", "approx::sigmoid({0})", wgsl="sigmoid_{type}({0})"),
    Elementwise(
        "relu", 1, NUMBER, lambda x: _maximum(x, np.zeros_like(x)), "op::relu({0})", wgsl="max_{type}({0}, {type}(0))"
    ),
    Elementwise(
        "silu",
        1,
        FLOAT,
        lambda x: x * _sigmoid(x),
        "{0} * op::sigmoid({0})",
        "approx::silu({0})",
        wgsl="{0} * sigmoid_{type}({0})",
    ),
    Elementwise("not", 1, BITS, np.invert, "op::invert({0})", wgsl="not_{type}({0})"),
    Elementwise(
        "gelu",
        1,
        FLOAT,
        _gelu,
        "op::gelu_{approximate}({0})",
        "approx::gelu_{approximate}({0})",
        wgsl="gelu_{approximate}_{type}({0})",
        attributes={"approximate": (None, "tanh")},
    ),
    Elementwise("add", 2, NUMBER, np.add, "op::add({0}, {1})", wgsl="{0} + {1}", commutative=True),
    Elementwise("sub", 2, NUMBER, np.subtract, "op::sub({0}, {1})", wgsl="sub_{type}({0}, {1})"),
    Elementwise("mul", 2, NUMBER, np.multiply, "op::mul({0}, {1})", wgsl="{0} * {1}", commutative=True),
    Elementwise(
        "div",
        2,
        NUMBER,
        _divide,
        "op::div({0}, {1})",
        "approx::div({0}, {1})",
        wgsl="div_{type}({0}, {1})",
        wgsl_half="approximate_div_f32({0}, {1})",
    ),
    Elementwise("rem", 2, NUMBER, np.fmod, "op::rem({0}, {1})", wgsl="rem_{type}({0}, {1})", discrete=True),
    Elementwise("pow", 2, NUMBER, _power, "op::pow({0}, {1})", wgsl="pow_{type}({0}, {1})"),
    Elementwise("atan2", 2, FLOAT, np.arctan2, "atan2({0}, {1})", wgsl="atan2_{type}({0}, {1})"),
    Elementwise("max", 2, ANY, _maximum, "op::max({0}, {1})", wgsl="max_{type}({0}, {1})", commutative=True),
    Elementwise("min", 2, ANY, _minimum, "op::min({0}, {1})", wgsl="min_{type}({0}, {1})", commutative=True),
    Elementwise("and", 2, BITS, np.bitwise_and, "{0} & {1}", wgsl="{0} & {1}", commutative=True),
    Elementwise("or", 2, BITS, np.bitwise_or, "{0} | {1}", wgsl="{0} | {1}", commutative=True),
    Elementwise("xor", 2, BITS, np.bitwise_xor, "{0} ^ {1}", wgsl="xor_{type}({0}, {1})", commutative=True),
    Elementwise(
        "shift_left", 2, INTEGER, np.left_shift, "op::shift_left({0}, {1})", wgsl="shift_left_{type}({0}, {1})"
    ),
    Elementwise(
        "shift_right", 2, INTEGER, np.right_shift, "op::shift_right({0}, {1})", wgsl="shift_right_{type}({0}, {1})"
    ),
    Elementwise(
        "shift_right_logical",
        2,
        INTEGER,
        _shift_right_logical,
        "op::shift_right_logical({0}, {1})",
        wgsl="shift_right_logical_{type}({0}, {1}, {bits})",
    ),
    Elementwise(
        "compare",
        2,
        ANY,
        lambda a, b, predicate: _PREDICATES[predicate](a, b),
        "op::is_{predicate}({0}, {1})",
        wgsl="is_{predicate}_{type}({0}, {1})",
        attributes={"predicate": tuple(_PREDICATES)},
        result=I1,
        discrete=True,
    ),
    Elementwise("select", 3, ANY, np.where, "{0} ? {1} : {2}", wgsl="select({2}, {1}, {0})", condition=True),
)


class ElementwiseOp(PureOp):
    """An op whose result at each point depends only on its operands at that point."""

    result = result_def()

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [shapes.broadcast(*(shapes[operand] for operand in self.operands))]


class TableOp(ElementwiseOp):
    """An op defined by a row of `TABLE`."""

    ROW: ClassVar[Elementwise]

    def result_elements(self) -> Sequence[Element]:
        row, operands = self.ROW, list(self.operands)
        for name, choices in row.attributes.items():
            self.choice(name, [choice for choice in choices if choice])
        if any(map(is_index, operands)):
            raise VerifyException("expected tensors, got an index; opf.cast turns one into a tensor")
        if row.condition:
            expect_element(operands.pop(0), I1, "the condition")
        shared = common_element(operands, row.kinds)
        return [row.result or shared]


def define(row: Elementwise) -> type[TableOp]:
    """Returns a new op class for the row."""
    names = {1: ["x"], 2: ["a", "b"], 3: ["cond" if row.condition else "x", "a", "b"]}[row.arity]
    fields: dict[str, Any] = {name: operand_def() for name in names}
    fields["name"] = row.name if "." in row.name else f"opf.{row.name}"
    for name, choices in row.attributes.items():
        fields[name] = opt_prop_def(StringAttr) if None in choices else prop_def(StringAttr)
    op_class: type[TableOp] = irdl_op_definition(type(f"{row.name.title()}Op", (TableOp,), fields))
    op_class.ROW, op_class.TAKES_FP8 = row, row.name == "select"
    return op_class


TABLE_OPS = {row.name: define(row) for row in TABLE}  # plug-ins add to it


@irdl_op_definition
class CastOp(ElementwiseOp):
    """Converts to the result's element type. Fusion keeps this rounding, but may drop that of other ops."""

    TAKES_FP8: ClassVar[bool] = True

    name = "opf.cast"
    x = operand_def()

    def result_elements(self) -> Sequence[Element]:
        if is_index(self.result) or (is_tensor(self.x) and not is_tensor(self.result)):
            raise VerifyException(f"expected a tensor result, got {self.result.type}")
        return [element(self.result)]
