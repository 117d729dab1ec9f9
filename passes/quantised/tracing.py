"""Follows a factor of a product back through the ops that decode it, to the tensors that are stored."""

from collections.abc import Sequence
from functools import cache, reduce

from xdsl.dialects import arith
from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import constant_array, element, is_index, is_tensor, rank, splat, static_shape
from opfuse.passes.common.dimensions import trace_sizes
from opfuse.passes.quantised.affine import Affine, Axis, Computed, Digit, plain, reshaped
from opfuse.passes.quantised.folding import applied, as_affine, converted, where
from opfuse.passes.quantised.terms import Apply, Constant, Load, Position, Term
from opfuse.support.elements import I64, Element, Kind

_MAX_DEPTH = 48  # of the ops between a factor and its codes
_MAX_STEPS = 512

_POINTWISE = (
    *(opf.ViewOp, opf.ElementwiseOp, opf.UnpackOp, opf.DequantizeOp),
    *(opf.TakeOp, opf.TakeAlongOp, opf.PutOp, opf.ConcatOp, opf.IotaOp, kernel.DecodeOp),
)

Point = tuple[Affine, ...]


class TooLong(Exception):
    """Raised where one element takes more ops than a region could hold."""


def is_code(of: Element) -> bool:
    return of.bits == 8 and of.kind is not Kind.BOOL


def has_known_offset(view: opf.ViewOp) -> bool:
    """Returns whether the view is no slice, or one whose first index does not depend on the call."""
    if not isinstance(view, opf.SliceOp):
        return True
    is_forward = min(view.option("start", 0), view.option("step", 1)) >= 0
    return not view.bounds and (is_forward or static_shape(view.x)[view.axis_of(view.x)] is not None)


def _quantises(op: Operation) -> bool:
    """Returns whether the op makes codes of floats. Those are stored, since a product reads each many times."""
    is_narrowing = isinstance(op, opf.CastOp) and is_tensor(op.x) and is_code(element(op.result))
    return is_narrowing and element(op.operands[0]).kind is Kind.FLOAT


def _decodes(op: Operation) -> bool:
    """Returns whether the op reads codes: it unpacks or scales them, widens bytes, or cuts bits out of words."""
    if isinstance(op, opf.UnpackOp | opf.DequantizeOp | kernel.DecodeOp):
        return True
    if isinstance(op, opf.CastOp | opf.TakeOp):
        return is_code(element(op.operands[-1])) and not is_code(element(op.result))
    return op.name in ("opf.shift_right", "opf.shift_right_logical")


