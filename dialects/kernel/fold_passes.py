"""Groups the folds of a `kernel.reduce` into passes over the row, for any back end.

Folds that do not need each other's results share a pass. Two pairs of dependent folds can share one too, by an online
algorithm: a maximum with a sum of exponentials, and a sum with a sum of squared deviations.
"""

from typing import Literal, NamedTuple

from xdsl.ir import Operation, SSAValue

from opfuse.dialects.kernel.fused_region import FusedRegion
from opfuse.dialects.kernel.region_ops import FoldOp
from opfuse.dialects.values import element, is_index, splat
from opfuse.support.elements import Kind


class OnlinePair(NamedTuple):
    """`max(x)` and `sum(exp(x - centre))`, or `sum(x)` and `sum((x - centre) ** 2)`. The centre is one for each row."""

    kind: Literal["softmax", "variance"]
    first: FoldOp
    second: FoldOp
    centre: SSAValue


def folds_of(region: FusedRegion) -> list[FoldOp]:
    return [op for op in region.block.ops if isinstance(op, FoldOp)]


def needed_folds(region: FusedRegion) -> dict[SSAValue, set[FoldOp]]:
    """Maps each value to the folds that it depends on, directly or not."""
    needed: dict[SSAValue, set[FoldOp]] = {argument: set() for argument in region.block.args}
    for op in region.block.ops:
        found = {fold for operand in op.operands for fold in needed[operand]}
        needed.update((result, found | {op} if isinstance(op, FoldOp) else found) for result in op.results)
    return needed


def fold_passes(region: FusedRegion, online: bool) -> list[list[FoldOp | OnlinePair]]:
    """Returns the folds of each pass, in as few passes as their dependences allow."""
    needed = needed_folds(region)
    pairs = _online_pairs(region) if online else {}
    passes: list[list[FoldOp | OnlinePair]] = []
    pass_of: dict[FoldOp, int] = {}
    for fold in folds_of(region):
        if fold in pass_of:  # the second of a pair
            continue
        number = pass_of[fold] = max((pass_of[earlier] + 1 for earlier in needed[fold.x]), default=0)
        if fold in pairs:
            pass_of[pairs[fold].second] = number
        if number == len(passes):
            passes.append([])
        passes[number].append(pairs.get(fold, fold))
    return passes


def _online_pairs(region: FusedRegion) -> dict[FoldOp, OnlinePair]:
    """Returns the pairs, by their first fold."""
    needed, sources = needed_folds(region), region.sources()
    pairs: dict[FoldOp, OnlinePair] = {}
    for second in folds_of(region):
        term = second.x.owner
        if (
            second.option("kind") != "sum"
            or element(second.x).kind is not Kind.FLOAT
            or not isinstance(term, Operation)
        ):
            continue
        is_softmax = term.name == "opf.exp"
        difference = term.operands[0].owner if is_softmax or _is_square(term) else None
        if not isinstance(difference, Operation) or difference.name != "opf.sub":
            continue
        x, centre = difference.operands
        awaited = needed[centre] - needed[x]
        if len(awaited) != 1 or not all(map(is_index, sources[centre])):
            continue
        (first,) = awaited
        is_free = not any(first in (pair.first, pair.second) for pair in pairs.values())
        if is_free and first.x is x and first.option("kind") == ("max" if is_softmax else "sum"):
            pairs[first] = OnlinePair("softmax" if is_softmax else "variance", first, second, centre)
    return pairs


def _is_square(op: Operation) -> bool:
    if op.name == "opf.pow":
        return splat(op.operands[1]) == 2
    return op.name == "opf.mul" and op.operands[0] is op.operands[1]
