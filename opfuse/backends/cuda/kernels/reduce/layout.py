"""Orders a reduction's axes as they lie in memory, and picks the axis and the width of its vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import Kernel, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View, merge_axes
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.loads import is_contiguous, loads_as_rows, permuted_loads, tensor_of
from opfuse.backends.cuda.kernels.map.tiling import SECTOR_BYTES, Access, Tiling, lanes_for, large_accesses
from opfuse.backends.cuda.kernels.map.vectors import Vectors, spaced_width
from opfuse.dialects.kernel import ReduceSpec
from opfuse.dialects.kernel.loads import Load

MAX_WIDTH = 8
_MAX_COLUMNS_WITH_FOLDS = 4  # a thread has states for each column of its vector
_LONGEST_STAGED = 256
_LONGEST_SHORT = 32
_LEAST_TILED_POINTS = 1 << 16
_LARGE_BYTES = 1 << 20  # for a smaller operand, a launch or a barrier costs more than poor accesses do
_LONGEST_SHARING = 1024  # row, of which a block holds several, so that they share their sectors in L1
_LEAST_PEELED_VECTORS = 8  # in a row; its first and last are partial


@dataclass(frozen=True)
class RowLayout:
    """A domain whose first `outer` axes select the row, and how vectors cover it."""

    domain: Domain
    outer: int
    cut: Vectors
    loads: tuple[Load, ...] = ()  # the region's, with their axes numbered as in `domain`
    staged: tuple[int, ...] = ()  # the operands that pass through shared memory
    gap: int = 0  # the elements between two rows of the staged inputs
    pieces: int = 1  # how many neighbouring rows of `domain` make one row of the reduction
    tiling: Tiling | None = None  # of the rows, if operands are contiguous along different kept axes

    @property
    def columns(self) -> bool:
        """Whether neighbours in memory are in neighbouring rows, so that vectors run across the rows."""
        return self.cut.axis < self.outer

    @property
    def sizes(self) -> list[int]:
        """The domain's shape, with the axis of the vectors counted in them."""
        return self.cut.grid(self.domain)

    @property
    def rows(self) -> int:
        """The number of rows or, with `columns`, of vectors of rows."""
        return math.prod(self.sizes[: self.outer])

    @property
    def length(self) -> int:
        """The number of points in a row."""
        return math.prod(self.domain.shape[self.outer :])

    @property
    def vectors(self) -> int:
        """The number of vectors along a row."""
        return math.prod(self.sizes[self.outer :])

    @property
    def adjacent(self) -> int:
        """How many vectors lie side by side in the largest operand, with no gap as large as a sector."""
        axis, sizes, lead = self.cut.axis, self.sizes, largest_of(self.domain)
        count, span = sizes[axis], self.domain.shape[axis] * lead.strides[axis]
        for outer in reversed(range(axis if self.columns else 0)):
            if sizes[outer] > 1:
                if not span or not 0 <= (lead.strides[outer] - span) * lead.element.size < SECTOR_BYTES:
                    break
                count, span = count * sizes[outer], lead.strides[outer] * sizes[outer]
        return count

    @property
    def most_gap(self) -> int:
        """The gap, rounded up so that few variants serve all sizes."""
        return ceil_div(self.gap, 4) * 4

    @property
    def staged_bytes(self) -> int:
        """The shared memory for each point."""
        domain, length = self.domain, max(self.domain.shape[-1], 1)
        views = dict(zip(domain.pointwise, domain.views, strict=True))
        rows = (views[each].element.bytes_for(length + self.most_gap * (each < domain.inputs)) for each in self.staged)
        return ceil_div(sum(rows), length)

    @property
    def tile_lanes(self) -> int:
        """The columns of a tile of the `tiling`, which fill a sector of the operand that runs along them."""
        steps = (
            each.steps[self.outer - 1] * each.view.element.size for each in large_accesses(self.domain, self.loads)
        )
        step = min(filter(None, steps), default=SECTOR_BYTES)
        return lanes_for(step * (self.cut.width if self.columns else 1), strays_are_stored=True)


