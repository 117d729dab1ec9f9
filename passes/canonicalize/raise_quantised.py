"""What raise_quantised.rules calls to recognise spelled-out `unpack` and `dequantize`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.opf.quantised import FIELD_WIDTHS
from opfuse.dialects.values import element, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.canonicalize.constants import evaluated
from opfuse.passes.common import quantising  # noqa: F401 (the rules call it)
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.rules.predicates import constant_number, same_shape
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I32, Array, Element, Kind

_MAX_DISTANCE = 64  # ops between a value and its product


@predicate
def is_multiplied(value: SSAValue, side: int | None = None) -> bool:
    """Whether the value is a factor of a product, or that operand of one, perhaps through views and pointwise work."""
    found = [value]
    for each in found:
        for reader, position in ((use.operation, use.index) for use in each.uses):
            if isinstance(reader, opf.MatmulOp | opf.GroupedMatmulOp) and side in (None, position):
                return True
            passes = opf.ViewOp | opf.ElementwiseOp | opf.DequantizeOp | opf.TakeOp | opf.ConcatOp | opf.PutOp
            if isinstance(reader, passes) and reader.result not in found and len(found) < _MAX_DISTANCE:
                found.append(reader.result)
    return False


def _below_views(x: SSAValue) -> tuple[SSAValue, list[opf.ViewOp]]:
    views = []
    while isinstance(x.owner, opf.ViewOp):
        views.append(x.owner)
        x = x.owner.x
    return x, views[::-1]


def _viewed(rewrite: Rewrite, x: SSAValue, views: Sequence[Operation]) -> SSAValue:
    """Returns x under copies of these views, which were of a tensor with other elements."""
    for view in views:
        type = tensor_type(static_shape(view.results[0]), element(x))
        copy = view.create(operands=[x, *view.operands[1:]], result_types=[type], properties=view.properties)
        x = rewrite.insert(copy).results[0]
    return x


@builder
def viewed_like(rewrite: Rewrite, view: OpResult, x: SSAValue) -> SSAValue:
    return _viewed(rewrite, x, [view.op])


@dataclass(frozen=True)
class _Fields:
    """A value that is `bits` bits of `words`, from bit `shifts` on."""

    words: SSAValue
    shifts: Array
    bits: int
    signed: bool = False

    @staticmethod
    def of(x: SSAValue) -> "_Fields | None":
        op, width = x.owner, element(x).bits
        if element(x).kind is not Kind.INTEGER or not isinstance(op, opf.TableOp):
            return None
        if op.name == "opf.and":
            for source, mask in (op.operands, op.operands[::-1]):
                if bits := {2**bits - 1: bits for bits in FIELD_WIDTHS}.get(int(constant_number(mask) or 0)):
                    return _Fields._masked(source, bits) if same_shape(x, source) else None
        if op.name not in ("opf.shift_right", "opf.shift_right_logical"):
            return None
        words, bits = op.operands[0], width - int(constant_number(op.operands[1]) or 0)
        if bits not in FIELD_WIDTHS or not same_shape(x, words):
            return None
        top = _Fields(words, np.array(width - bits), bits, op.name == "opf.shift_right" and element(x).signed)
        if not isinstance(left := words.owner, opf.TABLE_OPS["shift_left"]) or not same_shape(x, left.operands[0]):
            return top
        raised = constant_number(left.operands[1])
        return top if raised is None else replace(top, words=left.operands[0], shifts=top.shifts - int(raised))

    @staticmethod
    def _masked(source: SSAValue, bits: int) -> "_Fields | None":
        shifted = source  # a cast between integers keeps the lowest eight bits
        while isinstance(shifted.owner, opf.CastOp) and element(shifted.owner.x).kind is Kind.INTEGER:
            shifted = shifted.owner.x
        op = shifted.owner
        if not isinstance(op, opf.TableOp) or not op.name.startswith("opf.shift_right"):
            return _Fields(source, np.array(0), bits)
        shifts = evaluated(op.operands[1])
        return None if shifts is None else _Fields(op.operands[0], shifts.astype(np.int64), bits)

    def order(self, shifts: Sequence[int]) -> list[int] | None:
        """Returns the fields' positions, if these shifts reach each field of a word once."""
        is_complete = sorted(shifts) == list(range(0, element(self.words).bits, self.bits))
        return [shift // self.bits for shift in shifts] if is_complete else None

    def unpacked(self, rewrite: Rewrite, words: SSAValue, axis: int, order: list[int]) -> SSAValue:
        """Returns the fields in that order, along an axis on which `words` has size 1."""
        fields = rewrite.op(opf.UnpackOp, words, bits=self.bits, axis=axis, signed=self.signed)
        rewrite.shapes.visit(fields.owner)  # type: ignore[arg-type]
        shape, count = rewrite.shapes[fields], len(order)
        if order == sorted(order):
            return fields
        if order == sorted(order, reverse=True):
            return rewrite.op(opf.SliceOp, fields, axis=axis, step=-1)
        for rows in (2, 4):
            if order == np.arange(count).reshape(rows, -1).T.ravel().tolist():  # as AWQ interleaves them
                grid = rewrite.reshape(fields, (*shape[:axis], rows, count // rows, *shape[axis + 1 :]))
                perm = [*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 1)]
                return rewrite.reshape(rewrite.op(opf.TransposeOp, grid, perm=perm), shape)
        return rewrite.op(opf.TakeOp, fields, rewrite.constant(np.array(order), tensor_type([count], I32)), axis=axis)


def _in_type_of(rewrite: Rewrite, x: SSAValue, out: SSAValue) -> SSAValue:
    return x if x.type == out.type else rewrite.op(opf.CastOp, x, type=out.type)


def _shifted_axis(out: SSAValue) -> tuple[_Fields, SSAValue, int, list[int]] | None:
    """If a vector of shifts cuts every field, returns them, the words before any broadcast, its axis and its order."""
    if (fields := _Fields.of(out)) is None or not (order := fields.order(fields.shifts.ravel().tolist())):
        return None
    if len(order) < 2 or len(order) not in fields.shifts.shape:
        return None
    axis, words = rank(out) - fields.shifts.ndim + fields.shifts.shape.index(len(order)), fields.words
    words = words.owner.x if isinstance(words.owner, opf.BroadcastOp) else words
    shape = static_shape(out)
    return (fields, words, axis, order) if static_shape(words) == (*shape[:axis], 1, *shape[axis + 1 :]) else None


@predicate
def cuts_every_field(out: SSAValue) -> bool:
    return _shifted_axis(out) is not None


@builder
def unpacked_by_shifts(rewrite: Rewrite, out: SSAValue) -> SSAValue:
    found = _shifted_axis(out)
    assert found is not None
    return _in_type_of(rewrite, found[0].unpacked(rewrite, *found[1:]), out)


def _fields_of_parts(parts: Sequence[SSAValue]) -> tuple[_Fields, list[int]] | None:
    found = []
    for part in parts:
        while isinstance(part.owner, opf.ReshapeOp):
            part = part.owner.x
        if (fields := _Fields.of(part)) is None or fields.shifts.size != 1 or not same_shape(part, fields.words):
            return None
        found.append(fields)
    is_alike = len({(each.words, each.bits, each.signed, part.type) for each, part in zip(found, parts, strict=True)})
    order = found[0].order([each.shifts.item() for each in found])
    return (found[0], order) if is_alike == 1 and order else None


@predicate
def are_every_field(parts: list[SSAValue]) -> bool:
    """Whether each part is another field of the same words, and none is left out."""
    return _fields_of_parts(parts) is not None


@builder
def unpacked_by_parts(rewrite: Rewrite, out: SSAValue, parts: list[SSAValue], axis: int) -> SSAValue:
    found, axis = _fields_of_parts(parts), axis % rank(out)
    assert found is not None
    (fields, order), shape = found, traced_shapes(parts[0])[0]
    words = rewrite.reshape(fields.words, (*shape[:axis], 1, *shape[axis:]))
    codes = fields.unpacked(rewrite, words, axis, order)
    joined = rewrite.reshape(codes, traced_shapes(out)[0], tensor_type(static_shape(out), element(codes)))
    return _in_type_of(rewrite, joined, out)


def _holds(of: Element, low: float, high: float) -> bool:
    """Returns whether the type holds every whole number in the range."""
    if of.kind is Kind.FLOAT:
        return not of.is_fp8 and max(-low, high) <= 256
    return of.kind is Kind.INTEGER and of.can_hold(low) and of.can_hold(high)


def _range(codes: SSAValue) -> tuple[int, int] | None:
    """Returns the least and the greatest value of a tensor of integer codes, or of one whole number."""
    source, _ = _below_views(codes)
    if (number := constant_number(codes)) is not None and float(number).is_integer():
        return int(number), int(number)
    if element(source).kind is not Kind.INTEGER or element(source).bits > 8:
        return None
    bits = source.owner.option("bits") if isinstance(source.owner, opf.UnpackOp) else 8
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if element(source).signed else (0, 2**bits - 1)


def _uncast(x: SSAValue) -> tuple[SSAValue, list[opf.ViewOp]]:
    """Returns the codes that x is, through views and through casts that change no value; or else x."""
    source, views = _below_views(x)
    if isinstance(cast := source.owner, opf.CastOp) and is_tensor(cast.x):
        codes, earlier = _uncast(cast.x)
        to, bounds = element(source), _range(codes)
        if (bounds and _holds(to, *bounds)) or (element(codes).is_fp8 and to.kind is Kind.FLOAT and not to.is_fp8):
            return codes, earlier + views
    return x, []


def _is_code(x: SSAValue) -> bool:
    codes = _uncast(x)[0]
    return element(codes).bits == 8 and element(codes).kind is not Kind.BOOL and constant_number(codes) is None


def _code_and_zero(centred: SSAValue) -> tuple[SSAValue, SSAValue | None] | None:
    """Returns the two operands if the value is codes less zero points, in floats or in integers that cannot wrap."""
    if _is_code(centred):
        return centred, None
    difference = centred.owner.x.owner if isinstance(centred.owner, opf.CastOp) else centred.owner
    if not isinstance(difference, opf.TABLE_OPS["sub"]) or element(difference.result).kind not in Kind.NUMBER:
        return None
    codes, zero = difference.operands
    if not _is_code(codes) or not same_shape(centred, codes):
        return None
    if element(codes).kind is Kind.FLOAT:
        return (codes, zero) if difference.result is centred else None
    own, other = _range(_uncast(codes)[0]), _range(_uncast(zero)[0])
    is_exact = own and other and _holds(element(codes), own[0] - other[1], own[1] - other[0])
    return (codes, zero) if is_exact else None


def _varying(x: SSAValue) -> set[int]:
    return {axis for axis, size in enumerate(static_shape(x), -rank(x)) if size != 1}


@predicate
def is_code_less_zero(centred: SSAValue, scale: SSAValue) -> bool:
    """Whether the value is codes, perhaps less zero points of which there are no more than scales."""
    found = _code_and_zero(centred)
    return found is not None and (found[1] is None or _varying(found[1]) <= _varying(scale))


@builder
def dequantize_of(rewrite: Rewrite, out: SSAValue, centred: SSAValue, scale: SSAValue) -> SSAValue:
    codes, *zero = (_viewed(rewrite, *_uncast(each)) for each in _code_and_zero(centred) or () if each is not None)
    block = [int(axis in _varying(scale)) for axis in range(-rank(out), 0)]
    return rewrite.op(opf.DequantizeOp, codes, scale, *zero, type=out.type, block=block)


@predicate
def views_dequantize(x: SSAValue) -> bool:
    return isinstance(_below_views(x)[0].owner, opf.DequantizeOp)


@builder
def dequantized_as(rewrite: Rewrite, out: SSAValue, x: SSAValue) -> SSAValue:
    """Returns x from a dequantize that gives `out`'s element type."""
    source, views = _below_views(x)
    assert isinstance(source, OpResult)
    type = tensor_type(static_shape(source), element(out))
    copy = rewrite.insert(opf.DequantizeOp.of(source.op.operands, [type], **source.op.properties), source.op.location)
    return _viewed(rewrite, copy.result, views)
