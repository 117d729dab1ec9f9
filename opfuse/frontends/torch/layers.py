"""Translates ATen's matrix products, reductions, norms and scans."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.sizes import Dim, Size, count, maximum
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.frontends.torch.elementwise import arithmetic, scaled
from opfuse.frontends.torch.movement import sliced
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Unsupported
from opfuse.support.elements import I1, I64

Axes = Sequence[int] | int | None


@translates("mm", "bmm", "mv", "dot", "_int_mm")
def _matmul(call: Call, a: SSAValue, b: SSAValue, out_dtype: Any = None) -> SSAValue:
    return call.ops("matmul", a, b, type=call.type)


@translates("addmm.default", "baddbmm.default")
def _addmm(call: Call, bias: SSAValue, a: SSAValue, b: SSAValue, beta: Any = 1, alpha: Any = 1) -> Any:
    """Returns `beta * bias + alpha * (a @ b)`. If beta is 0 the bias is not read, so a NaN in it has no effect."""
    ops, product = call.ops, _matmul(call, a, b)
    if beta == 0:
        return product if alpha == 1 else arithmetic("mul", call, product, alpha)
    if alpha == 1 and beta == 1:
        return arithmetic("add", call, product, bias)
    terms = (scaled(call, ops.tensor(x, call.opmath_element), by) for x, by in ((product, alpha), (bias, beta)))
    return call.promoted(ops("add", *terms))


def _axes(x: SSAValue, dim: Axes) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(rank(x))
    return sorted(axis % rank(x) for axis in axes) if rank(x) else []


def _reduce_as_is(kind: str, call: Call, x: SSAValue, dim: Axes, keepdim: bool) -> SSAValue:
    """Returns the reduction of x, in x's own element type."""
    return call.ops("reduce", x, kind=kind, axes=_axes(x, dim), keepdims=keepdim) if rank(x) else x


