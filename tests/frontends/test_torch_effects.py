"""Compiled code keeps torch's contracts: the order of side effects, deterministic mode, streams and graph capture."""

from contextlib import contextmanager

import pytest

from opfuse import Program

torch = pytest.importorskip("torch")
streams = pytest.importorskip("opfuse.frontends.torch.streams")
pytestmark = pytest.mark.filterwarnings("ignore:opfuse leaves")

SPIN_CYCLES = 200_000_000  # keeps a stream busy for about a tenth of a second


@pytest.fixture
def gpu_compiler(compiler):
    if compiler.device != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    return compiler


@torch.library.custom_op("opfuse_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


def replaces_data(x, previous):
    y = x - previous
    previous.data = x
    return y, previous * 2


def replaces_data_by_a_result(x, previous):
    y = x - previous
    previous.data = y * 3
    return y, previous + 1


def sets_storage(x, previous):
    y = x - previous
    previous.set_(x)
    return y, previous + 1


def resizes(x, previous):
    y = x - previous
    previous.resize_(2)
    return y, previous + 1


def calls_a_mutating_op(x, previous):
    y = x - previous
    increment(previous)
    return y, x - previous


def mutates_an_intermediate(x, previous):
    y = x - previous
    z = y * 2
    increment(y[1:])
    return y, z + y


@pytest.mark.parametrize(
    "function",
    [replaces_data, replaces_data_by_a_result, sets_storage, resizes, calls_a_mutating_op, mutates_an_intermediate],
)
def test_a_mutation_does_not_overtake_earlier_reads(compiler, function):
    given = [torch.full([4], value, device=compiler.device) for value in (5.0, 1.0)]
    copies = [each.clone() for each in given]
    torch.testing.assert_close((compiler(function, strict=False)(*given), given), (function(*copies), copies))
    assert compiler.calls


def test_storage_is_freed_only_after_it_is_read(gpu_compiler):
    def function(x):
        y = x * 2
        x.untyped_storage().resize_(0)
        return y

    x = torch.ones(1000, device="cuda")
    assert gpu_compiler(function)(x).tolist() == [2] * 1000 and x.untyped_storage().nbytes() == 0


def test_a_print_keeps_its_place_between_programs(compiler, monkeypatch, capfd):
    def function(x):
        y = x * 2
        torch.ops.aten._print("between")
        return y, x + 1

    call = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *given: print("program", flush=True) or call(*given))
    compiler(function, strict=False)(torch.ones(2, device=compiler.device))
    assert capfd.readouterr().out.split()[-3:] == ["program", "between", "program"]


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


