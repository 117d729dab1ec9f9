"""The direct, tiled and emulated GEMMs: layouts and epilogues in each, and what true f32 promises."""

from dataclasses import replace

import numpy as np
import pytest

from opfuse.backends.cuda.kernels.gemm import choice, direct, emulated, strided, tiled
from tests.gpu.test_gemm import gated, laid_out, layer, layer_arguments
from tests.gpu.test_projections import check_one_gemm, projection, qkv
from tests.programs import random, trace

KINDS = {
    "direct": direct.estimates,
    "tiled": tiled.estimates,
    "simt": lambda problem, device: tiled.estimates(problem, replace(device, has_fast_f64=False)),
    "emulated": lambda problem, device: emulated.estimates([problem], device),
}


def force_kind(monkeypatch, kind, splits=False):
    """Makes the planner choose among the configs of that kind, which split K or do not."""

    def only(problem, device):
        return {config: time for config, time in KINDS[kind](problem, device) if (config.splits > 1) == splits}

    monkeypatch.setattr(choice, "estimates", only)


def product(ops, a, b):
    return ops.matmul(a, b)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.mark.parametrize(
    "a_layout, b_layout, sizes, splits",
    [
        ("packed", "transposed", (148, 136, 328), False),
        ("transposed", "packed", (148, 136, 2100), True),
        ("reversed", "offset", (131, 67, 133), False),
    ],
)
def test_layouts_and_edges(hopper, monkeypatch, kind, a_layout, b_layout, sizes, splits):
    m, n, k = (3, *sizes[1:]) if kind == "direct" else sizes
    force_kind(monkeypatch, kind, splits)
    a, b, bias, residual = layer_arguments(m, n, k, "f32", "2x")
    hopper.check(layer, laid_out(a, a_layout), laid_out(b, b_layout), bias, residual)


@pytest.mark.parametrize(
    "element, sizes, layout",
    [
        ("bf16", (131, 67, 71), "packed"),
        ("bf16", (136, 72, 13), "transposed"),
        ("f16", (131, 67, 133), "transposed"),
        ("f32", (131, 67, 71), "offset"),
        ("f32", (136, 72, 20), "transposed"),
    ],
)
def test_the_tiled_kernel_stages_a_narrow_or_transposed_residual(gpu, monkeypatch, element, sizes, layout):
    force_kind(monkeypatch, "tiled")
    monkeypatch.setattr(choice, "beats_tensor_core_kernels", lambda *_: True)
    a, b, bias, residual = layer_arguments(*sizes, element, "3x")
    gpu.check(layer, a, b, bias, laid_out(residual, layout))


@pytest.mark.parametrize("element, sizes", [("bf16", (113, 83, 147)), ("f32", (70, 33, 40)), ("f16", (3, 131, 333))])
def test_kernels_that_are_built_for_their_sizes(gpu, monkeypatch, element, sizes):
    monkeypatch.setattr(choice, "beats_tensor_core_kernels", lambda *_: True)
    monkeypatch.setattr(strided, "_LEAST_SPECIALISED_BYTES", 0)
    gpu.check(layer, *layer_arguments(*sizes, element, "200x"))


def test_two_products(hopper, monkeypatch, kind):
    force_kind(monkeypatch, kind)
    gate, up = (random("200x72xf32", seed, 0.07) for seed in (1, 2))
    hopper.check(gated, random("3x70x200xf32"), laid_out(gate, "transposed"), up)


@pytest.mark.parametrize("rows", [2, 1500])
def test_projections_with_rope_and_a_cache(run, rows):
    arguments = projection(rows, 64, "f32", heads=(16, 8, 8))
    check_one_gemm(run, qkv(arguments, theta=1e4), arguments)


