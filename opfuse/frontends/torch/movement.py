"""Translates ATen's views, copies and factory ops. Memory formats are ignored, since `opf` tensors are values."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Dim, Size
from opfuse.dialects.values import element, static_shape
from opfuse.frontends.torch.nodes import example, is_view
from opfuse.frontends.torch.strides import moves_elements
from opfuse.frontends.torch.table import Call, translates, translator_for
from opfuse.passes.importing.builder import Operand, Unsupported
from opfuse.support.elements import F64, I64, Kind


@translates("alias", "detach", "clone", "lift_fresh_copy", "_to_copy", "prims.convert_element_type")
def _identity_or_cast(call: Call, x: SSAValue, *_: Any, **__: Any) -> SSAValue:
    return call.promoted(x)


@translates("view.default", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze")
def _reshape(call: Call, x: SSAValue, *_: Any) -> SSAValue:
    return x if call.shape == call.shape_of(0) else call.ops.reshape(x, call.shape)


@translates("as_strided")
def _as_strided(call: Call, x: SSAValue, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Any = None) -> Any:
    """Gathers from a contiguous x, if no reader could tell that from a view, and it stays within x.

    torch's global pooling of a channels-last tensor ends with one that moves no element.
    """
    if not moves_elements(call.node):
        return x
    ops, numbers = call.ops, (*call.shape_of(0), *size, *stride)
    is_only_read = all(translator_for(user.target) and not is_view(user) for user in call.node.users)
    if storage_offset is not None or not is_only_read or not all(isinstance(each, int) for each in numbers):
        raise Unsupported
    base = example(call.node.args[0])
    last = sum((length - 1) * step for length, step in zip(call.result.shape, call.result.stride(), strict=True))
    if not base.is_contiguous() or not size or 0 in size or last >= base.numel():
        raise Unsupported
    steps = (ops("mul", ops.along(axis, size[axis], len(size)), stride[axis]) for axis in range(len(size)))
    return ops("take", ops.reshape(x, [base.numel()]), reduce(lambda a, b: ops("add", a, b), steps), axis=0)


@translates("view.dtype")
def _view_as_bytes(call: Call, x: SSAValue, dtype: torch.dtype) -> SSAValue:
    if moves_elements(call.node):
        raise Unsupported
    if element(x).bits == 8:
        return call.promoted(x)
    return call.ops("unpack", x, bits=8, axis=-1, signed=call.element.signed)


@translates("expand")
def _expand(call: Call, x: SSAValue, *_: Any, **__: Any) -> SSAValue:
    return call.ops.filled(call.shape, x, call.element)


@translates("copy")
def _copy(call: Call, _: SSAValue, source: SSAValue, non_blocking: bool = False) -> SSAValue:
    return _expand(call, source)


@translates("repeat")
def _repeat(call: Call, x: SSAValue, repeats: Sequence[Dim]) -> SSAValue:
    ops, shape = call.ops, (1,) * (len(repeats) - len(call.shape_of(0))) + call.shape_of(0)
    pairs = [(times, size) if times != 1 else (size,) for times, size in zip(repeats, shape, strict=True)]
    once = ops.reshape(x, [size for pair in pairs for size in (1, pair[-1])[-len(pair) :]])
    return ops.reshape(ops.filled([size for pair in pairs for size in pair], once, call.element), call.shape)


@translates("permute")
def _permute(call: Call, x: SSAValue, dims: Sequence[int]) -> SSAValue:
    return call.ops.transposed(x, [axis % len(dims) for axis in dims])


def sliced(call: Call, x: SSAValue, axis: int, start: Dim, stop: Dim, step: int = 1, type: Any = None) -> SSAValue:
    """Returns `x[start:stop:step]` along one axis. A `type` may say that its length is static where x's is not."""
    options = {"axis": axis, "step": step > 1 and step, "type": type}
    if isinstance(start, int) and isinstance(stop, int):
        reaches_end = stop >= (static_shape(x)[axis] or 2**62)
        return call.ops("slice", x, start=start or None, stop=None if reaches_end else stop, **options)
    return call.ops("slice", x, call.ops.index(start), call.ops.index(stop), **options)


@translates("slice")
def _slice(
    call: Call, x: SSAValue, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> SSAValue:
    if call.shape == call.shape_of(0):
        return x
    return sliced(call, x, dim, start or 0, 2**62 if end is None else end, step, call.type)


@translates("select.int")
def _select(call: Call, x: SSAValue, dim: int, index: Dim) -> SSAValue:
    rest = sliced(call, x, dim, index, 2**62)  # the index may count from either end
    return call.ops.reshape(sliced(call, rest, dim, 0, 1), call.shape)


@translates("split_with_sizes")
def _split(call: Call, x: SSAValue, sizes: Sequence[Dim], dim: int = 0) -> list[SSAValue]:
    return [sliced(call, x, dim, stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


@translates("flip")
def _flip(call: Call, x: SSAValue, dims: Sequence[int]) -> SSAValue:
    return call.ops.reversed(x, dims if call.shape else ())


@translates("cat")
def _cat(call: Call, tensors: Sequence[SSAValue], dim: int = 0) -> SSAValue:
    """Returns the concatenation without the operands of shape (0,), which torch accepts beside tensors of any rank."""
    parts = [call.promoted(each) for each in tensors if static_shape(each) != (0,)] or [call.promoted(tensors[0])]
    return parts[0] if len(parts) == 1 else call.ops("concat", *parts, axis=dim, type=call.type)


@translates("stack")
def _stack(call: Call, tensors: Sequence[SSAValue], dim: int = 0) -> SSAValue:
    """Concatenates along the new axis. torch's decomposition ends in a reshape, which would stop fusion."""
    shape = [1 if axis == dim % len(call.shape) else size for axis, size in enumerate(call.shape)]
    return _cat(call, [call.ops.reshape(each, shape) for each in tensors], dim)


@translates("full", "full_like")
def _full(call: Call, _: Any, value: Operand, **__: Any) -> SSAValue:
    return call.ops.filled(call.shape, value, call.element)


@translates("scalar_tensor")
def _scalar(call: Call, value: Operand, **_: Any) -> SSAValue:
    return call.promoted(value)


@translates("empty.memory_format", "empty_permuted", "empty_like", "empty_strided", "new_empty_strided")
def _empty(call: Call, *_: Any, **__: Any) -> SSAValue:
    """Returns zeros, or in deterministic mode what torch fills empty tensors with: NaN or the largest integer."""
    fill: float = 0
    if torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory:
        is_integer = call.element.kind is Kind.INTEGER
        fill = torch.iinfo(call.result.dtype).max if is_integer else math.nan  # as a bool, NaN is True
    return call.ops.filled(call.shape, fill, call.element)


@translates("arange.start_step")
def _arange(call: Call, start: Operand, _: Operand, step: Operand = 1, **__: Any) -> SSAValue:
    ops = call.ops
    if call.element.kind is not Kind.FLOAT:  # torch truncates the start and the step, not each element
        start, step = (int(each) if isinstance(each, float) else each for each in (start, step))
    if (start, step) == (0, 1) and not call.element.is_storage_only:
        return ops.iota(call.shape, of=call.element)
    is_whole = call.element.kind is not Kind.FLOAT and all(isinstance(each, int | Size) for each in (start, step))
    return call.promoted(ops("add", ops("mul", ops.iota(call.shape, of=I64 if is_whole else F64), step), start))
