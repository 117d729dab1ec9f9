"""The sizes of a tensor-core GEMM, and a config that tiles them."""

import math
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import ceil_div

K_BLOCK_BYTES = 128  # of K in a k-block, which is the width of the swizzle
_BAND_ROWS = 2048
_LOPSIDED = 1.3  # the ratio of a patch's sides from which it matters which operand its neighbour shares

# The multiprocessors that each GPC of an H100 or H200 offers to clusters. The other 8 only take clusters of two.
_GPC_SIZES, _MULTIPROCESSORS = (18, 18, 16, 16, 16, 16, 16, 8), 132
_CLUSTERS = {size: sum(gpc // size for gpc in _GPC_SIZES) for size in range(3, 9)}


def resident_clusters(size: int, multiprocessors: int) -> int:
    """Returns how many clusters of up to 8 blocks run at once. Only speed depends on the answer."""
    return max(multiprocessors // size if size <= 2 else _CLUSTERS[size] * multiprocessors // _MULTIPROCESSORS, 1)


@dataclass(frozen=True)
class Mixing:
    """What a tile must hold for an epilogue that reads other columns' accumulators, as rope and a head's norm do."""

    partner: int  # the distance between the columns that it pairs, or 0
    whole_head: int  # the size of the heads if no tile may cut one, or else 0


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
    mixings: tuple[Mixing, ...] = ()  # of the epilogues that read other columns
    parts: tuple[int, ...] = ()  # the widths that add up to n, if several GEMMs share the launch
    may_defer: bool = False  # the epilogue may overlap the next tile's main loop
    may_swap: bool = False  # A and B may change places
    has_epilogue: bool = True  # if not, a second launch runs it, and also sums any splits of K
    direct_operands: int = 0  # of the epilogue, which it accesses in global memory at best
    scatters: bool = False  # the epilogue holds a slot for each row
    transposes_a: bool = False  # in registers, since it is tf32 and M-major
    column_step: int = 8  # a tile may start only at a multiple of this, or of its own width

    @property
    def has_many_rows(self) -> bool:
        """Whether L2 and the tensor cores are likely limits, and the epilogue leaves the choice of tiles free."""
        return min(self.m, self.n) > 64 and not self.mixings

    def swapped(self) -> "Sizes":
        return replace(self, m=self.n, n=self.m, a_is_k_major=self.b_is_k_major, b_is_k_major=self.a_is_k_major)

    def of_part(self, n: int) -> "Sizes":
        return replace(self, n=n, parts=())


@dataclass(frozen=True)
class Tiling:
    """A config of the kernel. With `swaps` it tiles the transposed product, and its methods take those sizes."""

    m: int
    n: int  # over both B operands of a dual GEMM
    k_blocks: int = 1  # in one pipeline stage
    swaps: bool = False
    defers: bool = False
    ping_pong: bool = False
    in_cluster: bool = False  # a cluster sums the splits of K; otherwise a second launch does
    decoders: int = 0  # warpgroups that dequantise B, in place of TMA's loading it
    # The rest are parameters of the kernel, and need no other variant.
    splits: int = 1
    patch: tuple[int, int] = (1, 1)  # the rows and columns of tiles that share their loads by multicast
    width: int = 0  # the columns that a tile of up to 64 rows uses, if not all
    shares_larger: bool = False  # in a single wave, neighbouring patches share the larger of their operands

    @property
    def slabs(self) -> int:
        return ceil_div(self.m, 64)

    @property
    def consumers(self) -> int:
        return 2 if self.ping_pong or self.slabs == 4 else self.slabs

    @property
    def stage_bytes(self) -> int:
        return self.k_blocks * (self.m + self.n) * K_BLOCK_BYTES

    @property
    def patch_blocks(self) -> int:
        return self.patch[0] * self.patch[1]

    @property
    def cluster(self) -> int:
        return self.patch_blocks * (self.splits if self.in_cluster else 1)

    def reduce_scatters(self, sizes: Sizes) -> bool:
        """Whether the blocks of a cluster that split K share out the tile's boxes, and not its fragments."""
        return self.in_cluster and self.m == 128 and not self.decoders and sizes.products == 1 and not sizes.mixings

    def splits_head(self, partner: int) -> bool:
        """Whether the tile is narrower than a head, and so takes half its columns from each half of one."""
        return self.n < 2 * partner

    def can_mix(self, mixing: Mixing, is_k_major: bool) -> bool:
        """Whether a tile has whole heads if it must, and each column and its partner are in one thread."""
        partner, head = mixing.partner, mixing.whole_head
        if head:
            return head % 16 == 0 and self.n % head == 0 and (partner in (1, 8) or partner % 16 == 0)
        if self.splits_head(partner):
            return is_k_major and 2 * partner % self.n == 0 and self.n % 32 == 0
        return partner in (1, 8) or (partner % 16 == 0 and self.n % (2 * partner) == 0)

    def columns(self, sizes: Sizes) -> int:
        """Returns the number of the output's columns in a tile."""
        return self.width or self.n // sizes.products

    def patches(self, sizes: Sizes) -> tuple[int, int]:
        """Returns the number of patches down one matrix, and across it."""
        columns = self.columns(sizes) * self.patch[1]
        across = sum(ceil_div(n, columns) for n in sizes.parts) or ceil_div(sizes.n, columns)
        return ceil_div(sizes.m, self.m * self.patch[0]), across

    def band(self, sizes: Sizes) -> int:
        """Returns the rows of patches that are numbered down before across. Neighbours then share the most loads."""
        (down, across), height, width = self.patches(sizes), self.m * self.patch[0], self.n * self.patch[1]
        rows = min(down, max(_BAND_ROWS // height, 1))
        is_one_wave = sizes.batch * down * across * self.patch_blocks <= _MULTIPROCESSORS
        if self.shares_larger and is_one_wave and max(height / width, width / height) > _LOPSIDED:
            return 1 if height > width else rows
        return 1 if across < rows else rows

    def tiles(self, sizes: Sizes) -> int:
        """Returns the number of work tiles, over all batches and K splits."""
        return sizes.batch * self.splits * math.prod(self.patches(sizes)) * self.patch_blocks

    def k_tiles(self, sizes: Sizes) -> int:
        """Returns the number of main-loop iterations for one work tile."""
        return ceil_div(ceil_div(sizes.k_bytes, self.k_blocks * K_BLOCK_BYTES), self.splits)

    @property
    def label(self) -> str:
        """A name that tells the config from the others for the same sizes."""
        return f"{self}_{self.patch[0]}x{self.patch[1]}_by_{self.splits}" + "_narrowed" * bool(self.width)

    def __str__(self) -> str:
        traits = {"deferred": self.defers, "pingpong": self.ping_pong, "swapped": self.swaps, "split": self.in_cluster}
        traits[f"{self.decoders}_decoders"] = self.decoders > 0
        return "_".join([f"{self.m}x{self.n}", *(name for name, holds in traits.items() if holds)])
