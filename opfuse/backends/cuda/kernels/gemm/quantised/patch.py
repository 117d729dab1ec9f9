"""Evaluates a factor's region at every element of a patch, as far as can be done before the kernel runs.

A patch is the few lines by few values of k that one thread decodes. What is left of each element is a `Term` over
the patch's fetches: the loads whose addresses need no other load, and so can be issued well ahead.
"""

import operator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor, sources
from opfuse.backends.cuda.kernels.gemm.quantised.indices import Index, fold
from opfuse.dialects.kernel.factor_spec import E8M0, Node
from opfuse.support.elements import I64, UI8, Element, Kind

_MOST_TABULATED_BITS = 5  # a table has one entry in each lane of a warp


@dataclass(frozen=True)
class Field:
    """A value that is some bits of a word."""

    word: str  # a C++ expression of type u32
    shift: int
    bits: int
    element: Element
    word_bits: int = 32  # above which the word is known to be 0


@dataclass(frozen=True, eq=False)
class Apply:
    """An op that is left to the kernel. A patch makes each only once, so equal ones are identical."""

    node: Node
    operands: tuple["Term", ...] = ()

    @property
    def element(self) -> Element:
        return self.node.element


@dataclass(frozen=True)
class Lookup:
    """A function of one small field, whose every value is computed once for each warp."""

    table: int
    entry: "Term"  # the function, of the lane's number
    code: Field
    element: Element


Term = Index | Field | Apply | Lookup


