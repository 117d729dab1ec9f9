"""Symbolic sizes: polynomials in the dynamic sizes of the arguments, evaluated at each call.

This canonical form keeps them small: `n * 384 // 384` is `n`, however many reshapes it went through.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from weakref import WeakValueDictionary

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Operation, SSAValue

from opfuse.dialects.values import make_constant
from opfuse.support.errors import OpfuseError

_MAX_TEXT_LENGTH = 200
_TOO_LARGE = "a size does not fit in 64 bits"
_MAX_FACTORS, _MAX_BITS = 64, 128  # a product that exceeds either limit is left unexpanded


@dataclass(frozen=True)
class Symbol:
    """One dimension of a tensor or, with no axis, the value of an `index`."""

    value: SSAValue
    axis: int | None = None

    def __str__(self) -> str:
        name = f"%{self.value.name_hint or '?'}"
        return name if self.axis is None else f"dim({name}, {self.axis})"


@dataclass(frozen=True, eq=False)
class Opaque:
    """A subexpression that is not a polynomial, such as a min or a floor division.

    A slice of a dynamic size uses that size twice, so these form a DAG, and walking it as a tree would take exponential
    time. They are interned: equal ones are the same object.
    """

    function: str  # a key of _OPAQUE
    left: Size
    right: Size
    text: str

    @staticmethod
    def of(function: str, left: Dim, right: Dim) -> Opaque:
        parts = function, Size.of(left), Size.of(right)
        if (node := _INTERNED.get(parts)) is None:
            text = f"{function}({left}, {right})"
            shown = text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}..."
            node = _INTERNED[parts] = Opaque(*parts, shown)
        return node

    def post_order(self, is_done: Callable[[Opaque], bool]) -> Iterator[Opaque]:
        """Yields the nodes that are not done, operands first. The caller must finish each before taking the next."""
        stack = [self]
        while stack:
            if is_done(node := stack[-1]):
                stack.pop()
            elif inner := [each for each in node.factors() if isinstance(each, Opaque) and not is_done(each)]:
                stack += reversed(inner)
            else:
                yield stack.pop()

    def factors(self) -> Iterator[Symbol | Opaque]:
        return chain(self.left.factors(), self.right.factors())

    def __str__(self) -> str:
        return self.text


_INTERNED: WeakValueDictionary[tuple[str, Size, Size], Opaque] = WeakValueDictionary()

Monomial = tuple[Symbol | Opaque, ...]
Bindings = Mapping[Symbol, int]


class Size:
    """A polynomial with integer coefficients. It stays a `Size` even when constant: only a static size is an int."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
        self._hash = hash(frozenset(self.terms.items()))

    @staticmethod
    def of(source: Dim | Symbol | Opaque) -> Size:
        if isinstance(source, Size):
            return source
        return Size({(): source} if isinstance(source, int) else {(source,): 1})

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    def factors(self) -> Iterator[Symbol | Opaque]:
        return chain.from_iterable(self.terms)

    def symbols(self) -> Iterator[Symbol]:
        """Yields each distinct symbol, from left to right."""
        stack, seen = list(self.factors())[::-1], set()
        while stack:
            if (factor := stack.pop()) not in seen:
                seen.add(factor)
                if isinstance(factor, Symbol):
                    yield factor
                else:
                    stack += list(factor.factors())[::-1]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __add__(self, other: Dim) -> Size:
        terms = dict(self.terms)
        for factors, coefficient in Size.of(other).terms.items():
            terms[factors] = terms.get(factors, 0) + coefficient
        return Size(terms)

    def __mul__(self, other: Dim) -> Size:
        terms: dict[Monomial, int] = {}
        for left, left_coefficient in self.terms.items():
            for right, right_coefficient in Size.of(other).terms.items():
                factors = tuple(sorted(left + right, key=str))
                terms[factors] = terms.get(factors, 0) + left_coefficient * right_coefficient
        is_long = sum(map(len, terms)) > max(_MAX_FACTORS, sum(map(len, self.terms)), len(Size.of(other).terms))
        if is_long or any(coefficient.bit_length() > _MAX_BITS for coefficient in terms.values()):
            return Size.of(Opaque.of("mul", self, other))
        return Size(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Dim) -> Size:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Dim) -> Size:
        divisor = Size.of(other).constant
        if divisor and all(coefficient % divisor == 0 for coefficient in self.terms.values()):
            return Size({factors: coefficient // divisor for factors, coefficient in self.terms.items()})
        return _opaque("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Size:
        return Size.of(other) // self

    def __str__(self) -> str:
        def product(factors: Monomial, coefficient: int) -> str:
            return " * ".join(map(str, factors if coefficient == 1 and factors else (coefficient, *factors)))

        return " + ".join(product(*term) for term in self.terms.items()) or "0"


Dim = int | Size
Shape = tuple[Dim, ...]

_OPAQUE: dict[str, tuple[Callable[[int, int], int], Callable[[SSAValue, SSAValue], Operation]]] = {
    "floordiv": (operator.floordiv, arith.FloorDivSIOp),
    "mul": (operator.mul, arith.MuliOp),
    "min": (min, arith.MinSIOp),
    "max": (max, arith.MaxSIOp),
}


def is_nonnegative(size: Dim) -> bool:
    """Whether a size is at least 0 at every call."""
    terms = Size.of(size).terms
    return all(each > 0 for each in terms.values()) and all(
        isinstance(factor, Symbol) and factor.axis is not None for factors in terms for factor in factors
    )


def _opaque(function: str, left: Dim, right: Dim) -> Size:
    if function in ("min", "max"):
        for small, large in ((left, right), (right, left)):
            if is_nonnegative(Size.of(large) - small):
                return Size.of(small if function == "min" else large)
    a, b = Size.of(left).constant, Size.of(right).constant
    if a is None or b is None or (function == "floordiv" and b == 0):
        return Size.of(Opaque.of(function, left, right))
    return Size.of(_OPAQUE[function][0](a, b))


def fits_64_bits(number: int) -> bool:
    return -(2**63) <= number < 2**63


def minimum(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _opaque("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _opaque("max", a, b)


def count(shape: Shape) -> Dim:
    """Returns the number of elements in a tensor of that shape."""
    return math.prod(shape)


# The `arith` ops that may compute a size.
SIZE_ARITHMETIC: dict[type[Operation], Callable[[Dim, Dim], Dim]] = {
    arith.AddiOp: operator.add,
    arith.SubiOp: operator.sub,
    arith.MuliOp: operator.mul,
    arith.FloorDivSIOp: operator.floordiv,
    arith.MinSIOp: minimum,
    arith.MaxSIOp: maximum,
}


class Evaluator:
    """Evaluates symbolic sizes, given a value for each symbol."""

    def __init__(self, bindings: Bindings) -> None:
        self._known: dict[Symbol | Opaque, int] = dict(bindings.items())

    def __call__(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        return sum(coefficient * math.prod(map(self._factor, factors)) for factors, coefficient in size.terms.items())

    def _factor(self, factor: Symbol | Opaque) -> int:
        if factor not in self._known:
            assert isinstance(factor, Opaque), f"{factor} has no value"
            for node in factor.post_order(self._known.__contains__):
                left, right = self(node.left), self(node.right)
                if node.function == "floordiv" and right == 0:
                    raise OpfuseError(f"a size is divided by zero: {node.right} is 0")
                if (value := _OPAQUE[node.function][0](left, right)).bit_length() > _MAX_BITS:
                    raise OpfuseError(_TOO_LARGE)
                self._known[node] = value
        return self._known[factor]


class Materializer:
    """Builds the ops that compute a size as an `index`, and passes them to `insert`. Each size is built once."""

    def __init__(self, insert: Callable[[Operation], object]) -> None:
        self._insert = insert
        self._made: dict[Size, SSAValue] = {}

    def __call__(self, dim: Dim) -> SSAValue:
        size = Size.of(dim)
        if size not in self._made:
            self._made[size] = self._make(size)
        return self._made[size]

    def _make(self, size: Size) -> SSAValue:
        if size.constant is not None:
            if not fits_64_bits(size.constant):
                raise OpfuseError(_TOO_LARGE)
            return self._emit(make_constant(size.constant, IndexType()))
        (factors, coefficient), *others = size.terms.items()
        if others:
            total = Size({factors: coefficient})
            for term in (Size(dict([each])) for each in others):
                if total + term not in self._made:
                    self._made[total + term] = self._emit(arith.AddiOp(self(total), self(term)))
                total += term
            return self._made[size]
        first, *rest = factors
        if rest or coefficient != 1:
            return self._emit(arith.MuliOp(self(Size.of(first)), self(Size({tuple(rest): coefficient}))))
        if isinstance(first, Opaque):
            for node in first.post_order(lambda each: Size.of(each) in self._made):
                self._made[Size.of(node)] = self._emit(_OPAQUE[node.function][1](self(node.left), self(node.right)))
            return self._made[size]
        if first.axis is None:
            return first.value
        return self._emit(tensor.DimOp(first.value, self(first.axis)))

    def _emit(self, op: Operation) -> SSAValue:
        self._insert(op)
        return op.results[0]
