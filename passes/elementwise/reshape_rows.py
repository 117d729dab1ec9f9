"""Fusion of kernels that a reshape separates."""

import math
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.sizes import Dim, Size, count
from opfuse.dialects.values import element, is_tensor, rank, static_shape, stretches, tensor_type
from opfuse.passes.common import absorb
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import (
    can_hold,
    count_gathers,
    ignores_shape,
    kernel_of,
    reads_its_target,
    static_domain,
)
from opfuse.passes.elementwise.merge_rows import reduced_axes
from opfuse.passes.elementwise.recompute import BYTE_COST, LAUNCH_COST
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64

_GATHER_COST = 20  # the instructions of a load whose coordinates take divisions


def _loads(out: OpResult, x: SSAValue) -> bool:
    return any(value is x and is_tensor(held) for value, held in kernel_of(out).body.inputs())


def _spans(op: kernel.DomainKernel, x: SSAValue) -> bool:
    """Whether the kernel's domain has x's shape, and nothing in it depends on how its points are numbered."""
    numbered = kernel.IndexOp | kernel.LoadOp | kernel.ScatterOp
    is_plain = not op.sizes() and not any(isinstance(inner, numbered) for inner in op.body.block.ops)
    searches = any(fold.option("kind") in SEARCHES for fold in folds_of(op.body))
    return is_plain and not searches and static_domain(op) == static_shape(x)


@predicate
def broadcasts_like(out: OpResult, reshaped: SSAValue, y: SSAValue) -> bool:
    """Whether the kernel reads `reshaped` only at the point, and broadcasting would put back the axes that it drops."""
    dropped = rank(y) - rank(reshaped)
    is_alike = rank(y) <= rank(out) and static_shape(y) == (*[1] * dropped, *static_shape(reshaped))
    return is_alike and not _loads(out, reshaped)


def _merged_axes(y: SSAValue, reshaped: SSAValue) -> list[int | None] | None:
    """Returns the axis of `reshaped` that each of y's becomes part of, or None for an axis of size 1.

    Returns None if the reshape splits an axis, since undoing that could copy an operand.
    """
    (before, after), found = traced_shapes(y, reshaped), []
    waiting = [axis for axis, size in enumerate(static_shape(reshaped)) if size != 1]
    group: list[Dim] = []
    for size, static in zip(before, static_shape(y), strict=True):
        if static != 1 and not waiting:
            return None
        found.append(None if static == 1 else waiting[0])
        if static != 1 and Size.of(count((*group, size))) == Size.of(after[waiting[0]]):
            group, waiting = [], waiting[1:]
        elif static != 1:
            group.append(size)
    return None if waiting else found


def _own_result(value: SSAValue, reshaped: SSAValue, y: OpResult) -> SSAValue | None:
    """Returns the result of y's kernel that `value` is to, as `reshaped` is to y; or None."""
    source = value.owner.x if reshaped is not y and isinstance(value.owner, opf.ReshapeOp) else value
    if source.owner is not y.op:
        return None
    if static_shape(value) == static_shape(reshaped) or source is value:
        is_alike = static_shape(source) == static_shape(y) and static_shape(value) == static_shape(reshaped)
        return source if is_alike else None
    # One for each row, such as the scale that the map divides by.
    axes = _merged_axes(y, reshaped) if rank(value) == rank(reshaped) else None
    if axes is None:
        return None
    pairs = zip(axes, static_shape(y), strict=True)
    spread = tuple(1 if axis is None or static_shape(value)[axis] == 1 else size for axis, size in pairs)
    return source if static_shape(source) == spread else None


def _other_inputs(out: OpResult, reshaped: SSAValue, y: OpResult) -> list[SSAValue]:
    return [x for x in kernel_of(out).body.pointwise_inputs() if rank(x) and _own_result(x, reshaped, y) is None]


