"""How CUDA plans quantised products, and that their kernels build with no spill."""

import random
from functools import cache

import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.backends.cuda.kernels.gemm.quantised.indices import Index, fold
from opfuse.program import entry_function
from tests.programs import trace
from tests.quantised_formats import FORMATS, experts, linear, turned
from tests.unit.test_kernels_build import build, pytestmark  # noqa: F401
from tests.unit.test_plans import contiguous, planner

FP8 = {"codes_of_a": "f8E4M3FN", "block": 128}


def layer(name, m, **of_a):
    body, types = linear(name, m, 14336, 4096, **of_a)
    return body, *(each.split(":")[0] for each in types)


@pytest.mark.parametrize(
    "name, m, of_a, target, kernel",
    [
        ("gptq", 16, {}, "sm_80", "mma_16x"),
        ("mxfp4", 1, {}, "sm_90a", "mma_8x"),
        ("int4_zeros", 256, {}, "sm_90a", "wgmma_"),
        ("fp8_blocks", 4096, FP8, "sm_90a", "256"),
    ],
)
def test_a_layer_builds_cleanly(name, m, of_a, target, kernel):
    (built,) = build(trace(*layer(name, m, **of_a)), target)
    assert kernel in built


@pytest.mark.parametrize("tokens", [2, 32, 256, 1024, 32768])
@pytest.mark.parametrize("name, k", [("mxfp4", 2880), ("fp8_blocks", 1408), ("int4_zeros", 1024), ("mxfp4", 1440)])
def test_quantised_experts_gather_and_multiply_in_one_launch(name, k, tokens):
    assert len(gated_experts(name, k).plan(_layouts(name, k, tokens), DeviceInfo()).launches) == 1


@pytest.mark.parametrize("tokens, kernel", [(36, "mixed_16x"), (600, "mixed_160x")])
def test_quantised_experts_build_cleanly(tokens, kernel):
    body, types = experts("mxfp4", tokens, 2, 9, 16384, 128)
    (built,) = build(trace(body, *(each.split(":")[0] for each in types)), "sm_90a")
    assert kernel in built


@cache
def gated_experts(name, k):
    def body(ops, rows, offsets, x, *stored):
        stacked = turned(ops, FORMATS[name].decode(ops, 16 * 1024, k, "bf16", *stored))
        weights = ops.transpose(ops.reshape(stacked, type=f"16x1024x{k}xbf16"), perm=[0, 2, 1])
        y = ops.grouped_matmul(ops.take(x, rows, axis=0), weights, offsets)
        return ops.mul(ops.silu(ops.slice(y, axis=1, stop=512)), ops.slice(y, axis=1, start=512))

    stored = (each.split(":")[0] for each in FORMATS[name].types(16 * 1024, k, "bf16"))
    return planner(body, "?xi32", "17xi32", f"?x{k}xbf16", *stored)


def _layouts(name, k, tokens):
    stored = (tuple(map(int, each.split("x")[:2])) for each in FORMATS[name].types(16 * 1024, k, "bf16"))
    return list(map(contiguous, [(4 * tokens,), (17,), (tokens, k), *stored]))


def test_fp8_gates_and_ups_are_read_where_they_are():
    body, types = experts("fp8_blocks", 512, 1, 8, 512, 256, codes_of_a="f8E4M3FN")
    assert len(planner(body, *types).main_plan(DeviceInfo()).launches) == 1


def test_a_concat_of_looked_up_nibbles_decodes_only_the_part_that_it_picks():
    def body(ops, x, pairs, table):
        low, high = getattr(ops, "and")(pairs, ops.constant(15, "ui8")), ops.shift_right(pairs, ops.constant(4, "ui8"))
        values = ops.concat(*(ops.take(table, each, axis=0) for each in (low, high)), axis=2)
        return ops.matmul(x, turned(ops, ops.reshape(values, type="4096x1024xbf16")))

    (launch,) = planner(body, "1x1024xbf16", "4096x512x1xui8", "16xbf16").main_plan(DeviceInfo()).launches
    assert "load_or_zero" not in launch.variant.source.partition("void fetch")[2]


