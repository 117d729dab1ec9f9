"""The route-scan pass."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, rank
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder
from opfuse.support.elements import I64, Kind


@builder
def bare_scan(rewrite: Rewrite, out: OpResult, kind: str) -> SSAValue:
    """Inserts a kernel.scan that computes only the cumsum or cumprod `out`, and returns its result."""
    op, of, shape = out.op, element(out), rewrite.result_shape()
    assert isinstance(op, opf.Scan)
    x, axis = (rewrite.reshape(op.x, shape), 0) if op.axis is None else (op.x, op.axis_of(op.x))
    body = RegionBuilder(rewrite)
    term = (body.convert if of.kind is Kind.FLOAT else body.cast)(body.read(x), of)
    total = body.make(kernel.RunningOp, [term], of, kind=kind, exclusive=op.exclusive)
    return body.finish(kernel.ScanOp, [total], [out.type], shape, axis=axis, reverse=op.reverse).results[0]


@builder
def scan_with_indices(rewrite: Rewrite, out: OpResult) -> Sequence[SSAValue]:
    """Inserts a kernel.scan that computes only a cummax, a cummin or a sort, and returns its values and indices."""
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, opf.Indexed)
    row_op: type[kernel.RowOp]
    options: dict[str, Any]
    if isinstance(op, opf.RunningExtreme):
        row_op, kind, options = kernel.RunningOp, op.KIND, {}
    else:
        row_op, kind, options = kernel.SortedOp, "sort", {"descending": op.option("descending")}
    x, axis = body.read(op.x), op.option("axis", -1) % rank(op.x)
    yielded = [body.make(row_op, [x], element(x), kind=kind, **options)]
    if op.indices.first_use is not None:
        yielded.append(body.cast(body.make(row_op, [x], I64, kind=f"arg{kind}", **options), element(op.indices)))
    types, reverse = op.result_types[: len(yielded)], op.properties.get("reverse")
    return body.finish(kernel.ScanOp, yielded, types, rewrite.shapes[op.x], axis=axis, reverse=reverse).results


class RouteScan(RulePass):
    """Turns the scans into kernel.scan, sort and topk into kernel.sort, and sample into kernel.sample."""

    name = "route-scan"
    RULES = ("route_scan.rules",)
