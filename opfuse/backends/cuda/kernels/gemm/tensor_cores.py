"""Joins a scheduler, a main loop and an epilogue into the launch of a tensor-core GEMM."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from typing import Annotated

from opfuse.backends.base.plan import Plan
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import configs, epilogue, mainloop, scheduler
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import F32

_HOPPER_SHARED_BYTES = 232_448
_BARRIER_BYTES = 384  # room for every component's barriers, and for padding
_CACHE_LINE_BYTES = 128
MakeMainloop = Callable[[Problem, Tiling, Sizes, int], Component]


class KernelParams(Struct):
    mainloop: Annotated[Struct, "typename Mainloop::Params"]
    epilogue: Annotated[Struct, "typename Epilogue::Params"]
    scheduler: Annotated[Struct, "typename Scheduler::Params"]


class HorizontalFusionParams(Struct):
    first: Annotated[Struct, "typename First::Params"]
    rest: Annotated[Struct, "typename Others::Params"]


def sizes_of(plan: Plan, problem: Problem, a_is_k_major: bool, b_is_k_major: bool) -> Sizes:
    """Returns what the choice of the problem's tiling depends on."""
    outer, inner, m, n = problem.domain
    a, b = problem.a, problem.b
    transposes_a = a.element is F32 and not a_is_k_major
    return Sizes(
        *(outer * inner, m, n, a.element.bytes_for(problem.k), len(b), a_is_k_major, b_is_k_major),
        straddles_lines=any(view.element.bytes_for(max(view.strides[2:])) % _CACHE_LINE_BYTES for view in (a, *b)),
        mixings=(problem.mixing,) if problem.mixing else (),
        may_defer=plan.device.is_hopper and epilogue.may_defer(problem),
        may_swap=plan.device.is_hopper and epilogue.may_swap(problem) and not (transposes_a or problem.unmerged_a),
        direct_operands=epilogue.direct_operands(problem),
        scatters=bool(problem.scattered),
        transposes_a=transposes_a,
    )


def joint_sizes(plan: Plan, each: Sequence[Sizes]) -> Sizes | None:
    """Returns the sizes of several GEMMs as if they were one, or None if they cannot share a launch."""
    shared = attrgetter("batch", "m", "k_bytes", "products", "a_is_k_major", "b_is_k_major")
    alike = len(set(map(shared, each))) == 1
    joint = replace(
        each[0],
        n=sum(sizes.n for sizes in each),
        mixings=tuple(dict.fromkeys(mixing for sizes in each for mixing in sizes.mixings)),
        parts=tuple(sizes.n for sizes in each),
        may_defer=all(sizes.may_defer for sizes in each),
        may_swap=False,
        direct_operands=max(sizes.direct_operands for sizes in each),
        scatters=any(sizes.scatters for sizes in each),
    )
    return joint if alike and (not plan.device.is_hopper or configs.has_tiling(joint)) else None


def _kernel(template: str, tiles: Component, loop: Component, store: Component) -> Component:
    return Component(
        instance(template, tiles.instance, loop.instance, store.instance),
        KernelParams(mainloop=loop.params, epilogue=store.params, scheduler=tiles.params),
        tiles.shared_bytes + loop.shared_bytes + store.shared_bytes + _BARRIER_BYTES,
        tiles.source + loop.source + store.source,
        loop.header,
    )


def _source_of(problems: Sequence[Problem]) -> str:
    """Returns the C++ of the op's epilogues. A problem that only stores its sums has none."""
    return next((problem.source for problem in problems if problem.source), "")


def side_by_side(kernels: Sequence[Component]) -> Component:
    """Returns the kernel that runs each of these on its own range of blocks. The first one's source serves all."""
    instances, params = [each.instance for each in kernels], [each.params for each in kernels]
    return replace(
        kernels[0],
        instance=instances[0] if len(kernels) == 1 else instance("HorizontalFusion", *instances),
        params=reduce(lambda rest, first: HorizontalFusionParams(first=first, rest=rest), reversed(params)),
        shared_bytes=max(each.shared_bytes for each in kernels),
    )


def launch_hopper(
    plan: Plan, problems: Sequence[Problem], tiling: Tiling, sizes: Sizes, loops: Sequence[MakeMainloop] = ()
) -> None:
    """Adds one launch for all the problems."""
    if tiling.swaps:
        problems, sizes = [problem.swapped() for problem in problems], sizes.swapped()
    if tiling.in_cluster:
        schedulers = scheduler.cluster_split(problems, tiling, sizes)
    else:
        schedulers = scheduler.persistent(problems, tiling, sizes, plan.device.multiprocessors)
    launch_scheduled(plan, problems, tiling, sizes, schedulers, loops)


def launch_scheduled(
    plan: Plan,
    problems: Sequence[Problem],
    tiling: Tiling,
    sizes: Sizes,
    schedulers: Sequence[scheduler.Scheduler],
    loops: Sequence[MakeMainloop],
) -> None:
    """The same, with these schedulers. Each problem's main loop gets the shared memory that the rest leave."""
    kernels = []
    for problem, tiles, loop in zip(problems, schedulers, loops or [mainloop.hopper] * len(problems), strict=True):
        store = epilogue.hopper(problem, tiling, sizes, tiles.is_ragged)
        room = _HOPPER_SHARED_BYTES - _BARRIER_BYTES - tiles.shared_bytes - store.shared_bytes
        kernels.append(_kernel("HopperGemm", tiles, loop(problem, tiling, sizes, room), store))
    fused = side_by_side(kernels)
    plan.launch(
        f"{problems[0].name}_{tiling}",
        fused.header or "kernels/gemm/gemm_sm90.cuh",
        _source_of(problems) + fused.source,
        fused.instance,
        blocks=sum(each.blocks for each in schedulers),
        threads=128 * (1 + tiling.consumers + tiling.decoders),
        cluster=tiling.cluster,
        shared_bytes=fused.shared_bytes,
        params=fused.params,
        is_tuned=True,
    )


def launch_ampere(
    plan: Plan, problems: Sequence[Problem], tiling: Tiling, sizes: Sizes, given: scheduler.Scheduler | None = None
) -> None:
    """Adds one launch for all the problems. A lone one may be `given` its scheduler."""
    kernels, blocks = [], 0
    for problem in problems:
        own = sizes.of_part(problem.domain[3])
        tiles = given or scheduler.single_tile(problem, tiling, own, blocks)
        kernels.append(_kernel("AmpereGemm", tiles, mainloop.ampere(problem, tiling, own), epilogue.ampere(problem)))
        blocks += tiles.blocks
    fused = side_by_side(kernels)
    plan.launch(
        f"{problems[0].name}_mma",
        tiles.header or "kernels/gemm/gemm_sm80.cuh",
        _source_of(problems) + fused.source,
        fused.instance,
        blocks=blocks,
        threads=128,
        shared_bytes=fused.shared_bytes,
        params=fused.params,
        is_tuned=True,
    )
