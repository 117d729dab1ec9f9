"""`opf.grouped_matmul`: a product in which each group of rows has its own right factor."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def

from opfuse.dialects.base import PureOp, expect_element, expect_rank
from opfuse.dialects.opf.layers import accumulated_element, factor_element
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.support.elements import F32, I32, Element


def grouped_shape(shapes: Shapes, a: SSAValue, b: SSAValue, offsets: SSAValue) -> Shape:
    """Returns the shape of a grouped product."""
    for value, wanted, name in ((a, 2, "'a'"), (b, 3, "'b'"), (offsets, 1, "'offsets'")):
        expect_rank(value, wanted, name)
    expect_element(offsets, I32, "'offsets'")
    (rows, depth), (groups, own_depth, columns) = shapes[a], shapes[b]
    shapes.equal(own_depth, depth, "the contracted size of the right operand")
    shapes.equal(shapes[offsets][0], groups + 1, "the length of 'offsets'")
    return rows, columns


@irdl_op_definition
class GroupedMatmulOp(PureOp):
    """Multiplies the rows of a from `offsets[e]` up to `offsets[e + 1]` by `b[e]`. Other rows give 0.

    Each offset is first clamped to a's rows, and raised to the one before it.
    """

    TAKES_FP8: ClassVar[bool] = True

    name = "opf.grouped_matmul"
    a = operand_def(TensorType)
    b = operand_def(TensorType)
    offsets = operand_def(TensorType)
    result = result_def(TensorType)

    def result_elements(self) -> Sequence[Element]:
        shared = factor_element([self.a, self.b])
        return [accumulated_element(shared, self.result) if self.results else F32 if shared.is_fp8 else shared]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [grouped_shape(shapes, self.a, self.b, self.offsets)]
