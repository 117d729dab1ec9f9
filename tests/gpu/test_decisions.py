"""A decision sees the value that the unfused program would have had. NumPy, rounding after each op, is the oracle."""

import ml_dtypes
import numpy as np
import pytest

import opfuse
from tests.programs import ELEMENT, kernels_of, random, trace

HALVES = ["f16", "bf16"]


def number(ops, value, of):
    return ops.constant(value, of)


def is_infinite(ops, x, of):
    return ops.compare(ops.abs(x), number(ops, np.inf, of), predicate="eq")


@pytest.mark.parametrize("scale", [1, 0.25], ids=["at once", "further up the chain"])
def test_an_overflow_guard_sees_the_overflow(run, scale):
    def guarded(ops, x):
        square = ops.mul(ops.mul(x, x), number(ops, scale, "f16"))
        overflows = is_infinite(ops, square, "f16")
        return overflows, ops.select(overflows, number(ops, 0, "f16"), square)

    overflows, cleaned = run.check(guarded, np.array([300, 200, -256, 255.9], np.float16))
    assert overflows.tolist() == [True, False, True, False]
    assert cleaned.tolist() == [0, 40000 * scale, 0, 65472 * scale]


def test_a_guard_in_a_later_kernel_or_past_a_reduction(run):
    def guarded(ops, x):
        shrunk = ops.mul(ops.mul(x, x), number(ops, 2**-10, "f16"))
        total = ops.reduce(ops.transpose(shrunk, perm=[1, 0]), kind="sum", axes=[0])
        return is_infinite(ops, total, "f16")

    assert run.check(guarded, np.array([[300, 1], [2, 3]], np.float16)).tolist() == [True, False]


@pytest.mark.parametrize("of", [*HALVES, "f32"])
def test_a_quotient_that_is_whole_stays_whole(run, of):
    y = np.arange(1, 2048 if of != "bf16" else 256).astype(ELEMENT[of].dtype)
    doubled, rest = run.check(
        lambda ops, x, y: (
            ops.cast(ops.div(ops.mul(x, number(ops, 2, of)), y), to="i32"),
            ops.rem(ops.div(x, y), number(ops, 1, of)),
        ),
        y,
        y,
    )
    assert set(doubled.tolist()) == {2} and set(rest.tolist()) == {0}


@pytest.mark.parametrize("of", [*HALVES, "f32", "f64"])
def test_a_chain_of_arithmetic_gives_the_decisions_of_numpy(run, of):
    """Each comparison is a tie in NumPy, so one bit of difference shows, such as that of a fused multiply-add."""
    a, b, c = (random(f"4099x{of}", seed, 9) for seed in range(3))
    a = abs(a) + a.dtype.type(1)
    expected = (a * b + c) / a - b

    def decide(ops, a, b, c, expected):
        value = ops.sub(ops.div(ops.add(ops.mul(a, b), c), a), b)
        return ops.compare(value, expected, predicate="eq"), ops.cast(value, to="i64")

    equal, whole = run.check(decide, a, b, c, expected)
    assert equal.all() and (whole == expected.astype(np.int64)).all()


@pytest.mark.parametrize("of", HALVES)
def test_other_readers_see_the_same_value(run, of):
    """Otherwise a number just under 3, whose whole part is 3, would have a negative fraction."""
    a, b = (abs(random(f"4096x{of}", seed, 9)) for seed in range(2))

    def fraction(ops, a, b):
        x = ops.mul(a, b)
        return ops.sub(x, ops.cast(ops.cast(x, to="i32"), to=of))

    assert (run.check(fraction, a, b) == a * b - np.floor(a * b)).all()


@pytest.mark.parametrize("of", HALVES)
def test_argmax_and_sort_see_the_ties_that_rounding_makes(run, of):
    x = np.tile(np.array([1, 2, 3], ELEMENT[of].dtype), (2, 1))

    def ranks(ops, x):
        tied = ops.sub(ops.add(x, number(ops, 2**14, of)), number(ops, 2**14, of))
        return ops.reduce(tied, kind="argmax", axes=[1], to="i64"), ops.sort(tied, axis=1, descending=True, type=types)[
            1
        ]

    types = [f"2x3x{of}", "2x3xi32"]
    first, order = run.check(ranks, x)
    assert first.tolist() == [0, 0] and order.tolist() == [[0, 1, 2]] * 2


def test_a_guard_in_an_epilogue(run):
    a, b = np.full((64, 64), 32, np.float16), np.full((64, 64), 32, np.float16)
    b[0, 1:] = 16

    def guarded(ops, a, b):
        return is_infinite(ops, ops.cast(ops.matmul(a, b), to="f32"), "f32")

    assert kernels_of(trace(guarded, a, b)) == ["gemm"]
    assert run.check(guarded, a, b).tolist() == [[True] + [False] * 63] * 64


