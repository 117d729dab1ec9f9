"""The WebGPU back end, as the registry sees it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from opfuse.backends.base.backend import Backend, DeviceLimitError, EntryPoint, Executable
from opfuse.backends.base.plan import Plan
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout
from opfuse.backends.webgpu.driver.arrays import ARRAYS, WebGpuArray, on_device
from opfuse.backends.webgpu.driver.discovery import device_for, has_gpu
from opfuse.backends.webgpu.driver.executable import WebGpuExecutable
from opfuse.backends.webgpu.families import WEBGPU_KERNELS
from opfuse.backends.webgpu.limits import TARGETS, typical_adapter
from opfuse.backends.webgpu.linker import link
from opfuse.runtime.arrays import ArrayInfo
from opfuse.text.module import functions

MODULE_SEPARATOR = "// -----\n"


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
        return WebGpuExecutable(entry, device_for(entry.target))

    def keep(self, array: ArrayInfo, target: str) -> ArrayInfo:
        return ARRAYS.describe(on_device(array, device_for(target)))

    def plan(self, entry: EntryPoint, arguments: Sequence[Layout | int]) -> Plan:
        return Planner(entry.function, WEBGPU_KERNELS, entry.donations).plan(arguments, typical_adapter(entry.target))

    def main_plans(self, module: ModuleOp, target: str) -> list[Plan]:
        return [_main_plan(Planner(function, WEBGPU_KERNELS), target) for function in functions(module)]

    def emit(self, module: ModuleOp, target: str, form: str, warn: Callable[[str], None]) -> bytes:
        variants = dict.fromkeys(each.variant for plan in self.main_plans(module, target) for each in plan.launches)
        return MODULE_SEPARATOR.join(f"// {each.name}\n{link(each)}" for each in variants).encode()

    def describe(self, array: Any) -> ArrayInfo | None:
        return ARRAYS.describe(array) if isinstance(array, WebGpuArray) else None
