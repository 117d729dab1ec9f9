"""Orders a reduction's axes as they lie in memory, and picks the axis and the width of its vectors."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import Kernel
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.loads import is_contiguous, loads_as_rows, tensor_of
from opfuse.backends.cuda.kernels.map.vectors import Vectors
from opfuse.dialects.kernel import ReduceSpec
from opfuse.dialects.kernel.loads import Load

_MAX_WIDTH = 8
_MAX_COLUMNS_WITH_FOLDS = 4  # a thread has states for each column of its vector
_LONGEST_STAGED = 256
_SECTOR_BYTES = 32
_LARGE_BYTES = 1 << 20  # for a smaller operand, a launch or a barrier costs more than poor accesses do
_LEAST_PEELED_VECTORS = 8  # in a row; its first and last are partial


@dataclass(frozen=True)
class RowLayout:
    """A domain whose first `outer` axes select the row, and how vectors cover it."""

    domain: Domain
    outer: int
    cut: Vectors
    loads: tuple[Load, ...] = ()  # the region's, with their axes numbered as in `domain`
    staged: tuple[int, ...] = ()  # the operands that pass through shared memory
    pieces: int = 1  # how many neighbouring rows of `domain` make one row of the reduction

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
    def vectors(self) -> int:
        """The number of vectors along a row."""
        return math.prod(self.sizes[self.outer :])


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


def rows_of(kernel: Kernel[ReduceSpec]) -> RowLayout:
    """Returns the kernel's domain as rows, with scalar accesses."""
    domain, axes = Domain.of(kernel), list(kernel.spec.axes)
    largest = largest_of(domain)
    if not domain.keeps_axes:
        order = _memory_order(largest)
        domain, axes = domain.changed(lambda view: view.permuted(order)), sorted(map(order.index, axes))
    loads = loads_as_rows(domain, kernel.spec.loads, axes)
    domain, outer = domain.as_rows(axes)
    largest, last = largest_of(domain), len(domain.shape) - 1
    across, along = (abs(largest.strides[axis]) or math.inf for axis in (outer - 1, last))
    if loads and largest.distinct_bytes < largest.element.bytes_for(largest.count):  # a gathered tensor leads
        gathered = max(loads, key=lambda load: tensor_of(domain, load).count)
        across, along = (not is_contiguous(domain, gathered, axis) for axis in (outer - 1, last))
    return RowLayout(domain, outer, Vectors(1, outer - 1 if across < along else last), loads)


def in_pieces(rows: RowLayout, spec: ReduceSpec) -> RowLayout | None:
    """Returns the layout in which the last reduced axis selects a row too, if only that one gives long, dense runs.

    In a channels-last group norm, a row is a few adjacent channels of every pixel. Each channel is then reduced
    as a column, and the channels of a group are combined later, as splits are.
    """
    domain, outer = rows.domain, rows.outer
    if rows.columns or domain.keeps_axes or not spec.passes or math.prod(domain.shape[outer:-1]) < 32:
        return None
    pieces, lead = domain.shape[-1], largest_of(domain)
    run = lead.element.bytes_for(pieces)
    is_long = run >= (8 if run % _SECTOR_BYTES else 2) * _SECTOR_BYTES
    if is_long or lead.strides[-1] != 1 or lead.strides[outer - 1] != pieces or lead.distinct_bytes < _LARGE_BYTES:
        return None
    operands = list(domain.operands)
    for number in (domain.inputs + output for output in spec.per_row):  # CombineSplits writes these
        operands[number] = replace(lead, strides=(0,) * len(domain.shape))
    domain, outer = replace(domain, operands=tuple(operands)).as_rows(range(outer, len(domain.shape) - 1))
    return RowLayout(domain, outer, Vectors(1, outer - 1), pieces=pieces)


def vectorised(rows: RowLayout, spec: ReduceSpec) -> RowLayout:
    """Returns the layout with the widest vectors at which every large, contiguous operand is aligned."""
    domain, axis, largest = rows.domain, rows.cut.axis, largest_of(rows.domain)
    dense = [view for view in domain.views if abs(view.strides[axis]) == 1]
    large = [view for view in dense if 8 * view.distinct_bytes >= largest.distinct_bytes]
    gathered = [tensor_of(domain, load) for load in rows.loads if is_contiguous(domain, load, axis)]
    if not large and not gathered:
        return rows
    inputs = (x for x in large if x in domain.operands[: domain.inputs] and x.strides[axis] == 1)
    peeled_to = None if rows.columns else next(inputs, None)
    most = _MAX_COLUMNS_WITH_FOLDS if rows.columns and spec.folds > 1 else _MAX_WIDTH
    width = min(ALIGNMENT // max(view.element.size for view in (*dense, *gathered)), most)
    while width > 1:
        cuts = [Vectors(width, axis)] if domain.shape[axis] % width == 0 else []
        if peeled_to and domain.shape[axis] >= _LEAST_PEELED_VECTORS * width:
            cuts.append(Vectors(width, axis, peeled_to))
        for cut in cuts:
            if all(cut.mode(domain, view) in ("CONTIGUOUS", "REVERSED") for view in large):
                return replace(rows, cut=cut)
        width //= 2
    return rows


def staged(layout: RowLayout) -> RowLayout | None:
    """Returns the layout in which dense operands pass through shared memory, if rows are short and odd."""
    domain, length, cut, lead = layout.domain, layout.domain.shape[-1], layout.cut, largest_of(layout.domain)
    is_wide = not cut.peeled_to and (cut.width == length or lead.element.bytes_for(cut.width) >= 8)
    if layout.columns or len(domain.shape) > 2 or is_wide or not 1 < length <= _LONGEST_STAGED:
        return None
    dense = {
        number: view
        for number, view in zip(domain.pointwise, domain.views, strict=True)
        if view.strides == (length, 1) and (view.misalignment + view.offset * view.element.size) % ALIGNMENT == 0
        if view.element.size < 8  # a wider element is stored by an instruction that knows only global memory
    }
    if lead not in dense.values() or lead.distinct_bytes < _LARGE_BYTES:
        return None
    if (size := sum(view.element.size for view in dense.values())) > 16 or size * length > 1536:
        return None
    return replace(layout, cut=Vectors(1, 1), staged=tuple(dense))
