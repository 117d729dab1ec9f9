"""What the back end does around the ops: updates, aliases, what stays in torch, and several ranks."""

import subprocess
import sys
import warnings

import pytest

import opfuse
from tests.programs import ROOT

torch = pytest.importorskip("torch")


def test_inputs_are_updated_in_place(compiler):
    def step(cache, count, other, x):
        cache.index_copy_(1, count[None], x * other[:, :1])
        other.mul_(2)
        count.add_(1)
        return cache.sum(1), other + 1

    given = [
        each.to(compiler.device) for each in (torch.zeros(2, 5), torch.tensor(1), torch.ones(2, 5), torch.ones(2, 1))
    ]
    copies, compiled = [each.clone() for each in given], compiler(step)
    for _ in range(3):
        torch.testing.assert_close((compiled(*given), given), (step(*copies), copies))
    (program,) = compiler.programs
    assert len(program._donations) == 3


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return x + 2 * y


def crossed(x, y):
    at = torch.arange(2, device=x.device)
    first, second = x.index_put([at], y[2:]), y.index_put([at], x[2:])
    x.copy_(second)
    y.copy_(first * 2)
    return first


def same_value_twice(x, y):
    total = x + y
    x.copy_(total)
    y.copy_(total)
    return total


def read_after_a_gap(x, y):
    old = x * 1
    x.add_(1)
    y[1:3] = torch.atan(old)[:2] + x[:2]
    return old


@pytest.mark.filterwarnings("ignore:opfuse leaves")
@pytest.mark.parametrize("function", [swap, crossed, same_value_twice, read_after_a_gap])
def test_entangled_updates(compiler, function):
    given = [torch.randn(4).to(compiler.device) for _ in range(2)]
    copies = [each.clone() for each in given]
    result = compiler(function, strict=False)(*given)
    torch.testing.assert_close((result, given), (function(*copies), copies))
    assert compiler.calls and result.data_ptr() not in [each.data_ptr() for each in given]


def test_views_among_the_results_alias_their_bases(compiler):
    x = torch.zeros(2, 3, device=compiler.device)
    row, y, turned, copy = compiler(lambda x: (x[1], y := x + 1, y.T, x.clone()))(x)
    row += 5
    turned += 1
    assert (x.sum().item(), y.sum().item(), copy.sum().item()) == (15, 12, 0)


