"""The functions and classes of the package `opfuse`, with each of their arguments."""

import importlib
import re
from dataclasses import dataclass

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

import opfuse

from .support import HERE, RESIDUAL, assert_same, op_names, stored

DROP_RELU = "rule drop_relu { match out = relu(x) emit x }"


@pytest.fixture
def residual():
    """Returns the arguments of residual.mlir, and its result computed in NumPy."""
    x, w, bias = stored("residual")[0]
    return (x, w, bias), np.maximum(x @ w + bias, 0) + x


def test_names():
    assert re.match(r"\d+\.\d+", opfuse.__version__)
    assert issubclass(opfuse.OpfuseError, Exception)
    for package in ("dialects", "passes", "extend"):
        assert importlib.import_module(f"opfuse.{package}")


def test_parse_and_load():
    modules = [opfuse.parse(text=RESIDUAL.read_text()), opfuse.load(path=RESIDUAL), opfuse.load(str(RESIDUAL))]
    for module in modules:
        assert isinstance(module, ModuleOp)
        assert op_names(opfuse.parse(str(module))) == ["matmul", "add", "relu", "add"]
    for failing in (lambda: opfuse.parse("func.func @main("), lambda: opfuse.load(HERE / "missing.mlir")):
        with pytest.raises(opfuse.OpfuseError):
            failing()


def test_a_notebook_shows_a_module_as_a_picture():
    assert "<svg" in opfuse.load(RESIDUAL)._repr_svg_()


def test_pipeline_defaults_to_to_kernels():
    module, remarks = opfuse.load(RESIDUAL), []
    opfuse.Pipeline(target="sm_80", rules=[], check_each=True, remarks=remarks.append).run(module)
    assert op_names(module) == ["kernel.gemm"]
    assert any("'opf.matmul' was made a kernel.gemm [matmul_to_gemm]" in line for line in remarks)


def test_pipeline_takes_xdsl_passes():
    seen = []

    @dataclass(frozen=True)
    class Record(ModulePass):
        name = "record"

        def apply(self, ctx, op):
            seen.append(op_names(op))

    opfuse.Pipeline(passes=[Record(), "fuse-gemm", Record()]).run(opfuse.load(RESIDUAL))
    assert seen == [["matmul", "add", "relu", "add"], ["kernel.gemm"]]


def test_an_exception_in_a_pass_becomes_an_opfuse_error():
    class Failing(ModulePass):
        name = "failing"

        def apply(self, ctx, op):
            raise KeyError("my key")

    with pytest.raises(opfuse.OpfuseError, match=r"test_python\.py:\d+.*my key"):
        opfuse.Pipeline([Failing()]).run(opfuse.load(RESIDUAL))


def test_check_each_names_the_wrong_rule():
    with pytest.raises(opfuse.OpfuseError, match="drop_relu"):
        opfuse.Pipeline("to-kernels", rules=DROP_RELU, check_each=True).run(opfuse.load(RESIDUAL))


def test_rules_as_text_path_or_list(tmp_path, residual):
    (x, w, bias), _ = residual
    path = tmp_path / "drop.rules"
    path.write_text(DROP_RELU)
    for rules in (DROP_RELU, path, [HERE / "rules" / "scale.rules", DROP_RELU]):
        assert_same(opfuse.compile(RESIDUAL, target="cpu", rules=rules)(x, w, bias), x @ w + bias + x)


def test_compile_takes_text_a_path_or_a_module(residual):
    (x, w, bias), expected = residual
    module = opfuse.load(RESIDUAL)
    for source in (RESIDUAL.read_text(), RESIDUAL, module):
        program = opfuse.compile(source=source, target="cpu")
        assert isinstance(program, opfuse.Program)
        assert (program.target, op_names(program.module)) == ("cpu", ["kernel.gemm"])
        assert_same(program(x, bias=bias, w=w), expected)
    assert op_names(module) == ["matmul", "add", "relu", "add"]


@pytest.mark.parametrize("name", ["auto", "cpu", "cuda", "sm_80", "sm_90a"])
def test_target(residual, usable_targets, name):
    if name not in usable_targets:
        with pytest.raises(opfuse.OpfuseError):
            opfuse.compile(RESIDUAL, target=name)
        return
    program = opfuse.compile(RESIDUAL, target=name)
    assert name in (program.target, "auto", "cuda")
    assert_same(program(*residual[0]), residual[1])


@pytest.mark.parametrize(
    "options", [{"pipeline": ""}, {"pipeline": "fuse-gemm"}, {"autotune": True}, {"graph": True}, {"checked": True}]
)
def test_options_that_keep_the_result(residual, target, options):
    program = opfuse.compile(RESIDUAL, target=target, **options)
    for _ in range(3):
        assert_same(program(*residual[0]), residual[1])


def test_an_empty_pipeline_fuses_nothing():
    assert len(op_names(opfuse.compile(RESIDUAL, target="cpu", pipeline="").module)) == 4


def test_tf32(residual, target):
    arguments, expected = residual
    result = opfuse.compile(RESIDUAL, target=target, tf32=True)(*arguments)
    assert np.linalg.norm(result - expected) <= 4e-3 * np.linalg.norm(expected)


def test_entry(residual):
    arguments, expected = residual
    renamed = RESIDUAL.read_text().replace("@main", "@layer")
    other = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    assert_same(opfuse.compile(renamed + other, entry="layer", target="cpu")(*arguments), expected)
    assert_same(opfuse.compile(renamed, target="cpu")(*arguments), expected)


def test_checked_refuses_an_index_out_of_range(target):
    program = opfuse.compile(HERE / "programs" / "movement.mlir", target=target, checked=True)
    with pytest.raises(opfuse.OpfuseError):
        program(*stored("movement")[0])


def test_only_a_donated_argument_is_written(target):
    (arguments, expected), (before, _) = stored("sizes"), stored("sizes")
    opfuse.compile(HERE / "programs" / "sizes.mlir", target=target)(*arguments)
    assert_same(arguments[3], expected[6])
    assert_same(arguments[:2], before[:2])


def test_an_error_uses_the_name_of_a_size():
    x, scale, *others = stored("sizes")[0]
    with pytest.raises(opfuse.OpfuseError, match="tokens"):
        opfuse.compile(HERE / "programs" / "sizes.mlir", target="cpu")(x, scale[:2], *others)


def test_arguments_of_any_strides(residual, target):
    (x, w, bias), expected = residual
    result = opfuse.compile(RESIDUAL, target=target)(x[::-1], np.asfortranarray(w), np.repeat(bias, 2)[::2])
    assert result.flags.c_contiguous
    assert_same(result, expected[::-1])
