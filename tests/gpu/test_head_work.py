"""A norm on each head, rope in its many spellings and the append to a static cache, all in a projection's epilogue."""

import numpy as np
import pytest

import opfuse
from opfuse.backends.cuda.kernels.gemm import configs
from opfuse.backends.registry import backend_for
from opfuse.dialects.values import element, static_shape
from tests.gpu.test_gemm import force_tiling, laid_out
from tests.programs import kernels_of, random, trace

HEADS_FIRST = [0, 2, 1, 3]


def shaped(ops, x, *sizes):
    return ops.reshape(x, type="x".join([*map(str, sizes), element(x).name]))


def part(ops, x, start=None, stop=None, step=None):
    return ops.slice(x, axis=-1, start=start, stop=stop, step=step)


def rotate_half(ops, x, cos, sin):
    half = static_shape(x)[-1] // 2
    turned = ops.concat(ops.neg(part(ops, x, half)), part(ops, x, None, half), axis=-1)
    return ops.add(ops.mul(x, cos), ops.mul(turned, sin))


def halves_apart(ops, x, cos, sin):
    half = static_shape(x)[-1] // 2
    low, high, cos, sin = part(ops, x, None, half), part(ops, x, half), part(ops, cos, half), part(ops, sin, half)
    first, second = ops.sub(ops.mul(low, cos), ops.mul(high, sin)), ops.add(ops.mul(high, cos), ops.mul(low, sin))
    return ops.concat(first, second, axis=-1)


