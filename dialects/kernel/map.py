"""`kernel.map`: independent work at every point."""

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.domain import DomainKernel, DomainSpec
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.loads import Load, computed_axes, loads_of, scatters_of
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, ScatterOp
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import rank


class MapSpec(DomainSpec, family="map"):
    computed_axes: tuple[int, ...] = ()  # with `loads`: the axes whose coordinate is more than a subscript
    scatters: tuple[Load, ...] = ()  # with `loads`: the subscripts of each scattered output

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        super().verify(inputs, outputs)
        ranks = {number: rank(each) for number, each in enumerate(outputs, self.inputs)}
        if any(ranks.get(each.input) != len(each.subscripts) for each in self.scatters):
            raise VerifyException("expected each of 'scatters' to have a subscript for each axis of an output")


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
        if not (loads := loads_of(self.body, axes := len(self.domain(shapes)))):
            return MapSpec(**self.domain_fields())
        computed, scatters = computed_axes(self.body), scatters_of(self.body, axes)
        return MapSpec(loads=loads, computed_axes=computed, scatters=scatters, **self.domain_fields())
