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
    is_aligned,
    is_contiguous,
    permuted_loads,
    stepped_axis,
    tensor_of,
    varies,
)
from opfuse.backends.cuda.kernels.map.tiling import TileOrder, Tiling, lanes_for, large_accesses
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel.loads import Load

_THREADS = 256
_MAX_WIDTH, _MAX_BYTES_WIDTH = 8, 16  # the second if all operands have 8 bits
BUSY_THREADS = 512  # on each multiprocessor
_MIN_PEELED_VECTORS = 4  # in a row; shorter rows would be mostly edges
_MIN_PEELED_POINTS = 256  # the same, for narrow elements
_SHORT_RUN = 64  # points, of which peeling leaves many in partial vectors
_MOST_UNSHIFTED = 16  # points for each thread, up to which shifting vectors takes longer than scalar loads
_LEAST_CHUNKED = 64  # points for each thread, from which instructions matter more than latency
_MAX_SPACING = 32  # bytes between the elements of an input that skips some
_L1_RATIO = 6  # of its bandwidth to that of memory
_MAX_GATHERED_BYTES = 320  # of wide loads in one thread's registers


class MapParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]
    divisors: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same
    grid: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same, but with a run counted in vectors
    run: int  # its length in points
    vectors: int
    tiles: TileOrder
    # A peeled run's first vector starts before the run by this, plus these times its coordinates, modulo the width.
    shift: int
    shifts: Annotated[Sequence[int], "i64[AXES]"]

    @staticmethod
    def of(domain: Domain, vectors: "Vectors", tiles: TileOrder | None = None) -> "MapParams":
        grid, (*shifts, shift) = vectors.grid(domain), vectors.shifts(domain)
        return MapParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=domain.shape,
            divisors=[Divisor.of(size) for size in domain.shape],
            grid=[Divisor.of(size) for size in grid],
            run=vectors.length(domain),
            vectors=math.prod(grid),
            tiles=tiles or TileOrder.of(),
            shift=shift,
            shifts=shifts,
        )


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
        if (stepped := stepped_axis(load, self.axis)) is None:
            return ("STRIDED",)
        if not is_contiguous(domain, load, self.axis):
            return "SPACED", *stepped
        are_whole = not self.peeled_to and is_aligned(domain, load, self.axis, self.width)
        return "CONTIGUOUS" if are_whole else "UNALIGNED", stepped[0]

    def is_aligned(self, domain: Domain, loads: Sequence[Load]) -> bool:
        modes = [self.mode(domain, view) for view in domain.views] + [self.load(domain, load)[0] for load in loads]
        return "UNALIGNED" not in modes

    def source(self, domain: Domain, loads: Sequence[Load] = (), transposed: Sequence[View] = ()) -> str:
        """Returns the C++ `Modes`."""
        modes, spans_two_rows = ["INDIRECT"] * len(domain.operands), self.is_flat and domain.shape[-1] > self.width > 2
        group = math.gcd(self.width, domain.shape[-1]) if self.is_flat and not self.peeled_to else 1
        for number, view in zip(domain.pointwise, domain.views, strict=True):
            modes[number] = "TRANSPOSED" if view in transposed else self.mode(domain, view)
            if spans_two_rows and modes[number] == "STRIDED" and number < domain.inputs and not view.strides[-1]:
                modes[number] = "PER_ROW"
            if group > 1 and modes[number] == "STRIDED" and number < domain.inputs:
                modes[number] = "GROUPED" if view.has_aligned_rows(view.element.bytes_for(group)) else "STRIDED"
        source = instance("AccessModes", self.width, self.length(domain) % self.width != 0, *modes)
        if self.is_flat:
            *outer, last = self.run(domain)
            run = sum(1 << axis for axis in outer if domain.shape[axis] > 1) | 1 << last
            length = domain.shape[last] if domain.shape[last] <= self.width else "LONG"
            source = instance("Flat", source, run, length, group)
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

    has_bytes = all(view.element.size == 1 for view in domain.operands if isinstance(view, View))
    widest = _MAX_BYTES_WIDTH if has_bytes else _MAX_WIDTH
    width = min([widest, *map(most, [*domain.views, *gathered])])
    while width > 1 and width * sum(sizes) > _MAX_GATHERED_BYTES:
        width //= 2
    return width


