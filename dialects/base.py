"""The base classes of all ops: a shared assembly format, attributes as Python values, and verifier helpers."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple, Self

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.irdl import BaseAttr, IRDLOperation, OptionalDef, RangeLengthConstraint, RangeOf, VariadicDef, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.implicit import outside_implicit_builder
from opfuse.dialects.shapes import HasShapeRule, Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, rank, tensor_type
from opfuse.support.elements import Element, Kind
from opfuse.support.errors import counted, did_you_mean

_DESCRIPTIONS: dict[type, str] = {
    builtin.IntegerAttr: "an integer",
    builtin.FloatAttr: "a float",
    builtin.StringAttr: "a string",
    builtin.UnitAttr: "a flag",
    builtin.ArrayAttr: "a list",
    builtin.DictionaryAttr: "a dictionary",
    builtin.SymbolRefAttr: "a symbol",
    builtin.TensorType: "a tensor",
    builtin.IndexType: "an index",
}


def describe(attribute_class: type) -> str:
    return _DESCRIPTIONS.get(attribute_class) or f"a #{getattr(attribute_class, 'name', '')}"


def to_attribute(value: Any) -> Attribute:
    if isinstance(value, Attribute):
        return value
    if value is True:
        return builtin.UnitAttr()
    if isinstance(value, int):
        return _integer_attribute(value)
    if isinstance(value, float):
        return builtin.FloatAttr(value, builtin.f64)
    if isinstance(value, str):
        return builtin.StringAttr(value)
    if isinstance(value, Mapping):
        return builtin.DictionaryAttr(to_attributes(value))
    return builtin.ArrayAttr([to_attribute(item) for item in value])


@lru_cache(maxsize=1024, typed=True)  # xDSL builds and verifies four attributes for each
def _integer_attribute(value: int) -> Attribute:
    return builtin.IntegerAttr(value, 64)


def to_attributes(values: Mapping[str, Any]) -> dict[str, Attribute]:
    """Converts Python values to attributes, and omits those that are None or False."""
    present = {name: value for name, value in values.items() if value is not None and value is not False}
    return {name: to_attribute(value) for name, value in present.items()}


def from_attribute(attribute: Attribute | None) -> Any:
    match attribute:
        case builtin.UnitAttr():
            return True
        case builtin.IntegerAttr() | builtin.FloatAttr():
            return attribute.value.data
        case builtin.StringAttr():
            return attribute.data
        case builtin.ArrayAttr():
            return [from_attribute(item) for item in attribute]
        case builtin.DictionaryAttr():
            return {name: from_attribute(item) for name, item in attribute.data.items()}
    return attribute


def _normalize_attribute(attribute: Attribute, wanted: type) -> Attribute | None:
    """Converts an alternative spelling, such as `flag = true`, `eps = 1` or `array<i64: 1, 0>`, to the wanted class."""
    if isinstance(attribute, builtin.IntegerAttr):
        if wanted is builtin.UnitAttr and attribute.type == builtin.i1:
            return builtin.UnitAttr() if attribute.value.data else None
        if wanted is builtin.FloatAttr and attribute.type != builtin.i1:
            return to_attribute(float(attribute.value.data))
    if isinstance(attribute, builtin.DenseArrayBase) and wanted is builtin.ArrayAttr:
        return to_attribute(attribute.get_values())
    return attribute


def spelled_for(value: Any, wanted: type) -> bool:
    """Returns whether a Python value converts to an attribute of that class."""
    return value is None or value is False or isinstance(_normalize_attribute(to_attribute(value), wanted), wanted)


class Arity(NamedTuple):
    """The names, types and number of an op's operands or results. Only the last may be optional or variadic."""

    names: tuple[str, ...]
    classes: tuple[type, ...]
    least: int
    most: float

    @staticmethod
    def of(definitions: Sequence[tuple[str, Any]]) -> "Arity":
        names = tuple(name for name, _ in definitions)
        classes = tuple(_class_of(definition.constr) for _, definition in definitions)
        last = definitions[-1][1] if definitions else None
        if isinstance(last, OptionalDef):
            return Arity(names, classes, len(names) - 1, len(names))
        if isinstance(last, VariadicDef):
            return Arity(names, classes, len(names) - 1, float("inf"))
        return Arity(names, classes, len(names), len(names))

    def expectation(self, noun: str) -> str:
        if self.most == self.least:
            amount = counted(self.least, noun)
        else:
            amount = f"{self.least} or {'more' if self.most > len(self.names) else self.most} {noun}s"
        return f"{amount} ({', '.join(self.names)})" if self.names else amount

    def check(self, values: Sequence[SSAValue], noun: str) -> None:
        if not self.least <= len(values) <= self.most:
            raise VerifyException(f"expected {self.expectation(noun)}, got {len(values)}")
        for position, value in enumerate(values):
            declared = min(position, len(self.names) - 1)
            if not isinstance(value.type, self.classes[declared]):
                wanted = describe(self.classes[declared])
                raise VerifyException(f"expected {noun} '{self.names[declared]}' to be {wanted}, got {value.type}")


