"""The route-scan pass."""

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder
from opfuse.support.elements import Kind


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


class RouteScan(RulePass):
    """Turns cumsum and cumprod into kernel.scan, sort and topk into kernel.sort, and sample into kernel.sample."""

    name = "route-scan"
    RULES = ("route_scan.rules",)
