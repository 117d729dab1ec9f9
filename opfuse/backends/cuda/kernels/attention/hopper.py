"""Plans attention_sm90.cuh, the kernel on wgmma and TMA."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention import operands
from opfuse.backends.cuda.kernels.attention.problem import AttentionProblem, Problem
from opfuse.backends.cuda.kernels.attention.schedule import AttentionSchedule, schedule, tile_bytes
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Struct
from opfuse.backends.cuda.tensor_map import TensorMap

_MAX_HEAD = 576
_MAX_SLICE = 256  # of the features of V, for one consumer
_MIN_BOX = 4  # keys in one TMA copy; with fewer, threads gather faster
_SHORT_KEYS = 512  # up to here, the fixed costs of a work tile matter
_SHARED_BYTES = 227 << 10, 113 << 10  # of a block that has an SM to itself, and of one that has half


class HopperAttentionParams(Struct):
    q: TensorMap
    kv: Annotated[Sequence[TensorMap], "TensorMap[2]"]
    problem: Annotated[AttentionProblem, "AttentionProblem<Spec>"]
    schedule: AttentionSchedule
    box: int  # the keys in one TMA copy, which divides both a block of keys and a page


@dataclass(frozen=True)
class Tiling:
    keys: int
    stages: int
    q_stages: int
    consumers: int
    staged: tuple[int, ...] = ()
    through_shared: bool = True  # whether the output goes through shared memory
    resident: int = 1  # the blocks that the grid has for each SM
    is_half_size: bool = False
    has_short_lists: bool = False

    def rows(self, problem: Problem) -> int:
        return 64 * self.consumers // _slices(problem)

    def shared_bytes(self, problem: Problem) -> int:
        head, values = (ceil_div(size, 64) for size in _head_sizes(problem))
        tiles = 128 * (self.q_stages * self.rows(problem) * head + self.stages * self.keys * (head + values))
        output = 16 * 128 if self.through_shared else 0
        staging = 4 * self.consumers * max(operands.staging_bytes(problem, self.staged, self.keys), output)
        barriers = 16 * (self.q_stages + 2 * self.stages + 1)
        return tiles + staging + barriers + (self.q_stages + 2) * tile_bytes(problem, self.has_short_lists)

    def box(self, problem: Problem) -> int:
        return math.gcd(problem.k.shape[1], self.keys) if problem.spec.layout == "paged" else self.keys


_SMALL_HEAD_TILINGS = Tiling(128, 4, 2, 2), Tiling(96, 4, 2, 3), Tiling(64, 6, 2, 4)
# By the number of consumers, fitted on an H200: the nanoseconds of a launch, of a work tile, and of each key in one.
_SMALL_HEAD_COSTS = {2: (3820, 1030, 9.3), 3: (4250, 1190, 12.3), 4: (4610, 1360, 16.7)}


def _slices(problem: Problem) -> int:
    """Returns the number of consumers that share each row."""
    return ceil_div(problem.v.shape[3], _MAX_SLICE)


def _head_sizes(problem: Problem) -> tuple[int, int]:
    """Returns the head sizes of Q and V, rounded up to shapes that wgmma has."""
    head, values = (16 * ceil_div(view.shape[3], 16) for view in (problem.q, problem.v))
    if (slices := _slices(problem)) > 1:  # each takes whole subtiles
        return head, 64 * slices * ceil_div(values, 64 * slices)
    return head, 256 if values == 240 else max(values, 32)


def choose_tiling(plan: Plan, problem: Problem) -> Tiling | None:
    """Returns the tiling, or None if this kernel does not suit the problem."""
    if not plan.device.is_hopper or problem.q.element.bits != 16 or max(_head_sizes(problem)) > _MAX_HEAD:
        return None
    is_paged = problem.spec.layout == "paged"  # a page pool is too large to copy
    if problem.spec.rope_theta or (is_paged and not all(map(TensorMap.can_address, (problem.k, problem.v)))):
        return None
    if max(_head_sizes(problem)) > _MAX_SLICE:
        tilings = _large_head_tilings(plan, problem)
    else:
        tilings = _decode_tilings(plan, problem) if problem.is_decode else _prefill_tilings(plan, problem)
    tiling = next((each for each in tilings if each.shared_bytes(problem) <= _SHARED_BYTES[each.is_half_size]), None)
    return tiling if tiling and tiling.box(problem) >= _MIN_BOX else None


def _large_head_tilings(plan: Plan, problem: Problem) -> Iterator[Tiling]:
    """Yields the tilings whose consumers take slices of V. With few rows there is none, since mma.sync wastes less."""
    if _slices(problem) > 1 and problem.mean_queries * problem.group > 32:
        first = Tiling(64, 2, 1, _slices(problem))
        for tiling in _shrunk(plan, problem, first, replace(first, keys=48)):
            yield from (tiling, replace(tiling, through_shared=False))


def _decode_tilings(plan: Plan, problem: Problem) -> Iterator[Tiling]:
    """Yields the tilings with one consumer, the fastest first."""
    is_small = max(_head_sizes(problem)) <= 128
    if is_small and _has_many_short_tiles(plan, problem):  # each block hides the other's latency between tiles
        first = Tiling(128, 3, 2, 1, is_half_size=True, resident=2)
        yield from _shrunk(plan, problem, first, replace(first, stages=2))
    # After another kernel, blocks start as SMs become free, and two half-size blocks would share the first SMs.
    is_half_size = is_small and not plan.is_behind_kernel and not operands.stageable(problem)
    first = Tiling(128 if is_small else 64, 6, 2, 1, is_half_size=is_half_size, through_shared=False)
    yield from _shrunk(plan, problem, first, replace(first, stages=3), replace(first, stages=3, q_stages=1))


def _prefill_tilings(plan: Plan, problem: Problem) -> Iterator[Tiling]:
    """Yields the tilings with several consumers that fit the registers, the fastest first."""
    head, values = _head_sizes(problem)
    # In a small head the softmax is the limit, and more consumers on an SM hide more of it. They have few registers.
    if max(head, values) <= 64 and not problem.has_options:
        if problem.spec.layout == "dense":
            fitted = (next(_shrunk(plan, problem, each)) for each in _SMALL_HEAD_TILINGS)
            yield min(fitted, key=lambda each: _small_head_time(plan, problem, each))
        elif problem.spec.layout == "packed" and _suits_tiles_of_256(problem):
            yield from _shrunk(plan, problem, Tiling(64 if values <= 32 else 48, 6, 2, 4))
    keys = 128 if values <= 128 else 96 if values <= 192 else 64
    yield from _shrunk(plan, problem, Tiling(keys, 4, 2, 2), Tiling(keys, 2, 2, 2), Tiling(keys, 2, 1, 2))


def _shrunk(plan: Plan, problem: Problem, *tilings: Tiling) -> Iterator[Tiling]:
    """Yields the tilings with every mask staged, then with fewer keys, and then with fewer masks staged."""
    for staged, most_keys, tiling in product(operands.choices_to_stage(problem), (128, 64, 32), tilings):
        keys = min(tiling.keys, most_keys)
        if problem.spec.layout == "dense" and _has_many_short_tiles(plan, problem):
            unit = 32 if problem.is_decode else 16  # decode's keys grow, and each size is another kernel to build
            keys = max(unit * ceil_div(problem.max_keys, unit * ceil_div(problem.max_keys, keys)), 32)
        yield replace(tiling, keys=keys, staged=staged)
        if problem.skips_blocks:
            yield replace(tiling, keys=keys, staged=staged, has_short_lists=True)


def _has_many_short_tiles(plan: Plan, problem: Problem) -> bool:
    tiles = problem.sequences * problem.k.shape[2] * math.ceil(problem.mean_queries * problem.group / 128)
    return problem.mean_keys <= _SHORT_KEYS and tiles > plan.device.multiprocessors


def _small_head_time(plan: Plan, problem: Problem, tiling: Tiling) -> float:
    """Estimates the nanoseconds of a dense batch. Larger tiles cost less for a row, but may leave a last wave empty."""
    for_launch, for_tile, for_key = _SMALL_HEAD_COSTS[tiling.consumers]
    tiles = problem.tiles_per_sequence(tiling.rows(problem) / problem.group)
    waves = problem.sequences * problem.k.shape[2] * tiles / plan.device.multiprocessors
    keys = tiling.keys * ceil_div(problem.max_keys, tiling.keys)
    longest = for_tile + for_key * keys
    if not problem.spec.causal or waves <= 1:
        return for_launch + math.ceil(waves) * longest
    mean = longest - for_key * min(problem.mean_queries, keys) * (1 - 1 / tiles) / 2
    return for_launch + max(longest, (waves + 0.5) * mean)  # short tiles come last, and fill the gaps


def _suits_tiles_of_256(problem: Problem) -> bool:
    """Whether a packed batch has enough tiles of 256 rows, and they waste little more than tiles of 128."""
    if problem.spec.causal and problem.mean_queries * problem.group < 512:  # too much lies above the diagonal
        return False
    if problem.group < 4 or problem.mean_keys > _SHORT_KEYS:
        return False  # its scheduler takes registers from the consumers, which pays only in short, grouped tiles
    small, large = (problem.tiles_per_sequence(rows / problem.group) for rows in (128, 256))
    return small > 0.85 * 2 * large and math.prod(problem.q.shape[:3]) >= 256 * 100


def launch(plan: Plan, problem: Problem, tiling: Tiling) -> None:
    # TMA takes no stride of 0, so the kernel reads a broadcast batch at index 0.
    q, k, v = (addressable(plan, view.unbroadcast(1)) for view in (problem.q, problem.k, problem.v))
    problem = operands.with_loadable_inputs(plan, problem, tiling.staged)
    (head, values), box = _head_sizes(problem), tiling.box(problem)
    most_blocks = tiling.resident * plan.device.multiprocessors
    blocks, tiles = schedule(plan, problem, tiling.rows(problem), tiling.keys, values, most_blocks)
    q_map, kv = TensorMap(q, (1, tiles.tokens, tiles.heads, 64)), [TensorMap(view, (1, box, 1, 64)) for view in (k, v)]
    sizes = (head, values, tiling.keys, tiling.stages, tiling.q_stages, tiling.consumers)
    options = (problem.is_prescaled, operands.input_modes(problem, tiling.staged), tiling.through_shared)
    shares_sm = tiling.resident > 1 or tiling.is_half_size
    shares_sm |= tiling.consumers == 1 and max(head, values) <= 128 and not problem.skips_blocks
    plan.launch(
        f"{problem.kernel.name}_d{head}",
        "kernels/attention/attention_sm90.cuh",
        problem.kernel.source,
        instance(
            "HopperAttention", "WithShortLists<Spec>" if tiling.has_short_lists else "Spec", *sizes, shares_sm, *options
        ),
        blocks=blocks,
        threads=128 * (1 + tiling.consumers),
        shared_bytes=tiling.shared_bytes(problem),
        params=HopperAttentionParams(q=q_map, kv=kv, problem=problem.params(), schedule=tiles, box=box),
        is_tuned=True,
    )
