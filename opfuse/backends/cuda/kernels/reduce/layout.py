"""Orders a reduction's axes as they lie in memory, and picks the axis and the width of its vectors."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import Kernel, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Operands
from opfuse.dialects.kernel import ReduceSpec

_MAX_WIDTH = 8
_MAX_COLUMNS_WITH_FOLDS = 4  # a thread has states for each column of its vector
_LONGEST_STAGED = 256
_SECTOR_BYTES = 32
_LEAST_PEELED_VECTORS = 8  # in a row; its first and last are partial


@dataclass(frozen=True)
class RowLayout:
    """A domain whose first `outer` axes select the row, and how vectors cover it."""

    domain: Domain
    outer: int
    columns: bool  # whether neighbours in memory are in neighbouring rows, so that vectors run across the rows
    width: int = 1
    is_peeled: bool = False  # whether each row's vectors start at the aligned address before it
    staged: tuple[int, ...] = ()  # the operands that pass through shared memory
    pieces: int = 1  # how many neighbouring rows of `domain` make one row of the reduction

    @property
    def axis(self) -> int:
        """The axis along which vectors run."""
        return self.outer - 1 if self.columns else len(self.domain.shape) - 1

    @property
    def sizes(self) -> list[int]:
        """The domain's shape, with `axis` counted in vectors."""
        sizes = list(self.domain.shape)
        if self.is_peeled:
            sizes[self.axis] += max(_phases(self.lead, self.axis, self.width))
        sizes[self.axis] = ceil_div(sizes[self.axis], self.width)
        return sizes

    @property
    def rows(self) -> int:
        """The number of rows or, with `columns`, of vectors of rows."""
        return math.prod(self.sizes[: self.outer])

    @property
    def vectors(self) -> int:
        """The number of vectors along a row."""
        return math.prod(self.sizes[self.outer :])

    @property
    def lead(self) -> View:
        """The largest operand that is contiguous along `axis`, and an input if there is a tie."""
        return max(self.domain.views, key=lambda view: (view.strides[self.axis] == 1, view.distinct_bytes))

    @property
    def index_type(self) -> str:
        """The C++ type of coordinates and offsets. It has room for the vectors past the end of a row."""
        views = self.domain.views
        spans = (sum(abs(stride) * size for size, stride in zip(x.shape, x.strides, strict=True)) for x in views)
        return "i32" if max(math.prod(max(size, 1) for size in self.domain.shape), *spans) < 2**31 - 2**24 else "i64"

    def mode(self, view: View) -> str:
        """Returns the C++ `AccessMode` of a pointwise operand."""
        if view.strides[self.axis] != 1:
            return "STRIDED" if view.strides[self.axis] else "BROADCAST"
        if view.element.bytes_for(self.width) > ALIGNMENT:
            return "STRIDED"
        wanted = _alignment(self.lead, self.axis, self.width) if self.is_peeled else [0] * len(view.shape)
        return "CONTIGUOUS" if _alignment(view, self.axis, self.width) == wanted else "STRIDED"

    def access_modes(self) -> str:
        modes = dict(zip(self.domain.pointwise, map(self.mode, self.domain.views), strict=True))
        each = (modes.get(number, "INDIRECT") for number in range(len(self.domain.operands)))
        return instance("AccessModes", self.width, self.is_peeled, *each)

    def params(self) -> DomainParams:
        sizes, operands = [max(size, 1) for size in self.sizes], Operands.of(self.domain.operands, self.domain.rank)
        return DomainParams(sizes=sizes, length=self.domain.shape[self.axis], operands=operands)


def _alignment(view: View, axis: int, width: int) -> list[int]:
    """Returns the view's start and its strides along the other axes, in elements modulo the width."""
    start = view.misalignment // view.element.size + view.offset
    return [(start if number == axis else stride) % width for number, stride in enumerate(view.strides)]


def _phases(view: View, axis: int, width: int) -> range:
    """Returns how many elements past an aligned address the view's lines along the axis may start."""
    strides = _alignment(view, axis, width)
    start, step = strides.pop(axis), math.gcd(width, *strides)
    return range(start % step, width, step)


def memory_order(view: View) -> list[int]:
    """Returns the axes by decreasing stride, after those along which the view is broadcast."""
    return sorted(range(len(view.shape)), key=lambda axis: -(abs(view.strides[axis]) or math.inf))


