"""`opfuse.compile` and `opfuse.load_program`, and the `Program` that they return."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp

from opfuse import archive
from opfuse.backends import registry
from opfuse.backends.base.backend import DeviceLimitError, EntryPoint, Executable, Options
from opfuse.backends.base.plan import Plan
from opfuse.compiled import Compiled
from opfuse.recipe import Recipe
from opfuse.rules.sources import RuleList
from opfuse.runtime.arrays import Argument, describe, for_caller
from opfuse.support.collector import collector_paused
from opfuse.support.errors import Diagnostic, OpfuseError, quoting
from opfuse.support.files import replacing
from opfuse.text.module import Module
from opfuse.text.module import entry_function as entry_function

if TYPE_CHECKING:
    from opfuse.pipeline import PassList, Pipeline

_Listener = Callable[[Diagnostic], object]


@collector_paused()
def compile(
    source: str | Path | ModuleOp,
    *,
    entry: str = "main",
    target: str = "auto",
    pipeline: "Pipeline | PassList" = "to-kernels",
    rules: RuleList = (),
    tf32: bool = False,
    autotune: bool = False,
    graph: bool = False,
    checked: bool = False,
    constants: Mapping[str, Any] | None = None,
) -> "Program":
    """Compiles one function of a program's text, file or module. A module is left unchanged.

    Kernels are built at the first call that needs them. They and the finished program are kept on disk. `constants`
    gives arguments that never change, by name. Calls leave them out, and the work on them alone runs once, here.
    """
    constants = {} if constants is None else constants
    if not isinstance(constants, Mapping):
        raise OpfuseError(f"expected constants to map arguments' names to arrays, got {type(constants).__name__}")
    recipe = Recipe(source, entry, pipeline, rules, checked, dict(constants))
    return _load_for(recipe, target, Options(tf32, autotune, graph))


@collector_paused()
def load_program(path: str | os.PathLike[str], *, target: str | None = None) -> "Program":
    """Returns the program that `Program.save` wrote. It is compiled again for another release or another device.

    It runs on the same kind of device as it did, unless `target` names another.
    """
    if not isinstance(path, str | os.PathLike):
        raise OpfuseError(f"expected a file's path, got {path!r:.80}")
    try:
        with open(path, "rb") as file:
            saved = archive.read(file, os.fspath(path))
    except (OSError, ValueError) as error:
        raise OpfuseError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return _restore(saved, target)


@collector_paused()
def from_bytes(data: bytes) -> "Program":
    """Loads a program from the contents of its file. Pickles refer to this function by name."""
    return _restore(archive.read(BytesIO(data), "<pickle>"), None)


def _restore(saved: archive.Saved, target: str | None) -> "Program":
    for backend in registry.BACKENDS:
        backend.add_binaries(saved.binaries)
    if target is None and saved.target != "auto" and (alias := registry.backend_for(saved.target).alias):
        with suppress(OpfuseError):  # the card may be of another generation
            return _load_for(saved.recipe, saved.target, saved.options)
        target = alias
    return _load_for(saved.recipe, saved.target if target is None else target, saved.options)


def _load_for(recipe: Recipe, target: str, options: Options) -> "Program":
    with quoting(recipe.quoted):
        chosen = registry.resolve(target, lowered := recipe.lowered_target())
        return _load(recipe, target, chosen, options, target == "auto" and not lowered, [recipe.report_remark])


def _load(
    recipe: Recipe, asked: str, target: str, options: Options, may_fall_back: bool, listeners: list[_Listener]
) -> "Program":
    """Returns the program on the target or, if it may fall back, on the first later one that can load it."""

    def on_next_target(error: OpfuseError) -> Program:
        later = registry.auto_target(failure=(registry.backend_for(target), error))
        return _load(recipe, asked, later, options, may_fall_back, listeners)

    if (compiled := recipe.find(target)) is None:
        recipe.run_passes(target)  # here, since an error in them is not the target's
    try:
        program = Program(compiled or recipe.lower(target), recipe.constants, options, listeners)
    except OpfuseError as error:
        if not may_fall_back:
            raise
        return on_next_target(error)
    program._on_next_target, program._origin = on_next_target if may_fall_back else None, (recipe, asked)
    return program


def _slow_path_reporter(listeners: Sequence[_Listener]) -> Callable[[Plan], None]:
    """Returns a function that tells the listeners of each slow path once. Only a call shows which kernels run."""
    reported: set[Diagnostic] = set()

    def report(plan: Plan) -> None:
        for remark in plan.slow_paths():
            if remark not in reported:
                reported.add(remark)
                for listener in listeners:
                    listener(remark)

    return report


class Program:
    """What `compile` returns. `target` says where it runs, and `module` holds its kernels' IR."""

    _origin: tuple[Recipe, str]  # and the target that was asked for

    def __init__(
        self, compiled: Compiled, constants: Mapping[str, Any], options: Options, listeners: list[_Listener]
    ) -> None:
        self._compiled, self._options, self._slow_path_listeners = compiled, options, listeners
        self.target, self._donations = compiled.target, compiled.donations
        self._result_count, self._index_checks = compiled.result_count, compiled.index_checks
        self._on_next_target: Callable[[OpfuseError], Program] | None = None  # for calls beyond this device's limits
        self._fallback: Program | None = None
        self._preludes: list[Program] = []
        self._signature, described = compiled.signature.bind([constants[name] for name in compiled.constant_names])
        backend, report = registry.backend_for(self.target), _slow_path_reporter(listeners)
        derived = self._run_preludes(described)
        entry = EntryPoint(compiled.function, self.target, self._signature, self._donations, options, report, derived)
        self._executable: Executable = backend.load(entry)

    def _run_preludes(self, constants: Sequence[Argument]) -> list[Argument]:
        """Returns the constants that the function takes after all its preludes, on the target's device."""
        backend = registry.backend_for(self.target)

        def kept(arguments: Sequence[Argument]) -> list[Argument]:
            return [each if isinstance(each, int) else backend.keep(each, self.target) for each in arguments]

        current = kept(constants)
        for compiled, positions in self._compiled.preludes:
            self._preludes.append(prelude := Program(compiled, {}, Options(self._options.tf32), []))
            results = prelude(*(each if isinstance(each, int) else each.array for each in current))
            derived = filter(None, map(describe, results if isinstance(results, tuple) else [results]))
            current = [*(current[number] for number in positions), *kept(list(derived))]
        return current

    @property
    def module(self) -> Module:
        return self._compiled.module

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Returns one array, or a tuple for any other number of results, of the same kind as the first array given."""
        try:
            given = self._signature.arrange(positional, named)
            if (results := self._executable.run_cached(given)) is None:
                arguments = self._signature.describe(given)
                results = for_caller(self._executable.run(arguments), given, arguments, self._donations)
            if self._index_checks is not None:
                self._index_checks.apply(results)
        except OpfuseError as error:
            if isinstance(error, DeviceLimitError) and self._on_next_target is not None:
                self._fallback = self._fallback or self._on_next_target(error)
                return self._fallback(*positional, **named)
            error.quote(self._compiled.source)
            raise
        except (MemoryError, RuntimeError) as error:
            for backend in registry.BACKENDS:  # the arrays may be on another device than the target's
                if meaning := backend.explain(error):
                    raise OpfuseError(f"{meaning}: {error}".partition("\n")[0]) from None
            raise
        return results[0] if self._result_count == 1 else tuple(results[: self._result_count])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program to a file for `load_program`, with its constants and its kernels for all sizes."""
        if not isinstance(path, str | os.PathLike):
            raise OpfuseError(f"expected a file's path, got {path!r:.80}")
        try:
            with replacing(os.fspath(path)) as file:
                self._write(file, with_binaries=True)
        except (OSError, ValueError) as error:
            raise OpfuseError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        self._write(file := BytesIO(), with_binaries=False)
        return from_bytes, (file.getvalue(),)

    @collector_paused()
    def _write(self, file: IO[bytes], with_binaries: bool) -> None:
        recipe, asked = self._origin
        recipe.expect_portable()
        programs = [*self._preludes, self] if with_binaries else []
        binaries = {name: contents for each in programs for name, contents in each._executable.binaries().items()}
        names = self._compiled.constant_names
        constants = dict(
            zip(names, self._compiled.signature.bind([recipe.constants[x] for x in names])[1], strict=True)
        )
        archive.write(file, archive.Saved(recipe, asked, self._options, binaries), self._compiled, constants)

    def _repr_svg_(self) -> str:
        return self.module._repr_svg_()
