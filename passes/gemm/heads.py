"""The predicates and builders of fuse_heads.rules, which fuse a head's norm, rope and the cache append into a GEMM."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.gemm import MIN_REORDERED_HEAD
from opfuse.dialects.values import rank, static_shape
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.gemm.head_work import MAX_FOLDED_HEAD, HeadWork, Mismatch, find_projection
from opfuse.passes.gemm.projection import Projection, product_behind
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64


def _work_of(out: OpResult) -> HeadWork | None:
    with suppress(Mismatch):
        if found := find_projection(out):
            return HeadWork(out, *found)
    return None


@predicate
def splits_into_heads(out: SSAValue) -> bool:
    """Whether the value comes from a product whose columns are cut into heads of a static, even size, as it is."""
    return find_projection(out) is not None


@predicate
def joins_features(out: OpResult) -> bool:
    """Whether a concat is along the last axis of `out`, or along one that a reshape merges into that."""
    concat = out.op.x.owner if isinstance(out.op, opf.ReshapeOp) else out.op
    assert isinstance(concat, opf.ConcatOp)
    return concat.axis_of(concat.first) >= rank(out) - 1


@predicate
def has_short_heads(out: SSAValue) -> bool:
    """Whether a tile can hold a head. One head alone, with no axes but rows before it, is rather a model's width."""
    *_, heads, size = (None, None, *static_shape(out))
    is_turned = any(
        isinstance(op, opf.RopeOp) or (isinstance(op, opf.SliceOp) and op.axis_of(out) == rank(out) - 1)
        for op in (use.operation for use in out.uses)
    )
    return size is not None and size <= MAX_FOLDED_HEAD and (rank(out) > 3 or heads != 1 or is_turned)


@predicate
def sums_a_head(out: OpResult) -> bool:
    """Whether an elementwise op has an operand that is computed from sums over the heads of its product."""
    has_row = any(rank(each) == rank(out) and static_shape(each)[-1:] == (1,) for each in out.op.operands)
    return has_row and has_short_heads(out) and (work := _work_of(out)) is not None and work.folds > 0


@predicate
def is_cut(y: SSAValue) -> bool:
    return isinstance(y.owner, kernel.GemmOp) and y.owner.heads is not None


@predicate
def returns_long_heads(out: SSAValue) -> bool:
    is_returned = any(isinstance(use.operation, func.ReturnOp) for use in out.uses)
    return is_returned and rank(out) > 2 and (static_shape(out)[-1] or 0) >= MIN_REORDERED_HEAD


@predicate
def works_within_heads(out: OpResult) -> bool:
    """Whether each feature needs only its own element of the product, its partner's, and sums over its head."""
    return _work_of(out) is not None


@predicate
def has_room_for_heads(out: OpResult) -> bool:
    return (work := _work_of(out)) is not None and work.fits


@builder
def computed_in_epilogue(rewrite: Rewrite, out: OpResult) -> SSAValue:
    """Computes `out`, and the ops between it and its product, in that product's epilogue."""
    found = find_projection(out)
    assert found is not None
    projection, order = found
    result = projection.add_result(rewrite, projection.type_for(out), HeadWork(out, *found).build)
    is_in_order = order == tuple(range(len(order)))
    return result if is_in_order else rewrite.op(opf.TransposeOp, result, perm=[*order, len(order)])


@dataclass(frozen=True)
class _Append:
    """A put of a product's rows. `axes` is the `kernel.scatter`'s, and `rows` are the axes that the slots run over."""

    projection: Projection
    axes: list[int]
    rows: range


def _append_of(out: OpResult) -> _Append | None:
    put = out.op
    assert isinstance(put, opf.PutOp)
    view, order, axis = put.updates, list(range(rank(out))), put.axis_of(out)
    if isinstance(transpose := view.owner, opf.TransposeOp):
        view, order = transpose.x, transpose.permutation()
    if (result := product_behind(view)) is None:
        return None
    if is_cut(result) and order[axis] == 0 and rank(view) == 3:  # the rows may be flattened after rope
        whole, merged = Projection.of(result, rank(result)), rank(result) - 3
        if whole and whole.shape[-2:] == static_shape(view)[-2:]:
            return _Append(whole, [each + merged if each else kernel.SLOT_AXIS for each in order], range(merged + 1))
    for has_heads in (True, False):
        projection = Projection.of(view, rank(view), has_heads)
        if projection and order[axis] < rank(view) - 1 - has_heads:
            axes = [kernel.SLOT_AXIS if each == order[axis] else each for each in order]
            return _Append(projection, axes, range(order[axis], order[axis] + 1))
    return None


@predicate
def appends_rows(out: OpResult) -> bool:
    """Whether a put's slots run over rows of a product whose right operand is a matrix."""
    return _append_of(out) is not None


@predicate
def has_room_for_append(out: OpResult) -> bool:
    return (append := _append_of(out)) is not None and append.projection.has_room(out.op, inputs=2, ops=2)


@predicate
def come_first(out: OpResult, *others: SSAValue) -> bool:
    """Whether none of `others`, the other operands of a put, depends on the product whose rows it stores."""
    append = _append_of(out)
    assert append is not None
    dependents = append.projection.dependents(out.op)
    return append.projection.has_sizes_before(dependents) and not any(each.owner in dependents for each in others)


@builder
def stored_by_epilogue(rewrite: Rewrite, out: OpResult, pool: SSAValue, slots: SSAValue) -> SSAValue:
    """Makes the epilogue write each row of the product to its slot in `pool`, and returns the updated pool."""
    append = _append_of(out)
    assert append is not None
    projection, rows = append.projection, append.rows

    def store(body: RegionBuilder, elements: Mapping[SSAValue, SSAValue]) -> SSAValue:
        sizes = projection.sizes(rewrite)[: rows.stop] if len(rows) > 1 else rewrite.shapes[slots]
        slot = body.read(rewrite.reshape(slots, (*sizes, *[1] * (len(projection.shape) - rows.stop))))
        operands = [body.whole(pool), elements[product_behind(projection.view) or out], body.cast(slot, I64)]
        return body.add(kernel.ScatterOp.of(operands, [pool.type], axes=append.axes))

    return projection.add_result(rewrite, pool.type, store)
