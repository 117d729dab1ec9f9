"""Packs the parameters of all of a plan's launches into one array, so that a call fills in its addresses at once."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opfuse.backends.base.plan import Launch, LaunchConfig
from opfuse.backends.base.views import View
from opfuse.backends.cuda.driver import tensor_maps
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError

_MOST_BLOCKS = 2**31 - 1
_WORD = 8


class _Packed(NamedTuple):
    """A launch's grid size and then its parameters. Each pointer holds its offset from its buffer's start."""

    words: bytes
    pointers: list[int]  # their positions among the words
    buffers: list[int]  # the config's number for each pointer's buffer


@lru_cache(maxsize=4096)
def _pack(config: LaunchConfig) -> _Packed:
    if config.blocks > _MOST_BLOCKS:
        raise OpfuseError(f"{config.variant.name} needs {config.blocks:,} blocks, and CUDA allows {_MOST_BLOCKS:,}")
    words, pointers, buffers = bytearray(struct.pack("<q", config.blocks)), [], []
    for value in config.params:
        if isinstance(value, View | TensorMap):
            view = value if isinstance(value, View) else value.view
            pointers.append(len(words) // _WORD)
            buffers.append(view.buffer)
            words += struct.pack("<q", view.offset * view.element.size)
            if isinstance(value, TensorMap):
                words += tensor_maps.without_address(value)
        else:
            words += struct.pack("<d" if isinstance(value, float) else "<q", 0 if value is None else value)
    return _Packed(bytes(words), pointers, buffers)


class Parameters:
    """The words of a sequence of launches. Launch i has its grid size at `starts[i]`, and its parameters after that."""

    def __init__(self, launches: Sequence[Launch], bases: Array, offsets: Array) -> None:
        """A call has a list of addresses. Buffer b starts `offsets[b]` bytes after entry `bases[b]` of that list."""
        parts = [_pack(config) for config, _ in launches]
        sizes = np.array([len(part.words) // _WORD for part in parts], np.intp)
        self.starts = np.cumsum(sizes) - sizes
        self._pointers = np.array([at for part in parts for at in part.pointers], np.intp)
        self._pointers += np.repeat(self.starts, [len(part.pointers) for part in parts])
        pairs = zip(parts, launches, strict=True)
        buffers = np.array([launch.buffers[each] for part, launch in pairs for each in part.buffers], np.intp)
        self._words = np.frombuffer(b"".join([part.words for part in parts]), np.int64)
        self._bases, self._offsets = bases[buffers], self._words[self._pointers] + offsets[buffers]

    def bind(self, addresses: Array) -> Array:
        """Returns the words for a call with these addresses."""
        words = self._words.copy()
        words[self._pointers] = addresses[self._bases] + self._offsets
        return words

    def locate(self, words: Array) -> tuple[range, Array]:
        """Returns each launch's `kernelParams` for the driver, and the memory that they point into."""
        table = (self.starts + 1) * _WORD + words.ctypes.data
        first = table.ctypes.data
        return range(first, first + _WORD * len(table), _WORD), table
