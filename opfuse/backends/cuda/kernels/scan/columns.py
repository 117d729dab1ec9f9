"""Plans a scan of rows that lie side by side in memory: see scan_columns.cuh."""

import math
from dataclasses import replace

from opfuse.backends.base.plan import ceil_div, power_of_two
from opfuse.backends.cuda.kernels.scan.tiles import Scanning, ScanParams, prefetch_distance, tree_nodes

_WALK_THREADS = 128
MAX_WALKED = 64  # a scan of this length is walked if its columns are too few to fill tiles
_ALWAYS_WALKED, _TILED_COLUMNS = 8, 16
_MANY_VECTORS = 192  # for each multiprocessor; this many are walked at any length
_WARPS, _MAX_DEPTH = 8, 16
_STRIP_COLUMNS, _STRIP_VECTORS = 32, 8  # a strip is as wide as the wider of these
_MIN_CHAINED_STRIPS = 128  # with fewer strips than this, a chained scan leaves the GPU idle


def plan_columns(scan: Scanning) -> None:
    domain, side_by_side = scan.domain, scan.domain.changed(lambda view: view.transposed())
    *outer, columns, length = domain.shape
    width = math.gcd(domain.max_vector_width(), columns)
    modes, vectors = side_by_side.access_modes(width), math.prod(outer) * columns // width
    params = ScanParams(domain=domain.params(1), rows=vectors)
    is_short = length <= (MAX_WALKED if columns < _TILED_COLUMNS else _ALWAYS_WALKED)
    if is_short or vectors >= _MANY_VECTORS * scan.plan.device.multiprocessors:
        depth = min(power_of_two(length), (16 if width == 1 else 8) // (2 if domain.inputs > 2 else 1))
        scan.launch("walk", modes, (depth,), ceil_div(vectors, _WALK_THREADS), _WALK_THREADS, params)
        return

    across = min(power_of_two(columns // width), max(_STRIP_COLUMNS // width, _STRIP_VECTORS))
    strips, threads = math.prod(outer) * ceil_div(columns, across * width), 32 * _WARPS
    deepest = _MAX_DEPTH * (2 if domain.max_vector_width() == 8 and domain.inputs == 1 else 1)  # for narrow scalars
    depth = min(scan.vectors_held(width), deepest, power_of_two(ceil_div(length * across, threads)))
    tiles = ceil_div(length * across, threads * depth)
    params = replace(params, rows=strips, tiles=tiles)
    is_chained = strips >= _MIN_CHAINED_STRIPS or tiles <= 4
    if not is_chained:
        nodes = tree_nodes(tiles, threads, across * width)
        status = scan.tile_status(strips * across * width * nodes)
        ahead = prefetch_distance(domain, strips * tiles, threads * depth * width)
        params = replace(params, prefetch_distance=ahead, statuses=nodes, tile_status=status)
    elif tiles > 1:
        params = replace(params, tile_status=scan.tile_status(strips * across * width, is_chained=True))
    resident = scan.resident_threads(side_by_side.is_vectorised(width)) // threads
    if scan.kernel.spec.accumulator.size != 4 or scan.kernel.spec.indexed or width != 4:  # these need 80 registers
        resident = min(resident, 768 // threads)
    scan.launch("columns", modes, (_WARPS, across, depth, is_chained, resident), strips * tiles, threads, params)
