"""CUDA's main loops for quantised factors, on given codes. Each is forced, on sizes that leave ragged edges."""

import re

import numpy as np
import pytest

from opfuse.backends.base.plan import Plan
from opfuse.backends.cuda.kernels.gemm.quantised import mixed_input
from tests.gpu.test_gemm import laid_out
from tests.gpu.test_projections import projection, qkv
from tests.programs import ELEMENT, assert_matches_reference, random, trace
from tests.quantised_formats import FORMATS, FP4, codes, experts, linear, turned

MMA, WGMMA, MIXED, STAGES, STORED = "mma_", "wgmma_", "mixed_", r"\w+decoders", "stored"
E4M3 = "f8E4M3FN"


@pytest.fixture
def force(monkeypatch):
    """`force(pattern)` makes the planner take the best config whose label starts so, and holds it to having one."""
    choose, chosen = Plan.choose, []

    def forced(pattern):
        def matching(plan, problem, options):
            found = {label: each for label, each in options.items() if re.match(pattern, label)}
            chosen.extend(found)
            return choose(plan, problem, found or options)

        monkeypatch.setattr(Plan, "choose", matching)

    yield forced
    assert chosen or Plan.choose is choose, "no config matched"


def skip_before_hopper(gpu, pattern):
    if any(word in pattern for word in ("decoders", WGMMA, MIXED)) and gpu.target != "sm_90a":
        pytest.skip("this main loop needs Hopper")


def check_linear(gpu, name, m, n, k, element="bf16", **of_a):
    body, types = linear(name, m, n, k, element, **of_a)
    given = [random(type, 1, 0.1) for type in types[:2]]
    given += [codes(type, 7) for type in types[2:4]] if of_a else [random(types[2])]
    gpu.check(body, *given, *FORMATS[name].stored(n, k, element))


@pytest.mark.parametrize("pattern, m", [(MMA, 3), (WGMMA, 70), (STAGES, 70), (STORED, 70)])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(gpu, force, name, pattern, m):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    check_linear(gpu, name, m, 328, 1408)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "tinygemm"])
def test_every_format_whose_codes_can_be_staged(hopper, force, name):
    force(MIXED)
    check_linear(hopper, name, 270, 352, 1408)


@pytest.mark.parametrize("name, k", [("mxfp4", 1440), ("int8_columns", 272), ("gptq", 544), ("fp8_blocks", 2880)])
def test_a_stage_may_have_any_depth_that_divides_k(hopper, force, name, k):
    force(MIXED)
    check_linear(hopper, name, 300, 208, k)


@pytest.mark.parametrize("pattern", [MMA, WGMMA, STAGES])
@pytest.mark.parametrize("name", ["int4_zeros", "gptq", "awq", "int8_groups", "fp8", "e5m2", "mxfp4"])
def test_f16(gpu, force, name, pattern):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    check_linear(gpu, name, 13, 136, 640, "f16")


@pytest.mark.parametrize(
    "pattern, m, n, k",
    [
        (r"mma_8x16_4_warps\w+by_1", 1, 77, 8),
        (r"mma_8x32_4_warps\w+by_[2-8]", 8, 77, 4120),
        (r"mma_16x48_8_warps\w+by_1", 9, 200, 2880),
        (r"mma_32x16_8_warps", 70, 34, 4096),
        (r"wgmma_16x64_4_slices_by_1", 5, 77, 64),
        (r"wgmma_64x128_2_slices_by_[2-8]", 100, 200, 4160),
        (r"wgmma_128x256_1_slices_by_1", 300, 520, 1152),
        (r"wgmma_256x128", 257, 264, 2880),
        (r"mixed_160x192\w+_144_rows", 1100, 4000, 1024),
        (r"mixed_192x192\w+_192_rows", 2300, 2200, 512),
        (r"mixed_192x128", 385, 200, 2880),
        (r"16x112_3_decoders_1x1_by_1", 5, 16000, 328),
        (r"32x64_split_3_decoders", 31, 77, 4120),
        (r"64x128_3_decoders_1x1_by_[2-9]", 64, 200, 4120),
        (r"64x96_3_decoders_1x1_by_1", 200, 4000, 72),
        (r"128x128_2_decoders_1x1_by_1", 1100, 2200, 328),
        (r"128x64_split_2_decoders", 100, 264, 2880),
        (r"256x112_1_decoders", 2100, 2200, 200),
    ],
)
def test_tilings(gpu, force, pattern, m, n, k):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    check_linear(gpu, "int4", m, n, k)


