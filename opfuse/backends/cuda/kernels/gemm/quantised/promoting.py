"""The main loop of mainloop_promoting.cuh: its configs, their cost model, and its launch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import configs, cost, mainloop
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import Decoder, decoder_of, fitting
from opfuse.backends.cuda.kernels.gemm.quantised.expansion import expanded
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor, FactorParams
from opfuse.backends.cuda.kernels.gemm.quantised.products import (
    FactorsOfB,
    HopperConfig,
    Product,
    grouped_tilings,
    launch_tiles,
    shared_sizes,
    source_of,
)
from opfuse.backends.cuda.kernels.gemm.quantised.scaled_codes import ScaledCodes, scaled_codes
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Struct


def _fits_registers(tiling: Tiling) -> bool:
    """Whether a consumer holds the sums of one k-block beside its accumulators."""
    is_plain = not (tiling.defers or tiling.ping_pong or tiling.n % 16 or (tiling.swaps and tiling.in_cluster))
    return is_plain and (tiling.n <= (128 if tiling.m > 128 else 192) or tiling.n in (224, 256))


CANDIDATES = (*filter(_fits_registers, configs.CANDIDATES), Tiling(256, 128), Tiling(256, 112))


class PromotingParams(Struct):
    base: Annotated[Struct, "typename Base::Params"]
    a: Annotated[FactorParams, "typename ScaleA::Params"]
    b: Annotated[FactorsOfB, "FactorsOfB<First, Second>"]
    k_blocks: int


def can_multiply(a: Factor, b: Sequence[Factor]) -> bool:
    """Whether all the factors are scaled codes that suit one instruction, with scales that enough columns share."""
    if not all(map(scaled_codes, (a, *b))):
        return False
    of_a, *of_b = map(_split, (a, *b))
    are_alike = (
        len({each.codes.element for each in of_b}) == 1 and of_b[0].codes.element.kind is of_a.codes.element.kind
    )
    return are_alike and all(each.lines_to_a_scale > 1 for each in of_b)


def _split(factor: Factor | None) -> ScaledCodes:
    found = scaled_codes(factor) if factor else None
    assert found is not None
    return found


def _chunk(tiling: Tiling) -> int:
    """Returns how many k-blocks' scales are loaded together: as many as the loading warps have registers for."""
    return {1: 16, 2: 8}.get(tiling.slabs, 4)


def _decoders(product: Product) -> list[Decoder]:
    """Returns those for the scales of A and of each B. A's patch lies along whichever axis takes fewer loads."""
    assert product.a is not None
    of_a, *of_b = (_split(factor).scale for factor in (product.a, *product.b))
    shapes = [(1, math.gcd(of_a.k, 4)), (4, 1)][: 1 if product.grouped else 2]  # a group may start at any row
    return [min(fitting(of_a, shapes), key=attrgetter("loads_per_element")), *(decoder_of(x, 1, 1) for x in of_b)]


def _codes(plan: Plan, factor: Factor | None, stand_in: View) -> View:
    """Returns the factor's codes in a layout that TMA can load, with the axes of its stand-in."""
    split = _split(factor)
    codes = split.codes
    stored = split.view or expanded(plan, codes)
    stored = stored.permuted([*codes.line_axes, codes.k_axis])
    if len(stored.shape) == 3 and (stack := stored.with_axis(1)).shape == stand_in.shape:
        return addressable(plan, stack)  # its matrices may lie apart, as the experts' gates do
    rows = addressable(plan, plan.reshape(stored, (codes.lines, codes.k)))
    strides = (*(lines * rows.strides[0] for lines in stand_in.strides[:3]), 1)
    return replace(rows, shape=stand_in.shape, strides=strides)


