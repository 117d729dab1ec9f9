"""The GEMM for up to 16 rows, and the norms and the quantising that it absorbs."""

import random as python_random

import pytest

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.cuda.kernels.gemm.few_rows import configs, launch
from tests.gpu.test_gemm import gated, laid_out, layer, layer_arguments
from tests.gpu.test_head_work import attention_input, on_part, rotate_half
from tests.gpu.test_projections import projection, qkv
from tests.gpu.test_quantised_products import check_linear
from tests.programs import random, trace
from tests.quantised_formats import FORMATS
from tests.unit.test_plans import planner


def weight(k, n, seed=0, element="bf16"):
    return laid_out(random(f"{k}x{n}x{element}", seed, k**-0.5), "transposed")


def draw_configs(monkeypatch, seed):
    """Makes the planner pick any config that fits. Returns the list of those that it picked."""
    picked = []

    def one(sizes, device):
        fitting = list(configs.candidates(sizes, device)) or pytest.skip("no config fits these sizes on this target")
        picked.append(python_random.Random(seed).choice(fitting))
        return picked[-1:]

    monkeypatch.setattr(configs, "ranked", one)
    monkeypatch.setattr(launch, "_is_faster", lambda *_: True)
    return picked


def behind_a_kernel(body):
    """Weights are loaded early only after another launch of the call."""
    return lambda ops, x, *rest: body(ops, ops.cumsum(x, axis=0), *rest)


@pytest.mark.parametrize("seed", range(12))
def test_any_config_with_a_bias_and_a_residual(gpu, monkeypatch, seed):
    picked, draw = draw_configs(monkeypatch, seed), python_random.Random(seed)
    m, n, k = draw.randint(1, 16), draw.choice([333, 896, 1002]), draw.choice([896, 1000, 2048, 4864])
    a, b, *others = layer_arguments(m, n, k, draw.choice(["bf16", "f16"]))
    gpu.check(behind_a_kernel(layer) if seed % 2 else layer, a, laid_out(b, "transposed"), *others)
    assert picked


@pytest.mark.parametrize("seed, rows", [(0, 1), (1, 3), (2, 8), (3, 13)])
def test_any_config_of_a_gated_pair(gpu, monkeypatch, seed, rows):
    picked = draw_configs(monkeypatch, seed)
    gpu.check(behind_a_kernel(gated), random(f"{rows}x1088xbf16", scale=0.3), weight(1088, 700), weight(1088, 700, 1))
    assert picked


@pytest.mark.parametrize("seed, rows, k", [(0, 1, 1280), (1, 6, 1000), (2, 16, 3072)])
def test_weights_that_are_not_k_major(gpu, monkeypatch, seed, rows, k):
    picked, (x, w, *others) = draw_configs(monkeypatch, seed), layer_arguments(rows, 808, k)
    gpu.check(behind_a_kernel(layer), x, w, *others)
    gpu.check(gated, x, w, laid_out(w, "padded"))
    arguments = projection(rows, 64, layout="packed", hidden=k)
    gpu.check_text(trace(qkv(arguments, theta=1e4), *arguments, donate=[7, 8]), *arguments)
    assert len(picked) >= 3


@pytest.mark.parametrize("rows", [1, 11])
@pytest.mark.parametrize("features, interleaved", [(128, False), (80, False), (96, False), (20, False), (32, True)])
def test_any_config_finds_ropes_partners(gpu, monkeypatch, rows, features, interleaved):
    picked, arguments = draw_configs(monkeypatch, rows + features), projection(rows, features, hidden=4096)
    gpu.check_text(trace(qkv(arguments, theta=5e5, interleaved=interleaved), *arguments, donate=[7, 8]), *arguments)
    assert picked


def rms_normed(ops, x, scale, _shift, w):
    return ops.add(ops.matmul(ops.rms_norm(x, scale, eps=1e-5), w), ops.slice(x, axis=-1, stop=1))


def layer_normed(ops, x, scale, shift, w):
    return ops.matmul(ops.layer_norm(x, scale, shift, eps=1e-5), w)


def added_and_normed(ops, x, scale, shift, w):
    normed = ops.rms_norm(total := ops.add(x, shift), scale, eps=1e-5)
    return ops.matmul(normed, w), total, normed


def weighted(ops, x, _scale, _shift, w):
    return ops.matmul(ops.softmax(x, axis=-1), w)


NORMS = [rms_normed, layer_normed, added_and_normed, weighted]


