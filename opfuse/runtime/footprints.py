"""The memory that a strided array covers, and whether two arrays share any."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import SimpleNamespace

import numpy as np

from opfuse.support.elements import Array

_MOST_WORK = 100_000  # for NumPy's exact test; slices of one array take far less
_FAR = 1 << 62  # an address with room on both sides


@dataclass(frozen=True)
class Footprint:
    """The bytes that a non-empty array covers, as offsets from its first element."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    item_size: int

    @cached_property
    def bounds(self) -> range:
        reaches = [(size - 1) * stride * self.item_size for size, stride in zip(self.shape, self.strides, strict=True)]
        return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.item_size)

    @cached_property
    def may_overlap_itself(self) -> bool:
        """Whether two elements may share an address, as in a broadcast. No slice or transpose has that."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def at(self, address: int) -> Array:
        """Returns an array for NumPy's overlap test. Never read it: the address may be a device's."""
        strides = tuple(stride * self.item_size for stride in self.strides)
        described = {"data": (address, True), "shape": self.shape, "strides": strides, "typestr": f"|V{self.item_size}"}
        return np.asarray(SimpleNamespace(__array_interface__={**described, "version": 3}))


class Extents:
    """The address ranges of some of a call's arguments, to test all of them for overlaps at once."""

    def __init__(self, footprints: Mapping[int, Footprint], written: Collection[int]) -> None:
        self.numbers = np.array(list(footprints), np.intp)
        self._starts = np.array([each.bounds.start for each in footprints.values()], np.int64)
        self._stops = np.array([each.bounds.stop for each in footprints.values()], np.int64)
        self._written = np.array([at for at, number in enumerate(footprints) if number in written], np.intp)

    def bounds(self, number: int) -> range | None:
        """Returns the bytes that an argument covers, as offsets from its address, or None if it is not one of these."""
        found = np.flatnonzero(self.numbers == number)
        return range(self._starts[found[0]], self._stops[found[0]]) if len(found) else None

    def overlapping(self, addresses: Array) -> Iterator[tuple[int, int]]:
        """Yields each written argument with each other whose range overlaps its own. Those are at `addresses`."""
        if len(written := self._written):
            starts, stops = addresses + self._starts, addresses + self._stops
            begun = np.sort(starts).searchsorted(stops[written])
            ended = np.sort(stops).searchsorted(starts[written], "right")
            for at in written[begun - ended > 1].tolist():  # each overlaps itself
                others = np.flatnonzero((starts < stops[at]) & (stops > starts[at]))
                yield from ((int(self.numbers[at]), int(self.numbers[other])) for other in others if other != at)

    def clear_of_written(self, addresses: Array, moving: Collection[int]) -> Callable[[Sequence[int]], bool] | None:
        """Returns a test that the `moving` arguments have memory, far from the written ones at these `addresses`.

        It takes the addresses of all a call's arguments. There is none if one that is written moves.
        """
        if not set(self.numbers[self._written].tolist()).isdisjoint(moving):
            return None
        written = self._written[np.argsort((addresses + self._starts)[self._written])]
        starts = (addresses + self._starts)[written].tolist()
        reaches = [0, *np.maximum.accumulate((addresses + self._stops)[written]).tolist()]
        listed = zip(self.numbers.tolist(), self._starts.tolist(), self._stops.tolist(), strict=True)
        own = [each for each in listed if each[0] in moving]

        def test(given: Sequence[int]) -> bool:
            for number, start, stop in own:
                if not (address := given[number]) or reaches[bisect_left(starts, address + stop)] > address + start:
                    return False
            return True

        return test


@lru_cache(maxsize=1024)
def may_share_memory(a: Footprint, b: Footprint, distance: int) -> bool:
    """Returns whether two arrays may have a byte in common, if b starts `distance` bytes after a.

    Interleaved slices of one array have none.
    """
    try:
        return np.shares_memory(a.at(_FAR), b.at(_FAR + distance), max_work=_MOST_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
