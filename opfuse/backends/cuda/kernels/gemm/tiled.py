"""The tiled GEMM of gemm_tiled.cuh: its configs, their cost model, and its launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import reduction
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.strided import (
    Layout,
    StridedParams,
    is_k_major,
    is_worth_specialising,
    overlapped,
    split_counts,
    vector_epilogue,
    vector_width,
)
from opfuse.support.elements import BF16, F16, F32, F64

_SHAPES = [(m, n) for m in (128, 64, 32, 16) for n in (128, 64, 32, 16) if m * n <= 128 * 64]
_CACHED_BYTES = 64 << 10
_RESERVED_BYTES = 1024  # of shared memory, which CUDA takes for each block


@dataclass(frozen=True)
class Tiled:
    """A config of the tiled GEMM. The header explains the fields."""

    warp: str  # a class of warp_products.cuh
    m: int
    n: int  # over both B operands of a dual GEMM
    depth: int
    stages: int
    slices: int = 1
    resident: int = 1  # blocks on a multiprocessor at once
    splits: int = 1
    staged: tuple[int, ...] = ()  # the epilogue's input that goes through shared memory, if any

    @property
    def warp_shape(self) -> tuple[int, int]:
        return min(self.m, 32), min(self.n, 32)

    @property
    def threads(self) -> int:
        return 32 * ceil_div(self.m, 32) * ceil_div(self.n, 32) * self.slices

    @property
    def resident_by_registers(self) -> int:
        if self.warp == "HalfWarp":
            return (768 if self.stages == 1 and not self.staged else 512) // self.threads
        return (384 if self.warp_shape == (32, 32) else 512) // self.threads

    def tiles(self, problem: Problem) -> int:
        outer, inner, m, n = problem.domain
        return self.splits * outer * inner * ceil_div(m, self.m) * ceil_div(n, self.n // len(problem.b))

    def layouts(self, problem: Problem) -> tuple[Layout, Layout]:
        return self._layout([problem.a], self.m), self._layout(problem.b, self.n // len(problem.b))

    def _layout(self, views: Sequence[View], rows: int) -> Layout:
        """L2 is slow to give the same few lines to every block, so a small operand is cached in L1."""
        return replace(Layout.of(views, rows, self.depth), is_cached=views[0].distinct_bytes <= _CACHED_BYTES)

    def shared_bytes(self, problem: Problem) -> int:
        stage = _padded_bytes(problem.a, self.m, self.depth) + _padded_bytes(problem.b[0], self.n, self.depth)
        sums = problem.result.compute.bytes_for(self.slices * self.m * (self.n + 8))
        staged = sum(_padded_bytes(problem.inputs[number], self.m, self.n) for number in self.staged)
        return max(self.stages * stage, sums) + staged

    def _claimed_bytes(self, problem: Problem, device: DeviceInfo) -> int:
        """Returns a share of shared memory that keeps out any more than the `resident` blocks, or else 0.

        More would crowd onto the first multiprocessors to become free. Over many waves that evens out, and L1 has
        a better use for the memory.
        """
        is_brief = self.tiles(problem) <= 2 * self.resident * device.multiprocessors
        share = device.shared_bytes // self.resident // 128 * 128 - _RESERVED_BYTES
        return share if is_brief and self.resident <= 4 else 0

    def instance(self, problem: Problem, layouts: Sequence[Layout]) -> str:
        columns = self.n // len(problem.b)
        of_staged = (Layout.of([problem.inputs[number]], self.m, columns) for number in self.staged)
        epilogue, staged = vector_epilogue(problem, columns), instance("StagedInput", *self.staged, *of_staged)
        shape = self.m, self.n, self.depth, self.stages, *self.warp_shape, self.slices, self.resident_by_registers
        return instance("TiledGemm", self.warp, *layouts, epilogue, staged, *shape)

    def launch(self, plan: Plan, problem: Problem) -> None:
        goes_down = problem.domain[2] < problem.domain[3]  # the tiles that run together then share the larger operand
        plan.launch(
            f"{problem.name}_tiled_{self.m}x{self.n}",
            "kernels/gemm/gemm_tiled.cuh",
            problem.source,
            self.instance(problem, self.layouts(problem)),
            blocks=self.tiles(problem),
            threads=self.threads,
            shared_bytes=max(self.shared_bytes(problem), self._claimed_bytes(problem, plan.device)),
            params=StridedParams.of(problem, self.tiles(problem), self.splits, self.depth, goes_down),
            is_tuned=True,
            specialise=is_worth_specialising(problem),
        )


def _padded_bytes(view: View, rows: int, columns: int) -> int:
    return view.element.bytes_for(rows * columns) + ALIGNMENT * (rows if is_k_major(view) else columns)


def _staged_input(problem: Problem) -> tuple[int, ...]:
    """Returns the number of the epilogue's input that goes through shared memory, if any does."""
    if problem.mixing:  # a second kernel runs the epilogue
        return ()
    is_narrow = vector_width(problem, 4) < 4
    matrices = [
        number
        for number, view in enumerate(problem.inputs)
        if all(view.strides[2:]) and min(view.shape[2:]) > 1 and view.element.size <= 4 and problem.is_matrix(number)
    ]
    return (*(each for each in matrices if not is_k_major(problem.inputs[each])), *matrices * is_narrow)[:1]


