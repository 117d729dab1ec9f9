"""Plans kernel.scatter_reduce, by whichever strategy is estimated to be the fastest.

Each gives the same bits on every run: atomics never add floats, and the other sums have a fixed order.
"""

import math
from collections.abc import Callable
from functools import partial

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import View, merge_axes
from opfuse.backends.cuda.codegen import struct
from opfuse.backends.cuda.kernels.scatter.atomic import atomic_nanoseconds, plan_atomic
from opfuse.backends.cuda.kernels.scatter.binned import binned_nanoseconds, plan_binned
from opfuse.backends.cuda.kernels.scatter.block_sorted import block_sorted_nanoseconds, plan_block_sorted
from opfuse.backends.cuda.kernels.scatter.direct import direct_nanoseconds, plan_direct
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.kernels.scatter.shared import best_shared_tiling, plan_in_shared
from opfuse.backends.cuda.kernels.scatter.sorted import plan_sorted, sorted_nanoseconds
from opfuse.backends.cuda.kernels.scatter.wide_rows import plan_wide_rows, wide_rows_nanoseconds
from opfuse.dialects.kernel import ScatterReduceOp, ScatterReduceSpec
from opfuse.dialects.values import element

_Strategy = Callable[[Plan, Scatter], None]
_IN_ANY_LAYOUT = ("direct", "wide_rows")
_SKEW = 1.1  # against strategies in which one block takes all of a frequent row, so that a near tie goes to the others
_LARGE_BYTES, _FAR_APART = 4 << 20, 2048  # of updates that are worth a transposing copy
_COPY_NANOSECONDS, _COPIED_PER_NANOSECOND = 1100, 1500  # of a launch, and in bytes


def scatter_source(op: ScatterReduceOp) -> str:
    return struct("Spec", op, [f"using T = {element(op.x)};", f"using Fold = fold::{op.option('kind').title()};"])


def _strategies(plan: Plan, scatter: Scatter) -> dict[str, tuple[float, _Strategy]]:
    """Returns each strategy that applies, with its estimated time. Most need the scatter to be flattened first."""
    trial = Plan(plan.device, lambda *_: None)
    trial.buffers = list(plan.buffers)
    flat = scatter.flattened(trial)
    copied = [new for new in (flat.indices, flat.updates) if new and new.buffer >= len(plan.buffers)]
    copied += [flat.x] * (flat.x.buffer != scatter.x.buffer)
    copying = sum(_COPY_NANOSECONDS + view.distinct_bytes / _COPIED_PER_NANOSECOND for view in copied)

    found: dict[str, tuple[float, _Strategy]] = {}
    found["sorted"] = sorted_nanoseconds(flat), plan_sorted
    found["atomic"] = atomic_nanoseconds(flat), plan_atomic
    for name, is_binned in (("block_sorted", False), ("binned_rows", True)):
        found[name] = (
            _SKEW * block_sorted_nanoseconds(plan, flat, is_binned),
            partial(plan_block_sorted, is_binned=is_binned),
        )
    if flat.has_accumulator:
        nanoseconds, tiling = best_shared_tiling(plan, flat)
        found["shared"] = nanoseconds, partial(plan_in_shared, tiling=tiling)
        found["binned"] = binned_nanoseconds(plan, flat), plan_binned
    found = {name: (copying + nanoseconds, strategy) for name, (nanoseconds, strategy) in found.items()}
    found["direct"] = direct_nanoseconds(scatter), plan_direct
    found["wide_rows"] = wide_rows_nanoseconds(plan, scatter), plan_wide_rows
    return found


def _is_read_across(updates: View, axis: int) -> bool:
    """Returns whether the updates are large, and the elements of a sector are far apart in the order of the result."""
    axes = [each for each, stride in enumerate(updates.strides) if stride]
    inner = min(axes, key=lambda each: abs(updates.strides[each]), default=axis)
    is_far = inner > axis and math.prod(updates.shape[inner + 1 :]) >= _FAR_APART
    return is_far and updates.distinct_bytes == updates.element.bytes_for(updates.count) >= _LARGE_BYTES


def plan_scatter(plan: Plan, kernel: Kernel[ScatterReduceSpec]) -> None:
    (x, indices, updates), (out,), axis = kernel.tensors(), kernel.outputs, kernel.spec.axis
    if not updates.count:
        if x != out:
            plan.copy(x, out)
        return
    if _is_read_across(updates, axis):
        updates = plan.contiguous_copy(updates)
    views = merge_axes([x, indices.broadcast(updates.shape), updates, out], axis + 1, len(x.shape))
    columns = len(views[0].shape) - axis - 1
    x, indices, updates, out = merge_axes(views, 0, axis)
    scatter = Scatter(
        kernel.name, kernel.source, kernel.spec.kind, x, indices, updates, out, len(x.shape) - columns - 1
    )
    strategies = _strategies(plan, scatter)
    name = min(strategies, key=lambda name: strategies[name][0])
    strategies[name][1](plan, scatter if name in _IN_ANY_LAYOUT else scatter.flattened(plan))


SCATTER_REDUCE = Family(ScatterReduceSpec, scatter_source, plan_scatter)
