"""`kernel.stencil`: a reduction over sliding windows, with a prologue and an epilogue."""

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
from opfuse.support.elements import F32, Element


class StencilSpec(KernelSpec, family="stencil"):
    """The operands of the launch are x, the weights if there are any, each region's inputs, and the outputs."""

    windows: tuple[Window, ...]
    weighted: bool = False
    prologue_inputs: int = 0
    numbers_taps: bool = False  # whether a result depends on the order of the windows' axes, as an argmax does

    @property
    def prologue_positions(self) -> slice:
        return slice(1 + self.weighted, 1 + self.weighted + self.prologue_inputs)

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        expect_tensors("weighted", range(max(len(inputs), self.prologue_positions.stop)), inputs)
        if len({rank(each) for each in (*inputs[: 1 + self.weighted], *outputs)}) != 1:
            raise VerifyException("expected x, the weights and the outputs to have one rank")
        axes = [each.axis for each in self.windows]
        steps = [step for each in self.windows for step in (each.size, each.stride, each.dilation)]
        if normalize_axes(axes, rank(inputs[0])) != axes or min(steps, default=0) < 1:
            raise VerifyException("expected 'windows', with positive sizes, strides and dilations")


def may_change_to(stored: Element, term: Element, is_weighted: bool) -> bool:
    """Whether a prologue may yield `term` for x's element: itself, or with no weights another that computes in f32."""
    return stored is term or (not is_weighted and all(x.compute is F32 and not x.is_fp8 for x in (stored, term)))


@irdl_op_definition
class StencilOp(Windowed, RegionKernel):
    """An `opf.reduce_window` whose epilogue turns each window's value into the results.

    %y = kernel.stencil %x {kind = "sum", axes = [0], window = [2]} : (tensor<8xf32>) -> tensor<7xf32>
      epilogue(%sum: f32) {
        %0 = opf.relu %sum : (f32) -> f32
        kernel.yield %0 : f32
      }

    An optional `prologue` changes each element of x before the windows see it. Its inputs broadcast to x's shape.
    """

    name = "kernel.stencil"
    x = operand_def(TensorType)
    others = var_operand_def(TensorType)
    weighted = opt_prop_def(UnitAttr)
    prologue = FusedRegionDef(given=lambda op: 1, optional=True)
    epilogue = FusedRegionDef(given=lambda op: 1)

    def main_operand_count(self) -> int:
        return 1 if self.weighted is None else 2

    @property
    def has_prologue(self) -> bool:
        return len(self.fused_regions()) == 2

    def spec(self, shapes: Shapes) -> StencilSpec:
        inputs = len(self.prologue.arguments) if self.has_prologue else 0
        weighted, is_search = self.weighted is not None, self.option("kind") == "argmax"
        return StencilSpec(
            windows=tuple(self.windows()), weighted=weighted, prologue_inputs=inputs, numbers_taps=is_search
        )

    def term_element(self) -> Element:
        return element(self.prologue.yielded[0] if self.has_prologue else self.x)

    def _check_prologue(self, shapes: Shapes) -> None:
        (given,), own = self.prologue.given, element(self.x)
        is_one = given.type == own.type and len(self.prologue.yielded) == 1
        if not is_one or not may_change_to(own, self.term_element(), self.weighted is not None):
            raise VerifyException(f"expected the prologue to take one {own.type}, and to yield one that computes alike")
        for position in self.prologue.positions:
            shapes.broadcast_to(shapes[self.operands[position]], shapes[self.x], f"operand {position}")

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        weights, (reduced,) = None if self.weighted is None else self.others[0], self.epilogue.given
        for region in self.fused_regions():
            if any(map(is_tensor, region.block.args)):
                raise VerifyException(f"expected the {region.definition.name}'s arguments to be scalars")
        if self.has_prologue:
            self._check_prologue(shapes)
        expect_element(reduced, self.reduced_element(weights, element(reduced)), "the epilogue's first argument")
        shape = self.reduced_shape(shapes, weights)
        for position in self.epilogue.positions:
            shapes.broadcast_to(shapes[self.operands[position]], shape, f"operand {position}")
        return [shape] * len(self.results)
