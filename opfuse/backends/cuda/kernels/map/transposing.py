"""Plans a map whose inputs are contiguous along another axis than its results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View, merge_axes
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain, DomainParams
from opfuse.backends.cuda.kernels.map.loads import (
    followed_axis,
    is_aligned,
    is_contiguous,
    permuted_loads,
    stepped_axis,
    tensor_of,
    varies,
)
from opfuse.backends.cuda.kernels.map.tiling import SECTOR_BYTES, large_accesses
from opfuse.backends.cuda.kernels.map.vectors import Vectors
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel.loads import Load

_THREADS = 256
_THREADS_SIDE = 16  # a block that transposes in registers is a square of threads
# Tile rows that go column by column, so that reads and writes both stay near each other in memory.
_REGISTER_BAND, _SHARED_BAND = 32, 8
_MIN_POINTS = 1024  # in an aligned matrix; a smaller one would leave most of a tile empty
_COSTLY = 1  # costly ops at each point, from which a transpose in registers has too few threads
_LEAST_SHARE = 5  # a part of a concat with this many times fewer elements than the whole is not worth tiles
_LEAST_FILL = 0.45  # of the tiles
_FEW_TILES = 8  # for each multiprocessor; fewer are halved, so that each finishes sooner
_MIN_REGISTER_BYTES = 16  # of a vector; below this, shared memory is faster
_MIN_COLUMNS = 16  # with fewer, a warp's scalar loads touch few enough cache lines
_TILE_SIDE = 64  # of a square tile in shared memory
_TILE_POINTS = _TILE_SIDE**2
_MIN_SPLIT_RUN = 128  # bytes, if its first and last sectors are partial
_LONG_COLUMNS = 256
_STAGED_BYTES = 16  # of shared memory for each point of a tile
_SHARED_BYTES = 48 << 10
_RUN_COST = 12  # of starting a run of elements in memory, in elements


class TransposingParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    # The grid's shape: the outer axes, the bands of tile rows, the tile columns, and the tile rows in a band.
    blocks: Annotated[Sequence[Divisor], "Divisor[AXES + 1]"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]  # of the domain
    shift: int  # as in MapParams
    shifts: Annotated[Sequence[int], "i64[AXES]"]
    digit_sizes: Annotated[Sequence[Divisor], "Divisor[DIGITS]"]  # see `Matrices`
    digit_strides: Annotated[Sequence[int], "i64[DIGITS]"]


@dataclass(frozen=True)
class Matrices:
    """A domain whose last axis is contiguous in the results, and whose second-to-last is in a large input."""

    domain: Domain
    loads: Sequence[Load]
    index_type: str
    digits: Sequence[tuple[int, int]] = ()  # if the last axis is several of that input: the size and stride of each

    @staticmethod
    def of(domain: Domain, loads: Sequence[Load]) -> "Matrices | None":
        """Returns the domain permuted for the transposing kernels, or None if they do not apply."""
        tensors = {number for number, operand in enumerate(domain.operands) if isinstance(operand, View)}
        if tensors != {*domain.pointwise, *(load.input for load in loads)}:  # it scatters
            return None
        last, index_type = max(axis for axis, size in enumerate(domain.shape) if size > 1), domain.index_type
        for access in large_accesses(domain, loads):
            axis = access.inner_first[0]
            is_minor = len(loads) > 1 and _LEAST_SHARE * access.count < math.prod(domain.shape)
            if access.is_output or access.steps[axis] != 1 or access.steps[last] <= 1 or is_minor:
                continue
            merged, digits = _with_long_columns(domain, access.view, axis) if not loads else (domain, [])
            end = len(merged.shape) - 1 if digits else last
            rows, columns = merged.shape[axis], merged.shape[end]
            if rows * columns < _MIN_POINTS * (2 if rows % 8 or columns % 8 else 1):
                continue
            is_dense = not digits and access.steps[last] == rows
            order = [*(other for other in range(len(merged.shape)) if other not in (axis, end)), axis, end]
            found = Matrices(merged.permuted(order), permuted_loads(loads, order), index_type, digits)
            run = domain.views[-1].element.bytes_for(columns)  # of the results, whose next rows another block writes
            if run < _MIN_SPLIT_RUN and run % SECTOR_BYTES and math.prod(merged.shape[axis + 1 : end]) > 1:
                continue
            if columns >= _MIN_COLUMNS and (rows >= _MIN_COLUMNS or is_dense) and any(found.transposed()):
                return found
        return None

    def transposed(self) -> tuple[list[View], list[Load]]:
        """Returns the pointwise inputs and the loads that are contiguous along the second-to-last axis."""
        domain, last = self.domain, len(self.domain.shape) - 1
        inputs = (view for number, view in zip(domain.pointwise, domain.views, strict=True) if number < domain.inputs)
        views = [view for view in inputs if view.strides[-2] == 1 and abs(view.strides[-1]) > 1]
        loads = [
            load
            for load in self.loads
            if is_contiguous(domain, load, last - 1)
            and varies(load, last)
            and (stepped_axis(load, last) or (0, 0))[1] > 0
        ]
        return views, sorted(loads, key=lambda load: -tensor_of(domain, load).count)


def _with_long_columns(domain: Domain, view: View, axis: int) -> tuple[Domain, list[tuple[int, int]]]:
    """Merges a short last axis with those before it, where all operands but the transposed `view` allow.

    Returns that domain, and the size and stride that each merged axis has in the view; or none, if nothing merges.
    """
    shape, others = domain.shape, [each for each in domain.views if each is not view]
    first = last = len(shape) - 1
    if (
        domain.keeps_axes
        or shape[last] >= _TILE_SIDE
        or any(each.strides[axis] == 1 and each.strides[last] for each in others)
    ):
        return domain, []
    while first - 1 > axis and math.prod(shape[first:]) < _LONG_COLUMNS:
        if len(merge_axes(others, first - 1, len(shape))[0].shape) > first:
            break
        first -= 1
    if first == last:
        return domain, []
    merged = (*shape[:first], math.prod(shape[first:]))
    # The view's last stride is not used, but shows its alignment.
    own = replace(view, shape=merged, strides=(*view.strides[:first], math.gcd(*view.strides[first:]) + ALIGNMENT))
    digits = list(zip(shape[first:], view.strides[first:], strict=True))
    return domain.changed(lambda each: own if each is view else merge_axes([each], first, len(shape))[0]), digits


def _aligned_width(width: int, transposed: Sequence[View]) -> int:
    """Returns the greatest width, up to this one, at which the inputs' columns are aligned."""
    while not all(view.transposed().has_aligned_rows(view.element.bytes_for(width)) for view in transposed):
        width //= 2
    return width


