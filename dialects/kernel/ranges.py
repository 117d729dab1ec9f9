"""Integer range analysis of a region: the least and the greatest number that each value can have."""

import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.kernel.fused_region import FusedRegion
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp
from opfuse.dialects.values import constant_array, element, is_index, is_tensor, splat
from opfuse.support.elements import F32, I64, Element, Kind

_MONOTONIC: dict[str, Callable[..., float]] = {  # in each operand
    "opf.cast": float,
    "kernel.convert": float,
    **{f"opf.{each.__name__}": each for each in (operator.add, operator.sub, operator.mul, max, min)},
}


class Range(NamedTuple):
    low: int
    high: int  # inclusive

    @staticmethod
    def of(of: Element) -> "Range":
        """Returns all the values of an integer or boolean type."""
        return Range(0, 1) if of.kind is Kind.BOOL else Range(int(np.iinfo(of.dtype).min), int(np.iinfo(of.dtype).max))

    def is_within(self, other: "Range") -> bool:
        return other.low <= self.low and self.high <= other.high


def _unwrapped(op: Operation, operands: Sequence[Range]) -> Range | None:
    """Returns the range that the result would have in a type of any width, or None if the op has no rule."""
    match op.name.removeprefix("opf."), operands:
        case "cast", [a]:
            return a
        case "add", [a, b]:
            return Range(a.low + b.low, a.high + b.high)
        case "sub", [a, b]:
            return Range(a.low - b.high, a.high - b.low)
        case "mul", [a, b]:
            corners = [x * y for x, y in product(a, b)]
            return Range(min(corners), max(corners))
        case "neg", [a]:
            return Range(-a.high, -a.low)
        case "abs", [a]:
            return Range(max(a.low, -a.high, 0), max(-a.low, a.high))
        case "min", [a, b]:
            return Range(min(a.low, b.low), min(a.high, b.high))
        case "max", [a, b]:
            return Range(max(a.low, b.low), max(a.high, b.high))
        case "select", [_, a, b]:
            return Range(min(a.low, b.low), max(a.high, b.high))
        case "div", [a, b] if b.low > 0:
            return Range(min(a.low // b.low, 0), max(a.high // b.low, 0))
        case "rem", [a, b] if b.low > 0:
            return Range(1 - b.high if a.low < 0 else 0, b.high - 1)
    return None


def _float_bounds(value: SSAValue, ranges: dict[SSAValue, Range], depth: int = 16) -> tuple[float, float] | None:
    """Returns the finite bounds of an f32 that is computed from integers. Rounding is monotonic, so they round too."""
    op, bounds = value.owner, None
    if element(value) is not F32 or not isinstance(op, Operation) or not depth:
        return None
    operands = [ranges.get(each) or _float_bounds(each, ranges, depth - 1) for each in op.operands]
    if not op.operands and (number := splat(value)) is not None:
        bounds = [number]
    elif op.name in _MONOTONIC and all(operands):
        bounds = [_MONOTONIC[op.name](*corner) for corner in product(*filter(None, operands))]
    if bounds is None or not all(abs(each) < 2**53 for each in bounds):
        return None
    return float(np.float32(min(bounds))), float(np.float32(max(bounds)))


def _is_never_less(condition: SSAValue, ranges: dict[SSAValue, Range]) -> bool:
    """Returns whether this is a test for `a < b` that always fails, as that for a negative index may."""
    op = condition.owner
    if not isinstance(op, opf.TableOp) or op.name != "opf.compare" or op.option("predicate") != "lt":
        return False
    a, b = map(ranges.get, op.operands)
    return a is not None and b is not None and a.low >= b.high


def integer_ranges(region: FusedRegion, sizes: Sequence[int]) -> dict[SSAValue, Range]:
    """Returns the range of each integer and boolean scalar, in a domain of at most these sizes.

    A value whose op may wrap has the whole range of its type.
    """
    ranges: dict[SSAValue, Range] = {}
    inputs: dict[SSAValue, SSAValue] = {held: value for value, held in region.inputs()}
    for value in (*region.block.args, *(result for op in region.block.ops for result in op.results)):
        of = I64 if is_index(value) else element(value)
        if is_tensor(value) or of.kind not in (Kind.INTEGER, Kind.BOOL):
            continue
        op, found = value.owner, None
        if isinstance(op, IndexOp):
            found = Range(0, sizes[op.option("axis")] - 1)
        elif isinstance(op, LoadOp):
            table = constant_array(inputs[op.tensor])
            found = None if table is None else Range(int(table.min(initial=0)), int(table.max(initial=0)))
        elif isinstance(op, Operation) and not op.operands and (number := splat(value)) is not None:
            found = Range(int(number), int(number))
        elif isinstance(op, opf.CastOp) and (bounds := _float_bounds(op.x, ranges)) and of.kind is Kind.INTEGER:
            found = Range(*map(int, bounds))
        elif isinstance(op, Operation) and op.name == "opf.select" and _is_never_less(op.operands[0], ranges):
            found = ranges[op.operands[2]]
        elif isinstance(op, Operation) and all(operand in ranges for operand in op.operands):
            found = _unwrapped(op, [ranges[operand] for operand in op.operands])
        ranges[value] = found if found and found.is_within(Range.of(of)) else Range.of(of)
    return ranges