@pytest.mark.parametrize("m, n, k", [(1, 264, 1024), (45, 77, 4112), (300, 520, 400), (1100, 2200, 384)])
@pytest.mark.parametrize(
    "name, codes_of_a, block",
    [("fp8", E4M3, 0), ("fp8_blocks", E4M3, 128), ("e5m2", E4M3, 128), ("int8", "i8", 0), ("int8_blocks", "i8", 128)],
)
def test_both_factors_are_codes(gpu, name, codes_of_a, block, m, n, k):
    check_linear(gpu, name, m, n, k, "bf16" if "int" in name else "f16", codes_of_a=codes_of_a, block=block)


@pytest.mark.parametrize(
    "pattern", ["16x96_1", "16x64_split", "128x192_1x1", "128x256_2x1", "192x128_1x1", "256x128_1x2", "256x112_1x1"]
)
@pytest.mark.parametrize("name, block", [("fp8", 0), ("fp8_blocks", 128)])
def test_tilings_of_fp8(hopper, monkeypatch, force, pattern, name, block):
    monkeypatch.setattr("opfuse.backends.cuda.kernels.gemm.configs._TRIED_WITH_MULTICAST", 1000)
    force(pattern)
    m, n, k = (13, 200, 1424) if pattern.startswith(("16x", "64x")) else (2100, 2248, 1040)
    check_linear(hopper, name, m, n, k, "f16", codes_of_a=E4M3, block=block)


@pytest.mark.parametrize("pattern, m, n", [("128x128_1x1_by_1", 1500, 1544), ("128x128_split_1x1_by_2", 300, 264)])
def test_a_narrow_tile_reads_block_scales_ahead(hopper, force, pattern, m, n):
    """K spans several chunks of scales, and ends within one. The second split starts within one."""
    force(pattern)
    check_linear(hopper, "fp8_blocks", m, n, 128 * 18 + 16, "f16", codes_of_a=E4M3, block=128)


@pytest.mark.parametrize("pattern, m", [(MMA, 2), (r"mma\w+by_[2-8]", 16), (WGMMA, 100), (MIXED, 300), (STAGES, 100)])
@pytest.mark.parametrize("gate, up", [("int4", "int4"), ("awq", "awq"), ("int4", "int8_groups")])
def test_a_gated_pair(gpu, force, gate, up, pattern, m):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    n, k = 224 if pattern == MIXED else 200, 2048
    first, second = FORMATS[gate].stored(n, k), FORMATS[up].stored(n, k, seed=5)

    def gated(ops, x, *stored):
        gates = FORMATS[gate].decode(ops, n, k, "bf16", *stored[: len(first)])
        ups = FORMATS[up].decode(ops, n, k, "bf16", *stored[len(first) :])
        return ops.mul(ops.silu(ops.matmul(x, gates)), ops.matmul(x, ups))

    gpu.check(gated, random(f"{m}x{k}xbf16"), *first, *second)


@pytest.mark.parametrize("pattern, rows", [(MMA, 1), (MMA, 19), (WGMMA, 40), (STAGES, 19), (STAGES, 300)])
@pytest.mark.parametrize("features", [128, 24])
def test_rope_and_append(gpu, force, pattern, rows, features):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    plain, k = projection(rows, features, hidden=384), 384
    widths = [each.shape[1] for each in plain[1:4]]
    stored = [each for seed, n in enumerate(widths) for each in FORMATS["int4"].stored(n, k, seed=2 * seed)]

    def body(ops, x, *rest):
        weights = (FORMATS["int4"].decode(ops, n, k, "bf16", *rest[2 * i : 2 * i + 2]) for i, n in enumerate(widths))
        return qkv(plain, theta=1e4)(ops, x, *weights, *rest[6:])

    arguments = [plain[0], *stored, *plain[4:]]
    gpu.check_text(trace(body, *arguments, donate=[10, 11]), *arguments)


@pytest.mark.parametrize("pattern", [MMA, WGMMA, STAGES, STORED])
@pytest.mark.parametrize("layout", ["transposed", "padded", "offset", "reversed", "stepped"])
def test_codes_in_any_layout(gpu, force, pattern, layout):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    body, types = linear("int4", 5, 72, 512)
    gpu.check(body, *(laid_out(each, layout) for each in [*map(random, types[:3]), *FORMATS["int4"].stored(72, 512)]))


