"""Moves rows between the order of their tokens and that of their groups, which a kernel.counting_sort relates."""

import math
from dataclasses import dataclass

from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.passes.experts.offsets import MAX_GROUPS, counting_sort, uncast
from opfuse.passes.experts.ranges import range_of
from opfuse.rules.predicates import constant_number
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import Kind

_DEPTH = 16  # of the elementwise work through which a permutation moves


def sort_of(x: SSAValue, result: str) -> kernel.CountingSortOp | None:
    """Returns the kernel.counting_sort that has x as its result of that name, if one does."""
    sort = (x := uncast(x)).owner
    return sort if isinstance(sort, kernel.CountingSortOp) and getattr(sort, result) is x else None


@predicate
def is_order(x: SSAValue) -> bool:
    return sort_of(x, "order") is not None


@predicate
def is_inverse(x: SSAValue) -> bool:
    return sort_of(x, "inverse") is not None


@predicate
def has_row_for_each(x: SSAValue, positions: SSAValue) -> bool:
    return traced_shapes(x)[0][0] == traced_shapes(positions)[0][0]


@builder
def inverse_of(rewrite: Rewrite, order: SSAValue) -> SSAValue:
    sort = sort_of(order, "order")
    assert sort is not None
    return sort.inverse


def _gathered_rows(x: SSAValue) -> tuple[SSAValue, SSAValue] | None:
    """Returns the tensor and the list of indices, if x is a gather of rows."""
    take = x.owner
    is_of_rows = isinstance(take, opf.TakeOp) and take.axis_of(take.x) == 0 and rank(take.indices) == 1
    return (take.x, take.indices) if is_of_rows and isinstance(take, opf.TakeOp) else None


def _keeps_rows(op: object) -> bool:
    """Whether each row of the op's result comes from the same row of its operands."""
    if isinstance(op, opf.SliceOp):
        return op.axis_of(op.x) != 0 and not op.bounds
    if isinstance(op, opf.ReshapeOp):
        old, new = (static_shape(each)[1:] for each in (op.x, op.result))
        is_static = rank(op.x) and rank(op.result) and all((*old, *new))
        return bool(is_static) and math.prod(filter(None, old)) == math.prod(filter(None, new))
    return isinstance(op, opf.ElementwiseOp)


def _unshaped(x: SSAValue) -> SSAValue:
    while isinstance(x.owner, opf.ReshapeOp) and _keeps_rows(x.owner):
        x = x.owner.x
    return x


def _with_rows(op: Operation) -> list[SSAValue]:
    """Returns the operands that are not broadcast along the rows of the op's result."""
    if not isinstance(op, opf.ElementwiseOp):
        return [op.operands[0]]
    (result,), is_one_row = op.results, static_shape(op.results[0])[0] == 1
    return [x for x in op.operands if rank(x) == rank(result) and (is_one_row or static_shape(x)[0] != 1)]


@dataclass(frozen=True)
class _Permutation:
    """A gather of rows by a sort's order, or by its inverse."""

    sort: kernel.CountingSortOp
    is_inverse: bool

    def _undone(self, x: SSAValue) -> SSAValue | None:
        """Returns what x was gathered from, if this permutation gives that back."""
        if not self.is_inverse and x is self.sort.ids:
            return self.sort.values
        source, indices = _gathered_rows(x) or (x, x)
        is_opposite = source is not x and sort_of(indices, "order" if self.is_inverse else "inverse") is self.sort
        return source if is_opposite and has_row_for_each(source, indices) else None

    def cancels_in(self, x: SSAValue, depth: int = _DEPTH) -> bool:
        """Whether x is computed row by row from a gather that this permutation undoes."""
        if self._undone(x) is not None:
            return x is not self.sort.ids
        op = x.owner
        if not depth or not isinstance(op, Operation) or not _keeps_rows(op):
            return False
        return any(self.cancels_in(each, depth - 1) for each in _with_rows(op))

    def picks_by_id(self, x: SSAValue) -> bool:
        """Whether x is gathered from a table by indices that need no gather to be permuted."""
        gathered = _gathered_rows(_unshaped(x))
        return gathered is not None and self._undone(gathered[1]) is not None

    def applied(self, rewrite: Rewrite, x: SSAValue, done: dict[SSAValue, SSAValue]) -> SSAValue:
        """Returns x with its rows permuted, by gathers that come as early as they must to cancel."""
        op, gathered = x.owner, _gathered_rows(x)
        if (known := done.get(x) or self._undone(x)) is not None:
            return known
        if isinstance(op, Operation) and (self.cancels_in(x) or (_unshaped(x) is not x and self.picks_by_id(x))):
            moved = {each: self.applied(rewrite, each, done) for each in _with_rows(op)}
            done[x] = rewrite.insert(op.clone(moved), op.location).results[0]
        elif gathered is not None and self.picks_by_id(x):
            done[x] = rewrite.op(opf.TakeOp, gathered[0], self.applied(rewrite, gathered[1], done), axis=0)
        else:
            done[x] = rewrite.op(opf.TakeOp, x, self.sort.inverse if self.is_inverse else self.sort.order, axis=0)
        return done[x]


def _permutation(indices: SSAValue) -> _Permutation | None:
    sort = sort_of(indices, "order") or sort_of(indices, "inverse")
    return _Permutation(sort, is_inverse(indices)) if sort else None


@predicate
def cancels_a_permutation(x: SSAValue, indices: SSAValue) -> bool:
    permutation = _permutation(indices)
    return permutation is not None and has_row_for_each(x, indices) and permutation.cancels_in(x)


