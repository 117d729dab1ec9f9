"""The CUDA back end, as the registry sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from opfuse.backends.base.backend import Backend, EntryPoint, Executable
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout
from opfuse.backends.cuda.assemble import assemble
from opfuse.backends.cuda.driver.arrays import cupy_framework, describe_cuda_array
from opfuse.backends.cuda.driver.discovery import current_gpu, is_gpu_present, usable_gpu
from opfuse.backends.cuda.driver.executable import CudaExecutable
from opfuse.backends.cuda.driver.nvrtc import compile_source, import_variants
from opfuse.backends.cuda.driver.placement import copied_to, is_on_gpu
from opfuse.backends.cuda.families import CUDA_KERNELS, TARGETS
from opfuse.runtime.arrays import ArrayInfo
from opfuse.text.module import functions

# torch's and CuPy's exceptions are matched by name, so that neither library need be imported.
_FAILURES = {"OutOfMemoryError": "the GPU is out of memory"}
_FAILURES |= dict.fromkeys(["CUDARuntimeError", "CUDADriverError", "AcceleratorError"], "CUDA failed")


class CudaBackend(Backend):
    name, targets, alias = "CUDA", TARGETS, "cuda"
    lowering, emit_forms = "lower-to-cuda", ("cuda", "ptx", "cubin")

    def best_target(self, required: bool) -> str | None:
        if required:
            return current_gpu().best_target
        return usable_gpu().best_target if is_gpu_present() else None

    def load(self, entry: EntryPoint) -> Executable:
        return CudaExecutable(entry)

    def add_binaries(self, binaries: Mapping[str, bytes]) -> None:
        import_variants(binaries)

    def keep(self, array: ArrayInfo, target: str) -> ArrayInfo:
        return array if is_on_gpu(array) else copied_to(array, cupy_framework(), current_gpu().index)

    def plan(self, entry: EntryPoint, arguments: Sequence[Layout | int]) -> Plan:
        device = DeviceInfo(entry.target, tf32=entry.options.tf32)
        return Planner(entry.function, CUDA_KERNELS, entry.donations).plan(arguments, device)

    def main_plans(self, module: ModuleOp, target: str) -> list[Plan]:
        return [Planner(function, CUDA_KERNELS).main_plan(DeviceInfo(target)) for function in functions(module)]

    def emit(self, module: ModuleOp, target: str, form: str, warn: Callable[[str], None]) -> bytes:
        source = assemble(each.variant for plan in self.main_plans(module, target) for each in plan.launches)
        if form == "cuda":
            return source.encode()
        binary = compile_source(source, target, form)
        for line in binary.slowdowns():
            warn(line)
        return binary.contents

    def describe(self, array: Any) -> ArrayInfo | None:
        return describe_cuda_array(array)

    def explain(self, error: Exception) -> str | None:
        return next((_FAILURES[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in _FAILURES), None)
