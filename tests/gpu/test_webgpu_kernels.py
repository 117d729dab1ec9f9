"""The parts of the WGSL kernels that the sampled tests of values may miss."""

import numpy as np
import pytest

from opfuse.dialects.opf.elementwise import TABLE_OPS
from tests.programs import kernels_of, random, trace
from tests.unit.test_attention_regions import program


def floats_of_every_size(seed, exponents=(1, 254)):
    """Normal f32 numbers with random bits."""
    generator = np.random.default_rng(seed)
    bits = generator.integers(*exponents, 20000) << 23 | generator.integers(0, 1 << 23, 20000)
    return (bits | generator.integers(0, 2, 20000) << 31).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("shape, axis", [("2x40001", 1), ("3000x12", 0)])
def test_reduce_then_scan_gives_the_same_bits_on_every_run_and_alignment(webgpu, shape, axis):
    x = random(f"{shape}xf32")
    expected = webgpu.check(lambda ops, x: ops.cumsum(x, axis=axis, reverse=True, exclusive=True), x)
    program = webgpu.compile(trace(lambda ops, x: ops.cumsum(x, axis=axis, reverse=True, exclusive=True), x))
    padded = np.pad(x, [(0, 0), (0, 1)])[:, :-1]
    assert {webgpu.call(program, each)[0].tobytes() for each in (x, x, padded)} == {expected.tobytes()}


@pytest.mark.parametrize("shape", ["300x1300xbf16", "260x4099xf32"])
def test_rows_a_little_longer_than_a_power_of_two(webgpu, shape):
    webgpu.check(lambda ops, x: (ops.softmax(x, axis=1), ops.cumsum(x, axis=1)), random(shape))


def test_a_16_bit_quotient_of_the_largest_numbers(webgpu):
    a, b = np.array([[3e38, 1e38, 1e30, -2], [3e38, -2e38, 1e38, 4]], random("1xbf16").dtype)
    webgpu.check(lambda ops, a, b: ops.div(a, b), a, b)


def test_quotients_roots_and_remainders_are_correctly_rounded(webgpu):
    a, b = floats_of_every_size(0, (70, 190)), floats_of_every_size(1, (70, 190))
    a[:1000] = np.arange(1000) * (divisors := np.arange(1, 1001) % 97 + 1)
    b[:1000] = divisors
    text = trace(lambda ops, a, b: (ops.div(a, b), ops.sqrt(ops.abs(a)), ops.rem(a, b)), a, b)
    for result, expected in zip(
        webgpu.call(webgpu.compile(text), a, b), [a / b, np.sqrt(abs(a)), np.fmod(a, b)], strict=True
    ):
        assert np.array_equal(result, expected)


