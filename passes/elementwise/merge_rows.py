"""Fusion of two reductions of the same rows."""

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.values import rank, static_shape
from opfuse.passes.common import absorb
from opfuse.passes.elementwise.merge import can_hold, kernel_of, merged, static_domain
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

MAX_FOLDS = 8  # each takes registers and shared memory


def reduced_axes(op: kernel.DomainKernel) -> list[int]:
    assert isinstance(op, kernel.ReduceOp)
    return op.reduced_axes()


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
