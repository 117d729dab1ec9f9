"""Plans the launch of kernel.reduce."""

import math
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import body_source, instance
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel import ReduceSpec

_MAX_ROW_THREADS = 1024
_VECTORS_PER_THREAD = 4


class ReduceParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    rows: int
    vectors: int  # in one row


def plan_reduce(plan: Plan, kernel: Kernel[ReduceSpec]) -> None:
    domain, axes = Domain.of(kernel), list(kernel.spec.axes)
    kept = [axis for axis in range(len(domain.shape)) if axis not in axes]
    domain = domain.changed(lambda view: view.permuted(kept + axes)).merged(len(kept), len(domain.shape))
    inner = len(domain.shape) - len(kept)
    domain = domain.merged(0, len(kept))
    outer = len(domain.shape) - inner
    rows, width = math.prod(domain.shape[:outer]), domain.vector_width()

    is_column_major = domain.shape[outer - 1] >= 8 and domain.traffic_along(outer - 1) > domain.traffic_along(-1)
    width = 1 if is_column_major else width
    vectors, gpu_threads = domain.vectors(width, outer), 1024 * plan.device.multiprocessors
    per_thread = _VECTORS_PER_THREAD if width > 1 else 2 * _VECTORS_PER_THREAD
    if is_column_major:
        row_threads = min(power_of_two(ceil_div(vectors, per_thread)), power_of_two(ceil_div(gpu_threads, rows)), 32)
    else:  # with few rows, many threads for each row give the lowest latency
        per_thread = 1 if rows * vectors <= gpu_threads // 4 and vectors <= _MAX_ROW_THREADS else per_thread
        row_threads = min(power_of_two(max(ceil_div(vectors, per_thread), min(vectors, 8))), _MAX_ROW_THREADS)
    per_thread = min(per_thread, max(ceil_div(vectors, row_threads), 1))
    threads = max(32 * row_threads if is_column_major else row_threads, 128)
    if threads == 1024 and domain.inputs > 3:  # a thread then has only 64 registers
        per_thread = min(per_thread, 2)
    is_in_registers = vectors <= row_threads * per_thread
    layout = (outer, len(domain.shape), domain.rank, domain.index_type, domain.access_modes(width))
    plan.launch(
        kernel.name,
        "kernels/reduce/reduce.cuh",
        kernel.source,
        instance("Reduce", "Body", *layout, row_threads, per_thread, is_in_registers, is_column_major),
        blocks=ceil_div(rows * row_threads, threads),
        threads=threads,
        params=ReduceParams(domain=domain.params(width), rows=rows, vectors=vectors),
    )


REDUCE = Family(ReduceSpec, body_source, plan_reduce)
