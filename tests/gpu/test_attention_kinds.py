"""Attention beyond 16-bit heads of one size: f32, large heads, latent attention, and dense masks and biases."""

import numpy as np
import pytest

from tests.gpu.test_attention import attend, qkv, starts
from tests.gpu.test_attention_range import check_fused, spelled
from tests.gpu.test_paged_attention import paged
from tests.programs import random, trace


@pytest.mark.parametrize(
    "queries, keys, features, values, element",
    [
        (150, 333, 128, 128, "f32"),
        (1, 3000, 128, 128, "f32"),
        (70, 100, 21, 35, "f32"),
        (70, 200, 576, 512, "f32"),
        (150, 333, 512, 512, "bf16"),
        (3, 1500, 576, 576, "f16"),
        (70, 1500, 576, 576, "f16"),
        (150, 333, 576, 512, "bf16"),
        (150, 333, 264, 300, "bf16"),
        (40, 90, 24, 400, "f16"),
        (150, 333, 192, 128, "bf16"),
        (150, 333, 40, 200, "f16"),
    ],
)
def test_head_sizes(gpu, queries, keys, features, values, element):
    attend(gpu, "attention", *qkv(f"2x{queries}", f"2x{keys}", 4, 2, features, element, values), causal="bottom_right")


@pytest.mark.parametrize("features, element", [(64, "f32"), (512, "bf16")])
def test_packed(gpu, features, element):
    queries, keys = [1, 0, 130, 5, 40], [900, 7, 130, 0, 1]
    operands = qkv(sum(queries), sum(keys), 6, 2, features, element)
    attend(gpu, "varlen_attention", *operands, starts(queries), starts(keys), causal="bottom_right")


@pytest.mark.parametrize("heads", [16, 64])
def test_latent_attention_reads_its_values_from_the_keys(gpu, heads):
    q, k, v, *rest = paged([1, 1, 2], [700, 33, 1500], 16, heads, 1, features=576)
    for values in (k[..., :512], v[..., :512], k[..., 64:]):
        attend(gpu, "paged_attention", q, k, values, *rest, causal="bottom_right")

    def body(ops, q, k, *rest):
        return ops.paged_attention(q, k, ops.slice(k, axis=3, stop=512), *rest, causal="bottom_right")

    gpu.check(body, q, k, *rest)


@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_broadcast_batches_and_transposed_keys(run, element):
    q, k, v = qkv("3x70", "3x200", 2, 2, 64, element)
    attend(run, "attention", q, np.broadcast_to(k[:1], k.shape), v)
    turned = np.ascontiguousarray(k.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    attend(run, "attention", np.broadcast_to(q[:1], q.shape), turned, np.broadcast_to(v[:1], v.shape))


def test_f32_keeps_its_precision(run):
    q, k, v = qkv("1x100", "1x2000", 2, 2, 64, "f32")
    v += 3  # a sum that is truncated would drift
    text = trace(lambda ops, *operands: ops.attention(*operands), q, k, v)
    weights = np.exp(np.einsum("bshd,bthd->bhst", q.astype(float), k.astype(float)) / 8)
    exact = np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v.astype(float))
    assert np.abs(run.call(run.compile(text), q, k, v)[0] / exact - 1).max() < 1.5e-6


def test_f32_keeps_infinities_nans_and_the_largest_numbers(run):
    q, k, v = qkv("5x100", "5x70", 1, 1, 64, "f32")
    q[..., 0] = 1 + np.arange(100)[:, None] % 2 / 3  # with and without a low term
    k[0, 5, 0, 0], v[1, 9, 0, 3], v[1, 11, 0, 4] = -np.inf, np.inf, -np.inf
    k[2, 7, 0, 1] = np.array(0x7F800001, np.uint32).view(np.float32)  # a NaN that tf32 would truncate to infinity
    q[3, ..., 2], k[3, ..., 2] = np.finfo(np.float32).max, 0
    v[4] *= 1e-30
    with np.errstate(invalid="ignore"):
        out = run.check(lambda ops, *operands: ops.attention(*operands), q, k, v)
    assert np.isfinite(out[[0, 3, 4]]).all() and np.isnan(out[2]).all() and out[4].all()
    assert (out[1, :, 0, 3:5] == [np.inf, -np.inf]).all()


