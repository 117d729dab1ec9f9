"""Plans a scatter of few, short rows, in which each block lists its own updates: see narrow_rows.cuh."""

import math
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct

_SMALL_BLOCK, _LARGE_BLOCK = 256, 1024  # threads
_MAX_INDICES, _MAX_CELLS = 16, 4  # of a thread
_MAX_COLUMNS = 64
_STAGED_BYTES = 16 << 10
_MANY_INDICES = 6000  # from which half as many blocks read them, since L2 is then the limit


class NarrowRowsParams(Struct):
    x: Annotated[Operand, "Operand<3>"]
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    out: Annotated[Operand, "Operand<3>"]
    columns: Divisor
    ranges: Divisor  # in a batch
    range_rows: int
    staged_rows: int
    loads_early: bool  # the indices and the updates, before the previous kernel ends


def _shape(plan: Plan, scatter: Scatter) -> tuple[int, int]:
    """Returns the threads of a block, and the rows in its range."""
    batches, length, columns = scatter.sizes
    idle = plan.device.multiprocessors // batches // (2 if length > _MANY_INDICES else 1)
    rows = ceil_div(scatter.rows, max(idle, 1))
    threads = _SMALL_BLOCK if length <= 4 * _SMALL_BLOCK and rows * columns <= 2 * _SMALL_BLOCK else _LARGE_BLOCK
    return threads, min(rows, _MAX_CELLS * threads // columns)


def narrow_rows_nanoseconds(plan: Plan, scatter: Scatter) -> float:
    batches, length, columns = scatter.sizes
    fits = columns <= _MAX_COLUMNS and length <= _MAX_INDICES * _LARGE_BLOCK and scatter.has_short_offsets
    if not fits or not scatter.moves_rows:
        return math.inf
    _, rows = _shape(plan, scatter)
    blocks, density = batches * ceil_div(scatter.rows, rows), length / scatter.rows
    reading = length * max(0.12, 0.0015 * min(blocks, plan.device.multiprocessors))
    in_warp = density * min(rows, 32 / columns + 1)  # the entries that a warp takes, for each 32 elements
    combining = in_warp * max(25, 0.07 * rows * columns) + 0.1 * density * rows * columns
    return 600 + ceil_div(blocks, plan.device.multiprocessors) * (1200 + reading + combining + 0.25 * rows * columns)


def plan_narrow_rows(plan: Plan, scatter: Scatter) -> None:
    (batches, length, columns), (threads, rows) = scatter.sizes, _shape(plan, scatter)
    indices, ranges, staged = (
        scatter.distinct_indices,
        ceil_div(scatter.rows, rows),
        _STAGED_BYTES // scatter.x.element.size,
    )
    per_thread, cells = (power_of_two(ceil_div(count, threads)) for count in (length, rows * columns))
    plan.launch(
        f"{scatter.name}_narrow_rows",
        "kernels/scatter/narrow_rows.cuh",
        scatter.source,
        instance("NarrowRowsScatter", "Spec", indices.element, threads, per_thread, cells, staged),
        blocks=batches * ranges,
        threads=threads,
        shared_bytes=_STAGED_BYTES + 4 * threads * per_thread + 128,
        params=NarrowRowsParams(
            x=Operand.of(scatter.x, 3),
            indices=Operand.of(indices, 3),
            updates=Operand.of(scatter.updates, 3),
            out=Operand.of(scatter.out, 3),
            columns=Divisor.of(columns),
            ranges=Divisor.of(ranges),
            range_rows=rows,
            staged_rows=staged // columns,
            loads_early=scatter.loads_early(plan) and batches * ranges <= plan.device.multiprocessors,
        ),
    )
