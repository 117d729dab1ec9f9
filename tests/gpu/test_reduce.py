"""Each schedule of kernel.reduce. tests/lit/plans/reduce.mlir shows which shapes get which."""

import numpy as np
import pytest

from opfuse.passes.elementwise import gather_rows
from tests.programs import ELEMENT, kernels_of, random, trace

# shape, reduced axes, element
ROWS = {
    "several to a thread": ("150001x8", [1], "bf16"),
    "staged": ("80003x7", [1], "bf16"),
    "peeled": ("301x197", [1], "f16"),
    "a cluster, or streamed": ("9x50257", [1], "f32"),
    "split": ("3x700001", [1], "bf16"),
    "peeled in pieces": ("5x6x1001", [0, 2], "f32"),
    "columns": ("3x200x72", [1], "bf16"),
    "split columns": ("9001x36", [0], "f32"),
    "channels-last groups": ("2x1100x32x10", [1, 3], "bf16"),
}


def statistics(ops, x, axes):
    """Returns the log-softmax, the mean and the variance, computed in f32."""

    def reduced(y, kind="sum"):
        return ops.reduce(y, kind=kind, axes=axes, keepdims=True)

    x = ops.cast(x, to="f32")
    count = ops.constant(np.prod([x.type.get_shape()[axis] for axis in axes]), "f32")
    shifted, mean = ops.sub(x, reduced(x, "max")), ops.div(reduced(x), count)
    centred = ops.sub(x, mean)
    return (
        ops.sub(shifted, ops.log(reduced(ops.exp(shifted)))),
        mean,
        ops.div(reduced(ops.mul(centred, centred)), count),
    )


