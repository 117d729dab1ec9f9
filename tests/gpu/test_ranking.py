"""sort, topk and sample."""

import math
import random as python_random

import numpy as np
import pytest

from opfuse.reference import layers
from tests.programs import ELEMENT, kernels_of, random, trace


def with_ties(type, seed=0):
    """Few distinct values, and among floats every special one."""
    x = random(type, seed)
    if x.dtype.kind not in "ib":
        specials = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, 1.5, 1.5, 1.5]).astype(x.dtype)
        places = np.random.default_rng(seed).integers(0, max(x.size, 1), x.size // 20)
        x.reshape(-1)[places] = np.resize(specials, places.shape)
    return x


def check_ranking(run, body, x, axis=-1):
    """Values must be the very elements, signs of zero included, and not merely close."""
    values, indices = run.check(body, x)
    assert np.array_equal(values.astype(float), np.take_along_axis(x, indices, axis).astype(float), equal_nan=True)
    has_sign = (values == values) | (x.itemsize > 2)  # converting a 16-bit NaN loses its sign
    assert np.array_equal(np.signbit(values)[has_sign], np.signbit(np.take_along_axis(x, indices, axis))[has_sign])


@pytest.mark.parametrize("length", [0, 1, 2, 9, 100, 1024, 1025, 4096, 4097, 8192, 12289, 70001])
@pytest.mark.parametrize("descending", [False, True])
def test_sort_at_any_length(run, length, descending):
    check_ranking(run, lambda ops, x: ops.sort(x, axis=-1, descending=descending), with_ties(f"3x{length}xf32"))


@pytest.mark.parametrize("element", [name for name, of in ELEMENT.items() if not of.is_fp8])
def test_every_element(run, element):
    x = with_ties(f"2x9000x{element}")
    check_ranking(run, lambda ops, x: ops.sort(x, axis=1), x)
    check_ranking(run, lambda ops, x: ops.topk(x, k=700), x)


def test_the_ends_of_the_integers(run):
    x = np.resize(np.array([2**31 - 1, -(2**31), 0, -1], np.int32), 5003)
    for descending in (False, True):
        check_ranking(run, lambda ops, x: ops.sort(x, axis=0, descending=descending), x)  # noqa: B023


@pytest.mark.parametrize("shape, axis", [("5000x3", 0), ("4x37x6", 1), ("65537x3", 1)])
def test_sort_on_any_axis_and_beyond_the_grid_limit(run, shape, axis):
    check_ranking(run, lambda ops, x: ops.sort(x, axis=axis), with_ties(f"{shape}xf16"), axis)


@pytest.mark.parametrize(
    "shape, k",
    [("300x64", 6), ("4x5", 0), ("4x5", 5), ("1x128256", 50), ("40x20000", 1), ("2x50000", 9000), ("2x5000", 4000)],
)
def test_topk(run, shape, k):
    check_ranking(run, lambda ops, x: ops.topk(x, k=k), random(f"{shape}xf32"))
    check_ranking(run, lambda ops, x: ops.topk(x, k=k), random(f"{shape}xi32"))


@pytest.mark.parametrize("length", [20, 3000, 9000])
def test_indices_may_be_declared_i64(run, length):
    types = [f"2x{length}xi16", f"2x{length}xi64"]
    check_ranking(run, lambda ops, x: ops.sort(x, axis=1, type=types), random(types[0]))


@pytest.mark.parametrize("length", [3000, 20000])
@pytest.mark.parametrize("varying", [0, 0xFF, 0xFF00FF00, 0xFF << 48], ids=hex)
def test_bytes_in_which_all_keys_agree_change_nothing(run, length, varying):
    x = np.random.default_rng(0).integers(-(2**63), 2**63, (2, length))
    x[0] &= varying  # the other row needs every pass
    check_ranking(run, lambda ops, x: ops.sort(x, axis=1), x)


@pytest.mark.parametrize("k", [3, 9000, 100000])
def test_topk_of_a_row_too_long_for_one_cluster(run, k):
    check_ranking(run, lambda ops, x: ops.topk(x, k=k), with_ties("1x600001xbf16"))


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(36))
def test_short_rows_of_any_layout(run, seed):
    pick = python_random.Random(seed)
    length = pick.choice([2, 3, 6, 9, 16, 17, 40, 64, 100, 257, 512])
    count, inner = pick.choice([2000, 150000, 1200000]), pick.choice([1, 1, 3, 8, 100, 1032])
    outer = max((count if run.target.startswith("sm_") else 2000) // (length * inner), 1) + pick.randrange(3)
    element = ["f32", "bf16", "i64", "f16", "i32", "i8", "f64", "i1", "i16"][seed % 9]
    order, margin = pick.choice([[0, 1, 2], pick.sample(range(3), 3)]), pick.choice([0, 0, 0, 1])
    sizes = "x".join(str((outer, length, inner)[axis] + margin * (axis == order[-1])) for axis in order)
    x, descending = with_ties(f"{sizes}x{element}")[..., margin:].transpose(np.argsort(order)), pick.random() < 0.5
    if seed % 4 != 3:
        check_ranking(run, lambda ops, x: ops.sort(x, axis=1, descending=descending), x, axis=1)
    else:
        run.check(lambda ops, x: ops.sort(x, axis=1, descending=descending)[0], x)


@pytest.mark.parametrize("shape, axis", [((50, 9, 7), 1), ((900, 5, 24), 2), ((300,), 0), ((6, 1, 5), 1)])
def test_work_around_a_short_sort_is_one_kernel(run, shape, axis):
    def body(ops, x, row):
        type, order = "x".join([*map(str, shape), "i32"]), np.roll(range(len(shape)), 1).tolist()
        values, indices = ops.sort(ops.add(ops.mul(x, row), ops.iota(type=type, axis=0)), axis=axis, descending=True)
        results = ops.sub(values, x), ops.add(indices, ops.iota(type=type, axis=len(shape) - 1))
        return tuple(ops.transpose(each, perm=order) for each in results)

    x = (np.arange(math.prod(shape), dtype=np.int32) * 7919 % 23).reshape(shape)
    row = random(f"{shape[-1]}xi32")
    assert kernels_of(trace(body, x, row)) == ["map" if shape[axis] == 1 else "scan"]
    run.check(body, x, row)


def test_a_fused_sort_orders_the_rounded_values(run):
    x = np.array([[1, 1.5, 1.25, 0.5]], ELEMENT["bf16"].dtype)
    indices = run.check(lambda ops, x: ops.sort(ops.add(x, ops.constant(512, "bf16")), axis=1)[1], x)
    assert indices.tolist() == [[0, 1, 2, 3]]


def test_a_large_sort_across_rows(run):
    check_ranking(run, lambda ops, x: ops.sort(x, axis=0), with_ties("601x450xf32"), axis=0)


def test_ties_keep_their_order(run):
    assert run.check(lambda ops, x: ops.topk(x, k=2), np.array([3, 2, 3], np.float32))[1].tolist() == [0, 2]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sort_that_is_sliced(run, axis):
    def body(ops, x):
        values, indices = ops.sort(x, axis=axis, descending=True)
        return ops.slice(values, axis=axis, stop=3), ops.slice(indices, axis=axis, stop=5)

    assert kernels_of(trace(body, "9x6000xf32")) == ["sort"]
    run.check(body, with_ties("9x6000xf32"))


def sample(run, logits, u, temperature=1.0, top_k=0, top_p=1.0):
    settings = zip((u, temperature, top_k, top_p), (np.float32, np.float32, np.int32, np.float32), strict=True)
    operands = [logits, *(np.broadcast_to(np.array(each, dtype), len(logits)).copy() for each, dtype in settings)]
    (tokens,) = run.call(run.compile(trace(lambda ops, *given: ops.sample(*given), *operands)), *operands)
    return tokens, operands


@pytest.mark.parametrize(
    "shape", ["1x128256xf32", "5x128256xbf16", "40x32000xf16", "150x1000xf32", "30x9001xf64", "50x1xf32", "50x7xf16"]
)
def test_sample_matches_the_reference_away_from_boundaries(run, shape):
    logits, generator = random(shape, scale=4), np.random.default_rng(len(shape))
    choices = ([0.7, 1, 1, 2, 0, -1], [0, 0, 1, 50, 3000, -1, 2**30], [0.9, 0.5, 1, 0.99, 0, 0.1])
    settings = [np.resize(each, len(logits)) for each in choices]
    tokens, operands = sample(run, logits, generator.random(len(logits)), *settings)
    clear = 0
    for token, *row in zip(tokens, *(each.astype(float) for each in operands), strict=True):
        x, u, temperature, top_k, top_p = row
        nudged = {
            layers.sample(x, u + shift, temperature, int(top_k), top_p + stretch * (top_p < 1))
            for shift in (-1e-6, 1e-6)
            for stretch in (-1e-6, 1e-6)
        }
        clear += len(nudged) == 1
        assert token in nudged
    assert clear >= 0.8 * len(tokens)


def test_sample_follows_the_distribution(run):
    logits = np.tile(np.log(np.array([0.05, 0.4, 0.02, 0.2, 0.03, 0.3], np.float32)), (2000, 1))
    tokens, _ = sample(run, logits, (np.arange(2000) + 0.5) / 2000, top_k=4, top_p=0.9)
    assert np.abs(np.bincount(tokens, minlength=6) - 2000 * np.array([0, 4, 0, 2, 0, 3]) / 9).max() <= 1


def test_ties_at_the_cut_all_stay_and_u_reaches_both_ends(run):
    logits = np.tile(np.array([-np.inf, 1, 0, 1, 1, -np.inf], np.float32), (3, 1))
    assert sample(run, logits, [0, 0.5, 1], top_k=1)[0].tolist() == [1, 3, 4]
    assert sample(run, logits, [0, 0.5, 1], top_p=0.1)[0].tolist() == [1, 3, 4]
    assert sample(run, logits, [0, 0.35, 1])[0].tolist() == [1, 2, 4]


@pytest.mark.parametrize("vocabulary", [50, 40000])
def test_bad_rows_give_an_index_in_range_and_harm_no_other(run, vocabulary):
    logits = random(f"6x{vocabulary}xf32")
    logits[0], logits[1], logits[2, 7], logits[3, 9], logits[5, 11] = np.nan, -np.inf, np.nan, np.inf, 100
    tokens, _ = sample(run, logits, 0.5, [1, 1, 1, 1, np.nan, 1], top_p=0.9)
    assert tokens.tolist() == [0, 0, 7, 9, logits[4].argmax(), 11]


@pytest.mark.parametrize("type, axis", [("301x9xf32", 1), ("7x500xbf16", 0), ("5x100x7xi64", 1), ("3x1xi8", 1)])
def test_very_short_rows(gpu, type, axis):
    for x in (with_ties(type), with_ties(type).T.copy().T):
        gpu.check(lambda ops, x: ops.sort(x, axis=axis, descending=True), x)