@dataclass(frozen=True)
class Fetch:
    """One load instruction."""

    input: int
    coordinates: tuple[Index, ...]
    bytes: int
    is_inside: bool  # whether it is known to be in bounds

    @property
    def words(self) -> int:
        return -(-self.bytes // 4)

    @property
    def is_vector(self) -> bool:
        return self.bytes == ALIGNMENT


@dataclass
class Patch:
    factor: Factor
    lines: int
    depth: int
    is_dealt: bool = False  # whether its values of k are every fourth pair, as in the fragments of tensor cores
    fetches: dict[Fetch, int] = field(default_factory=dict)  # with the number of each one's first word
    tables: dict[Term, int] = field(default_factory=dict)
    late_loads: list[Apply] = field(default_factory=list)  # those whose addresses are loaded

    def __post_init__(self) -> None:
        self._tabulated = _tabulated(self.factor.nodes)
        self._applied: dict[tuple[object, ...], Term] = {}

    @cached_property
    def elements(self) -> list[list[Term]]:
        """The terms of each line. Finding them fills in the fetches and the tables."""
        return [[self._element(line, k) for k in range(self.depth)] for line in range(self.lines)]

    def is_uniform(self) -> bool:
        """Returns whether all the elements are known to be equal."""
        first = self._element(0, 0)
        points = product(reversed(range(self.lines)), reversed(range(self.depth)))
        return all(self._element(*point) == first for point in points)

    @property
    def words(self) -> int:
        return sum(fetch.words for fetch in self.fetches)

    def _element(self, line: int, k: int) -> Term:
        factor, at = self.factor, {}
        for number, axis in enumerate(factor.line_axes):
            step, offset = (self.lines, line) if axis == factor.line_axes[-1] else (1, 0)
            at[axis] = Index.of(offset, f"at[{number}]", step, (factor.shape[axis] - 1) // step * step)
        at[factor.k_axis] = self._k(k).times(factor.k_step)
        return self._evaluate(len(factor.nodes) - 1, at, {})

    def _k(self, number: int) -> Index:
        last, span = self.factor.k - 1, 4 * self.depth
        if not self.is_dealt:
            return Index.of(number, "k", self.depth, last // self.depth * self.depth)
        origin = Index.of(number // 2 * 8 + number % 2, f"(k & -{span}u)", span, last // span * span)
        return origin.plus(Index.of(0, "(k & 6u)", 2, 6))

    def _evaluate(self, number: int, at: dict[int, Index], known: dict[int, Term]) -> Term:
        """`at` is empty within a table, where `known` starts with the code."""
        if number not in known:
            node, code = self.factor.nodes[number], self._tabulated.get(number) if at else None
            if code is not None and isinstance(bits := self._evaluate(code, at, known), Field):
                entry = self._evaluate(number, {}, {code: replace(bits, word="threadIdx.x", shift=0, word_bits=32)})
                known[number] = Lookup(self.tables.setdefault(entry, len(self.tables)), entry, bits, node.element)
            elif node.op == "index":
                known[number] = at[node.number]
            elif node.op == "select" and (holds := _truth(self._evaluate(node.operands[0], at, known))) is not None:
                known[number] = self._evaluate(node.operands[1 if holds else 2], at, known)  # as a concat picks a part
            else:
                operands = [self._evaluate(each, at, known) for each in node.operands]
                if (key := (replace(node, operands=()), bool(at), *operands)) not in self._applied:
                    self._applied[key] = self._apply(node, operands, bool(at))
                known[number] = self._applied[key]
        return known[number]

    def _apply(self, node: Node, operands: list[Term], is_at_point: bool) -> Term:
        term = Apply(node, tuple(operands))
        indices = [each for each in operands if isinstance(each, Index)]
        match node.op, operands:
            case "constant", [] if node.element is I64 and 0 <= int(node.options[0]) < 2**31:
                return Index(int(node.options[0]))
            case "input", [] if isinstance(size := self.factor.inputs[node.number], int):
                is_constant = self.factor.is_weight and 0 <= size < 2**31
                return Index(size) if is_constant else term
            case "cast" | "convert", [Index() as index] if node.element is I64:
                return index
            case "load", [
                Apply(Node(options=table)),
                Apply(Node("cast" | "convert", to), (Field(_, _, 8, of) as code,)),
            ] if table == (E8M0,) and of is UI8 and to is I64:
                return Apply(Node(E8M0, node.element), (code,))
            case "load", [Apply(tensor), *coordinates] if is_at_point:
                if len(indices) == len(coordinates) and node.element.bits <= 32:
                    return self._fetched(tensor.number, indices)
                self.late_loads.append(term)
            case "field", [Field() as word, Index() as position] if word.bits % node.number == 0:
                return self._field(word, position.divided(word.bits // node.number)[1], node.number, node.element)
            case _, [Index() as a, Index() as b] if node.element is I64:
                return fold(node.op, a, b) or term
        return term

    def _field(self, word: Field, position: Index, bits: int, element: Element) -> Field:
        shifted = f"({word.word} >> {position.base} * {bits})" if position.base else word.word
        return Field(shifted, word.shift + position.offset * bits, bits, element, word.word_bits)

    def _fetched(self, number: int, coordinates: list[Index]) -> Field:
        """Returns an input's element as a field of the widest aligned load that holds it."""
        view = self.factor.inputs[number]
        assert isinstance(view, View)
        size, within, count = view.element.size, 0, 1
        is_inside = all(index.greatest < extent for index, extent in zip(coordinates, view.shape, strict=True))
        if is_inside and 1 in view.strides:
            axis = view.strides.index(1)
            index, count = coordinates[axis], widest(view, axis, coordinates[axis])
            within = index.offset % count
            coordinates[axis] = replace(index, offset=index.offset - within)
        first = self.fetches.setdefault(Fetch(number, tuple(coordinates), count * size, is_inside), self.words)
        return Field(f"raw.words[{first + within * size // 4}]", within * size % 4 * 8, 8 * size, view.element)


def _number(term: Term) -> int | None:
    match term:
        case Index(number, ()):
            return number
        case Apply(Node("sub", of), (Index(first, ()), Index(second, ()))) if of is I64:
            return first - second
    return None


def _truth(term: Term) -> bool | None:
    """Returns the outcome of a comparison of known coordinates."""
    if (
        isinstance(term, Apply)
        and term.node.op == "compare"
        and None not in (numbers := [*map(_number, term.operands)])
    ):
        return bool(getattr(operator, term.node.options[0])(*numbers))
    return None


def widest(view: View, axis: int, index: Index) -> int:
    """Returns how many elements along the contiguous axis one load may take."""
    rows = view.permuted([*(other for other in range(len(view.shape)) if other != axis), axis])
    count = ALIGNMENT // view.element.size
    while count > 1 and (
        index.step % count or view.shape[axis] % count or not rows.has_aligned_rows(count * view.element.size)
    ):
        count //= 2
    return count


def _tabulated(nodes: tuple[Node, ...]) -> dict[int, int]:
    """Maps each float that is a costly function of one small field to that field."""
    costs: list[int] = []
    found = {}
    for number, (node, needs) in enumerate(zip(nodes, sources(nodes), strict=True)):
        own = 0 if node.op in ("constant", "input") else 1 if node.op in _CHEAP else 4
        costs.append(0 if node.op == "field" else own + sum(costs[each] for each in node.operands))
        if len(needs) == 1 and node.element.kind is Kind.FLOAT and node.element.bits <= 32 and costs[-1] > 4:
            (code,) = needs
            if nodes[code].op == "field" and nodes[code].number <= _MOST_TABULATED_BITS:
                found[number] = code
    return found


_CHEAP = ("convert", "cast", "add", "sub", "mul")
