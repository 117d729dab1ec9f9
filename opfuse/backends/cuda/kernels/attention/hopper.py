"""Plans attention_sm90.cuh, the kernel on wgmma and TMA."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention import staging
from opfuse.backends.cuda.kernels.attention.problem import AttentionProblem, Problem
from opfuse.backends.cuda.kernels.attention.schedule import AttentionSchedule, schedule
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Struct
from opfuse.backends.cuda.tensor_map import TensorMap

_MAX_HEAD = 256
_MIN_BOX = 4  # keys in one TMA copy; with fewer, threads gather faster
_SHARED_BYTES, _HALF_SHARED_BYTES = 227 << 10, 113 << 10


class HopperAttentionParams(Struct):
    q: TensorMap
    kv: Annotated[Sequence[TensorMap], "TensorMap[2]"]
    problem: AttentionProblem
    schedule: AttentionSchedule
    box: int  # the keys in one TMA copy, which divides both a block of keys and a page


@dataclass(frozen=True)
class Tiling:
    keys: int
    stages: int
    q_stages: int
    consumers: int
    staged: tuple[str, ...] = ()

    def shared_bytes(self, problem: Problem) -> int:
        head, values = (ceil_div(size, 64) for size in _head_sizes(problem))
        tiles = 128 * (self.q_stages * 64 * self.consumers * head + self.stages * self.keys * (head + values))
        output = 16 * 128 if self.consumers > 1 else 0
        return tiles + 4 * self.consumers * max(staging.staging_bytes(problem, self.staged, self.keys), output) + 512

    def box(self, problem: Problem) -> int:
        return math.gcd(problem.k.shape[1], self.keys) if problem.spec.layout == "paged" else self.keys


def _head_sizes(problem: Problem) -> tuple[int, int]:
    """Returns the head sizes of Q and V, rounded up to shapes that wgmma has."""
    head, values = (16 * ceil_div(view.shape[3], 16) for view in (problem.q, problem.v))
    return head, 256 if values > 224 else max(values, 32)


def choose_tiling(plan: Plan, problem: Problem) -> Tiling | None:
    """Returns the tiling, or None if this kernel does not suit the problem."""
    if not plan.device.is_hopper or problem.q.element.bits != 16 or max(_head_sizes(problem)) > _MAX_HEAD:
        return None
    is_paged = problem.spec.layout == "paged"  # a page pool is too large to copy
    if problem.spec.rope_theta or (is_paged and not all(map(TensorMap.can_address, (problem.k, problem.v)))):
        return None
    # After another kernel, blocks start as SMs become free, and two half-size blocks would share the first SMs.
    takes_half = problem.is_decode and max(_head_sizes(problem)) <= 128 and not plan.is_behind_kernel
    limit = _HALF_SHARED_BYTES if takes_half and not staging.stageable(problem) else _SHARED_BYTES
    tiling = next(tiling for tiling in _tilings(problem, limit) if tiling.shared_bytes(problem) <= limit)
    return tiling if tiling.box(problem) >= _MIN_BOX else None


def _tilings(problem: Problem, limit: int) -> Iterator[Tiling]:
    """Yields the tilings that fit the registers, the fastest first."""
    head, values = _head_sizes(problem)
    if problem.is_decode:
        consumers, depths = 1, [(6, 2), (3, 2), (3, 1)]
        most_keys = 128 if max(head, values) <= 128 else 64
    else:
        consumers, depths = 2, [(4, 2), (2, 2), (2, 1)]
        most_keys = 128 if values <= 128 else 96 if values <= 192 else 64
        if max(head, values) <= 64 and _fills_four_warpgroups(problem):
            yield Tiling(64, 6, 2, 4)  # softmax outlasts the products here, and more warps hide more of it
    stageable = staging.stageable(problem)
    for count in range(len(stageable), -1, -1):
        for keys in (most_keys, 64, 32):
            yield from (Tiling(keys, *depth, consumers, stageable[:count]) for depth in depths)


def _fills_four_warpgroups(problem: Problem) -> bool:
    """Whether to use four consumers, which need 256 rows a tile and have too few registers for any option."""
    rows = problem.q.shape[1] * problem.group
    is_simple = problem.spec.layout == "dense" and not problem.is_prescaled and not problem.spec.window
    return is_simple and rows > 0.85 * 256 * ceil_div(rows, 256) and math.prod(problem.q.shape[:3]) >= 256 * 100


def launch(plan: Plan, problem: Problem, tiling: Tiling) -> None:
    q, k, v = (addressable(plan, view) for view in (problem.q, problem.k, problem.v))
    problem = staging.with_loadable_operands(plan, replace(problem, q=q, k=k, v=v), tiling.staged)
    (head, values), box = _head_sizes(problem), tiling.box(problem)
    blocks, tiles = schedule(plan, problem, 64 * tiling.consumers, tiling.keys, values, plan.device.multiprocessors)
    q_map, kv = TensorMap(q, (1, tiles.tokens, tiles.heads, 64)), [TensorMap(view, (1, box, 1, 64)) for view in (k, v)]
    sizes = (head, values, tiling.keys, tiling.stages, tiling.q_stages, tiling.consumers)
    plan.launch(
        f"{problem.kernel.name}_d{head}",
        "kernels/attention/attention_sm90.cuh",
        problem.kernel.source,
        instance("HopperAttention", "Spec", *sizes, problem.is_prescaled, staging.staged_bits(problem, tiling.staged)),
        blocks=blocks,
        threads=128 * (1 + tiling.consumers),
        shared_bytes=tiling.shared_bytes(problem),
        params=HopperAttentionParams(q=q_map, kv=kv, problem=problem.params(), schedule=tiles, box=box),
        is_tuned=True,
    )
