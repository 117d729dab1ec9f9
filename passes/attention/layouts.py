"""Tracks named axes through reshapes and transposes, and converts a tensor from one layout of them to another."""

from collections import Counter
from collections.abc import Hashable, Mapping

from xdsl.ir import Attribute, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.sizes import Dim, Shape, Size, count
from opfuse.dialects.values import static_shape
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.rules.rewrite import Rewrite

Group = tuple[Hashable, ...]  # the named axes that one axis is made of, outermost first; none for a size of 1
Layout = tuple[Group, ...]
Sizes = Mapping[Hashable, Dim]


class NeedsSplit(Exception):
    """A reshape cuts a named axis in two, the first of size `outer`. It can be followed once the parts have names."""

    def __init__(self, name: Hashable, outer: Dim, inner: Dim) -> None:
        self.name, self._parts = name, {(name, 0): outer, (name, 1): inner}

    def applied(self, layout: Layout, sizes: Sizes) -> tuple[Layout, dict[Hashable, Dim]]:
        parts: dict[Hashable, Dim] = dict(self._parts.items())
        finer = (tuple(part for name in group for part in (parts if name == self.name else [name])) for group in layout)
        return tuple(finer), {**sizes, **parts}


def exact_quotient(size: Dim, divisor: Dim) -> Dim | None:
    """Returns `size / divisor` if the divisor is a product that divides each term of the size, and otherwise None."""
    if len(Size.of(divisor).terms) != 1:
        return None
    ((own, by),) = Size.of(divisor).terms.items()
    terms = {}
    for factors, coefficient in Size.of(size).terms.items():
        if coefficient % by or Counter(own) - Counter(factors):
            return None
        terms[tuple((Counter(factors) - Counter(own)).elements())] = coefficient // by
    quotient = Size(terms)
    return quotient if quotient.constant is None else quotient.constant


def own_layout(x: SSAValue) -> tuple[Layout, dict[Hashable, Dim]]:
    """Returns a layout that names each axis of x by its negative index, and the size of each name."""
    (shape,) = traced_shapes(x)
    sizes: dict[Hashable, Dim] = {axis: shape[axis] for axis in range(-len(shape), 0)}
    return tuple(() if size == 1 else (axis,) for axis, size in sizes.items()), sizes


def names_in(layout: Layout) -> list[Hashable]:
    return [name for group in layout for name in group]


def shape_of(layout: Layout, sizes: Sizes) -> Shape:
    return tuple(count(tuple(sizes[name] for name in group)) for group in layout)


def _regrouped(layout: Layout, sizes: Sizes, x: SSAValue) -> Layout | None:
    """Returns the same names in the same order, grouped as x's axes, or None. It may raise NeedsSplit."""
    waiting, shape = names_in(layout), static_shape(x)
    if len(waiting) == 1 == sum(size != 1 for size in shape):  # no size need be known
        return tuple(() if size == 1 else (waiting[0],) for size in shape)
    groups: list[Group] = []
    for size in traced_shapes(x)[0]:
        group: Group = ()
        while Size.of(shape_of((group,), sizes)[0]) != Size.of(size):
            if not waiting:
                return None
            outer = exact_quotient(size, shape_of((group,), sizes)[0])
            if outer is not None and (inner := exact_quotient(sizes[waiting[0]], outer)) not in (None, 0, 1):
                raise NeedsSplit(waiting[0], outer, inner)
            group += (waiting.pop(0),)
        groups.append(group)
    return None if waiting else tuple(groups)


def after(view: object, layout: Layout, sizes: Sizes) -> Layout | None:
    """Returns the layout of a reshape's or a transpose's result, given its operand's."""
    if isinstance(view, opf.TransposeOp):
        return tuple(layout[axis] for axis in view.permutation())
    return _regrouped(layout, sizes, view.result) if isinstance(view, opf.ReshapeOp) else None


def before(view: object, layout: Layout, sizes: Sizes) -> Layout | None:
    """Returns the layout of a view's operand, given its result's. Axes that a broadcast adds are dropped."""
    if isinstance(view, opf.TransposeOp):
        return tuple(layout[view.permutation().index(axis)] for axis in range(len(layout)))
    if isinstance(view, opf.BroadcastOp):
        return broadcast_from(view.x, layout)
    return _regrouped(layout, sizes, view.x) if isinstance(view, opf.ReshapeOp) else None


def broadcast_from(x: SSAValue, layout: Layout) -> Layout:
    """Returns the layout of an operand that is broadcast to a result with the given layout."""
    shape = static_shape(x)
    return tuple(
        () if size == 1 else group for size, group in zip(shape, layout[len(layout) - len(shape) :], strict=True)
    )


def _one_name_each(layout: Layout) -> list[Group]:
    return [group[at : at + 1] for group in layout for at in range(len(group) or 1)]


def rearranged(
    rewrite: Rewrite, x: SSAValue, layout: Layout, wanted: Layout, sizes: Sizes, type: Attribute | None = None
) -> SSAValue:
    """Returns x in the `wanted` layout of the same names, by a transpose with a reshape on either side if needed."""
    pieces, targets = _one_name_each(layout), _one_name_each(wanted)
    while pieces.count(()) > targets.count(()):
        pieces.remove(())
    pieces[:0] = [()] * (len(targets) - len(pieces))
    if tuple(pieces) != layout:
        x = rewrite.reshape(x, shape_of(tuple(pieces), sizes))
    perm: list[int] = []
    for piece in targets:
        perm.append(next(axis for axis, own in enumerate(pieces) if own == piece and axis not in perm))
    if perm != sorted(perm):
        x = rewrite.op(opf.TransposeOp, x, perm=perm)
    is_done = tuple(targets) == wanted and type in (None, x.type)
    return x if is_done else rewrite.reshape(x, shape_of(wanted, sizes), type)
