"""Integers that are known without reading any tensor: sizes, and affine functions of the loop indices.

They stay symbolic for as long as they can, so that a size remains a size, and an affine access becomes a view.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opfuse.dialects.sizes import Dim, Size, Symbol, maximum, minimum


def simplest(size: Dim) -> Dim:
    """Returns a constant size as an int."""
    return size if isinstance(size, int) or size.constant is None else size.constant


@dataclass(frozen=True)
class Affine:
    """`offset + sum(step * index of the loop)`. A truth value is 0 or 1."""

    offset: Dim = 0
    steps: Mapping[int, int] = field(default_factory=dict)  # by loop; none is 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", simplest(self.offset))

    def __add__(self, other: Affine) -> Affine:
        steps = {loop: self.steps.get(loop, 0) + other.steps.get(loop, 0) for loop in {**self.steps, **other.steps}}
        return Affine(self.offset + other.offset, {loop: step for loop, step in steps.items() if step})

    def scaled(self, factor: int) -> Affine:
        return Affine(self.offset * factor, {loop: step * factor for loop, step in self.steps.items() if factor})

    @property
    def constant(self) -> int | None:
        return self.offset if isinstance(self.offset, int) and not self.steps else None


def _is_nonnegative(size: Dim) -> bool:
    """Returns whether that is evident: the size is a sum of products of tensors' dimensions."""
    terms = Size.of(size).terms
    are_dimensions = all(isinstance(each, Symbol) and each.axis is not None for factors in terms for each in factors)
    return are_dimensions and all(coefficient > 0 for coefficient in terms.values())


def larger(a: Dim, b: Dim) -> Dim:
    return a if _is_nonnegative(a - b) else b if _is_nonnegative(b - a) else maximum(a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return b if _is_nonnegative(a - b) else a if _is_nonnegative(b - a) else minimum(a, b)


def _is_less(a: Dim, b: Dim) -> Dim:
    return smaller(larger(b - a, 0), 1)


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    return larger(a, 0) // b - larger(a * -1, 0) // b


_COMPARISONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "slt": _is_less,
    "sgt": lambda a, b: _is_less(b, a),
    "sle": lambda a, b: 1 - _is_less(b, a),
    "sge": lambda a, b: 1 - _is_less(a, b),
    "ne": lambda a, b: _is_less(a, b) + _is_less(b, a),
    "eq": lambda a, b: 1 - _is_less(a, b) - _is_less(b, a),
}
_OF_SIZES: dict[str, Callable[..., Dim]] = {
    "muli": lambda a, b: a * b,
    "maxsi": larger,
    "minsi": smaller,
    "absi": lambda a: larger(a, a * -1),
    "select": lambda holds, a, b: b + holds * (a - b),
}
_DIVISIONS: dict[str, Callable[[Dim, Dim], Dim]] = {  # by a positive number
    "floordivsi": lambda a, b: a // b,
    "ceildivsi": lambda a, b: (a + b - 1) // b,
    **dict.fromkeys(["divsi", "divui"], _truncated_quotient),
    **dict.fromkeys(["remsi", "remui"], lambda a, b: a - _truncated_quotient(a, b) * b),
}
_OF_TRUTHS: dict[str, Callable[..., Dim]] = {
    "andi": smaller,
    "ori": larger,
    "xori": lambda a, b: a + b - 2 * a * b,
    "select": _OF_SIZES["select"],
}


def fold(name: str, operands: list[Affine], are_truths: bool, predicate: str = "") -> Affine | None:
    """Returns the result of an `arith` op on 64-bit integers or on truths, or None if it needs a tensor."""
    if name == "select" and operands[0].constant is not None:
        return operands[1 if operands[0].constant else 2]
    if not are_truths:
        if name in ("index_cast", "index_castui"):
            return operands[0]
        if name in ("addi", "subi"):
            return operands[0] + operands[1].scaled(1 if name == "addi" else -1)
        for factor, other in (operands, operands[::-1]) if name == "muli" else ():
            if factor.constant is not None:
                return other.scaled(factor.constant)
    if any(each.steps for each in operands):
        return None
    sizes = [each.offset for each in operands]
    if name in _DIVISIONS and not are_truths:
        is_unsigned_safe = not name.endswith("ui") or not isinstance(sizes[0], int) or sizes[0] >= 0
        is_positive = sizes[1] != 0 and _is_nonnegative(sizes[1])
        return Affine(_DIVISIONS[name](*sizes)) if is_positive and is_unsigned_safe else None
    function = _OF_TRUTHS.get(name) if are_truths else _COMPARISONS.get(predicate) or _OF_SIZES.get(name)
    return None if function is None else Affine(function(*sizes))
