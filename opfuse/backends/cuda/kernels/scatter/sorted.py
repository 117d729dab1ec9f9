"""Plans a scatter by a sort of the indices and a segmented reduction."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.ranking.sort import plan_sort
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.kernels.scatter.segments import row_lanes, vector_width
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import SortSpec
from opfuse.support.elements import I16, I32
from opfuse.support.errors import OpfuseError

_HEADER = "kernels/scatter/sorted.cuh"
_KEY_THREADS, _SEGMENT_THREADS = 256, 128
_NARROW = 8  # columns, below which the sort takes most of the time
_MANY_KEYS = 1 << 19  # from which longer chunks pay, by leaving fewer carries
_MIN_ALIGNED, _MIN_ALIGNED_COLUMNS = 1 << 20, 16  # of updates that are worth a copy, to load them in vectors
_CHUNK = 32  # keys that a thread walks


class KeyParams(Struct):
    indices: Annotated[Operand, "Operand<3>"]
    keys: Annotated[View, "Key*"]
    rows: int  # of the result


class SegmentParams(Struct):
    keys: Annotated[View, "const Key*"]  # sorted within each batch
    order: Annotated[View | None, "const i32*"]  # the update of each key; None if they are in order
    key_stride: int  # between batches
    updates: Annotated[Operand, "Operand<3>"]
    out: Annotated[Operand, "Operand<3>"]
    carry_keys: Annotated[View | None, "Key*"]
    carries: Annotated[View | None, "C*"]
    span: int  # keys for each block
    vectors: int  # in a row
    lanes: Divisor  # threads side by side in a row
    grid: Annotated[Sequence[int], "i64[3]"]  # batches, spans and strips of columns


def sorted_nanoseconds(scatter: Scatter) -> float:
    indices, updates = scatter.distinct_indices, scatter.updates
    (batches, length, _), columns = updates.shape, updates.shape[2] // indices.shape[2]
    sorting = 1.7 * min(length, 8000) + 0.05 * indices.count + 1800 * (length > _CHUNK)
    vectors = updates.count / math.gcd(columns, ALIGNMENT // updates.element.size, 8)
    moving = scatter.copied_bytes / 1500 + updates.count * updates.element.size / 4000 + 0.005 * vectors
    return 5400 + sorting + moving + 6 * batches


def _plan_keys(plan: Plan, scatter: Scatter, indices: View) -> tuple[View, View]:
    """Returns the sorted keys of each batch, and the update that each came from."""
    (batches, length, columns), rows = indices.shape, scatter.out.shape[1]
    if max(length, rows) * columns >= 2**31:
        raise OpfuseError(f"expected a scatter small enough for i32 keys, got {max(length, rows) * columns:,} of them")
    of = I16 if rows * columns < 2**15 else I32  # a radix sort takes a pass for each byte
    keys, ordered, order = (plan.allocate([batches, length * columns], each) for each in (of, of, I32))
    plan.launch(
        f"{scatter.name}_keys",
        _HEADER,
        "",
        instance("ScatterKeys", indices.element, of),
        blocks=ceil_div(indices.count, _KEY_THREADS),
        threads=_KEY_THREADS,
        params=KeyParams(indices=Operand.of(indices, 3), keys=keys, rows=rows),
    )
    source = f"struct Spec {{\n  using T = {of};\n  static constexpr bool DESCENDING = false;\n}};"
    plan_sort(plan, Kernel(f"{scatter.name}_sort", source, SortSpec(axis=1), [keys], [ordered, order]))
    return ordered, order


def plan_sorted(plan: Plan, scatter: Scatter) -> None:
    """Where the indices vary along the columns, each element becomes a row of its own."""
    indices = scatter.distinct_indices
    is_narrow = scatter.moves_rows and 4 * vector_width(scatter.updates, scatter.out) <= vector_width(
        *[scatter.out] * 2
    )
    if is_narrow and scatter.sizes[2] >= _MIN_ALIGNED_COLUMNS and scatter.updates.count >= _MIN_ALIGNED:
        scatter = replace(scatter, updates=plan.contiguous_copy(scatter.updates))
    if scatter.out.shape[2] // indices.shape[2] < _NARROW and not scatter.has_accumulator:
        plan.mark_slow("a scatter that multiplies, or that adds f64, sorts an index for every few elements")
    order: View | None
    keys, order = _plan_keys(plan, scatter, indices)
    if scatter.x != scatter.out:
        plan.copy(scatter.x, scatter.out)
    batches, columns = scatter.out.shape[0], scatter.out.shape[2] // indices.shape[2]
    updates, out = (
        plan.reshape(view, [batches, view.shape[1] * indices.shape[2], columns])
        for view in (scatter.updates, scatter.out)
    )
    width = vector_width(updates, out)
    lanes = row_lanes(columns // width, ALIGNMENT)
    groups, strips = _SEGMENT_THREADS // lanes, ceil_div(columns // width, lanes)
    while True:
        length = updates.shape[1]
        busy = batches * strips * length // (8 * groups * plan.device.multiprocessors)
        most = 2 * _CHUNK if length >= _MANY_KEYS else _CHUNK
        span = groups * (_CHUNK if length <= groups * _CHUNK else min(max(busy // 8 * 8, 8), most))
        grid = [batches, ceil_div(length, span), strips]
        carry_keys = carries = None
        if grid[1] > 1:
            carry_keys = plan.allocate([batches, 2 * grid[1]], keys.element)
            carries = plan.allocate([batches, 2 * grid[1], columns], out.element.compute)
        plan.launch(
            f"{scatter.name}_segments",
            _HEADER,
            scatter.source,
            instance("SegmentedScatter", "Spec", updates.element, keys.element, width),
            blocks=math.prod(grid),
            threads=_SEGMENT_THREADS,
            params=SegmentParams(
                keys=keys,
                order=order,
                key_stride=keys.strides[0],
                updates=Operand.of(updates, 3),
                out=Operand.of(out, 3),
                carry_keys=carry_keys,
                carries=carries,
                span=span,
                vectors=columns // width,
                lanes=Divisor.of(lanes),
                grid=grid,
            ),
        )
        if carry_keys is None or carries is None:
            return
        keys, order, updates = carry_keys, None, carries
