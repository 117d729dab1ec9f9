"""Computes a mask or a bias inside attention's regions, from the ops that would have built it as a tensor."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from xdsl.ir import Operation, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.kernel.attention import BATCH, KEY, QUERY
from opfuse.dialects.sizes import Dim, Shape, Size, count, is_nonnegative
from opfuse.dialects.values import constant_array, element, is_index, rank, splat, static_shape
from opfuse.passes.attention import expressions
from opfuse.passes.attention.expressions import (
    ZERO,
    Expr,
    affine,
    apply,
    constant,
    is_choice_of_constants,
)
from opfuse.passes.attention.layouts import exact_quotient
from opfuse.passes.attention.scoring import Scoring, broadcast_point, element_at, name_of, point_of, size_of
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_REGION_OPS
from opfuse.passes.common.dimensions import trace_sizes, traced_shapes
from opfuse.rules.driver import Declined
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64, Array, Kind

Point = tuple[Expr, ...]

_COMPUTES = (opf.ElementwiseOp, opf.TakeOp, opf.TakeAlongOp, opf.ConcatOp)
_MAX_DEPTH = 100  # ops from the attention to a tensor that it reads
_MAX_ROW_OPS = 4  # work that all queries or all keys share is repeated for each score only if it is this short
_CHEAP = ("add", "sub", "mul", "neg", "abs", "max", "min", "relu", "select", "compare", "and", "or", "xor", "not")
_FREE = ("score", "constant", "index", "convert")


def is_costly(x: Expr) -> bool:
    """Whether the expression's last op takes many instructions, as a logarithm or a division does."""
    is_by_constant = x.name in ("div", "rem") and x.operands[1].number is not None and x.element.kind is Kind.INTEGER
    return not (is_by_constant or x.name in (*_CHEAP, *_FREE, "affine", "read", "load", "cast") or "shift" in x.name)


def _views_of(x: SSAValue) -> list[SSAValue]:
    """Returns x, the value that it is a view of, and so on."""
    chain = [x]
    while isinstance(view := chain[-1].owner, opf.ViewOp):
        chain.append(view.x)
    return chain


def _is_worth_inlining(x: Expr) -> bool:
    """Whether an element that all queries, or all keys, share should still be computed for each score.

    The logic of a mask should, and any arithmetic on indices, since the kernel finds the blocks to skip from them.
    Other work stays in a kernel of its own if it is long, or follows such work anyway.
    """
    parts = (x, *x.operands) if x.name == "add" else (x,)
    if x.name in ("and", "or", "not") or any(map(is_choice_of_constants, parts)):
        return True
    work = [each for each in x.walk() if each.name not in _FREE]
    reads = [each for each in work if each.name in ("read", "load")]
    if any(map(is_costly, work)):
        return False
    if all(each.element.kind is not Kind.FLOAT for each in work) and not any(each.axes - {BATCH} for each in reads):
        return True
    follows = any(isinstance(_views_of(each.data)[-1].owner, _COMPUTES) for each in reads)
    return len(work) <= _MAX_ROW_OPS and not follows