def spaced_width(domain: Domain, loads: Sequence[Load]) -> int:
    """Returns the greatest width at which L1 keeps up with inputs that skip a few elements, as `x[..., ::2]` does.

    Each of a vector's scalar loads spreads a warp over as many cache lines as a wide load of the whole would.
    """
    last = len(domain.shape) - 1
    steps = [abs(view.strides[last]) * view.element.size for view in domain.views if abs(view.strides[last]) > 1]
    for load in (each for each in loads if sum(other.input == each.input for other in loads) > 1):  # windows
        tensor = tensor_of(domain, load)
        for subscript, size, stride in zip(load.subscripts, tensor.shape, tensor.strides, strict=True):
            if last in subscript.axes and subscript.follows != last and size > domain.shape[last]:
                steps.append(tensor.element.bytes_for(abs(stride) * size) // domain.shape[last])
    spans = [step for step in steps if 0 < step <= _MAX_SPACING]
    moved = sum(view.element.size for view in domain.views if view.strides[last] == 1) + max(spans, default=0)
    return max(power_of_two(_L1_RATIO * moved // sum(spans) + 1) // 2, 1) if spans else ALIGNMENT


def _scattered_width(domain: Domain) -> int:
    """Returns the greatest width at which a scatter's vectors lie within rows, so that each can be one store."""
    length = next((size for size in reversed(domain.shape) if size > 1), 1)
    return math.gcd(_MAX_WIDTH, length if length < math.prod(domain.shape) else 0) if domain.scatters else ALIGNMENT


def most_points(plan: Plan, domain: Domain) -> int:
    """Returns the most points that a thread should take. Until the GPU is full, one thread's latency is the time."""
    threads = BUSY_THREADS * (2 if domain.costly_ops else 1) * plan.device.multiprocessors
    return power_of_two(ceil_div(math.prod(domain.shape), max(threads, 1)))


def _choose(domain: Domain, loads: Sequence[Load], first: int, most: int) -> Vectors:
    """Returns vectors of at most so many points that lie within the axes from `first` on."""
    last = max((axis for axis, size in enumerate(domain.shape) if size > 1), default=0)
    length, widest = domain.shape[last], min(_max_width(domain, loads, last), most)
    # The results lead, since an unaligned store is scalar.
    contiguous = [view for view in reversed(domain.views) if abs(view.strides[last]) == 1]
    if not contiguous:
        return Vectors(1, last)
    lead, is_one_row = contiguous[0], length == math.prod(domain.shape)
    is_wide = widest > 1 and any(view.element.bytes_for(widest) >= ALIGNMENT for view in contiguous)
    for width in (widest, widest // 2) if is_wide else (widest,):
        vectors = Vectors(width, last)
        fits = (length % width == 0 or is_one_row) and vectors.mode(domain, lead) in ("CONTIGUOUS", "REVERSED")
        if fits and (width == widest or vectors.is_aligned(domain, loads)):
            return vectors
    return _choose_for_odd_rows(domain, loads, lead, range(first, last), min(most, _MAX_WIDTH))


def _choose_for_odd_rows(domain: Domain, loads: Sequence[Load], lead: View, outer_axes: range, most: int) -> Vectors:
    """Returns flat vectors, whose stores are all whole, unless only peeled rows would keep the loads wide."""
    first, last = outer_axes.start, outer_axes.stop
    width = min(_max_width(domain, loads, last), most)
    wide = [load for load in loads if is_contiguous(domain, load, last)]
    # Loads of whole rows, as in a concat along an outer axis, can stay wide in vectors that span two axes.
    outer = max((axis for axis in range(last) if domain.shape[axis] > 1), default=0)
    two_axes = Vectors(width, outer, is_flat=True)
    are_whole_rows = wide and outer >= first and all(flat_axes(domain, load, outer) for load in wide)
    if are_whole_rows and two_axes.mode(domain, lead) != "STRIDED":
        if two_axes.mode(domain, lead) == "CONTIGUOUS":
            return two_axes
        if two_axes.length(domain) >= _MIN_PEELED_VECTORS * width:
            return replace(two_axes, peeled_to=lead)
    # The shorter the run, the fewer coordinates change within a vector.
    runs = (Vectors(min(_max_width(domain, (), last), most), axis, is_flat=True) for axis in reversed(outer_axes))
    flat = next((each for each in runs if each.mode(domain, lead) == "CONTIGUOUS"), None)
    # The partial stores at a peeled row's ends cost most where elements are narrow. Flat vectors do every load for each
    # point, which costs most where there are indices to load too.
    is_short = lead.element.size < 4 and len(wide) == len(loads) and domain.shape[last] < _MIN_PEELED_POINTS
    is_peeled = flat is None or (wide and not is_short)
    if is_peeled and domain.shape[last] >= _MIN_PEELED_VECTORS * width and lead.strides[last] == 1:
        return Vectors(width, last, peeled_to=lead)
    columns = Vectors(width, first, lead, is_flat=True)
    if flat or not first:
        return flat or Vectors(1, last)
    if columns.length(domain) >= _MIN_PEELED_VECTORS * width and columns.mode(domain, lead) == "CONTIGUOUS":
        return columns
    return _choose(domain, loads, first, width // 2) if width > 1 else Vectors(1, last)


def gathers_elements(domain: Domain, loads: Sequence[Load], most: int) -> bool:
    """Returns whether vectors would do a load for each point, or many that are narrow or must be shifted."""
    if not loads or most == 1:
        return False
    vectors = _choose(domain, loads, 0, most)
    modes = [vectors.load(domain, load)[0] for load in loads]
    if len(loads) == 1 and all(view.element.size == 1 for view in domain.views):  # scalar stores would cost more
        return False
    shifts_many = modes.count("UNALIGNED") > (2 if most > _MOST_UNSHIFTED else 0) or (
        vectors.peeled_to is not None and vectors.length(domain) < _SHORT_RUN
    )
    is_narrow = len(loads) > 4 and vectors.width <= 2 < _max_width(domain, loads, vectors.axis)
    return "STRIDED" in modes or "SPACED" in modes or shifts_many or is_narrow


def narrow_chunks(domain: Domain, loads: Sequence[Load], most: int) -> int:
    """Returns the greatest width at which all of a large concat's vectors are aligned, if they have at most 8 bytes.

    Finding each part's vector then takes longer than moving it. Returns 0 for any other map.
    """
    if len(loads) < 2 or most < _LEAST_CHUNKED:
        return 0
    size = max(each.element.size for each in (*domain.views, *(tensor_of(domain, load) for load in loads)))
    for width in (8, 4, 2):
        vectors = Vectors(width, len(domain.shape) - 1)
        modes = [vectors.mode(domain, view) for view in domain.views] + [vectors.load(domain, x)[0] for x in loads]
        if domain.shape[-1] % width == 0 and set(modes) == {"CONTIGUOUS"}:
            return width if width * size <= ALIGNMENT // 2 else 0
    return 0


def _per_thread(plan: Plan, domain: Domain, loads: Sequence[Load], vectors: Vectors, count: int) -> int:
    """Returns how many vectors a thread takes: enough for about 32 bytes of loads in flight."""
    size = max(
        (view.element.size for view in domain.operands if isinstance(view, View) and view.count > count // 8), default=4
    )
    # An unaligned load is waited for at once, so only more threads put more of them in flight.
    waits = size < 4 and not vectors.is_aligned(domain, loads)
    # A scatter of single elements is bound by each multiprocessor's stores, and many blocks spread them more evenly.
    scatters_rows = loads and not any(varies(load, vectors.axis) for load in loads)
    scatters_elements = domain.scatters and vectors.width <= 2 and not scatters_rows
    if count <= 4 * _THREADS * plan.device.multiprocessors or waits or vectors.is_flat or scatters_elements:
        return 1
    if len(domain.operands) > 4:
        # An interpolation's many tables take few registers, and two vectors share the work on their addresses.
        modes = [vectors.load(domain, load)[0] for load in loads]
        return 2 if modes.count("BROADCAST") > 4 >= len(modes) - modes.count("BROADCAST") else 1
    return min(power_of_two(ceil_div(2 * ALIGNMENT, size * vectors.width)), 4)


def plan_vectors(plan: Plan, name: str, source: str, body: str, domain: Domain, loads: Sequence[Load]) -> None:
    vectors, tiling = Vectors(1, len(domain.shape) - 1), None
    if (most := most_points(plan, domain)) > 1:
        if tiling := Tiling.of(domain.shape, (each for each in large_accesses(domain, loads) if not each.is_output)):
            order = tiling.order(len(domain.shape))
            domain, loads = domain.permuted(order), permuted_loads(loads, order)
        widest = most if tiling else min(most, spaced_width(domain, loads))
        widest = min(widest, _scattered_width(domain))
        vectors = _choose(domain, loads, len(tiling.row_axes) if tiling else 0, widest)
    grid = vectors.grid(domain)
    count, modes = math.prod(grid), vectors.source(domain, loads)
    per_thread = min(_per_thread(plan, domain, loads, vectors, count), most // vectors.width)
    layout = (len(domain.shape), domain.rank, domain.index_type, instance("Tiled", modes) if tiling else modes)
    result = domain.operands[-1]
    assert isinstance(result, View)
    tiles = tiling.tiles(grid, lanes_for(result.element.bytes_for(vectors.width))) if tiling else None
    plan.launch(
        name,
        "kernels/map/map.cuh",
        source,
        instance("Map", domain.body(body), *layout, vectors.axis, per_thread),
        blocks=ceil_div(count, _THREADS * per_thread),
        threads=_THREADS,
        params=MapParams.of(domain, vectors, tiles),
        specialise=domain.is_worth_specialising,
    )
