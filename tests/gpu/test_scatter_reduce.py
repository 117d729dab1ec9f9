"""opf.scatter_reduce, by each of its strategies."""

import random as python_random

import numpy as np
import pytest

from opfuse.backends.cuda.kernels.scatter import family
from tests.programs import ELEMENT, random, trace


@pytest.fixture(params=["direct", "wide_rows", "shared", "binned", "block_sorted", "binned_rows", "sorted", "atomic"])
def strategy(request, monkeypatch):
    """Makes one strategy the choice wherever it applies."""
    strategies = family._strategies

    def preferring(*given):
        found = strategies(*given)
        return {request.param: found[request.param]} if np.isfinite(found[request.param][0]) else found

    monkeypatch.setattr(family, "_strategies", preferring)
    return request.param


def scatter(kind, axis):
    return lambda ops, x, indices, updates: ops.scatter_reduce(x, indices, updates, kind=kind, axis=axis)


def indices_for(shape, rows, dtype=np.int64):
    """Half of them collide, and some are out of range."""
    generator = np.random.default_rng(0)
    return np.where(generator.random(shape) < 0.5, rows // 2, generator.integers(-2, rows + 2, shape)).astype(dtype)


def test_sums_of_any_shape(run, strategy):
    program = trace(scatter("sum", 1), "?x?x?xf32", "?x?x?xi64", "?x?x?xf32")
    shapes = [(1, 1, 70001, 1), (1, 40000, 50001, 1), (3, 50, 1100, 12), (1201, 9, 5, 1), (2, 3, 40, 301), (2, 3, 0, 2)]
    for batches, rows, length, columns in shapes:
        strided, updates = random(f"{columns}x{rows}x{batches}xf32").T, random(f"{batches}x{length}x{columns}xf32")
        for distinct, x in (((batches, length, columns), strided), ((1, length, 1), strided.copy())):
            run.check_text(program, x, np.broadcast_to(indices_for(distinct, rows), updates.shape), updates)


def test_a_sum_keeps_small_terms_and_those_that_are_not_finite(run, strategy):
    terms = [
        [1e30, 3e30],
        [1e-30, 3e-30],
        [0, 0] if run.target == "webgpu" else [1e-45, 1e-45],  # WebGPU may flush subnormals
        [np.inf, 1],
        [-np.inf, -np.inf],
        [np.inf, -np.inf],
        [1, np.nan],
    ]
    updates, at = np.array(terms, np.float32).reshape(1, -1, 1), np.arange(14).reshape(1, -1, 1) // 2
    program = trace(scatter("sum", 1), "?x?x?xf32", "?x?x?xi64", "?x?x?xf32")
    total = run.check_text(program, np.zeros((1, 7, 1), np.float32), at, updates)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(total.ravel(), np.array(terms, np.float32).sum(1))


def test_each_sum_is_accurate_whatever_the_size_of_the_others(gpu, strategy):
    at = indices_for((1, 9000, 1), 60)
    updates = (abs(random("1x9000x1xf32")) * 10.0 ** (at - 30)).astype(np.float32)
    program = gpu.compile(trace(scatter("sum", 1), "?x?x?xf32", "?x?x?xi64", "?x?x?xf32"))
    expected = np.bincount(at.ravel() + 2, updates.ravel())[2:62]
    np.testing.assert_allclose(
        gpu.call(program, np.zeros((1, 60, 1), np.float32), at, updates)[0].ravel(), expected, 2e-6
    )


def test_the_same_bits_on_every_run(gpu, strategy):
    program = gpu.compile(trace(scatter("sum", 1), "?x?x?xf32", "?x?x?xi64", "?x?x?xf32"))
    arguments = random("1x5x1xf32"), indices_for((1, 300000, 1), 5), random("1x300000x1xf32") ** 5
    assert len({gpu.call(program, *arguments)[0].tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("kind, element", [("sum", "bf16"), ("sum", "i64"), ("min", "f16"), ("max", "i8")])
def test_rows_of_a_donated_argument(run, strategy, kind, element):
    x, updates, at = random(f"40x24x{element}"), random(f"99x24x{element}", 1), indices_for((99, 1), 30, np.int32)
    if kind == "min":
        updates[3, :4] = np.nan, -np.inf, np.inf, -0.0
    run.check_text(trace(scatter(kind, 0), x, at, updates, donate=[0]), x, at, updates)


@pytest.mark.parametrize("kind, element", [("prod", "f32"), ("sum", "f64"), ("max", "f64"), ("min", "i1")])
def test_other_kinds(run, kind, element):
    run.check(
        scatter(kind, -1), random(f"3x20x{element}"), indices_for((3, 40), 20, np.int8), random(f"3x40x{element}", 1)
    )


@pytest.mark.parametrize("kind, element", [("sum", "i32"), ("max", "f32"), ("min", "i64")])
def test_rows_of_which_one_takes_half_of_many_updates(gpu, strategy, kind, element):
    x, updates = random(f"3000x12x{element}"), random(f"20000x12x{element}", 1)
    gpu.check(scatter(kind, 0), x, indices_for((20000, 1), 3000), updates)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("strategy", ["wide_rows"], indirect=True)
def test_whole_rows_in_any_layout(gpu, strategy, seed):
    """Half of the cases update another kernel's result in place, and start before it is ready."""
    pick = python_random.Random(seed)
    batches, rows, length = pick.choice([1, 1, 3]), pick.choice([1, 9, 300]), pick.choice([1, 20, 70, 700, 2500])
    columns = pick.choice([(1, 2), (3, 5), (2, 64), (5, 136), (40, 104) if length < 100 else (1, 24)])
    kind, element = pick.choice([("sum", "f32"), ("sum", "i64"), ("max", "bf16"), ("min", "i8"), ("sum", "i32")])

    def operand(*shape):
        order, margin = pick.choice([range(4), range(4), pick.sample(range(4), 4)]), pick.choice([0, 0, 1, 8])
        sizes = "x".join(str(shape[axis] + margin * (axis == order[-1])) for axis in order)
        return random(f"{sizes}x{element}")[..., margin:].transpose(np.argsort(order))

    def body(ops, x, *others):
        return scatter(kind, 1)(ops, ops.add(x, x) if seed % 2 else x, *others)

    at = indices_for((batches, length, 1, 1), rows)
    gpu.check(body, operand(batches, rows, *columns), at, operand(batches, length, *columns))


def test_elements_in_any_layout_after_other_work(run, strategy):
    x, updates = random("7x9x5xi32").transpose(2, 0, 1), random("3x7x5xi32").T
    at = indices_for((5, 7, 3), 9)
    run.check(lambda ops, x, *others: scatter("sum", 2)(ops, ops.neg(x), *others), x, at, updates)
    run.check(scatter("max", 2), x, at, updates)


@pytest.mark.parametrize("kind, element", [("sum", "i32"), ("min", "i64")])
@pytest.mark.parametrize("strategy", ["shared"], indirect=True)
def test_slices_of_integers_meet_by_atomics(gpu, strategy, kind, element):
    x, updates = random(f"2x37x3x{element}"), random(f"2x30001x3x{element}", 1)
    gpu.check(scatter(kind, 1), x, indices_for(updates.shape, 37), updates)


@pytest.mark.parametrize("length, columns", [(1, 64), (40, 1001), (500, 24)])
@pytest.mark.parametrize("strategy", ["wide_rows"], indirect=True)
def test_few_rows_of_a_donated_argument(gpu, strategy, length, columns):
    x, updates = random(f"2x900x{columns}xi32"), random(f"2x{length}x{columns}xi32", 1)
    at = indices_for((2, length, 1), 900)
    gpu.check_text(trace(scatter("sum", 1), x, at, updates, donate=[0]), x, at, updates)


@pytest.mark.parametrize("element", ["bf16", "f16"])
def test_a_frequent_row_of_16_bits_is_rounded_once(gpu, element):
    """Each 8,192 of its updates add less than half a unit in the last place."""
    at, x = indices_for((200000, 1), 5000), np.full((5000, 8), 1024, ELEMENT[element].dtype)
    updates = np.full((200000, 8), 2**-14, x.dtype) * (8 if element == "bf16" else 1)
    updates[np.flatnonzero(at == 2500)[0], 0] = np.inf
    total = gpu.check(scatter("sum", 0), x, at, updates.astype(x.dtype))
    assert total[2500, :2].tolist() == [np.inf, 1072 if element == "bf16" else 1030]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("strategy", ["block_sorted", "binned_rows"], indirect=True)
def test_sorted_lists_of_any_length(gpu, strategy, seed):
    """A frequent row makes a list outgrow shared memory, and millions of rows take several digits, or 64-bit items."""
    pick = python_random.Random(seed)
    batches, rows = [(1, 1), (3, 700), (1, 20011), (1, 3000017), (2, 150000), (1, 40000003)][seed % 6]
    length = pick.choice([1, 300, 5000, 16000] if strategy == "block_sorted" and rows < 2**25 else [16000])
    length = pick.choice([5000, 70001]) if strategy == "binned_rows" else length
    columns = pick.choice([1, 6, 33, 76, 300] if rows < 2**17 else [1, 3] if rows < 2**25 else [1])
    kind, element = ("sum", pick.choice(["i32", "i16", "i64"])) if rows < 2**25 else ("max", "i8")
    x, margin = random(f"{batches}x{rows}x{columns}x{element}"), pick.choice([0, 1, 2])
    updates = random(f"{batches}x{length}x{columns + margin}x{element}", 1)[..., margin:]
    at = indices_for((batches, length, 1), rows)
    gpu.check_text(trace(scatter(kind, 1), x, at, updates, donate=[0] * (seed < 6)), x, at, updates)


@pytest.mark.parametrize("strategy", ["block_sorted", "binned_rows"], indirect=True)
@pytest.mark.parametrize("rows", [50, 100000])
def test_rows_have_the_same_bits_on_every_run(gpu, strategy, rows):
    program = gpu.compile(trace(scatter("sum", 0), "?x?xf32", "?x1xi64", "?x?xf32"))
    arguments = random(f"{rows}x12xf32"), indices_for((16000, 1), rows), random("16000x12xf32") ** 5
    assert len({gpu.call(program, *arguments)[0].tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("strategy", ["shared", "binned"], indirect=True)
@pytest.mark.parametrize("batches, rows, length", [(1, 75001, 11000), (3, 20001, 3000), (130, 8689, 900), (999, 63, 7)])
@pytest.mark.parametrize("element, margin", [("i16", 0), ("i16", 1), ("i64", 0)])
def test_elements_of_odd_rows(gpu, strategy, batches, rows, length, element, margin):
    x = random(f"{batches * rows + margin}x{element}")[margin:].reshape(batches, rows)
    gpu.check(scatter("sum", 1), x, indices_for((batches, length), rows), random(f"{batches}x{length}x{element}", 1))


@pytest.mark.parametrize("strategy", ["binned_rows"], indirect=True)
@pytest.mark.parametrize(
    "kind, batches, rows, columns, element",
    [("sum", 1, 7, 33, "i32"), ("sum", 2, 5000, 3, "i16"), ("max", 1, 3000000, 2, "bf16"), ("min", 1, 900, 8, "f64")],
)
def test_frequent_rows_are_spread_over_the_blocks(gpu, strategy, kind, batches, rows, columns, element):
    """Row n is drawn about as often as 1 / n."""
    at = (rows ** np.random.default_rng(0).uniform(-0.1, 1.1, (batches, 270001, 1))).astype(np.int64) - 1
    x, updates = random(f"{batches}x{rows}x{columns}x{element}"), random(f"{batches}x270001x{columns}x{element}", 1)
    gpu.check_text(trace(scatter(kind, 1), x, at, updates, donate=[0] * (rows > 5000)), x, at, updates)


def test_large_transposed_updates(gpu):
    x, updates = random("3x130x4100xi32"), random("4100x2x130xi32", 1).transpose(1, 2, 0)
    gpu.check(scatter("sum", 0), x, np.array([2, 2]).reshape(2, 1, 1), updates)
