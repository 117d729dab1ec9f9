"""The main loop of mainloop_decoding.cuh: its configs, their cost model, and its launch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import configs, cost, mainloop
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.grouped.family import gathered_first
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import Decoder, fitting
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor
from opfuse.backends.cuda.kernels.gemm.quantised.products import (
    FactorsOfB,
    HopperConfig,
    Product,
    grouped_tilings,
    launch_tiles,
    shared_sizes,
    source_of,
)
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling, resident_clusters
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Struct

CANDIDATES = (
    *(
        Tiling(m, n, k_blocks, decoders=3, in_cluster=in_cluster)
        for m in (16, 32, 64)
        for n, k_blocks in ((128, 1), (112, 1), (96, 1), (64, 2), (32, 2))
        for in_cluster in (False, True)
    ),
    *(Tiling(128, n, decoders=2, in_cluster=each) for n in (128, 112, 96, 64) for each in (False, True)),
    *(Tiling(m, n, 2, decoders=2) for m, n in ((16, 112), (64, 112), (64, 96), (128, 64))),
    *(Tiling(256, n, decoders=1) for n in (128, 112, 96, 64)),
)
_MOST_STAGE_BYTES = 190 << 10  # L1 needs the rest, for the loads in flight
_PATCHES = ((1, 32), (1, 16), (4, 8), (8, 8), (2, 16), (1, 8))


class DecodingParams(Struct):
    base: Annotated[Struct, "typename Base::Params"]
    b: Annotated[FactorsOfB, "FactorsOfB<First, Second>"]


def _decoder(factor: Factor, tiling: Tiling, products: int) -> Decoder | None:
    """Returns the decoder with the fewest loads, of those whose patches tile a stage."""

    def tiles_stage(lines: int, depth: int) -> bool:
        warp_lines = lines * depth // (2 * tiling.k_blocks)
        return tiling.n // products % warp_lines == 0 and 4 // products * warp_lines % 8 == 0

    decoders = fitting(factor, [shape for shape in _PATCHES if tiles_stage(*shape)])
    one_vector = [each for each in decoders if each.words <= 7 * each.lines]
    return min(one_vector or decoders, key=lambda each: each.loads_per_element * (1 + each.lines / 16), default=None)


class Decoding(HopperConfig):
    """A config of Hopper's GEMM with decoders."""

    def decoders(self, product: Product) -> list[Decoder]:
        return [each for factor in product.b if (each := _decoder(factor, self.tiling, len(product.b)))]

    def launch(self, plan: Plan, products: Sequence[Product]) -> None:
        grouped = products[0].grouped
        a = (gathered_first(plan, grouped) if grouped else products[0]).problem.a
        a = addressable(plan, a.unbroadcast(2)).broadcast(a.shape)
        source = source_of(each for product in products for each in self.decoders(product))
        loops = [partial(self._mainloop, product, source) for product in products]
        launch_tiles(plan, [replace(each.problem, a=a) for each in products], self.tiling, self.sizes, loops, grouped)

    def _mainloop(
        self, product: Product, source: str, problem: Problem, tiling: Tiling, sizes: Sizes, shared_bytes: int
    ) -> Component:
        base, decoders = (
            mainloop.hopper(problem, tiling, sizes, min(shared_bytes, _MOST_STAGE_BYTES)),
            self.decoders(product),
        )
        loads = base.params
        assert isinstance(loads, mainloop.HopperMainloopParams)
        factors = FactorsOfB.of(product.b, problem.b)
        return Component(
            instance("DecodingMainloop", base.instance, decoders[0].name, decoders[-1].name),
            DecodingParams(base=replace(loads, b=[loads.a] * len(problem.b)), b=factors),
            base.shared_bytes,
            source,
            "kernels/gemm/quantised/mainloop_decoding.cuh",
        )


def estimates(plan: Plan, products: Sequence[Product]) -> Iterator[tuple[Decoding, float]]:
    """Yields the configs that can run these products in one launch, each with its time in nanoseconds."""
    sizes = shared_sizes(plan, [each.problem for each in products], CANDIDATES, may_swap=False)
    if sizes is None or not plan.device.is_hopper or products[0].problem.a.element.bits != 16:
        return
    stored = sum(each.weight_bytes for each in products)
    shapes = (shape for shape in CANDIDATES if configs.fits(shape, sizes))
    dense = ((tiling, sizes) for shape in shapes for tiling in configs.with_splits(shape, sizes, plan.device))
    for tiling, own in grouped_tilings(products[0], sizes, CANDIDATES) if products[0].grouped else dense:
        config = Decoding(tiling, own)
        decoders = [config.decoders(each) for each in products]
        if all(len(each) == sizes.products for each in decoders):
            time = _nanoseconds(tiling, own, decoders[0][0], stored, plan.device.multiprocessors)
            yield config, time * (1.2 if products[0].grouped else 1)


def _nanoseconds(tiling: Tiling, sizes: Sizes, decoder: Decoder, stored: int, multiprocessors: int) -> float:
    waves = ceil_div(tiling.tiles(sizes), resident_clusters(tiling.cluster, multiprocessors) * tiling.cluster)
    decoding = tiling.n * 0.5 * (decoder.instructions_per_element + 8 * decoder.loads_per_element) + 40
    shared_memory = tiling.slabs * (64 + tiling.n) + tiling.m + tiling.n  # clocks of wgmma's reads, and of the writes
    l1 = 24 * tiling.n * decoder.loads_per_element / tiling.k_blocks  # which is the same memory
    k_block = cost.overlapped(8, 1.15 * tiling.slabs * tiling.n, 0.58 * (shared_memory + l1), decoding)
    busy = waves * (tiling.k_tiles(sizes) * tiling.k_blocks * k_block + cost.epilogue_nanoseconds(tiling, sizes))
    return 3000 + cost.overlapped(4, 1.17 * busy, stored / 4000) + 2000 * (tiling.splits > 1 and not tiling.in_cluster)
