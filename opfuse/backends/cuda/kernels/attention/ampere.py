"""Plans attention_sm80.cuh, the kernel on mma.sync."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention import operands
from opfuse.backends.cuda.kernels.attention.problem import AttentionProblem, Problem
from opfuse.backends.cuda.kernels.attention.schedule import AttentionSchedule, schedule, tile_bytes
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import F32

_SUBTILE_BYTES = 128
_MAX_SLICE_BYTES = 640  # of a row of V: the most that one warp has the registers to accumulate


class AmpereAttentionParams(Struct):
    problem: Annotated[AttentionProblem, "AttentionProblem<Spec>"]
    schedule: AttentionSchedule


@dataclass(frozen=True)
class Tiling:
    keys: int
    warps: int = 4
    fragments: int = 1  # of 16 rows, for each warp
    slices: int = 1  # the warps that share a fragment
    resident: int = 2  # the blocks on one SM, if shared memory allows
    staged: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        return 16 * self.fragments * self.warps // self.slices

    def head_sizes(self, problem: Problem) -> tuple[int, int]:
        """Returns the head sizes of Q and V, rounded up to whole fragments, or to whole subtiles in each slice."""
        unit = _SUBTILE_BYTES // problem.q.element.size if self.slices > 1 else 16
        head, values = problem.q.shape[3], problem.v.shape[3]
        return unit * ceil_div(head, unit), unit * self.slices * ceil_div(values, unit * self.slices)

    def shared_bytes(self, problem: Problem) -> int:
        sizes, element = self.head_sizes(problem), problem.q.element
        head, values = (ceil_div(element.bytes_for(size), _SUBTILE_BYTES) for size in sizes)
        tiles = _SUBTILE_BYTES * (self.rows * head + 2 * self.keys * max(head, values))
        partial_scores = 16 * self.keys * 4 if self.slices > 1 else 0
        per_warp = partial_scores + operands.staging_bytes(problem, self.staged, self.keys)
        frequencies = element.bytes_for(sizes[0]) if problem.spec.rope_theta else 0
        schedulers = 2 * tile_bytes(problem) + (720 if problem.skips_blocks else 80)
        return tiles + self.warps * per_warp + frequencies + schedulers


def choose_tiling(plan: Plan, problem: Problem) -> Tiling | None:
    """Returns the tiling, or None if none fits the shared memory."""
    choices = product(operands.choices_to_stage(problem), _tilings(plan, problem))
    tilings = (replace(tiling, staged=staged) for staged, tiling in choices)
    return next((tiling for tiling in tilings if tiling.shared_bytes(problem) <= plan.device.shared_bytes), None)


def _tilings(plan: Plan, problem: Problem) -> Iterator[Tiling]:
    """Yields the tilings that fit the registers, the fastest first."""
    element, head = problem.q.element, max(problem.q.shape[3], problem.v.shape[3])
    if element.bits == 16 and head <= 256:
        yield from (_tiling_of_small_head(problem, head), Tiling(32))
        return
    row_bytes, sliced = element.bytes_for(problem.v.shape[3]), _sliced_tilings(plan, problem)
    for tiling in sliced:
        slice_bytes = row_bytes / tiling.slices
        fits_64_keys = row_bytes <= 256 or (element.bits == 16 and tiling.warps == 8 and slice_bytes <= 512)
        if problem.mean_keys <= 16:  # such a tile costs only latency, and more blocks on an SM hide it
            yield replace(tiling, keys=16, resident=3 if tiling.warps == 4 and slice_bytes <= 256 else tiling.resident)
        elif problem.mean_keys > 32 and fits_64_keys:
            yield replace(tiling, keys=64)
        yield tiling
    yield from (replace(tiling, keys=16) for tiling in sliced)


def _sliced_tilings(plan: Plan, problem: Problem) -> list[Tiling]:
    """Returns the ways to divide a tile's rows and features among warps, the most rows first."""
    # A tile needs no more rows than a sequence has, or than an SM's share, where long keys are split among SMs.
    share = math.prod(problem.q.shape[:3]) * ceil_div(problem.max_keys, 256) / plan.device.multiprocessors
    if problem.q.element is F32 and share <= 128:  # its products are slow enough to pay for half-size tiles sooner
        share = min(share, 32)
    rows, row_bytes = min(problem.mean_queries * problem.group, share), problem.v.element.bytes_for(problem.v.shape[3])
    fewest = power_of_two(ceil_div(row_bytes, _MAX_SLICE_BYTES))
    while fewest < 4 and rows <= 32 // fewest and row_bytes >= 2 * fewest * _SUBTILE_BYTES:
        fewest *= 2  # warps that have no rows of their own take slices
    return [
        Tiling(32, warps, slices=slices, resident=8 // warps)
        for warps, slices in ((4, 1), (8, 2), (4, 2), (8, 4), (4, 4), (8, 8))
        if slices >= fewest and (warps == 4 or slices == 8 or rows > 64 // slices)
    ]


def _tiling_of_small_head(problem: Problem, head: int) -> Tiling:
    if head > 128:
        return Tiling(32)
    if problem.has_options:
        return Tiling(64)
    if problem.is_decode:
        return Tiling(32, resident=3)
    if head > 64:
        return Tiling(32 if problem.spec.layout == "paged" else 48, fragments=2)
    return Tiling(128 if problem.spec.layout == "dense" else 64, fragments=2)


def _with_loadable_rows(plan: Plan, problem: Problem) -> tuple[Problem, str]:
    """Returns the problem with padded copies of the operands that need one, and the kernel's RowLoads for it."""
    views = problem.q, problem.k, problem.v
    if problem.spec.layout == "paged" and not all(map(operands.has_whole_chunks, views[1:])):  # too large to copy
        plan.mark_slow("attention is slow on a page pool whose rows are not aligned multiples of 16 bytes")
        return problem, "ELEMENTS"
    q, k, v = (view if operands.has_whole_chunks(view) else operands.padded_copy(plan, view) for view in views)
    loads = "WHOLE_CHUNKS" if all(map(operands.has_whole_chunks, (q, k, v))) else "PADDED_CHUNKS"
    return replace(problem, q=q, k=k, v=v), loads


def launch(plan: Plan, problem: Problem, tiling: Tiling) -> None:
    problem, loads = _with_loadable_rows(plan, operands.with_loadable_inputs(plan, problem, tiling.staged))
    (head, values), shared_bytes = tiling.head_sizes(problem), tiling.shared_bytes(problem)
    resident = min(tiling.resident, (plan.device.shared_bytes + 1024) // (shared_bytes + 1024))  # CUDA reserves 1 KB
    blocks, tiles = schedule(plan, problem, tiling.rows, tiling.keys, values, resident * plan.device.multiprocessors)
    sizes = (head, values, tiling.keys, tiling.warps, tiling.fragments, tiling.slices, resident)
    options = (problem.is_prescaled, operands.input_modes(problem, tiling.staged), loads)
    plan.launch(
        f"{problem.kernel.name}_mma_d{head}",
        "kernels/attention/attention_sm80.cuh",
        problem.kernel.source,
        instance("AmpereAttention", "Spec", *sizes, *options),
        blocks=blocks,
        threads=32 * tiling.warps,
        shared_bytes=shared_bytes,
        params=AmpereAttentionParams(problem=problem.params(), schedule=tiles),
        is_tuned=loads != "ELEMENTS",
    )
