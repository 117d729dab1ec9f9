"""Reads what an attention's mask means."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import constant_array, element, static_shape, tensor_type
from opfuse.passes.attention.layouts import Layout, Sizes, before, broadcast_from, own_layout
from opfuse.rules.predicates import constant_number
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I1, Array

_HIDING_BIAS = -1e38  # as finfo.min of f32 or bf16: only scores at the ends of their range could outweigh it
_QUERY, _KEY = (-2,), (-1,)  # as `own_layout` names a mask's last two axes
_KEY_IS_VISIBLE = {"ge": (_QUERY, _KEY), "le": (_KEY, _QUERY)}
_KEY_IS_HIDDEN = {"lt": (_QUERY, _KEY), "gt": (_KEY, _QUERY)}
_EXACT_COUNTS = {"i8": 2**7, "i16": 2**15, "f16": 2**11, "bf16": 2**8}  # how far an iota counts truly


def _under_views(x: SSAValue, layout: Layout, sizes: Sizes) -> tuple[SSAValue, Layout]:
    """What x is a view of, and where the mask's axes are in that. x may be an operand that is broadcast."""
    layout = broadcast_from(x, layout)
    while isinstance(x.owner, opf.ViewOp) and (earlier := before(x.owner, layout, sizes)) is not None:
        x, layout = x.owner.x, earlier
    return x, layout


def _counted_axes(x: SSAValue, layout: Layout, sizes: Sizes) -> object:
    """Those of the mask along which x is 0, 1, 2 and so on, if it is an iota under views."""
    x, layout = _under_views(x, layout, sizes)
    if not isinstance(x.owner, opf.IotaOp):
        return None
    axis = x.owner.axis_of(x)
    is_exact = (static_shape(x)[axis] or math.inf) <= _EXACT_COUNTS.get(element(x).name, math.inf)
    return layout[axis] if is_exact else None


def _matrices(x: SSAValue, layout: Layout) -> tuple[Array, Array] | None:
    """A constant whose last axes are the queries and the keys, and where the key is not after the query."""
    contents = constant_array(x)
    if contents is None or layout[-2:] != (_QUERY, _KEY):
        return None
    return contents, np.tri(contents.shape[-2], contents.shape[-1], dtype=bool)


def _diagonal(condition: SSAValue, layout: Layout, sizes: Sizes) -> bool | None:
    """True if the condition is `query >= key`, False if it is the opposite, and otherwise None."""
    condition, layout = _under_views(condition, layout, sizes)
    op = condition.owner
    if (essence := _essence(condition)) is not condition:
        return _diagonal(essence, layout, sizes)
    if isinstance(op, opf.TABLE_OPS["not"]):
        inner = _diagonal(op.operands[0], layout, sizes)
        return None if inner is None else not inner
    if isinstance(op, opf.TABLE_OPS["compare"]):
        axes, name = tuple(_counted_axes(side, layout, sizes) for side in op.operands), op.option("predicate")
        return name in _KEY_IS_VISIBLE if axes == (_KEY_IS_VISIBLE | _KEY_IS_HIDDEN).get(name) else None
    if (found := _matrices(condition, layout)) is None:
        return None
    return True if (found[0] == found[1]).all() else False if (found[0] != found[1]).all() else None


def _is_hiding_bias(bias: SSAValue) -> bool:
    number = constant_number(bias)
    return number is not None and number <= _HIDING_BIAS


def hides_later_keys(condition: SSAValue, keeps_if: bool) -> bool:
    """Whether a select is a causal mask, if it keeps the score where the condition equals `keeps_if`."""
    return _diagonal(condition, *own_layout(condition)) is keeps_if


def boolean_mask(rewrite: Rewrite, condition: SSAValue, keeps_if: bool) -> SSAValue:
    """Returns the mask operand that shows the keys where the condition equals `keeps_if`."""
    return _essence(condition) if keeps_if else rewrite.op(opf.TABLE_OPS["not"], _essence(condition))


