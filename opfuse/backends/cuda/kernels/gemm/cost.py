"""The cost model of the tensor-core GEMM.

Its terms follow the hardware. Its constants, in nanoseconds, were fitted to the times of thousands of runs over
hundreds of random sizes on H200s, so as to rank the configs for one size. They are not meant to predict a time.
"""

from dataclasses import dataclass

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling, resident_clusters


@dataclass(frozen=True)
class Fit:
    """The model's constants. The defaults suit products that stream their weights: those of few rows, and groups.

    Projections into heads use them too, since the extra cost of rope and a head's norm was fitted beside them.
    """

    # For a k-block.
    tensor_cores: float = 1.15  # for each column of a slab
    issue: float = 56.7  # for each slab
    shared_memory: float = 0  # for each row that wgmma reads
    tma: tuple[float, float] = (0.932, 2.6)  # for each row that a block requests; if it straddles cache lines
    l2: float = 0.153  # for each row that a GPC receives
    pair: float = 0  # for each row of `_rows_for_a_pair`
    whole_l2: tuple[float, float] = (0, 0)  # for each row that any block requests; if splits of K share fewer
    latency: float = 0  # of a load, which the stages in flight share
    power: float = 0.114  # for each row that a block receives
    throttling: float = 0.355  # the part of the time that falls when multiprocessors idle
    lockstep: float = 0  # the part by which the time grows when both operands are multicast

    # For a tile's epilogue.
    column: float = 7.92  # of a slab
    partial_box: float = 332
    swapping: float = 290
    partial_sums: float = 21.2  # for each column of a slab, in a split that a second launch sums
    cluster_sum: tuple[float, float, float] = (460, 73.9, 204)  # once; for each fragment; for each split's part of one
    reduce_scatter: tuple[float, float] = (300, 0.2)  # once; for each sum that a block sends
    ping_pong: tuple[float, float] = (0.416, 1.31)  # the multiple of it that counts between tiles, and after the last
    exposed_stores: float = 0  # without ping-pong, for each k-block that K lacks to hide a wave's stores
    single_buffer: float = 0  # of ping-pong, for each k-block that K lacks to hide the next input's load
    deferred: tuple[float, float] = (0.546, 1.31)

    # For the launch.
    start: float = 765
    bytes_of_a_point: float = 4.64
    bandwidth: float = 5090
    contention: float = 0  # what each row that a block requests adds to memory's time
    idling: float = 0.463  # each GPC gets only its share of the bandwidth, so idle multiprocessors slow memory
    multicast: float = 879
    block_of_a_cluster: float = 8
    second_launch: tuple[float, float] = (700, 1 / 511)  # once, in part for the host's time; for each partial sum


STREAMING = Fit()
_MANY_ROWS = Fit(
    tensor_cores=1.19,
    issue=68.3,
    shared_memory=0.48,
    tma=(0.21, 2.2),
    l2=0.125,
    pair=0.323,
    whole_l2=(0.00508, 0.0093),
    latency=1160,
    power=0.0538,
    throttling=0.21,
    lockstep=0.039,
    column=4.32,
    partial_box=366,
    swapping=27,
    partial_sums=19,
    cluster_sum=(117, 277, 167),
    reduce_scatter=(43, 0.2),
    ping_pong=(0.15, 1.88),
    exposed_stores=100,
    single_buffer=29,
    deferred=(0.54, 1.89),
    start=644,
    bytes_of_a_point=1.8,
    bandwidth=5690,
    contention=0.00411,
    idling=0.314,
    multicast=460,
    block_of_a_cluster=67,
    second_launch=(514, 1 / 5180),
)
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
    band = tiling.band(sizes)
    patches = max(blocks / tiling.patch_blocks / tiling.splits, 1)
    wide = min(max(patches / band, 1), across)
    tall, matrices = max(patches / wide, 1), max(patches / (down * across), 1)
    inside, outside = (tiling.splits, 1) if tiling.in_cluster else (1, tiling.splits)
    clusters, pair = max(_BLOCKS_IN_A_GPC * blocks / room / tiling.cluster, 1), max(2 / tiling.cluster, 1)
    of_a = _distinct(tall * outside, clusters / (min(pair, wide) if band == 1 else 1))
    of_b = _distinct(wide * matrices * outside, clusters / min(pair, band))
    return inside * (of_a * tiling.patch[0] * rows_of_a + of_b * tiling.patch[1] * rows_of_b)


def _rows_for_a_pair(tiling: Tiling, sizes: Sizes) -> float:
    """Returns half the distinct rows that two neighbouring blocks load. They share a TPC, and its path to L2."""
    of_a, of_b, requested = _rows(tiling, sizes)
    if tiling.cluster > 1:
        return requested
    return of_a / 2 + of_b if tiling.band(sizes) == 1 and tiling.patches(sizes)[1] > 1 else of_a + of_b / 2


