"""Moves the cast of a scale or a bias into the epilogue that reads it."""

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, is_tensor, static_shape, tensor_type
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


def _cast_inputs(op: kernel.GemmOp) -> dict[SSAValue, opf.CastOp]:
    """Returns the epilogue's inputs that are a cast of a row, a column or a scalar, perhaps reshaped."""
    found = {}
    for value in op.epilogue.pointwise_inputs():
        cast = value.owner.x.owner if isinstance(value.owner, opf.ReshapeOp) else value.owner
        is_small = sum(size != 1 for size in static_shape(value)) <= 1 and 0 not in static_shape(value)
        if isinstance(cast, opf.CastOp) and is_tensor(cast.x) and is_small and not _is_computed(cast.x):
            found[value] = cast
    return found


def _is_computed(x: SSAValue) -> bool:
    """Returns whether a kernel gives x, in which its cast would be free."""
    while isinstance(x.owner, opf.ViewOp):
        x = x.owner.x
    return isinstance(x, OpResult)


@predicate
def reads_a_cast(y: OpResult) -> bool:
    assert isinstance(y.op, kernel.GemmOp)
    return y.op.is_open() and bool(_cast_inputs(y.op))


@builder
def with_casts_inside(rewrite: Rewrite, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a copy of the kernel.gemm whose epilogue casts those inputs itself."""
    op, body = y.op, RegionBuilder(rewrite)
    assert isinstance(op, kernel.GemmOp)
    products, known = [body.argument(each.type, "product") for each in op.epilogue.given], {}
    for value, cast in _cast_inputs(op).items():
        source, view = cast.x, value.owner
        if isinstance(view, opf.ReshapeOp):
            type = tensor_type(static_shape(value), element(source))
            source = rewrite.op(opf.ReshapeOp, source, *view.sizes, type=type)
        known[value] = body.make(opf.CastOp, [body.read(source)], element(value))
    yielded = body.include(op.epilogue, products, known)
    return body.finish(
        kernel.GemmOp, yielded, op.result_types, None, op.main_operands, op.location, **op.properties
    ).results
