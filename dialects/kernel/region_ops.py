"""The `kernel` dialect's ops for use inside a region, beside the elementwise ops and scalar constants.

A region describes one point of its kernel's domain. Floats in it are held at compute precision, whatever
their type says. Only `opf.cast`, the final store and the values that lead to a decision (rounding.py) are rounded.
"""

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import PureOp, Statement, common_element, expect_element, expect_kind
from opfuse.dialects.opf.layers import REDUCTIONS, SEARCHES
from opfuse.dialects.opf.quantised import FieldsOp
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_tensor, rank
from opfuse.support.elements import F64, I64, Element, Kind

SLOT_AXIS = -1  # among a scatter's `axes`, the one whose coordinate is computed


class PointOp(PureOp):
    """An op that gives one scalar at each point."""

    result = result_def()

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [()]


@irdl_op_definition
class IndexOp(PointOp):
    """The point's coordinate along one axis."""

    name = "kernel.index"
    axis = prop_def(IntegerAttr)

    def result_elements(self) -> Sequence[Element]:
        return [I64]


@irdl_op_definition
class ConvertOp(PointOp):
    """Reads a number as a float of the result's type, without the rounding that `opf.cast` promises."""

    TAKES_FP8: ClassVar[bool] = True

    name = "kernel.convert"
    x = operand_def()

    def result_elements(self) -> Sequence[Element]:
        return [expect_kind(self.result, Kind.FLOAT, "the result")]


def _check_coordinates(coordinates: Sequence[SSAValue], count: int) -> None:
    if len(coordinates) != count:
        raise VerifyException(f"expected {count} coordinates, got {len(coordinates)}")
    for coordinate in coordinates:
        if is_tensor(coordinate) or element(coordinate) is not I64:
            raise VerifyException(f"expected i64 coordinates, got {coordinate.type}")


@irdl_op_definition
class LoadOp(PointOp):
    """The element at computed coordinates, or 0 outside the tensor."""

    TAKES_FP8: ClassVar[bool] = True

    name = "kernel.load"
    tensor = operand_def(TensorType)
    coordinates = var_operand_def()

    def result_elements(self) -> Sequence[Element]:
        _check_coordinates(self.coordinates, rank(self.tensor))
        return [element(self.tensor)]


@irdl_op_definition
class FieldOp(FieldsOp, PointOp):
    """One field of a word. `position` counts from the lowest, modulo the number of fields."""

    name = "kernel.field"
    word = operand_def()
    position = operand_def()

    def result_elements(self) -> Sequence[Element]:
        expect_element(self.position, I64, "'position'")
        return super().result_elements()


@irdl_op_definition
class FoldOp(PointOp):
    """Combines x over the axes of the `kernel.reduce` around it, or a product's head. Each point gets the result."""

    name = "kernel.fold"
    x = operand_def()
    kind = prop_def(StringAttr)

    def result_elements(self) -> Sequence[Element]:
        return [I64 if self.choice("kind", REDUCTIONS) in SEARCHES else element(self.x)]


class RowOp(PointOp):
    """An op that works on x along the axis of the `kernel.scan` or `kernel.rows` around it.

    A kind that starts with "arg" gives the index of the element that the kind without it picks.
    """

    x = operand_def()
    kind = prop_def(StringAttr)

    @property
    def gives_index(self) -> bool:
        return self.kind.data.startswith("arg")

    @property
    def value_kind(self) -> str:
        return self.kind.data.removeprefix("arg")

    @property
    def work(self) -> tuple[object, ...]:
        """What the op for a value and the op for its index have in common."""
        return (self.x, self.value_kind, *sorted(self.properties))


@irdl_op_definition
class RunningOp(RowOp):
    """Combines x up to this point or, if exclusive, the one before. Of equal extremes, the index is the latest's."""

    name = "kernel.running"
    exclusive = opt_prop_def(UnitAttr)

    def result_elements(self) -> Sequence[Element]:
        kind = self.choice("kind", ("sum", "prod", "max", "min", *SEARCHES))
        if self.gives_index and self.exclusive is not None:
            raise VerifyException(f"expected a running {kind} not to be exclusive")
        of = expect_kind(self.x, Kind.NUMBER if kind in ("sum", "prod") else Kind.ANY, "'x'")
        return [I64 if self.gives_index else of]


@irdl_op_definition
class SortedOp(RowOp):
    """The element of x that a stable sort of the row puts at this point."""

    name = "kernel.sorted"
    descending = opt_prop_def(UnitAttr)

    def result_elements(self) -> Sequence[Element]:
        self.choice("kind", ("sort", "argsort"))
        of = expect_kind(self.x, Kind.ANY, "'x'")
        return [I64 if self.gives_index else of]


@irdl_op_definition
class PartnerOp(PointOp):
    """In a product that is cut into heads: x at the feature `distance` away.

    A head's features pair up within groups of twice that distance. Any that are left over pair with themselves.
    """

    name = "kernel.partner"
    x = operand_def()
    distance = prop_def(IntegerAttr)


@irdl_op_definition
class RotateOp(PointOp):
    """`x cos(a) + y sin(a)`, for the angle `a = position * frequency`."""

    name = "kernel.rotate"
    x = operand_def()
    y = operand_def()
    position = operand_def()
    frequency = operand_def()

    def result_elements(self) -> Sequence[Element]:
        for name in ("position", "frequency"):
            expect_element(getattr(self, name), F64, f"'{name}'")
        return [common_element([self.x, self.y], Kind.FLOAT)]


@irdl_op_definition
class ScatterOp(PureOp):
    """The tensor with each point's value stored at computed coordinates; those outside it are dropped.

    In a product's epilogue only one coordinate is computed. There `axes` has a number for each axis of the tensor:
    -1 for that one, and for each other the axis of the point that gives its coordinate.
    """

    TAKES_FP8: ClassVar[bool] = True

    name = "kernel.scatter"
    tensor = operand_def(TensorType)
    value = operand_def()
    coordinates = var_operand_def()
    result = result_def(TensorType)
    axes = opt_prop_def(ArrayAttr)

    def result_elements(self) -> Sequence[Element]:
        is_by_row = self.axes is not None
        if (kernel := self.parent_op()) is not None and (kernel.name == "kernel.gemm") != is_by_row:
            raise VerifyException("expected 'axes' in a product's epilogue, and nowhere else")
        _check_coordinates(self.coordinates, 1 if is_by_row else rank(self.tensor))
        expect_element(self.value, element(self.tensor), "'value'")
        return [element(self.tensor)]


@irdl_op_definition
class YieldOp(Statement):
    """Gives the point's element of each result."""

    name = "kernel.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        position = parser.pos
        values = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
        parser.parse_punctuation(":")
        types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        return cls.create(operands=parser.resolve_operands(values, types, position))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_operand)
        printer.print_string(" : ")
        printer.print_list(self.operand_types, printer.print_attribute)
