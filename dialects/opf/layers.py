"""Matrix multiplication, reductions, softmax, norms and RoPE."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import ArrayAttr, FloatAttr, IntegerAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def, result_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import (
    PureOp,
    common_element,
    expect_kind,
    expect_least_rank,
    expect_positive,
    expect_rank,
    normalize_axes,
)
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, rank
from opfuse.support.elements import F32, I32, Element, Kind

SEARCHES = ("argmax", "argmin")
REDUCTIONS = ("sum", "prod", "max", "min", *SEARCHES)


def product_shape(shapes: Shapes, a: SSAValue, b: SSAValue) -> Shape:
    """Returns the shape of `np.matmul(a, b)`."""
    expect_least_rank(a, 1, "'a'")
    expect_least_rank(b, 1, "'b'")
    left, right = shapes[a], shapes[b]
    shapes.equal(right[-2:][0], left[-1], "the contracted size of the right operand")
    columns = right[-1:] if len(right) > 1 else ()
    return (*shapes.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


def factor_element(factors: Sequence[SSAValue]) -> Element:
    """Returns the element type that a product's factors share. The two FP8 types may be mixed."""
    return element(factors[0]) if all(element(x).is_fp8 for x in factors) else common_element(factors, Kind.NUMBER)


def accumulated_element(operand: Element, result: SSAValue) -> Element:
    """Returns the result's element type, which must be the operand's or a wider one of the same kind."""
    wanted = element(result)
    if wanted.is_fp8:
        raise VerifyException(f"expected a result wider than FP8, got {result.type}")
    if wanted is not operand and (wanted.kind is not operand.kind or wanted.bits <= operand.bits):
        raise VerifyException(f"expected a result with {operand} elements or wider ones, got {result.type}")
    return wanted


def expect_searchable(shapes: Shapes, shape: Shape, axes: Sequence[int]) -> None:
    if len(axes) != 1:
        raise VerifyException(f"expected one axis for argmax or argmin, got {len(axes)}")
    shapes.require(shape[axes[0]], "at least", 1, "the searched size")


@irdl_op_definition
class MatmulOp(PureOp):
    """NumPy's `matmul`. The result may have a wider element type than the operands."""

    TAKES_FP8: ClassVar[bool] = True

    name = "opf.matmul"
    a = operand_def(TensorType)
    b = operand_def(TensorType)
    result = result_def(TensorType)

    def result_elements(self) -> Sequence[Element]:
        shared = factor_element(self.operands)
        return [accumulated_element(shared, self.result) if self.results else F32 if shared.is_fp8 else shared]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [product_shape(shapes, self.a, self.b)]


@irdl_op_definition
class ReduceOp(PureOp):
    """A reduction: `opf.reduce %x {kind = "sum", axes = [1]} : (tensor<4x8xf32>) -> tensor<4xf32>`."""

    name = "opf.reduce"
    x = operand_def(TensorType)
    result = result_def(TensorType)
    kind = prop_def(StringAttr)
    axes = prop_def(ArrayAttr)
    keepdims = opt_prop_def(UnitAttr)

    def reduced_axes(self) -> list[int]:
        return sorted(normalize_axes(self.option("axes"), rank(self.x)))

    def result_elements(self) -> Sequence[Element]:
        kind = self.choice("kind", REDUCTIONS)
        if kind in SEARCHES:
            return [expect_kind(self.result, Kind.INTEGER, "the result") if self.results else I32]
        return [expect_kind(self.x, Kind.NUMBER if kind in ("sum", "prod") else Kind.ANY, "'x'")]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        axes, shape = self.reduced_axes(), shapes[self.x]
        if self.option("kind") in SEARCHES:
            expect_searchable(shapes, shape, axes)
        if self.keepdims is not None:
            return [tuple(1 if axis in axes else size for axis, size in enumerate(shape))]
        return [tuple(size for axis, size in enumerate(shape) if axis not in axes)]


@irdl_op_definition
class SoftmaxOp(PureOp):
    name = "opf.softmax"
    x = operand_def(TensorType)
    result = result_def(TensorType)
    axis = prop_def(IntegerAttr)

    def result_elements(self) -> Sequence[Element]:
        self.axis_of(self.x)
        return [expect_kind(self.x, Kind.FLOAT, "'x'")]


class NormOp(PureOp):
    """A normalisation over the last axis. The weight and bias may have a different float type from x."""

    result = result_def(TensorType)
    eps = prop_def(FloatAttr)

    def result_elements(self) -> Sequence[Element]:
        return [expect_kind(operand, Kind.FLOAT, "operands") for operand in self.operands][:1]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        x, *parameters = self.operands
        expect_least_rank(x, 1, "'x'")
        for name, parameter in zip(("'weight'", "'bias'"), parameters, strict=False):
            shapes.same(shapes[parameter], shapes[x][-1:], name)
        return [shapes[x]]


@irdl_op_definition
class RmsNormOp(NormOp):
    name = "opf.rms_norm"
    x = operand_def(TensorType)
    weight = operand_def(TensorType)


@irdl_op_definition
class LayerNormOp(NormOp):
    name = "opf.layer_norm"
    x = operand_def(TensorType)
    weight = operand_def(TensorType)
    bias = operand_def(TensorType)


@irdl_op_definition
class RopeOp(PureOp):
    """Rotary position embedding: rotates feature pair i of x, `[..., H, D]`, by `position * frequencies[i]`."""

    name = "opf.rope"
    x = operand_def(TensorType)
    positions = operand_def(TensorType)
    frequencies = opt_operand_def(TensorType)
    result = result_def(TensorType)
    theta = opt_prop_def(FloatAttr)
    interleaved = opt_prop_def(UnitAttr)

    def result_elements(self) -> Sequence[Element]:
        expect_kind(self.positions, Kind.NUMBER, "'positions'")
        if self.frequencies is not None:
            expect_kind(self.frequencies, Kind.FLOAT, "'frequencies'")
        return [expect_kind(self.x, Kind.FLOAT, "'x'")]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        if (self.frequencies is None) == (self.theta is None):
            raise VerifyException("expected either the operand 'frequencies' or the attribute 'theta'")
        expect_least_rank(self.x, 2, "'x'")
        shape = shapes[self.x]
        shapes.broadcast_to(shapes[self.positions], shape[:-2], "'positions'")
        if self.frequencies is None:
            expect_positive(self, "theta")
            shapes.require(shape[-1], "a multiple of", 2, "the head size")
        else:
            expect_rank(self.frequencies, 1, "'frequencies'")
            shapes.require(shape[-1], "at least", 2 * shapes[self.frequencies][0], "the head size")
        return [shape]
