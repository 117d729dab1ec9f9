"""Writes the C++ `Decoder` of a factor's patch. decoder.cuh describes its members."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor
from opfuse.backends.cuda.kernels.gemm.quantised.patch import Apply, Fetch, Patch, Term
from opfuse.backends.cuda.kernels.gemm.quantised.writer import MANTISSA_BITS, Writer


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
    spread = cheapest_spread(patch) if may_spread and not is_dealt else 1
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


def cheapest_spread(patch: Patch) -> int:
    """Returns the distance between codes that lie in the same place of a word's two halves, if pairing those pays."""

    def cost(spread: int) -> int:
        writer = Writer(patch)
        for low, high in pairs_of(patch.elements[0], spread):
            writer.pair(low, high)
        return writer.instructions + (patch.depth // 8 if spread > 1 else 0)

    fits = patch.factor.element in MANTISSA_BITS
    return min((each for each in (1, 2, 4, 8) if patch.depth % (2 * each) == 0), key=cost) if fits else 1


def pairs_of(terms: Sequence[Term], spread: int) -> list[tuple[Term, Term]]:
    return [(terms[k], terms[k + spread]) for k in range(len(terms)) if k // spread % 2 == 0]


def function(head: str, lines: Sequence[str], result: str = "void") -> list[str]:
    return [f"static DEV {result} {head} {{", *(f"  {line}" for line in lines), "}"]


def tabulation(patch: Patch, nibble_tables: set[int]) -> list[str]:
    """Returns the function that fills in the tables."""
    writer = Writer(patch)
    for entry, number in patch.tables.items():
        writer.lines.append(f"tables.entries[{number}] = {writer.scalar(entry)};")
        if number in nibble_tables:
            writer.lines.append(f"tables.nibbles[{number}] = NibbleTable::of<{writer.wide}>(tables.entries[{number}]);")
    return function("tabulate(const Params& p, Tables& tables)", writer.lines)


def _members(patch: Patch, spread: int) -> tuple[list[str], int]:
    """Returns the C++ functions, and about how many instructions decode() takes."""

    def after_look_up(takes_shortcuts: bool = False) -> Writer:
        writer = Writer(patch, takes_shortcuts)
        for word, load in enumerate(_looked_up(patch), patch.words):
            writer.assume(load, f"from_bits<{load.element.compute}>(raw.words[{word}])")
        return writer

    def decoding(writer: Writer) -> Writer:
        for line, terms in enumerate(elements):
            values = (writer.pair(*each) for each in pairs_of(terms, spread)) if in_pairs else map(writer.scalar, terms)
            for number, value in enumerate(values):
                writer.lines.append(f"decoded[{line}][{number}] = {value};")
        return writer

    elements, origin = patch.elements, "const Params& p, const Line& at, u32 k"
    fetched, in_pairs = f"{origin}, const Raw& raw, const Tables& tables", patch.factor.element in MANTISSA_BITS
    in_pairs &= patch.depth % 2 == 0
    look_up, decode, shortcut = Writer(patch), decoding(after_look_up()), []
    for word, load in enumerate(_looked_up(patch), patch.words):
        look_up.lines.append(f"raw.words[{word}] = bits_of({look_up.scalar(load)});")
    if decode.fp4_scales:
        shortcut = [
            "static constexpr bool HAS_SHORTCUT = true;",
            *function(f"is_usual({fetched})", after_look_up().test_of_fp4_scales(decode.fp4_scales), "bool"),
            *function(f"decode_usual({fetched}, Decoded& decoded)", decoding(after_look_up(True)).lines),
        ]
    fetches = ["if (WITH_VECTORS) " * each.is_vector + _fetch(patch, each, at) for each, at in patch.fetches.items()]
    vectors = [
        f"step(raw.words + {at}, {address_of(patch, each)});" for each, at in patch.fetches.items() if each.is_vector
    ]
    return [
        *tabulation(patch, decode.nibble_tables),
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


def address_of(patch: Patch, fetch: Fetch) -> str:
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
        return f"fetch_bytes<{fetch.bytes}>(raw.words + {first}, {address_of(patch, fetch)});"
    arguments = ", ".join(f"i64({index})" for index in fetch.coordinates)
    bits = f"u{8 * fetch.bytes}"
    return f"raw.words[{first}] = p.inputs[{fetch.input}].load_or_zero<{bits}, {bits}, i64>({arguments});"