def _register_width(domain: Domain, transposed: Sequence[View]) -> int | None:
    """Returns the width for a transpose in registers, or None where shared memory is faster.

    It is where accesses would be narrow or tiles empty, for a lone input of 16 or 32 bits that fills its tiles, and
    for costly work, which needs more threads.
    """
    if domain.costly_ops >= _COSTLY:
        return None
    if domain.inputs == 1 and transposed[0].element.size in (2, 4) and min(domain.shape[-2:]) >= _TILE_SIDE:
        return None
    widest = min(domain.max_vector_width(), 8 if domain.inputs <= 2 else 4 if domain.inputs <= 6 else 2)
    width = _aligned_width(math.gcd(widest, *domain.shape[-2:]), transposed)
    is_wide = width == widest or (width > 1 and transposed[0].element.bytes_for(width) >= _MIN_REGISTER_BYTES)
    return width if is_wide and min(domain.shape[-2:]) >= 4 * width else None


def _shared_tile(rows: int, columns: int, points: int) -> tuple[int, int]:
    """Returns the rows and columns of the tile that covers a matrix with the least waste, in runs that are long."""

    def cost(tile: tuple[int, int]) -> float:
        counts = ceil_div(rows, tile[0]), ceil_div(columns, tile[1])
        return math.prod(counts) * (
            1 + sum(_RUN_COST / side for side, count in zip(tile, counts, strict=True) if count > 1)
        )

    return min(((1 << log, points >> log) for log in range(1, 9) if points >> log >= 16), key=cost)


