"""Finds the counting sorts that a call with one token can skip.

Sorting lets the tokens that chose an expert share its weights. One token's choices share nothing, so each can be a
group of its own, where it stands. The results are the same if sorted rows are read only in ways that undo the sort.
"""

import math
from collections.abc import Collection, Iterator

from xdsl.dialects import func, tensor
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import BlockArgument, Operation, SSAValue, Use

from opfuse.backends.base.token_rows import row_shape
from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, is_tensor, rank, static_shape
from opfuse.passes.common.dimensions import remembering_shapes, trace_sizes
from opfuse.support.elements import I32, I64

_MOST_CHOICES = 32  # a warp lists them


def mark_skippable_sorts(function: func.FuncOp) -> None:
    """Sets `unsorted_up_to` on each such sort and on its products. No pass keeps that, so lowering must follow."""
    with remembering_shapes():
        for sort in function.body.block.ops:
            if isinstance(sort, kernel.CountingSortOp) and (choices := _choices(sort.ids)):
                products = [op for use in _reads(sort.offsets) if isinstance(op := use.operation, kernel.GemmOp)]
                if products and _is_undone(sort, products):
                    for op in products:
                        main = op.main_operand_count()
                        op.operands = [*op.operands[:main], sort.ids, *op.operands[main:]]
                    for each in (sort, *products):
                        each.properties["unsorted_up_to"] = IntegerAttr(choices, 64)


def _choices(ids: SSAValue) -> int:
    """Returns how many ids each token has, or 0 if that is unknown or too many."""
    while isinstance(ids.owner, opf.ReshapeOp):
        ids = ids.owner.x
    row = row_shape(ids) if isinstance(ids.owner, kernel.RouteOp | kernel.SortOp) and rank(ids) > 1 else None
    return math.prod(row) if row and math.prod(row) <= _MOST_CHOICES else 0


def _reads(x: SSAValue) -> Iterator[Use]:
    return (use for use in x.uses if not isinstance(use.operation, tensor.DimOp))


def _is_undone(sort: kernel.CountingSortOp, products: Collection[kernel.GemmOp]) -> bool:
    """Whether only the products see the order, and all else reads their rows through the inverse."""
    rows = {result for op in products for result in op.results}
    allowed: set[tuple[Operation, int]] = set()  # the operands that may be in sorted order
    for op in products:
        offsets, *gathered = op.grouping
        by_row = [(x, held) for x, held in op.epilogue.inputs() if rank(x) == 2 and static_shape(x)[0] != 1]
        follows_order = gathered == [sort.order] if gathered else op.a in rows
        scatters = any(map(is_tensor, op.epilogue.yielded))
        if offsets is not sort.offsets or not follows_order or scatters or any(x not in rows for x, _ in by_row):
            return False
        positions = [*range(len(op.factors), op.main_operand_count()), *([] if gathered else [0])]
        allowed |= {(op, each) for each in (*positions, *(op.epilogue.position_of(held) for _, held in by_row))}

    places = _places(sort.inverse)
    if places is None:
        return False
    gathers: set[Operation] = set()
    for x in (sort.values, sort.order, sort.offsets, *rows):
        for use in (use for use in _reads(x) if (use.operation, use.index) not in allowed):
            held = _argument_for(use)
            if x not in rows or held is None:
                return False
            gathers.update(each.operation for each in held.uses)
    are_by_place = all(isinstance(op, kernel.LoadOp) and op.coordinates[0] in places for op in gathers)
    casts = {place.owner for place in places if isinstance(place.owner, opf.CastOp)}
    uses = (use for place in places for use in place.uses if use.operation not in casts)
    return are_by_place and all(use.operation in gathers and use.index == 1 for use in uses)


def _argument_for(use: Use) -> BlockArgument | None:
    """Returns what stands for the operand in the body of a map or a reduction."""
    op = use.operation
    if not isinstance(op, kernel.MapOp | kernel.ReduceOp) or use.index not in op.body.positions:
        return None
    return op.body.arguments[op.body.positions.index(use.index)]


def _places(inverse: SSAValue) -> set[SSAValue] | None:
    """Returns the values in kernels' bodies that are elements of the inverse, or None if anything else reads it."""
    views, found = [inverse], list[SSAValue]()
    for use in (use for view in views for use in _reads(view)):
        if isinstance(use.operation, opf.ReshapeOp):
            views.append(use.operation.result)
        elif (held := _argument_for(use)) is None:
            return None
        elif not is_tensor(held):
            found.append(held)
        elif all(_is_in_bounds(each.operation, use) for each in held.uses):
            found += [each.operation.results[0] for each in held.uses]
        else:
            return None
    for use in (use for place in found for use in place.uses):
        if isinstance(use.operation, opf.CastOp) and element(use.operation.result) in (I32, I64):
            found.append(use.operation.result)
    return set(found)


def _is_in_bounds(load: Operation, of: Use) -> bool:
    """Whether the op is a load at the point's coordinates, along axes that are as long as the tensor's."""
    op, x = of.operation, of.operation.operands[of.index]
    assert isinstance(op, kernel.DomainKernel)
    if not isinstance(load, kernel.LoadOp) or not all(isinstance(at.owner, kernel.IndexOp) for at in load.coordinates):
        return False
    shapes = trace_sizes(x, *op.results)
    spans = (op.domain(shapes)[at.owner.option("axis")] for at in load.coordinates)  # type: ignore[union-attr]
    return list(map(Size.of, spans)) == list(map(Size.of, shapes[x]))
