"""The kinds of array that a call takes, and which of them may be donated."""

from itertools import product
from random import Random

import ml_dtypes
import numpy as np
import pytest

import opfuse
from opfuse.runtime.footprints import Extents, Footprint, may_share_memory
from tests.programs import trace

NEGATE = opfuse.compile(trace(lambda ops, x: ops.neg(x), "?xf32"), target="cpu")
NEGATE_IN_PLACE = opfuse.compile(trace(lambda ops, x: ops.neg(x), "?xf32", donate=[0]), target="cpu")


class Lender:
    """Another library's array. `habits` override what the borrower asks for."""

    def __init__(self, array, **habits):
        self.__dlpack__ = lambda **asked: array.__dlpack__(**asked | habits)
        self.__dlpack_device__ = array.__dlpack_device__


def test_a_donated_array_is_updated_through_dlpack():
    NEGATE_IN_PLACE(Lender(x := np.ones(2, np.float32)))
    assert x.tolist() == [-1, -1]


@pytest.mark.parametrize("habits", [{"copy": True}, {"max_version": None}], ids=["copies", "has no flags"])
def test_a_lender_that_cannot_promise_an_update_is_only_read(habits):
    lender = Lender(np.ones(2, np.float32), **habits)
    assert NEGATE(lender).tolist() == [-1, -1]
    with pytest.raises(opfuse.OpfuseError, match="is donated, so it must be writable"):
        NEGATE_IN_PLACE(lender)


def test_arrays_that_an_update_would_miss_or_garble_are_only_read():
    torch, x = pytest.importorskip("torch"), np.ones(2, np.float32)
    records = np.ones(2, [("flag", "i1"), ("x", "f4")])
    for odd in (records["x"], np.lib.stride_tricks.as_strided(x, strides=[0]), torch._neg_view(-torch.ones(2))):
        assert NEGATE(odd).tolist() == [-1, -1]
        with pytest.raises(opfuse.OpfuseError, match="is donated, so it must be writable"):
            NEGATE_IN_PLACE(odd)


def test_tensors_that_only_stand_for_others_are_refused():
    torch = pytest.importorskip("torch")
    from torch.testing._internal.two_tensor import TwoTensor

    with pytest.raises(opfuse.OpfuseError, match="got a TwoTensor tensor on cpu, not a dense one"):
        NEGATE(TwoTensor(torch.ones(2), torch.ones(2)))
    with pytest.raises(opfuse.OpfuseError, match="got a wrapped tensor on cpu, not a dense one"):
        torch.vmap(NEGATE)(torch.ones(2, 2))
    (freed := torch.ones(2)).untyped_storage().resize_(0)
    with pytest.raises(opfuse.OpfuseError, match="'arg0' has no memory"):
        NEGATE(freed)


def test_jax_gets_the_results_that_it_can_hold_whole():
    jax = pytest.importorskip("jax")
    program = """
    func.func @main(%x: tensor<2xbf16>, %n: index) -> (tensor<2xbf16>, tensor<i64>, index) {
      %big = arith.constant dense<5000000000> : tensor<i64>
      return %x, %big, %n : tensor<2xbf16>, tensor<i64>, index
    }"""
    x, big, n = opfuse.compile(program, target="cpu")(jax.numpy.ones(2, ml_dtypes.bfloat16), 7)
    assert isinstance(x, jax.Array) and x.tolist() == [1, 1] and big == 5_000_000_000 and type(n) is int


@pytest.mark.parametrize("seed", range(3))
def test_footprints_agree_with_the_elements_listed_one_by_one(seed):
    pick = Random(seed)
    for _ in range(300):
        footprints, addresses, covered = {}, [], []
        for number in range(2):
            shape, strides = zip(*[(pick.randint(1, 3), pick.randint(-6, 6)) for _ in range(2)], strict=True)
            footprints[number] = Footprint(shape, strides, 4)
            addresses.append(4096 + 4 * pick.randint(0, 12))
            covered.append([addresses[-1] + 4 * np.dot(at, strides) for at in product(*map(range, shape))])
            assert footprints[number].may_overlap_itself or len(set(covered[-1])) == len(covered[-1])
        are_near = bool(list(Extents(footprints, [0]).overlapping(np.array(addresses))))
        overlap = are_near and may_share_memory(footprints[0], footprints[1], addresses[1] - addresses[0])
        assert overlap == bool(set(covered[0]) & set(covered[1]))


@pytest.mark.parametrize("type, sizes", [("?xi64", 1), ("?x?xi8", 2), ("?x0x?xi8", 2)])
def test_a_tensor_too_large_to_count_in_bytes_is_refused(type, sizes):
    program = opfuse.compile(trace(lambda ops, n: ops.iota(*[n] * sizes, type=type, axis=0), "index"), target="cpu")
    with pytest.raises(opfuse.OpfuseError, match=r"3:5: error: 'opf.iota' expected to give at most 2\^59 elements"):
        program(2 ** (61 // sizes))


def test_an_index_that_overflows_is_refused():
    text = "func.func @main(%n: index) -> index { %0 = arith.muli %n, %n : index\n return %0 : index }"
    with pytest.raises(opfuse.OpfuseError, match="an index that fits in 64 bits"):
        opfuse.compile(text, target="cpu")(2**32)
