"""Plans a map whose inputs are contiguous along another axis than its results."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain, DomainParams
from opfuse.backends.cuda.kernels.map.vectors import Vectors
from opfuse.backends.cuda.params import Struct

_THREADS = 256
_THREADS_SIDE = 16  # a block that transposes in registers is a square of threads
# Tile rows that go column by column, so that reads and writes both stay near each other in memory.
_REGISTER_BAND, _SHARED_BAND = 32, 8
_MIN_POINTS = 1024  # in a matrix; the reads of a smaller one stay in L1 without a tile
_MIN_REGISTER_BYTES = 8  # of a vector; below this, shared memory is faster
_MIN_COLUMNS = 16  # with fewer, a warp's scalar loads touch few enough cache lines
_TILE_SIDE = 64  # of a square tile in shared memory
_TILE_POINTS = _TILE_SIDE**2
_RUN_COST = 12  # of starting a run of elements in memory, in elements


class TransposingParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, AXES>"]
    # The grid's shape: the outer axes, the bands of tile rows, the tile columns, and the tile rows in a band.
    blocks: Annotated[Sequence[Divisor], "Divisor[AXES + 1]"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]  # of the domain
    shift: int  # as in MapParams
    shifts: Annotated[Sequence[int], "i64[AXES]"]


def with_contiguous_axes_last(domain: Domain) -> Domain | None:
    """Returns the domain permuted for the transposing kernels, or None if they do not apply.

    They apply if an input is contiguous along an axis other than the last. That axis becomes the second-to-last.
    """
    last = len(domain.shape) - 1
    if len(domain.pointwise) < len(domain.operands):
        return None
    for view in sorted(domain.views[: domain.inputs], key=lambda view: -view.distinct_bytes):
        if abs(view.strides[last]) > 1 and 1 in view.strides:
            axis = view.strides.index(1)
            rows, columns = view.shape[axis], view.shape[last]
            are_runs_long = rows >= _MIN_COLUMNS or (view.strides[last] == rows and rows * columns >= _MIN_POINTS)
            if columns >= _MIN_COLUMNS and are_runs_long:
                return domain.permuted([*(other for other in range(last) if other != axis), axis, last])
    return None


def _aligned_width(width: int, transposed: Sequence[View]) -> int:
    """Returns the greatest width, up to this one, at which the inputs' columns are aligned."""
    while not all(view.transposed().has_aligned_rows(view.element.bytes_for(width)) for view in transposed):
        width //= 2
    return width


def _register_width(domain: Domain, transposed: Sequence[View]) -> int | None:
    """Returns the width for a transpose in registers, or None where shared memory is faster.

    It is where accesses would be narrow or tiles empty, and for a lone input of 16 or 32 bits that fills its tiles.
    """
    if domain.inputs == 1 and transposed[0].element.size in (2, 4) and min(domain.shape[-2:]) >= _TILE_SIDE:
        return None
    widest = min(domain.max_vector_width(), 8 if domain.inputs <= 2 else 4 if domain.inputs <= 6 else 2)
    width = _aligned_width(math.gcd(widest, *domain.shape[-2:]), transposed)
    is_wide = width == widest or transposed[0].element.bytes_for(width) >= _MIN_REGISTER_BYTES
    return width if is_wide and min(domain.shape[-2:]) >= 4 * width else None


def _shared_tile(rows: int, columns: int, points: int) -> tuple[int, int]:
    """Returns the rows and columns of the tile that covers a matrix with the least waste, in runs that are long."""

    def cost(tile: tuple[int, int]) -> float:
        counts = ceil_div(rows, tile[0]), ceil_div(columns, tile[1])
        return math.prod(counts) * (
            1 + sum(_RUN_COST / side for side, count in zip(tile, counts, strict=True) if count > 1)
        )

    return min(((1 << log, points >> log) for log in range(1, 9) if points >> log >= 16), key=cost)


def _shared_modes(domain: Domain, vectors: Vectors, transposed: Sequence[View]) -> str:
    def is_flat(view: View) -> bool:
        return view.strides[-2:] == (domain.shape[-1], 1)

    modes = [
        "TRANSPOSED" if any(view is each for each in transposed) else vectors.mode(domain, view)
        for view in domain.views
    ]
    if flat := vectors.peeled_to is not None and is_flat(vectors.peeled_to):
        modes = [
            mode if mode == "TRANSPOSED" or (mode == "CONTIGUOUS" and is_flat(view)) else "STRIDED"
            for mode, view in zip(modes, domain.views, strict=True)
        ]
    source = instance("AccessModes", vectors.width, False, *modes)
    source = instance("Peeled", source) if vectors.peeled_to else source
    return instance("Flat", source, 3 << len(domain.shape) - 2) if flat else source


def plan_transposing(plan: Plan, name: str, source: str, body: str, domain: Domain) -> None:
    transposed = [view for view in domain.views[: domain.inputs] if view.strides[-2] == 1 and abs(view.strides[-1]) > 1]
    axes, lead, body = len(domain.shape), domain.views[-1], domain.body(body)
    if (width := _register_width(domain, transposed)) is not None:
        vectors, rows, columns = Vectors(width, axes - 1), _THREADS_SIDE * width, _THREADS_SIDE * width
        band = _REGISTER_BAND
        kernel = instance("RegisterTranspose", body, axes, domain.access_modes(width, transposed))
    else:
        vectors, transposed = Vectors(domain.max_vector_width(), axes - 1), transposed[:2]
        if domain.shape[-1] % vectors.width or vectors.mode(domain, lead) != "CONTIGUOUS":
            vectors = replace(vectors, peeled_to=lead)
        is_crowded = sum(view.element.size for view in domain.views[: domain.inputs] if view.strides[-1]) > 4
        points = _TILE_POINTS // (2 if is_crowded else 1)
        rows, columns = _shared_tile(domain.shape[-2], vectors.grid(domain)[-1] * vectors.width, points)
        band, modes = _SHARED_BAND, _shared_modes(domain, vectors, transposed)
        run = min(_aligned_width(math.gcd(vectors.width, domain.shape[-2]), transposed), rows)
        kernel = instance("SharedTranspose", body, axes, domain.index_type, modes, rows, columns, run)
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
        ),
    )
