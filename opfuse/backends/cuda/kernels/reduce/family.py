"""Launches for kernel.reduce."""

import math
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, instance, power_of_two
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Struct

_MOST_ROW_THREADS = 1024
_RUNS = 4


class ReduceParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    rows: int
    runs: int  # in one row


def plan_reduce(plan: Plan, kernel: Kernel) -> None:
    domain, axes = Domain.of(kernel), kernel.settings["axes"]
    kept = [axis for axis in range(len(domain.shape)) if axis not in axes]
    domain = domain.changed(lambda view: view.permuted(kept + axes)).merged(len(kept), len(domain.shape))
    inner = len(domain.shape) - len(kept)
    domain = domain.merged(0, len(kept))
    outer = len(domain.shape) - inner
    rows, width = math.prod(domain.shape[:outer]), domain.run_width()

    is_abreast = domain.shape[outer - 1] >= 8 and domain.traffic_along(outer - 1) > domain.traffic_along(-1)
    width = 1 if is_abreast else width
    runs, crowd = domain.runs(width, outer), 1024 * plan.device.multiprocessors
    each = _RUNS if width > 1 else 2 * _RUNS
    if is_abreast:
        row_threads = min(power_of_two(ceil_div(runs, each)), power_of_two(ceil_div(crowd, rows)), 32)
    else:  # a few rows are done soonest by many threads
        each = 1 if rows * runs <= crowd // 4 and runs <= _MOST_ROW_THREADS else each
        row_threads = min(max(power_of_two(ceil_div(runs, each)), min(power_of_two(runs), 8)), _MOST_ROW_THREADS)
    each = min(each, max(ceil_div(runs, row_threads), 1))
    threads = max(32 * row_threads if is_abreast else row_threads, 128)
    if threads == 1024 and domain.inputs > 3:  # each then has only 64 registers
        each = min(each, 2)
    layout = (outer, len(domain.shape), domain.rank, domain.index_type, domain.reaches(width))
    plan.launch(
        kernel.name,
        "kernels/reduce/reduce.cuh",
        kernel.source,
        instance("Reduce", "Body", *layout, row_threads, each, runs <= row_threads * each, is_abreast),
        blocks=ceil_div(rows * row_threads, threads),
        threads=threads,
        params=ReduceParams(domain=domain.params(width), rows=rows, runs=runs),
    )
