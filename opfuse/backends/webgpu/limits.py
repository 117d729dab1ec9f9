"""What an adapter can do, and the errors for work that is beyond it."""

from dataclasses import dataclass

from opfuse.backends.base.backend import DeviceLimitError
from opfuse.backends.base.device_info import DeviceInfo

TARGETS = ("webgpu", "vulkan", "metal")
FEATURES = {"i64": "shader-int64", "f64": "shader-f64"}  # what each of these types needs


@dataclass(frozen=True)
class AdapterInfo(DeviceInfo):
    """The defaults are those that every WebGPU adapter has. WebGPU does not say how many multiprocessors one has."""

    target: str = "webgpu"
    bindings: int = 8  # storage buffers in one kernel
    binding_bytes: int = 128 << 20
    shared_bytes: int = 16 << 10  # of workgroup memory
    threads: int = 256
    types: frozenset[str] = frozenset()  # of those in FEATURES
    loop_turns: int | None = None  # the most iterations that the driver gives a thread, over all of its loops

    def check_types(self, needed: frozenset[str]) -> None:
        for name in sorted(needed - self.types):
            raise DeviceLimitError(f"this needs {name}, and the adapter lacks the feature {FEATURES[name]}")

    def check_turns(self, turns: int) -> None:
        if self.loop_turns is not None and turns > self.loop_turns:
            raise DeviceLimitError(f"this is too long for a driver that ends loops after {self.loop_turns:,} turns")


def check_limit(subject: str, needed: int, name: str, limit: int) -> None:
    """Raises an error unless `needed` is within a limit. `subject` has a place for that number."""
    if needed > limit:
        raise DeviceLimitError(f"{subject.format(f'{needed:,}')}, and the adapter's {name} is {limit:,}")


def typical_adapter(target: str) -> AdapterInfo:
    """Returns the adapter to plan for where none is involved: the default limits, but any type and large tensors."""
    return AdapterInfo(target, binding_bytes=1 << 32, types=frozenset(FEATURES))
