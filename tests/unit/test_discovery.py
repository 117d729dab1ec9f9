"""What is missing from a machine gets one clear line."""

import sys
from types import SimpleNamespace

import pytest

import opfuse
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

    def set_up(status=0, driver=13000, capability=90):
        def count_devices():
            if status:
                raise CudaError(status)

        runtime = SimpleNamespace(
            CUDARuntimeError=CudaError, getDeviceCount=count_devices, getDevice=int, driverGetVersion=lambda: driver
        )
        monkeypatch.setattr(discovery, "load_cupy", lambda: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
        monkeypatch.setattr(discovery, "load_driver", lambda: None)
        monkeypatch.setattr(discovery, "gpu", lambda index: discovery.Gpu(index, "The card", capability, 40))

    return set_up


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
