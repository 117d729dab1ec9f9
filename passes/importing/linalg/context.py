"""The state of one function's translation, and the table of translators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import from_attribute
from opfuse.dialects.locations import error_at, name_of, place_of
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape, Size, Symbol
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.importing.builder import Builder, Translators, Unsupported
from opfuse.passes.importing.linalg.affine import Affine, simplest
from opfuse.support.elements import BY_TYPE, I64, Element

_Operation = TypeVar("_Operation", bound=Operation)

# What stands for a value. A scalar that is not affine is a tensor: of rank 0 or, in a loop body, with an axis for
# each loop. Its size along a loop that it does not depend on is 1, and leading axes of that kind may be left out.
Value = SSAValue | Affine
Labels = list[int | None]  # for each axis of a tensor, the loop that runs along it; None for an axis of size 1

# Upstream ops are parsed without a verifier, so a malformed one first fails inside its translator, with one of these.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, StopIteration, VerifyException)

TRANSLATORS = Translators()  # each takes the scope, the op, and what stands for the op's operands
translates = TRANSLATORS.register


def element_of_type(type: Attribute) -> Element:
    """Returns the element type for a tensor's or a scalar's type, in which `index` counts as i64."""
    scalar = type.element_type if isinstance(type, builtin.TensorType) else type
    if scalar not in BY_TYPE and not isinstance(scalar, builtin.IndexType):
        raise Unsupported(f"it has a value of type {type}")
    return BY_TYPE.get(scalar, I64)


def option(op: Operation, name: str, default: Any = None) -> Any:
    """Returns an attribute as a Python value, whichever way MLIR stores a list."""
    attribute = op.get_attr_or_prop(name)
    if isinstance(attribute, builtin.DenseArrayBase | builtin.DenseIntOrFPElementsAttr):
        return list(attribute.get_values())
    return default if attribute is None else from_attribute(attribute)


class _AssumedShapes(Shapes):
    def assume(self, value: SSAValue, shape: Shape) -> None:
        self._shapes[value] = shape


class Ops(Builder):
    """Appends opf ops to the new function, and knows every tensor's shape in terms of the arguments' sizes."""

    @cached_property
    def shapes(self) -> _AssumedShapes:
        return _AssumedShapes()

    def insert(self, op: _Operation, location: builtin.LocationAttr | None = None) -> _Operation:
        self.shapes.visit(super().insert(op, location))
        return op

    def shape(self, x: SSAValue) -> Shape:
        return tuple(map(simplest, self.shapes[x]))

    def shaped(self, x: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        """Returns x in a shape that has as many elements."""
        wanted = tuple(map(simplest, shape))
        if x.type != tensor_type(wanted, element(x)) or self.shape(x) != wanted:
            x = self.reshape(x, wanted)
        if not isinstance(x, BlockArgument):
            self.shapes.assume(x, wanted)
        return x

    def spread(self, x: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        """Returns x broadcast to a shape."""
        own = (1,) * (len(shape) - rank(x)) + self.shape(x)
        kept = tuple(1 if size == 1 else wanted for size, wanted in zip(own, shape, strict=True))
        if kept == tuple(shape):
            return self.shaped(x, shape)
        return self.broadcast(self.shaped(x, kept[len(shape) - rank(x) :]), shape)

    def part(self, x: SSAValue, axis: int, first: Dim, count: Dim, step: int = 1) -> SSAValue:
        """Returns `count` elements along an axis, from `first` in steps of `step`. They must lie inside x."""
        shape, first, count = self.shape(x), simplest(first), simplest(count)
        if (first, count, step) == (0, shape[axis], 1):
            return x
        if step < 0:
            return self.part(self.reversed(x, [axis]), axis, shape[axis] - 1 - first, count, -step)
        stop, stride = simplest(first + count * step), step if step > 1 else None
        if isinstance(first, int) and first >= 0 and (isinstance(stop, int) or stop == shape[axis]):
            x = self(
                "slice", x, axis=axis, start=first or None, stop=None if stop == shape[axis] else stop, step=stride
            )
        else:
            x = self("slice", x, self.index(first), self.index(stop), axis=axis, step=stride)
        return self.shaped(x, (*shape[:axis], count, *shape[axis + 1 :]))


@dataclass
class EqualSizes:
    """The dimensions of the arguments that the program asserts, or needs, to be equal."""

    classes: dict[Symbol, list[Symbol]] = field(default_factory=dict)

    def _class_of(self, size: Dim) -> list[Symbol] | None:
        symbol = next(Size.of(size).symbols(), None)
        if symbol is None or symbol.axis is None or size != Size.of(symbol):
            return None
        return self.classes.setdefault(symbol, [symbol]) if isinstance(symbol.value, BlockArgument) else None

    def add(self, a: Dim, b: Dim) -> None:
        if (first := self._class_of(a)) and (second := self._class_of(b)) and first is not second:
            first += second
            self.classes.update(dict.fromkeys(second, first))

    def hold(self, a: Dim, b: Dim) -> bool:
        return a == b or ((found := self._class_of(a)) is not None and found is self._class_of(b))


@dataclass
class Scope:
    """A function's body, or the body of a loop nest in it."""

    ops: Ops
    values: dict[SSAValue, Value]
    equal: EqualSizes
    extents: Sequence[Dim] = ()  # of the loops, in the order of the tensors' axes
    indices: Sequence[Affine] = ()  # what each `linalg.index` gives
    sources: dict[SSAValue, tuple[SSAValue, Labels]] = field(default_factory=dict)  # of values, before `in_loop_order`
    start: int = 0  # how many ops were inserted before it

    def nested(self, extents: Sequence[Dim], axes: Sequence[int] | None = None) -> Scope:
        """Returns the scope of a loop nest. `axes` gives each loop's axis, if they are not in order."""
        loops = range(len(extents)) if axes is None else axes
        indices = [Affine(0, {} if extents[axis] == 1 else {axis: 1}) for axis in loops]
        return Scope(self.ops, self.values, self.equal, extents, indices, start=len(self.ops.inserted))

    def tensor(self, value: Value, of: Element) -> SSAValue:
        """Returns the value as a tensor. An affine one gets the element type `of`."""
        if isinstance(value, SSAValue):
            return value
        if not value.steps:
            return self.ops.tensor(value.offset, of)
        terms = [] if value.offset == 0 else [self.ops.tensor(value.offset, I64)]
        for loop, step in sorted(value.steps.items()):
            index = self.ops.iota([self.extents[loop], *[1] * (len(self.extents) - loop - 1)])
            terms.insert(0, index if step == 1 else self.ops("mul", index, step))
        total = terms.pop(0)
        for term in terms:
            total = self.ops("add", total, term)
        return self.ops.tensor(total, of)

    def tensor_for(self, old: SSAValue) -> SSAValue:
        """Returns the tensor that stands for a value of the original program."""
        return self.tensor(self.values[old], element_of_type(old.type))

    def loops_of(self, x: SSAValue) -> list[int]:
        """Returns the loops that a value in this body depends on."""
        return [loop for loop, size in enumerate(static_shape(x), len(self.extents) - rank(x)) if size != 1]

    def translate(self, op: Operation) -> None:
        """Translates one op, or raises an error at its location."""
        outer = self.ops.root.location
        if place_of(op.location):
            self.ops.root.location = op.location
        try:
            if (translator := TRANSLATORS.get(name_of(op))) is None:
                raise Unsupported
            made = translator(self, op, *(self.values[each] for each in op.operands))
            results = made if isinstance(made, list) else [made]
            for old, new in zip(op.results, results, strict=True):
                if new is not None:
                    self.values[old] = self._as_declared(new, old.type)
        except Unsupported as error:
            raise error_at(op, f"is not supported{str(error) and f': {error}'}") from None
        except _MALFORMED as error:
            raise error_at(op, "has operands or attributes that do not fit together") from error
        self.ops.root.location = outer

    def _as_declared(self, new: Value, type: Attribute) -> Value:
        """Checks a result against its type, and gives it any static sizes that only the type knows."""
        if isinstance(new, Affine):
            return new
        if element(new) is not element_of_type(type):
            raise ValueError
        if not isinstance(type, builtin.TensorType):
            return new
        pairs = list(zip(type.get_shape(), self.ops.shape(new), strict=True))
        if any(stated >= 0 and isinstance(size, int) and size != stated for stated, size in pairs):
            raise ValueError
        return self.ops.shaped(new, [size if stated < 0 else stated for stated, size in pairs])

    def evaluate(self, wanted: SSAValue, block: Block) -> Value:
        """Translates the ops of a loop body that a value needs, and returns what stands for it."""
        needed = {wanted}
        for op in reversed(block.ops):
            if any(each in needed and each not in self.values for each in op.results):
                needed.update(op.operands)
        for op in block.ops:
            if any(each in needed and each not in self.values for each in op.results):
                self.translate(op)
        return self.values[wanted]


def size_of(value: Value) -> Dim:
    """Returns an integer that is used as a size."""
    if not isinstance(value, Affine) or value.steps:
        raise Unsupported("it needs a size that is computed from a tensor's contents, or from floats")
    return value.offset


def mixed_sizes(static: Sequence[int], dynamic: list[Value]) -> list[Dim]:
    """Returns a list of sizes, in which each marker takes the next value off `dynamic`."""
    return [size_of(dynamic.pop(0)) if each == builtin.DYNAMIC_INDEX else each for each in static]