@pytest.mark.parametrize("device", [DeviceInfo("sm_80"), DeviceInfo(), DeviceInfo(multiprocessors=8)])
@pytest.mark.parametrize("name", ["awq", "fp8"])
def test_few_rows_never_store_the_weight(name, device):
    plan = planner(*layer(name, 8)).main_plan(device)
    assert len(plan.launches) <= 2
    assert max(buffer.count for buffer in plan.buffers if buffer) <= 8 * 8 * 14336


@pytest.mark.parametrize(
    "name, step", [*((name, "codes_minus") for name in ("int4", "gptq", "awq", "tinygemm")), ("mxfp4", "fp4_pair")]
)
def test_common_formats_are_decoded_in_pairs_with_no_late_load(name, step):
    (launch,) = planner(*layer(name, 8)).main_plan(DeviceInfo()).launches
    decode = launch.variant.source.partition("void look_up")[2]
    assert step in decode and "op::mul" not in decode and "load_or_zero" not in decode


@pytest.mark.parametrize("name, constants, copies", [("awq", 3, 1), ("awq", 0, 0), ("gptq", 3, 0), ("tinygemm", 2, 0)])
def test_only_constant_codes_in_a_slow_order_are_repacked(name, constants, copies):
    body, *types = layer(name, 8)
    opfuse.Pipeline("to-cuda").run(module := opfuse.parse(trace(body, *types)))
    layouts = [contiguous(tuple(map(int, each.split("x")[:-1]))) for each in types]
    given = len(layouts) - constants
    plan = Planner(entry_function(module), CUDA_KERNELS, None, layouts[given:]).plan(layouts[:given], DeviceInfo())
    assert [buffer.count for buffer in plan.buffers if buffer and buffer.is_derived] == [14336 * 4096 // 2] * copies
    assert not copies or "fetch_bytes<16>" in plan.launches[0].variant.source


def test_codes_that_a_reshape_reads_are_multiplied_where_they_are():
    def body(ops, q, s, w, ws):
        a = ops.dequantize(ops.reshape(q, type="64x512xf8E4M3FN"), s, block=[1, 128], to="bf16")
        w = ops.slice(ops.dequantize(w, ws, block=[128, 128], to="bf16"), axis=0, start=64)
        return ops.matmul(a, turned(ops, w))

    plan = planner(body, "64x4x128xf8E4M3FN", "64x4xf32", "256x512xf8E4M3FN", "2x4xf32").main_plan(DeviceInfo())
    assert [launch.variant.header for launch in plan.launches] == ["kernels/gemm/quantised/mainloop_promoting.cuh"]


def test_storing_a_weight_for_few_rows_is_reported():
    def body(ops, x, q, s):
        return ops.matmul(x, turned(ops, ops.dequantize(q, s, block=[1, 16], to="bf16")))

    (remark,) = planner(body, "1x77xbf16", "41x77xi8", "41x5xbf16").main_plan(DeviceInfo()).slow_paths()
    assert "stores its quantised factor" in remark.message


def test_index_arithmetic_holds_at_every_origin():
    draw = random.Random(0)
    meanings = {"add": int.__add__, "mul": int.__mul__, "div": int.__floordiv__, "rem": int.__mod__}
    for _ in range(300):
        step = draw.choice([1, 2, 8, 12, 32])
        index = Index.of(draw.randrange(40), "k", step, 15 * step).plus(Index.of(0, "t", 2, 6))
        values = {(k, t): k + t + index.offset for k in range(0, 16 * step, step) for t in (0, 2, 6)}
        for op, number in ((draw.choice(list(meanings)), draw.choice([1, 2, 3, 4, 8, 24, 128])) for _ in range(4)):
            index = fold(op, index, Index(number))
            values = {origin: meanings[op](value, number) for origin, value in values.items()}
        for (k, t), value in values.items():
            assert eval(str(index).replace("u", "").replace("/", "//"), {"k": k, "t": t}) == value <= index.greatest
            assert (value - index.offset) % (index.step or 1) == 0
