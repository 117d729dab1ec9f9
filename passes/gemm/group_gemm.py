"""The group-gemm pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import to_attribute
from opfuse.dialects.locations import fused_location
from opfuse.dialects.values import element, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.common.absorb import dependents_between, move_after
from opfuse.passes.common.base import FunctionPass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.gemm.projection import reshaped_epilogue
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.rules.rewrite import Rewrite

MAX_GROUP = 4  # each product adds its own main loop to the kernel, which lengthens its compile time
_WINDOW = 8  # candidates examined at a time, so that a long chain of dependent products does not take quadratic time


class GroupGemm(FunctionPass):
    """Merges independent products that share a left operand, such as Q, K and V, into one kernel.gemm."""

    name = "group-gemm"

    def run(self, function: func.FuncOp) -> None:
        for op in list(function.body.block.ops):
            if isinstance(op, kernel.GemmOp):
                _share_left_operand(op)
        by_left_operand: dict[object, list[kernel.GemmOp]] = {}
        for op in function.body.block.ops:
            if not isinstance(op, kernel.GemmOp) or op.has_factor_regions:
                continue
            if op.product_count == 1 and rank(op.b) == 2 and rank(op.a) >= 2:
                by_left_operand.setdefault((op.a, op.accumulator), []).append(op)
        for candidates in by_left_operand.values():
            while len(candidates) > 1:
                group = _independent(sorted(candidates[:_WINDOW], key=_BlockOrder))
                candidates[:_WINDOW] = [op for op in candidates[:_WINDOW] if op not in group]
                if len(group) > 1:
                    _merge(group)


def _share_left_operand(op: kernel.GemmOp) -> None:
    """Makes a product of a flattened tensor read it as another product does, with its rows split into several axes.

    Fusing rope leaves the Q and K projections reading their left operand unflattened. The V projection must read the
    same value to be grouped with them.
    """
    is_plain = op.separate is None and not op.has_factor_regions and rank(op.a) == rank(op.b) == 2
    if not is_plain or not (width := static_shape(op.a)[-1]) or not static_shape(op.b)[-1]:
        return
    if any(isinstance(inner, kernel.ScatterOp) and 0 in inner.option("axes") for inner in op.epilogue.block.ops):
        return
    source = op.a.owner.x if isinstance(op.a.owner, opf.ReshapeOp) else op.a
    reshapes = [use.operation.result for use in source.uses if isinstance(use.operation, opf.ReshapeOp)]
    for a in (source, *reshapes):
        is_shared = any(isinstance(use.operation, kernel.GemmOp) and use.index == 0 for use in a.uses)
        comes_first = a is source or (isinstance(a, OpResult) and a.op.is_before_in_block(op))
        if is_shared and comes_first and 2 < rank(a) <= 4 and static_shape(a)[-1] == width:
            _split_rows(op, a)
            return


def _split_rows(op: kernel.GemmOp, a: SSAValue) -> None:
    """Replaces a product of two matrices by one of `a`, which is its left operand with more axes for the rows."""
    rewrite, added, head = Rewrite(op), rank(a) - 2, op.option("heads", [0])[0]
    rewrite.shapes.visit(op)
    width = static_shape(op.b)[-1] or 0
    columns = (width // head, head) if head else (width,)
    shape = (*rewrite.shapes[a][:-1], *columns)
    body, elements = reshaped_epilogue(rewrite, op, (static_shape(op.a)[0], *columns), shape)
    for scatter in (inner for inner in body.block.ops if isinstance(inner, kernel.ScatterOp)):
        axes = scatter.option("axes")
        scatter.properties["axes"] = to_attribute([axis + added if axis > 0 else axis for axis in axes])
    types = [old.type if is_tensor(new) else tensor_type(shape, element(old)) for old, new in elements.items()]
    operands = [a, *op.factors[1:]]
    split = body.finish(kernel.GemmOp, list(elements.values()), types, None, operands, op.location, **op.properties)
    results = zip(op.results, split.results, strict=True)
    rewrite.replace(
        op,
        [new if new.type == old.type else rewrite.reshape(new, rewrite.shapes[old], old.type) for old, new in results],
    )


@dataclass(frozen=True)
class _BlockOrder:
    """A sort key that orders ops by their current position, which merging an earlier group may have changed."""

    op: Operation

    def __lt__(self, other: "_BlockOrder") -> bool:
        return self.op.is_before_in_block(other.op)


def _independent(candidates: Sequence[kernel.GemmOp]) -> list[kernel.GemmOp]:
    """Returns up to MAX_GROUP candidates, starting with the first, of which none depends on another's result."""
    group = [candidates[0]]
    for op in candidates[1:]:
        dependents = {each for member in group for each in (member, *dependents_between(member, op))}
        if len(group) < MAX_GROUP and not any(operand.owner in dependents for operand in op.operands):
            group.append(op)
    return group


def _merge(group: Sequence[kernel.GemmOp]) -> None:
    """Replaces the group by one kernel at the position of its last member.

    Ops in between that use an earlier member's results are moved after the new kernel.
    """
    rewrite = Rewrite(group[-1])
    dependents = {each for op in group[:-1] for each in dependents_between(op, group[-1])}
    body = RegionBuilder(rewrite)
    products = [body.argument(op.accumulator.type, "product") for op in group]
    heads = [op.option("heads", [0])[0] for op in group]
    merged = body.finish(
        kernel.GemmOp,
        [value for op, product in zip(group, products, strict=True) for value in body.include(op.epilogue, [product])],
        [result.type for op in group for result in op.results],
        main_operands=[group[0].a, *(op.b for op in group)],
        location=fused_location(group),
        products=len(group),
        separate=True,
        heads=heads if any(heads) else None,
    )
    merge_equal_ops(merged.body.block)
    move_after(merged, sorted(dependents, key=_BlockOrder))
    results = iter(merged.results)
    for op in group:
        rewrite.replace(op, [next(results) for _ in op.results])