def _added(rewrite: Rewrite, shown: SSAValue, fill: float, like: SSAValue) -> SSAValue:
    numbers = (rewrite.constant(number, tensor_type((), element(like))) for number in (0, fill))
    return rewrite.op(opf.TABLE_OPS["select"], without_broadcast(shown), *numbers)


@predicate
def is_causal_mask(mask: SSAValue) -> bool:
    """Whether a mask operand is true, or 0, exactly where the key is not after the query."""
    layout, sizes = own_layout(mask)
    if element(mask) is I1:
        return _diagonal(mask, layout, sizes) is True
    mask, layout = _under_views(mask, layout, sizes)
    if isinstance(mask.owner, opf.TABLE_OPS["select"]):
        condition, then, otherwise = mask.owner.operands
        zero, fill = (then, otherwise) if (way := _diagonal(condition, layout, sizes)) else (otherwise, then)
        return way is not None and constant_number(zero) == 0 and _is_hiding_bias(fill)
    if (found := _matrices(mask, layout)) is None:
        return False
    numbers = found[0].astype(np.float64)
    return bool(np.where(found[1], numbers == 0, numbers <= _HIDING_BIAS).all())


def without_broadcast(x: SSAValue) -> SSAValue:
    while isinstance(x.owner, opf.BroadcastOp):
        x = x.owner.x
    return x


def _condition_of(mask: SSAValue) -> tuple[SSAValue, float | None] | None:
    """Where keys are shown, and for a float mask what it adds elsewhere."""
    if element(mask) is I1:
        return mask, None
    select = without_broadcast(mask).owner
    if not isinstance(select, opf.TABLE_OPS["select"]) or constant_number(select.operands[1]) != 0:
        return None
    fill = constant_number(select.operands[2])
    return None if fill is None else (select.operands[0], fill)


def _conjuncts(condition: SSAValue) -> Iterator[SSAValue]:
    waiting, seen = [condition], set()
    while waiting:
        if (part := without_broadcast(waiting.pop())) not in seen:
            seen.add(part)
            if isinstance(part.owner, opf.TABLE_OPS["and"]):
                waiting += part.owner.operands
            else:
                yield part


def _always_holds(condition: SSAValue) -> bool:
    op = condition.owner
    if isinstance(op, opf.TABLE_OPS["compare"]) and op.option("predicate") == "ge":
        return (
            constant_number(op.operands[1]) == 0 and _counted_axes(op.operands[0], *own_layout(condition)) is not None
        )
    return bool(constant_number(condition))


def _essence(condition: SSAValue) -> SSAValue:
    """The one part of a conjunction that can fail, if there is only one. It broadcasts to the whole."""
    parts = [part for part in _conjuncts(condition) if not _always_holds(part)]
    return parts[0] if len(parts) == 1 else condition


@dataclass
class _Parts:
    """The conditions whose conjunction a mask is."""

    always_true: list[SSAValue] = field(default_factory=list)
    causal: list[SSAValue] = field(default_factory=list)  # those that the attribute can stand for
    others: list[SSAValue] = field(default_factory=list)


def _parts_of(mask: SSAValue) -> _Parts:
    condition, fill = _condition_of(mask) or (None, None)
    parts = _Parts()
    for part in () if condition is None else _conjuncts(condition):
        is_causal = fill in (None, -math.inf) and _diagonal(part, *own_layout(part))
        (parts.always_true if _always_holds(part) else parts.causal if is_causal else parts.others).append(part)
    return parts


@predicate
def has_needless_parts(mask: SSAValue) -> bool:
    parts = _parts_of(mask)
    return bool(parts.always_true or parts.causal)


@predicate
def causal_part(mask: SSAValue) -> str | None:
    return "top_left" if _parts_of(mask).causal else None


@builder
def other_parts(rewrite: Rewrite, mask: SSAValue) -> SSAValue | None:
    parts, found = _parts_of(mask).others, _condition_of(mask)
    if not parts or found is None:
        return None
    shown = reduce(lambda a, b: rewrite.op(opf.TABLE_OPS["and"], a, b), parts)
    return shown if found[1] is None else _added(rewrite, shown, found[1], mask)
