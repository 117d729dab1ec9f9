"""The canonicalize pass, and what its rules ask about views."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import rank, static_shape
from opfuse.passes.canonicalize import (  # noqa: F401 (for the rules)
    constants,
    observers,
    raise_layers,
    raise_quantised,
    raise_windows,
    simplify_scans,
)
from opfuse.passes.common import rope  # noqa: F401 (the rules call it)
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.dimensions import resolve_dimensions, traced_shapes
from opfuse.rules.predicates import is_constant
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@predicate
def moves_nothing(perm: list[int]) -> bool:
    return [axis % len(perm) for axis in perm] == list(range(len(perm)))


@predicate
def composed(first: list[int], then: list[int]) -> list[int]:
    return [first[axis] % len(first) for axis in then]


@predicate
def is_argument_or_constant(x: SSAValue) -> bool:
    return not isinstance(x, OpResult) or is_constant(x)


@predicate
def keeps_shape(out: OpResult) -> bool:
    """Whether a view's result has its operand's type and, at every call, its sizes."""
    x = out.op.operands[0]
    one_unknown = static_shape(x).count(None) == 1 and 0 not in static_shape(x)
    if isinstance(out.op, opf.SliceOp):
        return out.type == x.type and static_shape(x)[out.op.axis_of(x)] is not None and out.op.option("step", 1) > 0
    is_plain = None not in static_shape(x) or one_unknown or isinstance(out.op, opf.BroadcastOp)
    return out.type == x.type and (is_plain or len(set(traced_shapes(out, x))) == 1)


@predicate
def only_adds_leading_ones(out: SSAValue, x: SSAValue) -> bool:
    padded = (1,) * (rank(out) - rank(x)) + static_shape(x)
    return padded == static_shape(out) and padded.count(None) <= 1 and 0 not in padded


@predicate
def is_spread_by(x: SSAValue, others: list[SSAValue]) -> bool:
    """Whether the other operands of an elementwise op would broadcast it to x's shape anyway."""
    shape, others = static_shape(x), [other for other in others if other is not x]
    if not others or max(map(rank, others)) < len(shape):
        return False
    spread = [(1,) * len(shape) + static_shape(other) for other in others]
    return all(size == 1 or any(sizes[axis] != 1 for sizes in spread) for axis, size in enumerate(shape, -len(shape)))


@predicate
def restores_axes(out: SSAValue, x: SSAValue, axes: list[int]) -> bool:
    """Whether `out` has x's shape with a 1 along each of the axes."""
    reduced = {axis % rank(x) for axis in axes}
    kept = tuple(1 if axis in reduced else size for axis, size in enumerate(static_shape(x)))
    return kept == static_shape(out) and kept.count(None) <= 1 and 0 not in kept


@builder
def view_of(rewrite: Rewrite, out: OpResult, x: SSAValue) -> SSAValue:
    """x taken to `out`'s shape by the same kind of view, a reshape or a broadcast."""
    shapes, inner = rewrite.shapes, out.op.operands[0]
    assert isinstance(inner, OpResult)
    shapes.visit(inner.op)  # so that no size is asked of the view that goes
    shape = rewrite.result_shape()
    return (rewrite.reshape if isinstance(out.op, opf.ReshapeOp) else rewrite.broadcast)(x, shape, out.type)


@dataclass(frozen=True)
class Canonicalize(RulePass):
    """Simplifies views, sizes and constants, and raises spelled-out layers and the decoding of weights to their ops."""

    name = "canonicalize"
    RULES = ("canonicalize.rules", "raise_layers.rules", "raise_quantised.rules", "simplify_scans.rules")

    def run(self, function: func.FuncOp) -> None:
        resolve_dimensions(function)
        super().run(function)
        resolve_dimensions(function)
