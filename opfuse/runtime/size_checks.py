"""What a function's ops require of a call's sizes. It is kept as plain data, so it needs none of those ops."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from opfuse.dialects.donation import final_values
from opfuse.dialects.locations import location, name_of
from opfuse.dialects.shapes import Requirement, Shapes
from opfuse.dialects.sizes import Dim, Evaluator, Opaque, Shape, Size, Symbol, count, fits_64_bits
from opfuse.dialects.values import is_index
from opfuse.support.errors import Location, OpfuseError

MAX_ELEMENTS = 2**59  # a larger tensor's size in bytes could overflow, which allocators do not notice


def gather_checks(function: func.FuncOp) -> dict[str, Any]:
    """Returns the function's checks as lists, numbers and strings. `SizeChecks` reads them."""
    shapes, table = Shapes.of_function(function), _SizeTable()
    for argument, value in final_values(function).items():
        subject = f"the number of elements in the result that takes over %{argument.name_hint}"
        shapes.equal(count(shapes[value]), count(shapes[argument]), subject)
    made: dict[Size | Shape, Operation] = {}  # each index and shape, and the first op that gives it
    for op in function.body.block.ops:
        for result in op.results:
            made.setdefault(shapes.size(result) if is_index(result) else shapes[result], op)
    indices, tensors = [], []
    for each, op in made.items():
        origin = [name_of(op), _plain_place(location(op))]
        if isinstance(each, Size):
            indices.append([table.plain(each), *origin])
        else:
            tensors.append([list(map(table.plain, each)), *origin])
    requirements = [
        [table.plain(each.left), each.relation, table.plain(each.right), each.subject, _plain_place(each.place)]
        for each in shapes.requirements
    ]
    return {"factors": table.factors, "requirements": requirements, "indices": indices, "tensors": tensors}


def _plain_place(place: Location | None) -> Sequence[Any] | None:
    return astuple(place) if place else None


def _place(plain: Any) -> Location | None:
    return Location(*plain) if plain else None


class _SizeTable:
    """Writes a size as its terms. Each is a coefficient, and then positions in `factors`."""

    def __init__(self) -> None:
        self.factors: list[list[Any]] = []  # an argument's number and an axis, or a function and its two operands
        self._positions: dict[Symbol | Opaque, int] = {}

    def plain(self, size: Dim) -> Any:
        if isinstance(size, int):
            return size
        return [[coefficient, *map(self._position, factors)] for factors, coefficient in size.terms.items()]

    def _position(self, factor: Symbol | Opaque) -> int:
        if isinstance(factor, Opaque):
            for node in factor.post_order(self._positions.__contains__):
                self._add(node, [node.function, self.plain(node.left), self.plain(node.right)])
        elif factor not in self._positions:
            self._add(factor, [factor.value.index, factor.axis])  # type: ignore[attr-defined]
        return self._positions[factor]

    def _add(self, factor: Symbol | Opaque, plain: list[Any]) -> None:
        self._positions[factor] = len(self.factors)
        self.factors.append(plain)


class SizeChecks:
    """The checks that `gather_checks` found, over the sizes of these parameters."""

    def __init__(self, gathered: dict[str, Any], parameters: Sequence[SSAValue]) -> None:
        factors: list[Symbol | Opaque] = []

        def size(plain: Any) -> Any:
            if isinstance(plain, int):
                return plain
            return Size({tuple(factors[each] for each in term[1:]): term[0] for term in plain})

        for first, *rest in gathered["factors"]:
            is_symbol = isinstance(first, int)
            factors.append(Symbol(parameters[first], *rest) if is_symbol else Opaque.of(first, *map(size, rest)))
        self._symbols = [each for each in factors if isinstance(each, Symbol)]
        self.requirements = [
            Requirement(size(left), relation, size(right), subject, _place(place))
            for left, relation, right, subject, place in gathered["requirements"]
        ]
        self._indices = [(size(index), *origin) for index, *origin in gathered["indices"]]
        self._tensors = [(tuple(map(size, shape)), *origin) for shape, *origin in gathered["tensors"]]

    @cached_property
    def _forms(self) -> Sequence[tuple[int, Callable[[Sequence[int]], Hashable], Any]]:
        """Each check, with a number for its form and a function that picks the values of its symbols from all."""
        positions, forms, listed = {symbol: at for at, symbol in enumerate(self._symbols)}, dict[Hashable, int](), []
        checks = [(self._require, each, (each.left, each.right), each.relation) for each in self.requirements]
        checks += [(self._check_index, each, each[:1], "index") for each in self._indices]  # type: ignore[misc]
        checks += [(self._check_tensor, each, each[0], "tensor") for each in self._tensors]  # type: ignore[misc]
        for run, subject, sizes, kind in checks:
            own: dict[Symbol | Opaque, Hashable] = {}
            form = forms.setdefault((kind, *(_form(each, own) for each in sizes)), len(forms))
            used = [positions[each] for each in own if isinstance(each, Symbol)]
            listed.append((form, itemgetter(*used) if used else len, partial(run, subject)))
        return listed

    def check(self, sizes: Mapping[Symbol, int], most_elements: int = MAX_ELEMENTS) -> None:
        """Raises the first error. Layers repeat their checks, so each form is checked once for equal values."""
        values, evaluate, seen = [sizes[each] for each in self._symbols], Evaluator(sizes), set()
        for form, pick, run in self._forms:
            if (key := (form, pick(values))) not in seen:
                seen.add(key)
                run(evaluate, most_elements)

    @staticmethod
    def _require(requirement: Requirement, evaluate: Evaluator, _: int) -> None:
        requirement.check(evaluate)

    @staticmethod
    def _check_index(made: Sequence[Any], evaluate: Evaluator, _: int) -> None:
        index, name, place = made
        if not fits_64_bits(value := evaluate(index)):
            raise OpfuseError(f"'{name}' expected to give an index that fits in 64 bits, got {value}", _place(place))

    @staticmethod
    def _check_tensor(made: Sequence[Any], evaluate: Evaluator, most_elements: int) -> None:
        shape, name, place = list(map(evaluate, made[0])), *made[1:]
        if math.prod([size or 1 for size in shape]) > most_elements:
            raise OpfuseError(f"'{name}' expected to give at most 2^59 elements, got shape {shape}", _place(place))


def _form(size: Dim, known: dict[Symbol | Opaque, Hashable]) -> Hashable:
    """Returns the size with its symbols numbered in the order in which they come. It adds those to `known`."""
    if isinstance(size, int):
        return size
    for factor in size.factors():  # an opaque factor is a form of its own, since expanding it can take very long
        for symbol in Size.of(factor).symbols():
            known.setdefault(symbol, len(known))
        known.setdefault(factor, factor)
    return tuple((*map(known.__getitem__, factors), coefficient) for factors, coefficient in size.terms.items())
