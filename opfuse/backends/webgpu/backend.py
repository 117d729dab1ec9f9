"""The WebGPU back end, as the registry sees it. Its kernels are imported on first use, to save start-up time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from opfuse.backends.base.backend import Backend, DeviceLimitError, EntryPoint, Executable
from opfuse.backends.base.plan import Plan
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout
from opfuse.backends.webgpu.driver.arrays import ARRAYS, WebGpuArray, on_device
from opfuse.backends.webgpu.driver.discovery import device_for, has_gpu
from opfuse.backends.webgpu.limits import TARGETS, typical_adapter
from opfuse.runtime.arrays import ArrayInfo
from opfuse.text.module import functions

MODULE_SEPARATOR = "// -----\n"


def _planner(function: func.FuncOp, donations: Mapping[int, int]) -> Planner:
    from opfuse.backends.webgpu.families import WEBGPU_KERNELS

    return Planner(function, WEBGPU_KERNELS, donations)


def _main_plan(planner: Planner, target: str) -> Plan:
    """Returns the plan for the largest sizes that fit, since several `?` in one tensor soon pass 2^31 elements."""
    for size in (4096, 256):
        with suppress(DeviceLimitError):
            return planner.main_plan(typical_adapter(target), size)
    return planner.main_plan(typical_adapter(target), 16)


class WebGpuBackend(Backend):
    name, targets = "WebGPU", TARGETS
    lowering, emit_forms = "lower-to-webgpu", ("wgsl",)

    def best_target(self, required: bool) -> str | None:
        if not required and not has_gpu():
            return None
        device_for("webgpu")
        return "webgpu"

    def load(self, entry: EntryPoint) -> Executable:
        from opfuse.backends.webgpu.driver.executable import WebGpuExecutable

        return WebGpuExecutable(entry, device_for(entry.target))

    def keep(self, array: ArrayInfo, target: str) -> ArrayInfo:
        return ARRAYS.describe(on_device(array, device_for(target)))

    def plan(self, entry: EntryPoint, arguments: Sequence[Layout | int]) -> Plan:
        return _planner(entry.function, entry.donations).plan(arguments, typical_adapter(entry.target))

    def main_plans(self, module: ModuleOp, target: str) -> list[Plan]:
        return [_main_plan(_planner(function, {}), target) for function in functions(module)]

    def emit(self, module: ModuleOp, target: str, form: str, warn: Callable[[str], None]) -> bytes:
        from opfuse.backends.webgpu.linker import link

        variants = dict.fromkeys(each.variant for plan in self.main_plans(module, target) for each in plan.launches)
        return MODULE_SEPARATOR.join(f"// {each.name}\n{link(each)}" for each in variants).encode()

    def describe(self, array: Any) -> ArrayInfo | None:
        return ARRAYS.describe(array) if isinstance(array, WebGpuArray) else None
