"""Rewrites the ops between a projection and a later op as scalar work at one feature of one head.

Rope has many spellings: rotate-half, pairs of neighbours, two halves worked on apart; on a whole head or a part; with
the heads before the tokens or after. All are slices, concats and elementwise ops along the features, so this follows
each feature back through them. It must arrive at itself in the projection, or at its `kernel.partner`. A sum over the
features, as in a norm, becomes a `kernel.fold`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.gemm import MAX_HEAD_FOLDS
from opfuse.dialects.values import element, rank, splat, static_shape, tensor_type
from opfuse.passes.common.absorb import inline_elementwise
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.common.norms import normed
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.common.rope import rotated_features, signed_frequencies
from opfuse.passes.gemm.projection import Projection, product_behind
from opfuse.support.elements import F32, F64, I32, Array, Kind

MAX_FOLDED_HEAD = 256  # the widest tile
_MAX_STEPS = 64
_UNUSED = -1

Order = tuple[int, ...]  # for each of a value's axes before the features, the projection's axis
Features = Array  # for each of the head's features, a flat index into the value's remaining axes, or _UNUSED
Scalar = Callable[[], SSAValue]  # builds a value in the epilogue


class Mismatch(Exception):
    """The epilogue cannot do the work."""


def _expect(condition: object) -> None:
    if not condition:
        raise Mismatch


def _is_transposed_before_features(op: object, axes: int) -> bool:
    return isinstance(op, opf.TransposeOp) and op.permutation()[axes:] == list(range(axes, rank(op.x)))


def _before_transpose(op: opf.TransposeOp, order: Order) -> Order:
    return tuple(order[op.permutation().index(axis)] for axis in range(len(order)))


def find_projection(out: SSAValue) -> tuple[Projection, Order] | None:
    """Returns a projection that `out` is computed from, and has the shape of but for the order of its axes."""
    axes, seen = rank(out) - 1, set[SSAValue]()

    def search(value: SSAValue, order: Order) -> Iterator[tuple[Projection, Order]]:
        if (
            value in seen
            or len(seen) > _MAX_STEPS
            or rank(value) <= axes
            or not isinstance(op := value.owner, Operation)
        ):
            return
        seen.add(value)
        if product_behind(value) is not None:
            found, back = Projection.of(value, axes + 1), tuple(map(order.index, range(axes)))
            if found and tuple(found.shape[axis] for axis in (*back, -1)) == static_shape(out):
                yield found, back
        elif isinstance(op, opf.TransposeOp):
            yield from search(op.x, _before_transpose(op, order)) if _is_transposed_before_features(op, axes) else ()
        elif isinstance(op, opf.ElementwiseOp | opf.ConcatOp):
            yield from (found for operand in op.operands for found in search(operand, order))
        elif isinstance(op, opf.SliceOp | opf.ReshapeOp | opf.RopeOp | opf.NormOp):
            yield from search(op.operands[0], order)

    return next(search(out, tuple(range(axes))), None) if axes >= 2 and static_shape(out)[-1] else None


class HeadWork:
    """The work of `out`, planned for the projection's epilogue. It raises `Mismatch` if there is no such plan."""

    def __init__(self, out: OpResult, projection: Projection, order: Order) -> None:
        self._projection, self._own = projection, np.arange(projection.head)
        self._axes, self._dependents = len(order), {out.op, *projection.dependents(out.op)}
        _expect(projection.has_sizes_before(self._dependents))
        self._planned: dict[object, Scalar] = {}
        self._tables: dict[object, list[tuple[Features, Scalar]]] = {}
        self._pairing: tuple[SSAValue, int] | None = None  # the result whose partner is read, and the distance
        self._partner = cache(self._build_partner)
        self._masks = self.folds = 0
        self._result = self._at(out, order, self._own)
        has_partner = projection.count(kernel.PartnerOp) > 0
        _expect(not (self._pairing and has_partner) and not (self.folds and (has_partner or self._pairing)))
        _expect(self.folds + projection.count(kernel.FoldOp) <= MAX_HEAD_FOLDS)
        inputs = self._masks + sum(map(len, self._tables.values()))
        self.fits = projection.has_room(out.op, inputs, len(self._planned) + 6 * self.folds)

    def build(self, body: RegionBuilder, elements: Mapping[SSAValue, SSAValue]) -> SSAValue:
        self._body, self._elements = body, elements
        return self._result()

    def _at(self, value: SSAValue, order: Order, features: Features) -> Scalar:
        """Plans the element of a value that depends on the product."""
        if (key := (value, order, features.tobytes())) not in self._planned:
            shape = static_shape(value)
            _expect(len(self._planned) < _MAX_STEPS and all(shape[self._axes :]))
            _expect(shape[: self._axes] == tuple(self._projection.shape[axis] for axis in order))
            self._planned[key] = cache(self._plan(value, order, features))
        return self._planned[key]

    def _plan(self, value: SSAValue, order: Order, features: Features) -> Scalar:
        op, axes = value.owner, self._axes
        if (result := product_behind(value)) is not None:
            _expect(result.owner is self._projection.op and order == tuple(range(axes)))
            _expect(self._have_same_rows(value, self._projection.view))
            return self._product(result, features)
        if isinstance(op, opf.TransposeOp):
            _expect(_is_transposed_before_features(op, axes))
            return self._at(op.x, _before_transpose(op, order), features)
        if isinstance(op, opf.ReshapeOp):
            _expect(self._have_same_rows(value, op.x))
            return self._at(op.x, order, features)
        if isinstance(op, opf.SliceOp):
            _expect(not op.bounds and (axis := op.axis_of(op.x) - axes) >= 0)
            chosen = self._numbered(op.x)[(*[slice(None)] * axis, op.as_slice([]))]
            return self._at(op.x, order, _looked_up(chosen, features))
        if isinstance(op, opf.ElementwiseOp):
            operands = {each: self._operand(each, value, order, features) for each in op.operands}
            return lambda: inline_elementwise(self._body, op, {each: built() for each, built in operands.items()})
        if isinstance(op, opf.ConcatOp):
            return self._concat(op, order, features)
        if isinstance(op, opf.RopeOp):
            return self._rope(op, order, features)
        _expect(isinstance(op, opf.NormOp | opf.ReduceOp))
        return self._sums(value, order, features)

    def _have_same_rows(self, a: SSAValue, b: SSAValue) -> bool:
        """Whether two reshapes of one tensor agree along the axes before the features."""
        shapes = [static_shape(a), static_shape(b)]
        first, second = traced_shapes(a, b) if shapes[0].count(None) > 1 and a is not b else shapes
        return first[: self._axes] == second[: self._axes]

    def _numbered(self, value: SSAValue, parent: SSAValue | None = None) -> Array:
        """Returns the flat index of each of the value's features, after broadcasting it to its parent."""
        own = ((1,) * rank(parent or value) + static_shape(value))[self._axes - rank(parent or value) :]
        _expect(rank(parent or value) > self._axes and all(own))
        shape = [size or 0 for size in own]
        wanted = [size or 0 for size in static_shape(parent or value)[self._axes :]]
        return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), wanted)

    def _product(self, result: SSAValue, features: Features) -> Scalar:
        used = features != _UNUSED
        distances = np.unique(abs(features - self._own)[used])
        if not distances.any():
            return lambda: self._elements[result]
        _expect(len(distances) == 1 and self._pairing in (None, pairing := (result, int(distances[0]))))
        groups = self._own // (2 * pairing[1])
        _expect((features // (2 * pairing[1]) == groups)[used].all())
        _expect(groups[used].max() < len(groups) // (2 * pairing[1]))
        self._pairing = pairing
        return self._partner

    def _build_partner(self) -> SSAValue:
        assert self._pairing is not None
        x = self._elements[self._pairing[0]]
        return self._body.make(kernel.PartnerOp, [x], element(x), distance=self._pairing[1])

    def _operand(self, value: SSAValue, parent: SSAValue, order: Order, features: Features) -> Scalar:
        """Plans an operand that broadcasts to `parent`."""
        own = _looked_up(numbered := self._numbered(value, parent), features)
        if value.owner in self._dependents:
            _expect(rank(value) == rank(parent))
            return self._at(value, order, own)
        read = partial(self._read, value, rank(parent), int(numbered.max()) + 1, order)
        return self._table((value, rank(parent), order), own, read)

    def _table(self, name: object, features: Features, read: Callable[[Features], SSAValue]) -> Scalar:
        """Plans an input, whose element at given features `read` builds.

        Uses that need different features of it share one input where they can.
        """
        for earlier, scalar in (tables := self._tables.setdefault(name, [])):
            if ((earlier == features) | (earlier == _UNUSED) | (features == _UNUSED)).all():
                np.maximum(earlier, features, out=earlier)
                return scalar
        wanted = features.copy()
        tables.append((wanted, cache(lambda: read(wanted))))
        return tables[-1][1]

    def _read(self, table: SSAValue, axes: int, width: int, order: Order, features: Features) -> SSAValue:
        """Reads a tensor that broadcasts to a rank of `axes`, and has `width` features."""
        rewrite, head = self._body.rewrite, self._projection.head
        if splat(table) is not None or not rank(table):
            return self._body.read(table)
        leading = ((1,) * axes + rewrite.shapes[table])[-axes:][: self._axes]
        shape = (width,) if all(size == 1 for size in leading) else (*leading, width)
        if rank(table) != len(shape) or static_shape(table)[-1] != width:
            table = rewrite.reshape(table, shape)
        if width > 1 and (width != head or (features != self._own)[features != _UNUSED].any()):
            indices = rewrite.constant(np.maximum(features, 0), tensor_type([head], I32))
            table = rewrite.op(opf.TakeOp, table, indices, axis=len(shape) - 1)
        if len(shape) > 1 and order != tuple(range(self._axes)):
            table = rewrite.op(opf.TransposeOp, table, perm=[*map(order.index, range(self._axes)), self._axes])
        return self._body.read(table)

    def _either(self, is_first: Array, first: Scalar, second: Scalar) -> Scalar:
        """Plans the choice of a value by the feature."""
        self._masks += 1

        def build() -> SSAValue:
            body, a, b = self._body, first(), second()
            of = element(a) if element(a).kind is Kind.FLOAT and element(a).bits >= 16 else F32

            def row(numbers: Array) -> SSAValue:
                return body.read(body.rewrite.constant(numbers, tensor_type([len(numbers)], of)))

            if of is element(a) and isinstance(a, OpResult) and a.op.name == "opf.neg" and a.op.operands[0] is b:
                return body("mul", b, row(np.where(is_first, -1, 1)))
            return body("select", body("compare", row(np.where(is_first, 1, 0)), 0, predicate="ne"), a, b)

        return build

    def _concat(self, op: opf.ConcatOp, order: Order, features: Features) -> Scalar:
        _expect((axis := op.axis_of(op.first) - self._axes) >= 0)
        _expect(all(None not in static_shape(part)[self._axes :] for part in op.operands))
        parts = [part for part in op.operands if 0 not in static_shape(part)[self._axes :]]
        numbered, chosen = [self._numbered(part) for part in parts], None
        for part in reversed(range(len(parts))):
            alone = [each if number == part else np.full(each.shape, _UNUSED) for number, each in enumerate(numbered)]
            own = _looked_up(np.concatenate(alone, axis), features)
            if (used := own != _UNUSED).any():
                scalar = self._operand(parts[part], parts[part], order, own)
                chosen = scalar if chosen is None else self._either(used, scalar, chosen)
        assert chosen is not None
        return chosen

    def _rope(self, op: opf.RopeOp, order: Order, features: Features) -> Scalar:
        turned = rotated_features(op)
        _expect(
            turned and rank(op.x) == self._axes + 1 and all(x.owner not in self._dependents for x in op.operands[1:])
        )
        turns = (features != _UNUSED) & (features < turned)
        if not turns.any():
            return self._at(op.x, order, features)
        own = np.where(turns, features, _UNUSED)
        others = np.where(turns, own ^ 1 if op.interleaved is not None else (own + turned // 2) % turned, _UNUSED)
        x, partner = self._at(op.x, order, features), self._at(op.x, order, others)

        def positions(features: Features) -> SSAValue:
            table = self._body.rewrite.reshape(op.positions, (*self._body.rewrite.shapes[op.positions], 1, 1))
            return self._read(table, rank(op.x), 1, order, features)

        def frequencies(features: Features) -> SSAValue:
            return self._body.read(signed_frequencies(self._body.rewrite, op, np.maximum(features, 0)))

        position = self._table((op.positions, order), np.zeros_like(features), positions)
        frequency = self._table(op, own, frequencies)

        def rotate() -> SSAValue:
            angle = (self._body.convert(each(), F64) for each in (position, frequency))
            return self._body.make(kernel.RotateOp, [x(), partner(), *angle], element(op.x))

        if (turns == (features != _UNUSED)).all():
            return rotate
        either = self._either(turns, rotate, x)
        return lambda: self._body.make(kernel.ConvertOp, [either()], element(op.x))  # a decision rounds one op

    def _sums(self, value: SSAValue, order: Order, features: Features) -> Scalar:
        """Plans a norm, or a sum that keeps its axis."""
        op, head = value.owner, self._projection.head
        assert isinstance(op, Operation)
        source, *rows = op.operands
        _expect(static_shape(source)[self._axes :] == (head,) and head <= MAX_FOLDED_HEAD)
        _expect(element(source).compute is self._projection.op.sum_element and source.owner in self._dependents)
        x = self._at(source, order, self._own)
        if isinstance(op, opf.ReduceOp):
            _expect(op.option("kind") == "sum" and list(op.reduced_axes()) == [self._axes] and rank(value) > self._axes)
            self.folds += 1
            return lambda: self._body.cast(self._body.fold("sum", x()), element(value))
        assert isinstance(op, opf.NormOp)
        _expect((features == self._own)[features != _UNUSED].all())
        given: Sequence[Scalar] = [self._operand(each, value, order, self._own) for each in rows]
        self.folds += len(rows)
        return lambda: normed(self._body, op, x(), head, [each() for each in given])


def _looked_up(numbered: Array, features: Features) -> Features:
    return np.where(features == _UNUSED, _UNUSED, numbered.flatten()[features])