@pytest.mark.parametrize("name", ["log", "log1p", "expm1", "tanh", "erf", "erfc", "sigmoid", "sin", "cos"])
def test_a_function_has_relative_accuracy_at_every_size(webgpu, name):
    x = np.concatenate([floats_of_every_size(0), floats_of_every_size(1, (120, 131)), 1 + random("99xf32", scale=1e-4)])
    (result,) = webgpu.call(webgpu.compile(trace(lambda ops, x: getattr(ops, name)(x), x)), x)
    with np.errstate(all="ignore"):
        expected = TABLE_OPS[name].ROW.numpy(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_a_cast_rounds_to_nearest_even(webgpu, element):
    x = np.concatenate([floats_of_every_size(0, (95, 145)), np.arange(2040, 2100, dtype=np.float32)])
    with np.errstate(over="ignore"):
        expected = x.astype(random(f"1x{element}").dtype).astype(np.float32)
    text = trace(lambda ops, x: ops.cast(ops.cast(x, to=element), to="f32"), x)
    assert np.array_equal(webgpu.call(webgpu.compile(text), x)[0], expected)


def test_the_driver_cannot_fold_nan_away(webgpu):
    def body(ops, x):
        return ops.sub(x, x), ops.div(x, x), ops.mul(x, ops.constant(0, "1xf32")), ops.add(x, ops.neg(x))

    webgpu.check(body, np.array([np.nan, np.inf, 0, 2], np.float32))


def test_a_size_past_32_bits_is_a_value(webgpu):
    text = trace(lambda ops, n: ops.cast(ops.add(size := ops.cast(n, to="i64"), size), to="f32"), "index")
    assert [webgpu.call(webgpu.compile(text), n)[0] for n in (5, 2**30, -(2**40))] == [10, 2**31, -(2**41)]


@pytest.mark.parametrize("shape", ["2x50001", "5000x8"])
def test_a_softmax_that_workgroups_share_keeps_its_infinities(webgpu, shape):
    x = random(f"{shape}xf32")
    x[0, :3], x[1, 5] = -np.inf, np.nan
    webgpu.check(lambda ops, x: ops.softmax(x, axis=int(np.argmax(x.type.get_shape()))), x)


def test_the_large_tiles_of_a_product(webgpu):
    def body(ops, a, b, bias):
        return ops.relu(ops.add(ops.matmul(a, ops.transpose(b, perm=[1, 0])), bias))

    webgpu.check(body, random("1030x20xf32"), random("2052x20xf32"), random("2052xf32"))


@pytest.mark.parametrize("m, k", [(3, 5000), (70, 40), (70, 1100)])
def test_two_products_in_each_schedule(webgpu, m, k):
    def body(ops, x, gate, up):
        return ops.mul(ops.silu(ops.matmul(x, gate)), ops.matmul(x, up))

    arguments = random(f"{m}x{k}xf16", scale=k**-0.5), random(f"{k}x22xf16"), random(f"{k}x22xf16", 1)
    assert kernels_of(trace(body, *arguments)) == ["gemm"]
    webgpu.check(body, *arguments)


def test_the_large_tiles_of_attention(webgpu):
    q, k, v = random("2x701x3x10xf32"), random("2x140x1x10xf32"), random("2x140x1x6xf32")
    webgpu.check(lambda ops, *operands: ops.attention(*operands, causal="top_left", window=600), q, k, v)


def test_malformed_starts_end(webgpu):
    q, bad = random("20x1x4xf32"), np.array([-5, 10**9, 0, 20, -(2**31), 2**31 - 1], np.int32)
    text = trace(lambda ops, *operands: ops.varlen_attention(*operands), q, q, q, bad, bad)
    assert webgpu.call(webgpu.compile(text), q, q, q, bad, bad[::-1])[0].shape == q.shape


ALIBI_IN_DOCUMENTS = """
    score(%s: f32, %slope: f32) {
      %k = kernel.index {axis = 3} : () -> i64
      %0 = opf.cast %k : (i64) -> f32
      %1 = opf.mul %0, %slope : (f32, f32) -> f32
      %2 = opf.add %s, %1 : (f32, f32) -> f32
      kernel.yield %2 : f32
    }
    mask(%of_key: i32, %of_queries: tensor<40xi32>) {
      %q = kernel.index {axis = 2} : () -> i64
      %0 = kernel.load %of_queries, %q : (tensor<40xi32>, i64) -> i32
      %1 = opf.compare %0, %of_key {predicate = "eq"} : (i32, i32) -> i1
      kernel.yield %1 : i1
    }
"""


@pytest.mark.parametrize("layout", ["dense", "filled", "packed", "paged"])
def test_attention_skips_the_blocks_that_its_mask_hides(webgpu, layout):
    """The last queries see no key, so with a fill they need the skipped blocks after all."""
    q, k, v, starts = random("40x2x8xf32"), random("640x1x8xf32"), random("640x1x8xf32", 1), np.int32([0, 9, 40])
    pools = [each.reshape(40, 16, 1, 8) for each in (k, v)]
    attributes, operands = {
        "dense": ('layout = "dense", sinks', [q[None], k[None], v[None], np.float32([1, -np.inf])]),
        "filled": ('layout = "dense", causal = "bottom_right", fill = -1.0e9', [q[None], k[None], v[None]]),
        "packed": ('layout = "packed"', [q, k, v, starts, np.int32([0, 200, 640])]),
        "paged": (
            'layout = "paged"',
            [q, *pools, starts, np.int32([range(40), range(39, -1, -1)]), np.int32([99, 640])],
        ),
    }[layout]
    documents = [np.arange(640, dtype=np.int32) // 150, np.arange(40, dtype=np.int32) // 7]
    operands += [np.float32([0.01, -0.02]).reshape(2, 1, 1), *documents]
    webgpu.check_text(program("kernel.attention", attributes, operands, ALIBI_IN_DOCUMENTS), *operands)
