"""The host side of the tile schedulers in scheduler.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import Annotated

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tiles import K_BLOCK_BYTES, Sizes, Tiling
from opfuse.backends.cuda.params import Struct


class SchedulerParams(Struct):
    sizes: Annotated[Sequence[int], "i64[4]"]  # outer batch, inner batch, m, n
    k: int
    splits: int
    k_per_split: int
    first_block: int  # of the grid, which other GEMMs may share
    blocks: int
    may_overlap: bool  # whether two tiles may write the same element


@dataclass(frozen=True)
class Scheduler(Component):
    blocks: int = 0
    is_ragged: bool = False  # whether a work tile's valid rows may end before the output's do


def single_tile(problem: Problem, tiling: Tiling, sizes: Sizes) -> Scheduler:
    """Returns the scheduler that launches a block for each tile."""
    return _scheduler("SingleTileScheduler", problem, tiling, sizes, 0, tiling.tiles(sizes))


def persistent(problems: Sequence[Problem], tiling: Tiling, sizes: Sizes, multiprocessors: int) -> list[Scheduler]:
    """Returns a scheduler for each problem of one launch, with consecutive ranges of its blocks.

    A lone problem gets all multiprocessors. Several each get the fewest with which all finish in the fewest waves.
    """
    tiles = [tiling.tiles(replace(sizes, n=problem.domain[3])) // tiling.cluster for problem in problems]
    room = max(multiprocessors // tiling.cluster, len(problems))
    waves = next(n for n in count(ceil_div(sum(tiles), room)) if sum(ceil_div(each, n) for each in tiles) <= room)
    clusters = [min(tiles[0], room)] if len(problems) == 1 else [ceil_div(each, waves) for each in tiles]
    blocks = [each * tiling.cluster for each in clusters]
    return [
        _scheduler("PersistentTileScheduler", problem, tiling, sizes, end - own, own)
        for problem, own, end in zip(problems, blocks, accumulate(blocks), strict=True)
    ]


def _scheduler(name: str, problem: Problem, tiling: Tiling, sizes: Sizes, first_block: int, blocks: int) -> Scheduler:
    params = SchedulerParams(
        sizes=problem.domain,
        k=problem.k,
        splits=tiling.splits,
        k_per_split=tiling.k_tiles(sizes) * tiling.k_blocks * K_BLOCK_BYTES * 8 // problem.a.element.bits,
        first_block=first_block,
        blocks=blocks,
        may_overlap=not any(read.buffer == written.buffer for read in problem.inputs for written in problem.outputs),
    )
    return Scheduler(instance(name, problem.tile_shape(tiling)), params, blocks=blocks)
