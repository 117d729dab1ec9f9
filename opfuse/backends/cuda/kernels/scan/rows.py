"""Plans a scan along rows that are contiguous: see scan.cuh.

The choices depend only on the shape and the types, so that alignment cannot change the order of the arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from opfuse.backends.base.plan import ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View, contiguous_strides
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.loads import followed_axis, tensor_of
from opfuse.backends.cuda.kernels.map.vectors import Vectors
from opfuse.backends.cuda.kernels.scan.tiles import Scanning, ScanParams, prefetch_distance, tree_nodes
from opfuse.dialects.kernel.loads import Load
from opfuse.support.elements import I8

_ROW_THREADS = 128
_TILE_THREADS = 256
_MANY_ROWS = 128  # for each multiprocessor
_GATHERED_BYTES = 160  # of wide loads in one thread's registers
MIN_PEELED = 64  # points in a row
_MAX_HALF_WIDTH = 4096  # the same


def row_width(domain: Domain, length: int) -> int:
    """Returns the width of the vectors. Half will do for short rows of a narrow type, if it divides them."""
    widest = domain.max_vector_width()
    return 4 if widest == 8 and length % 8 == 4 and length <= _MAX_HALF_WIDTH else widest


def plan_rows(scan: Scanning, loads: Sequence[Load]) -> None:
    domain, is_reverse, multiprocessors = scan.domain, scan.kernel.spec.reverse, scan.plan.device.multiprocessors
    *outer, length = domain.shape
    rows, width = math.prod(outer), row_width(domain, length)
    params = ScanParams(domain=domain.params(width), rows=rows)
    gathered = sum(
        tensor_of(domain, x).element.bytes_for(width) for x in loads if followed_axis(x, len(outer)) is not None
    )
    if is_reverse or any(tensor_of(domain, load).element.bytes_for(width) > 2 * ALIGNMENT for load in loads):
        loads, gathered = (), 0
    modes = Vectors(width, len(outer)).source(domain, loads) if loads else domain.access_modes(width)
    vectors = ceil_div(length, width)
    if length % width and length >= MIN_PEELED and (rows > 1 or is_reverse):
        # Rows are peeled to the addresses of a contiguous tensor, such as the results.
        params = replace(params, shift=-length * is_reverse, row_shift=-length if is_reverse else length)
        strides = [params.row_shift * each for each in contiguous_strides(outer)]
        modes = Vectors(width, len(outer), View(0, I8, domain.shape, (*strides, 1), params.shift)).source(domain, loads)
        vectors = ceil_div(length + width - 1, width)

    most = min(scan.vectors_held(width), 8, power_of_two(_GATHERED_BYTES // max(gathered, 1) + 1) // 2 or 1)
    if vectors <= 256 or rows >= _MANY_ROWS * multiprocessors:
        per_thread = min(most, 1 if vectors <= 2 else 2 if vectors <= 16 else 4 if vectors <= 128 or width == 8 else 8)
        lanes = min(power_of_two(ceil_div(vectors, per_thread)), 32)
        scan.launch("rows", modes, (lanes, per_thread), ceil_div(rows * lanes, _ROW_THREADS), _ROW_THREADS, params)
        return

    threads, per_thread = _tile(rows, vectors, most, multiprocessors)
    tiles = ceil_div(vectors, threads * per_thread)
    is_one_wave = rows * tiles * threads <= 512 * multiprocessors
    # Each level of the look-back is a trip to L2, and a wide node needs registers.
    radix = 128 if is_one_wave else 64 if scan.state_bytes == 4 else 32
    if tiles > 1:
        nodes = tree_nodes(tiles, 32, 1, children=radix)
        ahead = prefetch_distance(domain, rows * tiles, threads * per_thread * width)
        status = scan.tile_status(rows * nodes)
        params = replace(params, tiles=tiles, prefetch_distance=ahead, statuses=nodes, tile_status=status)
    resident = scan.resident_threads("STRIDED" not in modes and not is_one_wave and not loads) // threads
    scan.launch("tiles", modes, (threads // 32, per_thread, resident, radix), rows * tiles, threads, params)


def _tile(rows: int, vectors: int, most: int, multiprocessors: int) -> tuple[int, int]:
    """Returns a tile's threads, and the vectors of each.

    Smaller tiles speed up a small scan, but by less than a look-back costs. So a row that fits in one tile gets one.
    """
    threads = _TILE_THREADS * (2 if 1 < vectors / (_TILE_THREADS * most) <= 2 else 1)
    if vectors <= threads * most:
        return threads, ceil_div(vectors, threads)
    one_wave = power_of_two(ceil_div(rows * vectors, threads * multiprocessors))
    return threads, min(max(one_wave, 2), most)
