"""Plans the launch of kernel.attention: chooses the SIMT, Ampere or Hopper kernel, and its tile sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention.problem import AttentionProblem, Problem
from opfuse.backends.cuda.kernels.attention.schedule import AttentionSchedule, schedule
from opfuse.backends.cuda.kernels.attention.source import attention_source
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Struct
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.dialects.kernel.attention import AttentionSpec, is_per_score
from opfuse.support.elements import BF16, F16

_SIMT_THREADS = 128
_MIN_BOX = 4  # keys in one TMA copy; with fewer, threads gather faster


class AmpereAttentionParams(Struct):
    problem: AttentionProblem
    schedule: AttentionSchedule


class HopperAttentionParams(Struct):
    q: TensorMap
    kv: Annotated[Sequence[TensorMap], "TensorMap[2]"]
    problem: AttentionProblem
    schedule: AttentionSchedule
    box: int  # the keys in one TMA copy, which divides both a block of keys and a page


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


# For prefill and for decode, by head size. Other sizes round up. Up to 128, decode fits half the shared memory.
_TILINGS = {
    32: (_HopperTiling(128, 4, 2, 2), _HopperTiling(128, 3, 2, 1)),
    64: (_HopperTiling(128, 4, 2, 2), _HopperTiling(128, 3, 2, 1)),
    96: (_HopperTiling(128, 2, 2, 2), _HopperTiling(64, 3, 1, 1)),
    128: (_HopperTiling(128, 2, 2, 2), _HopperTiling(64, 3, 1, 1)),
    192: (_HopperTiling(96, 2, 1, 2), _HopperTiling(64, 3, 2, 1)),
    256: (_HopperTiling(64, 2, 1, 2), _HopperTiling(64, 3, 1, 1)),
}
_SMALL_HEADS = _HopperTiling(64, 6, 2, 4)  # softmax outlasts the matmuls here, and more warps hide more of it


def plan_attention(plan: Plan, kernel: Kernel[AttentionSpec]) -> None:
    problem = Problem.of(kernel)
    plan.steps[-1].flops = problem.flops()
    if problem.spec.layout == "paged":  # only the device knows how much of the pool is read
        plan.steps[-1].bytes = None
    head = next((head for head in _TILINGS if max(problem.q.shape[3], problem.v.shape[3]) <= head), None)
    if head is None or problem.q.element not in (F16, BF16) or not problem.k.count or not problem.v.count:
        if problem.k.count and problem.v.count:
            kind = f"in {problem.q.element}" if head else f"with a head size over {max(_TILINGS)}"
            plan.mark_slow(f"attention {kind} has no tensor-core kernel")
        plan.launch(
            f"{kernel.name}_simt",
            "kernels/attention/attention_simt.cuh",
            kernel.source,
            instance("SimtAttention", "Spec"),
            blocks=ceil_div(math.prod(problem.q.shape[:3]) * 32, _SIMT_THREADS),
            threads=_SIMT_THREADS,
            params=problem.params(),
        )
        return
    masks = {name: _with_contiguous_keys(plan, view) for name, view in problem.extras.items() if is_per_score(name)}
    problem = replace(problem, extras={**problem.extras, **masks})
    is_decode = problem.mean_queries * problem.group <= 64 and problem.group <= 64
    tiling = _hopper_tiling(plan, problem, head, is_decode)
    if plan.device.is_hopper and _suits_tma(problem, tiling):
        _plan_hopper(plan, problem, head, tiling)
    else:
        _plan_ampere(plan, problem, head, is_decode)


def _with_contiguous_keys(plan: Plan, mask: View) -> View:
    """Returns a mask or a bias with a stride of 1 along the keys, which the tensor-core kernels need."""
    if mask.strides[3] == 1 or mask.shape[3] <= 1:
        return mask
    return plan.contiguous_copy(mask.unbroadcast(3)).broadcast(mask.shape)


def _hopper_tiling(plan: Plan, problem: Problem, head: int, is_decode: bool) -> _HopperTiling:
    prefill, decode = _TILINGS[head]
    if not is_decode:
        return _SMALL_HEADS if head <= 64 and _fills_four_warpgroups(problem) else prefill
    # After another kernel, blocks start as SMs become free, and two half-size blocks would share the first SMs.
    takes_whole_sm = head <= 128 and plan.is_behind_kernel
    return replace(decode, keys=128, stages=6 if head <= 64 else 3) if takes_whole_sm else decode


def _fills_four_warpgroups(problem: Problem) -> bool:
    """Whether to use four consumers, which need 256 rows a tile and have too few registers for any option."""
    rows = problem.q.shape[1] * problem.group
    is_simple = problem.spec.layout == "dense" and not problem.is_prescaled and not problem.spec.window
    return is_simple and rows > 0.85 * 256 * ceil_div(rows, 256) and math.prod(problem.q.shape[:3]) >= 256 * 100


def _box(problem: Problem, tiling: _HopperTiling) -> int:
    return math.gcd(problem.k.shape[1], tiling.keys) if problem.spec.layout == "paged" else tiling.keys


def _suits_tma(problem: Problem, tiling: _HopperTiling) -> bool:
    """Whether TMA can load the keys, if need be from a padded copy. A page pool is too large to copy."""
    can_load = problem.spec.layout != "paged" or all(map(TensorMap.can_address, (problem.k, problem.v)))
    return can_load and _box(problem, tiling) >= _MIN_BOX and not problem.spec.rope_theta


def _plan_hopper(plan: Plan, problem: Problem, head: int, tiling: _HopperTiling) -> None:
    q, k, v = (addressable(plan, view) for view in (problem.q, problem.k, problem.v))
    problem, box = replace(problem, q=q, k=k, v=v), _box(problem, tiling)
    blocks, tiles = schedule(plan, problem, 64 * tiling.consumers, tiling.keys, head, plan.device.multiprocessors)
    q_map, kv = TensorMap(q, (1, tiles.tokens, tiles.heads, 64)), [TensorMap(view, (1, box, 1, 64)) for view in (k, v)]
    sizes = (head, tiling.keys, tiling.stages, tiling.q_stages, tiling.consumers)
    plan.launch(
        f"{problem.kernel.name}_d{head}",
        "kernels/attention/attention_sm90.cuh",
        problem.kernel.source,
        instance("HopperAttention", "Spec", *sizes, problem.is_prescaled),
        blocks=blocks,
        threads=128 * (1 + tiling.consumers),
        shared_bytes=tiling.shared_bytes(head),
        params=HopperAttentionParams(q=q_map, kv=kv, problem=problem.params(), schedule=tiles, box=box),
        is_tuned=True,
    )


def _ampere_tiling(problem: Problem, head: int, is_decode: bool) -> tuple[int, int, int]:
    """Returns the keys per block, the rows per tile and the thread blocks per SM: the most that fit the registers."""
    has_options = problem.is_prescaled or "parents" in problem.extras or problem.spec.window or problem.spec.rope_theta
    if head > 128:
        return 32, 64, 2
    if has_options:
        return 64, 64, 2
    if is_decode:
        return 32, 64, 3
    if head > 64:
        return 32 if problem.spec.layout == "paged" else 48, 128, 2
    return 128 if problem.spec.layout == "dense" else 64, 128, 2


def _plan_ampere(plan: Plan, problem: Problem, head: int, is_decode: bool) -> None:
    keys, rows, resident = _ampere_tiling(problem, head, is_decode)
    is_aligned = all(view.has_aligned_rows() and view.shape[3] % 8 == 0 for view in (problem.q, problem.k, problem.v))
    blocks, tiles = schedule(plan, problem, rows, keys, head, resident * plan.device.multiprocessors)
    plan.launch(
        f"{problem.kernel.name}_mma_d{head}",
        "kernels/attention/attention_sm80.cuh",
        problem.kernel.source,
        instance("AmpereAttention", "Spec", head, keys, rows // 64, resident, problem.is_prescaled, is_aligned),
        blocks=blocks,
        threads=128,
        shared_bytes=128 * ceil_div(head, 64) * (rows + 2 * keys) + 2 * head + 192,
        params=AmpereAttentionParams(problem=problem.params(), schedule=tiles),
        is_tuned=is_aligned,
    )


ATTENTION = Family(AttentionSpec, attention_source, plan_attention)
