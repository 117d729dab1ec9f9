"""`kernel.stencil`: a reduction over sliding windows, with an epilogue."""

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import expect_element, normalize_axes
from opfuse.dialects.kernel.base import RegionKernel
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.opf.windows import Window, Windowed
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_tensor, rank


class StencilSpec(KernelSpec, family="stencil"):
    """The operands of the launch are x, the weights if there are any, the epilogue's inputs, and the outputs."""

    windows: tuple[Window, ...]
    weighted: bool = False

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        expect_tensors("weighted", range(max(len(inputs), 1 + self.weighted)), inputs)
        if len({rank(each) for each in (*inputs[: 1 + self.weighted], *outputs)}) != 1:
            raise VerifyException("expected x, the weights and the outputs to have one rank")
        axes = [each.axis for each in self.windows]
        steps = [step for each in self.windows for step in (each.size, each.stride, each.dilation)]
        if normalize_axes(axes, rank(inputs[0])) != axes or min(steps, default=0) < 1:
            raise VerifyException("expected 'windows', with positive sizes, strides and dilations")


@irdl_op_definition
class StencilOp(Windowed, RegionKernel):
    """An `opf.reduce_window` whose epilogue turns each window's value into the results.

    %y = kernel.stencil %x {kind = "sum", axes = [0], window = [2]} : (tensor<8xf32>) -> tensor<7xf32>
      epilogue(%sum: f32) {
        %0 = opf.relu %sum : (f32) -> f32
        kernel.yield %0 : f32
      }
    """

    name = "kernel.stencil"
    x = operand_def(TensorType)
    others = var_operand_def(TensorType)
    weighted = opt_prop_def(UnitAttr)
    epilogue = FusedRegionDef(given=lambda op: 1)

    def main_operand_count(self) -> int:
        return 1 if self.weighted is None else 2

    def spec(self, shapes: Shapes) -> StencilSpec:
        return StencilSpec(windows=tuple(self.windows()), weighted=self.weighted is not None)

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        weights, (reduced,) = None if self.weighted is None else self.others[0], self.epilogue.given
        if any(map(is_tensor, self.epilogue.block.args)):
            raise VerifyException("expected the epilogue's arguments to be scalars")
        expect_element(reduced, self.reduced_element(weights, element(reduced)), "the epilogue's first argument")
        shape = self.reduced_shape(shapes, weights)
        for position in self.epilogue.positions:
            shapes.broadcast_to(shapes[self.operands[position]], shape, f"operand {position}")
        return [shape] * len(self.results)
