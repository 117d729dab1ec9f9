"""Decides how a reduction's rows are shared among threads, blocks and launches."""

from dataclasses import dataclass, replace

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import ceil_div, power_of_two


@dataclass(frozen=True)
class Problem:
    columns: bool  # whether vectors run across the rows
    rows: int  # or, with `columns`, vectors of rows
    adjacent_rows: int  # with `columns`, how many of those lie side by side in memory
    vectors: int  # along one row
    width: int  # of a vector, in points
    vector_bytes: int  # that the folds load for one vector
    input_bytes: int  # of all the inputs, for one vector
    staged_bytes: int  # of shared memory, for one point
    folds: int
    rereads: bool  # whether a row that does not stay in registers is read more than once
    must_split: bool


@dataclass(frozen=True)
class Schedule:
    threads: int  # in a block
    row_threads: int  # of a block, that share a row
    vectors: int  # of a row, that a thread holds at once
    depth: int = 1  # how many rows, or vectors of rows, a thread holds at once
    is_resident: bool = False  # whether the rows stay in registers between passes
    cluster: int = 1  # blocks that share a row, and combine their states in distributed shared memory
    splits: int = 0  # blocks that share a row, whose states another launch combines; 0 if there is no such launch
    blocks_per_sm: int = 1  # that the compiler must leave registers for

    def tiles(self, problem: Problem) -> int:
        """Returns the number of groups of rows that each get a block, a cluster or `splits` blocks."""
        return ceil_div(problem.rows * self.row_threads, self.threads * self.depth)


def schedule(problem: Problem, device: DeviceInfo) -> Schedule:
    chosen = (
        _columns(problem, device)
        if problem.columns
        else _staged(problem)
        if problem.staged_bytes
        else _rows(problem, device)
    )
    is_light = problem.input_bytes * chosen.vectors * chosen.depth <= 128 and problem.input_bytes <= 16
    threads = 1024 if is_light or chosen.cluster > 1 else 512
    return replace(chosen, blocks_per_sm=max(threads // chosen.threads, 1))


def _staged(problem: Problem) -> Schedule:
    most = max(min(128 // problem.staged_bytes, 32), 8)
    row_threads = power_of_two(ceil_div(problem.vectors, most))
    held = ceil_div(problem.vectors, row_threads)
    return Schedule(
        max(128, 16 * row_threads), row_threads, held, power_of_two(most // held + 1) // 2, is_resident=True
    )


def _batch(problem: Problem) -> int:
    return 4 if problem.vector_bytes > 8 else 8 if problem.vector_bytes > 2 else 16


def _most_held(problem: Problem) -> int:
    return max(min(128 // max(problem.vector_bytes, 1), 16), 2)


def _max_cluster(problem: Problem, device: DeviceInfo) -> int:
    return device.max_cluster if device.is_hopper and problem.folds else 1


def _rows(problem: Problem, device: DeviceInfo) -> Schedule:
    rows, vectors, batch, sms = problem.rows, max(problem.vectors, 1), _batch(problem), device.multiprocessors
    if rows * vectors <= 256 * sms and vectors <= 1024:
        row_threads = power_of_two(vectors)
        return Schedule(max(row_threads, 128), row_threads, 1, is_resident=True)
    if vectors <= 256 * batch:
        row_threads = power_of_two(max(ceil_div(vectors, batch), min(vectors, 8)))
        held = ceil_div(vectors, row_threads)
        depth = max(min(batch // held, rows * row_threads // (2048 * sms)), 1) if row_threads <= 32 else 1
        return Schedule(max(row_threads, 128), row_threads, held, power_of_two(depth + 1) // 2, is_resident=True)
    if problem.rereads or rows < sms:
        for threads in (256, 512):
            cluster = power_of_two(ceil_div(vectors, threads * _most_held(problem)))
            most = min(_max_cluster(problem, device), 8 if threads == 256 else 16)
            if cluster <= most:
                while 2 * cluster <= most and rows * cluster < sms and vectors > 2 * cluster * threads:
                    cluster *= 2
                return Schedule(threads, threads, ceil_div(vectors, threads * cluster), 1, True, cluster)
    return _streamed(problem, device, 256, 256)


def _streamed(problem: Problem, device: DeviceInfo, threads: int, row_threads: int) -> Schedule:
    batch, tiles = _batch(problem), ceil_div(problem.rows * row_threads, threads)
    splits = min(4 * device.multiprocessors // tiles, ceil_div(problem.vectors, batch * row_threads))
    splits = max(splits, 1) if problem.must_split or (splits > 1 and problem.folds) else 0
    return Schedule(threads, row_threads, batch, splits=splits)


def _columns(problem: Problem, device: DeviceInfo) -> Schedule:
    rows, vectors, batch, sms = problem.rows, max(problem.vectors, 1), _batch(problem), device.multiprocessors
    widest = min(256, power_of_two(48 * 1024 // (9 * 16 * max(problem.folds, 1)) + 1) // 2) // problem.width
    lanes = max(min(power_of_two(problem.adjacent_rows), 32, widest), 1)
    if not problem.must_split:
        held = max(_most_held(problem), batch)
        if vectors <= held and problem.adjacent_rows >= 8:
            depth = max(min(batch // vectors, rows // (2048 * sms)), 1)
            return Schedule(128, 1, vectors, power_of_two(depth + 1) // 2, is_resident=True)
        for slots in (lanes, max(lanes // 2, 1), max(lanes // 4, 1), max(lanes // 8, 1)):
            row_threads = min(256 // slots, power_of_two(ceil_div(vectors, batch)))
            if vectors <= row_threads * held and (slots * problem.vector_bytes >= 32 or slots == lanes):
                return Schedule(max(slots * row_threads, 32), row_threads, ceil_div(vectors, row_threads), 1, True)
    return _streamed(problem, device, 256, 256 // lanes)
