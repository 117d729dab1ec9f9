"""opfuse-run: compiles a program, runs it, and checks or times it."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects import func

from opfuse.backends.registry import backend_for, target_names
from opfuse.cli import bench
from opfuse.cli.arguments import ArgumentParser, parse_arguments
from opfuse.cli.streams import read_source, write_output
from opfuse.compilation import inlined_entry
from opfuse.dialects import launch
from opfuse.dialects.locations import location
from opfuse.program import compile
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import argument_names, defaults_in, make_arguments, parse_input, weights_in
from opfuse.reference.interpreter import interpret
from opfuse.support.elements import Array, Kind, element_of
from opfuse.support.errors import OpfuseError, counted, did_you_mean, quoting
from opfuse.text.module import Module, functions
from opfuse.text.parser import parse_source

_SHOWN_VALUES = 16


def _parser() -> ArgumentParser:
    parser = ArgumentParser("opfuse-run", "Compiles a program and runs it. Arguments given no value are seeded random.")
    add = parser.add_argument
    add("--input", action="append", default=[], metavar="NAME=VALUE", help="x=512x4096, lens=[5,3,8] or w=@w.npy")
    add(
        "--weights",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a .safetensors or .npz file with arrays named as the arguments are",
    )
    add(
        "--constant",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="an argument that never changes, so that work on it alone runs once; NAME may be a pattern such as 'w*'",
    )
    add("-o", "--output", metavar="FILE.npz", help="save the results as result0, result1, ...")
    add("--check", action="store_true", help="compare with the unfused program in NumPy; exit 1 on a mismatch")
    add("--checked", action="store_true", help="fail at an index out of range, or a malformed index operand")
    add("--bench", action="store_true", help="time each kernel on the GPU")
    add("--json", action="store_true", help="with --bench, print the timings as JSON, and nothing else")
    add("--target", choices=target_names(), default="auto", help="default: the GPU if there is one, else cpu")
    add("--entry", default="main", metavar="NAME", help="the function to run (default: main)")
    add("-p", "--passes", "--pass-pipeline", action="append", metavar="PIPELINE", help="default: to-kernels")
    add("--seed", type=int, default=0, help="for the random arguments (default: 0)")
    add("--tf32", action="store_true", help="let f32 products round their operands, to use tensor cores")
    add("--autotune", action="store_true", help="time the tilings of each product once, and remember the fastest")
    return parser


def main(arguments: Sequence[str] | None) -> int:
    options = parse_arguments(_parser, arguments)
    source = read_source(options.file)
    module = parse_source(source)
    with quoting(source):
        return _run_module(module, options)


def _run_module(module: Module, options: argparse.Namespace) -> int:
    is_alone = len(functions(module)) == 1
    function = inlined_entry(module, options.entry)
    if options.seed < 0:
        raise OpfuseError(f"expected a --seed of 0 or more, got {options.seed}")
    if options.json and not options.bench:
        raise OpfuseError("--json prints the timings, so it needs --bench")
    if options.bench and options.output == "-":
        raise OpfuseError("--bench prints to standard output, so --output needs a file")
    if options.check and launch.VERSION_STAMP in module.attributes:
        raise OpfuseError("--check needs the program before lower-to-cuda, to interpret it")
    given = defaults_in(module.source, function, strict=is_alone)
    for path in options.weights:
        given |= weights_in(path, function)
    given |= dict(parse_input(text, function) for text in options.input)
    given |= dict(parse_input(text, function) for text in options.constant if "=" in text)
    if options.weights and (missing := [name for name in argument_names(function) if name not in given]):
        print(
            f"warning: {counted(len(missing), 'argument')} will be random: {', '.join(missing):.200}", file=sys.stderr
        )
    arguments = make_arguments(function, given, options.seed)
    varying = dict(zip(argument_names(function), arguments, strict=True))
    constants = {name: varying.pop(name) for name in _constant_names(options.constant, function)}
    program = compile(
        module,
        entry=function.sym_name.data,
        target=options.target,
        pipeline=options.passes or "to-kernels",
        rules=options.rules,
        tf32=options.tf32,
        autotune=options.autotune,
        checked=options.checked,
        constants=constants,
    )
    if options.bench and not backend_for(program.target).lowering:
        raise OpfuseError(f"--bench times kernels on a GPU, and this would run on the {program.target} target")

    returned = program(*(np.copy(each) if isinstance(each, np.ndarray) else each for each in varying.values()))
    results = [np.asarray(result) for result in (returned if isinstance(returned, tuple) else [returned])]
    with redirect_stdout(sys.stderr if options.json or options.output == "-" else sys.stdout):
        print(f"ran @{function.sym_name.data} on {program.target} ({program._executable.device_name})")
        for index, result in enumerate(results):
            print(f"result {index}: {_summary(result)}")
        if options.check:
            _check(module, function, arguments, results, options.tf32)
    if options.json:
        print(bench.measure(program, list(varying.values())).as_json())
    elif options.bench:
        bench.measure(program, list(varying.values())).show()
    if options.output is not None:
        archive = io.BytesIO()  # .npz has no bf16 or FP8, and f32 holds them exactly
        widened = (result if element_of(result).is_in_numpy else result.astype(np.float32) for result in results)
        named: dict[str, Any] = {f"result{index}": result for index, result in enumerate(widened)}
        np.savez(archive, **named)
        write_output(options.output, archive.getvalue())
    return 0


def _constant_names(flags: Sequence[str], function: func.FuncOp) -> list[str]:
    names, found = argument_names(function), []
    for pattern in (text.partition("=")[0].strip().removeprefix("%") for text in flags):
        if not (matched := [name for name in names if fnmatchcase(name, pattern)]):
            title = f"@{function.sym_name.data}"
            raise OpfuseError(f"the constant '{pattern}' is not an argument of {title}{did_you_mean(pattern, names)}")
        found += matched
    return list(dict.fromkeys(found))


def _summary(result: Array) -> str:
    kind = "x".join([*map(str, result.shape), element_of(result).name])
    shown = result.reshape(-1)[: _SHOWN_VALUES if result.size <= _SHOWN_VALUES else 4]
    is_float = element_of(result).kind is Kind.FLOAT
    values = [f"{float(value):.6g}" if is_float else str(value).lower() for value in shown]
    return f"tensor<{kind}> [{', '.join(values)}{', ...' if len(shown) < result.size else ''}]"


def _check(
    module: Module, function: func.FuncOp, arguments: Sequence[Any], results: Sequence[Array], tf32: bool
) -> None:
    tolerance = tolerance_of(module, tf32)
    outcome = compare(results, interpret(function, arguments, exact=True), tolerance)
    if outcome.mismatch:
        raise OpfuseError(f"check failed: {outcome.mismatch}", location(function.get_return_op() or function))
    print(f"check passed: relative error {outcome.error:.2g}, within {tolerance:g} of the unfused program in f64")
