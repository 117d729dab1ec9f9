"""The configs of the tensor-core GEMM that can run given sizes, ranked by the cost model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import ceil_div
from opfuse.backends.cuda.kernels.gemm.cost import ampere_nanoseconds, nanoseconds
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling, resident_clusters


def _tiles(m: int, *widths: int, **traits: Any) -> list[Tiling]:
    """Returns a tiling for each width. Small tiles get several k-blocks to a stage, which spreads its fixed cost."""
    k_blocks = [4 if m < 64 and n <= 48 else 2 if m < 64 or (m == 64 and n < 128) else 1 for n in widths]
    return [Tiling(m, n, blocks, **traits) for n, blocks in zip(widths, k_blocks, strict=True)]


_AMPERE = Tiling(128, 128)
CANDIDATES = (
    *_tiles(192, 192, 160, 128, 96, 64),
    *_tiles(128, 256, 224, 208, 192, 160, 144, 128, 112, 96, 80, 64, 48),
    *_tiles(64, 128, 112, 96, 64, 48, 32),
    *(tiling for m in (32, 16) for tiling in _tiles(m, 128, 96, 64, 32)),
    *_tiles(128, 256, defers=True),
    *_tiles(128, 192, 128, ping_pong=True),
    *_tiles(128, 160, 112, ping_pong=True, swaps=True),
    *_tiles(256, 136, 112, swaps=True),
    *_tiles(192, 176, 144, 112, 96, 80, 72, 32, swaps=True),
    *_tiles(128, 208, 200, *range(176, 48, -8), 32, swaps=True),
    *_tiles(64, 144, 112, 96, 88, 80, 72, swaps=True),
    *_tiles(128, 192, 128, 96, 64, in_cluster=True),
    *_tiles(128, 144, 112, 80, swaps=True, in_cluster=True),
    *(tiling for m in (64, 32, 16) for tiling in _tiles(m, 128, 64, 32, in_cluster=True)),
    *(Tiling(m, 256, in_cluster=each) for m in (64, 32, 16) for each in (False, True)),  # for a norm on heads of 256
    Tiling(64, 192),  # for rope on heads of 96
)
_PATCHES = ((2, 1), (1, 2), (2, 2), (3, 1), (1, 3), (4, 1), (1, 4))
_LARGE_PATCHES = ((3, 2), (2, 3), (4, 2), (2, 4), (5, 1), (1, 5))  # only the fit for many rows has measured these
_PORTABLE_CLUSTER = 8
_MOST_FINE_TILES = 24  # side by side; with more, a coarser width fills the waves about as well
_LEAST_SHARED_K_BYTES = 768  # with less, A and B are too small a part of the traffic for multicast
_TRIED_WITH_MULTICAST = 12  # the best configs without it


def fits(tiling: Tiling, sizes: Sizes) -> bool:
    """Whether the tiling can run these layouts and this epilogue, and is not plainly too tall."""
    if (tiling.swaps and not sizes.may_swap) or (tiling.defers and not sizes.may_defer):
        return False
    if tiling.in_cluster and not sizes.has_epilogue:
        return False
    sizes, columns = sizes.swapped() if tiling.swaps else sizes, tiling.n // sizes.products
    if tiling.m < 64 and (sizes.m > tiling.m or not sizes.a_is_k_major):
        return False
    if tiling.m >= 2 * max(sizes.m, 16 if sizes.a_is_k_major else 64):  # a tile of half the height would hold every row
        return False
    if not all(tiling.can_mix(mixing, sizes.b_is_k_major) for mixing in sizes.mixings):
        return False
    if tiling.m <= 64 and tiling.n == 256 and not any(mixing.whole_head == 256 for mixing in sizes.mixings):
        return False
    if (tiling.m, tiling.n) == (64, 192) and not any(mixing.partner % 32 == 16 for mixing in sizes.mixings):
        return False
    if tiling.ping_pong and any(mixing.whole_head for mixing in sizes.mixings):  # it spills, and gains nothing
        return False
    if tiling.ping_pong and tiling.n > 128 and sizes.scatters:
        return False
    lacks_registers = tiling.m > 128 or (tiling.ping_pong and tiling.n > 128)
    if (lacks_registers or tiling.defers) and sizes.transposes_a:
        return False
    if lacks_registers and (sizes.direct_operands or sizes.mixings):
        return False
    return columns % (64 if tiling.defers or not sizes.b_is_k_major else 8 if tiling.swaps else 16) == 0


def _is_snug(tiling: Tiling, sizes: Sizes) -> bool:
    """Whether a swapped tile is worth a variant: no narrower one covers the rows in as few tiles."""
    if not tiling.swaps or tiling.ping_pong or tiling.n <= 32:
        return True
    across = ceil_div(sizes.m, tiling.n)
    return ceil_div(sizes.m, tiling.n - 8) > across and (across <= _MOST_FINE_TILES or tiling.n % 16 == 0)


def has_tiling(sizes: Sizes) -> bool:
    return any(fits(tiling, sizes) for tiling in CANDIDATES if not tiling.in_cluster)


def split(tiling: Tiling, sizes: Sizes, most: int) -> Tiling:
    """Returns the tiling with up to `most` splits of K, none of which is empty."""
    k_tiles = tiling.k_tiles(sizes)
    return replace(tiling, splits=ceil_div(k_tiles, ceil_div(k_tiles, most)))


def with_splits(tiling: Tiling, sizes: Sizes, device: DeviceInfo) -> Iterator[Tiling]:
    """Yields the tiling with each number of splits of K that is worth a try. Splits only fill a single wave."""
    tiles, blocks = tiling.tiles(sizes), device.multiprocessors
    if tiling.in_cluster:
        sizes_that_fit = range(2, min(device.max_cluster, _PORTABLE_CLUSTER) + 1)
        each = (split(tiling, sizes, size) for size in sizes_that_fit if tiles <= resident_clusters(size, blocks))
        yield from dict.fromkeys(one for one in each if one.splits > 1)
    elif tiling.defers or tiling.ping_pong:
        yield from [tiling] * (tiles > blocks)
    else:
        yield tiling
        most = min(blocks // tiles, tiling.k_tiles(sizes) // 2)
        if most > 1 and not sizes.parts and tiling.m <= 128:
            yield split(tiling, sizes, most)


def _widths(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> Iterator[Tiling]:
    """Yields the tiling, and then its narrowest form that needs no more waves, which spreads B most evenly."""
    yield tiling
    if tiling.m > 64 or tiling.swaps or sizes.mixings or not sizes.b_is_k_major:
        return
    room = resident_clusters(tiling.cluster, multiprocessors) * tiling.cluster
    tiles, (_, across) = tiling.tiles(sizes), tiling.patches(sizes)
    most_across = ceil_div(tiles, room) * room // (tiles // across) - max(len(sizes.parts) - 1, 0)
    step = 8 if tiling.m == 64 and not tiling.in_cluster else 2  # TMA needs 16-byte steps, and direct stores pairs
    width = ceil_div(sizes.n, max(most_across, 1) * tiling.patch[1] * step) * step
    if width < tiling.columns(sizes):
        yield replace(tiling, width=width)


def _with_multicast(tiling: Tiling, sizes: Sizes, device: DeviceInfo, is_large: bool) -> Iterator[Tiling]:
    down, across = tiling.patches(sizes)
    most = min(device.max_cluster, _PORTABLE_CLUSTER) // tiling.cluster
    patches = _PATCHES + _LARGE_PATCHES * is_large
    for rows, columns in patches if tiling.m >= 64 and sizes.k_bytes >= _LEAST_SHARED_K_BYTES else ():
        if rows <= down and columns <= across and rows * columns <= most:
            yield from _widths(replace(tiling, patch=(rows, columns), width=0), sizes, device.multiprocessors)


@lru_cache(maxsize=1024)
def ranked(
    sizes: Sizes,
    device: DeviceInfo,
    candidates: tuple[Tiling, ...] = CANDIDATES,
    model: Callable[[Tiling, Sizes, int], float] = nanoseconds,
) -> list[Tiling]:
    """Returns the tilings that can run these sizes, with the lowest estimated time first."""
    if not device.is_hopper:
        options = with_splits(_AMPERE, replace(sizes, parts=()), device)
        return sorted(options, key=lambda each: ampere_nanoseconds(each, sizes, device.multiprocessors))
    both, times = (sizes, sizes.swapped()), dict[Tiling, float]()

    def estimate(tilings: Iterator[Tiling]) -> list[Tiling]:
        times.update((each, model(each, both[each.swaps], device.multiprocessors)) for each in tilings)
        return sorted(times, key=times.__getitem__)

    is_large = model is nanoseconds and sizes.has_many_rows
    suitable = (replace(one, shares_larger=is_large) for one in candidates if _is_snug(one, sizes) and fits(one, sizes))
    splits = (each for one in suitable for each in with_splits(one, both[one.swaps], device))
    alone = estimate(each for one in splits for each in _widths(one, both[one.swaps], device.multiprocessors))
    best = alone[:_TRIED_WITH_MULTICAST]
    return estimate(each for one in best for each in _with_multicast(one, both[one.swaps], device, is_large))
