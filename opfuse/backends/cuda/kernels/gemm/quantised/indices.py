"""Integer arithmetic on the coordinates of a patch, whose origin is known only to be a multiple of its size.

With k = origin + 5 and an origin that 32 divides, `k / 8` is `origin / 8 + 0`, and `k % 8` is the constant 5. That is
how a patch's elements are found to share a word or a scale, and neighbouring words to fit in one load.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

_LIMIT = 2**31


class Unknown(NamedTuple):
    """A number that only the kernel knows."""

    code: str  # a C++ expression of type u32
    step: int  # divides it
    greatest: int


@dataclass(frozen=True)
class Index:
    """The sum of an offset and some unknowns, none of which is negative."""

    offset: int
    unknowns: tuple[Unknown, ...] = ()

    @staticmethod
    def of(offset: int, code: str, step: int, greatest: int) -> "Index":
        return Index(offset, (Unknown(code, step, greatest),))

    @property
    def base(self) -> str:
        """The sum of the unknowns in C++, or nothing for a constant."""
        codes = [each.code for each in self.unknowns]
        return f"({' + '.join(codes)})" if len(codes) > 1 else "".join(codes)

    @property
    def step(self) -> int:
        return math.gcd(*(each.step for each in self.unknowns))

    @property
    def greatest(self) -> int:
        return self.offset + sum(each.greatest for each in self.unknowns)

    def __str__(self) -> str:
        if not self.base:
            return f"{self.offset}u"
        return f"({self.base} + {self.offset}u)" if self.offset else self.base

    def plus(self, other: "Index") -> "Index":
        return Index(self.offset + other.offset, self.unknowns + other.unknowns)

    def times(self, factor: int) -> "Index":
        if factor <= 1:
            return self if factor else Index(0)
        scaled = (Unknown(f"({code} * {factor}u)", step * factor, most * factor) for code, step, most in self.unknowns)
        return Index(self.offset * factor, tuple(scaled))

    def divided(self, divisor: int) -> tuple["Index", "Index"]:
        """Returns the quotient and the remainder."""
        whole = (each for each in self.unknowns if each.step % divisor == 0)
        exact = (Unknown(f"({code} / {divisor}u)", step // divisor, most // divisor) for code, step, most in whole)
        quotient = Index(self.offset // divisor, tuple(exact))
        rest = Index(self.offset % divisor, tuple(each for each in self.unknowns if each.step % divisor))
        if rest.greatest < divisor:
            return quotient, rest
        steps = {math.gcd(each, divisor) for each in (rest.step, *(unknown.step for unknown in rest.unknowns))}
        step = max(each for each in steps if rest._split(each)[1].greatest < each)
        aligned, low = rest._split(step)  # the low part cannot carry the sum over a multiple of the divisor
        carry = Index.of(0, f"({aligned} / {divisor}u)", 1, aligned.greatest // divisor)
        return quotient.plus(carry), Index.of(0, f"({aligned} % {divisor}u)", step, divisor - step).plus(low)

    def _split(self, step: int) -> tuple["Index", "Index"]:
        """Returns the part that is known to be a multiple of `step`, and the rest."""
        aligned = Index(self.offset - self.offset % step, tuple(x for x in self.unknowns if x.step % step == 0))
        return aligned, Index(self.offset % step, tuple(x for x in self.unknowns if x.step % step))


def fold(op: str, a: Index, b: Index) -> Index | None:
    """Returns the result of an elementwise op on i64, or None if it is not an `Index`."""
    result = _fold(op, b, a) if op in ("mul", "and") and not a.base else _fold(op, a, b)
    return result if result and result.greatest < _LIMIT else None


def _fold(op: str, a: Index, b: Index) -> Index | None:
    if op == "add":
        return a.plus(b)
    if b.base:
        if op == "mul":
            return Index.of(0, f"({a} * {b})", 1, a.greatest * b.greatest)
        return None
    number = b.offset
    match op:
        case "mul":
            return a.times(number)
        case "sub" if number <= a.offset:
            return a.plus(Index(-number))
        case "div" if number:
            return a.divided(number)[0]
        case "rem" if number:
            return a.divided(number)[1]
        case "shift_left" if number < 31:
            return a.times(1 << number)
        case "shift_right" | "shift_right_logical" if number < 31:
            return a.divided(1 << number)[0]
        case "and" if number & (number + 1) == 0:
            return a.divided(number + 1)[1]
    return None