class Signature(NamedTuple):
    operands: Arity
    results: Arity
    attributes: dict[str, type]
    required: tuple[str, ...]
    regions: int


def _class_of(constraint: Any) -> type:
    """Returns the attribute class in an IRDL constraint, looking through the range and length constraints around it."""
    match constraint:
        case RangeLengthConstraint():
            return _class_of(constraint.constraint)
        case RangeOf():
            return _class_of(constraint.constr)
        case BaseAttr():
            return constraint.attr
    return Attribute


@cache
def signature(op_class: type[IRDLOperation]) -> Signature:
    definition = op_class.get_irdl_definition()
    return Signature(
        Arity.of(definition.operands),
        Arity.of(definition.results),
        {name: _class_of(each.constr) for name, each in definition.properties.items()},
        tuple(name for name, each in definition.properties.items() if not isinstance(each, OptionalDef)),
        len(definition.regions),
    )


class Op(IRDLOperation, HasShapeRule):
    """An op with the format `operands {attributes} : (types) -> types`, followed by its named regions."""

    @classmethod
    def create(
        cls, *, properties: Mapping[str, Attribute] = {}, attributes: Mapping[str, Attribute] = {}, **rest: Any
    ) -> Self:
        if not properties and not attributes:
            return super().create(**rest)
        known = signature(cls).attributes
        given = {**attributes, **properties}
        normalized = {name: _normalize_attribute(given[name], known[name]) for name in given if name in known}
        return super().create(
            properties={name: attribute for name, attribute in normalized.items() if attribute is not None},
            attributes={name: attribute for name, attribute in given.items() if name not in known},
            **rest,
        )

    @classmethod
    def of(
        cls,
        operands: Sequence[SSAValue],
        result_types: Sequence[Attribute] | None = None,
        *regions: Region,
        **attributes: Any,
    ) -> Self:
        """Builds the op from Python attribute values. Result types are inferred unless given."""
        properties = to_attributes(attributes)
        if result_types is None:
            with outside_implicit_builder():
                draft = cls.create(operands=operands, properties=properties)
            try:
                draft.check_operands()
                typed = zip(draft.result_shapes(Shapes()), draft.result_elements(), strict=False)
                result_types = [tensor_type(*pair) for pair in typed][: signature(cls).results.least or 1]
            finally:
                draft.erase()
        return cls.create(operands=operands, result_types=result_types, properties=properties, regions=regions)

    def option(self, name: str, default: Any = None) -> Any:
        """Returns an attribute as a Python value, or `default` if it is absent."""
        return from_attribute(self.properties[name]) if name in self.properties else default

    def options(self) -> dict[str, Any]:
        return {name: from_attribute(attribute) for name, attribute in self.properties.items()}

    def result_elements(self) -> Sequence[Element]:
        """Checks the operands' element types, and returns those of the results."""
        return [element(self.operands[0])]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [shapes[self.operands[0]]]

    def check_operands(self) -> None:
        """Checks the number and kinds of operands and attributes. It can run before the result types are inferred."""
        expected = signature(type(self))
        expected.operands.check(self.operands, "operand")
        for name in self.attributes:
            if "." not in name:  # as in MLIR, anyone may add attributes under a dialect's prefix
                raise VerifyException(f"has no attribute '{name}'{did_you_mean(name, expected.attributes)}")
        for name, wanted in expected.attributes.items():
            attribute = self.properties.get(name)
            if attribute is None and name in expected.required:
                raise VerifyException(f"expected the attribute '{name}', {describe(wanted)}")
            if attribute is not None and not isinstance(attribute, wanted):
                raise VerifyException(f"expected '{name}' to be {describe(wanted)}, got {attribute}")

    def check_regions(self) -> None:
        """Checks the contents of the regions. Their number has already been checked."""

    def check(self) -> None:
        """Verifies this op alone. It runs before xDSL's generic verifier, whose messages are harder to read."""
        self.check_operands()
        if len(self.regions) != (wanted_regions := signature(type(self)).regions):
            raise VerifyException(f"expected {counted(wanted_regions, 'region')}, got {len(self.regions)}")
        self.check_regions()
        signature(type(self)).results.check(self.results, "result")
        for result, wanted in zip(self.results, self.result_elements(), strict=False):
            if element(result) is not wanted:
                raise VerifyException(f"expected a result with {wanted} elements, got {result.type}")
        Shapes().visit(self)

    def verify_(self) -> None:
        self.check()

    def choice(self, name: str, choices: Collection[str]) -> Any:
        """Returns a string attribute, which must be one of `choices`, or None if it is absent."""
        chosen = self.option(name)
        if chosen is not None and chosen not in choices:
            listed = ", ".join(f'"{choice}"' for choice in choices)
            raise VerifyException(f"expected '{name}' to be one of {listed}, got \"{chosen}\"")
        return chosen

    def axis_of(self, value: SSAValue) -> int:
        """Returns the `axis` attribute as a non-negative axis of `value`."""
        return normalize_axes([self.option("axis")], rank(value))[0]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_argument() -> Parser.Argument:
            argument = parser.parse_argument()
            argument.location = parser.parse_optional_location()
            return argument

        operands = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        )
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":", " and then (operand types) -> result types")
        position = parser.pos
        types = parser.parse_function_type()
        regions = []
        for name, _ in cls.get_irdl_definition().regions:
            if parser.parse_optional_keyword(name.removesuffix("_region")) is None:
                regions.append(Region())
                continue
            arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
            regions.append(parser.parse_region(arguments))
        return cls.create(
            operands=parser.resolve_operands(operands or [], types.inputs.data, position),
            result_types=types.outputs.data,
            attributes=attributes,
            regions=regions,
        )

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_operand)
        printer.print_op_attributes(self.properties | self.attributes)
        printer.print_string(" : ")
        printer.print_function_type(self.operand_types, self.result_types)
        for (name, _), region in zip(self.get_irdl_definition().regions, self.regions, strict=True):
            if not region.blocks:
                continue
            with printer.indented():
                printer.print_string(f"\n{name.removesuffix('_region')}")
                with printer.in_parens():
                    printer.print_list(region.block.args, printer.print_block_argument)
                printer.print_string(" ")
                printer.print_region(region, print_entry_block_args=False)


