"""NVRTC needs no GPU, so every example's kernels are built here, and the tuned ones must come out clean."""

import importlib.util
import os
import struct
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.cuda import assemble
from opfuse.backends.cuda.driver.nvrtc import compile_source, compile_variants
from opfuse.backends.cuda.families import CUDA_KERNELS, TARGETS
from opfuse.backends.cuda.kernels.gemm.tiles import Tiling
from opfuse.cli import opt
from opfuse.text.module import functions
from tests.attention_regions import attention
from tests.gpu.test_attention_regions import same_document
from tests.gpu.test_gemm import force_tiling, layer
from tests.gpu.test_grouped import gated
from tests.gpu.test_projections import projection, qkv
from tests.programs import CASES, ROOT, trace
from tests.reversed_scheduler import reverse_the_tiles

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the cuda12 or cuda13 extra")
EXAMPLES = sorted((ROOT / "examples").rglob("*.mlir"))
AMPERE_EXAMPLES = EXAMPLES if os.environ.get("OPFUSE_TEST_EXAMPLES") else EXAMPLES[::2]


def build(text, target, **machine):
    """The names of the tuned kernels."""
    module = opfuse.parse(text)
    opfuse.Pipeline("to-cuda", target=target).run(module)
    plans = [Planner(function, CUDA_KERNELS).main_plan(DeviceInfo(target, **machine)) for function in functions(module)]
    built = compile_variants((launch.variant for plan in plans for launch in plan.launches), target)
    assert [line for variant, binary in built.items() if variant.is_tuned for line in binary.slowdowns()] == []
    return [variant.name for variant in built if variant.is_tuned]


@pytest.mark.parametrize(
    "path, target",
    # The GPU tests run each case on both targets.
    [*product(EXAMPLES, ["sm_90a"]), *product(AMPERE_EXAMPLES, ["sm_80"]), *zip(CASES, cycle(TARGETS))],
    ids=lambda each: getattr(each, "stem", each),
)
def test_it_builds_with_no_spill_and_no_serialised_wgmma(path, target):
    build(path.read_text(), target)


def test_no_two_headers_define_one_name():
    """`--emit cuda` puts any of them in one source."""
    root, texts = Path(assemble.__file__).parent, {}
    for path in sorted(root.glob("kernels/**/*.cuh")):
        assemble._add_header(path.relative_to(root).as_posix(), texts)
    assert compile_source("\n".join(texts.values()), "sm_90a", "ptx").contents


def test_the_decoder_layer_takes_all_three_fast_paths():
    names = " ".join(build((ROOT / "examples" / "decoder_layer.mlir").read_text(), "sm_90a"))
    assert all(name in names for name in ("scan_", "attention_packed_d64", "gemm_add_128x", "gemm_silu_mul_128x"))


def test_experts_with_alternating_gate_and_up_are_clean():
    types = "2048x2880xbf16", "4096xi32", "8x2880x5760xbf16", "8x5760xbf16"
    assert len(build(trace(gated(8, is_interleaved=True), *types), "sm_90a")) == 1


@pytest.mark.parametrize("features", [32, 64, 128, 256])
@pytest.mark.parametrize(
    "options", [{}, {"causal": "top_left", "window": 99, "softcap": 30.0}], ids=["plain", "options"]
)
def test_attention_is_clean_at_every_head_size(features, options):
    dense = trace(lambda ops, q: ops.attention(q, q, q, **options), f"?x?x8x{features}xbf16")
    packed = trace(lambda ops, q, at: ops.varlen_attention(q, q, q, at, at, **options), f"?x8x{features}xf16", "?xi32")
    assert build(dense, "sm_90a") + build(packed, "sm_90a") == [
        f"attention_{kind}_d{features}" for kind in ("dense", "packed")
    ]


@pytest.mark.parametrize(
    "target, queries, head, bias",
    [("sm_80", 999, "128xf32", None), ("sm_90a", 999, "512xbf16", None), ("sm_80", 1, "576xf16", None),
     ("sm_90a", 999, "128xbf16", "bf16")],
)  # fmt: skip
def test_attention_is_clean_in_f32_with_large_heads_and_with_a_dense_bias(target, queries, head, bias):
    types = [f"4x{queries}x8x{head}", f"4x1024x8x{head}", *([f"8x{queries}x1024x{bias}"] if bias else [])]
    assert len(build(trace(lambda ops, q, k, *bias: ops.attention(q, k, k, *bias), *types), target)) == 1


