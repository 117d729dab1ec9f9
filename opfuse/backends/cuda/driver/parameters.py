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
    shape: tuple[int, list[int], list[int]]  # the number of words, each pointer's position, and its buffer's number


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
    return _Packed(bytes(words), (len(words) // _WORD, pointers, buffers))


class Parameters:
    """The words of a sequence of launches. Launch i has its grid size at `starts[i]`, and its parameters after that."""

    starts: Array
    _pointers: Array
    _buffers: Array
    _shapes: list[tuple[int, list[int], list[int]]]
    _places: tuple[Array, Array]
    _sources: tuple[Array, Array]

    def __init__(
        self, launches: Sequence[Launch], bases: Array, offsets: Array, like: "Parameters | None" = None
    ) -> None:
        """A call has a list of addresses. Buffer b starts `offsets[b]` bytes after entry `bases[b]` of that list.

        `like` has launches with the same buffers. Its tables are shared if they fit.
        """
        parts = [_pack(config) for config, _ in launches]
        self._words, self._shapes = [part.words for part in parts], [part.shape for part in parts]
        if like is not None and like._shapes == self._shapes:
            self._shapes, self.starts, self._pointers, buffers = (
                like._shapes,
                like.starts,
                like._pointers,
                like._buffers,
            )
        else:
            like, sizes = None, np.array([size for size, *_ in self._shapes], np.intp)
            self.starts = np.cumsum(sizes) - sizes
            self._pointers = np.array([at for _, pointers, _ in self._shapes for at in pointers], np.intp)
            self._pointers += np.repeat(self.starts, [len(pointers) for _, pointers, _ in self._shapes])
            pairs = zip(self._shapes, launches, strict=True)
            buffers = np.array([launch.buffers[each] for shape, launch in pairs for each in shape[2]], np.intp)
        self._buffers, self._places = buffers, (bases, offsets)
        is_placed_alike = like is not None and like._places[0] is bases and like._places[1] is offsets
        self._sources = like._sources if like and is_placed_alike else (bases[buffers], offsets[buffers])

    def bind(self, addresses: Array) -> Array:
        """Returns the words for a call with these addresses."""
        words, (bases, offsets) = np.frombuffer(bytearray().join(self._words), np.int64), self._sources
        words[self._pointers] += addresses[bases] + offsets
        return words

    def pointers_from(self, entry: int, entries: int) -> tuple[Array, set[int]]:
        """Returns the positions of the pointers that one of so many addresses gives, and their launches."""
        positions = self._pointers[self._sources[0] % entries == entry]
        return positions, set((np.searchsorted(self.starts, positions, "right") - 1).tolist())

    def locate(self, words: Array) -> tuple[range, Array]:
        """Returns each launch's `kernelParams` for the driver, and the memory that they point into."""
        table = (self.starts + 1) * _WORD + words.ctypes.data
        first = table.ctypes.data
        return range(first, first + _WORD * len(table), _WORD), table
