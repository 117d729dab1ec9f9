"""The inputs of `compile` that decide a program's code. They are its key in the cache, and what `save` writes."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from xdsl.dialects.builtin import ModuleOp

from opfuse.backends import registry
from opfuse.compiled import BUILD_ID, Compiled
from opfuse.dialects import launch
from opfuse.rules.sources import RuleList, read_rules
from opfuse.runtime import cache
from opfuse.support.errors import Diagnostic, OpfuseError, Source
from opfuse.support.plugins import EXTENSIONS
from opfuse.text import bytecode
from opfuse.text.module import Module, copy_of, lowered_target, source_of, to_text
from opfuse.text.parser import parse_source

if TYPE_CHECKING:  # the passes are imported only if they must run
    from opfuse.compilation import Compilation
    from opfuse.pipeline import PassList, Pipeline

_READS_RULES = re.compile(r"apply-rules\s*\{[^}]*file")


class Recipe:
    """Compiles a program, or finds it in the cache. On a hit, nothing is parsed."""

    def __init__(
        self,
        source: str | Path | ModuleOp | Source,
        entry: str = "main",
        pipeline: Pipeline | PassList = "to-kernels",
        rules: RuleList | Sequence[Source] = (),
        checked: bool = False,
        constants: Mapping[str, Any] = {},
    ) -> None:
        self.entry, self.checked, self.constants = entry, checked, constants
        self.shipped: bytes | None = None  # the encoded `Compiled` that a saved program came with
        self._source = _kept(source)
        text = self._source if isinstance(self._source, Source) else None
        self.quoted = source_of(source) if isinstance(source, ModuleOp) else text  # what errors quote
        self._lowered_for = lowered_target(source) if isinstance(source, ModuleOp) else None
        self._given_passes, self._pipeline = pipeline, _as_pipeline(pipeline)
        self._compilation: Compilation | None = None
        self.passes_target: str | None  # what the pipeline's own lowering passes lower for, if it says
        if self._pipeline is not None:
            if rules:
                raise OpfuseError("give the rules to the Pipeline, since the pipeline is one")
            self.rules, self.passes_target = self._pipeline._rule_sources, self._pipeline._target
        else:
            self.rules, self.passes_target = read_rules(rules), None

    @property
    def passes(self) -> list[str] | None:
        """The pipeline as texts, or None if they would not describe it."""
        given = self._given_passes
        texts: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(each, str) for each in texts):
            from opfuse.pipeline import Pipeline

            texts = (self._pipeline or Pipeline(cast("PassList", given)))._texts()
        return None if any(each is None or _READS_RULES.search(each) for each in texts) else texts

    def _module(self) -> Module:
        """Returns a new module of the program as it was given."""
        if isinstance(self._source, Source):
            return parse_source(self._source)
        return bytecode.decode(self._source, self.quoted) if isinstance(self._source, bytes) else copy_of(self._source)

    def text(self) -> str:
        """Returns the program in `opf`, with its calls inlined, and with locations that point into its source."""
        from opfuse.compilation import inlined_entry

        inlined_entry(module := self._module(), self.entry)
        return f"{to_text(module, locations=True)}\n"

    def expect_portable(self) -> None:
        if self.passes is None:
            raise OpfuseError(
                "another process could not run this program's pipeline: register its passes with "
                "opfuse.extend.add_pass, and give its rules as `rules`, not as an option of apply-rules"
            )

    def lowered_target(self) -> str | None:
        if isinstance(self._source, Source) and launch.TARGET_STAMP in self._source.text:
            return lowered_target(self._module())
        return self._lowered_for

    def report_remark(self, remark: Diagnostic) -> None:
        if self._pipeline is not None:
            self._pipeline._report_remark(remark)

    def _key(self, target: str) -> str | None:
        """Returns the cache key, or None if the passes must run: to be watched, or because a user's code takes part."""
        is_watched = self._pipeline is not None and self._pipeline._is_watched
        if is_watched or EXTENSIONS or isinstance(self._source, Module) or (passes := self.passes) is None:
            return None
        program = self._source if isinstance(self._source, bytes) else repr(self._source).encode(errors="replace")
        options = self.entry, passes, self.passes_target, self.rules, self.checked, sorted(map(repr, self.constants))
        return ascii(("program", BUILD_ID, hashlib.sha256(program).hexdigest(), target, options))

    def find(self, target: str) -> Compiled | None:
        """Returns the program if it has been compiled for the target before."""
        with suppress(bytecode.NotEncodable):
            if self.shipped is not None and (found := Compiled.decode(self.shipped, None)).target == target:
                return found
            if (key := self._key(target)) is not None and (encoded := cache.read(key)) is not None:
                return Compiled.decode(encoded, self.quoted)
        return None

    def run_passes(self, target: str) -> None:
        """Runs the pipeline, unless that has been done."""
        from opfuse.compilation import Compilation
        from opfuse.pipeline import Pipeline

        if self._compilation is not None:
            return
        module, pipeline = self._module(), self._pipeline
        if pipeline is None:
            lower_for = target if registry.backend_for(target).lowering else registry.DEFAULT_TARGET
            passes = cast("PassList", self._given_passes)
            pipeline = Pipeline(passes, target=self.passes_target or lower_for, rules=self.rules)
        compilation = Compilation(module, self.entry, self.checked, self.constants)
        compilation.signature.bind([self.constants[name] for name in compilation.constant_names])  # to fail early
        compilation.run(pipeline)
        self._compilation = compilation

    def lower(self, target: str) -> Compiled:
        """Finishes the program for the target, and adds it to the cache."""
        compiled = self._lower(target)
        if (key := self._key(target)) is not None and compiled.encoded is not None:
            cache.write(key, compiled.encoded)
        return compiled

    def _lower(self, target: str) -> Compiled:
        self.run_passes(target)
        done = self._compilation
        assert done is not None
        preludes = [(Recipe(each.module)._lower(target), each.kept) for each in done.preludes]
        facts = done.signature, done.donations, done.result_count, done.constant_names
        return Compiled(target, done.lower(target), lambda: done.module, *facts, preludes, done.index_checks)


def pipeline_for(rules: RuleList, remarks: Callable[[str], object] | None) -> Pipeline | PassList:
    """Returns the default pipeline with these options. With neither it is text, so that a cache hit imports no pass."""
    if rules == () and remarks is None:
        return "to-kernels"
    from opfuse.pipeline import Pipeline

    return Pipeline(rules=rules, remarks=remarks)


def _as_pipeline(given: object) -> Pipeline | None:
    """Returns the object if it is a `Pipeline`. If nothing has imported that class, it is not one."""
    module = sys.modules.get("opfuse.pipeline")
    return cast("Pipeline", given) if module is not None and isinstance(given, module.Pipeline) else None


def _kept(source: object) -> Source | bytes | Module:
    """Returns the program in a form that the caller cannot change: its text, its bytecode, or else a copy."""
    if isinstance(source, ModuleOp):
        try:
            return bytecode.encode(source)
        except bytecode.NotEncodable:
            return copy_of(source)
    if isinstance(source, Path | Source | bytecode.Encoded):
        return Source.read(source) if isinstance(source, Path) else source
    if not isinstance(source, str):
        raise OpfuseError(f"expected a program's text, a Path or a module, got {type(source).__name__}")
    if source.endswith(".mlir") and "\n" not in source:
        raise OpfuseError(f"a string is read as the program's text; for a file, pass Path({source!r})")
    return Source("<string>", source.removeprefix("\ufeff"))
