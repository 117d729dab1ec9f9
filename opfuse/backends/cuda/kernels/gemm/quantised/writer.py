"""Writes the C++ statements that compute the terms of a patch.

Any region is written as scalar code in f32. Peepholes then replace the common steps by fewer instructions that give
the same value: an integer becomes a float by its bits alone, and two 16-bit elements share an instruction.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from opfuse.backends.cuda.codegen import instance, literal
from opfuse.backends.cuda.kernels.gemm.quantised.indices import Index
from opfuse.backends.cuda.kernels.gemm.quantised.patch import Apply, Field, Lookup, Patch, Term
from opfuse.dialects.kernel.factor_spec import E8M0, FP4, Node
from opfuse.dialects.opf.elementwise import TABLE_OPS
from opfuse.support.elements import BF16, F16, F32, I64, Element, Kind

MANTISSA_BITS = {BF16: 7, F16: 10}
# The instructions of a statement, where that is not 1.
_INSTRUCTIONS = {"codes_minus": 3, "fp4_pair": 4, "code_minus": 2, "shuffle": 3, "field_value": 2, "op::convert": 0}


def _element(term: Term) -> Element:
    return I64 if isinstance(term, Index) else term.element


@lru_cache(maxsize=1024)
def _range(term: Term) -> range | None:
    """Returns the values that the term may have, if they are small whole numbers, and no step wraps or rounds."""
    found = None
    match term:
        case Index(number, ()):
            found = range(number, number + 1)
        case Field(_, _, bits, of) if of.kind is Kind.INTEGER:
            found = range(-(1 << bits - 1), 1 << bits - 1) if of.signed else range(1 << bits)
        case Apply(Node("constant", of, options=(text,))) if of.kind is not Kind.BOOL and float(text).is_integer():
            found = range(int(float(text)), int(float(text)) + 1)
        case Apply(Node("convert" | "cast"), (x,)):
            found = _range(x)
        case Apply(Node("add" | "sub" as op), (a, b)) if (first := _range(a)) and (second := _range(b)):
            low, high = (second[0], second[-1]) if op == "add" else (-second[-1], -second[0])
            found = range(first[0] + low, first[-1] + high + 1)
    if not found or _element(term).is_fp8:
        return None
    return found if all(abs(end) <= 256 and _element(term).can_hold(end) for end in (found[0], found[-1])) else None


def _unconverted(term: Term) -> Term:
    """Returns the term without the conversions at its top. If it has a `_range`, they change no value."""
    while isinstance(term, Apply) and term.node.op in ("convert", "cast"):
        term = term.operands[0]
    return term


def _difference(term: Term) -> tuple[Field, Term | None] | None:
    """Matches a float that is exactly a code less a whole zero point, or a code alone."""
    if _element(term).compute is not F32:
        return None
    match _unconverted(term) if _range(term) else term:
        case Field(element=of) as code if of.kind is Kind.INTEGER:
            return code, None
        case Apply(Node("sub"), (x, zero)) if _range(x) and _range(zero) and isinstance(bits := _unconverted(x), Field):
            return bits, zero
    return None


def _are_halves(low: Field, high: Field) -> bool:
    """Whether the fields lie in the same place of one word's two halves, as a pair's values do."""
    return (low.word, low.shift + 16) == (high.word, high.shift)


def _are_nibbles(low: Field, high: Field) -> bool:
    """Whether the fields are the two halves of a word that is one byte."""
    return low.word == high.word and (low.word_bits, low.bits, low.shift, high.shift) == (8, 4, 0, 4)


def _e8m0_code(term: Term) -> Term | None:
    """Matches a power of two, and returns its biased exponent."""
    match _unconverted(term):
        case Apply(node, (code,)) if node.op == E8M0 and _keeps_exponents(term):
            return code
    return None


def _keeps_exponents(term: Term) -> bool:
    """Whether the conversions at the top of the term are all to types with the range of f32."""
    while isinstance(term, Apply) and term.element in (BF16, F32) and term.node.op in ("convert", "cast"):
        term = term.operands[0]
    return _element(term) in (BF16, F32)


def _is_fp4(lookup: Lookup) -> bool:
    """Whether the look-up reads a table that is known to hold FP4's values."""
    match _unconverted(lookup.entry):
        case Apply(Node("load"), (Apply(table), index)) if _range(index) == range(16):
            return _stays_float(lookup.entry) and isinstance(_unconverted(index), Field) and table.options == (FP4,)
    return False


def _is_fp4_pair(low: Lookup, high: Term) -> bool:
    if not (isinstance(high, Lookup) and _is_fp4(low) and _is_fp4(high)):
        return False
    return _are_halves(low.code, high.code) or _are_nibbles(low.code, high.code)


