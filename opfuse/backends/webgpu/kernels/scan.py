"""Plans the dispatches of kernel.scan."""

import math
from dataclasses import replace

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.codegen import BodyWriter, combination, function, held_as, type_of, wrapped
from opfuse.backends.webgpu.dispatch import adapter_of
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.kernels.tiling import Rows, rows_of
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import ScanOp, ScanSpec
from opfuse.dialects.values import element
from opfuse.support.elements import Element

_ITEMS = 16

# Replaces the region, for the scan of the chunks' totals.
_OF_TOTALS = "\n".join(
    [
        "const EXCLUSIVE = true;",
        function("term(x: Inputs) -> Sum", ["return decode_SUM(x.x0);"]),
        function("body(x: Inputs, running: Sum) -> Outputs", ["return Outputs(encode_SUM(running));"]),
    ]
)


def scan_source(op: ScanOp) -> str:
    (running,) = op.row_ops()
    of = element(running.x)
    writer = BodyWriter(op.body, op.body.arguments, range(len(op.results)), {running.result: wrapped("running", of)})
    identity, combined = combination(running, of)
    parts = [
        f"alias Sum = {type_of(of)};",
        f"const EXCLUSIVE = {'true' if running.option('exclusive') else 'false'};",
        function("identity() -> Sum", [f"return {identity};"]),
        function("accumulate(a: Sum, b: Sum) -> Sum", [f"return {combined};"], running),
        function("term(x: Inputs) -> Sum", writer.returning(running.x)),
        function("body(x: Inputs, running: Sum) -> Outputs", writer.outputs(), op),
    ]
    return "\n".join(parts)


def plan_scan(plan: Plan, kernel: Kernel[ScanSpec]) -> None:
    axis, along = kernel.spec.axis, slice(None, None, -1 if kernel.spec.reverse else 1)
    domain = Domain.of(kernel).changed(lambda view: view.sliced(axis, along))
    _plan_rows(plan, kernel.name, kernel.source, domain, axis, held_as(kernel.spec.accumulator))


def _plan_rows(plan: Plan, name: str, source: str, domain: Domain, axis: int, of: Element) -> None:
    rows = rows_of(domain, source, [axis], _ITEMS)
    while _workgroup_scan(rows, of)[1] > adapter_of(plan).shared_bytes:
        threads = rows.tiling.threads // 2
        rows = replace(rows, tiling=replace(rows.tiling, threads=threads, lanes=min(rows.tiling.lanes, threads)))
    if not rows.tiling.should_split:
        _dispatch(plan, name, source, rows, of)
        return
    rows = replace(rows, tiling=rows.tiling.split())
    shape = (rows.tiling.rows * rows.side, rows.tiling.chunks)
    totals = plan.allocate(shape[::-1], of).transposed() if rows.tiling.across else plan.allocate(shape, of)
    _dispatch(plan, f"{name}_totals", source, rows, of, totals, is_totals=True)
    _plan_rows(plan, f"{name}_carries", f"{source}\n{_OF_TOTALS}", Domain(shape, (totals, totals), 1, (0, 1)), 1, of)
    _dispatch(plan, name, source, rows, of, totals)


def _workgroup_scan(rows: Rows, of: Element) -> tuple[dict[str, int], int]:
    """Returns the constants of the scan within a workgroup, and the memory that it takes."""
    tiling = rows.tiling
    runs, segments = rows.width if tiling.across else tiling.vectors, tiling.slots * rows.side
    total = tiling.threads * runs
    fan_in = min(power_of_two(math.isqrt(total // segments)), 32)
    arrays = {"PADDED_RUNS": total + total // 32, "ALL_BRANCHES": total // fan_in, "SEGMENTS": segments}
    shape = {"SIDE": rows.side, "RUNS": runs, "FAN_IN": fan_in, "BRANCHES": total // segments // fan_in}
    return shape | arrays, sum(max(of.size, 4) * count + 12 for count in arrays.values())  # each is aligned to 16 bytes


def _dispatch(
    plan: Plan, name: str, source: str, rows: Rows, of: Element, chunks: View | None = None, is_totals: bool = False
) -> None:
    tiling, (constants, shared_bytes) = rows.tiling, _workgroup_scan(rows, of)
    stage = {"TOTALS": is_totals, "CARRIED": chunks is not None and not is_totals}
    rows.domain.dispatch(
        plan,
        name,
        "scan.wgsl",
        source,
        width=rows.width,
        indices=rows.indices,
        groups=tiling.groups,
        threads=tiling.threads,
        operands={"totals": Operand(chunks, is_written=is_totals)} if chunks else {},
        scalars=tiling.scalars(),
        constants={**tiling.constants(), **stage, **constants, "SUM": of},
        shared_bytes=shared_bytes,
    )


SCAN = Family(ScanSpec, scan_source, plan_scan)
