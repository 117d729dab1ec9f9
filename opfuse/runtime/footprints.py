"""The memory that a strided array covers, and whether two arrays share any."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import numpy as np

from opfuse.support.elements import Array

_MOST_WORK = 100_000  # for NumPy's exact test; slices of one array take far less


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

    @property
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


def neighbours(footprints: Mapping[int, Footprint], addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yields the pairs of arguments whose address ranges overlap."""
    ends: dict[int, int] = {}
    for start, number in sorted((addresses[number] + each.bounds.start, number) for number, each in footprints.items()):
        ends = {other: end for other, end in ends.items() if end > start}
        yield from ((other, number) for other in ends)
        ends[number] = addresses[number] + footprints[number].bounds.stop


def may_share_memory(a: Array, b: Array) -> bool:
    """Returns whether two arrays may have a byte in common. Interleaved slices of one array have none."""
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