class PureOp(Op):
    TAKES_FP8: ClassVar[bool] = False  # FP8 is storage, so most ops refuse it

    traits = traits_def(Pure())

    def check(self) -> None:
        super().check()
        for value in () if self.TAKES_FP8 else (*self.operands, *self.results):
            if element(value).is_fp8:
                raise VerifyException(f"cannot compute in {element(value)}: cast or dequantize it to a wider float")


class Statement(Op):
    """An op with no results."""

    def result_elements(self) -> Sequence[Element]:
        return []

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return []


def normalize_axes(axes: Sequence[object], rank: int) -> list[int]:
    normal = []
    for axis in axes:
        if type(axis) is not int or not -rank <= axis < rank:
            choices = f"an axis from {-rank} to {rank - 1}" if rank else "no axis for a tensor of rank 0"
            raise VerifyException(f"expected {choices}, got {axis}")
        normal.append(axis % rank)
    if len(set(normal)) != len(normal):
        raise VerifyException(f"expected distinct axes, got {list(axes)}")
    return normal


def expect_kind(value: SSAValue, kind: Kind, subject: str) -> Element:
    if element(value).kind not in kind:
        raise VerifyException(f"expected {subject} to have {kind.describe()} elements, got {value.type}")
    return element(value)


def expect_element(value: SSAValue, wanted: Element, subject: str) -> None:
    if element(value) is not wanted:
        raise VerifyException(f"expected {subject} to have {wanted} elements, got {value.type}")


def expect_rank(value: SSAValue, wanted: int, subject: str) -> None:
    if rank(value) != wanted:
        raise VerifyException(f"expected {subject} to have rank {wanted}, got {value.type}")


def expect_least_rank(value: SSAValue, least: int, subject: str) -> None:
    if rank(value) < least:
        raise VerifyException(f"expected {subject} to have rank {least} or more, got {value.type}")


def expect_positive(op: Op, name: str) -> None:
    """Checks that the attribute is positive and finite, if it is present."""
    if not 0 < op.option(name, 1) < math.inf:
        raise VerifyException(f"expected '{name}' to be positive and finite, got {op.option(name)}")


def common_element(values: Sequence[SSAValue], kind: Kind = Kind.ANY) -> Element:
    first = expect_kind(values[0], kind, "operands")
    for value in values[1:]:
        if element(value) is not first:
            raise VerifyException(f"expected operands of one element type, got {first} and {element(value)}")
    return first
