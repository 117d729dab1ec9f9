"""Writes the region of a kernel.rows as a C++ `Body`, and plans its launch: see resident_rows.cuh."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.places import place_comment
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.cuda.codegen import BodyWriter, instance, struct
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.scan.tiles import untransposed
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import DomainSpec, FoldOp, RowOp, RowsOp, RowsSpec, SortedOp
from opfuse.dialects.values import element

_LEAST_THREADS, _MOST_THREADS = 128, 512
_BUSY_THREADS = 512  # on each multiprocessor, before a thread takes more points
_MOST_POINTS, _SHORT_POINTS = 16, 8  # of a thread: in one row, and in several
_SECTOR_LANES = 4  # that share a row, at least, so that they fill sectors


class ResidentRowsParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[Divisor], "Divisor[AXES]"]
    rows: int
    length: int


def _step(ops: Sequence[FoldOp | RowOp]) -> str:
    op, indexed = ops[0], any(isinstance(each, RowOp) and each.gives_index for each in ops)
    if isinstance(op, FoldOp):
        return instance("Folding", f"fold::{op.option('kind').title()}", element(op.x).compute)
    if isinstance(op, SortedOp):
        return instance("Sorting", element(op.x), op.descending is not None, indexed)
    fold = f"fold::{op.value_kind.title()}"
    return instance("Running", fold, element(op.x).compute, bool(op.option("exclusive")), indexed)


def rows_source(op: RowsOp) -> str:
    steps = op.steps()
    writer = BodyWriter(op.body, op.body.arguments, range(len(op.results)))
    writer.given = [each.result for step in steps for each in step]
    for number, step in enumerate(steps):
        for each in step:
            is_index = isinstance(each, RowOp) and each.gives_index
            writer.names[each.result] = (
                f"i64(get<{number}>(known).position)" if is_index else f"get<{number}>(known).value"
            )

    def function(head: str, lines: Sequence[str]) -> list[str]:
        head = f"template <class Point, class Known> static DEV {head}Point& at, const Known& known) {{"
        return [head, *(f"  {line}" for line in lines), "}"]

    members = [*writer.types(), f"using Steps = {instance('Types', *map(_step, steps))};"]
    for number, (first, *_) in enumerate(steps):
        lines = [*writer.statements([first.x]), f"return {writer.names[first.x]};{place_comment(first)}"]
        members += function(f"{element(first.x).compute} term(Constant<{number}>, ", lines)
    for name, is_per_row in (("write_row", True), ("write_point", False)):
        stored = {number: x for number, x in enumerate(op.body.yielded) if op.is_per_row(number) == is_per_row}
        writes = [f"write<{number}>(at, {writer.names[x]});" for number, x in stored.items()]
        members += function(f"void {name}(", writer.statements(list(stored.values())) + writes)
    return struct("Body", op, members)


def plan_resident_rows(plan: Plan, kernel: Kernel[RowsSpec]) -> None:
    domain, _ = untransposed(plan, Domain.of(kernel)).as_rows([kernel.spec.axis])
    plan_resident(plan, kernel, "Body", domain, kernel.spec.is_wide, kernel.spec.sorts)


def plan_resident(
    plan: Plan, kernel: Kernel[DomainSpec], body: str, domain: Domain, is_wide: bool, sorts: bool = False
) -> None:
    """The rows lie along the domain's last axis."""
    rows, length = math.prod(domain.shape[:-1]), domain.shape[-1]
    share = power_of_two(ceil_div(rows * length, _BUSY_THREADS * plan.device.multiprocessors))  # points of a thread
    most = min(share, _MOST_POINTS // (1 + is_wide))
    width = math.gcd(domain.max_vector_width(), length, max(most, power_of_two(ceil_div(length, _MOST_THREADS))))
    if sorts:
        width = max(width, ceil_div(length, 32))
        lanes = power_of_two(ceil_div(length, width))
    else:
        least = min(power_of_two(length // width), _SECTOR_LANES)
        lanes = min(max(power_of_two(ceil_div(length, max(most, width))), least), _MOST_THREADS)
    vectors, threads = ceil_div(length, lanes * width), max(lanes, _LEAST_THREADS)
    depth = max(min(most, _SHORT_POINTS) // (vectors * width), 1) if lanes <= 32 else 1
    layout = (len(domain.shape), domain.rank, domain.access_modes(width), domain.index_type)
    plan.launch(
        kernel.name,
        "kernels/scan/resident_rows.cuh",
        kernel.source,
        instance("ResidentRows", body, *layout, threads, lanes, vectors, depth),
        blocks=ceil_div(rows, threads // lanes * depth),
        threads=threads,
        params=ResidentRowsParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=[Divisor.of(size) for size in domain.shape],
            rows=rows,
            length=length,
        ),
    )


ROWS = Family(RowsSpec, rows_source, plan_resident_rows)
