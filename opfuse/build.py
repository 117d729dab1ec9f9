"""Builds IR from Python: a function for each `opf` op. docs/building.md has examples.

Each function infers its op's result types, verifies the op, and gives it the caller's line as its location. The op goes
wherever xDSL's `ImplicitBuilder` points. Outside one it belongs to no block, and you insert `value.owner` yourself.
"""

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypedDict, Unpack

from xdsl.ir import SSAValue

from opfuse.building import Operand, Size, shaped
from opfuse.building import constant as constant
from opfuse.building import dim as dim
from opfuse.building import module as module
from opfuse.building import op as op

_Causal = Literal["bottom_right", "top_left"]


class _Unary(Protocol):
    def __call__(self, x: SSAValue, /) -> SSAValue: ...


class _Binary(Protocol):
    def __call__(self, a: Operand, b: Operand, /) -> SSAValue: ...


def _elementwise(name: str) -> Any:
    def function(*operands: Operand) -> Any:
        return op(name, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Builds `opf.{name}`."
    return function


def _one(name: str, *operands: Operand | None, **attributes: Any) -> SSAValue:
    """Builds an op with one result. An operand that is None is left out."""
    result: SSAValue = op(name, *(each for each in operands if each is not None), **attributes)
    return result


def _two(name: str, x: SSAValue, **attributes: Any) -> tuple[SSAValue, SSAValue]:
    values, indices = op(name, x, **attributes)
    return values, indices


neg: _Unary = _elementwise("neg")
abs: _Unary = _elementwise("abs")
exp: _Unary = _elementwise("exp")
log: _Unary = _elementwise("log")
expm1: _Unary = _elementwise("expm1")
log1p: _Unary = _elementwise("log1p")
log2: _Unary = _elementwise("log2")
log10: _Unary = _elementwise("log10")
sqrt: _Unary = _elementwise("sqrt")
rsqrt: _Unary = _elementwise("rsqrt")
tanh: _Unary = _elementwise("tanh")
erf: _Unary = _elementwise("erf")
erfc: _Unary = _elementwise("erfc")
sin: _Unary = _elementwise("sin")
cos: _Unary = _elementwise("cos")
tan: _Unary = _elementwise("tan")
floor: _Unary = _elementwise("floor")
ceil: _Unary = _elementwise("ceil")
trunc: _Unary = _elementwise("trunc")
round: _Unary = _elementwise("round")
sigmoid: _Unary = _elementwise("sigmoid")
relu: _Unary = _elementwise("relu")
silu: _Unary = _elementwise("silu")
not_: _Unary = _elementwise("not")
add: _Binary = _elementwise("add")
sub: _Binary = _elementwise("sub")
mul: _Binary = _elementwise("mul")
div: _Binary = _elementwise("div")
rem: _Binary = _elementwise("rem")
pow: _Binary = _elementwise("pow")
atan2: _Binary = _elementwise("atan2")
max: _Binary = _elementwise("max")
min: _Binary = _elementwise("min")
and_: _Binary = _elementwise("and")
or_: _Binary = _elementwise("or")
xor: _Binary = _elementwise("xor")
shift_left: _Binary = _elementwise("shift_left")
shift_right: _Binary = _elementwise("shift_right")
shift_right_logical: _Binary = _elementwise("shift_right_logical")


def gelu(x: SSAValue, *, approximate: Literal["tanh"] | None = None) -> SSAValue:
    return _one("gelu", x, approximate=approximate)


def compare(a: Operand, b: Operand, *, predicate: Literal["eq", "ne", "lt", "le", "gt", "ge"]) -> SSAValue:
    return _one("compare", a, b, predicate=predicate)


def select(cond: SSAValue, a: Operand, b: Operand) -> SSAValue:
    return _one("select", cond, a, b)


def cast(x: SSAValue, element: str) -> SSAValue:
    """Converts a tensor, or an `index`, to an element type such as "f32"."""
    return _one("cast", x, element=element)


def unpack(x: SSAValue, *, bits: int, axis: int, signed: bool = False) -> SSAValue:
    return _one("unpack", x, bits=bits, axis=axis, signed=signed)


def dequantize(
    q: SSAValue, scale: SSAValue, zero: Operand | None = None, *, block: Sequence[int], element: str | None = None
) -> SSAValue:
    """`element` is the result's. By default it is the scale's, or f32 if that is no float of 16 bits or more."""
    return _one("dequantize", q, scale, zero, block=block, element=element)


def reshape(x: SSAValue, shape: Sequence[Size]) -> SSAValue:
    """One size may be -1, for whatever the others leave."""
    return shaped("reshape", [x], shape)


def broadcast(x: SSAValue, shape: Sequence[Size]) -> SSAValue:
    return shaped("broadcast", [x], shape)


def iota(shape: Sequence[Size], *, axis: int, element: str = "i32") -> SSAValue:
    return shaped("iota", [], shape, element, axis=axis)


def transpose(x: SSAValue, *, perm: Sequence[int]) -> SSAValue:
    return _one("transpose", x, perm=perm)


def slice(
    x: SSAValue, *, axis: int, start: Size | None = None, stop: Size | None = None, step: int | None = None
) -> SSAValue:
    """Python's slice along an axis. If either bound is an `index`, both must be given."""
    if not isinstance(start, SSAValue) and not isinstance(stop, SSAValue):
        return _one("slice", x, axis=axis, start=start, stop=stop, step=step)
    bounds = [constant(each, "index") if isinstance(each, int) else each for each in (start, stop)]
    return _one("slice", x, *bounds, axis=axis, step=step)


def concat(*parts: SSAValue, axis: int) -> SSAValue:
    return _one("concat", *parts, axis=axis)


def take(x: SSAValue, indices: SSAValue, *, axis: int) -> SSAValue:
    return _one("take", x, indices, axis=axis)


def take_along(x: SSAValue, indices: SSAValue, *, axis: int) -> SSAValue:
    return _one("take_along", x, indices, axis=axis)


def put(x: SSAValue, indices: SSAValue, updates: SSAValue, *, axis: int) -> SSAValue:
    return _one("put", x, indices, updates, axis=axis)


def scatter_reduce(
    x: SSAValue, indices: SSAValue, updates: SSAValue, *, axis: int, kind: Literal["sum", "prod", "max", "min"]
) -> SSAValue:
    return _one("scatter_reduce", x, indices, updates, axis=axis, kind=kind)


def matmul(a: SSAValue, b: SSAValue, *, element: str | None = None) -> SSAValue:
    """`element` is the result's, if that is wider than the operands'."""
    return _one("matmul", a, b, element=element)


def grouped_matmul(a: SSAValue, b: SSAValue, offsets: SSAValue, *, element: str | None = None) -> SSAValue:
    """`element` is the result's, if that is wider than the operands'."""
    return _one("grouped_matmul", a, b, offsets, element=element)


def reduce(
    x: SSAValue,
    *,
    kind: Literal["sum", "prod", "max", "min", "argmax", "argmin"],
    axes: Sequence[int],
    keepdims: bool = False,
) -> SSAValue:
    return _one("reduce", x, kind=kind, axes=axes, keepdims=keepdims)


def reduce_window(
    x: SSAValue,
    weights: SSAValue | None = None,
    *,
    kind: Literal["sum", "max", "min", "argmax"],
    axes: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    element: str | None = None,
) -> SSAValue:
    """`element` is the result's, if a sum's is wider than x's."""
    steps = {"strides": strides, "dilations": dilations, "padding": padding}
    return _one("reduce_window", x, weights, kind=kind, axes=axes, window=window, element=element, **steps)


def softmax(x: SSAValue, *, axis: int) -> SSAValue:
    return _one("softmax", x, axis=axis)


def rms_norm(x: SSAValue, weight: SSAValue, *, eps: float) -> SSAValue:
    return _one("rms_norm", x, weight, eps=eps)


def layer_norm(x: SSAValue, weight: SSAValue, bias: SSAValue, *, eps: float) -> SSAValue:
    return _one("layer_norm", x, weight, bias, eps=eps)


def rope(
    x: SSAValue,
    positions: SSAValue,
    frequencies: SSAValue | None = None,
    *,
    theta: float | None = None,
    interleaved: bool = False,
) -> SSAValue:
    return _one("rope", x, positions, frequencies, theta=theta, interleaved=interleaved)


def cumsum(
    x: SSAValue, *, axis: int | None = None, exclusive: bool = False, reverse: bool = False, element: str | None = None
) -> SSAValue:
    return _one("cumsum", x, axis=axis, exclusive=exclusive, reverse=reverse, element=element)


def cumprod(
    x: SSAValue, *, axis: int | None = None, exclusive: bool = False, reverse: bool = False, element: str | None = None
) -> SSAValue:
    return _one("cumprod", x, axis=axis, exclusive=exclusive, reverse=reverse, element=element)


def cummax(x: SSAValue, *, axis: int, reverse: bool = False) -> tuple[SSAValue, SSAValue]:
    """Returns the values and their indices."""
    return _two("cummax", x, axis=axis, reverse=reverse)


def cummin(x: SSAValue, *, axis: int, reverse: bool = False) -> tuple[SSAValue, SSAValue]:
    """Returns the values and their indices."""
    return _two("cummin", x, axis=axis, reverse=reverse)


def sort(x: SSAValue, *, axis: int, descending: bool = False) -> tuple[SSAValue, SSAValue]:
    """Returns the values and their indices."""
    return _two("sort", x, axis=axis, descending=descending)


def topk(x: SSAValue, *, k: int) -> tuple[SSAValue, SSAValue]:
    """Returns the values and their indices."""
    return _two("topk", x, k=k)


def sample(logits: SSAValue, u: SSAValue, temperature: SSAValue, top_k: SSAValue, top_p: SSAValue) -> SSAValue:
    return _one("sample", logits, u, temperature, top_k, top_p)


class _AttentionOptions(TypedDict, total=False):
    scale: float
    softcap: float
    causal: _Causal
    window: int
    rope_theta: float


def attention(
    q: SSAValue,
    k: SSAValue,
    v: SSAValue,
    mask: SSAValue | None = None,
    *,
    sinks: SSAValue | None = None,
    **options: Unpack[_AttentionOptions],
) -> SSAValue:
    return _one("attention", q, k, v, mask, sinks, sinks=sinks is not None, **options)


def varlen_attention(
    q: SSAValue,
    k: SSAValue,
    v: SSAValue,
    q_starts: SSAValue,
    k_starts: SSAValue,
    parents: SSAValue | None = None,
    *,
    mask: SSAValue | None = None,
    sinks: SSAValue | None = None,
    **options: Unpack[_AttentionOptions],
) -> SSAValue:
    operands = (q, k, v, q_starts, k_starts, parents, mask, sinks)
    return _one("varlen_attention", *operands, sinks=sinks is not None, **options)


def paged_attention(
    q: SSAValue,
    k: SSAValue,
    v: SSAValue,
    q_starts: SSAValue,
    page_table: SSAValue,
    kv_lens: SSAValue,
    parents: SSAValue | None = None,
    *,
    mask: SSAValue | None = None,
    sinks: SSAValue | None = None,
    **options: Unpack[_AttentionOptions],
) -> SSAValue:
    operands = (q, k, v, q_starts, page_table, kv_lens, parents, mask, sinks)
    return _one("paged_attention", *operands, sinks=sinks is not None, **options)
