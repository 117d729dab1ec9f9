"""Analyses attention masks: finds the causal ones, and splits a conjunction into its conditions."""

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
_MAX_EXACT_IOTA = {"i8": 2**7, "i16": 2**15, "f16": 2**11, "bf16": 2**8}  # longer iotas wrap or round


def _view_source(x: SSAValue, layout: Layout, sizes: Sizes) -> tuple[SSAValue, Layout]:
    """Returns the value that x is a view of, and the mask's axes in it. x may be broadcast implicitly."""
    layout = broadcast_from(x, layout)
    while isinstance(x.owner, opf.ViewOp) and (earlier := before(x.owner, layout, sizes)) is not None:
        x, layout = x.owner.x, earlier
    return x, layout


def _iota_axes(x: SSAValue, layout: Layout, sizes: Sizes) -> object:
    """Returns the mask's axes along which x counts 0, 1, 2 and so on, or None if x is not a view of an exact iota."""
    x, layout = _view_source(x, layout, sizes)
    if not isinstance(x.owner, opf.IotaOp):
        return None
    axis = x.owner.axis_of(x)
    is_exact = (static_shape(x)[axis] or math.inf) <= _MAX_EXACT_IOTA.get(element(x).name, math.inf)
    return layout[axis] if is_exact else None


def _constant_and_causal(x: SSAValue, layout: Layout) -> tuple[Array, Array] | None:
    """Returns a constant [..., queries, keys] array and the causal mask of its size, or None for any other value."""
    contents = constant_array(x)
    if contents is None or layout[-2:] != (_QUERY, _KEY):
        return None
    return contents, np.tri(contents.shape[-2], contents.shape[-1], dtype=bool)


def _causal_polarity(condition: SSAValue, layout: Layout, sizes: Sizes) -> bool | None:
    """Returns True if the condition is `query >= key`, False if it is the opposite, and otherwise None."""
    condition, layout = _view_source(condition, layout, sizes)
    op = condition.owner
    if (simplified := _simplified(condition)) is not condition:
        return _causal_polarity(simplified, layout, sizes)
    if isinstance(op, opf.TABLE_OPS["not"]):
        inner = _causal_polarity(op.operands[0], layout, sizes)
        return None if inner is None else not inner
    if isinstance(op, opf.TABLE_OPS["compare"]):
        axes, name = tuple(_iota_axes(side, layout, sizes) for side in op.operands), op.option("predicate")
        return name in _KEY_IS_VISIBLE if axes == (_KEY_IS_VISIBLE | _KEY_IS_HIDDEN).get(name) else None
    if (found := _constant_and_causal(condition, layout)) is None:
        return None
    return True if (found[0] == found[1]).all() else False if (found[0] != found[1]).all() else None


def hides_later_keys(condition: SSAValue, keeps_if: bool) -> bool:
    """Whether a select is a causal mask, if it keeps the score where the condition equals `keeps_if`."""
    return _causal_polarity(condition, *own_layout(condition)) is keeps_if


def boolean_mask(rewrite: Rewrite, condition: SSAValue, keeps_if: bool) -> SSAValue:
    """Returns the mask operand that shows the keys where the condition equals `keeps_if`."""
    return _simplified(condition) if keeps_if else rewrite.op(opf.TABLE_OPS["not"], _simplified(condition))


@predicate
def is_causal_mask(mask: SSAValue) -> bool:
    """Whether a mask operand is true, or 0, exactly where the key is not after the query."""
    layout, sizes = own_layout(mask)
    if element(mask) is I1:
        return _causal_polarity(mask, layout, sizes) is True
    mask, layout = _view_source(mask, layout, sizes)
    if isinstance(mask.owner, opf.TABLE_OPS["select"]):
        polarity = _causal_polarity(mask.owner.operands[0], layout, sizes)
        zero, fill = map(constant_number, mask.owner.operands[1:] if polarity else mask.owner.operands[:0:-1])
        return polarity is not None and zero == 0 and fill is not None and fill <= _HIDING_BIAS
    if (found := _constant_and_causal(mask, layout)) is None:
        return False
    numbers = found[0].astype(np.float64)
    return bool(np.where(found[1], numbers == 0, numbers <= _HIDING_BIAS).all())


def without_broadcast(x: SSAValue) -> SSAValue:
    while isinstance(x.owner, opf.BroadcastOp):
        x = x.owner.x
    return x


def _condition_of(mask: SSAValue) -> tuple[SSAValue, float | None] | None:
    """Returns the condition under which a key is visible, and the bias of the other keys if the mask is a float."""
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
        return constant_number(op.operands[1]) == 0 and _iota_axes(op.operands[0], *own_layout(condition)) is not None
    return bool(constant_number(condition))


def _simplified(condition: SSAValue) -> SSAValue:
    """Returns the only conjunct that can be false, if there is just one, and otherwise the condition itself."""
    parts = [part for part in _conjuncts(condition) if not _always_holds(part)]
    return parts[0] if len(parts) == 1 else condition


@dataclass
class _Parts:
    """The conjuncts of a mask, by kind."""

    always_true: list[SSAValue] = field(default_factory=list)
    causal: list[SSAValue] = field(default_factory=list)  # those that the `causal` attribute can replace
    others: list[SSAValue] = field(default_factory=list)


def _parts_of(mask: SSAValue) -> _Parts:
    condition, fill = _condition_of(mask) or (None, None)
    parts = _Parts()
    for part in () if condition is None else _conjuncts(condition):
        is_causal = fill in (None, -math.inf) and _causal_polarity(part, *own_layout(part))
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
    visible = reduce(lambda a, b: rewrite.op(opf.TABLE_OPS["and"], a, b), parts)
    if found[1] is None:
        return visible
    biases = (rewrite.constant(bias, tensor_type((), element(mask))) for bias in (0, found[1]))
    return rewrite.op(opf.TABLE_OPS["select"], without_broadcast(visible), *biases)
