"""Interval analysis of a mask region: builds the region that bounds it over a block of queries and keys."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.kernel.attention import BATCH, BOUNDS_REGION_ARGUMENTS, MAX_DOMAIN
from opfuse.dialects.kernel.ranges import Range, integer_ranges
from opfuse.dialects.sizes import Shape, Size
from opfuse.dialects.values import element, is_tensor, rank, static_shape
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.support.elements import I1, I64, Element, Kind


def axes_of(region: kernel.FusedRegion, domain: Shape) -> dict[SSAValue, set[int]]:
    """Returns the axes of the domain along which each value may differ."""
    long = {axis for axis, size in enumerate(domain) if Size.of(size).constant != 1}
    axes: dict[SSAValue, set[int]] = dict.fromkeys(region.given, long)
    for value, argument in region.inputs():
        shape = static_shape(value) if is_tensor(value) and not is_tensor(argument) else ()
        axes[argument] = long & {axis for axis, size in enumerate(shape, len(domain) - len(shape)) if size != 1}
    for op in list(region.block.ops)[:-1]:
        own = {op.option("axis")} & long if isinstance(op, kernel.IndexOp) else set()
        axes[op.results[0]] = own.union(*(axes[operand] for operand in op.operands))
    return axes


class Interval(NamedTuple):
    """The ends of a value's range over a block, as i64. Those of a boolean are i1: always true, and possibly true."""

    low: SSAValue
    high: SSAValue


