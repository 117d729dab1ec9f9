"""Writes the `Body` of a kernel.stencil, and chooses the tile of windows that each thread computes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import BodyWriter, StoringWriter, flags, instance, struct
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.map.tiling import Access, TileOrder, Tiling, lanes_for
from opfuse.backends.cuda.params import Operand, Operands, Struct
from opfuse.dialects.kernel import StencilOp, StencilSpec
from opfuse.dialects.opf.windows import Window
from opfuse.dialects.values import element

_THREADS, _LANES = 128, 32
_SHORT_ROW = 32  # windows
_TILE_BYTES = 128  # of accumulators in a thread
_TILES_PER_MULTIPROCESSOR = 256  # tiles shrink until there are this many
_MAX_ROWS = 8  # of a tile
_MAX_UNROLLED_TAPS = 32
_MAX_WEIGHTS = 64  # that a step holds in registers
_MAX_PATCH = 64  # elements along one axis
_GROUP_BYTES = 256  # a block takes this much of each pixel's channels, so that it covers many neighbouring pixels
_LEAST_PERMUTED = 1 << 16  # elements; the layout of fewer does not matter
_LEAST_COPIED_BYTES = 2 << 20
_MOST_UNCOPIED_OVERLAP = 4  # windows over an element
_WORTH_A_COPY = 1 << 20  # multiplications, from which the weights are first made contiguous along the channels


class StencilParams(Struct):
    x: Annotated[Operand, "Operand<AXES>"]
    weights: Annotated[Operand, "Operand<AXES>"]  # its strides are those from window to window
    tap_strides: Annotated[Sequence[int], "i64[AXES]"]  # of the weights
    padding: Annotated[Sequence[int], "i64[AXES]"]
    # The number of tiles along each axis. Those of the last axis come in groups, whose number follows the first axis.
    grid: Annotated[Sequence[Divisor], "Divisor[AXES + 1]"]
    tiles: TileOrder
    operands: Annotated[Operands, "Operands<Body, AXES>"]
    prologue: Annotated[Operands, "Operands<Prologue, AXES>"]  # its output is never accessed


@dataclass(frozen=True)
class _Share:
    """A thread's share of one axis: `WindowAxis` of stencil.cuh."""

    window: Window
    tile: int = 1
    taps: int = 1
    spacing: int = 1  # between the rows of a tile

    def __str__(self) -> str:
        window, is_padded = self.window, bool(self.window.before or self.window.after)
        rest = (is_padded, self.spacing) if self.spacing > 1 else (True,) * is_padded
        return instance("WindowAxis", window.size, window.stride, window.dilation, self.tile, self.taps, *rest)

    def threads(self, length: int) -> int:
        return ceil_div(length, self.tile * self.spacing) * self.spacing


def stencil_source(op: StencilOp) -> str:
    writer = StoringWriter(op.epilogue, op.epilogue.arguments, range(len(op.results)), op.epilogue.given)
    term = element(op.epilogue.given[0] if op.option("kind") == "sum" else op.x).compute
    members = [
        f"using T = {element(op.x)};",
        f"using Term = {term};",
        f"using Fold = fold::{op.option('kind').title()};",
        *flags(WEIGHTED=op.weighted),
    ]
    return "\n".join([_prologue_source(op), struct("Body", op, [*writer.types(), *members, *writer.apply()])])


def _prologue_source(op: StencilOp) -> str:
    if not op.has_prologue:
        return "using Prologue = NoPrologue;"
    writer = BodyWriter(op.prologue, op.prologue.arguments, [0], op.prologue.given)
    return struct("Prologue", op, [*writer.types(), *writer.apply()])


def _share(window: Window, tile: int, most_taps: int = _MAX_UNROLLED_TAPS) -> _Share:
    """Returns a share that takes as many taps at a step as registers allow. Their number divides the window's."""
    while (tile - 1) * window.stride >= _MAX_PATCH:
        tile //= 2
    room = (_MAX_PATCH - 1 - (tile - 1) * window.stride) // window.dilation + 1
    return _Share(window, tile, max(taps for taps in range(1, min(most_taps, room) + 1) if window.size % taps == 0))


