"""The route-experts pass."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.canonicalize.canonicalize import Canonicalize
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.progressions import Progression, progression_of
from opfuse.passes.experts.offsets import uncast
from opfuse.passes.experts.permutations import inverse_of
from opfuse.passes.general import unflatten  # noqa: F401 (the rules call it)
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import Kind


@predicate
def counts_rows(x: SSAValue) -> bool:
    """Whether x is the list 0, 1, 2 and so on."""
    if rank(x) != 1 or element(x).kind is not Kind.INTEGER or element(x).bits < 32:
        return False
    return isinstance(uncast(x).owner, opf.IotaOp) or progression_of(x) == Progression(0, (1,))


@builder
def cast_like(rewrite: Rewrite, x: SSAValue, model: SSAValue) -> SSAValue:
    return x if x.type == model.type else rewrite.op(opf.CastOp, x, type=model.type)


@builder
def sorted_order(rewrite: Rewrite, out: OpResult, order: SSAValue) -> Sequence[SSAValue]:
    """Returns what sorting a permutation gives: the positions, and its inverse."""
    sizes = [rewrite.index(size) for size in rewrite.shapes[order] if not isinstance(size, int)]
    positions = rewrite.op(opf.IotaOp, *sizes, axis=0, type=out.type)
    return positions, cast_like(rewrite, inverse_of(rewrite, order), out.op.results[1])


@predicate
def splits_only_rows(out: OpResult, rows: SSAValue) -> bool:
    shape = static_shape(out)
    return rank(rows) == 2 and len(shape) > 2 and shape[-2] != 1 and shape[-1] == (static_shape(rows)[1] or 0)


@builder
def gathered_in_shape(rewrite: Rewrite, out: OpResult, x: SSAValue, indices: SSAValue) -> SSAValue:
    type = tensor_type(static_shape(out)[:-1], element(indices))
    return rewrite.op(opf.TakeOp, x, rewrite.reshape(indices, rewrite.result_shape()[:-1], type), axis=0)


def picks_matrices(op: Operation) -> bool:
    return isinstance(op, opf.TakeOp) and (rank(op.x), rank(op.indices), op.axis_of(op.x)) == (3, 1, 0)


class RouteExperts(RulePass):
    """Gives a mixture of experts one kernel.counting_sort, and turns its permutations into gathers that fuse."""

    name = "route-experts"
    RULES = ("route_experts.rules",)

    def run(self, function: func.FuncOp) -> None:
        ops = function.body.block.ops
        if any(isinstance(op, opf.GroupedMatmulOp) or picks_matrices(op) for op in ops):
            for _ in range(2):  # the rules leave views and neutral operands between the ops that they match
                super().run(function)
                Canonicalize().run(function)
