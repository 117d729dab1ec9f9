"""StableHLO's ops with a region: reductions, windows and sorts. The region must be one that JAX writes."""

import itertools
import math
from functools import reduce

import numpy as np
from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.locations import name_of
from opfuse.dialects.opf.windows import Window
from opfuse.dialects.values import element, rank, splat
from opfuse.passes.importing.builder import Unsupported, for_element
from opfuse.passes.importing.stablehlo.plain import ELEMENTWISE, padded, sliced
from opfuse.passes.importing.stablehlo.table import Source, attribute, shape, translates
from opfuse.reference.numerics import fold, working_dtype
from opfuse.support.elements import I1

_KINDS = {"add": "sum", "mul": "prod", "max": "max", "min": "min", "or": "max", "and": "min"}
_MOST_DEPTH, _WIDEST_WINDOW = 6, 64


def _formula(value: SSAValue, depth: int = _MOST_DEPTH) -> str:
    """Such as `add($0, $1)`, over the region's arguments."""
    if isinstance(value, BlockArgument):
        return "?" if isinstance(value.block.parent_op(), func.FuncOp) else f"${value.index}"
    op = value.owner
    assert isinstance(op, Operation)
    name = name_of(op).removeprefix("stablehlo.")
    if name in ("constant", "arith.constant"):
        return str(float(attribute(op, "value")[0]))
    name = attribute(op, "comparison_direction", name)
    return f"{name}({', '.join(_formula(operand, depth - 1) for operand in op.operands)})" if depth else "?"


def formulas(source: Source) -> list[str]:
    terminator = source.op.regions[0].block.last_op
    return [_formula(value) for value in (terminator.operands if terminator else ())]


def _combiner(source: Source) -> str:
    """The elementwise op that a reduction's region applies."""
    for name, own in ELEMENTWISE.items():
        is_bitwise = own in ("and", "or") and source.element is not I1
        if own in _KINDS and not is_bitwise and formulas(source) in ([f"{name}($0, $1)"], [f"{name}($1, $0)"]):
            return for_element(own, source.element)
    raise Unsupported("its region is not a sum, a product, a maximum or a minimum")


def combining_kind(source: Source) -> str:
    """The kind of reduction that the op's region stands for."""
    return _KINDS[_combiner(source)]


def _is_identity(start: SSAValue, kind: str) -> bool:
    """Whether an initial value is the one that opf.reduce of this kind starts from."""
    return bool(splat(start) == fold(kind, np.empty(0, working_dtype(element(start))), [0]).item())


def _is_iota(x: SSAValue, axis: int) -> bool:
    return isinstance(x.owner, opf.IotaOp) and x.owner.axis_of(x) == axis


def _arg_reduce(
    source: Source, x: SSAValue, positions: SSAValue, start: SSAValue, start_at: SSAValue
) -> tuple[SSAValue, SSAValue]:
    """Translates an argmax or an argmin, and returns the extreme values and their indices."""
    axes, ops = source("dimensions"), source.ops
    for kind, beats in (("max", "GT"), ("min", "LT")):
        wins = f"or({beats}($0, $2), NE($0, $0))"
        wanted = [f"select({wins}, $0, $2)", f"select(or({wins}, and(EQ($0, $2), LT($1, $3))), $1, $3)"]
        if formulas(source) != wanted or len(axes) != 1 or not _is_iota(positions, axes[0]):
            continue
        if not shape(x)[axes[0]]:
            return ops.broadcast(start, source.shape), ops.broadcast(start_at, source.shape)
        at = ops("reduce", x, kind=f"arg{kind}", axes=axes, type=source.op.result_types[1])
        best = ops("reduce", x, kind=kind, axes=axes)
        if _is_identity(start, kind) and (index := splat(start_at)) is not None and index >= 0:
            return best, at
        # The region is applied once more, to the initial values and the result.
        start_wins = ops("or", ops.compare(start, beats.lower(), best), ops.compare(start, "ne", start))
        wins_tie = ops("and", ops.compare(start, "eq", best), ops.compare(start_at, "lt", at))
        return ops("select", start_wins, start, best), ops("select", ops("or", start_wins, wins_tie), start_at, at)
    raise Unsupported("it reduces two tensors, and is not an argmax or an argmin")


