import math

import numpy as np
import pytest

from tests.programs import random, trace, type_of


def qkv(queries, keys, heads, groups, features, element="bf16", values=None):
    shapes = (
        f"{queries}x{heads}x{features}",
        f"{keys}x{groups}x{features}",
        f"{keys}x{groups}x{values or features}",
    )
    return [random(f"{shape}x{element}", seed) for seed, shape in enumerate(shapes)]


def attend(run, name, q, k, v, *extras, **options):
    """The result and lse."""
    types = [
        type_of(np.empty((*q.shape[:-1], v.shape[-1]), q.dtype)),
        type_of(np.empty(q.shape[:-1], np.float32)),
    ]
    return run.check(lambda ops, *operands: getattr(ops, name)(*operands, type=types, **options), q, k, v, *extras)


def starts(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


@pytest.mark.parametrize("causal", [None, "bottom_right", "top_left"])
@pytest.mark.parametrize("features, element", [(32, "f16"), (64, "bf16"), (128, "f16"), (256, "bf16")])
@pytest.mark.parametrize("queries, keys", [(200, 333), (300, 130)])
def test_dense(run, queries, keys, features, element, causal):
    attend(run, "attention", *qkv(f"2x{queries}", f"2x{keys}", 4, 2, features, element), causal=causal)


@pytest.mark.parametrize("group", [1, 2, 3, 5, 6, 7, 8, 12, 16, 71, 130])
def test_any_group_size(run, group):
    attend(run, "attention", *qkv("1x45", "1x150", 2 * group, 2, 64), causal="bottom_right")
    lengths = starts([1, 30, 0, 14])
    attend(run, "varlen_attention", *qkv(45, 45, 2 * group, 2, 64), lengths, lengths, causal="bottom_right")


def test_more_tiles_than_blocks(run):
    for causal in (None, "top_left"):
        attend(run, "attention", *qkv("5x400", "5x400", 16, 4, 128), causal=causal)


@pytest.mark.parametrize("causal", [None, "bottom_right", "top_left"])
@pytest.mark.parametrize("features", [32, 64, 128])
def test_packed(run, features, causal):
    queries, keys = [1, 0, 130, 257, 5, 128, 40] * 2, [300, 7, 130, 100, 0, 128, 1] * 2
    operands = qkv(sum(queries), sum(keys), 12, 2, features, "f16")
    attend(run, "varlen_attention", *operands, starts(queries), starts(keys), causal=causal)


def test_rows_outside_every_sequence_change_nothing(run):
    q, k, v = qkv(300, 300, 6, 1, 128)
    for cache in (k, v):
        cache[:3] = cache[150:] = np.nan
    bounds = np.array([3, 20, 150], np.int32)
    out, lse = attend(run, "varlen_attention", q, k, v, bounds, bounds)
    assert np.isfinite(out.astype(np.float32)).all() and not out[150:].any() and (lse[150:] == -np.inf).all()


def test_a_nan_stays_in_its_own_sequence(run):
    q, k, v = qkv(60, 60, 2, 2, 64)
    v[20:40] = np.nan
    out, _ = attend(run, "varlen_attention", q, k, v, starts([20] * 3), starts([20] * 3))
    assert np.isnan(out.astype(np.float32)).any(axis=(1, 2)).tolist() == [False] * 20 + [True] * 20 + [False] * 20


def test_malformed_starts_stay_in_bounds(gpu):
    q, k, v = qkv(200, 200, 2, 1, 64)
    text = trace(lambda ops, *operands: ops.varlen_attention(*operands), q, k, v, "6xi32", "6xi32")
    bad = np.array([-5, 10**9, 0, 200, -(2**31), 2**31 - 1], np.int32)
    assert gpu.call(gpu.compile(text), q, k, v, bad, bad[::-1])[0].shape == q.shape


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1, "causal": "bottom_right"},
        {"window": 150},
        {"window": 140, "causal": "top_left"},
        {"softcap": 1.5},
        {"softcap": 50.0, "causal": "bottom_right"},
        {"scale": -0.2},
        {"scale": 0.0, "causal": "bottom_right"},
        {"rope_theta": 1e4, "causal": "bottom_right"},
    ],
    ids=str,
)
@pytest.mark.parametrize("element", ["f16", "f32"])
def test_options(run, options, element):
    attend(run, "attention", *qkv("1x300", "1x450", 3, 1, 64, element), **options)


@pytest.mark.parametrize(
    "mask", ["2x1x70x200xi1", "200xi1", "70x1xi1", "2x4x70x200xf16", "4x1x200xf32", "2x1x1x200xf16", "2x1x1x200xi1"]
)
def test_masks(run, mask):
    attend(run, "attention", *qkv("2x70", "2x200", 4, 2, 64, "f16"), random(mask, 5))


