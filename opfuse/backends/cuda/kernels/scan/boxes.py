"""Plans a scan whose tiles pass through shared memory: see scan_boxes.cuh."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from operator import mul
from typing import Annotated

from opfuse.backends.base.plan import ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.scan.box_layout import SECTOR, THREADS, Box, Staged, choose_box, staged_operands
from opfuse.backends.cuda.kernels.scan.tiles import Scanning, tree_nodes
from opfuse.backends.cuda.params import Operands, Struct

_RESIDENT = 4  # blocks on a multiprocessor
_LEAST_BYTES = 16 << 10  # of a tile
_MIN_CHAINED_STRIPS = 88  # with fewer, a chained scan leaves the GPU idle
_SIBLINGS = 4  # that a thread of the tree's look-back awaits
_PREFETCH_BYTES = 6 << 20  # how far ahead the inputs are prefetched into L2, if the tiles look back
_BYTES_PER_CYCLE, _LOOKING_BYTES_PER_CYCLE = 2400, 2000  # at which the first wave's tiles start loading
_MAX_CONSTANT_PITCH = 640  # a larger one follows the sizes too closely to be a template argument
_MAX_CONSTANT_ROWS = 8


class TileBuffer(Struct):
    """Where an operand's part of a tile lies in shared memory, in bytes, and how threads share out its copy."""

    start: int
    pitches: Annotated[Sequence[int], "i64[AXES]"]
    pieces: Divisor  # of 16 bytes in a run, at most
    period: Divisor  # runs this far apart are aligned alike, and go to one thread
    share: int = 0  # of the operand for each block, if the blocks go through it in order


class BoxParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    buffers: Annotated[Sequence[TileBuffer], "TileBuffer<AXES>[Body::Inputs::COUNT + Body::Outputs::COUNT]"]
    sizes: Annotated[Sequence[int], "i64[AXES]"]
    tile: Annotated[Sequence[Divisor], "Divisor[AXES]"]
    step: int  # from one tile to the next, along the axis where they overlap
    grid: Annotated[Sequence[Divisor], "Divisor[AXES]"]
    strips: Divisor  # the tiles side by side
    columns: Divisor  # in a tile
    chunks: int  # in a column of a tile, one to a thread
    chunk_rows: int
    first_wave: int  # the blocks that start together, if more follow
    stagger: int  # cycles from one of those blocks' loads to the next one's
    prefetch_distance: int  # as in ScanParams, and so are the rest
    statuses: int
    tile_status: Annotated[View | None, "u64*"]


def _phase(view: View) -> int:
    return (view.misalignment + view.offset * view.element.size) % ALIGNMENT


def _is_aligned(view: View, box: Box, staged: Staged) -> bool:
    """Returns whether every run of every tile starts and ends on a multiple of 16 bytes."""
    lengths, below = [staged.run_bytes], 0
    for axis, (size, extent, halo) in enumerate(zip(view.shape, box.extents, box.halos, strict=True)):
        step = view.strides[axis] * view.element.size
        if axis not in staged.run:
            lengths.append(step)
            continue
        below += (extent - 1) * min(step, 0)
        lengths += [step * (extent - halo), step * (size - extent)] if extent < size else []
    return all(each % ALIGNMENT == 0 for each in (_phase(view) + below, *lengths))


