"""Writes the region of a kernel.reduce as a C++ `Body`."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.backends.base.places import place_comment
from opfuse.backends.base.region_writer import is_rounding
from opfuse.backends.cuda.codegen import BodyWriter, flags, instance, literal, struct
from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.fold_passes import OnlinePair, fold_passes, folds_of, needed_folds
from opfuse.dialects.kernel.loads import load_ops
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, is_index, is_tensor, splat
from opfuse.support.elements import F32, I32, I64

_MAX_EARLY_LOADS = 32  # each has a bit of a mask
_MAX_32_BIT_ROW = 1 << 30  # with room for the positions of spare points
_TOTALS, _ROW = "const Totals& totals", "const Row& row"


class _ReduceWriter(BodyWriter):
    """Writes the functions that reduce.cuh calls.

    Those for a row get the `totals` of the folds that are finished. Those for a point get a `Row`, which also holds
    what follows from the totals alone, such as a sum's logarithm: the compiler would compute some of it at each point.
    """

    def __init__(self, op: kernel.ReduceOp) -> None:
        super().__init__(op.body, op.body.arguments, range(len(op.results)))
        self.op, self.folds = op, folds_of(op.body)
        self.names |= {fold.result: f"get<{number}>(totals)" for number, fold in enumerate(self.folds)}
        self.online = fold_passes(op.body, online=True)
        self.pairs = [each for folds in self.online for each in folds if isinstance(each, OnlinePair)]
        # An exponential that is only summed needs no more accuracy than OnlineSoftmax gives it.
        weights = (pair.second.x for pair in self.pairs if pair.kind == "softmax")
        self.fast_exps = [each.owner for each in weights if element(each) is F32 and each.has_one_use()]
        sources, needed = op.body.sources(), needed_folds(op.body)
        uniform = {value for value in self.values if needed[value] and all(map(is_index, sources[value]))}
        at_points = [each.owner for each in self.values if each not in uniform]
        read = {x for each in (*at_points, *self.folds) if isinstance(each, Operation) for x in each.operands}
        read |= {_before_rounding(x) for number, x in enumerate(op.body.yielded) if not op.is_per_row(number)}
        self.of_row = [value for value in self.values if value in uniform & read]

    def expression(self, op: Operation) -> str:
        operands = [self.names[operand] for operand in op.operands]
        if op in self.fast_exps:
            return f"approx::exp({operands[0]})"
        is_decisive = any(is_rounding(use.operation) for use in op.results[0].uses)  # so it needs every bit
        if op.name == "opf.div" and element(op.results[0]) is F32 and not is_decisive:
            return _division(op, *operands)
        return super().expression(op)

    def members(self) -> list[str]:
        rows = [number for number in self.results if self.op.is_per_row(number)]
        points = [number for number in self.results if number not in rows]
        lines = [
            *self.types(),
            f"using Totals = {_tuple_of(fold.result for fold in self.folds)};",
            f"using Row = {_tuple_of(self.of_row)};",
            f"using Passes = {self._passes(fold_passes(self.region, online=False), is_long=False)};",
            f"using OnlinePasses = {self._passes(self.online, is_long=True)};",
            f"static constexpr u32 FOLDED_INPUTS = {sum(1 << number for number in self.op.folded_inputs()):#b};",
            f"static constexpr u32 ROW_INPUTS = {sum(1 << each.index for each in self._read_for(rows)):#b};",
            *flags(WRITES_ROWS=rows, WRITES_POINTS=points),
        ]
        setters = (f"get<{number}>(row) = {self.names[value]};" for number, value in enumerate(self.of_row))
        lines += _function(
            "Row row_from(", _TOTALS, [*self.statements(self.of_row), "Row row;", *setters, "return row;"]
        )
        for pair in self.pairs:
            lines += self._value("centre", _TOTALS, pair.second, pair.centre)
        lines += _function("void write_row(", _TOTALS, self._stores(rows))

        self.given = self.of_row
        self.names |= {value: f"get<{number}>(row)" for number, value in enumerate(self.of_row)}
        lines += self._early_gathers()
        for fold in self.folds:
            lines += self._value("term", _ROW, fold, fold.x)
        return lines + _function("void write_point(", _ROW, self._stores(points))

    def _read_for(self, results: Sequence[int]) -> list[BlockArgument]:
        """Returns the inputs that these results read at the point, other than through a fold."""
        sources = self.region.sources()
        read = {each for number in results for each in sources[self.region.yielded[number]]}
        return [held for x, held in self.region.inputs() if held in read and is_tensor(x) and not is_tensor(held)]

    def _early_gathers(self) -> list[str]:
        """Returns a function that does the loads which the folds share, so that a resident row is gathered once."""
        loads, needed, terms = load_ops(self.region), needed_folds(self.region), {fold.x for fold in self.folds}
        for value in reversed(self.values):
            terms.update(value.owner.operands if value in terms and isinstance(value.owner, Operation) else ())
        early = [each for each in loads[:_MAX_EARLY_LOADS] if each.result in terms and not needed[each.result]]
        statements = self.statements([each.result for each in early])
        return [
            f"static constexpr u32 EARLY_LOADS = {sum(1 << loads.index(each) for each in early):#b};",
            "template <class Point> static DEV void gather(Point& at) {",
            *(f"  {line}" for line in statements),
            "}",
        ]

    def _stores(self, results: Sequence[int]) -> list[str]:
        stored = {number: _before_rounding(self.region.yielded[number]) for number in results}
        writes = (f"write<{number}>(at, {self.names[value]});" for number, value in stored.items())
        return [*self.statements(list(stored.values())), *writes]

    def _passes(self, passes: Sequence[Sequence[kernel.FoldOp | OnlinePair]], is_long: bool) -> str:
        each = ([self._accumulator(fold, is_long) for fold in folds] for folds in passes)
        return instance("Types", *(reduce(lambda a, b: instance("fold::Both", a, b), names) for names in each))

    def _accumulator(self, fold: kernel.FoldOp | OnlinePair, is_long: bool) -> str:
        if isinstance(fold, OnlinePair):
            numbers = map(self.folds.index, (fold.first, fold.second))
            return instance(f"fold::Online{fold.kind.title()}", element(fold.first.x).compute, *numbers)
        kind, term, number = fold.option("kind"), element(fold.x).compute, self.folds.index(fold)
        if kind in SEARCHES:
            domain = self.op.domain(Shapes())
            length = math.prod(Size.of(domain[axis]).constant or math.inf for axis in self.op.reduced_axes())
            position = I32 if length <= _MAX_32_BIT_ROW else I64
            return instance("fold::Search", f"fold::{kind.removeprefix('arg').title()}", term, position, number)
        state = f"Total<{term}>" if kind == "prod" or (kind == "sum" and is_long) else term
        return instance("fold::Plain", f"fold::{kind.title()}", state, number)

    def _value(self, name: str, known: str, fold: kernel.FoldOp, value: SSAValue) -> list[str]:
        lines = [*self.statements([value]), f"return {self.names[value]};{place_comment(fold)}"]
        return _function(f"auto {name}(Constant<{self.folds.index(fold)}>, ", known, lines)


def _division(op: Operation, dividend: str, divisor: str) -> str:
    """Returns an f32 quotient with no branch. It is correctly rounded above 2^-100, and within a unit below that.

    A constant's reciprocal is split into two floats of one sign. Their sum errs by 2^-47, and no quotient by a number
    of 20 significant bits comes that close to a tie.
    """
    constant = splat(op.operands[1])
    if constant is None or not 2**-60 < abs(constant) < 2**60 or math.frexp(constant)[0] * 2**20 % 1:
        return f"op::branchless_div({dividend}, {divisor})"
    fraction, exponent = math.frexp(1 / constant)
    high = math.ldexp(math.trunc(fraction * 2**24), exponent - 24)
    low = 1 / constant - high
    if not low:
        return f"op::div({dividend}, {divisor})"
    return f"fmaf({dividend}, {literal(high, F32)}, {dividend} * {literal(low, F32)})"


def _function(head: str, known: str, lines: Sequence[str]) -> list[str]:
    return [f"template <class Point> static DEV {head}Point& at, {known}) {{", *(f"  {line}" for line in lines), "}"]


def _tuple_of(values: Iterable[SSAValue]) -> str:
    return instance("Values", instance("Types", *(element(value).compute for value in values)))


def _before_rounding(value: SSAValue) -> SSAValue:
    """Returns the operand of a cast that only rounds, since a store does that too."""
    op = value.owner
    return op.x if isinstance(op, opf.CastOp) and element(op.x) is element(value).compute else value


def reduce_source(op: kernel.ReduceOp) -> str:
    return struct("Body", op, _ReduceWriter(op).members())
