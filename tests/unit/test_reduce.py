"""opfuse-reduce, and the search behind it."""

import shlex
import sys

import numpy as np
import pytest

import opfuse
from opfuse import build
from opfuse.cli import reduce, run
from opfuse.cli.trials import run_checked
from opfuse.debug.reducer import Case, Reducer
from opfuse.reference.inputs import make_arguments
from opfuse.reference.interpreter import interpret
from tests.programs import ROOT, default_arguments

CRASHING_PLUGIN = """
import os, time
from opfuse import extend

@extend.predicate
def crashes(x):
    {}

extend.add_rules("rule crash {{ match out = tanh(x) where crashes(x) emit x }}")
"""


def names(case):
    return [op.name.removeprefix("opf.") for op in case.ops]


def reduced(module, fails, inputs=None):
    (reducer := Reducer(Case(module, "main", inputs or {}), fails)).run()
    return reducer.case


def chain(x):
    for step in [build.exp, build.neg, build.tanh, build.abs, build.sin, build.sqrt, build.cos]:
        x = step(x)
    return x


def test_a_whole_layer_shrinks_to_the_op_that_matters():
    text, tried = (ROOT / "examples" / "decoder_layer.mlir").read_text(), []
    module = opfuse.parse(text)
    inputs = {each.name_hint: x for each, x in zip(module.ops.first.args, default_arguments(text), strict=True)}
    case = reduced(module, lambda case: tried.append(case) or "rope" in names(case), inputs)
    assert names(case) == ["rope"] and len(case.function.args) == 2 and len(tried) < 40
    assert all(isinstance(each, tuple) for each in case.inputs.values())


def test_the_ops_between_two_that_matter_are_bypassed():
    def fails(case):
        value, seen = case.results[0] if case.results else None, []
        while value is not None and value.owner in case.ops:
            seen.append(value.owner.name)
            value = value.owner.operands[0]
        return {"opf.neg", "opf.sqrt"} <= set(seen)

    assert names(reduced(build.module(chain, x="tensor<4xf32>"), fails)) == ["neg", "sqrt"]


def test_a_cut_keeps_the_values_that_the_failure_needs():
    def overflows(case):
        return any(
            np.isinf(each).any() for each in interpret(case.function, make_arguments(case.function, case.inputs))
        )

    module = build.module(lambda x: build.exp(build.mul(build.abs(x), 50)), x="tensor<?xf16>")
    case = reduced(module, overflows, {"x": np.array([-1, 0], np.float16)})
    assert names(case) == ["exp"] and [each.tolist() for each in case.inputs.values()] == [[50, 0]]


def test_the_output_fails_on_its_own(tmp_path, capsys):
    module = build.module(lambda x: build.neg(build.min(build.add(x, 100), 101)), x="tensor<?x20xf32>")
    (program := tmp_path / "in.mlir").write_text(str(module))
    (rules := tmp_path / "wrong.rules").write_text("rule no_clamp { match out = min(x, 101) emit x }")
    flags, output = ["--target", "cpu", "--rules", str(rules)], tmp_path / "out.mlir"
    assert reduce.main([str(program), *flags, "--input", "x=20x20", "-o", str(output)]) == 0
    assert "reduced 3 ops to 1" in capsys.readouterr().err and "=@out.mlir.npz" in output.read_text()
    assert run.main([str(output), *flags, "--check"]) == 1 and "check failed" in capsys.readouterr().err
    assert reduce.main([str(output), "--target", "cpu"]) == 1 and "nothing to reduce" in capsys.readouterr().err


@pytest.mark.parametrize(
    "crash, message", [("os.abort()", "the process ends with status -6"), ("time.sleep(99)", "it ran out of time")]
)
def test_a_crash_or_a_hang_is_a_failure(tmp_path, crash, message):
    (plugin := tmp_path / "plugin.py").write_text(CRASHING_PLUGIN.format(crash))
    (program := tmp_path / "in.mlir").write_text(str(build.module(chain, x="tensor<4xf32>")))
    timeout = 0.5 if "sleep" in crash else 300
    assert run_checked([str(program), "--target", "cpu", "--plugin", str(plugin)], timeout).message == message


def test_a_program_that_cannot_be_imported_shrinks_under_a_test(tmp_path, capsys):
    (program := tmp_path / "in.mlir").write_text("""
        func.func @main(%x: tensor<4xi32>) -> tensor<4xi32> {
          %0 = arith.muli %x, %x : tensor<4xi32>
          %1 = math.ctpop %0 : tensor<4xi32>
          %2 = math.absi %1 : tensor<4xi32>
          return %2 : tensor<4xi32>
        }""")
    test = shlex.join([sys.executable, "-S", "-c", "import sys; sys.exit('ctpop' in open(sys.argv[1]).read())"])
    assert reduce.main([str(program), "--test", test]) == 0
    output = capsys.readouterr().out
    assert '"math.ctpop"' in output and "muli" not in output and "absi" not in output
