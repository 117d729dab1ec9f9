"""Launches for kernel.attention."""

import math
from dataclasses import dataclass, replace

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, TensorMap, aligned_like_a_tensor_map, ceil_div, instance
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.attention.problem import Problem
from opfuse.backends.cuda.kernels.attention.schedule import schedule
from opfuse.backends.cuda.kernels.attention.source import attention_source
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.dialects.kernel import AttentionSpec
from opfuse.dialects.kernel.attention import is_per_score
from opfuse.support.elements import BF16, F16

_PLAIN_THREADS = 128
_HEADS = (32, 64, 96, 128, 192, 256)  # other head sizes round up
_SMALLEST_BOX = 4  # keys in one TMA copy; with fewer, threads gather faster


@dataclass(frozen=True)
class _HopperTiling:
    keys: int
    stages: int
    q_stages: int
    consumers: int

    def shared_bytes(self, head: int) -> int:
        rows = 64 * self.consumers
        staging = rows if self.consumers > 1 else 0
        return 128 * (ceil_div(head, 64) * (self.q_stages * rows + 2 * self.stages * self.keys) + staging) + 512


_MANY_ROWS = {
    32: _HopperTiling(128, 4, 2, 2),
    64: _HopperTiling(128, 4, 2, 2),
    96: _HopperTiling(128, 2, 2, 2),
    128: _HopperTiling(128, 2, 2, 2),
    192: _HopperTiling(96, 2, 1, 2),
    256: _HopperTiling(64, 2, 1, 2),
}
_FEW_ROWS = {  # in half the shared memory, where the head allows
    32: _HopperTiling(128, 3, 2, 1),
    64: _HopperTiling(128, 3, 2, 1),
    96: _HopperTiling(64, 3, 1, 1),
    128: _HopperTiling(64, 3, 1, 1),
    192: _HopperTiling(64, 3, 2, 1),
    256: _HopperTiling(64, 3, 1, 1),
}
_SMALL_HEADS = _HopperTiling(64, 6, 2, 4)  # softmax takes longer than the products, and more warps hide more of it


def plan_attention(plan: Plan, kernel: Kernel[AttentionSpec]) -> None:
    problem = Problem.of(kernel)
    plan.steps[-1].flops = problem.flops()
    if problem.layout == "paged":  # only the device knows how much of the pool is read
        plan.steps[-1].bytes = None
    head = next((head for head in _HEADS if max(problem.q.shape[3], problem.v.shape[3]) <= head), None)
    if head is None or problem.q.element not in (F16, BF16) or not problem.k.count or not problem.v.count:
        plan.launch(
            f"{kernel.name}_plain",
            "kernels/attention/attention_simt.cuh",
            kernel.source,
            instance("PlainAttention", "Spec"),
            blocks=ceil_div(math.prod(problem.q.shape[:3]) * 32, _PLAIN_THREADS),
            threads=_PLAIN_THREADS,
            words=problem.words(),
        )
        return
    masks = {name: _with_contiguous_keys(plan, view) for name, view in problem.extras.items() if is_per_score(name)}
    problem = replace(problem, extras={**problem.extras, **masks})
    has_few_rows = problem.mean_queries * problem.group <= 64 and problem.group <= 64
    tiling = _hopper_tiling(plan, problem, head, has_few_rows)
    if plan.device.is_hopper and _suits_tma(problem, tiling):
        _plan_hopper(plan, problem, head, tiling)
    else:
        _plan_ampere(plan, problem, head, has_few_rows)


def _with_contiguous_keys(plan: Plan, mask: View) -> View:
    """Returns a mask or a bias with a stride of 1 along the keys, which the tensor-core kernels need."""
    if mask.strides[3] == 1 or mask.shape[3] <= 1:
        return mask
    return plan.contiguous_copy(mask.unbroadcast(3)).broadcast(mask.shape)


