"""opfuse-opt: parses a program, runs passes on it, and prints it."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opfuse.backends.registry import BACKENDS, DEFAULT_TARGET, backend_for
from opfuse.cli import expectations
from opfuse.cli.arguments import ArgumentParser, parse_arguments
from opfuse.cli.emit import emit, forms
from opfuse.cli.plan import PlannedCall
from opfuse.cli.reports import check_rules, list_passes
from opfuse.cli.streams import read_source, write_output
from opfuse.debug.instruments import Instrument, PrintIr, Remarks, Statistics, Timing, VerifyEach
from opfuse.passes.registry import PASSES, PIPELINES
from opfuse.pipeline import Pipeline
from opfuse.support.errors import Diagnostic, OpfuseError, Source, did_you_mean, quoting
from opfuse.text.module import to_text
from opfuse.text.parser import parse_source


def _complain(message: object) -> None:
    print(message, file=sys.stderr)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("opfuse-opt", "Parses and verifies a program, runs passes on it, and prints it.")
    parser.pass_flags = [*PASSES, *PIPELINES]
    add = parser.add_argument
    add("-o", "--output", default="-", metavar="FILE", help="write here, and not to standard output")
    add(
        "-p",
        "--passes",
        "--pass-pipeline",
        action="append",
        default=[],
        metavar="PIPELINE",
        help="such as fuse-gemm,dce; or --fuse-gemm --dce",
    )
    add("--allow-unregistered-dialect", action="store_true", help="keep ops of unknown dialects, in generic form")
    add("--list-passes", action="store_true", help="describe the passes, with their options and rules")
    targets = [target for backend in BACKENDS if backend.lowering for target in backend.targets]
    add("--target", choices=targets, default=DEFAULT_TARGET, help=f"what to lower for (default: {DEFAULT_TARGET})")
    add("--emit", choices=[*forms(), "plan"], default="mlir", help="what to write (default: mlir); none needs a GPU")

    add = parser.add_argument_group("--emit plan", "Shows what opfuse-run would launch with these.").add_argument
    add("--input", action="append", default=[], metavar="NAME=VALUE", help="x=512x4096, lens=[5,3,8] or n=7")
    add("--entry", default="main", metavar="NAME", help="the function to call (default: main)")
    add("--tf32", action="store_true", help="let f32 products use tensor cores")

    add = parser.add_argument_group("checking").add_argument
    add("--remarks", action="store_true", help="say what was fused, and what was not and why")
    add("--check-each", action="store_true", help="interpret after every rewrite; name the first to change a value")
    add(
        "--check-rules",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="test these rules on generated programs",
    )
    add("--verify-each", action="store_true", help="verify the IR after every pass")
    add(
        "--split-input-file", action="store_true", help=f"take each part between '{expectations.SEPARATOR}' lines alone"
    )
    add("--verify-diagnostics", action="store_true", help="match errors and remarks against // expected-error comments")

    group = parser.add_argument_group("looking inside", "Each may also be spelled --mlir-..., as in mlir-opt.")

    def add_mlir(name: str, *aliases: str, **settings: object) -> None:
        action = group.add_argument(f"--{name}", **settings)  # type: ignore[arg-type]
        hidden = settings | {"dest": action.dest, "help": argparse.SUPPRESS}
        group.add_argument(f"--mlir-{name}", *aliases, **hidden)  # type: ignore[arg-type]

    for when in ("before", "after"):
        add_mlir(f"print-ir-{when}", action="append", default=[], metavar="PASS", help=f"print the IR {when} that pass")
        add_mlir(
            f"print-ir-{when}-all", action="append_const", dest=f"print_ir_{when}", const="all", help="or every pass"
        )
    add_mlir("print-ir-after-change", action="store_true", help="print it only after the passes that changed it")
    add_mlir("print-op-generic", action="store_true", help="print ops in MLIR's generic form")
    add_mlir("print-debuginfo", action="store_true", help="print locations")
    add_mlir("timing", action="store_true", help="report the time of each pass")
    add_mlir(
        "statistics", "--mlir-pass-statistics", action="store_true", help="count the ops, and each rule's rewrites"
    )
    return parser


def _default_passes(form: str, target: str) -> list[str]:
    """Returns the passes that a form of output needs, for a command that names none."""
    backend = backend_for(target)
    return ["to-kernels", backend.lowering] if form in backend.emit_forms else ["to-kernels"] * (form == "plan")


class _Session:
    """The pipeline and the instruments of one command, which the parts of a split file share."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        if options.emit != "plan" and (options.input or options.tf32 or options.entry != "main"):
            raise OpfuseError("--input, --entry and --tf32 describe a call, so they need --emit plan")
        passes = options.passes or _default_passes(options.emit, options.target)
        self._pipeline = Pipeline(passes, target=options.target, rules=options.rules, check_each=options.check_each)
        self._show = partial(to_text, generic=options.print_op_generic, locations=options.print_debuginfo)
        self.timing, self.statistics = Timing(), Statistics()
        self._instruments: list[Instrument] = [self.timing]
        before, after = (
            {name for each in given for name in each.split(",")}
            for given in (options.print_ir_before, options.print_ir_after)
        )
        for name in (before | after) - {"all", *PASSES}:
            raise OpfuseError(f"unknown pass '{name}'{did_you_mean(name, PASSES)}")
        if before or after or options.print_ir_after_change:
            after = after or ({"all"} if options.print_ir_after_change else set())
            self._instruments.append(PrintIr(self._show, _complain, before, after, options.print_ir_after_change))
        self._instruments += [self.statistics] * options.statistics + [VerifyEach()] * options.verify_each

    def process(self, source: Source) -> tuple[bytes, list[OpfuseError]]:
        """Returns the output, and the errors to report."""
        options = self._options
        diagnostics: list[Diagnostic] = []
        remarks = Remarks(diagnostics.append if options.verify_diagnostics else _complain)
        try:
            with quoting(source):
                self.timing.start()
                module = parse_source(source, options.allow_unregistered_dialect)
                self.timing.stop("parsing")
                call = PlannedCall(module, options) if options.emit == "plan" else None
                self._pipeline._run(module, self._instruments + [remarks] * options.remarks)
                self.timing.start()
                output = call.text().encode() if call else emit(module, options.emit, self._show)
                self.timing.stop("output")
        except OpfuseError as error:
            if not options.verify_diagnostics:
                return b"", [error]
            output = b""
            diagnostics.append(Diagnostic("error", error.message, error.location))
        return output, expectations.unmet(source, diagnostics) if options.verify_diagnostics else []


def main(arguments: Sequence[str] | None) -> int:
    options = parse_arguments(_parser, arguments)
    if options.list_passes:
        print(list_passes())
        return 0
    if options.check_rules:
        counterexamples, passed = check_rules(options.check_rules, _complain)
        if counterexamples:
            write_output(options.output, f"{expectations.SEPARATOR}\n".join(counterexamples).encode())
        return 0 if passed else 1

    session = _Session(options)
    whole = read_source(options.file)
    outcomes = [
        session.process(source) for source in (expectations.split(whole) if options.split_input_file else [whole])
    ]
    problems = [problem for _, found in outcomes for problem in found]
    for problem in problems:
        _complain(problem)
    if not problems or options.output == "-":
        write_output(options.output, f"{expectations.SEPARATOR}\n".encode().join(output for output, _ in outcomes))
    for wanted, instrument in ((options.statistics, session.statistics), (options.timing, session.timing)):
        if wanted:
            _complain(instrument.report())
    return 1 if problems else 0
