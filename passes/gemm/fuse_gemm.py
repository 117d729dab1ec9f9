"""The fuse-gemm pass."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.locations import fused_location
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.canonicalize import canonicalize  # noqa: F401 (the rules call it)
from opfuse.passes.common import quantising  # noqa: F401 (the rules call it)
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_REGION_OPS, is_read_elsewhere
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.gemm import grouped, heads, input_casts, split_columns, through_reshape  # noqa: F401 (for rules)
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import BF16, F16, F32, Element

_LONGEST_SHORT_DOT = 128


def finish_product(body: RegionBuilder, yielded: SSAValue, factors: Sequence[SSAValue]) -> SSAValue:
    """Inserts the kernel.gemm that replaces the matched product, which may be grouped, and returns its result."""
    root = body.rewrite.root
    offsets = [root.offsets] if isinstance(root, opf.GroupedMatmulOp) else []
    operands = [*factors, *offsets]
    return body.finish(kernel.GemmOp, [yielded], root.result_types, None, operands, grouped=bool(offsets)).results[0]


@builder
def bare_gemm(rewrite: Rewrite, a: SSAValue, b: SSAValue) -> SSAValue:
    """Inserts a kernel.gemm of a and b whose epilogue yields the product unchanged, and returns its result."""
    body = RegionBuilder(rewrite)
    product = body.argument(element(rewrite.root.results[0]).type, "product")
    return finish_product(body, product, [a, b])


@predicate
def has_short_dots(out: OpResult) -> bool:
    """Whether a matmul of stored floats multiplies rows by a vector whose length is short and static."""
    a, v = out.op.operands
    is_plain = element(a) in (F16, BF16, F32) and not any(isinstance(x.owner, kernel.DecodeOp) for x in (a, v))
    return is_plain and rank(v) == 1 < rank(a) and 0 < (static_shape(v)[0] or 0) <= _LONGEST_SHORT_DOT


@builder
def sum_of_products(rewrite: Rewrite, a: SSAValue, v: SSAValue) -> SSAValue:
    """Inserts the ops that compute the matched product of rows and a vector, in the type in which it accumulates."""
    result = element(rewrite.root.results[0])

    def cast(x: SSAValue, to: Element) -> SSAValue:
        return x if element(x) is to else rewrite.op(opf.CastOp, x, type=tensor_type(static_shape(x), to))

    products = rewrite.op(opf.TABLE_OPS["mul"], cast(a, result.compute), cast(v, result.compute))
    return cast(rewrite.op(opf.ReduceOp, products, kind="sum", axes=[rank(a) - 1]), result)


def _reaches_reduction(value: SSAValue, steps: int = 3) -> bool:
    readers = [use.operation for use in value.uses]
    return any(isinstance(op, opf.ReduceOp) for op in readers) or any(
        steps and isinstance(op, opf.ElementwiseOp) and _reaches_reduction(op.results[0], steps - 1) for op in readers
    )


def _comes_from_reduction(value: SSAValue, x: SSAValue, steps: int = 8, is_reduced: bool = False) -> bool:
    op = value.owner
    if value is x or not steps or not isinstance(op, opf.ElementwiseOp | opf.ReduceOp):
        return value is x and is_reduced
    is_reduced |= isinstance(op, opf.ReduceOp)
    return any(_comes_from_reduction(operand, x, steps - 1, is_reduced) for operand in op.operands)


@predicate
def belongs_to_reduction(out: OpResult, x: SSAValue) -> bool:
    """Whether an op on x is a step of a norm that is spelled out. In an epilogue it would only store more."""
    if any(_comes_from_reduction(operand, x) for operand in out.op.operands if operand is not x):
        return True
    widens = isinstance(out.op, opf.CastOp) and element(x).bits < element(out).bits
    is_unary = all(operand is x or not rank(operand) for operand in out.op.operands)
    return is_unary and (widens or is_read_elsewhere(x, out.op)) and _reaches_reduction(out)


@predicate
def can_pair(out: OpResult, y: OpResult, z: OpResult) -> bool:
    """Whether the kernels that compute y and z can be merged into one that also computes `out`.

    Each must have one product and one result, and neither may scatter or split its columns into heads. The products
    must have one type, and the two epilogues together must stay within the limits on inputs and ops.
    """
    pair = [op for op in (y.op, z.op) if isinstance(op, kernel.GemmOp) and op.product_count == len(op.results) == 1]
    if len(pair) != 2 or not all(op.is_open() and op.heads is None for op in pair):
        return False
    if len({(op.accumulator, *op.grouping, op.option("repeats")) for op in pair}) > 1:
        return False
    inputs = sum(len(op.epilogue.arguments) for op in pair) + len(out.op.operands) - 2
    return inputs <= MAX_INPUTS and sum(len(op.epilogue.block.ops) for op in pair) < MAX_REGION_OPS


@builder
def paired(rewrite: Rewrite, y: OpResult, z: OpResult) -> SSAValue:
    """Replaces the kernels of y and z by one kernel with both products and both epilogues, and returns the new y."""
    pair = [op for op in (y.op, z.op) if isinstance(op, kernel.GemmOp)]
    body = RegionBuilder(rewrite)
    products = [body.argument(op.accumulator.type, "product") for op in pair]
    yielded = [body.include(op.epilogue, [product])[0] for op, product in zip(pair, products, strict=True)]
    operands = [pair[0].a, pair[0].b, pair[1].b, *pair[0].grouping]
    options = {"products": 2, **pair[0].grouping_options()}
    merged = body.finish(kernel.GemmOp, yielded, [y.type, z.type], None, operands, fused_location(pair), **options)
    for op, result in zip(pair, merged.results, strict=True):
        rewrite.replace(op, [result])
    return merged.results[0]


class FuseGemm(RulePass):
    """Makes each matmul a kernel.gemm, and fuses the ops that follow it into the kernel's epilogue."""

    name = "fuse-gemm"
    RULES = ("grouped.rules", "fuse_gemm.rules", "fuse_heads.rules")

    def run(self, function: func.FuncOp) -> None:
        super().run(function)
        # Each epilogue has made its own copy of rope's tables, which would become a kernel of its own.
        if any(isinstance(op, opf.TakeOp | opf.ConcatOp) for op in function.body.block.ops):
            merge_equal_ops(function.body.block, except_for=(kernel.KernelOp,))
