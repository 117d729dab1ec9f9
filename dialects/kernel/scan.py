"""`kernel.scan`: running sums, products and extremes, and sorts of short rows."""

from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.domain import DomainKernel, DomainSpec
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.loads import loads_of
from opfuse.dialects.kernel.map import MapSpec
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, RowOp, RunningOp, SortedOp
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape, Size
from opfuse.dialects.values import element
from opfuse.support.elements import Element

MAX_SORTED = 512  # elements in a row that a kernel.scan sorts


class ScanSpec(DomainSpec, family="scan"):
    axis: int
    accumulator: Element
    reverse: bool = False
    sorts: bool = False
    indexed: bool = False  # whether the body reads the index of the extreme, or of the sorted element

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        super().verify(inputs, outputs)
        if self.axis not in range(len(inputs) - self.inputs):
            raise VerifyException(f"expected 'axis' to be one of the domain's, got {self.axis}")


@irdl_op_definition
class ScanOp(DomainKernel):
    """Runs its body along rows, which span `axis`; the `kernel.running` in it gives the row's total so far.

    It may hold a `kernel.sorted` instead. Either may have a second op beside it, for the index.
    """

    name = "kernel.scan"
    axis = prop_def(IntegerAttr)
    reverse = opt_prop_def(UnitAttr)
    body = FusedRegionDef(ops=(IndexOp, LoadOp, RunningOp, SortedOp))

    def spec(self, shapes: Shapes) -> DomainSpec:
        if not (row_ops := self.row_ops()):
            return MapSpec(**self.domain_fields())
        axes = len(self.domain(shapes))
        return ScanSpec(
            axis=self.option("axis") % axes,
            accumulator=element(row_ops[0].x),
            reverse=self.reverse is not None,
            sorts=isinstance(row_ops[0], SortedOp),
            indexed=row_ops[-1].gives_index,
            loads=loads_of(self.body, axes),
            **self.domain_fields(),
        )

    def row_ops(self) -> list[RowOp]:
        """Returns the op for the value, and then that for the index. With neither, the work of a map is left."""
        found = sorted((op for op in self.body.block.ops if isinstance(op, RowOp)), key=lambda op: op.gives_index)
        if len({op.work for op in found}) > 1 or len({op.gives_index for op in found}) < len(found):
            raise VerifyException("expected one kernel.running or kernel.sorted in its region, and one for its index")
        return found

    def domain(self, shapes: Shapes) -> Shape:
        domain = super().domain(shapes)
        (axis,) = normalize_axes([self.option("axis")], len(domain))
        if any(isinstance(op, SortedOp) for op in self.row_ops()):
            length = Size.of(domain[axis]).constant
            if length is None or length > MAX_SORTED or self.reverse is not None:
                raise VerifyException(f"expected a sort to have a static length up to {MAX_SORTED}, and no 'reverse'")
        return domain
