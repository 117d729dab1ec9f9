"""Plans a scan of short, odd rows through shared memory: see scan_staged.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import ceil_div, power_of_two
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.scan.tiles import Scanning, prefetch_distance
from opfuse.backends.cuda.params import Operands, Struct

_THREADS = 256
_TILE_BYTES = 32 << 10
_RESIDENT = 5  # blocks of an unfused scan on a multiprocessor


class StagedParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]  # of the operands, whose axes are merged across the rows too
    divisors: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same
    rows: int
    length: int
    tile_rows: int
    chunks: Divisor  # in a row: a power of two
    chunk_length: int
    prefetch_distance: int  # as in ScanParams


def _vectors(scan: Scanning) -> int:
    """Returns how many vectors each thread takes."""
    vector_bytes = scan.state_bytes * scan.domain.max_vector_width()
    return min(_TILE_BYTES // (_THREADS * vector_bytes), 8 if scan.domain.inputs <= 2 else 4)


def tile_points(scan: Scanning) -> int:
    """Returns the most points in a tile, which may start anywhere in a vector."""
    return (_vectors(scan) * _THREADS - 1) * scan.domain.max_vector_width() + 1


def plan_staged(scan: Scanning) -> None:
    """The domain's axes are still in their own order, and the scanned one is the last that is longer than 1."""
    plan, kernel, domain = scan.plan, scan.kernel, scan.domain
    points, length = tile_points(scan), domain.shape[kernel.spec.axis]
    rows, tile_rows = math.prod(domain.shape) // length, points // length
    blocks, chunks = ceil_div(rows, tile_rows), max(power_of_two(_THREADS // tile_rows + 1) // 2, 1)
    domain = domain.as_rows([kernel.spec.axis])[0] if kernel.spec.indexed else domain.merged(0, len(domain.shape))
    layout = (len(domain.shape), domain.rank, domain.flat_modes(domain.max_vector_width()), domain.index_type)
    is_unfused = len(domain.operands) == 2 and not kernel.spec.indexed
    step, resident = -1 if kernel.spec.reverse else 1, _RESIDENT if is_unfused else 2
    plan.launch(
        f"{kernel.name}_staged",
        "kernels/scan/scan_staged.cuh",
        kernel.source,
        instance("ScanStaged", scan.body, *layout, _vectors(scan), step, resident),
        blocks=blocks,
        threads=_THREADS,
        params=StagedParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=domain.shape,
            divisors=[Divisor.of(size) for size in domain.shape],
            rows=rows,
            length=length,
            tile_rows=tile_rows,
            chunks=Divisor.of(chunks),
            chunk_length=ceil_div(length, chunks) | 1,  # odd, so that neighbouring chunks start in different banks
            prefetch_distance=prefetch_distance(domain, blocks, points),
        ),
        is_tuned=is_unfused,
    )
