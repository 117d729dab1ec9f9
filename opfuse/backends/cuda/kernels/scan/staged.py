"""Plans a scan through shared memory: see scan_staged.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.scan.tiles import prefetch_distance, tile_status, tree_nodes
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import ScanSpec

MAX_COLUMNS = 256  # of a slab that takes several tiles
_THREADS = 256
_TILE_BYTES = 32 << 10
_RESIDENT = 5  # blocks of an unfused scan on a multiprocessor


class StagedParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]  # of the operands, whose axes need not be the three below
    divisors: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same
    slabs: int
    length: int
    columns: Divisor
    reverse: bool
    tile_slabs: int
    tile_rows: int
    tiles: Divisor  # in a slab
    chunks: Divisor  # in a tile's rows: a power of two
    chunk_rows: int
    prefetch_distance: int  # as in ScanParams, and so are the rest
    statuses: int
    tile_status: Annotated[View | None, "u64*"]


def _vectors(kernel: Kernel[ScanSpec], domain: Domain) -> int:
    """Returns how many vectors each thread takes."""
    vector_bytes = max(kernel.spec.accumulator.compute.size, 4) * domain.max_vector_width()
    return min(_TILE_BYTES // (_THREADS * vector_bytes), 8 if domain.inputs <= 2 else 4)


def tile_points(kernel: Kernel[ScanSpec], domain: Domain) -> int:
    """Returns the most points in a tile, which may start anywhere in a vector."""
    return (_vectors(kernel, domain) * _THREADS - 1) * domain.max_vector_width() + 1


def plan_staged(plan: Plan, kernel: Kernel[ScanSpec], domain: Domain) -> None:
    axis, points, width = kernel.spec.axis, tile_points(kernel, domain), domain.max_vector_width()
    slabs, length, columns = math.prod(domain.shape[:axis]), domain.shape[axis], math.prod(domain.shape[axis + 1 :])
    tiles = ceil_div(length, points // columns)
    tile_rows, tile_slabs = ceil_div(length, tiles), max(points // (length * columns), 1)
    tiles, blocks = ceil_div(length, tile_rows), ceil_div(slabs, tile_slabs) * ceil_div(length, tile_rows)
    chunks = max(power_of_two(_THREADS // (tile_slabs * columns) + 1) // 2, 1)
    looking = power_of_two(columns) if tiles > 1 else 0
    statuses, step = (
        tree_nodes(tiles, _THREADS if looking > 1 else 32, looking or 1),
        (-1 if kernel.spec.reverse else 1) if columns == 1 else 0,
    )
    domain = domain.merged(0, len(domain.shape))
    layout = (len(domain.shape), domain.rank, domain.flat_modes(width), domain.index_type)
    plan.launch(
        f"{kernel.name}_staged",
        "kernels/scan/scan_staged.cuh",
        kernel.source,
        instance(
            "ScanStaged",
            "Body",
            *layout,
            _vectors(kernel, domain),
            looking,
            step,
            _RESIDENT if len(domain.operands) == 2 else 2,
        ),
        blocks=blocks,
        threads=_THREADS,
        params=StagedParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=domain.shape,
            divisors=[Divisor.of(size) for size in domain.shape],
            slabs=slabs,
            length=length,
            columns=Divisor.of(columns),
            reverse=kernel.spec.reverse,
            tile_slabs=tile_slabs,
            tile_rows=tile_rows,
            tiles=Divisor.of(tiles),
            chunks=Divisor.of(chunks),
            chunk_rows=ceil_div(tile_rows, chunks) | 1,  # odd, so that neighbouring chunks start in different banks
            prefetch_distance=prefetch_distance(domain, blocks, points),
            statuses=statuses,
            tile_status=tile_status(plan, slabs * looking * statuses, kernel.spec.accumulator),
        ),
        is_tuned=len(domain.operands) == 2,
    )