@predicate
def can_follow(out: OpResult, reshaped: SSAValue, y: OpResult) -> bool:
    """Whether the map has one point for each element of y, and its other inputs can take y's shape as views."""
    reader = kernel_of(out)
    if static_shape(out) != static_shape(reshaped):
        return False
    if not _spans(reader, reshaped):
        return _only_drops_rows(reshaped, y) and _reads_at_its_points(reader, reshaped, y)
    if _merged_axes(y, reshaped) is not None:
        return True
    return not _other_inputs(out, reshaped, y) and not any(map(_is_reduced, reader.results))


def _only_drops_rows(reshaped: SSAValue, y: OpResult) -> bool:
    """Whether the sizes are static, and the reshape drops the reduced axes and no other."""
    axes, shape = reduced_axes(kernel_of(y)), static_shape(y)
    kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    return all(shape) and all(shape[axis] == 1 for axis in axes) and static_shape(reshaped) == kept


def _reads_at_its_points(reader: kernel.DomainKernel, reshaped: SSAValue, y: OpResult) -> bool:
    """Whether a map that uses its coordinates has the shape of `reshaped`, and gathers nothing of y's kernel."""
    loaded = (value for value, held in reader.body.inputs() if is_tensor(held))
    is_plain = not any(map(is_tensor, reader.body.yielded)) and static_domain(reader) == static_shape(reshaped)
    return is_plain and not any(_own_result(value, reshaped, y) for value in loaded)


def _is_reduced(x: SSAValue, depth: int = 3) -> bool:
    """Whether a reduction reads x, perhaps after elementwise work. It can take in x's map, with nothing stored."""
    readers = [use.operation for use in x.uses]
    steps = (each.results[0] for each in readers if isinstance(each, opf.ElementwiseOp | kernel.MapOp) and depth)
    is_read = any(isinstance(each, opf.ReduceOp | kernel.ReduceOp) for each in readers)
    return is_read or any(_is_reduced(each, depth - 1) for each in steps)


@predicate
def waits_for_rows(out: OpResult, reshaped: SSAValue, y: OpResult) -> bool:
    """Whether an operand of the map needs the reduction to finish first, other than its results in this shape."""
    later = {y.op, *absorb.dependents_between(y.op, out.op)}
    return any(x.owner in later and not (is_tensor(x) and _own_result(x, reshaped, y)) for x in out.op.operands)


@builder
def followed(rewrite: Rewrite, out: OpResult, reshaped: SSAValue, y: OpResult) -> Sequence[SSAValue]:
    """Moves a map into the reduction that gives y, and returns its results, reshaped as y was."""
    reader, producer = kernel_of(out), kernel_of(y)
    dependents = absorb.dependents_between(producer, reader)
    rewrite.shapes.visit(producer)
    if isinstance(reshaped.owner, opf.ReshapeOp):
        rewrite.shapes.visit(reshaped.owner)

    body = RegionBuilder(rewrite)
    at_point: dict[SSAValue, SSAValue] = dict(zip(producer.results, body.include(producer.body), strict=True))
    own = {x: result for x in reader.body.pointwise_inputs() if (result := _own_result(x, reshaped, y))}
    known = {x: at_point[result] for x, result in own.items()}
    known |= {x: body.read(_shaped_like(rewrite, x, reshaped, y)) for x in _other_inputs(out, reshaped, y)}
    absorbed = {reader, *(x.owner for x in own if x.owner is not producer and not absorb.is_read_elsewhere(x, reader))}
    keep = [result for result in producer.results if any(use.operation not in absorbed for use in result.uses)]

    at = None
    if not _spans(reader, reshaped):
        at = [each for axis, each in enumerate(body.coordinates(rank(y))) if axis not in reduced_axes(producer)]
    yielded = [*body.include(reader.body, known=known, at=at), *(at_point[result] for result in keep)]
    types = [tensor_type(static_shape(y), element(each)) for each in reader.results] + [each.type for each in keep]
    both = body.finish(
        kernel.ReduceOp, yielded, types, producer.domain(rewrite.shapes), (), producer.location, **producer.options()
    )
    for old, new in zip(keep, both.results[len(reader.results) :], strict=True):
        rewrite.redirect(old, new)
    absorb.move_after(both, dependents)
    pairs = zip(both.results, reader.results, strict=False)
    return [new if reshaped is y else rewrite.reshape(new, rewrite.shapes[reshaped], old.type) for new, old in pairs]


