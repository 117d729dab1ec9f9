"""Plans kernel.scatter_reduce, by whichever strategy is estimated to be the fastest.

Each gives the same bits on every run: atomics never add floats, and the other sums have a fixed order.
"""

import math
from collections.abc import Callable
from functools import partial

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.cuda.codegen import struct
from opfuse.backends.cuda.kernels.scatter.atomic import atomic_nanoseconds, plan_atomic
from opfuse.backends.cuda.kernels.scatter.binned import binned_nanoseconds, plan_binned
from opfuse.backends.cuda.kernels.scatter.block_sorted import block_sorted_nanoseconds, plan_block_sorted
from opfuse.backends.cuda.kernels.scatter.direct import direct_nanoseconds, plan_direct
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.kernels.scatter.shared import best_shared_tiling, plan_in_shared
from opfuse.backends.cuda.kernels.scatter.sorted import plan_sorted, sorted_nanoseconds
from opfuse.dialects.kernel import ScatterReduceOp, ScatterReduceSpec
from opfuse.dialects.values import element


def scatter_source(op: ScatterReduceOp) -> str:
    return struct("Spec", op, [f"using T = {element(op.x)};", f"using Fold = fold::{op.option('kind').title()};"])


def _strategies(plan: Plan, scatter: Scatter) -> dict[str, tuple[float, Callable[[], None]]]:
    """Returns each strategy that applies, with its estimated time."""
    found: dict[str, tuple[float, Callable[[], None]]] = {}
    found["direct"] = direct_nanoseconds(scatter), partial(plan_direct, plan, scatter)
    found["sorted"] = sorted_nanoseconds(scatter), partial(plan_sorted, plan, scatter)
    found["atomic"] = atomic_nanoseconds(scatter), partial(plan_atomic, plan, scatter)
    for name, is_binned in (("block_sorted", False), ("binned_rows", True)):
        given = (plan, scatter, is_binned)
        found[name] = block_sorted_nanoseconds(*given), partial(plan_block_sorted, *given)
    if scatter.has_accumulator:
        nanoseconds, tiling = best_shared_tiling(plan, scatter)
        found["shared"] = nanoseconds, partial(plan_in_shared, plan, scatter, tiling)
        found["binned"] = binned_nanoseconds(plan, scatter), partial(plan_binned, plan, scatter)
    return found


def plan_scatter(plan: Plan, kernel: Kernel[ScatterReduceSpec]) -> None:
    (x, indices, updates), (out,), axis = kernel.tensors(), kernel.outputs, kernel.spec.axis
    if not updates.count:
        if x != out:
            plan.copy(x, out)
        return
    views = (
        plan.reshape(view, [math.prod(view.shape[:axis]), view.shape[axis], math.prod(view.shape[axis + 1 :])])
        for view in (x, indices.broadcast(updates.shape), updates, out)
    )
    scatter = Scatter(kernel.name, kernel.source, kernel.spec.kind, *views)
    _, plan_launches = min(_strategies(plan, scatter).values(), key=lambda pair: pair[0])
    plan_launches()


SCATTER_REDUCE = Family(ScatterReduceSpec, scatter_source, plan_scatter)
