"""Plans a scatter of a few whole rows, in which a warp looks through the indices: see wide_rows.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct

_WARPS = 8
_MAX_PER_LANE = 16  # indices
_RESIDENT_WARPS = 24  # on a multiprocessor
_LARGE_BYTES = 4 << 20  # of an operand that is worth a copy to align it


class WideRowsParams(Struct):
    x: Annotated[Operand, "Operand<RANK>"]
    indices: Annotated[Operand, "Operand<RANK>"]
    updates: Annotated[Operand, "Operand<RANK>"]
    out: Annotated[Operand, "Operand<RANK>"]
    sizes: Annotated[Sequence[Divisor], "Divisor[RANK]"]  # of `out`
    columns: int
    strips: Divisor  # in a row
    all_strips: int
    in_place: bool
    loads_early: bool  # the indices and the updates, before the previous kernel ends


@dataclass(frozen=True)
class _Shape:
    width: int
    vectors: int
    lanes: int
    split: int
    strips: int
    warps: int


def _is_aligned(view: View, width: int) -> bool:
    return width == 1 or view.has_aligned_rows(view.element.bytes_for(width))


def _shape(plan: Plan, scatter: Scatter) -> _Shape:
    (batches, length, columns), out, wave = scatter.sizes, scatter.out, _RESIDENT_WARPS * plan.device.multiprocessors
    rows = batches * scatter.rows
    width = math.gcd(min(ALIGNMENT // out.element.size, 8), out.shape[-1])
    while not _is_aligned(out, width):
        width //= 2
    lanes = min(power_of_two(columns // width), 32)
    most = min(32 // width // (2 if out.element.size == 8 else 1), 8, max(4 * scatter.rows // length, 8 // width))
    vectors = min(max(rows * ceil_div(columns, lanes * width) // wave, 1), most, ceil_div(columns, lanes * width))
    vectors = power_of_two(vectors + 1) // 2
    strips = ceil_div(columns, vectors * lanes * width)
    spare = min(power_of_two(wave // (rows * strips) + 1) // 2, power_of_two(ceil_div(length, 64)))
    split = min(max(spare, power_of_two(ceil_div(length, 16 * _MAX_PER_LANE))), _WARPS)
    return _Shape(width, vectors, lanes, split, strips, rows * strips * split)


def wide_rows_nanoseconds(plan: Plan, scatter: Scatter) -> float:
    (_, length, columns), size = scatter.sizes, scatter.out.element.size
    if not scatter.moves_rows or columns == 1 or length > 32 * _WARPS * _MAX_PER_LANE or not scatter.has_short_offsets:
        return math.inf
    shape = _shape(plan, scatter)
    waves = shape.warps / (_RESIDENT_WARPS * plan.device.multiprocessors)
    trips = length / scatter.rows / (shape.split * 32 // shape.lanes * 8 // shape.vectors)
    touched = scatter.copied_bytes or min(scatter.updates.count, scatter.out.count) * size
    moving = (2 * touched + scatter.updates.count * size) / 3200
    waiting = max(waves, 1) * 450 * max(trips - 1, 0)
    if shape.split == 1:
        return 1100 + max(moving, waves * (900 + 1.5 * length) + waiting)
    return 1100 + moving + waiting + waves * (950 + 190 * shape.width * shape.vectors)


def plan_wide_rows(plan: Plan, scatter: Scatter) -> None:
    assert scatter.indices is not None
    shape, (_, length, columns), x = _shape(plan, scatter), scatter.sizes, scatter.x
    if x != scatter.out and x.distinct_bytes >= _LARGE_BYTES and length < scatter.rows:
        is_narrow = not _is_aligned(x, shape.width) or x.element.bytes_for(shape.width) < 4
        scatter = replace(scatter, x=plan.copy(x, scatter.out)) if is_narrow or abs(x.strides[-1]) > 1 else scatter
    assert scatter.indices is not None
    rank, per_lane = len(scatter.out.shape), power_of_two(ceil_div(length, 32 * shape.split))
    x_at, indices, updates, out = (
        Operand.of(view, rank) for view in (scatter.x, scatter.indices, scatter.updates, scatter.out)
    )
    depth = min(8 // shape.vectors, power_of_two(ceil_div(4 * length, scatter.rows)))
    threads = (shape.width, shape.vectors, depth, shape.lanes, shape.split, per_lane)
    aligned = (_is_aligned(view, shape.width) for view in (scatter.x, scatter.updates))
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
            sizes=[*map(Divisor.of, scatter.out.shape)],
            columns=columns,
            strips=Divisor.of(shape.strips),
            all_strips=shape.warps // shape.split,
            in_place=scatter.x == scatter.out,
            loads_early=scatter.loads_early(plan) and shape.warps <= _RESIDENT_WARPS * plan.device.multiprocessors,
        ),
    )
