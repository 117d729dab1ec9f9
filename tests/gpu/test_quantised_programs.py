"""FP8, ui8, `unpack` and `dequantize` on every target: the examples, whole layers, and faults seen elsewhere."""

import numpy as np
import pytest

import opfuse
from benchmarks.quantised_programs import FORMATS, Sizes, layer
from opfuse.program import entry_function
from opfuse.reference.inputs import defaults_in, make_arguments
from opfuse.support.elements import BF16, F8E4M3FN, F8E5M2
from tests.programs import ROOT, random, trace
from tests.unit.test_plans import launched, planner

EXAMPLES = ROOT / "examples" / "quantised"
E4M3, BFLOAT = F8E4M3FN.dtype, BF16.dtype
SMALL = Sizes(width=256, hidden=384, heads=4, kv_heads=2, head_size=64)


def example(name):
    return (EXAMPLES / f"{name}.mlir").read_text()


def linear(ops, x, weight):
    return ops.matmul(x, ops.transpose(weight, perm=[1, 0]))


def call(run, body, *arguments):
    return run.call(run.compile(trace(body, *arguments)), *arguments)[0]


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.mlir")))
def test_examples_match_the_reference(run, name, rows):
    module = opfuse.parse(example(name))
    opfuse.Pipeline("inline").run(module)
    function = entry_function(module)
    run.check_text(example(name), *make_arguments(function, defaults_in(module.source, function) | {"x": (rows, 1024)}))


def layer_arguments(module, is_decode):
    function, given = entry_function(module), {"x": (2, 24, 256), "positions": (24,)}
    if is_decode:
        given = {"x": (2, 256), "positions": [20, 3], "slots": [36, 3], "starts": [0, 1, 2], "lengths": [21, 4]}
        given |= {"page_table": [[1, 2], [0, 0]], "keys": (3, 16, 2, 64), "values": (3, 16, 2, 64)}
    given = {name: np.array(each, np.int32) if isinstance(each, list) else each for name, each in given.items()}
    pairs = zip(function.args, make_arguments(function, given), strict=True)
    return [(abs(x) / 64).astype(x.dtype) if held.name_hint.endswith("_scale") else x for held, x in pairs]


@pytest.mark.parametrize("is_decode", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("format", FORMATS[1:])
def test_layers_match_the_reference(run, format, is_decode):
    module = layer(format, is_decode, SMALL)
    run.check_text(str(module), *layer_arguments(module, is_decode))


@pytest.mark.parametrize("of", [F8E4M3FN, F8E5M2], ids=str)
def test_every_fp8_code_and_every_tie_converts_exactly(run, of):
    codes = np.arange(256, dtype=np.uint8).view(of.dtype)
    values = codes.astype(np.float32)
    ordered = np.sort(values[np.isfinite(values)])
    ties = (ordered[1:] + ordered[:-1]) / 2
    beyond = np.array([464, 465, 61439, 61440, 1e30, np.inf, -np.inf, np.nan], np.float32)
    wide = np.concatenate([ordered, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), beyond])
    text = trace(lambda ops, q, x: (ops.cast(q, to="f32"), ops.cast(x, to=of.name)), codes, wide)
    widened, narrowed = run.call(run.compile(text), codes, wide)
    np.testing.assert_array_equal(widened, values)
    with np.errstate(all="ignore"):  # ml_dtypes rounds as we do, but does not saturate
        expected = (np.clip(wide, -448, 448) if of is F8E4M3FN else wide).astype(of.dtype)
    np.testing.assert_array_equal(narrowed.astype(np.float32), expected.astype(np.float32))