def _reduce(kind: str, call: Call, x: SSAValue, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> SSAValue:
    return _reduce_as_is(kind, call, call.promoted(x), dim, keepdim)


def _any_or_all(kind: str, call: Call, x: SSAValue, dim: Axes = None, keepdim: bool = False) -> SSAValue:
    """Translates `any` or `all`. Unlike in other reductions, an empty list of axes reduces nothing."""
    x = call.ops.tensor(x, I1)  # the result has bytes if x has
    return call.promoted(x if dim == [] else _reduce_as_is(kind, call, x, dim, keepdim))


translates("sum")(partial(_reduce, "sum"))
translates("prod")(partial(_reduce, "prod"))
translates("any")(partial(_any_or_all, "max"))
translates("all")(partial(_any_or_all, "min"))


def _average(call: Call, x: SSAValue, dim: Axes, keepdim: bool, correction: Dim = 0) -> SSAValue:
    """Returns `sum(x) / (n - correction)` over n elements. x must have the shape of the op's first operand."""
    length = count(tuple(call.shape_of(0)[axis] for axis in _axes(x, dim)))
    divisor = length if correction == 0 else maximum(length - correction, 0)
    return arithmetic("div", call, _reduce_as_is("sum", call, x, dim, keepdim), divisor, result=element(x))


@translates("mean")
def _mean(call: Call, x: SSAValue, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> SSAValue:
    return call.promoted(_average(call, call.ops.tensor(x, call.opmath_element), dim, keepdim))


@translates("var_mean.correction")
def _var_mean(call: Call, x: SSAValue, dim: Axes = None, correction: Any = None, keepdim: bool = False) -> Any:
    if isinstance(correction, float) and correction.is_integer():
        correction = int(correction)
    if not isinstance(correction, int | Size | None):
        raise Unsupported("its correction is not an integer")
    ops, x = call.ops, call.ops.tensor(x, call.opmath_element)
    mean = _average(call, x, dim, keepdim=True)
    centred = ops("sub", x, mean)
    variance = _average(call, ops("mul", centred, centred), dim, keepdim, 1 if correction is None else correction)
    return call.promoted(variance), call.promoted(ops.reshape(mean, call.shape))


translates("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])


def _argmax_or_argmin(kind: str, call: Call, x: SSAValue, dim: int | None = None, keepdim: bool = False) -> SSAValue:
    ops = call.ops
    if dim is None or not rank(x):
        x, dim = ops.reshape(x, [count(call.shape_of(0))]), 0
    rows = [size for axis, size in enumerate(static_shape(x)) if axis != dim % rank(x)]
    found = ops("reduce", x, kind=f"arg{kind}", axes=[dim], type=tensor_type(rows, I64))
    return ops.reshape(found, call.shape) if keepdim else found


def _max_or_min_dim(kind: str, call: Call, x: SSAValue, dim: int, keepdim: bool = False) -> tuple[SSAValue, SSAValue]:
    return _reduce(kind, call, x, dim, keepdim), _argmax_or_argmin(kind, call, x, dim, keepdim)


for _kind in ("max", "min"):
    translates(f"a{_kind}", f"{_kind}.default")(partial(_reduce, _kind))
    translates(f"arg{_kind}")(partial(_argmax_or_argmin, _kind))
    translates(f"{_kind}.dim")(partial(_max_or_min_dim, _kind))


@translates("_softmax")
def _softmax(call: Call, x: SSAValue, dim: int, half_to_float: bool = False) -> SSAValue:
    return call.ops("softmax", call.promoted(x), axis=dim)


@translates("_safe_softmax")
def _safe_softmax(call: Call, x: SSAValue, dim: int, dtype: Any = None) -> SSAValue:
    """Returns a softmax in which a row of only -inf gives zeros rather than NaN."""
    ops, x = call.ops, call.promoted(x)
    is_masked = ops.compare(ops("reduce", x, kind="max", axes=[dim], keepdims=True), "eq", -math.inf)
    return ops("select", is_masked, 0, ops("softmax", x, axis=dim))


@translates("_log_softmax")
def _log_softmax(call: Call, x: SSAValue, dim: int, half_to_float: bool = False) -> SSAValue:
    ops, x = call.ops, call.ops.tensor(call.promoted(x), call.opmath_element)
    shifted = ops("sub", x, _reduce_as_is("max", call, x, dim, keepdim=True))
    total = _reduce_as_is("sum", call, ops("exp", shifted), dim, keepdim=True)
    return call.promoted(ops("sub", shifted, ops("log", total)))


@translates("native_layer_norm")
def _layer_norm(
    call: Call, x: SSAValue, shape: Sequence[Dim], weight: SSAValue | None, bias: SSAValue | None, eps: float
) -> list[SSAValue]:
    ops, row = call.ops, [count(call.shape[-len(shape) :])]

    def reshaped(x: SSAValue, sizes: Sequence[Dim]) -> SSAValue:
        return x if len(shape) == 1 else ops.reshape(x, sizes)

    parameters = [
        ops.filled(row, default, call.element) if given is None else reshaped(given, row)
        for given, default in ((weight, 1), (bias, 0))
    ]
    rows = reshaped(x, [*call.shape[: -len(shape)], *row])
    return [reshaped(ops("layer_norm", rows, *parameters, eps=eps), call.shape)]


def _scan(name: str, call: Call, x: SSAValue, dim: int, dtype: Any = None) -> SSAValue:
    return call.ops(name, call.promoted(x), axis=dim) if rank(x) else call.promoted(x)


translates("cumsum")(partial(_scan, "cumsum"))
translates("cumprod")(partial(_scan, "cumprod"))


def _with_indices(call: Call, op_class: type[opf.Indexed], x: SSAValue, **attributes: Any) -> Sequence[SSAValue]:
    """Returns the values and the indices, which torch has as i64."""
    if not rank(x):
        return x, call.ops.tensor(0, I64)
    return list(call.ops.insert(op_class.of([x], [x.type, tensor_type(static_shape(x), I64)], **attributes)).results)


translates("cummax")(lambda call, x, dim: _with_indices(call, opf.CummaxOp, x, axis=dim))
translates("cummin")(lambda call, x, dim: _with_indices(call, opf.CumminOp, x, axis=dim))


@translates("sort.default", "sort.stable")
def _sort(call: Call, x: SSAValue, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return _with_indices(call, opf.SortOp, x, axis=dim, descending=descending)


@translates("topk")
def _topk(call: Call, x: SSAValue, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Returns the first k of a sort. The pass `canonicalize` turns that into `opf.topk` where it can."""
    return [sliced(call, each, dim, 0, k) if rank(x) else each for each in _sort(call, x, dim, largest)]
