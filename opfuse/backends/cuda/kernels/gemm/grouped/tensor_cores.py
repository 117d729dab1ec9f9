"""Chooses the tiling of a grouped product on Hopper, and launches it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm import configs, mainloop
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.cost import streaming_nanoseconds
from opfuse.backends.cuda.kernels.gemm.grouped.groups import Grouped
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tensor_cores import launch_scheduled, sizes_of
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling, resident_clusters
from opfuse.backends.cuda.params import Operand, Struct

_HEADER = "kernels/gemm/grouped/grouped_sm90.cuh"
_LOOKUP = 300  # nanoseconds, to find a tile's group and rows
_HEIGHTS = (16, 32, 64, 128)
_MOST_TILE_ROWS = {16: 1.5, 32: 1.5, 64: 2}  # in a group; each reads the group's B again, from L2
_CANDIDATES = {
    height: tuple(each for each in configs.CANDIDATES if each.m == height and not (each.swaps or each.in_cluster))
    for height in _HEIGHTS
}


class GatheringParams(Struct):
    base: Annotated[Struct, "typename Base::Params"]
    data: Annotated[View, "const void*"]
    chunks_per_row: int
    rows: Annotated[Operand, "Operand<1>"]
    indices: int  # how many of them pick a row
    repeats: Divisor


def can_gather(grouped: Grouped) -> bool:
    """Whether A's rows consist of aligned chunks, which 32 bits can number."""
    a, size = grouped.source, grouped.source.element.bytes_for
    is_chunked = a.has_aligned_rows(ALIGNMENT) and size(a.shape[1]) % ALIGNMENT == 0 and a.strides[0] >= 0
    return is_chunked and size(a.shape[0] * a.strides[0]) < 2**35 and a.shape[0] * grouped.repeats < 2**31


def interleaved(problem: Problem) -> View | None:
    """Returns the matrix whose even and odd columns are the two B operands, if they are so."""
    first, second = sorted((problem.b[0], problem.b[-1]), key=lambda view: view.offset)
    if first.strides[2] != 2 or second != replace(first, offset=first.offset + 1):
        return None
    return replace(
        first,
        shape=(*first.shape[:2], 2 * first.shape[2], problem.k),
        strides=(*first.strides[:2], 1, first.strides[3]),
    )


def _options(plan: Plan, grouped: Grouped, sizes: Sizes) -> Iterator[tuple[float, Tiling, Sizes]]:
    """Yields each tiling with its time, and the sizes of a batched product that has as many tiles."""
    used, is_interleaved = grouped.usual_tile_rows(grouped.m), interleaved(grouped.problem) is not None
    for height, candidates in _CANDIDATES.items():
        rows = grouped.usual_tile_rows(height)
        down = max(round(rows / used), 1)
        if rows / used > _MOST_TILE_ROWS.get(height, math.inf):
            continue
        for pairs in (1, 2) if height == 128 and down > 1 else (1,):
            own_rows = pairs * grouped.usual_tile_rows(pairs * height)
            own_down = ceil_div(down, pairs) * pairs
            alike = replace(sizes, batch=max(round(own_rows / own_down), 1), m=own_down * height)
            for tiling in configs.ranked(alike, plan.device, candidates, streaming_nanoseconds):
                shares_a = tiling.patch[1] > 1 and (grouped.rows is not None or height < 64)
                skips_finish = is_interleaved and (tiling.ping_pong or tiling.defers)
                if tiling.splits == 1 and tiling.patch[0] == pairs and not shares_a and not skips_finish:
                    waves = ceil_div(tiling.tiles(alike), plan.device.multiprocessors)
                    time = streaming_nanoseconds(tiling, alike, plan.device.multiprocessors)
                    yield time + _LOOKUP * waves, tiling, alike


def _mainloop(grouped: Grouped, tiling: Tiling, sizes: Sizes, shared_bytes: int) -> Component:
    problem, whole = grouped.problem, interleaved(grouped.problem)
    is_odd_first = problem.b[0].offset > problem.b[-1].offset
    if whole is not None:  # the tile's second half comes from further on
        problem = replace(problem, b=[whole, whole.sliced(2, slice(tiling.n // 2, None))])
    loop = mainloop.hopper(problem, tiling, replace(sizes, m=min(sizes.m, grouped.m)), shared_bytes)
    if whole is not None:
        loop = replace(loop, instance=instance("InterleavedMainloop", loop.instance, is_odd_first))
    if grouped.rows is not None or (tiling.m < 64 and can_gather(grouped)):
        a = grouped.source
        params = GatheringParams(
            base=loop.params,
            data=a,
            chunks_per_row=a.element.bytes_for(a.strides[0]) // ALIGNMENT,
            rows=Operand.of(grouped.rows, 1),
            indices=a.shape[0] * grouped.repeats,
            repeats=Divisor.of(grouped.repeats),
        )
        name = instance("GatheringMainloop", loop.instance, grouped.rows.element if grouped.rows else "void")
        loop = replace(loop, instance=name, params=params)
    return replace(loop, header=_HEADER)


def launch_grouped(plan: Plan, grouped: Grouped, b_is_k_major: bool) -> None:
    problem = grouped.problem
    sizes = replace(sizes_of(plan, problem, True, b_is_k_major), may_swap=False)
    options = sorted(_options(plan, grouped, sizes), key=lambda option: option[0])
    subject = f"{problem.name} {problem.a.element} {grouped.groups} groups {options[0][2]}"
    _, tiling, sizes = plan.choose(subject, {option[1].label: option for option in options})
    tiles = grouped.scheduler(tiling, sizes, resident_clusters(tiling.patch_blocks, plan.device.multiprocessors))
    launch_scheduled(plan, [problem], tiling, sizes, [tiles], [lambda _, *given: _mainloop(grouped, *given)])