def test_sizes_are_symbolic(compiler):
    def function(x, n):
        return (
            (x.flatten()[1:n] * n + x.shape[0] // 2).softmax(0),
            torch.full((n % 4, len(x)), n, device=x.device),
            n + 1,
        )

    compiled = compiler(function, dynamic=True)
    for rows, n in ((4, 7), (6, 11), (9, 6)):
        x = torch.randn(rows, 3).to(compiler.device)
        torch.testing.assert_close(compiled(x, n), function(x, n))
    assert len(compiler.programs) == 1


def test_a_float_argument_may_change(compiler):
    compiled, x = (
        compiler(lambda x, factor: (x * factor).exp() + 1, dynamic=True),
        torch.ones(3, device=compiler.device),
    )
    for factor in (0.5, 1.5, -2.0):
        torch.testing.assert_close(compiled(x, factor), (x * factor).exp() + 1)


def lacking(x):
    return torch.atan(torch.atan(x @ x) + 1) * torch.atan(x)


def test_an_op_that_opfuse_lacks_stays_in_torch_with_one_warning(compiler):
    x = torch.randn(4, 4).to(compiler.device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(compiler(lacking, strict=False)(x), lacking(x))
    assert _warnings_of_opfuse(caught) == [("opfuse leaves aten.atan.default in torch", __file__, _line_of(lacking))]
    assert len(compiler.calls) == 3


def _warnings_of_opfuse(caught):
    return [(str(each.message), each.filename, each.lineno) for each in caught if "opfuse" in str(each.message)]


def _line_of(function):
    return function.__code__.co_firstlineno + 1


def attend_twice(x):
    once = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    return torch.nn.functional.scaled_dot_product_attention(once, x, x)


def test_a_slow_path_warns_once_and_does_not_raise_under_strict(compiler):
    if compiler.device == "cpu":
        pytest.skip("the CPU target has no tuned kernels")
    compiled = compiler(attend_twice, dynamic=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (5, 9):
            x = torch.randn(2, 3, length, 16, dtype=torch.float64, device="cuda")
            torch.testing.assert_close(compiled(x), attend_twice(x))
    message = "opfuse is slow here: attention in f64 has no tensor-core kernel"
    assert _warnings_of_opfuse(caught) == [(message, __file__, _line_of(attend_twice))]


def test_strict_names_the_op_and_its_line(compiler):
    line = _line_of(lacking)
    with pytest.raises(opfuse.OpfuseError, match=rf"test_torch_backend.py:{line}:1: error: .*aten\.atan"):
        compiler(lacking)(torch.ones(4, 4, device=compiler.device))


@pytest.mark.filterwarnings("ignore:opfuse leaves")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.abs().to(torch.uint16).float() * 2,
        lambda x: torch.fft.fft(x + 1).real * 2,
        lambda x: (x + 1).diagonal() * 2,
        lambda x: (x + 1).view(torch.int32) // 2**20,
        lambda x: (x + 1)[x > 0] * 2,
        lambda x: (x + 1).cpu().exp().to(x.device) * 2,
        lambda x: torch.nn.functional.conv1d(x + 1, x[:, :, None]).relu(),
        lambda x: torch.native_layer_norm(x * 2, [4], None, None, 1e-5)[2] + 1,
    ],
)
def test_work_on_either_side_of_what_stays_in_torch(compiler, function):
    x = (torch.randn(4, 4) * 8).round().to(compiler.device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiler(function, strict=False)(x), function(x))
    assert compiler.calls


@pytest.mark.filterwarnings("ignore:opfuse leaves")
@pytest.mark.parametrize("mode", ["neither", "gradients", "autocast"])
def test_an_op_that_stays_in_torch_runs_outside_the_callers_modes(compiler, mode):
    def function(x, weight, count):
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            count.add_(1)
            return torch.conv2d(x + 1, weight)

    x, count = torch.randn(1, 4, 6, 6, device=compiler.device), torch.zeros(2, device=compiler.device)
    weight = torch.nn.Parameter(torch.randn(4, 4, 3, 3, device=compiler.device))
    with torch.set_grad_enabled(mode == "gradients"), torch.autocast(x.device.type, enabled=mode == "autocast"):
        result = compiler(function, strict=False)(x, weight, count)
    assert result.dtype is torch.float32 and not result.requires_grad
    assert count.tolist() == [1, 1] and count._version > 0


def test_a_graph_that_needs_gradients_stays_in_torch(compiler):
    x = torch.ones(3, device=compiler.device, requires_grad=True)
    with torch.enable_grad(), pytest.warns(UserWarning, match="opfuse leaves a graph that needs gradients in torch"):
        compiler(lambda x: (x * x).sum(), strict=False)(x).backward()
    assert x.grad.tolist() == [2, 2, 2] and not compiler.calls


def test_options(compiler):
    x, remarks = torch.tensor([-2.0], device=compiler.device), []
    rules = "rule flip { match out = abs(x) emit x }"
    assert compiler(lambda x: x.abs() + 1, rules=rules, remarks=remarks.append)(x).item() == -1
    assert any("flip" in remark for remark in remarks)
    with pytest.raises(opfuse.OpfuseError, match="no option 'strickt'; did you mean 'strict'"):
        compiler(lambda x: -x, strickt=True)(x)
    compiled = torch.compile(lambda x: x * 3, backend="opfuse", mode="reduce-overhead")
    assert [compiled(x).item() for _ in range(4)] == [-6] * 4


def test_tensors_on_another_gpu_run_there(compiler):
    if compiler.device == "cpu" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(64, 64, dtype=torch.float16, device="cuda:1")
    result = compiler(lambda x: x @ x + 1)(x)
    assert result.device == x.device and (result == 65).all() and torch.cuda.current_device() == 0


def run_on_ranks(compiler, example):
    ranks = 2 if compiler.device == "cpu" else min(torch.cuda.device_count(), 2)
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1 --standalone"
    command = [sys.executable, *launcher.split(), ROOT / "examples" / example]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.stdout.count("matches the unsharded") == ranks and "opfuse leaves" not in done.stderr, done.stderr
    return ranks, done.stderr


def test_two_ranks_match_the_unsharded_layer(compiler):
    ranks, log = run_on_ranks(compiler, "tensor_parallel.py")
    assert log.count("compiled for") == 3 * ranks


def test_two_ranks_match_the_unsharded_experts(compiler):
    run_on_ranks(compiler, "expert_parallel.py")
