"""opfuse-reduce: cuts a failing program down to the few ops that matter."""

import argparse
import io
import json
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from opfuse.backends.registry import resolve, target_names
from opfuse.cli.arguments import ArgumentParser, parse_arguments
from opfuse.cli.streams import read_source, write_output
from opfuse.cli.trials import Failure, run_checked, run_test
from opfuse.compilation import inlined_entry
from opfuse.debug.reducer import Case, Reducer
from opfuse.dialects.values import static_shape
from opfuse.pipeline import Pipeline
from opfuse.reference.inputs import Given, argument_names, defaults_in, make_arguments, parse_input, weights_in
from opfuse.support.elements import Array, Kind, element_of
from opfuse.support.errors import OpfuseError, counted, quoting
from opfuse.text.module import Module, copy_of, entry_function, functions
from opfuse.text.parser import parse_source

_MOST_LISTED = 256  # the elements of an input that is written into the program, and not into an archive


def _parser() -> ArgumentParser:
    parser = ArgumentParser("opfuse-reduce", "Shrinks a program that fails `opfuse-run --check`, or your own test.")
    add = parser.add_argument
    add("-o", "--output", default="-", metavar="FILE", help="write here, and not to standard output")
    add("--test", type=shlex.split, metavar="COMMAND", help="run this on each file; it fails unless it exits with 0")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="a longer run is a hang (default: 300)")

    add = parser.add_argument_group("as for opfuse-run").add_argument
    add("--input", action="append", default=[], metavar="NAME=VALUE", help="x=512x4096, lens=[5,3,8] or w=@w.npy")
    add("--weights", action="append", default=[], type=Path, metavar="FILE", help="a .safetensors or .npz file")
    add("--seed", type=int, default=0, help="for the random arguments (default: 0)")
    add("--entry", default="main", metavar="NAME", help="the function to run (default: main)")
    add("--target", choices=target_names(), default="auto", help="default: the GPU if there is one, else cpu")
    add(
        "-p", "--passes", "--pass-pipeline", action="append", default=[], metavar="PIPELINE", help="default: to-kernels"
    )
    add("--tf32", action="store_true", help="let f32 products round their operands, to use tensor cores")
    add("--checked", action="store_true", help="fail at an index out of range, or a malformed index operand")
    add("--autotune", action="store_true", help="time the tilings of each product once, and remember the fastest")
    return parser


def _run_flags(options: argparse.Namespace) -> list[str]:
    """Returns the options that opfuse-run needs to fail in the same way."""
    flags = [f"--{name}={each}" for name in ("plugin", "rules", "passes") for each in getattr(options, name)]
    flags += [f"--{name}" for name in ("tf32", "checked", "autotune") if getattr(options, name)]
    for name, default in (("target", "auto"), ("entry", "main")):
        flags += [f"--{name}={getattr(options, name)}"] * (getattr(options, name) != default)
    return ["--check", *flags]


def _command(options: argparse.Namespace) -> str:
    return shlex.join(options.test or ["opfuse-run", *_run_flags(options)])


def _text(case: Case, spell: Callable[[str, Array], str]) -> str:
    """Returns the program, with a comment for each input. `spell` gives the text for an array's contents."""
    lines = []
    for name, argument in zip(argument_names(case.function), case.function.args, strict=True):
        value = case.inputs.get(name, ())
        if isinstance(value, np.ndarray) and not value.size:
            value = value.shape
        if not isinstance(value, tuple):
            lines.append(f"// input: {name}={value if isinstance(value, int) else spell(name, value)}\n")
        elif value and None in static_shape(argument):
            lines.append(f"// input: {name}={'x'.join(map(str, value))}\n")
    return f"{''.join(lines)}{case.module}\n"


class _Trials:
    """Writes candidates into a folder, and runs them. An array that several of them share is written once."""

    def __init__(self, options: argparse.Namespace, folder: Path, is_on_cpu: bool) -> None:
        self._options, self._folder = options, folder
        self._flags = [*_run_flags(options), *["--target=cpu"] * is_on_cpu]  # so that no run looks for a device
        self._saved: dict[int, Array] = {}  # by id, which holding the array keeps unique
        self.count = 0

    def _save(self, name: str, array: Array) -> str:
        if id(array) not in self._saved:
            np.save(self._folder / f"{id(array)}.npy", self._saved.setdefault(id(array), array))
        return f"@{id(array)}.npy"

    def failure(self, case: Case) -> Failure | None:
        options, path = self._options, self._folder / "candidate.mlir"
        for unused in self._saved.keys() - set(map(id, case.inputs.values())):
            del self._saved[unused]
            (self._folder / f"{unused}.npy").unlink()
        path.write_text(_text(case, self._save), encoding="utf-8")
        self.count += 1
        if options.test:
            return run_test([*options.test, str(path)], options.timeout)
        return run_checked([*self._flags, str(path)], options.timeout)


