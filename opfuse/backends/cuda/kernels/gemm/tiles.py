"""The candidate configs of the tensor-core GEMM, and the cost model that ranks them for given sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import ceil_div

K_BLOCK_BYTES = 128  # of K in a k-block, which is the width of the swizzle


@dataclass(frozen=True)
class Sizes:
    """What the choice of a tiling depends on."""

    batch: int
    m: int
    n: int
    k_bytes: int
    products: int  # 2 for a dual GEMM
    a_is_k_major: bool
    b_is_k_major: bool
    straddles_lines: bool = False  # rows of A or B do not start on cache lines, so each takes two requests to L2
    partners: tuple[int, ...] = ()  # distances between columns that the epilogue pairs
    may_split: bool = True
    may_defer: bool = False  # the epilogue may overlap the next tile's main loop


@dataclass(frozen=True)
class Tiling:
    """A config of the kernel: its tile shape, cluster size, splits of K, and which epilogue it has."""

    m: int
    n: int  # over both B operands of a dual GEMM
    k_blocks: int = 1  # in one pipeline stage
    cluster: int = 1
    splits: int = 1
    defers: bool = False

    @property
    def consumers(self) -> int:
        return ceil_div(self.m, 64)

    @property
    def stage_bytes(self) -> int:
        return self.k_blocks * (self.m + self.n) * K_BLOCK_BYTES

    def splits_head(self, partner: int) -> bool:
        """Whether the tile is narrower than a head, and so takes half its columns from each half of one."""
        return self.n < 2 * partner

    def pairs_in_thread(self, partner: int, is_k_major: bool) -> bool:
        """Whether each column and its partner are in the accumulators of one thread."""
        if self.splits_head(partner):
            return is_k_major and 2 * partner % self.n == 0 and self.n % 32 == 0
        return partner == 1 or (partner % 16 == 0 and self.n % (2 * partner) == 0)

    def tiles(self, sizes: Sizes) -> int:
        """Returns the number of work tiles, over all batches and K splits."""
        down = ceil_div(sizes.m, self.m * self.cluster) * self.cluster
        return sizes.batch * self.splits * down * ceil_div(sizes.n, self.n // sizes.products)

    def k_tiles(self, sizes: Sizes) -> int:
        """Returns the number of main-loop iterations for one work tile."""
        return ceil_div(ceil_div(sizes.k_bytes, self.k_blocks * K_BLOCK_BYTES), self.splits)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}" + "_cluster" * (self.cluster > 1) + "_deferred" * self.defers


_AMPERE = Tiling(128, 128)
CANDIDATES = (
    *(Tiling(128, n, cluster=cluster) for n in (256, 224, 208, 192, 160, 128) for cluster in (2, 1)),
    *(Tiling(128, n) for n in (176, 144, 96, 64)),
    *(Tiling(64, n) for n in (256, 128)),
    # With few rows, some width should give nearly every multiprocessor an equal share of the weights.
    *(Tiling(64, n, k_blocks=2) for n in (112, 96, 80, 64, 48, 32)),
    *(Tiling(m, n, k_blocks=2 if n > 48 else 4) for m in (32, 16) for n in (128, 112, 96, 80, 64, 48, 32)),
)


def _fits(tiling: Tiling, sizes: Sizes) -> bool:
    """Whether the tiling can run these layouts, and is not plainly too tall."""
    columns = tiling.n // sizes.products
    if tiling.m < 64 and (sizes.m > tiling.m or not sizes.a_is_k_major):
        return False
    if tiling.m >= 2 * max(sizes.m, 16 if sizes.a_is_k_major else 64):  # a tile of half the height would hold every row
        return False
    if not sizes.b_is_k_major and (columns % 64 or tiling.n // 64 % tiling.cluster):
        return False
    if not all(tiling.pairs_in_thread(partner, sizes.b_is_k_major) for partner in sizes.partners):
        return False
    return columns % 16 == 0 and (tiling.cluster == 1 or sizes.m > tiling.m)


def has_tiling(sizes: Sizes) -> bool:
    return any(_fits(tiling, sizes) for tiling in CANDIDATES)


def _can_defer(tiling: Tiling, sizes: Sizes) -> bool:
    """Whether a deferred epilogue pays. It needs whole subtiles, and a long main loop that loads do not limit."""
    has_subtiles = tiling.m == 128 and tiling.n > 128 and tiling.n // sizes.products % 64 == 0
    return sizes.may_defer and has_subtiles and tiling.k_tiles(sizes) >= 12 and not sizes.straddles_lines


def _variations(tiling: Tiling, sizes: Sizes, blocks: int) -> Iterator[Tiling]:
    """Yields the tiling, then its deferred form if there are several waves, or a split of K if blocks would idle."""
    yield tiling
    if _can_defer(tiling, sizes) and tiling.tiles(sizes) > blocks:
        yield replace(tiling, defers=True)
    k_tiles = tiling.k_tiles(sizes)
    most = min(blocks // tiling.tiles(sizes), k_tiles // 2)
    if most > 1 and sizes.may_split:
        yield replace(tiling, splits=ceil_div(k_tiles, ceil_div(k_tiles, most)))  # no split may be empty


def _unevenness(tiles: int, multiprocessors: int) -> float:
    """Returns the factor by which memory time grows when the last wave leaves multiprocessors idle.

    Each GPC gets only its share of the bandwidth, and the few blocks of that wave may well land in the same one.
    """
    last_wave = (tiles - 1) % multiprocessors + 1
    return 1 + max(0.9 * multiprocessors - last_wave, 0) / tiles


def _nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> float:
    """Returns the estimated run time. A k-block takes as long as the slowest of tensor cores, shared memory and L2.

    The constants come from the candidates' times on an H200: most by least squares over three dozen shapes, and those
    for deferred epilogues from pairs of runs that differ only in that.
    """
    tensor_cores = 1.215 * tiling.consumers * tiling.n
    shared_memory = 0.68 * tiling.consumers * (64 + tiling.n)
    rows, per_row = min(tiling.m, sizes.m), 2.08 if sizes.straddles_lines else 1.04
    step = max(tensor_cores, shared_memory, (rows + tiling.n / tiling.cluster) * per_row) + 0.12 * (rows + tiling.n)
    mainloop, epilogue = tiling.k_tiles(sizes) * tiling.k_blocks * step + 760, 5.8 * tiling.consumers * tiling.n
    waves = ceil_div(tiling.tiles(sizes), multiprocessors)
    busy = waves * mainloop + epilogue * (1.2 + 0.4 * (waves - 1) if tiling.defers else waves)
    memory = sizes.batch * (sizes.m + sizes.n * sizes.products) * sizes.k_bytes / 3600
    memory *= _unevenness(tiling.tiles(sizes), multiprocessors)
    partials = tiling.splits * sizes.batch * sizes.m * sizes.n * sizes.products * 8
    reduction = 2000 + partials / 2300 if tiling.splits > 1 else 0
    return math.pow(busy**4 + memory**4, 0.25) + reduction + 160 * (tiling.cluster - 1)


def ranked(sizes: Sizes, device: DeviceInfo) -> list[Tiling]:
    """Returns the tilings that can run these sizes, with the lowest estimated time first."""
    fitting = [tiling for tiling in CANDIDATES if _fits(tiling, sizes)] if device.is_hopper else [_AMPERE]
    candidates = (each for tiling in fitting for each in _variations(tiling, sizes, device.multiprocessors))
    return sorted(candidates, key=lambda tiling: _nanoseconds(tiling, sizes, device.multiprocessors))
