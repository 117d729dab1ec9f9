"""How a grid covers rows. Maps, scans, reductions and thin products share it; device/rows.wgsl is its other half."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import ceil_div, power_of_two
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.linker import statement_count

THREADS = 256
FULL_GRID = 256  # with fewer workgroups than this, a large GPU is partly idle
_MAX_TILES = 256  # in a chunk, which bounds the error of a running sum, and the time that a workgroup takes
_FEW_TILES = 4  # walking this many takes less time than another dispatch
_MAX_STATEMENTS = 4096
_COLUMN_SLOTS = 8  # vectors side by side: a cache line of f32


@dataclass(frozen=True)
class Tiling:
    """`lanes` threads walk each row in steps, and a thread takes `vectors` steps of each tile.

    A step is a vector along the row. If `across`, rows lie side by side in memory: a vector then has one point of each
    of several rows, which count as one here, and neighbouring threads take neighbouring rows.
    """

    rows: int
    steps: int
    lanes: int
    vectors: int
    across: bool = False
    threads: int = THREADS
    chunks: int = 1  # workgroups along a row

    @property
    def slots(self) -> int:
        """The rows in one workgroup."""
        return self.threads // self.lanes

    @property
    def row_groups(self) -> int:
        return ceil_div(self.rows, self.slots)

    @property
    def groups(self) -> int:
        return self.row_groups * self.chunks

    @property
    def tiles(self) -> int:
        """The tiles in one chunk."""
        return ceil_div(self.steps, self.lanes * self.vectors * self.chunks)

    def split(self, groups: int | None = None) -> "Tiling":
        """Returns the tiling with rows cut into chunks: enough for that many workgroups, or else one for each tile."""
        tiles = max(replace(self, chunks=1).tiles, 1)
        wanted = tiles if groups is None else max(ceil_div(groups, self.row_groups), ceil_div(tiles, _MAX_TILES))
        return replace(self, chunks=ceil_div(tiles, ceil_div(tiles, wanted)))

    @property
    def should_split(self) -> bool:
        """Whether rows are so few or so long that they are worth a second pass over memory."""
        return self.tiles > (_FEW_TILES if self.row_groups < FULL_GRID else _MAX_TILES)

    def tree_bytes(self, partial_bytes: int) -> int:
        """Returns the workgroup memory of `over_lanes`."""
        return (self.threads + self.slots) * partial_bytes if self.lanes > 1 else 0

    def scalars(self) -> dict[str, int]:
        names = ("rows", "steps", "row_groups", "chunks", "tiles")
        return {name: getattr(self, name) for name in names}

    def constants(self) -> dict[str, object]:
        shape = {"ACROSS": self.across, "LANES": self.lanes, "SLOTS": self.slots, "VECTORS": self.vectors}
        return {**shape, "CHUNKED": self.chunks > 1}

    def tree_constants(self) -> dict[str, object]:
        branches = power_of_two(math.isqrt(self.lanes))
        return {"ONE_LANE": self.lanes == 1, "BRANCHES": branches, "FAN_IN": self.lanes // branches}


@dataclass(frozen=True)
class Rows:
    """A domain whose rows are scanned or reduced, and how threads cover it."""

    domain: Domain
    width: int
    indices: tuple[Sequence[int], Sequence[int]]  # the axes that number the rows, and those that number the steps
    tiling: Tiling

    @property
    def side(self) -> int:
        """The rows of the domain that one vector has points of."""
        return self.width if self.tiling.across else 1


def most_points(source: str) -> int:
    """Returns how many points a thread may take. Each is a copy of the region, and a long kernel compiles slowly."""
    return power_of_two(_MAX_STATEMENTS // statement_count(source) + 1) // 2 or 1


def vectors_for(domain: Domain, source: str, width: int, items: int, least: int = 1) -> int:
    """Returns how many vectors a thread may hold, if it has registers for `items` words of each of two operands."""
    words = sum(ceil_div(view.element.size, 4) for view in domain.views if view.buffer >= 0)
    points = max(2 * items // max(words, 2), least * width if words <= 8 else 0)
    return power_of_two(min(points, most_points(source)) // width + 1) // 2 or 1


def rows_of(domain: Domain, source: str, axes: Sequence[int], items: int, most_lanes: int = THREADS) -> Rows:
    """Returns the rows that span `axes`. Alignment plays no part, so that it cannot change the order of a sum."""
    domain, outer = domain.as_rows(axes)
    count = len(domain.shape)
    is_across = domain.shape[outer - 1] >= 4 and domain.traffic_along(outer - 1) > domain.traffic_along(-1)
    indices: tuple[Sequence[int], Sequence[int]] = (range(outer), range(outer, count))
    if is_across:
        domain = domain.changed(lambda view: view.permuted([*range(outer - 1), *range(outer, count), outer - 1]))
        indices = ([*range(outer - 1), count - 1], range(outer - 1, count - 1))
    width = 4 if is_across else domain.max_vector_width()
    extents = domain.extents(width)
    rows, steps = (math.prod(extents[axis] for axis in each) for each in indices)
    vectors = vectors_for(domain, source, width, 2 * items if is_across else items, least=2)  # or barriers dominate
    if is_across:  # narrower strips make more workgroups
        slots = min(_COLUMN_SLOTS if rows >= _COLUMN_SLOTS * FULL_GRID else _COLUMN_SLOTS // 2, power_of_two(rows))
        most_lanes = THREADS // slots
    if rows * steps <= THREADS * FULL_GRID:  # a small problem is done soonest with the least work for each thread
        vectors = min(vectors, power_of_two(ceil_div(steps, most_lanes)))
    lanes = min(power_of_two(max(ceil_div(steps, vectors), 1 if is_across else min(steps, 8))), most_lanes)
    if not is_across and vectors > 1:  # a few more vectors, rather than nearly twice the lanes or tiles
        fitting = (each for each in (lanes // 2, lanes) if each >= 8 and 2 * steps <= 3 * each * vectors)
        lanes, vectors = next(((each, ceil_div(steps, each)) for each in fitting), (lanes, vectors))
    vectors = max(min(vectors, power_of_two(ceil_div(steps, lanes))), 1)
    return Rows(domain, width, indices, Tiling(rows, steps, lanes, vectors, is_across, max(lanes, THREADS)))
