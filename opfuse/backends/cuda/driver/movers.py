"""Fills in a call's addresses when only a few have moved since the last call, as a model's inputs and results do."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from opfuse.backends.cuda.driver.parameters import Parameters
from opfuse.runtime.footprints import Extents
from opfuse.support.elements import Array

MOST_MOVERS = 24
FEWEST_ADDRESSES = 48  # with fewer, it costs no more to check and fill in them all

_FEW = 16  # pointers, which a loop changes faster than NumPy does
_FEWEST_READERS, _MOST_COPIED = 6, 1 << 18  # launches and bytes: a copy then costs less than updating their graph nodes


class Movers:
    """The entries of a plan's addresses that have been seen to move, and the pointers that come from each."""

    def __init__(
        self,
        parameters: Parameters,
        addresses: tuple[int, ...],
        entries: Sequence[int],
        is_safe: Callable[[Sequence[int]], bool],
    ) -> None:
        """`addresses` have been checked. `is_safe` says whether the `entries` of other addresses are sure to pass."""
        self.entries, self._is_safe = entries, is_safe
        self._pick_others = itemgetter(*sorted(set(range(len(addresses))).difference(entries)))
        self._others = self._pick_others(addresses)
        found = ((entry, *parameters.pointers_from(entry, len(addresses))) for entry in entries)
        self._pointers = [(entry, at.tolist() if len(at) <= _FEW else at, owners) for entry, at, owners in found]
        self._addresses, self._words = addresses, parameters.bind(np.array(addresses, np.int64))

    def worth_copying(self, extents: Extents) -> dict[int, int]:
        """Returns the size of each small argument that many launches read, such as a mask. No mover is ever written."""
        read = {entry: extents.bounds(entry) for entry, _, owners in self._pointers if len(owners) >= _FEWEST_READERS}
        return {entry: len(at) for entry, at in read.items() if at and at.start == 0 and len(at) <= _MOST_COPIED}

    def cover(self, addresses: tuple[int, ...]) -> bool:
        """Whether nothing else has moved, and the addresses need no other check."""
        return bool(self._pick_others(addresses) == self._others) and self._is_safe(addresses)

    def bind(self, addresses: tuple[int, ...]) -> Array:
        self.move(words := self._words.copy(), self._addresses, addresses)
        return words

    def move(self, words: Array, old: Sequence[int], new: Sequence[int]) -> set[int]:
        """Changes the words for some addresses that it covers into those for others. Returns the launches affected."""
        launches, single = set[int](), words.data
        for entry, positions, owners in self._pointers:
            if distance := new[entry] - old[entry]:
                if type(positions) is list:
                    for each in positions:
                        single[each] += distance
                else:
                    words[positions] += distance
                launches |= owners
        return launches
