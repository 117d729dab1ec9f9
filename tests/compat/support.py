"""Loads the stored programs, compares results, and runs the commands in a new process."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import ml_dtypes
import numpy as np

import opfuse

HERE = Path(__file__).parent
RELU = HERE / "programs" / "relu.mlir"
RESIDUAL = HERE / "programs" / "residual.mlir"
DTYPES = {
    **{"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64},
    **{"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64},
}
BOUNDS = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 2e-5, "float64": 1e-12}  # on the relative error


def function(module, name="main"):
    return next(op for op in module.ops if op.name == "func.func" and op.sym_name.data == name)


def op_names(module, name="main"):
    """Returns the names of a function's ops, without constants, size arithmetic, the return and the prefix `opf.`."""
    names = [op.name for op in function(module, name).body.block.ops]
    return [each.removeprefix("opf.") for each in names if not each.startswith(("arith.", "tensor.", "func.return"))]


def stored(name):
    """Returns the arguments of programs/NAME.mlir, and the results that release 1 gave for them."""
    signature = function(opfuse.load(HERE / "programs" / f"{name}.mlir")).function_type
    with np.load(HERE / "programs" / f"{name}.npz") as arrays:

        def read(key, of):
            return int(arrays[key]) if str(of) == "index" else arrays[key].astype(DTYPES[str(of.element_type)])

        return (
            [read(f"argument{number}", of) for number, of in enumerate(signature.inputs)],
            [read(f"result{number}", of) for number, of in enumerate(signature.outputs)],
        )


def results_for_random_inputs(module, name="main", pipeline=""):
    """Runs a function of static shapes on the CPU. Floats are drawn from 0.1 to 1, and integers from 0 to 3."""
    random, arguments = np.random.default_rng(0), []
    for of in function(module, name).function_type.inputs:
        element, shape = str(of.element_type), of.get_shape()
        drawn = random.integers(0, 4, shape) if element.startswith("i") else random.uniform(0.1, 1, shape)
        arguments.append(drawn.astype(DTYPES[element]))
    return opfuse.compile(module, entry=name, target="cpu", pipeline=pipeline)(*arguments)


def assert_same(results, expected):
    """Compares one array or several: integers, NaNs and infinities exactly, other floats within their type's bound."""
    results, expected = (each if isinstance(each, tuple | list) else [each] for each in (results, expected))
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        which = f"result {number}"
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), which
        if wanted.dtype.name not in BOUNDS:
            np.testing.assert_array_equal(result, wanted, which)
            continue
        bound, result, wanted = BOUNDS[wanted.dtype.name], result.astype(np.float64), wanted.astype(np.float64)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(result[~finite], wanted[~finite], which)
        assert np.linalg.norm(result[finite] - wanted[finite]) <= bound * np.linalg.norm(wanted[finite]), which


def console_script(name):
    (entry,) = entry_points(group="console_scripts", name=name)
    return entry


def in_new_process(command, *words, path=(), **variables):
    """Runs a command that must succeed. `path` extends the module search path, and a variable set to None is unset."""
    entry = console_script(command)
    script = f"import sys; from {entry.module} import {entry.attr} as main; sys.exit(main())"
    folders = [*path, Path(opfuse.__file__).parent.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **variables}
    done = subprocess.run(
        [sys.executable, "-P", "-c", script, *map(str, words)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done
