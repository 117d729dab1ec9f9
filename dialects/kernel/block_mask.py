"""`kernel.block_mask`: which blocks of scores a mask hides in part, or wholly."""

from collections.abc import Sequence

from xdsl.dialects.builtin import IndexType, IntegerAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, result_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import expect_positive
from opfuse.dialects.kernel.attention import (
    BOUNDS_REGION_ARGUMENTS,
    check_score_regions,
    pointwise_positions,
    table_shape,
)
from opfuse.dialects.kernel.base import KernelOp
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import is_index
from opfuse.support.elements import I32, Element


class BlockMaskSpec(KernelSpec, family="block_mask"):
    """The operands of the launch are the four sizes, the regions' inputs and the table."""

    pointwise: tuple[int, ...] = ()  # the inputs that are read at the point
    causal: str | None = None
    window: int | None = None
    empty_only: bool = False

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if len(inputs) < 4 or not all(map(is_index, inputs[:4])):
            raise VerifyException("expected the operands to start with four sizes")
        expect_tensors("pointwise", self.pointwise, inputs)


@irdl_op_definition
class BlockMaskOp(KernelOp):
    """Classifies the points (batch, head, query, key) of a mask in cells of 32 queries by 32 keys.

    The regions are those of `kernel.attention`. The result is [batch, heads, ceil(queries / 32), ceil(keys / 512)], and
    each word has two bits for each of 16 cells, the first cell's lowest. The low bit says that the mask is true
    somewhere in the cell, and the high bit that it is false somewhere.

    `causal` and `window` are those of the attention, which never looks at a word that they hide wholly. Such a word is
    0, and the mask is not run there. With `empty_only`, the high bit of any other cell is set, which saves running
    the mask on the rest of a cell once it has been true.
    """

    name = "kernel.block_mask"
    batch = operand_def(IndexType)
    heads = operand_def(IndexType)
    queries = operand_def(IndexType)
    keys = operand_def(IndexType)
    inputs = var_operand_def()
    table = result_def(TensorType)
    causal = opt_prop_def(StringAttr)
    window = opt_prop_def(IntegerAttr)
    empty_only = opt_prop_def(UnitAttr)
    mask = FusedRegionDef(ops=(IndexOp, LoadOp))
    bounds = FusedRegionDef(ops=(IndexOp, LoadOp), given=lambda op: len(BOUNDS_REGION_ARGUMENTS), optional=True)

    def check_regions(self) -> None:
        super().check_regions()
        if self.main_operand_count() != 4:
            raise VerifyException("expected four sizes, and then the regions' inputs")
        check_score_regions(self)

    def result_elements(self) -> Sequence[Element]:
        return [I32]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        self.choice("causal", ("bottom_right", "top_left"))
        expect_positive(self, "window")
        domain = shapes.nonnegative(self.operands[:4])
        for value in self.mask.pointwise_inputs():
            shapes.broadcast_to(shapes[value], domain, f"operand {list(self.operands).index(value)}")
        return [table_shape(domain)]

    def kernel_name(self) -> str:
        return "block_mask"

    def spec(self, shapes: Shapes) -> BlockMaskSpec:
        return BlockMaskSpec(pointwise=pointwise_positions(self), **self.options())
