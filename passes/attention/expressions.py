"""Scalar expressions over an attention's point (batch, head, query, key), which simplify as they are built.

The passes rewrite a region in this form rather than as IR: equal expressions are one object, constants fold, and
integer arithmetic is kept as an affine sum, so that a comparison of indices has one spelling and can often be decided.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.kernel.attention import KEY, QUERY
from opfuse.dialects.sizes import Dim, Size, is_nonnegative
from opfuse.dialects.values import element
from opfuse.reference.numerics import convert, round_to, widen
from opfuse.support.elements import BF16, F16, F32, F64, I1, I64, Element, Kind

SCORE = -1  # among the `axes` of an expression that reads the score

_LARGE_SIZE = 2**23  # stands for a size that is not known, in deciding whether a narrow type holds an index exactly
_EXACT_INTEGERS = {F16: 2**11, BF16: 2**8, F32: 2**24, F64: 2**53}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -math.inf, "min": math.inf}
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


@dataclass(frozen=True, eq=False)
class Expr:
    """An op on scalars. Beside the ops that a region may hold, `name` is one of these:

    | name | operands | data |
    | `score` | | |
    | `constant` | | the number, as text, which tells -0 from 0 |
    | `index` | | the axis, and its size |
    | `affine` | the terms | a `Size` for each term to be multiplied by, and one to add |
    | `read` | an index, or 0, for each axis of a tensor that is read at the point | the tensor |
    | `load` | any coordinates | the tensor |
    """

    name: str
    element: Element
    operands: tuple[Expr, ...]
    data: Any
    axes: frozenset[int]  # those that it varies along

    @property
    def number(self) -> float | None:
        if self.name != "constant":
            return None
        return float(self.data) if self.element.kind is Kind.FLOAT else int(self.data)

    @property
    def is_per_score(self) -> bool:
        return {QUERY, KEY} <= self.axes

    def walk(self) -> Iterator[Expr]:
        """Yields each distinct subexpression, operands first."""
        done: set[Expr] = set()
        stack = [self]
        while stack:
            if waiting := [each for each in stack[-1].operands if each not in done]:
                stack += reversed(waiting)
            elif (node := stack.pop()) not in done:
                done.add(node)
                yield node


_INTERNED: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def _node(name: str, of: Element, operands: Iterable[Expr] = (), data: Any = (), own: Iterable[int] = ()) -> Expr:
    key = (name, of, tuple(operands), data)
    if (node := _INTERNED.get(key)) is None:
        node = _INTERNED[key] = Expr(*key, frozenset(own).union(*(each.axes for each in key[2])))
    return node


def score(of: Element) -> Expr:
    return _node("score", of, own=[SCORE])


def constant(number: float, of: Element = I64) -> Expr:
    return _node("constant", of, data=repr(float(number) if of.kind is Kind.FLOAT else int(number)))


TRUE, FALSE, ZERO = constant(1, I1), constant(0, I1), constant(0)


def index(axis: int, size: Dim) -> Expr:
    return ZERO if size == 1 else _node("index", I64, data=(axis, Size.of(size)), own=[axis])


def access(tensor: SSAValue, coordinates: Iterable[Expr], is_pointwise: bool = False) -> Expr:
    return _node("read" if is_pointwise else "load", element(tensor), coordinates, tensor)


@dataclass(frozen=True)
class Affine:
    """`sum(coefficient * term) + offset`, where each term is an `i64` expression, such as an index."""

    terms: Mapping[Expr, Size]
    offset: Size

    @staticmethod
    def of(x: Expr | Dim) -> Affine | None:
        """Returns None for an expression of another type than i64, unless it is known to be an exact integer."""
        if not isinstance(x, Expr):
            return Affine({}, Size.of(x))
        if x.name == "affine":
            return Affine(dict(zip(x.operands, x.data[:-1], strict=True)), x.data[-1])
        if x.number is not None and x.element is not I1 and math.isfinite(x.number) and x.number == int(x.number):
            return Affine({}, Size.of(int(x.number)))
        return Affine({x: Size.of(1)}, Size.of(0)) if x.element is I64 else None

    def __add__(self, other: Affine | Dim) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.offset + other)
        terms = {
            term: self.terms.get(term, 0) + other.terms.get(term, Size({})) for term in {**self.terms, **other.terms}
        }
        return Affine({term: by for term, by in terms.items() if by.terms}, self.offset + other.offset)

    def __mul__(self, by: Dim) -> Affine:
        return Affine({}, self.offset * by) + Affine({term: own * by for term, own in self.terms.items()}, Size({}))

    def __sub__(self, other: Affine | Dim) -> Affine:
        return self + other * -1

    def coefficient(self, axis: int) -> Size:
        return next((by for term, by in self.terms.items() if term.name == "index" and axis in term.axes), Size({}))

    def least(self) -> Size | None:
        """Returns the least value over the points, or None if it is not known."""
        total = self.offset
        for term, by in self.terms.items():
            if term.name != "index" or not (is_nonnegative(by) or is_nonnegative(by * -1)):
                return None
            total += 0 if is_nonnegative(by) else by * (term.data[1] - 1)
        return total

    def is_nonnegative(self) -> bool:
        return (least := self.least()) is not None and is_nonnegative(least)

    def is_within(self, size: Dim) -> bool:
        """Whether it is from 0 to `size - 1` at every point."""
        return self.is_nonnegative() and (self * -1 + size - 1).is_nonnegative()

    def fits(self, of: Element) -> bool:
        """Whether it is made of indices and sizes, and the type holds each of its values exactly."""

        def magnitude(size: Size) -> int:
            return sum(abs(by) * _LARGE_SIZE ** len(factors) for factors, by in size.terms.items())

        if any(term.name != "index" for term in self.terms) or not of.signed:
            return False
        most = magnitude(self.offset) + sum(magnitude(by) * magnitude(x.data[1] - 1) for x, by in self.terms.items())
        return most <= _EXACT_INTEGERS.get(of, 0) if of.kind is Kind.FLOAT else of.can_hold(most)

    def expr(self, of: Element = I64) -> Expr:
        """Returns it as an expression. For any other type than i64, it must fit."""
        for term, by in self.terms.items():  # a reshape that undoes another joins a quotient with its remainder
            if term.name == "rem" and (divisor := affine(term.operands[1])).terms == {} and divisor.offset.terms:
                quotient = _node("div", I64, term.operands)
                if self.terms.get(quotient) == by * divisor.offset:
                    joined = affine(term.operands[0]) - affine(term) - affine(quotient) * divisor.offset
                    return (self + joined * by).expr(of)
        if not self.terms and self.offset.constant is not None:
            return constant(_wrapped(self.offset.constant), of)
        terms = sorted(self.terms, key=lambda term: term.data[0] if term.name == "index" else KEY + 1)
        if of is I64 and not self.offset.terms and list(self.terms.values()) == [Size.of(1)]:
            return terms[0]
        sizes = (*map(self.terms.__getitem__, terms), self.offset)
        wrapped = tuple(Size({factors: _wrapped(by) for factors, by in size.terms.items()}) for size in sizes)
        return _node("affine", of, terms, wrapped)


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def affine(x: Expr | Dim) -> Affine:
    """Returns the affine form of a size or of an i64 expression, which always has one."""
    found = Affine.of(x)
    assert found is not None
    return found


def margin(condition: Expr) -> Affine | None:
    """If the condition is an inequality of indices and sizes, returns what is at least 0 exactly where it holds."""
    if condition.name == "compare" and dict(condition.data)["predicate"] == "ge" and condition.operands[1] is ZERO:
        found = affine(condition.operands[0])
        return found if found.fits(I64) else None
    return None


def conjuncts(condition: Expr) -> list[Expr]:
    parts, waiting = dict[Expr, None](), [condition]
    while waiting:
        if (part := waiting.pop()) not in parts:
            parts[part] = None
            waiting += reversed(part.operands) if part.name == "and" else []
    return [part for part in parts if part.name != "and" and part is not TRUE]


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
    found = TRUE
    for part in parts:
        found = part if found is TRUE else _node("and", I1, (found, part))
    return FALSE if FALSE in parts else found


def apply(name: str, *operands: Expr, of: Element | None = None, **attributes: Any) -> Expr:
    """Returns an elementwise op on the operands, simplified. `of` is needed only if it differs from the last one's."""
    of = of or (I1 if name == "compare" else operands[-1].element)
    for simplify in (_folded, _through_select, _integer, _logical, _neutral):
        if (simpler := simplify(name, of, operands, attributes)) is not None:
            return simpler
    return _node(name, of, operands, tuple(attributes.items()))