def _shaped_like(rewrite: Rewrite, x: SSAValue, reshaped: SSAValue, y: SSAValue) -> SSAValue:
    """Returns x, which broadcasts against `reshaped`, in the shape that broadcasts alike against y."""
    if reshaped is y:
        return x
    padded = (*[1] * (rank(reshaped) - rank(x)), *static_shape(x))
    varies = [axis is not None and padded[axis] != 1 for axis in _merged_axes(y, reshaped) or ()]
    shape = [size if is_kept else 1 for size, is_kept in zip(rewrite.shapes[y], varies, strict=True)]
    stated = [size if is_kept else 1 for size, is_kept in zip(static_shape(y), varies, strict=True)]
    return rewrite.reshape(x, shape, tensor_type(stated, element(x)))


@builder
def reading(rewrite: Rewrite, old: SSAValue, new: SSAValue) -> Sequence[SSAValue]:
    """Returns the results of a copy of the matched kernel that has `new` in place of its operand `old`."""
    return rewrite.insert(rewrite.root.clone({old: new}), rewrite.root.location).results


def _include_split(body: RegionBuilder, op: kernel.DomainKernel, whole: SSAValue, split: SSAValue) -> list[SSAValue]:
    """Copies the region of a kernel that has the shape of `whole` into one that has the shape of `split`."""
    inputs = (x for x in op.body.pointwise_inputs() if rank(x))
    return body.include(op.body, known={x: body.read(_shaped_like(body.rewrite, x, whole, split)) for x in inputs})


@predicate
def only_splits(reshaped: SSAValue, y: OpResult) -> bool:
    """Whether the reshape splits axes of a map's only result, so that it could split those of the inputs instead."""
    return len(y.op.results) == 1 and _spans(kernel_of(y), y) and _merged_axes(reshaped, y) is not None


