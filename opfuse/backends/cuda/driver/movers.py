"""Fills in a call's addresses when only a few have moved since the last call, as a model's inputs and results do."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from opfuse.backends.cuda.driver.parameters import Parameters
from opfuse.support.elements import Array

MOST_MOVERS = 24
FEWEST_ADDRESSES = 48  # with fewer, it costs no more to check and fill in them all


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
        self._pointers = [(entry, *parameters.pointers_from(entry, len(addresses))) for entry in entries]
        self._addresses, self._words = addresses, parameters.bind(np.array(addresses, np.int64))

    def cover(self, addresses: tuple[int, ...]) -> bool:
        """Whether nothing else has moved, and the addresses need no other check."""
        return bool(self._pick_others(addresses) == self._others) and self._is_safe(addresses)

    def bind(self, addresses: tuple[int, ...]) -> Array:
        self.move(words := self._words.copy(), self._addresses, addresses)
        return words

    def move(self, words: Array, old: Sequence[int], new: Sequence[int]) -> set[int]:
        """Changes the words for some addresses that it covers into those for others. Returns the launches affected."""
        launches: set[int] = set()
        for entry, positions, owners in self._pointers:
            if distance := new[entry] - old[entry]:
                words[positions] += distance
                launches |= owners
        return launches
