"""Launches of the two tensor-core GEMM kernels, for a chosen tiling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from opfuse.backends.base.plan import (
    NO_TENSOR_MAP,
    Plan,
    TensorMap,
    Word,
    aligned_like_a_tensor_map,
    ceil_div,
    instance,
)
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.support.elements import F32, Kind

_SHARED_LIMIT = 232_448
_BARRIER_BYTES = 384
_MAX_ROW_INPUTS = 4
_MAX_STAGES = 12


def _global_access(problem: Problem, operand: int) -> str:
    view, extra = problem.operands[operand], problem.extra(operand)
    is_even = not any(number % 2 for number in (view.shape[3], extra.head, extra.slot))
    return "PAIRS" if is_even and view.has_aligned_rows(2 * view.element.size) else "SINGLY"


def _spelled(problem: Problem, accesses: Sequence[str]) -> list[str]:
    return [instance("Accesses", *each) for each in (accesses[: len(problem.inputs)], accesses[len(problem.inputs) :])]


def _accesses(problem: Problem, tiling: Tiling) -> list[str]:
    """How the epilogue reaches each input and output; see Access in gemm.cuh."""
    columns = tiling.n // len(problem.b)
    has_slabs = columns % 64 == 0 or (columns > 64 and problem.domain[3] % 2 == 0)
    can_stage = tiling.m % 64 == 0 and has_slabs and not tiling.spreads(problem.partner)
    accesses: list[str] = []
    for number, view in enumerate(problem.operands):
        is_input, is_matrix = number < len(problem.inputs), problem.is_matrix(number)
        is_narrow_float = view.element.kind is Kind.FLOAT and view.element.size <= 4
        is_taken = "TILE" in accesses[0 if is_input else len(problem.inputs) :] or (is_input and problem.partner > 1)
        if is_matrix and is_input and view.strides[3] == 0:
            accesses.append("COLUMN")
        elif (
            is_matrix
            and is_input
            and view.strides[2] == 0
            and is_narrow_float
            and accesses.count("ROW") < _MAX_ROW_INPUTS
        ):
            accesses.append("ROW")
        elif (
            is_matrix
            and can_stage
            and not is_taken
            and view.element.is_half
            and TensorMap.can_address(view.unbroadcast(2))
        ):
            accesses.append("TILE")
        else:
            accesses.append(_global_access(problem, number))
    return accesses


def _words(problem: Problem, tiling: Tiling, sizes: Sizes) -> list[Word]:
    k_per_split = tiling.stages_of_k(sizes) * tiling.k_slabs * 128 // problem.a.element.size
    return problem.words(tiling.splits, k_per_split)


@dataclass(frozen=True)
class _HopperPart:
    instance: str
    shared_bytes: int
    words: list[Word]


def _hopper_part(problem: Problem, tiling: Tiling, sizes: Sizes, first_block: int, blocks: int) -> _HopperPart:
    slab_k, is_tf32, inputs = 128 // problem.a.element.size, problem.a.element is F32, len(problem.inputs)

    def factor_map(view: View, is_k_major: bool, rows: int) -> TensorMap:
        stored = (view if is_k_major else view.transposed()).unbroadcast(2)
        return TensorMap(stored, (1, 1, rows, slab_k) if is_k_major else (1, 1, slab_k, 64), is_tf32)

    def tile_map(views: Sequence[View], accesses: list[str], rows: int) -> Sequence[Word]:
        if "TILE" not in accesses:
            return NO_TENSOR_MAP
        return [TensorMap(views[accesses.index("TILE")].unbroadcast(2), (1, 1, rows, 64))]

    accesses = _accesses(problem, tiling)
    rows = tiling.consumers * max(accesses.count("ROW"), 1) * tiling.n // sizes.products * 4
    besides_stages = _BARRIER_BYTES + rows + tiling.defers * 2 * tiling.m * 128
    stages = min((_SHARED_LIMIT - besides_stages) // tiling.stage_bytes, _MAX_STAGES)
    tiles = instance("Tiling", tiling.m, tiling.n, tiling.k_slabs, stages, tiling.cluster, tiling.defers)
    boxes_of_b = max(tiling.cluster, sizes.products, 1 + tiling.spreads(problem.partner))
    is_in_place = any(read.buffer == written.buffer for read in problem.inputs for written in problem.outputs)
    words = [
        factor_map(problem.a, sizes.a_is_k_major, min(tiling.m, sizes.m)),
        *(factor_map(view, sizes.b_is_k_major, tiling.n // boxes_of_b) for view in problem.b),
        *tile_map(problem.inputs, accesses[:inputs], 16 if tiling.defers else tiling.m),
        *tile_map(problem.outputs, accesses[inputs:], 16),
        *_words(problem, tiling, sizes),
        *(first_block, blocks, int(is_in_place)),
    ]
    layouts = (sizes.a_is_k_major, sizes.b_is_k_major)
    kernel = instance("HopperGemm", problem.body, tiles, *layouts, *_spelled(problem, accesses))
    return _HopperPart(kernel, stages * tiling.stage_bytes + besides_stages, aligned_like_a_tensor_map(words))


def launch_hopper(plan: Plan, problems: Sequence[Problem], tiling: Tiling, sizes: Sizes) -> None:
    """Each problem gets blocks of its own: the fewest that finish in as few turns as all can."""
    clusters = [tiling.tiles(replace(sizes, n=problem.domain[3])) // tiling.cluster for problem in problems]
    room = max(plan.device.multiprocessors // tiling.cluster, len(problems))
    turns = next(
        turns
        for turns in count(ceil_div(sum(clusters), room))
        if sum(ceil_div(each, turns) for each in clusters) <= room
    )
    shares = [min(clusters[0], room)] if len(problems) == 1 else [ceil_div(each, turns) for each in clusters]
    parts = [
        _hopper_part(problem, tiling, sizes, sum(shares[:number]) * tiling.cluster, shares[number] * tiling.cluster)
        for number, problem in enumerate(problems)
    ]
    plan.launch(
        f"{problems[0].name}_{tiling}",
        "kernels/gemm/gemm_sm90.cuh",
        problems[0].source,
        parts[0].instance if len(parts) == 1 else instance("SideBySide", *(part.instance for part in parts)),
        blocks=sum(shares) * tiling.cluster,
        threads=128 * (1 + tiling.consumers),
        cluster=tiling.cluster,
        shared_bytes=max(part.shared_bytes for part in parts),
        words=[word for part in parts for word in part.words],
        is_tuned=True,
    )


def launch_ampere(plan: Plan, problem: Problem, tiling: Tiling, sizes: Sizes) -> None:
    accesses = _spelled(problem, [_global_access(problem, number) for number in range(len(problem.operands))])
    plan.launch(
        f"{problem.name}_mma",
        "kernels/gemm/gemm_sm80.cuh",
        problem.source,
        instance("AmpereGemm", problem.body, sizes.a_is_k_major, sizes.b_is_k_major, *accesses),
        blocks=tiling.tiles(sizes),
        threads=128,
        shared_bytes=3 * tiling.stage_bytes,
        words=_words(problem, tiling, sizes),
        is_tuned=True,
    )