def _warp_product(problem: Problem, device: DeviceInfo) -> str:
    a, b, accumulator = problem.a.element, problem.b[0].element, problem.result.compute
    if accumulator is F32 and a is b and a in (F16, BF16):
        return "HalfWarp"
    return "F64Warp" if accumulator is F64 or (accumulator is F32 and device.has_fast_f64) else "SimtWarp"


def _shapes(problem: Problem, device: DeviceInfo) -> Iterator[Tiled]:
    """Yields each tile that is not twice too large, and again with more warps that share out each stage's K."""
    warp, (rows, columns), k = _warp_product(problem, device), problem.domain[2:], problem.k
    line = 128 // max(problem.a.element.size, 2 if warp == "HalfWarp" else 4)  # elements in a cache line
    for m, n in _SHAPES:
        if m >= 2 * max(rows, 16) or n >= 2 * max(columns * len(problem.b), 16):
            continue
        if m * n > 64 * 64 and warp != "HalfWarp":  # arithmetic limits the others, not their loads
            continue
        if k <= 2 * line:
            yield Tiled(warp, m, n, max(power_of_two(k), 16), stages=1)
            continue
        yield (plain := Tiled(warp, m, n, line, stages=3))
        if plain.threads < 128:
            is_thin = min(m, n) == 16  # then memory is the limit, and more must be in flight
            slices = min((256 if is_thin else 128) // plain.threads, 4)
            yield Tiled(warp, m, n, line * (4 if m + n <= 48 else 2), 3 + is_thin, slices)


def estimates(problem: Problem, device: DeviceInfo) -> Iterator[tuple[Tiled, float]]:
    """Yields the configs that fit the device, each with its time in nanoseconds."""
    moved, staged = problem.a.distinct_bytes + problem.own_bytes, _staged_input(problem)
    for shape in (replace(each, staged=staged) for each in _shapes(problem, device)):
        by_memory = device.shared_bytes // (shape.shared_bytes(problem) + _RESERVED_BYTES + 128)
        most, layouts = min(shape.resident_by_registers, by_memory), shape.layouts(problem)
        for resident in sorted({min(each, most) for each in (1, 2, 4, most)} - {0}):
            room = resident * device.multiprocessors
            for splits in split_counts(problem.k, shape.depth, shape.tiles(problem), room):
                config = replace(shape, resident=resident, splits=splits, staged=staged * (splits == 1))
                yield config, _nanoseconds(config, problem, layouts, moved, device.multiprocessors)


def _nanoseconds(
    config: Tiled, problem: Problem, layouts: tuple[Layout, Layout], moved: int, multiprocessors: int
) -> float:
    """Returns the estimated time. The constants are a least-squares fit to the configs' times on an H200.

    The resident blocks share the arithmetic units, and leave them partly idle if they have few warps.
    """
    tiles, area, (warp_m, warp_n) = config.tiles(problem), config.m * config.n, config.warp_shape
    products = area * (0.0016 + 0.0194 / warp_m + 0.0194 / warp_n) * (0.06 if config.warp == "HalfWarp" else 1)
    copies = 0.049 * (config.m / layouts[0].width + config.n / layouts[1].width)
    step = config.depth * (products + copies) * (config.resident + 88 / config.threads) + 100
    for rows, layout in zip((config.m, config.n), layouts, strict=True):
        if layout.element.bytes_for(layout.width) < 4:  # too narrow for cp.async, so each batch of loads is waited for
            step += 250 * ceil_div(rows * config.depth, 32 * config.threads * layout.width)
    ends = 1650 + config.resident * (0.021 * area * config.slices + 0.14 * config.threads)
    wave = ceil_div(problem.k, config.splits * config.depth) * step + ends
    busy = max(ceil_div(tiles, config.resident * multiprocessors) * wave, 1.2 * tiles)  # or the rate of block launches
    lines = tiles // config.splits * (min(config.m, problem.domain[2]) + min(config.n, problem.domain[3]))
    memory = max(moved / 4200, problem.a.element.bytes_for(lines * problem.k) / 7500)  # or L2
    has_short_runs = any(  # a tile takes a single sector of each longer line
        not layout.is_k_major and layout.element.bytes_for(rows) <= 32 and rows < size
        for layout, rows, size in zip(layouts, (config.m, config.n), problem.domain[2:], strict=True)
    )
    return overlapped(busy, memory * (1.25 if has_short_runs else 1)) + reduction.nanoseconds(problem, config.splits)
