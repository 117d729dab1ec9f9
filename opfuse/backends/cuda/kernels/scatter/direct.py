"""Plans a scatter with few updates as a gather: each element of the result looks through its column's indices."""

from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct

_THREADS = 256
_UNROLL = 8  # updates that a thread loads at once


class DirectScatterParams(Struct):
    x: Annotated[Operand, "Operand<3>"]
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    out: Annotated[Operand, "Operand<3>"]
    sizes: Annotated[Sequence[Divisor], "Divisor[3]"]  # of `out`
    cells: int


def _lanes(scatter: Scatter) -> int:
    """Returns how many threads share an element of the result."""
    return min(power_of_two(ceil_div(scatter.updates.shape[1], _UNROLL)), 32)


def direct_nanoseconds(scatter: Scatter) -> float:
    cells, steps = scatter.out.count, ceil_div(scatter.updates.shape[1], _UNROLL * _lanes(scatter))
    if not scatter.has_short_offsets:
        return float("inf")
    _, rows, columns = scatter.updates.shape
    coalescing = 2.3 if columns > 1 and _lanes(scatter) == 32 else 1  # a warp then reads down a column
    return 1000 + coalescing * max(400 * steps, cells * (0.0012 + 0.0023 * rows))


def plan_direct(plan: Plan, scatter: Scatter) -> None:
    assert scatter.indices is not None
    x, indices, updates, out = (
        Operand.of(view, 3) for view in (scatter.x, scatter.indices, scatter.updates, scatter.out)
    )
    unroll = min(power_of_two(scatter.updates.shape[1]), _UNROLL)
    cells = min(_UNROLL // unroll, 4) if scatter.out.count > 2048 * plan.device.multiprocessors else 1
    plan.launch(
        f"{scatter.name}_direct",
        "kernels/scatter/direct.cuh",
        scatter.source,
        instance("DirectScatter", "Spec", scatter.indices.element, _lanes(scatter), unroll, cells),
        blocks=ceil_div(scatter.out.count * _lanes(scatter), _THREADS * cells),
        threads=_THREADS,
        params=DirectScatterParams(
            x=x,
            indices=indices,
            updates=updates,
            out=out,
            sizes=[*map(Divisor.of, scatter.out.shape)],
            cells=scatter.out.count,
        ),
    )