@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize("name, layout", [("awq", None), ("mxfp4", "transposed"), ("fp8_blocks", "transposed")])
def test_constant_codes_that_lie_along_n_are_repacked(gpu, name, layout, m):
    body, types = linear(name, m, 328, 1408)
    given, (words, *rest) = list(map(random, types[:3])), FORMATS[name].stored(328, 1408)
    stored = [laid_out(words, layout) if layout else words, *rest]
    text = trace(body, *given, *stored)
    program = gpu.compile(text, constants={f"arg{3 + i}": gpu.place(each) for i, each in enumerate(stored)})
    assert_matches_reference(text, [*given, *stored], gpu.call(program, *given))


@pytest.mark.parametrize("rows_of_b", ["", "3x"])
@pytest.mark.parametrize("of_a", ["bf16", E4M3])
def test_batches(gpu, rows_of_b, of_a):
    block = [1] * bool(rows_of_b) + [128, 128]

    def body(ops, x, scales_of_x, q, s):
        x = ops.dequantize(x, scales_of_x, block=[1, 1, 1, 128], to="bf16") if of_a == E4M3 else x
        w = ops.dequantize(q, s, block=block, to="bf16")
        return ops.matmul(x, ops.transpose(w, perm=[0, 2, 1] if rows_of_b else [1, 0]))

    types = f"2x3x5x384x{of_a}", "2x3x5x3xf32", f"{rows_of_b}200x384x{E4M3}", f"{rows_of_b}2x3xf32"
    gpu.check(body, *(codes(type, seed) for seed, type in enumerate(types)))


@pytest.mark.parametrize("element, k", [("f64", 256), ("bf16", 77), ("bf16", 0)])
def test_what_no_main_loop_decodes_is_stored(gpu, element, k):
    def body(ops, x, q, s):
        return ops.matmul(x, turned(ops, ops.dequantize(q, s, block=[1, 16], to=element)))

    gpu.check(body, random(f"3x{k}x{element}"), codes(f"41x{k}xi8"), codes(f"41x{-(-k // 16)}x{element}"))


@pytest.mark.parametrize("pattern", [MMA, WGMMA, MIXED, STAGES, STORED])
@pytest.mark.parametrize("wide", ["bf16", "f16"])
@pytest.mark.parametrize("narrow", ["i8", "ui8", E4M3, "f8E5M2"])
def test_every_byte_is_decoded_exactly(gpu, force, narrow, wide, pattern):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    weight = np.zeros((256, 64), np.uint8)
    weight[np.arange(256), np.arange(256) % 64] = np.arange(256)
    weight, ones = (
        weight.view(ELEMENT[narrow].dtype),
        np.ones((300 if pattern == MIXED else 2, 64), ELEMENT[wide].dtype),
    )
    text = trace(lambda ops, x, w: ops.matmul(x, turned(ops, ops.cast(w, to=wide))), ones, weight)
    (result,) = gpu.call(gpu.compile(text), ones, weight)
    np.testing.assert_array_equal(result[1].astype(np.float32), weight.astype(np.float32).sum(1))


@pytest.mark.parametrize("pattern", [MMA, WGMMA, MIXED, STAGES, STORED])
def test_every_code_and_scale_of_mxfp4(gpu, force, pattern):
    skip_before_hopper(gpu, pattern)
    force(pattern)
    pairs = np.tile(np.arange(0, 256, 8, dtype=np.uint8) + np.arange(32, dtype=np.uint8) % 8, (256, 1))
    exponents = np.uint8([*range(253), 127, 127, 255])[:, None].repeat(2, 1)  # 6 times 2^126 would overflow
    arguments = np.eye(300 if pattern == MIXED else 64, 64, dtype=ELEMENT["bf16"].dtype), pairs, exponents
    text = trace(
        lambda ops, x, *given: ops.matmul(x, FORMATS["mxfp4"].decode(ops, 256, 64, "bf16", *given)), *arguments
    )
    (result,) = gpu.call(gpu.compile(text), *arguments)
    values = np.take(FP4, np.stack([pairs & 15, pairs >> 4], -1).reshape(256, 64))
    scales = np.where(exponents[:, :1] == 255, np.nan, 2.0 ** (exponents[:, :1] - 127.0))
    np.testing.assert_array_equal(result[:64].T.astype(np.float64), values * scales)


def test_a_long_sum_of_fp8_keeps_its_small_terms(gpu):
    x = ELEMENT[E4M3].stored(np.array([[448] + [0.5] * 8191] * 64))
    text = trace(lambda ops, x: ops.matmul(x, turned(ops, x), to="f32"), x)
    (result,) = gpu.call(gpu.compile(text), x)
    np.testing.assert_allclose(result, 202751.75, rtol=4e-4)


@pytest.mark.parametrize("name, m, k", [("int4_zeros", 1, 16384), ("nf4", 11, 1408), ("int8", 30, 200)])
def test_f32_keeps_its_precision(gpu, force, name, m, k):
    force(MMA)
    check_linear(gpu, name, m, 136, k, "f32")