def norm_arguments(rows, k, n=520):
    return random(f"{rows}x{k}xbf16"), random(f"{k}xbf16", 1), random(f"{k}xbf16", 2), weight(k, n)


@pytest.mark.parametrize("body", NORMS)
@pytest.mark.parametrize("rows, k", [("1", 4096), ("3x1", 1000), ("7", 896), ("16", 512), ("16", 4096)])
def test_the_reduction_before_a_product(gpu, monkeypatch, body, rows, k):
    if NORMS.index(body) % 2:
        draw_configs(monkeypatch, k)
    gpu.check(body, *norm_arguments(rows, k))


def test_weights_that_the_call_writes_are_not_loaded_early(gpu):
    def body(ops, x, w):
        return ops.matmul(x, ops.transpose(ops.cumsum(w, axis=0), perm=[1, 0]))

    gpu.check(body, random("2x1024xbf16"), random("2048x1024xbf16", scale=0.001))


@pytest.mark.parametrize(
    "batch, size, norm, turned",
    [(1, 128, "rms", 128), (5, 256, "gemma", 256), (16, 64, "layer", 64), (3, 128, "none", 96)],
)
def test_head_norms_and_partial_rope(gpu, monkeypatch, batch, size, norm, turned):
    picked, rope = draw_configs(monkeypatch, batch), rotate_half if turned == size else on_part(rotate_half)
    text, arguments = attention_input(batch, 1, size, norm, rope, turned, hidden=1024)
    gpu.check_text(text, *arguments)
    assert picked


E4M3 = "f8E4M3FN"


@pytest.mark.parametrize(
    "name, element, codes_of_a, block, m, k",
    [
        ("int8", "bf16", None, 0, 1, 4096),
        ("int8_blocks", "f16", None, 0, 13, 1424),
        ("fp8", "f16", None, 0, 5, 1040),
        ("fp8_blocks", "bf16", None, 0, 3, 4864),
        ("fp8", "bf16", E4M3, 0, 16, 4112),
        ("fp8_blocks", "bf16", E4M3, 128, 1, 8320),
        ("fp8_blocks", "f16", E4M3, 128, 11, 2048),
        ("e5m2", "bf16", E4M3, 128, 7, 1424),
        ("int8_blocks", "bf16", "i8", 128, 4, 896),
    ],
)
def test_any_config_on_codes(gpu, monkeypatch, name, element, codes_of_a, block, m, k):
    picked = draw_configs(monkeypatch, m)
    check_linear(gpu, name, m, 333, k, element, **({"codes_of_a": codes_of_a, "block": block} if codes_of_a else {}))
    assert picked


def quantised_and_gated(rows, k, n, group):
    """Quantises x by row, after a norm, or else in groups. The codes and the scales are results too."""
    weights = FORMATS["fp8_blocks" if group else "fp8"]

    def body(ops, x, gain, *stored):
        wide = ops.cast(
            ops.reshape(x, type=f"{rows}x{k // group}x{group}xbf16") if group else ops.rms_norm(x, gain, eps=1e-5),
            to="f32",
        )
        scales = ops.div(ops.reduce(ops.abs(wide), kind="max", axes=[-1], keepdims=True), ops.constant(448, "f32"))
        codes = ops.reshape(ops.cast(ops.div(wide, scales), to=E4M3), type=f"{rows}x{k}x{E4M3}")
        scales = ops.reshape(scales, type=f"{rows}x{k // (group or k)}xf32")
        a = ops.dequantize(codes, scales, block=[1, group], to="bf16")
        gate, up = (ops.matmul(a, weights.decode(ops, n, k, "bf16", *stored[i : i + 2])) for i in (0, 2))
        return ops.mul(ops.silu(gate), up), codes, scales

    stored = *weights.stored(n, k), *weights.stored(n, k, seed=2)
    return body, (random(f"{rows}x{k}xbf16"), random(f"{k}xbf16", 1), *stored)


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("rows, k", [(1, 4096), (1, 2944), (3, 1152), (7, 896), (16, 384)])
def test_the_quantising_before_a_product(gpu, monkeypatch, rows, k, group):
    picked, (body, arguments) = draw_configs(monkeypatch, k + group), quantised_and_gated(rows, k, 520, group)
    gpu.check(body, *arguments)
    plan = planner(body, *arguments).main_plan(DeviceInfo(gpu.target))
    assert len(plan.launches) == 1 + bool(picked[-1].window)