def largest_of(domain: Domain) -> View:
    """Returns the pointwise operand that has the most elements, whose layout the kernel follows."""
    return max(domain.views, key=lambda view: (view.distinct_bytes // view.element.size, view.element.size))


def _memory_order(view: View) -> list[int]:
    """Returns the axes by decreasing stride, after those of size 1 and those along which the view is broadcast."""
    steps = [abs(stride) * (size > 1) or math.inf for size, stride in zip(view.shape, view.strides, strict=True)]
    return sorted(range(len(steps)), key=lambda axis: -steps[axis])


def out_of_order(domain: Domain) -> tuple[list[int], set[int]]:
    """Returns the memory order of most large operands, and the numbers of those whose contiguous axis is another."""
    large = {
        number: view
        for number, view in zip(domain.pointwise, domain.views, strict=True)
        if view.distinct_bytes == view.element.bytes_for(view.count) >= _LARGE_BYTES and 1 in view.strides
    }
    orders = map(_memory_order, large.values())
    order = max(orders, key=lambda order: sum(view.strides[order[-1]] == 1 for view in large.values()), default=[])
    return order, {number for number, view in large.items() if view.strides[order[-1]] != 1}


def rows_of(kernel: Kernel[ReduceSpec]) -> list[RowLayout]:
    """Returns the kernel's domain as rows, with scalar accesses that follow the largest operand.

    If another as large lies across that one, or the rows are short, there is a second layout along the other axis.
    """
    given = Domain.of(kernel)
    domain, outer = given.as_rows(kernel.spec.axes)
    rows = _in_memory_order(
        RowLayout(domain, outer, Vectors(1, 0), loads_as_rows(given, kernel.spec.loads, kernel.spec.axes))
    )
    domain, outer, loads = rows.domain, rows.outer, rows.loads
    largest, last = largest_of(domain), len(domain.shape) - 1
    across, along = (abs(largest.strides[axis]) or math.inf for axis in (outer - 1, last))
    if loads and largest.distinct_bytes < largest.element.bytes_for(largest.count):  # a gathered tensor leads
        gathered = max(loads, key=lambda load: tensor_of(domain, load).count)
        across, along = (not is_contiguous(domain, gathered, axis) for axis in (outer - 1, last))
    axis, other = (outer - 1, last) if across < along else (last, outer - 1)
    is_crossed = any(each.steps[other] == 1 and each.count == largest.count for each in large_accesses(domain))
    is_short = 1 < rows.length <= _LONGEST_SHORT and domain.shape[other] > 1
    return [replace(rows, cut=Vectors(1, each)) for each in (axis, other)[: 1 + (is_crossed or is_short)]]


def _permuted(rows: RowLayout, order: Sequence[int]) -> RowLayout:
    return replace(rows, domain=rows.domain.permuted(order), loads=permuted_loads(rows.loads, order))


def _in_memory_order(rows: RowLayout) -> RowLayout:
    """Sorts and merges the kept axes and the reduced ones, each as the largest operand that is contiguous along one."""
    shape, accesses = rows.domain.shape, large_accesses(rows.domain, rows.loads)
    if not accesses or 0 in shape:
        return rows
    kept, reduced = range(rows.outer), range(rows.outer, len(shape))
    across = [each for each in accesses if _has_neighbouring_rows(each, rows.outer)]
    along = [each for each in accesses if each.inner_first[0] in reduced]
    rows = _permuted(rows, [*(across or accesses)[0].in_order(kept), *(along or accesses)[0].in_order(reduced)])
    domain, outer = rows.domain.as_rows(reduced)
    rows = replace(rows, domain=domain, outer=outer)
    if math.prod(shape) < _LEAST_TILED_POINTS:
        return rows
    sharing = (each for each in large_accesses(domain, rows.loads) if _has_neighbouring_rows(each, outer))
    tiling = Tiling.of(domain.shape[:outer], sharing)  # rows that fill sectors can come in any order
    return replace(_permuted(rows, tiling.order(len(domain.shape))), tiling=tiling) if tiling else rows


def _has_neighbouring_rows(access: Access, outer: int) -> bool:
    """Returns whether a sector of the operand holds elements of several rows."""
    return any(0 < step * access.view.element.size < SECTOR_BYTES for step in access.steps[:outer])


def in_pieces(rows: RowLayout, spec: ReduceSpec) -> RowLayout | None:
    """Returns the layout in which the last reduced axis selects a row too, if only that one gives long, dense runs.

    In a channels-last group norm, a row is a few adjacent channels of every pixel. Each channel is then reduced
    as a column, and the channels of a group are combined later, as splits are.
    """
    domain, outer = rows.domain, rows.outer
    if rows.columns or rows.tiling or domain.keeps_axes or not spec.passes or math.prod(domain.shape[outer:-1]) < 32:
        return None
    pieces, lead = domain.shape[-1], largest_of(domain)
    run = lead.element.bytes_for(pieces)
    is_long = run >= (8 if run % SECTOR_BYTES else 2) * SECTOR_BYTES
    if is_long or lead.strides[-1] != 1 or lead.strides[outer - 1] != pieces or lead.distinct_bytes < 2 * _LARGE_BYTES:
        return None
    only_folds = len(spec.per_row) == len(domain.operands) - domain.inputs
    if only_folds and math.prod(domain.shape[outer:]) <= _LONGEST_SHARING:
        return None
    operands = list(domain.operands)
    for number in (domain.inputs + output for output in spec.per_row):  # CombineSplits writes these
        operands[number] = replace(lead, strides=(0,) * len(domain.shape))
    domain, outer = replace(domain, operands=tuple(operands)).as_rows(range(outer, len(domain.shape) - 1))
    return RowLayout(domain, outer, Vectors(1, outer - 1), pieces=pieces)


def vectorised(rows: RowLayout, spec: ReduceSpec, most: int) -> RowLayout:
    """Returns the layout with the widest vectors at which every large, contiguous operand is aligned."""
    domain, axis, largest = rows.domain, rows.cut.axis, largest_of(rows.domain)
    dense = [view for view in domain.views if abs(view.strides[axis]) == 1]
    large = [view for view in dense if 8 * view.distinct_bytes >= largest.distinct_bytes]
    gathered = [tensor_of(domain, load) for load in rows.loads if is_contiguous(domain, load, axis)]
    if not large and not gathered:
        return rows
    inputs = [x for x in large if x in domain.operands[: domain.inputs] and x.strides[axis] == 1]
    peeled_to = None if rows.columns else next(iter(inputs), None)
    most = min(_MAX_COLUMNS_WITH_FOLDS, most) if rows.columns and spec.folds > 1 else most
    width = min(ALIGNMENT // max(view.element.size for view in (*dense, *gathered)), most)
    width = min(width, spaced_width(domain, ())) if axis == len(domain.shape) - 1 else width
    mixed = Vectors(width, axis)
    while width > 1:
        cuts = [Vectors(width, axis)] if domain.shape[axis] % width == 0 else []
        if peeled_to and domain.shape[axis] >= _LEAST_PEELED_VECTORS * width:
            cuts.append(Vectors(width, axis, peeled_to))
        for cut in cuts:
            if all(cut.mode(domain, view) in ("CONTIGUOUS", "REVERSED") for view in large):
                return replace(rows, cut=cut)
        width //= 2
    # Inputs that are misaligned against the rest need not make all accesses scalar.
    misaligned = [view for view in large if mixed.mode(domain, view) == "UNALIGNED"]
    is_mostly_aligned = 2 * len(misaligned) <= len(large) and all(view in inputs for view in misaligned)
    return replace(rows, cut=mixed) if is_mostly_aligned and domain.shape[axis] % mixed.width == 0 else rows


def staged(layout: RowLayout) -> RowLayout | None:
    """Returns the layout in which compact operands pass through shared memory, if rows are short and vectors narrow."""
    domain, length, cut, lead = layout.domain, layout.domain.shape[-1], layout.cut, largest_of(layout.domain)
    is_wide = not cut.peeled_to and (cut.width == length or lead.element.bytes_for(cut.width) >= 8)
    is_one_axis = not layout.columns and len(domain.shape) == layout.outer + 1
    if not is_one_axis or layout.tiling or is_wide or not 1 < length <= _LONGEST_STAGED:
        return None
    pitch = max(next(filter(None, map(_pitch, (lead, *domain.input_views))), 0), length)
    pitch = pitch if lead.element.bytes_for(pitch - length) <= 2 * SECTOR_BYTES else length
    compact = {
        number: view
        for number, view in zip(domain.pointwise, domain.views, strict=True)
        if (_pitch(view) == pitch if number < domain.inputs else _is_dense_and_aligned(view))
        if view.element.size < 8  # a wider element is stored by an instruction that knows only global memory
    }
    serves_lead = lead in compact.values() or 0 < lead.strides[-2] * lead.element.size < SECTOR_BYTES
    if not compact or not serves_lead or lead.distinct_bytes < _LARGE_BYTES:
        return None
    found = replace(layout, cut=Vectors(1, layout.outer), staged=tuple(compact), gap=pitch - length)
    return found if found.staged_bytes <= 16 and found.staged_bytes * length <= 1536 else None


def _pitch(view: View) -> int:
    """Returns the stride from each contiguous row to the next, or 0 if there is no one stride."""
    (rows,) = merge_axes([view], 0, len(view.shape) - 1)
    return rows.strides[0] if len(rows.shape) == 2 and rows.strides[1] == 1 else 0


def _is_dense_and_aligned(view: View) -> bool:
    return view.is_contiguous and (view.misalignment + view.offset * view.element.size) % ALIGNMENT == 0
