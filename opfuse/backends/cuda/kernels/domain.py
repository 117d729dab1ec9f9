"""How the operands of a map, a reduction or a scan are accessed along its iteration space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from opfuse.backends.base.iteration_space import IterationSpace
from opfuse.backends.base.plan import Kernel, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import DomainSpec

_MAX_VECTOR_WIDTH = 8
_LEAST_SPECIALISED = 1 << 17  # points
_MAX_32_BIT = 2**31 - 2**16  # with room for the points past the end in the last block


class Divisor(Struct):
    """A size, and what point.cuh needs to divide by it: `n // size == n * reciprocal >> 31 + shift` below 2^31."""

    size: int
    reciprocal: int
    shift: int

    @staticmethod
    def of(size: int) -> "Divisor":
        shift = (size - 1).bit_length()
        return Divisor(size=size, reciprocal=ceil_div(1 << 31 + shift, size), shift=shift)


class DomainParams(Struct):
    """`Domain<Body, AXES, RANK>` of vector.cuh."""

    sizes: Annotated[Sequence[int], "i64[AXES]"]  # the last axis is counted in vectors
    length: int  # of the last axis, in points
    operands: Annotated[Operands, "Operands<Body, RANK>"]


@dataclass(frozen=True)
class Domain(IterationSpace):
    """An iteration space that threads cover in vectors."""

    positions: tuple[int, ...] = ()  # of each axis whose coordinate the region may read, once they have moved
    costly_ops: int = 0  # at each point

    @classmethod
    def of(cls, kernel: Kernel[DomainSpec]) -> Self:
        return replace(super().of(kernel), costly_ops=kernel.spec.costly_ops)

    def permuted(self, order: Sequence[int]) -> "Domain":
        """Returns the domain with its axes in that order. The kernel's Body is then `body`."""
        moved = self._with([self.shape[axis] for axis in order], [view.permuted(order) for view in self.views])
        positions = tuple(map(order.index, self.positions or range(len(order)))) if self.keeps_axes else ()
        return replace(moved, positions=() if positions == tuple(sorted(positions)) else positions)

    def body(self, name: str = "Body") -> str:
        """Returns the C++ Body that reads its coordinates where they are in this domain."""
        return instance("Permuted", name, *self.positions) if self.positions else name

    @property
    def input_views(self) -> list[View]:
        """The pointwise inputs."""
        return [view for number, view in zip(self.pointwise, self.views, strict=True) if number < self.inputs]

    @property
    def scatters(self) -> bool:
        return any(number not in self.pointwise for number in range(self.inputs, len(self.operands)))

    @property
    def is_worth_specialising(self) -> bool:
        """Whether the kernel gains from a binary of its own. One that streams vectors has no arithmetic to save."""
        streams = len(self.shape) == 1 and len(self.pointwise) == len(self.operands) and self.is_vectorised(1)
        return not streams and math.prod(self.shape) >= _LEAST_SPECIALISED

    @property
    def index_type(self) -> str:
        """The type that numbers the points. Offsets into the operands are of its width too."""
        views = (view for view in self.operands if isinstance(view, View))
        spans = (
            sum(size * max(abs(step), 1) for size, step in zip(view.shape, view.strides, strict=True)) for view in views
        )
        return "u32" if max(math.prod(max(size, 1) for size in self.shape), *spans, 0) < _MAX_32_BIT else "u64"

    def max_vector_width(self) -> int:
        """Returns the most points whose elements fit in one access, for every pointwise operand."""
        return min(8 * ALIGNMENT // max((view.element.bits for view in self.views), default=8), _MAX_VECTOR_WIDTH)

    def is_vectorised(self, width: int) -> bool:
        """Returns whether no operand needs a separate access for each point."""
        return all(_access_mode(view, width) != "STRIDED" for view in self.views)

    def access_modes(self, width: int, transposed: Sequence[View] = ()) -> str:
        """Returns the C++ `AccessModes` of the operands."""
        modes = ["INDIRECT"] * len(self.operands)
        for number, view in zip(self.pointwise, self.views, strict=True):
            modes[number] = "TRANSPOSED" if view in transposed else _access_mode(view, width)
        return instance("AccessModes", width, self.shape[-1] % width != 0, *modes)

    def flat_modes(self, width: int) -> str:
        """Returns the same for vectors that run on from one row into the next."""
        modes = ["INDIRECT"] * len(self.operands)
        for number, view in zip(self.pointwise, self.views, strict=True):
            is_flat = view.is_contiguous and (view.misalignment // view.element.size + view.offset) % width == 0
            modes[number] = "CONTIGUOUS" if is_flat else "STRIDED"
        return instance("Flat", instance("AccessModes", width, math.prod(self.shape) % width != 0, *modes))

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