def _tile_bytes(rows: int, columns: int, size: int) -> int:
    """Returns a bound on the size of `SharedTranspose::Tile`."""
    spread = max(32 // rows, 1) * max(4 // size, 1)
    return (1 + rows) * (ceil_div(columns, spread) + 1) * spread * size


def _shared_modes(matrices: Matrices, vectors: Vectors, transposed: Sequence[View], staged: Sequence[Load]) -> str:
    domain, axes = matrices.domain, len(matrices.domain.shape)

    def is_flat(view: View) -> bool:
        return view.strides[-2:] == (domain.shape[-1], 1)

    def mode(view: View) -> str:
        if any(view is each for each in transposed):
            return "TRANSPOSED"
        own = vectors.mode(domain, view)
        return own if not flat or (own == "CONTIGUOUS" and is_flat(view)) else "STRIDED"

    def load_mode(load: Load) -> Sequence[object]:
        if not any(load is each for each in staged):
            return vectors.load(domain, load)
        column, step = stepped_axis(load, axes - 1) or (0, 0)
        return "TRANSPOSED", column, followed_axis(load, axes - 2), *[step] * (step > 1)

    flat = vectors.peeled_to is not None and is_flat(vectors.peeled_to) and not matrices.loads
    modes = dict(zip(domain.pointwise, map(mode, domain.views), strict=True))
    source = instance(
        "AccessModes", vectors.width, False, *(modes.get(n, "INDIRECT") for n in range(len(domain.operands)))
    )
    source = instance("Peeled", source) if vectors.peeled_to else source
    source = instance("Flat", source, 3 << axes - 2) if flat else source
    loads = [instance("Load", tensor_of(domain, load).element, *load_mode(load)) for load in matrices.loads]
    return instance("WithLoads", source, *loads) if loads else source


def _shared_kernel(plan: Plan, matrices: Matrices, body: str) -> tuple[str, Vectors, int, int]:
    """Returns the kernel that transposes in shared memory, its vectors, and the rows and columns of its tile."""
    domain, (transposed, staged) = matrices.domain, matrices.transposed()
    axes, lead, loaded = len(domain.shape), domain.views[-1], [tensor_of(domain, load) for load in matrices.loads]
    vectors = Vectors(min([domain.max_vector_width(), *(ALIGNMENT // x.element.size for x in loaded)]), axes - 1)
    if domain.shape[-1] % vectors.width or vectors.mode(domain, lead) != "CONTIGUOUS":
        vectors = replace(vectors, peeled_to=lead)
    read = [
        *(
            view
            for n, view in zip(domain.pointwise, domain.views, strict=True)
            if n < domain.inputs and view.strides[-1]
        ),
        *loaded,
    ]
    size = sum(view.element.size for view in read)
    if size > _STAGED_BYTES:  # staged loads take no registers
        size = max(size - min(sum(tensor_of(domain, x).element.size for x in staged), _STAGED_BYTES), _STAGED_BYTES)
    are_many = math.prod(domain.shape) >= _FEW_TILES * plan.device.multiprocessors * _TILE_POINTS
    halvings = 0 if size <= 4 and are_many else 1 if size <= _STAGED_BYTES else 2
    points = max(_TILE_POINTS >> halvings, _THREADS * vectors.width)
    rows, columns = _shared_tile(domain.shape[-2], vectors.grid(domain)[-1] * vectors.width, points)

    # The inputs are staged first, and then the loads, as far as they fit.
    sizes = [each.element.size for each in (*transposed, *(tensor_of(domain, load) for load in staged))]
    tiles = (_tile_bytes(rows, columns + vectors.width * bool(vectors.peeled_to), each) for each in sizes)
    totals = zip(accumulate(sizes), accumulate(tiles), strict=True)
    count = sum(each <= _STAGED_BYTES and in_all <= _SHARED_BYTES for each, in_all in totals)
    transposed, staged = transposed[:count], staged[: max(count - len(transposed), 0)]
    run = min(_aligned_width(math.gcd(vectors.width, domain.shape[-2]), transposed), rows)
    while run > 1 and not all(is_aligned(domain, load, axes - 2, run) for load in staged):
        run //= 2
    layout = (axes, domain.rank, matrices.index_type, _shared_modes(matrices, vectors, transposed, staged))
    kernel = instance("SharedTranspose", body, *layout, rows, columns, run, len(matrices.digits) or 1)
    return kernel, vectors, rows, columns


def fits_badly(plan: Plan, matrices: Matrices) -> bool:
    """Returns whether tiles would be mostly empty, or would move a large operand an element at a time."""
    domain, (transposed, _) = matrices.domain, matrices.transposed()
    if matrices.loads or matrices.digits:
        return False
    rows, columns = domain.shape[-2:]
    width = _register_width(domain, transposed)
    height, length = (_THREADS_SIDE * width,) * 2 if width else _shared_kernel(plan, matrices, "")[2:]
    is_empty = rows * columns < _LEAST_FILL * ceil_div(rows, height) * height * ceil_div(columns, length) * length
    if is_empty or width:
        return is_empty
    reads_halves = transposed[0].element.size == 2 and _aligned_width(2, transposed) == 1
    has_short_runs = reads_halves and _MIN_COLUMNS <= rows < _TILE_SIDE // 2
    is_reversed = any(each.view.strides[-1] == -1 for each in large_accesses(domain))
    return has_short_runs or (is_reversed and columns % domain.max_vector_width() != 0)


def plan_transposing(plan: Plan, name: str, source: str, body: str, matrices: Matrices) -> None:
    domain, (transposed, _) = matrices.domain, matrices.transposed()
    axes, body, digits = len(domain.shape), domain.body(body), matrices.digits or [(1, 0)]
    if not matrices.loads and not matrices.digits and (width := _register_width(domain, transposed)) is not None:
        vectors, rows, columns = Vectors(width, axes - 1), _THREADS_SIDE * width, _THREADS_SIDE * width
        kernel, band = instance("RegisterTranspose", body, axes, domain.access_modes(width, transposed)), _REGISTER_BAND
    else:
        (kernel, vectors, rows, columns), band = _shared_kernel(plan, matrices, body), _SHARED_BAND
    tile_rows = ceil_div(domain.shape[-2], rows)
    bands, (*shifts, shift) = ceil_div(tile_rows, band), vectors.shifts(domain)
    tile_columns = ceil_div(vectors.grid(domain)[-1] * vectors.width, columns)
    blocks = [*domain.shape[:-2], bands, tile_columns, ceil_div(tile_rows, bands)]
    plan.launch(
        f"{name}_transposing",
        "kernels/map/transposing.cuh",
        source,
        kernel,
        blocks=math.prod(blocks),
        threads=_THREADS,
        params=TransposingParams(
            domain=domain.params(vectors.width),
            blocks=[Divisor.of(size) for size in blocks],
            sizes=domain.shape,
            shift=shift,
            shifts=shifts,
            digit_sizes=[Divisor.of(size) for size, _ in digits],
            digit_strides=[stride for _, stride in digits],
        ),
        specialise=domain.is_worth_specialising,
    )
