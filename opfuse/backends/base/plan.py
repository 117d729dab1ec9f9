"""A plan: the buffers and launches of one call, for given sizes and layouts. It holds no address."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.views import ALIGNMENT, View, contiguous_strides
from opfuse.dialects.kernel import KernelSpec
from opfuse.support.elements import I8, Array, Element
from opfuse.support.errors import Diagnostic, Location

_Option = TypeVar("_Option")
Spec = TypeVar("Spec", bound=KernelSpec, covariant=True)

COUNTER_BYTES = 1 << 15


@dataclass(frozen=True)
class Kernel(Generic[Spec]):
    """A launch.run, with the views and sizes that its operands have in this call."""

    name: str
    source: str  # what the family's `source` wrote for the op
    spec: Spec
    inputs: Sequence[View | int]
    outputs: Sequence[View]

    def tensors(self) -> list[View]:
        return [operand for operand in self.inputs if isinstance(operand, View)]


class Given(NamedTuple):
    """A parameter that a specialised kernel still takes from its launch. Equal ones share the first's position."""

    position: int


@dataclass(frozen=True)
class Variant:
    """One instantiation of a kernel template: the unit that is compiled and cached."""

    name: str
    header: str  # the file that holds the template
    source: str
    instance: str  # the template with its arguments; in CUDA, a type with Params, THREADS, BLOCKS_PER_SM and run()
    param_bytes: int
    threads: int
    shared_bytes: int
    is_tuned: bool  # a fast path, in which a spill is a fault
    built_in: tuple[int | Given, ...] = ()  # each parameter, if it is specialised


class BufferReference(Protocol):
    """A kernel parameter that refers to one of the plan's buffers: a `View`, or a back end's descriptor of one."""

    @property
    def buffer(self) -> int: ...

    def in_buffer(self, number: int) -> BufferReference: ...


Value = int | float | BufferReference | None  # None is padding, or a null pointer


class Params(Protocol):
    def flatten(self) -> tuple[Sequence[Value], int]:
        """Returns a kernel's parameters in memory order, and their size in bytes."""


@dataclass(frozen=True, eq=False)
class LaunchConfig:
    """A launch with local buffer numbers, so that identical layers share it."""

    variant: Variant
    blocks: int
    cluster: int
    params: tuple[Value, ...]


class Launch(NamedTuple):
    config: LaunchConfig
    buffers: tuple[int, ...]  # the plan's number for each of the config's

    @property
    def variant(self) -> Variant:
        return self.config.variant


@dataclass(frozen=True)
class Choice:
    """The configs that the autotuner may try for a problem."""

    problem: str
    options: tuple[str, ...]  # the likeliest to be fastest first


@dataclass
class Step:
    """The launches of one op, with the least work that they must do, for `--bench`."""

    name: str
    place: Location | None
    launches: list[Launch] = field(default_factory=list)
    lines: Sequence[int] = ()  # of the source ops whose work it does
    flops: int | None = None
    bytes: int | None = None
    choice: Choice | None = None
    slow_path: str = ""  # why no tuned kernel runs it, if none does


@dataclass(frozen=True)
class Buffer:
    """Memory that the plan allocates or uploads. The arguments' buffers come first, and are None."""

    element: Element
    count: int
    contents: Array | None = None  # of a constant; only its bits count, so it may have another type of that size
    is_derived: bool = False  # from constants, by launches under `Plan.once`

    @property
    def is_per_call(self) -> bool:
        return self.contents is None and not self.is_derived


