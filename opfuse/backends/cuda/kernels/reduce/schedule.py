"""The ways to share a reduction's rows among threads, blocks and launches."""

from collections.abc import Iterator
from dataclasses import dataclass

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import ceil_div, power_of_two

_THREADS = 256
_HELD_BYTES = 128  # of a thread's inputs: half of the 64 registers that it has at full occupancy
_MOST_HELD = 16  # vectors; more would take long to compile
_MOST_SCALARS = 32
_MOST_STAGED = 28  # elements for each thread
_SHARED_BYTES = 48 << 10
_STATE_BYTES = 16  # the most that one fold needs


@dataclass(frozen=True)
class Crossed:
    """A large operand that is contiguous along another axis than the vectors, and so moves an element at a time."""

    count: int  # of its elements
    size: int  # of each
    is_output: bool
    apart: int  # the bytes from one vector's element to the next vector's
    run: int  # how many adjacent elements of it a warp could take
    is_tiled: bool  # whether a tile order gives the warp that run; if not, the schedule's shape decides


@dataclass(frozen=True)
class Problem:
    """What the choice of a schedule depends on."""

    columns: bool  # whether vectors run across the rows
    rows: int  # or, with `columns`, vectors of rows
    vectors: int  # along one row
    adjacent: int  # how many vectors lie side by side in memory
    width: int  # of a vector, in points
    vector_bytes: int  # of one vector of the largest operand
    held_bytes: int  # of one vector of all the inputs that folds read
    staged_bytes: int  # of shared memory for each point
    folded_bytes: int  # of memory that a pass reads
    moved_bytes: int  # of memory, if each operand moves once
    folds: int
    passes: int  # that the folds take if the row streams
    writes_points: bool
    must_split: bool
    is_peeled: bool = False
    costly_ops: int = 0  # at each point
    crossed: tuple[Crossed, ...] = ()
    divisions: int = 0  # that find a row's coordinates from its number

    @property
    def across(self) -> int:
        """How many rows one vector belongs to."""
        return self.width if self.columns else 1


