"""opf.reduce_window: pooling and depthwise convolution."""

import numpy as np
import pytest

from opfuse.backends.cuda.kernels import domain
from opfuse.backends.cuda.kernels.stencil import family
from tests.programs import kernels_of, random, trace

CONVOLUTIONS = {  # x, the weights, and the attributes
    "channels last": ("2x9x13x24xbf16", "1x3x3x24xbf16", {"axes": [1, 2], "padding": [1, 1, 1, 1]}),
    "a wide window": ("1x11x10x64xf16", "1x7x7x64xf16", {"axes": [1, 2], "padding": [3, 3, 3, 3]}),
    "channels first": ("2x3x17x19xf32", "1x3x5x3xf32", {"axes": [2, 3], "strides": [2, 1], "padding": [2, 0, 1, 4]}),
    "causal": ("2x5x37xbf16", "1x5x4xbf16", {"axes": [2], "padding": [3, 0]}),
    "dilated, on odd channels": ("2x300x7xf64", "2x3x1xf64", {"axes": [1], "dilations": [70], "padding": [9, 9]}),
    "a long filter": ("500xi16", "74xi16", {"axes": [0], "strides": [3]}),
}
POOLS = {
    "max": ("2x9x11x16xbf16", {"axes": [1, 2], "window": [3, 3], "strides": [2, 2], "padding": [1, 1, 1, 2]}),
    "argmax": ("2x2x9x11xf32", {"axes": [2, 3], "window": [3, 2], "dilations": [2, 1], "padding": [1, 1, 3, 0]}),
    "sum": ("3x9x50xf16", {"axes": [2], "window": [3], "strides": [2], "padding": [1, 0]}),
    "min": ("3x5x6x7x2xi8", {"axes": [1, 2, 3], "window": [2, 3, 2], "strides": [1, 2, 3], "padding": [1] * 6}),
}


@pytest.fixture(autouse=True)
def large_tiles(monkeypatch):
    """Gives small tensors the tiles and the orders of large ones."""
    monkeypatch.setattr(family, "_LEAST_PERMUTED", 0)
    monkeypatch.setattr(domain, "_LEAST_SPECIALISED", 0)
    monkeypatch.setattr(family, "_TILES_PER_MULTIPROCESSOR", 2**-20)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_depthwise_convolution_with_an_epilogue(run, name):
    *types, attributes = CONVOLUTIONS[name]
    x, weights = map(random, types)

    def body(ops, x, w, bias):
        y = ops.reduce_window(
            x, w, kind="sum", window=[weights.shape[each] for each in attributes["axes"]], **attributes
        )
        return y, ops.relu(ops.add(y, bias))

    bias = weights[(slice(1),) * weights.ndim].copy()
    assert kernels_of(trace(body, x, weights, bias)) == ["stencil"]
    run.check(body, x, weights, bias)


@pytest.mark.parametrize("kind", POOLS)
def test_pooling_with_ties_and_values_that_are_not_finite(run, kind):
    type, attributes = POOLS[kind]
    x = np.round(random(type)).astype(random(type).dtype)
    if kind != "min":
        x.flat[::17], x.flat[5::61], x[1, 1] = np.inf, np.nan, -np.inf
    run.check(lambda ops, x: ops.reduce_window(x, kind=kind, **attributes), x)


@pytest.mark.parametrize("size, stride, before", [(2, 2, 0), (4, 4, 4), (3, 1, 0), (3, 2, 1), (5, 2, 2), (40, 8, 8)])
@pytest.mark.parametrize("kind, of", [("max", "bf16"), ("argmax", "f32"), ("sum", "f16")])
def test_aligned_windows_along_the_last_axis(run, kind, of, size, stride, before):
    attributes = {"axes": [1, 2], "window": [2, size], "strides": [2, stride], "padding": [1, 0, before, 3]}
    run.check(lambda ops, x: ops.reduce_window(ops.neg(x), kind=kind, **attributes), random(f"3x5x72x{of}"))


@pytest.mark.parametrize("type", ["3x70x16xbf16", "5x2x4xf32", "2x66x10xf16"])
def test_windows_that_tile_short_rows(run, type):
    run.check(lambda ops, x: ops.reduce_window(x, kind="max", axes=[1, 2], window=[2, 2], strides=[2, 2]), random(type))