class Plan:
    """Collects a call's buffers and steps. A family's `plan` function adds to it."""

    def __init__(
        self, device: DeviceInfo, copy: Callable[[Plan, View, View], None], tuning: Mapping[str, str] | None = None
    ) -> None:
        self.device, self.copy_kernel = device, copy
        self.buffers: list[Buffer | None] = []
        self.steps: list[Step] = []
        self.results: list[View | int] = []  # each view is the whole of its own buffer, or is a donated argument
        self.workspace_buffer: int | None = None  # the persistent workspace, which no launch needs to clear
        self.workspace_bytes = 0
        self.is_behind_kernel = False  # whether anything has been launched yet
        self.unwritten: set[int] = set()  # the arguments that no kernel has written yet
        self.tuning = tuning or {}
        self.preparations: list[list[Launch]] = []  # the launches of each `once` block
        self.wiring = object()  # shared by plans whose launches use the same buffers, and differ only in configs
        self._is_preparing = False

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.steps for launch in step.launches]

    @property
    def variants(self) -> list[Variant]:
        """All that must be compiled: those of `preparations`, and of each call's launches."""
        return [launch.variant for launches in (*self.preparations, self.launches) for launch in launches]

    def is_settled(self, view: View) -> bool:
        """Whether the next launch may read the view while the launches before it still run.

        The first launch of a call lets no other start until all earlier work has finished. After that, only the call's
        own kernels write anything.
        """
        return self.is_behind_kernel and (view.is_constant or view.buffer in self.unwritten)

    def allocate(self, shape: Sequence[int], of: Element, contents: Array | None = None) -> View:
        self.buffers.append(Buffer(of, math.prod(shape), contents, self._is_preparing and contents is None))
        strides = contiguous_strides(shape)
        return View(len(self.buffers) - 1, of, tuple(shape), strides, is_constant=self._is_preparing)

    @staticmethod
    def are_constant(*sources: View) -> bool:
        """A broadcast is not: its copy has the size that a call gave it, so each new size would add one."""
        return all(x.is_constant and x.distinct_bytes == x.element.bytes_for(x.count) for x in sources)

    @contextmanager
    def once(self, *sources: View) -> Iterator[None]:
        """Runs the block's launches once, when the plan is loaded, if all the views that they read are constant.

        What the block allocates is then constant too, and is shared by all plans that make the same launches. So
        those should not depend on a call's sizes. They may not use the workspace.
        """
        if self._is_preparing or not self.are_constant(*sources):
            yield
            return
        self.preparations.append([])
        self._is_preparing = True
        try:
            yield
        finally:
            self._is_preparing = False

    def copy(self, source: View, target: View) -> View:
        """Adds a copy between two views of the same shape, and returns the target."""
        self.copy_kernel(self, source, target)
        return target

    def contiguous_copy(self, source: View) -> View:
        with self.once(source):
            return self.copy(source, self.allocate(source.shape, source.element))

    def reshape(self, source: View, shape: Sequence[int]) -> View:
        """Returns the source in a new shape: a view if its strides allow, and otherwise a copy."""
        view = source.reshaped(shape) or self.contiguous_copy(source).reshaped(shape)
        assert view is not None
        return view

    def allocate_aligned_rows(self, shape: Sequence[int], of: Element) -> View:
        """Allocates a tensor whose rows are padded to start on aligned addresses."""
        alignment = 128 if of.bytes_for(shape[-1]) > 512 else ALIGNMENT  # TMA is fastest on whole cache lines
        width = 8 * alignment // of.bits
        padded = self.allocate((*shape[:-1], ceil_div(shape[-1], width) * width), of)
        return padded.sliced(len(shape) - 1, slice(shape[-1]))

    def counters(self, count: int) -> View:
        """Returns 32-bit counters in the workspace. All kernels share them, so each must leave them zeroed."""
        assert 4 * count <= COUNTER_BYTES
        return self._workspace(0, COUNTER_BYTES)

    def tile_status(self, size: int) -> View:
        """Returns workspace for a decoupled look-back. It starts zeroed, and then holds what earlier scans left."""
        return self._workspace(COUNTER_BYTES, size)

    def _workspace(self, offset: int, size: int) -> View:
        if self.workspace_buffer is None:
            self.workspace_buffer = len(self.buffers)
            self.buffers.append(None)
        self.workspace_bytes = max(self.workspace_bytes, offset + size)
        return View(self.workspace_buffer, I8, (size,), (1,), offset)

    def choose(self, problem: str, options: Mapping[str, _Option]) -> _Option:
        """Returns the option that the autotuner picked for this problem, or else the first."""
        self.steps[-1].choice = Choice(problem, tuple(options))
        return options.get(self.tuning.get(problem, ""), next(iter(options.values())))

    def mark_slow(self, reason: str) -> None:
        """Records that the last step has no tuned kernel. `reason` is a sentence that names the op and says why."""
        self.steps[-1].slow_path = reason

    def slow_paths(self) -> list[Diagnostic]:
        """Returns a remark for each step that has no tuned kernel."""
        return [Diagnostic("remark", step.slow_path, step.place) for step in self.steps if step.slow_path]

    def launch(
        self,
        name: str,
        header: str,
        source: str,
        instance: str,
        *,
        blocks: int,
        threads: int,
        params: Params,
        shared_bytes: int = 0,
        cluster: int = 1,
        is_tuned: bool = False,
        specialise: bool = False,
    ) -> None:
        """Adds a launch to the last step, unless its grid is empty.

        `specialise` builds the integer parameters into the kernel, if the program has no other sizes. Each parameter
        must then take 8 bytes.
        """
        values, size = params.flatten()
        is_specialised = specialise and self.device.has_static_sizes
        built_in = (
            tuple(int(x) if isinstance(x, int) else _given(values, at) for at, x in enumerate(values))
            if is_specialised
            else ()
        )
        variant = Variant(name, header, source, instance, size, threads, shared_bytes, is_tuned, built_in)
        numbers: dict[int, int] = {}

        def renumbered(value: Value) -> Value:
            if value is None or isinstance(value, int | float):
                return value
            return value.in_buffer(numbers.setdefault(value.buffer, len(numbers)))

        if blocks:
            config = LaunchConfig(variant, blocks, cluster, tuple(map(renumbered, values)))
            launches = self.preparations[-1] if self._is_preparing else self.steps[-1].launches
            launches.append(Launch(config, tuple(numbers)))
            self.is_behind_kernel |= not self._is_preparing

    def include(self, part: Plan, operands: Sequence[int]) -> None:
        """Copies the only step of another plan into this one's last. That plan's first buffers are `operands`."""
        (step,), numbers = part.steps, list(operands)
        for number in range(len(operands), len(part.buffers)):
            if number == part.workspace_buffer:
                numbers.append(self._workspace(0, part.workspace_bytes).buffer)
            else:
                numbers.append(len(self.buffers))
                self.buffers.append(part.buffers[number])
        own = self.steps[-1]
        own.name, own.flops, own.bytes, own.choice = step.name, step.flops, step.bytes, step.choice
        own.slow_path = step.slow_path
        *preparations, own.launches = (
            [Launch(config, tuple([numbers[each] for each in buffers])) for config, buffers in launches]
            for launches in (*part.preparations, step.launches)
        )
        self.preparations += preparations
        self.is_behind_kernel |= part.is_behind_kernel


def _given(values: Sequence[Value], position: int) -> Given:
    """Returns the first parameter with the same view, so that the compiler can share the loads from both."""
    return Given(values.index(values[position]) if isinstance(values[position], View) else position)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    """Returns the smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()
