"""What a warm call checks, and what a replayed graph launches. It runs on stand-ins."""

import ctypes
from random import Random
from unittest.mock import Mock

import numpy as np
import pytest

import opfuse
from opfuse.backends.cuda.driver import loaded_plan, plan_keys
from opfuse.backends.cuda.driver.plan_keys import KeyReader
from tests.programs import trace

LAYERS = 4


def layers(ops, x, *weights):
    for weight in weights:
        x = ops.cumsum(ops.matmul(x, weight), axis=1)
    return x


STACK = trace(layers, "?x64xf16", *["64x64xf16"] * LAYERS)


def on_gpu(text, **options):
    return opfuse.compile(text, target="sm_90a", **options)


@pytest.fixture(params=["few arguments", "many"])
def any_count(request, monkeypatch):
    """With many, only the addresses that move are checked and filled in."""
    if request.param == "many":
        monkeypatch.setattr(loaded_plan, "FEWEST_ADDRESSES", 0)


@pytest.fixture
def zeros(stand_in, any_count):
    """Makes arrays that are never freed, so that each has an address of its own. Results and scratch are such too."""
    kept = []

    def make(shape, dtype=np.float16):
        kept.append(stand_in.place(np.zeros(shape, dtype)))
        return kept[-1]

    stand_in.cupy.empty = make
    return make


def test_a_graph_is_replayed_at_new_addresses_with_few_updates(stand_in, zeros):
    program, weights = on_gpu(STACK, graph=True), [zeros((64, 64)) for _ in range(LAYERS)]
    for _ in range(2):
        program(zeros((200, 64)), *weights)
    driver = stand_in.driver
    driver.cuLaunchKernelEx.side_effect = AssertionError("a kernel was launched on its own")
    for _ in range(3):
        stand_in.launches.clear()
        result = program(x := zeros((200, 64)), *weights)
        assert x.data.ptr in stand_in.launches[0] and result.data.ptr in stand_in.launches[-1]
    assert driver.cuGraphExecKernelNodeSetParams.call_count == 3 * 2 and driver.cuGraphInstantiate.call_count == 1


def test_a_graph_launches_what_a_plain_call_does_as_weights_move_and_sizes_change(stand_in, zeros):
    plain, graphed, weights = on_gpu(STACK), on_gpu(STACK, graph=True), [zeros((64, 64)) for _ in range(LAYERS)]
    memory = zeros(1 << 20, np.uint8)
    stand_in.cupy.empty = lambda *_: memory
    for turn, rows in enumerate([200, 200, 201, 230, 200, 3, 3, 4, 200]):
        weights[turn % LAYERS], x, launched = zeros((64, 64)), zeros((rows, 64)), []
        for program in (plain, graphed):
            stand_in.launches.clear()
            program(x, *weights)
            launched.append(list(stand_in.launches))
        assert launched[0] == launched[1]
    assert 0 < stand_in.driver.cuGraphInstantiate.call_count < 4


@pytest.mark.parametrize("graph", [False, True])
def test_a_call_launches_what_a_first_call_would_whatever_has_moved(stand_in, zeros, graph):
    program, pick, memory = on_gpu(STACK, graph=graph), Random(0), zeros(1 << 20, np.uint8)
    arguments, stand_in.cupy.empty = [zeros((200, 64)), *(zeros((64, 64)) for _ in range(LAYERS))], lambda *_: memory
    for _ in range(12):
        at, launched = pick.choice([0, 0, 0, 1, 3]), []
        arguments[at] = zeros(arguments[at].shape)
        for each in (program, on_gpu(STACK)):
            stand_in.launches.clear()
            each(*arguments)
            launched.append(list(stand_in.launches))
        assert launched[0] == launched[1]


def test_an_interrupted_update_leaves_no_stale_node(stand_in, zeros):
    program, weights = on_gpu(STACK, graph=True), [zeros((64, 64)) for _ in range(LAYERS)]
    for _ in range(2):
        program(zeros((200, 64)), *weights)
    update, x = stand_in.driver.cuGraphExecKernelNodeSetParams, zeros((200, 64))
    working, update.side_effect = update.side_effect, KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        program(x, *weights)
    update.side_effect = working
    stand_in.launches.clear()
    program(x, *weights)
    assert x.data.ptr in stand_in.launches[0]


