"""Translates ATen's scatters that combine their updates, and histograms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.sizes import Dim, count
from opfuse.dialects.values import element, static_shape
from opfuse.frontends.torch import elementwise, indexing
from opfuse.frontends.torch.nodes import example
from opfuse.frontends.torch.strides import memory_order
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Operand, Unsupported
from opfuse.support.elements import I1, I32, I64, Element, Kind

_KINDS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod", "amax": "max", "amin": "min"}
_MAX_EXACT_BINS = 2048  # with more, torch's f32 arithmetic could put an integer in its neighbour's bin


def identity_of(kind: str, of: Element) -> float:
    if kind in ("sum", "prod") or of is I1:
        return int(kind in ("prod", "min"))
    greatest = math.inf if of.kind is Kind.FLOAT else 2 ** (of.bits - of.signed) - 1
    return greatest if kind == "min" else -greatest - 1 if of.signed else 0


def _counts(call: Call, shape: Sequence[Dim], indices: SSAValue, axis: int) -> SSAValue:
    """Returns how many of the indices pick each element of a tensor of that shape."""
    ops, sizes = call.ops, call.ops.shapes[indices]
    of = I32 if isinstance(length := sizes[axis], int) and length < 2**31 else I64
    return ops.scatter_reduce("sum", ops.filled(shape, 0, of), indices, ops.filled(sizes, 1, of), axis)


def _combined(
    call: Call, x: SSAValue, axis: int, indices: SSAValue, updates: SSAValue, reduce: str, include_self: bool
) -> SSAValue:
    ops, shape, kind = call.ops, call.ops.shapes[x], _KINDS[reduce]
    start = x if include_self else ops.filled(shape, identity_of(kind, call.element), call.element)
    result = ops.scatter_reduce(kind, start, indices, updates, axis)
    distinct = [1 if size == 1 and own != axis else shape[own] for own, size in enumerate(static_shape(indices))]
    counts = _counts(call, distinct, indices, axis)
    if reduce == "mean":
        divisor = ops("max", ops("add", counts, int(include_self)), 1)
        result = elementwise.divide(call, result, divisor, None if call.element.kind is Kind.FLOAT else "floor")
    return result if include_self else ops("select", ops.compare(counts, "gt", 0), result, x)


@translates("index_reduce")
def _index_reduce(
    call: Call, x: SSAValue, dim: int, index: SSAValue, source: SSAValue, reduce: str, include_self: bool = True
) -> SSAValue:
    ops, shape = call.ops, call.shape or (1,)
    axis, length = dim % len(shape), count(call.shape_of(2))
    index = ops.reshape(index, [length if own == axis else 1 for own in range(len(shape))])
    source = ops.reshape(source, [*shape[:axis], length, *shape[axis + 1 :]])
    return ops.reshape(_combined(call, ops.reshape(x, shape), axis, index, source, reduce, include_self), call.shape)


@translates("index_add")
def _index_add(call: Call, x: SSAValue, dim: int, index: SSAValue, source: SSAValue, alpha: Operand = 1) -> SSAValue:
    return _index_reduce(call, x, dim, index, elementwise.scaled(call, source, alpha), "sum")


@translates("scatter_reduce", "scatter.reduce", "scatter.value_reduce")
def _scatter_reduce(
    call: Call, x: SSAValue, dim: int, index: SSAValue, source: Operand, reduce: str, include_self: bool = True
) -> SSAValue:
    """Where the index is narrower than x along other axes, both are flattened."""
    ops, shape, where = call.ops, call.shape, call.shape_of(2)
    if count(where) == 0:
        return x
    if not shape or len(where) != len(shape):
        raise Unsupported("its input has rank 0, or its index has another rank")
    axis = dim % len(shape)
    if isinstance(source, SSAValue):
        source = indexing.cropped(call, source, call.shape_of(3), where)
    updates = ops.filled(where, source, call.element)
    if all(own == axis or shape[own] == where[own] for own in range(len(shape))):
        return _combined(call, x, axis, index, updates, reduce, include_self)
    positions = indexing.flat_positions(call, axis, index)
    x, positions, updates = (
        ops.reshape(x, [count(shape)]),
        *(ops.reshape(each, [count(where)]) for each in (positions, updates)),
    )
    return ops.reshape(_combined(call, x, 0, positions, updates, reduce, include_self), shape)


translates("scatter_add")(partial(_scatter_reduce, reduce="sum"))


@translates("histc")
def _histc(call: Call, x: SSAValue, bins: int = 100, min: float = 0, max: float = 0) -> SSAValue:
    """Counts the elements in each of `bins` equal parts of [min, max]. Equal bounds stand for x's own range."""
    ops, of = call.ops, call.opmath_element if element(x).kind is Kind.FLOAT else I64
    whole = x.owner.x if isinstance(x.owner, opf.CastOp) and element(x).bits >= 32 else x
    if (order := memory_order(example(call.node.args[0]))) != sorted(order):  # flattening then needs no copy
        x, whole = (ops("transpose", each, perm=order) for each in (x, whole))
    if element(whole).kind is Kind.INTEGER and (min, max) == (0, bins - 1) and 1 < bins <= _MAX_EXACT_BINS:
        whole = x if element(x).kind is Kind.INTEGER else whole  # each integer has a bin of its own
        return call.promoted(_counts(call, [bins], ops.reshape(whole, [count(call.shape_of(0))]), 0))
    x = ops.tensor(ops.reshape(x, [count(call.shape_of(0))]), of)
    if min == max:
        low, high = (ops("reduce", x, kind=kind, axes=[0]) for kind in ("min", "max"))
        margin = ops.tensor(ops.compare(low, "eq", high), of)
        low, high = ops("sub", low, margin), ops("add", high, margin)
    else:
        low, high = (ops.tensor(ops.tensor(bound, call.element), of) for bound in (min, max))
    found = ops.tensor(ops("div", ops("mul", ops("sub", x, low), bins), ops("sub", high, low)), I32)
    is_inside = ops("and", ops.compare(x, "ge", low), ops.compare(x, "le", high))
    return call.promoted(_counts(call, [bins], ops("select", is_inside, ops("min", found, bins - 1), -1), 0))


def bincount(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0) -> Any:
    """Decomposes `bincount` into a scatter. The host reads its length from the device first, as in eager mode."""
    if x.numel() == 0:
        return NotImplemented
    length = (x.max().long() + 1).clamp(min=minlength).item()
    torch._check(length >= 0)
    if weights is None:
        weights = x.new_ones((), dtype=torch.int64).expand(x.shape)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).index_add(0, x if x.itemsize >= 4 else x.int(), weights)
