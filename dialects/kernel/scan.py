"""`kernel.scan`: running sums and products."""

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, UnitAttr
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
)
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.base import FreeDomainKernel
from opfuse.dialects.kernel.region_ops import (
    IndexOp,
    LoadOp,
    RunningOp,
)
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape


@irdl_op_definition
class ScanOp(FreeDomainKernel):
    """Work on rows, which run along `axis`, around one running total."""

    name = "kernel.scan"
    REGION_OPS: ClassVar[tuple[type, ...]] = (IndexOp, LoadOp, RunningOp)
    axis = prop_def(IntegerAttr)
    reverse = opt_prop_def(UnitAttr)

    def running(self) -> RunningOp | None:
        """None once nothing reads the total, which leaves a map."""
        found = [op for op in self.block.ops if isinstance(op, RunningOp)]
        if len(found) > 1:
            raise VerifyException("expected one kernel.running in its region")
        return found[0] if found else None

    def domain(self, shapes: Shapes) -> Shape:
        domain = super().domain(shapes)
        normalize_axes([self.option("axis")], len(domain))
        self.running()
        return domain
