"""The iteration space of a map, a reduction or a scan. Each back end adds how it accesses the operands along it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from opfuse.backends.base.plan import Kernel
from opfuse.backends.base.views import View, merge_axes
from opfuse.dialects.kernel import DomainSpec


@dataclass(frozen=True)
class IterationSpace:
    """The points of a kernel's domain, and its operands as views over them."""

    shape: tuple[int, ...]
    operands: tuple[View | int, ...]  # the inputs, then the outputs
    inputs: int  # how many of the operands are inputs
    pointwise: tuple[int, ...]  # the operands that are accessed at each point's own coordinates, and have this shape
    keeps_axes: bool = False  # the region reads its coordinates, so axes must not be merged

    @classmethod
    def of(cls, kernel: Kernel[DomainSpec]) -> Self:
        """Returns a kernel's domain. Its sizes follow the region's inputs among the kernel's operands."""
        inputs, pointwise = kernel.spec.inputs, kernel.spec.pointwise
        shape = tuple(size for size in kernel.inputs[inputs:] if isinstance(size, int))
        operands = (*kernel.inputs[:inputs], *kernel.outputs)
        domain = cls(shape, operands, inputs, pointwise, kernel.spec.coordinates)
        return domain._with(shape, [view.broadcast(shape) for view in domain.views])

    @property
    def views(self) -> list[View]:
        """The pointwise operands."""
        return [view for number in self.pointwise if isinstance(view := self.operands[number], View)]

    @property
    def rank(self) -> int:
        return max(len(self.shape), *(len(view.shape) for view in self.operands if isinstance(view, View)))

    def _with(self, shape: Sequence[int], views: Sequence[View]) -> Self:
        changed = dict(zip(self.pointwise, views, strict=True))
        operands = tuple(changed.get(number, operand) for number, operand in enumerate(self.operands))
        return replace(self, shape=tuple(shape), operands=operands)

    def changed(self, change: Callable[[View], View]) -> Self:
        """Returns the domain with one change, such as a permutation, applied to every pointwise operand."""
        views = [change(view) for view in self.views]
        return self._with(views[0].shape, views)

    def merged(self, first: int, last: int) -> Self:
        """Returns the domain with the axes in `range(first, last)` merged into as few as possible, at least one."""
        if not self.views:
            return replace(self, shape=self.shape or (1,))
        if self.keeps_axes and first < last:
            return self
        views = merge_axes(self.views, first, last)
        return self._with(views[0].shape, views)

    def as_rows(self, axes: Sequence[int]) -> tuple[Self, int]:
        """Returns the domain with `axes` last and both groups of axes merged, and how many axes number the rows."""
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        domain = self.changed(lambda view: view.permuted([*kept, *axes])).merged(len(kept), len(self.shape))
        inner = len(domain.shape) - len(kept)
        domain = domain.merged(0, len(kept))
        return domain, len(domain.shape) - inner

    @property
    def moved_bytes(self) -> int:
        """The least memory traffic. A gathered or scattered operand counts at most one element for each point."""
        views = (view for view in self.operands if isinstance(view, View))
        distinct = {
            (view.buffer, view.offset): min(view.distinct_bytes, view.element.bytes_for(math.prod(self.shape)))
            for view in views
        }
        return sum(distinct.values())

    def traffic_along(self, axis: int) -> int:
        """Returns the total bytes of the operands that are contiguous along the axis."""
        return sum(view.distinct_bytes for view in self.views if abs(view.strides[axis]) == 1)
