"""Finds KV heads that were repeated to match the query heads, which is how frameworks spell grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.sizes import Size, count
from opfuse.dialects.values import rank, static_shape
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@dataclass(frozen=True)
class _Repetition:
    broadcast: opf.BroadcastOp
    axis: int  # of the broadcast, along which each head repeats
    times: int
    merged: SSAValue  # the broadcast, reshaped
    head_axis: int  # of `merged`
    transposes: list[opf.TransposeOp]  # from `merged` on


def _find(x: SSAValue) -> _Repetition | None:
    head_axis, transposes = rank(x) - 2, list[opf.TransposeOp]()
    while isinstance(x.owner, opf.TransposeOp):
        transposes.insert(0, x.owner)
        head_axis, x = x.owner.permutation()[head_axis], x.owner.x
    source = x
    while isinstance(source.owner, opf.ReshapeOp):
        source = source.owner.x
    if not isinstance(broadcast := source.owner, opf.BroadcastOp):
        return None
    spread_shape, merged_shape = traced_shapes(source, x)
    before = (1,) * (rank(source) - rank(broadcast.x)) + static_shape(broadcast.x)
    heads, outer = static_shape(x)[head_axis], static_shape(x)[:head_axis]
    for axis, times in enumerate(static_shape(source)):
        if before[axis] == 1 and times is not None and times > 1:
            is_innermost = Size.of(count(spread_shape[axis + 1 :])) == Size.of(count(merged_shape[head_axis + 1 :]))
            if is_innermost and (set(outer) <= {1} if heads is None else heads % times == 0):
                return _Repetition(broadcast, axis, times, x, head_axis, transposes)
    return None


@predicate
def head_repeats(x: SSAValue) -> int:
    """Returns how many consecutive copies of each head a broadcast has made, or 1 if there is no such broadcast."""
    found = _find(x)
    return 1 if found is None else found.times


@builder
def distinct_heads(rewrite: Rewrite, x: SSAValue) -> SSAValue:
    found = _find(x)
    assert found is not None
    shape = list(traced_shapes(found.merged)[0])
    shape[found.head_axis] //= found.times
    distinct = rewrite.reshape(rewrite.op(opf.SliceOp, found.broadcast.result, axis=found.axis, stop=1), shape)
    for transpose in found.transposes:
        distinct = rewrite.op(opf.TransposeOp, distinct, **transpose.properties)
    return distinct


@builder
def with_operands(rewrite: Rewrite, *operands: SSAValue) -> Sequence[SSAValue]:
    """Returns the results of a copy of the matched op that has these operands."""
    copy = rewrite.root.clone()
    copy.operands = operands
    return rewrite.insert(copy, rewrite.root.location).results
