"""Meanings that torch has no counterpart for."""

import numpy as np
import pytest

import opfuse
from opfuse.reference.compare import compare
from tests.programs import trace


def run(body, *arguments):
    return opfuse.compile(trace(body, *arguments), target="cpu")(*arguments)


def ints(*values):
    return np.array(values, np.int32)


def test_a_draft_tree_sees_its_prefix_and_its_ancestors():
    v = np.array([0, 3, 6, 9], np.float32).reshape(4, 1, 1)
    out = run(lambda ops, *all: ops.varlen_attention(*all), 0 * v[:3], v, v, ints(0, 3), ints(0, 4), ints(-1, 0, 0))
    assert out.ravel().tolist() == [1.5, 3, 4]


def test_ties_keep_their_order():
    assert run(lambda ops, x: ops.topk(x, k=2), ints(3, 2, 3))[1].tolist() == [0, 2]


def test_integers_wrap_and_divide_by_zero_to_zero():
    a, b = ints(-7, 7, -(2**31), 2**31 - 1), ints(2, 0, -1, 1)
    quotient, remainder, total = run(lambda ops, a, b: (ops.div(a, b), ops.rem(a, b), ops.add(a, b)), a, b)
    assert quotient.tolist() == [-3, 0, -(2**31), 2**31 - 1]
    assert remainder.tolist() == [-1, 0, 0, 0] and total[3] == -(2**31)


def test_a_float_saturates_as_an_integer():
    x = np.array([1e30, -1e30, np.nan, -2.9], np.float32)
    assert run(lambda ops, x: ops.cast(x, to="i64"), x).tolist() == [2**63 - 1, -(2**63), 0, -2]


def test_an_index_out_of_range_reads_zero_and_writes_nothing():
    x, at = ints(4, 5, 6), ints(-1, 3, 1)
    taken, put = run(lambda ops, x, at: (ops.take(x, at, axis=0), ops.put(x, at, at, axis=0)), x, at)
    assert taken.tolist() == [0, 0, 5] and put.tolist() == [4, 1, 6]


def test_sampling_edges():
    logits = np.array([[np.nan] * 3, [1, 9, 9], [0, 0, -np.inf], [1, 5, 5]], np.float32)
    u, temperature = np.array([[0.5, 0.9, 1, 0.9], [1, 0, 1, 1]], np.float32)
    tokens = run(lambda ops, *all: ops.sample(*all), logits, u, temperature, ints(0, 0, 0, 1), np.ones(4, np.float32))
    assert 0 <= tokens[0] < 3 and tokens[1:].tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    "result, reference, equal",
    [
        ([1, np.nan, np.inf], [1.0001, np.nan, np.inf], True),
        ([1, 0], [1, np.nan], False),
        ([np.inf], [-np.inf], False),
        ([1e-300], [0], False),
        ([1e300], [2e300], False),
        ([1.01], [1], False),
        ([], [], True),
    ],
)
def test_what_counts_as_equal(result, reference, equal):
    assert (compare([np.array(result, float)], [np.array(reference, float)], 1e-3).mismatch is None) == equal
