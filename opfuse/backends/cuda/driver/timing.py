"""Times the steps of a plan on the GPU."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opfuse.backends.base.plan import Step
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.driver import launcher
from opfuse.backends.cuda.driver.arrays import cupy_framework
from opfuse.backends.cuda.driver.contexts import pushed
from opfuse.backends.cuda.driver.discovery import load_cupy, load_driver
from opfuse.backends.cuda.driver.driver import checked
from opfuse.backends.cuda.driver.loaded_plan import LoadedPlan
from opfuse.runtime.arrays import Argument, ArrayInfo, arrays_and_addresses
from opfuse.runtime.footprints import Footprint
from opfuse.support.elements import Element

_REPEATS, _REPLAYS = 10, 9


def replay_seconds(stream: Any, launch: Callable[[], object]) -> float:
    """Returns the median time of what `launch` queues, replayed in a CUDA graph."""
    stream.begin_capture()
    for _ in range(_REPEATS):
        launch()
    graph = stream.end_capture()
    marks = [stream.record()]
    for _ in range(_REPLAYS):
        graph.launch(stream)
        marks.append(stream.record())
    stream.synchronize()
    return float(statistics.median(map(load_cupy().cuda.get_elapsed_time, marks, marks[1:]))) / 1e3 / _REPEATS


def time_steps(loaded: LoadedPlan, arguments: Sequence[Argument], evict: int = 0) -> list[tuple[Step, float]]:
    """Times each step alone, in order, so that each finds the inputs that the steps before it left.

    The L2 cache is warm, unless `evict` bytes are written before each launch; that is then timed as well.
    """
    cupy = load_cupy()
    checked(load_driver().cuCtxSynchronize(), "waiting for the GPU")
    with pushed(loaded.context.handle), cupy.cuda.Stream(non_blocking=True) as stream:
        try:
            return _time_on(stream, loaded, arguments, evict)
        finally:
            cupy.get_default_memory_pool().free_all_blocks(stream)  # the pool would keep them for this stream alone


def _time_on(stream: Any, loaded: LoadedPlan, arguments: Sequence[Argument], evict: int) -> list[tuple[Step, float]]:
    touched = {number for launch in loaded.plan.launches for number in launch.buffers}
    written = touched & {view.buffer for view in loaded.plan.results if isinstance(view, View)}
    arguments = [  # each step runs many times, so it must write to a copy of a donated argument
        _copy_of(each) if number in written and isinstance(each, ArrayInfo) else each
        for number, each in enumerate(arguments)
    ]
    _scratch, address = cupy_framework().scratch(loaded.scratch_bytes, loaded.device)
    *_memory, addresses = loaded.allocate(*arrays_and_addresses(arguments), cupy_framework(), stream.ptr, address)
    evicting = load_cupy().cuda.alloc(evict)

    def launch(ready: Sequence[tuple[Any, Any, int]]) -> None:
        if evict:
            evicting.memset_async(0, evict, stream)
        launcher.start(ready)

    bound = loaded.bound(addresses, stream.ptr)
    waiting, timed = bound.launches, []
    for step in loaded.plan.steps:
        own, waiting = waiting[: len(step.launches)], waiting[len(step.launches) :]
        timed.append((step, replay_seconds(stream, partial(launch, own))))
    return timed


def _copy_of(info: ArrayInfo) -> ArrayInfo:
    """Returns a copy with the same strides and misalignment, made on the current stream."""
    assert isinstance(info.element, Element)
    if 0 in info.shape:
        return info
    cuda, bounds = load_cupy().cuda, Footprint(info.shape, info.strides, info.element.size).bounds
    start, memory = info.address + bounds.start, cuda.alloc(len(bounds) + ALIGNMENT)
    target = memory.ptr + start % ALIGNMENT
    cuda.runtime.memcpyAsync(target, start, len(bounds), cuda.runtime.memcpyDefault, cuda.get_current_stream().ptr)
    return info._replace(array=memory, address=target - bounds.start)