WRITES = {
    "index_put": lambda x, at, values: x.index_put([at], values),
    "index_put in place": lambda x, at, values: x.index_put_([at - 16], values),
    "index_put on two axes": lambda x, at, values: x.view(4, 4).index_put([at // 4, at % 4], values),
    "index_copy": lambda x, at, values: x.expand(2, 16).contiguous().index_copy(1, at, torch.stack([values, -values])),
    "scatter": lambda x, at, values: x.scatter(0, at, values),
}


@pytest.mark.parametrize("name", WRITES)
def test_in_deterministic_mode_the_last_write_to_an_index_wins(compiler, name):
    count = 2**20 if compiler.device == "cuda" else 1000
    given = torch.zeros(16), torch.randint(15, [count]), torch.randn(count)
    compiled = compiler(WRITES[name])

    def run():
        return compiled(*(each.to(compiler.device, copy=True) for each in given)).cpu()

    run()
    assert "sort" not in compiler.kernels()
    with deterministic():
        assert torch.equal(run(), WRITES[name](*(each.clone() for each in given)))
    assert compiler.kernels()["sort"] == 1


def test_in_deterministic_mode_empty_tensors_are_filled_as_in_eager(compiler):
    def function(x):
        return [x.new_empty(2, dtype=dtype) for dtype in (torch.float16, torch.int32, torch.bool)]

    x = torch.ones(1, device=compiler.device)
    with deterministic():
        torch.testing.assert_close(compiler(function)(x), function(x), equal_nan=True)


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_work_is_issued_inside_its_stream_context(compiler, monkeypatch, needs_gradients):
    side, log = torch.Stream(compiler.device), []

    @contextmanager
    def logged(stream):
        log.append(("enter", stream.stream_id == side.stream_id, state.tolist()))
        yield
        log.append(("leave", len(compiler.calls), state.tolist()))

    def function(x, state):
        y = x + 1
        with side:
            state[1:].add_(1)
            y = y * 2
        return y + state

    x, state = torch.ones(2, device=compiler.device, requires_grad=needs_gradients), torch.zeros(2).to(compiler.device)
    monkeypatch.setattr(streams, "_stream_context", logged)
    with torch.set_grad_enabled(needs_gradients):
        assert compiler(function, strict=not needs_gradients)(x, state).tolist() == [4, 5]
    assert log == [("enter", True, [0, 0]), ("leave", 0 if needs_gradients else 2, [0, 1])]


def test_a_wait_keeps_its_place_between_programs(compiler, monkeypatch):
    first, second, log = torch.Stream(compiler.device), torch.Stream(compiler.device), []

    class Logged:
        def __init__(self, _):
            pass

        def wait_stream(self, _):
            log.append(len(compiler.calls))

    def function(x):
        y = x * 2
        first.wait_stream(second)
        return y, x + 1

    monkeypatch.setattr(streams, "_external_object", Logged)
    compiled, x = compiler(function), torch.ones(1, device=compiler.device)
    assert [torch.cat(compiled(x)).tolist() for _ in range(2)] == [[2, 2]] * 2 and log == [1, 3]


def fill_slowly(stream, x, value):
    """Queues a write of x that has not happened yet when this returns."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SPIN_CYCLES)
        x.fill_(value)


def runs_on_the_side(x, side, event):
    with torch.cuda.stream(side):
        return x * 2


def waits_for_the_stream(x, side, event):
    torch.cuda.current_stream().wait_stream(side)
    return x * 2


def waits_for_an_event(x, side, event):
    with torch.cuda.stream(side):
        y = x + 3
        event.record()
    event.wait()
    return y * 1


def waits_for_a_new_event(x, side, event):
    torch.cuda.current_stream().wait_event(side.record_event())
    return x * 2


def synchronizes(x, side, event):
    side.synchronize()
    return x * 2


def updates_on_the_side(x, side, event):
    with torch.cuda.stream(side):
        x.add_(1)
    torch.cuda.current_stream().wait_stream(side)
    return x + 2


@pytest.mark.parametrize(
    "function",
    [
        runs_on_the_side,
        waits_for_the_stream,
        waits_for_an_event,
        waits_for_a_new_event,
        synchronizes,
        updates_on_the_side,
    ],
)
def test_streams_and_events_order_the_work(gpu_compiler, function):
    x, side, event = torch.zeros(1024, device="cuda"), torch.cuda.Stream(), torch.cuda.Event()
    compiled, callers = gpu_compiler(function), torch.cuda.current_stream()
    for _ in range(3):  # the first call takes so long to compile that it cannot race
        x.zero_()
        fill_slowly(side, x, 3)
        result = compiled(x, side, event)
        assert torch.cuda.current_stream() == callers
        torch.cuda.synchronize()
        assert result.unique().tolist() == [6]
    assert len(gpu_compiler.calls) >= 3


HOST_SCALARS = {"tensor": lambda: torch.tensor(2.5), "integer tensor": lambda: torch.tensor(3), "float": lambda: 2.5}


@pytest.mark.parametrize("kind", HOST_SCALARS)
def test_a_host_scalar_does_not_wait_for_the_stream(gpu_compiler, kind):
    x, scalar = torch.ones(8, device="cuda"), HOST_SCALARS[kind]()
    compiled = gpu_compiler(lambda x, scalar: x * scalar + 1, dynamic=True)
    for _ in range(2):
        compiled(x, scalar)
    torch.cuda._sleep(5 * SPIN_CYCLES)
    results = [compiled(x, scalar * factor) for factor in (1, 2)]
    assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(results, [x * (scalar * factor) + 1 for factor in (1, 2)])


@pytest.mark.parametrize("kind", HOST_SCALARS)
def test_a_cuda_graph_captures_the_value_of_a_host_scalar(gpu_compiler, kind):
    x, scalar, graph = torch.ones(8, device="cuda"), HOST_SCALARS[kind](), torch.cuda.CUDAGraph()
    compiled = gpu_compiler(lambda x, scalar: x * scalar + 1, dynamic=True)
    compiled(x, scalar)
    with torch.cuda.graph(graph):
        result = compiled(x, scalar)
    compiled(x, scalar * 2)
    x.fill_(4)
    graph.replay()
    torch.testing.assert_close(result, x * scalar + 1)


def test_an_updated_input_gets_a_new_version(compiler):
    x = torch.ones(4, device=compiler.device)
    compiled, before = compiler(lambda x: x.mul_(2).sum()), x._version
    assert compiled(x).item() == 8 and x._version > before
