"""`kernel.map`: independent work at every point."""

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.domain import DomainKernel, DomainSpec
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.loads import Load, computed_axes, loads_of
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, ScatterOp
from opfuse.dialects.kernel.spec import expect_tensors
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import rank


class MapSpec(DomainSpec, family="map"):
    loads: tuple[Load, ...] = ()  # each kernel.load of the body, or none to leave them all as scalar accesses
    computed_axes: tuple[int, ...] = ()  # with `loads`: the axes whose coordinate is more than a load's subscript

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        super().verify(inputs, outputs)
        expect_tensors("loads", (load.input for load in self.loads), inputs[: self.inputs])
        if any(len(load.subscripts) != rank(inputs[load.input]) for load in self.loads):
            raise VerifyException("expected each of 'loads' to have a subscript for each axis of its tensor")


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
