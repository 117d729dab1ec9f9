"""Writes the C++ decoder of a `StagedPatch`. staged_decoder.cuh describes its members."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import TypeVar

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import (
    address_of,
    cheapest_spread,
    function,
    pairs_of,
    tabulation,
)
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor
from opfuse.backends.cuda.kernels.gemm.quantised.patch import Fetch
from opfuse.backends.cuda.kernels.gemm.quantised.staged_patch import K_BLOCK, Codes, StagedPatch, Unstageable
from opfuse.backends.cuda.kernels.gemm.quantised.writer import Writer

_T = TypeVar("_T")
_PLACE = "const Params& p, const Line& at, u32 k"


@dataclass(frozen=True)
class StagedDecoder:
    name: str
    source: str
    spread: int
    codes: Codes | None
    record_bytes: int
    panel_bytes: int
    instructions: float  # an estimate, for each element


def _batched(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    return [items[start : start + count] for start in range(0, len(items), count)]


def _runs(patch: StagedPatch) -> Iterator[list[Fetch]]:
    """Yields the copies, widest first, in runs that are adjacent in memory."""

    def kind(copy: Fetch) -> tuple[int, int, list[str]]:
        return -copy.bytes, copy.input, [index.base for index in copy.coordinates]

    for _, alike in groupby(sorted(patch.fetches, key=lambda copy: (kind(copy), patch.offset_of(copy))), kind):
        for _, run in groupby(enumerate(alike), lambda each: patch.offset_of(each[1]) - each[0] * each[1].bytes):
            yield [copy for _, copy in run]


def _copying(patch: StagedPatch) -> tuple[list[str], int]:
    """Returns the members that lay out and fill a record and the panels, and a record's size.

    A record is an odd number of vectors, so that those of a warp's eight quads start in different banks.
    """
    constants, statements, end = [], [], 0
    for run in _runs(patch):
        size, total = run[0].bytes, run[0].bytes * len(run)
        for place, number in enumerate(patch.fetches[copy] for copy in run):
            constants += [f"COPY_{number} = {end + place * size}", *[f"BEHIND_{number} = {place * size}"] * (size < 4)]
        statements.append(f"{instance('copy_run', size, total)}(record + {end}, {address_of(patch, run[0])});")
        end += total if size >= 4 else 4 * ceil_div(total + 4 - size, 4)
    for panel, start in patch.panels.items():
        copy_panel = instance("copy_panel", panel.rows, panel.vectors, panel.stride, patch.warpgroup_lines)
        statements.append(f"{copy_panel}(panels + {start}, {address_of(patch, panel.first)}, {panel.left}, line);")
    end = (ceil_div(end, ALIGNMENT) | 1) * ALIGNMENT
    codes = (patch.codes.bytes, patch.codes.box_bytes, patch.codes.view.element.size) if patch.codes else (0, 16, 1)
    sizes = zip(("RECORD", "PANEL", "CODE", "BOX", "WORD"), (end, patch.panel_bytes, *codes), strict=True)
    members = [f"static constexpr int {', '.join([*(f'{name}_BYTES = {size}' for name, size in sizes), *constants])};"]
    return [*members, *function(f"copy({_PLACE}, u32 record, u32 panels, u32 line)", statements)], end


def _for_each(head: str, bodies: Sequence[Sequence[str]]) -> list[str]:
    """Returns a function template that has a body for each k-block."""
    lines = []
    for number, body in enumerate(bodies):
        lines += [f"if constexpr (K_BLOCK == {number}) {{", *(f"  {line}" for line in body), "}"]
    return ["template <int K_BLOCK, class Stage>", *function(head, lines)]


@lru_cache(maxsize=256)
def staged_decoder(
    factor: Factor, depth: int, stages: int, warpgroup_lines: int, is_dealt: bool
) -> StagedDecoder | None:
    """Returns the decoder for spans of so many stages of this depth, or None if the layout allows none."""
    patch = StagedPatch(factor, 1, depth * stages // 4, is_dealt, stages=stages, warpgroup_lines=warpgroup_lines)
    try:
        (terms,) = patch.elements
    except Unstageable:
        return None
    spread = 1 if is_dealt else cheapest_spread(patch)
    blocks = [
        pairs_of(block, spread) for stage in _batched(terms, depth // 4) for block in _batched(stage, K_BLOCK // 4)
    ]

    def decoding(takes_shortcuts: bool) -> list[Writer]:
        writers = [Writer(patch, takes_shortcuts) for _ in blocks]
        for writer, block in zip(writers, blocks, strict=True):
            values = [writer.pair(*pair) for pair in block]
            writer.lines += [f"pairs[{number}] = {value};" for number, value in enumerate(values)]
        return writers

    given = f"{_PLACE}, const Stage& stage, const Tables& tables"
    writers, (members, record_bytes) = decoding(False), _copying(patch)
    members += tabulation(patch, {table for writer in writers for table in writer.nibble_tables})
    members += _for_each(f"decode({given}, u32* pairs)", [each.lines for each in writers])
    test = Writer(patch).test_of_fp4_scales(scales := [scale for each in writers for scale in each.fp4_scales])
    if scales and not any("template code" in line for line in test):  # the test runs before the codes arrive
        members += ["static constexpr bool HAS_SHORTCUT = true;", "template <class Stage>"]
        members += function(f"is_usual({given})", test, "bool")
        members += _for_each(f"decode_usual({given}, u32* pairs)", [each.lines for each in decoding(True)])
    sizes = max(len(patch.tables), 1), len(factor.line_shape), factor.input_rank, max(len(factor.inputs), 1)
    base = instance("DecoderBase", factor.element, 1, K_BLOCK // 4, is_dealt, spread, 0, 0, *sizes)
    body = "".join(f"  {line}\n" for line in members)
    name = "Decoder_" + hashlib.sha256((base + body).encode()).hexdigest()[:8]  # equal decoders are one type
    source, instructions = f"\nstruct {name} : {base} {{\n{body}}};\n", sum(each.instructions for each in writers)
    costs = record_bytes, patch.panel_bytes, instructions / patch.depth
    return StagedDecoder(name, source, spread, patch.codes, *costs)
