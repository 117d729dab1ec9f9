"""Plans a scatter with few updates as a gather: each element of the result looks through its column's indices."""

from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.prefetch import Prefetch, plan_prefetch
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct

_THREADS = 256
_UNROLL = 8  # updates that a thread loads at once


class DirectScatterParams(Struct):
    x: Annotated[Operand, "Operand<RANK>"]
    indices: Annotated[Operand, "Operand<RANK>"]
    updates: Annotated[Operand, "Operand<RANK>"]
    out: Annotated[Operand, "Operand<RANK>"]
    sizes: Annotated[Sequence[Divisor], "Divisor[RANK]"]  # of `out`
    cells: int
    prefetch: Prefetch
    loads_early: bool  # the indices and the updates, before the previous kernel ends


def _lanes(scatter: Scatter) -> int:
    """Returns how many threads share an element of the result."""
    return min(power_of_two(ceil_div(scatter.sizes[1], _UNROLL)), 32)


def direct_nanoseconds(scatter: Scatter) -> float:
    cells, steps = scatter.out.count, ceil_div(scatter.sizes[1], _UNROLL * _lanes(scatter))
    if not scatter.has_short_offsets:
        return float("inf")
    _, rows, columns = scatter.sizes
    coalescing = 2.3 if columns > 1 and _lanes(scatter) == 32 else 1  # a warp then reads down a column
    return 900 + coalescing * (400 * (steps - 1) + 0.0012 * cells * rows) + scatter.out.distinct_bytes / 2000


def plan_direct(plan: Plan, scatter: Scatter) -> None:
    assert scatter.indices is not None
    x, indices, updates, out = (
        Operand.of(view, len(view.shape)) for view in (scatter.x, scatter.indices, scatter.updates, scatter.out)
    )
    unroll = min(power_of_two(scatter.sizes[1]), _UNROLL)
    cells = min(_UNROLL // unroll, 4) if scatter.out.count > 2048 * plan.device.multiprocessors else 1
    blocks = ceil_div(scatter.out.count * _lanes(scatter), _THREADS * cells)
    plan.launch(
        f"{scatter.name}_direct",
        "kernels/scatter/direct.cuh",
        scatter.source,
        instance(
            "DirectScatter", "Spec", scatter.indices.element, len(x.sizes), scatter.axis, _lanes(scatter), unroll, cells
        ),
        blocks=blocks,
        threads=_THREADS,
        params=DirectScatterParams(
            x=x,
            indices=indices,
            updates=updates,
            out=out,
            sizes=[*map(Divisor.of, scatter.out.shape)],
            cells=scatter.out.count,
            prefetch=plan_prefetch(
                plan, blocks, scatter.indices, scatter.updates, None if scatter.x == scatter.out else scatter.x
            ),
            loads_early=scatter.loads_early(plan) and blocks <= 4 * plan.device.multiprocessors,
        ),
        specialise=True,
    )
