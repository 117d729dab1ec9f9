"""Parses the custom syntax of upstream MLIR's tensor dialects, for import-linalg.

Each op becomes an unregistered op with the operands and attributes of its generic form, so the importer reads both
forms alike. xDSL's own linalg and tensor dialects lack many of the ops, and much of the syntax, that MLIR prints today.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.parser import Parser, UnresolvedOperand

from opfuse.dialects.base import to_attribute

COMPARISONS = {  # in the order of their numbers in the generic form
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": (
        *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
        *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
    ),
}
_TESTS = ("math.isnan", "math.isinf", "math.isfinite")
_FLAGS = ("fastmath", "overflow", "exact", "nneg", "nofold", "to_nearest_even", "immutable", "mutable")
_STRUCTURED_CLAUSES = ("permutation", "dimensions", "dimension", "inclusive", "indexing_maps", "kind", "attrs")


class _Syntax:
    """Collects the parts of one op. Each public method reads the syntax of a group of ops."""

    def __init__(self, parser: Parser, name: str) -> None:
        self._parser, self._name = parser, name
        self.operands: list[SSAValue] = []
        self.types: list[Attribute] = []
        self.attributes: dict[str, Attribute] = {}
        self.regions: list[Region] = []

    def _resolve(self, operand: UnresolvedOperand, type: Attribute | None = None) -> SSAValue:
        """Adds an operand. Without a type, it has that of its definition."""
        if type is None:
            known = self._parser.ssa_values.get(operand.operand_name, ())
            type = known[min(operand.index, len(known) - 1)].type if known else builtin.IndexType()
        self.operands.append(self._parser.resolve_operand(operand, type))
        return self.operands[-1]

    def _unresolved(self) -> list[UnresolvedOperand]:
        parser = self._parser
        listed = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
        )
        return listed or []

    def _types(self) -> list[Attribute]:
        return list(self._parser.parse_comma_separated_list(Parser.Delimiter.NONE, self._parser.parse_type))

    def _typed_operands(self) -> list[SSAValue]:
        """`%a, %b : type, type`, or nothing."""
        names, position = self._unresolved(), self._parser.pos
        self._dictionary()
        if not names:
            return []
        self._parser.parse_punctuation(":")
        self.operands += (values := list(self._parser.resolve_operands(names, self._types(), position)))
        return values

    def _indices(self, delimiter: Parser.Delimiter = Parser.Delimiter.SQUARE) -> None:
        for each in self._parser.parse_comma_separated_list(delimiter, self._parser.parse_unresolved_operand):
            self._resolve(each, builtin.IndexType())

    def _mixed(self, name: str) -> None:
        """`[0, %i, 4]`: the numbers become an attribute, in which a marker stands for each operand."""

        def entry() -> int:
            if (operand := self._parser.parse_optional_unresolved_operand()) is None:
                return self._parser.parse_integer(allow_boolean=False)
            self._resolve(operand, builtin.IndexType())
            return builtin.DYNAMIC_INDEX

        self.attributes[name] = to_attribute(self._parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, entry))

    def _flags(self) -> None:
        """Skips flags such as `fastmath<fast>`, which only permit what opfuse does not do."""
        while self._parser.parse_optional_keyword_in(set(_FLAGS)):
            if self._parser.parse_optional_punctuation("<"):
                self._parser.parse_comma_separated_list(Parser.Delimiter.NONE, self._parser.parse_identifier)
                self._parser.parse_punctuation(">")

    def _dictionary(self) -> None:
        self.attributes |= self._parser.parse_optional_attr_dict()

    def _signature(self) -> list[Attribute]:
        """`{attributes} : type`, with any further types after commas, `to` or `into`."""
        self._dictionary()
        self._parser.parse_punctuation(":")
        types = self._types()
        if self._parser.parse_optional_keyword_in({"to", "into"}):
            types.append(self._parser.parse_type())
        return types

    def _converted(self, source: UnresolvedOperand) -> None:
        """The signature of an op from one tensor, its first operand, to another."""
        types = self._signature()
        self.operands.insert(0, self._parser.resolve_operand(source, types[0]))
        self.types = types[-1:]

    def _function_type(self, names: Sequence[UnresolvedOperand]) -> None:
        self._dictionary()
        self._parser.parse_punctuation(":")
        position, type = self._parser.pos, self._parser.parse_function_type()
        self.operands += self._parser.resolve_operands(names, type.inputs.data, position)
        self.types = list(type.outputs)

    def arithmetic(self) -> None:
        if choices := COMPARISONS.get(self._name):
            start, word = self._parser.pos, self._parser.parse_identifier()
            if word not in choices:
                self._parser.raise_error(f"expected one of {', '.join(choices)}", start)
            self.attributes["predicate"] = to_attribute(choices.index(word))
            self._parser.parse_punctuation(",")
        names = self._unresolved()
        self._flags()
        if (word := self._parser._current_token.text).isidentifier():  # such as a rounding mode
            self._parser.raise_error(f"'{self._name}' is not supported with '{word}'")
        types = self._signature()
        for number, name in enumerate(names):
            if self._name == "arith.select":
                self._resolve(name, types[-1] if number else None)
            else:
                self._resolve(name, types[min(number, len(types) - 1)])
        self.types = [types[0] if self._name == "math.fpowi" else types[-1]]
        if choices or self._name in _TESTS:
            shape = types[0].get_shape() if isinstance(types[0], builtin.TensorType) else None
            self.types = [builtin.i1 if shape is None else builtin.TensorType(builtin.i1, shape)]

    def structured(self) -> None:
        """A linalg op. Its clauses come in an order that differs from op to op, so any order is taken."""
        start = self._parser.pos
        parser, groups, payload = self._parser, dict[str, list[SSAValue]](ins=[], outs=[]), None
        if parser._current_token.text == "<":
            self._clause("kind")
        elif parser._current_token.text.startswith("#"):  # an alias of the attributes
            trait = parser.parse_attribute()
            self.attributes |= trait.data if isinstance(trait, builtin.DictionaryAttr) else {}
        while True:
            if word := parser.parse_optional_keyword_in(set(groups)):
                with parser.in_parens():
                    groups[word] = self._typed_operands()
            elif word := parser.parse_optional_keyword_in(set(_STRUCTURED_CLAUSES)):
                self._clause(word)
            elif parser._current_token.text == "{" and not any(groups.values()) and self._name in _HAVE_PAYLOADS:
                payload = self._payload()
            elif parser._current_token.text == "{" and not (any(groups.values()) and self._name in _HAVE_REGIONS):
                self._dictionary()
            else:
                break
        if not any(groups.values()):  # an op with a syntax of its own, such as linalg.pack
            parser.raise_error(f"'{self._name}' is not supported: expected `ins` or `outs`", start)
        self.operands = [*groups["ins"], *groups["outs"]]
        self.types = [each.type for each in groups["outs"] if isinstance(each.type, builtin.TensorType)]
        if payload is not None:
            reads = [*groups["outs"], *groups["ins"]] if self._name == "linalg.reduce" else groups["ins"]
            self.regions = [_region_of(payload, self.operands, reads)]
        elif self._name in _HAVE_PAYLOADS:
            arguments = parser.parse_comma_separated_list(Parser.Delimiter.PAREN, self._argument)
            self.regions = [parser.parse_region(arguments)]
        elif self._name in _HAVE_REGIONS:
            self.regions = [parser.parse_region()]
        if parser.parse_optional_punctuation("->"):
            start = parser.pos
            listed = parser.parse_optional_comma_separated_list(Parser.Delimiter.PAREN, parser.parse_type)
            if (self._types() if listed is None else listed) != self.types:
                parser.raise_error("expected the types of the tensors in `outs`", start)

    def _argument(self) -> Parser.Argument:
        argument = self._parser.parse_argument()
        self._parser.parse_optional_location()
        return argument

    def _payload(self) -> tuple[type[Operation], dict[str, Attribute]]:
        """`{ arith.addf }`, the short form of a region."""
        with self._parser.in_braces():
            return foreign_op(self._parser.parse_identifier()), self._parser.parse_optional_attr_dict()

    def _clause(self, word: str) -> None:
        parser = self._parser
        if word in ("dimension", "inclusive"):
            with parser.in_parens():
                self.attributes[word] = to_attribute(int(parser.parse_integer()))
            return
        parser.parse_optional_punctuation("=")
        if word == "attrs":
            self._dictionary()
        elif word == "kind" and parser.parse_optional_punctuation("<"):
            self.attributes[word] = to_attribute(parser.parse_identifier())
            parser.parse_punctuation(">")
        else:
            self.attributes[word] = parser.parse_attribute()

    def terminator(self) -> None:
        self._typed_operands()

    def index(self) -> None:
        self.attributes["dim"] = to_attribute(self._parser.parse_integer())
        self.types = self._signature()

    def assertion(self) -> None:
        self._resolve(self._parser.parse_unresolved_operand(), builtin.i1)
        self._parser.parse_punctuation(",")
        self.attributes["msg"] = to_attribute(self._parser.parse_str_literal())

    def affine(self) -> None:
        self.attributes["map"] = self._parser.parse_attribute()
        self._indices(Parser.Delimiter.PAREN)
        if self._parser._current_token.text == "[":
            self._indices()
        self.types = [builtin.IndexType()]

    def empty(self) -> None:
        self._indices(Parser.Delimiter.PAREN)
        self.types = self._signature()

    def listed(self) -> None:
        """tensor.from_elements, tensor.splat and tensor.generate: operands, and then the result's type."""
        for name in self._unresolved():
            self._resolve(name)
        if self._parser._current_token.text == "[":
            self._indices()
        if self._name == "tensor.generate":
            self.regions = [self._parser.parse_region()]
        self.types = self._signature()

    def cast(self) -> None:
        self._converted(self._parser.parse_unresolved_operand())

    def regrouping(self) -> None:
        source = self._parser.parse_unresolved_operand()
        self.attributes["reassociation"] = self._parser.parse_attribute()
        if self._parser.parse_optional_keyword("output_shape"):
            self._mixed("static_output_shape")
        self._converted(source)

    def reshape(self) -> None:
        source = self._parser.parse_unresolved_operand()
        with self._parser.in_parens():
            shape = self._parser.parse_unresolved_operand()
        self._function_type([source, shape])

    def concat(self) -> None:
        self._parser.parse_keyword("dim")
        with self._parser.in_parens():
            self.attributes["dim"] = to_attribute(self._parser.parse_integer())
        self._function_type(self._unresolved())

    def slice(self) -> None:
        source = self._parser.parse_unresolved_operand()
        if self._name == "tensor.insert_slice":
            self._parser.parse_keyword("into")
            self._resolve(self._parser.parse_unresolved_operand())
        for name in ("static_offsets", "static_sizes", "static_strides"):
            self._mixed(name)
        self._converted(source)

    def element(self) -> None:
        """tensor.extract and tensor.insert."""
        self._resolve(self._parser.parse_unresolved_operand())
        if self._name == "tensor.insert":
            self._parser.parse_keyword("into")
            self._resolve(self._parser.parse_unresolved_operand())
        accessed, start = self.operands[-1].type, self._parser.pos
        self._indices()
        if self._signature() != [accessed] or not isinstance(accessed, builtin.TensorType):
            self._parser.raise_error(f"expected a tensor, and after the indices its type, {accessed}", start)
        self.types = [accessed if self._name == "tensor.insert" else accessed.element_type]

    def pad(self) -> None:
        source = self._parser.parse_unresolved_operand()
        self._flags()
        for side in ("low", "high"):
            self._parser.parse_keyword(side)
            self._mixed(f"static_{side}")
        self.regions = [self._parser.parse_region()]
        self._converted(source)

    def global_(self) -> None:
        """`ml_program.global private @w(dense<...> : type) : type`, or `util.global private @w = dense<...> : type`."""
        parser = self._parser
        parser.parse_optional_visibility_keyword()
        self._flags()
        self.attributes["sym_name"] = parser.parse_symbol_name()
        self._dictionary()
        if parser.parse_optional_punctuation("("):
            self.attributes["value"] = parser.parse_attribute()
            parser.parse_punctuation(")")
        if parser.parse_optional_punctuation(":"):
            parser.parse_type()
        if parser.parse_optional_punctuation("="):
            self.attributes["value"] = parser.parse_attribute()

    def load(self) -> None:
        self._flags()
        self.attributes["global"] = builtin.SymbolRefAttr(self._parser.parse_symbol_name())
        self.types = self._signature()


