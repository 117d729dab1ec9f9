"""The direct GEMM of gemm_direct.cuh: its configs, their cost model, and its launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import reduction
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.strided import (
    Layout,
    StridedParams,
    is_k_major,
    is_worth_specialising,
    overlapped,
    split_counts,
    vector_epilogue,
)

_RESIDENT_THREADS = 512  # on a multiprocessor
_MANY_ROWS = 1 << 17  # with up to 16 to a thread, they still occupy half the multiprocessors
_SUM_REGISTERS, _LOAD_REGISTERS = 16, 64  # of a thread: for its accumulators, and for its loads in flight


@dataclass(frozen=True)
class Direct:
    """A config of the direct GEMM. The header explains the fields."""

    m: int
    n: int  # of each B operand
    depth: int
    unroll: int = 1
    side: int = 1
    lanes: int = 1
    spacing: int = 1
    splits: int = 1

    def tiles(self, problem: Problem) -> int:
        outer, inner, m, n = problem.domain
        return self.splits * outer * inner * ceil_div(m, self.m * self.spacing) * self.spacing * ceil_div(n, self.n)

    def layouts(self, problem: Problem) -> tuple[Layout, Layout]:
        adjacent_rows = self.m if self.spacing == 1 else 1
        return Layout.of([problem.a], adjacent_rows, self.depth), Layout.of(problem.b, self.n, self.depth)

    def launch(self, plan: Plan, problem: Problem) -> None:
        shape = self.m, self.n, self.depth, self.unroll, self.side, self.lanes, self.spacing
        tiles, threads = self.tiles(problem), max(self.side * self.lanes, 128)
        b = self.layouts(problem)[1]
        has_odd_rows = (
            b.element.bytes_for(b.width) < 4 and problem.b[0].strides[2] == 1
        )  # specialised, those are slower
        plan.launch(
            f"{problem.name}_direct_{self.m}x{self.n}",
            "kernels/gemm/gemm_direct.cuh",
            problem.source,
            instance("DirectGemm", *self.layouts(problem), vector_epilogue(problem, self.n), *shape),
            blocks=ceil_div(tiles * self.lanes, threads),
            threads=threads,
            params=StridedParams.of(problem, tiles, self.splits, self.depth * self.lanes, goes_down=False),
            is_tuned=True,
            specialise=is_worth_specialising(problem) and not has_odd_rows,
        )


def suits(problem: Problem) -> bool:
    """Whether the product is too thin, or its matrices too small, to gain from tiles in shared memory."""
    m, n, k = *problem.domain[2:], problem.k
    is_shallow = k <= (4 if problem.a.element.size >= 4 else 0)
    return is_shallow or min(m, n) <= 4 or max(m, n) <= 8 or max(m, n, k) <= 16


def _register_tile(problem: Problem) -> Direct:
    """Returns the config in which one thread computes a tile, with as many loads in flight as it has registers for."""
    (rows, columns), products, element = problem.domain[2:], len(problem.b), problem.a.element
    vector = min(ALIGNMENT // element.size, 8)
    longest_side = max(vector, 4) if min(rows, columns) == 1 else 4
    m = min(power_of_two(rows), longest_side)
    room = _SUM_REGISTERS // (m * products * ceil_div(problem.result.compute.size, 4))
    n = max(min(power_of_two(columns), longest_side, room), 1)
    layouts = Direct(m, n, vector).layouts(problem)
    depth = max(layout.width if layout.is_k_major else 1 for layout in layouts)
    registers = sum(
        count * depth // layout.width * ceil_div(element.bytes_for(layout.width), 4)
        for count, layout in zip((m, n * products), layouts, strict=True)
    )
    return Direct(m, n, depth, unroll=min(power_of_two(max(_LOAD_REGISTERS // registers, 1) + 1) // 2, 16))


def _for_short_rows(problem: Problem, tile: Direct) -> Direct | None:
    """Returns the config in which a thread loads all of several rows at once, if they are many and short.

    Neighbouring threads take neighbouring rows. Otherwise each lane would store its few results to a sector of its own.
    """
    (rows, columns), k = problem.domain[2:], max(problem.k, 1)
    if rows < _MANY_ROWS or columns > tile.n or not (is_k_major(problem.a) or k < 4 * columns):
        return None
    layout = Layout.of([problem.a], 1, tile.depth)
    depth, sums = layout.width, tile.n * len(problem.b) * ceil_div(problem.result.compute.size, 4)
    unroll = power_of_two(ceil_div(k, depth))
    for_a_row = unroll * ceil_div(layout.element.bytes_for(depth), 4)
    most = min((_LOAD_REGISTERS - sums * unroll * depth) // for_a_row, _SUM_REGISTERS // sums)
    return Direct(power_of_two(most + 1) // 2, tile.n, depth, unroll, spacing=32) if most >= 2 else None


def estimates(problem: Problem, device: DeviceInfo) -> Iterator[tuple[Direct, float]]:
    """Yields each way to share out K among threads and blocks, with its time in nanoseconds."""
    tile, (rows, columns), k = _register_tile(problem), problem.domain[2:], max(problem.k, 1)
    streamed = tile.layouts(problem)[rows <= columns]  # of the larger operand
    if short := _for_short_rows(problem, tile):
        yield short, (problem.a.distinct_bytes + problem.own_bytes) / 3000
        return
    across = power_of_two(max(ceil_div(rows, tile.m), ceil_div(columns, tile.n)))
    moved = problem.a.distinct_bytes + problem.own_bytes
    for side in [1] if streamed.is_k_major else sorted({min(across, each) for each in (8, 16, 32)}):
        most_lanes = min(_RESIDENT_THREADS // side, power_of_two(k // tile.depth + 1) // 2)
        for lanes in (1 << bits for bits in range(max(most_lanes, 1).bit_length())):
            unroll = min(tile.unroll, power_of_two(ceil_div(k, lanes * tile.depth)))
            room = _RESIDENT_THREADS * device.multiprocessors // lanes
            for splits in split_counts(k, lanes * tile.depth * unroll, tile.tiles(problem), room):
                config = replace(tile, unroll=unroll, side=side, lanes=lanes, splits=splits)
                if splits == 1 or side * lanes >= 128:  # a block's threads share K more cheaply than blocks do
                    yield config, _nanoseconds(config, problem, streamed, moved, device.multiprocessors)


def _nanoseconds(config: Direct, problem: Problem, streamed: Layout, moved: int, multiprocessors: int) -> float:
    """Returns the estimated time. The constants are a least-squares fit to the configs' times on an H200.

    Each wave of threads waits for memory's latency or for its bandwidth, which short contiguous runs waste.
    """
    threads, shuffles = config.tiles(problem) * config.lanes, math.log2(config.lanes)
    waves, last_wave = divmod(threads, _RESIDENT_THREADS * multiprocessors)
    rounds = ceil_div(problem.k, config.splits * config.lanes * config.depth * config.unroll)
    latency = 520 * rounds + 70 * shuffles + 900
    run = config.lanes * config.depth if streamed.is_k_major else config.side * max(config.m, config.n)
    memory = moved / 4450 * (1 + 8 / streamed.element.bytes_for(run))
    of_last = memory * last_wave / threads
    waiting = max(memory - of_last, waves * latency) + (overlapped(of_last, latency) if last_wave else 0)
    fills_one_wave = config.splits == 1 and 0.75 < threads / (_RESIDENT_THREADS * multiprocessors) <= 1
    if config.side * config.lanes == _RESIDENT_THREADS and not fills_one_wave:
        waiting += 700 * (waves + (last_wave > 0))  # no other block hides this one's start and end
    per_sum = 6 * shuffles + rounds * config.depth * config.unroll * (0.3 + 13 / streamed.width)
    issuing = threads / multiprocessors * (120 + config.m * config.n * len(problem.b) * per_sum) / 200
    return overlapped(waiting, issuing) + reduction.nanoseconds(problem, config.splits)
