"""Products that share an input, with rope and the cache append in their epilogues."""

import numpy as np
import pytest

from opfuse.backends.cuda.kernels.gemm import configs
from opfuse.support.elements import element_of
from tests.gpu.test_gemm import force_tiling, laid_out
from tests.programs import kernels_of, random, trace


def projection(rows, features, element="bf16", layout="transposed", heads=(4, 2, 2), slots=None, hidden=72):
    """x, the three weights, a bias, positions, slots, and the two pools."""
    slots = slots or rows + 5
    weights = (
        laid_out(random(f"{hidden}x{count * features}x{element}", seed, hidden**-0.5), layout)
        for seed, count in enumerate(heads)
    )
    at = np.random.default_rng(rows).permutation(slots + 9)[:rows].astype(np.int32) - 3  # some fall outside the pool
    pools = (random(f"{slots}x{heads[1]}x{features}x{element}", seed) for seed in (7, 8))
    positions = np.arange(rows, dtype=np.int32) * 977
    x = random(f"{rows}x{hidden}x{element}")
    return [x, *weights, random(f"{heads[1] * features}x{element}"), positions, at, *pools]


def qkv(arguments, rope=None, **options):
    rows, features, element = len(arguments[0]), arguments[-1].shape[-1], element_of(arguments[0])

    def body(ops, x, wq, wk, wv, bias, positions, at, keys, values, *tables):
        q, k, v = ops.matmul(x, wq), ops.add(ops.matmul(x, wk), bias), ops.matmul(x, wv)
        q, k, v = (
            ops.reshape(each, type=f"{rows}x{each.type.get_shape()[1] // features}x{features}x{element}")
            for each in (q, k, v)
        )
        q, k = (rope(ops, each, *tables) if rope else ops.rope(each, positions, *tables, **options) for each in (q, k))
        return q, ops.put(keys, at, k, axis=0), ops.put(values, at, v, axis=0)

    return body


def check_one_gemm(run, body, arguments, others=()):
    text = trace(body, *arguments, donate=[7, 8])
    assert kernels_of(text) == ["gemm", *others]
    run.check_text(text, *arguments)


@pytest.mark.parametrize("rows", [1, 16, 40, 300])
@pytest.mark.parametrize("features, interleaved", [(128, False), (64, False), (96, False), (20, False), (32, True)])
def test_rope_and_append_ride_in_one_kernel(run, rows, features, interleaved):
    arguments = projection(rows, features)
    check_one_gemm(run, qkv(arguments, theta=5e5, interleaved=interleaved), arguments)


@pytest.mark.parametrize("element, layout", [("f16", "packed"), ("f32", "transposed"), ("f64", "packed")])
def test_other_elements_and_layouts(run, element, layout):
    arguments = projection(33, 64, element, layout)
    check_one_gemm(run, qkv(arguments, theta=1e4), arguments)


@pytest.mark.parametrize("tiling", configs.CANDIDATES, ids=str)
def test_every_tiling_finds_each_columns_partner(hopper, monkeypatch, tiling):
    force_tiling(monkeypatch, tiling, splits=False)
    hidden = 584 if tiling.in_cluster else 72  # a cluster needs enough of K to split
    arguments = projection(tiling.m - 3 if tiling.m < 64 else 530, 128, heads=(9, 3, 3), hidden=hidden)
    check_one_gemm(hopper, qkv(arguments, theta=1e4), arguments)


@pytest.mark.parametrize("rows", [3, 200])
def test_rotate_half_against_tables(run, rows):
    def rope(ops, x, cos, sin):
        turned = ops.concat(ops.neg(ops.slice(x, axis=-1, start=32)), ops.slice(x, axis=-1, stop=32), axis=-1)
        return ops.add(ops.mul(x, cos), ops.mul(turned, sin))

    arguments = projection(rows, 64)
    check_one_gemm(run, qkv(arguments, rope), [*arguments, *(random(f"{rows}x1x64xbf16", seed) for seed in (1, 2))])


@pytest.mark.parametrize("interleaved", [False, True])
def test_given_frequencies(run, interleaved):
    arguments = projection(9, 64)
    check_one_gemm(run, qkv(arguments, interleaved=interleaved), [*arguments, random("32xf32")], ["map"])


def test_a_pool_with_padded_heads(run):
    arguments = projection(70, 64)
    arguments[7], arguments[8] = laid_out(arguments[7], "padded"), laid_out(arguments[8], "offset")
    check_one_gemm(run, qkv(arguments, theta=1e4), arguments)


def test_one_product_with_rope_over_a_batch_and_a_long_contraction(run):
    def body(ops, x, w, positions):
        return ops.rope(ops.reshape(ops.matmul(x, w), type="2x3x2x64xf16"), positions, theta=100.0)

    arguments = random("2x3x8200xf16"), random("8200x128xf16", 1, 0.01), random("3xi32")
    assert kernels_of(trace(body, *arguments)) == ["gemm"]
    run.check(body, *arguments)


@pytest.mark.parametrize("rows", [0, 5, 700])
def test_products_of_any_widths_share_a_launch(run, rows):
    def body(ops, x, *weights):
        products = [ops.matmul(x, w) for w in weights]
        return ops.relu(products[0]), *products[1:]

    weights = [random(f"40x{columns}xf16", columns) for columns in (1000, 8, 0, 264, 77)]
    assert kernels_of(trace(body, "?x40xf16", *weights)) == ["gemm"] * 2
    run.check(body, random(f"{rows}x40xf16"), *weights, types=["?x40xf16", *weights])


IN_PLACE = {
    "map": lambda ops, x, y, w: ops.add(ops.exp(x), y),
    "norm": lambda ops, x, y, w: ops.softmax(x, axis=1),
    "scan": lambda ops, x, y, w: ops.sub(ops.cumsum(x, axis=0), x),
    "residual": lambda ops, x, y, w: ops.add(ops.matmul(y, w), x),
    "as a factor": lambda ops, x, y, w: ops.matmul(x, w),
    "reversed": lambda ops, x, y, w: ops.add(ops.slice(x, axis=0, step=-1), y),
    "read later": lambda ops, x, y, w: (ops.matmul(y, w), ops.cumsum(x, axis=1)),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_result_takes_over_a_donated_argument(run, name):
    arguments = random("3000x264xf16"), random("3000x264xf16", 1), random("264x264xf16", 2, 0.06)
    run.check_text(trace(IN_PLACE[name], *arguments, donate=[0]), *arguments)
