"""Fusion of a reduction with other reductions, and with the maps that read it in another shape."""

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.sizes import Dim, Size, count
from opfuse.dialects.values import element, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.common import absorb
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import can_hold, kernel_of, merged, static_domain
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

MAX_FOLDS = 8  # each takes registers and shared memory


def reduced_axes(op: kernel.DomainKernel) -> list[int]:
    return sorted(normalize_axes(op.option("axes"), rank(op.results[0])))


def _loads(out: OpResult, x: SSAValue) -> bool:
    return any(value is x and is_tensor(held) for value, held in kernel_of(out).body.inputs())


@predicate
def has_same_rows(out: OpResult, y: OpResult) -> bool:
    """Whether two reductions reduce the same axes."""
    return rank(out) == rank(y) and reduced_axes(kernel_of(out)) == reduced_axes(kernel_of(y))


@predicate
def can_hold_folds(out: OpResult, y: OpResult) -> bool:
    """Whether one kernel has room for both reductions."""
    return can_hold(out, y) and sum(len(folds_of(kernel_of(each).body)) for each in (out, y)) <= MAX_FOLDS


def _sibling(out: OpResult, x: SSAValue) -> OpResult | None:
    """Returns a result of an earlier reduction that reads all of x along the same rows, and can join out's."""

    def reads_all(op: kernel.DomainKernel) -> bool:
        return x in op.body.pointwise_inputs() and static_shape(x) == static_domain(op)

    if not reads_all(reader := kernel_of(out)):
        return None
    others = {op for use in x.uses if isinstance(op := use.operation, kernel.ReduceOp) and op is not reader}
    op = reader.prev_op if others else None
    while op is not None and op is not x.owner:
        if op in others and reads_all(kernel_of(y := op.results[0])) and has_same_rows(out, y):
            is_apart = all(operand.owner is not op for operand in reader.operands)
            if is_apart and can_hold_folds(out, y) and not absorb.waits_for(out, y):
                return y
        op = op.prev_op
    return None


@predicate
def has_sibling(out: OpResult, x: SSAValue) -> bool:
    return _sibling(out, x) is not None


@builder
def merged_with_sibling(rewrite: Rewrite, out: OpResult, x: SSAValue) -> Sequence[SSAValue]:
    sibling = _sibling(out, x)
    assert sibling is not None
    return merged(rewrite, out, sibling)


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
    is_alike = source.owner is y.op and static_shape(source) == static_shape(y)
    return source if is_alike and static_shape(value) == static_shape(reshaped) else None


def _other_inputs(out: OpResult, reshaped: SSAValue, y: OpResult) -> list[SSAValue]:
    return [x for x in kernel_of(out).body.pointwise_inputs() if rank(x) and _own_result(x, reshaped, y) is None]


@predicate
def can_follow(out: OpResult, reshaped: SSAValue, y: OpResult) -> bool:
    """Whether the map has one point for each element of y, and its other inputs can take y's shape as views."""
    reader = kernel_of(out)
    if reader.sizes() or any(isinstance(op, kernel.IndexOp | kernel.LoadOp) for op in reader.body.block.ops):
        return False
    if not static_domain(reader) == static_shape(out) == static_shape(reshaped) or absorb.is_scattered(out):
        return False
    return not _other_inputs(out, reshaped, y) or _merged_axes(y, reshaped) is not None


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

    yielded = [*body.include(reader.body, known=known), *(at_point[result] for result in keep)]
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