@dataclass(frozen=True)
class Schedule:
    threads: int  # in a block
    row_threads: int  # of a block, that share a row
    vectors: int  # of a row, that a thread holds at once
    depth: int = 1  # how many rows, or vectors of rows, a thread holds at once
    is_resident: bool = False  # whether the rows stay in registers between passes
    cluster: int = 1  # blocks that share a row, and combine their states in distributed shared memory
    splits: int = 0  # blocks that share a row, whose states another launch combines; 0 if there is no such launch

    def blocks(self, problem: Problem) -> int:
        return ceil_div(problem.rows * self.row_threads, self.threads * self.depth) * (self.splits or self.cluster)

    def blocks_per_sm(self, problem: Problem) -> int:
        """Returns how many blocks the compiler must leave registers for. Given a free hand, it takes twice as many."""
        states = self.depth * problem.across * problem.folds
        registers = self.depth * self.vectors * ceil_div(problem.held_bytes, 4)
        registers += states + 16 if self.is_resident else 2 * states + 24
        threads = 1024 if registers <= 64 else 768 if registers <= 80 else 512
        return max(min(threads // self.threads, 32), 2 if self.cluster > 8 else 1)  # or 16 blocks may not fit a GPC

    def shared_bytes(self, problem: Problem) -> int:
        """Returns a bound on the shared memory in which warps and blocks exchange their states."""
        slots = self.threads // self.row_threads
        warps = min(self.row_threads, self.threads // 32) if problem.columns else ceil_div(self.row_threads, 32)
        if warps == self.cluster == 1:
            return 0
        return (warps + self.cluster + 1) * slots * problem.across * problem.folds * _STATE_BYTES


def candidates(problem: Problem, device: DeviceInfo) -> list[Schedule]:
    """Returns the schedules that are worth comparing, at least one."""
    if problem.staged_bytes:
        most = max(min(_HELD_BYTES // problem.staged_bytes, _MOST_STAGED), 8)
        if problem.costly_ops > 1:  # each element has its own copy of such ops, for each fold
            most = min(most, max(4, ceil_div(problem.vectors, 8)))
        return list(dict.fromkeys(_staged(problem, min(most, each)) for each in (most, 16, 8)))
    found = [*_resident(problem, device), *_streamed(problem, device)]
    return [each for each in found if each.shared_bytes(problem) < _SHARED_BYTES]


def _powers_of_two(least: int, most: int) -> list[int]:
    return [1 << exponent for exponent in range(least.bit_length() - 1, most.bit_length())]


def _most_held(problem: Problem) -> int:
    return max(min(_HELD_BYTES // max(problem.held_bytes, 1), _MOST_HELD), 1)


def _most_depth(problem: Problem) -> int:
    """Returns how many rows a thread may take.

    Costly ops have branches, and so gain nothing from more, unless rows are so short that starting blocks is the limit.
    """
    return 2 if problem.costly_ops > 1 and problem.vectors * problem.width > 2 else 4


def _blocks(problem: Problem) -> Iterator[tuple[int, int]]:
    """Yields the threads of a block, and how many of them share a row."""
    if problem.columns:
        yield _THREADS // 2, 1
        for threads in (_THREADS, 2 * _THREADS):
            lanes = _powers_of_two(1, min(power_of_two(problem.rows), 32))
            yield from ((threads, threads // each) for each in lanes)
    else:
        yield from ((max(each, _THREADS // 2), each) for each in _powers_of_two(1, 1024))


def _resident(problem: Problem, device: DeviceInfo) -> Iterator[Schedule]:
    most, vectors = _most_held(problem), max(problem.vectors, 1)
    for threads, row_threads in () if problem.must_split else _blocks(problem):
        has_cluster = device.is_hopper and problem.folds and row_threads > 1 and _THREADS <= threads < 1024
        for cluster in _powers_of_two(1, device.max_cluster if has_cluster else 1):
            held = ceil_div(vectors, row_threads * cluster)
            # Below a whole block, more threads serve a row better than the last of the registers do.
            room = most - (most >= 8 and row_threads < _THREADS and not problem.columns)
            if row_threads == 1 and problem.width == 1:  # a thread with a whole row has nothing to exchange
                room = max(room, _MOST_SCALARS if problem.held_bytes <= 4 else 0)
            if held <= room and (row_threads * cluster < 2 * vectors or (problem.columns and cluster == 1)):
                is_one_warp = row_threads <= (1 if problem.columns else 32)
                deepest = max(min(most // 2, 32 // problem.width) // held, 1) if is_one_warp else 1
                for depth in _powers_of_two(1, min(deepest, _most_depth(problem))):
                    yield Schedule(threads, row_threads, held, depth, is_resident=True, cluster=cluster)


def _streamed(problem: Problem, device: DeviceInfo) -> Iterator[Schedule]:
    is_light = problem.columns and problem.folds == 1  # any other needs half of its registers for unpacked terms
    most = _most_held(problem) if is_light else min(max(_HELD_BYTES // 2 // max(problem.held_bytes, 1), 2), _MOST_HELD)
    most = min(most, (64 if is_light else 32) // problem.width)
    for threads, row_threads in _blocks(problem) if problem.vectors else ():
        for held in {most, ceil_div(most, 2)}:
            whole, batches = Schedule(threads, row_threads, held), ceil_div(problem.vectors, held * row_threads)
            if not problem.must_split and batches > 1:
                yield whole
            wave = device.multiprocessors * whole.blocks_per_sm(problem)
            tiles = whole.blocks(problem)
            targets = (wave, 4 * wave) if 8 * tiles > wave else (wave,)  # a few large splits may fill a wave unevenly
            for splits in {min(max(target // tiles, 1), batches) for target in targets}:
                if problem.must_split or (splits > 1 and problem.folds and threads == _THREADS):
                    yield Schedule(threads, row_threads, held, splits=splits)


def _staged(problem: Problem, most: int) -> Schedule:
    """A thread takes at most so many elements. A block has a multiple of 16 rows, so that they start aligned."""
    row_threads = power_of_two(ceil_div(problem.vectors, most))
    held = ceil_div(problem.vectors, row_threads)
    depth = _powers_of_two(1, min(most // held, _most_depth(problem)))[-1]
    return Schedule(max(_THREADS // 2, 16 * row_threads), row_threads, held, depth, is_resident=True)
