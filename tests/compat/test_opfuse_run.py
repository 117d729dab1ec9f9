"""Every flag of opfuse-run, with its aliases and its one-dash form."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from .support import HERE, RELU, RESIDUAL, assert_same, stored

every_dash = pytest.mark.parametrize("dash", ["--", "-"])
ECHO = """// input: lens=[5,3,8]
!x = tensor<?x?xbf16>
!v = tensor<?xi32>
func.func @main(%x: !x, %lens: !v, %n: index) -> (!x, !v, tensor<i32>) {
  %0 = opf.cast %n : (index) -> tensor<i32>
  return %x, %lens, %0 : !x, !v, tensor<i32>
}"""
LOOKUP = """func.func @lookup(%table: tensor<2xf32>, %ids: tensor<1xi32>) -> tensor<1xf32> {
  %0 = opf.take %table, %ids {axis = 0} : (tensor<2xf32>, tensor<1xi32>) -> tensor<1xf32>
  return %0 : tensor<1xf32>
}
func.func @first(%table: tensor<2xf32>) -> tensor<2xf32> {
  return %table : tensor<2xf32>
}"""


@pytest.fixture
def results(opfuse_run):
    """Returns a function that runs the command and returns the arrays that it saved."""

    def call(*words, output="-o", **options):
        opfuse_run(*words, output, "out.npz", **options)
        with np.load("out.npz") as saved:
            return [saved[f"result{number}"] for number in range(len(saved))]

    return call


@pytest.fixture
def residual(command):
    """Saves the arguments of residual.mlir in each format, and returns its results."""
    (x, w, bias), expected = stored("residual")
    np.save("x.npy", x)
    np.savez("all.npz", x=x, w=w, bias=bias)
    np.savez("bias.npz", bias=bias)
    save_file({"x": x, "w": w}, "two.safetensors")
    return expected


@every_dash
def test_input(results, dash):
    x, lens, n = results(f"{dash}input", "x=3x4", f"{dash}input=n=7", stdin=ECHO)
    assert (x.shape, x.dtype, lens.tolist(), n) == ((3, 4), np.float32, [5, 3, 8], 7)
    x, lens, _ = results("-", f"{dash}input", "lens=[1,2]", stdin=ECHO)
    assert (x.shape, lens.tolist()) == ((8, 8), [1, 2])


def test_a_bf16_argument_takes_f32(results):
    np.save("x.npy", np.float32([[1.5, -2]]))
    assert results("--input", "x=@x.npy", stdin=ECHO)[0].tolist() == [[1.5, -2]]


@every_dash
def test_arrays_from_files(results, residual, dash):
    words = ["--input", "x=@x.npy", "--input", "w=@two.safetensors", "--input", "bias=@all.npz"]
    assert_same(results(RESIDUAL, *words), residual)
    assert_same(results(RESIDUAL, f"{dash}weights", "two.safetensors", f"{dash}weights", "bias.npz"), residual)


@pytest.mark.parametrize("flag", ["-o", "--output", "-output"])
def test_output(results, residual, flag):
    assert_same(results(RESIDUAL, "--weights", "all.npz", output=flag), residual)


def test_output_to_standard_output_moves_the_summary(opfuse_run):
    archive, summary = opfuse_run(RELU, "-o", "-")
    assert archive.startswith("PK") and opfuse_run(RELU).out in summary


@every_dash
def test_seed(results, dash):
    first, again, other = (results(RESIDUAL, f"{dash}seed", seed)[0] for seed in (1, 1, 2))
    assert first.shape == (3, 8)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@every_dash
def test_check_and_rules(opfuse_run, dash):
    Path("wrong.rules").write_text("rule drop_relu { match out = relu(x) emit x }")
    words = [HERE / "rules" / "scaled.mlir", f"{dash}check", f"{dash}rules"]
    assert "check passed" in opfuse_run(*words, HERE / "rules" / "scale.rules").out
    opfuse_run(*words, "wrong.rules", status=1)


@pytest.mark.parametrize("flag", ["-p", "--passes", "-passes", "--pass-pipeline", "-pass-pipeline"])
def test_passes(results, flag):
    Path("double.rules").write_text("rule double { match out = relu(x) emit add(x, x) }")
    (result,) = results(RELU, "--input", "x=[1,-2]", flag, "apply-rules{file=double.rules}", flag, "to-kernels")
    assert result.tolist() == [2, -4]


@every_dash
def test_entry_and_checked(opfuse_run, results, dash):
    words = [f"{dash}entry", "lookup", "--input", "table=[3,4]", "--input"]
    assert results(*words, "ids=[1]", f"{dash}checked", stdin=LOOKUP)[0].tolist() == [4]
    assert results(*words, "ids=[2]", stdin=LOOKUP)[0].tolist() == [0]
    opfuse_run(*words, "ids=[2]", f"{dash}checked", stdin=LOOKUP, status=1)


@every_dash
@pytest.mark.parametrize("name", ["auto", "cpu", "cuda", "sm_80", "sm_90a"])
def test_target(opfuse_run, results, residual, usable_targets, name, dash):
    words = [RESIDUAL, "--weights", "all.npz", f"{dash}target", name]
    if name in usable_targets:
        assert_same(results(*words), residual)
    else:
        assert "--help" not in opfuse_run(*words, status=1).err  # the name is known, but the GPU is missing


@every_dash
def test_tf32_and_autotune(opfuse_run, dash):
    assert "check passed" in opfuse_run(RESIDUAL, f"{dash}tf32", f"{dash}autotune", "--check").out


@every_dash
def test_bench_and_json(opfuse_run, target, dash):
    words = [RESIDUAL, "--target", target, f"{dash}bench", f"{dash}json"]
    if target == "cpu":
        assert "GPU" in opfuse_run(*words, status=1).err
    else:
        assert json.loads(opfuse_run(*words).out)