def rows_of(kernel: Kernel[ReduceSpec]) -> RowLayout:
    """Returns the kernel's domain as rows, with scalar accesses."""
    domain, axes = Domain.of(kernel), list(kernel.spec.axes)
    largest = max(domain.views, key=lambda view: view.distinct_bytes)
    if not domain.keeps_axes:
        order = memory_order(largest)
        domain, axes = domain.changed(lambda view: view.permuted(order)), sorted(map(order.index, axes))
    domain, outer = domain.as_rows(axes)
    largest = max(domain.views, key=lambda view: view.distinct_bytes)
    across, along = (abs(largest.strides[axis]) or math.inf for axis in (outer - 1, -1))
    return RowLayout(domain, outer, columns=across < along)


def in_pieces(rows: RowLayout, spec: ReduceSpec) -> RowLayout | None:
    """Returns the layout in which the last reduced axis selects a row too, if only that one gives long, dense runs.

    In a channels-last group norm, a row is a few adjacent channels of every pixel. Each channel is then reduced
    as a column, and the channels of a group are combined later, as splits are.
    """
    domain, outer = rows.domain, rows.outer
    if rows.columns or domain.keeps_axes or not spec.passes or math.prod(domain.shape[outer:-1]) < 32:
        return None
    pieces, lead = domain.shape[-1], rows.lead
    run = lead.element.bytes_for(pieces)
    is_long = run >= (8 if run % _SECTOR_BYTES else 2) * _SECTOR_BYTES
    if is_long or lead.strides[-1] != 1 or lead.strides[outer - 1] != pieces or lead.distinct_bytes < 1 << 20:
        return None
    operands = list(domain.operands)
    for number in (domain.inputs + output for output in spec.per_row):  # CombineSplits writes these
        operands[number] = replace(lead, strides=(0,) * len(domain.shape))
    domain, outer = replace(domain, operands=tuple(operands)).as_rows(range(outer, len(domain.shape) - 1))
    return RowLayout(domain, outer, columns=True, pieces=pieces)


def vectorised(rows: RowLayout, spec: ReduceSpec) -> RowLayout:
    """Returns the layout with the widest vectors at which every large, contiguous operand is aligned."""
    domain, lead, length = rows.domain, rows.lead, rows.domain.shape[rows.axis]
    if lead.strides[rows.axis] != 1:
        return rows
    dense = [view for view in domain.views if view.strides[rows.axis] == 1]
    large = [view for view in dense if 8 * view.distinct_bytes >= lead.distinct_bytes]
    can_peel = not rows.columns and any(operand in large for operand in domain.operands[: domain.inputs])
    most = _MAX_COLUMNS_WITH_FOLDS if rows.columns and spec.folds > 1 else _MAX_WIDTH
    width = min(ALIGNMENT // max(view.element.size for view in large), most)
    while width > 1:
        for layout in (replace(rows, width=width), replace(rows, width=width, is_peeled=True)):
            fits = can_peel and length >= _LEAST_PEELED_VECTORS * width if layout.is_peeled else length % width == 0
            if fits and all(layout.mode(view) == "CONTIGUOUS" for view in large):
                return layout
        width //= 2
    return rows


def staged(layout: RowLayout) -> RowLayout | None:
    """Returns the layout in which dense operands pass through shared memory, if rows are short and odd."""
    domain, length = layout.domain, layout.domain.shape[-1]
    is_wide = not layout.is_peeled and (layout.width == length or layout.lead.element.bytes_for(layout.width) >= 8)
    if layout.columns or len(domain.shape) > 2 or is_wide or not 1 < length <= _LONGEST_STAGED:
        return None
    dense = {
        number: view
        for number, view in zip(domain.pointwise, domain.views, strict=True)
        if view.strides == (length, 1) and (view.misalignment + view.offset * view.element.size) % ALIGNMENT == 0
    }
    if layout.lead not in dense.values() or layout.lead.distinct_bytes < 1 << 20:
        return None
    if (size := sum(view.element.size for view in dense.values())) > 16 or size * length > 1536:
        return None
    return replace(layout, width=1, is_peeled=False, staged=tuple(dense))
