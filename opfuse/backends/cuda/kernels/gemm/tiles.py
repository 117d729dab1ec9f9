"""The menu of GEMM tilings, and the model that ranks it for given sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import ceil_div

_SLAB_ROW = 128  # bytes of K in one step


@dataclass(frozen=True)
class Sizes:
    batch: int
    m: int
    n: int
    k_bytes: int
    products: int
    a_is_k_major: bool
    b_is_k_major: bool
    straddles_lines: bool = False  # the factors' rows do not start on cache lines, so each takes two requests to L2
    partners: tuple[int, ...] = ()  # distances between columns that the epilogue pairs
    may_split: bool = True
    may_defer: bool = False  # the epilogue can wait, and run during the next tile's products


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int  # over all products
    k_slabs: int = 1
    cluster: int = 1
    splits: int = 1
    defers: bool = False

    @property
    def consumers(self) -> int:
        return ceil_div(self.m, 64)

    @property
    def stage_bytes(self) -> int:
        return self.k_slabs * (self.m + self.n) * _SLAB_ROW

    def spreads(self, partner: int) -> bool:
        """Whether the tile is narrower than a head, and so takes half its columns from each half of one."""
        return self.n < 2 * partner

    def holds(self, partner: int, is_k_major: bool) -> bool:
        """Whether each column's partner falls to the same thread."""
        if self.spreads(partner):
            return is_k_major and 2 * partner % self.n == 0 and self.n % 32 == 0
        return partner == 1 or (partner % 16 == 0 and self.n % (2 * partner) == 0)

    def tiles(self, sizes: Sizes) -> int:
        """One for each block and turn."""
        down = ceil_div(sizes.m, self.m * self.cluster) * self.cluster
        return sizes.batch * self.splits * down * ceil_div(sizes.n, self.n // sizes.products)

    def stages_of_k(self, sizes: Sizes) -> int:
        """For one split."""
        return ceil_div(ceil_div(sizes.k_bytes, self.k_slabs * _SLAB_ROW), self.splits)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}" + "_pairs" * (self.cluster > 1) + "_deferred" * self.defers


_AMPERE = Tiling(128, 128)
_MENU = (
    *(Tiling(128, n, cluster=cluster) for n in (256, 224, 208, 192, 160, 128) for cluster in (2, 1)),
    *(Tiling(128, n) for n in (176, 144, 96, 64)),
    *(Tiling(64, n) for n in (256, 128)),
    # With few rows, some width should give nearly every multiprocessor an equal share of the weights.
    *(Tiling(64, n, k_slabs=2) for n in (112, 96, 80, 64, 48, 32)),
    *(Tiling(m, n, k_slabs=2 if n > 48 else 4) for m in (32, 16) for n in (128, 112, 96, 80, 64, 48, 32)),
)


def _fits(tiling: Tiling, sizes: Sizes) -> bool:
    columns = tiling.n // sizes.products
    if tiling.m < 64 and (sizes.m > tiling.m or not sizes.a_is_k_major):
        return False
    if tiling.m >= 2 * max(sizes.m, 16 if sizes.a_is_k_major else 64):  # a shorter one will do
        return False
    if not sizes.b_is_k_major and (columns % 64 or tiling.n // 64 % tiling.cluster):
        return False
    if not all(tiling.holds(partner, sizes.b_is_k_major) for partner in sizes.partners):
        return False
    return columns % 16 == 0 and (tiling.cluster == 1 or sizes.m > tiling.m)


def has_tiling(sizes: Sizes) -> bool:
    return any(_fits(tiling, sizes) for tiling in _MENU)


def _can_defer(tiling: Tiling, sizes: Sizes) -> bool:
    """It takes whole slabs of results, and pays only with enough steps of K to hide behind, and no wait for loads."""
    has_slabs = tiling.m == 128 and tiling.n > 128 and tiling.n // sizes.products % 64 == 0
    return sizes.may_defer and has_slabs and tiling.stages_of_k(sizes) >= 12 and not sizes.straddles_lines


def _variations(tiling: Tiling, sizes: Sizes, blocks: int) -> Iterator[Tiling]:
    """With more tiles than blocks, epilogues can hide. With fewer, splitting K gives work to those left idle."""
    yield tiling
    if _can_defer(tiling, sizes) and tiling.tiles(sizes) > blocks:
        yield replace(tiling, defers=True)
    stages = tiling.stages_of_k(sizes)
    most = min(blocks // tiling.tiles(sizes), stages // 2)
    if most > 1 and sizes.may_split:
        yield replace(tiling, splits=ceil_div(stages, ceil_div(stages, most)))  # none may be empty


def _unevenness(tiles: int, multiprocessors: int) -> float:
    """How much longer memory takes when the last turn leaves multiprocessors idle.

    Each group of them gets only its share of the bandwidth, and a few blocks may well land in the same group.
    """
    last_turn = (tiles - 1) % multiprocessors + 1
    return 1 + max(0.9 * multiprocessors - last_turn, 0) / tiles


def _nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> float:
    """A step of K takes as long as the slowest of tensor cores, shared memory and the path from L2.

    The constants come from the menu's times on an H200: most by least squares over three dozen shapes, and those for
    deferred epilogues from pairs of runs that differ only in that.
    """
    tensor_cores = 1.215 * tiling.consumers * tiling.n
    shared_memory = 0.68 * tiling.consumers * (64 + tiling.n)
    rows, per_row = min(tiling.m, sizes.m), 2.08 if sizes.straddles_lines else 1.04
    step = max(tensor_cores, shared_memory, (rows + tiling.n / tiling.cluster) * per_row) + 0.12 * (rows + tiling.n)
    products, epilogue = tiling.stages_of_k(sizes) * tiling.k_slabs * step + 760, 5.8 * tiling.consumers * tiling.n
    turns = ceil_div(tiling.tiles(sizes), multiprocessors)
    busy = turns * products + epilogue * (1.2 + 0.4 * (turns - 1) if tiling.defers else turns)
    memory = sizes.batch * (sizes.m + sizes.n * sizes.products) * sizes.k_bytes / 3600
    memory *= _unevenness(tiling.tiles(sizes), multiprocessors)
    partials = tiling.splits * sizes.batch * sizes.m * sizes.n * sizes.products * 8
    summing = 2000 + partials / 2300 if tiling.splits > 1 else 0
    return (busy**4 + memory**4) ** 0.25 + summing + 160 * (tiling.cluster - 1)


def ranked(sizes: Sizes, device: DeviceInfo) -> list[Tiling]:
    """The tilings that can do the job, the likeliest to be fastest first."""
    menu = [tiling for tiling in _MENU if _fits(tiling, sizes)] if device.is_hopper else [_AMPERE]
    candidates = (each for tiling in menu for each in _variations(tiling, sizes, device.multiprocessors))
    return sorted(candidates, key=lambda tiling: _nanoseconds(tiling, sizes, device.multiprocessors))
