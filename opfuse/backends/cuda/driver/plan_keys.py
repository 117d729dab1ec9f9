"""Reads a warm call's key into the plan cache, and its addresses, from the caller's own arrays.

A model has hundreds of arguments, so each property is read from all of them by one `map`, with no Python frame.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.driver.arrays import CudaFramework, cupy_framework, framework_of
from opfuse.runtime.arrays import is_instance


class KeyReader:
    """Reads arguments of the given classes. The first array's library is the call's `framework`.

    The caller vouches that the layout of a `guarded` array changes only together with its address, so it is read only
    then. torch.compile's guards do that for a model's weights.
    """

    def __init__(self, classes: Sequence[type], guarded: Collection[int]) -> None:
        first = next((each for each in classes if each is not int), None)
        self.framework = cupy_framework() if first is None else framework_of(first)
        self._is_own = bytes(self.framework is not None and framework_of(each) is self.framework for each in classes)
        self._others = [number for number, is_own in enumerate(self._is_own) if not is_own]
        own = compress(range(len(classes)), self._is_own)
        self._is_guarded = [number in guarded for number in own]
        self._is_free = [not each for each in self._is_guarded] if any(self._is_guarded) else None
        self._latest: tuple[list[int] | None, Hashable] = None, None  # the guarded arrays' addresses and key

    def read(self, arguments: Sequence[Any]) -> tuple[Hashable, list[int]] | None:
        """Returns the key and each argument's address, or None if an argument needs the full checks at every call."""
        if (framework := self.framework) is None:
            return None
        arrays = list(compress(arguments, self._is_own)) if self._others else arguments
        try:
            addresses = framework.addresses(arrays)
            if self._is_free is None:
                key = [self._is_own, _layouts(framework, arrays, addresses)]
            else:
                free = _layouts(framework, list(compress(arrays, self._is_free)), compress(addresses, self._is_free))
                key = [self._is_own, self._guarded_key(framework, arrays, addresses), free]
            for number in self._others:
                if (found := _by_value_key(arguments[number])) is None:
                    return None
                key.append(found[0])
                addresses.insert(number, found[1])
        except RuntimeError:  # a sparse or a nested tensor
            return None
        return tuple(key), addresses

    def _guarded_key(self, framework: CudaFramework, arrays: Sequence[Any], addresses: Sequence[int]) -> Hashable:
        now, (before, key) = list(compress(addresses, self._is_guarded)), self._latest
        if now != before:
            guarded = list(compress(arrays, self._is_guarded))
            key = frozenset([_layouts(framework, guarded, now)])  # a frozenset remembers its hash
            self._latest = now, key
        return key


def _layouts(framework: CudaFramework, arrays: Sequence[Any], addresses: Iterable[int]) -> Hashable:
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
