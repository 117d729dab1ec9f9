"""The names of passes, pipelines and built-in rules, the passes' options, and the syntax of a pipeline."""

import re

import pytest

import opfuse

from .support import HERE, RESIDUAL, assert_same, function, op_names, results_for_random_inputs, stored

# The program that makes each built-in rule fire, by pass and rule.
WITNESSES = {
    (path.stem, name): "".join(re.findall(r"^!.*\n", path.read_text(), re.MULTILINE)) + text
    for path in sorted((HERE / "built_in_rules").glob("*.mlir"))
    for text, name in re.findall(r"^(func.func @(\w+).*?^})", path.read_text(), re.MULTILINE | re.DOTALL)
}
REDUNDANT = """!m = tensor<4x4xf32>
func.func @main(%x: !m, %w: !m, %u: !m) -> (!m, !m, !m, !m) {
  %0 = opf.matmul %x, %w : (!m, !m) -> !m
  %1 = opf.matmul %x, %u : (!m, !m) -> !m
  %2 = opf.exp %x : (!m) -> !m
  %3 = opf.exp %x : (!m) -> !m
  %unread = opf.neg %x : (!m) -> !m
  return %0, %1, %2, %3 : !m, !m, !m, !m
}"""


def after(passes, source, **options):
    module = opfuse.parse(source) if isinstance(source, str) else opfuse.load(source)
    opfuse.Pipeline(passes, **options).run(module)
    return module


def test_all_59_rules_have_a_program():
    assert len(WITNESSES) == 59


@pytest.mark.parametrize(("name", "rule"), WITNESSES)
def test_skip_turns_a_rule_off(opfuse_opt, name, rule):
    text = WITNESSES[name, rule]
    assert rule in opfuse_opt("-p", name, "--statistics", stdin=text).err.split()
    assert rule not in opfuse_opt("-p", f"{name}{{skip={rule}}}", "--statistics", stdin=text).err.split()
    module = opfuse.parse(text)
    assert_same(results_for_random_inputs(module, rule, name), results_for_random_inputs(module, rule))


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ("", "matmul matmul exp exp neg"),
        ("dce", "matmul matmul exp exp"),
        ("cse,dce", "matmul matmul exp"),
        ("dce,fuse-gemm", "kernel.gemm kernel.gemm exp exp"),
        ("dce,fuse-gemm,group-gemm", "kernel.gemm exp exp"),
        ("cse,dce,fuse-elementwise", "matmul matmul kernel.map"),
        ("to-kernels", "kernel.gemm kernel.map"),
    ],
)
def test_what_a_pass_leaves(passes, expected):
    module = after(passes, REDUNDANT)
    assert sorted(op_names(module)) == sorted(expected.split())
    assert_same(results_for_random_inputs(module), results_for_random_inputs(opfuse.parse(REDUNDANT)))


@pytest.mark.parametrize(
    ("passes", "program", "expected"),
    [
        ("route-attention", "attention", {"kernel.attention"}),
        ("route-scan", "scans", {"kernel.scan", "kernel.sort", "kernel.sample"}),
        ("fuse-gemm,fuse-elementwise", "layers", {"kernel.gemm", "kernel.reduce", "kernel.map"}),
    ],
)
def test_the_kernels_that_a_pass_makes(passes, program, expected):
    names = op_names(after(passes, HERE / "programs" / f"{program}.mlir"))
    assert {each for each in names if each.startswith("kernel.")} == expected


def test_inline():
    module = after("inline", HERE / "programs" / "sizes.mlir")
    assert list(module.ops) == [function(module)]
    assert "func.call" not in op_names(module)


def test_import_stablehlo():
    module, (arguments, expected) = after("import-stablehlo", HERE / "programs" / "stablehlo.mlir"), stored("stablehlo")
    assert not any(op.name.startswith(("stablehlo.", "chlo.")) for op in module.walk())
    assert_same(opfuse.compile(module, target="cpu", pipeline="")(*arguments), expected)


def test_apply_rules_takes_a_file():
    passes = f'apply-rules{{file="{HERE / "rules" / "scale.rules"}"}},dce'
    module = after(passes, HERE / "rules" / "scaled.mlir")
    assert op_names(module) == ["matmul", "mul", "relu"]


def test_lower_to_cuda_and_its_target():
    lowered = {each: str(after("to-cuda", RESIDUAL, target=each)) for each in ("sm_80", "sm_90a")}
    assert len({*lowered.values(), str(after("to-kernels", RESIDUAL))}) == 3
    assert str(after("to-kernels,lower-to-cuda", RESIDUAL)) == lowered["sm_90a"]
    for passes in ("to-kernels,lower-to-cuda{target=sm_80}", "to-cuda{target=sm_80}"):
        assert str(after(passes, RESIDUAL)) == lowered["sm_80"]


@pytest.mark.parametrize(
    "passes",
    [
        "cse,fuse-gemm{skip=grow_epilogue,grow_shared_epilogue}",
        "builtin.module(cse, fuse-gemm{skip=grow_epilogue,grow_shared_epilogue})",
        'builtin.module(func.func(cse), fuse-gemm{ skip="grow_epilogue","grow_shared_epilogue" })',
        ["cse", "fuse-gemm{skip=grow_epilogue,grow_shared_epilogue},dce"],
    ],
)
def test_spellings_of_a_pipeline(passes):
    assert op_names(after(passes, RESIDUAL)) == ["kernel.gemm", "add", "relu", "add"]


@pytest.mark.parametrize("passes", ["fuse-gem", "fuse-gemm{skip=nothing}", "cse{fast}", "builtin.module(cse"])
def test_a_bad_pipeline_is_an_opfuse_error(passes):
    with pytest.raises(opfuse.OpfuseError):
        opfuse.Pipeline(passes)


def test_list_passes(opfuse_opt):
    words = set(re.findall(r"[\w-]+", opfuse_opt("--list-passes").out))
    assert words >= {each for pair in WITNESSES for each in pair}
    assert words >= {"import-stablehlo", "inline", "apply-rules", "cse", "dce", "group-gemm", "lower-to-cuda"}
    assert words >= {"to-kernels", "to-cuda", "skip", "file", "target"}
