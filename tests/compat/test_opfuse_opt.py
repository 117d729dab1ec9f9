"""Every flag of opfuse-opt, with its aliases and its one-dash form."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

import opfuse

from .support import HERE, RELU, RESIDUAL, op_names

RULES = HERE / "rules"
PASSES = [
    *("import-stablehlo", "inline", "apply-rules", "canonicalize", "cse", "dce", "route-attention", "route-scan"),
    *("fuse-gemm", "fuse-elementwise", "group-gemm", "lower-to-cuda", "to-kernels", "to-cuda"),
]
INVALID = """func.func @main(%x: tensor<2xi32>) {
  %0 = opf.exp %x : (tensor<2xi32>) -> tensor<2xi32>
  return
}
"""
every_dash = pytest.mark.parametrize("dash", ["--", "-"])
every_prefix = pytest.mark.parametrize("prefix", ["--", "-", "--mlir-", "-mlir-"])


def printed_ops(outcome):
    return op_names(opfuse.parse(outcome.out))


@every_dash
@pytest.mark.parametrize("name", ["opfuse-opt", "opfuse-run"])
def test_help_and_version(command, name, dash):
    assert "--plugin" in command(name, f"{dash}help").out
    assert opfuse.__version__ in command(name, f"{dash}version").out


@pytest.mark.parametrize("words", [[], ["-"]])
def test_standard_input(opfuse_opt, words):
    assert printed_ops(opfuse_opt(*words, stdin=RESIDUAL.read_text())) == ["matmul", "add", "relu", "add"]


@pytest.mark.parametrize("flag", ["-p", "--passes", "-passes", "--pass-pipeline", "-pass-pipeline"])
def test_passes(opfuse_opt, flag):
    assert printed_ops(opfuse_opt(RESIDUAL, flag, "fuse-gemm,dce")) == ["kernel.gemm"]
    assert printed_ops(opfuse_opt(RESIDUAL, f"{flag}=builtin.module(fuse-gemm)")) == ["kernel.gemm"]


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_as_a_flag(opfuse_opt, name):
    first = [RESIDUAL, "-p", "to-kernels" if name == "lower-to-cuda" else "cse", "--statistics"]
    expected = opfuse_opt(*first, "-p", name)
    assert opfuse_opt(*first, f"--{name}") == opfuse_opt(*first, f"-{name}") == expected != opfuse_opt(*first)


@every_dash
def test_a_pass_as_a_flag_with_options(opfuse_opt, dash):
    outcome = opfuse_opt(RESIDUAL, f"{dash}fuse-gemm=skip=grow_epilogue,grow_shared_epilogue")
    assert printed_ops(outcome) == ["kernel.gemm", "add", "relu", "add"]


def test_list_passes_with_one_dash(opfuse_opt):
    assert opfuse_opt("-list-passes") == opfuse_opt("--list-passes")


@pytest.mark.parametrize("flag", ["-o", "--output", "-output"])
def test_output(opfuse_opt, flag):
    assert opfuse_opt(RESIDUAL, flag, "out.mlir").out == ""
    assert Path("out.mlir").read_text() == opfuse_opt(RESIDUAL).out


@pytest.mark.parametrize("name", ["opfuse-opt", "opfuse-run"])
def test_an_error_has_a_place_and_keeps_the_output_file(command, name):
    Path("bad.mlir").write_text(INVALID)
    Path("out").write_text("kept")
    first, *others = command(name, "bad.mlir", "-o", "out", status=1).err.splitlines()
    assert first.startswith("bad.mlir:2:3: error: ")
    assert any("^" in line for line in others)
    assert Path("out").read_text() == "kept"


@every_dash
def test_emit_text(opfuse_opt, dash):
    def emitted(form, *words):
        return opfuse_opt(RESIDUAL, "-p", "to-cuda" if form == "cuda" else "to-kernels", f"{dash}emit", form, *words)

    assert printed_ops(emitted("mlir")) == ["kernel.gemm"]
    assert "digraph" in emitted("dot").out
    assert ElementTree.fromstring(emitted("svg").out).tag.endswith("svg")
    assert emitted("cuda") == emitted("cuda", f"{dash}target", "sm_90a")
    assert emitted("cuda").out.strip()


@pytest.mark.parametrize(("words", "architecture"), [([], "sm_90a"), (["--target", "sm_80"], "sm_80")])
def test_emit_ptx(opfuse_opt, words, architecture):
    pytest.importorskip("cuda.bindings")
    assert f".target {architecture}" in opfuse_opt(RELU, "-p", "to-cuda", "--emit", "ptx", *words).out


def test_emit_cubin(opfuse_opt):
    pytest.importorskip("cuda.bindings")
    opfuse_opt(RELU, "-p", "to-cuda", "--emit", "cubin", "-o", "out.cubin")
    assert Path("out.cubin").read_bytes().startswith(b"\x7fELF")


@every_dash
def test_rules_and_remarks(opfuse_opt, dash):
    outcome = opfuse_opt(RULES / "scaled.mlir", f"{dash}rules", RULES / "scale.rules", f"{dash}remarks", "-p", "dce")
    assert printed_ops(outcome) == ["matmul", "mul", "relu"]
    assert "scaled.mlir:4:3: remark: 'opf.matmul' was moved before its scale [scale_after_product]" in outcome.err


@every_dash
def test_check_each(opfuse_opt, dash):
    Path("right.rules").write_text("rule as_max { match out = relu(x) emit max(x, 0) }")
    Path("wrong.rules").write_text("rule drop_relu { match out = relu(x) emit x }")
    words = [RESIDUAL, "-p", "to-kernels", f"{dash}check-each", f"{dash}verify-each", "--rules"]
    assert printed_ops(opfuse_opt(*words, "right.rules")) == ["kernel.gemm"]
    assert "drop_relu" in opfuse_opt(*words, "wrong.rules", status=1).err


def test_check_rules_passes_a_right_rule(opfuse_opt):
    Path("right.rules").write_text("rule twice { match out = neg(neg(x)) emit x }")
    assert "remark: the rule 'twice' holds" in opfuse_opt("--check-rules", "right.rules").err


def test_check_rules_prints_a_counterexample(opfuse_opt):
    outcome = opfuse_opt("-check-rules", RULES / "first_try.rules", status=1)
    assert "first_try.rules:1:6: error: the rule 'scale_after_product' is wrong" in outcome.err
    assert "matmul" in printed_ops(outcome)


@every_dash
def test_split_input_file_and_verify_diagnostics(opfuse_opt, dash):
    head, bad, rest = INVALID.split("\n", 2)
    parts = [
        f"{head}\n{bad} // expected-error {{{{opf.exp}}}}\n{rest}",
        f"{head}\n// expected-error @+1 {{{{opf.exp}}}}\n{bad}\n{rest}",
        f"{head}\n// expected-error-re @below {{{{opf.{{{{[a-z]+}}}}}}}}\n{bad}\n{rest}",
        f"{head}\n{bad.replace('exp', 'neg')} // expected-remark {{{{start_map}}}}\n{rest}",
    ]
    words = [f"{dash}split-input-file", f"{dash}verify-diagnostics", "--remarks", "-p", "fuse-elementwise"]
    opfuse_opt(*words, stdin="// -----\n".join(parts))
    opfuse_opt(*words, stdin="// -----\n".join([*parts, INVALID]), status=1)
    opfuse_opt(*words, stdin=parts[0].replace("{{opf.exp}}", "{{another message}}"), status=1)


@every_prefix
@pytest.mark.parametrize(
    ("flag", "unfused", "fused"),
    [
        ("print-ir-before=fuse-gemm", 1, 0),
        ("print-ir-after=fuse-gemm", 0, 1),
        ("print-ir-before-all", 2, 1),
        ("print-ir-after-all", 1, 2),
        ("print-ir-after-change", 0, 1),
    ],
)
def test_print_ir(opfuse_opt, prefix, flag, unfused, fused):
    dumps = opfuse_opt(RESIDUAL, "-p", "cse,fuse-gemm,dce", prefix + flag).err
    assert (dumps.count("opf.matmul"), dumps.count("kernel.gemm")) == (unfused, fused)


@every_prefix
def test_print_forms(opfuse_opt, prefix):
    plain = opfuse_opt(RESIDUAL).out
    for flag, mark in (("print-op-generic", '"opf.matmul"(%x, %w)'), ("print-debuginfo", 'residual.mlir":5:3)')):
        printed = opfuse_opt(RESIDUAL, prefix + flag).out
        assert mark in printed and mark not in plain
        assert printed_ops(opfuse_opt(stdin=printed)) == ["matmul", "add", "relu", "add"]


@every_prefix
def test_timing_and_statistics(opfuse_opt, prefix):
    assert "fuse-gemm" in opfuse_opt(RESIDUAL, "--fuse-gemm", f"{prefix}timing").err
    for flag in ["statistics", "pass-statistics"] if "mlir" in prefix else ["statistics"]:
        lines = opfuse_opt(RESIDUAL, "--fuse-gemm", prefix + flag).err.splitlines()
        assert ["3", "grow_epilogue"] in [line.split() for line in lines]