def test_ui8_is_unsigned_and_wraps(run):
    def body(ops, x, y, wide):
        arithmetic = ops.add(x, y), ops.sub(x, y), ops.div(x, y), ops.shift_right(x, y), ops.max(x, y)
        ordered = ops.sort(x, axis=0)[0], ops.reduce(x, kind="min", axes=[0]), ops.cummax(y, axis=0)[0]
        return *arithmetic, *ordered, ops.cast(x, to="i32"), ops.cast(wide, to="ui8"), ops.matmul(x, y, to="i32")

    x, y = np.array([200, 3, 255, 128], np.uint8), np.array([100, 5, 1, 200], np.uint8)
    results = run.check(body, x, y, np.array([-3, 200.7, 300, np.nan], np.float32))
    assert results[0].tolist() == [44, 8, 0, 72] and results[-2].tolist() == [0, 200, 255, 0]


def test_an_overflowing_cast_saturates(run):
    result = call(run, lambda ops, x: ops.cast(x, to="f8E4M3FN"), np.array([500, -np.inf, np.nan, 17], np.float32))
    np.testing.assert_array_equal(result.astype(np.float32), [448, -448, np.nan, 16])


def test_a_block_of_zeros_gives_zeros(run):
    arguments = np.zeros((4, 256), BFLOAT), random("128x256xf8E4M3FN"), np.ones((1, 2), np.float32)
    assert not run.call(run.compile(example("fp8_blocks")), *arguments)[0].astype(np.float32).any()


@pytest.mark.parametrize("rows", [1, 128])
def test_a_long_fp8_sum_keeps_its_small_terms(run, rows):
    x = np.tile(np.array([448, *[0.5] * 8191], E4M3), (128, 1))
    result = call(run, lambda ops, a, b: ops.matmul(a, ops.transpose(b, perm=[1, 0]), to="f32"), x[:rows], x)
    np.testing.assert_allclose(result, 202751.75, rtol=4e-3)


@pytest.mark.parametrize("block", [0, 128])
def test_a_sum_is_scaled_before_it_is_narrowed(run, block):
    x, codes = np.ones((2, 4096), np.float16), np.full((64, 4096), 127, np.int8)
    scales = np.full((64, 32 if block else 1), 2**-10, np.float16)
    result = call(run, lambda ops, x, q, s: linear(ops, x, ops.dequantize(q, s, block=[1, block])), x, codes, scales)
    assert (result == 508).all()


def test_a_slice_of_rows_keeps_their_scales(run):
    def body(ops, x, q, scales):
        weight = ops.dequantize(q, scales, block=[128, 128], to="bf16")
        return ops.slice(linear(ops, x, weight), axis=1, start=64), linear(ops, x, ops.slice(weight, axis=0, start=64))

    arguments = np.ones((1, 128), BFLOAT), np.ones((192, 128), E4M3), np.array([[1], [2]], np.float32)
    for result in run.call(run.compile(trace(body, *arguments)), *arguments):
        assert result[0].tolist() == [128] * 64 + [256] * 64


@pytest.mark.parametrize("is_v2", [False, True])
def test_gptq_stores_its_zeros_less_one(run, is_v2):
    text = example("gptq").replace("%scales, %zeros", "%scales, %stored") if is_v2 else example("gptq")
    codes, zeros = np.full((16, 64), 0x88888888, np.uint32).view(np.int32), np.full((1, 8), 0x77777777, np.int32)
    result = run.call(run.compile(text), np.eye(1, 128, dtype=np.float16), codes, zeros, np.ones((1, 64), np.float16))[
        0
    ]
    assert (result == int(is_v2)).all()


def test_mxfp4_keeps_its_least_scale(run):
    blocks, scales = np.full((3, 1, 16), 0xF7, np.uint8), np.array([[128], [0], [255]], np.uint8)
    result = run.call(run.compile(example("mxfp4")), np.eye(2, 32).astype(BFLOAT), blocks, scales)[0].astype(np.float64)
    assert result[:, 0].tolist() == [12, -12] and np.isnan(result[:, 2]).all()
    is_flushed = run.target == "webgpu" and not result[:, 1].any()  # WGSL may take the subnormal 2^-127 for 0
    assert is_flushed or result[:, 1].tolist() == [6 * 2.0**-127, -6 * 2.0**-127]


