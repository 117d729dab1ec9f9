"""`kernel.scan`: running sums, products and extremes."""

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
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, RunningOp
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element
from opfuse.support.elements import Element


class ScanSpec(DomainSpec, family="scan"):
    axis: int
    accumulator: Element
    reverse: bool = False

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        super().verify(inputs, outputs)
        if self.axis not in range(len(inputs) - self.inputs):
            raise VerifyException(f"expected 'axis' to be one of the domain's, got {self.axis}")


@irdl_op_definition
class ScanOp(DomainKernel):
    """Runs its body along rows, which span `axis`; the `kernel.running` in it gives the row's total so far."""

    name = "kernel.scan"
    axis = prop_def(IntegerAttr)
    reverse = opt_prop_def(UnitAttr)
    body = FusedRegionDef(ops=(IndexOp, LoadOp, RunningOp))

    def spec(self, shapes: Shapes) -> DomainSpec:
        if (running := self.running()) is None:
            return MapSpec(**self.domain_fields())
        axes = len(self.domain(shapes))
        return ScanSpec(
            axis=self.option("axis") % axes,
            accumulator=element(running.x),
            reverse=self.reverse is not None,
            loads=loads_of(self.body, axes),
            **self.domain_fields(),
        )

    def running(self) -> RunningOp | None:
        """Returns the running total, or None if it was unread and removed, which leaves the work of a map."""
        found = [op for op in self.body.block.ops if isinstance(op, RunningOp)]
        if len(found) > 1:
            raise VerifyException("expected one kernel.running in its region")
        return found[0] if found else None

    def domain(self, shapes: Shapes) -> Shape:
        domain = super().domain(shapes)
        normalize_axes([self.option("axis")], len(domain))
        self.running()
        return domain
