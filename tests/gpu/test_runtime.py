"""Streams, graphs, and the kinds of array that a call takes."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opfuse
from opfuse.backends.cuda.driver import launcher, tuner
from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.backends.cuda.driver.timing import time_steps
from opfuse.cli import run as run_command
from tests.programs import ROOT, assert_matches_reference, default_arguments, random, trace

DECODER = ROOT / "examples" / "decoder_layer.mlir"
CUMSUM = trace(lambda ops, x: ops.cumsum(x, axis=0), "?xi32")
OTHER_LENGTHS = ([1, 59, 1], [61, 0, 0], [10, 20, 5])


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return torch


def to_torch(torch, array):
    return torch.from_dlpack(load_cupy().asarray(array)).clone()


def test_the_decoder_layer_replays_in_a_torch_graph_with_other_lengths(gpu, torch):
    text = DECODER.read_text()
    arguments, program = default_arguments(text), gpu.compile(text)
    tensors = [to_torch(torch, each) for each in arguments]
    program(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = program(*tensors)
    for lengths in OTHER_LENGTHS:
        arguments[2] = np.array(lengths, np.int32)
        tensors[2].copy_(torch.tensor(lengths))
        graph.replay()
        assert_matches_reference(text, arguments, [out.float().cpu().numpy().astype(arguments[0].dtype)])


def test_the_decoder_layer_replays_in_a_cupy_graph_with_other_lengths(gpu):
    text = DECODER.read_text()
    arguments, program = default_arguments(text), gpu.compile(text)
    with load_cupy().cuda.Stream(non_blocking=True) as stream:
        placed = [gpu.place(each) for each in arguments]
        program(*placed)
        stream.begin_capture()
        out = program(*placed)
        graph = stream.end_capture()
        bystanders = [gpu.place(np.zeros(2**size, np.int8)) for size in range(10, 20)]
        for lengths in OTHER_LENGTHS:
            arguments[2] = np.array(lengths, np.int32)
            placed[2].set(arguments[2])
            graph.launch(stream)
            assert_matches_reference(text, arguments, [gpu.fetch(out)])
        assert not any(gpu.fetch(each).any() for each in bystanders)


@pytest.mark.parametrize("length", [4, 100_000])
def test_a_scan_captured_on_a_side_stream_sees_new_contents(gpu, torch, length):
    program, x = gpu.compile(CUMSUM), torch.ones(length, dtype=torch.int32, device="cuda")
    program(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        out = program(x)
    x.fill_(2)
    for _ in range(2):
        graph.replay()
        assert out.tolist() == list(range(2, 2 * length + 1, 2))


def test_a_call_runs_on_the_current_stream_and_does_not_wait(gpu, torch):
    program, x = gpu.compile(CUMSUM), torch.zeros(100_000, dtype=torch.int32, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        program(x.fill_(0))
        torch.cuda._sleep(10**9)
        out = program(x.fill_(1))
        assert not stream.query()
        assert out[-1].item() == 100_000


def test_a_dropped_streams_handle_is_not_reused_while_it_is_busy(gpu, torch):
    program, cupy, handles = gpu.compile(CUMSUM), load_cupy(), []
    program(x := gpu.place(np.ones(1_000_000, np.int32)))
    torch.cuda._sleep(10**9)
    gate = cupy.cuda.Stream.null.record()

    def call_on_a_new_stream():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.wait_event(gate)
            out = program(x)
            handles.extend([] if gate.done else [stream.ptr])
            return out

    totals = [call_on_a_new_stream() for _ in range(24)]
    torch.cuda.synchronize()
    assert len(set(handles)) == len(handles)
    assert all(np.array_equal(gpu.fetch(each), np.arange(1, 1_000_001)) for each in totals)


def test_results_are_of_the_first_arguments_kind(gpu, torch):
    program = gpu.compile(trace(lambda ops, a, b: ops.add(a, b), "3xbf16", "3xbf16"))
    host = random("3xbf16")
    kinds = [host, gpu.place(host), to_torch(torch, host), to_torch(torch, host).cpu()]
    for first in kinds:
        for second in kinds:
            out = program(first, second)
            assert type(out) is type(first) and getattr(out, "device", None) == getattr(first, "device", None)
            values = (
                out.float().tolist()
                if isinstance(out, torch.Tensor)
                else (out if first is host else out.get()).tolist()
            )
            assert values == (2 * host.astype(np.float32)).tolist()


def test_a_donated_host_array_is_updated_from_the_gpu(gpu):
    x = np.arange(4, dtype=np.float32)
    assert gpu.compile(trace(lambda ops, x: ops.neg(x), x, donate=[0]))(x) is x
    assert x.tolist() == [0, -1, -2, -3]


def test_threads_share_a_program(gpu):
    program = gpu.compile(CUMSUM)
    with ThreadPoolExecutor(4) as pool:
        lasts = pool.map(lambda n: program(np.ones(n, np.int32))[-1], range(50_000, 50_016))
    assert list(lasts) == list(range(50_000, 50_016))


def test_new_sizes_compile_nothing_new(gpu):
    program = gpu.compile(trace(lambda ops, q, k: ops.attention(q, k, k), "1x1x8x64xf16", "1x?x2x64xf16"))
    counts = set()
    for keys in range(8, 73):
        program(random("1x1x8x64xf16"), random(f"1x{keys}x2x64xf16"))
        counts.add(len(launcher._functions))
    assert len(counts) == 1


def test_the_launch_level_runs_from_its_text(gpu):
    text = DECODER.read_text()
    module = opfuse.parse(text)
    opfuse.Pipeline("to-cuda", target=gpu.target).run(module)
    program, arguments = opfuse.compile(str(module)), default_arguments(text)
    assert program.target == gpu.target
    assert_matches_reference(text, arguments, [program(*arguments)])


def test_offsets_beyond_32_bits(hopper, torch):
    count = 2**32 + 5
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of GPU memory")
    text = trace(lambda ops, x: ops.cumsum(ops.neg(x), axis=0, to="i64"), "?xi8")
    assert hopper.compile(text)(torch.full((count,), -1, dtype=torch.int8, device="cuda"))[-1].item() == count
    torch.cuda.empty_cache()


def test_running_out_of_memory_is_an_error_and_the_program_still_works(gpu):
    program = gpu.compile(trace(lambda ops, n: ops.iota(n, type="?xi64", axis=0), "index"))
    with pytest.raises(opfuse.OpfuseError, match="out of memory"):
        program(2**38)
    assert program(3).tolist() == [0, 1, 2]


def test_the_command_checks_and_times_on_the_gpu(gpu, capsys):
    assert run_command.main([str(DECODER), "--check", "--bench", "--target", gpu.target]) == 0
    printed = capsys.readouterr().out
    assert f"on {gpu.target} (NVIDIA" in printed and "check passed" in printed and "attention_packed" in printed


def test_autotuning_times_once_remembers_and_changes_no_argument(hopper, monkeypatch, tmp_path):
    def body(ops, x, w):
        return ops.add(ops.matmul(x, w), x)

    timed = []
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "time_steps", lambda *given: timed.append(given) or time_steps(*given))
    x, w = random("100x512xf16"), random("512x512xf16", 1, 0.04)
    text = trace(body, x, w, donate=[0])
    hopper.check_text(text, x, w, autotune=True)
    assert len(timed) > 1
    timed.clear()
    hopper.check_text(text, x, w, autotune=True)
    assert not timed


def test_graph_replay_follows_new_contents_and_new_addresses(gpu, torch):
    text = DECODER.read_text()
    arguments, program = default_arguments(text), gpu.compile(text, graph=True)
    tensors = [to_torch(torch, each) for each in arguments]
    for turn, lengths in enumerate(OTHER_LENGTHS * 3):
        arguments[2] = np.array(lengths, np.int32)
        tensors[2] = tensors[2].clone() if turn == 5 else tensors[2]
        tensors[2].copy_(torch.tensor(lengths))
        out = program(*tensors).cpu().float().numpy()
        assert_matches_reference(text, arguments, [out.astype(arguments[0].dtype)])
    (graph,) = program._executable._graphs._graphs.values()
    assert graph._instance is not None
    with torch.cuda.graph(outer := torch.cuda.CUDAGraph()):
        captured = program(*tensors)
    outer.replay()
    assert np.array_equal(captured.cpu().float().numpy(), out)


def test_a_warm_call_still_checks_its_arguments(gpu, torch):
    program, x = gpu.compile(CUMSUM), torch.ones(9, dtype=torch.int32, device="cuda")
    assert [program(each)[-1].item() for each in (x, x, x[1:], x[::2], x.cpu())] == [9, 9, 8, 5, 9]
    with pytest.raises(opfuse.OpfuseError, match="to have i32 elements, got f32"):
        program(x.float())


def test_a_donated_array_may_interleave_with_another_but_not_overlap_it(run):
    if run.target == "webgpu":
        pytest.skip("its arrays cannot be sliced")
    program = run.compile(trace(lambda ops, x, y: ops.add(x, y), "4xi32", "4xi32", donate=[0]))
    x = run.place(np.arange(8, dtype=np.int32))
    program(x[::2], x[1::2])
    for other in (x[::2], x[2:6], x[::-1][1::2]):
        with pytest.raises(opfuse.OpfuseError, match="'arg0' is donated, so it must share no memory with 'arg1'"):
            program(x[::2], other)
    assert run.fetch(x).tolist() == [1, 1, 5, 3, 9, 5, 13, 7]


def test_a_donated_array_must_be_as_large_as_the_result_that_takes_it_over(run):
    program = run.compile(trace(lambda ops, x: ops.slice(x, axis=0, stop=3), "?xi32", donate=[0]))
    assert run.call(program, np.ones(3, np.int32))[0].tolist() == [1, 1, 1]
    with pytest.raises(opfuse.OpfuseError, match=r"takes over %arg0 to be equal to 4 .*, got 3"):
        run.call(program, np.ones(4, np.int32))


def test_autotuning_adds_to_a_donated_residual_once(hopper, monkeypatch, tmp_path):
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path))
    arguments = random("100x512xf16"), random("512x512xf16", 1, 0.04), random("100x512xf16", 2)
    text = trace(lambda ops, a, w, x: ops.add(ops.matmul(a, w), x), *arguments, donate=[2])
    hopper.check_text(text, *arguments, autotune=True)


def test_the_command_gives_its_timings_as_json(hopper, capsys):
    assert run_command.main([str(DECODER), "--bench", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [each["kernel"].partition("_")[0] for each in report["kernels"]].count("gemm") == 4
    assert report["kernels"][0]["lines"] == [18, 19] and report["peak"]["teraflops"] > 0