def _staging(domain: Domain, box: Box, number: int, staged: Staged, start: int) -> tuple[str, TileBuffer]:
    """Returns an operand's C++ `Staging`, and its buffer."""
    view, owner, tile = domain.operands[number], domain.operands[staged.owner], box.extents
    assert isinstance(view, View) and isinstance(owner, View)
    size, is_aligned = view.element.size, _is_aligned(view, box, staged)
    drifts = ((own - other) * size for own, other in zip(view.strides, owner.strides, strict=True))
    is_shifted = any(each % ALIGNMENT for each in (_phase(view) - _phase(owner), *drifts))
    across = [axis for axis in range(len(tile)) if axis not in staged.run]
    down, run = max(across, key=tile.__getitem__, default=0), sum(1 << axis for axis in staged.run)
    pitch = staged.pitches[-1] if abs(staged.pitches[-1]) < _MAX_CONSTANT_PITCH else 0

    if number < domain.inputs:
        unit, pieces = ALIGNMENT, ceil_div(staged.run_bytes + (0 if is_aligned else ALIGNMENT - size), ALIGNMENT)
    else:
        unit, pieces = SECTOR, max(staged.run_bytes // ALIGNMENT, 1)
    least = unit // math.gcd(unit, view.strides[down] * size)
    jobs = least * pieces * math.prod(tile[axis] for axis in across if axis != down)
    period = min(least * max(THREADS // jobs, 1), tile[down]) if across else 1
    buffer = TileBuffer(start=start, pitches=staged.pitches, pieces=Divisor.of(pieces), period=Divisor.of(period))
    if view.permuted([len(tile) - 1, *range(len(tile) - 1)]).is_contiguous:
        buffer = replace(buffer, share=view.distinct_bytes // math.prod(box.grid(view.shape)) // ALIGNMENT * ALIGNMENT)
    return instance("Staging", True, run, down, is_aligned, staged.owner, is_shifted, pitch), buffer


def _chunk_rows(tile: Sequence[int], pitches: Sequence[int]) -> int:
    """Returns the rows of a chunk, such that the chunks of one warp start in different banks."""
    columns = math.prod(tile[:-1])
    least = ceil_div(tile[-1], max(THREADS // columns, 1))
    if columns >= 32:
        return least
    starts = [sum(map(mul, at, pitches)) for at in product(*map(range, tile[:-1]))]

    def cycles(rows: int) -> int:
        words = {(lane // columns * rows * pitches[-1] + starts[lane % columns]) // 4 for lane in range(32)}
        return rows * (1 + max(Counter(word % 32 for word in words).values()))

    return min(range(least, least + 32), key=cycles)


def plan_boxes(scan: Scanning) -> None:
    plan, domain = scan.plan, scan.domain
    resident = min(_RESIDENT, plan.device.shared_bytes // (32 << 10))
    reserved, wave = 3 * THREADS * scan.state_bytes + 1152, resident * plan.device.multiprocessors
    capacity = ((plan.device.shared_bytes + 1024) // resident - reserved) // 128 * 128
    whole = sum(each.bytes for each in staged_operands(domain, domain.shape).values())
    box = choose_box(domain, min(max(11 * whole // (10 * wave), _LEAST_BYTES), capacity))
    tile, grid, staged = box.extents, box.grid(domain.shape), staged_operands(domain, box.extents)
    strips, columns, tiles = math.prod(grid[:-1]), math.prod(tile[:-1]), grid[-1]
    chunk_rows = _chunk_rows(tile, max(staged.values(), key=lambda each: each.bytes).pitches)

    carry, looking, nodes, status = "NONE", 1, 0, None
    if tiles > 1 and strips >= _MIN_CHAINED_STRIPS:
        carry, status = "CHAIN", scan.tile_status(strips * columns, is_chained=True)
    elif tiles > 1:
        carry, looking = "TREE", power_of_two(columns)
        nodes = tree_nodes(tiles, THREADS if looking > 1 else 32, looking, _SIBLINGS)
        status = scan.tile_status(strips * looking * nodes)

    unused = TileBuffer(start=0, pitches=[0] * len(tile), pieces=Divisor.of(1), period=Divisor.of(1))
    stagings, buffers, used = [instance("Staging", False)] * len(domain.operands), [unused] * len(domain.operands), 0
    for number, each in staged.items():
        stagings[number], buffers[number] = _staging(domain, box, number, each, used)
        used += each.bytes
    rows = tile[-1] if tiles == 1 and tile[-1] == chunk_rows <= _MAX_CONSTANT_ROWS else 0
    layout = (len(tile), domain.rank, domain.index_type, instance("Types", *stagings), box.overlaps)
    plan.launch(
        f"{scan.kernel.name}_boxes",
        "kernels/scan/scan_boxes.cuh",
        scan.kernel.source,
        instance("ScanBoxes", scan.body, *layout, resident, f"Carry::{carry}", looking, rows),
        blocks=strips * tiles,
        threads=THREADS,
        shared_bytes=max(capacity, used),
        params=BoxParams(
            operands=Operands.of(domain.operands, domain.rank),
            buffers=buffers,
            sizes=domain.shape,
            tile=[Divisor.of(extent) for extent in tile],
            step=tile[box.overlaps] - box.halo,
            grid=[Divisor.of(count) for count in grid],
            strips=Divisor.of(strips),
            columns=Divisor.of(columns),
            chunks=ceil_div(tile[-1], chunk_rows),
            chunk_rows=chunk_rows,
            first_wave=wave if strips * tiles > wave else 0,
            stagger=used // (_LOOKING_BYTES_PER_CYCLE if carry == "TREE" else _BYTES_PER_CYCLE),
            prefetch_distance=_PREFETCH_BYTES // used if carry == "TREE" else 0,
            statuses=nodes,
            tile_status=status,
        ),
        is_tuned=len(domain.operands) == 2,
    )
