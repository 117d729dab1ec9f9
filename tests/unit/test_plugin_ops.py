"""extend.add_op: schemas, shape rules, references, and each way in which a plug-in can be wrong."""

import importlib.util
import re

import numpy as np
import pytest

import opfuse
from opfuse import OpfuseError, build, extend
from opfuse.backends.registry import backend_for
from opfuse.cli import opt
from opfuse.debug.check_rules import check_rule
from opfuse.passes.general.apply_rules import PLUGIN_RULES
from opfuse.passes.plugins.fuse_plugins import FusePlugins
from opfuse.pipeline import load_rules
from opfuse.reference.interpreter import interpret
from opfuse.text.module import to_text
from tests.programs import random

pytestmark = pytest.mark.usefixtures("no_plugins_left")
needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the cuda12 or cuda13 extra")

COPY = "__device__ void kernel(const Args& args) {\n  args.out.store(args.x(blockIdx.x), blockIdx.x);\n}"
PROGRAM = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = my.op %x : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def add_copy(numpy=np.copy, code=COPY, grid=lambda sizes: (sizes.n, 1)):
    extend.add_op("my.op(x: float[n]) -> float[n]", numpy=numpy, cuda=code and extend.Kernel(code, grid))


def emitted(module, form):
    opfuse.Pipeline("to-cuda").run(module)
    return backend_for("cuda").emit(module, "sm_90a", form, print)


@pytest.mark.parametrize(
    "schema, message",
    [
        ("op(x: float[n]) -> float[n]", "expected a schema such as"),
        ("my.op(x: float[n])", "expected a schema such as"),
        ("my.op(x: float[n]) -> float[n]: pass\nimport os", "expected a schema such as"),
        ("opf.mine(x: float[n]) -> float[n]", "the name 'opf.mine' is taken"),
        ("my.op(x) -> f32[1]", "expected 'x' to be an int, a float, a bool, or a tensor"),
        ("my.op(k: int) -> f32[k]", "at least one operand"),
        ("my.op(x: real[n]) -> real[n]", "expected one of float, integer"),
        ("my.op(x: float[n]) -> float[m]", "'m' is no operand's size"),
        ("my.op(x: float[2 * n]) -> float[n]", "'n' is no operand's size"),
        ("my.op(x: float[n], s: float) -> float[s]", "'s' is no operand's size"),
        ("my.op(x: float[n]) -> float[n / 2]", "expected a size made of"),
        ("my.op(x: float[n, ...]) -> float[n]", "expected a size made of"),
        ("my.op(x: float[n]) -> integer[n]", "no operand says which type"),
        ("my.op(x: float[n]) -> float[..., n]", "no operand says what the result's ... is"),
        ("my.op(x: float[x]) -> float[x]", "the name 'x' is taken"),
        ("my.op(x: float[batch]) -> float[1]", "the name 'batch' is taken"),
        ("my.op(parent: float[n]) -> float[n]", "the name 'parent' is taken"),
        ("my.op(x: float[n], on: bool = True) -> float[n]", "default of 'on' to be False"),
        ("my.op(x: float[n], k: int = 0.5) -> float[n]", "default of 'k' to be an int"),
        ("my.op(*xs: float[n]) -> float[n]", "a fixed list"),
    ],
)
def test_a_bad_schema_is_an_error_at_the_call(schema, message):
    with pytest.raises(OpfuseError, match=re.escape(message)) as raised:
        extend.add_op(schema, numpy=np.copy)
    assert raised.value.location.file == __file__