@builder
def split_before(rewrite: Rewrite, reshaped: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Moves a reshape from the map's result to its inputs, and returns the new consumer's results."""
    rewrite.shapes.visit(y.op)
    rewrite.shapes.visit(reshaped.op)
    yielded = _include_split(body := RegionBuilder(rewrite), kernel_of(y), y, reshaped)
    moved = body.finish(kernel.MapOp, yielded, [reshaped.type], rewrite.shapes[reshaped], location=y.op.location)
    return reading(rewrite, reshaped, moved.results[0])


def _axes_before(reader: kernel.DomainKernel, reshaped: SSAValue, x: SSAValue) -> list[int]:
    """Returns the axes of x that make up the reduced axes of its reshape."""
    return [axis for axis, target in enumerate(_merged_axes(x, reshaped) or ()) if target in reduced_axes(reader)]


@predicate
def reduces_merged_axes(out: OpResult, reshaped: SSAValue, x: SSAValue) -> bool:
    """Whether the reshape only merges axes, and the kernel reduces one of those that it makes."""
    reader = kernel_of(out)
    return _spans(reader, reshaped) and len(_axes_before(reader, reshaped, x)) > len(reduced_axes(reader))


@builder
def reduced_unmerged(rewrite: Rewrite, out: OpResult, reshaped: OpResult, x: SSAValue) -> Sequence[SSAValue]:
    """Returns the results of a reduction that runs in x's own shape, reshaped to those that it had."""
    reader = kernel_of(out)
    assert isinstance(reader, kernel.ReduceOp)
    rewrite.shapes.visit(reshaped.op)
    rewrite.shapes.visit(reader)
    axes, yielded = (
        _axes_before(reader, reshaped, x),
        _include_split(body := RegionBuilder(rewrite), reader, reshaped, x),
    )
    points = static_shape(x)
    rows = [1 if axis in axes else size for axis, size in enumerate(points)]
    types = [tensor_type(rows if reader.is_per_row(each.index) else points, element(each)) for each in reader.results]
    moved = body.finish(kernel.ReduceOp, yielded, types, rewrite.shapes[x], (), reader.location, axes=axes)
    pairs = zip(moved.results, reader.results, strict=True)
    return [rewrite.reshape(new, rewrite.shapes[old], old.type) for new, old in pairs]


@predicate
def reads_merged_axes(out: OpResult, reshaped: SSAValue, x: SSAValue) -> bool:
    """Whether the reshape only merges axes, and the map has one point for each of its elements."""
    targets = [axis for axis in _merged_axes(x, reshaped) or () if axis is not None]
    has_its_points = static_domain(kernel_of(out)) == static_shape(reshaped) and not _loads(out, reshaped)
    return has_its_points and len(set(targets)) < len(targets)


@predicate
def gains_from_axes(out: OpResult, reshaped: SSAValue, x: SSAValue) -> bool:
    """Whether x is a broadcast, or comes from a map that the reader would merge with in x's own shape."""
    if not isinstance(x, OpResult) or not isinstance(x.op, kernel.MapOp):
        return isinstance(x.owner, opf.BroadcastOp)
    is_private = len(x.op.results) == 1 and x.has_one_use() and reshaped.has_one_use()
    can_merge = is_private and not absorb.is_scattered(x) and can_hold(out, x) and not reads_its_target(out, x)
    return can_merge and not ignores_shape(x) and static_domain(x.op) == static_shape(x)


@builder
def mapped_unmerged(rewrite: Rewrite, out: OpResult, reshaped: OpResult, x: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a map that runs in x's own shape, reshaped to those that it had."""
    reader, body = kernel_of(out), RegionBuilder(rewrite)
    for op in (x.op, reshaped.op, reader):
        rewrite.shapes.visit(op)
    at = [body.constant(0, I64)] * rank(reshaped)
    targets = _merged_axes(x, reshaped) or []
    for axis, (target, own) in enumerate(zip(targets, body.coordinates(rank(x)), strict=True)):
        if target is not None:
            is_first = targets.index(target) == axis
            at[target] = (
                own if is_first else body("add", body("mul", at[target], body.size(rewrite.shapes[x][axis])), own)
            )
    others = (each for each in reader.body.pointwise_inputs() if rank(each) and each is not reshaped)
    known = {each: body.read(_shaped_like(rewrite, each, reshaped, x)) for each in others}
    known[reshaped] = body.read(x.op.x if isinstance(x.op, opf.BroadcastOp) else x)
    yielded = body.include(reader.body, known=known, at=at)
    types = [each.type if is_tensor(each) else tensor_type(static_shape(x), element(each)) for each in yielded]
    moved = body.finish(kernel.MapOp, yielded, types, rewrite.shapes[x], (), reader.location)
    triples = zip(moved.results, reader.results, yielded, strict=True)
    return [new if is_tensor(own) else rewrite.reshape(new, rewrite.shapes[old], old.type) for new, old, own in triples]


@predicate
def merges_repeats(reshaped: SSAValue, spread: OpResult) -> bool:
    """Whether the sizes are static, and the reshape only merges axes, among them a broadcast one with another."""
    own, shape, targets = static_shape(spread.op.operands[0]), static_shape(spread), _merged_axes(spread, reshaped)
    if targets is None or not all((*own, *shape, *static_shape(reshaped))):
        return False
    repeats = [size == 1 for size in (*[1] * (len(shape) - len(own)), *own)]
    kinds = {(target, kind) for target, kind in zip(targets, repeats, strict=True) if target is not None}
    return len(kinds) > len({target for target, _ in kinds})


@builder
def reading_repeats(rewrite: Rewrite, reshaped: OpResult, spread: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a copy of the matched op, which reads a map that gathers the reshaped broadcast."""
    body, x = RegionBuilder(rewrite), spread.op.operands[0]
    sizes, targets = [size or 0 for size in static_shape(spread)], _merged_axes(spread, reshaped) or []
    own = body.coordinates(rank(reshaped))

    def coordinate(axis: int) -> SSAValue:
        if (target := targets[axis]) is None:
            return body.constant(0, I64)
        step = math.prod(sizes[later] for later in range(axis + 1, len(sizes)) if targets[later] == target)
        position = body("div", own[target], step) if step > 1 else own[target]
        return body("rem", position, sizes[axis]) if targets.index(target) < axis else position

    value = body.load_broadcast(x, [coordinate(axis) for axis in range(len(sizes))])
    domain = tuple(size or 0 for size in static_shape(reshaped))
    gathered = body.finish(kernel.MapOp, [value], [reshaped.type], domain, location=reshaped.op.location)
    return reading(rewrite, reshaped, gathered.results[0])


@predicate
def searches_all_of(out: OpResult, reshaped: SSAValue) -> bool:
    """Whether the reduction looks for a position among all the points of a vector."""
    reader = kernel_of(out)
    searches = any(fold.option("kind") in SEARCHES for fold in folds_of(reader.body))
    is_whole = rank(reshaped) == 1 and static_domain(reader) == static_shape(reshaped)
    return searches and is_whole and not _loads(out, reshaped)


@predicate
def gathers_from_all_of(out: OpResult, reshaped: OpResult) -> bool:
    """Whether a map loads once from a vector, at no more points than that has."""
    points, length = math.prod(size or math.inf for size in static_domain(kernel_of(out))), static_shape(reshaped)
    return (
        len(length) == 1 and count_gathers(out, reshaped, reshaped.op.operands[0]) == 1 and points <= (length[0] or 0)
    )


def _broadcast_inputs(y: OpResult) -> list[SSAValue]:
    return [x for x in kernel_of(y).body.pointwise_inputs() if rank(x) and stretches(static_shape(x), static_shape(y))]


@predicate
def is_cheap_to_flatten(y: OpResult) -> bool:
    """Whether the map has static sizes, and finding the coordinates of its inputs costs less than storing y does."""
    op, points = kernel_of(y), math.prod(size or 0 for size in static_shape(y))
    if not points or len(op.results) > 1 or absorb.is_scattered(y) or static_domain(op) != static_shape(y):
        return False
    loads = len(_broadcast_inputs(y)) + sum(isinstance(inner, kernel.LoadOp) for inner in op.body.block.ops)
    return loads * _GATHER_COST <= 2 * BYTE_COST * element(y).size + LAUNCH_COST / points


@builder
def flattened_before(rewrite: Rewrite, reshaped: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Computes a map over the one axis of its reshape, and returns the new consumer's results."""
    op, body, sizes = kernel_of(y), RegionBuilder(rewrite), [size or 0 for size in static_shape(y)]
    rewrite.shapes.visit(op)
    (position,), flat = body.coordinates(1), [math.prod(sizes)]
    at = [body("rem", body("div", position, math.prod(sizes[axis + 1 :])), size) for axis, size in enumerate(sizes)]
    known = {x: body.load_broadcast(x, at) for x in _broadcast_inputs(y)}
    whole = (x for x in op.body.pointwise_inputs() if rank(x) and x not in known)
    known |= {x: body.read(rewrite.reshape(x, flat)) for x in whole}
    yielded = body.include(op.body, known=known, at=at)
    moved = body.finish(kernel.MapOp, yielded, [reshaped.type], tuple(flat), location=op.location)
    return reading(rewrite, reshaped, moved.results[0])
