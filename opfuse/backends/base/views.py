"""Strided views of a plan's buffers, and the index arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opfuse.support.elements import Element

ALIGNMENT = 16  # in bytes: the widest vector access


@dataclass(frozen=True)
class Layout:
    """The shape, strides and alignment of an argument: all that a plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    misalignment: int = 0  # the address, modulo ALIGNMENT
    offset: int = 0  # of the first element in its buffer, on a device without pointers


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """A tensor as a strided view of one of the plan's buffers."""

    buffer: int  # its number in the plan
    element: Element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; always 0 along an axis of size 1
    offset: int = 0  # in elements
    misalignment: int = 0  # of the buffer's start, in bytes modulo ALIGNMENT
    is_constant: bool = False  # whether every call of the program finds the same elements here

    def __post_init__(self) -> None:
        if 1 in self.shape:
            strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
            object.__setattr__(self, "strides", tuple(strides))

    def in_buffer(self, number: int) -> View:
        return View(number, self.element, self.shape, self.strides, self.offset, self.misalignment)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides)

    @property
    def distinct_bytes(self) -> int:
        """The bytes that the view covers, counting a broadcast element once."""
        sizes = (size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self.element.bytes_for(math.prod(sizes))

    def has_aligned_rows(self, width: int = ALIGNMENT) -> bool:
        """Returns whether the last axis is contiguous, and every row starts at a multiple of `width` bytes."""
        size = self.element.size
        starts = (self.misalignment + self.offset * size, *(stride * size for stride in self.strides[:-1]))
        return (self.shape[-1] == 1 or self.strides[-1] == 1) and all(start % width == 0 for start in starts)

    def permuted(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def transposed(self) -> View:
        """Returns the view with its last two axes swapped."""
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    def sliced(self, axis: int, part: slice) -> View:
        start, stop, step = part.indices(self.shape[axis])
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(range(start, stop, step)), strides[axis] * step
        offset = self.offset + (start * self.strides[axis] if shape[axis] else 0)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Sequence[int]) -> View:
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def unbroadcast(self, axes: int) -> View:
        """Returns the view with each broadcast axis among the first `axes` cut to size 1."""
        repeats = [axis < axes and stride == 0 for axis, stride in enumerate(self.strides)]
        return replace(self, shape=tuple(1 if repeats[axis] else size for axis, size in enumerate(self.shape)))

    def with_axis(self, axis: int) -> View:
        """Returns the view with an axis of size 1 inserted at position `axis`."""
        shape, strides = ((*values[:axis], 1, *values[axis:]) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """Returns the view in a new shape, or None if that needs a copy."""
        if self.count == 0:
            return replace(self, shape=tuple(shape), strides=contiguous_strides(shape))
        (merged,) = merge_axes([self], 0, len(self.shape))
        axes = list(zip(merged.shape, merged.strides, strict=True))
        left, stride = axes.pop()
        strides = []
        for size in reversed(shape):
            if left == 1 and axes:
                left, stride = axes.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))


@lru_cache(maxsize=1024)
def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = zip(shape, strides, contiguous_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in axes)


def merge_axes(views: Sequence[View], first: int, last: int) -> list[View]:
    """Returns the views with the axes in `range(first, last)` merged wherever the strides of all of them allow.

    The views must have the same sizes along those axes. At least one axis is left in their place.
    """
    sizes: list[int] = []
    strides: list[list[int]] = []  # for each axis, of each view
    for axis in range(first, last):
        size, steps = views[0].shape[axis], [view.strides[axis] for view in views]
        if sizes and strides[-1] == [step * size for step in steps]:
            sizes[-1], strides[-1] = sizes[-1] * size, steps
        elif size != 1:
            sizes.append(size)
            strides.append(steps)
    if not sizes:
        sizes, strides = [1], [[0] * len(views)]
    return [
        replace(
            view,
            shape=(*view.shape[:first], *sizes, *view.shape[last:]),
            strides=(*view.strides[:first], *(steps[number] for steps in strides), *view.strides[last:]),
        )
        for number, view in enumerate(views)
    ]
