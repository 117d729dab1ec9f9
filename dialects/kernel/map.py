"""`kernel.map`: independent work at every point."""

from xdsl.irdl import irdl_op_definition

from opfuse.dialects.kernel.domain import DomainKernel, DomainSpec
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.loads import computed_axes, loads_of
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, ScatterOp
from opfuse.dialects.shapes import Shapes


class MapSpec(DomainSpec, family="map"):
    computed_axes: tuple[int, ...] = ()  # with `loads`: the axes whose coordinate is more than a load's subscript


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
        loads = loads_of(self.body, len(self.domain(shapes)))
        return MapSpec(loads=loads, computed_axes=computed_axes(self.body) if loads else (), **self.domain_fields())
