"""The iteration space of a map, a reduction or a scan, and how its operands are accessed along it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View, merge_axes
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import DomainSpec

_MAX_VECTOR_WIDTH = 8


class DomainParams(Struct):
    """`Domain<Body, AXES, RANK>` of vector.cuh."""

    sizes: Annotated[Sequence[int], "i64[AXES]"]  # the last axis is counted in vectors
    length: int  # of the last axis, in points
    operands: Annotated[Operands, "Operands<Body, RANK>"]


@dataclass(frozen=True)
class Domain:
    """An iteration space, and a kernel's operands as views over it."""

    shape: tuple[int, ...]
    operands: tuple[View | int, ...]  # the inputs, then the outputs
    inputs: int  # how many of the operands are inputs
    pointwise: tuple[int, ...]  # the operands that are accessed at each point's own coordinates, and have this shape
    keeps_axes: bool = False  # the region reads its coordinates, so axes must not be merged

    @staticmethod
    def of(kernel: Kernel[DomainSpec]) -> Domain:
        """Returns a kernel's domain. Its sizes follow the region's inputs among the kernel's operands."""
        inputs, pointwise = kernel.spec.inputs, kernel.spec.pointwise
        shape = tuple(size for size in kernel.inputs[inputs:] if isinstance(size, int))
        operands = (*kernel.inputs[:inputs], *kernel.outputs)
        domain = Domain(shape, operands, inputs, pointwise, kernel.spec.coordinates)
        return domain._with(shape, [view.broadcast(shape) for view in domain.views])

    @property
    def views(self) -> list[View]:
        """The pointwise operands."""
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
        """Returns the domain with one change, such as a permutation, applied to every pointwise operand."""
        views = [change(view) for view in self.views]
        return self._with(views[0].shape, views)

    def merged(self, first: int, last: int) -> Domain:
        """Returns the domain with the axes in `range(first, last)` merged into as few as possible, at least one."""
        if not self.views:
            return replace(self, shape=self.shape or (1,))
        if self.keeps_axes and first < last:
            return self
        views = merge_axes(self.views, first, last)
        return self._with(views[0].shape, views)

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

    def max_vector_width(self) -> int:
        """Returns the most points whose elements fit in one access, for every pointwise operand."""
        return min(8 * ALIGNMENT // max((view.element.bits for view in self.views), default=8), _MAX_VECTOR_WIDTH)

    def vector_width(self) -> int:
        """Returns the greatest width at which the largest contiguous operand is aligned, or 1 if there is none."""
        contiguous = (view for view in self.views if abs(view.strides[-1]) == 1)
        largest, width = max(contiguous, key=lambda view: view.distinct_bytes, default=None), self.max_vector_width()
        while width > 1 and (largest is None or self.shape[-1] < width or _access_mode(largest, width) == "STRIDED"):
            width //= 2
        return width

    def is_vectorised(self, width: int) -> bool:
        """Returns whether no operand needs a separate access for each point."""
        return all(_access_mode(view, width) != "STRIDED" for view in self.views)

    def access_modes(self, width: int, transposed: Sequence[View] = ()) -> str:
        """Returns the C++ `AccessModes` of the operands."""
        modes = ["INDIRECT"] * len(self.operands)
        for number, view in zip(self.pointwise, self.views, strict=True):
            modes[number] = "TRANSPOSED" if view in transposed else _access_mode(view, width)
        return instance("AccessModes", width, self.shape[-1] % width != 0, *modes)

    def vectors(self, width: int, first: int = 0) -> int:
        """Returns the number of vectors in the axes from `first` on."""
        return math.prod(self.shape[first:-1]) * ceil_div(self.shape[-1], width)

    def params(self, width: int) -> DomainParams:
        sizes = [max(size, 1) for size in (*self.shape[:-1], ceil_div(self.shape[-1], width))]
        return DomainParams(sizes=sizes, length=self.shape[-1], operands=Operands.of(self.operands, self.rank))


def _access_mode(view: View, width: int) -> str:
    step, size = view.strides[-1], view.element.bytes_for(width)
    if step == 0:
        return "BROADCAST"
    if step == -1:  # the vector's lowest address is then that of its last point
        view = replace(view, strides=(*view.strides[:-1], 1), offset=view.offset - (width - 1))
    return "STRIDED" if not view.has_aligned_rows(size) else "CONTIGUOUS" if step == 1 else "REVERSED"