def _first_case(module: Module, options: argparse.Namespace, imports: bool) -> Case:
    """Returns the program with the inputs that opfuse-run would give it. `imports` also inlines its calls."""
    is_alone, module = len(functions(module)) == 1, copy_of(module)
    function = (inlined_entry if imports else entry_function)(module, options.entry)
    given: dict[str, Given] = defaults_in(module.source, function, strict=is_alone)
    for path in options.weights:
        given |= weights_in(path, function)
    given |= dict(parse_input(text, function) for text in options.input)
    if imports:
        given = dict(zip(argument_names(function), make_arguments(function, given, options.seed), strict=True))
        for other in functions(module):
            if other is not function and not options.test:
                module.body.block.erase_op(other)
    return Case(module, function.sym_name.data, given)


def _failing_case(module: Module, options: argparse.Namespace, trials: _Trials) -> tuple[Case, Failure]:
    """Prefers the program in opf, whose values the reference can compute. The failure may be the importer's, though."""
    for imports in (True, False):
        case = None
        with suppress(*[Exception] * imports):
            case = _first_case(module, options, imports)
        if case and (failure := trials.failure(case)):
            return case, failure
    raise OpfuseError(f"there is nothing to reduce: the program passes `{_command(options)}`")


def _write(case: Case, failure: Failure, options: argparse.Namespace) -> None:
    archived: dict[str, Any] = {}
    archive = Path(f"{options.output}.npz")

    def spell(name: str, array: Array) -> str:
        if array.size > _MOST_LISTED and options.output != "-" and archive.name.isprintable():
            archived[name] = array
            return f"@{archive.name}"
        exact = array.astype(np.float64) if element_of(array).kind is Kind.FLOAT else array
        return json.dumps(exact.tolist(), separators=(",", ":"))

    text = _text(case, spell)
    if archived:
        np.savez(contents := io.BytesIO(), **archived)
        write_output(str(archive), contents.getvalue())
    header = (f"// {' '.join(line.split())}\n" for line in (f"Fails: {failure.message}", f"Under: {_command(options)}"))
    write_output(options.output, f"{''.join(header)}{text}".encode(errors="replace"))


def main(arguments: Sequence[str] | None) -> int:
    options = parse_arguments(_parser, arguments)
    if options.seed < 0 or not 0 < options.timeout < 1e6:
        raise OpfuseError("expected a --seed of 0 or more, and a --timeout between 0 and 1,000,000 seconds")
    # A mistake in the options would otherwise be a failure that every program has.
    Pipeline(options.passes or "to-kernels", rules=options.rules)
    is_on_cpu = not options.test and resolve(options.target, None) == "cpu"
    source = read_source(options.file)
    with quoting(source), TemporaryDirectory(prefix="opfuse-reduce-") as folder:
        trials = _Trials(options, Path(folder), is_on_cpu)
        case, failure = _failing_case(parse_source(source), options, trials)
        latest = [failure]

        def fails(candidate: Case) -> bool:
            found = trials.failure(candidate)
            if found is not None and found == failure:
                latest.append(found)
                if sys.stderr.isatty():
                    print(f"{counted(len(candidate.ops), 'op')} left after {trials.count} runs", file=sys.stderr)
            return found == failure

        reducer = Reducer(case, fails)
        try:
            reducer.run()
        finally:  # after Ctrl-C too
            _write(reducer.case, latest[-1], options)
    if case.ops and not reducer.case.ops:
        print("warning: it fails with no op at all, so the program may not be the cause", file=sys.stderr)
    sizes = f"{counted(len(case.ops), 'op')} to {len(reducer.case.ops)}"
    print(f"reduced {sizes} in {counted(trials.count, 'run')}: {latest[-1].message}", file=sys.stderr)
    return 0
