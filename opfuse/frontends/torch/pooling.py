"""Translates ATen's pooling. torch turns 1-D pooling into 2-D."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from xdsl.ir import BlockArgument, SSAValue

from opfuse.dialects.opf.windows import Window
from opfuse.dialects.sizes import Dim, count
from opfuse.dialects.values import rank, tensor_type
from opfuse.frontends.torch.movement import sliced
from opfuse.frontends.torch.nodes import example
from opfuse.frontends.torch.scatters import identity_of
from opfuse.frontends.torch.strides import memory_order
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Operand
from opfuse.support.elements import I32, I64, Element

_FEW_TAPS = 32  # in a window, which `unroll_gathered_rows` then unrolls
_FEW_SLICES = 4
_SMALL = 1 << 19  # elements, up to which a launch costs more than scalar gathers do


def _suits_slices(call: Call, x: SSAValue, windows: Sequence[Window]) -> bool:
    """Returns whether a large, permuted x has small windows that do not overlap, and is an input if they span axes."""
    sliding, size = [each for each in windows if each.size > 1], count(call.shape_of(0))
    are_apart = all(each.reach < each.stride and not each.before and not each.after for each in windows)
    are_small = 1 < math.prod(each.size for each in windows) <= _FEW_SLICES
    if not are_apart or not are_small or not isinstance(size, int) or size <= _SMALL:
        return False
    innermost = next(axis for axis in reversed(memory_order(example(call.node.args[0]))) if call.shape_of(0)[axis] != 1)
    return innermost < sliding[0].axis and (len(sliding) == 1 or isinstance(x, BlockArgument))


def _combined_taps(call: Call, x: SSAValue, windows: Sequence[Window], kind: str, of: Element | None) -> SSAValue:
    """Combines a strided slice for each tap. One map can transpose those, where a stencil's results need a copy."""
    terms = [x]
    for window in windows:
        last = (call.shape[window.axis] - 1) * window.stride
        taps = range(0, window.reach + 1, window.dilation)
        if window.size > 1 or window.stride > 1:
            terms = [
                sliced(call, each, window.axis, tap, tap + last + 1, window.stride) for each in terms for tap in taps
            ]
    terms, name = [call.ops.tensor(each, of) if of else each for each in terms], "add" if kind == "sum" else kind
    return reduce(lambda a, b: call.ops(name, a, b), terms)


def _slide(call: Call, x: SSAValue, windows: Sequence[Window], kind: str, of: Element | None = None) -> SSAValue:
    """Returns an `opf.reduce_window` in x's memory order. A sum may have the wider element type `of`."""
    ops, shape, is_channels_last = call.ops, call.shape, windows[0].axis == 2 and call.is_channels_last(x)
    if not is_channels_last and kind != "argmax" and _suits_slices(call, x, windows):
        return _combined_taps(call, x, windows, kind, of)
    if is_channels_last:
        x, shape = ops.to_channels_last(x), (shape[0], *shape[2:], shape[1])
        windows = [replace(each, axis=each.axis - 1) for each in windows]
    result = ops.reduce_window(kind, windows, x, type=tensor_type(shape, of) if of else None)
    return ops.from_channels_last(result) if is_channels_last else result


