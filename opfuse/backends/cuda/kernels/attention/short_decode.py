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
_WARPS_AND_REGISTERS = (8, 48), (6, 48), (4, 160)  # those that a thread can spare for its queries and its result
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
    if problem.skips_blocks and spec.mask_inputs is None:  # skipping by a bias takes the scheduler's search of each row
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
    """Returns None if this kernel cannot run the problem, or is likely to be slower than the general ones."""
    if not plan.device.is_hopper or not _suits(problem):
        return None
    features, values = (ceil_div(view.shape[3], 16) * 16 for view in (problem.q, problem.v))
    rows = 8 if max(problem.mean_queries, 1) * problem.group <= 8 else _MAX_ROWS
    clusters, chunks = problem.sequences * problem.k.shape[2], ceil_div(problem.max_keys, _CHUNK_KEYS)
    room = power_of_two(plan.device.multiprocessors // clusters + 1) // 2
    useful = min(power_of_two(ceil_div(problem.max_keys, _KEYS_WORTH_A_BLOCK)), room)
    most_splits = min(_MAX_SPLITS, plan.device.max_cluster)

    # The most warps that have the registers, and two stages each unless they have just one chunk.
    registers, stage_bytes = rows * (features + 2 * values) // 64, 2 * _CHUNK_KEYS * (features + values + 16)
    for warps in (each for each, most in _WARPS_AND_REGISTERS if registers <= most):
        splits = max(min(useful, most_splits), power_of_two(ceil_div(chunks, warps * _MAX_CHUNKS_PER_WARP)))
        own_chunks, received = ceil_div(chunks, warps * splits), 16 * (splits + (splits > 1) * rows * values // 2 + 1)
        budget = (plan.device.shared_bytes - 1024) // 2 - received
        stages = min(budget // (warps * stage_bytes), own_chunks, _MAX_STAGES)
        shared_bytes = warps * max(stages * stage_bytes, 4 * rows * (values + 6))
        if stages >= (1 if warps == 4 else min(own_chunks, 2)) and shared_bytes <= budget:
            is_chosen = splits <= most_splits and _is_faster(plan, problem, clusters * splits)
            return Tiling(rows, warps, stages, splits, shared_bytes + received) if is_chosen else None
    return None


def _is_faster(plan: Plan, problem: Problem, blocks: int) -> bool:
    """Compares estimates, in nanoseconds on an H200, for sequences as long as the cache or the page table allows.

    The general kernels stream faster, and from every multiprocessor. But they take longer to start and to merge, and
    in the middle of a call they keep the next kernel from loading its weights.
    """
    features = problem.k.shape[3] + problem.v.shape[3]
    moved = 2 * problem.sequences * problem.k.shape[2] * problem.max_keys * features
    streaming = moved / min(2700, blocks * (55 if features <= 128 else 35))
    waves = ceil_div(blocks, 2 * plan.device.multiprocessors)
    general = (5500 if problem.spec.layout == "paged" else 3000) + 4000 * plan.is_behind_kernel + moved / 4200
    return 3000 * waves + streaming < general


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