def _rows(length: int, most: int) -> int:
    """Returns the tile's size along an axis, which weighs the rows wasted past its end against each tile's overhead."""
    return min(range(1, most + 1), key=lambda rows: ceil_div(length, rows) * (rows + 2))


def _spaced_rows(window: Window, rows: int, length: int, most: int) -> _Share:
    """Returns a share of windows that do not overlap, with which a warp's threads take rows that follow one another."""
    widest = power_of_two(ceil_div(2 * _LANES, length))
    spacings = [1 << log for log in reversed(range(widest.bit_length()))]
    options = (replace(_share(window, tile), spacing=each) for tile in range(1, most + 1) for each in spacings)
    return min(
        options, key=lambda each: each.threads(rows) * (each.tile + 2) * (1 + _LANES / 8 / each.spacing / length)
    )


def _stores_vectors(domain: Domain, width: int) -> bool:
    """Returns whether the results take wide stores. An input that needs scalar loads is not worth a narrower tile."""
    return replace(domain, pointwise=domain.pointwise[domain.inputs :]).is_vectorised(width)


def _width(x: View, domain: Domain, across: Window | None, down: Window, most: int) -> int:
    """Returns the tile's size along the last axis, whose window, if it has one, is `across`."""
    width = 1 << min(domain.max_vector_width(), ALIGNMENT // x.element.size, most).bit_length() - 1
    if across is not None:  # threads access single elements, so a wide tile spreads a warp over many cache lines
        width = power_of_two(width // across.stride // min(down.size, 2))
        if across.stride >= across.size > 1 and down.size > 1 and _load_width(x, _share(across, width)) == 1:
            return 1  # the windows share no loads, and the tile's rows keep enough of them in flight
        return width if _stores_vectors(domain, width) else min(width, 4)
    width = min(width, 4) if down.stride == 1 else width  # overlapping windows gain more from a longer run of pixels
    while width > 1 and (x.shape[-1] % width or not x.has_aligned_rows(x.element.bytes_for(width))):
        width //= 2
    return width


def _shares(
    plan: Plan, x: View, domain: Domain, windows: dict[int, Window], weights: View | None
) -> tuple[list[_Share], int]:
    """Returns the share of each axis, and the axis beside the last that the tile spans.

    A tile's rows share their weights, so that axis must have a window, or be one along which they do not vary.
    """
    *outer, last = range(len(x.shape))
    shares = [_Share(windows.get(axis, Window(axis))) for axis in range(last + 1)]
    shares_nothing = not weights and all(each.reach < each.stride for each in windows.values())
    has_short_rows = last in windows and domain.shape[last] < _SHORT_ROW and (len(windows) <= 2 or shares_nothing)
    allowed = [
        axis for axis in outer if axis in windows or not weights or (has_short_rows and not weights.strides[axis])
    ]
    stored = [axis for axis in outer if domain.views[-1].strides[axis] == 1]  # lanes step along it, not a tile's rows
    ranks = [(axis not in stored, domain.shape[axis] > 1, shares[axis].window.size > 1, axis) for axis in allowed]
    row = max(ranks)[-1] if ranks else 0
    fills_the_gpu = int(math.prod(domain.shape) / (_TILES_PER_MULTIPROCESSOR * plan.device.multiprocessors))
    points = max(min(_TILE_BYTES // max(x.element.size, 4), fills_the_gpu), 1)

    width, down = _width(x, domain, windows.get(last), shares[row].window, points), shares[row].window
    if has_short_rows and allowed and domain.shape[row] > 1 and not _stores_vectors(domain, width):
        width = 1  # scalar stores fill their sectors only if neighbouring threads take neighbouring windows
    shares[last] = _share(shares[last].window, width)
    across = shares[last].threads(domain.shape[last])
    is_apart = row not in windows or (across < _LANES // 2 and down.reach < down.stride and not weights)
    if allowed and (width == 1 or across < _LANES // 2) and last in windows and is_apart and row not in stored:
        taps, length = math.prod(each.size for each in windows.values()), math.prod(domain.shape[row + 1 : -1]) * across
        most = max(min(points // width, _MAX_ROWS, _MAX_PATCH // taps), 1)
        shares[row] = _spaced_rows(down, domain.shape[row], length, most)
    elif allowed:
        # Rows that share no elements crowd L1, unless their loads are wide.
        is_crowded = last in windows and (x.element.size < 4 if down.size == 1 else down.stride >= max(down.size, 3))
        most = max(_load_width(x, shares[last]) // (2 * down.size), 1) if is_crowded else _MAX_ROWS
        rows = _rows(domain.shape[row], 1 if row in stored else min(points // width, most))
        weights_per_tap = shares[last].taps if last in windows else width
        shares[row] = _share(down, rows, min(_MAX_UNROLLED_TAPS, _MAX_WEIGHTS // weights_per_tap))
    return shares, row


def _load_width(x: View, share: _Share) -> int:
    """Returns how many elements a load may take, if a window slides along the last axis: patches must align alike."""
    window, width = share.window, ALIGNMENT // x.element.size
    starts = (share.tile * window.stride, share.taps if share.taps < window.size else 0, x.shape[-1])
    is_dense = window.dilation == 1 and window.size >= window.stride and window.size > 1
    width = math.gcd(width, *starts) if is_dense else 1
    while width > 1 and not (x.strides[-1] == 1 and x.has_aligned_rows(x.element.bytes_for(width))):
        width //= 2
    return width


def _grid(shape: Sequence[int], shares: Sequence[_Share], most_in_group: int) -> list[int]:
    first, *middle, last = (share.threads(size) for size, share in zip(shape, shares, strict=True))
    divisors = (group for group in range(min(most_in_group, last), most_in_group // 3, -1) if last % group == 0)
    group = next(divisors, last)
    return [first, last // group, *middle, group]


def _reach(view: View, shares: Sequence[_Share]) -> int:
    """Returns a bound on the coordinates and offsets that a thread computes for the view, padding included."""
    pairs = ((share.window, share.tile * share.spacing) for share in shares)
    margins = (x.before + x.after + x.reach + x.stride * tile + ALIGNMENT * (x.size > 1) for x, tile in pairs)
    axes = zip(view.shape, view.strides, margins, strict=True)
    return sum((size + margin) * max(abs(stride), 1) for size, stride, margin in axes)


def _order(x: View, result: View, numbered: Iterable[int]) -> tuple[list[int], Tiling | None]:
    """Returns an order of the axes in which x's loads coalesce, and the tiling that the results' stores then need.

    The `numbered` axes must stay in their order.
    """
    given, read = list(range(len(x.shape))), Access(x, tuple(map(abs, x.strides)))
    if x.count < _LEAST_PERMUTED or not result.count or read.inner_first == sorted(read.inner_first, reverse=True):
        return given, None
    written = result.permuted(order := read.in_order(given))
    if tiling := Tiling.of(written.shape, [Access(written, written.strides, is_output=True)]):
        order = [order[axis] for axis in tiling.order(len(order))]
    places = [order.index(axis) for axis in sorted(numbered)]
    return (order, tiling) if places == sorted(places) else (given, None)


def plan_stencil(plan: Plan, kernel: Kernel[StencilSpec]) -> None:
    """Large results that lie across x are stored in x's order and then copied, where that beats scalar stores.

    It does for narrow results, and for windows that overlap much, which share their loads only in x's order.
    """
    x, result = kernel.tensors()[0], kernel.outputs[0]
    numbered = [window.axis for window in kernel.spec.windows if kernel.spec.numbers_taps]
    overlap = math.prod(window.size / window.stride for window in kernel.spec.windows)
    gains = result.element.size < 4 or overlap > _MOST_UNCOPIED_OVERLAP
    if not gains or result.distinct_bytes < _LEAST_COPIED_BYTES or _order(x, result, numbered)[1] is None:
        _plan_windows(plan, kernel)
        return
    order = Access(x, tuple(map(abs, x.strides))).in_order(range(len(x.shape)))
    shape, inverse = [result.shape[axis] for axis in order], sorted(order, key=order.__getitem__)
    stored = [plan.allocate(shape, each.element).permuted(inverse) for each in kernel.outputs]
    _plan_windows(plan, replace(kernel, outputs=stored))
    for written, wanted in zip(stored, kernel.outputs, strict=True):
        plan.copy(written, wanted)


def _plan_windows(plan: Plan, kernel: Kernel[StencilSpec]) -> None:
    tensors, windows = kernel.tensors(), {window.axis: window for window in kernel.spec.windows}
    x, weights = tensors[0], tensors[1] if kernel.spec.weighted else None
    shape = kernel.outputs[0].shape
    before = [view.broadcast(x.shape) for view in tensors[kernel.spec.prologue_positions]]
    views = [view.broadcast(shape) for view in (*tensors[kernel.spec.prologue_positions.stop :], *kernel.outputs)]
    if len(shape) == 1:
        x, weights, views = x.with_axis(0), weights and weights.with_axis(0), [view.with_axis(0) for view in views]
        shape, windows, before = (1, *shape), {1: replace(windows[0], axis=1)}, [view.with_axis(0) for view in before]
    order, tiling = _order(x, views[-1], windows if kernel.spec.numbers_taps else ())
    x, weights, shape = x.permuted(order), weights and weights.permuted(order), tuple(shape[axis] for axis in order)
    before, views = ([view.permuted(order) for view in each] for each in (before, views))
    windows = {order.index(axis): replace(each, axis=order.index(axis)) for axis, each in windows.items()}
    domain = Domain(shape, tuple(views), len(views) - len(kernel.outputs), tuple(range(len(views))))
    shares, row = _shares(plan, x, domain, windows, weights)
    rank, width, has_channels = len(shape), shares[-1].tile, len(shape) - 1 not in windows
    taps = math.prod(window.size for window in windows.values())

    mode, tap_strides = "BROADCAST", [0] * rank
    if weights is not None:
        plan.steps[-1].flops = 2 * taps * math.prod(shape)
        if has_channels and weights.strides[-1]:
            if weights.strides[-1] != 1 and taps * math.prod(shape) >= _WORTH_A_COPY:
                weights = plan.contiguous_copy(weights)
            mode = "CONTIGUOUS" if weights.has_aligned_rows(weights.element.bytes_for(width)) else "STRIDED"
        tap_strides = [stride * (axis in windows) for axis, stride in enumerate(weights.strides)]
        weights = replace(weights, strides=tuple(a - b for a, b in zip(weights.strides, tap_strides, strict=True)))

    grid = _grid(shape, shares, _GROUP_BYTES // x.element.bytes_for(width) if has_channels and not tiling else 0)
    lanes = lanes_for(x.element.bytes_for(width * shares[-1].window.stride), strays_are_stored=True)
    modes = instance("Tiled", domain.access_modes(width)) if tiling else domain.access_modes(width)
    reach = max(
        math.prod(grid) + _THREADS, *(_reach(view, shares) for view in (x, weights, *before) if view is not None)
    )
    x_width = width if has_channels else _load_width(x, shares[-1])
    layout = ("i32" if reach < 2**31 else "i64", modes, x_width, x.strides[-1] == 1, mode)
    lead = -shares[-1].window.before % x_width
    sliding = sum(any(view.strides[axis] for axis in windows) << number for number, view in enumerate(before))
    plan.launch(
        kernel.name,
        "kernels/stencil/stencil.cuh",
        kernel.source,
        instance(
            "Stencil", "Body", "Prologue", sliding, instance("Types", *shares), row, *layout, *[lead] * bool(lead)
        ),
        blocks=ceil_div(math.prod(grid), _THREADS),
        threads=_THREADS,
        params=StencilParams(
            x=Operand.of(x, rank),
            weights=Operand.of(weights, rank),
            tap_strides=tap_strides,
            padding=[share.window.before for share in shares],
            grid=[Divisor.of(size) for size in grid],
            tiles=tiling.tiles([grid[0], *grid[2:]], lanes) if tiling else TileOrder.of(),
            operands=Operands.of(views, rank),
            prologue=Operands.of([*before, x], rank),
        ),
        is_tuned=not before,
        specialise=domain.is_worth_specialising,
    )


STENCIL = Family(StencilSpec, stencil_source, plan_stencil)
