"""Joins a scheduler, a main loop and an epilogue into the launch of a tensor-core GEMM."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated

from opfuse.backends.base.plan import Plan
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import epilogue, mainloop, scheduler
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.params import Struct

_HOPPER_SHARED_BYTES = 232_448
_BARRIER_BYTES = 384  # room for every component's barriers, and for padding
_MakeMainloop = Callable[[Problem, Tiling, Sizes, int], Component]


class KernelParams(Struct):
    mainloop: Annotated[Struct, "typename Mainloop::Params"]
    epilogue: Annotated[Struct, "typename Epilogue::Params"]
    scheduler: Annotated[Struct, "typename Scheduler::Params"]


class HorizontalFusionParams(Struct):
    first: Annotated[Struct, "typename First::Params"]
    rest: Annotated[Struct, "typename Others::Params"]


def _kernel(template: str, tiles: Component, loop: Component, store: Component) -> Component:
    return Component(
        instance(template, tiles.instance, loop.instance, store.instance),
        KernelParams(mainloop=loop.params, epilogue=store.params, scheduler=tiles.params),
        tiles.shared_bytes + loop.shared_bytes + store.shared_bytes + _BARRIER_BYTES,
        tiles.source + loop.source + store.source,
        loop.header,
    )


def launch_hopper(
    plan: Plan, problems: Sequence[Problem], tiling: Tiling, sizes: Sizes, loop: _MakeMainloop = mainloop.hopper
) -> None:
    """Adds one launch for all the problems. The main loop gets the shared memory that the rest leave."""
    if tiling.swaps:
        problems, sizes = [problem.swapped() for problem in problems], sizes.swapped()
    if tiling.in_cluster:
        schedulers = scheduler.cluster_split(problems, tiling, sizes)
    else:
        schedulers = scheduler.persistent(problems, tiling, sizes, plan.device.multiprocessors)
    kernels = []
    for problem, tiles in zip(problems, schedulers, strict=True):
        store = epilogue.hopper(problem, tiling, tiles.is_ragged)
        room = _HOPPER_SHARED_BYTES - _BARRIER_BYTES - tiles.shared_bytes - store.shared_bytes
        kernels.append(_kernel("HopperGemm", tiles, loop(problem, tiling, sizes, room), store))
    instances, params = [each.instance for each in kernels], [each.params for each in kernels]
    plan.launch(
        f"{problems[0].name}_{tiling}",
        kernels[0].header or "kernels/gemm/gemm_sm90.cuh",
        problems[0].source + kernels[0].source,
        instances[0] if len(kernels) == 1 else instance("HorizontalFusion", *instances),
        blocks=sum(each.blocks for each in schedulers),
        threads=128 * (1 + tiling.consumers),
        cluster=tiling.cluster,
        shared_bytes=max(each.shared_bytes for each in kernels),
        params=reduce(lambda rest, first: HorizontalFusionParams(first=first, rest=rest), reversed(params)),
        is_tuned=True,
    )


def launch_ampere(plan: Plan, problem: Problem, tiling: Tiling, sizes: Sizes) -> None:
    tiles = scheduler.single_tile(problem, tiling, sizes)
    kernel = _kernel("AmpereGemm", tiles, mainloop.ampere(problem, tiling, sizes), epilogue.ampere(problem))
    plan.launch(
        f"{problem.name}_mma",
        "kernels/gemm/gemm_sm80.cuh",
        problem.source + kernel.source,
        kernel.instance,
        blocks=tiles.blocks,
        threads=128,
        shared_bytes=kernel.shared_bytes,
        params=kernel.params,
        is_tuned=True,
    )