class Tracer:
    """Computes one tensor's element at any point.

    It goes through every op between the tensor and its codes, and through the ops that prepare scales and zero points
    from the function's arguments. Anything else is loaded, such as the scales that a reduction has just computed.
    """

    def __init__(self, value: SSAValue) -> None:
        self._shapes = trace_sizes(value)
        self._steps = 0
        self._kind = cache(self._find_kind)
        self._depth = 0
        self.element_at = cache(self._element_at)

    def shape(self, value: SSAValue) -> Shape:
        return tuple(map(plain, self._shapes[value]))

    def is_decoded(self, value: SSAValue) -> bool:
        return self._kind(value) == "decoded"

    def _find_kind(self, value: SSAValue) -> str:
        op = value.owner
        if isinstance(value, BlockArgument) or isinstance(op, arith.ConstantOp) or is_index(value):
            return "given"
        if not isinstance(op, _POINTWISE) or _quantises(op) or self._depth > _MAX_DEPTH:
            return "computed"
        self._depth += 1
        kinds = set(map(self._kind, op.operands))
        self._depth -= 1
        return "decoded" if _decodes(op) or "decoded" in kinds else "computed" if "computed" in kinds else "given"

    def _is_loaded(self, value: SSAValue) -> bool:
        op = value.owner
        if isinstance(op, opf.ViewOp):
            return not has_known_offset(op)
        if isinstance(op, opf.PutOp) and (self._kind(value) == "computed" or self._slots(op) is None):
            return True
        return not isinstance(op, _POINTWISE) or self._kind(value) == "computed"

    def _slots(self, op: opf.PutOp) -> range | None:
        """Returns the indices of a put, if they rise in equal steps, as in `out[:, 1::2] = high`."""
        (count,) = shape = self.shape(op.indices)
        if (listed := constant_array(op.indices)) is not None and listed.size > 1:
            slots = range(int(listed[0]), int(listed[-1]) + 1, max(int(listed[1]) - int(listed[0]), 1))
            return slots if len(slots) == listed.size and list(slots) == listed.tolist() else None
        match as_affine(self.element_at(op.indices, Affine.point(shape))):
            case Affine(((Axis(), int(step)),), int(start)) if step > 0 and isinstance(count, int):
                return range(start, start + step * count, step)
        return None

    def _element_at(self, value: SSAValue, at: Point) -> Term:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise TooLong
        if is_index(value):
            return Position(Affine() + self._shapes.size(value))
        if (number := splat(value)) is not None:
            return Constant(number, element(value))
        op = value.owner
        if self._is_loaded(value) or not isinstance(op, Operation):
            return Load(value, self.shape(value), at)
        match op:
            case opf.ViewOp():
                return self.element_at(op.x, self._source_point(op, at))
            case opf.ElementwiseOp():
                return applied(op, [self._broadcast(operand, at) for operand in op.operands])
            case opf.IotaOp():
                return converted(Position(at[op.axis_of(value)]), element(value), op)
            case opf.UnpackOp():
                return self._unpack(op, at)
            case opf.DequantizeOp():
                return self._dequantize(op, at)
            case opf.ConcatOp():
                return self._concat(op, at)
            case opf.PutOp():
                return self._put(op, at)
            case kernel.DecodeOp():
                return self._region(op, at)
        assert isinstance(op, opf.TakeOp | opf.TakeAlongOp)
        return self._take(op, at)

    def _spread(self, value: SSAValue, at: Sequence[Affine]) -> Point:
        pairs = zip(static_shape(value), at[len(at) - rank(value) :], strict=True)
        return tuple(Affine() if size == 1 else coordinate for size, coordinate in pairs)

    def _broadcast(self, value: SSAValue, at: Sequence[Affine]) -> Term:
        return self.element_at(value, self._spread(value, at))

    def _source_point(self, op: opf.ViewOp, at: Point) -> Point:
        if isinstance(op, opf.TransposeOp):
            return tuple(at[op.permutation().index(axis)] for axis in range(len(at)))
        if isinstance(op, opf.ReshapeOp):
            return reshaped(at, self.shape(op.result), self.shape(op.x))
        if isinstance(op, opf.SliceOp):
            axis = op.axis_of(op.x)
            start, _, step = op.as_slice(()).indices(static_shape(op.x)[axis] or 2**62)
            return _replaced(at, axis, _cropped(at[axis] * step + start, self.shape(op.x)[axis]))
        return self._spread(op.x, at)

    def _unpack(self, op: opf.UnpackOp, at: Point) -> Term:
        axis = op.axis_of(op.x)
        word, position = at[axis].divided(op.fields_per_word)
        operands = self.element_at(op.x, _replaced(at, axis, word)), Position(position)
        options = {"bits": op.option("bits"), "signed": op.option("signed")}
        return Apply(kernel.FieldOp, operands, element(op.result), op, options)

    def _dequantize(self, op: opf.DequantizeOp, at: Point) -> Term:
        of = element(op.result)
        block = [each.divided(size)[0] if size else Affine() for each, size in zip(at, op.block_sizes(), strict=True)]
        value = converted(self.element_at(op.q, at), of, op)
        for name, operand in (("sub", op.zero), ("mul", op.scale)):
            term = None if operand is None else self._broadcast(operand, block)
            if term is not None and not (isinstance(term, Constant) and term.number == (name == "mul")):
                value = Apply(opf.TABLE_OPS[name], (value, converted(term, of, op)), of, op)
        return value

    def _concat(self, op: opf.ConcatOp, at: Point) -> Term:
        axis, pieces = op.axis_of(op.first), list[tuple[Affine, Term]]()
        start: Dim = 0
        total = self.shape(op.result)[axis]
        for part in op.operands:
            within, size = at[axis] + start * -1, self.shape(part)[axis]
            low, high = within.bounds
            if high >= 0 and not (isinstance(size, int) and low >= size):
                pieces.append((within, self.element_at(part, _replaced(at, axis, _cropped(within, total)))))
            start += size
        first = pieces[0][1] if pieces else Constant(0, element(op.result))
        return reduce(lambda old, new: where(Position(new[0]), "ge", 0, new[1], old, op), pieces[1:], first)

    def _put(self, op: opf.PutOp, at: Point) -> Term:
        axis, slots, old = op.axis_of(op.x), self._slots(op), self.element_at(op.x, at)
        assert slots is not None
        (number, rest), (first, phase) = at[axis].divided(slots.step), divmod(slots.start, slots.step)
        number += -first
        new = self.element_at(op.updates, _replaced(at, axis, _cropped(number, self.shape(op.x)[axis])))
        for x, predicate, bound in ((number, "ge", 0), (number, "lt", len(slots)), (rest, "eq", phase)):
            new = where(Position(x), predicate, bound, new, old, op)
        return new

    def _take(self, op: opf.TakeOp | opf.TakeAlongOp, at: Point) -> Term:
        axis = op.axis_of(op.x)
        if isinstance(op, opf.TakeOp):
            end = axis + rank(op.indices)
            index, at = self.element_at(op.indices, at[axis:end]), (*at[:axis], Affine(), *at[end:])
        else:
            index, at = self._broadcast(op.indices, at), self._spread(op.x, at)
        size, known = self.shape(op.x)[axis], as_affine(index)
        if known is not None and isinstance(size, int) and 0 <= known.bounds[0] <= known.bounds[1] < size:
            return self.element_at(op.x, _replaced(at, axis, known))
        source = op.x
        while isinstance(source.owner, opf.ViewOp):
            source = source.owner.x
        if self._is_loaded(source):  # a load gives 0 out of range, as `take` does
            return Load(op.x, self.shape(op.x), _replaced(at, axis, Affine(((Computed(index, 2**63), 1),))))
        index, zero = converted(index, I64, op), Constant(0, element(op.x))
        taken = self.element_at(op.x, _replaced(at, axis, Affine.of(Computed(index, size))))
        return where(index, "ge", 0, where(index, "lt", size, taken, zero, op), zero, op)

    def _region(self, op: kernel.DecodeOp, at: Point) -> Term:
        inputs = {argument: value for value, argument in op.body.inputs()}
        terms: dict[SSAValue, Term] = {
            argument: self._broadcast(value, at) for argument, value in inputs.items() if not is_tensor(argument)
        }
        for inner in list(op.body.block.ops)[:-1]:
            (result,) = inner.results
            if isinstance(inner, kernel.IndexOp):
                terms[result] = Position(at[inner.option("axis")])
            elif isinstance(inner, kernel.LoadOp):
                tensor, subscripts = inputs[inner.tensor], (terms[each] for each in inner.coordinates)  # type: ignore[index]
                terms[result] = Load(tensor, self.shape(tensor), tuple(map(_subscript, subscripts)))
            elif (number := splat(result)) is not None:
                terms[result] = Constant(number, element(result))
            else:
                terms[result] = applied(inner, [terms[each] for each in inner.operands])
        return terms[op.body.yielded[0]]


def _replaced(at: Point, axis: int, coordinate: Affine) -> Point:
    return (*at[:axis], coordinate, *at[axis + 1 :])


def _cropped(at: Affine, size: Dim) -> Affine:
    """Returns a coordinate that runs over only part of a dynamic size, in a form that is not taken for a whole axis."""
    return at if isinstance(size, int) else Affine(((Digit(at, 1), 1),))


def _subscript(term: Term) -> Affine:
    return as_affine(term) or Affine(((Computed(term, 2**63), 1),))
