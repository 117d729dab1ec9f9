"""Estimates the time of a reduction's schedule, in microseconds.

Memory traffic, instruction issue and the latencies of the blocks overlap, so the longest of the three mostly decides.
The constants were fitted to random problems on an H200. Only the order of the estimates matters.
"""

import math

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import ceil_div
from opfuse.backends.cuda.kernels.reduce.schedule import Problem, Schedule

# Memory.
_BYTES_PER_US = 34_000  # for each multiprocessor, when all of them load
_PEAK_BYTES_PER_US = 150_000  # for one that has memory to itself
_CACHE_BYTES = 24_000_000  # of rows in flight, at which a later pass finds half of them in L2
_STATE_BYTES = 72  # what it costs to store a split's state, and to combine it
_RUN_BYTES = 16  # runs of adjacent bytes that are this short take twice as long
_SHORT_ROW_BYTES = 64
_TINY_ROW_VECTORS = 3
_L1_RATIO = 7  # of its bandwidth to that of memory
_LINES_PER_US = 1_500  # that one multiprocessor's accesses can touch
_SHARED_SECTOR = 100  # the cost in bytes of a store to a sector that another block completes
_PARTIAL_SECTOR = 0.5  # the cost of moving a sector's unused bytes, which only L2 does

# Instructions of one thread.
_ISSUES_PER_US = 110_000  # for each multiprocessor
_PER_THREAD = 31
_PER_DIVISION = 20  # for each row, with the work on the coordinate that it gives
_PER_VECTOR = 7.6
_PER_EDGE = 40  # for each vector of a peeled row that may be partial
_SHORT_PEELED_VECTORS = 512  # in a longer row, few threads have such a vector
_PER_STAGING = 60
_PER_POINT = 1.4  # for each fold, and for the results
_PER_SHUFFLE = 2.6
_PER_BARRIER = 27
_CROWDED = 1.4  # the factor on points, if registers are too few to keep what one pass derived for the next

# Latencies.
_START = 0.58
_LAUNCH = 1.6  # each further one
_LOAD = 0.2
_CLUSTER_BARRIER = 0.08  # for each doubling of the cluster
_INSTRUCTION = 0.0008
_COSTLY_OP = 0.02  # at one point; such ops have branches, so they run one after another
_OWN_WORK = 0.53  # the part of its own traffic and instructions that a block waits for
_EXPOSED = 1.0  # the part of one block's latency that nothing overlaps, as the grid starts and drains


def estimate(problem: Problem, schedule: Schedule, device: DeviceInfo) -> float:
    blocks, sms = schedule.blocks(problem), device.multiprocessors
    busiest, wave = ceil_div(blocks, sms), sms * schedule.blocks_per_sm(problem)
    reads = 1 if schedule.is_resident else problem.passes + problem.writes_points
    sharing = schedule.row_threads * (schedule.splits or schedule.cluster)
    batches = reads * ceil_div(max(problem.vectors, 1), schedule.vectors * sharing)

    in_flight = problem.folded_bytes * (1 if schedule.splits else min(wave / blocks, 1))
    reread = (reads - 1) * problem.folded_bytes * in_flight / (in_flight + _CACHE_BYTES)
    traffic = (problem.moved_bytes + reread) * _coalescing(problem, schedule)
    traffic += _STATE_BYTES * schedule.splits * problem.rows * problem.across * problem.passes
    lines, wasted = _crossings(problem, schedule)
    traffic += wasted
    memory = traffic * max(1 / (sms * _BYTES_PER_US), busiest / (blocks * _PEAK_BYTES_PER_US))

    instructions = _instructions(problem, schedule, batches, reads)
    issue = busiest * max(schedule.threads * instructions / _ISSUES_PER_US, lines / blocks / _LINES_PER_US)

    block = _LOAD * batches + _INSTRUCTION * instructions
    block += _CLUSTER_BARRIER * problem.folds * math.log2(schedule.cluster)
    waves = (max(blocks / wave, 1) + ceil_div(blocks, wave)) / 2
    latency = waves * (block + _OWN_WORK * (memory + issue) / busiest)

    launches = 2 * problem.passes + problem.writes_points if schedule.splits else 1
    points = batches * schedule.vectors * schedule.depth * problem.width
    block += _COSTLY_OP * problem.costly_ops * points * max(1 - 2 * blocks * schedule.threads / (1024 * sms), 0)
    return _START + _LAUNCH * (launches - 1) + _EXPOSED * block + math.cbrt(memory**3 + issue**3 + latency**3)