def test_a_replay_checks_new_addresses(stand_in, zeros):
    program = on_gpu(trace(lambda ops, x, y: ops.add(x, y), "8xi32", "8xi32", donate=[0]), graph=True)
    x = zeros(24, np.int32)
    for start in (0, 16, 0, 16, 0):
        program(x[8:16], x[start : start + 8])
    for start in (4, 12):
        with pytest.raises(opfuse.OpfuseError, match="'arg0' is donated, so it must share no memory with 'arg1'"):
            program(x[8:16], x[start : start + 8])
        program(x[8:16], x[16:])
    assert len(stand_in.launches) == 7 and x[16:].data.ptr in stand_in.launches[-1]


def test_calls_with_other_kinds_of_argument_stay_warm_in_turn(stand_in, zeros):
    program = on_gpu(trace(lambda ops, x, y: ops.add(x, y), "8xi32", "i32"))
    x, others = zeros(8, np.int32), [zeros((), np.int32), np.int32(3)]
    for y in others:
        program(x, y)
    program._signature.describe = Mock(side_effect=AssertionError("the call was checked again"))
    for y in others:
        program(x, y)


def test_a_tensor_that_changes_in_place_gets_another_key():
    torch = pytest.importorskip("torch")
    x, reader = torch.zeros(4, 4), KeyReader([int, torch.Tensor], {0}, ())
    views = [x, x.t(), x[:2], x.view(torch.int32), x._neg_view()]
    keys = {reader.read([1, each])[0] for each in views} | {reader.read([2, x])[0]}
    assert len(keys) == len(views) + 1 and reader.read([1, x.clone()])[0] in keys
    assert reader.read([1, x])[1] == [0, x.data_ptr()] and reader.read([1, x.to_sparse()]) is None


def test_a_few_tensors_get_a_key_for_each_layout():
    torch = pytest.importorskip("torch")
    x, reader = torch.zeros(4, 4), KeyReader([torch.Tensor], (), ())
    views = [x, x.t(), x[:2], x[:, :2], x[:, 1:3], x.view(torch.int32), x._neg_view()]
    assert len({reader.read([each])[0] for each in views}) == len(views) and reader.read([x.to_sparse()]) is None


def test_a_guarded_tensor_is_read_again_when_it_moves(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(plan_keys, "_FEW", 0)
    x, weight, reader = torch.zeros(4), torch.zeros(4, 4), KeyReader([torch.Tensor] * 2, (), {1})
    key, moved = reader.read([x, weight])[0], weight.clone()
    assert reader.read([x, moved]) == (key, [x.data_ptr(), moved.data_ptr()])
    assert key not in (reader.read([x, weight.double()])[0], reader.read([x[:2], weight])[0])


def test_a_small_argument_that_many_kernels_read_is_copied_when_it_moves(stand_in, monkeypatch):
    def biased(ops, x, bias, *weights):
        for weight in weights:
            x = ops.add(ops.matmul(x, weight), bias)
        return x

    monkeypatch.setattr(loaded_plan, "FEWEST_ADDRESSES", 0)
    program = on_gpu(trace(biased, "200x64xf16", "64xf16", *["64x64xf16"] * 8), graph=True)
    x, *weights = (stand_in.place(np.zeros((rows, 64), np.float16)) for rows in (200, *[64] * 8))
    biases, result = [stand_in.place(np.full(64, each, np.float16)) for each in range(8)], np.zeros((200, 64), "f2")
    empty = stand_in.cupy.empty
    stand_in.cupy.empty = lambda shape, dtype: stand_in.place(result) if len(shape) == 2 else empty(shape, dtype)
    program(x, biases[0], *weights)
    position = stand_in.launches[1].index(biases[0].data.ptr)
    for number in (1, 2, 3, 4, 5, 6, 6, 7):
        biases[number]._host += 8
        updates = stand_in.driver.cuGraphExecKernelNodeSetParams.call_count
        program(x, biases[number], *weights)
        assert ctypes.string_at(stand_in.launches[-2][position], 128) == biases[number]._host.tobytes()
    assert stand_in.driver.cuGraphExecKernelNodeSetParams.call_count == updates


@pytest.mark.parametrize("count, rows, graphs", [(LAYERS, 200, 0), (8, 200, 1), (8, 1 << 17, 0)])
def test_only_a_repeated_call_of_many_short_kernels_gets_a_graph_unasked(stand_in, count, rows, graphs):
    program = on_gpu(trace(layers, "?x64xf16", *["64x64xf16"] * count))
    program._executable.use_graphs_if_launch_bound()
    given = [stand_in.place(np.zeros((size, 64), np.float16)) for size in (rows, *[64] * count)]
    counts = [(program(*given), stand_in.driver.cuGraphInstantiate.call_count)[1] for _ in range(4)]
    assert counts == [0, 0, graphs, graphs]
    assert len(stand_in.launches) == 4 * 2 * count
