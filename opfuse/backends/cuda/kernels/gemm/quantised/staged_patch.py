"""A `Patch` whose loads read shared memory, and the layout of what mixed_input.cuh brings there.

It covers one line over a *span* of K, which is a whole number of the pipeline's stages. A load goes one of three ways:

- The codes, if they lie along K, come by TMA with each stage.
- Codes that lie along the lines are copied once a span into a *panel*, which a warpgroup's lines share.
- All else, such as scales, is copied once a span into the line's *record*. Such scattered copies are slow, which is
  why a span is longer than a stage.
"""

import math
import re
from dataclasses import dataclass, field, replace
from fractions import Fraction

from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import address_of
from opfuse.backends.cuda.kernels.gemm.quantised.indices import Index
from opfuse.backends.cuda.kernels.gemm.quantised.patch import Fetch, Field, Patch, Term, widest
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import Element

K_BLOCK = 64
_LANE = "threadIdx.x % 4"
_LEAST_PANEL_ROWS = 8


class Unstageable(Exception):
    """A load may be out of bounds, or the lanes of a quad need elements that lie far apart."""


@dataclass(frozen=True)
class Codes:
    """Codes that TMA can load."""

    view: View  # [1, group, line, the words that hold K]
    bytes: int  # of a line in a stage

    @property
    def box_bytes(self) -> int:
        """The width of a box, and of its swizzle."""
        return math.gcd(self.bytes, 128)

    def tensor_map(self, lines: int) -> TensorMap:
        return TensorMap(self.view, (1, 1, lines, self.box_bytes // self.view.element.size), swizzle=self.box_bytes)


@dataclass(frozen=True)
class Panel:
    """The rows of an input that a span reads, each cut to the bytes that a warpgroup's lines need."""

    first: Fetch  # its first vector
    rows: int
    stride: int  # between those in the input, in bytes
    vectors: int  # in a row
    left: str  # a C++ expression: the bytes from the first vector to the end of the input's row

    @property
    def pitch(self) -> int:
        return (self.vectors | 1) * ALIGNMENT


@dataclass
class StagedPatch(Patch):
    """One lane's quarter of a span. Its fetches are the copies into the record, each with its number."""

    stages: int = 1  # in the span
    warpgroup_lines: int = 64
    codes: Codes | None = None
    panels: dict[Panel, int] = field(default_factory=dict)  # with where each starts
    _stage: int = 0  # of the element that is being evaluated
    _addresses: dict[str, str] = field(default_factory=dict)  # of the words that are read whole

    @property
    def span(self) -> int:
        return 4 * self.depth

    @property
    def panel_bytes(self) -> int:
        return sum(each.rows * each.pitch for each in self.panels)

    def view_of(self, number: int) -> View:
        view = self.factor.inputs[number]
        assert isinstance(view, View)
        return view

    def offset_of(self, copy: Fetch) -> int:
        """Returns the constant part of a copy's address, in bytes."""
        view = self.view_of(copy.input)
        return view.element.size * sum(x.offset * step for x, step in zip(copy.coordinates, view.strides, strict=True))

    def _element(self, line: int, k: int) -> Term:
        if (stage := k * self.stages // self.depth) != self._stage:  # no term may refer to an earlier stage's codes
            self._stage, self._applied = stage, {key: x for key, x in self._applied.items() if not key[1]}
        return super()._element(line, k)

    def _k(self, number: int) -> Index:
        run = 2 if self.is_dealt else K_BLOCK // 4
        origin = Index.of(number // run * 4 * run + number % run, "k", self.span, self.factor.k - self.span)
        return origin.plus(Index.of(0, f"({_LANE} * {run}u)", run, 3 * run))

    def _field(self, word: Field, position: Index, bits: int, element: Element) -> Field:
        found = super()._field(word, position, bits, element)
        if _ratio(position.base, _LANE) * bits == 8 and found.shift + bits <= 8 and word.word in self._addresses:
            return replace(found, word=f"read_word<1, 0>({self._addresses[word.word]} + {_LANE})", word_bits=8)
        return found

    def _fetched(self, number: int, coordinates: list[Index]) -> Field:
        view = self.view_of(number)
        if any(index.greatest >= extent for index, extent in zip(coordinates, view.shape, strict=True)):
            raise Unstageable
        if found := self._in_panel(number, view, coordinates):
            return found
        size, within, count, lanes = view.element.size, 0, 1, Index(0)
        if 1 in view.strides:
            axis = view.strides.index(1)
            index, lanes = _parted(coordinates[axis])
            count = widest(view, axis, index)
            within = index.offset % count
            coordinates[axis] = replace(index, offset=index.offset - within)
        if any(_LANE in index.base for index in coordinates):
            raise Unstageable
        copy, own = Fetch(number, tuple(coordinates), count * size, True), f"{lanes} * {size}"
        start, is_shared = self._in_codes(view, copy), within + lanes.greatest < count
        if start is None or self.codes is None:
            if not is_shared:
                raise Unstageable
            address = f"{self._in_record(copy)} + {own}"
        elif is_shared:
            address = f"stage.template code<{self.codes.box_bytes}, {start}>(0) + {own}"
        elif math.gcd(self.codes.box_bytes, start) % (4 * lanes.step * size) == 0 and lanes.greatest == 3 * lanes.step:
            address = f"stage.template code<{self.codes.box_bytes}, {start}>({own})"
        else:
            raise Unstageable
        is_narrow = copy.bytes < 4 or (size == 1 and start is None)
        unit = size if is_narrow else math.gcd(lanes.step * size, copy.bytes)  # the bytes of one read
        byte = within * size
        word = f"read_word<{unit}, {byte % unit // 4}>({address} + {byte - byte % unit})"
        if size == 4:
            self._addresses[word] = f"{address} + {byte}"
        return Field(word, byte % min(unit, 4) * 8, 8 * size, view.element, 8 * min(unit, 4))

    def _in_record(self, copy: Fetch) -> str:
        number = self.fetches.setdefault(copy, len(self.fetches))
        if copy.bytes >= 4:
            return f"stage.record + COPY_{number}"
        return f"stage.record + COPY_{number} + misalignment({address_of(self, copy)}, BEHIND_{number})"

    def _in_codes(self, view: View, copy: Fetch) -> int | None:
        """Returns where a vector lies in its stage's bytes of the codes. They are the first input that TMA can load."""
        names = [*(f"at[{axis}]" for axis in range(len(self.factor.line_shape))), "k"]
        terms = [(x.code, step) for at, step in zip(copy.coordinates, view.strides, strict=True) for x in at.unknowns]
        ratios = [[_ratio(code, name) for code, _ in terms] for name in names]
        *strides, along = (sum(x * step for x, (_, step) in zip(each, terms, strict=True)) for each in ratios)
        changes = [*(x for each in ratios[:-1] for x in each), *(x * self.span for x in ratios[-1])]
        is_linear = all(map(any, zip(*ratios, strict=True))) and not any(each % 1 for each in changes)
        size, padding = view.element.size, 3 - len(strides)
        if not (copy.is_vector and is_linear and along * size >= Fraction(1, 4)):
            return None
        offset, stage_bytes = view.offset + self.offset_of(copy) // size, along * size * self.span / self.stages
        rows = replace(
            view,
            shape=(*(1,) * padding, *self.factor.line_shape, int(along * self.factor.k)),
            strides=(*(0,) * padding, *map(int, strides), 1),
            offset=self.codes.view.offset if self.codes else offset,
        )
        found, byte = Codes(rows, int(stage_bytes)), (offset - rows.offset) * size
        if stage_bytes % ALIGNMENT or not TensorMap.can_address(rows) or byte // stage_bytes != self._stage:
            return None
        self.codes = self.codes or found
        return byte % found.bytes if found == self.codes else None

    def _in_panel(self, number: int, view: View, coordinates: list[Index]) -> Field | None:
        """Returns the element if its input is a matrix of k by lines, of which a span reads many rows."""
        line, size = f"at[{len(self.factor.line_shape) - 1}]", view.element.size
        alongs = [axis for axis, index in enumerate(coordinates) if re.search(r"\bk\b|threadIdx", index.base)]
        acrosses = [axis for axis, index in enumerate(coordinates) if line in index.base]
        if len(alongs) != 1 or len(acrosses) != 1 or alongs == acrosses:
            return None
        (along,), (across,) = alongs, acrosses
        (row, lanes), column = _parted(coordinates[along]), coordinates[across]
        rows, step = _ratio(row.base, "k") * self.span, _ratio(column.base, line) * size  # that from line to line
        width, within = self.warpgroup_lines * step, column.offset * size % ALIGNMENT
        is_aligned = view.strides[across] == 1 and widest(view, across, Index(0)) * size == ALIGNMENT
        has_rows = rows >= _LEAST_PANEL_ROWS and rows % 1 == 0 and row.offset % rows + lanes.greatest < rows
        if not (is_aligned and has_rows and width and width % ALIGNMENT == 0):
            return None
        origin, corner = column.base.replace(line, f"({line} & -{self.warpgroup_lines}u)"), list(coordinates)
        corner[along] = replace(row, offset=int(row.offset // rows * rows))
        corner[across] = Index.of(column.offset - within // size, origin, 1, 0)
        panel = Panel(
            Fetch(number, tuple(corner), ALIGNMENT, True),
            int(rows),
            view.strides[along] * size,
            math.ceil((within + width - max(step, Fraction(size)) + size) / ALIGNMENT),
            f"({view.shape[across]}u - {corner[across]}) * {size}",
        )
        constant = self.panels.setdefault(panel, self.panel_bytes) + int(row.offset % rows) * panel.pitch + within
        own = f"({column.base} - {origin}) * {size} + {lanes} * {panel.pitch}"
        return Field(f"read_word<{size}, 0>(stage.panels + ({own}) + {constant})", 0, 8 * size, view.element, 8 * size)


def _ratio(code: str, name: str) -> Fraction:
    """Returns the constant by which a C++ expression multiplies a name, rounding down, or else 0."""
    if not re.fullmatch(rf"\(*{re.escape(name)}( \* \d+u\))*( / \d+u\))*", code):
        return Fraction(0)
    factors = re.findall(r"([*/]) (\d+)u", code)
    return math.prod((Fraction(number) ** (1 if sign == "*" else -1) for sign, number in factors), start=Fraction(1))


def _parted(index: Index) -> tuple[Index, Index]:
    """Returns the index without the terms that depend on the lane alone, and those."""
    own = tuple(each for each in index.unknowns if _LANE in each.code and not re.search(r"\b(k|at)\b", each.code))
    return Index(index.offset, tuple(each for each in index.unknowns if each not in own)), Index(0, own)