def neighbours(ops, x, cos, sin):
    *leading, size = static_shape(x)
    pair = (
        shaped(ops, each, *leading, size // 2, 1) for each in (ops.neg(part(ops, x, 1, None, 2)), part(ops, x, step=2))
    )
    return ops.add(ops.mul(x, cos), ops.mul(shaped(ops, ops.concat(*pair, axis=-1), *leading, size), sin))


def on_part(rope):
    def turned(ops, x, cos, sin):
        size = static_shape(cos)[-1]
        return ops.concat(rope(ops, part(ops, x, None, size), cos, sin), part(ops, x, size), axis=-1)

    return turned


def spelled_rms_norm(ops, x, weight):
    """Its epsilon is not a constant, so it is not raised."""
    wide, epsilon = ops.cast(x, to="f32"), ops.abs(ops.cast(part(ops, weight, None, 1), to="f32"))
    squares = ops.reduce(ops.mul(wide, wide), kind="sum", axes=[-1], keepdims=True)
    return ops.mul(ops.cast(ops.mul(wide, ops.rsqrt(ops.add(squares, epsilon))), to=element(x).name), weight)


NORMS = {
    "none": lambda ops, x, weight: x,
    "rms": lambda ops, x, weight: ops.rms_norm(x, weight, eps=1e-6),
    "gemma": lambda ops, x, w: ops.rms_norm(x, ops.add(ops.cast(w, to="f32"), ops.constant(1, "f32")), eps=1e-6),
    "layer": lambda ops, x, weight: ops.layer_norm(x, weight, weight, eps=1e-5),
    "spelled": spelled_rms_norm,
}


def attention_input(
    batch, rows, size, norm="rms", rope=rotate_half, turned=None, of="bf16", heads=(4, 2, 2), hidden=72
):
    """A program and its arguments, as torch spells a fused QKV weight, heads before tokens and a static cache."""

    def body(ops, x, w, bias, q_weight, k_weight, cos, sin, at, keys, values):
        product = ops.add(ops.matmul(shaped(ops, x, batch * rows, hidden), ops.transpose(w, perm=[1, 0])), bias)
        product, ends = shaped(ops, product, batch, rows, sum(heads) * size), np.cumsum([0, *heads]) * size
        q, k, v = (
            ops.transpose(shaped(ops, part(ops, product, int(a), int(b)), batch, rows, count, size), perm=HEADS_FIRST)
            for a, b, count in zip(ends, ends[1:], heads, strict=False)
        )
        q, k = (rope(ops, NORMS[norm](ops, each, weight), cos, sin) for each, weight in ((q, q_weight), (k, k_weight)))
        return ops.transpose(q, perm=HEADS_FIRST), ops.put(keys, at, k, axis=2), ops.put(values, at, v, axis=2)

    slots, width = rows + 5, sum(heads) * size
    arguments = [
        random(f"{batch}x{rows}x{hidden}x{of}"),
        random(f"{width}x{hidden}x{of}", 1, hidden**-0.5),
        random(f"{width}x{of}", 2),
        *(random(f"{size}x{of}", seed) for seed in (3, 4)),
        *(random(f"1x1x{rows}x{turned or size}x{of}", seed) for seed in (5, 6)),
        np.random.default_rng(rows).permutation(slots + 4)[:rows].astype(np.int32) - 2,  # some fall outside the cache
        *(random(f"{batch}x{heads[1]}x{slots}x{size}x{of}", seed) for seed in (7, 8)),
    ]
    return trace(body, *arguments, donate=[8, 9]), arguments


def check(run, program, tables=0):
    """`tables` is the number of maps that prepare small operands, which all the layers of a model would share."""
    text, arguments = program
    assert kernels_of(text) == ["gemm"] + ["map"] * tables
    run.check_text(text, *arguments)


@pytest.mark.parametrize(
    "batch, rows, size", [(1, 1, 128), (5, 1, 64), (3, 13, 256), (1, 300, 128), (2, 150, 96), (2, 128, 256), (1, 7, 20)]
)
def test_a_norm_rope_and_append_ride_in_one_kernel(run, batch, rows, size):
    check(run, attention_input(batch, rows, size))


@pytest.mark.parametrize("rows", [2, 140])
@pytest.mark.parametrize("norm", NORMS)
def test_each_norm(run, norm, rows):
    check(run, attention_input(2, rows, 64, norm))


@pytest.mark.parametrize("of", ["f16", "f32", "f64"])
def test_other_elements(run, of):
    check(run, attention_input(1, 70, 64, of=of))


@pytest.mark.parametrize("rows", [3, 130])
@pytest.mark.parametrize(
    "rope, size, turned, tables",
    [
        (halves_apart, 64, 64, 2),
        (neighbours, 64, 64, 0),
        (on_part(rotate_half), 128, 96, 2),
        (on_part(rotate_half), 64, 16, 2),
        (on_part(rotate_half), 80, 20, 2),
        (on_part(neighbours), 128, 64, 2),
    ],
)
def test_each_spelling_of_rope(run, rope, size, turned, tables, rows):
    check(run, attention_input(1, rows, size, "none", rope, turned), tables)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_with_frequencies_for_part_of_a_head(run, interleaved):
    def body(ops, x, w, positions, frequencies):
        heads = shaped(ops, ops.matmul(x, w), 40, 3, 48)
        return ops.rope(heads, positions, frequencies, interleaved=interleaved)

    arguments = random("40x72xf16"), random("72x144xf16", 1, 0.1), np.arange(40, dtype=np.int32), random("16xf32")
    assert kernels_of(trace(body, *arguments)) == ["gemm", "map"]
    run.check(body, *arguments)


@pytest.mark.parametrize("batch", [1, 3])
def test_rows_are_flattened_for_a_paged_pool_after_rope(run, batch):
    def body(ops, x, wk, wv, cos, sin, at, keys, values):
        k, v = (shaped(ops, ops.matmul(x, w), batch, 9, 2, 32) for w in (wk, wv))
        k = ops.transpose(halves_apart(ops, ops.transpose(k, perm=HEADS_FIRST), cos, sin), perm=HEADS_FIRST)
        k, v = (shaped(ops, each, batch * 9, 2, 32) for each in (k, v))
        return ops.put(keys, at, k, axis=0), ops.put(values, at, v, axis=0)

    weights = (laid_out(random("72x64xbf16", seed, 0.1), "transposed") for seed in (1, 2))
    tables, pools = ([random(type, seed) for seed in (3, 4)] for type in ("9x32xbf16", "40x2x32xbf16"))
    at = np.random.default_rng(0).permutation(40)[: batch * 9].astype(np.int32)
    arguments = [random(f"{batch}x9x72xbf16"), *weights, *tables, at, *pools]
    check(run, (trace(body, *arguments, donate=[6, 7]), arguments), tables=2)


@pytest.mark.parametrize("batch, rows", [(1, 200), (3, 50), (4, 1)])
def test_keys_and_values_are_returned_with_their_heads_first(run, batch, rows):
    def body(ops, x, wk, wv, cos, sin):
        k, v = (shaped(ops, ops.matmul(x, w), batch, rows, 3, 64) for w in (wk, wv))
        k = rotate_half(ops, k, cos, sin)
        return ops.attention(k, k, v), *(ops.transpose(each, perm=HEADS_FIRST) for each in (k, v))

    weights = (laid_out(random("72x192xbf16", seed, 0.03), "transposed") for seed in (1, 2))
    run.check(body, random(f"{batch}x{rows}x72xbf16"), *weights, *(random(f"{rows}x1x64xbf16", x) for x in (3, 4)))


def test_a_large_fused_weight_is_one_dispatch_on_webgpu():
    text, _ = attention_input(1, 2048, 128, heads=(32, 8, 8), hidden=64)
    opfuse.Pipeline("to-webgpu").run(module := opfuse.parse(text))
    (plan,) = backend_for("webgpu").main_plans(module, "webgpu")
    assert sum("tiles" in launch.variant.name for launch in plan.launches) == 1


@pytest.mark.parametrize("tiling", [each for each in configs.CANDIDATES if each.n % 128 == 0], ids=str)
def test_every_tiling_sums_its_heads(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, tiling, splits=False)
    rows, size = tiling.m - 3 if tiling.m < 64 else 530, tiling.n if tiling.m <= 64 else 128
    check(hopper, attention_input(1, rows, size, heads=(5, 3, 3), hidden=584 if tiling.in_cluster else 72))


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("cuts", [((0, 96, 1), (96, 192, 1)), ((0, None, 2), (1, None, 2))], ids=["halves", "pairs"])
@pytest.mark.parametrize("layout", ["packed", "transposed"])
def test_a_fused_gate_and_up_weight(run, layout, cuts, rows):
    def body(ops, x, w, bias):
        gate, up = (part(ops, product, *cut) for product in [ops.add(ops.matmul(x, w), bias)] for cut in cuts)
        return ops.mul(ops.silu(gate), up)

    arguments = random(f"{rows}x72xbf16"), laid_out(random("72x192xbf16", 1, 0.1), layout), random("192xbf16")
    check(run, (trace(body, *arguments), arguments))


def test_the_lengths_of_many_caches_advance_in_one_kernel(run):
    def body(ops, *lengths):
        return [ops.add(each, ops.constant(3, "i32")) for each in lengths]

    lengths = [np.array(each, np.int32) for each in range(32)]
    check_text = trace(body, *lengths, donate=range(32))
    assert kernels_of(check_text) == ["map"]
    run.check_text(check_text, *lengths)
