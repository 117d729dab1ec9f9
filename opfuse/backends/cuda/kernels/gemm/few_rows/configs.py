"""The configs of the few-row GEMM, and the cost model that ranks them. shape.cuh explains the terms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import ceil_div

MAX_ROWS, WARPS, THREADS = 16, 8, 256
STRIP_COLUMNS, LINE_BYTES = 8, 128  # the second is what a k-block holds of a column
_BLOCK_BYTES = STRIP_COLUMNS * LINE_BYTES
_MAX_STAGES = 16
_WINDOW_BYTES = 8 << 10
_SMALL_BYTES = 3200  # of shared memory: barriers, the prologue's states, and padding


@dataclass(frozen=True)
class Sizes:
    """All that the choice of a config depends on."""

    rows: int  # rounded up, so that few variants serve all row counts
    strips: tuple[int, ...]  # of each part, in all its products
    k: int
    multiple: int  # a cluster's strips must be a multiple of this, for its epilogue to find the sums that it needs
    runs: int = 0  # if B is not K-major, the number of contiguous runs that a cluster's strips form in each of its rows
    a_size: int = 2  # in bytes, of an element
    b_size: int = 2
    is_scaled: bool = False  # whether each k-block has scales

    @property
    def block_k(self) -> int:
        return LINE_BYTES // self.b_size

    @property
    def weight_bytes(self) -> int:
        return self.b_size * STRIP_COLUMNS * sum(self.strips) * self.k


@dataclass(frozen=True)
class Config:
    warp_strips: int
    warps_k: int
    k_blocks: int
    splits: int
    window: int = 0  # if not 0, A passes through two buffers with this much of K, and so needs no room as a whole
    stages: int = 1

    @property
    def strips(self) -> int:
        return self.warp_strips * WARPS // self.warps_k

    @property
    def stage_bytes(self) -> int:
        """The bytes in one stage of all the warps."""
        return WARPS * self.warp_strips * self.k_blocks * _BLOCK_BYTES

    def blocks(self, sizes: Sizes) -> int:
        return self.splits * sum(ceil_div(strips, self.strips) for strips in sizes.strips)

    def waves(self, sizes: Sizes, device: DeviceInfo) -> int:
        """Returns the most blocks that a multiprocessor gets. Clusters of over two leave some of a GPC's unused."""
        return ceil_div(self.blocks(sizes), device.multiprocessors * 10 // (11 if self.splits > 2 else 10))

    def k_per_split(self, sizes: Sizes) -> int:
        tile_k = self.k_blocks * sizes.block_k
        return ceil_div(sizes.k, self.splits * tile_k) * tile_k

    def k_tiles_per_warp(self, sizes: Sizes) -> int:
        return ceil_div(self.k_per_split(sizes), self.warps_k * self.k_blocks * sizes.block_k)

    def shared_bytes(self, sizes: Sizes) -> int:
        rows = self.splits * ceil_div(sizes.rows, self.splits)
        sums = 4 * self.warps_k * rows * STRIP_COLUMNS * (self.strips | 1)
        padding, k = 16 // sizes.b_size, self.k_per_split(sizes)
        a_row = sizes.a_size * (2 * (self.window + padding) if self.window else k + padding)
        scales = 4 * (sizes.rows + self.strips) * (k // sizes.block_k | 1) * sizes.is_scaled
        return self.stages * self.stage_bytes + sums + sizes.rows * a_row + scales + _SMALL_BYTES


def rounded_rows(rows: int) -> int:
    return next(each for each in (1, 4, 8, MAX_ROWS) if rows <= each)


def shared_budget(device: DeviceInfo) -> int:
    """Returns the shared memory with which a block fits beside one that takes just over half a multiprocessor's."""
    return (device.shared_bytes - 4096) // 2


def candidates(sizes: Sizes, device: DeviceInfo) -> Iterator[Config]:
    """Yields each config that fits, with as many stages as it has room and use for."""
    all_splits = [each for each in (1, 2, 4, 8) if each == 1 or (device.is_hopper and each <= device.max_cluster)]
    windows = [each * _WINDOW_BYTES // (sizes.a_size * sizes.rows) for each in range(3)]
    for choice in product(range(1, 7), (1, 2, 4, 8), (1, 2, 4), all_splits, windows):
        config = Config(*choice, stages=0)
        step = config.warps_k * config.k_blocks * sizes.block_k
        if config.window and not step <= config.window < config.k_per_split(sizes) / 2:
            continue
        if config.strips % sizes.multiple or (config.splits - 1) * config.k_per_split(sizes) >= sizes.k:
            continue
        if sizes.runs and config.warp_strips not in (2 * sizes.runs, 4):  # a warp reads whole sectors
            continue
        room = (shared_budget(device) - config.shared_bytes(sizes)) // config.stage_bytes
        k_tiles = config.k_tiles_per_warp(sizes)
        if room >= min(k_tiles, 2):
            yield replace(config, stages=min(room, k_tiles, _MAX_STAGES))


def nanoseconds(config: Config, sizes: Sizes, device: DeviceInfo) -> float:
    """Returns the estimated time from the end of the previous kernel. The constants suit an H200."""
    blocks, k_tiles, k = config.blocks(sizes), config.k_tiles_per_warp(sizes), config.k_per_split(sizes)
    waves, block_bytes = config.waves(sizes, device), sizes.b_size * STRIP_COLUMNS * config.strips * k
    buffered, a_bytes = min(config.stages * config.stage_bytes, block_bytes), sizes.a_size * sizes.rows * k
    memory = (blocks * block_bytes - min(blocks, device.multiprocessors) * buffered / 2) / 4300
    one_multiprocessor = (waves * (block_bytes + a_bytes) - buffered / 2) / 50
    is_shallow = config.stages < min(k_tiles, 3) or buffered < min(block_bytes, 48 << 10)
    run_bytes = 2 * STRIP_COLUMNS * config.strips / sizes.runs if sizes.runs else 128 * config.warps_k * config.k_blocks
    streaming = max(memory, one_multiprocessor) * (1 + 0.1 * is_shallow + 12 / run_bytes)
    per_strip = 36 if sizes.b_size == 2 else 75 + 10 * sizes.is_scaled
    multiplying = k_tiles * (30 + per_strip * config.k_blocks * (config.warp_strips + ceil_div(sizes.rows, 8)))
    exchanging = 250 * (config.splits - 1) if sizes.rows <= 4 else 200 * math.log2(config.splits)
    adding = 3 * config.warps_k * config.splits + exchanging
    staging = sizes.a_size * sizes.rows * (config.window or k) / (80 if sizes.rows <= 4 else 25)
    staging += 400 * ceil_div(k, config.window) if config.window else 0
    ends = (adding + staging) * (1 if config.splits == 1 else waves)  # lone blocks hide each other's; clusters do not
    ends += 800 * min(max(waves - 2, 0), 3) * (sizes.b_size == 1)  # blocks that wait for room start on empty stages
    return math.hypot(streaming, waves * multiplying) + ends + 100 * (waves - 1) * (buffered < 56 << 10)


@lru_cache(maxsize=256)
def ranked(sizes: Sizes, device: DeviceInfo) -> list[Config]:
    return sorted(candidates(sizes, device), key=lambda config: nanoseconds(config, sizes, device))