def test_a_weight_that_changes_in_place_is_read_again(run):
    if run.target == "webgpu":
        pytest.skip("a WebGPU array cannot be changed in place")
    program, scales = run.compile(example("compressed_tensors")), np.ones((64, 1), BFLOAT)
    x, words, scales = map(run.place, (np.ones((1, 128), BFLOAT), np.zeros((64, 16), np.int32), scales))
    assert (run.fetch(program(x, words, scales)) == -8 * 128).all()
    changed = np.full((64, 16), 0x11111111, np.int32)
    words.set(changed) if hasattr(words, "set") else np.copyto(words, changed)
    assert (run.fetch(program(x, words, scales)) == -7 * 128).all()


def _unpacked(ops, words, scales, block=32, **options):
    return ops.dequantize(ops.unpack(words, axis=-1, **{"bits": 4, **options}), scales, block=[1, block])


def _experts(ops, x, words, scales, ids):
    weights = ops.dequantize(ops.unpack(words, bits=4, axis=2, signed=True), scales, block=[1, 1, 32])
    return ops.matmul(x, ops.transpose(ops.take(weights, ids, axis=0), perm=[0, 2, 1]))


def _gate_and_up(ops, x, words, scales):
    gate, up = (linear(ops, x, ops.slice(_unpacked(ops, words, scales), axis=0, start=n, step=2)) for n in (0, 1))
    return ops.mul(ops.silu(gate), up)


def _both(of, left, right):
    def body(ops, a, a_scales, b, b_scales):
        x = ops.dequantize(a, a_scales, block=left, to=of)
        return linear(ops, x, ops.dequantize(b, b_scales, block=right, to=of))

    return body