def windows_of(x: SSAValue, axes: int, *options: Any, ceil_mode: bool = False) -> list[Window]:
    """Returns the windows on x's last axes, from torch's sizes, strides, dilations and padding."""
    listed = ([each] * axes if isinstance(each, int) else list(each) * (axes // len(each)) for each in options)
    windows = []
    for axis, size, stride, dilation, padding in zip(range(rank(x) - axes, rank(x)), *listed, strict=True):
        # ceil_mode allows one more window that sticks out, provided that it starts inside x.
        after = min(padding + stride - 1, (size - 1) * dilation) if ceil_mode else padding
        windows.append(Window(axis, size, stride, dilation, padding, after))
    return windows


def _starts(call: Call, window: Window) -> SSAValue:
    """Returns the position of each window's first tap along its axis."""
    ops, places = call.ops, call.shape[window.axis]
    return ops("sub", ops("mul", ops.along(0, places, len(call.shape) - window.axis), window.stride), window.before)


def _maximum(call: Call, x: SSAValue, windows: Sequence[Window]) -> list[SSAValue]:
    """Returns each window's maximum, and its position among the flattened pooled axes."""
    ops, tap = call.ops, _slide(call, x, windows, "argmax")
    position = None
    for number, window in enumerate(windows):
        own = ops("rem", ops("div", tap, math.prod(each.size for each in windows[number + 1 :])), window.size)
        own = ops("add", ops("mul", ops.tensor(own, I64), window.dilation), _starts(call, window))
        position = own if position is None else ops("add", ops("mul", position, call.shape_of(0)[window.axis]), own)
    assert position is not None
    return [_slide(call, x, windows, "max"), position]


def _max_pool(
    axes: int,
    call: Call,
    x: SSAValue,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[SSAValue]:
    return _maximum(call, x, windows_of(x, axes, size, stride or size, dilation, padding, ceil_mode=ceil_mode))


def _avg_pool(
    axes: int,
    call: Call,
    x: SSAValue,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> SSAValue:
    ops, of = call.ops, call.opmath_element
    windows = windows_of(x, axes, size, stride or size, 1, padding, ceil_mode=ceil_mode)
    total = _slide(call, x, windows, "sum", of=of)
    divisor = ops.tensor(divisor_override or 1, I64)
    for window in () if divisor_override else windows:
        counted = window.before * count_include_pad  # on each side of x
        length: Operand = window.size
        if window.after > counted or window.before > counted:
            start = _starts(call, window)
            stop = ops("min", ops("add", start, window.size), call.shape_of(0)[window.axis] + counted)
            length = ops("sub", stop, ops("max", start, -counted))
        divisor = ops("mul", divisor, length)
    if call.element.is_storage_only:  # a product is accurate enough for 16 bits, and a constant's reciprocal is folded
        return call.promoted(ops("mul", total, ops("div", 1, ops.tensor(divisor, of))))
    return call.promoted(ops("div", total, ops.tensor(divisor, of)))


def _even_windows(call: Call, axes: int) -> list[Window] | None:
    """Returns the windows of an adaptive pooling, if they all have one size."""
    windows = []
    for axis in range(len(call.shape) - axes, len(call.shape)):
        length, places = call.shape_of(0)[axis], call.shape[axis]
        if not isinstance(length, int) or not isinstance(places, int) or not places or length % places:
            return None
        windows.append(Window(axis, length // places, length // places))
    return windows


def _uneven_windows(call: Call, axis: int, axes: int = 2) -> tuple[SSAValue, SSAValue, SSAValue]:
    """Returns each window's first position along an axis and its length, as columns, and a row that numbers the taps.

    They have this many `axes`. All windows get as many taps as the longest may have.
    """
    ops, length, places = call.ops, call.shape_of(0)[axis], call.shape[axis]
    if isinstance(length, int) and isinstance(places, int) and places:  # as constants, they cost no launch
        scaled = np.arange(places).reshape(-1, *[1] * (axes - 1)) * length
        starts, lengths = scaled // places, (scaled + length - 1) // places - scaled // places + 1
        of = I32 if length < 2**31 else I64
        column, taps = tensor_type(scaled.shape, of), ops.iota([1, int(lengths.max()), *[1] * (axes - 2)], 1, of)
        return ops.constant(starts, column), ops.constant(lengths, column), taps
    product = ops("mul", ops.along(0, places, axes), length)
    first, stop = ops("div", product, places), ops("div", ops("add", product, length + places - 1), places)
    return first, ops("sub", stop, first), ops.along(1, (length + places * 2 - 2) // places, axes)


def _pool_axes(call: Call, x: SSAValue, axes: Mapping[int, int], kind: str, of: Element) -> SSAValue:
    """Returns the windows' means or maxima along some axes, each of which `axes` maps to its place in x."""
    ops, windows = call.ops, {own: _uneven_windows(call, axis) for axis, own in axes.items()}
    for own, (starts, _, taps) in reversed(windows.items()):
        x = ops("take", x, ops("add", starts, taps), axis=own)
    x, tap_axes = ops.tensor(x, of), [own + number for number, own in enumerate(windows, 1)]
    for axis, own in zip(axes, tap_axes, strict=True):
        _, lengths, taps = _uneven_windows(call, axis, rank(x) - own + 1)
        x = ops("select", ops.compare(taps, "lt", lengths), x, identity_of(kind, of))
    x = ops("reduce", x, kind=kind, axes=tap_axes)
    for own, (_, lengths, _) in windows.items() if kind == "sum" else ():
        x = ops("div", x, ops.tensor(ops.reshape(lengths, [ops.shapes[lengths][0], *[1] * (rank(x) - 1 - own)]), of))
    return x


def _pool_unevenly(call: Call, x: SSAValue, axes: int, kind: str, of: Element) -> SSAValue:
    """Pools small tensors or windows in one kernel, and others an axis at a time, so the first gathers whole rows."""
    ops, is_channels_last = call.ops, rank(x) == axes + 2 and call.is_channels_last(x)
    x, size = ops.to_channels_last(x) if is_channels_last else x, count(call.shape_of(0))
    pooled = (axis for axis in range(rank(x) - axes, rank(x)) if call.shape[axis] != call.shape_of(0)[axis])
    places = {axis: axis - is_channels_last for axis in pooled}
    taps = count(tuple(ops.shapes[_uneven_windows(call, axis)[2]][1] for axis in places))
    is_small = places and any(isinstance(x, int) and x <= most for x, most in ((size, _SMALL), (taps, _FEW_TAPS)))
    for group in [places] if is_small else [dict([each]) for each in places.items()]:
        x = _pool_axes(call, x, group, kind, of)
    return ops.from_channels_last(x) if is_channels_last else x


def _uneven_argmax(call: Call, x: SSAValue, axes: int) -> SSAValue:
    """Returns the position of each window's maximum among the flattened pooled axes."""
    ops, shape, places = call.ops, call.shape_of(0), call.shape[-axes:]
    positions = ops.tensor(0, I64)
    for number, length in enumerate(shape[-axes:]):
        starts, lengths, taps = _uneven_windows(call, number - axes)
        taps, sizes = ops("add", starts, ops("min", taps, ops("sub", lengths, 1))), list[Dim]([1] * 2 * axes)
        sizes[number], sizes[axes + number] = ops.shapes[taps]
        positions = ops("add", ops("mul", positions, length), ops.reshape(ops.tensor(taps, I64), sizes))
    window = count(ops.shapes[positions][axes:])
    flat = ops.reshape(x, [*shape[:-axes], count(shape[-axes:])])
    gathered = ops("take", flat, ops.reshape(positions, [*places, window]), axis=-1)
    best = ops.tensor(ops("reduce", gathered, kind="argmax", axes=[-1]), I64)
    first = ops.reshape(ops("mul", ops.iota([count(places)]), window), places)
    return ops("take", ops.reshape(positions, [count((*places, window))]), ops("add", best, first), axis=0)


def _adaptive_max_pool(axes: int, call: Call, x: SSAValue, _: Any) -> list[SSAValue]:
    if windows := _even_windows(call, axes):
        return _maximum(call, x, windows)
    return [_pool_unevenly(call, x, axes, "max", call.element), _uneven_argmax(call, x, axes)]


def _adaptive_avg_pool(axes: int, call: Call, x: SSAValue, _: Any) -> SSAValue:
    if windows := _even_windows(call, axes):
        return _avg_pool(axes, call, x, [window.size for window in windows])
    return call.promoted(_pool_unevenly(call, x, axes, "sum", call.opmath_element))


for _axes in (2, 3):
    translates(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes))
    translates(f"avg_pool{_axes}d")(partial(_avg_pool, _axes))
    translates(f"adaptive_max_pool{_axes}d")(partial(_adaptive_max_pool, _axes))
    translates(f"_adaptive_avg_pool{_axes}d")(partial(_adaptive_avg_pool, _axes))
