"""Warm calls on a GPU, as arguments and results move and sizes change."""

import threading

import pytest

import opfuse
from opfuse.backends.base import replanner
from opfuse.backends.base.views import View
from opfuse.backends.cuda.driver import launcher, loaded_plan, nvrtc, tensor_maps
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import F16
from tests.programs import trace
from tests.unit.test_replanner import DECODER, DEPTH, shapes

WIDTH, LAYERS = 512, 3


def layers(ops, x, *weights):
    for weight in weights:
        x = ops.softmax(ops.add(ops.matmul(x, weight), x), axis=1)
    return x


STACK = trace(layers, f"?x{WIDTH}xf16", *[f"{WIDTH}x{WIDTH}xf16"] * LAYERS)


@pytest.fixture
def normal(gpu):
    torch = pytest.importorskip("torch")
    return lambda rows: torch.randn(rows, WIDTH, dtype=torch.float16, device="cuda")


def test_a_replay_fills_in_just_the_addresses_that_move(gpu, normal, monkeypatch):
    monkeypatch.setattr(loaded_plan, "FEWEST_ADDRESSES", 0)
    weights, inputs = [normal(WIDTH) for _ in range(LAYERS)], [normal(300) for _ in range(8)]
    expected = [gpu.compile(STACK)(x, *weights) for x in inputs]
    for program in (gpu.compile(STACK), gpu.compile(STACK, graph=True)):
        results = [program(x, *weights) for x in inputs]
        assert all(a.equal(b) for a, b in zip(results, expected, strict=True))
        assert all(each.movers for each in program._executable._warm.values())


def test_a_replay_copies_a_small_argument_that_many_kernels_read(gpu, normal, monkeypatch):
    def biased(ops, x, bias, *weights):
        for weight in weights:
            x = ops.tanh(ops.add(ops.matmul(x, weight), bias))
        return x

    monkeypatch.setattr(loaded_plan, "FEWEST_ADDRESSES", 0)
    text = trace(biased, f"70x{WIDTH}xf16", f"70x{WIDTH}xf16", *[f"{WIDTH}x{WIDTH}xf16"] * 8)
    plain, graphed = gpu.compile(text), gpu.compile(text, graph=True)
    x, weights, biases, calls = normal(70), [normal(WIDTH) / 20 for _ in range(8)], [normal(70) for _ in range(6)], []
    for bias in (biases[number] for number in (0, 1, 2, 3, 4, 5, 5, 0, 1)):
        calls.append((graphed(x, bias.neg_(), *weights), plain(x, bias, *weights)))
    assert all(result.equal(expected) for result, expected in calls)
    (graph,) = graphed._executable._graphs._graphs.values()
    assert graph._copies._places


def test_replays_follow_moved_arguments_and_new_sizes_and_results_stay_valid(gpu, normal):
    import torch

    plain, graphed = gpu.compile(STACK), gpu.compile(STACK, graph=True)
    weights, calls = [normal(WIDTH) for _ in range(LAYERS)], []
    for turn, rows in enumerate([1, 1, 1, 2, 300, 300, 301, 4000, 4000, 4100, 1, 300] * 2):
        weights[turn % LAYERS] = normal(WIDTH)
        calls.append((normal(rows), *weights))
    for arguments in calls:
        plain(*arguments)
    torch.cuda._sleep(200_000_000)  # so that graphs are updated while their earlier replays still wait
    results = [graphed(*arguments) for arguments in calls]
    assert all(result.equal(plain(*arguments)) for result, arguments in zip(results, calls, strict=True))
    assert sum(graph._instance is not None for graph in graphed._executable._graphs._graphs.values()) >= 3


@pytest.mark.parametrize("own_stream", [False, True])
def test_threads_share_a_graphed_program(gpu, normal, own_stream):
    import torch

    plain, graphed = gpu.compile(STACK), gpu.compile(STACK, graph=True)
    weights = [normal(WIDTH) for _ in range(LAYERS)]
    inputs, results = [[normal(rows) for _ in range(30)] for rows in (3, 3, 200, 700)], {}
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            results[number] = [graphed(x, *weights) for x in inputs[number]]

    threads = [threading.Thread(target=work, args=[number]) for number in range(len(inputs))]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    torch.cuda.synchronize()
    for number, own in enumerate(inputs):
        assert all(result.equal(plain(x, *weights)) for x, result in zip(own, results[number], strict=True))


@pytest.mark.parametrize("rows", [1, 64, 1 << 16])
def test_a_tma_descriptor_holds_its_address_in_its_first_word_alone(hopper, normal, rows):
    tensor_map = TensorMap(View(0, F16, (1, 1, rows, WIDTH), (0, 0, WIDTH, 1)), (1, 1, 64, 64))
    for memory in (normal(rows + 1), normal(2 * rows + 4096)):
        for address in (memory.data_ptr() + offset for offset in (0, 16, 48, 128, 1008)):
            patched = address.to_bytes(8, "little") + tensor_maps.without_address(tensor_map)
            assert tensor_maps.encode(tensor_map, address) == patched


@pytest.mark.parametrize("graph", [False, True])
def test_a_growing_cache_gives_the_bits_that_a_new_program_does(gpu, normal, graph, monkeypatch):
    import torch

    monkeypatch.setattr(replanner, "_FEWEST_INSTRUCTIONS", 0)
    program, (x, *state) = gpu.compile(DECODER, graph=graph), shapes(1, [60] * DEPTH)
    x, *state = (torch.randn(each, dtype=torch.float16, device="cuda") / 16 for each in (x, *state))
    for _ in range(8):
        results = program(x, *state)
        assert all(map(torch.equal, results, gpu.compile(DECODER)(x, *state)))
        state[2::3] = [each.transpose(1, 2).contiguous() if at % 2 else each for at, each in enumerate(results[1:])]


def test_a_saved_program_runs_with_no_compiler(gpu, normal, tmp_path, monkeypatch):
    text = trace(lambda ops, x, w: ops.softmax(ops.mul(x, ops.exp(w)), axis=1), f"?x{WIDTH}xf16", f"1x{WIDTH}xf16")
    program = gpu.compile(text, constants={"arg1": normal(1)}, graph=True)
    program.save(tmp_path / "saved")
    inputs = [normal(rows) for rows in (1, 1, 7, 5000)]
    expected = list(map(program, inputs))
    monkeypatch.setattr(launcher, "_functions", {})
    monkeypatch.setattr(nvrtc, "_shipped", {})
    monkeypatch.setattr(nvrtc, "compile_source", None)
    loaded = opfuse.load_program(tmp_path / "saved")
    assert all(loaded(x).equal(result) for x, result in zip(inputs, expected, strict=True))