@pytest.mark.parametrize(
    "schema, operands, attributes, result",
    [
        ("(a: float[m], b: float[n]) -> float[m, n]", ["?xf16", "3xf16"], {}, "?x3xf16"),
        ("(a: float[..., n], b: any[..., 1]) -> any[...]", ["5x1x?xf32", "4x1xi8"], {}, "5x4xi8"),
        ("(a: float[n], b: float[n]) -> i32[n]", ["?xf32", "7xf32"], {}, "7xi32"),
        ("(a: float[2 * n], b: float[n]) -> float[()]", ["6xf32", "3xf32"], {}, "f32"),
        ("(a: number[n], k: int = 2) -> number[max(n // k, 1), k]", ["9xi64"], {"k": 4}, "2x4xi64"),
    ],
)
def test_results_are_inferred(schema, operands, attributes, result):
    extend.add_op(f"my.op{schema}", numpy=np.copy)
    types = {f"x{number}": f"tensor<{each}>" for number, each in enumerate(operands)}
    module = build.module(lambda **given: build.op("my.op", *given.values(), **attributes), **types)
    assert f"-> tensor<{result}> {{" in str(module)


def test_dynamic_sizes_are_checked_at_the_call(plugins):
    module = build.module(lambda x: build.op("test.windows", x, k=5), x="tensor<2x?xi32>")
    with pytest.raises(OpfuseError, match=r"test_plugin_ops.py:\d+:\d+: error: expected the size n - k \+ 1 to be at"):
        opfuse.compile(module, target="cpu")(random("2x2xi32"))


@pytest.mark.parametrize(
    "numpy, message",
    [
        (lambda x: x[1:], r"to give real numbers of shape \[4\], got float64 of \[3\]"),
        (lambda x: (x, x), "to give 1 array, got 2"),
        (lambda x: x.nothing, r"raised AttributeError at .*test_plugin_ops.py:\d+"),
    ],
)
def test_a_wrong_reference_is_an_error_at_the_op(numpy, message):
    add_copy(numpy)
    with pytest.raises(OpfuseError, match=f"<string>:2:3: error: .*the `numpy` function of 'my.op' {message}"):
        opfuse.compile(PROGRAM, target="cpu")(random("4xf32"))


def test_a_reference_cannot_change_its_operands():
    add_copy(lambda x: np.negative(x, out=x))
    x = random("4xf64")
    np.testing.assert_array_equal(opfuse.compile(PROGRAM.replace("f32", "f64"), target="cpu")(x), -x)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"code": None}, "'my.op' has no kernel for this target: give `cuda` to add_op at .*test_plugin_ops.py"),
        ({"grid": lambda sizes: sizes.m}, r"the `grid` function of 'my.op' raised AttributeError at .*\.py:\d+"),
        ({"grid": lambda sizes: (1, 2048)}, r"expected the `grid` function .* 1 to 1024 threads, got \(1, 2048\)"),
        ({"grid": lambda sizes: (sizes.n / 2, 1)}, r"expected the `grid` function .* got \(2.0, 1\)"),
    ],
)
def test_a_kernel_that_cannot_be_launched_is_an_error_at_the_op(options, message):
    add_copy(**options)
    with pytest.raises(OpfuseError, match=f"<string>:2:3: error: {message}"):
        emitted(opfuse.parse(PROGRAM), "cuda")


def test_a_file_name_is_not_taken_for_code():
    with pytest.raises(OpfuseError, match="a function named `kernel`; for a file, pass a Path"):
        add_copy(code="copy.cu")


@needs_nvrtc
@pytest.mark.parametrize("wrong", ["args.y(blockIdx.x)", "args.x(0, 0)"])
def test_a_mistake_in_the_kernel_is_an_error_in_its_file(tmp_path, wrong):
    (path := tmp_path / 'a "b".cu').write_text(COPY.replace("args.x(blockIdx.x)", wrong))
    add_copy(code=path)
    with pytest.raises(OpfuseError, match="NVRTC could not compile") as raised:
        emitted(opfuse.parse(PROGRAM), "ptx")
    assert (raised.value.location.file, raised.value.location.line) == (str(path), 2)


def everything(x, w, counts):
    centered, mean = build.op("test.center", x, w, scale=2)
    h = build.op("ssm.recurrence", centered, x)
    return build.gelu(h), build.exp(mean), build.op("test.center", w, w)[0], build.op("test.windows", counts, k=2)[1]


