"""Launches of the two tensor-core GEMM kernels, for a chosen tiling."""

from collections.abc import Sequence

from opfuse.cuda.gemm_problem import Problem
from opfuse.cuda.gemm_tiles import Sizes, Tiling
from opfuse.cuda.plan import Plan, TensorMap, Word, instance
from opfuse.cuda.views import View
from opfuse.support.elements import F32, Kind

SHARED_LIMIT = 232_448
_MAX_ROW_INPUTS = 4
_MAX_STAGES = 8


def _global_access(view: View) -> str:
    return "PAIRS" if view.shape[3] % 2 == 0 and view.has_aligned_rows(2 * view.element.size) else "SINGLY"


def _accesses(problem: Problem, tiling: Tiling) -> tuple[list[str], list[str]]:
    """How the epilogue reaches each input and output; see Access in gemm.cuh."""
    columns = tiling.n // len(problem.b)
    can_stage = tiling.m % 64 == 0 and (columns % 64 == 0 or (columns > 64 and problem.domain[3] % 2 == 0))

    def tile_or_global(view: View, so_far: list[str]) -> str:
        stages = can_stage and "TILE" not in so_far and view.element.is_half
        return "TILE" if stages and TensorMap.can_address(view.unbroadcast(2)) else _global_access(view)

    inputs: list[str] = []
    for view in problem.inputs:
        is_narrow_float = view.element.kind is Kind.FLOAT and view.element.size <= 4
        if view.strides[3] == 0:
            inputs.append("COLUMN")
        elif view.strides[2] == 0 and is_narrow_float and inputs.count("ROW") < _MAX_ROW_INPUTS:
            inputs.append("ROW")
        else:
            inputs.append(tile_or_global(view, inputs))
    outputs: list[str] = []
    for view in problem.outputs:
        outputs.append(tile_or_global(view, outputs))
    return inputs, outputs


def launch_hopper(plan: Plan, problem: Problem, tiling: Tiling, sizes: Sizes) -> None:
    slab_k, is_tf32 = 128 // problem.a.element.size, problem.a.element is F32

    def factor_map(view: View, is_k_major: bool, rows: int) -> TensorMap:
        stored = (view if is_k_major else view.transposed()).unbroadcast(2)
        return TensorMap(stored, (1, 1, rows, slab_k) if is_k_major else (1, 1, slab_k, 64), is_tf32)

    def tile_map(views: Sequence[View], accesses: list[str], rows: int) -> TensorMap | None:
        return TensorMap(views[accesses.index("TILE")].unbroadcast(2), (1, 1, rows, 64)) if "TILE" in accesses else None

    inputs, outputs = _accesses(problem, tiling)
    besides_stages = 256 + tiling.consumers * max(inputs.count("ROW"), 1) * tiling.n // sizes.products * 4
    stages = min((SHARED_LIMIT - besides_stages) // tiling.stage_bytes, _MAX_STAGES)
    tiles = instance("Tiling", tiling.m, tiling.n, tiling.k_slabs, stages, tiling.cluster)
    accesses = (instance("Accesses", *each) for each in (inputs, outputs))
    most_blocks = plan.machine.multiprocessors // tiling.cluster * tiling.cluster
    plan.launch(
        f"{problem.name}_{tiling}",
        "gemm_sm90.cuh",
        problem.source,
        instance("HopperGemm", "Body", tiles, sizes.a_is_k_major, sizes.b_is_k_major, *accesses),
        blocks=min(tiling.tiles(sizes), most_blocks),
        threads=128 * (1 + tiling.consumers),
        cluster=tiling.cluster,
        shared_bytes=stages * tiling.stage_bytes + besides_stages,
        maps=[
            factor_map(problem.a, sizes.a_is_k_major, min(tiling.m, sizes.m)),
            *(
                factor_map(view, sizes.b_is_k_major, tiling.n // max(tiling.cluster, sizes.products))
                for view in problem.b
            ),
            tile_map(problem.inputs, inputs, tiling.m),
            tile_map(problem.outputs, outputs, 16),
        ],
        words=_words(problem, tiling, sizes),
        is_tuned=True,
    )


def launch_ampere(plan: Plan, problem: Problem, tiling: Tiling, sizes: Sizes) -> None:
    accesses = (instance("Accesses", *map(_global_access, views)) for views in (problem.inputs, problem.outputs))
    plan.launch(
        f"{problem.name}_mma",
        "gemm_sm80.cuh",
        problem.source,
        instance("AmpereGemm", "Body", sizes.a_is_k_major, sizes.b_is_k_major, *accesses),
        blocks=tiling.tiles(sizes),
        threads=128,
        shared_bytes=3 * tiling.stage_bytes,
        words=_words(problem, tiling, sizes),
        is_tuned=True,
    )


def _words(problem: Problem, tiling: Tiling, sizes: Sizes) -> list[Word]:
    k_per_split = tiling.stages_of_k(sizes) * tiling.k_slabs * 128 // problem.a.element.size
    return problem.words(tiling.splits, k_per_split)