class _Inliner:
    """Finds the element of a tensor at a point, in terms of the tensors that its producers read."""

    def __init__(self) -> None:
        self._found: dict[tuple[SSAValue, Point, bool], Expr] = {}
        self._depth = 0

    def at(self, x: SSAValue, point: Point, covers: bool = False) -> Expr:
        """The point must be inside x, or its element be unused. `covers` is as for `element_at`."""
        if is_index(x):
            return size_of(x)
        if (key := (x, point, covers)) not in self._found:
            self._depth += 1
            is_open = self._depth < _MAX_DEPTH and 0 not in static_shape(x) and isinstance(x.owner, Operation)
            computed = self._computed(x, point, covers) if is_open else None
            self._found[key] = computed or element_at(x, point, covers)
            self._depth -= 1
        return self._found[key]

    def _computed(self, x: SSAValue, point: Point, covers: bool) -> Expr | None:
        op = x.owner
        if (contents := constant_array(x)) is not None:
            return _from_constant(x, contents, point)
        if isinstance(op, opf.ViewOp):
            return self._viewed(op, point, covers)
        if isinstance(op, opf.IotaOp):
            position = point[op.axis_of(x)]
            return apply("convert" if element(x).kind is Kind.FLOAT else "cast", position, of=element(x))
        if isinstance(op, opf.ElementwiseOp):
            operands = (self.at(each, broadcast_point(each, point), covers) for each in op.operands)
            found = apply(name_of(op), *operands, of=element(x), **op.options())
        elif isinstance(op, opf.TakeOp | opf.TakeAlongOp):
            found = self._gathered(op, point, covers)
        elif isinstance(op, opf.ConcatOp):
            found = self._concatenated(op, point)
        elif isinstance(op, opf.PutOp) and (overwritten := self._overwritten(op, point)) is not None:
            found = overwritten
        elif isinstance(op, opf.CumsumOp) and op.option("axis") is not None and element(x).kind is Kind.INTEGER:
            # transformers counts the restarts of its positions, and arange has none.
            return constant(0, element(x)) if self.at(op.x, point_of(traced_shapes(x)[0])).number == 0 else None
        else:
            return None
        is_per_score = {QUERY, KEY} <= frozenset[int]().union(*(each.axes for each in point))
        return found if is_per_score or _is_worth_inlining(found) else None

    def _viewed(self, op: opf.ViewOp, point: Point, covers: bool) -> Expr | None:
        before, after = traced_shapes(op.x, op.result)
        if isinstance(op, opf.BroadcastOp):
            return self.at(op.x, broadcast_point(op.x, point), covers)
        if isinstance(op, opf.TransposeOp):
            found = self.at(op.x, tuple(point[op.permutation().index(axis)] for axis in range(len(point))), covers)
        elif isinstance(op, opf.ReshapeOp):
            keeps_axes = len(before) - before.count(1) == len(after) - after.count(1) == 1
            found = self.at(op.x, _reshaped(point, after, before), covers and keeps_axes)
        else:
            assert isinstance(op, opf.SliceOp)
            axis = op.axis_of(op.x)
            moved = affine(point[axis]) * op.option("step", 1) + _start_of(op)
            found = self.at(op.x, (*point[:axis], moved.expr(), *point[axis + 1 :]))
        # A view of a stored tensor is read through its strides, unless it would have to be copied out of a broadcast.
        chain = _views_of(op.x)
        if found.name not in ("read", "load") or found.data not in chain:
            return found
        is_spread = any(isinstance(each.owner, opf.BroadcastOp) for each in chain[: chain.index(found.data)])
        is_simpler = found.name == "read" and element_at(op.result, point, covers).name == "load"
        return found if is_spread or is_simpler else None

    def _gathered(self, op: opf.TakeOp | opf.TakeAlongOp, point: Point, covers: bool) -> Expr:
        axis = op.axis_of(op.x)
        if isinstance(op, opf.TakeOp):
            end = axis + rank(op.indices)
            at, outer, inner = point[axis:end], point[:axis], point[end:]
        else:
            own = broadcast_point(op.x, point)
            at, outer, inner = broadcast_point(op.indices, point), own[:axis], own[axis + 1 :]
        chosen = apply("cast", self.at(op.indices, at, covers), of=I64)
        source, size = (*outer, chosen, *inner), traced_shapes(op.x)[0][axis]
        if affine(chosen).is_within(size):
            return self.at(op.x, source)
        is_matrix = any(QUERY in a.axes and KEY in b.axes for a, b in permutations(source, 2))
        if is_matrix and (found := self.at(op.x, source)).name not in ("read", "load"):
            return apply("select", _is_within(chosen, size), found, constant(0, found.element))
        return element_at(op.x, source)  # a table; a load gives the 0 that lies outside it

    def _overwritten(self, op: opf.PutOp, point: Point) -> Expr | None:
        """Returns the element after an assignment to a slice, or None if the indices are not consecutive."""
        axis, (length,) = op.axis_of(op.x), traced_shapes(op.indices)[0]
        (each,) = point_of((length,))
        start = affine(apply("cast", self.at(op.indices, (each,)), of=I64)) - affine(each)
        if start.terms:
            return None
        within = (affine(point[axis]) - start).expr()
        update = self.at(op.updates, (*point[:axis], ZERO if length == 1 else within, *point[axis + 1 :]))
        return apply("select", _is_within(within, length), update, self.at(op.x, point))

    def _concatenated(self, op: opf.ConcatOp, point: Point) -> Expr:
        axis, found, start = op.axis_of(op.first), None, Size.of(0)
        for part, shape in zip(op.operands, traced_shapes(*op.operands), strict=True):
            within = (affine(point[axis]) - start).expr()
            value = self.at(part, (*point[:axis], ZERO if shape[axis] == 1 else within, *point[axis + 1 :]))
            has_begun = apply("compare", within, ZERO, predicate="ge")
            if found is not None and start.constant == 1 and _continues_back(value, found, within):
                found = None
            found, start = value if found is None else apply("select", has_begun, value, found), start + shape[axis]
        assert found is not None
        return found


def _is_within(position: Expr, size: Dim) -> Expr:
    ends = (("ge", ZERO), ("lt", affine(size).expr()))
    return expressions.all_of(apply("compare", position, end, predicate=side) for side, end in ends)


def _continues_back(value: Expr, first: Expr, position: Expr) -> bool:
    """Whether a formula for the elements from position 0 on also gives `first` at position -1."""
    if value.element is not I64:
        return False
    error = affine(value) - affine(first) - affine(position) - 1
    return not error.terms and not error.offset.terms


def _start_of(op: opf.SliceOp) -> Dim:
    """Returns where a slice that is not empty starts, as the simplest size."""
    sizes = trace_sizes(op.result)
    start: Dim = sizes.size(op.bounds[0]) if op.bounds else op.option("start", 0)
    return start if op.option("step", 1) > 0 and is_nonnegative(start) else op.start_and_length(sizes)[0]