TYPES = {"x": "tensor<2x?x8xbf16>", "w": "tensor<8xf32>", "counts": "tensor<3x5xi32>"}


@needs_nvrtc
def test_the_kernels_build(plugins):
    assert emitted(build.module(everything, **TYPES), "ptx").count(b".entry") == 4


@pytest.mark.parametrize("passes", ["", "to-kernels", "to-cuda"])
def test_every_level_parses_back(plugins, passes):
    opfuse.Pipeline(passes).run(module := build.module(everything, **TYPES))
    assert str(opfuse.parse(to_text(module, generic=True))) == str(opfuse.parse(str(module))) == str(module)


def test_check_each_blames_a_rule_that_emits_the_op_wrongly():
    add_copy()
    rule = "rule wrong { match out = relu(x) emit my.op(x) }"
    with pytest.raises(OpfuseError, match=r"the rule 'wrong' .* changed a value"):
        opfuse.Pipeline(rules=rule, check_each=True).run(opfuse.parse(PROGRAM.replace("my.op", "opf.relu")))


@pytest.mark.parametrize("passes", ["to-kernels", "to-cuda"])
def test_lowered_ir_names_the_plugin_that_it_needs(passes, tmp_path, capsys):
    add_copy()
    opfuse.Pipeline(passes).run(module := opfuse.parse(PROGRAM))
    (path := tmp_path / "lowered.mlir").write_text(str(module).replace('"my.op"', '"my.old"'))
    assert opt.main([str(path)]) == 1
    assert "needs the plug-in that defines 'my.old'; did you mean 'my.op'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    "pattern, emitted, holds",
    [
        ("neg(ssm.recurrence(a, b))", "ssm.recurrence(a, neg(b))", True),
        ("neg(ssm.recurrence(a, b))", "ssm.recurrence(neg(a), b)", False),
        ("neg(test.center(x, w) {scale = s})", "test.center(x, neg(w)) {scale = s}", True),
        ("neg(test.windows(x) {k = k})", "test.windows(neg(x)) {k = k}", True),
    ],
)
def test_check_rules_makes_programs_from_the_schema(plugins, pattern, emitted, holds):
    (rule,) = load_rules(f"rule mine {{ match out = {pattern} emit {emitted} }}")
    verdict = check_rule(rule, instances=4)
    assert verdict.instances > 0 and (verdict.fault is None) == holds


@pytest.mark.parametrize("name", ["plugin_to_kernel", "grow_plugin_epilogue", "raise_recurrence"])
def test_the_rules_hold(plugins, name):
    """The generator never computes an epilogue's input, so inline_epilogue_input is left to its pass's lit test."""
    (rule,) = (each for each in [*FusePlugins.rules(), *PLUGIN_RULES] if each.name == name)
    verdict = check_rule(rule, instances=4)
    assert (verdict.fault, verdict.instances) == (None, 4)


def test_a_plugin_for_release_1_keeps_a_name_that_is_built_in_now():
    extend.add_elementwise("round", arity=1, numpy=lambda x: np.floor(x + 0.5), cuda="floor({0} + 0.5f)")
    x = np.array([0.5, 1.5, 2.5, -0.5], np.float32)
    assert opfuse.compile(PROGRAM.replace("my.op", "opf.round"), target="cpu")(x).tolist() == [1, 2, 3, 0]
    imported = re.sub("my.op.*", "math.roundeven %x : tensor<4xf32>", PROGRAM)
    assert opfuse.compile(imported, target="cpu")(x).tolist() == [0, 2, 2, 0]


def test_an_op_with_an_integer_result_is_a_decision():
    extend.add_op("my.is_inf(x: float[n]) -> i1[n]", numpy=np.isinf)
    module = build.module(lambda x: build.op("my.is_inf", build.mul(x, x)), x="tensor<1xf16>")
    assert interpret(module.ops.first, [np.array([300], np.float16)], exact=True)[0].tolist() == [True]
