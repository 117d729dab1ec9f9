"""The cost model of the tensor-core GEMM.

Its terms follow the hardware. Its constants, in nanoseconds, were fitted to the times of 8,000 runs over 490 random
sizes on an H200, so as to rank the configs for one size. They are not meant to predict a time.
"""

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling, resident_clusters

_BLOCKS_IN_A_GPC = 15.2


def overlapped(power: int, *times: float) -> float:
    """Returns a smooth maximum of the times of units that work at once."""
    return float(sum([time**power for time in times]) ** (1 / power))


def _distinct(kinds: float, draws: float) -> float:
    """Returns the expected number of different ones among random draws."""
    return float(kinds * (1 - (1 - 1 / kinds) ** draws))


def _rows_for_a_gpc(tiling: Tiling, sizes: Sizes, rows_of_a: int, rows_of_b: int, blocks: int, room: int) -> float:
    """Returns the rows of A and B that L2 sends to one GPC for a k-block, given that it merges equal requests.

    A GPC gets a random sample of the clusters that run together, or of pairs of neighbouring blocks.
    """
    down, across = tiling.patches(sizes)
    band = tiling.band(down, across)
    patches = max(blocks / tiling.patch_blocks / tiling.splits, 1)
    wide = min(max(patches / band, 1), across)
    tall, matrices = max(patches / wide, 1), max(patches / (down * across), 1)
    inside, outside = (tiling.splits, 1) if tiling.in_cluster else (1, tiling.splits)
    clusters, pair = max(_BLOCKS_IN_A_GPC * blocks / room / tiling.cluster, 1), max(2 / tiling.cluster, 1)
    of_a = _distinct(tall * outside, clusters / (min(pair, wide) if band == 1 else 1))
    of_b = _distinct(wide * matrices * outside, clusters / min(pair, band))
    return inside * (of_a * tiling.patch[0] * rows_of_a + of_b * tiling.patch[1] * rows_of_b)


def _k_block(tiling: Tiling, sizes: Sizes, blocks: int, room: int) -> float:
    """Returns the time of one k-block: that of the slowest unit, and a part for the power that loads take."""
    rows_of_a, rows_of_b = min(tiling.m, sizes.m), min(tiling.columns(sizes), sizes.n) * sizes.products
    tensor_cores, issue = 1.15 * tiling.slabs * tiling.n, 56.7 * tiling.slabs
    tma = (2.6 if sizes.straddles_lines else 0.932) * (rows_of_a / tiling.patch[1] + rows_of_b / tiling.patch[0])
    l2 = 0.153 * _rows_for_a_gpc(tiling, sizes, rows_of_a, rows_of_b, blocks, room)
    return overlapped(6, tensor_cores, issue, tma, l2) + 0.114 * (rows_of_a + rows_of_b)


def epilogue_nanoseconds(tiling: Tiling, sizes: Sizes) -> float:
    """Returns the time of one tile's epilogue, when nothing overlaps it."""
    if tiling.in_cluster:
        fragments = ceil_div(min(tiling.m, sizes.m), 16) * tiling.n // 16
        each_warp = ceil_div(fragments, 4 * tiling.slabs * tiling.splits)
        return 460 + each_warp * (73.9 + 204 * tiling.splits * tiling.slabs)
    if tiling.splits > 1:
        return 21.2 * tiling.slabs * max(tiling.n, 64)
    if tiling.m < 64:
        return 11.3 * tiling.n
    has_partial_box = tiling.columns(sizes) % 64 != 0
    return 7.92 * tiling.slabs * tiling.n + (290 if tiling.swaps else 332 * has_partial_box)


def nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> float:
    """Returns the estimated run time, less a part that is the same for every config."""
    tiles, room = tiling.tiles(sizes), resident_clusters(tiling.cluster, multiprocessors) * tiling.cluster
    waves = ceil_div(tiles, room)
    # Power limits the clock, so idle multiprocessors make the others faster.
    throttle = 0.645 + 0.355 * tiles / waves / multiprocessors
    mainloop = tiling.k_tiles(sizes) * tiling.k_blocks * _k_block(tiling, sizes, min(tiles, room), room) * throttle
    epilogue = epilogue_nanoseconds(tiling, sizes)
    if any(mixing.whole_head for mixing in sizes.mixings):  # for a norm and rope, a cluster adds its splits thrice
        epilogue *= 2.5 if tiling.in_cluster else 1.8
    exposed, last = (0.416, 1.31) if tiling.ping_pong else (0.546, 1.31) if tiling.defers else (1, 1)
    busy = 765 + waves * mainloop + (waves - 1) * exposed * epilogue

    # Each GPC gets only its share of the bandwidth, so memory is slower if the last wave leaves multiprocessors idle.
    points, idle = sizes.batch * sizes.m * sizes.n, multiprocessors - 1 - (tiles - 1) % room
    moved = sizes.batch * (sizes.m + sizes.n * sizes.products) * sizes.k_bytes + 4.64 * points
    memory = moved / 5090 * (1 + 0.463 * idle / tiles)

    launch = 879 * (tiling.patch_blocks > 1) + 8 * tiling.cluster
    if tiling.splits > 1 and not tiling.in_cluster:
        launch += 700 + tiling.splits * points * sizes.products // 511  # half of the 700 stands for the host's time
    return overlapped(4, busy, memory) + last * epilogue + launch


def ampere_nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> float:
    """Returns a rough run time of the `mma.sync` kernel, whose only choice is whether to split K."""
    busy = ceil_div(tiling.tiles(sizes), multiprocessors) * (2250 + 326 * tiling.k_tiles(sizes))
    partial_bytes = 8 * tiling.splits * sizes.batch * sizes.m * sizes.n * sizes.products
    return busy + (2000 + partial_bytes / 2300 if tiling.splits > 1 else 0)


def finishing_heads(sizes: Sizes) -> float:
    """Returns the time of a second kernel for rope and the heads' norms, which reads and writes every result."""
    return 1500 + sizes.batch * sizes.m * sizes.n / 600
