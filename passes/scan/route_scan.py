"""The route-scan pass."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, static_shape, tensor_type
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder
from opfuse.support.elements import I1, I64, Kind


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
def scans_for_extreme(rewrite: Rewrite, out: OpResult) -> Sequence[SSAValue]:
    """Inserts a kernel.scan for the values of a cummax or cummin and, if the indices are read, another for those.

    The first marks the elements that set or tie the record. The second carries the latest mark's index forward.
    """
    op, shape = out.op, rewrite.result_shape()
    assert isinstance(op, opf.RunningExtreme)
    options: dict[str, Any] = {"axis": op.axis_of(op.x), "reverse": op.reverse}
    body = RegionBuilder(rewrite)
    x = body.read(op.x)
    best = body.make(kernel.RunningOp, [x], element(x), kind=op.KIND)
    if op.indices.first_use is None:
        return body.finish(kernel.ScanOp, [best], [op.values.type], shape, **options).results
    is_best = body("compare", x, best, predicate="eq")
    if element(x).kind is Kind.FLOAT:
        is_best = body("or", is_best, body("compare", x, x, predicate="ne"))
    types = [op.values.type, tensor_type(static_shape(op.x), I1)]
    values, marks = body.finish(kernel.ScanOp, [best, is_best], types, shape, **options).results

    body, of = RegionBuilder(rewrite), element(op.indices)
    index = body.cast(body.make(kernel.IndexOp, [], I64, axis=options["axis"]), of)
    kind, unmarked = ("max", 0) if op.reverse is None else ("min", 2 ** (of.bits - 1) - 1)
    latest = body.make(kernel.RunningOp, [body("select", body.read(marks), index, unmarked)], of, kind=kind)
    return [values, *body.finish(kernel.ScanOp, [latest], [op.indices.type], shape, **options).results]


class RouteScan(RulePass):
    """Turns the scans into kernel.scan, sort and topk into kernel.sort, and sample into kernel.sample."""

    name = "route-scan"
    RULES = ("route_scan.rules",)