def with_special_rows(x, axes):
    """Gives the first rows an infinity, a NaN, nothing but -inf, and a leading half of -inf. One row stays as it is."""
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    edits = [(-1, np.inf), (0, np.nan), (slice(None), -np.inf), (slice(rows.shape[-1] // 2), -np.inf)]
    numbers = np.ndindex(rows.shape[: -len(axes)])
    next(numbers)
    for number, (where, value) in zip(numbers, edits, strict=False):
        rows[number][..., where] = value
    return x


@pytest.mark.parametrize("name", ROWS)
def test_softmax_and_variance_in_one_kernel(run, name):
    shape, axes, element = ROWS[name]
    x = with_special_rows(random(f"{shape}x{element}"), axes)
    text = trace(lambda ops, x: statistics(ops, x, axes), x)
    assert kernels_of(text) == ["reduce"]
    results, again = run.check_text(text, x), run.call(run.compile(text), x)
    assert all(a.tobytes() == b.tobytes() for a, b in zip(results, again, strict=True))
    finite = np.isfinite(results[2])  # a 16-bit input's tolerance would hide an element that was left out
    np.testing.assert_allclose(
        results[2][finite],
        np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0).var(tuple(axes), keepdims=True)[finite],
        1e-5,
    )


@pytest.mark.parametrize("shape, axis", [("600x20001", 1), ("40000x12", 0)])
def test_the_variance_survives_a_large_mean_and_an_outlier(hopper, shape, axis):
    x = random(f"{shape}xf32") + np.float32(1e4)
    x[0, 0], x[1, 1], x[2], x[:, 2] = 1e7, -1e7, 1e4, 1e4
    (variance,) = hopper.call(hopper.compile(trace(lambda ops, x: statistics(ops, x, [axis])[2], x)), x)
    np.testing.assert_allclose(variance, x.astype(np.float64).var(axis, keepdims=True), rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("shape, axis", [("6x300001", 1), ("600x20001", 1), ("20001x8", 0)])
def test_searches_find_the_first_extreme_or_nan(hopper, shape, axis):
    x = with_special_rows(np.round(random(f"{shape}xbf16")), [axis])
    hopper.check(lambda ops, x: [ops.reduce(x, kind=kind, axes=[axis]) for kind in ("argmax", "argmin", "min")], x)


@pytest.mark.parametrize("element", ["i8", "f64"])
def test_a_permuted_tensor_is_reduced_to_one_number(run, element):
    x = random(f"50x60x300x{element}").transpose(2, 0, 1)
    run.check(lambda ops, x: [ops.reduce(x, kind=kind, axes=[0, 1, 2]) for kind in ("sum", "max")], x)


@pytest.mark.parametrize("start", [1, 8])
def test_rows_do_not_see_their_neighbours_in_memory(run, start):
    padded = np.full((40, 1003), np.nan, ELEMENT["f16"].dtype)
    x = padded[:, start:-1]
    x[:] = random(f"40x{x.shape[1]}xf16")
    weight = random(f"{x.shape[1]}xf16", 1)
    run.check(lambda ops, x, w: (ops.rms_norm(x, w, eps=1e-5), ops.reduce(x, kind="max", axes=[1])), x, weight)
    run.check(lambda ops, x, w: ops.reduce(ops.mul(x, w), kind="sum", axes=[1]), x, weight)


def test_operands_in_other_layouts(run):
    x, y = random("1x96x4096xf32"), random("4096x96xf32").T
    run.check(lambda ops, x, y: ops.softmax(ops.add(x, y), axis=1), x, y)
    run.check(lambda ops, y: ops.softmax(y, axis=0), y)


def test_a_gather_from_a_softmax(run):
    x, at = random("5x9001xbf16"), np.array([[0], [9000], [-1], [9001], [77]], np.int32)
    run.check(lambda ops, x, at: ops.take_along(ops.softmax(x, axis=1), at, axis=1), x, at)


@pytest.mark.parametrize("axis", [1, 2])
def test_gathered_rows_are_summed(run, axis):
    table, at = random("50x136xbf16"), np.arange(-1, 62, dtype=np.int32).reshape(9, 7)
    run.check(lambda ops, table, at: ops.reduce(ops.take(table, at, axis=0), kind="sum", axes=[axis]), table, at)


def test_a_norm_of_a_concat(run):
    a, b, weight = random("33x100xf16"), random("33x156xf16"), random("256xf16")
    run.check(lambda ops, a, b, weight: ops.rms_norm(ops.concat(a, b, axis=1), weight, eps=1e-5), a, b, weight)


def test_reversed_rows(run):
    run.check(
        lambda ops, x: [ops.softmax(x, axis=1), ops.reduce(x, kind="argmax", axes=[1])], random("9x512xf32")[:, ::-1]
    )


# shape, order in memory, reduced axes
PERMUTED = {
    "short rows": ("64x200x24xf32", [1, 2, 0], [2]),
    "odd rows": ("16001x35xbf16", [1, 0], [1]),
    "long rows": ("400x700xf32", [1, 0], [1]),
    "tiles of columns": ("136x3x331xbf16", [2, 1, 0], [1]),
    "tiles of rows": ("150x261x2xf32", [1, 0, 2], [2]),
    "two reduced axes": ("40x6x11x32xf16", [3, 2, 1, 0], [2, 3]),
}


@pytest.mark.parametrize("has_coordinates", [False, True])
@pytest.mark.parametrize("name", PERMUTED)
def test_an_input_in_another_order_than_the_results(run, name, has_coordinates):
    type, order, axes = PERMUTED[name]
    x = random(type).transpose(order).copy().transpose(np.argsort(order))

    def body(ops, x):
        if has_coordinates:
            x = ops.concat(ops.slice(x, axis=0, start=3), ops.neg(ops.slice(x, axis=0, stop=3)), axis=0)
        return statistics(ops, x, axes)

    run.check(body, x)


READERS = {
    "a slice": lambda ops, y, x: ops.slice(y, axis=1, start=1, step=2),
    "a flip": lambda ops, y, x: ops.slice(y, axis=1, step=-1),
    "a concat": lambda ops, y, x: ops.concat(y, ops.slice(x, axis=0, stop=3), axis=0),
    "a sum of other axes": lambda ops, y, x: ops.reduce(y, kind="sum", axes=[0]),
}


@pytest.mark.parametrize("name", READERS)
def test_a_reader_computes_a_norm_from_its_folds(run, monkeypatch, name):
    monkeypatch.setattr(gather_rows, "_LEAST_RECOMPUTED", 0)
    x = random("37x52xf32")
    run.check(lambda ops, x, w: READERS[name](ops, ops.layer_norm(x, w, w, eps=1e-5), x), x, x[1].copy())


def test_short_odd_rows_are_staged_beside_a_broadcast(run):
    x, y = random("3x60001x3xf16"), random("60001x3xf16", 1)
    run.check(lambda ops, x, y: ops.softmax(ops.mul(x, y), axis=2), x, y)


def test_many_weights_on_a_long_row(run):
    def body(ops, x, a, b, c):
        return ops.add(ops.mul(ops.rms_norm(x, a, eps=1e-5), b), c)

    run.check(body, random("300x16384xf32"), *(random("16384xf32", seed) for seed in (1, 2, 3)))


@pytest.mark.parametrize("shape, start", [("70001x18xbf16", 3), ("3x20000x7xf32", 2), ("90000x20xi8", 1)])
def test_short_sliced_rows_do_not_see_the_gaps(run, shape, start):
    padded = random(shape)
    padded[..., :start] = -128
    x, axis = padded[..., start:], padded.ndim - 1
    run.check(lambda ops, x: [ops.reduce(x, kind=kind, axes=[axis]) for kind in ("min", "argmin")], x)
    if x.dtype != np.int8:
        run.check(lambda ops, x, w: ops.rms_norm(x, w, eps=1e-5), x, x.reshape(-1, x.shape[-1])[0].copy())


@pytest.mark.parametrize("shape, axis", [("5001x4", 1), ("33x9001", 1), ("40x1003", 0)])
def test_an_input_that_only_the_results_of_rows_read(run, shape, axis):
    x = random(f"{shape}xf32")
    y = random(f"{x.shape[1 - axis]}xf32", 1)
    run.check(lambda ops, x, y: ops.mul(ops.reduce(x, kind="max", axes=[axis]), y), x, y)


def test_a_quotient_is_correctly_rounded_unless_it_is_subnormal(hopper):
    bits = np.random.default_rng(0).integers(1 << 32, size=(2, 4096, 256), dtype=np.uint32)
    (a, b), limits = bits.view(np.float32), np.finfo(np.float32)
    special = np.float32([0, 1, 3, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal])
    a[0], b[0] = (each.ravel() for each in np.meshgrid(*[np.concatenate([special, -special])] * 2))

    def body(ops, a, b):
        return (quotient := ops.div(a, b)), ops.reduce(quotient, kind="max", axes=[1])

    text = trace(body, a, b)
    assert kernels_of(text) == ["reduce"]
    result, _ = hopper.call(hopper.compile(text), a, b)
    with np.errstate(all="ignore"):
        exact = a / b
    np.testing.assert_allclose(result, exact, rtol=0, atol=limits.smallest_subnormal)
    assert (np.signbit(result) == np.signbit(exact))[~np.isnan(exact)].all()


@pytest.mark.parametrize(
    "type, order",
    [("512x640x2xf16", [1, 2, 0]), ("301x403x3xf32", [2, 1, 0]), ("64x2000x7x2xbf16", [2, 1, 3, 0])],
)
def test_very_short_rows_whose_results_are_transposed(hopper, type, order):
    x, axis = random(type).transpose(order).copy().transpose(np.argsort(order)), len(order) - 1
    y = random(f"{x.shape[-2]}x1xf32", 1)

    def body(ops, x, y):
        _, mean, variance = statistics(ops, x, [axis])
        return ops.mul(mean, y), variance, ops.reduce(x, kind="argmax", axes=[axis], keepdims=True)

    hopper.check(body, with_special_rows(x, [axis]), y)


def test_a_transposed_softmax_of_pairs(hopper):
    x = random("2x2x4256x127xbf16").transpose(3, 2, 1, 0)
    hopper.check(lambda ops, x: ops.softmax(x, axis=3), x)


@pytest.mark.parametrize("divisor", [3, -10, 745, 0.1, 2**20 - 1])
def test_a_quotient_by_a_constant_is_correctly_rounded_unless_it_is_tiny(hopper, divisor):
    x = np.random.default_rng(0).integers(1 << 32, size=(4096, 256), dtype=np.uint32).view(np.float32)
    x[0, :4] = 0.0, -0.0, np.inf, -np.inf

    def body(ops, x):
        return (quotient := ops.div(x, ops.constant(divisor, "f32"))), ops.reduce(quotient, kind="max", axes=[1])

    result, _ = hopper.call(hopper.compile(trace(body, x)), x)
    with np.errstate(all="ignore"):
        exact = x / np.float32(divisor)
    is_tiny = np.abs(exact) < 2.0**-100
    np.testing.assert_array_equal(result[~is_tiny], exact[~is_tiny])
    assert (np.abs(result[is_tiny] - exact[is_tiny]) <= np.spacing(np.abs(exact[is_tiny]))).all()
    assert (np.signbit(result) == np.signbit(exact))[is_tiny].all()