def _from_constant(x: SSAValue, contents: Array, point: Point) -> Expr | None:
    """Returns the element of a constant that is a splat, or that has one number on a band of diagonals, as masks do."""
    if (number := splat(x)) is not None:
        return constant(number, element(x))
    long = [axis for axis, size in enumerate(contents.shape) if size > 1]
    if len(long) != 2:
        return None
    matrix, distance = contents.squeeze(), affine(point[long[0]]) - affine(point[long[1]])
    distances, inside = np.subtract.outer(*map(np.arange, matrix.shape)), matrix == matrix[0, 0]
    if not inside.any() or inside.all():
        return None
    least, most, other = int(distances[inside].min()), int(distances[inside].max()), matrix[~inside][0]
    if (inside != ((least <= distances) & (distances <= most))).any() or (matrix[~inside] != other).any():
        return None
    band = [apply("compare", each.expr(), ZERO, predicate="ge") for each in (distance - least, distance * -1 + most)]
    return apply(
        "select", expressions.all_of(band), *(constant(each.item(), element(x)) for each in (matrix[0, 0], other))
    )


def _reshaped(point: Point, shape: Shape, to: Shape) -> Point:
    """Returns the coordinates that an element has after a reshape. Runs of axes of equal size are matched first."""
    old = [(coordinate, size) for coordinate, size in zip(point, shape, strict=True) if size != 1]
    new = [axis for axis, size in enumerate(to) if size != 1]
    found = [ZERO] * len(to)
    while new:
        runs = ((a, b) for a in range(1, len(old) + 1) for b in range(1, len(new) + 1))
        sizes = [size for _, size in old], [to[axis] for axis in new]
        a, b = next(
            ((a, b) for a, b in runs if Size.of(count(tuple(sizes[0][:a]))) == Size.of(count(tuple(sizes[1][:b])))),
            (len(old), len(new)),
        )
        flat = affine(0)
        for coordinate, size in old[:a]:
            flat = flat * size + affine(coordinate)
        rest = flat.expr()
        for axis in reversed(new[1:b]):
            rest, found[axis] = _divided(rest, to[axis])
        found[new[0]] = rest
        old, new = old[a:], new[b:]
    return tuple(found)


def _divided(x: Expr, by: Dim) -> tuple[Expr, Expr]:
    """Returns the quotient and the remainder of a number that is not negative, if possible with no division."""

    def multiples(size: Size) -> Dim:
        if size.constant is not None and isinstance(by, int):
            return (size.constant + (by - 1) // 2) // by  # the nearest, since the remainder may count down
        parts = (exact_quotient(Size({factors: each}), by) for factors, each in size.terms.items())
        return sum(part for part in parts if part is not None)

    whole = affine(x)
    quotient = sum((affine(term) * multiples(each) for term, each in whole.terms.items()), affine(0))
    if (least := (whole - quotient * by).least()) is not None:
        quotient += least.constant // by if least.constant is not None and isinstance(by, int) else multiples(least)
        if (remainder := whole - quotient * by).is_within(by):
            return quotient.expr(), remainder.expr()
    return apply("div", x, affine(by).expr()), apply("rem", x, affine(by).expr())


def _with_producers(root: Expr, x: SSAValue) -> Expr:
    """Returns the expression with each element of x computed in it, where that is worth it."""
    inliner = _Inliner()

    def computed(node: Expr, point: Point) -> Expr | None:
        if node.name not in ("read", "load") or node.data is not x:
            return None
        pairs = zip(point, traced_shapes(x)[0], strict=True)
        if node.name == "load" and not all(affine(coordinate).is_within(size) for coordinate, size in pairs):
            return None
        found = inliner.at(x, point, covers=node.name == "read")
        return None if found.name in ("read", "load") and found.data is x else found

    return expressions.rewritten(root, computed)


@predicate
def is_scored_with(out: SSAValue, x: SSAValue) -> bool:
    """Whether x is the attention's mask operand, or an input of its regions."""
    scoring = Scoring.of(out)
    return any(node.data is x for root in (scoring.score, scoring.mask) for node in root.walk())


@builder
def computed_in_regions(rewrite: Rewrite, out: SSAValue, x: SSAValue) -> Sequence[SSAValue]:
    old = Scoring.of(out)
    new = old.having(_with_producers(old.score, x), _with_producers(old.mask, x))
    if (new.score, new.mask) == (old.score, old.mask):
        raise Declined
    nodes = {node for root in (new.score, new.mask) for node in root.walk() if node.name not in _FREE}
    if len(nodes) > MAX_REGION_OPS or len({each.data for each in nodes if each.name in ("read", "load")}) > MAX_INPUTS:
        raise Declined("the kernel's regions would be too long, or have too many inputs")
    return new.build(rewrite)
