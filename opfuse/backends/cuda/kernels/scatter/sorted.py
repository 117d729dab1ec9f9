"""Plans a scatter by a sort of the indices and a segmented reduction."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.ranking.sort import plan_sort
from opfuse.backends.cuda.kernels.scatter.atomic import has_accumulator
from opfuse.backends.cuda.kernels.scatter.problem import Scatter
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import SortSpec
from opfuse.support.elements import I16, I32
from opfuse.support.errors import OpfuseError

_HEADER = "kernels/scatter/sorted.cuh"
_KEY_THREADS, _SEGMENT_THREADS = 256, 128
_NARROW = 8  # columns, below which the sort takes most of the time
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
    chunk: int
    grid: Annotated[Sequence[int], "i64[3]"]  # batches, chunks and vectors


def _distinct_indices(scatter: Scatter) -> View:
    """Returns the indices without their broadcast along the batches and the columns."""
    indices = scatter.indices
    assert indices is not None
    for axis in (0, 2):
        indices = indices if indices.strides[axis] else indices.sliced(axis, slice(1))
    return indices


def sorted_nanoseconds(scatter: Scatter) -> float:
    indices, updates = _distinct_indices(scatter), scatter.updates
    row_bytes = updates.element.bytes_for(updates.shape[2] // indices.shape[2])
    traffic = 2 * scatter.out.distinct_bytes + updates.count * updates.element.size * 2 * max(64 / row_bytes, 1)
    sorting = min(3 * indices.shape[1], 20000) + 0.03 * min(indices.count, 1 << 20) + 0.025 * indices.count
    return (6000 if indices.shape[1] <= _CHUNK else 13000) + sorting + traffic / 4000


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
    indices = _distinct_indices(scatter)
    if scatter.out.shape[2] // indices.shape[2] < _NARROW and not has_accumulator(scatter):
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
    width = min(ALIGNMENT // out.element.size, 8)
    while width > 1 and (
        columns % width or not all(view.has_aligned_rows(view.element.bytes_for(width)) for view in (updates, out))
    ):
        width //= 2
    while True:
        grid = [batches, ceil_div(updates.shape[1], _CHUNK), columns // width]
        carry_keys = carries = None
        if grid[1] > 1:
            carry_keys = plan.allocate([batches, 2 * grid[1]], keys.element)
            carries = plan.allocate([batches, 2 * grid[1], columns], out.element.compute)
        plan.launch(
            f"{scatter.name}_segments",
            _HEADER,
            scatter.source,
            instance("SegmentedScatter", "Spec", updates.element, keys.element, width),
            blocks=ceil_div(math.prod(grid), _SEGMENT_THREADS),
            threads=_SEGMENT_THREADS,
            params=SegmentParams(
                keys=keys,
                order=order,
                key_stride=keys.strides[0],
                updates=Operand.of(updates, 3),
                out=Operand.of(out, 3),
                carry_keys=carry_keys,
                carries=carries,
                chunk=_CHUNK,
                grid=grid,
            ),
        )
        if carry_keys is None or carries is None:
            return
        keys, order, updates = carry_keys, None, carries
