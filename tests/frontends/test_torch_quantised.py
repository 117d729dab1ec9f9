"""torch's quantised products, and models that torchao has quantised, against eager torch."""

import importlib
import runpy
import sys

import pytest

import opfuse
from opfuse.runtime import dlpack
from opfuse.runtime.arrays import Torch
from tests.programs import ELEMENT, ROOT, random, trace

torch = pytest.importorskip("torch")
E4M3 = torch.float8_e4m3fn


def assert_close(result, expected, tolerance):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert (result.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def normal(compiler, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=compiler.device).to(dtype)


def spread(scales, rows, columns):
    return scales.repeat_interleave(-(-rows // len(scales)), 0).repeat_interleave(columns // scales.shape[1], 1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("scales", ["tensor", "rows", "blocks", "blocks, v2"])
def test_scaled_mm_is_one_kernel(compiler, scales, dynamic):
    m, n, k = 32, 256, 512
    a, b, bias = normal(compiler, m, k, dtype=E4M3), normal(compiler, n, k, dtype=E4M3).T, normal(compiler, n)
    shapes = {"tensor": [(1, 1), (1, 1)], "rows": [(m, 1), (1, n)]}.get(scales, [(m, k // 128), (k // 128, n // 128)])
    scale_a, scale_b = (normal(compiler, *shape[::-1], dtype=torch.float32).T for shape in shapes)

    def product(a, b, scale_a, scale_b, bias):
        if scales == "blocks, v2":
            return torch.ops.aten._scaled_mm_v2(a, b, [scale_a], [4], [0], [scale_b], [5], [0], None, bias.dtype) + bias
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=bias.dtype) + bias

    result = compiler(product, dynamic)(a, b, scale_a, scale_b, bias)
    exact = (a.double() * spread(scale_a, m, k)) @ (b.double() * spread(scale_b, k, n)) + bias
    assert_close(result, exact.bfloat16(), 5e-3)
    assert compiler.kernels() == {"gemm": 1}
    if scales == "tensor" or (compiler.device == "cuda" and torch.cuda.get_device_capability() == (9, 0)):
        assert_close(result, product(a, b, scale_a, scale_b, bias), 1e-2)


def test_int8_weight(compiler):
    weight = torch.randint(-128, 128, (64, 256), dtype=torch.int8, device=compiler.device)
    operands = normal(compiler, 4, 256), weight, normal(compiler, 64)
    assert_close(compiler(torch._weight_int8pack_mm)(*operands), torch._weight_int8pack_mm(*operands), 1e-2)
    assert compiler.kernels() == {"gemm": 1}


@pytest.mark.parametrize("tiles, group", [(2, 32), (4, 64), (8, 128)])
def test_int4_weight(compiler, tiles, group):
    if compiler.device == "cpu":
        pytest.skip("torch packs this layout only on a GPU")
    packed = torch._convert_weight_to_int4pack(torch.randint(256, (72, 256), dtype=torch.uint8, device="cuda"), tiles)
    operands = normal(compiler, 3, 512), packed, group, normal(compiler, 512 // group, 72, 2)
    assert_close(compiler(torch._weight_int4pack_mm)(*operands), torch._weight_int4pack_mm(*operands), 1e-2)
    assert compiler.kernels() == {"gemm": 1}


def interleaved(pairs):
    codes = pairs.new_empty(len(pairs), 2 * pairs.shape[1])
    codes[:, 0::2], codes[:, 1::2] = pairs & 15, pairs >> 4
    return codes


SPELLINGS = {
    "slices": interleaved,
    "shifts": lambda w: (w[..., None] >> torch.arange(0, 8, 4, device=w.device).to(w.dtype) & 15).flatten(1),
    "stack": lambda w: torch.stack([w & 15, w >> 4], -1).flatten(1),
    "high first": lambda w: torch.stack([w >> 4, w & 15], -1).flatten(1),
    "halves": lambda w: torch.cat([w & 15, w >> 4], 1),
    "signed": lambda w: torch.stack([w.to(torch.int8) << 4 >> 4, w.to(torch.int8) >> 4], -1).flatten(1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelled_out_decoding_is_one_kernel(compiler, name):
    def linear(x, words, scales):
        weight = (SPELLINGS[name](words).float() - 8).unflatten(1, (-1, 32)) * scales[..., None]
        return x @ weight.flatten(1).to(x.dtype).T

    words = torch.randint(256, (48, 64), dtype=torch.uint8, device=compiler.device)
    operands = normal(compiler, 3, 128), words, normal(compiler, 48, 4, dtype=torch.float32)
    assert_close(compiler(linear)(*operands), linear(*operands), 1e-2)
    assert compiler.kernels() == {"gemm": 1}
    assert str(compiler.calls[-1].module).count("kernel.field") == 1 + (name == "slices")


def test_bytes_keep_torchs_meaning(compiler):
    def function(x, y):
        top = x.scatter_reduce(0, x.long() * 0, x // 2, "amax", include_self=False)
        words = (x.int() * -99).view(torch.int8) + 1
        return top, words, x.any(1), x.all(), x - 200, x * x, x >> 1, -x, x // 7, x.sum(0), x > 127, y.to(E4M3).float()

    x = torch.tensor([[0, 0], [3, 255]], dtype=torch.uint8, device=compiler.device)
    y = normal(compiler, 64) * 50
    torch.testing.assert_close(compiler(function)(x, y), function(x, y), rtol=0, atol=0)


class Mlp(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.down = torch.nn.RMSNorm(width), torch.nn.Linear(width, width)
        self.gate, self.up = (torch.nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, x):
        x = self.norm(x)
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


def fp8(ao, granularity):
    return ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity)


# Each makes a config, and says how many kernels the model may take, and whether torchao needs a GPU for it.
CONFIGS = {
    "int8 weights": (lambda ao: ao.Int8WeightOnlyConfig(), 3, False),
    "fp8 weights": (lambda ao: ao.Float8WeightOnlyConfig(), 3, False),
    "int4 in bytes": (lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)), 3, False),
    "int8": (lambda ao: ao.Int8DynamicActivationInt8WeightConfig(), 4, False),
    "int4": (lambda ao: ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"), 3, True),
    "fp8 by rows": (lambda ao: fp8(ao, ao.PerRow()), 4, True),
    "fp8 by tensor": (lambda ao: fp8(ao, ao.PerTensor()), 5, True),
    "fp8 by blocks": (lambda ao: fp8(ao, [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]), 5, True),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_torchao_models(compiler, name):
    ao, (config, kernels, needs_gpu) = pytest.importorskip("torchao.quantization"), CONFIGS[name]
    if needs_gpu and compiler.device == "cpu":
        pytest.skip("torchao runs this only on a GPU")
    width = 1024 if needs_gpu else 128  # torchao pads int4 weights to 1,024
    model, x = Mlp(width).to(compiler.device, torch.bfloat16), normal(compiler, 2, 24, width)
    ao.quantize_(model, config(ao))
    assert_close(compiler(model)(x), model(x), 5e-2 if kernels > 3 else 2e-2)
    assert len(compiler.programs) == 1 and compiler.kernels()["gemm"] == 2 and compiler.kernels().total() <= kernels


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_the_generation_example_gives_eagers_tokens(compiler, format, monkeypatch):
    from tests.frontends.decoders import prompts, tiny

    monkeypatch.syspath_prepend(ROOT / "examples")
    model, request = tiny("llama", compiler.device), prompts([5], compiler.device) | {"max_new_tokens": 6}
    importlib.import_module("quantised.modules").quantise(model.base_model, format)
    result = model.generate(**request, custom_generate=importlib.import_module("opfuse.hf").generate)
    assert torch.equal(result, model.generate(**request))
    decoded = [op for each in compiler.programs for op in each.module.walk() if getattr(op, "has_factor_regions", 0)]
    assert len(decoded) == 4 * model.config.num_hidden_layers


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_the_generation_script_runs_a_saved_model_on_the_gpu(hopper, format, tmp_path, monkeypatch, capsys):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    from tests.frontends.decoders import tiny, transformers

    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(99)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w1", model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.save_pretrained(tmp_path)
    tiny("llama", hidden_size=256, intermediate_size=384, head_dim=64).save_pretrained(tmp_path)
    options = "--model", str(tmp_path), "--quantise", format, "--check"
    monkeypatch.setattr(sys, "argv", ["generate.py", "w5 w17 w3 w80 w41", *options])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
    assert "on cuda\neager torch gives the same tokens" in capsys.readouterr().out


class Foreign:
    """An array of a library that opfuse knows only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("dtype, name", [(E4M3, "f8E4M3FN"), (torch.float8_e5m2, "f8E5M2"), (torch.uint8, "ui8")])
def test_bytes_pass_through_dlpack(compiler, dtype, name):
    x = (normal(compiler, 4, 6).abs() * 20).to(dtype).T
    program = opfuse.compile(trace(lambda ops, x: ops.concat(x, x, axis=0), f"6x4x{name}"), target=compiler.device)
    result = program(Foreign(x))
    result = torch.from_dlpack(result if name == "ui8" else dlpack._Fp8(result, ELEMENT[name]))
    assert result.dtype is dtype and torch.equal(result.float(), torch.cat([x.float()] * 2))


def _by_blocks(x, x_scale, weight, scale, block_size=128):
    values = x.float() * x_scale.view(len(x), -1).repeat_interleave(block_size, 1)
    return (values @ (weight.float() * spread(scale, *weight.shape)).T).bfloat16()


def _by_rows(x, weight, x_scale, scale, bias=None, use_fast_accum=True):
    return (x.float() @ weight.float().T * x_scale.view(-1, 1) * scale.view(-1) + bias).bfloat16()


def _from_pairs(x, pairs, scale, offset):
    codes = torch.stack([pairs << 4 >> 4, pairs >> 4], -1).view(len(pairs), len(scale), -1)
    return x @ (codes * scale.T[..., None] + offset.T[..., None]).flatten(1).T


# These need a GPU, or a library that is seldom installed, so each gets a stand-in with its schema.
LIBRARY_OPS = {
    "ao::blockwise_fp8_gemm": (_by_blocks, "int block_size=128", "4x256xf8E4M3FN 8x1xf32 256x256xf8E4M3FN 2x2xf32"),
    "mslk::f8f8bf16_rowwise": (
        _by_rows,
        "Tensor? bias=None, bool use_fast_accum=True",
        "4x64xf8E4M3FN 32x64xf8E4M3FN 4x1xf32 32x1xf32 32xbf16",
    ),
    "mslk::bf16i4bf16_rowwise": (_from_pairs, "", "4x256xbf16 32x128xi8 2x32xbf16 2x32xbf16"),
}


@pytest.mark.parametrize("name", LIBRARY_OPS)
def test_the_products_that_torchao_calls(compiler, name):
    (namespace, _, short), (function, options, types) = name.partition("::"), LIBRARY_OPS[name]
    if hasattr(getattr(torch.ops, namespace), short):
        pytest.skip("its library has defined it")
    operands = [Torch().from_host(random(type), None).to(compiler.device) for type in types.split()]
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define(f"{short}(Tensor a, Tensor b, Tensor c, Tensor d{options and ', '}{options}) -> Tensor")
        library.impl(short, function, "CompositeExplicitAutograd")
        result = compiler(lambda *given: getattr(getattr(torch.ops, namespace), short)(*given))(*operands)
    assert_close(result, function(*operands), 1e-2)
    assert compiler.kernels() == {"gemm": 1}
