"""`kernel.map`: independent work at every point."""

from xdsl.irdl import irdl_op_definition

from opfuse.dialects.kernel.domain import DomainKernel, DomainSpec
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, ScatterOp
from opfuse.dialects.shapes import Shapes


class MapSpec(DomainSpec, family="map"):
    pass


@irdl_op_definition
class MapOp(DomainKernel):
    """Runs its body at every point: elementwise ops, gathers and scatters.

    %y = kernel.map %x : (tensor<8xf32>) -> tensor<8xf32>
      body(%x_1: f32) {
        %0 = opf.exp %x_1 : (f32) -> f32
        kernel.yield %0 : f32
      }
    """

    name = "kernel.map"
    body = FusedRegionDef(ops=(IndexOp, LoadOp, ScatterOp))

    def spec(self, shapes: Shapes) -> MapSpec:
        return MapSpec(**self.domain_fields())
