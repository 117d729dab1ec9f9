"""The ops that decode quantised tensors: `unpack` cuts words into codes, and `dequantize` scales them."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def, result_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import PureOp, expect_kind
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import element, rank
from opfuse.support.elements import F32, I8, UI8, Element, Kind

FIELD_WIDTHS = (1, 2, 4, 8)


class FieldsOp(PureOp):
    """An op that reads the integers of its first operand as fields of `bits` bits, lowest first."""

    bits = prop_def(IntegerAttr)
    signed = opt_prop_def(UnitAttr)

    @property
    def fields_per_word(self) -> int:
        return element(self.operands[0]).bits // int(self.option("bits"))

    def result_elements(self) -> Sequence[Element]:
        expect_kind(self.operands[0], Kind.INTEGER, "the packed words")
        if self.option("bits") not in FIELD_WIDTHS:
            raise VerifyException(f"expected 'bits' to be 1, 2, 4 or 8, got {self.option('bits')}")
        return [UI8 if self.signed is None else I8]


@irdl_op_definition
class UnpackOp(FieldsOp):
    """Cuts each integer into fields: `opf.unpack %w {bits = 4, axis = 1} : (tensor<8x2xi32>) -> tensor<8x16xui8>`."""

    name = "opf.unpack"
    x = operand_def(TensorType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr)

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        self.result_elements()
        axis, shape = self.axis_of(self.x), shapes[self.x]
        return [(*shape[:axis], shape[axis] * self.fields_per_word, *shape[axis + 1 :])]


def block_count(size: Dim, block: int) -> Dim:
    """Returns how many blocks cover an axis. The last may be partial, and a block of 0 is the whole axis."""
    return (size + (block - 1)) // block if block else 1


@irdl_op_definition
class DequantizeOp(PureOp):
    """`(q[i] - zero[i // block]) * scale[i // block]`, where `block` has a size for each axis, or 0 for all of it."""

    TAKES_FP8: ClassVar[bool] = True

    name = "opf.dequantize"
    q = operand_def(TensorType)
    scale = operand_def(TensorType)
    zero = opt_operand_def(TensorType)
    result = result_def(TensorType)
    block = prop_def(ArrayAttr)

    def block_sizes(self) -> list[int]:
        sizes = self.option("block")
        if len(sizes) != rank(self.q) or not all(type(size) is int and size >= 0 for size in sizes):
            raise VerifyException(
                f"expected 'block' to have a size of 0 or more for each of the {rank(self.q)} axes of 'q', got {sizes}"
            )
        return list(sizes)

    def result_elements(self) -> Sequence[Element]:
        for name, operand in zip(("q", "scale", "zero"), self.operands, strict=False):
            expect_kind(operand, Kind.NUMBER, f"'{name}'")
        if not self.results:
            return [element(self.scale) if _is_wide_float(self.scale) else F32]
        if not _is_wide_float(self.result):
            raise VerifyException(f"expected a result with floats of 16 bits or more, got {self.result.type}")
        return [element(self.result)]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        sizes, shape = self.block_sizes(), shapes[self.q]
        counts = tuple(map(block_count, shape, sizes))
        scales = (1,) * (len(shape) - rank(self.scale)) + shapes[self.scale]
        shapes.same(scales, counts, f"'scale', with an element for each block of {sizes},")
        if self.zero is not None:
            shapes.broadcast_to(shapes[self.zero], counts, "'zero'")
        return [shape]


def _is_wide_float(value: SSAValue) -> bool:
    return element(value).kind is Kind.FLOAT and not element(value).is_fp8
