"""The main loop of mainloop_mma.cuh: its configs and their cost model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.cost import overlapped
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import Decoder, for_fragments
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor
from opfuse.backends.cuda.kernels.gemm.quantised.products import Product, RowPicks
from opfuse.backends.cuda.kernels.gemm.quantised.transposed import Transposed
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Operand, Struct

_MOST_ROWS = 256
_SHAPES = list(itertools.product((16, 32, 48, 64), (4, 8, 16), (1, 2)))  # columns, warps and buffers
_GROUPED_SHAPES = list(itertools.product((16, 32, 64), (2, 4, 8, 16), (1, 2)))  # their K is often short
_STAGED_SHAPES = list(itertools.product((16, 32), (1, 2, 4, 8, 16), (2,)))


class MmaParams(Struct):
    a: Annotated[Operand, "Operand<4>"]
    picks: RowPicks


@dataclass(frozen=True, kw_only=True)
class Mma(Transposed):
    HEADER: ClassVar[str] = "kernels/gemm/quantised/mainloop_mma.cuh"
    buffers: int
    stages: int = 0

    def __str__(self) -> str:
        return (
            f"mma_{self.rows}x{self.columns}_{self.warps}_warps_{self.buffers}_buffers{'_staged' * bool(self.stages)}"
        )

    def _decoder(self, factor: Factor) -> Decoder | None:
        height = math.gcd(self.columns // 8, factor.line_shape[-1], 8)
        deepest = min(128 // height, 1024 // (factor.element.size * self.rows))
        depths = [depth for depth in (32, 16, 8) if depth <= deepest]
        thrifty = [depth for depth in depths if factor.k % (4 * depth) == 0 or factor.k > 64 * depth]  # of a last step
        return for_fragments(factor, height, thrifty or depths)

    def decoders(self, product: Product) -> list[Decoder]:
        return [each for factor in product.b if (each := self._decoder(factor))]

    def vectors(self, product: Product) -> int:
        """Returns the most loads of 16 bytes that a thread makes in a step."""
        return max(each.vectors * self.columns // 8 // each.lines for each in self.decoders(product))

    def shared_bytes(self, product: Product) -> int:
        return (
            self.sums_bytes(self.warps)
            + 512 * self.warps * self.stages * self.vectors(product)
            + 16 * (not self.stages)
        )

    def resident(self, products: Sequence[Product], spare: int = 0) -> int:
        """Returns how many blocks a multiprocessor holds, if each thread has some registers to spare."""
        lines, size = self.columns // 8, products[0].problem.a.element.size

        def needed(decoder: Decoder, factor: Factor) -> int:
            step = decoder.words * lines // decoder.lines + self.rows * decoder.depth * size // 32
            decoding = decoder.elements // 8 + decoder.lines**2 // 2 + 16 * decoder.tables + self.rows
            addresses = lines // decoder.lines * (1 if factor.is_weight else 2 * decoder.loads)
            staged = 4 * decoder.vectors * lines // decoder.lines * bool(self.stages)
            return step + (step - staged if self.buffers == 2 else 16) + decoding + addresses

        most = max(needed(*pair) for each in products for pair in zip(self.decoders(each), each.b, strict=True))
        registers = most + lines * self.rows // 4 * (size - 1) + spare + 11 + 19 * bool(products[0].grouped)
        warps = 4 * min(512 // (ceil_div(registers, 8) * 8), 4 if products[0].grouped else 8)  # in each quarter
        return warps // self.warps if registers <= 248 else 0

    def launch_bound(self, products: Sequence[Product]) -> int:
        """Returns the blocks that ptxas must leave room for. With zero points, a tight limit makes it spill."""
        spare = 12 * any(len(b.views) > 2 for each in products for b in each.b)
        return min(self.resident(products, spare), 16 // self.warps)

    def readable(self, plan: Plan, product: Product) -> View:
        return addressable(plan, product.stored_a)

    def mainloop(self, product: Product, a: View) -> Component:
        is_ragged = any(product.problem.k % (4 * each.depth) for each in self.decoders(product))
        shape = self.rows, self.columns, len(product.b), self.warps, self.buffers, is_ragged
        stages = instance("CodeStages", self.stages, self.vectors(product))
        options = product.index_type, self.launch_bound([product])
        params = MmaParams(a=Operand.of(a, 4), picks=RowPicks.of(product))
        return Component(instance("MmaMainloop", *shape, stages, *options), params, self.shared_bytes(product))


def estimates(plan: Plan, products: Sequence[Product]) -> Iterator[tuple[Mma, float]]:
    """Yields the configs that can run these products in one launch, each with its time in nanoseconds."""
    first, device = products[0], plan.device
    m = 2 * first.usual_rows if first.grouped else first.usual_rows
    if m > _MOST_ROWS or not first.can_pick_rows:
        return
    tallest = min(max(power_of_two(m), 8), 32)
    for shape in _shapes(first, {tallest, max(tallest // 2, 8)} if first.grouped else {tallest}):
        warps = shape.warps
        if (
            warps % len(first.b) == 0
            and shape.sums_bytes(warps) < device.shared_bytes // 2
            and shape.can_decode(products)
            and shape.launch_bound(products)
        ):
            for config in shape.with_splits(products, shape.resident(products) * device.multiprocessors, 128 * warps):
                yield config, _nanoseconds(config, products, device)


def _shapes(product: Product, heights: set[int]) -> Iterator[Mma]:
    """Groups of a few rows stage their codes if those take long to decode, as those of fewer than 8 bits do.

    That is not left to the cost model. A kernel that starts beside the one before keeps that one's share of L1 for
    shared memory, so a block's second product would not fit its stages unless the first had them too.
    """
    usual = Mma(rows=8, columns=32, warps=2, buffers=2)
    is_narrow = all(b.stored_bytes < b.lines * b.k for b in product.b)
    for rows in sorted(heights):
        if product.grouped and rows == 8 and is_narrow and usual.can_decode([product]) and usual.vectors(product):
            shapes, stages = [each for each in _STAGED_SHAPES if product.problem.k <= 1024 or each[1] > 1], 2
        else:
            shapes, stages = _GROUPED_SHAPES if product.grouped else _SHAPES, 0
        for columns, warps, buffers in shapes:
            yield Mma(rows=rows, columns=columns, warps=warps, buffers=buffers, stages=stages)


def _nanoseconds(config: Mma, products: Sequence[Product], device: DeviceInfo) -> float:
    """Returns the estimated time. The constants are a fit to the configs' times on an H200.

    A step of all the resident warps takes the longest of their instructions, L1's work, and one load.
    """
    first, decoder, tiles = products[0].problem, config.decoders(products[0])[0], config.tiles(products)
    elements, groups, size = config.columns // 8 * decoder.depth, config.rows // 8, first.a.element.size
    instructions = elements * (decoder.instructions_per_element + groups / 4 * (size - 1) + 2 * (size > 2)) + 14
    rows = min(config.rows, products[0].usual_rows)
    lines_of_a = max(rows, 2 * groups) * decoder.depth**2 * size**2 / 512  # cache lines, over a step's loads
    l1 = 8 * elements * decoder.loads_per_element + 2 * lines_of_a
    steps = ceil_div(first.k * len(first.b), config.splits * config.warps * 4 * decoder.depth)
    latency = 425 + 0.15 * instructions * (config.buffers == 1)
    stalls = 1 + 0.14 * (config.buffers == 1) + 0.005 * abs(config.columns - 32)
    if not products[0].grouped:  # memory likes the warps to load a long run of each line together
        b = products[0].b[0]
        run_bytes = config.warps // len(first.b) * 4 * decoder.depth * b.stored_bytes / (b.lines * b.k)
        stalls += 0.15 * (run_bytes < 200) + 0.15 * (config.columns == 64)
    elif config.rows == 32:
        stalls += 0.3
    ends = 270 + 1500 * bool(products[0].grouped)

    def wave(count: int) -> float:
        warps = config.warps * ceil_div(count, device.multiprocessors)
        return steps * overlapped(3, 0.91 * instructions * warps / 4, 0.45 * l1 * warps, latency) * stalls + ends

    waves, left = divmod(tiles - 1, room := config.resident(products) * device.multiprocessors)
    gathering = config.heads_nanoseconds(products) + (1200 + 15 * rows * config.splits) * (config.splits > 1)
    busy, memory = waves * wave(room) + wave(left + 1), sum(each.weight_bytes for each in products) / 4000
    unevenness = ceil_div(tiles, device.multiprocessors) * device.multiprocessors / tiles
    return 1970 + overlapped(4, busy, memory * unevenness**0.6) + gathering
