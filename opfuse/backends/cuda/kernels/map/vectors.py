"""Cuts a map's domain into vectors of points, so that as many operands as possible move in wide accesses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.map.loads import followed_axis, is_aligned, is_contiguous, tensor_of, varies
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel.loads import Load

_THREADS = 256
_MIN_PEELED_VECTORS = 4  # in a row; shorter rows would be mostly edges
_MAX_GATHERED_BYTES = 320  # of wide loads in one thread's registers


class MapParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]
    grid: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same, with a row counted in vectors unless they are flat
    points: int
    vectors: int
    # A peeled row's first vector starts before the row by this, plus these times its coordinates, modulo the width.
    shift: int
    shifts: Annotated[Sequence[int], "i64[AXES]"]


@dataclass(frozen=True)
class Vectors:
    """A way to cut the domain into vectors: see `Along`, `Peeled` and `Flat` in vector.cuh."""

    width: int
    axis: int
    peeled_to: View | None = None  # the operand at whose aligned addresses the vectors start
    is_flat: bool = False

    def _phase(self, view: View | None, first: int = 0) -> list[int]:
        """Returns the strides of an operand's rows, and the address of their element `first`, modulo the width."""
        if view is None:
            return []
        strides = [0 if axis == self.axis else stride for axis, stride in enumerate(view.strides)]
        return [each % self.width for each in (*strides, view.misalignment // view.element.size + view.offset + first)]

    def shifts(self, domain: Domain) -> list[int]:
        return self._phase(self.peeled_to) or [0] * (len(domain.shape) + 1)

    def grid(self, domain: Domain) -> list[int]:
        *shifts, shift = self.shifts(domain)
        step, grid = math.gcd(self.width, *shifts), list(domain.shape)
        if not self.is_flat:
            grid[self.axis] = ceil_div(grid[self.axis] + self.width - step + shift % step, self.width)
        return grid

    def mode(self, domain: Domain, view: View) -> str:
        step, shifts = view.strides[self.axis], self.shifts(domain)
        if step == 1:
            return "CONTIGUOUS" if self._phase(view) == shifts else "UNALIGNED"
        if step == -1 and self._phase(view, 1) == [-each % self.width for each in shifts]:
            return "REVERSED"
        return "STRIDED" if step else "BROADCAST"

    def load_mode(self, domain: Domain, load: Load) -> str:
        if self.is_flat or self.width == 1:
            return "STRIDED"
        if not is_contiguous(domain, load, self.axis):
            return "STRIDED" if varies(load, self.axis) else "BROADCAST"
        return "CONTIGUOUS" if not self.peeled_to and is_aligned(domain, load, self.axis, self.width) else "UNALIGNED"

    def all_modes(self, domain: Domain, loads: Sequence[Load]) -> list[str]:
        return [self.mode(domain, view) for view in domain.views] + [self.load_mode(domain, load) for load in loads]

    def source(self, domain: Domain, loads: Sequence[Load]) -> str:
        """Returns the C++ `Modes`."""
        if self.is_flat:
            return domain.flat_modes(self.width)
        modes = ["INDIRECT"] * len(domain.operands)
        for number, view in zip(domain.pointwise, domain.views, strict=True):
            modes[number] = self.mode(domain, view)
        source = instance("AccessModes", self.width, domain.shape[self.axis] % self.width != 0, *modes)
        if from_end := len(domain.shape) - 1 - self.axis:
            source = instance("Along", source, from_end)
        if self.peeled_to:
            source = instance("Peeled", source)
        each = [
            instance(
                "Load",
                tensor_of(domain, load).element,
                self.load_mode(domain, load),
                followed_axis(load, self.axis) or 0,
            )
            for load in loads
        ]
        return instance("WithLoads", source, *each) if loads else source


def _max_width(domain: Domain, loads: Sequence[Load], axis: int) -> int:
    """Returns the greatest width at which each wide access is one instruction, and all of them fit in registers."""
    sizes = [tensor_of(domain, load).element.size for load in loads if is_contiguous(domain, load, axis)]
    width = min(domain.max_vector_width(), ALIGNMENT // max(sizes, default=1))
    while width > 1 and width * sum(sizes) > _MAX_GATHERED_BYTES:
        width //= 2
    return width


def _transposed_axis(domain: Domain, loads: Sequence[Load], last: int) -> int | None:
    """Returns the outer axis along which the largest loaded tensor is contiguous, if it is not so along the last."""
    largest = max(loads, key=lambda load: tensor_of(domain, load).count, default=None)
    if largest is None or domain.shape[last] < 16 or not varies(largest, last) or is_contiguous(domain, largest, last):
        return None
    return next(
        (axis for axis in range(last) if domain.shape[axis] >= 8 and is_contiguous(domain, largest, axis)), None
    )


def _choose(domain: Domain, loads: Sequence[Load]) -> Vectors:
    last = max((axis for axis, size in enumerate(domain.shape) if size > 1), default=0)
    if (axis := _transposed_axis(domain, loads, last)) is not None:
        return Vectors(_max_width(domain, loads, axis), axis)  # adjacent threads' scalar stores still coalesce

    length, widest = domain.shape[last], _max_width(domain, loads, last)
    # The results lead, since an unaligned store is scalar.
    contiguous = [view for view in reversed(domain.views) if abs(view.strides[last]) == 1]
    if not contiguous:
        return Vectors(1, last)
    lead, is_one_row = contiguous[0], length == math.prod(domain.shape)
    for width in (widest, widest // 2) if widest > 1 else (1,):
        vectors = Vectors(width, last)
        fits = (length % width == 0 or is_one_row) and vectors.mode(domain, lead) in ("CONTIGUOUS", "REVERSED")
        if fits and (width == widest or "UNALIGNED" not in vectors.all_modes(domain, loads)):
            return vectors
    # Flat vectors store whole sectors, which the ends of a peeled row do not. But their loads are scalar.
    is_flat = lead.is_contiguous and (lead.misalignment // lead.element.size + lead.offset) % widest == 0
    has_wide_loads = any(is_contiguous(domain, load, last) for load in loads)
    if length >= _MIN_PEELED_VECTORS * widest and lead.strides[last] == 1 and (has_wide_loads or not is_flat):
        return Vectors(widest, last, peeled_to=lead)
    return Vectors(domain.max_vector_width(), len(domain.shape) - 1, is_flat=True) if is_flat else Vectors(1, last)


def _per_thread(plan: Plan, domain: Domain, loads: Sequence[Load], vectors: Vectors, count: int) -> int:
    """Returns how many vectors a thread takes: enough for about 32 bytes of loads in flight."""
    size = max(
        (view.element.size for view in domain.operands if isinstance(view, View) and view.count > count // 8), default=4
    )
    # An unaligned load is waited for at once, so only more threads put more of them in flight.
    waits = size < 4 and not vectors.is_flat and "UNALIGNED" in vectors.all_modes(domain, loads)
    is_crowded = len(domain.operands) > 4 or vectors.is_flat
    if count <= 4 * _THREADS * plan.device.multiprocessors or waits or is_crowded:
        return 1
    return min(power_of_two(ceil_div(2 * ALIGNMENT, size * vectors.width)), 4)


def plan_vectors(plan: Plan, name: str, source: str, body: str, domain: Domain, loads: Sequence[Load]) -> None:
    vectors = _choose(domain, loads)
    grid, (*shifts, shift) = vectors.grid(domain), vectors.shifts(domain)
    count = ceil_div(math.prod(grid), vectors.width if vectors.is_flat else 1)
    per_thread = _per_thread(plan, domain, loads, vectors, count)
    layout = (len(domain.shape), domain.rank, domain.index_type, vectors.source(domain, loads))
    plan.launch(
        name,
        "kernels/map/map.cuh",
        source,
        instance("Map", body, *layout, per_thread),
        blocks=ceil_div(count, _THREADS * per_thread),
        threads=_THREADS,
        params=MapParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=domain.shape,
            grid=[Divisor.of(size) for size in grid],
            points=math.prod(domain.shape),
            vectors=count,
            shift=shift,
            shifts=shifts,
        ),
    )
