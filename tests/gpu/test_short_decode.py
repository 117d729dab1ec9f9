"""Attention for a few queries over a bounded number of keys."""

import numpy as np
import pytest

from opfuse.backends.cuda.kernels.attention import short_decode
from tests.attention_regions import attention
from tests.gpu.test_attention import attend, qkv
from tests.gpu.test_attention_regions import alibi
from tests.gpu.test_paged_attention import paged
from tests.programs import random


@pytest.fixture
def short(hopper, monkeypatch):
    """Hopper, on which this kernel runs whenever it can, and must run."""
    tilings, launch = [], short_decode.launch
    monkeypatch.setattr(short_decode, "launch", lambda *given: tilings.append(launch(*given)))
    monkeypatch.setattr(short_decode, "_is_faster", lambda *_: True)
    yield hopper
    assert tilings


@pytest.mark.parametrize("keys", [[1], [100], [2047], [300, 0, 1, 700, 128], [140] * 70], ids=lambda keys: sum(keys))
@pytest.mark.parametrize("group, features, page", [(7, 64, 64), (16, 128, 16)])
def test_paged(short, keys, group, features, page):
    attend(short, "paged_attention", *paged([1] * len(keys), keys, page, 2 * group, 2, features))


@pytest.mark.parametrize("features, values", [(8, 8), (32, 72), (80, 80), (192, 128), (256, 256)])
def test_head_sizes(short, features, values):
    attend(short, "paged_attention", *paged([1, 1], [300, 900], 48, 6, 2, features, "f16", values), window=250)


@pytest.mark.parametrize("keys", [90, 1500])
def test_one_sequence_with_several_tiles_and_rows_outside_all(short, keys):
    q, k, v, starts, *rest = paged([0, 5, *[0] * 5, 3], [9, keys, *[20] * 5, 2], 16, 6, 2)
    attend(short, "paged_attention", q, k, v, np.clip(starts, 1, 7), *rest, causal="bottom_right")


def test_pages_and_lengths_out_of_range(short):
    q, k, v, starts, table, _ = paged([1, 1, 1], [64, 64, 64], 16, width=4)
    k, v = (np.nan_to_num(pool.astype(np.float32)).astype(pool.dtype) for pool in (k, v))
    table[0, 1], table[1, 0], table[2, 3] = -1, 10**6, -(2**31)
    attend(short, "paged_attention", q, k, v, starts, table, np.int32([2**31 - 1, 60, -4]))


@pytest.mark.parametrize("causal", [None, "top_left", "bottom_right"])
def test_dense_with_several_queries(short, causal):
    attend(short, "attention", *qkv("3x4", "3x333", 6, 2, 64), causal=causal, softcap=5.0)


@pytest.mark.parametrize("is_table", [False, True])
def test_a_static_cache_with_a_score_and_sinks(short, is_table):
    lengths = np.reshape([0, 1, 1030], (3, 1, 1, 1))

    def mask(at):
        return at.read(np.arange(4096) < lengths) if is_table else at.k < at.read(lengths)

    operands = qkv("3x1", "3x4096", 4, 2, 64)
    text, arguments = attention("dense", *operands, score=alibi(4), mask=mask, sinks=random("4xf32"))
    short.check_text(text, *arguments)
