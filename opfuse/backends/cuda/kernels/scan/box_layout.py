"""The box that is a tile of scan_boxes.cuh, and where its operands lie in shared memory.

Neither depends on the operands' alignment, so that cannot change the order of the arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.domain import Domain

THREADS = 256
SECTOR = 32  # bytes
_RUN_BYTES = 256  # of each large operand, before a tile grows taller
_MAX_OVERLAPPED = 4096  # bytes in a run; the ends of a longer one cost little


@dataclass(frozen=True)
class Staged:
    """An operand's part of a tile, as runs of consecutive addresses."""

    owner: int  # the operand whose buffer it lies in
    run: tuple[int, ...]  # the axes that a run spans
    run_bytes: int
    pitches: tuple[int, ...]  # in shared memory, in bytes
    bytes: int  # of a buffer of its own


@dataclass(frozen=True)
class Box:
    extents: tuple[int, ...]
    overlaps: int = -1  # the axis along which neighbouring tiles share `halo` points, if there is one
    halo: int = 0

    @property
    def halos(self) -> list[int]:
        return [self.halo * (axis == self.overlaps) for axis in range(len(self.extents))]

    def grid(self, shape: Sequence[int]) -> list[int]:
        axes = zip(shape, self.extents, self.halos, strict=True)
        return [ceil_div(size - halo, extent - halo) for size, extent, halo in axes]


def _by_stride(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: abs(view.strides[axis]))


def _staged(owner: int, view: View, tile: Sequence[int], gap: int, given: Sequence[int] = ()) -> Staged:
    """A run may step over `gap` bytes. If the pitches are `given`, it ends where they differ from the strides."""
    steps, run, span = [stride * view.element.size for stride in view.strides], [], view.element.size
    for axis in _by_stride(view):
        joins = abs(steps[axis]) <= span + gap and (given or steps)[axis] == steps[axis]
        # A warp may span several whole scans, which would then start in the same few banks.
        is_whole_scan = len(tile) - 1 in run and tile[-1] > 1 and steps[-1] != 0
        conflicts = is_whole_scan and steps[axis] % (2 * SECTOR) == 0 and abs(steps[-1]) < 2 * SECTOR
        if tile[axis] == 1 or (joins and not (conflicts and steps[axis])):
            run.append(axis)
            span += (tile[axis] - 1) * abs(steps[axis])
    if given:
        return Staged(owner, tuple(run), span, tuple(given), 0)
    pitches, size = [step if extent > 1 else 0 for step, extent in zip(steps, tile, strict=True)], span
    for axis in reversed(range(len(tile))):
        if axis not in run:  # runs share no piece, and an odd number of pieces apart they start in different banks
            pitch = size + ALIGNMENT - 1 + (steps[axis] - size - ALIGNMENT + 1) % ALIGNMENT
            pitches[axis] = pitch + ALIGNMENT * (pitch % (2 * ALIGNMENT) == 0 and axis < len(tile) - 1)
            size += (tile[axis] - 1) * pitches[axis]
    return Staged(owner, tuple(run), span, tuple(pitches), ceil_div(size + ALIGNMENT - 1, ALIGNMENT) * ALIGNMENT)


def _is_injective(view: View, tile: Sequence[int]) -> bool:
    """Returns whether a tile's points surely have distinct elements, unlike those of a broadcast or of windows."""
    span = 1
    for axis in _by_stride(view):
        if tile[axis] > 1 and abs(view.strides[axis]) < span:
            return False
        span += (tile[axis] - 1) * abs(view.strides[axis])
    return True


