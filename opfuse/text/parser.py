"""Extends xDSL's parser: it gives every op a location, reports clearer errors, and fixes what xDSL misreads."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from xdsl.dialects import arith, builtin, func
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue, TypeAttribute
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Position, Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

from opfuse.dialects.locations import error_at, file_location, name_of, place_of
from opfuse.dialects.opf import BroadcastOp
from opfuse.dialects.values import MAX_SPLAT_ELEMENTS
from opfuse.support.collector import collector_paused
from opfuse.support.errors import OpfuseError, Source, did_you_mean, quoting
from opfuse.text import dense
from opfuse.text.foreign import STABLEHLO_DIALECTS
from opfuse.text.module import Module, make_context, name_exactly
from opfuse.text.nesting import MAX_ALIAS_PARTS, MAX_NESTING, TOO_DEEP, AliasSizes, check_brackets
from opfuse.text.resources import Resources
from opfuse.text.upstream import foreign_op, is_upstream
from opfuse.text.verify import verify

MAX_CONSTANT_ELEMENTS = 2**24
_IREE_FUNCTIONS: dict[str, type[Operation]] = {
    "util.func": func.FuncOp,
    "util.return": func.ReturnOp,
    "util.call": func.CallOp,
}
_PRETTY_FORM = (
    "expected StableHLO in generic form: use opfuse.from_jax(fn, *args), or print "
    "jax.jit(fn).lower(*args).compiler_ir().operation.get_asm(print_generic_op_form=True)"
)
_SIMPLE_TENSOR = re.compile(r"tensor<[\w?]*>")
_AFFINE_OPERATOR = re.compile(r"[-+*]|div|mod")

# Matches the same strings as xDSL's pattern, which takes exponential time on an unterminated one.
MLIRLexer._unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')


class _Lexer(MLIRLexer):
    _fractional_suffix_regex = re.compile(r"\.[0-9]*([eE][+-]?[0-9]+)?|[eE][+-]?[0-9]+")  # xDSL's refuses 1e-5

    def _lex_string_literal(self, start_pos: Position) -> MLIRToken:
        """Lexes escaped UTF-8, such as "mod\\C3\\A8le", as a string. xDSL takes any non-ASCII escape for bytes."""
        token = super()._lex_string_literal(start_pos)
        if token.kind is MLIRTokenKind.BYTES_LIT:
            with suppress(UnicodeDecodeError):
                StringLiteral.from_span(token.span).bytes_contents.decode()
                return Token(MLIRTokenKind.STRING_LIT, token.span)
        return token


class _Parser(Parser):
    def __init__(self, source: Source, allow_unregistered: bool) -> None:
        self._resources, self._allows_unregistered = Resources(source.text), allow_unregistered
        super().__init__(make_context(), source.text[: self._resources.start], source.name)
        self._parser_state.lexer = _Lexer(self.lexer.input)
        self._resume_from(0)
        self.ctx.allow_unregistered = True  # for StableHLO's attributes; _get_op_by_name is stricter with ops
        self._dialects = {op.dialect_name() for op in self.ctx.loaded_ops}
        self._source = source
        self._file = builtin.StringAttr(source.name)
        self._has_large_splats = False
        self._tensor_types: dict[str, TypeAttribute] = {}
        self._alias_sizes = AliasSizes()

    def parse_operation(self) -> Operation:
        place = self._source.locate(self.pos)
        op = super().parse_operation()
        if place_of(op.location) is None:
            op.location = builtin.FileLineColLoc(self._file, builtin.IntAttr(place.line), builtin.IntAttr(place.column))
        return op

    def _parse_alias_def(self) -> None:
        name = self._current_token
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        if self._alias_sizes.fits(value := self.attribute_aliases[name.text]):
            return
        if not isinstance(value, builtin.CallSiteLoc | builtin.FusedLoc | builtin.NameLoc):
            limits = f"{MAX_NESTING} levels and {MAX_ALIAS_PARTS:,} parts"
            self.raise_error(f"expected {name.text} to expand to at most {limits}", name.span)
        place = place_of(value)  # diagnostics show only this frame of a call stack
        self.attribute_aliases[name.text] = file_location(place) if place else builtin.UnknownLoc()

    def _parse_builtin_affine_map(self) -> Any:
        return self._limit_operators(self.pos, super()._parse_builtin_affine_map())

    def _parse_builtin_affine_set(self) -> Any:
        return self._limit_operators(self.pos, super()._parse_builtin_affine_set())

    def _limit_operators(self, start: int, parsed: Attribute) -> Attribute:
        """Rejects a long affine expression. Each operator adds a level of nesting that `check_brackets` cannot see."""
        if len(_AFFINE_OPERATOR.findall(self._source.text, start, self.pos)) > MAX_NESTING:
            self.raise_error(f"expected at most {MAX_NESTING} operators", start)
        return parsed

    def parse_optional_str_literal(self) -> str | None:
        """Parses a string that must be text, such as a location's file name. Invalid UTF-8 becomes U+FFFD."""
        data = self.parse_optional_bytes_literal()
        return super().parse_optional_str_literal() if data is None else data.decode(errors="replace")

    def _parse_optional_builtin_attr(self) -> Attribute | None:
        """Parses a builtin attribute. A string that is not UTF-8 becomes a `BytesAttr`."""
        data = self.parse_optional_bytes_literal()
        return super()._parse_optional_builtin_attr() if data is None else builtin.BytesAttr(data)

    def parse_optional_type(self) -> TypeAttribute | None:
        """Parses a type, with a cache of tensor types, since most of a file repeats the same few."""
        match = _SIMPLE_TENSOR.match(self._source.text, self.pos)
        if match and match[0] in self._tensor_types:
            self._resume_from(match.end())
            return self._tensor_types[match[0]]
        parsed = super().parse_optional_type()
        if match and isinstance(parsed, builtin.TensorType):
            self._tensor_types[match[0]] = parsed
        return parsed

    def resolve_operand(self, operand: UnresolvedOperand, type: Attribute) -> Any:
        name = operand.operand_name
        if name not in self.ssa_values:  # xDSL would wait for a later definition, and so allow cycles
            hint = did_you_mean(f"%{name}", (f"%{known}" for known in self.ssa_values))
            self.raise_error(f"%{name} is not defined before this use{hint}", operand.span)
        return super().resolve_operand(operand, type)

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        super()._register_ssa_definition(name, values, span)
        in_function = self._parser_state.dialect_stack[-1] == "func"
        if values and isinstance(values[0], BlockArgument) and (in_function or not name.isdigit()):
            name_exactly(values[0], name)

    def _get_op_by_name(self, name: str) -> type[Operation]:
        found = _IREE_FUNCTIONS.get(name) or self.ctx.get_optional_op(
            name, dialect_stack=self._parser_state.dialect_stack
        )
        if found and not issubclass(found, builtin.UnregisteredOp):
            return found
        start = self._source.text.rfind(name, 0, self.pos)
        is_generic = start <= 0 or self._source.text[start - 1] == '"'
        if is_upstream(name) and "." in name:
            return foreign_op(name)
        if found and name.startswith(STABLEHLO_DIALECTS):
            return found if is_generic else self.raise_error(_PRETTY_FORM, start)
        is_unregistered = "." in name and name.partition(".")[0] not in self._dialects
        if found and is_generic and is_unregistered and self._allows_unregistered:
            return found
        known = [op.name for op in self.ctx.loaded_ops if not issubclass(op, builtin.UnregisteredOp)]
        hint = did_you_mean(name if "." in name else f"opf.{name}", known)
        if is_unregistered:
            form = "" if is_generic else ", if it is in generic form"
            hint = f"; load its plug-in, or keep it with --allow-unregistered-dialect{form}{hint}"
        self.raise_error(f"unknown op '{name}'{hint}", start if start >= 0 else self.pos)

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> builtin.DenseIntOrFPElementsAttr:
        """Parses the type before the elements, so that an oversized literal is refused without being decoded.

        A large splat keeps a single element, until `_broadcast_large_splat` replaces its op.
        """
        literal = dense.DENSE_LITERAL.match(self._source.text, start := self.pos)
        if literal is None:
            self.raise_error("expected dense<...> to hold a number, a list of numbers or a hexadecimal string")
        self._resume_from(literal.end())
        if type is None:
            self.parse_punctuation(":", " and a type after dense<...>")
            type_start, type = self.pos, self._parse_dense_literal_type()
        else:
            type_start = start
        count, of = math.prod(type.get_shape()), type.element_type
        if isinstance(of, builtin.ComplexType):
            self.raise_error(f"expected real numbers: {of} is not supported", type_start)
        hint = "pass a larger one as an argument"
        too_large = f"expected a constant of at most {MAX_CONSTANT_ELEMENTS:,} elements; {hint}"
        if count > MAX_CONSTANT_ELEMENTS and dense.is_list(literal[1]):
            self.raise_error(too_large, type_start)
        try:
            data = dense.decode(literal[1], type.get_shape(), of)
        except dense.LiteralError as error:
            self.raise_error(str(error), literal.start(1) + error.offset)
        if len(data) > of.compile_time_size:
            if count > MAX_CONSTANT_ELEMENTS:
                self.raise_error(too_large, type_start)
        elif count > MAX_SPLAT_ELEMENTS:
            self._has_large_splats = True
        else:
            data *= count
        return builtin.DenseIntOrFPElementsAttr(type, builtin.BytesAttr(data))

    def _parse_builtin_dense_resource_attr(self) -> Any:
        """Parses `dense_resource<name> : type` as the dense constant that it stands for."""
        with self.in_angle_brackets():
            start, name = self.pos, self.parse_optional_str_literal() or self.parse_identifier()
        self.parse_punctuation(":", " and a type after dense_resource<...>")
        type = self._parse_dense_literal_type()
        try:
            data = self._resources.contents(name)
        except (KeyError, ValueError):
            self.raise_error(f"the file has no data for the resource '{name}'; print it without eliding any", start)
        if len(data) != (size := math.prod(type.get_shape()) * type.element_type.compile_time_size):
            self.raise_error(f"expected the resource '{name}' to have {size:,} bytes, got {len(data):,}", start)
        return builtin.DenseIntOrFPElementsAttr(type, builtin.BytesAttr(data))

    def _parse_location(self) -> builtin.LocationAttr:
        """Also accepts three forms that MLIR prints and xDSL rejects: ranges, fused metadata, and forward aliases."""
        token = self._current_token
        if token.kind is MLIRTokenKind.HASH_IDENT and token.text not in self.attribute_aliases:
            self._consume_token()
            return builtin.UnknownLoc()
        if self.parse_optional_keyword("fused"):
            if self.parse_optional_punctuation("<"):
                self.parse_attribute()
                self.parse_punctuation(">")
            parts = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
            return builtin.FusedLoc(builtin.ArrayAttr(parts), builtin.NoneAttr())
        parsed = super()._parse_location()
        if isinstance(parsed, builtin.FileLineColLoc) and self.parse_optional_keyword("to"):
            self.parse_optional_integer()
            self.parse_punctuation(":")
            self.parse_integer()
        return parsed

    def parse_all(self) -> builtin.ModuleOp:
        if self._current_token.kind is MLIRTokenKind.EOF:
            return builtin.ModuleOp([])
        try:
            module = self.parse_module()
            for op in list(module.walk()) if self._has_large_splats else ():
                _broadcast_large_splat(op)
            return module
        except RecursionError:  # the caller's stack was already deep
            self.raise_error(TOO_DEEP)
        except MemoryError:
            self.raise_error("a constant is too large for memory")
        except (DiagnosticException, ValueError, OverflowError, AssertionError, NotImplementedError) as error:
            # xDSL's attributes raise these for bad contents, without a position.
            self.raise_error(str(error).partition("\n")[0] or "malformed attribute or type")


