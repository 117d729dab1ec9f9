"""Merges a scan with the reductions and scans beside it, if their rows fit in registers."""

import math
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.kernel.rows import MAX_LENGTH, MAX_SORTED
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.values import rank
from opfuse.passes.common.base import RulePass
from opfuse.passes.elementwise.merge import SMALL_POINTS, kernel_of, merged_as, static_domain
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

_MAX_STEPS = 8


def _axes(y: OpResult) -> list[int]:
    op = kernel_of(y)
    return op.reduced_axes() if isinstance(op, kernel.Reduction) else [op.option("axis") % rank(y)]


@predicate
def holds_rows_of_both(out: OpResult, y: OpResult) -> bool:
    """Whether the two kernels work along one axis, at least one of them scans, and a kernel.rows can do it all."""
    both = kernel_of(y), kernel_of(out)
    steps = [inner for op in both for inner in op.body.block.ops if isinstance(inner, kernel.FoldOp | kernel.RowOp)]
    if rank(out) != rank(y) or _axes(out) != _axes(y) or len(_axes(y)) != 1 or len(steps) > _MAX_STEPS:
        return False
    folds = [each for each in steps if isinstance(each, kernel.FoldOp)]
    if (
        folds == steps
        or any(each.option("kind") in SEARCHES for each in folds)
        or any(op.option("reverse") for op in both)
    ):
        return False
    (axis,), domain = _axes(y), static_domain(both[0])
    most = MAX_SORTED if any(isinstance(each, kernel.SortedOp) for each in steps) else MAX_LENGTH
    is_innermost, points = set(domain[axis + 1 :]) <= {1}, math.prod(size or math.inf for size in domain)
    return 1 < (domain[axis] or 0) <= most and (is_innermost or points <= SMALL_POINTS)


@builder
def merged_in_rows(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    return merged_as(rewrite, out, y, kernel.RowsOp, axes=_axes(y))


class FuseRows(RulePass):
    """Makes kernel.rows. Only CUDA has that kernel, so lower-to-cuda runs this."""

    name = "fuse-rows"
    RULES = ("fuse_rows.rules",)