def test_a_wider_sum_does_not_overflow(run):
    x = np.full((3, 12), 60000, np.float16)
    total = run.check(lambda ops, x: ops.reduce_window(x, kind="sum", axes=[1], window=[4], strides=[4], to="f32"), x)
    assert (total == 240000).all()


def test_one_program_serves_any_size_and_strides(run):
    def body(ops, x, weights):
        return ops.reduce_window(x, weights, kind="sum", axes=[0], window=[3], padding=[0, 1])

    text, x, weights = trace(body, "?x?xf32", "3x?xf32"), random("16x16xf32"), random("16x3xf32").T
    for view in (x, x.T[::-1], x[:1], x[:0]):
        run.check_text(text, view, weights)


@pytest.mark.parametrize("kind", ["max", "sum", "min"])
def test_a_prologue_leaves_the_padding_alone(run, kind):
    type, attributes = POOLS[kind]
    x = random(type)
    scale = random(type, 1)[tuple(slice(1 if axis in attributes["axes"] else None) for axis in range(x.ndim))].copy()

    def body(ops, x, scale, residual):
        return ops.reduce_window(ops.add(ops.abs(ops.mul(x, scale)), residual), kind=kind, **attributes)

    assert kernels_of(trace(body, x, scale, x)) == ["stencil"]
    run.check(body, x, scale, random(type, 2))


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize("stored, term", [("bf16", "f32"), ("f32", "f16")])
def test_a_prologue_may_cast(run, kind, stored, term):
    def body(ops, x):
        y = ops.add(ops.cast(x, to=term), ops.constant(1, term))
        return ops.reduce_window(y, kind=kind, axes=[1], window=[4], strides=[2], padding=[1, 2])

    assert kernels_of(trace(body, f"9x24x{stored}")) == ["stencil"]
    run.check(body, random(f"9x24x{stored}"))


@pytest.mark.parametrize("order", [(2, 3, 1, 0), (0, 1, 3, 2), (3, 0, 2, 1), (1, 0, 2, 3)])
@pytest.mark.parametrize("kind, is_copied", [("weighted", False), ("max", False), ("max", True), ("argmax", True)])
def test_a_permuted_input(run, monkeypatch, kind, is_copied, order):
    monkeypatch.setattr(family, "_LEAST_COPIED_BYTES", 0 if is_copied else 2**30)
    x = random("4x24x29x70xf16").transpose(order).copy().transpose(np.argsort(order))
    attributes = {"axes": [2, 3], "window": [3, 2], "strides": [1, 2], "padding": [1, 1, 0, 1]}

    def body(ops, x, row, weights):
        operands = [weights] if kind == "weighted" else []
        return ops.reduce_window(ops.add(x, row), *operands, kind="sum" if operands else kind, **attributes)

    run.check(body, x, random("70xf16", 1), random("1x24x3x2xf16", 2))


@pytest.mark.parametrize("type, before", [("3x70x13xbf16", 0), ("130x1x10xf32", 2), ("3x7xf16", 1)])
def test_overlapping_windows_along_short_rows(run, type, before):
    x = random(type)
    attributes = {"axes": [x.ndim - 1], "window": [4], "padding": [before, before]}
    run.check(lambda ops, x, y: ops.reduce_window(ops.sub(x, y), kind="max", **attributes), x, x[..., :1].copy())


def test_a_batch_of_short_rows_shares_its_weights(run):
    attributes = {"axes": [2], "window": [5], "padding": [2, 2]}
    arguments = random("21x6x7xf32"), random("1x6x5xf32", 1)
    run.check(lambda ops, x, weights: ops.reduce_window(x, weights, kind="sum", **attributes), *arguments)


@pytest.mark.parametrize("kind, stride, before", [("max", 2, 0), ("argmax", 3, 1), ("sum", 2, 1)])
def test_separate_windows_in_short_rows(run, kind, stride, before):
    attributes = {"axes": [1, 2], "window": [2, 2], "strides": [stride, 2], "padding": [before, 0, 0, 0]}
    run.check(lambda ops, x: ops.reduce_window(x, kind=kind, **attributes), random("3x131x7xbf16"))
