"""Launches for kernel.scan."""

import math
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, instance, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import ELEMENTS

_ROW_THREADS = 128
_TILE_WARPS = 8
_CHAINED_WARPS, _LOOKING_WARPS, _COLUMN_DEPTH, _STRIP_COLUMNS = 8, 16, 8, 32
_LEAST_CHAINS = 32
_AHEAD_BYTES = 8 << 20  # of inputs on their way to L2
_STATUS_BYTES = 16


class ScanParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    rows: int
    tiles: int  # along one row
    ahead: int  # a block prefetches the inputs of the block this much later; 0 for no prefetch
    state: Annotated[View | None, "u64*"]  # see look_back.cuh


@dataclass(frozen=True)
class _Strategy:
    name: str
    arguments: tuple[object, ...]  # of the template, after those that all take
    width: int
    threads: int
    blocks: int
    rows: int
    tiles: int = 1
    ahead: int = 0
    statuses: int = 0


def plan_scan(plan: Plan, kernel: Kernel) -> None:
    domain, axis = Domain.of(kernel), kernel.settings["axis"]
    along = slice(None, None, -1 if kernel.settings.get("reverse") else 1)
    order = [*(other for other in range(len(domain.shape)) if other != axis), axis]
    domain = domain.changed(lambda view: view.sliced(axis, along).permuted(order)).merged(0, len(order) - 1)
    sum_bytes = next(max(of.size, 4) for of in ELEMENTS if of.name == kernel.settings["sum"])
    items = 128 // sum_bytes  # that a thread holds
    rows, length = math.prod(domain.shape[:-1]), domain.shape[-1]

    if domain.traffic_along(-2) <= domain.traffic_along(-1) or domain.keeps_axes:
        strategy = _along_rows(plan, domain, items)
    elif length <= 64 or rows >= 1024 * plan.device.multiprocessors:
        runs = min(power_of_two(length), 16)
        strategy = _Strategy("rows", (1, runs), 1, _ROW_THREADS, ceil_div(rows, _ROW_THREADS), rows)
    else:
        domain = domain.changed(lambda view: view.transposed())
        domain = domain.changed(lambda view: view.with_axis(0)) if len(domain.shape) == 2 else domain
        strategy = _down_columns(plan, domain, items)

    layout = (len(domain.shape), domain.rank, domain.reaches(strategy.width))
    state = plan.tagged(_STATUS_BYTES * (1 + strategy.statuses)) if strategy.statuses else None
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
            ahead=strategy.ahead,
            state=state,
        ),
        is_tuned=domain.is_wide(strategy.width),
    )


def _along_rows(plan: Plan, domain: Domain, items: int) -> _Strategy:
    """The order of the arithmetic follows from the shape and types alone, and never from alignment."""
    width, multiprocessors = domain.widest_run(), plan.device.multiprocessors
    rows, runs = math.prod(domain.shape[:-1]), ceil_div(domain.shape[-1], width)
    most = max(items // width // (2 if domain.inputs > 2 else 1), 1)
    if runs <= 256 or rows >= 128 * multiprocessors:
        each = min(most, 2 if runs <= 16 else 4 if runs <= 128 else 8)
        lanes = min(power_of_two(ceil_div(runs, each)), 32)
        return _Strategy("rows", (lanes, each), width, _ROW_THREADS, ceil_div(rows * lanes, _ROW_THREADS), rows)

    # Smaller tiles finish a small scan sooner, but not so much as to be worth a look back.
    warps = _TILE_WARPS * (2 if 1 < runs / (32 * _TILE_WARPS * most) <= 2 else 1)
    threads = 32 * warps
    each = most if runs <= threads * most else power_of_two(ceil_div(rows * runs, threads * multiprocessors))
    each = min(max(each, 2), most, power_of_two(ceil_div(runs, threads)))
    tiles, resident = ceil_div(runs, threads * each), _resident_blocks(plan, domain, width, threads)
    ahead = _blocks_ahead(domain, rows * tiles, threads * each * width) if tiles > 1 else 0
    statuses = rows * tiles if tiles > 1 else 0
    return _Strategy("tiles", (warps, each, resident), width, threads, rows * tiles, rows, tiles, ahead, statuses)


def _down_columns(plan: Plan, domain: Domain, items: int) -> _Strategy:
    *outer, length, columns = domain.shape
    width = math.gcd(domain.widest_run(), columns)
    across = min(power_of_two(columns // width), _STRIP_COLUMNS // width)
    strips = math.prod(outer) * ceil_div(columns, across * width)
    depth = max(min(items // width // (2 if domain.inputs > 2 else 1), _COLUMN_DEPTH), 1)
    is_chained = strips >= _LEAST_CHAINS or length * across <= 4 * 32 * _CHAINED_WARPS * depth
    warps = _CHAINED_WARPS if is_chained else _LOOKING_WARPS
    threads = 32 * warps
    depth = min(depth, power_of_two(ceil_div(length * across, threads)))
    tiles = ceil_div(length * across, threads * depth)
    arguments = (warps, across, depth, is_chained, _resident_blocks(plan, domain, width, threads) if is_chained else 1)
    ahead = 0 if is_chained else _blocks_ahead(domain, strips * tiles, threads * depth * width)
    statuses = 0 if tiles == 1 else strips * across * width * (1 if is_chained else tiles)
    return _Strategy("columns", arguments, width, threads, strips * tiles, strips, tiles, ahead, statuses)


def _resident_blocks(plan: Plan, domain: Domain, width: int, threads: int) -> int:
    """A plain scan of 32-bit elements fits in 64 registers. Others get 128."""
    is_plain = len(domain.operands) == 2 and domain.is_wide(width) and width == 4 and domain.shape[-1] % width == 0
    return (1024 if is_plain and plan.device.is_hopper else 512) // threads


def _blocks_ahead(domain: Domain, blocks: int, tile_points: int) -> int:
    ahead = _AHEAD_BYTES // (tile_points * max(view.element.size for view in domain.views))
    return ahead if blocks > 2 * ahead else 0
