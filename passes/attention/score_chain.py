"""Finds the ops between the two products of a spelled-out attention, and reads them as the score of one point."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import tensor
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.base import Op
from opfuse.dialects.kernel.rounding import is_decision
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, rank, static_shape
from opfuse.passes.attention import expressions, layouts
from opfuse.passes.attention.expressions import Expr, apply, as_float
from opfuse.passes.attention.layouts import Layout, Sizes
from opfuse.passes.attention.logsumexp import is_row_max
from opfuse.passes.attention.scoring import name_of
from opfuse.passes.common.dimensions import trace_sizes, traced_shapes
from opfuse.rules.driver import Declined
from opfuse.rules.predicates import constant_number, is_float, is_last_axis, is_op, same_shape
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import F64, Element, Kind

_REARRANGES = (opf.ReshapeOp, opf.TransposeOp)
_MAX_STEPS = 96  # ops on the scores
_F32_MAX = float.fromhex("0x1.fffffep127")


def _earlier(x: SSAValue, through: tuple[type[Operation], ...], may_spread: bool = False) -> Iterator[SSAValue]:
    """Yields x, and the values that it is made from by these ops, the nearest first. By default none is broadcast."""
    found = [x]
    for each in found:
        yield each
        if isinstance(op := each.owner, through) and len(found) < 4 * _MAX_STEPS:
            sources = op.operands[: 1 if isinstance(op, opf.ViewOp) else None]
            is_pointwise = isinstance(op, opf.ElementwiseOp) and not may_spread
            found += [y for y in dict.fromkeys(sources) if y not in found and (not is_pointwise or _fills(each, y))]


def _fills(result: SSAValue, operand: SSAValue) -> bool:
    """Whether an elementwise op reads each element of the operand just once."""
    padded = (1,) * (rank(result) - rank(operand)) + static_shape(operand)
    return rank(operand) > 1 and all(
        own != 1 or size == 1 for own, size in zip(padded, static_shape(result), strict=True)
    )


def _softmax_before(weights: SSAValue) -> opf.SoftmaxOp | None:
    steps = _earlier(weights, (opf.ElementwiseOp, opf.ViewOp))
    return next((each.owner for each in steps if isinstance(each.owner, opf.SoftmaxOp)), None)


@predicate
def are_scores(scores: SSAValue) -> bool:
    """Whether only elementwise ops and moves of data stand between a matmul and the value."""
    steps = _earlier(scores, (opf.ElementwiseOp, opf.ViewOp, opf.ConcatOp), may_spread=True)
    return any(is_op(each, "matmul") for each in steps)


@predicate
def weighs_a_product(weights: SSAValue) -> bool:
    """Whether the value comes from the softmax of a matmul, with only elementwise ops and moves of data around it."""
    return (softmax := _softmax_before(weights)) is not None and are_scores(softmax.x)


@builder
def softmax_with_sink(rewrite: Rewrite, scores: SSAValue, sink: SSAValue) -> SSAValue:
    """Returns the softmax in the form that `Softmax` reads: the sink is one more column, which is then dropped."""
    column = rewrite.broadcast(sink, (*rewrite.shapes[scores][:-1], 1))
    weights = rewrite.op(opf.SoftmaxOp, rewrite.op(opf.ConcatOp, scores, column, axis=-1), axis=-1)
    return rewrite.op(opf.SliceOp, weights, axis=-1, stop=-1, type=scores.type)


@predicate
def keeps_rows(mixed: SSAValue, weights: SSAValue) -> bool:
    """Whether each row of a product's result, which may be cast and reshaped, comes from that row of the weights."""
    product = next(each.owner for each in _earlier(mixed, (opf.CastOp, opf.ReshapeOp)) if is_op(each, "matmul"))
    assert isinstance(product, opf.MatmulOp)
    before, left, result, after = (
        tuple(map(Size.of, shape)) for shape in traced_shapes(weights, product.operands[0], product.result, mixed)
    )
    return is_float(product.result) and (before[:-1], before[-1:], left[:-1]) == (after[:-1], left[-1:], result[:-1])


@builder
def with_weights(rewrite: Rewrite, mixed: OpResult, old: SSAValue, new: SSAValue) -> SSAValue:
    """Returns a copy of the ops from `old` to `mixed`, each the first operand of the next, that starts at `new`."""
    if mixed is old:
        return new
    first, *others = mixed.op.operands
    assert isinstance(first, OpResult) and isinstance(mixed.op, Op)
    operands = [with_weights(rewrite, first, old, new), *others]
    return rewrite.op(type(mixed.op), *operands, type=mixed.type, **mixed.op.properties)


def _is_float_cast(op: object) -> bool:
    return isinstance(op, opf.CastOp) and is_float(op.x, op.result) and not element(op.result).is_fp8


