"""The schema of a plug-in's op: one line that gives its operands, attributes and results, and so its shape rule.

    mylib.pool(x: float[..., n], window: int = 2) -> float[..., n // window]

The syntax is that of a Python signature. docs/extending.md describes it.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape, maximum, minimum
from opfuse.support.elements import ELEMENTS, Element, Kind
from opfuse.support.errors import OpfuseError, did_you_mean

KINDS = {"float": Kind.FLOAT, "integer": Kind.INTEGER, "number": Kind.NUMBER, "any": Kind.ANY}
BATCH = "batch"  # the name of the one size that stands for all the axes of `...`

_ELEMENTS = {each.name: each for each in ELEMENTS}
_ATTRIBUTE_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool}
_FUNCTIONS: dict[object, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    "min": minimum,
    "max": maximum,
}


@dataclass(frozen=True)
class TensorSchema:
    name: str
    element: str  # an element type, or a kind such as "float" or "float2" that stands for one type throughout the op
    is_batched: bool  # whether its sizes begin with `...`
    sizes: tuple[ast.expr, ...]


class AttributeSchema(NamedTuple):
    type: type
    default: Any  # None if the attribute is required


class Inferred(NamedTuple):
    """What a schema makes of its operands' shapes."""

    batch: Shape  # the broadcast of the operands' `...`
    sizes: dict[str, Dim]
    results: list[Shape]


@dataclass(frozen=True)
class Schema:
    name: str
    operands: tuple[TensorSchema, ...]
    attributes: Mapping[str, AttributeSchema]
    results: tuple[TensorSchema, ...]

    @property
    def size_names(self) -> list[str]:
        """The sizes that the operands define, by naming one alone along an axis."""
        alone = (size.id for operand in self.operands for size in operand.sizes if isinstance(size, ast.Name))
        return [name for name in dict.fromkeys(alone) if name not in self.attributes]

    def with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the value of every attribute."""
        return {name: given.get(name, each.default) for name, each in self.attributes.items()}

    def result_elements(self, given: Sequence[Element]) -> list[Element]:
        """Checks the operands' element types, and returns those of the results."""
        bound = dict(_ELEMENTS)
        for operand, found in zip(self.operands, given, strict=True):
            kind = KINDS.get(operand.element.rstrip("0123456789"), Kind.ANY)
            wanted = bound.setdefault(operand.element, found) if found.kind in kind else kind.describe()
            if found is not wanted:
                raise VerifyException(f"expected '{operand.name}' to have {wanted} elements, got {found}")
        return [bound[result.element] for result in self.results]

    def infer(self, given: Sequence[Shape], attributes: Mapping[str, Any], shapes: Shapes) -> Inferred:
        """Runs the shape rule, and adds its requirements to `shapes`."""
        batches: list[Shape] = []
        axes: list[tuple[ast.expr, Dim, str]] = []
        for operand, shape in zip(self.operands, given, strict=True):
            leading = len(shape) - len(operand.sizes)
            if leading < 0 or (leading and not operand.is_batched):
                wanted = f"rank {len(operand.sizes)}{' or more' * operand.is_batched}"
                raise VerifyException(f"expected '{operand.name}' to have {wanted}, got rank {len(shape)}")
            batches.append(shape[:leading])
            for axis, size in enumerate(operand.sizes, leading):
                axes.append((size, shape[axis], f"dimension {axis} of '{operand.name}'"))
        known: dict[str, Any] = self.with_defaults(attributes)
        for size, found, subject in sorted(axes, key=lambda each: not isinstance(each[0], ast.Name)):
            if isinstance(size, ast.Name):
                known[size.id] = shapes.equal(found, known.get(size.id, found), subject)
            else:
                shapes.equal(found, _evaluate(size, known), subject)
        batch, results = shapes.broadcast(*batches), []
        for result in self.results:
            sizes = [_evaluate(size, known) for size in result.sizes]
            for written, value in zip(result.sizes, sizes, strict=True):
                if not isinstance(written, ast.Name) or written.id in self.attributes:
                    shapes.require(value, "at least", 0, f"the size {ast.unparse(written)}")
            results.append((*(batch if result.is_batched else ()), *sizes))
        return Inferred(batch, {name: known[name] for name in self.size_names}, results)


def _operation(size: ast.expr) -> tuple[Callable[[Dim, Dim], Dim] | None, Sequence[ast.expr]]:
    """Returns the function that a compound size applies, or None if it is not one, and its two operands."""
    if isinstance(size, ast.BinOp):
        return _FUNCTIONS.get(type(size.op)), (size.left, size.right)
    if isinstance(size, ast.Call) and len(size.args) == 2 and not size.keywords:
        return _FUNCTIONS.get(ast.unparse(size.func)), size.args
    return None, ()


def _evaluate(size: ast.expr, known: Mapping[str, Dim]) -> Dim:
    if isinstance(size, ast.Name):
        return known[size.id]
    function, operands = _operation(size)
    if function is None:
        return int(ast.literal_eval(size))
    left, right = (_evaluate(each, known) for each in operands)
    if function is operator.floordiv and right == 0:
        raise VerifyException(f"divides a size by zero in {ast.unparse(size)}")
    return function(left, right)


