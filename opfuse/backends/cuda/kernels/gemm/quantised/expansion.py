"""The launch of expansion.cuh, which stores a factor in full."""

from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import fitting
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor, FactorParams
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import UI8
from opfuse.support.errors import OpfuseError

_THREADS, _PATCHES_ACROSS, _PATCHES_ALONG = 256, 8, 32


class ExpansionParams(Struct):
    factor: Annotated[FactorParams, "typename Decoder::Params"]
    target: Annotated[Operand, "Operand<2>"]
    blocks_along_k: Divisor


def nanoseconds(factor: Factor) -> float:
    return (
        0 if factor.operand else 2000 + (factor.stored_bytes + factor.element.bytes_for(factor.lines * factor.k)) / 3500
    )


def stored(plan: Plan, factor: Factor) -> View:
    """Returns a view of the factor's elements, which takes a launch unless they are an operand's."""
    return factor.operand or expanded(plan, factor)


def expanded(plan: Plan, factor: Factor) -> View:
    """Adds the launch that stores the factor, and returns its view."""
    return factor.in_own_order(expanded_rows(plan, factor, factor.element.bits))


def expanded_rows(plan: Plan, factor: Factor, bits: int) -> View:
    """The same with K last. Integers of fewer than 8 `bits` are packed into bytes, if 8 divides K."""
    shape, element = (*factor.line_shape, factor.k * bits // factor.element.bits), UI8 if bits < 8 else factor.element
    target = plan.allocate_aligned_rows(shape, element)
    if max(factor.lines, factor.k) >= 2**30:
        raise OpfuseError(f"a quantised factor must have fewer than 2^30 rows and columns, got {factor.shape}")
    if target.count:
        depth = min(ALIGNMENT // factor.element.size, 8)
        heights = (4, 8, 2, 1) if factor.is_weight else (1,)
        decoders = fitting(factor, [(lines, depth) for lines in heights]) or fitting(factor, [(1, 1)])
        decoder = min(decoders, key=lambda each: each.loads_per_element * (1 + each.lines / 16))
        along = ceil_div(factor.k, _PATCHES_ALONG * decoder.depth)
        rows = Operand.of(plan.reshape(target, (factor.lines, shape[-1])), 2)
        plan.launch(
            "dequantize",
            "kernels/gemm/quantised/expansion.cuh",
            decoder.source,
            instance("Expansion", decoder.name, bits),
            blocks=along * ceil_div(factor.lines, _PATCHES_ACROSS * decoder.lines),
            threads=_THREADS,
            params=ExpansionParams(factor=factor.params(), target=rows, blocks_along_k=Divisor.of(along)),
        )
    return target
