"""Bounds the integers in a tensor, so that guards against ids which cannot occur are dropped."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.values import element, is_tensor, splat, static_shape
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import Kind

_DEPTH = 12
_LONGEST = 2**40  # no axis is longer


class Range(NamedTuple):
    least: int
    most: int


def _whole(x: SSAValue) -> Range:
    of = element(x)
    if of.kind is Kind.BOOL or of.name.startswith("u"):
        return Range(0, 1 if of.kind is Kind.BOOL else 2**of.bits - 1)
    return Range(-(2 ** (of.bits - 1)), 2 ** (of.bits - 1) - 1)


def _positions(x: SSAValue, size: int | None) -> Range:
    return Range(0, min(max((_LONGEST if size is None else size) - 1, 0), _whole(x).most))


def _compared(name: str, a: Range, b: Range) -> Range:
    if name in ("eq", "ne"):
        equal = Range(int(a.least == a.most == b.least == b.most), int(a.least <= b.most and b.least <= a.most))
        return equal if name == "eq" else Range(1 - equal.most, 1 - equal.least)
    outcomes = [int(getattr(operator, name)(x, y)) for x in a for y in b]
    return Range(min(outcomes), max(outcomes))


def _at_corners(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    corners = [function(x, y) for x in a for y in b]
    return Range(min(corners), max(corners))


def _of_table_op(op: opf.TableOp, operands: list[Range]) -> Range | None:
    name, a, b = op.ROW.name, operands[0], operands[-1]
    is_logic = element(op.result).kind is Kind.BOOL
    if name == "compare":
        return _compared(op.option("predicate"), a, b)
    if name == "select":
        choices = [operands[2 - condition] for condition in a]
        return Range(min(each.least for each in choices), max(each.most for each in choices))
    if name in ("min", "max") or (is_logic and name in ("and", "or")):
        return _at_corners(min if name in ("min", "and") else max, a, b)
    if name in ("add", "sub", "mul") or (is_logic and name == "xor"):
        return _at_corners(getattr(operator, name), a, b)
    if name in ("div", "rem") and a.least >= 0 and b.least > 0:
        return _at_corners(operator.floordiv, a, b) if name == "div" else Range(0, min(a.most, b.most - 1))
    return Range(1 - a.most, 1 - a.least) if is_logic and name == "not" else None


def _derived(x: SSAValue, depth: int) -> Range | None:
    op = x.owner
    if (number := splat(x)) is not None:
        return Range(int(number), int(number))
    if isinstance(op, opf.Ranking):
        return range_of(op.x, depth) if x is op.values else _positions(x, static_shape(op.x)[op.sorted_axis()])
    if isinstance(op, opf.ReduceOp) and op.option("kind") in SEARCHES:
        return _positions(x, static_shape(op.x)[op.reduced_axes()[0]])
    if isinstance(op, kernel.CountingSortOp) and x is not op.offsets:
        return range_of(op.ids, depth) if x is op.values else _positions(x, static_shape(x)[0])
    if not isinstance(op, opf.ViewOp | opf.CastOp | opf.TableOp):
        return None
    operands = op.operands[:1] if isinstance(op, opf.ViewOp) else op.operands
    if any(not is_tensor(each) or element(each).kind is Kind.FLOAT for each in operands):
        return None
    ranges = [range_of(each, depth) for each in operands]
    return _of_table_op(op, ranges) if isinstance(op, opf.TableOp) else ranges[0]


def range_of(x: SSAValue, depth: int = _DEPTH) -> Range:
    """Returns bounds on the elements of a tensor of integers or of i1."""
    whole, found = _whole(x), _derived(x, depth - 1) if depth else None
    return found if found is not None and whole.least <= found.least and found.most <= whole.most else whole


def _is_about_a_ranking(x: SSAValue, depth: int = _DEPTH) -> bool:
    """Whether x is computed from what a sort or a top-k gives, with no float in between."""
    op = x.owner
    if not depth or not is_tensor(x) or element(x).kind is Kind.FLOAT:
        return False
    if isinstance(op, opf.ViewOp | opf.ElementwiseOp):
        return any(_is_about_a_ranking(each, depth - 1) for each in op.operands)
    return isinstance(op, opf.Ranking | kernel.CountingSortOp)


def _constant(x: SSAValue) -> int | None:
    found = range_of(x) if element(x).kind is not Kind.FLOAT else None
    return found.least if found is not None and found.least == found.most else None


def _picked(out: OpResult) -> SSAValue | None:
    """Returns the operand that an elementwise op is known to give unchanged."""
    op, first, last = out.op, out.op.operands[0], out.op.operands[-1]
    name = op.name.removeprefix("opf.")
    if name == "select":
        condition = _constant(first) if _is_about_a_ranking(first) else None
        return None if condition is None else op.operands[2 - condition]
    if name not in ("min", "max", "add", "sub") or not _is_about_a_ranking(out):
        return None
    if name in ("add", "sub"):
        return first if _constant(last) == 0 else last if name == "add" and _constant(first) == 0 else None
    for low, high in ((first, last), (last, first)):
        if range_of(low).most <= range_of(high).least:
            return low if name == "min" else high
    return None


@predicate
def picks_one_operand(out: OpResult) -> bool:
    """Whether the bounds on a ranking's results show which of its operands the op gives."""
    return _picked(out) is not None


@builder
def picked_operand(rewrite: Rewrite, out: OpResult) -> SSAValue:
    picked = _picked(out)
    assert picked is not None
    return picked if picked.type == out.type else rewrite.broadcast(picked, rewrite.result_shape(), out.type)
