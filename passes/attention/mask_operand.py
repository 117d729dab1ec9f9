"""Moves the mask operand of a `kernel.attention` into a region, which is the only form that back ends take."""

from xdsl.dialects import func

from opfuse.dialects import kernel
from opfuse.passes.attention.scoring import Scoring
from opfuse.passes.common.dimensions import remembering_shapes
from opfuse.rules.rewrite import Rewrite


@remembering_shapes()
def to_regions(function: func.FuncOp) -> None:
    """Rewrites each attention that has a mask operand."""
    for op in list(function.body.block.ops):
        if isinstance(op, kernel.AttentionOp) and "mask" in op.extras():
            rewrite = Rewrite(op)
            rewrite.replace(op, Scoring.of(op.result).build(rewrite))
