"""What fuse_gemm.rules asks about the scales of quantised tensors, on either side of an epilogue."""

from collections.abc import Sequence

from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, is_tensor, static_shape, tensor_type
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

_MAX_DEPTH = 12  # ops between an extreme and the scale that is computed from it


def _is_extreme(op: object) -> bool:
    return isinstance(op, opf.ReduceOp) and op.option("kind") in ("max", "min")


def _is_scale_of(scale: SSAValue, x: SSAValue, depth: int = _MAX_DEPTH) -> bool:
    """Returns whether the value is computed from an extreme of x."""
    op = scale.owner
    if isinstance(op, opf.ReduceOp) and _is_extreme(op):
        return _source(op.x) is _source(x)
    is_step = depth and isinstance(op, opf.ElementwiseOp | opf.ViewOp)
    return bool(is_step) and any(_is_scale_of(each, x, depth - 1) for each in op.operands)  # type: ignore[union-attr]


def _is_preparation(op: object) -> bool:
    is_widening = isinstance(op, opf.CastOp) and element(op.result).bits > element(op.x).bits
    return is_widening or isinstance(op, opf.ReshapeOp | opf.TABLE_OPS["abs"])


def _source(x: SSAValue) -> SSAValue:
    while isinstance(op := x.owner, Operation) and _is_preparation(op):
        x = op.operands[0]
    return x


def _quantises(op: Operation) -> bool:
    if _is_preparation(op):
        readers = [use.operation for use in op.results[0].uses if use.operation.name != "tensor.dim"]
        return bool(readers) and all(map(_quantises, readers))
    pairs = (op.operands, op.operands[::-1]) if op.name in ("opf.mul", "opf.div") else ()
    return _is_extreme(op) or any(_is_scale_of(scale, x) for x, scale in pairs)


@predicate
def only_quantises(out: OpResult) -> bool:
    """Whether the op only serves to find its operand's extremes, or to scale it by them.

    The reduction must read the product anyway. In the epilogue, the op would only add a wide copy of it to store.
    """
    return _quantises(out.op)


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
    return body.finish(kernel.GemmOp, yielded, op.result_types, None, op.factors, op.location, **op.properties).results
