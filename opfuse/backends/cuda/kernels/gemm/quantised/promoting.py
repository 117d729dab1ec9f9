"""The main loop of mainloop_promoting.cuh: its configs, their cost model, and its launch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import configs, cost, mainloop
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import Decoder, decoder_of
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

_CHUNK = 4  # k-blocks whose scales are loaded together


def _fits_registers(tiling: Tiling) -> bool:
    """Whether a consumer holds the sums of one k-block beside its accumulators."""
    is_plain = not (tiling.defers or tiling.ping_pong)
    return is_plain and (tiling.n <= (128 if tiling.m > 128 else 192) or tiling.n in (224, 256))


CANDIDATES = (*filter(_fits_registers, configs.CANDIDATES), Tiling(256, 128), Tiling(256, 112), Tiling(64, 112, 2))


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


def _decoder(scale: Factor) -> Decoder:
    return decoder_of(scale, 1, math.gcd(scale.k, _CHUNK))


def _codes(plan: Plan, factor: Factor | None, stand_in: View) -> View:
    """Returns the factor's codes in a layout that TMA can load, with the axes of its stand-in."""
    split = _split(factor)
    codes = split.codes
    stored = split.view or expanded(plan, codes)
    rows = addressable(plan, plan.reshape(stored.permuted([*codes.line_axes, codes.k_axis]), (codes.lines, codes.k)))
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
        source = source_of(_decoder(_split(factor).scale) for each in products for factor in (each.a, *each.b))
        loops = [partial(_mainloop, each, source) for each in products]
        launch_tiles(plan, problems, self.tiling, self.sizes, loops, products[0].grouped)


def _mainloop(product: Product, source: str, problem: Problem, tiling: Tiling, sizes: Sizes, room: int) -> Component:
    a, b = _split(product.a), list(map(_split, product.b))
    is_scaled = any(each.is_scaled for each in (a, *b))
    scale_bytes = is_scaled * (4 * _CHUNK * 2 * 64 * (tiling.slabs + 1) + 32)
    base = mainloop.hopper(problem, tiling, sizes, room - scale_bytes)
    segment = tiling.n // sizes.products
    if any(each.is_scaled for each in b):
        segment = math.gcd(segment // (1 + tiling.splits_head(problem.partner)), sizes.column_step)
    names = (_decoder(each.scale).name for each in (a, b[0], b[-1]))
    factors = FactorsOfB.of([each.scale for each in b], product.problem.b)
    return Component(
        instance("PromotingMainloop", base.instance, is_scaled, *names, segment),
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
    promotion = 25 * (tiling.consumers == 1) + 3 * tiling.slabs * (segments + tiling.slabs)
    return cost.nanoseconds(tiling, sizes, multiprocessors) + k_blocks * promotion
