import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

import opfuse
from opfuse.backends.cuda.driver.discovery import has_gpu
from opfuse.cli.emit import emit
from tests.programs import ROOT, kernels_of, random, trace

DIFFERENCE = """
func.func @main(%w_1: tensor<?xf32> {opf.dims = ["tokens"]}, %w_2: tensor<?xf32>) -> tensor<?xf32> {
  %0 = opf.sub %w_1, %w_2 : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}
"""
FIVE, THREE = np.array([5], np.float32), np.array([3], np.float32)


def on_cpu(source, **options):
    return opfuse.compile(source, target="cpu", **options)


def test_names_survive_printing_and_cloning():
    module = opfuse.parse(str(opfuse.parse(DIFFERENCE).clone()))
    assert isinstance(module, ModuleOp) and on_cpu(module)(w_2=THREE, w_1=FIVE) == 2


def test_arguments_may_be_numbered():
    text = DIFFERENCE.replace("%0", "%out").replace("%w_", "%")
    assert on_cpu(text)(**{"1": FIVE, "2": THREE}) == 2


def test_compile_leaves_a_module_as_it_was():
    module = opfuse.load(ROOT / "examples" / "decoder_layer.mlir")
    before = str(module)
    assert "kernel.gemm" in str(on_cpu(module).module) and "kernel." not in str(on_cpu(module, pipeline="").module)
    assert str(module) == before


@pytest.mark.parametrize(
    "positional, named, message",
    [
        ((FIVE.astype(float), THREE), {}, "expected the argument 'w_1' to have f32 elements, got f64"),
        ((FIVE, THREE[None]), {}, r"'w_2' to be tensor<\?xf32>, got shape \[1, 1\]"),
        ((FIVE, "3"), {}, "expected the argument 'w_2' to be an array, got str"),
        ((FIVE,), {}, "missing 'w_2'"),
        ((FIVE,) * 3, {}, r"takes 2 arguments \(w_1, w_2\), got 3"),
        ((FIVE,), {"w2": THREE}, "no argument 'w2'; did you mean 'w_2'"),
        ((FIVE,), {"w_1": THREE}, "'w_1' is given twice"),
    ],
)
def test_a_wrong_call_names_its_argument(positional, named, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        on_cpu(DIFFERENCE)(*positional, **named)


def test_an_unknown_size_does_not_stretch():
    with pytest.raises(opfuse.OpfuseError) as caught:
        on_cpu(DIFFERENCE)(np.ones(4, np.float32), THREE)
    heading, line, caret = str(caught.value).splitlines()
    assert heading.startswith("<string>:3:3: error:") and "opf.sub" in line and caret == "  ^"
    assert "4 ('tokens', dimension 0 of %w_1), got 1 (dimension 0 of %w_2)" in heading


def test_a_check_survives_the_rewrite_that_drops_its_op():
    text = trace(lambda ops, x: ops.reshape(ops.reshape(x, type="?x4xf32"), type="?xf32"), "?xf32")
    with pytest.raises(opfuse.OpfuseError, match="a multiple of 4, got 6"):
        on_cpu(text)(np.ones(6, np.float32))


def test_results_are_contiguous_and_alias_nothing():
    x = random("3x4xf32")
    same, transposed = on_cpu(trace(lambda ops, x: (x, ops.transpose(x, perm=[1, 0])), x))(x)
    assert transposed.flags.c_contiguous and not np.shares_memory(same, x) and np.array_equal(transposed, x.T)


def test_torch_tensors_come_back_as_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).requires_grad_().T
    assert torch.equal(on_cpu(trace(lambda ops, x: ops.neg(x), "3x2xbf16"))(x), -x)


def test_any_dlpack_array_and_any_byte_order_is_taken():
    class Foreign:
        __dlpack__, __dlpack_device__ = FIVE.__dlpack__, FIVE.__dlpack_device__

    assert on_cpu(DIFFERENCE)(Foreign(), THREE.astype(">f4")) == 2


def test_a_donated_argument_takes_an_update_that_is_not_returned():
    def body(ops, cache, at, new):
        return ops.reduce(ops.put(cache, at, new, axis=0), kind="sum", axes=[0])

    cache, at = np.zeros(3, np.float32), np.array([2], np.int32)
    program = on_cpu(trace(body, cache, at, FIVE, donate=[0]))
    assert program(cache, at, FIVE) == 5 and cache.tolist() == [0, 0, 5]
    with pytest.raises(opfuse.OpfuseError, match="is donated, so it must be writable"):
        program(np.broadcast_to(FIVE, 3), at, FIVE)


@pytest.mark.skipif(has_gpu(), reason="this machine has a GPU")
def test_with_no_gpu_auto_interprets_and_a_gpu_target_raises():
    assert opfuse.compile(DIFFERENCE).target == "cpu"
    for target in ("cuda", "sm_80", "sm_90a"):
        with pytest.raises(opfuse.OpfuseError, match=r"no GPU|need CuPy"):
            opfuse.compile(DIFFERENCE, target=target)