def test_a_linear_layer_rounds_once(run):
    a, b = np.zeros((64, 64), ml_dtypes.bfloat16), np.zeros((64, 64), ml_dtypes.bfloat16)
    a[:, :2], b[0], b[1] = 1, 256, 0.5

    def is_positive(ops, a, b):
        linear = ops.add(ops.matmul(a, b), number(ops, -256, "bf16"))
        return ops.compare(linear, number(ops, 0, "bf16"), predicate="gt")

    assert run.check(is_positive, a, b).all()


def test_the_steps_of_a_norm_keep_their_range(run):
    x = np.array([[300, -300, 300, 300]], np.float16)

    def signs(ops, x, weight):
        return ops.cast(ops.rms_norm(x, weight, eps=1e-6), to="i32")

    assert run.check(signs, x, np.full(4, 2.5, np.float16)).tolist() == [[2, -2, 2, 2]]


def test_position_buckets_in_f32(run):
    def bucket(ops, n):
        ratio = ops.div(ops.log(ops.div(n, number(ops, 8, "f32"))), number(ops, np.log(16), "f32"))
        return ops.cast(ops.mul(ratio, number(ops, 8, "f32")), to="i64")

    assert run.check(bucket, np.array([16, 32, 64, 128], np.float32)).tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("of", ["bf16", "f32"])
def test_f32_arithmetic_has_the_range_of_f32(run, of):
    program = run.compile(trace(lambda ops, x: ops.log(ops.exp(x)), f"1x{of}"))
    assert run.call(program, np.array([100], ELEMENT[of].dtype))[0].tolist() == [np.inf]


@pytest.mark.parametrize("of", [*HALVES, "f32", "f64"])
def test_negative_zero_is_less_than_zero(run, of):
    x = np.array([[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0], [0.0, 0.0]], ELEMENT[of].dtype)

    def extremes(ops, a, b, x):
        reductions = (ops.reduce(x, kind=kind, axes=[1]) for kind in ("max", "min"))
        return ops.max(a, b), ops.min(a, b), *reductions

    signs = [np.signbit(each.astype(np.float64)).tolist() for each in run.check(extremes, x[:, 0], x[:, 1], x)]
    assert signs == [[False, False, True, False], [True, True, True, False]] * 2


@pytest.mark.parametrize("decides", [False, True])
def test_only_work_before_a_decision_gives_up_its_fast_arithmetic(decides):
    def body(ops, x, y):
        quotient = ops.div(x, y)
        return ops.cast(quotient, to="i32") if decides else quotient

    module = opfuse.parse(trace(body, "8xf16", "8xf16"))
    opfuse.Pipeline("to-cuda").run(module)
    assert ("approx::div" in str(module), "op::rounded<f16>" in str(module)) == (not decides, decides)


@pytest.mark.parametrize("spread", [4, 24, 120])
def test_a_remainder_is_exact(run, spread):
    """Quotients of every size, and dividends at or beside a multiple of the divisor."""
    generator = np.random.default_rng(spread)
    a, b = (generator.normal(size=(2, 4096)) * 2.0 ** generator.integers(-spread, spread, (2, 4096))).astype(np.float32)
    multiples = b[:2048] * (generator.integers(-40, 40, 2048) / 2).astype(np.float32)
    a[:2048] = np.where(multiples, np.nextafter(multiples, multiples * generator.integers(0, 3, 2048, "i1")), 0)
    is_normal = (np.abs(expected := np.fmod(a, b)) >= 2.0**-100) | (expected == 0) & (np.abs(b) >= 2.0**-100)
    (result,) = run.call(run.compile(trace(lambda ops, a, b: ops.rem(a, b), a, b)), a, b)
    assert np.array_equal(result[is_normal].view(np.int32), expected[is_normal].view(np.int32))


@pytest.mark.parametrize("divisor", [3, -10, 49, 2**20 - 1])
def test_a_division_by_a_constant_is_correctly_rounded(run, divisor):
    if run.target == "webgpu":
        pytest.skip("WGSL's division is not correctly rounded")
    generator = np.random.default_rng(0)
    x = (generator.normal(size=1 << 14) * 2.0 ** generator.integers(-140, 125, 1 << 14)).astype(np.float32)
    x[:4] = 0, -0.0, np.inf, -np.inf
    (result,) = run.call(run.compile(trace(lambda ops, x: ops.div(x, ops.constant(divisor, "f32")), x)), x)
    assert (result.view(np.int32) == (x / np.float32(divisor)).view(np.int32)).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32])
def test_integer_division_of_extremes(run, dtype):
    """Every pair of 8-bit numbers, and as many of wider ones."""
    info = np.iinfo(dtype)
    values = np.r_[info.min : info.min + 64, -64:64, info.max - 63 : info.max + 1] if info.min else np.arange(256)
    a, b = (each.astype(dtype) for each in np.meshgrid(values, values))
    run.check(lambda ops, a, b: (ops.div(a, b), ops.rem(a, b)), a, b)
