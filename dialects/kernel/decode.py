"""`kernel.decode`: a quantised factor on its way into a product."""

from xdsl.irdl import irdl_op_definition

from opfuse.dialects.kernel.domain import DomainKernel
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.loads import computed_axes, loads_of
from opfuse.dialects.kernel.map import MapSpec
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp
from opfuse.dialects.shapes import Shapes


@irdl_op_definition
class DecodeOp(DomainKernel):
    """Computes each element of a factor from the codes and scales that its body loads.

    It means what a `kernel.map` does, and runs as one. But nothing merges with it, so that the product around it can
    grow its epilogue and be grouped as any other. The pass fuse-decoding then makes its body a region of that product.
    """

    name = "kernel.decode"
    body = FusedRegionDef(ops=(IndexOp, LoadOp))

    def spec(self, shapes: Shapes) -> MapSpec:
        loads = loads_of(self.body, len(self.domain(shapes)))
        return MapSpec(loads=loads, computed_axes=computed_axes(self.body) if loads else (), **self.domain_fields())