@pytest.mark.parametrize(
    "source, options, message",
    [
        (DIFFERENCE, {"target": "sm_90"}, "did you mean 'sm_90a'"),
        (DIFFERENCE, {"entry": "other"}, "no function @other; the program has @main"),
        (DIFFERENCE, {"pipeline": "fuse-gemm{skip=nothing}"}, "has no rule 'nothing'"),
        (DIFFERENCE, {"pipeline": "cse{fast}"}, "has no option 'fast'"),
        (DIFFERENCE, {"pipeline": "builtin.module(cse"}, r"expected '\)'"),
        (DIFFERENCE, {"pipeline": [3]}, "expected the name of a pass"),
        ("", {}, "no functions"),
        ("layer.mlir", {}, "pass Path"),
        (Path("no/such.mlir"), {}, "cannot read"),
        ("func.func @main() attributes {a = " + "[" * 5000, {}, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(source, options, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.compile(source, **options)


@pytest.mark.parametrize("path", [3, None, "a\0.mlir"])
def test_what_is_no_path_is_not_loaded(path):
    with pytest.raises(opfuse.OpfuseError, match="expected a file's path"):
        opfuse.load(path)


def test_the_entry_may_be_a_private_function_that_another_calls():
    caller = """
    func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
      %0 = func.call @inner(%x, %x) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      return %0 : tensor<?xf32>
    }"""
    assert on_cpu(DIFFERENCE.replace("@main", "private @inner") + caller, entry="inner")(FIVE, THREE) == 2


@dataclass(frozen=True)
class SwapOperands(ModulePass):
    name = "swap-operands"

    def apply(self, ctx, op):
        for each in op.walk():
            if each.name == "opf.sub":
                each.operands = tuple(each.operands)[::-1]


def test_a_users_pass_runs_in_a_pipeline_and_is_checked():
    assert on_cpu(DIFFERENCE, pipeline=[SwapOperands(), "to-kernels"])(FIVE, THREE) == -2
    with pytest.raises(opfuse.OpfuseError, match="the pass 'swap-operands' changed a value"):
        opfuse.Pipeline(["cse", SwapOperands()], check_each=True).run(opfuse.parse(DIFFERENCE))


def test_an_installed_package_extends_opfuse_through_its_entry_point(tmp_path):
    (tmp_path / "mylib.py").write_text((ROOT / "tests/lit/cli/Inputs/plugin.py").read_text())
    (metadata := tmp_path / "mylib-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mylib\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[opfuse.plugins]\nmylib = mylib\n")
    command = [sys.executable, "-m", "opfuse.cli.opt", ROOT / "tests/lit/cli/plugin.mlir", "--to-kernels", "--sign"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "mylib.softplus %product" in printed and "mylib.signed" in printed


def test_opt_imports_neither_cupy_nor_torch():
    script = (
        "import sys, opfuse.cli.opt as opt; opt.main(sys.argv[1:]); assert not {'cupy', 'torch'} & set(sys.modules)"
    )
    arguments = [ROOT / "examples/decoder_layer.mlir", "--to-cuda", "--emit", "cuda"]
    assert (
        b"HopperGemm"
        in subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True).stdout
    )


def test_a_program_shows_as_a_picture_with_its_ops_inside_kernels():
    picture = ElementTree.fromstring(on_cpu(ROOT / "examples" / "residual.mlir")._repr_svg_())
    words = [each.text for each in picture.iter("{http://www.w3.org/2000/svg}text")]
    assert words[words.index("kernel.gemm") :][:5] == ["kernel.gemm", "matmul", "add", "gelu", "add"]


def test_users_text_stays_text_in_cuda_and_in_pictures():
    module = opfuse.parse(r"""
    func.func @"<b>\22\0A"(%x: tensor<4xf32>) -> tensor<4xf32> {
      %0 = opf.neg %x : (tensor<4xf32>) -> tensor<4xf32> loc("a\0A#error \5C":1:1)
      return %0 : tensor<4xf32>
    }
    func.func @other() { return }
    """)
    assert '@<b>"? %x' in [each.text for each in ElementTree.fromstring(module._repr_svg_()).iter()]
    assert r'"@<b>\"? %x' in emit(module, "dot", str).decode()
    opfuse.Pipeline("to-cuda").run(module)
    assert "// at a__error _:1:1\n" in emit(module, "cuda", str).decode()


def test_tensors_that_have_no_plain_memory_are_refused():
    torch, program = pytest.importorskip("torch"), opfuse.compile(DIFFERENCE, target="cpu")
    for odd in (torch.ones(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(opfuse.OpfuseError, match=r"'w_2' .* not a dense one on a CPU or CUDA device"):
            program(torch.ones(2), odd)


def test_a_long_chain_of_products_of_one_input_groups_nothing():
    def body(ops, x, w):
        for _ in range(200):
            w = ops.cumsum(ops.matmul(x, w), axis=0)
        return w

    assert kernels_of(trace(body, "4x4xf32", "4x4xf32")).count("gemm") == 200


def test_an_op_between_two_full_epilogues_stays_put():
    def body(ops, x, w, *extras):
        def full(rows):
            y = ops.matmul(ops.reshape(x, type=f"{rows}x4xf32"), w)
            for extra in extras:
                y = ops.add(y, extra)
            return ops.reshape(y, type="24xf32")

        return ops.mul(full("6"), full("2x3"))

    assert kernels_of(trace(body, "24xf32", "4x4xf32", *["4xf32"] * 12)) == ["gemm", "map"]
