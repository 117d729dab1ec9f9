"""Writes the WGSL that binds a kernel's buffers, and that reads and writes its operands in them.

A buffer is bound once, as an array of words or of vectors of words. Kernels see an element as its bits (see
device/elements.wgsl), so this code depends only on its size. For an operand named x, there are:

    x_at(coordinates...) -> address      x_get(address) -> bits          x_set(address, bits)
    x_load(coordinates...) -> bits       x_get_vector(address) -> bits   x_set_vector(address, bits, count)
    x_scatter(bits, coordinates...)      p.x.size0, p.x.stride0 and so on

`load` and `scatter` check their coordinates. A vector lies along the last axis. Reading past the end of a tensor is
safe in WebGPU, and gives arbitrary bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from opfuse.backends.base.views import View

_UNIT_TYPES = {0: "atomic<u32>", 1: "u32", 2: "vec2u", 4: "vec4u"}  # by the number of words; 0 is for atomics
_VECTOR_MODES = ("contiguous", "reversed")


@dataclass(frozen=True)
class Operand:
    view: View
    width: int = 1  # of its vectors
    is_written: bool = False
    flattened: int = 1  # how many of the leading axes the first coordinate spans

    @property
    def mode(self) -> str:
        """How a vector is accessed. Only whole words are stored at once: threads that share one would race."""
        view, size = self.view, self.view.element.bytes_for(self.width)
        step = view.strides[-1] if view.strides else 0
        if step == 0 and not self.is_written:
            return "broadcast"
        if abs(step) != 1 or size < 4 or self.width == 1:
            return "strided"
        lowest = view.offset - (self.width - 1 if step < 0 else 0)
        is_aligned = all(start % self.width == 0 for start in (lowest, *view.strides[:-1]))
        if is_aligned:
            return "contiguous" if step == 1 else "reversed"
        return "shifted" if step == 1 and view.element.size < 4 else "strided"

    @property
    def is_vectorised(self) -> bool:
        return self.mode in _VECTOR_MODES


class _Access(NamedTuple):
    """All of an operand that its code depends on."""

    name: str
    binding: int
    size: int
    rank: int
    width: int
    is_written: bool
    flattened: int
    mode: str

    @property
    def is_vector(self) -> bool:
        return self.mode in _VECTOR_MODES

    @property
    def widest_unit(self) -> int | None:
        """The most words in an element of the binding's array that suit this operand, if it matters."""
        if self.is_vector:
            return min(self.size * self.width // 4, 4)
        return int(self.size >= 4) if self.is_written else None


def bits_type(size: int) -> str:
    return "vec2u" if size == 8 else "u32"


class _Writer:
    def __init__(self, access: _Access, unit: int) -> None:
        self._access, self._unit, self._buffer = access, unit, f"buffer{access.binding}"
        self._name, self._bits, self._width = access.name, bits_type(access.size), access.width
        self._lanes = list(range(access.width))

    def _word(self, index: str) -> str:
        if self._unit > 1:
            return f"{self._buffer}[({index}) / {self._unit}u][({index}) % {self._unit}u]"
        return f"{self._buffer}[{index}]" if self._unit else f"atomicLoad(&{self._buffer}[{index}])"

    def _store(self, index: str, value: str) -> str:
        return (
            f"{self._buffer}[{index}] = {value};" if self._unit else f"atomicStore(&{self._buffer}[{index}], {value});"
        )

    def _addressing(self) -> Iterator[str]:
        name, rank, flattened = self._name, self._access.rank, self._access.flattened
        own = [f"c{axis}" for axis in range(flattened - 1, rank)]
        parameters, listed = ", ".join(f"{each}: u32" for each in own), ", ".join(own)
        yield f"fn {name}_at({parameters}) -> u32 {{"
        at = [f"c{axis}" for axis in range(rank)]
        for axis in reversed(range(1, flattened)):
            yield f"  let c{axis - 1} = c{axis} / p.{name}.size{axis};"
            at[axis] += f" % p.{name}.size{axis}"
        yield f"  return p.{name}.offset{''.join(f' + {c} * p.{name}.stride{axis}' for axis, c in enumerate(at))};"
        yield "}"
        inside = " & ".join(f"(c{axis} < p.{name}.size{axis})" for axis in range(rank)) or "true"
        yield f"fn {name}_load({parameters}) -> {self._bits} {{"
        yield f"  return select({self._bits}(), {name}_get({name}_at({listed})), {inside});"
        yield "}"
        yield f"fn {name}_scatter(bits: {self._bits}, {parameters}) {{"
        yield f"  if {inside} {{ {name}_set({name}_at({listed}), bits); }}"
        yield "}"

    def _scalars(self) -> Iterator[str]:
        size = self._access.size
        if size == 8:
            got = f"vec2u({self._word('2u * address')}, {self._word('2u * address + 1u')})"
            stores = [self._store("2u * address", "bits.x"), self._store("2u * address + 1u", "bits.y")]
        elif size == 4:
            got, stores = self._word("address"), [self._store("address", "bits")]
        else:
            index, shift, mask = f"address / {4 // size}u", f"(address % {4 // size}u * {8 * size}u)", 256**size - 1
            got, word = f"({self._word(index)} >> {shift}) & {mask:#x}u", f"&{self._buffer}[{index}]"
            stores = [f"atomicAnd({word}, ~({mask:#x}u << {shift}));", f"atomicOr({word}, bits << {shift});"]
        yield f"fn {self._name}_get(address: u32) -> {self._bits} {{ return {got}; }}"
        yield from (f"fn {self._name}_set(address: u32, bits: {self._bits}) {{", *(f"  {x}" for x in stores), "}")

    def _lane_address(self, lane: int) -> str:
        is_same = lane == 0 or self._access.mode == "broadcast"
        return "address" if is_same else f"address + {lane}u * p.{self._name}.stride{self._access.rank - 1}"

    def _units(self) -> tuple[str, int, int, list[int]]:
        """Returns the index of a vector's first unit, how many it has, their words, and its lanes in memory order."""
        words = max(self._unit, 1)
        units, is_reversed = self._access.size * self._width // (4 * words), self._access.mode == "reversed"
        return f"address / {self._width}u * {units}u", units, words, self._lanes[:: -1 if is_reversed else 1]

    def _fields(self, words: Sequence[str]) -> list[str]:
        """Returns the elements of 1 or 2 bytes that the words hold."""
        size = self._access.size
        return [f"({word} >> {shift}u) & {256**size - 1:#x}u" for word in words for shift in range(0, 32, 8 * size)]

    def _vector_load(self) -> Iterator[str]:
        size = self._access.size
        if self._access.mode == "shifted":
            count = size * self._width // 4
            yield f"let shift = address % {4 // size}u * {8 * size}u;"
            for word in range(count + 1):
                yield f"let word{word} = {self._word(f'address / {4 // size}u + {word}u')};"
            for word in range(count):
                yield f"let shifted{word} = (word{word} >> shift) | ((word{word + 1} << 1u) << (31u - shift));"
            lanes = self._fields([f"shifted{word}" for word in range(count)])
        elif not self._access.is_vector:
            lanes = [f"{self._name}_get({self._lane_address(lane)})" for lane in self._lanes]
        else:
            first, units, per_unit, order = self._units()
            for unit in range(units):
                index = f"{first} + {unit}u"
                yield f"let unit{unit} = {f'{self._buffer}[{index}]' if self._unit else self._word(index)};"
            parts = [".x", ".y", ".z", ".w"][:per_unit] if per_unit > 1 else [""]
            words = [f"unit{unit}{part}" for unit in range(units) for part in parts]
            if size == 8:
                stored = [f"vec2u({low}, {high})" for low, high in zip(words[::2], words[1::2], strict=True)]
            else:
                stored = words if size == 4 else self._fields(words)
            lanes = [stored[lane] for lane in order]
        yield f"return array({', '.join(lanes)});"

    def _packed_words(self, vector: str, order: Sequence[int]) -> list[str]:
        size = self._access.size
        if size == 8:
            return [f"{vector}[{lane}].{half}" for lane in order for half in "xy"]
        shifted = [f"({vector}[{lane}] << {place * 8 * size % 32}u)" for place, lane in enumerate(order)]
        return [" | ".join(shifted[start : start + 4 // size]) for start in range(0, len(order), 4 // size)]

    def _shifted_store(self) -> Iterator[str]:
        """Stores a whole vector that may start within a word. Only its first and last words are then shared."""
        size, words = self._access.size, self._packed_words("bits", self._lanes)
        first, last = f"&{self._buffer}[first]", f"&{self._buffer}[first + {len(words)}u]"
        yield f"let words = array({', '.join(words)});"
        yield f"let first = address / {4 // size}u;"
        yield f"let shift = address % {4 // size}u * {8 * size}u;"
        yield "if shift == 0u {"
        yield f"  {self._store('first', 'words[0]')}"
        yield "} else {"
        yield f"  atomicAnd({first}, ~(~0u << shift));"
        yield f"  atomicOr({first}, words[0] << shift);"
        yield f"  atomicAnd({last}, ~0u << shift);"
        yield f"  atomicOr({last}, words[{len(words) - 1}] >> (32u - shift));"
        yield "}"
        for word in range(1, len(words)):
            carried = f"((words[{word - 1}] >> 1u) >> (31u - shift))"
            yield self._store(f"first + {word}u", f"(words[{word}] << shift) | {carried}")

    def _vector_store(self) -> Iterator[str]:
        if self._access.mode == "shifted":
            yield from (f"if count >= {self._width}u {{", *(f"  {x}" for x in self._shifted_store()), "  return;", "}")
        if not self._access.is_vector:
            for lane in self._lanes:
                yield f"if count > {lane}u {{ {self._name}_set({self._lane_address(lane)}, bits[{lane}]); }}"
            return
        # The rest of a row's last vector belongs to no other thread, so it is stored back as it was.
        kept = ", ".join(f"select(old[{lane}], bits[{lane}], count > {lane}u)" for lane in self._lanes)
        yield "var whole = bits;"
        yield f"if count < {self._width}u {{"
        yield from (f"  let old = {self._name}_get_vector(address);", f"  whole = array({kept});", "}")
        first, units, per_unit, order = self._units()
        words = self._packed_words("whole", order)
        for unit in range(units):
            listed = ", ".join(words[unit * per_unit : (unit + 1) * per_unit])
            yield self._store(f"{first} + {unit}u", f"{_UNIT_TYPES[per_unit]}({listed})")

    def lines(self) -> Iterator[str]:
        yield from (*self._addressing(), *self._scalars())
        vector = f"array<{self._bits}, {self._width}>"
        yield f"fn {self._name}_get_vector(address: u32) -> {vector} {{"
        yield from (*(f"  {line}" for line in self._vector_load()), "}")
        if self._access.is_written:
            yield f"fn {self._name}_set_vector(address: u32, bits: {vector}, count: u32) {{"
            yield from (*(f"  {line}" for line in self._vector_store()), "}")


@lru_cache(maxsize=1024)
def _source(accesses: Sequence[_Access]) -> str:
    lines = []
    for binding in range(1 + max(each.binding for each in accesses)):
        own = [each for each in accesses if each.binding == binding]
        unit = min((each.widest_unit for each in own if each.widest_unit is not None), default=1)
        space = "storage, read_write" if any(each.is_written for each in own) else "storage, read"
        lines.append(f"@group(0) @binding({1 + binding}) var<{space}> buffer{binding}: array<{_UNIT_TYPES[unit]}>;")
        lines += [line for each in own for line in _Writer(each, unit).lines()]
    return "\n".join(lines)


def operands_source(operands: dict[str, Operand], buffers: Sequence[int]) -> str:
    """Returns the bindings of these buffers, in order after the parameters', and the functions of each operand."""
    return _source(
        tuple(
            _Access(
                name,
                buffers.index(each.view.buffer),
                each.view.element.size,
                len(each.view.shape),
                each.width,
                each.is_written,
                each.flattened,
                each.mode,
            )
            for name, each in operands.items()
        )
    )


def moved(operand: Operand, buffer: int, distance: int) -> Operand:
    """Returns the operand in another buffer, `distance` bytes further from the start."""
    view = operand.view
    return replace(operand, view=replace(view, buffer=buffer, offset=view.offset + distance // view.element.size))
