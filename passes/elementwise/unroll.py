"""Unrolls a reduction of a few gathered elements, such as an adaptive pooling's window, into a kernel.map."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

from xdsl.ir import BlockArgument, OpResult, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.kernel.affine import affine_forms
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.kernel.loads import loads_of
from opfuse.dialects.values import element, is_index, is_tensor
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import static_domain
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64, Kind

MAX_UNROLLED_POINTS = 32  # of a row
_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


@predicate
def gathers_short_rows(out: OpResult) -> bool:
    """Whether a reduction of floats has short rows of a static length, and gathers their elements one at a time.

    A map's thread then shares the work on coordinates among them, and exchanges nothing with other threads.
    """
    op = out.op
    assert isinstance(op, kernel.ReduceOp)
    domain, axes, folds = static_domain(op), op.reduced_axes(), folds_of(op.body)
    if not 0 < math.prod(domain[axis] or 0 for axis in axes) <= MAX_UNROLLED_POINTS or len(folds) != 1:
        return False
    is_plain = folds[0].option("kind") in _COMBINERS and element(folds[0].x).kind is Kind.FLOAT
    last = max((axis for axis, size in enumerate(domain) if size != 1 and axis not in axes), default=None)
    innermost = (load.subscripts[-1] for load in loads_of(op.body, len(domain)) if load.subscripts)
    is_scalar = any(last in each.axes and each.follows != last and set(axes) & set(each.axes) for each in innermost)
    return is_plain and is_scalar and all(map(op.is_per_row, range(len(op.results))))


@builder
def unrolled(rewrite: Rewrite, out: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a map that has a copy of each op for each point of the row on which it depends."""
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, kernel.ReduceOp)
    domain, axes, sizes = op.domain(rewrite.shapes), op.reduced_axes(), static_domain(op)
    forms, tensors = affine_forms(op.body, len(domain)), {held: value for value, held in op.body.inputs()}
    own, copies = body.coordinates(len(domain)), dict[tuple[SSAValue, tuple[int, ...]], SSAValue]()

    def coordinate(axis: int, point: dict[int, int]) -> SSAValue:
        return body.constant(point.get(axis, 0), I64) if axis in axes else own[axis]

    def at(value: SSAValue, point: dict[int, int]) -> SSAValue:
        key = value, tuple(point.get(axis, 0) for axis in axes if axis in forms[value].steps)
        if key not in copies:
            copies[key] = compute(value, point)
        return copies[key]

    def compute(value: SSAValue, point: dict[int, int]) -> SSAValue:
        if isinstance(value, BlockArgument):
            if is_tensor(value) or is_index(value) or not set(axes) & set(forms[value].steps):
                return body.input(tensors[value], value.type)
            return body.load_broadcast(tensors[value], [coordinate(axis, point) for axis in range(len(domain))])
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
    rows = tuple(1 if axis in axes else size for axis, size in enumerate(domain))
    return body.finish(kernel.MapOp, yielded, op.result_types, rows, location=op.location).results
