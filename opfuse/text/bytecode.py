"""IR as plain data, which loads ten times as fast as text. Like MLIR's bytecode, it lists each attribute once.

It is for caches, and only the build of opfuse that wrote it may read it. Nothing is verified.
"""

import base64
import json
import struct
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from io import StringIO
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp
from xdsl.ir import Attribute, Block, BuiltinAttribute, Data, Operation, ParametrizedAttribute, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer

from opfuse.support.errors import Source
from opfuse.text.module import Module, make_context, name_exactly


class NotEncodable(Exception):
    """The IR has an op or an attribute of an unknown dialect, or uses a value before its definition."""


class Encoded(bytes):
    """A module's bytecode."""


def encode(module: ModuleOp) -> Encoded:
    """Returns the module as JSON. Equal modules give equal bytes."""
    encoder = _Encoder()
    root = encoder.op(module)
    return Encoded(json.dumps([list(encoder.table.entries), root], separators=(",", ":")).encode())


def decode(data: bytes, source: Source | None = None) -> Module:
    entries, root = json.loads(data)
    module = _Decoder(entries).op(root)
    assert isinstance(module, ModuleOp)
    return Module.adopt(module, source)


class AttributeTable:
    """Numbers attributes, so that equal ones have equal numbers. That is much faster than hashing them."""

    def __init__(self) -> None:
        self.entries: dict[tuple[Any, ...], int] = {}  # each is a class's name, and then its contents
        self._by_identity: dict[int, int] = {}
        self._kept: list[Attribute] = []  # so that no id is reused

    def number(self, attribute: Attribute) -> int:
        if (found := self._by_identity.get(id(attribute))) is None:
            entry = (_class_name(type(attribute)), *self._contents(attribute))
            found = self._by_identity[id(attribute)] = self.entries.setdefault(entry, len(self.entries))
            self._kept.append(attribute)
        return found

    def named(self, attributes: Mapping[str, Attribute]) -> list[str | int]:
        """Returns names and numbers in turn."""
        return [each for name, value in attributes.items() for each in (name, self.number(value))]

    def _contents(self, attribute: Any) -> Iterable[Any]:
        if not hasattr(attribute, "data") or isinstance(attribute, ParametrizedAttribute):
            return map(self.number, attribute.parameters)
        if type(data := attribute.data) in (bool, int, str):
            return [data]
        if type(attribute) is ArrayAttr:
            return map(self.number, data)
        if type(attribute) is DictionaryAttr:
            return self.named(data)
        if isinstance(data, float):
            return struct.pack("<d", data).hex(), "float"
        if isinstance(data, bytes):
            return base64.b64encode(data).decode(), "bytes"
        if isinstance(attribute, BuiltinAttribute):  # such as an affine map, which has a syntax of its own
            return str(attribute), "builtin"
        attribute.print_parameter(Printer(text := StringIO()))
        return text.getvalue(), "text"


@cache
def _class_name(kind: type) -> str:
    if getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind:
        raise NotEncodable(kind.__name__)
    return f"{kind.__module__} {kind.__name__}"


class _Encoder:
    def __init__(self) -> None:
        self.table, self._context = AttributeTable(), make_context()
        self._values: dict[SSAValue, int] = {}

    def op(self, op: Operation) -> list[Any]:
        if op._successors or not isinstance(op, self._context.get_optional_op(op.name) or ()):
            raise NotEncodable(op.name)
        try:
            operands = [self._values[each] for each in op._operands]
        except KeyError:
            raise NotEncodable(op.name) from None
        regions = [[self._block(block) for block in region.blocks] for region in op.regions]
        attributes = self.table.named(op.properties), self.table.named(op.attributes), self.table.number(op.location)
        return [op.name, operands, regions, self._define(op.results), *attributes]

    def _block(self, block: Block) -> list[Any]:
        return [self._define(block.args), *map(self.op, block.ops)]

    def _define(self, values: Sequence[SSAValue]) -> list[Any]:
        """Numbers the values, and returns their types and names in turn."""
        listed: list[Any] = []
        for value in values:
            self._values[value] = len(self._values)
            listed += self.table.number(value.type), value.name_hint
        return listed


class _Decoder:
    def __init__(self, entries: Sequence[Sequence[Any]]) -> None:
        self._context: Context = make_context()
        self._attributes: list[Attribute] = []
        self._values: list[SSAValue] = []
        for name, *contents in entries:
            self._attributes.append(self._attribute(name, contents))

    def _attribute(self, name: str, contents: Sequence[Any]) -> Attribute:
        module, _, short_name = name.partition(" ")
        kind: Any = getattr(sys.modules.get(module), short_name, None)
        if not (isinstance(kind, type) and issubclass(kind, Data | ParametrizedAttribute)):
            raise NotEncodable(name)
        if kind is DictionaryAttr:
            return DictionaryAttr(self._named(contents))
        if kind is ArrayAttr or issubclass(kind, ParametrizedAttribute):
            return kind.new(tuple([self._attributes[each] for each in contents]))
        match contents:
            case [text, "float"]:
                return kind.new(struct.unpack("<d", bytes.fromhex(text))[0])
            case [text, "bytes"]:
                return kind.new(base64.b64decode(text))
            case [text, "builtin"]:
                return Parser(self._context, text).parse_attribute()
            case [text, "text"]:
                return kind.new(kind.parse_parameter(Parser(self._context, text)))
        return kind.new(contents[0])

    def _named(self, listed: Sequence[Any]) -> dict[str, Attribute]:
        return {listed[at]: self._attributes[listed[at + 1]] for at in range(0, len(listed), 2)}

    def op(self, listed: Sequence[Any]) -> Operation:
        name, operands, regions, results, properties, attributes, location = listed
        if (kind := self._context.get_optional_op(name)) is None:
            raise NotEncodable(name)
        op = kind.__new__(kind)
        Operation.__init__(  # without the conversions of `create`, which these attributes have been through
            op,
            operands=[self._values[each] for each in operands],
            result_types=[self._attributes[each] for each in results[::2]],
            properties=self._named(properties),
            attributes=self._named(attributes),
            location=self._attributes[location],
            regions=[Region(list(map(self._block, blocks))) for blocks in regions],
        )
        self._define(op.results, results)
        return op

    def _block(self, listed: Sequence[Any]) -> Block:
        arguments, *ops = listed
        block = Block(arg_types=[self._attributes[each] for each in arguments[::2]])
        self._define(block.args, arguments)
        block.add_ops(list(map(self.op, ops)))
        return block

    def _define(self, values: Sequence[SSAValue], listed: Sequence[Any]) -> None:
        for value, name in zip(values, listed[1::2], strict=True):
            name_exactly(value, name)
            self._values.append(value)