def _fp4_place(low: Field) -> object:
    """Returns the template argument that says where a pair of FP4 codes lies."""
    return "ONE_BYTE" if low.word_bits == 8 else low.shift


def _stays_float(term: Term) -> bool:
    """Whether the conversions at the top of the term are all between floats."""
    while isinstance(term, Apply) and term.element.kind is Kind.FLOAT and term.node.op in ("convert", "cast"):
        term = term.operands[0]
    return isinstance(term, Apply) and term.element.kind is Kind.FLOAT


class Writer:
    """Writes the statements that compute terms, each once."""

    def __init__(self, patch: Patch, takes_shortcuts: bool = False) -> None:
        self.takes_shortcuts, self.fp4_scales = takes_shortcuts, dict[Term, None]()  # which the shortcut needs small
        self.wide, self.lines, self._names = patch.factor.element, list[str](), dict[str, str]()
        self._scalars: dict[Term, str] = {}
        self.instructions, self.nibble_tables = 0, set[int]()

    def _define(self, of: object, expression: str) -> str:
        if (statement := f"const {of} {{}} = {expression};") not in self._names:
            self.instructions += _INSTRUCTIONS.get(re.split(r"[<(]", expression)[0], 1)
            self._names[statement] = f"v{len(self._names)}"
            self.lines.append(statement.replace("{}", self._names[statement], 1))
        return self._names[statement]

    def assume(self, term: Term, expression: str) -> None:
        self._scalars[term] = expression

    def scalar(self, term: Term) -> str:
        """Returns the name of the term's value, in its compute type."""
        if term not in self._scalars:
            self._scalars[term] = self._define(_element(term).compute, self._expression(term))
        return self._scalars[term]

    def _expression(self, term: Term) -> str:
        if isinstance(term, Index):
            return str(term)
        if isinstance(term, Field):
            return f"{instance('field_value', term.element, term.shift, term.bits)}({term.word})"
        if isinstance(term, Lookup):  # the shuffle ignores the higher bits, and the table repeats
            return f"shuffle(tables.entries[{term.table}], {term.code.word} >> {term.code.shift})"
        if difference := _difference(term):
            code, zero = difference
            name = instance("code_minus", code.shift, code.bits, code.element.signed)
            return f"{name}({code.word}, {self.scalar(zero) if zero else '0.f'})"
        node, of = term.node, term.element
        if node.op == "constant":
            return literal(float(node.options[0]) if of.kind is Kind.FLOAT else _integer(node.options[0]), of)
        if node.op == "input":
            return f"i64(p.inputs[{node.number}].data)"
        if node.op == "load":
            tensor = term.operands[0]
            assert isinstance(tensor, Apply)
            coordinates = ", ".join(map(self.scalar, term.operands[1:]))
            return f"widen(p.inputs[{tensor.node.number}].load_or_zero<{of}, {of}, i64>({coordinates}))"
        operands = [self.scalar(each) for each in term.operands]
        if node.op == E8M0:
            return f"e8m0_value({operands[0]})"
        if node.op == "field":
            return f"{instance('op::field', of, node.number)}({', '.join(operands)})"
        if node.op in ("cast", "convert"):
            is_rounding = node.op == "cast" and of.kind is Kind.FLOAT and _element(term.operands[0]) is of
            return f"op::{'rounded' if is_rounding else node.op}<{of}>({operands[0]})"
        row = TABLE_OPS[node.op].ROW
        return row.cuda.format(*operands, **dict(zip(row.attributes, node.options, strict=True)))

    def pair(self, low: Term, high: Term) -> str:
        """Returns the name of a register with both values, rounded to the factor's type."""
        packed = self._packed(low, high) if low != high else None
        return self._define("u32", packed or f"pack<{self.wide}>({self.scalar(low)}, {self.scalar(high)})")

    def _packed(self, low: Term, high: Term) -> str | None:
        """Returns an expression in 16-bit arithmetic, if that rounds only once."""
        if isinstance(low, Field) and isinstance(high, Field):
            if low.element is self.wide and (low.word, 0, 16) == (high.word, low.shift, high.shift):
                return low.word
            is_pair = low.word == high.word and low.shift % 16 == 0 and high.shift == low.shift + 8
            if low.element.is_fp8 and self.wide is F16 and is_pair:
                return f"{instance('fp8_as_f16_pair', low.element, low.shift // 16)}({low.word})"
        if isinstance(low, Lookup) and isinstance(high, Lookup):
            a, b = low.code, high.code
            if _is_fp4_pair(low, high):
                return f"{instance('fp4_pair', self.wide, _fp4_place(a))}({a.word})"
            if a.bits == 4 < a.word_bits // 2 and (low.table, a.word, a.shift // 16) == (
                high.table,
                b.word,
                b.shift // 16,
            ):
                self.nibble_tables.add(low.table)
                self.instructions += 7
                return f"tables.nibbles[{low.table}].{instance('pair', a.shift, b.shift)}({a.word})"
        if not isinstance(low, Apply) or not isinstance(high, Apply) or low.node != high.node:
            return None
        if self._is_small_difference(low) and (first := _difference(low)) and (second := _difference(high)):
            (a, zero), (b, other_zero) = first, second
            zeros = ", ".join(self.scalar(each) if each else "0.f" for each in (zero, other_zero))
            codes = f"{a.word} >> {a.shift}"
            if _are_nibbles(a, b):
                codes = f"nibbles_apart({a.word})"
                self.instructions += 1
            elif not _are_halves(a, b):
                codes = f"{instance('two_fields', a.shift, b.shift)}({a.word}, {b.word})"
                self.instructions += 1
            return f"{instance('codes_minus', self.wide, a.bits, a.element.signed)}({codes}, {zeros})"
        if low.node.op in ("convert", "cast") and low.element is self.wide:
            return self._packed(low.operands[0], high.operands[0])
        if (terms := self._product(low)) and (others := self._product(high)) and len(terms) == len(others):
            if len(terms) == 2 and isinstance(x := terms[0], Lookup) and _is_fp4_pair(x, others[0]):
                self.fp4_scales |= dict.fromkeys((terms[1], others[1]))
                if self.takes_shortcuts:
                    bits = f"{instance('fp4_bits', self.wide, _fp4_place(x.code))}({x.code.word})"
                    return f"multiply_pairs<bf16>({bits}, {self._raised_scales(terms[1], others[1])})"
            arguments = ", ".join(map(self.pair, terms, others))
            return f"{'multiply_pairs' if len(terms) == 2 else 'multiply_add_pairs'}<{self.wide}>({arguments})"
        return None

    def _raised_scales(self, low: Term, high: Term) -> str:
        """Returns the name of a pair of usual scales, times what `fp4_bits` lacks."""
        if low == high and (code := _e8m0_code(low)):
            return self._define("u32", f"raised_e8m0_pair({self.scalar(code)})")
        return self._define("u32", f"raised_fp4_scales({self.pair(low, high)})")

    def test_of_fp4_scales(self, scales: Iterable[Term]) -> list[str]:
        """Returns the body of a function that says whether the scales are small enough for the shortcut."""
        codes = {scale: _e8m0_code(scale) for scale in scales}
        either = " | ".join(["0", *(self.scalar(code) for code in codes.values() if code)])
        others = (f" & is_fp4_scale_usual({self.scalar(scale)})" for scale, code in codes.items() if not code)
        result = f"return is_e8m0_usual({either}){''.join(others)};"
        return [*self.lines, result]

    def _is_small_difference(self, term: Term) -> bool:
        """Whether the term is a code less a zero point, and both fit in the factor's mantissa; or a signed byte."""
        if (difference := _difference(term)) is None:
            return False
        code, zero = difference
        if zero is None and code.bits == 8 and code.element.signed:
            return True
        zeros, room = (_range(zero) if zero else None) or range(1), 1 << MANTISSA_BITS[self.wide]
        return 1 << code.bits <= room and max(-zeros[0], zeros[-1]) + (code.element.signed << code.bits - 1) <= room

    def _is_exact(self, term: Term) -> bool:
        """Whether the factor's type holds the term's value."""
        match term:
            case Apply(Node("convert"), (x,)) if _element(x).kind is Kind.FLOAT:
                return self._is_exact(x)
            case Field(element=of) | Apply(Node("cast" | "load" | "constant", of)):
                return of is self.wide
        return False

    def _product(self, term: Term) -> Sequence[Term]:
        """Matches a small difference times a scale, plus perhaps an offset, where the factor's type holds each.

        So does a table's entry times a scale, both of type bf16. Rounding them is allowed, and keeps their range.
        """
        match term:
            case Apply(Node("mul"), (a, b)):
                for x, scale in ((a, b), (b, a)):
                    if self._is_small_difference(x) and self._is_exact(scale):
                        return x, scale
                    if isinstance(x, Lookup) and x.code.bits == 4 and self.wide is x.element is _element(scale) is BF16:
                        return x, scale
            case Apply(Node("add"), (a, b)):
                for x, offset in ((a, b), (b, a)):
                    if len(terms := self._product(x)) == 2 and self._is_exact(offset):
                        return (*terms, offset)
        return ()


def _integer(text: str) -> int:
    return int(text == "True") if text in ("True", "False") else int(text)
