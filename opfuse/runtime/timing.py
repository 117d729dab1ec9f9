"""Times the steps of a plan on the GPU."""

import statistics
from collections.abc import Sequence

from opfuse.cuda.plan import Step
from opfuse.runtime import launcher
from opfuse.runtime.arrays import Held, cupy_framework
from opfuse.runtime.executable import LoadedPlan
from opfuse.runtime.toolkit import load_cupy

_REPEATS, _REPLAYS = 10, 9


def time_steps(loaded: LoadedPlan, arguments: Sequence[Held | int]) -> list[tuple[Step, float]]:
    """Runs the plan, then replays each step alone in a CUDA graph. Gives median seconds, with a warm L2."""
    cuda = load_cupy().cuda
    cuda.Device().synchronize()
    timed = []
    with cuda.Stream(non_blocking=True) as stream:
        _results, _scratch, addresses = loaded.allocate(arguments, cupy_framework())
        launches = loaded.ready(addresses, stream.ptr)
        launcher.start(launches)
        for step in loaded.plan.steps:
            own, launches = launches[: len(step.launches)], launches[len(step.launches) :]
            stream.begin_capture()
            launcher.start(own * _REPEATS)
            graph = stream.end_capture()
            marks = [stream.record()]
            for _ in range(_REPLAYS):
                graph.launch(stream)
                marks.append(stream.record())
            stream.synchronize()
            milliseconds = statistics.median(map(cuda.get_elapsed_time, marks, marks[1:]))
            timed.append((step, milliseconds / 1e3 / _REPEATS))
    return timed