class MaskBounds:
    """Writes the `bounds` of a mask into `body`.

    A value that is the same all over a block, such as a length loaded by the batch, is computed as the mask does. Any
    other integer or boolean gets an interval. One that would wrap has the whole range of its type.
    """

    def __init__(self, body: RegionBuilder, mask: kernel.FusedRegion, domain: Shape) -> None:
        self._body, self._ranges = body, integer_ranges(mask, MAX_DOMAIN)
        self._uniform: dict[SSAValue, SSAValue] = {}
        self._intervals: dict[SSAValue, Interval | None] = {}  # None if nothing is known
        self.is_arithmetic = True  # whether every op and input had a rule
        batch, *ends = (body.argument(I64.type, name) for name in BOUNDS_REGION_ARGUMENTS)
        self._box = [Interval(batch, batch), *map(Interval, ends[::2], ends[1::2])]
        axes = axes_of(mask, domain)
        for value, argument in mask.inputs():
            if is_tensor(argument) or not is_tensor(value):
                self._uniform[argument] = body.input(value, argument.type)
            elif axes[argument] <= {BATCH}:
                corner = [each.low for each in self._box]
                self._uniform[argument] = body.load_broadcast(value, corner) if rank(value) else body.load(value, [])
            else:
                self._intervals[argument], self.is_arithmetic = None, False
        for op in list(mask.block.ops)[:-1]:
            (result,) = op.results
            if not axes[result] <= {BATCH}:
                self._intervals[result] = self._bound(op)
            elif isinstance(op, kernel.IndexOp):
                self._uniform[result] = self._box[op.option("axis")].low
            else:
                self._uniform[result] = body.add(op.clone(dict(self._uniform)))
        self._result = self._interval(mask.yielded[0])

    def yielded(self) -> list[SSAValue] | None:
        """Returns whether the mask may be true and whether it may be false, or None if nothing is known."""
        return None if self._result is None else [self._result.high, self._body("not", self._result.low)]

    def _interval(self, value: SSAValue) -> Interval | None:
        if value not in self._intervals:
            exact, kind = self._uniform[value], element(value).kind
            end = self._body.cast(exact, I64) if kind is Kind.INTEGER else exact
            self._intervals[value] = None if kind is Kind.FLOAT else Interval(end, end)
        return self._intervals[value]

    def _whole(self, of: Element) -> Interval:
        return Interval(*(self._body.constant(end, I1 if of is I1 else I64) for end in Range.of(of)))

    def _bound(self, op: Operation) -> Interval | None:
        name, of = op.name.removeprefix("opf."), element(op.results[0])
        if isinstance(op, kernel.IndexOp):
            return self._box[int(op.option("axis"))]
        if isinstance(op, kernel.LoadOp) or any(each not in self._ranges for each in (*op.operands, *op.results)):
            self.is_arithmetic = False
            return None
        known = [self._interval(operand) for operand in op.operands]
        if not any(known) or (of is not I1 and not all(known)) or (name == "compare" and not all(known)):
            return None
        operands = [each or self._whole(element(value)) for each, value in zip(known, op.operands, strict=True)]
        found = self._monotonic(op, name, operands) or self._wrapping(op, name, operands)
        self.is_arithmetic &= found is not None
        return found

    def _monotonic(self, op: Operation, name: str, operands: Sequence[Interval]) -> Interval | None:
        """Bounds the ops that cannot wrap."""
        body, is_boolean = self._body, element(op.results[0]) is I1
        match name, operands:
            case "not", [a] if is_boolean:
                return Interval(body("not", a.high), body("not", a.low))
            case "and" | "or" | "min" | "max", [a, b] if is_boolean or name in ("min", "max"):
                return Interval(body(name, a.low, b.low), body(name, a.high, b.high))
            case "xor", [a, b] if is_boolean:
                return self._compare("ne", a, b)
            case "compare", [a, b]:
                return self._compare(op.properties["predicate"].data, a, b)  # type: ignore[attr-defined]
            case "cast", [a] if is_boolean:
                zero = body.constant(0, element(a.low))
                return self._compare("ne", a, Interval(zero, zero))
            case "select", [condition, a, b]:
                surely, maybe = condition
                either = body("min", a.low, b.low), body("max", a.high, b.high)
                ends = zip(a, either, b, strict=True)
                return Interval(*(body("select", surely, x, body("select", maybe, y, z)) for x, y, z in ends))
            case "shift_right", [a, count] if count.low is count.high:
                return Interval(*(body(name, end, count.low) for end in a))
        return None

    def _compare(self, predicate: str, a: Interval, b: Interval) -> Interval:
        body = self._body
        if predicate in ("gt", "ge"):
            return self._compare(predicate.replace("g", "l"), b, a)
        if predicate in ("lt", "le"):
            return Interval(*(body("compare", x, y, predicate=predicate) for x, y in zip(a[::-1], b, strict=True)))
        pairs = zip(self._compare("le", a, b), self._compare("le", b, a), strict=True)
        equal = Interval(*(body("and", x, y) for x, y in pairs))
        return equal if predicate == "eq" else Interval(body("not", equal.high), body("not", equal.low))

    def _wrapping(self, op: Operation, name: str, operands: Sequence[Interval]) -> Interval | None:
        """Bounds the integer ops that hold only for operands of some size. Outside that, the result may be anything."""
        body, of = self._body, element(op.results[0])
        allowed = [Range(-(2**31), 2**31) if name == "mul" else Range(1 - 2**62, 2**62 - 1)] * len(operands)
        match name, operands:
            case "cast", [a]:
                found, allowed = Interval(*(body.cast(end, I64) for end in a)), [Range.of(I64)]
            case "add", [a, b]:
                found = Interval(body("add", a.low, b.low), body("add", a.high, b.high))
            case "sub", [a, b]:
                found = Interval(body("sub", a.low, b.high), body("sub", a.high, b.low))
            case "neg", [a]:
                found = Interval(body("neg", a.high), body("neg", a.low))
            case "abs", [a]:
                nearest = body("max", body("max", a.low, body("neg", a.high)), 0)
                found = Interval(nearest, body("max", body("neg", a.low), a.high))
            case "mul", [a, b]:
                corners = [body("mul", x, y) for x, y in dict.fromkeys(product(a, b))]
                found = Interval(*(self._fold(extreme, corners) for extreme in ("min", "max")))
            case "div" | "rem", [a, b] if b.low is b.high:
                found, allowed = Interval(*(body("div", end, b.low) for end in a)), [Range.of(I64), Range(1, 2**63 - 1)]
                if name == "rem":  # it rises with the dividend while the quotient stays the same
                    rises, most = body("compare", *found, predicate="eq"), body("sub", b.low, 1)
                    lowest = body("select", body("compare", a.low, 0, predicate="lt"), body("neg", most), 0)
                    ends = zip(a, (lowest, most), strict=True)
                    found = Interval(*(body("select", rises, body("rem", x, b.low), y) for x, y in ends))
            case _:
                return None
        checks = []
        for value, interval, limits in zip(op.operands, operands, allowed, strict=True):
            checks += self._checks(interval, self._ranges[value], limits)
        if self._ranges[op.results[0]] == Range.of(of):
            checks += self._checks(found, Range.of(I64), Range.of(of))
        if not checks:
            return found
        holds = self._fold("and", checks)
        return Interval(*(body("select", holds, x, y) for x, y in zip(found, self._whole(of), strict=True)))

    def _checks(self, interval: Interval, known: Range, limits: Range) -> list[SSAValue]:
        """Returns the conditions for an interval to lie within limits, short of those that `known` implies."""
        needed = [(known.low < limits.low, "ge"), (known.high > limits.high, "le")]
        ends = zip(interval, limits, needed, strict=True)
        return [self._body("compare", end, limit, predicate=how) for end, limit, (is_needed, how) in ends if is_needed]

    def _fold(self, name: str, values: Sequence[SSAValue]) -> SSAValue:
        return reduce(lambda a, b: self._body(name, a, b), values)