def _is_linear_in(op: Op, weights: SSAValue) -> bool:
    """Whether the op multiplies or divides the weights by something else, or selects between them and 0."""
    others = [each for each in op.operands if each is not weights]
    if len(others) != len(op.operands) - 1 or not same_shape(op.results[0], weights):
        return False
    if op.name == "opf.select":
        return constant_number(others[1]) == 0
    return op.name == "opf.mul" or (op.name == "opf.div" and op.operands[0] is weights)


def _weighs_values(op: Operation, is_normalised: bool, steps: int = 16) -> bool:
    """Whether an op on scores, or on their softmax, leads only to second products, as another attention's does."""
    if isinstance(op, opf.MatmulOp | tensor.DimOp):
        return is_normalised or isinstance(op, tensor.DimOp)
    is_step = isinstance(op, (opf.ElementwiseOp, opf.SoftmaxOp, *_REARRANGES)) and steps > 0
    readers = {use.operation for result in op.results for use in result.uses}
    is_normalised |= isinstance(op, opf.SoftmaxOp)
    return is_step and len(readers) <= 2 and all(_weighs_values(each, is_normalised, steps - 1) for each in readers)


@dataclass
class Softmax:
    """A softmax as models write it: with casts, a shift by the row's maximum, zeros for an empty row, or a sink."""

    scores: SSAValue  # what it is taken of
    axis: int  # only along the last are a shift, zeros for an empty row and a sink recognised
    later: list[tuple[Op, SSAValue]]  # each view, factor or select of 0 after it, with the weights it reads
    sink: SSAValue | None  # a column beside the scores, whose weight is dropped
    values: list[SSAValue] = field(default_factory=list)  # all that it computes

    @staticmethod
    def before(weights: SSAValue) -> "Softmax":
        """Reads the ops from the second product's operand back to the scores. Raises Declined at any other op."""
        softmax = _softmax_before(weights)
        assert softmax is not None
        found, cut = Softmax(softmax.x, softmax.axis_of(softmax.x), [], None), None
        while (op := weights.owner) is not softmax:
            found.values.append(weights)
            assert isinstance(op, Op)
            source = next(each for each in reversed(op.operands) if _softmax_before(each) is softmax)
            if found.is_along_rows and (guard := _guard_of(weights, softmax)):
                found.values += guard
            elif cut is None and (isinstance(op, _REARRANGES) or _is_linear_in(op, source)):
                found.later.insert(0, (op, source))
            elif found.is_along_rows and not cut and isinstance(op, opf.SliceOp) and op.axis_of(op.x) == found.axis:
                cut = op
            elif not _is_float_cast(op):
                raise Declined(f"the weights pass through '{op.name}' after the softmax")
            weights = source
        found.values.append(softmax.result)
        if found.is_along_rows:
            found._drop_shift(has_sink=cut is not None)
        if cut is not None:
            found._split_off_sink(cut)
        return found

    @property
    def is_along_rows(self) -> bool:
        return self.axis == rank(self.scores) - 1

    def _drop_shift(self, has_sink: bool) -> None:
        """Passes a subtraction of the row's maximum, which changes nothing, and the casts after it or a sink."""
        x, passed = self.scores, list[SSAValue]()
        while True:
            op = x.owner
            if isinstance(op, opf.TABLE_OPS["sub"]) and is_row_max(op.operands[1], op.operands[0]):
                self.values += [*passed, x, op.operands[1]]
                self.scores, passed = op.operands[0], []
            elif _is_float_cast(op):
                passed.append(x)
            else:
                break
            assert isinstance(op, Operation)
            x = op.operands[0]
        if has_sink:
            self.scores, self.values = x, self.values + passed

    def _split_off_sink(self, cut: opf.SliceOp) -> None:
        joined = self.scores.owner
        if (
            isinstance(joined, opf.ConcatOp)
            and len(joined.operands) == 2
            and is_last_axis(cut.x, joined.option("axis"))
        ):
            sizes = trace_sizes(cut.result)
            bounds = [sizes.size(each).constant for each in cut.bounds] or [cut.option("start"), cut.option("stop")]
            ends = [sizes.size(each) for each in cut.bounds[1:]] or [Size.of(bounds[1] or 0)]
            for place, (scores, sink) in enumerate((joined.operands[::-1], joined.operands)):
                keys = Size.of(sizes[scores][-1])
                if place:
                    is_cut_off = not bounds[0] and ends[0] in (Size.of(-1), keys)
                else:
                    is_cut_off = bounds[0] == 1 and (
                        ends[0] == keys + 1 or not (cut.bounds or "stop" in cut.properties)
                    )
                if is_cut_off and static_shape(sink)[-1] == 1 and cut.option("step", 1) == 1:
                    self.scores, self.sink, self.values = scores, sink, [*self.values, joined.result]
                    return
        raise Declined("a slice of the weights drops something other than one sink for each row")

    def products(self) -> list[SSAValue]:
        """Returns the matmuls that may be q @ k. A bias may come from another one."""
        return [each for each in _earlier(self.scores, (opf.ElementwiseOp, *_REARRANGES)) if is_op(each, "matmul")]