@builder
def permuted_early(rewrite: Rewrite, x: SSAValue, indices: SSAValue) -> SSAValue:
    permutation = _permutation(indices)
    assert permutation is not None
    return permutation.applied(rewrite, x, {})


def _resorting(rows: SSAValue) -> _Permutation | None:
    """Returns the permutation that takes rows back into their groups, if they were just gathered out of them."""
    gathered = _gathered_rows(_unshaped(rows))
    sort = gathered and sort_of(gathered[1], "inverse")
    return _Permutation(sort, is_inverse=False) if sort else None


@predicate
def is_unsorted_with_bias(out: OpResult, rows: SSAValue, bias: SSAValue) -> bool:
    order = _resorting(rows)
    are_whole = out.type == rows.type == bias.type
    return order is not None and are_whole and order.cancels_in(rows) and order.picks_by_id(bias)


@builder
def in_group_order(rewrite: Rewrite, out: OpResult, rows: SSAValue) -> SSAValue:
    order = _resorting(rows)
    assert order is not None
    return rewrite.op(opf.TakeOp, order.applied(rewrite, out, {}), order.sort.inverse, axis=0)


def repeated_order(indices: SSAValue) -> tuple[SSAValue, int] | None:
    """Returns the order and k, if the indices are `order / k`: the token of each sorted choice, for k to a token."""
    quotient = uncast(indices).owner
    if not isinstance(quotient, opf.TABLE_OPS["div"]) or not is_order(quotient.operands[0]):
        return None
    repeats = constant_number(quotient.operands[1])
    return (uncast(quotient.operands[0]), int(repeats)) if repeats is not None and 1 <= repeats < 2**31 else None


def _token_of_each_row(indices: SSAValue) -> tuple[SSAValue, int] | None:
    """The same, for a column of such indices that may be broadcast along the rows."""
    while isinstance(view := uncast(indices).owner, opf.BroadcastOp | opf.ReshapeOp):
        if rank(view.x) not in (1, 2) or (isinstance(view, opf.BroadcastOp) and rank(view.x) == 1):
            return None
        if isinstance(view, opf.ReshapeOp) and static_shape(view.result)[1:] != (1,):
            return None
        indices = view.x
    return repeated_order(indices)


@predicate
def adds_choices_to_tokens(x: SSAValue, indices: SSAValue, updates: SSAValue) -> bool:
    found = _token_of_each_row(indices) if rank(x) == 2 else None
    if found is None or not has_row_for_each(updates, found[0]):
        return False
    tokens, choices = traced_shapes(x, updates)
    return bool(tokens[0] * found[1] == choices[0])


@builder
def summed_by_token(rewrite: Rewrite, x: SSAValue, indices: SSAValue, updates: SSAValue) -> SSAValue:
    """Returns the sum of each token's rows of the updates, which are gathered back into the tokens' order."""
    found = _token_of_each_row(indices)
    assert found is not None
    (tokens, width), rows = rewrite.shapes[x], rewrite.op(opf.TakeOp, updates, inverse_of(rewrite, found[0]), axis=0)
    return rewrite.op(opf.ReduceOp, rewrite.reshape(rows, (tokens, found[1], width)), kind="sum", axes=[1])


def _chosen_weights(factor: SSAValue) -> tuple[SSAValue, SSAValue, bool] | None:
    """Returns the stack of weights, the ids, and whether they are transposed, if the factor is `weights[ids]`."""
    turned = factor.owner if isinstance(factor.owner, opf.TransposeOp) else None
    gathered = _gathered_rows(turned.x if turned else factor)
    if gathered is None or rank(factor) != 3 or (turned and list(turned.permutation()) != [0, 2, 1]):
        return None
    weights, ids = gathered
    return (weights, ids, turned is not None) if 0 < (static_shape(weights)[0] or 0) <= MAX_GROUPS else None


@predicate
def multiplies_chosen_weights(vectors: SSAValue, factor: SSAValue, axis: int) -> bool:
    """Whether a batch has one vector, of size 1 along `axis`, for each matrix that ids pick from a stack."""
    found = _chosen_weights(factor)
    if found is None or rank(vectors) != 3 or static_shape(vectors)[axis] != 1 or not has_row_for_each(vectors, factor):
        return False
    bounds, groups = range_of(found[1]), static_shape(found[0])[0] or 0
    is_in_range = 0 <= bounds.least <= bounds.most < groups  # a missing matrix is zeros, which do not hide a NaN
    return is_in_range or element(vectors).kind is not Kind.FLOAT


@builder
def as_grouped_product(rewrite: Rewrite, out: OpResult, vectors: SSAValue, factor: SSAValue, axis: int) -> SSAValue:
    found = _chosen_weights(factor)
    assert found is not None
    (weights, ids, is_turned), shape = found, rewrite.result_shape()
    groups, (rows, *matrix) = static_shape(weights)[0] or 0, rewrite.shapes[vectors]
    sorts = (use.operation for use in ids.uses if isinstance(use.operation, kernel.CountingSortOp))
    earlier = (each for each in sorts if each.option("groups") == groups and each.is_before_in_block(out.op))
    sort = next(earlier, None) or counting_sort(rewrite, ids, groups)
    a = rewrite.op(opf.TakeOp, rewrite.reshape(vectors, (rows, matrix[2 - axis])), sort.order, axis=0)
    b = weights if is_turned == (axis == 2) else rewrite.op(opf.TransposeOp, weights, perm=[0, 2, 1])
    type = tensor_type((static_shape(a)[0], static_shape(b)[2]), element(out))
    product = rewrite.op(opf.GroupedMatmulOp, a, b, sort.offsets, type=type)
    return rewrite.reshape(rewrite.op(opf.TakeOp, product, sort.inverse, axis=0), shape, out.type)
