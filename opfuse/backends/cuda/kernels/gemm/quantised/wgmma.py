"""The main loop of mainloop_wgmma.cuh: its configs and their cost model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.cost import overlapped
from opfuse.backends.cuda.kernels.gemm.grouped.family import gathered_first
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import Decoder, decoder_of, for_fragments
from opfuse.backends.cuda.kernels.gemm.quantised.products import Product, RowPicks
from opfuse.backends.cuda.kernels.gemm.quantised.transposed import Transposed
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.backends.cuda.tensor_map import TensorMap

# Rows, the warpgroups across a tile, and the teams of those along K. Registers limit the number of warpgroups.
_SHAPES = [
    *((rows, across, 4 // across) for rows in (16, 32, 48, 64) for across in (1, 2, 4)),
    *((rows, *each) for rows in (96, 128) for each in ((1, 3), (2, 2), (3, 1), (4, 1))),
    *((rows, across, 1) for rows in (160, 192) for across in (2, 3)),
    (256, 2, 1),
]
_STAGE_BYTES, _MOST_STAGES, _INTERLEAVING_THREADS = 192 << 10, 4, 256


class InterleaveParams(Struct):
    source: Annotated[Operand, "Operand<4>"]
    picks: RowPicks
    target: Annotated[View, "uint4*"]
    vectors: Annotated[Sequence[Divisor], "Divisor[4]"]  # along each axis


class WgmmaParams(Struct):
    a: TensorMap
    batch_strides: Annotated[Sequence[int], "i64[2]"]
    stage_bytes: int


@dataclass(frozen=True, kw_only=True)
class Wgmma(Transposed):
    HEADER: ClassVar[str] = "kernels/gemm/quantised/mainloop_wgmma.cuh"
    slices: int
    depth: int
    is_dealt: bool
    spread: int

    @property
    def ahead(self) -> int:
        """A tall tile has no registers to spare, and its steps are longer than a load's latency."""
        return 0 if self.rows > 64 else 2

    def __str__(self) -> str:
        return f"wgmma_{self.rows}x{self.columns}_{self.slices}_slices"

    def decoders(self, product: Product) -> list[Decoder]:
        return [
            decoder_of(b, math.gcd(2, b.line_shape[-1]), self.depth, self.is_dealt, self.spread > 1) for b in product.b
        ]

    def readable(self, plan: Plan, product: Product) -> View:
        a, picks = product.stored_a, RowPicks.of(product)
        if self.is_dealt:
            gathered = product.grouped and gathered_first(plan, product.grouped)
            return addressable(plan, replace(product, grouped=gathered).stored_a)
        shape = (*a.shape[:2], product.problem.domain[2], a.shape[3])
        source, target = addressable(plan, a), plan.allocate(shape, a.element)
        vectors = [Divisor.of(size) for size in (*shape[:3], shape[3] // 8)]
        plan.launch(
            "interleave",
            self.HEADER,
            "",
            instance("InterleaveK", self.depth, self.spread, product.index_type),
            blocks=ceil_div(target.count // 8, _INTERLEAVING_THREADS),
            threads=_INTERLEAVING_THREADS,
            params=InterleaveParams(source=Operand.of(source, 4), picks=picks, target=target, vectors=vectors),
        )
        return target

    def mainloop(self, product: Product, a: View) -> Component:
        row_bytes, rows, products = 8 * self.depth, min(self.rows, a.shape[2]), len(product.b)
        stages = min(_STAGE_BYTES // (self.slices * self.rows * row_bytes), _MOST_STAGES)
        params = WgmmaParams(
            a=TensorMap(a, (1, 1, rows, 64)),
            batch_strides=a.strides[:2],
            stage_bytes=rows * row_bytes,
        )
        shape = self.rows, self.columns, products, self.slices, self.depth, stages, self.ahead
        shared_bytes = max(self.slices * stages * self.rows * row_bytes, self.sums_bytes(products * self.slices))
        return Component(instance("WgmmaMainloop", *shape), params, shared_bytes + 256)


def estimates(plan: Plan, products: Sequence[Product]) -> Iterator[tuple[Wgmma, float]]:
    """Yields the configs that can run these products in one launch, each with its time in nanoseconds."""
    first, device = products[0].problem, plan.device
    depths = [depth for depth in (32, 16) if first.k % (4 * depth) == 0]
    count = math.prod(first.a.shape[2 if products[0].grouped else 0 :])
    is_suited = device.is_hopper and first.a.element.bits == 16 and count < 2**33 and products[0].can_pick_rows
    if not is_suited or not depths:
        return
    found = [for_fragments(b, math.gcd(2, b.line_shape[-1]), depths) for each in products for b in each.b]
    depth, is_dealt = min(each.depth for each in found if each), all(each and each.is_dealt for each in found)
    spreads = {each.spread if each and each.depth == depth else 1 for each in found}
    spread = spreads.pop() if len(spreads) == 1 else 1
    for rows, across, slices in _SHAPES:
        if across % len(first.b) == 0 and rows < (3 if products[0].grouped else 2) * max(products[0].usual_rows, 9):
            tile = {"rows": rows, "columns": 64 * across // len(first.b), "warps": 4 * across * slices}
            shape = Wgmma(**tile, slices=slices, depth=depth, is_dealt=is_dealt, spread=spread)
            for config in shape.with_splits(products, device.multiprocessors, 256 * slices):
                yield config, _nanoseconds(config, products, device)


def _nanoseconds(config: Wgmma, products: Sequence[Product], device: DeviceInfo) -> float:
    """Returns the estimated time. The constants are a fit to the configs' times on an H200."""
    first, decoder = products[0].problem, config.decoders(products[0])[0]
    waves, columns = ceil_div(config.tiles(products), device.multiprocessors), config.columns * len(first.b)
    decoding = columns * 0.53 * (decoder.instructions_per_element + 4.9 * decoder.loads_per_element)
    latency = 320 * 32 / (config.depth * config.slices * max(config.ahead, 1))
    k_block = overlapped(2, 1.07 * config.rows * columns / 64, decoding, 0.53 * config.rows, latency)
    rows = min(config.rows, products[0].usual_rows)
    epilogue = 3650 + 0.037 * rows * columns + (1840 + 0.052 * rows * columns * config.splits) * (config.splits > 1)
    epilogue += config.heads_nanoseconds(products)
    busy = waves * (ceil_div(first.k, 64 * config.splits) * k_block + epilogue)
    if waves > 1 and not products[0].grouped:  # decoding at length throttles the card more than a plain GEMM does
        busy *= 1 + 0.17 * min(busy / 400_000, 1)
    interleaving = 0 if config.is_dealt else 1030 + first.a.distinct_bytes / 2000
    return 1260 + interleaving + overlapped(4, busy, sum(each.weight_bytes for each in products) / 4000)
