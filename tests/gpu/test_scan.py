import numpy as np
import pytest

from tests.programs import ELEMENT, random, trace


def cumsum(**options):
    return lambda ops, x: ops.cumsum(x, **options)


@pytest.mark.parametrize("element", ["i32", "f32"])
def test_lengths_around_every_boundary(run, element):
    text = trace(cumsum(axis=-1), f"?x?x{element}")
    for length in (
        0,
        1,
        3,
        127,
        128,
        129,
        1023,
        1024,
        1025,
        4097,
        16383,
        16384,
        16385,
        16388,
        70001,
        2**21 + 4,
    ):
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
