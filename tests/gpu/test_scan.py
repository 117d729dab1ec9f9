import random as python_random

import numpy as np
import pytest

from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.backends.cuda.kernels.scan import boxes as box_plans
from opfuse.backends.cuda.kernels.scan import family
from tests.gpu.test_gemm import LAYOUTS, laid_out
from tests.gpu.test_ranking import with_ties
from tests.programs import ELEMENT, kernels_of, random, trace


def cumsum(**options):
    return lambda ops, x: ops.cumsum(x, **options)


@pytest.mark.parametrize("element", ["i32", "f32"])
def test_lengths_around_every_boundary(run, element):
    text = trace(cumsum(axis=-1), f"?x?x{element}")
    for length in (0, 1, 3, 127, 128, 129, 1023, 1024, 1025, 4097, 16383, 16384, 16385, 16388, 70001, 2**21 + 4):
        for rows in (1, 3):
            run.check_text(text, random(f"{rows}x{length}x{element}"))


@pytest.mark.parametrize(
    "shape, axis",
    [("2500x1100", 1), ("3x40000", 1), ("70x5000", 0), ("20000x3", 0), ("4x50x7", 1), ("9x11", None)],
)
@pytest.mark.parametrize("exclusive, reverse", [(False, False), (True, False), (True, True)])
def test_axes_and_directions(run, shape, axis, exclusive, reverse):
    run.check(cumsum(axis=axis, exclusive=exclusive, reverse=reverse), random(f"{shape}xi32"))


@pytest.mark.parametrize(
    "source, result",
    [
        ("i1", "i32"),
        ("i8", "i8"),
        ("i16", "i64"),
        ("f16", "f16"),
        ("bf16", "f32"),
        ("f64", "f64"),
        ("f32", "i32"),
        ("i32", "f32"),
    ],
)
@pytest.mark.parametrize("length", [600, 50000])
def test_element_types(run, source, result, length):
    run.check(cumsum(axis=1, to=result), random(f"2x{length}x{source}"))


@pytest.mark.parametrize("length", [100, 40000])
def test_cumprod(run, length):
    run.check(lambda ops, x: ops.cumprod(x, axis=0), (1 + random(f"{length}xf64", scale=1e-3)))
    run.check(lambda ops, x: ops.cumprod(x, axis=0, exclusive=True), random(f"{length}xi32") | 1)


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_narrow_floats_sum_in_f32(run, element):
    assert run.check(cumsum(axis=0), np.ones(4096, ELEMENT[element].dtype))[-1] == 4096


def test_a_long_biased_sum_keeps_its_accuracy(run):
    run.check(cumsum(axis=0), np.full(2**23, 0.1, np.float32))


def test_views_are_not_read_as_packed(run):
    x = np.array([[1, 2], [3, 4]], np.int32)
    assert run.check(cumsum(axis=1), x.T).tolist() == [[1, 4], [2, 6]]
    assert run.check(cumsum(axis=1), x[:, ::-1]).tolist() == [[2, 3], [4, 7]]


def test_more_rows_than_the_grid_limit(run):
    run.check(cumsum(axis=1), random("65537x5xi32"))


def test_floats_get_the_same_bits_on_every_run_and_alignment(gpu):
    x = random("4000004xf32")
    program = gpu.compile(trace(cumsum(axis=0), "?xf32"))
    runs = [gpu.call(program, x[4:].copy())[0] for _ in range(20)]
    misaligned = np.concatenate([x[:1], x[4:]])[1:]
    assert len({each.tobytes() for each in [*runs, gpu.call(program, misaligned)[0]]}) == 1


@pytest.mark.parametrize("shape", ["40000x64", "700x4100", "300000x2"])
def test_columns_get_the_same_bits_on_every_run(gpu, shape):
    x = random(f"{shape}xf32")
    program, placed = gpu.compile(trace(cumsum(axis=0), x)), gpu.place(x)
    assert len({gpu.fetch(program(placed)).tobytes() for _ in range(10)}) == 1


