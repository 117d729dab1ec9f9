"""Integer arithmetic on the coordinates of a patch, whose origin is known only to be a multiple of its size.

With k = origin + 5 and an origin that 32 divides, `k / 8` is `origin / 8 + 0`, and `k % 8` is the constant 5. That is
how a patch's elements are found to share a word or a scale, and neighbouring words to fit in one load.
"""

import math
from dataclasses import dataclass

_LIMIT = 2**31


@dataclass(frozen=True)
class Index:
    """The number `base + offset`, where neither is negative."""

    offset: int
    base: str = ""  # a C++ expression of type u32, or nothing for a constant
    step: int = 0  # divides the base
    greatest_base: int = 0

    @property
    def greatest(self) -> int:
        return self.greatest_base + self.offset

    def __str__(self) -> str:
        if not self.base:
            return f"{self.offset}u"
        return f"({self.base} + {self.offset}u)" if self.offset else self.base

    def plus(self, other: "Index") -> "Index":
        base = f"({self.base} + {other.base})" if self.base and other.base else self.base or other.base
        step = math.gcd(self.step, other.step)
        return Index(self.offset + other.offset, base, step, self.greatest_base + other.greatest_base)

    def times(self, factor: int) -> "Index":
        if factor == 1:
            return self
        base = f"({self.base} * {factor}u)" if self.base and factor else ""
        return Index(self.offset * factor, base, self.step * factor, self.greatest_base * factor)

    def _rebased(self, divisor: int) -> "Index":
        """Returns the same number, with an offset that cannot carry it over a multiple of the divisor."""
        step = math.gcd(self.step, divisor)
        moved = self.offset - self.offset % step
        return Index(self.offset % step, str(Index(moved, self.base)), step, self.greatest_base + moved)

    def quotient(self, divisor: int) -> "Index":
        if self.step % divisor == 0:
            base = f"({self.base} / {divisor}u)" if self.base and divisor > 1 else self.base
            return Index(self.offset // divisor, base, self.step // divisor, self.greatest_base // divisor)
        return Index(0, f"({self._rebased(divisor).base} / {divisor}u)", 1, self.greatest // divisor)

    def remainder(self, divisor: int) -> "Index":
        if self.step % divisor == 0:
            return Index(self.offset % divisor)
        own = self._rebased(divisor)
        return Index(own.offset, f"({own.base} % {divisor}u)", own.step, min(own.greatest_base, divisor - own.step))


def fold(op: str, a: Index, b: Index) -> Index | None:
    """Returns the result of an elementwise op on i64, or None if it is not an `Index`."""
    result = _fold(op, b, a) if op in ("mul", "and") and not a.base else _fold(op, a, b)
    return result if result and result.greatest < _LIMIT else None


def _fold(op: str, a: Index, b: Index) -> Index | None:
    if op == "add":
        return a.plus(b)
    if b.base:
        if op == "mul":
            return Index(0, f"({a} * {b})", 1, a.greatest * b.greatest)
        return None
    number = b.offset
    match op:
        case "mul":
            return a.times(number)
        case "sub" if number <= a.offset:
            return a.plus(Index(-number))
        case "div" if number:
            return a.quotient(number)
        case "rem" if number:
            return a.remainder(number)
        case "shift_left" if number < 31:
            return a.times(1 << number)
        case "shift_right" | "shift_right_logical" if number < 31:
            return a.quotient(1 << number)
        case "and" if number & (number + 1) == 0:
            return a.remainder(number + 1)
    return None