def test_the_lowest_float_as_a_mask_is_still_a_number(run):
    mask = np.where(random("9x140xi1"), 0, np.finfo(np.float32).min).astype(np.float32)
    mask[0] = np.finfo(np.float32).min
    q, k, v = qkv("1x9", "1x140", 1, 1, 64)
    run.check(lambda ops, *operands: ops.attention(*operands), q, k, v, mask)


@pytest.mark.parametrize(
    "features, values, element",
    [(20, 24, "f16"), (96, 40, "bf16"), (100, 100, "f16"), (300, 300, "f16"), (8, 8, "f64")],
)
def test_head_sizes_off_the_tile(run, features, values, element):
    q, k, v = qkv("2x33", "2x150", 2, 1, features, element, values)
    run.check(lambda ops, *operands: ops.attention(*operands, causal="bottom_right"), q, k, v)


def test_operands_that_are_views(run):
    stacked = random("2x3x4x90x64xf16")
    attend(run, "attention", *(stacked[:, part].transpose(0, 2, 1, 3) for part in range(3)), causal="top_left")


def flat_scores(values, queries=1, heads=1, groups=1, features=32):
    """With q = 0, attention is the mean of the visible values."""
    v = np.ones((len(values), groups, features), np.float16) * np.array(values, np.float16)[:, None, None]
    return np.zeros((queries, heads, features), np.float16), np.ones_like(v), v


def test_a_query_that_sees_no_key_gives_zero(run):
    out, lse = attend(run, "attention", *(each[None] for each in flat_scores([1, 3])), np.zeros(2, bool))
    assert not out.any() and lse.item() == -np.inf


@pytest.mark.parametrize("causal, expected", [("top_left", [0, 1.5]), ("bottom_right", [1.5, 3])])
def test_where_the_diagonal_sits(run, causal, expected):
    out, _ = attend(run, "attention", *(each[None] for each in flat_scores([0, 3, 6], 2)), causal=causal)
    assert out[0, :, 0, 0].tolist() == expected


def test_empty_sequences(run):
    bounds = np.array([[0, 0, 1, 1, 2], [0, 0, 2, 2, 3]], np.int32)
    out, _ = attend(run, "varlen_attention", *flat_scores([1, 3, 5], 2, 6, 2), *bounds)
    assert out[..., 0].tolist() == [[2] * 6, [5] * 6]


@pytest.mark.parametrize("features", [20, 80, 96])
def test_every_lane_of_an_odd_head(run, features):
    q, k, v = flat_scores([0, 4], features=features)
    q[..., -1], k[0], k[1, :, -1] = 1, 0, math.log(3)
    out, _ = attend(run, "attention", q[None], k[None], v[None], scale=1.0)
    assert np.allclose(out, 3, atol=4e-3)


@pytest.mark.parametrize("queries, keys", [(0, 5), (5, 0), (1, 1)])
def test_sizes_of_zero_and_one(run, queries, keys):
    attend(run, "attention", *qkv(f"2x{queries}", f"2x{keys}", 2, 1, 32))
    attend(run, "varlen_attention", *qkv(queries, keys, 2, 1, 32), starts([queries]), starts([keys]))


def test_a_batch_beyond_the_grid_limit(gpu):
    q, k, v = qkv("65537x1", "65537x1", 1, 1, 8, "f16")
    text = trace(lambda ops, *operands: ops.attention(*operands), q, k, v)
    assert np.allclose(gpu.call(gpu.compile(text), q, k, v)[0], v, rtol=2e-3)


@pytest.mark.parametrize("causal, features", [(None, 64), ("top_left", 32)])
def test_many_rows_of_a_small_head(run, causal, features):
    attend(run, "attention", *qkv("9x500", "9x500", 6, 3, features), causal=causal)


@pytest.mark.parametrize("step", [-0.3, -0.02, 0.02])
def test_scores_that_keep_rising_or_falling(run, step):
    q, k, v = qkv("1x130", "1x900", 1, 1, 128, "f16")
    q[..., 0], k[0, :, 0, 0] = 8, step * np.arange(900)
    attend(run, "attention", q, k, v)


def test_keys_broadcast_or_repeated_over_the_heads(run):
    q, k, v = qkv("2x40", "2x90", 6, 1, 64)
    attend(run, "attention", q, *(np.broadcast_to(each, (2, 90, 6, 64)) for each in (k, v)))

    def body(ops, q, distinct):
        repeated = ops.reshape(ops.broadcast(distinct, type="2x90x2x3x64xbf16"), type="2x90x6x64xbf16")
        return ops.transpose(ops.attention(q, repeated, repeated), perm=[0, 2, 1, 3])

    run.check(body, q, random("2x90x2x1x64xbf16"))
