import random as python_random
from dataclasses import replace
from itertools import cycle, repeat

import numpy as np
import pytest

from opfuse.backends.cuda.kernels.gemm import choice, configs
from opfuse.backends.cuda.kernels.gemm.few_rows import launch as few_rows
from opfuse.backends.cuda.kernels.gemm.tiles import Tiling
from tests.programs import kernels_of, random, trace
from tests.reversed_scheduler import reverse_the_tiles

LAYOUTS = ("packed", "transposed", "padded", "offset", "reversed", "stepped")
DEFERRED = [replace(each, patch=patch) for each in configs.CANDIDATES if each.defers for patch in ((2, 1), (1, 1))]


def laid_out(array, layout):
    """The same values in other memory."""
    if layout == "packed" or array.ndim == 0:
        return array
    if layout == "transposed":
        return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2) if array.ndim > 1 else array
    if layout == "reversed":
        return np.ascontiguousarray(array[..., ::-1])[..., ::-1]
    width = array.shape[-1]
    part = {"padded": slice(8, 8 + width), "offset": slice(1, 1 + width), "stepped": slice(0, 2 * width, 2)}[layout]
    view = np.full((*array.shape[:-1], (2 * width + 23) // 8 * 8), np.nan if array.dtype.kind != "i" else 99).astype(
        array.dtype
    )[..., part]
    view[...] = array
    return view


def layer(ops, a, b, bias, residual):
    return ops.add(ops.gelu(ops.add(ops.matmul(a, b), bias), approximate="tanh"), residual)


def layer_arguments(m, n, k, element="bf16", batch=""):
    types = (f"{batch}{m}x{k}", f"{k}x{n}", f"{n}", f"{batch}{m}x{n}")
    scales = (1, max(k, 1) ** -0.5, 1, 1)
    return [
        random(f"{type}x{element}", seed, scale) for seed, (type, scale) in enumerate(zip(types, scales, strict=True))
    ]


def gated(ops, x, gate, up):
    return ops.mul(ops.silu(ops.matmul(x, gate)), ops.matmul(x, up))


def force_tiling(monkeypatch, tiling, splits=False):
    """Makes the planner pick this tiling. With `splits`, or for a cluster's sum, K is split in three."""

    def only(sizes, device):
        if tiling in configs.CANDIDATES and not configs.fits(tiling, replace(sizes, m=tiling.m, n=tiling.m)):
            pytest.skip("the planner never picks this tiling for this layout")
        assert (sizes.may_defer or not tiling.defers) and (sizes.may_swap or not tiling.swaps)
        return [configs.split(tiling, sizes, 3) if splits or (tiling.in_cluster and tiling.splits == 1) else tiling]

    monkeypatch.setattr(configs, "ranked", only)
    monkeypatch.setattr(choice, "_nanoseconds_if_odd", lambda *_: 0)
    monkeypatch.setattr(few_rows, "choose", lambda *_, **__: None)


WHOLE_BOXES = [each for each in configs.CANDIDATES if each.n % 64 == 0 and not each.swaps]  # B may be MN-major


@pytest.mark.parametrize(
    "tiling, layouts",
    [
        *zip(configs.CANDIDATES, repeat(("packed", "transposed"))),
        *zip(WHOLE_BOXES, cycle([("transposed", "packed"), ("packed", "packed")])),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, tuple) else str(each),
)
def test_every_tiling(hopper, monkeypatch, tiling, layouts):
    """Ragged edges, and more tiles than blocks, so that the pipeline wraps through epilogues."""
    force_tiling(monkeypatch, tiling, splits=False)
    m, n = (tiling.m - 8, 140 * tiling.n + 8) if tiling.m < 64 else (tiling.m * 17 + 8, tiling.n * 16 + 40)
    a, b, bias, residual = layer_arguments(m, n, 328)
    hopper.check(layer, *map(laid_out, (a, b), layouts), bias, residual)


@pytest.mark.parametrize("tiling, splits", list(zip(configs.CANDIDATES, cycle([False, True, False]))), ids=str)
def test_every_tiling_of_two_products(hopper, monkeypatch, tiling, splits):
    force_tiling(monkeypatch, tiling, splits)
    x = random(f"{tiling.m - 3 if tiling.m < 64 else 300}x1096xf16")
    gate, up = (laid_out(random("1096x328xf16", seed, 0.03), "transposed") for seed in (1, 2))
    hopper.check(gated, x, gate, up)


@pytest.mark.parametrize("k", [16, 328, 2312])
@pytest.mark.parametrize("tiling", DEFERRED, ids=str)
def test_every_tiling_with_a_deferred_epilogue(hopper, monkeypatch, tiling, k):
    """Blocks get two tiles or three, with fewer k-tiles than the epilogue has fragments, or more."""
    force_tiling(monkeypatch, tiling)
    a, b, bias, residual = layer_arguments(128 * 17 + 8, tiling.n * 16 + 40, k)
    hopper.check(layer, a, laid_out(b, "transposed"), bias, residual)


def scaled_rows(ops, a, b, scale, residual):
    product = ops.matmul(a, b)
    return ops.add(ops.mul(product, scale), residual), product


@pytest.mark.parametrize(
    "body, others",
    [
        (lambda ops, a, b: ops.matmul(a, b), []),
        (lambda ops, a, b, c: ops.mul(ops.silu(ops.matmul(a, b)), ops.matmul(a, c)), ["200x1088xbf16"]),
        (scaled_rows, ["4400x1xbf16", "4400x1088xbf16"]),
    ],
    ids=["bare", "gated", "two results"],
)
def test_other_deferred_epilogues(hopper, monkeypatch, body, others):
    force_tiling(monkeypatch, DEFERRED[0])
    hopper.check(body, random("4400x200xbf16"), random("200x1088xbf16", 1, 0.07), *map(random, others))


def test_a_deferred_epilogue_updates_its_residual_in_place(hopper, monkeypatch):
    force_tiling(monkeypatch, DEFERRED[0])
    arguments = layer_arguments(4400, 1096, 200)
    hopper.check_text(trace(layer, *arguments, donate=[3]), *arguments)


def check_reversing_changes_no_bit(runner, monkeypatch, m, n, k, is_ragged=False):
    a, b, bias, residual = layer_arguments(m, n, k)
    arguments = a, laid_out(b, "transposed"), bias, residual
    in_order = runner.check(layer, *arguments)
    reversed_schedulers = reverse_the_tiles(monkeypatch, is_ragged)
    assert runner.check(layer, *arguments).tobytes() == in_order.tobytes()
    assert reversed_schedulers


@pytest.mark.parametrize("m, n, k", [(700, 520, 328), (40, 264, 4104)], ids=["many tiles", "split K"])
def test_a_scheduler_that_reverses_the_tiles_gives_the_same_bits(gpu, monkeypatch, m, n, k):
    force_tiling(monkeypatch, Tiling(128, 128), splits=m < 64)
    check_reversing_changes_no_bit(gpu, monkeypatch, m, n, k)


@pytest.mark.parametrize("is_ragged", [False, True], ids=["whole", "ragged"])
@pytest.mark.parametrize("tiling", [Tiling(128, 128, patch=(2, 1)), DEFERRED[0]], ids=str)
def test_both_epilogues_follow_a_reversed_scheduler(hopper, monkeypatch, tiling, is_ragged):
    """With a ragged scheduler, the warps whose rows cross the end of the matrix store without TMA."""
    force_tiling(monkeypatch, tiling)
    check_reversing_changes_no_bit(hopper, monkeypatch, 128 * 17 + 5, tiling.n * 16 + 40, 328, is_ragged)


def test_an_f16_product_may_pass_its_range_inside_an_epilogue(hopper):
    a, b = np.full((4400, 64), 40, np.float16), np.full((64, 1088), 40, np.float16)
    assert (hopper.check(lambda ops, a, b: ops.mul(ops.matmul(a, b), ops.constant(2**-10, "f16")), a, b) == 100).all()


@pytest.mark.parametrize("layouts", [("packed", "packed"), ("transposed", "transposed"), ("packed", "transposed")])
def test_two_products_in_any_layouts(run, layouts):
    gate, up = (laid_out(random("200x264xbf16", seed, 0.07), layout) for seed, layout in enumerate(layouts))
    x = random("2x150x200xbf16")
    assert kernels_of(trace(gated, x, gate, up)) == ["gemm"]
    run.check(gated, x, gate, up)


def test_more_splits_than_are_summed_at_once(run):
    a, b, bias, residual = layer_arguments(3, 40, 19_000, "f16")
    run.check(layer, a, laid_out(b, "transposed"), bias, residual)


@pytest.mark.parametrize("m", [1, 2, 16, 17, 64, 65, 200])
def test_few_rows_and_a_long_contraction(run, m):
    a, b, bias, residual = layer_arguments(m, 264, 4104, "f16")
    run.check(layer, a, laid_out(b, "transposed"), bias, residual)


@pytest.mark.parametrize(
    "m, n, k", [(0, 8, 8), (8, 0, 8), (3, 2, 0), (1, 1, 1), (33, 1, 40), (5, 7, 1), (70, 1031, 65)]
)
@pytest.mark.parametrize("element", ["bf16", "f32", "f64"])
def test_edge_sizes(run, m, n, k, element):
    types = [f"{shape}x{element}" for shape in ("?x?", "?x?", "?", "?x?")]
    run.check(layer, *layer_arguments(m, n, k, element), types=types)


@pytest.mark.parametrize(
    "a, b",
    [
        ("24", "24"),
        ("24", "3x24x40"),
        ("3x9x24", "24"),
        ("2x1x9x24", "3x24x40"),
        ("2x1x4x9x24", "3x1x24x16"),
        ("9x24", "5x24x8"),
    ],
)
def test_ranks_and_batches(run, a, b):
    run.check(lambda ops, a, b: ops.relu(ops.matmul(a, b)), random(f"{a}xf16"), random(f"{b}xf16", 1))


@pytest.mark.parametrize(
    "operand, result",
    [("i8", "i32"), ("i8", "i8"), ("i16", "i64"), ("i32", "i32"), ("f16", "f32"), ("f16", "f64")],
)
@pytest.mark.parametrize("layout", ["packed", "transposed"])
def test_element_types(run, operand, result, layout):
    a, b = random(f"150x300x{operand}"), laid_out(random(f"300x136x{operand}", 1), layout)
    run.check(lambda ops, a, b: ops.matmul(a, b, to=result), a, b)


def test_f32_is_true_f32_unless_asked(gpu):
    arguments = layer_arguments(150, 136, 2000, "f32")
    exact, rounded = gpu.check(layer, *arguments), gpu.check(layer, *arguments, tf32=True)
    assert 2e-5 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 1e-3


def test_misaligned_base_after_an_aligned_call(run):
    ones = np.ones(64 * 64 + 1, np.float16)
    aligned, misaligned = ones[:-1].reshape(64, 64), ones[1:].reshape(64, 64)
    program = run.compile(trace(lambda ops, a, b: ops.matmul(a, b), aligned, aligned))
    for a in (aligned, misaligned):
        assert (run.call(program, a, aligned)[0] == 64).all()


def test_an_empty_contraction_still_runs_its_epilogue(run):
    a, b, bias = np.zeros((1, 0), np.float16), np.zeros((0, 2), np.float16), np.array([-1, 2], np.float16)
    assert run.check(lambda ops, a, b, bias: ops.relu(ops.add(ops.matmul(a, b), bias)), a, b, bias).tolist() == [[0, 2]]


@pytest.mark.parametrize("element", ["f16", "f32"])
def test_a_batch_beyond_the_grid_limit(run, element):
    run.check(lambda ops, a, b: ops.matmul(a, b), random(f"65537x2x8x{element}"), random(f"65537x8x8x{element}", 1))


@pytest.mark.parametrize("extra", ["2x24x40", "40", "2x1x40", "24x40", "2x24x1", "1x1x1"])
def test_fusion_through_a_reshape(run, extra):
    def body(ops, x, w, bias, extra):
        y = ops.reshape(ops.add(ops.matmul(x, w), bias), type="2x24x40xf16")
        return ops.mul(ops.add(y, extra), ops.sigmoid(y))

    def single_use(ops, x, w, bias, extra):
        return ops.relu(ops.add(ops.reshape(ops.add(ops.matmul(x, w), bias), type="2x24x40xf16"), extra))

    arguments = (
        random("48x32xf16"),
        random("32x40xf16", 1, 0.2),
        random("40xf16", 2),
        random(f"{extra}xf16", 3),
    )
    assert kernels_of(trace(single_use, *arguments)) == ["gemm"]
    run.check(single_use, *arguments)
    run.check(body, *arguments)


@pytest.mark.parametrize("seed", range(80))
def test_random_shapes_layouts_and_epilogues(run, seed):
    pick = python_random.Random(seed)
    m, n, k = (pick.choice([pick.randint(1, 40), 8 * pick.randint(1, 50), pick.randint(100, 600)]) for _ in range(3))
    element, batch = pick.choice(["f16", "bf16", "f16", "bf16", "f32"]), pick.choice(["", "", "3x"])
    shapes = [f"{n}x", f"{m}x1x", "", f"{m}x{n}x", f"{batch}{m}x{n}x", *([f"3x1x{n}x"] if batch else [])]
    steps = [
        (
            pick.choice(["add", "sub", "mul", "max"]),
            pick.choice(shapes),
            pick.choice([element, element, "f32"]),
        )
        for _ in range(pick.randint(0, 4))
    ]
    activation, result, keeps_product = (
        pick.choice(["relu", "silu", "gelu", "tanh"]),
        pick.choice([element, "f32"]),
        pick.random() < 0.3,
    )

    def body(ops, a, b, *extras):
        value = product = ops.matmul(a, b)
        for position, ((name, _, own), extra) in enumerate(zip(steps, extras, strict=True)):
            value = (
                getattr(ops, name)(value, extra)
                if own == element
                else ops.cast(getattr(ops, name)(extra, ops.cast(value, to=own)), to=element)
            )
            value = getattr(ops, activation)(value) if position == 0 else value
        value = ops.cast(value, to=result)
        return (value, product) if keeps_product else value

    arguments = [
        random(f"{batch}{m}x{k}x{element}"),
        random(f"{pick.choice(['', batch])}{k}x{n}x{element}", 1, k**-0.5),
    ]
    arguments += [random(f"{shape}{own}", 2 + position) for position, (_, shape, own) in enumerate(steps)]
    assert kernels_of(trace(body, *arguments)) == ["gemm"]
    run.check(body, *(laid_out(each, pick.choice(LAYOUTS[:3] * 2 + LAYOUTS)) for each in arguments))