def _region_of(
    payload: tuple[type[Operation], dict[str, Attribute]], operands: Sequence[SSAValue], reads: Sequence[SSAValue]
) -> Region:
    """Returns the region that applies one scalar op to the elements of `reads`: the inputs, after any init."""
    block = Block(arg_types=[getattr(each.type, "element_type", each.type) for each in operands])
    arguments = [*block.args[-1:], *block.args[:-1]] if len(reads) == len(operands) else block.args[: len(reads)]
    op = payload[0].create(operands=arguments, result_types=block.arg_types[-1:], properties=payload[1])
    block.add_ops([op, foreign_op("linalg.yield").create(operands=op.results)])
    return Region(block)


_HAVE_PAYLOADS = ("linalg.map", "linalg.reduce")
_HAVE_REGIONS = ("linalg.generic", "tm_tensor.scan", *_HAVE_PAYLOADS)
_READERS: dict[str, Callable[[_Syntax], None]] = {  # by op, or by dialect
    **dict.fromkeys(["arith", "math"], _Syntax.arithmetic),
    **dict.fromkeys(["linalg", "tm_tensor.scan", "tm_tensor.attention"], _Syntax.structured),
    **dict.fromkeys(["linalg.yield", "tensor.yield", "tm_tensor.yield"], _Syntax.terminator),
    **dict.fromkeys(["affine.apply", "affine.min", "affine.max"], _Syntax.affine),
    **dict.fromkeys(["tensor.from_elements", "tensor.splat", "tensor.generate"], _Syntax.listed),
    **dict.fromkeys(["tensor.expand_shape", "tensor.collapse_shape"], _Syntax.regrouping),
    **dict.fromkeys(["tensor.extract_slice", "tensor.insert_slice"], _Syntax.slice),
    **dict.fromkeys(["tensor.extract", "tensor.insert"], _Syntax.element),
    **dict.fromkeys(["ml_program.global", "util.global"], _Syntax.global_),
    **dict.fromkeys(["ml_program.global_load", "ml_program.global_load_const", "util.global.load"], _Syntax.load),
    "linalg.index": _Syntax.index,
    "cf.assert": _Syntax.assertion,
    "tensor.empty": _Syntax.empty,
    "tensor.cast": _Syntax.cast,
    "tensor.reshape": _Syntax.reshape,
    "tensor.concat": _Syntax.concat,
    "tensor.pad": _Syntax.pad,
}


def is_upstream(name: str) -> bool:
    """Returns whether an op of that name is import-linalg's to translate, or to refuse."""
    return name in _READERS or name.partition(".")[0] in _READERS


@cache
def foreign_op(name: str) -> type[Operation]:
    """Returns the class of an unregistered op, which also parses the op's custom syntax."""

    def parse(cls: Any, parser: Parser) -> Operation:
        syntax = _Syntax(parser, name)
        (_READERS.get(name) or _READERS[name.partition(".")[0]])(syntax)
        op: Operation = cls.create(
            operands=syntax.operands, result_types=syntax.types, properties=syntax.attributes, regions=syntax.regions
        )
        return op

    return type("ForeignOp", (builtin.UnregisteredOp.with_name(name),), {"parse": classmethod(parse)})
