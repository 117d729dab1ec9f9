"""Sizes that are known only at the call, as polynomials over the sizes of arguments.

The polynomial form keeps them small: `n * 384 // 384` is `n`, however many reshapes it went through.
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

_LONGEST_TEXT = 200
_TOO_LARGE = "a size does not fit in 64 bits"
_MOST_FACTORS, _MOST_BITS = 64, 128  # a product that passes either is not multiplied out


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
    """A step that polynomials cannot express.

    Each slice of a `?` names the size before it twice, so nothing may walk these as a tree.
    Equal ones are one object.
    """

    function: str  # a key of _OPAQUE
    left: Size
    right: Size
    text: str

    @staticmethod
    def of(function: str, left: Dim, right: Dim) -> Opaque:
        parts = function, Size.of(left), Size.of(right)
        if (step := _KNOWN_STEPS.get(parts)) is None:
            text = f"{function}({left}, {right})"
            shown = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
            step = _KNOWN_STEPS[parts] = Opaque(*parts, shown)
        return step

    def steps(self, is_done: Callable[[Opaque], bool]) -> Iterator[Opaque]:
        """Those inside it, then itself, short of any that are done. Each must be done before the next is asked for."""
        waiting = [self]
        while waiting:
            if is_done(step := waiting[-1]):
                waiting.pop()
            elif inner := [each for each in step.factors() if isinstance(each, Opaque) and not is_done(each)]:
                waiting += reversed(inner)
            else:
                yield waiting.pop()

    def factors(self) -> Iterator[Symbol | Opaque]:
        return chain(self.left.factors(), self.right.factors())

    def __str__(self) -> str:
        return self.text


_KNOWN_STEPS: WeakValueDictionary[tuple[str, Size, Size], Opaque] = WeakValueDictionary()

Monomial = tuple[Symbol | Opaque, ...]
Bindings = Mapping[Symbol, int]


class Size:
    """A sum of products. It stays a `Size` even when constant: only a static size is an int."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {factors: weight for factors, weight in terms.items() if weight}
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
        """Each once, from left to right."""
        waiting, seen = list(self.factors())[::-1], set()
        while waiting:
            if (factor := waiting.pop()) not in seen:
                seen.add(factor)
                if isinstance(factor, Symbol):
                    yield factor
                else:
                    waiting += list(factor.factors())[::-1]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __add__(self, other: Dim) -> Size:
        terms = dict(self.terms)
        for factors, weight in Size.of(other).terms.items():
            terms[factors] = terms.get(factors, 0) + weight
        return Size(terms)

    def __mul__(self, other: Dim) -> Size:
        terms: dict[Monomial, int] = {}
        for left, left_weight in self.terms.items():
            for right, right_weight in Size.of(other).terms.items():
                factors = tuple(sorted(left + right, key=str))
                terms[factors] = terms.get(factors, 0) + left_weight * right_weight
        is_long = sum(map(len, terms)) > max(_MOST_FACTORS, sum(map(len, self.terms)), len(Size.of(other).terms))
        if is_long or any(weight.bit_length() > _MOST_BITS for weight in terms.values()):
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
        if divisor and all(weight % divisor == 0 for weight in self.terms.values()):
            return Size({factors: weight // divisor for factors, weight in self.terms.items()})
        return _opaque("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Size:
        return Size.of(other) // self

    def __str__(self) -> str:
        def product(factors: Monomial, weight: int) -> str:
            return " * ".join(map(str, factors if weight == 1 and factors else (weight, *factors)))

        return " + ".join(product(*term) for term in self.terms.items()) or "0"


Dim = int | Size
Shape = tuple[Dim, ...]

_OPAQUE: dict[str, tuple[Callable[[int, int], int], Callable[[SSAValue, SSAValue], Operation]]] = {
    "floordiv": (operator.floordiv, arith.FloorDivSIOp),
    "mul": (operator.mul, arith.MuliOp),
    "min": (min, arith.MinSIOp),
    "max": (max, arith.MaxSIOp),
}


def _opaque(function: str, left: Dim, right: Dim) -> Size:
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
    """The number of elements."""
    total: Dim = 1
    for size in shape:
        total = total * size
    return total


# The `arith` ops that may work out a size.
SIZE_ARITHMETIC: dict[type[Operation], Callable[[Dim, Dim], Dim]] = {
    arith.AddiOp: operator.add,
    arith.SubiOp: operator.sub,
    arith.MuliOp: operator.mul,
    arith.FloorDivSIOp: operator.floordiv,
    arith.MinSIOp: minimum,
    arith.MaxSIOp: maximum,
}


class Evaluator:
    """The values of sizes at one call."""

    def __init__(self, bindings: Bindings) -> None:
        self._known: dict[Symbol | Opaque, int] = dict(bindings.items())

    def __call__(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        return sum(weight * math.prod(map(self._factor, factors)) for factors, weight in size.terms.items())

    def _factor(self, factor: Symbol | Opaque) -> int:
        if factor not in self._known:
            assert isinstance(factor, Opaque), f"{factor} has no value"
            for step in factor.steps(self._known.__contains__):
                left, right = self(step.left), self(step.right)
                if step.function == "floordiv" and right == 0:
                    raise OpfuseError(f"a size is divided by zero: {step.right} is 0")
                if (value := _OPAQUE[step.function][0](left, right)).bit_length() > _MOST_BITS:
                    raise OpfuseError(_TOO_LARGE)
                self._known[step] = value
        return self._known[factor]


class Materializer:
    """Turns sizes back into `index` values, through `insert`, each one once."""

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
        (factors, weight), *others = size.terms.items()
        if others:
            total = Size({factors: weight})
            for term in (Size(dict([each])) for each in others):
                if total + term not in self._made:
                    self._made[total + term] = self._emit(arith.AddiOp(self(total), self(term)))
                total += term
            return self._made[size]
        first, *rest = factors
        if rest or weight != 1:
            return self._emit(arith.MuliOp(self(Size.of(first)), self(Size({tuple(rest): weight}))))
        if isinstance(first, Opaque):
            for step in first.steps(lambda each: Size.of(each) in self._made):
                self._made[Size.of(step)] = self._emit(_OPAQUE[step.function][1](self(step.left), self(step.right)))
            return self._made[size]
        if first.axis is None:
            return first.value
        return self._emit(tensor.DimOp(first.value, self(first.axis)))

    def _emit(self, op: Operation) -> SSAValue:
        self._insert(op)
        return op.results[0]