@pytest.mark.parametrize(
    "features, element, mask",
    [(128, "bf16", "bf16"), (128, "bf16", "f32"), (64, "f16", "i1"), (64, "f32", "f32"), (512, "bf16", "bf16")],
)
def test_a_dense_mask_in_any_layout(gpu, features, element, mask):
    q, k, v = qkv("2x197", "2x400", 4, 2, features, element)
    masks = [
        random(f"2x4x197x400x{mask}"),
        random(f"197x400x4x{mask}").transpose(2, 0, 1),
        random(f"2x1x197x401x{mask}")[..., 1:],
        random(f"2x4x197x404x{mask}")[..., 4:],
        random(f"2x4x197x402x{mask}")[..., 2:],
        random(f"4x1x400x{mask}"),
    ]
    for each in masks:
        attend(gpu, "attention", q, k, v, each)
    attend(gpu, "attention", q, k[:, :197], v[:, :197], masks[0][..., :197])


def test_a_bias_for_each_head_in_split_decode(gpu):
    attend(gpu, "attention", *qkv("2x1", "2x5000", 8, 2, 64), random("2x8x1x5000xbf16"))


def test_two_biases_and_padding(run):
    def modify(ops, scores, bias, other, padding):
        return ops.select(padding, ops.add(ops.add(scores, bias), other), ops.constant(-1e4, "f16"))

    q, k, v = (random(f"2x3x{tokens}x64xf16", seed) for seed, tokens in enumerate((150, 300, 300)))
    masks = random("3x150x300xf16"), random("2x1x150x300xf16", 1), random("2x1x1x300xi1")
    check_fused(run, spelled(modify), q / 4, k, v, *masks)


@pytest.mark.parametrize(
    "batch, queries, keys, features, mask",
    [(150, 49, 49, 32, "2x49x49xbf16"), (150, 1, 150, 128, None), (70, 197, 197, 64, "197xi1"), (70, 77, 77, 40, None)],
)
def test_many_short_sequences(gpu, batch, queries, keys, features, mask):
    masks = [random(mask)] if mask else []
    attend(gpu, "attention", *qkv(f"{batch}x{queries}", f"{batch}x{keys}", 2, 2, features), *masks)


def test_many_short_packed_sequences(gpu):
    bounds = starts(np.arange(300) * 7 % 40)
    attend(gpu, "varlen_attention", *qkv(bounds[-1], bounds[-1], 2, 2, 64), bounds, bounds, causal="top_left")


@pytest.mark.parametrize("features", [32, 64])
def test_many_packed_rows_of_a_small_head(gpu, features):
    bounds = starts([300, 0, 1, 97, 500, 47, 700])
    attend(gpu, "varlen_attention", *qkv(1645, 1645, 16, 2, features), bounds, bounds, causal="bottom_right")


@pytest.mark.parametrize("features, element", [(93, "f32"), (400, "bf16")])
def test_a_few_keys(gpu, features, element):
    attend(gpu, "attention", *qkv("90x5", "90x11", 4, 4, features, element), causal="bottom_right")


@pytest.mark.parametrize(
    "queries, keys, features, values, element, options",
    [
        (13, 13, 8, 8, "f32", {}),
        (6, 6, 64, 64, "bf16", {"causal": "top_left"}),
        (7, 3, 31, 10, "f16", {"causal": "bottom_right"}),
        (1, 17, 20, 256, "bf16", {"causal": "bottom_right", "window": 5, "softcap": 2.0}),
        (70, 1, 130, 6, "f32", {}),
    ],
)
def test_many_sequences_of_few_keys(gpu, queries, keys, features, values, element, options):
    q, k, v = qkv(f"701x{queries}", f"701x{keys}", 4, 2, features, element, values)
    attend(gpu, "attention", q, k, v, **options)
    attend(gpu, "attention", np.asfortranarray(q), k, np.broadcast_to(v[:1], v.shape), **options)


@pytest.mark.parametrize("mask", ["701x1x1x6xi1", "2x5x6xbf16"])
def test_few_keys_under_a_mask(gpu, mask):
    attend(gpu, "attention", *qkv("701x5", "701x6", 2, 2, 32), random(mask))


def test_few_keys_under_a_fill(gpu):
    def modify(ops, scores, mask):
        return ops.select(mask, scores, ops.constant(-1e4, "f16"))

    q, k, v = (random("701x2x3x32xf16", seed) for seed in range(3))
    check_fused(gpu, spelled(modify), q, k, v, random("701x1x3x3xi1"))  # one row in eight sees no key


@pytest.mark.parametrize("groups, element", [(4, "f32"), (4, "bf16"), (2, "bf16")])
def test_a_bias_for_each_head_that_all_queries_share(gpu, groups, element):
    attend(gpu, "attention", *qkv("2x300", "2x200", 4, groups, 64, element), random(f"2x4x1x200x{element}"))
