"""Maps over rows that are odd, short, shifted or transposed, each of which is cut into vectors in its own way."""

import numpy as np
import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.backends.cuda.kernels import domain
from opfuse.backends.cuda.kernels.map import family, vectors
from opfuse.text.module import functions
from tests.programs import random, trace


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """A small map would take a thread for each point, and would not have its sizes built in."""
    monkeypatch.setattr(vectors, "BUSY_THREADS", 0)
    monkeypatch.setattr(domain, "_LEAST_SPECIALISED", 0)


def shifted(x, by):
    """The same values, `by` elements past an aligned address."""
    return np.concatenate([np.zeros(by, x.dtype), x.reshape(-1)])[by:].reshape(x.shape)


@pytest.mark.parametrize("element", ["i8", "bf16"])
def test_a_bias_on_rows_of_any_length(run, element):
    for shape in ("37x1023", "500x3", "5x1892"):
        x = random(f"{shape}x{element}")
        run.check(lambda ops, x, bias: ops.relu(ops.add(x, bias)), x, x[1], types=[f"?x?x{element}", f"?x{element}"])


@pytest.mark.parametrize("element", ["i8", "bf16"])
@pytest.mark.parametrize("length", [2, 3, 6, 7, 12, 20])
def test_vectors_that_span_several_rows(run, element, length):
    x, y = random(f"7x5x{length + 4}x{element}")[..., 4:], random(f"7x5x{length}x{element}", 1)
    run.check(lambda ops, x, y, z, w: ops.sub(ops.add(x, y), ops.add(z, w)), x, y, y[0, 0].copy(), y[:, :1].copy())


@pytest.mark.parametrize("element", ["i8", "f16"])
def test_every_misalignment(run, element):
    x, y = random(f"3x96x{element}"), random(f"3x96x{element}", 1)
    for by in range(1, 9):
        run.check(lambda ops, x, y: ops.sub(x, y), shifted(x, by), shifted(y, 9 + by % 7))


def padded(ops, x):
    element = str(x.type.element_type)
    return ops.concat(ops.constant(1, f"9x3x{element}"), x, ops.constant(2, f"9x2x{element}"), axis=1)


LOADS = {
    "aligned parts": (lambda ops, *parts: ops.concat(*parts, axis=1), "9x64xbf16", "9x48xbf16", "9x100xbf16"),
    "odd parts": (lambda ops, *parts: ops.concat(*parts, axis=1), "9x65xbf16", "9x3xbf16", "9x201xbf16"),
    "odd parts of bytes": (lambda ops, *parts: ops.concat(*parts, axis=1), "9x5xi1", "9x302xi1"),
    "a stack": (lambda ops, *parts: ops.concat(*parts, axis=1), "301x1xf32", "301x1xf32"),
    "small images": (lambda ops, *parts: ops.concat(*parts, axis=1), "3x3x9x9xf16", "3x4x9x9xf16"),
    "odd rows, stacked": (lambda ops, *parts: ops.concat(*parts, axis=0), "30x3xbf16", "1x3xbf16", "9x3xbf16"),
    "a pad": (padded, "9x99xf32"),
    "odd embeddings": (lambda ops, table, ids: ops.take(table, ids, axis=0), "8x77xbf16", "3x11xi64"),
    "aligned embeddings": (lambda ops, table, ids: ops.take(table, ids, axis=0), "8x3x8xf32", "50xi32"),
    "chosen columns": (lambda ops, x, ids: ops.take(x, ids, axis=1), "5x8xf16", "75xi32"),
    "transposed parts": (lambda ops, x: ops.concat(*[ops.transpose(x, perm=[1, 0])] * 2, axis=0), "20x35xf16"),
    "flipped rows": (lambda ops, x: ops.neg(ops.slice(x, axis=1, step=-1)), "9x99xbf16"),
}  # fmt: skip


@pytest.mark.parametrize("name", LOADS)
def test_wide_loads(run, name):
    body, *types = LOADS[name]
    run.check(body, *(random(type, seed) for seed, type in enumerate(types)))


@pytest.mark.parametrize(
    "type, perm",
    [
        ("2x3x2500xf32", [0, 2, 1]),
        ("2x2500x3xbf16", [0, 2, 1]),
        ("197x131xi8", [1, 0]),
        ("2x49x300xf64", [0, 2, 1]),
        ("50x3x5xf16", [0, 2, 1]),
        ("2x49x136xbf16", [0, 2, 1]),
    ],
)
def test_transposes_with_a_small_or_odd_axis(run, type, perm):
    x = random(type)
    run.check(lambda ops, x, y: ops.sub(ops.transpose(x, perm=perm), y), x, x.transpose(perm)[::-1].copy())


