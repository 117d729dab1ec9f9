"""Fixtures that run a test on every target: always on cpu, and on the GPU ones where there is a card for them."""

import os
import re

import numpy as np
import pytest

import opfuse
from opfuse.backends.cuda.driver import arrays
from opfuse.backends.cuda.driver.discovery import current_gpu, has_gpu, load_cupy
from opfuse.backends.webgpu.driver.arrays import WebGpuArray, to_webgpu
from opfuse.backends.webgpu.driver.device import Device
from opfuse.backends.webgpu.driver.discovery import device_for
from opfuse.backends.webgpu.driver.memory import STORAGE, Pool
from tests import wgsl
from tests.programs import as_tuple, assert_matches_reference, trace

CHOSEN_ADAPTER = os.environ.get("OPFUSE_WEBGPU_ADAPTER", "")


def skip_without_webgpu(reason):
    """CI sets OPFUSE_TEST_WEBGPU, since it is there that generated kernels really run."""
    if os.environ.get("OPFUSE_TEST_WEBGPU"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def hidden_adapters():
    """Keeps "auto" from WebGPU, which is slow to look for, in all tests but those that call `use_webgpu`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFUSE_WEBGPU_ADAPTER", "none")
        yield


def use_webgpu(monkeypatch):
    monkeypatch.setenv("OPFUSE_WEBGPU_ADAPTER", CHOSEN_ADAPTER)
    try:
        device_for("webgpu")
    except opfuse.OpfuseError as error:
        skip_without_webgpu(error.message)


def skip_unless_available(target):
    if target != "cpu" and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if target == "sm_90a" and current_gpu().capability != 90:
        pytest.skip("needs a Hopper GPU")


class Runner:
    def __init__(self, target):
        self.target = target

    def place(self, array):
        """The array on the target, with its strides and its misalignment."""
        if self.target == "cpu" or not isinstance(array, np.ndarray):
            return array
        cupy = load_cupy()
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        memory = cupy.asarray(np.frombuffer(owner.tobytes("A") + b"\0", np.uint8))
        offset = array.ctypes.data - owner.ctypes.data if array.size else 0
        return cupy.ndarray(array.shape, array.dtype, memory.data + offset, array.strides)

    def fetch(self, array):
        return array if self.target == "cpu" or isinstance(array, int) else arrays.cupy_framework().to_host(array)

    def compile(self, text, **options):
        return opfuse.compile(text, target=self.target, **options)

    def call(self, program, *arguments):
        return [self.fetch(each) for each in as_tuple(program(*map(self.place, arguments)))]

    def check_text(self, text, *arguments, **options):
        """Runs the program, holds it to the reference, and returns its results."""
        before = [np.copy(each) for each in arguments]  # a donated one changes
        results = self.call(self.compile(text, **options), *arguments)
        assert_matches_reference(text, before, results, options.get("tf32", False))
        return results[0] if len(results) == 1 else results

    def check(self, body, *arguments, types=None, **options):
        return self.check_text(trace(body, *(types or arguments)), *arguments, **options)


class WebGpuRunner(Runner):
    def __init__(self, monkeypatch):
        self.target, self._monkeypatch, self._limits = "webgpu", monkeypatch, os.environ["OPFUSE_WEBGPU_LIMITS"]

    def compile(self, text, **options):
        """The default limits have no 64-bit types, so a program with such a tensor gets the adapter's."""
        wanted = set(re.findall(r"[<x]([if]64)>", str(text)))
        self._monkeypatch.setenv("OPFUSE_WEBGPU_LIMITS", "adapter" if wanted else self._limits)
        for name in wanted - device_for("webgpu").info.types:
            pytest.skip(f"needs an adapter with {name}")
        return super().compile(text, **options)

    def place(self, array):
        return to_webgpu(array) if isinstance(array, np.ndarray) else array

    def fetch(self, array):
        return array.numpy() if isinstance(array, WebGpuArray) else array


@pytest.fixture(scope="session")
def wgsl_variants():
    """Collects every WebGPU kernel that the tests build, and at the end hands them to the other validators."""
    yield (built := [])
    if wgsl.has_validators():
        wgsl.assert_valid(built)


def _webgpu_runner(name, monkeypatch, built):
    monkeypatch.setenv("OPFUSE_WEBGPU_LIMITS", "default" if name == "webgpu_default" else "adapter")
    use_webgpu(monkeypatch)
    take, dispatch = Pool.take, Device.dispatch

    def poisoned(pool, size, usage=STORAGE):
        allocation = take(pool, size, usage)
        if usage == STORAGE:
            pool._device.queue.write_buffer(allocation.buffer.handle, 0, b"\xff" * allocation.buffer.size)
        return allocation

    def recorded(device, config):
        made = dispatch(device, config)
        built.append(config.variant)
        return made

    monkeypatch.setattr(Pool, "take", poisoned)
    monkeypatch.setattr(Device, "dispatch", recorded)
    return WebGpuRunner(monkeypatch)


def _runner(target, monkeypatch):
    skip_unless_available(target)
    if target != "cpu":
        framework = arrays.cupy_framework()
        allocate = framework.empty

        def poisoned(shape, of, device):  # all ones: NaN, or -1
            array, address = allocate(shape, of, device)
            array.data.memset_async(0xFF, array.nbytes)
            return array, address

        monkeypatch.setattr(framework, "empty", poisoned)
    return Runner(target)


@pytest.fixture(params=["cpu", "sm_80", "sm_90a", "webgpu", "webgpu_default"])
def run(request, monkeypatch):
    if request.param.startswith("webgpu"):
        return _webgpu_runner(request.param, monkeypatch, request.getfixturevalue("wgsl_variants"))
    return _runner(request.param, monkeypatch)


@pytest.fixture(params=["sm_80", "sm_90a"])
def gpu(request, monkeypatch):
    return _runner(request.param, monkeypatch)


@pytest.fixture
def webgpu(monkeypatch, wgsl_variants):
    """WebGPU at the limits that every adapter has."""
    return _webgpu_runner("webgpu_default", monkeypatch, wgsl_variants)


@pytest.fixture
def hopper(monkeypatch):
    return _runner("sm_90a", monkeypatch)
