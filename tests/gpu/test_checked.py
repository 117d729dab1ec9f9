"""Bad indices read zeros and write nothing, and `checked=True` names them."""

import numpy as np
import pytest

import opfuse
from tests.programs import random, trace


def ints(*values):
    return np.array(values, np.int32)


def take(ops, x, at):
    return ops.take(x, ops.add(at, at), axis=0)


def take_along(ops, x, at):
    return ops.take_along(x, at, axis=1)


def put(ops, x, at):
    return ops.put(x, at, ops.neg(ops.slice(x, axis=0, stop=3)), axis=0)


def packed(ops, x, *indices):
    return ops.varlen_attention(x, x, x, *indices)


def paged(ops, x, *indices):
    pool = ops.reshape(ops.concat(x, x, axis=0), type="3x4x1x64xf16")
    return ops.paged_attention(x, pool, pool, *indices)


X, Q = random("5x2xf16"), random("6x1x64xf16")
STARTS, HUGE = ints(0, 2, 6), 2**31 - 1
BAD = [
    (take, [X, ints(2, 3)], r"'opf.take' expected indices\[1\] to be from 0 to 4, got 6"),
    (take, [X, ints(-1)], "got -2"),
    (take_along, [X, np.array([[0, 2**40]])], rf"indices\[0, 1\] to be from 0 to 1, got {2**40}"),
    (put, [X, ints(0, -2, 1)], r"'opf.put' expected indices\[1\] to be from -1 to 4, got -2"),
    (put, [X, ints(0, 5, HUGE)], r"indices\[1\]"),
    (packed, [Q, ints(0, 4, 2), STARTS], r"q_starts\[2\] to be at least the one before it, got 2"),
    (packed, [Q, STARTS, ints(-HUGE, 2, 6)], r"k_starts\[0\] to be from 0 to 6"),
    (packed, [Q, STARTS, ints(0, 2, 7)], r"k_starts\[2\] to be from 0 to 6, got 7"),
    (packed, [Q, STARTS, STARTS, ints(-1, 0, -1, 1, 0, 0)], r"parents\[3\] to be -1 or an earlier query"),
    (paged, [Q, STARTS, ints([0, 1], [2, 3]), ints(8, 5)], r"page_table\[1, 1\] to be from 0 to 2, got 3"),
    (paged, [Q, STARTS, ints([0, 1], [2, 0]), ints(9, -1)], r"kv_lens\[0\] to be from 0 to 8, got 9"),
]
GOOD = [
    (take, [X, ints(0, 2)]),
    (put, [X, ints(-1, 4, -1)]),
    (packed, [Q, ints(1, 1, 5), STARTS, ints(99, -1, 0, 0, 2, 99)]),
    (paged, [Q, STARTS, ints([0, 1], [2, HUGE]), ints(8, 4)]),
]


@pytest.mark.parametrize("body, arguments, message", BAD)
def test_a_bad_index_is_harmless_and_checking_names_it(run, body, arguments, message):
    text = trace(body, *arguments)
    assert np.isfinite(run.call(run.compile(text), *arguments)[0].astype(np.float32)).all()
    with pytest.raises(opfuse.OpfuseError, match=rf"<string>:\d+:\d+: error: .*{message}"):
        run.call(run.compile(text, checked=True), *arguments)


@pytest.mark.parametrize("body, arguments", GOOD)
def test_checking_changes_no_result(run, body, arguments):
    run.check(body, *arguments, checked=True)


def test_every_call_is_checked_and_a_put_names_a_repeat(run):
    program = run.compile(trace(put, X, "3xi32", donate=[0]), checked=True)
    assert np.array_equal(run.call(program, X.copy(), ints(2, 1, 0))[0][2::-1], -X[:3])
    with pytest.raises(opfuse.OpfuseError, match=r"indices\[2\] to be unlike the earlier ones, got 1"):
        run.call(program, X.copy(), ints(2, 1, 1))
