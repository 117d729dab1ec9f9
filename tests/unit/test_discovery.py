"""What is missing from a machine gets one clear line."""

import sys
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import opfuse
from opfuse.backends import registry
from opfuse.backends.cuda.driver import discovery
from opfuse.cli import opt
from tests.programs import ROOT, trace

TEXT = trace(lambda ops, x: ops.matmul(x, x), "8x8xf16")


def complaint(target):
    with pytest.raises(opfuse.OpfuseError) as caught:
        opfuse.compile(TEXT, target=target)
    (line,) = str(caught.value).splitlines()
    return line


@pytest.fixture
def machine(monkeypatch):
    """Stands in for CuPy's runtime. A status is the error that it raises."""

    class CudaError(Exception):
        @property
        def status(self):
            return self.args[0]

    def set_up(status=0, driver=13000, capability=90, nvrtc=(75, 80, 89, 90), init=0):
        def count_devices():
            if status:
                raise CudaError(status)

        runtime = SimpleNamespace(
            CUDARuntimeError=CudaError, getDeviceCount=count_devices, getDevice=int, driverGetVersion=lambda: driver
        )
        compiler = Mock(getSupportedArchs=lambda: nvrtc)
        compiler.getVersion.side_effect = (lambda: (12, 4)) if nvrtc else RuntimeError
        cuda = SimpleNamespace(runtime=runtime, nvrtc=compiler)
        monkeypatch.setattr(discovery, "load_cupy", lambda: SimpleNamespace(cuda=cuda))
        monkeypatch.setattr(discovery, "driver_library", lambda: SimpleNamespace(cuInit=lambda _: init))
        monkeypatch.setattr(discovery, "load_driver", lambda: None)
        monkeypatch.setattr(discovery, "current_device", lambda: None)
        monkeypatch.setattr(discovery, "gpu", lambda index: discovery.Gpu(index, "The card", capability, 40))

    registry._warn_once.cache_clear()
    return set_up


@pytest.mark.filterwarnings("ignore:opfuse runs on")
@pytest.mark.parametrize(
    "state, target, message",
    [
        ({"status": 35, "driver": 0}, "cuda", "no NVIDIA driver is installed"),
        ({"status": 35, "driver": 12040}, "cuda", "the driver is for CUDA 12, too old for this CuPy; install"),
        ({"status": 100}, "sm_80", "the driver sees no device"),
        ({"capability": 75}, "cuda", "The card is sm_75, and opfuse needs sm_80 or later"),
        ({"capability": 89}, "sm_90a", "needs a Hopper GPU, and The card is not one; use sm_80"),
    ],
)
def test_drivers_and_cards(machine, state, target, message):
    machine(**state)
    assert message in complaint(target)
    assert target == "sm_90a" or opfuse.compile(TEXT).target == "cpu"


@pytest.mark.parametrize(
    "state, reason",
    [
        ({"capability": 75}, "The card is sm_75, and opfuse needs sm_80 or later"),
        ({"status": 35, "driver": 12040}, "the driver is for CUDA 12, too old"),
        ({"status": 803, "init": 803}, "803"),
        ({"nvrtc": ()}, "CUDA targets need NVRTC"),
        ({"capability": 120}, "NVRTC 12.4 is older than this GPU, sm_120"),
    ],
)
def test_auto_says_once_why_it_passes_over_a_gpu(machine, state, reason):
    machine(**state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [opfuse.compile(TEXT).target for _ in range(2)] == ["cpu", "cpu"]
    (warning,) = caught
    assert reason in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("module, reason", [("cupy", "need CuPy"), ("cuda.bindings", "need cuda-bindings")])
def test_auto_names_a_missing_package(monkeypatch, module, reason):
    monkeypatch.setitem(sys.modules, "cupy", Mock())
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(discovery, "driver_library", lambda: SimpleNamespace(cuInit=int))
    for name in ("load_cupy", "load_driver"):
        monkeypatch.setattr(discovery, name, getattr(discovery, name).__wrapped__)
    registry._warn_once.cache_clear()
    with pytest.warns(UserWarning, match=reason):
        assert opfuse.compile(TEXT).target == "cpu"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("init", [34, 100], ids=["stub driver", "no device"])
def test_auto_is_silent_where_there_is_no_gpu(machine, init):
    machine(status=init, init=init)
    assert opfuse.compile(TEXT).target == "cpu"


@pytest.mark.filterwarnings("ignore:opfuse runs on")
def test_without_cupy_a_gpu_target_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    discovery.load_cupy.cache_clear()
    assert 'pip install ".[cuda13]"' in complaint("cuda") and opfuse.compile(TEXT).target == "cpu"
    assert opt.main([str(ROOT / "examples/residual.mlir"), "--to-cuda", "--emit", "ptx"]) == 1
    assert capsys.readouterr().err.startswith("error: CUDA targets need CuPy; install")


@pytest.mark.parametrize("name, call", [("torch", opfuse.from_torch), ("jax", opfuse.from_jax)])
def test_a_front_end_without_its_framework(monkeypatch, name, call):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(opfuse.OpfuseError, match=f"needs {name}: pip install"):
        call(abs)