@pytest.mark.parametrize(
    "target, features, is_padded", [("sm_80", 128, False), *product(["sm_90a"], [64, 128], [0, 1])]
)
def test_attention_is_clean_with_fills_and_a_run_time_scale(target, features, is_padded):
    def body(ops, q, padding, scale):
        fill, scores = ops.constant(-1e9, "bf16"), ops.matmul(q, ops.transpose(q, perm=[0, 1, 3, 2]))
        if is_padded:
            scores = ops.select(padding, fill, ops.div(scores, scale))
        rows, columns = (ops.iota(axis=axis, type="2048x2048xi32") for axis in (0, 1))
        return ops.matmul(ops.softmax(ops.select(ops.compare(rows, columns, predicate="ge"), scores, fill), axis=-1), q)

    assert len(build(trace(body, f"2x8x2048x{features}xbf16", "2x1x1x2048xi1", "bf16"), target)) == 1


@pytest.mark.parametrize("target, fill", [("sm_80", None), ("sm_90a", -1e9)])
def test_attention_is_clean_with_a_table_of_blocks_and_sinks(target, fill):
    x, mask = np.empty((1, 4096, 8, 128), np.float16), same_document(np.arange(4096))
    text, _ = attention("dense", x, x, x, mask=mask, sinks=x[0, 0, :, 0], causal="top_left", fill=fill, lse=False)
    assert len(build(text, target)) == 1


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("operand, result", [("i8", "i32"), ("f32", "f32")])
def test_integers_and_tf32_reach_tensor_cores(target, operand, result):
    assert build(trace(lambda ops, a: ops.matmul(a, a, to=result), f"?x?x{operand}"), target, tf32=True)


@pytest.mark.parametrize(
    "target, element, is_deferred", [("sm_80", "f16", False), ("sm_90a", "f16", False), ("sm_90a", "bf16", True)]
)
def test_a_gemm_builds_with_a_scheduler_from_outside(monkeypatch, target, element, is_deferred):
    reversed_schedulers = reverse_the_tiles(monkeypatch)
    (name,) = build(trace(layer, *(f"{shape}x{element}" for shape in ("?x?", "?x?", "?", "?x?"))), target)
    assert reversed_schedulers and name.endswith("_deferred") == is_deferred


def test_a_bias_before_rope_does_not_spill_in_the_widest_tile(monkeypatch):
    force_tiling(monkeypatch, Tiling(128, 256))
    arguments = projection(256, 128)
    assert build(trace(qkv(arguments, theta=1e4), *arguments), "sm_90a") == ["gemm_rope_add_put_128x256"]


def test_a_spill_is_noticed():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    for _ in ("compiled", "from the cache"):
        assert "crowded" in compile_source(source, "sm_90a").slowdowns()[0]


def test_a_serialised_wgmma_is_noticed():
    headers = "".join(
        (ROOT / "opfuse/backends/cuda/device" / f"{name}.cuh").read_text()
        for name in ("core", "threads", "shared_tiles", "wgmma")
    )
    source = "\n".join(line for line in headers.splitlines() if not line.startswith(("#include", "#pragma once")))
    source += """
    extern "C" __global__ void impatient(float* out, u64 a) {
      float sums[16] = {};
      wgmma::fence();
      wgmma::multiply<f16, true, true>(sums, a, a, 1);
      sums[0] += out[1];
      wgmma::multiply<f16, true, true>(sums, a, a, 1);
      wgmma::commit();
      out[0] = sums[0];
    }"""
    assert any("wgmma" in line or "GMMA" in line for line in compile_source(source, "sm_90a").slowdowns())


def test_the_command_writes_whole_cubins_and_ptx(tmp_path):
    for form in ("cubin", "cubin", "ptx"):  # the second comes from the cache
        assert (
            opt.main([str(ROOT / "examples/residual.mlir"), "--to-cuda", "--emit", form, "-o", str(tmp_path / form)])
            == 0
        )
    cubin = (tmp_path / "cubin").read_bytes()
    (segments,), (size, count) = struct.unpack_from("<Q", cubin, 32), struct.unpack_from("<HH", cubin, 54)
    assert cubin.startswith(b"\x7fELF") and len(cubin) >= segments + size * count
    ptx = (tmp_path / "ptx").read_text()
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx and "\0" not in ptx
    assert "griddepcontrol.wait" in ptx  # the launch lets it start early, so NVRTC must know that this is Hopper


def test_a_gpu_that_nvrtc_does_not_know_gets_one_line():
    with pytest.raises(opfuse.OpfuseError, match=r"^error: NVRTC [\d.]+ is older than this GPU, sm_990; install"):
        compile_source("", "sm_990")
