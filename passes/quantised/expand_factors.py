"""The fallback for a back end whose products cannot decode their factors: each is stored in full first."""

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, tensor_type
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import BF16, F16


@predicate
def has_coded_factor(y: OpResult) -> bool:
    """Whether the kernel.gemm has a factor that a region computes, or one of FP8."""
    assert isinstance(y.op, kernel.GemmOp)
    return y.op.has_factor_regions or element(y.op.a).is_fp8


def _stored(rewrite: Rewrite, op: kernel.GemmOp, factor: SSAValue, region: kernel.FusedRegion | None) -> SSAValue:
    if region is None and not element(factor).is_fp8:
        return factor
    body = RegionBuilder(rewrite)
    value = body.read(factor) if region is None else body.include(region)[0]
    if element(value).is_fp8:
        value = body.make(opf.CastOp, [value], F16 if op.accumulator is F16 else BF16)  # both hold any FP8 value
    shape = rewrite.shapes[factor]
    return body.finish(kernel.MapOp, [value], [tensor_type(shape, element(value))], shape).results[0]


@builder
def with_stored_factors(rewrite: Rewrite, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a copy of the kernel.gemm that multiplies the results of a kernel.map for each factor."""
    op = y.op
    assert isinstance(op, kernel.GemmOp)
    factors = [_stored(rewrite, op, *pair) for pair in zip(op.factors, op.factor_regions(), strict=True)]
    operands = [*factors, *op.grouping, *(value for value, _ in op.epilogue.inputs())]
    plain = kernel.GemmOp.of(operands, op.result_types, op.epilogue.region.clone(), **op.properties)
    return rewrite.insert(plain, op.location).results


class ExpandFactors(RulePass):
    """Turns the regions on the factors of each kernel.gemm into kernel.map ops. Lowering runs it where it must."""

    name = "expand-factors"
    RULES = ("expand_factors.rules",)
