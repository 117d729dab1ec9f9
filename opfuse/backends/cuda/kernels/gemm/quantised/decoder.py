"""Writes the C++ `Decoder` of a factor's patch. decoder.cuh describes its members.

Any region is written as scalar code in f32. Peepholes then replace the common steps by fewer instructions that give
the same value: an integer becomes a float by its bits alone, and two 16-bit elements share an instruction.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance, literal
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor
from opfuse.backends.cuda.kernels.gemm.quantised.indices import Index
from opfuse.backends.cuda.kernels.gemm.quantised.patch import Apply, Fetch, Field, Lookup, Patch, Term
from opfuse.dialects.kernel.factor_spec import E8M0, FP4, Node
from opfuse.dialects.opf.elementwise import TABLE_OPS
from opfuse.support.elements import BF16, F16, F32, I64, Element, Kind

_MANTISSA_BITS = {BF16: 7, F16: 10}
# The instructions of a statement, where that is not 1.
_INSTRUCTIONS = {"codes_minus": 3, "fp4_pair": 4, "code_minus": 2, "shuffle": 3, "field_value": 2, "op::convert": 0}


@dataclass(frozen=True)
class Decoder:
    name: str
    source: str
    lines: int
    depth: int
    is_dealt: bool
    spread: int  # how far apart the two values of a pair are
    words: int  # the registers that hold a fetched patch
    loads: int
    vectors: int  # those of 16 bytes
    late_loads: int  # those that wait for another
    instructions: int  # an estimate
    tables: int  # that each thread holds

    @property
    def elements(self) -> int:
        return self.lines * self.depth

    @property
    def instructions_per_element(self) -> float:
        return self.instructions / self.elements

    @property
    def loads_per_element(self) -> float:
        return (self.loads + self.late_loads) / self.elements


def fitting(factor: Factor, shapes: Iterable[tuple[int, int]]) -> list[Decoder]:
    """Returns a decoder for each of these shapes of patch that tiles the factor."""
    tiling = (shape for shape in shapes if factor.line_shape[-1] % shape[0] == 0 and factor.k % shape[1] == 0)
    return [decoder_of(factor, *shape) for shape in tiling]


def for_fragments(factor: Factor, lines: int, depths: Sequence[int]) -> Decoder | None:
    """Returns the decoder of the first depth at which a line's codes are at most 16 bytes, or else of the last.

    Its values of k are dealt if that saves loads, as it does for codes that were stored for tensor cores.
    """
    found = None
    for depth in (each for each in depths if factor.k % each == 0):
        found = decoder_of(factor, lines, depth, False, True)
        if found.loads > 3 * lines and factor.k % (4 * depth) == 0:
            found = min(found, decoder_of(factor, lines, depth, is_dealt=True), key=lambda each: each.loads_per_element)
        if found.words <= 7 * lines:
            break
    return found


@lru_cache(maxsize=512)
def decoder_of(factor: Factor, lines: int, depth: int, is_dealt: bool = False, may_spread: bool = False) -> Decoder:
    """With `may_spread`, it pairs whichever values are cheapest to, and A must be paired likewise."""
    patch = Patch(factor, lines, depth, is_dealt)
    spread = _cheapest_spread(patch) if may_spread and not is_dealt else 1
    members, instructions = _members(patch, spread)
    registers = patch.words, len(_looked_up(patch)), max(len(patch.tables), 1)
    sizes = len(factor.line_shape), factor.input_rank, max(len(factor.inputs), 1)
    base = instance("DecoderBase", factor.element, lines, depth, is_dealt, spread, *registers, *sizes)
    body = "".join(f"  {line}\n" for line in members)
    name = "Decoder_" + hashlib.sha256((base + body).encode()).hexdigest()[:8]  # equal decoders are one type
    source = f"\nstruct {name} : {base} {{\n{body}}};\n"
    costs = (
        patch.words,
        len(patch.fetches),
        sum(x.is_vector for x in patch.fetches),
        len(patch.late_loads),
        instructions,
    )
    return Decoder(name, source, lines, depth, is_dealt, spread, *costs, source.count("NibbleTable"))


def _cheapest_spread(patch: Patch) -> int:
    """Returns the distance between codes that lie in the same place of a word's two halves, if pairing those pays."""

    def cost(spread: int) -> int:
        writer = _Writer(patch)
        for low, high in _pairs(patch.elements[0], spread):
            writer.pair(low, high)
        return writer.instructions + (patch.depth // 8 if spread > 1 else 0)

    fits = patch.factor.element in _MANTISSA_BITS
    return min((each for each in (1, 2, 4, 8) if patch.depth % (2 * each) == 0), key=cost) if fits else 1


def _pairs(terms: Sequence[Term], spread: int) -> list[tuple[Term, Term]]:
    return [(terms[k], terms[k + spread]) for k in range(len(terms)) if k // spread % 2 == 0]


def _members(patch: Patch, spread: int) -> tuple[list[str], int]:
    """Returns the C++ functions, and about how many instructions decode() takes."""

    def function(head: str, lines: Sequence[str], result: str = "void") -> list[str]:
        return [f"static DEV {result} {head} {{", *(f"  {line}" for line in lines), "}"]

    def after_look_up(takes_shortcuts: bool = False) -> _Writer:
        writer = _Writer(patch, takes_shortcuts)
        for word, load in enumerate(_looked_up(patch), patch.words):
            writer.assume(load, f"from_bits<{load.element.compute}>(raw.words[{word}])")
        return writer

    def decoding(writer: _Writer) -> _Writer:
        for line, terms in enumerate(elements):
            values = (writer.pair(*each) for each in _pairs(terms, spread)) if in_pairs else map(writer.scalar, terms)
            for number, value in enumerate(values):
                writer.lines.append(f"decoded[{line}][{number}] = {value};")
        return writer

    elements, origin = patch.elements, "const Params& p, const Line& at, u32 k"
    fetched, in_pairs = f"{origin}, const Raw& raw, const Tables& tables", patch.factor.element in _MANTISSA_BITS
    in_pairs &= patch.depth % 2 == 0
    tables, look_up, decode, shortcut = _Writer(patch), _Writer(patch), decoding(after_look_up()), []
    for word, load in enumerate(_looked_up(patch), patch.words):
        look_up.lines.append(f"raw.words[{word}] = bits_of({look_up.scalar(load)});")
    if decode.fp4_scales:
        test = after_look_up()
        tests = " & ".join(f"is_fp4_scale_usual({test.scalar(each)})" for each in decode.fp4_scales)
        shortcut = [
            "static constexpr bool HAS_SHORTCUT = true;",
            *function(f"is_usual({fetched})", [*test.lines, f"return {tests};"], "bool"),
            *function(f"decode_usual({fetched}, Decoded& decoded)", decoding(after_look_up(True)).lines),
        ]
    for entry, number in patch.tables.items():
        tables.lines.append(f"tables.entries[{number}] = {tables.scalar(entry)};")
        if number in decode.nibble_tables:
            tables.lines.append(f"tables.nibbles[{number}] = NibbleTable::of<{decode.wide}>(tables.entries[{number}]);")
    fetches = ["if (WITH_VECTORS) " * each.is_vector + _fetch(patch, each, at) for each, at in patch.fetches.items()]
    vectors = [
        f"step(raw.words + {at}, {_address(patch, each)});" for each, at in patch.fetches.items() if each.is_vector
    ]
    return [
        *function("tabulate(const Params& p, Tables& tables)", tables.lines),
        "template <bool WITH_VECTORS = true>",
        *function(f"fetch({origin}, Raw& raw)", fetches),
        "template <class Step>",
        *function(f"each_vector({origin}, Raw& raw, Step step)", vectors),
        *function(f"look_up({origin}, Raw& raw, const Tables& tables)", look_up.lines),
        *function(f"decode({fetched}, Decoded& decoded)", decode.lines),
        *shortcut,
    ], decode.instructions


def _looked_up(patch: Patch) -> list[Apply]:
    """Returns the loads to issue ahead of decode(), such as a scale's from a table, if they take few registers."""
    loads = [load for load in patch.late_loads if load.element.bits <= 32]
    return loads if len(loads) <= 2 * patch.lines else []


def _address(patch: Patch, fetch: Fetch) -> str:
    view, operand = patch.factor.inputs[fetch.input], f"p.inputs[{fetch.input}]"
    assert isinstance(view, View)
    bases, offsets = [], []  # apart, so that a patch's addresses are one register and constants
    for axis, (index, step) in enumerate(zip(fetch.coordinates, view.strides, strict=True)):
        stride = step if patch.factor.is_weight or step == 1 else f"{operand}.strides[{axis}]"
        bases += [f" + i64({index.base}) * {stride}"] * bool(index.base)
        offsets += [f" + {index.offset}ll * {stride}"] * bool(index.offset)
    return f"static_cast<const {view.element}*>({operand}.data){''.join(bases + offsets)}"


def _fetch(patch: Patch, fetch: Fetch, first: int) -> str:
    if fetch.is_inside:
        return f"fetch_bytes<{fetch.bytes}>(raw.words + {first}, {_address(patch, fetch)});"
    arguments = ", ".join(f"i64({index})" for index in fetch.coordinates)
    bits = f"u{8 * fetch.bytes}"
    return f"raw.words[{first}] = p.inputs[{fetch.input}].load_or_zero<{bits}, {bits}, i64>({arguments});"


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


def _is_fp4(lookup: Lookup) -> bool:
    """Whether the look-up reads a table that is known to hold FP4's values."""
    match _unconverted(lookup.entry):
        case Apply(Node("load"), (Apply(table), index)) if _range(index) == range(16):
            return _stays_float(lookup.entry) and isinstance(_unconverted(index), Field) and table.options == (FP4,)
    return False


def _is_fp4_pair(low: Lookup, high: Term) -> bool:
    return isinstance(high, Lookup) and _is_fp4(low) and _is_fp4(high) and _are_halves(low.code, high.code)


def _stays_float(term: Term) -> bool:
    """Whether the conversions at the top of the term are all between floats."""
    while isinstance(term, Apply) and term.element.kind is Kind.FLOAT and term.node.op in ("convert", "cast"):
        term = term.operands[0]
    return isinstance(term, Apply) and term.element.kind is Kind.FLOAT


class _Writer:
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
                return f"{instance('fp4_pair', self.wide, a.shift)}({a.word})"
            if a.bits == 4 and (low.table, a.word, a.shift // 16) == (high.table, b.word, b.shift // 16):
                self.nibble_tables.add(low.table)
                self.instructions += 7
                return f"tables.nibbles[{low.table}].{instance('pair', a.shift, b.shift)}({a.word})"
        if not isinstance(low, Apply) or not isinstance(high, Apply) or low.node != high.node:
            return None
        if self._is_small_difference(low) and (first := _difference(low)) and (second := _difference(high)):
            (a, zero), (b, other_zero) = first, second
            zeros = ", ".join(self.scalar(each) if each else "0.f" for each in (zero, other_zero))
            codes = f"{a.word} >> {a.shift}"
            if not _are_halves(a, b):
                codes = f"{instance('two_fields', a.shift, b.shift)}({a.word}, {b.word})"
                self.instructions += 1
            return f"{instance('codes_minus', self.wide, a.bits, a.element.signed)}({codes}, {zeros})"
        if low.node.op in ("convert", "cast") and low.element is self.wide:
            return self._packed(low.operands[0], high.operands[0])
        if (terms := self._product(low)) and (others := self._product(high)) and len(terms) == len(others):
            if len(terms) == 2 and isinstance(x := terms[0], Lookup) and _is_fp4_pair(x, others[0]):
                self.fp4_scales |= dict.fromkeys((terms[1], others[1]))
                if self.takes_shortcuts:
                    return f"scaled_fp4_pair<{x.code.shift}>({x.code.word}, {self.pair(terms[1], others[1])})"
            arguments = ", ".join(map(self.pair, terms, others))
            return f"{'multiply_pairs' if len(terms) == 2 else 'multiply_add_pairs'}<{self.wide}>({arguments})"
        return None

    def _is_small_difference(self, term: Term) -> bool:
        """Whether the term is a code less a zero point, and both fit in the factor's mantissa; or a signed byte."""
        if (difference := _difference(term)) is None:
            return False
        code, zero = difference
        if zero is None and code.bits == 8 and code.element.signed:
            return True
        zeros, room = (_range(zero) if zero else None) or range(1), 1 << _MANTISSA_BITS[self.wide]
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
