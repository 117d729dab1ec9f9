"""Cuts a map's domain into vectors of points, so that as many operands as possible move in wide accesses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View, merge_axes
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.map.loads import (
    flat_axes,
    followed_axis,
    is_aligned,
    is_contiguous,
    tensor_of,
    varies,
)
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel.loads import Load

_THREADS = 256
_MAX_WIDTH = 8
SMALL_POINTS = 2 * _THREADS  # for each multiprocessor
_MIN_PEELED_VECTORS = 4  # in a row; shorter rows would be mostly edges
_MIN_PEELED_POINTS = 256  # the same, for narrow elements
_MAX_GATHERED_BYTES = 320  # of wide loads in one thread's registers


class MapParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]
    divisors: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same
    grid: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same, but with a run counted in vectors
    run: int  # its length in points
    vectors: int
    # A peeled run's first vector starts before the run by this, plus these times its coordinates, modulo the width.
    shift: int
    shifts: Annotated[Sequence[int], "i64[AXES]"]


@dataclass(frozen=True)
class Vectors:
    """Cuts the domain into runs of points, and those into vectors: see `Along`, `Peeled` and `Flat` in vector.cuh."""

    width: int
    axis: int  # along which a run lies
    peeled_to: View | None = None  # the operand at whose aligned addresses the vectors start
    is_flat: bool = False  # whether a run takes in all the later axes too

    def run(self, domain: Domain) -> range:
        return range(self.axis, len(domain.shape) if self.is_flat else self.axis + 1)

    def length(self, domain: Domain) -> int:
        return math.prod(domain.shape[axis] for axis in self.run(domain))

    def _phase(self, view: View, first: int = 0) -> list[int]:
        """Returns the strides between an operand's runs, and the address of their element `first`, modulo the width."""
        within = range(self.axis, len(view.shape) if self.is_flat else self.axis + 1)
        strides = [0 if axis in within else stride for axis, stride in enumerate(view.strides)]
        return [each % self.width for each in (*strides, view.misalignment // view.element.size + view.offset + first)]

    def shifts(self, domain: Domain) -> list[int]:
        return self._phase(self.peeled_to) if self.peeled_to else [0] * (len(domain.shape) + 1)

    def grid(self, domain: Domain) -> list[int]:
        *shifts, shift = self.shifts(domain)
        step = math.gcd(self.width, *shifts)
        grid = [1 if axis in self.run(domain) else size for axis, size in enumerate(domain.shape)]
        grid[self.axis] = ceil_div(self.length(domain) + self.width - step + shift % step, self.width)
        return grid

    def _step(self, view: View) -> int | None:
        """Returns the stride from each point of a run to the next, or None if it varies."""
        if not self.is_flat:
            return view.strides[self.axis]
        (merged,) = merge_axes([view], self.axis, len(view.shape))
        return merged.strides[-1] if len(merged.shape) == self.axis + 1 else None

    def mode(self, domain: Domain, view: View) -> str:
        step, shifts = self._step(view), self.shifts(domain)
        if step == 1:
            return "CONTIGUOUS" if self._phase(view) == shifts else "UNALIGNED"
        if step == -1 and self._phase(view, 1) == [-each % self.width for each in shifts]:
            return "REVERSED"
        return "BROADCAST" if step == 0 else "STRIDED"

    def load(self, domain: Domain, load: Load) -> tuple[str, *tuple[int, ...]]:
        """Returns the access mode of a kernel.load, and the other arguments of its C++ `Load`."""
        if self.width == 1:
            return ("STRIDED",)
        if not any(varies(load, axis) for axis in self.run(domain)):
            return ("BROADCAST",)
        if self.is_flat:
            axes = flat_axes(domain, load, self.axis)
            return ("UNALIGNED", *axes) if axes else ("STRIDED",)
        followed = followed_axis(load, self.axis)
        if followed is None or not is_contiguous(domain, load, self.axis):
            return ("STRIDED",)
        return "CONTIGUOUS" if not self.peeled_to and is_aligned(
            domain, load, self.axis, self.width
        ) else "UNALIGNED", followed

    def is_aligned(self, domain: Domain, loads: Sequence[Load]) -> bool:
        modes = [self.mode(domain, view) for view in domain.views] + [self.load(domain, load)[0] for load in loads]
        return "UNALIGNED" not in modes

    def source(self, domain: Domain, loads: Sequence[Load] = ()) -> str:
        """Returns the C++ `Modes`."""
        modes = ["INDIRECT"] * len(domain.operands)
        for number, view in zip(domain.pointwise, domain.views, strict=True):
            modes[number] = self.mode(domain, view)
        source = instance("AccessModes", self.width, self.length(domain) % self.width != 0, *modes)
        if self.is_flat:
            *outer, last = self.run(domain)
            run = sum(1 << axis for axis in outer if domain.shape[axis] > 1) | 1 << last
            source = instance("Flat", source, run, domain.shape[last] if domain.shape[last] <= self.width else 0)
        elif from_end := len(domain.shape) - 1 - self.axis:
            source = instance("Along", source, from_end)
        if self.peeled_to:
            source = instance("Peeled", source)
        each = [instance("Load", tensor_of(domain, load).element, *self.load(domain, load)) for load in loads]
        return instance("WithLoads", source, *each) if loads else source


def _max_width(domain: Domain, loads: Sequence[Load], axis: int) -> int:
    """Returns the greatest width at which each wide access is one instruction, and all of them fit in registers.

    A small input, such as a bias or a row of indices, stays in the cache, and may take two.
    """
    gathered = [tensor_of(domain, load) for load in loads if is_contiguous(domain, load, axis)]
    inputs = [view for view in domain.operands[: domain.inputs] if isinstance(view, View)]
    sizes, points = [view.element.size for view in gathered], math.prod(domain.shape)

    def most(view: View) -> int:
        is_small = view in inputs and 8 * view.distinct_bytes <= view.element.bytes_for(points)
        return (1 + is_small) * ALIGNMENT // view.element.size

    width = min([_MAX_WIDTH, *map(most, [*domain.views, *gathered])])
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


def is_small(plan: Plan, domain: Domain) -> bool:
    """Returns whether one thread's latency is all that a map takes, so that each should have a single point."""
    return math.prod(domain.shape) <= SMALL_POINTS * plan.device.multiprocessors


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
    for width in (widest, widest // 2) if widest > 1 and lead.element.bytes_for(widest) == ALIGNMENT else (widest,):
        vectors = Vectors(width, last)
        fits = (length % width == 0 or is_one_row) and vectors.mode(domain, lead) in ("CONTIGUOUS", "REVERSED")
        if fits and (width == widest or vectors.is_aligned(domain, loads)):
            return vectors
    return _choose_for_odd_rows(domain, loads, lead, last, widest)


def _choose_for_odd_rows(domain: Domain, loads: Sequence[Load], lead: View, last: int, width: int) -> Vectors:
    """Returns flat vectors, whose stores are all whole, unless only peeled rows would keep the loads wide."""
    wide = [load for load in loads if is_contiguous(domain, load, last)]
    # Loads of whole rows, as in a concat along an outer axis, can stay wide in vectors that span two axes.
    outer = max((axis for axis in range(last) if domain.shape[axis] > 1), default=0)
    two_axes = Vectors(width, outer, is_flat=True)
    if wide and all(flat_axes(domain, load, outer) for load in wide) and two_axes.mode(domain, lead) != "STRIDED":
        if two_axes.mode(domain, lead) == "CONTIGUOUS":
            return two_axes
        if two_axes.length(domain) >= _MIN_PEELED_VECTORS * width:
            return replace(two_axes, peeled_to=lead)
    # The shorter the run, the fewer coordinates change within a vector.
    runs = (Vectors(_max_width(domain, (), last), axis, is_flat=True) for axis in reversed(range(last)))
    flat = next((each for each in runs if each.mode(domain, lead) == "CONTIGUOUS"), None)
    # The partial stores at a peeled row's ends cost most where elements are narrow. Flat vectors do every load for each
    # point, which costs most where there are indices to load too.
    is_short = lead.element.size < 4 and len(wide) == len(loads) and domain.shape[last] < _MIN_PEELED_POINTS
    is_peeled = flat is None or (wide and not is_short)
    if is_peeled and domain.shape[last] >= _MIN_PEELED_VECTORS * width and lead.strides[last] == 1:
        return Vectors(width, last, peeled_to=lead)
    return flat or Vectors(1, last)


def _per_thread(plan: Plan, domain: Domain, loads: Sequence[Load], vectors: Vectors, count: int) -> int:
    """Returns how many vectors a thread takes: enough for about 32 bytes of loads in flight."""
    size = max(
        (view.element.size for view in domain.operands if isinstance(view, View) and view.count > count // 8), default=4
    )
    # An unaligned load is waited for at once, so only more threads put more of them in flight.
    waits = size < 4 and not vectors.is_aligned(domain, loads)
    is_crowded = len(domain.operands) > 4 or vectors.is_flat
    if count <= 4 * _THREADS * plan.device.multiprocessors or waits or is_crowded:
        return 1
    return min(power_of_two(ceil_div(2 * ALIGNMENT, size * vectors.width)), 4)


def plan_vectors(plan: Plan, name: str, source: str, body: str, domain: Domain, loads: Sequence[Load]) -> None:
    vectors = Vectors(1, len(domain.shape) - 1) if is_small(plan, domain) else _choose(domain, loads)
    grid, (*shifts, shift) = vectors.grid(domain), vectors.shifts(domain)
    is_paired = not vectors.is_flat and vectors.axis < len(domain.shape) - 1
    grid[vectors.axis] = ceil_div(grid[vectors.axis], 1 + is_paired)
    count = math.prod(grid) * (1 + is_paired)
    per_thread = _per_thread(plan, domain, loads, vectors, count)
    layout = (len(domain.shape), domain.rank, domain.index_type, vectors.source(domain, loads))
    plan.launch(
        name,
        "kernels/map/map.cuh",
        source,
        instance("Map", body, *layout, vectors.axis, per_thread),
        blocks=ceil_div(count, _THREADS * per_thread),
        threads=_THREADS,
        params=MapParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=domain.shape,
            divisors=[Divisor.of(size) for size in domain.shape],
            grid=[Divisor.of(size) for size in grid],
            run=vectors.length(domain),
            vectors=count,
            shift=shift,
            shifts=shifts,
        ),
    )
