"""A call behaves as an op of torch's does: host scalars, contexts, partitions, default streams and versions."""

import os
import subprocess
import sys

import numpy as np
import pytest

from opfuse.backends.cuda.driver.discovery import load_cupy
from tests.programs import ROOT, trace

AFFINE = trace(lambda ops, x, a, b: ops.add(ops.mul(x, a), b), "300xf64", "f64", "300xf64")
DOUBLE = trace(lambda ops, x, y: ops.add(x, y), "4xf32", "4xf32", donate=[0])


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    return torch


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("kind", ["numpy", "torch", "pinned"])
def test_host_arrays_are_passed_by_value_with_no_wait(gpu, torch, kind, graph):
    program, x = gpu.compile(AFFINE, graph=graph), torch.ones(300, dtype=torch.float64, device="cuda")
    a, b = np.array(0.0), np.arange(300.0)
    if kind != "numpy":
        a, b = (torch.from_numpy(each) for each in (a, b))
        a, b = (a.pin_memory(), b.pin_memory()) if kind == "pinned" else (a, b)
    for _ in range(3):  # after this the allocator has room for the results, and any graph is made
        results = [program(x, a, b) for _ in range(4)]
        del results
    torch.cuda._sleep(10**9)
    results = []
    for _ in range(4):
        results.append(program(x, a, b))
        a += 0.5
        b += 1
    assert not torch.cuda.current_stream().query()
    assert [each.tolist() for each in results] == [(np.arange(300) + 1.5 * turn).tolist() for turn in range(4)]


def test_host_arrays_are_captured_by_value_in_a_torch_graph(gpu, torch):
    program, x = gpu.compile(AFFINE), torch.ones(300, dtype=torch.float64, device="cuda")
    a, b = torch.tensor(2.0, dtype=torch.float64), np.arange(600.0)[::2]
    program(x, a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = program(x, a, b)
    a.zero_(), b.fill(0), x.fill_(3)
    graph.replay()
    assert out.tolist() == list(range(6, 606, 2))


def test_host_arrays_are_captured_by_value_in_a_cupy_graph(gpu):
    program, b = gpu.compile(AFFINE), np.arange(300.0)
    with load_cupy().cuda.Stream(non_blocking=True) as stream:
        program(x := gpu.place(np.ones(300)), 1.0, b)
        stream.begin_capture()
        out = program(x, 2.0, b)
        graph = stream.end_capture()
        b.fill(0)
        graph.launch(stream)
        assert gpu.fetch(out).tolist() == list(range(2, 302))


def test_a_compiled_function_takes_a_host_scalar_inside_a_capture(gpu, torch):
    function, x = torch.compile(lambda x, s: x * s + 1, backend="opfuse"), torch.ones(8, device="cuda")
    function(x, torch.tensor(1.0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function(x, torch.tensor(2.0))
    graph.replay()
    assert out.tolist() == [3] * 8


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_donated_tensor_gets_a_new_version(run, is_inference):
    torch = pytest.importorskip("torch")
    if run.target != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    program = run.compile(DOUBLE)
    for device in {"cpu", "cpu" if run.target == "cpu" else "cuda"}:
        with torch.inference_mode(is_inference):
            x, y = torch.ones(4, device=device), torch.ones(4, device=device)
        for turn in range(4):  # cold and warm, in inference mode and out of it
            before = None if is_inference else (x._version, y._version)
            with torch.inference_mode(turn % 2 == 1):
                assert program(x, y) is x and x.tolist() == [turn + 2] * 4
            assert before is None or (x._version > before[0] and y._version == before[1])


def run_script(name, *arguments, **environment):
    """In a process of its own, since a fault here could hang, or spoil the context for later tests."""
    command = [sys.executable, "-m", "tests.gpu.context_scripts", name, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("kind", ["green", "ordinary"])
def test_a_pushed_context_is_used_and_stays_current(hopper, kind):
    run_script("pushed_context", kind)


@pytest.mark.parametrize("multiprocessors, flags", [(8, 0), (16, 0), (4, 1)])  # 1 ignores the groups of multiprocessors
def test_kernels_run_on_a_small_partition(hopper, multiprocessors, flags):
    pytest.importorskip("torch")
    run_script("small_partition", multiprocessors, flags)


def test_threads_share_the_default_stream_whatever_the_bindings_take_it_for(hopper):
    pytest.importorskip("torch")
    run_script("threads", CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1")
