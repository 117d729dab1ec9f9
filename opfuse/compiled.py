"""A program that is compiled for one target, and its encoding for the cache and for saved programs."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from xdsl.dialects import func

from opfuse.runtime.index_checks import IndexChecks
from opfuse.runtime.signature import Signature
from opfuse.support.errors import Source
from opfuse.text import bytecode
from opfuse.text.module import Module, functions

_SOURCE_SUFFIXES = (".py", ".rules", ".lark", ".cuh", ".wgsl")


def _build_id() -> str:
    """Returns a digest of opfuse's own files. A version number would miss a change to a checkout."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(__file__).parent, followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(_SOURCE_SUFFIXES) and name[0] != "."):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(name.encode() + file.read())
    return digest.hexdigest()


BUILD_ID = _build_id()  # only the same build may decode a `Compiled`


@dataclass
class Compiled:
    """All that a `Program` needs, apart from its constants' values."""

    target: str
    lowered: Module  # with one function, as the target's back end takes it
    kernels: Callable[[], Module]  # gives the module before that lowering, which few callers need
    signature: Signature
    donations: Mapping[int, int]  # from a result's position to the donated argument that must end up holding it
    result_count: int
    constant_names: Sequence[str]
    preludes: Sequence[tuple["Compiled", Sequence[int]]]  # each with the positions of the constants that outlive it
    index_checks: IndexChecks | None = None

    @property
    def function(self) -> func.FuncOp:
        return functions(self.lowered)[0]

    @property
    def module(self) -> Module:
        return self.kernels()

    @property
    def source(self) -> Source | None:
        return self.lowered.source

    @cached_property
    def encoded(self) -> bytes | None:
        """Lines of JSON for `decode`, or None if the program has parts that only this process knows."""
        try:
            return None if self.index_checks else b"\n".join(self._lines())
        except bytecode.NotEncodable:
            return None

    def _lines(self) -> Iterator[bytes]:
        facts = [self.target, list(self.donations.items()), self.result_count, self.constant_names]
        yield json.dumps([*facts, self.signature.gathered_checks, [kept for _, kept in self.preludes]]).encode()
        yield from map(bytecode.encode, (self.signature.header, self.lowered))
        yield b"" if self.module is self.lowered else bytecode.encode(self.module)
        for prelude, _ in self.preludes:
            yield from prelude._lines()

    @staticmethod
    def decode(encoded: bytes, source: Source | None) -> "Compiled":
        """`source` is the text that errors quote."""
        compiled = Compiled._read(iter(encoded.split(b"\n")), source)
        compiled.encoded = encoded
        return compiled

    @staticmethod
    def _read(lines: Iterator[bytes], source: Source | None) -> "Compiled":
        target, donations, result_count, constant_names, checks, kept = json.loads(next(lines))
        signature, lowered = Signature(bytecode.decode(next(lines)), checks), bytecode.decode(next(lines), source)
        kernels = cache(partial(bytecode.decode, line, source)) if (line := next(lines)) else lambda: lowered
        preludes = [(Compiled._read(lines, source), positions) for positions in kept]
        return Compiled(target, lowered, kernels, signature, dict(donations), result_count, constant_names, preludes)
