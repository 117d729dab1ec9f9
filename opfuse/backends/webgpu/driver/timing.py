"""Times dispatches by the device's own clock."""

import statistics
from collections.abc import Sequence
from importlib import import_module

import numpy as np

from opfuse.backends.webgpu.driver.device import Device, Dispatch
from opfuse.backends.webgpu.driver.memory import Buffer
from opfuse.support.errors import OpfuseError

Work = Sequence[tuple[Dispatch, Sequence[Buffer]]]
_SAMPLES, _MAX_REPEATS, _SAMPLE_SECONDS = 5, 50, 2e-3


def _sample(device: Device, work: Work, repeats: int) -> float:
    queries = device.handle.create_query_set(type="timestamp", count=2)
    stamps = device.handle.create_buffer(size=16, usage="QUERY_RESOLVE | COPY_SRC")
    encoder = device.handle.create_command_encoder()
    writes = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
    compute_pass = encoder.begin_compute_pass(timestamp_writes=writes)
    for dispatch, buffers in list(work) * repeats:
        dispatch.encode(compute_pass, buffers)
    compute_pass.end()
    encoder.resolve_query_set(queries, 0, 2, stamps, 0)
    (contents,) = device.submit(encoder, [(Buffer(0, stamps, 16, ""), 16)])
    start, end = contents.view(np.uint64).tolist()
    native = import_module("wgpu.backends.wgpu_native").lib  # wgpu has no public way to ask for the length of a tick
    return float(
        max(end - start, 1) * native.wgpuQueueGetTimestampPeriod(device.handle.queue._internal) * 1e-9 / repeats
    )


def seconds_for(device: Device, work: Work) -> float:
    """Returns the median time of the dispatches, run back to back several times. What fits in the cache stays there."""
    if "timestamp-query" not in device.handle.features:
        raise OpfuseError(f"kernels cannot be timed on {device.name}, which lacks the feature timestamp-query")
    _sample(device, work, 1)  # some drivers compile at the first dispatch
    repeats = min(max(int(_SAMPLE_SECONDS / _sample(device, work, 1)), 1), _MAX_REPEATS)
    return statistics.median(_sample(device, work, repeats) for _ in range(_SAMPLES))