def _stages(tiling: Tiling, sizes: Sizes) -> int:
    """Returns about how many stages fit beside the epilogue's buffers."""
    tiles = tiling.ping_pong * (2 if tiling.n <= 128 else 1) + tiling.reduce_scatters(sizes) / 2
    subtiles = 2 * tiling.defers + tiles * ceil_div(tiling.n, 64)
    return min(int(230_000 - subtiles * tiling.m * 128) // tiling.stage_bytes, 12)


def _rows(tiling: Tiling, sizes: Sizes) -> tuple[int, int, float]:
    """Returns the rows of A and of B that a block receives for a k-block, and how many of them it requests itself."""
    of_a, of_b = min(tiling.m, sizes.m), min(tiling.columns(sizes), sizes.n) * sizes.products
    return of_a, of_b, of_a / tiling.patch[1] + of_b / tiling.patch[0]


def _k_block(tiling: Tiling, sizes: Sizes, blocks: int, room: int, fit: Fit) -> float:
    """Returns the time of one k-block: that of the slowest unit, and a part for the power that loads take."""
    rows_of_a, rows_of_b, requested = _rows(tiling, sizes)
    wgmma = (
        each * tiling.slabs for each in (fit.tensor_cores * tiling.n, fit.issue, fit.shared_memory * (64 + tiling.n))
    )
    tma = fit.tma[sizes.straddles_lines] * requested
    l2 = fit.l2 * _rows_for_a_gpc(tiling, sizes, rows_of_a, rows_of_b, blocks, room)
    l2 += fit.pair * _rows_for_a_pair(tiling, sizes) * blocks / room
    whole_l2 = fit.whole_l2[tiling.splits > 1] * requested * blocks
    latency = fit.latency / ((_stages(tiling, sizes) - 1) * tiling.k_blocks)
    return overlapped(6, *wgmma, tma, l2, whole_l2, latency) + fit.power * (rows_of_a + rows_of_b)


def epilogue_nanoseconds(tiling: Tiling, sizes: Sizes, fit: Fit = STREAMING) -> float:
    """Returns the time of one tile's epilogue, when nothing overlaps it."""
    if tiling.reduce_scatters(sizes):
        once, sending = fit.reduce_scatter
        return once + tiling.m * tiling.n * (sending * (tiling.splits - 1) + fit.column / 64) / tiling.splits
    if tiling.in_cluster:
        fragments, (once, each, each_part) = ceil_div(min(tiling.m, sizes.m), 16) * tiling.n // 16, fit.cluster_sum
        for_a_warp = ceil_div(fragments, 4 * tiling.slabs * tiling.splits)
        return once + for_a_warp * (each + each_part * tiling.splits * tiling.slabs)
    if tiling.splits > 1:
        return fit.partial_sums * tiling.slabs * max(tiling.n, 64)
    if tiling.m < 64:
        return 11.3 * tiling.n
    arithmetic = fit.column * tiling.slabs * tiling.n
    return arithmetic + (fit.swapping if tiling.swaps else fit.partial_box * (tiling.columns(sizes) % 64 != 0))


def nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int, fit: Fit | None = None) -> float:
    """Returns the estimated run time, less a part that is the same for every config."""
    fit = fit or (_MANY_ROWS if sizes.has_many_rows else STREAMING)
    tiles, room = tiling.tiles(sizes), resident_clusters(tiling.cluster, multiprocessors) * tiling.cluster
    waves = ceil_div(tiles, room)
    throttle = 1 - fit.throttling * (1 - tiles / waves / multiprocessors)
    k_blocks = tiling.k_tiles(sizes) * tiling.k_blocks
    mainloop = k_blocks * _k_block(tiling, sizes, min(tiles, room), room, fit) * throttle
    mainloop *= 1 + fit.lockstep * (min(tiling.patch) > 1)
    epilogue = epilogue_nanoseconds(tiling, sizes, fit)
    if any(mixing.whole_head for mixing in sizes.mixings):  # for a norm and rope, a cluster adds its splits thrice
        epilogue *= 2.5 if tiling.in_cluster else 1.8
    exposed, last = fit.ping_pong if tiling.ping_pong else fit.deferred if tiling.defers else (1, 1)
    busy = fit.start + waves * mainloop + (waves - 1) * exposed * epilogue
    if tiling.ping_pong and tiling.n > 128:
        busy += fit.single_buffer * (waves - 1) * max(16 - k_blocks, 0)
    elif not tiling.ping_pong:
        busy += fit.exposed_stores * (waves - 1) * max(9 - k_blocks, 0)

    points, idle = sizes.batch * sizes.m * sizes.n, multiprocessors - 1 - (tiles - 1) % room
    moved = sizes.batch * (sizes.m + sizes.n * sizes.products) * sizes.k_bytes + fit.bytes_of_a_point * points
    memory = moved / fit.bandwidth * (1 + fit.idling * idle / tiles)
    memory += fit.contention * tiles * k_blocks * _rows(tiling, sizes)[2]

    launch = fit.multicast * (tiling.patch_blocks > 1) + fit.block_of_a_cluster * tiling.cluster
    if tiling.splits > 1 and not tiling.in_cluster:
        launch += fit.second_launch[0] + fit.second_launch[1] * tiling.splits * points * sizes.products
    return overlapped(4, busy, memory) + last * epilogue + launch


def streaming_nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> float:
    """The same, for a product that streams its weights however many rows it has."""
    return nanoseconds(tiling, sizes, multiprocessors, STREAMING)


def ampere_nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> float:
    """Returns a rough run time of the `mma.sync` kernel, whose only choice is whether to split K."""
    busy = ceil_div(tiling.tiles(sizes), multiprocessors) * (2250 + 326 * tiling.k_tiles(sizes))
    partial_bytes = 8 * tiling.splits * sizes.batch * sizes.m * sizes.n * sizes.products
    return busy + (2000 + partial_bytes / 2300 if tiling.splits > 1 else 0)


def finishing_heads(sizes: Sizes) -> float:
    """Returns the time of a second kernel for rope and the heads' norms, which reads and writes every result."""
    return 1500 + sizes.batch * sizes.m * sizes.n / 600
