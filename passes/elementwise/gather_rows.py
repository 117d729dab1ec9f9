"""Lets a reduction store only its folds, and its reader compute the points that it needs from those.

That suits a reader of few points, as a cross-entropy is of a log-softmax, and one that needs a kernel of its own.
"""

import math
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.values import element, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.common.absorb import MAX_RESULTS
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import computed_where_gathered, gathers_once, kernel_of, merged, static_domain
from opfuse.passes.elementwise.merge_rows import reduced_axes
from opfuse.passes.elementwise.recompute import computed_in_view, view_of_input
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64

_LEAST_RECOMPUTED = 1 << 20  # points; fewer stay in the cache, where storing them costs little
_BYTES_FOR_A_FOLD = 32  # of a row, so that its folds add little to the traffic


def _has_points_and_folds(y: OpResult) -> bool:
    producer = kernel_of(y)
    assert isinstance(producer, kernel.ReduceOp)
    return not producer.is_per_row(y.index) and 0 < len(folds_of(producer.body)) <= MAX_RESULTS


def _bytes(x: SSAValue) -> int:
    return element(x).bytes_for(math.prod(size or 0 for size in static_shape(x)))


@predicate
def is_cheaper_to_read_twice(y: OpResult) -> bool:
    """Whether a large result's reader would move fewer bytes if it computed y from the reduction's inputs and folds."""
    producer, domain = kernel_of(y), [size or 0 for size in static_domain(kernel_of(y))]
    if not _has_points_and_folds(y) or len(producer.results) > 1 or math.prod(domain) < _LEAST_RECOMPUTED:
        return False
    row = element(y).bytes_for(math.prod(domain[axis] for axis in reduced_axes(producer)))
    read = sum(_bytes(x) for x in producer.operands if is_tensor(x))
    return row >= _BYTES_FOR_A_FOLD * len(folds_of(producer.body)) and 2 * read < 3 * _bytes(y)


@predicate
def gathers_little(out: OpResult, y: OpResult) -> bool:
    """Whether the gather reads at most half of y's points, as far as static sizes tell.

    If reading the inputs twice is cheaper than storing y, a map may have half as many again, as a concat does.
    """
    points_read, points_written = (
        math.prod(1024 if size is None else size for size in static_domain(kernel_of(each))) for each in (out, y)
    )
    if isinstance(out.op, kernel.MapOp) and is_cheaper_to_read_twice(y):
        return 2 * points_read <= 3 * points_written
    return _has_points_and_folds(y) and 2 * points_read <= points_written


@predicate
def only_folds(out: OpResult) -> bool:
    """Whether the reduction stores nothing for each point."""
    assert isinstance(out.op, kernel.ReduceOp)
    return all(map(out.op.is_per_row, range(len(out.op.results))))


@predicate
def cuts_rows(out: OpResult, y: OpResult) -> bool:
    """Whether the slice has constant bounds, and takes several elements of each of the reduction's rows."""
    view = out.op
    assert isinstance(view, opf.SliceOp)
    axis = view.axis_of(y)
    return not view.bounds and axis in reduced_axes(kernel_of(y)) and (static_shape(out)[axis] or 0) > 1


@predicate
def only_reverses(out: OpResult, y: OpResult) -> bool:
    """Whether the slice has all of y's points. The map that computes it can then join the reduction again."""
    is_alone = _has_points_and_folds(y) and len(y.op.results) == 1
    return is_alone and all(static_shape(y)) and static_shape(out) == static_shape(y) == static_domain(kernel_of(y))


@builder
def computed_from_folds(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a reader that computes what it reads of y, after a reduction that stores only folds."""
    points = _points_from_folds(rewrite, y)
    reader = rewrite.insert(out.op.clone({y: points}), out.op.location).results[0]
    assert isinstance(reader, OpResult)
    if isinstance(reader.op, opf.SliceOp):
        return [computed_in_view(rewrite, reader, points)]
    is_gather = gathers_once(reader, points)
    return computed_where_gathered(rewrite, reader, points) if is_gather else merged(rewrite, reader, points)


def _points_from_folds(rewrite: Rewrite, y: OpResult) -> OpResult:
    """Inserts a reduction that stores y's folds, and a map that computes y from them. Returns the map's result."""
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
    return points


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