def parse_schema(text: str) -> Schema:
    """Parses and checks a schema. A mistake is an OpfuseError without a location."""
    head = re.fullmatch(r"\s*([a-z_]\w*\.[a-z_]\w*)(\(.*)", text, re.S | re.A) if isinstance(text, str) else None
    try:
        (function,) = ast.parse(f"def op{head[2].strip() if head else ''}: pass").body
        if not (head and isinstance(function, ast.FunctionDef) and function.returns):
            raise ValueError
    except (SyntaxError, ValueError, RecursionError):
        example = "mylib.norm(x: float[..., n], eps: float = 1e-5) -> float[..., n]"
        raise OpfuseError(f"expected a schema such as '{example}', got {text!r}") from None
    return _Reader(head[1]).schema(function.args, function.returns)


class _Reader:
    """Turns the syntax tree of a signature into a schema."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _fail(self, message: str) -> NoReturn:
        raise OpfuseError(f"in the schema of '{self._name}': {message}")

    def schema(self, parameters: ast.arguments, returns: ast.expr) -> Schema:
        if parameters.vararg or parameters.kwarg or parameters.posonlyargs:
            self._fail("expected a fixed list of operands and attributes")
        defaults = [*[None] * (len(parameters.args) - len(parameters.defaults)), *parameters.defaults]
        listed = [*parameters.args, *parameters.kwonlyargs]
        operands, attributes = [], {}
        for parameter, default in zip(listed, [*defaults, *parameters.kw_defaults], strict=True):
            if isinstance(parameter.annotation, ast.Subscript) and default is None:
                operands.append(self._tensor(parameter.arg, parameter.annotation))
            else:
                attributes[parameter.arg] = self._attribute(parameter, default)
        types = returns.elts if isinstance(returns, ast.Tuple) else [returns]
        results = [self._tensor(f"out{number}" if types[1:] else "out", each) for number, each in enumerate(types)]
        if not operands or not results:
            self._fail("expected at least one operand and one result")
        schema = Schema(self._name, tuple(operands), attributes, tuple(results))
        names = [BATCH, *(each.name for each in results), *(each.arg for each in listed), *schema.size_names]
        for name in names:
            if names.count(name) > 1 or not name.isascii():
                self._fail(f"the name '{name}' is {'taken' if name.isascii() else 'not ASCII'}")
        self._check_references(schema)
        return schema

    def _tensor(self, name: str, type: ast.expr) -> TensorSchema:
        if not isinstance(type, ast.Subscript):
            self._fail(f"expected a tensor such as float[..., n], got {ast.unparse(type)}")
        element = ast.unparse(type.value)
        if element not in _ELEMENTS and element.rstrip("0123456789") not in KINDS:
            self._fail(f"expected one of {', '.join([*KINDS, *_ELEMENTS])}, got {element}")
        sizes = type.slice.elts if isinstance(type.slice, ast.Tuple) else [type.slice]
        is_batched = bool(sizes) and ast.unparse(sizes[0]) == "..."
        return TensorSchema(name, element, is_batched, tuple(sizes[is_batched:]))

    def _attribute(self, parameter: ast.arg, default: ast.expr | None) -> AttributeSchema:
        wanted = _ATTRIBUTE_TYPES.get(ast.unparse(parameter.annotation) if parameter.annotation else "")
        if wanted is None:
            self._fail(f"expected '{parameter.arg}' to be an int, a float, a bool, or a tensor with no default")
        if default is None:
            return AttributeSchema(wanted, False if wanted is bool else None)
        try:
            value = ast.literal_eval(default)
        except ValueError:
            value = None
        if value is True or type(value) not in (wanted, int if wanted is float else wanted):
            allowed = {int: "an int", float: "a number", bool: "False, since a flag is false where it is absent"}
            self._fail(f"expected the default of '{parameter.arg}' to be {allowed[wanted]}")
        return AttributeSchema(wanted, wanted(value))

    def _check_references(self, schema: Schema) -> None:
        """Checks that the operands and attributes determine every size, and the results' elements and `...`."""
        known = [*schema.size_names, *(name for name, each in schema.attributes.items() if each.type is int)]
        waiting = [size for tensor in (*schema.operands, *schema.results) for size in tensor.sizes]
        while waiting:
            function, operands = _operation(size := waiting.pop())
            waiting += operands
            if isinstance(size, ast.Name):
                if size.id not in known:
                    self._fail(f"'{size.id}' is no operand's size, and no int{did_you_mean(size.id, known)}")
            elif function is None and not (isinstance(size, ast.Constant) and type(size.value) is int):
                self._fail(f"expected a size made of names, integers, + - * // min and max, got {ast.unparse(size)}")
        for result in schema.results:
            if result.element not in (*_ELEMENTS, *(each.element for each in schema.operands)):
                self._fail(f"no operand says which type the result's '{result.element}' is")
            if result.is_batched and not any(each.is_batched for each in schema.operands):
                self._fail("no operand says what the result's ... is")
