"""`kernel.rows`: reductions, scans and sorts of the same rows, one after another."""

from xdsl.irdl import irdl_op_definition
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.domain import DomainSpec
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.reduce import Reduction
from opfuse.dialects.kernel.region_ops import FoldOp, IndexOp, LoadOp, RowOp, RunningOp, SortedOp
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element

MAX_LENGTH, MAX_SORTED = 8192, 64  # points in a row


class RowsSpec(DomainSpec, family="rows"):
    axis: int
    sorts: bool = False
    is_wide: bool = False  # whether a step holds 64 bits or more at each point


@irdl_op_definition
class RowsOp(Reduction):
    """A `kernel.reduce` along one axis, whose rows fit in registers, and whose body may also scan and sort them."""

    name = "kernel.rows"
    body = FusedRegionDef(ops=(IndexOp, LoadOp, FoldOp, RunningOp, SortedOp))

    def steps(self) -> list[list[FoldOp | RowOp]]:
        """Returns the ops that work on a whole row, in order. A value and its index are one step."""
        found: dict[object, list[FoldOp | RowOp]] = {}
        for op in self.body.block.ops:
            if isinstance(op, FoldOp | RowOp):
                found.setdefault(op.work if isinstance(op, RowOp) else op, []).append(op)
        return list(found.values())

    def spec(self, shapes: Shapes) -> RowsSpec:
        (axis, *others), ops = self.reduced_axes(), [op for step in self.steps() for op in step]
        length, sorts = Size.of(self.domain(shapes)[axis]).constant, any(isinstance(op, SortedOp) for op in ops)
        if others or length is None or length > (MAX_SORTED if sorts else MAX_LENGTH):
            raise VerifyException("expected rows along one axis, with a static length that registers can hold")
        if any(isinstance(op, FoldOp) and op.option("kind") in SEARCHES for op in ops):
            raise VerifyException("expected no kernel.fold that searches")
        is_wide = any(element(op.result).bits == 64 for op in ops)
        return RowsSpec(axis=axis, sorts=sorts, is_wide=is_wide, **self.domain_fields())
