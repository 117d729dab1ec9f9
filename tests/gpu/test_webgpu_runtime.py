"""What is particular to calls on WebGPU: its arrays, its limits, and the choice of it by "auto"."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opfuse
from opfuse.backends import registry
from opfuse.backends.webgpu.driver import device
from opfuse.backends.webgpu.driver.arrays import WebGpuArray
from opfuse.backends.webgpu.driver.discovery import device_for
from opfuse.cli import run as run_command
from opfuse.dialects.opf import elementwise
from tests.programs import ROOT, random, trace

NEG = trace(lambda ops, x: ops.neg(x), "?x?xf32")
# It adds up 2^26 products, whose 256 MiB exceed a default binding, so that the arguments can be small.
LARGE = trace(lambda ops, x, y: ops.reduce(ops.matmul(x, y), kind="sum", axes=[1]), "?x1xf32", "1x?xf32")


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


@pytest.fixture
def auto(webgpu, monkeypatch):
    """Makes "auto" pick WebGPU, as it does on a machine with such a GPU and no CUDA."""
    monkeypatch.setattr(registry.backend_for("cuda"), "best_target", lambda required: None)
    monkeypatch.setenv("OPFUSE_WEBGPU_ADAPTER", device_for("webgpu").handle.adapter.info["device"])
    registry._warn_once.cache_clear()


def test_a_decode_loop_uploads_its_weights_once_and_submits_once_a_call(webgpu, monkeypatch):
    def body(ops, cache, w, x, slot):
        return ops.put(cache, slot, ops.cumsum(ops.matmul(x, w), axis=1), axis=0)

    w, rows = random("8x8xf32"), random("3x1x8xf32")
    program = webgpu.compile(trace(body, "3x8xf32", w, rows[0], "1xi32", donate=[0]))
    cache, placed = opfuse.to_webgpu(np.zeros((3, 8), np.float32)), opfuse.to_webgpu(w)
    submits = count_calls(monkeypatch, device_for("webgpu").handle.queue, "submit")
    writes = count_calls(monkeypatch, device_for("webgpu"), "write")
    for slot, x in enumerate(rows):
        assert program(cache, placed, x, np.array([slot], np.int32)) is cache
    assert len(submits) == 3 and [len(data) for _, data in writes] == [32, 4] * 3
    np.testing.assert_allclose(np.asarray(cache), (rows[:, 0] @ w).cumsum(1), atol=1e-5)


def test_host_arrays_take_one_submit_and_come_back_as_they_went(webgpu, monkeypatch):
    x, program = random("5x7xf32"), webgpu.compile(NEG)
    submits = count_calls(monkeypatch, device_for("webgpu").handle.queue, "submit")
    views = [x, x.T, x[::-1, ::-2], x[:, 3:], np.broadcast_to(x[0], (3, 7)), x.astype(">f4"), x[:0]]
    for view in views:
        result = program(view)
        assert type(result) is np.ndarray and result.flags.writeable and np.array_equal(result, -view)
    assert len(submits) == len(views)


def test_a_donated_host_view_is_updated_and_its_gaps_are_not(webgpu):
    whole = np.arange(12, dtype=np.int16).reshape(3, 4)
    webgpu.compile(trace(lambda ops, x: ops.neg(x), "3x2xi16", donate=[0]))(whole[::-1, 1:3])
    assert whole.tolist() == [[0, -1, -2, 3], [4, -5, -6, 7], [8, -9, -10, 11]]


def test_a_donated_array_may_not_be_given_twice(webgpu):
    x = opfuse.to_webgpu(random("4xf32"))
    with pytest.raises(opfuse.OpfuseError, match="must share no memory"):
        webgpu.compile(trace(lambda ops, x, y: ops.add(x, y), "4xf32", "4xf32", donate=[0]))(x, x)


def test_a_result_outlives_later_calls_and_threads_share_a_program(webgpu):
    program, inputs = webgpu.compile(NEG), [random("3x4xf32", seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: program(opfuse.to_webgpu(x)), inputs))
    assert all(np.array_equal(result.numpy(), -x) for result, x in zip(results, inputs, strict=True))


def test_more_tensors_than_bindings(webgpu):
    def body(ops, *parts):
        return ops.cumsum(ops.concat(*parts, axis=0), axis=0)

    webgpu.check(body, *(random(f"{length}xi8") for length in range(1, 14)))


def test_more_results_than_bindings(webgpu):
    def body(ops, x):
        chain = [ops.neg(x)]
        for _ in range(10):
            chain.append(ops.add(chain[-1], x))
        return chain

    webgpu.check(body, random("3x7xbf16"))


def test_a_grid_is_folded(webgpu, monkeypatch):
    monkeypatch.setattr(device, "_GRID_SIDE", 4)
    webgpu.check(lambda ops, x: ops.neg(x), random("11000xf32"))


@pytest.mark.parametrize("element, feature", [("f64", "shader-f64"), ("i64", "shader-int64")])
def test_a_type_that_the_adapter_lacks_is_an_error_with_a_place(webgpu, element, feature):
    with pytest.raises(opfuse.OpfuseError, match=f"3:5: error: this needs {element}, .* {feature}"):
        opfuse.compile(trace(lambda ops, x: ops.neg(x), f"4x{element}"), target="webgpu")


def test_a_tensor_past_a_limit_is_an_error_that_names_it(webgpu):
    x, program = np.ones((1 << 13, 1), np.float32), webgpu.compile(LARGE)
    with pytest.raises(opfuse.OpfuseError, match=r"3:5: error: .* max-storage-buffer-binding-size is 134,217,728"):
        program(x, x.T)
    assert program(x[:3], x[:2].T).tolist() == [2, 2, 2]


def test_auto_falls_back_with_one_warning_and_keeps_the_callers_kind(auto):
    x = np.ones((6000, 1), np.float32)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        program = opfuse.compile(LARGE)
        assert program.target == "webgpu" and program(x[:3], x[:2].T).tolist() == [2, 2, 2] and not warned
        results = [program(opfuse.to_webgpu(x), x.T), program(x[1:], x.T)]
    assert [str(each.message).partition(":")[0] for each in warned] == [
        "opfuse runs on the cpu target, and not on WebGPU"
    ]
    assert [type(each) for each in results] == [WebGpuArray, np.ndarray]
    assert all((np.asarray(each) == 6000).all() for each in results)


def test_auto_runs_a_type_that_the_adapter_lacks_on_the_cpu(auto):
    with pytest.warns(UserWarning, match="shader-f64"):
        program = opfuse.compile(trace(lambda ops, x: ops.neg(x), "2xf64", donate=[0]))
    x = opfuse.to_webgpu(np.array([1.0, 2.0]))
    assert program.target == "cpu" and program(x) is x and x.numpy().tolist() == [-1, -2]


def test_the_adapter_is_chosen_by_target_and_by_name(webgpu, monkeypatch):
    own = device_for("webgpu").handle.adapter.info["backend_type"].lower()
    for target in {"vulkan", "metal"} - {own}:
        with pytest.raises(opfuse.OpfuseError, match=f"found no {target.title()} adapter; this machine has"):
            opfuse.compile(NEG, target=target)
    for target in {"vulkan", "metal"} & {own}:
        assert opfuse.compile(NEG, target=target)([[1.0]]).tolist() == [[-1]]
    monkeypatch.setenv("OPFUSE_WEBGPU_ADAPTER", "no such card")
    with pytest.raises(opfuse.OpfuseError, match="that matches OPFUSE_WEBGPU_ADAPTER=no such card"):
        opfuse.compile(NEG, target="webgpu")


@pytest.mark.parametrize(
    "wgsl, message",
    [("{0} * {0} + {type}(1)", None), (None, "has no `wgsl` expression"), ("nonsense({0})", "does not compile")],
)
def test_an_added_op_runs_by_its_wgsl(webgpu, monkeypatch, wgsl, message):
    monkeypatch.setitem(elementwise.TABLE_OPS, "my.op", None)
    del elementwise.TABLE_OPS["my.op"]
    opfuse.extend.add_elementwise("my.op", arity=1, numpy=lambda x: x * x + 1, cuda="{0}", wgsl=wgsl)
    text, x = trace(lambda ops, x: getattr(ops, "my.op")(x), "5xf16"), random("5xf16")
    if message is None:
        webgpu.check_text(text, x)
    else:
        with pytest.raises(opfuse.OpfuseError, match=f"3:5: error: .*{message}"):
            webgpu.check_text(text, x)


def test_the_command_checks_and_times_each_kernel(webgpu, capsys):
    path = ROOT / "tests/cases/core/cumsum_rows.mlir"
    assert run_command.main([str(path), "--target", "webgpu", "--check", "--bench", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [each["kernel"] for each in report["kernels"]] == ["scan_cumsum"]
    assert report["kernels"][0]["microseconds"] > 0 and min(report["peak"].values()) > 0


def test_torch_compiles_cpu_tensors_for_it(webgpu, monkeypatch):
    torch = pytest.importorskip("torch")
    from opfuse.frontends.torch.backend import backend

    model, x = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.LayerNorm(6)), torch.randn(3, 8)
    submits = count_calls(monkeypatch, device_for("webgpu").handle.queue, "submit")
    with torch.no_grad():
        compiled = torch.compile(model, backend=backend, options={"target": "webgpu", "strict": True})
        torch.testing.assert_close(compiled(x), model(x))
    assert len(submits) == 1


def test_products_of_coordinates_need_i64_only_at_large_sizes(webgpu):
    def last_square(count):
        def body(ops, x):
            at = ops.iota(axis=0, type=f"{count}xi64")
            return ops.add(ops.cast(ops.mul(at, at), to="f32"), x)

        x = np.zeros(count, np.float32)
        return opfuse.compile(trace(body, x), target="webgpu")(x)[-1]

    assert last_square(30000) == np.float32(29999**2)
    with pytest.raises(opfuse.OpfuseError, match="needs i64"):
        last_square(70000)