def staged_operands(domain: Domain, tile: Sequence[int]) -> dict[int, Staged]:
    """Returns the layout of each pointwise operand. A result replaces an input if that leaves it long runs."""
    staged: dict[int, Staged] = {}
    free: dict[int, View] = {}
    for number, view in zip(domain.pointwise, domain.views, strict=True):
        staged[number] = own = _staged(number, view, tile, ALIGNMENT * (number < domain.inputs))
        if number < domain.inputs:
            free |= {number: view} if _is_injective(view, tile) else {}
            continue
        for owner, source in free.items():
            borrowed = _staged(owner, view, tile, 0, staged[owner].pitches)
            if source.element.size == view.element.size and borrowed.run_bytes >= min(own.run_bytes, _RUN_BYTES // 2):
                staged[number] = borrowed
                del free[owner]
                break
    return staged


def shared_bytes(domain: Domain, tile: Sequence[int]) -> int:
    return sum(each.bytes for each in staged_operands(domain, tile).values())


def _evened(size: int, extent: int) -> int:
    """Returns the least extent that cuts `size` into as few tiles, and is as well aligned."""
    unit = math.gcd(extent, size, SECTOR)
    return ceil_div(ceil_div(size, ceil_div(size, extent)), unit) * unit


class _Growth:
    """Grows a tile within `capacity` bytes: first until every operand has long runs, and then as tall as fits."""

    def __init__(self, domain: Domain, capacity: int, overlaps: int = -1, halo: int = 0) -> None:
        self._domain, self._capacity, self._overlaps, self._halo = domain, capacity, overlaps, halo
        shape = domain.shape
        self.tile = tile = [1] * len(shape)
        self._lengthen_runs(_RUN_BYTES, THREADS)
        for axis, size in enumerate(shape[:-1]):  # whole rows would make one run of a tile
            if 1 < tile[axis] < size <= min(2 * tile[axis], tile[axis] * THREADS // math.prod(tile[:-1])):
                self._grow(axis, size)
        self._even_out()
        self._grow(len(shape) - 1, shape[-1])
        if tile[-1] == shape[-1]:  # with no look-back, a thread may take many columns
            self._lengthen_runs(capacity, capacity)
        self._even_out()

    def _grow(self, axis: int, most: int) -> bool:
        """Lengthens an axis as far as fits, up to `most`, and returns whether it grew."""
        tile, before = self.tile, self.tile[axis]
        trial = most = min(most, self._domain.shape[axis], self._capacity)
        while tile[axis] < most:
            if shared_bytes(self._domain, [*tile[:axis], trial, *tile[axis + 1 :]]) <= self._capacity:
                tile[axis] = trial
            else:
                most = trial - 1
            trial = ceil_div(tile[axis] + most, 2)
        return tile[axis] > before

    def _lengthen_runs(self, run_bytes: int, columns: int) -> None:
        """Doubles the shortest run of a large operand, again and again."""
        shape, tile = self._domain.shape, self.tile
        large = [view for view in self._domain.views if 8 * view.distinct_bytes >= view.element.bytes_for(view.count)]
        while large:
            runs = [_staged(0, view, tile, ALIGNMENT).run_bytes for view in large]
            view = large[runs.index(min(runs))]
            axis = next((axis for axis in _by_stride(view) if view.strides[axis] and tile[axis] < shape[axis]), None)
            if axis is None or min(runs) >= run_bytes:
                return
            room = shape[axis] if axis == len(shape) - 1 else tile[axis] * columns // math.prod(tile[:-1])
            if not self._grow(axis, min(2 * tile[axis], room)):
                large.remove(view)

    def _even_out(self) -> None:
        for axis, (size, extent) in enumerate(zip(self._domain.shape, self.tile, strict=True)):
            halo = self._halo * (axis == self._overlaps and self._halo < extent)
            self.tile[axis] = _evened(size - halo, extent - halo) + halo


def _overlap(domain: Domain, tile: Sequence[int]) -> tuple[int, int]:
    """Returns the axis along which tiles should overlap, so that none stores a part of a sector, and by how much."""
    staged, views = staged_operands(domain, tile), dict(zip(domain.pointwise, domain.views, strict=True))
    results = {number: view for number, view in views.items() if number >= domain.inputs}
    read = {view.buffer for number, view in views.items() if number < domain.inputs}
    narrowest = min(results.values(), key=lambda view: view.element.size)
    size, strides = narrowest.element.size, narrowest.strides
    axis = next((axis for axis in _by_stride(narrowest) if tile[axis] < domain.shape[axis]), len(tile) - 1)
    is_alike = all(view.strides == strides and axis in staged[number].run for number, view in results.items())
    is_in_place = any(view.buffer in read for view in results.values())  # a tile would read its neighbour's results
    if axis == len(tile) - 1 or not is_alike or is_in_place or min(strides[:-1]) < 0:
        return -1, 0
    halo, run_bytes = ceil_div(SECTOR, size * strides[axis]), size * strides[axis] * tile[axis]
    starts = (run_bytes, *(size * stride for stride in strides if abs(stride) > strides[axis]))
    is_worthwhile = 2 * halo < tile[axis] and run_bytes < _MAX_OVERLAPPED and any(each % SECTOR for each in starts)
    return (axis, halo) if is_worthwhile else (-1, 0)


def choose_box(domain: Domain, capacity: int) -> Box:
    """Returns a tile whose operands fit in `capacity` bytes of shared memory."""
    tile = _Growth(domain, capacity).tile
    overlap = _overlap(domain, tile)
    if overlap[1] and _overlap(domain, wider := _Growth(domain, capacity, *overlap).tile) == overlap:
        tile = wider
    return Box(tuple(tile), *overlap)
