"""What simplify_scans.rules calls."""

from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@builder
def scan_of_concat(rewrite: Rewrite, totals: OpResult, zeros: SSAValue) -> SSAValue:
    (x,), (result,) = totals.op.operands, rewrite.root.results
    narrow = rewrite.constant(0, tensor_type(static_shape(zeros), element(x)))
    joined = rewrite.op(opf.ConcatOp, narrow, x, **rewrite.root.properties)
    return rewrite.insert(
        opf.CumsumOp.of([joined], [result.type], axis=totals.op.properties["axis"]), totals.op.location
    ).result


def _prefix_length(user: Operation, axis: int) -> int | None:
    """How many of the first places along the axis the op reads, if it reads no others."""
    if not isinstance(user, opf.SliceOp) or user.bounds or user.axis_of(user.x) != axis:
        return None
    part = user.as_slice([])
    is_prefix = not part.start and part.step in (None, 1) and part.stop is not None and part.stop >= 0
    return static_shape(user.result)[axis] if is_prefix else None


def _prefix_lengths(sort: Operation) -> list[int | None]:
    assert isinstance(sort, opf.SortOp)
    return [_prefix_length(use.operation, sort.sorted_axis()) for result in sort.results for use in result.uses]


@predicate
def is_sorted_descending(x: SSAValue) -> bool:
    """Whether x is either result of a descending sort."""
    return isinstance(x.owner, opf.SortOp) and x.owner.descending is not None


@predicate
def only_prefixes_are_read(sorted: OpResult) -> bool:
    return None not in _prefix_lengths(sorted.op)


@builder
def topk_for(rewrite: Rewrite, sorted: OpResult) -> SSAValue:
    """A topk that takes over the sort's uses. Gives its counterpart of `sorted`."""
    sort = sorted.op
    assert isinstance(sort, opf.SortOp)
    swap = list(range(rank(sort.x)))
    swap[sort.sorted_axis()], swap[-1] = swap[-1], swap[sort.sorted_axis()]
    early = Rewrite(sort)

    def swapped(x: SSAValue) -> SSAValue:
        return x if swap[-1] == len(swap) - 1 else early.op(opf.TransposeOp, x, perm=swap)

    x, k = swapped(sort.x), max(length or 0 for length in _prefix_lengths(sort))
    types = [tensor_type((*static_shape(x)[:-1], k), element(result)) for result in sort.results]
    topk = early.insert(opf.TopkOp.of([x], types, k=k))
    results = [swapped(result) for result in topk.results]
    rewrite.inserted += early.inserted
    rewrite.replace(sort, results)
    return results[sorted.index]
