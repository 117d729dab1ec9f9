"""Many threads, streams, processes and calls."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opfuse.backends.cuda.driver import workspace
from opfuse.backends.cuda.driver.discovery import load_cupy
from tests.programs import random, trace


def scanned_product(ops, x, w):
    return ops.cumsum(ops.matmul(x, w, to="f32"))


TEXT = trace(scanned_product, "?x64xf16", "64x64xf16")
EYE = np.eye(64, dtype=np.float16)


def test_threads_on_their_own_streams_and_on_one(gpu):
    program, cupy = gpu.compile(TEXT), load_cupy()

    def work(number):
        with cupy.cuda.Stream(non_blocking=True) if number % 2 else cupy.cuda.Stream.null:
            x, w = gpu.place(np.full((3000 + number, 64), number, np.float16)), gpu.place(EYE)
            totals = [program(x, w) for _ in range(50)]
            return {gpu.fetch(each[-1:]).item() for each in totals}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{64 * number * (3000 + number)} for number in range(8)]


def test_memory_is_flat_over_10000_calls_at_changing_sizes(hopper):
    program, cupy = hopper.compile(TEXT), load_cupy()
    x, w = hopper.place(random("12000x64xf16")), hopper.place(EYE)

    def held_after(sizes):
        for rows in sizes:
            program(x[:rows], w)
        gc.collect()
        return len(gc.get_objects()), cupy.get_default_memory_pool().used_bytes(), dict(workspace._workspaces)

    held_after(range(12_000, 0, -100))
    # Plans differ in size, so both counts follow the same calls, which are enough to fill the bounded caches.
    objects, *on_device = held_after(range(1, 10_001, 2))
    more_objects, *later_on_device = held_after([*range(2, 10_001, 2), *range(1, 10_001, 2)])
    assert more_objects < objects + 2000 and later_on_device == on_device


SCRIPT = f"""
import sys, numpy, opfuse
from opfuse.runtime import cache
writes, write = [], cache.write
cache.write = lambda *given: writes.append(write(*given))
ones = numpy.ones((64, 64), numpy.float16)
print(opfuse.compile({TEXT!r}, target=sys.argv[1])(ones, ones)[-1], bool(writes))
"""


def test_processes_share_a_cache_that_is_empty_then_damaged_then_unwritable(hopper, tmp_path):
    def outputs(count, folder):
        settings = {"env": os.environ | {"OPFUSE_CACHE_DIR": str(folder)}, "stdout": subprocess.PIPE, "text": True}
        started = [subprocess.Popen([sys.executable, "-c", SCRIPT, hopper.target], **settings) for _ in range(count)]
        return [each.communicate(timeout=200)[0].split() for each in started]

    assert [value for value, _ in outputs(8, tmp_path)] == ["262144.0"] * 8
    assert outputs(1, tmp_path) == [["262144.0", "False"]]  # it compiled nothing
    entry = next(tmp_path.iterdir())
    entry.write_bytes(entry.read_bytes()[:500])
    assert outputs(1, tmp_path) == outputs(1, entry / "under a file") == [["262144.0", "True"]]


class Lender:
    """Another library's array."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_other_libraries_arrays_are_waited_for_and_kept_while_they_are_read(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    program = gpu.compile(trace(lambda ops, a, b: ops.add(a, b), "?xf32", "?xf32"))
    first = gpu.place(np.ones(1000, np.float32))
    with torch.cuda.stream(torch.cuda.Stream()):
        program(first, torch.full((1000,), 9.0, device="cuda") + 1)  # nothing is left to load
        late = torch.zeros(1000, device="cuda")
        torch.cuda._sleep(10**8)
        assert (gpu.fetch(program(first, late.fill_(2))) == 3).all()

    lent = torch.full((1000,), 4.0, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda._sleep(10**8)
    result = program(first, Lender(lent))
    del lent
    assert torch.cuda.memory_allocated() == before and (gpu.fetch(result) == 5).all()