def _broadcast_large_splat(op: Operation) -> None:
    value = op.get_attr_or_prop("value")
    if isinstance(value, builtin.DenseIntOrFPElementsAttr) and len(value) < math.prod(value.get_shape()):
        if name_of(op) not in ("arith.constant", "stablehlo.constant") or op.result_types != (value.type,):
            raise error_at(op, f"expected to be a constant of type {value.type}")
        scalar_type = builtin.TensorType(value.get_element_type(), ())
        scalar = arith.ConstantOp(builtin.DenseIntOrFPElementsAttr(scalar_type, value.data))
        broadcast = BroadcastOp.of([scalar.result], op.result_types)
        scalar.location = broadcast.location = op.location
        Rewriter.replace_op(op, [scalar, broadcast])


@collector_paused()
def parse_source(source: Source, allow_unregistered: bool = False) -> Module:
    with quoting(source):
        check_brackets(source)
        try:
            module = Module.adopt(_Parser(source, allow_unregistered).parse_all(), source)
        except ParseError as error:
            message = error.msg[:1].lower() + error.msg[1:].rstrip("!.")
            if message == "could not parse entire input":
                message = "expected an op, such as func.func"
            raise OpfuseError(message, source.locate(min(error.span.start, len(source.text)))) from None
        verify(module)
    return module


def parse(text: str, *, allow_unregistered: bool = False) -> Module:
    """Parses and verifies a program at any of the three levels. `allow_unregistered` admits ops of unknown dialects."""
    if not isinstance(text, str):
        raise OpfuseError(f"expected the program's text, got {type(text).__name__}; load() reads a file")
    return parse_source(Source("<string>", text.removeprefix("\ufeff")), allow_unregistered)


def load(path: str | Path, *, allow_unregistered: bool = False) -> Module:
    """Parses and verifies the program in a file."""
    return parse_source(Source.read(path), allow_unregistered)
