"""Finds CuPy, the driver and the GPU, and says what is missing when it cannot."""

import ctypes
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from opfuse.support.errors import OpfuseError

INSTALL_HINT = 'install opfuse with its extra: pip install ".[cuda13]", or ".[cuda12]" for an older driver'
_STUB_DRIVER, _OLD_DRIVER, _NO_DEVICE = 34, 35, 100  # cudaErrorStubLibrary, InsufficientDriver and NoDevice
_ATTRIBUTES = (
    "COMPUTE_CAPABILITY_MAJOR",
    "COMPUTE_CAPABILITY_MINOR",
    "MULTIPROCESSOR_COUNT",
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO",
)


@cache
def load_cupy() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # CuPy warns when it finds no toolkit, which we do not need
            import cupy
    except ImportError:
        raise OpfuseError(f"CUDA targets need CuPy; {INSTALL_HINT}") from None
    return cupy


@cache
def load_driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise OpfuseError(f"CUDA targets need cuda-bindings; {INSTALL_HINT}") from None
    return driver


def load_nvrtc(capability: int | None = None) -> Any:
    """Returns CuPy's binding of NVRTC, after checking that it loads, and that it knows a capability such as 90."""
    nvrtc = load_cupy().cuda.nvrtc
    try:
        major, minor = nvrtc.getVersion()
    except (RuntimeError, OSError, ImportError):
        raise OpfuseError(f"CUDA targets need NVRTC; {INSTALL_HINT}") from None
    if capability is not None and capability not in nvrtc.getSupportedArchs():
        raise OpfuseError(f"NVRTC {major}.{minor} is older than this GPU, sm_{capability}; {INSTALL_HINT}")
    return nvrtc


@cache
def nvrtc_version() -> tuple[int, ...]:
    """Returns NVRTC's version, without importing CuPy if cuda-bindings can find the library."""
    with suppress(ImportError, RuntimeError, OSError):
        from cuda.bindings import nvrtc

        return tuple(nvrtc.nvrtcVersion()[1:])
    return tuple(load_nvrtc().getVersion())


@cache
def driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def driver_major_version() -> int:
    """Returns the latest major version of CUDA that the driver runs, or 0 if there is no driver."""
    try:
        return int(load_driver().cuDriverGetVersion()[1] or 0) // 1000
    except (OpfuseError, RuntimeError):
        return 0


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: int  # such as 90
    multiprocessors: int
    shared_bytes: int = 227 << 10  # the most for one block
    f32_over_f64: int = 2  # the ratio of their speeds on the ordinary cores

    @property
    def best_target(self) -> str:
        return "sm_90a" if self.capability == 90 else "sm_80"

    def architecture_for(self, target: str) -> str:
        """Returns NVRTC's architecture. The sm_80 kernels are built for the card itself, so any later one runs them."""
        if self.capability < 80:
            raise OpfuseError(f"{self.name} is sm_{self.capability}, and opfuse needs sm_80 or later")
        if target == "sm_90a" and self.capability != 90:
            raise OpfuseError(f"the target sm_90a needs a Hopper GPU, and {self.name} is not one; use sm_80")
        return target if target == "sm_90a" else f"sm_{self.capability}"


def is_gpu_present() -> bool:
    """Returns whether there is a driver that may have a GPU. It needs no Python package."""
    try:
        return driver_library().cuInit(0) not in (_STUB_DRIVER, _NO_DEVICE)
    except OSError:
        return False


def usable_gpu() -> Gpu:
    """Returns the current GPU, or raises an error that says why kernels cannot be built for it."""
    found = current_gpu()
    found.architecture_for(found.best_target)
    load_nvrtc(found.capability)
    return found


def has_gpu() -> bool:
    try:
        return is_gpu_present() and bool(usable_gpu())
    except OpfuseError:
        return False


def current_device() -> int | None:
    """Returns the device of this thread's current context, or None if it has none."""
    with suppress(OpfuseError, RuntimeError):  # there is no driver
        status, device, *_ = load_driver().cuCtxGetDevice()
        return None if status else int(device)
    return None


def current_gpu() -> Gpu:
    """Returns this thread's current GPU, or raises an error that says why there is none."""
    if "cupy" not in sys.modules and (index := current_device()) is not None:
        return gpu(index)  # with torch's tensors and cached kernels, a process need never import CuPy, which is slow
    runtime = load_cupy().cuda.runtime
    load_driver()
    try:
        runtime.getDeviceCount()
        return gpu(runtime.getDevice())
    except runtime.CUDARuntimeError as error:
        if error.status == _OLD_DRIVER and (version := runtime.driverGetVersion()):
            raise OpfuseError(
                f"the driver is for CUDA {version // 1000}, too old for this CuPy; {INSTALL_HINT}"
            ) from None
        reason = {_OLD_DRIVER: "no NVIDIA driver is installed", _NO_DEVICE: "the driver sees no device"}
        raise OpfuseError(f"no GPU: {reason.get(error.status, error)}; the target cpu needs none") from None


@cache
def gpu(index: int) -> Gpu:
    """Describes a GPU. The driver must be initialised."""
    driver = load_driver()

    def ask(call: Any, question: Any) -> Any:
        status, answer = call(question, index)
        if status:
            raise OpfuseError(f"CUDA failed while asking about GPU {index}: {status.name}")
        return answer

    major, minor, *limits = (
        int(ask(driver.cuDeviceGetAttribute, getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")))
        for name in _ATTRIBUTES
    )
    return Gpu(index, ask(driver.cuDeviceGetName, 256).partition(b"\0")[0].decode(), 10 * major + minor, *limits)