@pytest.mark.parametrize("type", ["2x160x24xbf16", "3x2x70x5xf32", "5x49x9xi8", "2x131x8xf16"])
def test_reversed_axes_with_a_short_last_one(run, type):
    x = random(type)
    perm = list(reversed(range(x.ndim)))
    run.check(lambda ops, x, y: ops.transpose(ops.sub(x, y), perm=perm), x, x[..., :1, :].copy())


def stored_in(x, order):
    """The same values, with the axes in that order in memory."""
    return x.transpose(order).copy().transpose(np.argsort(order))


def with_coordinates(ops, x, y):
    """Adds a different multiple of each coordinate, so that no two of them can be swapped."""
    type = "x".join([*map(str, x.type.get_shape()), "i32"])
    total = ops.cast(ops.sub(x, y), to="i32")
    for axis in range(len(x.type.get_shape())):
        total = ops.add(total, ops.mul(ops.iota(type=type, axis=axis), ops.constant(1000 * 7**axis, "i32")))
    return total


@pytest.mark.parametrize(
    "type, order",
    [
        ("33x8x1x136xi16", [3, 1, 2, 0]),
        ("70x130x3x3xi16", [3, 2, 1, 0]),
        ("3x3x50x136xi8", [3, 2, 1, 0]),
        ("150x67x4xi16", [1, 0, 2]),
        ("6x5x8x11x18xi16", [2, 0, 3, 4, 1]),
        ("2x99x131xi32", [0, 2, 1]),
    ],
)
def test_a_permuted_input_beside_coordinates(run, type, order):
    run.check(with_coordinates, stored_in(random(type), order), random(type, 1))


@pytest.mark.parametrize("step", [1, 2, -3])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_slice_of_a_concat_with_a_transposed_part(run, axis, step):
    def body(ops, *parts):
        return ops.slice(ops.concat(*parts, axis=axis), axis=1, step=step)

    run.check(body, random("150x203xf16"), stored_in(random("150x203xf16", 1), [1, 0]))


@pytest.mark.parametrize("type", ["3x3x50x136xbf16", "5x7x3x33xi8", "2x29x4x3x40xf32", "3x2x9x17xf64"])
def test_short_last_axes_merge_into_columns(run, type):
    x = random(type)
    perm = list(reversed(range(x.ndim)))
    run.check(lambda ops, x, y: ops.sub(ops.transpose(x, perm=perm), y), x, x.transpose(perm)[::-1].copy())


@pytest.mark.parametrize("element", ["i8", "bf16", "i64"])
@pytest.mark.parametrize("sizes", [(64, 72, 136), (65, 3, 131)])
@pytest.mark.parametrize("axis", [1, 2])
def test_several_transposed_parts(run, axis, sizes, element):
    shapes = [f"2x{size}x80" if axis == 1 else f"2x80x{size}" for size in sizes]
    a, b, c = (random(f"{shape}x{element}", seed) for seed, shape in enumerate(shapes))
    run.check(lambda ops, *parts: ops.concat(*parts, axis=axis), stored_in(a, [0, 2, 1]), b, stored_in(c, [0, 2, 1]))


@pytest.mark.parametrize("length", [3, 9, 21])
def test_short_rows_whose_outer_axes_merge(run, length):
    x, y = random(f"7x1x5x2x{length}xbf16"), stored_in(random("7x1x5x2x2xbf16", 1), [0, 1, 3, 2, 4])
    bias = random(f"5x1x{length + 4}xbf16", 2)
    run.check(lambda ops, x, y: ops.concat(y, x, axis=4), x, y.copy())
    run.check(lambda ops, x, y, bias: ops.add(ops.concat(y, x, y, axis=4), bias), x, y, bias)
    run.check(lambda ops, x: ops.concat(x, x, axis=2), x)


