"""The group-counters pass."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TypeGuard

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from opfuse.dialects import kernel
from opfuse.dialects.locations import fused_location
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import element, is_tensor, rank
from opfuse.passes.common.base import FunctionPass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import Kind

MAX_GROUP = 32  # results, whose parameters must fit one launch


class GroupCounters(FunctionPass):
    """Merges the maps that do integer arithmetic on scalar arguments into one.

    Each layer of a static KV cache has its own length. Finding its slots, and advancing it, would each take a launch.
    """

    name = "group-counters"
    SPANS_LAYERS = True

    def run(self, function: func.FuncOp) -> None:
        counters = [op for op in function.body.block.ops if _is_counter(op)]
        shapes = Shapes.of_function(function) if counters else Shapes()
        alike: dict[object, list[kernel.MapOp]] = {}
        for op in counters:
            alike.setdefault((op.domain(shapes), _is_only_returned(op)), []).append(op)
        for ops in alike.values():
            size = MAX_GROUP // max(len(op.results) for op in ops)
            for start in range(0, len(ops), size):
                _merge(ops[start : start + size], function)


def _is_counter(op: Operation) -> TypeGuard[kernel.MapOp]:
    """Whether the op is a map that makes integers of rank 0 or 1, at the point, from an argument of rank 0."""
    if not isinstance(op, kernel.MapOp):
        return False
    is_pointwise = not any(map(is_tensor, (*op.body.arguments, *op.body.yielded)))
    are_indices = all(rank(each) <= 1 and element(each).kind is Kind.INTEGER for each in op.results)
    reads_scalar = any(not isinstance(x.owner, Operation) and is_tensor(x) and not rank(x) for x in op.operands)
    return is_pointwise and are_indices and reads_scalar


def _is_only_returned(op: Operation) -> bool:
    return all(isinstance(use.operation, func.ReturnOp) for result in op.results for use in result.uses)


def _late_producers(op: Operation, anchor: Operation) -> Iterator[Operation]:
    """Yields the ops that give this one its operands, and are not before the anchor."""
    return (x.owner for x in op.operands if isinstance(x.owner, Operation) and not x.owner.is_before_in_block(anchor))


def _can_move(op: Operation, anchor: Operation) -> bool:
    return not any(late.operands for late in _late_producers(op, anchor))


def _first_place(group: Sequence[kernel.MapOp]) -> Operation:
    """Returns the first kernel that all the maps can precede, so that none parts a layer's norm from its product."""
    block = group[0].parent_block()
    assert block is not None
    earlier = takewhile(lambda op: op is not group[0], block.ops)
    kernels = (op for op in earlier if isinstance(op, kernel.KernelOp) and not _is_counter(op))
    return next((op for op in kernels if all(_can_move(each, op) for each in group)), group[0])


def _merge(group: Sequence[kernel.MapOp], function: func.FuncOp) -> None:
    """Replaces the maps by one, as early as it can be. If nothing reads them it comes last, and so writes in place."""
    anchor = function.get_return_op() if _is_only_returned(group[0]) else _first_place(group)
    assert anchor is not None
    group = [op for op in group if _can_move(op, anchor)]
    if not group or (len(group) == 1 and not anchor.is_before_in_block(group[0])):
        return
    for late in dict.fromkeys(late for op in group for late in _late_producers(op, anchor)):
        late.detach()
        Rewriter.insert_op(late, InsertPoint.before(anchor))
    rewrite = Rewrite(anchor)
    body = RegionBuilder(rewrite)
    yielded = [value for op in group for value in body.include(op.body)]
    types = [result.type for op in group for result in op.results]
    merged = body.finish(kernel.MapOp, yielded, types, group[0].domain(rewrite.shapes), location=fused_location(group))
    merge_equal_ops(merged.body.block)
    results = iter(merged.results)
    for op in group:
        Rewrite(op).replace(op, [next(results) for _ in op.results])


def ungroup_counters(function: func.FuncOp, most: int) -> None:
    """Splits such a map into ones with so many results at most, for a device whose kernels bind few buffers."""
    for op in list(function.body.block.ops):
        if len(op.results) > most and _is_counter(op):
            rewrite, results = Rewrite(op), list[SSAValue]()
            for start in range(0, len(op.results), most):
                body, part = RegionBuilder(rewrite), slice(start, start + most)
                yielded, types, domain = body.include(op.body)[part], op.result_types[part], op.domain(rewrite.shapes)
                results += body.finish(kernel.MapOp, yielded, types, domain, location=op.location).results
            rewrite.replace(op, results)
