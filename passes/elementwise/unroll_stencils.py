"""Unrolls a pooling with small windows into a kernel.map that gathers them, so that it can join what reads it."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.opf.windows import Window
from opfuse.dialects.values import element, static_shape
from opfuse.passes.common.absorb import MAX_INPUTS
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import SMALL_POINTS, most_ops
from opfuse.passes.elementwise.recompute import BYTE_COST, LAUNCH_COST, axes_through
from opfuse.passes.elementwise.unroll import COMBINERS, MAX_UNROLLED_POINTS, reads_once, with_source
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import Kind

_TAP_COST = 6  # the instructions of a gather
_COORDINATE_OPS = 5  # at most, for one tap along one axis
_SHORT_ROW, _FEW_TAPS = 8, 4
_SPARE_OPS = 8  # for what follows a view


def _stencil_of(y: OpResult) -> kernel.StencilOp:
    assert isinstance(y.op, kernel.StencilOp)
    return y.op


def _may_clamp(window: Window) -> bool:
    """Returns whether each window has an element of x, and a tap in the padding is nearest to one of them."""
    return not (window.before or window.after) or (
        window.dilation == 1 and max(window.before, window.after) < window.size
    )


def _tap_ops(op: kernel.StencilOp) -> int:
    return 2 + (len(op.prologue.block.ops) + 2 * len(op.prologue.arguments) + 1 if op.has_prologue else 0)


@predicate
def gathers_cheaply(y: OpResult) -> bool:
    """Whether a map that gathers each window costs less than a second kernel on the results would."""
    op, points = _stencil_of(y), math.prod(size or 0 for size in static_shape(y))
    kind, windows = op.option("kind"), op.windows()
    is_plain = op.weighted is None and len(op.results) == 1 and kind in COMBINERS and all(static_shape(op.x))
    if (
        not is_plain
        or not points
        or element(op.x).kind is Kind.BOOL
        or not (kind == "sum" or all(map(_may_clamp, windows)))
    ):
        return False
    cost = math.prod(window.size for window in windows) * (_TAP_COST + _tap_ops(op))
    return cost <= 2 * LAUNCH_COST / points + 3 * BYTE_COST * element(y).size


@predicate
def takes_in_windows(out: OpResult, x: SSAValue, y: OpResult) -> bool:
    """Whether a kernel or a view could take in the unrolled stencil. It reads x, a reshape of y or y itself."""
    op, reader, windows = _stencil_of(y), out.op, _stencil_of(y).windows()
    taps = math.prod(each.size for each in windows)
    steps = taps * _tap_ops(op) + len(op.epilogue.block.ops)
    steps += sum(2 + each.size * (_COORDINATE_OPS if each.before or each.after else 2) for each in windows)
    if taps > MAX_UNROLLED_POINTS or axes_through(x, y) is None:
        return False
    if not isinstance(reader, kernel.DomainKernel):
        return steps + _SPARE_OPS <= most_ops(taps) and not (isinstance(reader, opf.SliceOp) and reader.bounds)
    fits = (
        steps + len(reader.body.block.ops) <= most_ops(taps) and len(op.operands) + len(reader.operands) <= MAX_INPUTS
    )
    regathers = len(folds_of(reader.body)) > 1 and math.prod(size or 0 for size in static_shape(y)) > SMALL_POINTS
    return fits and not regathers and reads_once(reader, x)


@predicate
def has_short_rows_of_windows(y: OpResult) -> bool:
    """Whether a large result has rows of a few small windows. Only a map's vectors span rows."""
    windows, shape = _stencil_of(y).windows(), [size or 0 for size in static_shape(y)]
    is_short = windows[-1].axis == len(shape) - 1 and windows[-1].size > 1 and shape[-1] < _SHORT_ROW
    return is_short and math.prod(each.size for each in windows) <= _FEW_TAPS and math.prod(shape) > SMALL_POINTS


@builder
def reading_gathered(rewrite: Rewrite, x: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a copy of the matched op that reads x from the unrolled stencil."""
    return with_source(rewrite, x, y, gathered_windows(rewrite, y))


@builder
def gathered_windows(rewrite: Rewrite, y: OpResult) -> SSAValue:
    """Returns the result of a map that does the stencil's work."""
    op, body = _stencil_of(y), RegionBuilder(rewrite)
    rewrite.shapes.visit(op)
    (given,), is_sum, own = op.epilogue.given, op.option("kind") == "sum", body.coordinates(len(static_shape(y)))
    terms = []
    for taps in product(*(_taps(body, op, window, own[window.axis]) for window in op.windows())):
        moved = {window.axis: position for window, (position, _) in zip(op.windows(), taps, strict=True)}
        at = [moved.get(axis, each) for axis, each in enumerate(own)]
        term = body.load(op.x, at)
        if op.has_prologue:
            known = {each: body.load_broadcast(each, at) for each in op.prologue.pointwise_inputs()}
            (term,) = body.include(op.prologue, [term], known)
        for _, is_inside in taps:
            term = term if is_inside is None else body("select", is_inside, term, 0)
        terms.append(body.convert(term, element(given)) if is_sum else term)
    total = reduce(lambda a, b: body(COMBINERS[op.option("kind")], a, b), terms)
    yielded = body.include(op.epilogue, [total])
    return body.finish(kernel.MapOp, yielded, [y.type], rewrite.shapes[y], location=op.location).results[0]


def _taps(
    body: RegionBuilder, op: kernel.StencilOp, window: Window, place: SSAValue
) -> list[tuple[SSAValue, SSAValue | None]]:
    """Returns each tap's position along the window's axis and, where its term must be zeroed, whether it is inside.

    A load gives 0 in the padding, which suits a sum with no prologue. An extreme repeats the nearest element instead.
    """
    length, places = (static_shape(each)[window.axis] or 0 for each in (op.x, op.results[0]))
    start, taps = place if window.stride == 1 else body("mul", place, window.stride), []
    for offset in range(-window.before, window.reach + 1 - window.before, window.dilation):
        position, is_inside = body("add", start, offset) if offset else start, None
        clamped = body("max", position, 0) if offset < 0 else position
        if (places - 1) * window.stride + offset >= length:
            clamped = body("min", clamped, length - 1)
        if op.option("kind") != "sum":
            position = clamped
        elif op.has_prologue and clamped is not position:
            is_inside = body("compare", clamped, position, predicate="eq")
        taps.append((position, is_inside))
    return taps
