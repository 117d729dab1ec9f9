"""Turns `opf.reduce_window` into a kernel.stencil, and moves the map before it into its prologue."""

import math
from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.stencil import may_change_to
from opfuse.dialects.values import element, is_tensor, static_shape
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import kernel_of
from opfuse.passes.elementwise.recompute import LAUNCH_COST, cost_of
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

_TILE = 4  # windows along an axis that share their loads, as a rule
_PASS_COST = 32  # the instructions that a GPU runs in the time that it takes to store an element and load it again
_MAX_PROLOGUE_INPUTS = 4


@builder
def bare_stencil(rewrite: Rewrite, out: OpResult) -> SSAValue:
    """Inserts a kernel.stencil that computes only the reduce_window `out`, and returns its result."""
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, opf.ReduceWindowOp)
    reduced, options = body.argument(element(out).type, "reduced"), op.options() | {"weighted": op.weights is not None}
    return body.finish(kernel.StencilOp, [reduced], [out.type], None, op.operands, None, **options).results[0]


def _leading_input(out: OpResult, y: OpResult) -> SSAValue | None:
    """Returns an input of the map that can take y's place as the stencil's x."""
    op, inputs = out.op, kernel_of(y).body.pointwise_inputs()
    assert isinstance(op, kernel.StencilOp)
    whole = (x for x in inputs if static_shape(x) == static_shape(y))
    return next((x for x in whole if may_change_to(element(x), element(y), op.weighted is not None)), None)


@predicate
def suits_a_prologue(out: OpResult, y: OpResult) -> bool:
    """Whether the map has one result, reads only a few elements at its point, and one of them can stand in for it."""
    body = kernel_of(y).body
    is_plain = len(body.pointwise_inputs()) == len(y.op.operands) <= 1 + _MAX_PROLOGUE_INPUTS
    has_coordinates = any(isinstance(op, kernel.IndexOp) for op in body.block.ops)
    has_one_result = len(body.yielded) == 1 and not is_tensor(body.yielded[0])
    return is_plain and has_one_result and not has_coordinates and _leading_input(out, y) is not None


@predicate
def gains_from_prologue(out: OpResult, y: OpResult) -> bool:
    """Whether repeating the map's work where windows overlap costs less than its own kernel does."""
    op = out.op
    assert isinstance(op, kernel.StencilOp)
    if op.has_prologue or op.option("kind") == "argmax":  # a search must see rounded values
        return False
    repeats = math.prod(1 + max(each.reach + 1 - each.stride, 0) / (_TILE * each.stride) for each in op.windows())
    points = math.prod(size or math.inf for size in static_shape(y))
    return cost_of(kernel_of(y)) * (repeats - 1) <= _PASS_COST + LAUNCH_COST / points


@builder
def with_prologue(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    op, x, body = out.op, _leading_input(out, y), RegionBuilder(rewrite)
    assert isinstance(op, kernel.StencilOp) and x is not None
    given = body.argument(element(x).type, x.name_hint)
    prologue, inputs = body.region(body.include(kernel_of(y).body, known={x: given}))
    main = op.main_operand_count()
    operands = [x, *op.operands[1:main], *inputs, *op.operands[main:]]
    fused = op.of(operands, op.result_types, prologue, op.regions[-1].clone(), **op.properties)
    return rewrite.insert(fused, op.location).results
