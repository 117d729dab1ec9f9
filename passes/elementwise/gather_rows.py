"""Fusion of a reduction with a gather that reads little of its result, as a cross-entropy reads a log-softmax."""

import math
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.values import element, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.common.absorb import MAX_RESULTS
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import computed_where_gathered, kernel_of, static_domain
from opfuse.passes.elementwise.merge_rows import reduced_axes
from opfuse.passes.elementwise.recompute import view_of_input
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64


@predicate
def gathers_little(out: OpResult, y: OpResult) -> bool:
    """Whether y has an element for each point, and the gather reads fewer of them, as far as static sizes tell."""
    producer = kernel_of(y)
    assert isinstance(producer, kernel.ReduceOp)
    if producer.is_per_row(y.index) or not 0 < len(folds_of(producer.body)) <= MAX_RESULTS:
        return False
    read, written = static_domain(kernel_of(out)), static_domain(producer)
    points_read, points_written = (
        math.prod(1024 if size is None else size for size in each) for each in (read, written)
    )
    return 2 * points_read <= points_written


@builder
def computed_from_folds(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a consumer that computes what it gathers, after a reduction that only stores its folds."""
    producer = kernel_of(y)
    folds: list[SSAValue] = [fold.result for fold in folds_of(producer.body)]
    rewrite.shapes.visit(producer)
    domain, axes = producer.domain(rewrite.shapes), reduced_axes(producer)

    def copy_region(body: RegionBuilder, copies: dict[SSAValue, SSAValue]) -> dict[SSAValue, SSAValue]:
        copies |= {held: body.input(value, held.type) for value, held in producer.body.inputs()}
        body.block.add_ops(op.clone(copies) for op in list(producer.body.block.ops)[:-1] if op.results[0] not in copies)
        return copies

    copies = copy_region(body := RegionBuilder(rewrite), {})
    totals = [body.convert(copies[fold], element(fold).compute) for fold in folds]
    rows = [1 if axis in axes else size for axis, size in enumerate(static_domain(producer))]
    types = [tensor_type(rows, element(total)) for total in totals]
    stored = body.finish(kernel.ReduceOp, totals, types, domain, (), producer.location, axes=axes).results

    body = RegionBuilder(rewrite)
    known = {fold: body.convert(body.read(total), element(fold)) for fold, total in zip(folds, stored, strict=True)}
    value = copy_region(body, known)[producer.body.yielded[0]]
    (points,) = body.finish(kernel.MapOp, [value], [y.type], domain, (), producer.location).results
    return computed_where_gathered(rewrite, rewrite.insert(out.op.clone({y: points})).results[0], points)


@predicate
def picks_one_of_each_row(out: OpResult, y: OpResult) -> bool:
    """Whether the slice leaves one element along the only axis that the reduction's only result is reduced over."""
    producer, view = kernel_of(y), out.op
    assert isinstance(producer, kernel.ReduceOp) and isinstance(view, opf.SliceOp)
    is_static = all(static_shape(y)) and not view.bounds and static_shape(y) == static_domain(producer)
    is_along_rows = reduced_axes(producer) == [view.axis_of(y)] and not producer.is_per_row(0)
    return is_static and is_along_rows and len(producer.results) == static_shape(out)[view.axis_of(y)] == 1


@builder
def picked_in_rows(rewrite: Rewrite, out: OpResult, y: OpResult) -> SSAValue:
    """Returns the result of a reduction that computes only that element of each row, after the same folds."""
    producer, view, body = kernel_of(y), out.op, RegionBuilder(rewrite)
    assert isinstance(view, opf.SliceOp)
    rewrite.shapes.visit(producer)
    axis, at = view.axis_of(y), body.coordinates(rank(y))
    at[axis] = body.constant(range(static_shape(y)[axis] or 0)[view.as_slice(())][0], I64)
    whole: dict[SSAValue, SSAValue] = {held: body.input(value, held.type) for value, held in producer.body.inputs()}
    picked = dict(whole)
    for value, held in producer.body.inputs():
        if is_tensor(value) and not is_tensor(held):
            picked[held] = body.read(view_of_input(rewrite, view, value))
    for step in list(producer.body.block.ops)[:-1]:
        body.block.add_op(step.clone(whole))
        if isinstance(step, kernel.FoldOp | kernel.IndexOp):
            picked[step.result] = whole[step.result] if isinstance(step, kernel.FoldOp) else at[step.option("axis")]
        else:
            body.block.add_op(step.clone(picked))
    value, domain = picked[producer.body.yielded[0]], producer.domain(rewrite.shapes)
    return body.finish(kernel.ReduceOp, [value], [out.type], domain, (), producer.location, axes=[axis]).results[0]
