"""Hopper's ways to share a GEMM among warpgroups and blocks. Each is forced, on sizes that leave ragged edges."""

from dataclasses import replace

import numpy as np
import pytest

from opfuse.backends.cuda.kernels.gemm.tiles import Tiling
from tests.gpu.test_gemm import force_tiling, gated, laid_out, layer, layer_arguments, scaled_rows
from tests.gpu.test_projections import check_one_gemm, projection, qkv
from tests.programs import random, trace

PING_PONG = Tiling(128, 128, ping_pong=True)
SPLIT = Tiling(64, 64, k_blocks=2, splits=3, in_cluster=True)
LARGE_SPLITS = [Tiling(128, 96, splits=3, in_cluster=True), Tiling(128, 144, swaps=True, splits=3, in_cluster=True)]
FEW_ROWS = Tiling(16, 64, k_blocks=2)
SCHEDULES = [
    Tiling(128, 80),
    Tiling(128, 144, swaps=True),
    Tiling(256, 112, swaps=True),
    Tiling(128, 72, swaps=True),
    Tiling(192, 96),
    PING_PONG,
    Tiling(128, 160, ping_pong=True, swaps=True),
    SPLIT,
    *LARGE_SPLITS,
]


def linear_arguments(m, n, k, element="bf16", batch=""):
    a, b, bias, residual = layer_arguments(m, n, k, element, batch)
    return a, laid_out(b, "transposed"), bias, residual


def many_tiles(tiling):
    """Sizes for which blocks get two tiles or three."""
    rows, columns = 17 * tiling.m + 8, 16 * tiling.n + 40
    return (columns - 3, rows) if tiling.swaps else (rows - 3, columns)


@pytest.mark.parametrize("tiling", SCHEDULES, ids=str)
def test_multicast_changes_no_bit(hopper, monkeypatch, tiling):
    arguments = linear_arguments(*many_tiles(tiling), 328)
    force_tiling(monkeypatch, tiling)
    alone = hopper.check(layer, *arguments)
    for rows, columns in [(2, 1), (1, 2), (3, 1), (2, 2), (2, 4)][: 2 if tiling.in_cluster else None]:
        force_tiling(monkeypatch, replace(tiling, patch=(rows, columns)))
        (shared,) = hopper.call(hopper.compile(trace(layer, *arguments)), *arguments)
        assert shared.tobytes() == alone.tobytes()


@pytest.mark.parametrize("tiling", SCHEDULES, ids=str)
def test_a_residual_is_updated_in_place(hopper, monkeypatch, tiling):
    """No tile may move back over its neighbour, so some of a cluster's lie wholly outside the matrix."""
    force_tiling(monkeypatch, replace(tiling, patch=(2, 1)))
    arguments = linear_arguments(2 * tiling.n + 1, 2 * tiling.m + 8, 328)
    hopper.check_text(trace(layer, *arguments, donate=[3]), *arguments)


@pytest.mark.parametrize("tiling", SCHEDULES, ids=str)
def test_batches_smaller_than_a_tile(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, tiling)
    a, _, bias, residual = layer_arguments(43, 40, 328, batch="300x")
    hopper.check(layer, a, laid_out(random("300x328x40xbf16", 1, 0.05), "transposed"), bias, residual)


@pytest.mark.parametrize(
    "tiling", [PING_PONG, Tiling(64, 128, swaps=True), SPLIT, replace(LARGE_SPLITS[0], n=128)], ids=str
)
def test_operands_that_are_not_k_major(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, replace(tiling, patch=(2, 1)))
    a, b, bias, residual = layer_arguments(400, 520, 328, "f16")
    hopper.check(layer, laid_out(a, "transposed"), b, bias, residual)


@pytest.mark.parametrize("tiling", [Tiling(128, 192, ping_pong=True), SPLIT, LARGE_SPLITS[0]], ids=str)
def test_other_epilogues(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, tiling)
    x, (w, up) = (
        random("4400x328xbf16"),
        (laid_out(random("328x1096xbf16", seed, 0.05), "transposed") for seed in (1, 2)),
    )
    hopper.check(gated, x, w, up)
    hopper.check(scaled_rows, x, w, random("4400x1xbf16", 3), random("4400x1096xbf16", 4))


@pytest.mark.parametrize(
    "tiling", [Tiling(128, 80), PING_PONG, Tiling(64, 96, k_blocks=2, width=72), LARGE_SPLITS[0]], ids=str
)
def test_rows_of_an_odd_length(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, tiling)
    m, n = many_tiles(tiling)
    for short in (1, 2):
        arguments = linear_arguments(m, n - short, 136 if tiling.in_cluster else 72)
        hopper.check_text(trace(layer, *arguments, donate=[3]), *arguments)


@pytest.mark.parametrize("layout", ["transposed", "offset", "stepped", "reversed"])
def test_a_residual_that_tma_cannot_load(hopper, monkeypatch, layout):
    force_tiling(monkeypatch, PING_PONG)
    a, b, bias, residual = linear_arguments(1099, 2088, 72)
    hopper.check(layer, a, b, bias, laid_out(residual, layout))