def _guard_of(weights: SSAValue, softmax: opf.SoftmaxOp) -> list[SSAValue] | None:
    """If the value is the softmax with zeros in the rows that are all -inf, returns the values that find those rows."""
    if not isinstance(select := weights.owner, opf.TABLE_OPS["select"]) or select.operands[2] is not softmax.result:
        return None
    is_void, test = select.operands[0], select.operands[0].owner
    if not isinstance(test, opf.TABLE_OPS["compare"]) or test.option("predicate") != "eq":
        return None
    numbers = constant_number(select.operands[1]), constant_number(test.operands[1])
    is_guard = numbers == (0, -math.inf) and is_row_max(test.operands[0], softmax.x)
    return [is_void, test.operands[0]] if is_guard and same_shape(weights, softmax.result) else None


class Chain:
    """The elementwise ops and the views that lead from one product to the softmax."""

    def __init__(self, product: SSAValue, softmax: Softmax) -> None:
        self.product, self.softmax = product, softmax
        before = set(_earlier(softmax.scores, (opf.ElementwiseOp, *_REARRANGES)))
        self.values = [product]  # those that depend on the product
        for value in self.values:
            results = (result for use in value.uses for result in use.operation.results)
            self.values += [each for each in dict.fromkeys(results) if each in before and each not in self.values]
        self.ops = [each.owner for each in self.values[1:] if isinstance(each.owner, Operation)]
        if len(self.ops) > _MAX_STEPS:
            raise Declined("the work on the scores is too long for the kernel")
        if not is_float(product):
            raise Declined("the scores are integers")

    def is_read_only_by(self, reader: Operation, others: Sequence[SSAValue]) -> bool:
        """Whether only that op, the ops of the other values, and other attentions read the scores and weights."""
        inside = {*self.values, *self.softmax.values, *others[:-1]}
        ends = {reader, *(each.owner for each in others)}
        readers = {(use.operation, value in self.softmax.values) for value in inside for use in value.uses}
        return all(op in ends or inside & {*op.results} or _weighs_values(op, is_late) for op, is_late in readers)

    def layouts(self, last: Layout, sizes: Sizes) -> dict[SSAValue, Layout]:
        """Returns the layout of each value, given that of the last."""
        found, waiting = {self.softmax.scores: last}, [self.softmax.scores]
        while waiting:
            op, own = waiting[-1].owner, found[waiting.pop()]
            for x in [each for each in getattr(op, "operands", ()) if each in self.values]:
                is_view = isinstance(op, opf.ViewOp)
                layout = layouts.before(op, own, sizes) if is_view else layouts.broadcast_from(x, own)
                if layout is None or found.get(x, layout) != layout:
                    raise Declined("the scores are rearranged in a way that mixes queries, keys and heads")
                if x not in found:
                    found[x] = layout
                    waiting.append(x)
        return found

    def score(self, real: Element, read: Callable[[SSAValue, SSAValue], Expr]) -> Expr:
        """Returns the score that the softmax sees. `read(x, result)` gives the element of another operand of an op.

        The floats are computed in `real` with no rounding, unless a decision depends on them and must see it.
        """
        keeps_types = any(map(is_decision, self.ops))
        given = expressions.score(real)
        found = {self.product: as_float(given, element(self.product)) if keeps_types else given}

        def value(x: SSAValue) -> Expr:
            if x not in found:
                found[x] = computed(x)
            return found[x]

        def computed(x: SSAValue) -> Expr:
            op = x.owner
            assert isinstance(op, opf.ElementwiseOp | opf.ViewOp)
            if isinstance(op, opf.ViewOp) or (not keeps_types and _is_float_cast(op)):
                return value(op.operands[0])
            operands = [value(each) if each in self.values else read(each, x) for each in op.operands]
            if keeps_types:
                return apply(name_of(op), *operands, of=element(x), **op.options())
            if element(x).is_fp8:
                raise Declined("the scores are rounded to FP8")
            return apply(name_of(op), *(_in_type(each, real) for each in operands), of=real, **op.options())

        return _in_type(value(self.softmax.scores), real)


def _in_type(x: Expr, real: Element) -> Expr:
    """Returns a float in the kernel's type, which must have the range for it."""
    if x.element.kind is not Kind.FLOAT:
        return x
    size = math.nan if x.number is None else abs(x.number)
    if x.element is F64 and real is not F64 and not (size in (0, math.inf) or 1 / _F32_MAX <= size <= _F32_MAX):
        raise Declined("the scores need f64, and the kernel computes in f32")
    return as_float(x, real)
