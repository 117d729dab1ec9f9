"""Reductions over sliding windows: pooling and depthwise convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ArrayAttr, StringAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def, result_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import Op, PureOp, common_element, expect_kind, expect_rank, normalize_axes
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape, maximum
from opfuse.dialects.values import element, rank
from opfuse.support.elements import I32, Element, Kind
from opfuse.support.errors import counted

WINDOW_KINDS = ("sum", "max", "min", "argmax")
_MAX_NUMBER = 2**20  # of a size, a stride, a dilation or a padding
_MAX_TAPS = 2**30


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis. The elements that it covers are its taps."""

    axis: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # the padding
    after: int = 0

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.size - 1) * self.dilation

    def tiles(self, length: int | None) -> bool:
        """Returns whether the windows cover each element of an axis of that length once."""
        is_plain = (self.dilation, self.before, self.after) == (1, 0, 0) and self.size in (self.stride, length)
        return is_plain and length is not None and length % self.size == 0

    def places(self, length: Dim) -> Dim:
        """Returns how many windows fit an axis of that length."""
        return maximum((length + (self.before + self.after - self.reach - 1 + self.stride)) // self.stride, 0)


class Windowed(Op):
    """The attributes and the shape rule that `opf.reduce_window` and `kernel.stencil` share."""

    x = operand_def(TensorType)
    kind = prop_def(StringAttr)
    axes = prop_def(ArrayAttr)
    window = prop_def(ArrayAttr)
    strides = opt_prop_def(ArrayAttr)
    dilations = opt_prop_def(ArrayAttr)
    padding = opt_prop_def(ArrayAttr)

    def _numbers(self, name: str, count: int, least: int) -> list[int]:
        numbers: list[int] = self.option(name, [least] * count)
        if len(numbers) != count or not all(type(each) is int and least <= each <= _MAX_NUMBER for each in numbers):
            wanted = f"{counted(count, 'integer')} from {least} to {_MAX_NUMBER}"
            raise VerifyException(f"expected '{name}' to list {wanted}, got {numbers}")
        return numbers

    def windows(self) -> list[Window]:
        axes = normalize_axes(self.option("axes"), rank(self.x))
        if not axes or axes != sorted(axes):
            raise VerifyException(f"expected one or more 'axes', in increasing order, got {self.option('axes')}")
        steps = [self._numbers(name, len(axes), 1) for name in ("window", "strides", "dilations")]
        if (taps := math.prod(steps[0])) > _MAX_TAPS:
            raise VerifyException(f"expected a window of at most {_MAX_TAPS} elements, got {taps}")
        padding = self._numbers("padding", 2 * len(axes), 0)
        return [Window(*each) for each in zip(axes, *steps, padding[::2], padding[1::2], strict=True)]

    def term_element(self) -> Element:
        """Returns the element of what the windows hold."""
        return element(self.x)

    def reduced_element(self, weights: SSAValue | None, stated: Element | None) -> Element:
        """Checks the operands' elements, and returns that of the reduction. A sum may have a `stated` wider one."""
        kind, own = self.choice("kind", WINDOW_KINDS), self.term_element()
        if weights is not None:
            if kind != "sum":
                raise VerifyException(f'expected no weights for the kind "{kind}"')
            common_element([self.x, weights])
        if kind != "sum":
            return I32 if kind == "argmax" else own
        expect_kind(self.x, Kind.NUMBER, "'x'")
        return stated if stated is not None and stated.kind is own.kind and stated.bits > own.bits else own

    def reduced_shape(self, shapes: Shapes, weights: SSAValue | None) -> Shape:
        shape, windows = shapes[self.x], {window.axis: window for window in self.windows()}
        if weights is not None:
            expect_rank(weights, len(shape), "'weights'")
            for axis, size in enumerate(shapes[weights]):
                if axis in windows or size != 1:
                    wanted = windows[axis].size if axis in windows else shape[axis]
                    shapes.equal(size, wanted, f"dimension {axis} of 'weights'")
        return tuple(windows[axis].places(size) if axis in windows else size for axis, size in enumerate(shape))


@irdl_op_definition
class ReduceWindowOp(Windowed, PureOp):
    """Reduces each window of x, after multiplying it by the weights if there are any."""

    name = "opf.reduce_window"
    x = operand_def(TensorType)
    weights = opt_operand_def(TensorType)
    result = result_def(TensorType)

    def result_elements(self) -> Sequence[Element]:
        return [self.reduced_element(self.weights, element(self.result) if self.results else None)]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [self.reduced_shape(shapes, self.weights)]
