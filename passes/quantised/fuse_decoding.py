"""The fuse-decoding pass."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import OpResult, Region, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, tensor_type
from opfuse.passes.canonicalize.canonicalize import Canonicalize
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.general.cleanup import Cse, Dce, merge_equal_ops
from opfuse.passes.quantised.affine import Affine
from opfuse.passes.quantised.terms import Emitter
from opfuse.passes.quantised.tracing import Tracer, has_known_offset
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


def _is_outlined(factor: SSAValue) -> bool:
    """Returns whether the factor is the result of a kernel.decode, or a view of one."""
    while isinstance(factor.owner, opf.ViewOp) and has_known_offset(factor.owner):
        factor = factor.owner.x
    return isinstance(factor.owner, kernel.DecodeOp)


@predicate
def reads_decoded_factor(y: OpResult) -> bool:
    assert isinstance(y.op, kernel.GemmOp)
    return not y.op.has_factor_regions and any(map(_is_outlined, y.op.factors))


@builder
def with_factor_regions(rewrite: Rewrite, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a copy of the kernel.gemm, with a region in place of each kernel.decode that it reads."""
    op = y.op
    assert isinstance(op, kernel.GemmOp)
    factors, inputs = list(op.factors), list[SSAValue]()
    regions = [Region() for _ in op.regions[:-1]]
    for number, factor in enumerate(op.factors):
        if _is_outlined(factor):
            tracer, body = Tracer(factor), RegionBuilder(rewrite)
            shape = tracer.shape(factor)
            value = Emitter(body)(tracer.element_at(factor, Affine.point(shape)))
            regions[number], read = body.region([value])
            merge_equal_ops(regions[number].block)
            zero = rewrite.constant(0, tensor_type((), element(factor)))
            factors[number] = rewrite.broadcast(zero, shape, factor.type)
            inputs += read
    operands = [*factors, *op.grouping, *inputs, *(value for value, _ in op.epilogue.inputs())]
    fused = kernel.GemmOp.of(operands, op.result_types, *regions, op.epilogue.region.clone(), **op.properties)
    return rewrite.insert(fused, op.location).results


class FuseDecoding(RulePass):
    """Moves each kernel.decode into a region of the kernel.gemm that multiplies it. The epilogue is then final."""

    name = "fuse-decoding"
    RULES = ("fuse_decoding.rules",)

    def run(self, function: func.FuncOp) -> None:
        if any(isinstance(op, kernel.DecodeOp) for op in function.body.block.ops):
            super().run(function)
            for cleanup in (Canonicalize(), Cse(), Dce()):  # of the new views and sizes, since no pass follows
                cleanup.run(function)
