"""Makes the term of an elementwise op, in the forms that back ends know: affine coordinates, and fields of words."""

from collections.abc import Sequence

from xdsl.ir import Operation

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.opf.quantised import FIELD_WIDTHS
from opfuse.dialects.sizes import Dim
from opfuse.dialects.values import element
from opfuse.passes.quantised.affine import Affine
from opfuse.passes.quantised.terms import Apply, Constant, Position, Term
from opfuse.support.elements import I1, I64, UI8, Element, Kind

_MASKS = {2**bits - 1: bits for bits in FIELD_WIDTHS}


def as_affine(term: Term) -> Affine | None:
    """Returns the value of an integer that is a constant, a coordinate, or a cast that keeps one."""
    if isinstance(term, Constant) and term.element.kind is Kind.INTEGER and abs(term.number) < 2**31:
        return Affine() + int(term.number)
    if isinstance(term, Apply) and term.name == "cast" and term.element.kind is Kind.INTEGER:
        at = as_affine(term.operands[0])
        return at if at is not None and _holds(term.element, at) else None
    return term.at if isinstance(term, Position) else None


def _is_integer(term: Term) -> bool:
    return term.element.kind is Kind.INTEGER


def _holds(of: Element, at: Affine) -> bool:
    return of is I64 or all(map(of.can_hold, at.bounds))


def converted(term: Term, to: Element, origin: Operation) -> Term:
    if term.element is to:
        return term
    if isinstance(term, Constant) and term.number in range(-127, 128) and term.number and to.signed:
        return Constant(term.number, to)
    return Apply(kernel.ConvertOp if to.kind is Kind.FLOAT else opf.CastOp, (term,), to, origin)


def where(x: Term, predicate: str, bound: Dim, then: Term, otherwise: Term, origin: Operation) -> Term:
    """Returns `then if x < bound else otherwise`, for the predicate "lt"; or likewise for "ge" or "eq"."""
    if isinstance(x, Position) and isinstance(bound, int):
        low, high = x.at.bounds
        is_below, is_above = high < bound, low >= bound + (predicate == "eq")
        if is_below or is_above or low == high:
            holds = {"lt": is_below, "ge": is_above, "eq": not is_below and not is_above}[predicate]
            return then if holds else otherwise
    test = Apply(opf.TABLE_OPS["compare"], (x, Position(Affine() + bound)), I1, origin, {"predicate": predicate})
    return Apply(opf.TABLE_OPS["select"], (test, then, otherwise), then.element, origin)


def applied(op: Operation, operands: Sequence[Term]) -> Term:
    assert isinstance(op, Op)
    of = element(op.results[0])
    if of.kind is Kind.INTEGER:
        if (at := _arithmetic(op, operands)) is not None and _holds(of, at):
            return converted(Position(at), of, op)
        if (field := _field(op, operands)) is not None:
            return converted(field, of, op)
    return Apply(type(op), tuple(operands), of, op, op.options())


def _arithmetic(op: Op, operands: Sequence[Term]) -> Affine | None:
    is_ours = isinstance(op.parent_op(), kernel.DecodeOp)  # so it does not overflow, or divide by 0
    match op.name, *map(as_affine, operands):
        case "opf.cast", Affine() as a:
            return a
        case "opf.add" | "opf.sub", Affine() as a, Affine() as b:
            return a + b * (1 if op.name == "opf.add" else -1)
        case ("opf.mul", Affine() as a, Affine((), by)) | ("opf.mul", Affine((), by), Affine() as a):
            if is_ours or (isinstance(by, int) and (abs(by) < 2**16 or max(map(abs, a.bounds)) * abs(by) < 2**62)):
                return a * by
        case "opf.div" | "opf.rem", Affine() as a, Affine((), by) if a.bounds[0] >= 0:
            if by > 0 if isinstance(by, int) else is_ours:
                return a.divided(by)[op.name == "opf.rem"]
    return None


def _field(op: Op, operands: Sequence[Term]) -> Term | None:
    """Returns the kernel.field that a mask, or a shift that leaves only the top bits, cuts out."""

    def field(word: Term, shift: Affine | None, bits: int) -> Term | None:
        if shift is None or not 0 <= shift.bounds[0] <= shift.bounds[1] <= word.element.bits - bits:
            return None
        position, rest = shift.divided(bits)
        return Apply(kernel.FieldOp, (word, Position(position)), UI8, op, {"bits": bits}) if rest == Affine() else None

    match op.name, operands:
        case ("opf.and", [word, Constant(mask)]) | ("opf.and", [Constant(mask), word]) if mask in _MASKS:
            shifted, bits = word, _MASKS[int(mask)]  # a cast between integers keeps the lowest eight bits
            while isinstance(shifted, Apply) and shifted.name == "cast" and _is_integer(shifted.operands[0]):
                (shifted,) = shifted.operands
            if isinstance(shifted, Apply) and shifted.name.startswith("shift_right"):
                return field(shifted.operands[0], as_affine(shifted.operands[1]), bits)
            return field(word, Affine(), bits)
        case "opf.shift_right" | "opf.shift_right_logical", [word, Constant(shift)]:
            is_unsigned, bits = op.name.endswith("logical") or not word.element.signed, word.element.bits - int(shift)
            return field(word, Affine() + int(shift), bits) if is_unsigned and bits in FIELD_WIDTHS else None
    return None