def test_non_finite_values_stay_where_they_are(hopper, monkeypatch, kind):
    """B is whole numbers, whose lower terms are zero: an infinity times those must not make a NaN."""
    force_kind(monkeypatch, kind)
    a, b = random("70x200xf32"), np.round(random("200x72xf32", 1, 3))
    a[3, 5], a[4, 5], a[9, 130], b[7, 8], b[5, 9] = np.inf, -np.inf, np.nan, -np.inf, np.inf
    a[20:23, 7] = 1e-45, 0, np.inf
    a.view(np.uint32)[30, 0] = 0x7F800001  # a NaN whose high bits are those of infinity
    with np.errstate(invalid="ignore"):
        result = hopper.check(product, a, b)
    assert np.isinf(result[3]).sum() > 50 and np.isneginf(result[20, 8]) and np.isnan(result[21, 8])


def test_both_ends_of_the_range(hopper, monkeypatch, kind):
    """Each row and each column has its own scale, and each element is held to its own tolerance."""
    force_kind(monkeypatch, kind)
    rows = np.resize([1e-43, 1e-38, 1e-20, 1, 1e13, 1e20, 1e34, 1e37], (70, 1))
    columns = np.resize([1e-41, 1e-15, 1e-3, 1, 1e15, 1e36], 72)
    a, b = (abs(random("70x200xf32")) * rows).astype(np.float32), (abs(random("200x72xf32", 1)) * columns).astype("f")
    a[0], b[:, 0] = np.eye(200)[0] * np.finfo(np.float32).max, np.eye(200)[0]
    (result,) = hopper.call(hopper.compile(trace(product, a, b)), a, b)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(result, (a.astype(np.float64) @ b).astype(np.float32), rtol=1e-6, atol=2e-43)


@pytest.mark.parametrize("m, n, k", [(1, 1, 1 << 20), (1, 512, 16384), (64, 64, 16384), (1024, 1024, 2048)])
def test_a_long_sum_of_positive_terms_loses_few_bits(gpu, m, n, k):
    """Tensor cores truncate, which such sums show most. Adding 2,048 terms in turn has an error of 6e-7."""
    a, b = abs(random(f"{m}x{k}xf32")), abs(random(f"{k}x{n}xf32", 1))
    exact = a.astype(np.float64) @ b
    assert np.linalg.norm(gpu.check(product, a, b) - exact) < 2e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "a, b, element, result",
    [
        ("300x4x4", "300x4x4", "bf16", "bf16"),
        ("300x32x32", "300x32x32", "bf16", "bf16"),
        ("2x50x31x47", "50x47x19", "f16", "f32"),
        ("70x9x11", "70x11x7", "i8", "i32"),
        ("70x33x20", "70x20x18", "i8", "i32"),
        ("700x300", "300", "f16", "f16"),
        ("300x1", "1x260", "f32", "f32"),
        ("100x300", "300x70", "f64", "f64"),
        ("100x300", "300x70", "f32", "f64"),
        ("50x90", "90x70", "i64", "i64"),
    ],
)
def test_small_and_thin_products_of_any_type(run, a, b, element, result):
    a, b = random(f"{a}x{element}"), random(f"{b}x{element}", 1)
    run.check(lambda ops, a, b: ops.matmul(a, b, to=result), a, b)


@pytest.mark.parametrize("n, k, element, layout", [(1, 2, "bf16", "packed"), (3, 3, "f32", "transposed")])
def test_many_short_rows(gpu, n, k, element, layout):
    """The last warp of each matrix has rows for only some of its lanes."""
    a, _, bias, residual = layer_arguments((1 << 17) + 5, n, k, element, "2x")
    gpu.check(layer, laid_out(a, layout), random(f"2x{k}x{n}x{element}", 1), bias, residual)


def test_shared_weights_on_the_left_with_a_bias_for_each_row(run):
    arguments = random("198x6xf32"), random("600x6x10xf32", 1), random("198x1xf32", 2)
    run.check(lambda ops, w, x, bias: ops.add(ops.matmul(w, x), bias), *arguments)
