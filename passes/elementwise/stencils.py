"""Turns `opf.reduce_window` into a kernel.stencil, whose epilogue then grows as a map's region does."""

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder


@builder
def bare_stencil(rewrite: Rewrite, out: OpResult) -> SSAValue:
    """Inserts a kernel.stencil that computes only the reduce_window `out`, and returns its result."""
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, opf.ReduceWindowOp)
    reduced, options = body.argument(element(out).type, "reduced"), op.options() | {"weighted": op.weights is not None}
    return body.finish(kernel.StencilOp, [reduced], [out.type], None, op.operands, None, **options).results[0]
