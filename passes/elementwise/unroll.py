"""Unrolls a reduction of a few gathered elements, such as an adaptive pooling's window, into a kernel.map."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

from xdsl.ir import BlockArgument, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.affine import affine_forms
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.kernel.loads import loads_of
from opfuse.dialects.values import element, is_index, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import static_domain
from opfuse.rules.predicates import is_constant
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64, Kind

MAX_UNROLLED_POINTS = 32  # of a row
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@predicate
def gathers_short_rows(out: OpResult) -> bool:
    """Whether a reduction of floats gathers a few terms: single elements, or rows at fixed positions.

    A map's thread then shares the work on coordinates among them, and exchanges nothing with other threads.
    """
    op = out.op
    assert isinstance(op, kernel.ReduceOp)
    domain, axes, folds = static_domain(op), op.reduced_axes(), folds_of(op.body)
    if not 0 < math.prod(domain[axis] or 0 for axis in axes) <= MAX_UNROLLED_POINTS or len(folds) != 1:
        return False
    is_plain = folds[0].option("kind") in _COMBINERS and element(folds[0].x).kind is Kind.FLOAT
    last = max((axis for axis, size in enumerate(domain) if size != 1 and axis not in axes), default=-1)
    loads = [load.subscripts for load in loads_of(op.body, len(domain))]
    windows = [each for each in loads if any(set(axes) & set(subscript.axes) for subscript in each)]
    is_scalar = any(last in each[-1].axes and each[-1].follows != last for each in windows)
    indices = (value for value, _ in op.body.inputs() if is_tensor(value) and element(value).kind is Kind.INTEGER)
    are_fixed_rows = bool(windows) and last > max(axes) and all(map(is_constant, indices))
    return is_plain and (is_scalar or are_fixed_rows) and all(map(op.is_per_row, range(len(op.results))))


@predicate
def may_grow(out: SSAValue) -> bool:
    """Whether an elementwise op, which has no kernel yet, reads the value or a reshape of it."""
    readers = [use.operation for use in out.uses]
    return any(
        isinstance(x, opf.ElementwiseOp) or (isinstance(x, opf.ReshapeOp) and may_grow(x.result)) for x in readers
    )


@builder
def unrolled(rewrite: Rewrite, out: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a map that has a copy of each op for each point of the row on which it depends."""
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, kernel.ReduceOp)
    domain, axes, sizes = op.domain(rewrite.shapes), op.reduced_axes(), static_domain(op)
    forms, tensors = affine_forms(op.body, len(domain)), {held: value for value, held in op.body.inputs()}
    kept = [axis for axis in range(len(domain)) if axis not in axes]
    own = dict(zip(kept, body.coordinates(len(kept)), strict=True))
    copies = dict[tuple[SSAValue, tuple[int, ...]], SSAValue]()

    def coordinate(axis: int, point: dict[int, int]) -> SSAValue:
        return body.constant(point.get(axis, 0), I64) if axis in axes else own[axis]

    def at(value: SSAValue, point: dict[int, int]) -> SSAValue:
        key = value, tuple(point.get(axis, 0) for axis in axes if axis in forms[value].steps)
        if key not in copies:
            copies[key] = compute(value, point)
        return copies[key]

    def compute(value: SSAValue, point: dict[int, int]) -> SSAValue:
        if isinstance(value, BlockArgument):
            x = tensors[value]
            if is_tensor(value) or is_index(value) or not rank(x):
                return body.input(x, value.type)
            if set(axes) & set(forms[value].steps):
                return body.load_broadcast(x, [coordinate(axis, point) for axis in range(len(domain))])
            shape = (1,) * (len(domain) - rank(x)) + rewrite.shapes[x]
            return body.read(rewrite.reshape(x, [shape[axis] for axis in kept]))
        assert isinstance(value, OpResult)
        if isinstance(inner := value.op, kernel.IndexOp):
            return coordinate(inner.option("axis"), point)
        if isinstance(inner, kernel.FoldOp):
            row = (dict(zip(axes, each, strict=True)) for each in product(*(range(sizes[axis] or 0) for axis in axes)))
            terms = (body.cast(at(inner.x, each), element(value).compute) for each in row)
            total = reduce(lambda a, b: body(_COMBINERS[inner.option("kind")], a, b), terms)
            return body.cast(total, element(value))
        body.block.add_op(copy := inner.clone({operand: at(operand, point) for operand in inner.operands}))
        return copy.results[0]

    yielded = [at(value, {}) for value in op.body.yielded]
    types = [tensor_type([static_shape(x)[axis] for axis in kept], element(x)) for x in op.results]
    mapped = body.finish(kernel.MapOp, yielded, types, tuple(domain[axis] for axis in kept), location=op.location)
    rows = [1 if axis in axes else size for axis, size in enumerate(domain)]
    return [rewrite.reshape(new, rows, old.type) for new, old in zip(mapped.results, op.results, strict=True)]