def as_float(x: Expr, of: Element) -> Expr:
    return x if x.element is of else apply("convert", x, of=of)


def rewritten(root: Expr, replace: Callable[[Expr, tuple[Expr, ...]], Expr | None]) -> Expr:
    """Rebuilds an expression. `replace` gets each node with its new operands, and returns None to keep its op."""
    new: dict[Expr, Expr] = {}
    for node in root.walk():
        operands = tuple(new[each] for each in node.operands)
        new[node] = replace(node, operands) or (node if operands == node.operands else _with_operands(node, operands))
    return new[root]


def substituted(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return rewritten(root, lambda node, _: values.get(node))


def _with_operands(node: Expr, operands: tuple[Expr, ...]) -> Expr:
    if node.name == "affine":
        terms = (affine(term) * by for term, by in zip(operands, node.data, strict=False))
        return sum(terms, affine(node.data[-1])).expr(node.element)
    if node.name in ("read", "load"):
        return access(node.data, operands)
    return apply(node.name, *operands, of=node.element, **dict(node.data))


_Operands = tuple[Expr, ...]
_Attributes = Mapping[str, Any]


def _folded(name: str, of: Element, operands: _Operands, attributes: _Attributes) -> Expr | None:
    """Folds constants, unless the result's type would round what a kernel keeps in f32."""
    if any(each.number is None for each in operands) or name == "rotate":
        return None
    arrays = [widen(np.array(each.number), each.element) for each in operands]
    with np.errstate(all="ignore"):
        if name == "cast":
            return constant(round_to(convert(arrays[0], of), of).item(), of)
        exact = widen(arrays[0] if name == "convert" else opf.TABLE_OPS[name].ROW.numpy(*arrays, **attributes), of)
        held = round_to(exact, of).item()
    is_kept = held == exact or math.isclose(held, exact.item(), rel_tol=2.0**-23) or held != held
    return constant(held, of) if is_kept else None


def _through_select(name: str, of: Element, operands: _Operands, attributes: _Attributes) -> Expr | None:
    """Folds an op into a choice between two constants, which is what an additive mask is."""
    varying = [each for each in operands if each.number is None]
    if name == "cast" and operands[0].element is I1 and of is not I1:
        return apply("select", operands[0], constant(1, of), constant(0, of))
    if len(varying) != 1 or not is_choice_of_constants(choice := varying[0]):
        return None
    first, second = (
        _folded(name, of, tuple(arm if each is choice else each for each in operands), attributes)
        for arm in choice.operands[1:]
    )
    return first and second and apply("select", choice.operands[0], first, second)


def is_choice_of_constants(x: Expr) -> bool:
    return x.name == "select" and all(arm.number is not None for arm in x.operands[1:])


def _integer(name: str, of: Element, operands: _Operands, attributes: _Attributes) -> Expr | None:
    """Keeps sums of integers affine, and decides what their ranges settle."""
    if name not in ("add", "sub", "neg", "mul", "cast", "convert", "compare", "abs", "max", "min", "div", "rem"):
        return None
    forms = [form for each in operands if (form := Affine.of(each)) is not None]
    if len(forms) != len(operands) or (of is I1 and name != "compare"):
        return None
    a, b, found = forms[0], forms[-1], None
    difference = a - b if a.fits(I64) and b.fits(I64) else None
    if name == "compare":
        return None if difference is None else _compared(difference, attributes["predicate"])
    if name in ("add", "sub", "cast", "convert"):
        found = a + b if name == "add" else a - b if name == "sub" else a
    elif of.kind is Kind.FLOAT:  # the sign of a zero would be lost
        return None
    elif name == "neg" or (name == "abs" and (a * -1).is_nonnegative()):
        found = a * -1
    elif name == "mul" and not (a.terms and b.terms):
        found = a * b.offset if a.terms else b * a.offset
    elif name == "abs" and a.is_nonnegative():
        found = a
    elif name in ("max", "min") and difference and (difference.is_nonnegative() or (b - a).is_nonnegative()):
        found = a if difference.is_nonnegative() == (name == "max") else b
    elif name in ("div", "rem") and not b.terms and difference and a.is_within(b.offset):
        found = a if name == "rem" else affine(0)
    return found.expr(of) if found and (of is I64 or found.fits(of)) else None


def _compared(difference: Affine, predicate: str) -> Expr | None:
    if predicate in ("eq", "ne"):
        if (difference - 1).is_nonnegative() or (difference * -1 - 1).is_nonnegative():
            return constant(predicate == "ne", I1)
        return None if difference.terms or difference.offset.terms else constant(predicate == "eq", I1)
    slack = (difference if predicate in ("ge", "gt") else difference * -1) - (predicate in ("gt", "lt"))
    if slack.is_nonnegative() or (slack * -1 - 1).is_nonnegative():
        return constant(slack.is_nonnegative(), I1)
    return _node("compare", I1, (slack.expr(), ZERO), (("predicate", "ge"),))


def _logical(name: str, of: Element, operands: _Operands, attributes: _Attributes) -> Expr | None:
    """Simplifies selects and booleans. A `not` moves inwards, which uncovers the conjuncts of a mask."""
    x, y = operands[0], operands[-1]
    if name == "select":
        if x.number is not None or operands[1] is y:
            return operands[1] if x is TRUE else y
        if x.name == "not":
            return apply("select", x.operands[0], y, operands[1])
        if of is I1 and (y.number is not None or operands[1].number is not None):
            x, kept, fixed = (x, operands[1], y) if y.number is not None else (apply("not", x), y, operands[1])
            return apply("and", x, kept) if fixed is FALSE else apply("or", apply("not", x), kept)
    if x.element is not I1:
        return None
    if name in ("and", "min"):
        return all_of(operands)
    if name in ("or", "max") and (x is y or x.number is not None or y.number is not None):
        return TRUE if TRUE in operands else y if x is FALSE else x
    if (name == "xor" or (name == "compare" and attributes["predicate"] in ("eq", "ne"))) and y.number is not None:
        return x if (y is FALSE) != (attributes.get("predicate") == "eq") else apply("not", x)
    if name == "not" and x.name == "not":
        return x.operands[0]
    if name == "not" and x.name == "or":
        return all_of(apply("not", each) for each in x.operands)
    if name == "not" and x.name == "compare" and x.operands[0].element.kind is not Kind.FLOAT:
        return apply("compare", *x.operands, predicate=_OPPOSITE[dict(x.data)["predicate"]])
    return None


def _neutral(name: str, of: Element, operands: _Operands, attributes: _Attributes) -> Expr | None:
    x, y = operands[0], operands[-1]
    if name == "cast" and x.element is of and of.kind is not Kind.FLOAT:
        return x
    if name == "cast" and x.element.kind is Kind.FLOAT and of.kind is Kind.FLOAT and x.name in ("read", "load"):
        return as_float(x, of) if of.bits > x.element.bits else None  # what is read is rounded already
    if name in _NEUTRAL and y.number == _NEUTRAL[name]:
        return x
    return y if name in _NEUTRAL and opf.TABLE_OPS[name].ROW.commutative and x.number == _NEUTRAL[name] else None