class Promoting(HopperConfig):
    """A config of Hopper's GEMM on 8-bit codes."""

    def launch(self, plan: Plan, products: Sequence[Product]) -> None:
        a = _codes(plan, products[0].a, products[0].problem.a)
        problems = [
            replace(each.problem, a=a, b=[_codes(plan, *pair) for pair in zip(each.b, each.problem.b, strict=True)])
            for each in products
        ]
        source = source_of(decoder for each in products for decoder in _decoders(each))
        loops = [partial(_mainloop, each, source) for each in products]
        launch_tiles(plan, problems, self.tiling, self.sizes, loops, products[0].grouped)


def _mainloop(product: Product, source: str, problem: Problem, tiling: Tiling, sizes: Sizes, room: int) -> Component:
    a, b = _split(product.a), list(map(_split, product.b))
    chunk = _chunk(tiling) if any(each.is_scaled for each in (a, *b)) else 0
    scale_bytes = chunk and 4 * 2 * chunk * (64 * tiling.slabs + 32) + 64
    base = mainloop.hopper(problem, tiling, sizes, room - scale_bytes)
    segment = tiling.n // sizes.products
    if any(each.is_scaled for each in b):
        segment = math.gcd(segment // (1 + tiling.splits_head(problem.partner)), sizes.column_step)
    of_a, *of_b = (each.name for each in _decoders(product))
    factors = FactorsOfB.of([each.scale for each in b], product.problem.b)
    return Component(
        instance("PromotingMainloop", base.instance, of_a, of_b[0], of_b[-1], segment, chunk),
        PromotingParams(base=base.params, a=a.scale.params(product.problem.a), b=factors, k_blocks=a.scale.k),
        base.shared_bytes + scale_bytes,
        source,
        "kernels/gemm/quantised/mainloop_promoting.cuh",
    )


def estimates(plan: Plan, products: Sequence[Product]) -> Iterator[tuple[Promoting, float]]:
    """Yields the configs that can run these products in one launch, each with its time in nanoseconds."""
    a, b = _split(products[0].a), [_split(factor) for each in products for factor in each.b]
    problems = [replace(each.problem, a=replace(each.problem.a, element=a.codes.element)) for each in products]
    scales_columns = any(each.is_scaled for each in b)
    sizes = shared_sizes(plan, problems, CANDIDATES, may_swap=not (a.is_scaled or scales_columns))
    if sizes is None:
        return
    sizes = replace(sizes, straddles_lines=problems[0].k % 128 != 0)
    if scales_columns:
        sizes = replace(sizes, column_step=min(each.lines_to_a_scale for each in b))
    if products[0].grouped:
        options = list(grouped_tilings(products[0], sizes, CANDIDATES))
    else:
        tilings = configs.ranked(sizes, plan.device, CANDIDATES, _nanoseconds)
        options = [(tiling, sizes) for tiling in tilings if not (scales_columns and tiling.width)]
    for tiling, own in options:
        yield (
            Promoting(tiling, own),
            _nanoseconds(tiling, own.swapped() if tiling.swaps else own, plan.device.multiprocessors),
        )


def _nanoseconds(tiling: Tiling, sizes: Sizes, multiprocessors: int) -> float:
    """Adds promotion to the plain model. A lone consumer waits for it, and each scale that a thread reads delays it."""
    k_blocks = ceil_div(tiling.tiles(sizes), multiprocessors) * tiling.k_tiles(sizes) * tiling.k_blocks
    segments = tiling.n // math.gcd(tiling.n, sizes.column_step) if sizes.column_step > 8 else 0
    promotion = 28.0 if tiling.consumers == 1 else 3 * tiling.slabs * (segments + tiling.slabs)
    if segments:  # scaling draws more power, so that what multicast saves of it counts
        promotion += 0.05 * (tiling.m / tiling.patch[1] + tiling.n / tiling.patch[0] - tiling.m - tiling.n)
    splitting = 700 * tiling.in_cluster  # its epilogue loads scales a fragment at a time
    return cost.streaming_nanoseconds(tiling, sizes, multiprocessors) + k_blocks * promotion + splitting
