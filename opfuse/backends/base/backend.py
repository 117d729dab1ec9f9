"""What a back end provides. Subclass these protocols to inherit their defaults, and see `backends/registry.py`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from opfuse.backends.base.plan import Plan, Step
from opfuse.backends.base.views import Layout
from opfuse.runtime.arrays import NUMPY, Argument, ArrayInfo
from opfuse.runtime.signature import Signature
from opfuse.support.errors import OpfuseError


class DeviceLimitError(OpfuseError):
    """The device lacks a feature, or the work exceeds one of its limits. Nothing has run, so another target may try."""


@dataclass(frozen=True)
class Options:
    """The options of `compile` that a back end may heed."""

    tf32: bool = False
    autotune: bool = False
    graph: bool = False


@dataclass(frozen=True)
class EntryPoint:
    """A function after its back end's lowering, with all else that is needed to run it."""

    function: func.FuncOp
    target: str
    signature: Signature  # of the function as it was written
    donations: Mapping[int, int]  # from a result's position to the donated argument that must end up holding it
    options: Options
    report_slow_paths: Callable[[Plan], None]  # an executable calls it with each plan that it is about to run
    constants: Sequence[Argument] = ()  # the function's last arguments, from `Backend.keep`; a call leaves them out


class Executable(Protocol):
    """A function that is ready to run on a device."""

    device_name: str
    peak_sizes: tuple[int, int] = (4096, 1 << 26)  # the side of a product and the length of a map that load it fully

    def run(self, arguments: Sequence[Argument]) -> list[Any]:
        """Checks the arguments with `Signature.check`, runs the function, and returns its results.

        A result is an int, a NumPy array, or a device array of the first array's kind. The caller converts a NumPy
        array to that kind, or copies it into the donated argument that it replaces.
        """

    def run_cached(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Runs the caller's own arrays if `run` has seen their layouts, or else returns None. It is the fast path."""
        return None

    def assume_guarded(self, arguments: Collection[int]) -> None:
        """Takes the caller's word that these arguments keep their layouts for as long as they keep their addresses.

        Nor may any argument change from one library's array to another's.
        """
        return None

    def use_graphs_if_launch_bound(self) -> None:
        """May treat a repeated call of many short kernels as the option `graph` does."""
        return None

    def start_building(self) -> None:
        """May start to build, in the background, the kernels that the first call is likely to need."""
        return None

    def binaries(self) -> dict[str, bytes]:
        """Returns the device code for all contiguous, aligned arguments, for `Backend.add_binaries`, by file name."""
        return {}

    def time_steps(self, arguments: Sequence[Argument]) -> list[tuple[Step, float]]:
        """Returns each step of the call's plan with its time in seconds, for `--bench`."""
        raise OpfuseError(f"kernels cannot be timed on {self.device_name}")


class Backend(Protocol):
    """Runs programs on one kind of device. Only `best_target` and `load` may need that device."""

    name: str  # for messages
    targets: tuple[str, ...]
    alias: str | None = None  # a name that `compile` takes for `best_target`
    lowering: str = ""  # a pipeline from the kernel level to the launch level, as text, since passes are a higher layer
    emit_forms: tuple[str, ...] = ()

    def best_target(self, required: bool) -> str | None:
        """Returns the target for this machine's device, or raises an error that says why it is unusable.

        Unless a device is `required`, it returns None where there is none that "auto" should pick.
        """

    def load(self, entry: EntryPoint) -> Executable:
        """Returns an executable, or raises an error if the device cannot run the function."""

    def add_binaries(self, binaries: Mapping[str, bytes]) -> None:
        """Takes what `Executable.binaries` gave in another process. It ignores those that it cannot use."""
        return None

    def keep(self, array: ArrayInfo, target: str) -> ArrayInfo:
        """Returns a constant where the target's kernels can read it: the array itself, or else a copy."""
        return NUMPY.describe(array.framework.to_host(array.array))

    def plan(self, entry: EntryPoint, arguments: Sequence[Layout | int]) -> Plan:
        """Returns the plan of a call on a typical device of the target, for `--emit plan`."""
        raise OpfuseError(f"the {self.name} back end makes no plans")

    def main_plans(self, module: ModuleOp, target: str) -> list[Plan]:
        """Returns `Planner.main_plan` for each function of a lowered module, if the back end makes plans."""
        return []

    def emit(self, module: ModuleOp, target: str, form: str, warn: Callable[[str], None]) -> bytes:
        """Returns a lowered module's device code in one of `emit_forms`."""
        raise OpfuseError(f"the {self.name} back end cannot emit {form}")

    def describe(self, array: Any) -> ArrayInfo | None:
        """Describes an array that lives on this back end's devices, and returns None for anything else."""
        return None

    def explain(self, error: Exception) -> str | None:
        """Returns what a library's exception means if the device failed, such as by running out of memory."""
        return None
