"""The points that a map, a reduce or a scan runs over, and its operands laid out along them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, ceil_div, instance
from opfuse.backends.base.views import ALIGNMENT, View, merge_axes
from opfuse.backends.cuda.params import Operands, Struct

_WIDEST_RUN = 8


class DomainParams(Struct):
    """`Domain<Body, AXES, RANK>` of vector.cuh."""

    sizes: Annotated[Sequence[int], "i64[AXES]"]  # the last axis is counted in vectors
    length: int  # of the last axis, in points
    operands: Annotated[Operands, "Operands<Body, RANK>"]


@dataclass(frozen=True)
class Domain:
    """A Domain of vector.cuh."""

    shape: tuple[int, ...]
    operands: tuple[View | int, ...]  # the inputs, then the outputs
    inputs: int
    pointwise: tuple[int, ...]  # the operands that are read or written at the point: they have the domain's shape
    keeps_axes: bool = False  # the region asks for coordinates, so no axes may merge

    @staticmethod
    def of(kernel: Kernel) -> Domain:
        inputs, pointwise = kernel.settings["inputs"], tuple(kernel.settings["pointwise"])
        shape = tuple(size for size in kernel.inputs[inputs:] if isinstance(size, int))
        operands = (*kernel.inputs[:inputs], *kernel.outputs)
        domain = Domain(shape, operands, inputs, pointwise, bool(kernel.settings.get("coordinates")))
        return domain._with(shape, [view.broadcast(shape) for view in domain.views])

    @property
    def views(self) -> list[View]:
        return [view for number in self.pointwise if isinstance(view := self.operands[number], View)]

    @property
    def rank(self) -> int:
        return max(len(self.shape), *(len(view.shape) for view in self.operands if isinstance(view, View)))

    @property
    def index_type(self) -> str:
        return "u32" if math.prod(max(size, 1) for size in self.shape) < 2**31 else "u64"

    def _with(self, shape: Sequence[int], views: Sequence[View]) -> Domain:
        changed = dict(zip(self.pointwise, views, strict=True))
        operands = tuple(changed.get(number, operand) for number, operand in enumerate(self.operands))
        return replace(self, shape=tuple(shape), operands=operands)

    def changed(self, change: Callable[[View], View]) -> Domain:
        """With one change, such as a permutation, made to every view."""
        views = [change(view) for view in self.views]
        return self._with(views[0].shape, views)

    def merged(self, first: int, last: int) -> Domain:
        """With as few axes as possible between these two, and at least one."""
        if not self.views:
            return replace(self, shape=self.shape or (1,))
        if self.keeps_axes and first < last:
            return self
        views = merge_axes(self.views, first, last)
        return self._with(views[0].shape, views)

    @property
    def moved_bytes(self) -> int:
        """A gather or a scatter touches no more elements than there are points."""
        views = (view for view in self.operands if isinstance(view, View))
        distinct = {
            (view.buffer, view.offset): min(view.distinct_bytes, math.prod(self.shape) * view.element.size)
            for view in views
        }
        return sum(distinct.values())

    def traffic_along(self, axis: int) -> int:
        """The bytes of the operands that are contiguous along the axis."""
        return sum(view.distinct_bytes for view in self.views if abs(view.strides[axis]) == 1)

    def widest_run(self) -> int:
        return min(ALIGNMENT // max((view.element.size for view in self.views), default=1), _WIDEST_RUN)

    def run_width(self) -> int:
        """Runs pay only if the largest contiguous operand can move in wide accesses."""
        contiguous = (view for view in self.views if abs(view.strides[-1]) == 1)
        largest, width = max(contiguous, key=lambda view: view.distinct_bytes, default=None), self.widest_run()
        while width > 1 and (largest is None or self.shape[-1] < width or _reach(largest, width) == "APART"):
            width //= 2
        return width

    def is_wide(self, width: int) -> bool:
        return all(_reach(view, width) != "APART" for view in self.views)

    def reaches(self, width: int, down: Sequence[View] = ()) -> str:
        each = [
            "ELSEWHERE" if number not in self.pointwise else "DOWN" if view in down else _reach(view, width)
            for number, view in enumerate(self.operands)
        ]
        return instance("Reaches", width, self.shape[-1] % width != 0, *each)

    def runs(self, width: int, first: int = 0) -> int:
        """How many the axes from `first` on hold."""
        return math.prod(self.shape[first:-1]) * ceil_div(self.shape[-1], width)

    def params(self, width: int) -> DomainParams:
        sizes = [max(size, 1) for size in (*self.shape[:-1], ceil_div(self.shape[-1], width))]
        return DomainParams(sizes=sizes, length=self.shape[-1], operands=Operands.of(self.operands, self.rank))


def _reach(view: View | int, width: int) -> str:
    assert isinstance(view, View)
    step, size = view.strides[-1], width * view.element.size
    if step == 0:
        return "SAME"
    if step == -1:  # a run then starts at its last point
        view = replace(view, strides=(*view.strides[:-1], 1), offset=view.offset - (width - 1))
    return "APART" if not view.has_aligned_rows(size) else "WIDE" if step == 1 else "BACKWARD"