def copy_time(size: int, device: DeviceInfo) -> float:
    """Returns what a transposing copy of so many bytes adds."""
    return _LAUNCH + 2 * size / (device.multiprocessors * _BYTES_PER_US)


def _crossings(problem: Problem, schedule: Schedule) -> tuple[float, float]:
    """Returns the cache lines that accesses to the crossed operands touch, and the cost in bytes of partial sectors."""
    slots, lines, wasted = schedule.threads // schedule.row_threads, 0.0, 0.0
    in_block, in_warp = (schedule.row_threads, 32 // slots) if problem.columns else (slots, 32 // schedule.row_threads)
    for each in problem.crossed:
        run = each.run if each.is_tiled else min(max(in_warp, 1), each.run)
        if each.is_output:
            stored = max(each.run * min(slots, 32) // 32, 1) if each.is_tiled else min(in_block, each.run)
            is_shared = stored * each.size < min(32, each.apart)
            wasted += is_shared * _SHARED_SECTOR * each.count / stored
        lines += each.count / 32 * ceil_div(32 // run * min(each.apart, 128), 128)
        if not each.is_output and not each.is_tiled:  # a block's loads share sectors through L1
            run = each.run if each.apart <= 128 else min(in_block, each.run)
        wasted += _PARTIAL_SECTOR * each.count * max(min(each.apart, 32) / run - each.size, 0)
    return lines, wasted


def _instructions(problem: Problem, schedule: Schedule, batches: int, reads: int) -> float:
    """Returns how many instructions a thread runs."""
    lanes = max(32 * schedule.row_threads // schedule.threads, 1) if problem.columns else min(schedule.row_threads, 32)
    barriers = (schedule.row_threads > lanes) * (1 + problem.columns) + (schedule.cluster > 1)
    shuffles = schedule.depth * problem.across * (1 + math.log2(lanes))
    held = schedule.vectors * schedule.depth
    per_point = _PER_POINT * (problem.folds + problem.writes_points) / reads
    if held * problem.width > 32 and problem.folds + problem.writes_points > 1:
        per_point *= _CROWDED
    combining = problem.folds * (_PER_SHUFFLE * shuffles + _PER_BARRIER * barriers)
    placing = _PER_THREAD + _PER_DIVISION * problem.divisions * schedule.depth
    if problem.is_peeled and (problem.vectors <= _SHORT_PEELED_VECTORS or not problem.writes_points):
        placing += _PER_EDGE * schedule.depth * min(schedule.vectors, 3)
    if problem.staged_bytes:
        return placing + _PER_STAGING + held * (1 + per_point) + combining
    return placing + batches * held * (_PER_VECTOR + per_point * problem.width) + combining


def _is_tiny(problem: Problem) -> bool:
    """Returns whether a row is so few, narrow vectors that one thread's stores to its sector cost little."""
    return problem.vectors <= _TINY_ROW_VECTORS and problem.vector_bytes <= _RUN_BYTES // 2


def _coalescing(problem: Problem, schedule: Schedule) -> float:
    """Returns the factor by which a warp's short runs of adjacent bytes slow memory down."""
    if problem.staged_bytes:
        return 1
    if problem.columns:
        lanes = min(schedule.threads // schedule.row_threads, 32)
        run = lanes if lanes < problem.adjacent else problem.adjacent * 32 // lanes
    elif problem.vectors * problem.vector_bytes <= _SHORT_ROW_BYTES and (
        not problem.writes_points or _is_tiny(problem)
    ):
        return 1 + (problem.vectors / schedule.row_threads / _L1_RATIO) ** 2  # a thread's next loads hit in L1
    else:
        run = schedule.row_threads if schedule.row_threads < problem.adjacent else 32
    return 1 + (_RUN_BYTES / (run * problem.vector_bytes)) ** 2