UNUSUAL = {
    "2 bits": (lambda ops, x, w, s: linear(ops, x, _unpacked(ops, w, s, bits=2)), "5x96xf16 24x24xi8 24x3xf16"),
    "1 bit": (lambda ops, x, w, s: linear(ops, x, _unpacked(ops, w, s, bits=1)), "5x64xbf16 24x4xi16 24x2xbf16"),
    "partial group": (lambda ops, x, w, s: linear(ops, x, _unpacked(ops, w, s, 48)), "33x104xf16 19x13xi32 19x3xf16"),
    "f32": (lambda ops, x, w, s: linear(ops, x, _unpacked(ops, w, s)), "2x3x64xf32 24x8xi32 24x2xf32"),
    "vector": (lambda ops, x, w, s: linear(ops, x, _unpacked(ops, w, s)), "64xbf16 24x8xi32 24x2xbf16"),
    "on the left": (lambda ops, x, w, s: ops.matmul(_unpacked(ops, w, s), x), "64x3xbf16 24x8xi32 24x2xbf16"),
    "alternate rows": (_gate_and_up, "3x64xbf16 48x8xi32 48x2xbf16"),
    "gathered experts": (_experts, "4x1x64xbf16 6x24x8xi32 6x24x2xbf16 4xi32"),
    "int8 by rows": (_both("bf16", [1, 0], [1, 0]), "40x64xi8 40x1xf32 24x64xi8 24x1xbf16"),
    "int8 by groups": (_both("f16", [1, 32], [1, 32]), "40x64xi8 40x2xf16 24x64xi8 24x2xf16"),
    "int8 by blocks": (_both("bf16", [1, 128], [128, 128]), "40x256xi8 40x2xf32 256x256xi8 2x2xf32"),
    "two FP8 types": (_both("f32", [0, 0], [1, 0]), "40x64xf8E5M2 1x1xf32 24x64xf8E4M3FN 24x1xf32"),
    "rows and blocks": (_both("bf16", [1, 0], [128, 128]), "40x256xf8E4M3FN 40x1xf32 192x256xf8E4M3FN 2x2xf32"),
    "odd FP8 blocks": (_both("f32", [1, 128], [128, 128]), "7x200xf8E4M3FN 7x2xf32 131x200xf8E4M3FN 2x2xf32"),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_formats_are_decoded_in_the_product(run, name):
    body, types = UNUSUAL[name]
    text = trace(body, *types.split())
    module = opfuse.parse(text)
    run.check_text(text, *make_arguments(entry_function(module), {}))
    opfuse.Pipeline().run(module)
    assert "kernel.map" not in str(module) and "kernel.decode" not in str(module)


@pytest.mark.parametrize(
    "type, group, codes", [("2x3x896xbf16", 128, "f8E4M3FN"), ("5x7168xf16", 32, "f8E5M2"), ("3x640xf32", 128, "i8")]
)
def test_a_norm_and_its_quantising_in_groups_are_one_launch(gpu, type, group, codes):
    *rows, width, of = type.split("x")

    def body(ops, x, residual, weight):
        y = ops.add(x, residual)
        normed = ops.cast(ops.rms_norm(y, weight, eps=1e-5), to="f32")
        groups = ops.reshape(normed, type="x".join([*rows, str(int(width) // group), str(group), "f32"]))
        scale = ops.div(ops.reduce(ops.abs(groups), kind="max", axes=[-1], keepdims=True), ops.constant(127, "f32"))
        scaled = ops.div(groups, scale)
        return y, scale, ops.cast(ops.round(scaled) if codes == "i8" else scaled, to=codes)

    arguments = random(type), random(type, 1), random(f"{width}x{of}")
    gpu.check(body, *arguments)
    assert len(launched(planner(body, *arguments), *(each.shape for each in arguments))) == 1


def _appended(ops, x, w, pool, slots):
    rows = ops.cast(ops.reshape(ops.matmul(x, w), type="5x2x64xbf16"), to="f8E4M3FN")
    return ops.put(pool, slots, rows, axis=0)


OTHER_KERNELS = {
    "transpose": (lambda ops, x: ops.concat(ops.transpose(x, perm=[1, 0]), x, axis=0), "256x256xf8E4M3FN"),
    "gather": (lambda ops, x, i: ops.take(x, i, axis=0), "9x48xf8E5M2 7xi32"),
    "cache": (_appended, "5x64xbf16 64x128xbf16 8x2x64xf8E4M3FN 5xi32"),
    "fp8 scale": (_both("bf16", [1, 0], [1, 0]), "40x64xf8E4M3FN 40x1xf8E5M2 24x64xf8E4M3FN 24x1xf8E4M3FN"),
    "product": (lambda ops, a, b: (ops.matmul(a, b, to="i32"), ops.matmul(b, b)), "70x64xui8 64x64xui8"),
    "sort": (lambda ops, x: (*ops.sort(x, axis=1, descending=True), *ops.topk(x, k=3)), "2x9000xui8"),
    "search": (lambda ops, x: [ops.reduce(x, kind=kind, axes=[0]) for kind in ("argmax", "min", "sum")], "300x40xui8"),
    "scan": (lambda ops, x: (ops.cumsum(x, axis=1, to="i32"), *ops.cummin(x, axis=0)), "30x700xui8"),
    "pool": (lambda ops, x: ops.reduce_window(x, kind="max", axes=[1], window=[3], padding=[1, 1]), "6x64xui8"),
    "scatter": (
        lambda ops, x, i, y: [ops.scatter_reduce(x, i, y, axis=0, kind=kind) for kind in ("max", "min", "sum")],
        "8x16xui8 500x1xi32 500x16xui8",
    ),
}


@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_every_family_of_kernels_takes_bytes(run, name):
    body, types = OTHER_KERNELS[name]
    text = trace(body, *types.split())
    run.check_text(text, *make_arguments(entry_function(opfuse.parse(text)), {}))  # its ui8 lie on either side of 128
