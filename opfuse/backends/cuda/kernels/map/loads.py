"""Finds the kernel.loads that a vector of points can do as one access."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.dialects.kernel.loads import Load, Subscript

_MANY_PICKS, _LONG_ROW_BYTES = 1024, 2048


def tensor_of(domain: Domain, load: Load) -> View:
    tensor = domain.operands[load.input]
    assert isinstance(tensor, View)
    return tensor


def varies(load: Load, axis: int) -> bool:
    return any(axis in subscript.axes for subscript in load.subscripts)


def followed_axis(load: Load, axis: int) -> int | None:
    """Returns the tensor's axis along which the load advances by 1 with `axis`, if that is all that it does."""
    varying = [number for number, subscript in enumerate(load.subscripts) if axis in subscript.axes]
    return varying[0] if len(varying) == 1 and load.subscripts[varying[0]].follows == axis else None


def stepped_axis(load: Load, axis: int) -> tuple[int, int] | None:
    """Returns the same for any constant step, and that step."""
    varying = [(number, each) for number, each in enumerate(load.subscripts) if axis in each.axes]
    (number, only), *others = varying
    return (number, only.step) if not others and axis in (only.follows, only.skips) else None


def is_contiguous(domain: Domain, load: Load, axis: int) -> bool:
    followed = followed_axis(load, axis)
    return followed is not None and tensor_of(domain, load).strides[followed] == 1


def is_aligned(domain: Domain, load: Load, axis: int, width: int) -> bool:
    """Returns whether each vector of a contiguous load is aligned, and either wholly in bounds or wholly out."""
    tensor, followed = tensor_of(domain, load), followed_axis(load, axis)
    assert followed is not None
    offset, others = load.subscripts[followed].offset, [each for each in range(len(tensor.shape)) if each != followed]
    has_aligned_rows = tensor.permuted([*others, followed]).has_aligned_rows(
        min(tensor.element.bytes_for(width), ALIGNMENT)
    )
    return has_aligned_rows and offset is not None and offset % width == tensor.shape[followed] % width == 0


def flat_axes(domain: Domain, load: Load, first: int) -> tuple[int, int] | None:
    """Returns the tensor's axes for `first` and the last, if the load reads on through whole rows along those two."""
    last, tensor = len(domain.shape) - 1, tensor_of(domain, load)
    outer, inner, length = followed_axis(load, first), followed_axis(load, last), domain.shape[last]
    if outer is None or inner is None or math.prod(domain.shape[first + 1 :]) != length:
        return None
    is_whole_row = load.subscripts[inner].offset == 0 and (tensor.shape[inner], tensor.strides[inner]) == (length, 1)
    return (
        (outer, inner)
        if is_whole_row and outer != inner and (tensor.shape[outer] == 1 or tensor.strides[outer] == length)
        else None
    )


def picks_from_long_rows(domain: Domain, loads: Sequence[Load]) -> bool:
    """Returns whether data pick many elements of each long row. Only a block that stays in a row finds them in L1."""
    last = len(domain.shape) - 1
    return domain.shape[last] >= _MANY_PICKS and any(
        each.is_data and last in each.axes and tensor.element.bytes_for(size) >= _LONG_ROW_BYTES and stride == 1
        for load in loads
        for tensor in [tensor_of(domain, load)]
        for each, size, stride in zip(load.subscripts, tensor.shape, tensor.strides, strict=True)
    )


def loads_as_rows(domain: Domain, loads: Sequence[Load], axes: Sequence[int]) -> tuple[Load, ...]:
    """Returns the loads with their axes numbered as in `domain.as_rows(axes)`, or none if that may merge axes."""
    kept = [axis for axis in range(len(domain.shape)) if axis not in axes] or [-1]  # as_rows adds an axis if it must
    return permuted_loads(loads, [*kept, *axes]) if domain.keeps_axes else ()


def permuted_loads(loads: Sequence[Load], order: Sequence[int]) -> tuple[Load, ...]:
    """Returns the loads with their axes numbered as in `domain.permuted(order)`."""

    def moved(each: Subscript) -> Subscript:
        follows, skips = (None if axis is None else order.index(axis) for axis in (each.follows, each.skips))
        return replace(each, axes=tuple(sorted(map(order.index, each.axes))), follows=follows, skips=skips)

    return tuple(replace(load, subscripts=tuple(map(moved, load.subscripts))) for load in loads)


def with_long_rows(domain: Domain, loads: Sequence[Load], computed: Sequence[int]) -> tuple[Domain, tuple[Load, ...]]:
    """Merges neighbouring axes where the region cannot tell, as those on either side of a concat's axis.

    The region keeps its coordinates, so an axis that is merged into a later one stays, with size 1.
    """
    into = len(domain.shape) - 1
    for axis in reversed(range(into)):
        merged = None if axis in computed or into in computed else _merged(domain, loads, axis, into)
        if merged is None:
            into = axis if domain.shape[axis] > 1 else into
            continue
        domain, loads = merged, [_renamed(load, axis, into) for load in loads]
    return domain, tuple(loads)


def _renamed(load: Load, axis: int, into: int) -> Load:
    def renamed(subscript: Subscript) -> Subscript:
        axes = {into if each == axis else each for each in subscript.axes}
        return Subscript() if subscript == Subscript((axis,), axis, 0) else replace(subscript, axes=tuple(sorted(axes)))

    return replace(load, subscripts=tuple(map(renamed, load.subscripts)))


def _merged(domain: Domain, loads: Sequence[Load], axis: int, last: int) -> Domain | None:
    """Returns the domain with `axis` merged into `last`, or None if an operand does not span both contiguously."""
    operands = list(domain.operands)
    outer, inner = domain.shape[axis], domain.shape[last]
    # Where each operand has the two axes.
    uses: dict[int, set[tuple[tuple[int, ...], ...]]] = {number: {((axis,), (last,))} for number in domain.pointwise}
    for load in loads:
        uses.setdefault(load.input, set()).add((_direct_subscripts(load, axis), _direct_subscripts(load, last)))
    for number, places in uses.items():
        (first, second), view = min(places), operands[number]
        assert isinstance(view, View)
        if len(places) > 1 or len(first) != len(second) or len(first) > 1:
            return None
        for a, b in zip(first, second, strict=True):
            step = view.strides[b] if inner > 1 else view.strides[a]
            if (view.shape[a], view.shape[b]) != (outer, inner) or (outer > 1 and view.strides[a] != step * inner):
                return None
            operands[number] = replace(
                view, shape=_with(view.shape, a, b, 1, outer * inner), strides=_with(view.strides, a, b, 0, step)
            )
    return replace(domain, shape=_with(domain.shape, axis, last, 1, outer * inner), operands=tuple(operands))


def _direct_subscripts(load: Load, axis: int) -> tuple[int, ...]:
    return tuple(number for number, each in enumerate(load.subscripts) if each == Subscript((axis,), axis, 0))


def _with(values: Sequence[int], a: int, b: int, at_a: int, at_b: int) -> tuple[int, ...]:
    return tuple(at_a if axis == a else at_b if axis == b else value for axis, value in enumerate(values))
