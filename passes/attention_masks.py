"""Reads what a spelled-out attention's mask means."""

import math

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import constant_array, element, rank, static_shape
from opfuse.rules.predicates import constant_number
from opfuse.rules.vocabulary import predicate
from opfuse.support.elements import I1

# A fill this low hides a key, provided that its row keeps another.
LOW_FILL = -1e4
_KEY_IS_VISIBLE = {"ge": (-2, -1), "le": (-1, -2)}  # the axes of the two sides, in `query >= key`
_KEY_IS_HIDDEN = {"lt": (-2, -1), "gt": (-1, -2)}
_EXACT_COUNTS = {"i8": 2**7, "i16": 2**15, "f16": 2**11, "bf16": 2**8}


def _counted_axis(value: SSAValue) -> int | None:
    """The axis, from the end, along which the value is 0, 1, 2 and so on, if it is an iota under views."""
    op, shape = value.owner, static_shape(value)
    if isinstance(op, opf.IotaOp):
        axis = op.axis_of(value) - rank(value)
        is_exact = (
            element(value).name not in _EXACT_COUNTS or (shape[axis] or math.inf) <= _EXACT_COUNTS[element(value).name]
        )
        return axis if is_exact and shape[axis] != 1 else None
    if isinstance(op, opf.BroadcastOp):
        return _counted_axis(op.x)
    if isinstance(op, opf.ReshapeOp) and _counted_axis(op.x) is not None:
        varying = [at for at in range(-len(shape), 0) if shape[at] != 1]
        is_line = sum(size != 1 for size in static_shape(op.x)) == 1
        return varying[0] if is_line and len(varying) == 1 else None
    return None


def _diagonal(condition: SSAValue) -> bool | None:
    """True if the condition is `query >= key`, False if it is the opposite, and otherwise None."""
    op = condition.owner
    if isinstance(op, opf.BroadcastOp):
        return _diagonal(op.x)
    if isinstance(op, opf.TABLE_OPS["not"]):
        inner = _diagonal(op.operands[0])
        return None if inner is None else not inner
    if isinstance(op, opf.TABLE_OPS["compare"]):
        axes = tuple(map(_counted_axis, op.operands))
        if axes in (_KEY_IS_VISIBLE.get(op.option("predicate")), _KEY_IS_HIDDEN.get(op.option("predicate"))):
            return op.option("predicate") in _KEY_IS_VISIBLE
    contents = constant_array(condition)
    if contents is not None and contents.ndim >= 2 and min(contents.shape[-2:]) > 1:
        lower = np.tri(contents.shape[-2], contents.shape[-1], dtype=bool)
        return True if (contents == lower).all() else False if (contents != lower).all() else None
    return None


def _is_low(fill: SSAValue) -> bool:
    number = constant_number(fill)
    return number is not None and number <= LOW_FILL


@predicate
def hides_later_keys(condition: SSAValue | None, fill: SSAValue | None, keeps_if: bool) -> bool:
    """Whether a select, which keeps the score where the condition is `keeps_if`, is a causal mask."""
    return condition is not None and fill is not None and _is_low(fill) and _diagonal(condition) is keeps_if


@predicate
def is_causal_mask(mask: SSAValue) -> bool:
    """Whether a mask operand is true, or 0, exactly where the key is not after the query."""
    op = mask.owner
    if element(mask) is I1:
        return _diagonal(mask) is True
    if isinstance(op, opf.BroadcastOp):
        return is_causal_mask(op.x)
    if isinstance(op, opf.TABLE_OPS["select"]):
        condition, then, otherwise = op.operands
        ways = ((then, otherwise, True), (otherwise, then, False))
        return any(constant_number(zero) == 0 and hides_later_keys(condition, fill, way) for zero, fill, way in ways)
    contents = constant_array(mask)
    if contents is None or contents.ndim < 2 or min(contents.shape[-2:]) < 2:
        return False
    numbers = contents.astype(np.float64)
    return bool(
        np.where(np.tri(contents.shape[-2], contents.shape[-1], dtype=bool), numbers == 0, numbers <= LOW_FILL).all()
    )
