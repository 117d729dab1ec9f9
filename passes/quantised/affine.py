"""Quasi-affine expressions in a point's coordinates, as in MLIR's affine maps, kept in a simple form.

Views turn into arithmetic on coordinates. Simplifying it is what lets a back end see that eight codes share a word, or
128 a scale, whatever reshapes the format was written with.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from opfuse.dialects.sizes import Dim, Shape, Size, count


def plain(size: Dim) -> Dim:
    """Returns the size as an int if it is a constant."""
    return size if isinstance(size, int) or size.constant is None else size.constant


@dataclass(frozen=True)
class Axis:
    """The point's coordinate along one axis."""

    number: int
    extent: Dim


@dataclass(frozen=True)
class Digit:
    """`of // divisor % modulus`."""

    of: Affine
    divisor: Dim
    modulus: Dim | None = None


@dataclass(frozen=True)
class Computed:
    """A coordinate that is not affine, such as one that is loaded. Only its values from 0 up to `extent` count."""

    value: Hashable
    extent: Dim


Atom = Axis | Digit | Computed


def _greatest(atom: Atom) -> float:
    if not isinstance(atom, Digit):
        return atom.extent - 1 if isinstance(atom.extent, int) else math.inf
    high = atom.of.bounds[1]
    high = high // atom.divisor if isinstance(atom.divisor, int) and high < math.inf else high
    return min(high, atom.modulus - 1) if isinstance(atom.modulus, int) else high


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Returns a / b if b is known to divide a."""
    quotient = 1 if a == b else plain(a // b) if isinstance(b, int) else None
    return quotient if quotient is not None and plain(quotient * b) == a else None


@dataclass(frozen=True)
class Affine:
    """A sum of multiples of atoms, and a constant. Division assumes that the sum is not negative."""

    terms: tuple[tuple[Atom, Dim], ...] = ()
    constant: Dim = 0

    @staticmethod
    def of(atom: Atom) -> Affine:
        if isinstance(atom, Digit) and atom.divisor == 1 and atom.modulus is None:
            return atom.of
        return Affine() if _greatest(atom) == 0 else Affine(((atom, 1),))

    @staticmethod
    def point(shape: Shape) -> tuple[Affine, ...]:
        return tuple(Affine.of(Axis(number, plain(size))) for number, size in enumerate(shape))

    @property
    def atom(self) -> Atom | None:
        """The atom that the whole expression is, if it is one."""
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and self.constant == 0 else None

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value."""
        low, high = (self.constant, self.constant) if isinstance(self.constant, int) else (-math.inf, math.inf)
        for atom, factor in self.terms:
            reach = _greatest(atom) * factor if isinstance(factor, int) else math.inf
            low, high = low + min(reach, 0), high + max(reach, 0)
        return low, high

    def leaves(self) -> Iterator[Axis | Computed]:
        for atom, _ in self.terms:
            yield from atom.of.leaves() if isinstance(atom, Digit) else [atom]

    def __add__(self, other: Affine | Dim) -> Affine:
        other = other if isinstance(other, Affine) else Affine((), other)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = plain(factors.get(atom, 0) + factor)
        kept = tuple(pair for pair in factors.items() if pair[1] != 0)
        return Affine(kept, plain(self.constant + other.constant))._joined()

    def __mul__(self, by: Dim) -> Affine:
        terms = tuple((atom, plain(factor * by)) for atom, factor in self.terms)
        return Affine(terms if plain(by) != 0 else (), plain(self.constant * by))

    def _joined(self) -> Affine:
        """Joins neighbouring digits of one number, as in `x // 8 * 8 + x % 8`."""
        digits = [(atom, factor) for atom, factor in self.terms if isinstance(atom, Digit)]
        for (low, factor), (high, high_factor) in permutations(digits, 2):
            if low.modulus is None or low.of != high.of:
                continue
            if (plain(low.divisor * low.modulus), plain(factor * low.modulus)) == (high.divisor, high_factor):
                modulus = None if high.modulus is None else plain(low.modulus * high.modulus)
                rest = Affine(tuple(pair for pair in self.terms if pair[0] not in (low, high)), self.constant)
                return rest + Affine.of(Digit(low.of, low.divisor, modulus)) * factor
        return self

    def _split(self, by: Dim) -> tuple[Affine, Affine]:
        """Returns q and r with `self = q * by + r`, where q takes all the terms that `by` divides."""
        quotients = [(atom, factor, _quotient(factor, by)) for atom, factor in self.terms]
        whole = tuple((atom, quotient) for atom, _, quotient in quotients if quotient is not None)
        rest = Affine(tuple((atom, factor) for atom, factor, quotient in quotients if quotient is None), self.constant)
        carry = int(rest.bounds[0] // by) if isinstance(by, int) and rest.bounds[0] > -math.inf else 0
        return Affine(whole, carry), rest + by * -carry

    def _is_below(self, limit: Dim) -> bool:
        if (atom := self.atom) and (atom.modulus if isinstance(atom, Digit) else atom.extent) == limit:
            return True
        return self == Affine() or (isinstance(limit, int) and 0 <= self.bounds[0] <= self.bounds[1] < limit)

    def divided(self, by: Dim) -> tuple[Affine, Affine]:
        """Returns the quotient and the remainder."""
        whole, rest = self._split(by := plain(by))
        if rest._is_below(by):
            return whole, rest
        if rest.bounds[0] < 0:
            whole, rest = Affine(), self
        if isinstance(by, int):  # as in (8a + b) // 32 with b < 8, which is a // 4
            steps = {math.gcd(factor, by) for _, factor in rest.terms if isinstance(factor, int)} - {1, by}
            for step in sorted(steps, reverse=True):
                high, low = rest._split(step)
                if low._is_below(step):
                    quotient, remainder = high.divided(by // step)
                    return whole + quotient, remainder * step + low
        digit = rest.atom
        if not isinstance(digit, Digit) or (digit.modulus is not None and _quotient(digit.modulus, by) is None):
            digit = Digit(rest, 1)
        above = Digit(digit.of, plain(digit.divisor * by), digit.modulus and _quotient(digit.modulus, by))
        return whole + Affine.of(above), Affine.of(Digit(digit.of, digit.divisor, by))


def linearized(at: Iterable[Affine], shape: Iterable[Dim]) -> Affine:
    """Returns a point's position in row-major order."""
    position = Affine()
    for coordinate, size in zip(at, shape, strict=True):
        position = position * size + coordinate
    return position


def reshaped(at: Sequence[Affine], shape: Shape, other: Shape) -> tuple[Affine, ...]:
    """Returns the coordinates that a point of `shape` has in a reshape to `other`."""

    def are_equal(a: Shape, b: Shape) -> bool:
        return Size.of(count(a)) == Size.of(count(b))

    # Runs of axes that hold the same elements are kept apart, so that no coordinate is divided by another run's size.
    for i in range(1, len(shape)):
        for j in range(1, len(other)):
            if are_equal(shape[:i], other[:j]) or are_equal(shape[i:], other[j:]):
                return reshaped(at[:i], shape[:i], other[:j]) + reshaped(at[i:], shape[i:], other[j:])
    position, found = linearized(at, shape), []
    for size in reversed(other[1:]):
        position, coordinate = position.divided(size)
        found.append(coordinate)
    return (position, *reversed(found))[: len(other)]