def _hopper_tiling(plan: Plan, problem: Problem, head: int, has_few_rows: bool) -> _HopperTiling:
    if not has_few_rows:
        return _SMALL_HEADS if head <= 64 and _fills_four_warpgroups(problem) else _MANY_ROWS[head]
    # Behind another of the plan's kernels, blocks start as multiprocessors fall free, and small ones would
    # crowd onto the first of them.
    tiling = _FEW_ROWS[head]
    return (
        tiling if head > 128 or not plan.is_behind_kernel else replace(tiling, keys=128, stages=6 if head <= 64 else 3)
    )


def _fills_four_warpgroups(problem: Problem) -> bool:
    """They have too few registers for a ragged schedule or for options, and take 256 rows at a time."""
    rows = problem.q.shape[1] * problem.group
    is_simple = problem.layout == "dense" and not problem.is_scaled and not problem.spec.window
    return is_simple and rows > 0.85 * 256 * ceil_div(rows, 256) and math.prod(problem.q.shape[:3]) >= 256 * 100


def _box(problem: Problem, tiling: _HopperTiling) -> int:
    return math.gcd(problem.k.shape[1], tiling.keys) if problem.layout == "paged" else tiling.keys


def _suits_tma(problem: Problem, tiling: _HopperTiling) -> bool:
    """Keys that TMA cannot address are worth a padded copy, unless that means copying a whole pool."""
    can_load = problem.layout != "paged" or all(map(TensorMap.can_address, (problem.k, problem.v)))
    return can_load and _box(problem, tiling) >= _SMALLEST_BOX and not problem.spec.rope_theta


def _plan_hopper(plan: Plan, problem: Problem, head: int, tiling: _HopperTiling) -> None:
    q, k, v = (addressable(plan, view) for view in (problem.q, problem.k, problem.v))
    problem, box = replace(problem, q=q, k=k, v=v), _box(problem, tiling)
    tiles = schedule(plan, problem, 64 * tiling.consumers, tiling.keys, head, plan.device.multiprocessors)
    maps = [TensorMap(q, (1, tiles.tokens, tiles.heads, 64)), *(TensorMap(view, (1, box, 1, 64)) for view in (k, v))]
    sizes = (head, tiling.keys, tiling.stages, tiling.q_stages, tiling.consumers)
    plan.launch(
        f"{problem.name}_d{head}",
        "kernels/attention/attention_sm90.cuh",
        problem.source,
        instance("HopperAttention", "Spec", *sizes, problem.is_scaled),
        blocks=tiles.blocks,
        threads=128 * (1 + tiling.consumers),
        shared_bytes=tiling.shared_bytes(head),
        words=aligned_like_a_tensor_map([*maps, *problem.words(), *tiles.words, box]),
        is_tuned=True,
    )


def _ampere_tiling(problem: Problem, head: int, has_few_rows: bool) -> tuple[int, int, int]:
    """The keys in a block, the rows in a tile, and the blocks on a multiprocessor: as many as the registers hold."""
    has_options = problem.is_scaled or "parents" in problem.extras or problem.spec.window or problem.spec.rope_theta
    if head > 128:
        return 32, 64, 2
    if has_options:
        return 64, 64, 2
    if has_few_rows:
        return 32, 64, 3
    if head > 64:
        return 32 if problem.layout == "paged" else 48, 128, 2
    return 128 if problem.layout == "dense" else 64, 128, 2


def _plan_ampere(plan: Plan, problem: Problem, head: int, has_few_rows: bool) -> None:
    keys, rows, resident = _ampere_tiling(problem, head, has_few_rows)
    is_aligned = all(view.has_aligned_rows() and view.shape[3] % 8 == 0 for view in (problem.q, problem.k, problem.v))
    tiles = schedule(plan, problem, rows, keys, head, resident * plan.device.multiprocessors)
    plan.launch(
        f"{problem.name}_mma_d{head}",
        "kernels/attention/attention_sm80.cuh",
        problem.source,
        instance("AmpereAttention", "Spec", head, keys, rows // 64, resident, problem.is_scaled, is_aligned),
        blocks=tiles.blocks,
        threads=128,
        shared_bytes=128 * ceil_div(head, 64) * (rows + 2 * keys) + 2 * head + 192,
        words=[*problem.words(), *tiles.words],
        is_tuned=is_aligned,
    )


ATTENTION = Family(AttentionSpec, attention_source, plan_attention)
