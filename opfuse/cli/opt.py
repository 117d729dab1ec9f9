"""opfuse-opt: parses a program, runs passes on it, and prints it."""

import argparse
import sys
from collections.abc import Sequence

from opfuse.cli import expectations
from opfuse.cli.common import ArgumentParser, exit_status, read_source, write_output
from opfuse.cli.emit import FORMS, emit
from opfuse.cli.expectations import Diagnostic
from opfuse.cuda.plan import TARGETS
from opfuse.passes.registry import PASSES, PIPELINES
from opfuse.pipeline import Pipeline
from opfuse.support.errors import OpfuseError, quoting
from opfuse.text.parser import parse_source


def _parser() -> ArgumentParser:
    parser = ArgumentParser("opfuse-opt", "Parses and verifies a program, runs passes on it, and prints it.")
    add = parser.add_argument
    add("-o", "--output", default="-", metavar="FILE", help="write here, and not to standard output")
    add(
        "-p",
        "--passes",
        "--pass-pipeline",
        action="append",
        default=[],
        metavar="PIPELINE",
        help="such as fuse-gemm,dce",
    )
    add("--target", choices=TARGETS, default="sm_90a", help="for lower-to-cuda (default: sm_90a)")
    add("--emit", choices=FORMS, default="mlir", help="what to write (default: mlir); none needs a GPU")
    add(
        "--split-input-file",
        action="store_true",
        help=f"take each part between '{expectations.SEPARATOR}' lines alone",
    )
    add("--verify-diagnostics", action="store_true", help="check errors against // expected-error comments")
    for name in (*PIPELINES, *PASSES):
        add(f"--{name}", action="append_const", dest="passes", const=name, help=argparse.SUPPRESS)
    return parser


def _run(arguments: Sequence[str] | None) -> int:
    options = _parser().read(arguments)
    pipeline = Pipeline(options.passes, target=options.target)
    whole = read_source(options.file)
    outputs, problems = [], []
    for source in expectations.split(whole) if options.split_input_file else [whole]:
        diagnostics = []
        try:
            with quoting(source):
                module = parse_source(source)
                pipeline.run(module)
                outputs.append(emit(module, options.emit))
        except OpfuseError as error:
            outputs.append(b"")
            diagnostics.append(Diagnostic("error", error.message, error.location))
            problems += [] if options.verify_diagnostics else [error]
        if options.verify_diagnostics:
            problems += expectations.unmet(source, diagnostics)
    for problem in problems:
        print(problem, file=sys.stderr)
    if not problems or options.output == "-":
        write_output(options.output, f"{expectations.SEPARATOR}\n".encode().join(outputs))
    return 1 if problems else 0


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main())
