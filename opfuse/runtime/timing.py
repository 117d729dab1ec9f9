"""Times the steps of a plan on the GPU."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opfuse.cuda.plan import Step
from opfuse.runtime import launcher
from opfuse.runtime.arrays import Held, arrays_and_addresses, cupy_framework
from opfuse.runtime.launcher import Ready
from opfuse.runtime.loaded_plan import LoadedPlan
from opfuse.runtime.toolkit import load_cupy

_REPEATS, _REPLAYS = 10, 9


def replay_seconds(stream: Any, launch: Callable[[], object]) -> float:
    """The median time of what `launch` queues, replayed in a CUDA graph."""
    stream.begin_capture()
    for _ in range(_REPEATS):
        launch()
    graph = stream.end_capture()
    marks = [stream.record()]
    for _ in range(_REPLAYS):
        graph.launch(stream)
        marks.append(stream.record())
    stream.synchronize()
    return statistics.median(map(load_cupy().cuda.get_elapsed_time, marks, marks[1:])) / 1e3 / _REPEATS


def time_steps(loaded: LoadedPlan, arguments: Sequence[Held | int], evict: int = 0) -> list[tuple[Step, float]]:
    """Times each step alone, in order, so that each finds the inputs that the steps before it left.

    The L2 cache is warm, unless `evict` bytes are written before each launch; that is then timed as well.
    """
    cupy = load_cupy()
    cupy.cuda.Device().synchronize()
    timed = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        results, scratch, addresses = loaded.allocate(*arrays_and_addresses(arguments), cupy_framework(), stream.ptr)
        memory: list[Any] = [*results, scratch, cupy.cuda.alloc(evict)]
        del results, scratch

        def launch(ready: Sequence[Ready]) -> None:
            if evict:
                memory[-1].memset_async(0, evict, stream)
            launcher.start(ready)

        waiting = loaded.ready(addresses, stream.ptr)
        for step in loaded.plan.steps:
            own, waiting = waiting[: len(step.launches)], waiting[len(step.launches) :]
            timed.append((step, replay_seconds(stream, partial(launch, own))))
    memory.clear()
    cupy.get_default_memory_pool().free_all_blocks(stream)  # the pool would keep them for this stream alone
    return timed
