"""Plans the launch of kernel.scan."""

import math
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import body_source, instance
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel import ScanSpec

_ROW_THREADS = 128
_TILE_WARPS = 8
_CHAINED_WARPS, _LOOK_BACK_WARPS, _COLUMN_DEPTH, _STRIP_COLUMNS = 8, 16, 8, 32
_MIN_CHAINED_STRIPS = 32  # with fewer strips than this, a chained scan leaves the GPU idle
_PREFETCH_BYTES = 8 << 20  # how far ahead inputs are prefetched into L2
_STATUS_BYTES = 16


class ScanParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    rows: int
    tiles: int  # along one row
    prefetch_distance: int  # a block prefetches the inputs of the block this much later; 0 for no prefetch
    tile_status: Annotated[View | None, "u64*"]  # see look_back.cuh


@dataclass(frozen=True)
class _Strategy:
    """One of the kernels ScanRows, ScanTiles and ScanColumns, and its launch."""

    name: str
    arguments: tuple[object, ...]  # its template arguments, after those that all three take
    width: int
    threads: int
    blocks: int
    rows: int
    tiles: int = 1
    prefetch_distance: int = 0
    statuses: int = 0  # how many tile statuses it needs


def plan_scan(plan: Plan, kernel: Kernel[ScanSpec]) -> None:
    axis, is_reverse = kernel.spec.axis, kernel.spec.reverse
    domain, along = Domain.of(kernel), slice(None, None, -1 if is_reverse else 1)
    order = [*(other for other in range(len(domain.shape)) if other != axis), axis]
    domain = domain.changed(lambda view: view.sliced(axis, along).permuted(order)).merged(0, len(order) - 1)
    sum_bytes = max(kernel.spec.accumulator.size, 4)
    items = 128 // sum_bytes  # the most that a thread holds in registers
    rows, length = math.prod(domain.shape[:-1]), domain.shape[-1]

    if domain.traffic_along(-2) <= domain.traffic_along(-1) or domain.keeps_axes:
        strategy = _along_rows(plan, domain, items)
    elif length <= 64 or rows >= 1024 * plan.device.multiprocessors:
        vectors = min(power_of_two(length), 16)
        strategy = _Strategy("rows", (1, vectors), 1, _ROW_THREADS, ceil_div(rows, _ROW_THREADS), rows)
    else:
        domain = domain.changed(lambda view: view.transposed())
        domain = domain.changed(lambda view: view.with_axis(0)) if len(domain.shape) == 2 else domain
        strategy = _down_columns(plan, domain, items)

    layout = (len(domain.shape), domain.rank, domain.access_modes(strategy.width))
    tile_status = plan.tile_status(_STATUS_BYTES * (1 + strategy.statuses)) if strategy.statuses else None
    plan.launch(
        f"{kernel.name}_{strategy.name}",
        "kernels/scan/scan_columns.cuh" if strategy.name == "columns" else "kernels/scan/scan.cuh",
        kernel.source,
        instance(f"Scan{strategy.name.title()}", "Body", *layout, *strategy.arguments),
        blocks=strategy.blocks,
        threads=strategy.threads,
        params=ScanParams(
            domain=domain.params(strategy.width),
            rows=strategy.rows,
            tiles=strategy.tiles,
            prefetch_distance=strategy.prefetch_distance,
            tile_status=tile_status,
        ),
        is_tuned=domain.is_vectorised(strategy.width),
    )


def _along_rows(plan: Plan, domain: Domain, items: int) -> _Strategy:
    """Returns the strategy for a scan along the last axis.

    It depends only on the shape and the types, so that alignment cannot change the order of the arithmetic.
    """
    width, multiprocessors = domain.max_vector_width(), plan.device.multiprocessors
    rows, vectors = math.prod(domain.shape[:-1]), ceil_div(domain.shape[-1], width)
    max_per_thread = max(items // width // (2 if domain.inputs > 2 else 1), 1)
    if vectors <= 256 or rows >= 128 * multiprocessors:
        per_thread = min(max_per_thread, 2 if vectors <= 16 else 4 if vectors <= 128 else 8)
        lanes = min(power_of_two(ceil_div(vectors, per_thread)), 32)
        return _Strategy("rows", (lanes, per_thread), width, _ROW_THREADS, ceil_div(rows * lanes, _ROW_THREADS), rows)

    # Smaller tiles speed up a small scan, but by less than a look-back costs. So a row that fits in one tile gets one.
    warps = _TILE_WARPS * (2 if 1 < vectors / (32 * _TILE_WARPS * max_per_thread) <= 2 else 1)
    threads = 32 * warps
    one_wave = power_of_two(ceil_div(rows * vectors, threads * multiprocessors))
    per_thread = max_per_thread if vectors <= threads * max_per_thread else one_wave
    per_thread = min(max(per_thread, 2), max_per_thread, power_of_two(ceil_div(vectors, threads)))
    tiles = ceil_div(vectors, threads * per_thread)
    arguments = (warps, per_thread, _resident_blocks(plan, domain, width, threads))
    prefetch_distance = _prefetch_distance(domain, rows * tiles, threads * per_thread * width) if tiles > 1 else 0
    statuses = rows * tiles if tiles > 1 else 0
    return _Strategy("tiles", arguments, width, threads, rows * tiles, rows, tiles, prefetch_distance, statuses)


def _down_columns(plan: Plan, domain: Domain, items: int) -> _Strategy:
    """Returns the strategy for a scan along the second-to-last axis."""
    *outer, length, columns = domain.shape
    width = math.gcd(domain.max_vector_width(), columns)
    across = min(power_of_two(columns // width), _STRIP_COLUMNS // width)
    strips = math.prod(outer) * ceil_div(columns, across * width)
    depth = max(min(items // width // (2 if domain.inputs > 2 else 1), _COLUMN_DEPTH), 1)
    is_chained = strips >= _MIN_CHAINED_STRIPS or length * across <= 4 * 32 * _CHAINED_WARPS * depth
    warps = _CHAINED_WARPS if is_chained else _LOOK_BACK_WARPS
    threads = 32 * warps
    depth = min(depth, power_of_two(ceil_div(length * across, threads)))
    tiles = ceil_div(length * across, threads * depth)
    arguments = (warps, across, depth, is_chained, _resident_blocks(plan, domain, width, threads) if is_chained else 1)
    prefetch_distance = 0 if is_chained else _prefetch_distance(domain, strips * tiles, threads * depth * width)
    statuses = 0 if tiles == 1 else strips * across * width * (1 if is_chained else tiles)
    return _Strategy("columns", arguments, width, threads, strips * tiles, strips, tiles, prefetch_distance, statuses)


def _resident_blocks(plan: Plan, domain: Domain, width: int, threads: int) -> int:
    """Returns the blocks per SM to compile for. An unfused 32-bit scan fits in 64 registers, and others get 128."""
    is_simple = len(domain.operands) == 2 and width == 4 and domain.is_vectorised(4) and domain.shape[-1] % 4 == 0
    return (1024 if is_simple and plan.device.is_hopper else 512) // threads


def _prefetch_distance(domain: Domain, blocks: int, tile_points: int) -> int:
    """Returns how many blocks ahead to prefetch, or 0 if the scan is too small to gain from it."""
    prefetch_distance = _PREFETCH_BYTES // max(view.element.bytes_for(tile_points) for view in domain.views)
    return prefetch_distance if blocks > 2 * prefetch_distance else 0


SCAN = Family(ScanSpec, body_source, plan_scan)
