"""Symbolic shape inference. On one op it verifies the op; on a function it infers all sizes and run-time checks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.locations import location
from opfuse.dialects.sizes import SIZE_ARITHMETIC, Dim, Evaluator, Shape, Size, Symbol
from opfuse.dialects.values import is_index, splat, static_shape
from opfuse.support.errors import Location, OpfuseError

RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "equal to": lambda a, b: a == b,
    "at least": lambda a, b: a >= b,
    "at most": lambda a, b: a <= b,
    "a multiple of": lambda a, b: a % b == 0 if b else a == 0,
}
BOUNDS = {"opf.min_sizes": "at least", "opf.max_sizes": "at most"}  # argument attributes, and their relations
NO_BOUND = -1


class HasShapeRule(ABC):
    @abstractmethod
    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        """Returns the shapes of all results, optional ones included, and adds operand constraints to `shapes`."""


@dataclass(frozen=True)
class Requirement:
    """A constraint between sizes that can only be checked at the call."""

    left: Dim
    relation: str
    right: Dim
    subject: str  # describes the left side, in the error message
    place: Location | None

    def holds(self, evaluate: Evaluator) -> bool:
        return RELATIONS[self.relation](evaluate(self.left), evaluate(self.right))

    def check(self, evaluate: Evaluator) -> None:
        if not self.holds(evaluate):
            left, right = (_explain(side, evaluate) for side in (self.left, self.right))
            raise OpfuseError(f"expected {self.subject} to be {self.relation} {right}, got {left}", self.place)


def argument_attribute(argument: SSAValue, name: str) -> Attribute | None:
    """Returns an attribute of a function argument, such as `opf.dims`, or None."""
    function = argument.block.parent_op() if isinstance(argument, BlockArgument) else None
    if not isinstance(function, func.FuncOp) or function.arg_attrs is None:
        return None
    assert isinstance(argument, BlockArgument)
    return function.arg_attrs.data[argument.index].data.get(name)


def dimension_names(argument: SSAValue) -> list[str]:
    names = argument_attribute(argument, "opf.dims")
    return [name.data for name in names if isinstance(name, StringAttr)] if isinstance(names, ArrayAttr) else []


def stated_bounds(argument: SSAValue, name: str) -> list[int]:
    """Returns one of the `BOUNDS` attributes: a number for each dimension of a tensor, or one for an `index`."""
    found = argument_attribute(argument, name)
    return [each.value.data for each in found if isinstance(each, IntegerAttr)] if isinstance(found, ArrayAttr) else []


def _explain(size: Dim, evaluate: Evaluator) -> str:
    if isinstance(size, int) or size.constant is not None:
        return str(evaluate(size))
    symbol = next(size.symbols(), None)
    if symbol is None or size != Size.of(symbol) or symbol.axis is None:
        return f"{evaluate(size)} ({size})"
    names = dimension_names(symbol.value)
    name = f"'{names[symbol.axis]}', " if names and names[symbol.axis] else ""
    return f"{evaluate(size)} ({name}dimension {symbol.axis} of %{symbol.value.name_hint})"


class Shapes:
    """The inferred shapes of values. A dynamic size that no visited op defines becomes a new symbol."""

    def __init__(self) -> None:
        self._shapes: dict[SSAValue, Shape] = {}
        self._sizes: dict[SSAValue, Dim] = {}
        self._requirements: dict[tuple[Size, str, Size], Requirement] = {}
        self._op: Operation | None = None

    @staticmethod
    def of_function(function: func.FuncOp) -> Shapes:
        shapes = Shapes()
        shapes._op = function
        named: dict[str, Dim] = {}
        for argument in function.args:
            for name, size in zip(dimension_names(argument), shapes[argument], strict=False):
                if name:
                    shapes.equal(Size.of(size), named.setdefault(name, size), f"the size '{name}'")
            shapes._require_bounds(argument)
        for op in function.body.block.ops:
            shapes.visit(op)
        return shapes

    def _require_bounds(self, argument: SSAValue) -> None:
        for name, relation in BOUNDS.items():
            for axis, bound in enumerate(stated_bounds(argument, name)):
                size = self.size(argument) if is_index(argument) else Size.of(self[argument][axis])
                part = "" if is_index(argument) else f"dimension {axis} of "
                if bound != NO_BOUND:
                    self.require(size, relation, bound, f"{part}%{argument.name_hint}")

    @property
    def requirements(self) -> list[Requirement]:
        return list(self._requirements.values())

    def __getitem__(self, value: SSAValue) -> Shape:
        if value not in self._shapes:
            self._shapes[value] = tuple(
                Size.of(Symbol(value, axis)) if size is None else size for axis, size in enumerate(static_shape(value))
            )
        return self._shapes[value]

    def size(self, index: SSAValue) -> Size:
        """Returns the symbolic value of an `index`."""
        if index in self._sizes:
            return Size.of(self._sizes[index])
        known = splat(index)
        return Size.of(Symbol(index) if known is None else int(known))

    def require(self, left: Dim, relation: str, right: Dim, subject: str) -> None:
        """Adds a constraint. It is checked now if both sizes are static, and otherwise at the call."""
        if isinstance(left, int) and isinstance(right, int):
            if not RELATIONS[relation](left, right):
                raise VerifyException(f"expected {subject} to be {relation} {right}, got {left}")
            return
        a, b = Size.of(left), Size.of(right)
        are_constant = a.constant is not None and b.constant is not None
        if a == b or (are_constant and RELATIONS[relation](a.constant or 0, b.constant or 0)):
            return
        if (a, relation, b) not in self._requirements:
            place = location(self._op) if self._op else None
            self._requirements[a, relation, b] = Requirement(left, relation, right, subject, place)

    def equal(self, size: Dim, expected: Dim, subject: str) -> Dim:
        """Requires two sizes to be equal. Returns a static one if there is one, and otherwise `expected`."""
        self.require(size, "equal to", expected, subject)
        return size if isinstance(size, int) else expected

    def same(self, shape: Shape, expected: Shape, subject: str) -> Shape:
        if len(shape) != len(expected):
            raise VerifyException(f"expected {subject} to have rank {len(expected)}, got rank {len(shape)}")
        pairs = enumerate(zip(shape, expected, strict=True))
        return tuple(self.equal(a, b, f"dimension {axis} of {subject}") for axis, (a, b) in pairs)

    def broadcast(self, *operands: Shape) -> Shape:
        """Returns the broadcast shape, by NumPy's rules, except that a dynamic size never broadcasts."""
        result: list[Dim] = [1] * max(map(len, operands), default=0)
        for number, shape in enumerate(operands):
            for axis, size in enumerate(shape):
                at = axis - len(shape)
                if result[at] == 1:
                    result[at] = size
                elif size != 1:
                    result[at] = self.equal(size, result[at], f"dimension {axis} of operand {number}")
        return tuple(result)

    def broadcast_to(self, shape: Shape, target: Shape, subject: str) -> None:
        if len(shape) > len(target):
            raise VerifyException(f"expected {subject} to have rank {len(target)} or less, got {len(shape)}")
        for axis, size in enumerate(shape):
            if size != 1:
                self.equal(size, target[axis - len(shape)], f"dimension {axis} of {subject}")

    def with_sizes(self, result: SSAValue, sizes: Sequence[SSAValue]) -> Shape:
        """Returns the result's declared shape, with each `?` replaced by the next of `sizes`."""
        declared = static_shape(result)
        if len(sizes) != declared.count(None):
            raise VerifyException(
                f"expected an index operand for each ? of the result ({declared.count(None)}), got {len(sizes)}"
            )
        given = iter(self.nonnegative(sizes))
        return tuple(next(given) if size is None else size for size in declared)

    def nonnegative(self, indices: Sequence[SSAValue]) -> Shape:
        """Returns the values of `index` operands, and requires each to be at least 0."""
        sizes = tuple(map(self.size, indices))
        for size in sizes:
            self.require(size, "at least", 0, "a size")
        return sizes

    def visit(self, op: Operation) -> None:
        self._op = op
        if isinstance(op, HasShapeRule):
            for result, shape in zip(op.results, op.result_shapes(self), strict=False):
                self._define(result, shape)
        elif isinstance(op, tensor.DimOp):
            self._sizes[op.result] = self._dimension(op)
        elif type(op) in SIZE_ARITHMETIC and is_index(op.results[0]):
            left, right = map(self.size, op.operands)
            self._sizes[op.results[0]] = SIZE_ARITHMETIC[type(op)](left, right)

    def _dimension(self, op: tensor.DimOp) -> Dim:
        shape, axis = self[op.source], self.size(op.index).constant
        if not isinstance(op.index.owner, arith.ConstantOp) or axis is None:
            raise VerifyException("expected the dimension to be an arith.constant")
        if not 0 <= axis < len(shape):
            raise VerifyException(f"expected a dimension from 0 to {len(shape) - 1}, got {axis}")
        return shape[axis]

    def _define(self, result: SSAValue, shape: Shape) -> None:
        """Records a result's inferred shape, and checks it against the type, which may be more or less static."""
        declared = static_shape(result)
        conflict = len(declared) != len(shape) or any(
            isinstance(size, int) and stated not in (None, size) for stated, size in zip(declared, shape, strict=True)
        )
        if conflict:
            expected = ", ".join(str(size) if isinstance(size, int) else "?" for size in shape)
            raise VerifyException(f"expected a result of shape [{expected}], got {result.type}")
        self._shapes[result] = tuple(
            Size.of(size) if stated is None else self.equal(size, stated, f"dimension {axis} of the result")
            for axis, (stated, size) in enumerate(zip(declared, shape, strict=True))
        )


class NamedShapes(Shapes):
    """Treats dimensions that `opf.dims` gives the same name as one size, which every call checks."""

    def __init__(self) -> None:
        super().__init__()
        self._named: dict[str, Dim] = {}

    def __getitem__(self, value: SSAValue) -> Shape:
        shape = super().__getitem__(value)
        if not (names := dimension_names(value)):
            return shape
        return tuple(
            self._named.setdefault(name, size) if name and not isinstance(size, int) else size
            for name, size in zip(names, shape, strict=True)
        )
