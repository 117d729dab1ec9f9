"""Tracks named axes through reshapes and transposes, and converts a tensor from one layout of them to another."""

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
    """Returns the same names in the same order, grouped as x's axes, or None if a name would have to be split."""
    waiting, shape = names_in(layout), static_shape(x)
    if len(waiting) == 1 == sum(size != 1 for size in shape):  # no size need be known
        return tuple(() if size == 1 else (waiting[0],) for size in shape)
    groups: list[Group] = []
    for size in traced_shapes(x)[0]:
        group: Group = ()
        while Size.of(shape_of((group,), sizes)[0]) != Size.of(size):
            if not waiting:
                return None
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
