"""Plans a scatter of a few whole rows, in which a warp looks through the indices: see wide_rows.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.prefetch import Prefetch, plan_prefetch
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct

_WARPS = 8
_MAX_PER_LANE = 16  # indices
_MAX_SERIAL = 256  # vectors that a thread loads if one row takes all the updates
_RESIDENT_WARPS = 24  # on a multiprocessor
_LARGE_BYTES = 4 << 20  # of an operand that is worth a copy to align it


class WideRowsParams(Struct):
    x: Annotated[Operand, "Operand<RANK>"]
    indices: Annotated[Operand, "Operand<RANK>"]
    updates: Annotated[Operand, "Operand<RANK>"]
    out: Annotated[Operand, "Operand<RANK>"]
    sizes: Annotated[Sequence[Divisor], "Divisor[RANK]"]  # of `out`, or of the updates
    columns: int
    strips: Divisor  # in a row
    all_strips: int
    in_place: bool
    prefetch: Prefetch
    loads_early: bool  # the indices and the updates, before the previous kernel ends


@dataclass(frozen=True)
class _Shape:
    width: int
    vectors: int
    lanes: int
    split: int
    strips: int
    warps: int
    by_update: bool


def _is_aligned(view: View, width: int) -> bool:
    return width == 1 or view.has_aligned_rows(view.element.bytes_for(width))


def _width(out: View) -> int:
    width = math.gcd(min(ALIGNMENT // out.element.size, 8), out.shape[-1])
    while not _is_aligned(out, width):
        width //= 2
    return width


def _copies_first(scatter: Scatter) -> bool:
    """Returns whether x is large, is mostly left alone, and gets too little of each warp for a fast copy."""
    x, width = scatter.x, _width(scatter.out)
    is_narrow = not _is_aligned(x, width) or x.element.bytes_for(width) < 4 or abs(x.strides[-1]) > 1
    is_narrow |= scatter.sizes[1] > _MAX_SERIAL // 4
    return x != scatter.out and x.distinct_bytes >= _LARGE_BYTES and scatter.sizes[1] < scatter.rows and is_narrow


def _shape(plan: Plan, scatter: Scatter) -> _Shape:
    (batches, length, columns), out, wave = scatter.sizes, scatter.out, _RESIDENT_WARPS * plan.device.multiprocessors
    is_in_place = scatter.x == out or _copies_first(scatter)
    by_update = is_in_place and length < scatter.rows and length <= _MAX_SERIAL
    rows, width = batches * (length if by_update else scatter.rows), _width(out)
    lanes = min(power_of_two(columns // width), 32)
    most = min(32 // width // (2 if out.element.size == 8 else 1), 8, max(4 * scatter.rows // length, 8 // width))
    most = min(most, max(_MAX_SERIAL // length, 4 // width, 1))
    vectors = min(max(rows * ceil_div(columns, lanes * width) // wave, 1), most, ceil_div(columns, lanes * width))
    vectors = power_of_two(vectors + 1) // 2
    strips = ceil_div(columns, vectors * lanes * width)
    spare = min(power_of_two(wave // (rows * strips) + 1) // 2, power_of_two(ceil_div(length, 64)))
    split = 1 if by_update else min(max(spare, power_of_two(ceil_div(length, _MAX_SERIAL))), _WARPS)
    return _Shape(width, vectors, lanes, split, strips, rows * strips * split, by_update)


def wide_rows_nanoseconds(plan: Plan, scatter: Scatter) -> float:
    (_, length, columns), size = scatter.sizes, scatter.out.element.size
    if not scatter.moves_rows or columns == 1 or length > 32 * _WARPS * _MAX_PER_LANE or not scatter.has_short_offsets:
        return math.inf
    shape = _shape(plan, scatter)
    waves = shape.warps / (_RESIDENT_WARPS * plan.device.multiprocessors)
    trips = length / scatter.rows / (shape.split * 32 // shape.lanes * 8 // shape.vectors)
    copied = scatter.copied_bytes * _copies_first(scatter)
    touched = scatter.copied_bytes - copied or min(scatter.updates.count, scatter.out.count) * size
    moving = (2 * touched + scatter.updates.count * size) / 3200
    moving += 0.005 * scatter.updates.count * (abs(scatter.updates.strides[-1]) > 1)  # a sector for each element
    waiting, start = max(waves, 1) * 450 * max(trips - 1, 0), 1100 + copied / 1700
    if shape.split == 1:
        return start + max(moving, waves * (900 + 1.5 * length) + waiting)
    return start + moving + waiting + waves * (950 + 190 * shape.width * shape.vectors)


def plan_wide_rows(plan: Plan, scatter: Scatter) -> None:
    if _copies_first(scatter):
        scatter = replace(scatter, x=plan.copy(scatter.x, scatter.out))
    assert scatter.indices is not None
    shape, (_, length, columns), sizes = _shape(plan, scatter), scatter.sizes, scatter.out.shape
    rank, per_lane = len(sizes), power_of_two(ceil_div(length, 32 * shape.split))
    x_at, indices, updates, out = (
        Operand.of(view, rank) for view in (scatter.x, scatter.indices, scatter.updates, scatter.out)
    )
    depth = min(8 // shape.vectors, power_of_two(max(ceil_div(4 * length, scatter.rows), length // 16)))
    threads = (shape.width, shape.vectors, depth, shape.lanes, shape.split, per_lane)
    aligned = (*(_is_aligned(view, shape.width) for view in (scatter.x, scatter.updates)), shape.by_update)
    plan.launch(
        f"{scatter.name}_wide_rows",
        "kernels/scatter/wide_rows.cuh",
        scatter.source,
        instance("WideRowsScatter", "Spec", scatter.indices.element, rank, scatter.axis, *threads, *aligned),
        blocks=ceil_div(shape.warps, _WARPS),
        threads=32 * _WARPS,
        params=WideRowsParams(
            x=x_at,
            indices=indices,
            updates=updates,
            out=out,
            sizes=[*map(Divisor.of, scatter.updates.shape if shape.by_update else sizes)],
            columns=columns,
            strips=Divisor.of(shape.strips),
            all_strips=shape.warps // shape.split,
            in_place=scatter.x == scatter.out,
            prefetch=plan_prefetch(
                plan,
                ceil_div(shape.warps, _WARPS),
                scatter.indices,
                scatter.updates,
                None if scatter.x == scatter.out else scatter.x,
            ),
            loads_early=scatter.loads_early(plan) and shape.warps <= _RESIDENT_WARPS * plan.device.multiprocessors,
        ),
        specialise=True,
    )
