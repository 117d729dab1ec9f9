"""The canonicalize pass."""

import math
from dataclasses import dataclass

import numpy as np
from xdsl.dialects import func
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import constant_array, element, rank, splat, static_shape, stretches, tensor_type
from opfuse.passes import raise_layers, rope, simplify_scans  # noqa: F401 (the rules call them)
from opfuse.passes.base import RulePass
from opfuse.passes.dimensions import resolve_dimensions, traced_shapes
from opfuse.reference.interpreter import evaluate_alone
from opfuse.rules.predicates import is_constant
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

MAX_FOLDED_ELEMENTS = 4096  # a larger constant would bloat the IR


@predicate
def moves_nothing(perm: list[int]) -> bool:
    return [axis % len(perm) for axis in perm] == list(range(len(perm)))


@predicate
def composed(first: list[int], then: list[int]) -> list[int]:
    return [first[axis] % len(first) for axis in then]


@predicate
def is_static(x: SSAValue) -> bool:
    return None not in static_shape(x)


@predicate
def is_given(x: SSAValue) -> bool:
    return not isinstance(x, OpResult) or is_constant(x)


@predicate
def keeps_shape(out: OpResult) -> bool:
    """Whether a view's result has its operand's type and, at every call, its sizes."""
    x = out.op.operands[0]
    one_unknown = static_shape(x).count(None) == 1 and 0 not in static_shape(x)
    if isinstance(out.op, opf.SliceOp):
        return out.type == x.type and static_shape(x)[out.op.axis_of(x)] is not None and out.op.option("step", 1) > 0
    is_plain = is_static(x) or one_unknown or isinstance(out.op, opf.BroadcastOp)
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


@predicate
def pins_a_one(spread: SSAValue, x: SSAValue) -> bool:
    """Whether the broadcast calls a `?` of x a static 1, which alone may stretch further."""
    return stretches(static_shape(spread)[rank(spread) - rank(x) :], static_shape(x))


@builder
def view_of(rewrite: Rewrite, out: OpResult, x: SSAValue) -> SSAValue:
    """x taken to `out`'s shape by the same kind of view, a reshape or a broadcast."""
    shapes, inner = rewrite.shapes, out.op.operands[0]
    assert isinstance(inner, OpResult)
    shapes.visit(inner.op)  # so that no size is asked of the view that goes
    shape = rewrite.result_shape()
    return (rewrite.reshape if isinstance(out.op, opf.ReshapeOp) else rewrite.broadcast)(x, shape, out.type)


def _folded(out: OpResult) -> np.ndarray | None:
    if not is_constant(*out.op.operands) or not is_static(out):
        return None
    if math.prod(size or 0 for size in static_shape(out)) > MAX_FOLDED_ELEMENTS:
        return None
    shapes = Shapes()
    shapes.visit(out.op)
    if shapes.requirements:  # its constant sizes do not fit, which is for the call to report
        return None
    return evaluate_alone(out.op, [constant_array(operand) for operand in out.op.operands])


@predicate
def can_fold(out: OpResult) -> bool:
    """Whether the op has small constant operands, and its type holds the result as well as a kernel would."""
    exact = _folded(out)
    if exact is None:
        return False
    with np.errstate(all="ignore"):
        held = exact.astype(element(out).dtype).astype(exact.dtype)
        return bool(np.allclose(held, exact, rtol=2.0**-23, atol=0, equal_nan=True))


@builder
def folded(rewrite: Rewrite, out: OpResult) -> SSAValue:
    contents = _folded(out)
    assert contents is not None
    return rewrite.constant(contents, out.type)


@predicate
def is_large_splat(x: SSAValue) -> bool:
    return rank(x) > 0 and splat(x) is not None


@builder
def scalar_of(rewrite: Rewrite, constant: SSAValue) -> SSAValue:
    number = splat(constant)
    assert number is not None
    return rewrite.constant(np.array(number), tensor_type((), element(constant)))


@dataclass(frozen=True)
class Canonicalize(RulePass):
    """Simplifies views, sizes and constants, and raises spelled-out activations, softmax and norms to their ops."""

    name = "canonicalize"
    RULES = ("canonicalize.rules", "raise_layers.rules", "simplify_scans.rules")

    def run(self, function: func.FuncOp) -> None:
        resolve_dimensions(function)
        super().run(function)
        resolve_dimensions(function)
