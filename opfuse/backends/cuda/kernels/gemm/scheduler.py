"""The host side of the tile schedulers in scheduler.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, count

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tiles import K_BLOCK_BYTES, Sizes, Tiling, resident_clusters
from opfuse.backends.cuda.params import Struct

_ANYWHERE = 2**31 - 1


class Patch(Struct):
    rows: Divisor  # of tiles
    columns: int
    blocks: Divisor
    first_row: int  # a bit for each of its blocks
    first_column: int

    @staticmethod
    def of(rows: int, columns: int) -> "Patch":
        return Patch(
            rows=Divisor.of(rows),
            columns=columns,
            blocks=Divisor.of(rows * columns),
            first_row=sum(1 << rows * column for column in range(columns)),
            first_column=(1 << rows) - 1,
        )


class SchedulerParams(Struct):
    patch: Patch
    count: int  # of patches, over all batches and splits
    per_matrix: Divisor
    per_band: Divisor
    whole_bands: int
    band_rows: Divisor  # of patches
    last_band_rows: Divisor
    outer: Divisor
    inner: Divisor
    splits: Divisor
    m: int
    n: int
    k: int
    k_per_split: int
    width: int  # the columns that a tile stores
    last_row: int  # no tile starts later
    last_column: int
    first_block: int  # of the grid, which other GEMMs may share
    blocks: int
    resident: int  # the patches that those blocks work on at once


@dataclass(frozen=True)
class Scheduler(Component):
    blocks: int = 0
    is_ragged: bool = False  # whether a work tile's valid rows may end before the output's do


def single_tile(problem: Problem, tiling: Tiling, sizes: Sizes, first_block: int = 0) -> Scheduler:
    """Returns the scheduler that launches a block for each tile."""
    return _scheduler("SingleTileScheduler", problem, tiling, sizes, first_block, tiling.tiles(sizes), False)


def persistent(problems: Sequence[Problem], tiling: Tiling, sizes: Sizes, multiprocessors: int) -> list[Scheduler]:
    """Returns a scheduler for each problem of one launch, with consecutive ranges of its blocks.

    A lone problem gets all multiprocessors. Several each get the fewest with which all finish in the fewest waves.
    """
    tiles = [tiling.tiles(sizes.of_part(problem.domain[3])) // tiling.patch_blocks for problem in problems]
    room = max(resident_clusters(tiling.patch_blocks, multiprocessors), len(problems))
    waves = next(n for n in count(ceil_div(sum(tiles), room)) if sum(ceil_div(each, n) for each in tiles) <= room)
    clusters = [min(tiles[0], room)] if len(problems) == 1 else [ceil_div(each, waves) for each in tiles]
    blocks = [each * tiling.patch_blocks for each in clusters]
    return _consecutive("PersistentTileScheduler", problems, tiling, sizes, blocks)


def cluster_split(problems: Sequence[Problem], tiling: Tiling, sizes: Sizes) -> list[Scheduler]:
    """Returns a scheduler for each problem of one launch, with a cluster for each of its tiles."""
    assert tiling.splits > 1, "the epilogue reads at least two blocks"
    blocks = [tiling.tiles(sizes.of_part(problem.domain[3])) for problem in problems]
    return _consecutive("ClusterSplitScheduler", problems, tiling, sizes, blocks)


def _consecutive(
    name: str, problems: Sequence[Problem], tiling: Tiling, sizes: Sizes, blocks: Sequence[int]
) -> list[Scheduler]:
    return [
        _scheduler(name, problem, tiling, sizes, end - own, own)
        for problem, own, end in zip(problems, blocks, accumulate(blocks), strict=True)
    ]


def _last_start(size: int, extent: int, alignment: int) -> int:
    return ceil_div(max(size - extent, 0), alignment) * alignment


def last_starts(problem: Problem, tiling: Tiling, sizes: Sizes) -> tuple[int, int]:
    """Returns the last row and column at which a tile may start.

    TMA is slow outside a tensor, so a tile at the edge moves back over its neighbour, and writes the same bits there.
    It cannot if the epilogue works in place. Along a contiguous axis, the start stays 16-byte aligned.
    """
    _, _, m, n = problem.domain
    if any(read.buffer == written.buffer for read in problem.inputs for written in problem.outputs):
        return _ANYWHERE, _ANYWHERE
    width = tiling.columns(sizes)
    row = _last_start(m, tiling.m, 1 if sizes.a_is_k_major and not tiling.swaps else 8)
    column = _last_start(n, width, 1 if sizes.b_is_k_major and tiling.swaps else math.gcd(width, sizes.column_step))
    cuts_head = problem.head and width % problem.head == 0 and column % problem.head
    return row, _ANYWHERE if tiling.splits_head(problem.partner) or cuts_head else column


def _scheduler(
    name: str, problem: Problem, tiling: Tiling, sizes: Sizes, first_block: int, blocks: int, uses_tma: bool = True
) -> Scheduler:
    outer, inner, m, n = problem.domain
    down, across = tiling.patches(sizes.of_part(n))
    band_rows = tiling.band(sizes.of_part(n))
    last_row, last_column = last_starts(problem, tiling, sizes) if uses_tma else (_ANYWHERE, _ANYWHERE)
    params = SchedulerParams(
        patch=Patch.of(*tiling.patch),
        count=down * across * outer * inner * tiling.splits,
        per_matrix=Divisor.of(down * across),
        per_band=Divisor.of(band_rows * across),
        whole_bands=down // band_rows,
        band_rows=Divisor.of(band_rows),
        last_band_rows=Divisor.of(down % band_rows or band_rows),
        outer=Divisor.of(outer),
        inner=Divisor.of(inner),
        splits=Divisor.of(tiling.splits),
        m=m,
        n=n,
        k=problem.k,
        k_per_split=tiling.k_tiles(sizes) * tiling.k_blocks * K_BLOCK_BYTES * 8 // problem.a.element.bits,
        width=tiling.columns(sizes),
        last_row=last_row,
        last_column=last_column,
        first_block=first_block,
        blocks=blocks,
        resident=blocks // tiling.patch_blocks,
    )
    return Scheduler(instance(name, problem.tile_shape(tiling)), params, blocks=blocks)