def launches(body, *arguments):
    """The kernel templates of a call with these arrays."""
    module = opfuse.parse(trace(body, *arguments))
    opfuse.Pipeline("to-cuda", target="sm_90a").run(module)
    layouts = [Layout(x.shape, tuple(stride // x.itemsize for stride in x.strides)) for x in arguments]
    plan = Planner(functions(module)[0], CUDA_KERNELS).plan(layouts, DeviceInfo("sm_90a"))
    return [launch.variant.instance.partition("<")[0] for launch in plan.launches]


def worked_parts(ops, x, y, z, row):
    """Work on one part, which must not reach the others, and on the whole."""
    return ops.sub(ops.concat(ops.add(x, ops.constant(3, str(x.type.element_type))), y, z, axis=2), row)


@pytest.mark.parametrize("element, rows", [("bf16", 77), ("i8", 4), ("i64", 301)])
def test_columns_of_a_concat_of_short_rows(run, element, rows):
    x, y, z = (random(f"3x{rows}x{length}x{element}", length) for length in (2, 1, 4))
    arguments = x, y, stored_in(z, [0, 2, 1]), random(f"3x1x7x{element}")
    assert launches(worked_parts, *arguments) == ["ColumnMap"]
    run.check(worked_parts, *arguments)


def test_columns_with_indices_out_of_bounds_and_two_results(run):
    def body(ops, x, y, ids):
        taken = ops.take(x, ids, axis=1)
        return with_coordinates(ops, taken, y), ops.neg(taken)

    arguments = random("203x9xi16"), random("203x5xi16", 1), np.array([8, -1, 0, 9, 3])
    assert launches(body, *arguments) == ["ColumnMap"]
    run.check(body, *arguments)


@pytest.mark.parametrize("type", ["19x37x70xi32", "3x33x17x41xi16", "40x9x21xi64", "35x66x19xi8"])
def test_three_orders(run, type):
    x, rank = random(type), len(type.split("x")) - 1
    arguments = stored_in(x, [*range(1, rank), 0]), stored_in(random(type, 1), [*range(rank - 2), rank - 1, rank - 2])
    assert launches(with_coordinates, *arguments) == ["BoxMap"]
    run.check(with_coordinates, *arguments)


@pytest.mark.parametrize("type", ["3x196x19xi16", "2x3x49x45xi8", "520x9xi64", "5x72x12xi32"])
def test_short_odd_rows_from_a_transposed_input(run, type):
    x = random(type)
    arguments = stored_in(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]), random(type, 1)[..., :1].copy()
    assert launches(with_coordinates, *arguments) == ["InterleavingMap"]
    run.check(with_coordinates, *arguments)


@pytest.mark.parametrize("type", ["37x9xbf16", "3x5x1023xi8", "2x11x5xf32"])
def test_a_scale_for_each_odd_row(run, type):
    x = random(type)
    run.check(lambda ops, x, scales: ops.mul(x, scales), x, random(type, 1)[..., :1].copy())


@pytest.mark.parametrize("element, lengths", [("bf16", (64, 24, 20)), ("i8", (8, 40, 16)), ("f32", (6, 2, 34))])
def test_columns_of_narrow_chunks(run, element, lengths):
    arguments = [random(f"2x45x{length}x{element}", length) for length in lengths]
    arguments.append(random(f"{sum(lengths)}x{element}"))
    assert launches(worked_parts, *arguments) == ["ColumnMap"]
    run.check(worked_parts, *arguments)


@pytest.mark.parametrize("type", ["72x300xf16", "67x131xf32"])
def test_transposed_loads_with_a_step(run, type):
    def body(ops, x):
        odd = ops.add(ops.mul(ops.iota(type="70xi64", axis=0), ops.constant(2, "i64")), ops.constant(-3, "i64"))
        return ops.take(x, odd, axis=1)

    x = stored_in(random(type), [1, 0])
    assert launches(body, x) == ["SharedTranspose"]
    run.check(body, x)


@pytest.mark.parametrize("type", ["70x201xbf16", "66x130xf32"])
def test_four_transposed_inputs(run, type):
    def body(ops, a, b, c, d):
        return ops.sub(ops.sub(a, b), ops.mul(c, d))

    x, y, z = (stored_in(random(type, seed), [1, 0]) for seed in range(3))
    run.check(body, x, y, z, x)


@pytest.mark.parametrize("type, order", [("9x40x40xf32", [0, 2, 1]), ("300x7xi64", [1, 0])])
def test_boxes_where_tiles_would_be_empty(run, type, order):
    arguments = stored_in(random(type), order), random(type, 1)
    assert launches(lambda ops, x, y: ops.div(x, y), *arguments) == ["BoxMap"]
    run.check(lambda ops, x, y: ops.div(x, y), *arguments)


def test_a_repeated_permuted_input_is_copied_first(run, monkeypatch):
    monkeypatch.setattr(family, "_LEAST_REORDERED", 0)
    arguments = random("5x40x9xbf16"), stored_in(random("40x9xbf16", 1), [1, 0])[::-1]
    assert len(launches(lambda ops, x, y: ops.sub(x, y), *arguments)) == 2
    run.check(lambda ops, x, y: ops.sub(x, y), *arguments)


def test_data_that_pick_from_long_rows_keep_a_block_in_one():
    def body(ops, x, ids):
        return ops.take(x, ids, axis=1)

    assert launches(body, random("16x2048xbf16"), np.zeros(1024, np.int64)) == ["Map"]
    assert launches(body, random("16x512xbf16"), np.zeros(1024, np.int64)) == ["ColumnMap"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scatter_merges_its_short_axes(run, axis):
    x, ids = random("6x6x12x2xbf16"), np.array([4, 9, 0, -1, 2])
    updates = random("6x6x12x2xbf16", 1).take(range(5), axis)
    run.check(lambda ops, x, ids, updates: ops.put(x, ids, updates, axis=axis), x, ids, updates)