@pytest.mark.parametrize(
    "tiling", [PING_PONG, Tiling(128, 256, patch=(1, 2)), Tiling(64, 48, k_blocks=2), LARGE_SPLITS[0]], ids=str
)
def test_tf32_transposes_the_larger_operand_in_registers(hopper, monkeypatch, tiling):
    """Small integers are exact in tf32. Images of 49 pixels are first copied to aligned rows."""
    force_tiling(monkeypatch, tiling)
    weight, images = (np.round(random(f"{shape}xf32", 1, 4)) for shape in ("264x204", "30x204x324"))
    for a, b in [(weight, images), (images.swapaxes(1, 2), weight.T), (weight, images[..., 1:50])]:
        program = hopper.compile(trace(lambda ops, a, b: ops.matmul(a, b), a, b), tf32=True)
        np.testing.assert_array_equal(hopper.call(program, a, b)[0], a @ b)


@pytest.mark.parametrize(
    "tiling", [PING_PONG, Tiling(192, 96, patch=(2, 2)), SPLIT, Tiling(128, 80, splits=2)], ids=str
)
def test_a_batch_with_gaps_is_one_tall_product(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, tiling)
    a, b, bias, residual = linear_arguments(13, 200, 328, batch="23x9x")
    pixels = np.full((23, 19, 26, 328), np.nan, np.float32).astype(a.dtype)[:, 1::2, ::2]
    pixels[...] = a
    hopper.check(layer, pixels, b, bias, residual)
    hopper.check_text(trace(layer, pixels, b, bias, residual, donate=[3]), pixels, b, bias, residual)


def test_a_swapped_product_splits_k(hopper, monkeypatch):
    force_tiling(monkeypatch, Tiling(64, 72, k_blocks=2, swaps=True), splits=True)
    hopper.check(layer, *linear_arguments(301, 520, 1096))


def test_a_swapped_product_scales_its_rows(hopper, monkeypatch):
    force_tiling(monkeypatch, Tiling(256, 112, swaps=True))
    a, b, _, _ = linear_arguments(300, 520, 72)
    hopper.check(lambda ops, a, b, scale: ops.mul(ops.matmul(a, b), scale), a, b, random("300x1xbf16", 3))


@pytest.mark.parametrize(
    "m, tiling", [(5, FEW_ROWS), (5, replace(SPLIT, m=16)), (61, Tiling(64, 96, k_blocks=2))], ids=str
)
def test_a_tile_may_use_only_some_of_its_columns(hopper, monkeypatch, m, tiling):
    arguments = linear_arguments(m, 3000, 328)
    for width in (8, 56, 72 if m > 32 else 38):
        force_tiling(monkeypatch, replace(tiling, width=width))
        hopper.check(layer, *arguments)
    hopper.check_text(trace(layer, *arguments, donate=[3]), *arguments)


def test_two_products_may_each_use_only_some_of_their_columns(hopper, monkeypatch):
    force_tiling(monkeypatch, replace(FEW_ROWS, width=22))
    gate, up = (laid_out(random("328x3000xbf16", seed, 0.05), "transposed") for seed in (1, 2))
    hopper.check(gated, random("5x328xbf16"), gate, up)


def test_rope_on_two_heads_of_96_in_a_tile_of_64_rows(hopper, monkeypatch):
    force_tiling(monkeypatch, Tiling(64, 192))
    arguments = projection(300, 96, heads=(7, 3, 3), hidden=328)
    check_one_gemm(hopper, qkv(arguments, theta=1e4), arguments)


def test_separate_products_each_multicast_in_their_own_clusters(hopper, monkeypatch):
    force_tiling(monkeypatch, Tiling(128, 128, patch=(2, 2)))
    arguments = projection(1700, 128, heads=(9, 3, 3))
    check_one_gemm(hopper, qkv(arguments, theta=1e4), arguments)


@pytest.mark.parametrize("splits", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("tiling", [SPLIT, *LARGE_SPLITS], ids=str)
def test_a_cluster_sums_its_splits_to_the_same_bits_on_every_run(hopper, monkeypatch, tiling, splits):
    """There are more clusters than fit at once, and the last tiles overlap their neighbours."""
    force_tiling(monkeypatch, replace(tiling, splits=splits))
    arguments = linear_arguments(333, 1096, 128 * 39 + 8)
    text = trace(layer, *arguments)
    wanted, program = hopper.check_text(text, *arguments), hopper.compile(text, graph=True)
    placed = [hopper.place(each) for each in arguments]
    for _ in range(10):
        assert hopper.fetch(program(*placed)).tobytes() == wanted.tobytes()


@pytest.mark.parametrize("tiling", [SPLIT, LARGE_SPLITS[0]], ids=str)
def test_a_cluster_sums_integers_exactly(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, tiling)
    a, b = random("70x1504xi8"), laid_out(random("1504x136xi8", 1), "transposed")
    result = hopper.check(lambda ops, a, b: ops.matmul(a, b, to="i32"), a, b)
    np.testing.assert_array_equal(result, a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_and_append_follow_a_split_in_a_cluster(hopper, monkeypatch, interleaved):
    force_tiling(monkeypatch, replace(SPLIT, m=32, splits=2))
    arguments = projection(19, 128, hidden=328)
    check_one_gemm(hopper, qkv(arguments, theta=1e4, interleaved=interleaved), arguments)