@pytest.mark.parametrize("picks, is_gated", [(2, True), (1, False)])
@pytest.mark.parametrize(
    "name, codes_of_a, pattern",
    [
        ("mxfp4", None, MMA),
        ("mxfp4", None, WGMMA),
        ("int4", None, STAGES),
        ("fp8_blocks", None, MMA),
        ("fp8_blocks", E4M3, r"\w+1x1"),
    ],
)
def test_groups_of_rows(gpu, force, monkeypatch, name, codes_of_a, pattern, picks, is_gated):
    skip_before_hopper(gpu, pattern)
    monkeypatch.setattr(mixed_input, "GROUPED_SHAPES", [])  # which would rule the others out
    force(MMA if codes_of_a and (gpu.target == "sm_80" or picks > 1) else pattern)
    body, types = experts(name, 300 // picks, picks, 9, 256, 384, is_gated, codes_of_a)
    order = np.random.default_rng(0).integers(0, 310, 300, np.int32)  # some pick no row
    offsets = np.int32([3, 4, 4, 11, 150, 150, 170, 171, 280, 297])
    of_a = [codes(type, 7) for type in types[2:4]] if codes_of_a else [random(types[2])]
    gpu.check(body, order, offsets, *of_a, *FORMATS[name].stored(9 * 256, 384))


@pytest.mark.parametrize(
    "pattern, name, k, is_gated",
    [
        ("mixed_16x64x", "mxfp4", 2880, True),
        ("mixed_16x64x", "fp8_blocks", 1024, False),
        ("mixed_16x256x", "int4_zeros", 768, True),
        ("mixed_32x", "mxfp4", 1024, False),
        ("mixed_48x", "mxfp4", 1440, True),
        ("mixed_96x", "fp8_blocks", 1408, True),
        ("mixed_160x", "nf4", 512, False),
        ("mixed_192x", "mxfp4", 960, True),
    ],
)
def test_groups_of_any_height_in_one_launch(hopper, force, monkeypatch, pattern, name, k, is_gated):
    """A few scales of MXFP4 are too large for its shortcut."""
    monkeypatch.setattr(mixed_input, "_heights", lambda shape, _: [shape.rows])
    force(pattern)
    sizes, picks = [1, 0, 7, 9, 17, 30, 47, 70, 90, 130, 150, 170, 190, 401], 1 + is_gated
    body, types = experts(name, 1320 // picks, picks, len(sizes), 272, k, is_gated)
    order = np.random.default_rng(0).integers(0, 1340, 1320, np.int32)  # some pick no row
    stored = list(FORMATS[name].stored(len(sizes) * 272, k))
    if name == "mxfp4":
        stored[1] = stored[1] + np.uint8(5)
        stored[1][::301, 3] = 128
    hopper.check(body, order, np.cumsum([3, *sizes], dtype=np.int32), random(types[2]), *stored)


@pytest.mark.parametrize("pattern", [MMA, "mixed_"])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_experts_whose_codes_lie_along_n(hopper, force, pattern, is_interleaved):
    def body(ops, rows, offsets, x, q, s):
        y = ops.grouped_matmul(ops.take(x, rows, axis=0), ops.dequantize(q, s, block=[1, 128, 1]), offsets)
        halves = ({"step": 2}, {"start": 1, "step": 2}) if is_interleaved else ({"stop": 144}, {"start": 144})
        gate, up = (ops.slice(y, axis=1, **each) for each in halves)
        return ops.mul(ops.silu(gate), up)

    force(pattern)
    rows, offsets = np.random.default_rng(0).integers(0, 90, 200, np.int32), np.int32([0, 5, 5, 120, 200])
    hopper.check(body, rows, offsets, random("90x384xbf16", 1, 0.1), codes("4x384x288xi8"), codes("4x3x288xbf16"))


@pytest.mark.parametrize("name, k, is_gated", [("mxfp4", 2880, True), ("int4_zeros", 640, False), ("nf4", 128, True)])
def test_narrow_codes_are_staged_for_groups_of_few_rows(gpu, force, name, k, is_gated):
    force(r"mma_8x\w+staged")
    body, types = experts(name, 12, 2, 9, 144, k, is_gated)
    order, offsets = (
        np.random.default_rng(0).permutation(np.arange(24, dtype=np.int32)),
        np.int32([1, 2, 2, *range(13, 20)]),
    )
    gpu.check(body, order, offsets, random(types[2]), *FORMATS[name].stored(9 * 144, k))
