"""Reads a warm call's key into the plan cache, and its addresses, from the caller's own arrays.

A model has hundreds of arguments, so each property is read from all of them by one `map`, with no Python frame.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.driver.arrays import CudaFramework, cupy_framework, framework_of
from opfuse.runtime.arrays import is_instance

_FEW = 8  # up to this many arrays are read one by one, which takes less setting up

Key = tuple[Hashable, Hashable]  # all that a plan depends on; the second part covers only arguments that have a `?`


class KeyReader:
    """Reads arguments of the given classes. The first array's library is the call's `framework`.

    The caller vouches that the layout of a `guarded` array changes only together with its address, so it is read only
    then. torch.compile's guards do that for a model's weights.
    """

    def __init__(self, classes: Sequence[type], resizable: Collection[int], guarded: Collection[int]) -> None:
        first = next((each for each in classes if each is not int), None)
        self.framework = cupy_framework() if first is None else framework_of(first)
        self._is_own = bytes(self.framework is not None and framework_of(each) is self.framework for each in classes)
        self._others = [(number, number in resizable) for number, is_own in enumerate(self._is_own) if not is_own]
        own = list(compress(range(len(classes)), self._is_own))
        self._are_few = len(classes) <= _FEW and not self._others
        self._resizable = _selector([number in resizable for number in own])
        self._guarded = _selector([number in guarded and number not in resizable for number in own])
        self._free = _selector([number not in guarded and number not in resizable for number in own])
        self._unguarded = [at for at, number in enumerate(own) if number not in guarded or number in resizable]
        self._latest_guarded: tuple[list[int], Hashable] = [-1] * len(own), None  # all the addresses, and their key
        self._latest_free: tuple[Hashable, Hashable] = None, None  # their layouts and key

    def read(self, arguments: Sequence[Any]) -> tuple[Key, list[int]] | None:
        """Returns the key and each argument's address, or None if an argument needs the full checks at every call."""
        if (framework := self.framework) is None:
            return None
        if self._are_few:
            return framework.key_of_few(arguments)
        arrays = list(compress(arguments, self._is_own)) if self._others else arguments
        keys: tuple[list[Hashable], list[Hashable]] = [self._is_own], []
        try:
            addresses = framework.addresses(arrays)
            if select := self._guarded:
                before, key = self._latest_guarded
                expected = before.copy()
                for number in self._unguarded:
                    expected[number] = addresses[number]
                if expected == addresses:
                    addresses = expected  # the same int objects as before, which compare faster from here on
                else:
                    key = _interned(_layouts(framework, select(arrays), select(addresses)))
                    self._latest_guarded = addresses.copy(), key
                keys[0].append(key)
            if select := self._free:
                layouts, (known, key) = _layouts(framework, select(arrays), select(addresses)), self._latest_free
                if layouts != known:
                    self._latest_free = layouts, (key := _interned(layouts))
                keys[0].append(key)
            if select := self._resizable:
                keys[1].append(_layouts(framework, select(arrays), select(addresses)))
            for number, is_resizable in self._others:
                if (found := _by_value_key(arguments[number])) is None:
                    return None
                keys[is_resizable].append(found[0])
                addresses.insert(number, found[1])
        except RuntimeError:  # a sparse or a nested tensor
            return None
        return (tuple(keys[0]), tuple(keys[1])), addresses


@lru_cache(maxsize=256)
def _interned(layouts: Hashable) -> Hashable:
    """Returns a key that is quick to look up: a frozenset remembers its hash, and equal ones are one object."""
    return frozenset([layouts])


def _selector(flags: Sequence[bool]) -> Callable[[Sequence[Any]], Sequence[Any]] | None:
    """Returns a function that picks the flagged items of a sequence, or None if there are none."""
    if not (chosen := list(compress(range(len(flags)), flags))):
        return None
    is_run = len(chosen) == chosen[-1] + 1 - chosen[0]
    return itemgetter(slice(chosen[0], chosen[-1] + 1)) if is_run else itemgetter(*chosen)


def _layouts(framework: CudaFramework, arrays: Sequence[Any], addresses: Iterable[int]) -> Hashable:
    if len(arrays) <= _FEW and (found := framework.key_of_few(arrays)) is not None:
        return found[0]
    return framework.layouts(arrays), bytes([each % ALIGNMENT if each else ALIGNMENT for each in addresses])


def _by_value_key(argument: Any) -> tuple[Hashable, int] | None:
    """Returns the key and the address of an index or a host array. A NumPy array is read without its address."""
    if type(argument) is int:
        return argument, 0
    if type(argument) is np.ndarray or isinstance(argument, np.generic):
        return (argument.dtype, argument.shape), 0
    if is_instance(argument, "torch", "Tensor") and argument.is_cpu and (torch := framework_of(type(argument))):
        addresses = torch.addresses([argument])
        return _layouts(torch, [argument], addresses), addresses[0]
    return None
