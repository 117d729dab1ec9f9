"""The group-gemm pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation

from opfuse.dialects import kernel, opf
from opfuse.dialects.locations import fused_location
from opfuse.dialects.values import rank, static_shape
from opfuse.passes.common.absorb import dependents_between, move_after
from opfuse.passes.common.base import FunctionPass
from opfuse.passes.common.region_builder import Body
from opfuse.passes.gemm.through_reshape import can_cut_rows, with_rows_of
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.rules.rewrite import Rewrite

MAX_GROUP = 4  # each product adds its own main loop to the kernel, and to its compile time
_WINDOW = 8  # how many are tried together, which keeps a long chain of dependent products cheap


@dataclass(frozen=True)
class GroupGemm(FunctionPass):
    """Makes one kernel.gemm of the independent products that share a left operand, such as Q, K and V."""

    name = "group-gemm"

    def run(self, function: func.FuncOp) -> None:
        for op in list(function.body.block.ops):
            if isinstance(op, kernel.GemmOp):
                _share_left_operand(op)
        alike: dict[object, list[kernel.GemmOp]] = {}
        for op in function.body.block.ops:
            if isinstance(op, kernel.GemmOp) and op.own_arguments == 1 and rank(op.b) == 2 and rank(op.a) >= 2:
                alike.setdefault((op.a, op.block.args[0].type), []).append(op)
        for candidates in alike.values():
            while len(candidates) > 1:
                group = _independent(sorted(candidates[:_WINDOW], key=_Order))
                candidates[:_WINDOW] = [op for op in candidates[:_WINDOW] if op not in group]
                if len(group) > 1:
                    _join(group)


def _share_left_operand(op: kernel.GemmOp) -> None:
    """Rope makes the products for Q and K read their left operand unflattened, so V's must too."""
    flattened = op.a.owner
    if not isinstance(flattened, opf.ReshapeOp) or not can_cut_rows(op):
        return
    whole, width = flattened.x, static_shape(op.a)[-1]
    is_shared = any(isinstance(use.operation, kernel.GemmOp) and use.index == 0 for use in whole.uses)
    if is_shared and width and rank(whole) > 2 and static_shape(whole)[-1] == width:
        rewrite = Rewrite(op)
        rewrite.shapes.visit(flattened)
        rewrite.replace(
            op, [rewrite.reshape(with_rows_of(rewrite, op, whole), rewrite.result_shape(), op.result_types[0])]
        )


@dataclass(frozen=True)
class _Order:
    """A sort key for where ops stand now: joining an earlier group may have moved them."""

    op: Operation

    def __lt__(self, other: "_Order") -> bool:
        return self.op.is_before_in_block(other.op)


def _independent(candidates: Sequence[kernel.GemmOp]) -> list[kernel.GemmOp]:
    """The first, and those after it that need nothing of the others."""
    group = [candidates[0]]
    for op in candidates[1:]:
        later = {each for member in group for each in (member, *dependents_between(member, op))}
        if len(group) < MAX_GROUP and not any(operand.owner in later for operand in op.operands):
            group.append(op)
    return group


def _join(group: Sequence[kernel.GemmOp]) -> None:
    """The kernel stands where the last product did, and the earlier ones' readers move below it."""
    rewrite = Rewrite(group[-1])
    dependents = {each for op in group[:-1] for each in dependents_between(op, group[-1])}
    body = Body(rewrite)
    products = [body.argument(op.block.args[0].type, "product") for op in group]
    heads = [op.option("heads", [0])[0] for op in group]
    joined = body.finish(
        kernel.GemmOp,
        [value for op, product in zip(group, products, strict=True) for value in body.include(op, [product])],
        [result.type for op in group for result in op.results],
        own_operands=[group[0].a, *(op.b for op in group)],
        location=fused_location(group),
        products=len(group),
        separate=True,
        heads=heads if any(heads) else None,
    )
    merge_equal_ops(joined.block)
    move_after(joined, sorted(dependents, key=_Order))
    results = iter(joined.results)
    for op in group:
        rewrite.replace(op, [next(results) for _ in op.results])