@translates("reduce")
def _reduce(source: Source, x: SSAValue, *others: SSAValue) -> SSAValue | tuple[SSAValue, SSAValue]:
    if len(others) == 3:
        return _arg_reduce(source, x, *others)
    name, axes = _combiner(source), source("dimensions")
    if not axes:  # XLA then ignores the initial value
        return x
    reduced = source.ops("reduce", x, kind=_KINDS[name], axes=axes)
    return reduced if _is_identity(others[0], _KINDS[name]) else source.ops(name, reduced, others[0])


@translates("reduce_window")
def _reduce_window(source: Source, x: SSAValue, *others: SSAValue) -> SSAValue:
    """JAX's cumsum is a window as long as the axis, which would take quadratic time as it stands."""
    name, start, ones = _combiner(source), others[0], [1] * rank(x)
    window, strides, padding = source("window_dimensions"), source("window_strides", ones), source("padding")
    lows, highs = (padding[::2], padding[1::2]) if padding else ([0] * rank(x), [0] * rank(x))
    dilations = source("window_dilations", ones)
    if source("base_dilations", ones) != ones:
        raise Unsupported("it dilates its operand")
    axis, reach = max(range(rank(x)), key=window.__getitem__, default=0), [size - 1 for size in window]
    is_whole_axis = rank(x) and strides == dilations == ones and math.prod(window) == window[axis] == shape(x)[axis]
    is_running = is_whole_axis and sorted((lows, highs)) == [[0] * rank(x), reach]
    if is_running and name in ("add", "mul") and _is_identity(start, _KINDS[name]):
        return source.ops("cumsum" if name == "add" else "cumprod", x, axis=axis, reverse=any(highs))
    if is_running and _KINDS[name] in ("max", "min") and _is_identity(start, _KINDS[name]):
        extreme = opf.CummaxOp if _KINDS[name] == "max" else opf.CumminOp
        return source.ops.insert(extreme.of([x], axis=axis, reverse=any(highs))).results[0]
    windows = [Window(*each) for each in zip(range(rank(x)), window, strides, dilations, lows, highs, strict=True)]
    windows = [each for each in windows if each != Window(each.axis)]
    is_pooling = _KINDS[name] != "prod" and _is_identity(start, _KINDS[name]) and min(lows + highs, default=0) >= 0
    if windows and is_pooling and not is_running:
        return source.ops.reduce_window(_KINDS[name], windows, x)
    if math.prod(window) > _WIDEST_WINDOW:
        raise Unsupported(f"it is not a scan or a pooling, and its window has more than {_WIDEST_WINDOW} elements")
    x = padded(source, x, start, lows, highs)
    spans = [max((count - 1) * step + 1, 0) for count, step in zip(source.shape, strides, strict=True)]
    taps = (range(0, size * gap, gap) for size, gap in zip(window, dilations, strict=True))
    shifted = (
        sliced(source, x, offsets, [offset + span for offset, span in zip(offsets, spans, strict=True)], strides)
        for offsets in itertools.product(*taps)
    )
    return source.ops(name, reduce(lambda a, b: source.ops(name, a, b), shifted), start)


@translates("sort")
def _sort(source: Source, keys: SSAValue, *others: SSAValue) -> list[SSAValue]:
    """JAX's key makes -0 equal to 0 and every NaN the greatest, as opf.sort has them."""
    ops, axis = source.ops, source("dimension", -1) % rank(keys)
    for key in ("{0}", "select(NE({0}, {0}), nan, select(EQ({0}, 0.0), 0.0, {0}))"):
        for order in ("LT", "GT"):
            if formulas(source) == [f"{order}({key.format('$0')}, {key.format('$1')})"]:
                values, at = ops("sort", keys, axis=axis, descending=order == "GT")
                moved = (
                    ops.tensor(at, element(x)) if _is_iota(x, axis) else ops("take_along", x, at, axis=axis)
                    for x in others
                )
                return [values, *moved]
    raise Unsupported("it does not order by its first operand alone")
