"""Writes stored/: small layers that each format's own library has packed, an input `x`, and that library's result `y`.

    pip install --no-deps auto-gptq autoawq bitsandbytes compressed-tensors loguru accelerate psutil
    python -m tests.formats.regenerate

A file is named for its program in examples/quantised, and for its function if that is not @main.
"""

import importlib.util
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

STORED = Path(__file__).parent / "stored"
N, K, GROUP = 32, 256, 128


def activations(dtype):
    """Returns rows that FP8 holds exactly, whether they are scaled as a whole or in groups."""
    codes = (torch.randn(3, K) * 100).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    codes[:, ::GROUP] = 448
    return (codes / 256).to(dtype)


def with_result(tensors, weight, dtype=torch.bfloat16):
    x = activations(dtype)
    return tensors | {"x": x, "y": x.float() @ weight.float().T}


def on_a_grid(groups):
    """Returns a linear layer that 4-bit codes hold exactly, and its scales and zero points as [N, groups]."""
    scales, zeros = (torch.rand(N, K // GROUP) / 8 + 0.01).half(), torch.randint(1, 16, (N, K // GROUP))
    linear = torch.nn.Linear(K, N, bias=False, dtype=torch.float16)
    linear.weight.data = (torch.randint(16, (N, K)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def gptq(groups):
    # The package does not import with today's transformers, but its layer does.
    folder = Path(importlib.util.find_spec("auto_gptq").origin).parent
    layer = runpy.run_path(str(folder / "nn_modules/qlinear/qlinear_cuda.py"))["QuantLinear"](4, GROUP, K, N, False)
    layer.pack(*on_a_grid(groups), groups.int())
    x = activations(torch.float16)
    return layer.state_dict() | {"x": x, "y": layer(x).float()}


def awq():
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))  # without its models
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    linear, scales, zeros = on_a_grid(torch.arange(K) // GROUP)
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP).T
    return with_result(layer.state_dict(), weight, torch.float16)


def compressed_tensors(format, **arguments):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    weight = (torch.randn(N, K) + 0.3).bfloat16()
    groups = weight.view(N, -1, arguments.get("group_size", K))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    return with_result(stored, compressor.decompress(dict(stored), scheme)["weight"])


def fp8_blocks(**options):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(GROUP, GROUP), **options))
    weight = torch.randn(2 * GROUP, K) * torch.linspace(0.1, 3, 2 * GROUP)[:, None] * torch.linspace(1, 4, K)
    stored = {name.rpartition(".")[2]: x for name, x in Fp8Quantize(quantizer).convert({"a.weight": [weight]}).items()}
    return with_result(stored, Fp8Dequantize(quantizer)._dequantize_one(stored["weight"], stored["weight_scale_inv"]))


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (N, K // 32), dtype=torch.uint8)
    return with_result(
        {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks[None], scales[None])[0].T
    )


def nf4():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(torch.randn(N, K), blocksize=64, quant_type="nf4")
    stored = {"weight": packed.view(N, -1), "absmax": state.absmax.view(N, -1), "quant_map": state.code}
    return with_result(stored, dequantize_4bit(packed, state))


def main():
    torch.manual_seed(0)
    groups, packed = torch.arange(K) // GROUP, {"num_bits": 4, "strategy": "group", "group_size": GROUP}
    library = "compressed-tensors"
    layers = {
        "gptq": ("auto-gptq", gptq(groups)),
        "gptq.act_order": ("auto-gptq", gptq(groups[torch.randperm(K)])),
        "awq": ("autoawq", awq()),
        "compressed_tensors": (library, compressed_tensors("pack-quantized", **packed)),
        "compressed_tensors.asymmetric": (library, compressed_tensors("pack-quantized", symmetric=False, **packed)),
        "int8": (library, compressed_tensors("int-quantized", num_bits=8, strategy="channel")),
        "fp8_rows": (library, compressed_tensors("float-quantized", num_bits=8, type="float", strategy="channel")),
        "fp8_blocks": ("transformers", fp8_blocks()),
        "mxfp4": ("transformers", mxfp4()),
        "nf4": ("bitsandbytes", nf4()),
        "fp8_blocks.e8m0": ("transformers", fp8_blocks(scale_fmt="ue8m0")),
    }
    for name, (source, tensors) in layers.items():
        contiguous = {key: each.contiguous() for key, each in tensors.items()}
        save_file(contiguous, STORED / f"{name}.safetensors", {"library": f"{source} {version(source)}"})


if __name__ == "__main__":
    main()
