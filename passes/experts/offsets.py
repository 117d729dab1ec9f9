"""Recognises the offsets of a grouped product as a count of the ids that a sort orders."""

from collections.abc import Iterator, Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, make_constant, rank, static_shape, tensor_type
from opfuse.passes.common.progressions import progression_of
from opfuse.passes.experts.ranges import range_of
from opfuse.rules.predicates import constant_number
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I32, Kind

MAX_GROUPS = 4096
_HORIZON = 256  # the ops after a sort among which its grouped product is sought


def uncast(x: SSAValue) -> SSAValue:
    """Returns x from before any casts between integers that keep its values."""
    while isinstance(cast := x.owner, opf.CastOp) and Kind.FLOAT not in (element(x).kind, element(cast.x).kind):
        if range_of(x) != range_of(cast.x):
            break
        x = cast.x
    return x


def _elements(x: SSAValue) -> SSAValue:
    """Returns the earliest tensor that has the same elements as x, in any order and shape."""
    while True:
        op = (x := uncast(x)).owner
        if not isinstance(op, opf.ReshapeOp | opf.TransposeOp) and not (isinstance(op, opf.SortOp) and x is op.values):
            return x
        x = op.x


def _counted(counts: SSAValue | None, forwards: str, backwards: str) -> SSAValue | None:
    """Returns the ids of `sum(compare(ids, iota))`. The predicates are those for each order of the operands."""
    total = counts and uncast_counts(counts).owner
    if not isinstance(total, opf.ReduceOp) or total.option("kind") != "sum" or rank(total.x) != 2:
        return None
    test = uncast(total.x).owner
    if not isinstance(test, opf.TABLE_OPS["compare"]) or test.option("predicate") not in (forwards, backwards):
        return None
    ids, groups = test.operands[:: 1 if test.option("predicate") == forwards else -1]
    (along,), numbers = total.reduced_axes(), uncast(groups)
    own, others = ((1, 1, *static_shape(each))[-2:] for each in (ids, groups))
    if own[1 - along] != 1 or others[along] != 1:
        return None
    while isinstance(numbers.owner, opf.ReshapeOp):
        numbers = uncast(numbers.owner.x)
    is_iota = isinstance(numbers.owner, opf.IotaOp) and static_shape(numbers)[numbers.owner.axis_of(numbers)] != 1
    steps = progression_of(numbers)
    return ids if is_iota or (steps is not None and steps.start == 0 and sum(steps.steps) == 1) else None


def _without_zero(x: SSAValue) -> SSAValue | None:
    """Returns y of `concat(0, y)`."""
    joined = uncast(x).owner
    if not isinstance(joined, opf.ConcatOp) or len(joined.operands) != 2:
        return None
    zero, rest = joined.operands
    return rest if static_shape(zero) == (1,) and constant_number(zero) == 0 else None


def _counted_to_ends(offsets: SSAValue) -> SSAValue | None:
    """Returns the ids of `concat(0, sum(ids <= iota))`. Negative ones join the first group."""
    return _counted(_without_zero(uncast_counts(offsets)), "le", "ge")


def _summed(x: SSAValue | None) -> SSAValue | None:
    """Returns y of `cumsum(y)`."""
    scan = x and uncast_counts(x).owner
    return scan.x if isinstance(scan, opf.CumsumOp) and scan.exclusive is scan.reverse is None else None


def uncast_counts(x: SSAValue) -> SSAValue:
    """Returns x from before any casts among the types that hold a count of tokens."""
    while isinstance(x.owner, opf.CastOp) and element(x).bits >= 32 and element(x.owner.x).bits >= 32:
        x = x.owner.x
    return x


def _histogram_ids(offsets: SSAValue) -> SSAValue | None:
    """Returns the ids of `concat(0, cumsum(histogram(ids)))`, if none can be negative."""
    padded = _summed(offsets)
    counts = _without_zero(uncast_counts(padded)) if padded else _summed(_without_zero(offsets))
    count = counts and uncast_counts(counts).owner
    if not isinstance(count, opf.ScatterReduceOp) or count.option("kind") != "sum" or rank(count.x) != 1:
        return None
    are_ones = (constant_number(count.x), constant_number(count.updates)) == (0, 1) and element(count.x).bits >= 32
    is_whole = static_shape(count.indices) == static_shape(count.updates)
    return count.indices if are_ones and is_whole and range_of(count.indices).least >= 0 else None


def _offsets_for(sort: OpResult) -> Iterator[SSAValue]:
    """Yields the offsets of the grouped products after a sort that count its ids."""
    op, ids = sort.op.next_op, _elements(sort.op.operands[0])
    for _ in range(_HORIZON):
        if op is None:
            return
        if isinstance(op, opf.GroupedMatmulOp) and 1 < (static_shape(op.offsets)[0] or 0) <= MAX_GROUPS + 1:
            offsets = uncast_counts(op.offsets)
            counted = _counted(offsets, "lt", "gt") or _histogram_ids(offsets) or _counted_to_ends(offsets)
            is_later = all(sort.op.is_before_in_block(use.operation) for use in op.offsets.uses)
            if counted is not None and _elements(counted) is ids and is_later:
                yield op.offsets
        op = op.next_op


@predicate
def groups_a_product(sort: OpResult) -> bool:
    """Whether the sort orders a list of ids, and a grouped product's offsets count the same ids."""
    return rank(sort) == 1 and element(sort).kind is Kind.INTEGER and any(_offsets_for(sort))


def counting_sort(
    rewrite: Rewrite, ids: SSAValue, groups: int, positions: SSAValue | None = None
) -> kernel.CountingSortOp:
    """Inserts a kernel.counting_sort, whose permutations have the type of `positions`."""
    position = tensor_type(static_shape(ids), I32) if positions is None else positions.type
    types = [ids.type, position, position, tensor_type((groups + 1,), I32)]
    return rewrite.insert(kernel.CountingSortOp.of([ids], types, groups=groups))


@builder
def with_offsets(rewrite: Rewrite, sort: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a kernel.counting_sort, whose offsets replace those that were counted apart."""
    first, *others = dict.fromkeys(_offsets_for(sort))
    made = counting_sort(rewrite, sort.op.operands[0], (static_shape(first)[0] or 0) - 1, sort.op.results[1])
    for offsets in (first, *(each for each in others if each.type == first.type)):
        counted: SSAValue = made.offsets
        if (ids := _counted_to_ends(offsets)) is not None and range_of(ids).least < 0:
            zero = rewrite.insert(make_constant(0, tensor_type((1,), I32))).result
            counted = rewrite.op(opf.ConcatOp, zero, rewrite.op(opf.SliceOp, counted, axis=0, start=1), axis=0)
        rewrite.redirect(offsets, counted)
    return made.values, made.order
