"""Plans a kernel.scan that sorts its rows: see sort_rows.cuh."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import ScanSpec
from opfuse.support.elements import Kind

_THREADS = 256
_BUSY_THREADS = 512  # on each multiprocessor, before a thread takes more points
_SHORT_POINTS = 8  # of a thread, if its rows are shorter


class SortRowsParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]  # of the operands, whose axes are merged across the rows too
    divisors: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the same
    points: int
    inner: int  # the step from one point of a row to the next
    rows: int  # in a tile
    columns: Divisor  # rows side by side in a tile
    strips: Divisor  # in a matrix


def _most_items(spec: ScanSpec) -> int:
    """Returns how many items a thread can hold, in its registers and in its share of shared memory."""
    is_tagged = spec.indexed or spec.accumulator.kind is Kind.FLOAT
    return 8 if is_tagged and spec.accumulator.bits == 64 else 16


def plan_sort_rows(plan: Plan, kernel: Kernel[ScanSpec], domain: Domain) -> None:
    spec, points = kernel.spec, math.prod(domain.shape)
    length, inner = domain.shape[spec.axis], math.prod(domain.shape[spec.axis + 1 :])
    share = power_of_two(ceil_div(points, _BUSY_THREADS * plan.device.multiprocessors))  # of each thread
    items = min(max(share, 2), _most_items(spec), power_of_two(length))
    lanes = power_of_two(length) // items
    rows = _THREADS // lanes * max(min(share, _SHORT_POINTS) // items, 1)

    width, strips, columns = min(domain.max_vector_width(), share), 1, inner
    if inner > rows:
        width = math.gcd(width, inner, rows)
        strips = ceil_div(inner, rows)
        rows = columns = ceil_div(inner, strips * width) * width
    else:
        aligned = width // math.gcd(width, length * inner)  # so many matrices are whole vectors
        rows = inner * (rows // inner // aligned * aligned or rows // inner)
        width = math.gcd(width, rows * length)
    blocks = ceil_div(points // length // inner * strips * columns, rows)

    if domain.keeps_axes:  # a scan's region counts the sorted axis last
        others = [axis for axis in range(len(domain.shape)) if axis != spec.axis]
        domain = replace(domain, positions=(*(others or [0]), spec.axis))
    domain = domain.merged(0, len(domain.shape))
    layout = (domain.body(), len(domain.shape), domain.rank, domain.flat_modes(width), domain.index_type)
    vectors = ceil_div(rows * length, _THREADS * width)
    plan.launch(
        kernel.name,
        "kernels/scan/sort_rows.cuh",
        kernel.source,
        instance("SortRowsInTiles", *layout, vectors, length, lanes, items, strips > 1, spec.indexed),
        blocks=blocks,
        threads=_THREADS,
        params=SortRowsParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=domain.shape,
            divisors=[Divisor.of(size) for size in domain.shape],
            points=points,
            inner=inner,
            rows=rows,
            columns=Divisor.of(columns),
            strips=Divisor.of(strips),
        ),
    )
