"""Spelled-out attention is one kernel, and keeps the NaNs, infinities and range that eager torch and JAX give it."""

import os
from collections import Counter

import numpy as np
import pytest

import opfuse
from tests.programs import kernels_of

NAN, INF = float("nan"), float("inf")

# Each hides the keys in `pad`. `where` is torch's or JAX's, and `low` is the element type's lowest number.
MASKS = {
    "lowest": lambda where, s, pad, low: where(pad, low, s),
    "inverted": lambda where, s, pad, low: where(~pad, s, -1e4),
    "before the scale": lambda where, s, pad, low: where(pad, -1e4, s) / 4,
    "twice": lambda where, s, pad, low: where(pad, low, where(pad, -1e4, s * 0.5)),
}
SCALES = {"mul": (lambda s, by: s * by, 100), "left": (lambda s, by: by * s, 100), "div": (lambda s, by: s / by, 0.01)}
PAD = np.array([[False, False, True], [True, True, True]])


def column(*values, dtype=np.float16):
    return np.pad(np.array(values, dtype)[:, None], [(0, 0), (0, 7)])


@pytest.fixture
def from_torch(compiler):
    """Returns a function that runs attention with `modify` on its scores, and gives the result's first column."""
    torch = compiler.torch

    def call(modify, *arrays):
        def function(q, k, v, *extras):
            return modify(torch.where, q @ k.mT, *extras).softmax(-1) @ v

        tensors = [torch.as_tensor(array, device=compiler.device) for array in arrays]
        result = compiler(function)(*tensors)
        torch.testing.assert_close(result, function(*tensors))
        assert compiler.kernels() == Counter(attention=1)
        return result[:, 0].tolist()

    return call


@pytest.fixture
def from_jax(run):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    jax = pytest.importorskip("jax")

    def call(modify, *arrays):
        def function(q, k, v, *extras):
            return jax.nn.softmax(modify(jax.numpy.where, q @ k.T, *extras)) @ v

        text = opfuse.from_jax(function, *arrays)
        (result,) = run.call(run.compile(text), *arrays)
        np.testing.assert_allclose(result, function(*map(jax.numpy.asarray, arrays)), rtol=2e-3)
        assert kernels_of(text) == ["attention"]
        return result[:, 0].tolist()

    return call


def check_hidden_key(call, mask, dtype, hidden):
    low = float(np.finfo(dtype).min)
    operands = column(1, 1, dtype=dtype), column(1, 1, hidden, dtype=dtype), column(1, 3, 8, dtype=dtype)
    assert call(lambda where, s, pad: MASKS[mask](where, s, pad, low), *operands, PAD) == pytest.approx([2, 4])


def check_run_time_scale(call, name):
    scale, by = SCALES[name]
    operands = column(1000), column(0.001, 0.001), column(1, 3), np.array(by, np.float16)
    assert call(lambda where, s, by: scale(s, by), *operands) == [2]


@pytest.mark.parametrize("dtype, hidden", [(np.float16, NAN), (np.float32, INF)])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.sampled
def test_torch_hides_a_key(from_torch, mask, dtype, hidden):
    check_hidden_key(from_torch, mask, dtype, hidden)


@pytest.mark.parametrize("dtype, hidden", [(np.float16, INF), (np.float32, NAN)])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.sampled
def test_jax_hides_a_key(from_jax, mask, dtype, hidden):
    check_hidden_key(from_jax, mask, dtype, hidden)


@pytest.mark.parametrize("fill, expected", [(-65504, [2, 4]), (-1e4, [2, 4]), (1, [4, 4])])
def test_masked_fill_takes_any_constant(from_torch, fill, expected):
    operands = column(1, 1), column(1, 1, NAN), column(1, 3, 8)
    assert from_torch(lambda where, s, pad: s.masked_fill(pad, fill), *operands, PAD) == expected


@pytest.mark.parametrize("name", SCALES)
def test_torch_scales_at_run_time(from_torch, name):
    check_run_time_scale(from_torch, name)


@pytest.mark.parametrize("name", SCALES)
def test_jax_scales_at_run_time(from_jax, name):
    check_run_time_scale(from_jax, name)


@pytest.mark.parametrize("by", [100, 100.0])
def test_a_scale_tensor_of_another_type(from_torch, by):
    operands = column(1000), column(0.001, 0.001), column(1, 3)
    assert from_torch(lambda where, s, by: s * by, *operands, by) == [2]


def test_huge_equal_scores_in_sdpa(compiler):
    torch = compiler.torch
    q, v = (torch.full([1, 1, 2, 64], each, dtype=torch.bfloat16, device=compiler.device) for each in (1e5, 1))
    v[:, :, 1] = 3
    assert (compiler(lambda q, v: torch.nn.functional.scaled_dot_product_attention(q, q, v))(q, v) == 2).all()
