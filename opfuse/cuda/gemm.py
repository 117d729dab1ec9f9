"""Launches for kernel.gemm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opfuse.cuda import gemm_tiles
from opfuse.cuda.gemm_tiles import SHARED_LIMIT, Sizes, Tiling
from opfuse.cuda.maps import addressable, contiguous_copy
from opfuse.cuda.plan import Kernel, Plan, TensorMap, Word, ceil_div, instance, operands_words
from opfuse.cuda.views import View, merge_axes
from opfuse.support.elements import F32, I8, I32, Kind

_MAX_ROW_INPUTS = 4
_MAX_STAGES = 8
_PLAIN_SIDE, _PLAIN_THREADS = 64, 256


@dataclass(frozen=True)
class _Problem:
    """A GemmProblem of gemm.cuh. Every view has two batch axes, and then two more."""

    name: str
    source: str
    body: str  # the C++ type of the epilogue
    a: View  # [., ., m, k]
    b: Sequence[View]  # [., ., n, k]
    inputs: Sequence[View]  # [., ., m, n]
    outputs: Sequence[View]

    @property
    def domain(self) -> tuple[int, ...]:
        return (*self.a.shape[:3], self.b[0].shape[2])

    @property
    def k(self) -> int:
        return self.a.shape[3]

    def words(self, splits: int = 1, k_per_split: int | None = None) -> list[Word]:
        views = [self.a, *self.b, *self.inputs, *self.outputs]
        return [*self.domain, self.k, splits, k_per_split or self.k, *operands_words(views, 4)]


def plan_gemm(plan: Plan, kernel: Kernel) -> None:
    problem = _normalize(plan, kernel)
    plan.steps[-1].flops = 2 * math.prod(problem.domain) * problem.k * len(problem.b)
    factor, product = problem.a.element, kernel.settings["product"]
    suits_tensor_cores = (
        (factor.is_half and product != "f64")
        or (factor is I8 and product == "i32")
        or (factor is F32 and product == "f32" and plan.machine.tf32)
    )
    fits = problem.k > 0 and max(*problem.domain, problem.k) < 2**30 and math.prod(problem.domain) < 2**40
    if suits_tensor_cores and fits and plan.machine.is_hopper:
        _plan_hopper(plan, problem)
    else:
        _plan_plain(plan, problem)


def _normalize(plan: Plan, kernel: Kernel) -> _Problem:
    products = kernel.settings["products"]
    a, *rest = kernel.tensors()
    weights = rest[:products]
    results = [view.broadcast(kernel.outputs[0].shape) for view in (*rest[products:], *kernel.outputs)]
    if len(weights[0].shape) == 1:
        weights = [view.with_axis(1) for view in weights]
        results = [view.with_axis(len(view.shape)) for view in results]
    if len(a.shape) == 1:
        a, results = a.with_axis(0), [view.with_axis(len(view.shape) - 1) for view in results]
    batch = results[0].shape[:-2]
    factors = [view.broadcast((*batch, *view.shape[-2:])) for view in (a, *(b.transposed() for b in weights))]
    views = merge_axes([*factors, *results], 0, len(batch))

    if len(views[0].shape) > 4:  # broadcasts that alternate over three batch axes or more
        reads = len(views) - len(kernel.outputs)
        views[:reads] = [
            contiguous_copy(plan, view) if any(view.strides[:-2]) else view for view in views[:reads]
        ]
        views = merge_axes(views, 0, len(views[0].shape) - 2)
    views = _fold_batch_into_rows(views, products)
    a, *rest = (view.broadcast((1,) * (4 - len(view.shape)) + view.shape) for view in views)
    first_output = len(rest) - len(kernel.outputs)
    return _Problem(
        kernel.name,
        kernel.source,
        "Body",
        a,
        rest[:products],
        rest[products:first_output],
        rest[first_output:],
    )


def _fold_batch_into_rows(views: list[View], products: int) -> list[View]:
    """Where the inner batch shares its weights, taller matrices fill the tiles better."""
    a, weights, results = views[0], views[1 : 1 + products], views[1 + products :]
    inner = len(a.shape) - 3
    folded = merge_axes([a, *results], inner, inner + 2)
    if len(folded[0].shape) == len(a.shape) or any(view.strides[inner] for view in weights):
        return views
    weights = [
        replace(
            view, shape=view.shape[:inner] + view.shape[-2:], strides=view.strides[:inner] + view.strides[-2:]
        )
        for view in weights
    ]
    return [folded[0], *weights, *folded[1:]]


def _plan_plain(plan: Plan, problem: _Problem) -> None:
    outer, inner, m, n = problem.domain
    plan.launch(
        f"{problem.name}_plain",
        "gemm_plain.cuh",
        problem.source,
        instance("PlainGemm", problem.body),
        blocks=outer * inner * ceil_div(m, _PLAIN_SIDE) * ceil_div(n, _PLAIN_SIDE),
        threads=_PLAIN_THREADS,
        words=problem.words(),
    )


def _lay_out(plan: Plan, factors: Sequence[View]) -> tuple[list[View], bool]:
    """The factors in memory that TMA can read, all in one layout, and whether that is K-major.

    Tensor cores can transpose 16-bit factors only. A copy keeps the layout where it can, to read in order.
    """
    first = factors[0]
    is_k_major = (
        not first.element.is_half or first.strides[2] != 1 or TensorMap.can_address(first.unbroadcast(2))
    )
    placed = []
    for view in factors:
        stored = addressable(plan, (view if is_k_major else view.transposed()).unbroadcast(2))
        placed.append((stored if is_k_major else stored.transposed()).broadcast(view.shape))
    return placed, is_k_major


def _global_access(view: View) -> str:
    return "PAIRS" if view.shape[3] % 2 == 0 and view.has_aligned_rows(2 * view.element.size) else "SINGLY"


def _accesses(problem: _Problem, tiling: Tiling) -> tuple[list[str], list[str]]:
    """How the epilogue reaches each input and output; see Access in gemm.cuh."""
    can_stage = tiling.m % 64 == 0 and tiling.n // len(problem.b) % 64 == 0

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


def _plan_hopper(plan: Plan, problem: _Problem) -> None:
    ((a,), a_is_k_major), (b, b_is_k_major) = _lay_out(plan, [problem.a]), _lay_out(plan, problem.b)
    problem = replace(problem, a=a, b=b)
    outer, inner, m, n = problem.domain
    sizes = Sizes(outer * inner, m, n, problem.k * a.element.size, len(b), a_is_k_major, b_is_k_major)
    tiling = plan.choose(
        f"{problem.name} {a.element} {sizes}", gemm_tiles.ranked(sizes, plan.machine.multiprocessors)
    )
    if tiling.splits == 1:
        _launch_hopper(plan, problem, tiling, sizes)
        return
    sums = F32 if a.element.kind is Kind.FLOAT else I32
    partials = [plan.allocate_aligned_rows((tiling.splits * outer, inner, m, n), sums) for _ in b]
    source = f"struct Body : {instance('PartialProducts', a.element, len(b))} {{}};"
    _launch_hopper(plan, _Problem("gemm_partial", source, "Body", a, b, [], partials), tiling, sizes)
    plan.launch(
        f"{problem.name}_sum",
        "gemm_plain.cuh",
        problem.source,
        instance("SumPartials", "Body"),
        blocks=ceil_div(math.prod(problem.domain), _PLAIN_THREADS),
        threads=_PLAIN_THREADS,
        words=[*problem.words(tiling.splits), *operands_words(partials, 4)],
    )


def _launch_hopper(plan: Plan, problem: _Problem, tiling: Tiling, sizes: Sizes) -> None:
    slab_k, is_tf32 = 128 // problem.a.element.size, problem.a.element is F32

    def factor_map(view: View, is_k_major: bool, rows: int) -> TensorMap:
        stored = (view if is_k_major else view.transposed()).unbroadcast(2)
        return TensorMap(stored, (1, 1, rows, slab_k) if is_k_major else (1, 1, slab_k, 64), is_tf32)

    def tile_map(views: Sequence[View], accesses: list[str], rows: int) -> TensorMap | None:
        return (
            TensorMap(views[accesses.index("TILE")].unbroadcast(2), (1, 1, rows, 64))
            if "TILE" in accesses
            else None
        )

    inputs, outputs = _accesses(problem, tiling)
    besides_stages = (
        1024 + 256 + tiling.consumers * max(inputs.count("ROW"), 1) * tiling.n // sizes.products * 4
    )
    stages = min((SHARED_LIMIT - besides_stages) // tiling.stage_bytes, _MAX_STAGES)
    tiles = instance("Tiling", tiling.m, tiling.n, tiling.k_slabs, stages, tiling.cluster)
    accesses = (instance("Accesses", *each) for each in (inputs, outputs))
    most_blocks = plan.machine.multiprocessors // tiling.cluster * tiling.cluster
    plan.launch(
        f"{problem.name}_{tiling}",
        "gemm_sm90.cuh",
        problem.source,
        instance("HopperGemm", problem.body, tiles, sizes.a_is_k_major, sizes.b_is_k_major, *accesses),
        blocks=min(tiling.tiles(sizes), most_blocks),
        threads=128 * (1 + tiling.consumers),
        cluster=tiling.cluster,
        shared_bytes=stages * tiling.stage_bytes + besides_stages,
        maps=[
            factor_map(problem.a, sizes.a_is_k_major, tiling.m),
            *(
                factor_map(view, sizes.b_is_k_major, tiling.n // max(tiling.cluster, sizes.products))
                for view in problem.b
            ),
            tile_map(problem.inputs, inputs, tiling.m),
            tile_map(problem.outputs, outputs, 16),
        ],
        words=problem.words(tiling.splits, tiling.stages_of_k(sizes) * tiling.k_slabs * slab_k),
        is_tuned=True,
    )