def test_two_streams_scan_at_once(gpu):
    cupy, program = load_cupy(), gpu.compile(trace(cumsum(axis=0), "?xi32"))
    inputs = [np.full(3_000_000, number, np.int32) for number in (1, 2)]
    placed, streams = [gpu.place(x) for x in inputs], [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
    cupy.cuda.Device().synchronize()
    results = []
    for turn in range(20):
        with streams[turn % 2]:
            results.append(program(placed[turn % 2]))
    cupy.cuda.Device().synchronize()
    for turn, result in enumerate(results):
        assert np.array_equal(gpu.fetch(result), inputs[turn % 2].cumsum())


@pytest.mark.parametrize(
    "shape, axis", [("3x70x8", 1), ("5x9000", 1), ("5000x40", 0), ("600x30", 1), ("9x300", 0), ("50x70", None)]
)
@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_work_before_and_after_is_one_kernel(run, shape, axis, element):
    def body(ops, x, scale):
        weights = ops.exp(x)
        totals = ops.mul(ops.cumsum(weights, axis=axis, reverse=True), scale)
        return totals if axis is None else (ops.sub(totals, x), weights)

    x = random(f"{shape}x{element}")
    scale = random(f"{1 if axis is None else x.shape[-1]}x{element}", 1)
    assert kernels_of(trace(body, x, scale)) == ["scan"]
    run.check(body, x, scale)


@pytest.mark.parametrize("axis, reverse", [(0, False), (0, True), (1, False), (1, True)])
def test_gathers_and_coordinates_before_a_scan(run, axis, reverse):
    def body(ops, x, rows):
        terms = ops.add(ops.take(x, rows, axis=0), ops.iota(type="150x700xi32", axis=axis))
        return ops.cumsum(terms, axis=axis, reverse=reverse)

    arguments = random("9x700xi32"), random("150xi32")
    assert kernels_of(trace(body, *arguments)) == ["scan"]
    run.check(body, *arguments)


@pytest.mark.parametrize("shapes", [("3x4096", "3x16384"), ("700x99", "700x30"), ("2x30001", "2x6")])
def test_concats_before_and_after_a_scan(run, shapes):
    def body(ops, x, y):
        return ops.add(ops.cumsum(ops.concat(x, y, axis=1), axis=1), ops.concat(y, x, axis=1))

    run.check(body, *(random(f"{shape}xi32") for shape in shapes))


@pytest.mark.parametrize("count", [0, 1, 7, 5000])
def test_offsets_from_lengths_are_one_scan(run, count):
    def body(ops, lengths):
        return ops.concat(ops.constant(0, "1xi32"), ops.cumsum(lengths, axis=0), axis=0)

    assert kernels_of(trace(body, "?xi32")) == ["scan"]
    run.check(body, random(f"{count}xi32"), types=["?xi32"])


@pytest.mark.parametrize("seed", range(60))
def test_random_scans_around_the_tile_boundaries(run, seed):
    pick = python_random.Random(seed)
    length = max(2 ** pick.randint(1, 19) + pick.choice([-4, -1, 0, 0, 1, 8]), 1)
    room = max(2**20 // length, 1)
    inner = min(pick.choice([1, 1, 1, 3, 8, 36, 256, 2300]), room)
    outer = min(pick.choice([1, 2, 70, 2200]), max(room // inner, 1))
    source, result = pick.choice([("i32", "i32"), ("f32", "f32"), ("f32", "f32"), ("bf16", "bf16"), ("i8", "i64")])
    x = laid_out(random(f"{outer}x{length}x{inner}x{source}"), pick.choice(LAYOUTS[:1] * 6 + LAYOUTS))
    run.check(cumsum(axis=1, to=result, exclusive=pick.random() < 0.4, reverse=pick.random() < 0.4), x)


@pytest.mark.parametrize(
    "type, reverse",
    [
        ("3x190001x1xf32", False),
        ("3x20001x1xbf16", True),
        ("18000x33x1xbf16", True),
        ("190000x3x1xi32", False),
        ("2000x301x1xi32", False),
        ("150x4001x1xi32", True),
        ("2x90001x3xi32", True),
        ("1x10001x57xi64", False),
        ("2300x7x35xi8", False),
        ("1x4000x160xi32", True),
        ("2x2500x131xf16", False),
    ],
)
def test_large_scans_of_odd_and_narrow_shapes(run, type, reverse):
    run.check(cumsum(axis=1, exclusive=reverse, reverse=reverse), random(type))


@pytest.mark.parametrize("shape, axis", [("5500x101", 1), ("110001x5", 0)])
def test_work_around_a_scan_through_shared_memory(run, shape, axis):
    def body(ops, x, row):
        return ops.sub(ops.cumsum(ops.mul(x, row), axis=axis), ops.iota(type=f"{shape}xi32", axis=1) if axis else x)

    x = random(f"{shape}xi32")
    run.check(body, x, x[0])


@pytest.mark.parametrize(
    "type, axis, reverse",
    [("3x40000xf32", 1, False), ("9000x40xbf16", 0, True), ("7x33xi8", 0, False), ("5500x101xi1", 1, False)],
)
def test_running_extremes_and_their_indices(run, type, axis, reverse):
    x = with_ties(type)
    if x.dtype.kind not in "ib":  # most rows meet their first NaN late, or never
        x[np.isnan(x) & (np.arange(x.size).reshape(x.shape) % 997 > 0)] = 2
    run.check(lambda ops, x: (ops.cummin if reverse else ops.cummax)(x, axis=axis, reverse=reverse), x)


def test_a_running_maximum_keeps_nan_and_the_last_of_equals(run):
    x = np.array([-0.0, 0, -0.0, 3, 1, 3, np.nan, 9, np.nan], np.float32)
    values, indices = run.check(lambda ops, x: ops.cummax(x, axis=0), x)
    assert indices.tolist() == [0, 1, 2, 3, 3, 5, 6, 6, 8] and np.signbit(values[:3]).tolist() == [True, False, False]


@pytest.mark.parametrize("type", ["20x3911xf32", "12x2000xf32", "60x500xbf16"])
def test_a_short_scan_down_many_columns(run, type):
    run.check(cumsum(axis=0), random(type))


@pytest.fixture
def boxes(monkeypatch):
    """Sends every scan through scan_boxes.cuh, in tiles of a few KB, so that small arrays have many."""
    monkeypatch.setattr(family, "_suits_boxes", lambda *_: True)
    monkeypatch.setattr(box_plans, "_LEAST_BYTES", 6000)


@pytest.mark.parametrize("seed", range(24))
def test_boxes_of_any_layout(gpu, boxes, seed):
    pick = python_random.Random(seed)
    rank, count = pick.choice([2, 2, 3, 3, 4]), pick.choice([3000, 40000, 150000])
    cuts = sorted(pick.random() for _ in range(rank - 1))
    shape = [max(round(count ** (end - start)), 1) for start, end in zip([0, *cuts], [*cuts, 1], strict=True)]
    source, result = pick.choice([("i32", "i32"), ("bf16", "bf16"), ("i8", "i8"), ("i16", "i64"), ("f64", "f64")])
    order, margin = pick.choice([range(rank), pick.sample(range(rank), rank)]), pick.choice([0, 0, 1, 3, 64])
    sizes = "x".join(str(shape[axis] + margin * (axis == order[-1])) for axis in order)
    x = random(f"{sizes}x{source}")[..., margin:].transpose(np.argsort(order))
    options = {"exclusive": pick.random() < 0.3, "reverse": pick.random() < 0.3}
    gpu.check(cumsum(axis=pick.choice([0, pick.randrange(rank)]), to=result, **options), x)


@pytest.mark.parametrize("type", ["300x333xbf16", "90x7001xi32", "200x701xi8", "5x4001xi16", "30001x3xf32"])
@pytest.mark.parametrize("donate", [(), (0,)])
def test_boxes_of_odd_rows(gpu, boxes, type, donate):
    """Tiles overlap, unless the result takes the place of the input."""
    gpu.check_text(trace(cumsum(axis=0), type, donate=donate), random(type))


@pytest.mark.parametrize("type", ["700x64x2xf32", "300x128x1xbf16", "90x32x4xi64"])
def test_boxes_of_short_scans_that_are_padded_apart(gpu, boxes, type):
    gpu.check(cumsum(axis=1), random(type))


def test_work_around_a_scan_in_boxes(gpu, boxes):
    def body(ops, x, row, y):
        terms = ops.add(ops.mul(x, row), ops.iota(type="301x333xi32", axis=0))
        return ops.sub(ops.cumsum(terms, axis=0, reverse=True), y), ops.cast(terms, to="i8")

    x = random("301x333xi32")
    gpu.check(body, x, x[0], random("333x301xi32").T)
    gpu.check(lambda ops, x: ops.cummax(x, axis=0), x)


def test_boxes_give_the_same_bits_on_every_run_and_alignment(gpu):
    x = random("9009001xf32")
    program = gpu.compile(trace(cumsum(axis=0), "?x?xf32"))
    shifted = x[1:].reshape(9000, 1001)
    runs = [gpu.call(program, each)[0] for each in (shifted, *[shifted.copy()] * 4)]
    assert len({each.tobytes() for each in runs}) == 1
    np.testing.assert_allclose(runs[0], shifted.cumsum(0, np.float64), atol=1e-3)


@pytest.mark.parametrize(
    "type, axis, reverse",
    [
        ("3000x5xf32", 1, False),
        ("100x64xbf16", 0, True),
        ("3x4x400xi64", 2, False),
        ("8x9000xf16", 0, False),
        ("2x300001xi64", 1, True),
        ("20000x64xf64", 0, False),
        ("300x4200xi32", 0, False),
        ("200000x3xf32", 1, False),
        ("200001x3xi64", 0, False),
        ("7x1x9xf32", 1, False),
    ],
)
def test_every_kernel_keeps_the_index_of_a_running_maximum(gpu, type, axis, reverse):
    x = random(type)
    x = np.floor(x * 4).astype(x.dtype) if x.dtype.kind != "i" else x
    assert len(kernels_of(trace(lambda ops, x: ops.cummax(x, axis=axis), x))) == 1
    gpu.check(lambda ops, x: ops.cummax(x, axis=axis, reverse=reverse), x)


ROW_CHAINS = {
    "softmax, cumsum": lambda ops, x, axis: ops.cumsum(ops.softmax(x, axis=axis), axis=axis, exclusive=True),
    "cumsum, sum": lambda ops, x, axis: (
        y := ops.cumsum(ops.abs(x), axis=axis),
        ops.reduce(y, kind="sum", axes=[axis]),
    ),
    "max, cummin": lambda ops, x, axis: ops.cummin(
        ops.sub(x, ops.reduce(x, kind="max", axes=[axis], keepdims=True)), axis=axis
    ),
    "sort, cummax": lambda ops, x, axis: (*(y := ops.sort(x, axis=axis)), *ops.cummax(y[1], axis=axis)),
}


@pytest.mark.parametrize("chain", ROW_CHAINS)
@pytest.mark.parametrize(
    "type, axis",
    [
        ("50x6xf32", 1),
        ("30001x37xbf16", 1),
        ("40x64x3xf64", 1),
        ("3x8191xf32", 1),
        ("700x3000xbf16", 1),
        ("90000x8xf16", 1),
    ],
)
def test_reductions_and_scans_of_the_same_rows(gpu, chain, type, axis):
    x = random(type)
    gpu.check(lambda ops, x: ROW_CHAINS[chain](ops, x, axis), np.round(x * 8).astype(x.dtype))


@pytest.mark.parametrize("seed", range(12))
def test_tiny_scans_of_any_layout(gpu, seed):
    pick = python_random.Random(seed)
    length, inner = pick.choice([1, 2, 7, 32, 286, 1024]), pick.choice([1, 1, 2, 30])
    outer, element = max(pick.choice([1, 30000, 120000]) // (length * inner), 1), pick.choice(["i32", "i64", "i8"])
    x, reverse = laid_out(random(f"{outer}x{length}x{inner}x{element}"), pick.choice(LAYOUTS)), pick.random() < 0.5
    gpu.check(cumsum(axis=1, exclusive=pick.random() < 0.5, reverse=reverse), x)
    gpu.check(lambda ops, x: ops.cummin(x, axis=1, reverse=reverse), x)
