"""Decides which problems the kernel in short_decode.cuh takes, and adds its launch."""

from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention.operands import has_whole_chunks
from opfuse.backends.cuda.kernels.attention.problem import AttentionProblem, Problem
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import BF16, F16

_CHUNK_KEYS, _MAX_CHUNKS_PER_WARP = 16, 32
_MAX_ROWS, _MAX_FEATURES, _MAX_STAGES = 16, 256, 3
_MAX_BLOCK_BYTES = 640 << 10  # of keys and values. With more, the other kernels gain more by sharing them out evenly
_KEYS_WORTH_A_BLOCK = 256
_MAX_SPLITS = 8  # larger clusters wait too long for room


class ShortDecodeParams(Struct):
    problem: Annotated[AttentionProblem, "AttentionProblem<Spec>"]
    is_settled: bool  # whether the lengths, the pages and the mask's inputs may be read before the previous kernel ends
    lets_next_start: bool


@dataclass(frozen=True)
class Tiling:
    rows: int
    warps: int
    stages: int
    splits: int
    shared_bytes: int


def _suits(problem: Problem) -> bool:
    """Whether the kernel has the problem's options, and each sequence is likely to be one tile."""
    spec, operands = problem.spec, (problem.q, problem.k, problem.v)
    if spec.rope_theta or spec.fill is not None or "parents" in problem.extras or spec.layout == "packed":
        return False
    is_even = spec.layout == "dense" or problem.sequences == 1 or problem.mean_queries <= 1
    has_whole_pages = spec.layout == "dense" or problem.k.shape[1] % _CHUNK_KEYS == 0
    has_sizes = (
        max(problem.q.shape[3], problem.v.shape[3]) <= _MAX_FEATURES and problem.sequences * problem.max_keys > 0
    )
    is_loadable = all(map(has_whole_chunks, operands)) and problem.out.has_aligned_rows(4)
    is_short = max(problem.mean_queries, 1) * problem.group <= _MAX_ROWS
    return problem.q.element in (F16, BF16) and is_even and has_whole_pages and has_sizes and is_loadable and is_short


def choose_tiling(plan: Plan, problem: Problem) -> Tiling | None:
    """Returns None unless the blocks fit the GPU at once, and the longest possible sequence is little work for each."""
    if not plan.device.is_hopper or not _suits(problem):
        return None
    features, values = (ceil_div(view.shape[3], 16) * 16 for view in (problem.q, problem.v))
    rows = 8 if max(problem.mean_queries, 1) * problem.group <= 8 else _MAX_ROWS
    budget, stage_bytes = (plan.device.shared_bytes - 1024) // 2, 2 * _CHUNK_KEYS * (features + values + 16)
    registers = rows * (features + 2 * values) // 64
    warps = 8 if registers <= 48 and features + values <= 256 else 4
    clusters, chunks = problem.sequences * problem.k.shape[2], ceil_div(problem.max_keys, _CHUNK_KEYS)
    key_bytes, room = 2 * (features + values), plan.device.multiprocessors // clusters

    useful = min(
        power_of_two(ceil_div(problem.max_keys, _KEYS_WORTH_A_BLOCK)), power_of_two(room + 1) // 2, _MAX_SPLITS
    )
    needed = max(
        ceil_div(chunks, warps * _MAX_CHUNKS_PER_WARP), ceil_div(problem.max_keys * key_bytes, _MAX_BLOCK_BYTES)
    )
    splits = max(min(useful, plan.device.max_cluster), power_of_two(needed))
    if splits > plan.device.max_cluster or splits * clusters > 2 * plan.device.multiprocessors or registers > 160:
        return None
    received = 16 * (splits + (splits > 1) * rows * values // 2) + 16
    stages = min((budget - received) // (warps * stage_bytes), ceil_div(chunks, warps * splits), _MAX_STAGES)
    shared_bytes = warps * max(stages * stage_bytes, 4 * rows * (values + 6)) + received
    return Tiling(rows, warps, stages, splits, shared_bytes) if stages and shared_bytes <= budget else None


def launch(plan: Plan, problem: Problem, tiling: Tiling) -> None:
    sizes = problem.q.shape[3], problem.v.shape[3], problem.group
    surveyed = (x for x in problem.kernel.inputs[3:] if isinstance(x, View))
    plan.launch(
        f"{problem.kernel.name}_short_d{sizes[0]}",
        "kernels/attention/short_decode.cuh",
        problem.kernel.source,
        instance("ShortDecode", "Spec", *sizes, tiling.rows, tiling.warps, tiling.stages, tiling.splits),
        blocks=problem.sequences * problem.k.shape[2] * tiling.splits,
        threads=32 * tiling.warps,
        cluster=tiling.splits,
        shared_bytes=tiling.shared_bytes,
        params=ShortDecodeParams(
            problem=problem.params(),
            is_settled=all(map(plan.is_settled, surveyed)),
            lets_next_start=plan.is_behind_kernel,
        ),
        is_tuned=True,
    )
