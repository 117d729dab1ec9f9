"""Plans a scatter by atomics on the result itself: see atomic.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scatter.prefetch import Prefetch, plan_prefetch
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct

_THREADS = 256


class AtomicScatterParams(Struct):
    indices: Annotated[Operand, "Operand<3>"]
    updates: Annotated[Operand, "Operand<3>"]
    out: Annotated[View, "void*"]
    rows: int  # of `out`
    sizes: Annotated[Sequence[Divisor], "Divisor[3]"]  # of the updates
    count: int
    prefetch: Prefetch
    loads_early: bool  # before the previous kernel ends


def atomic_nanoseconds(scatter: Scatter) -> float:
    of, (_, length, columns) = scatter.x.element, scatter.updates.shape
    is_native = scatter.has_atomics
    is_in_any_order = is_native if scatter.kind == "sum" else scatter.kind != "prod" and of.size >= 2
    if not is_in_any_order or not scatter.has_short_offsets or not scatter.out.is_contiguous:
        return math.inf
    per_update = (0.0086 / min(columns, 8) + 0.00045 * of.size) * (1 if is_native else 2.5)
    colliding = 15 * length / scatter.out.shape[1]
    return 1900 + max(per_update * scatter.updates.count, colliding) + scatter.copied_bytes / 1700


def plan_atomic(plan: Plan, scatter: Scatter) -> None:
    indices, updates = scatter.distinct_indices, scatter.updates
    if scatter.x != scatter.out:
        plan.copy(scatter.x, scatter.out)
    unroll = 4 if updates.count > 2048 * plan.device.multiprocessors else 1
    plan.launch(
        f"{scatter.name}_atomic",
        "kernels/scatter/atomic.cuh",
        scatter.source,
        instance("AtomicScatter", "Spec", indices.element, unroll),
        blocks=ceil_div(updates.count, _THREADS * unroll),
        threads=_THREADS,
        params=AtomicScatterParams(
            indices=Operand.of(indices, 3),
            updates=Operand.of(updates, 3),
            out=scatter.out,
            rows=scatter.out.shape[1],
            sizes=[Divisor.of(size) for size in updates.shape],
            count=updates.count,
            prefetch=plan_prefetch(plan, ceil_div(updates.count, _THREADS * unroll), scatter.indices, scatter.updates),
            loads_early=scatter.loads_early(plan),
        ),
        specialise=True,
    )
