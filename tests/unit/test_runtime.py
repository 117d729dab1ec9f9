"""What the runtime asks of CuPy and the driver, held to their documents. It runs on stand-ins."""

import gc
import weakref
from threading import Thread

import numpy as np
import pytest

import opfuse
from opfuse.backends.cuda.driver import arrays, constants
from opfuse.backends.cuda.driver.workspace import workspace_address
from tests.programs import random, trace

ADD = trace(lambda ops, x, y: ops.add(x, y), "?xi32", "?xi32", donate=[0])
RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
NOT_READY = 600  # CUDA_ERROR_NOT_READY


def on_gpu(text, **options):
    return opfuse.compile(text, target="sm_90a", **options)


@pytest.mark.parametrize("element, expected", [("f64", 1), ("f16", 0)])
def test_a_slow_path_gets_one_remark_when_a_call_takes_it(stand_in, element, expected):
    remarks, text = [], trace(lambda ops, x: ops.attention(x, x, x), f"1x?x2x32x{element}")
    program = on_gpu(text, pipeline=opfuse.Pipeline(remarks=remarks.append))
    remarks.clear()
    for length in (3, 7):
        program(stand_in.place(random(f"1x{length}x2x32x{element}")))
    assert len(remarks) == expected and all("remark: attention in f64 has no tensor-core" in each for each in remarks)


def residual(ops, a, w, x):
    return ops.add(ops.matmul(a, w), x)


def appended(ops, a, w, pool, slots):
    return ops.put(pool, slots, ops.matmul(a, w), axis=0)


@pytest.mark.parametrize("body, others", [(residual, ["100x512xf16"]), (appended, ["300x512xf16", "100xi32"])])
def test_autotuning_leaves_a_donated_argument_alone(stand_in, body, others):
    types = ["100x512xf16", "512x512xf16", *others]
    arguments = [stand_in.place(random(each)) for each in types]
    on_gpu(trace(body, *types, donate=[2]), autotune=True)(*arguments)
    *timed, real = stand_in.launches
    assert len(timed) > 10 and arguments[2].data.ptr in real
    assert not any(arguments[2].data.ptr in words for words in timed)


def test_autotuning_with_no_memory_to_spare_takes_the_models_choice(stand_in):
    def refuse(size):
        raise MemoryError

    stand_in.cupy.cuda.alloc, types = refuse, ["100x512xf16", "512x512xf16", "100x512xf16"]
    on_gpu(trace(residual, *types), autotune=True)(*map(random, types))
    assert len(stand_in.launches) == 1


def test_tensor_maps_are_aligned_and_run_from_the_innermost_axis_out(stand_in):
    a, w = random("200x72xf16")[:, :64], random("64x128xf16")
    on_gpu(trace(lambda ops, a, w: ops.matmul(a, w), a, w))(stand_in.place(a), stand_in.place(w))
    described = [(sizes, strides, box[0]) for _, sizes, strides, box in stand_in.descriptions]
    assert ([64, 200, 1, 1], [144, 16, 16], 64) in described
    assert [address % 64 for address, *_ in stand_in.descriptions] == [0, 0, 0]


def test_a_warm_call_checks_new_addresses(stand_in):
    program, x = on_gpu(ADD), stand_in.place(np.zeros(24, np.int32))
    program(x[:8], x[8:16])
    with pytest.raises(opfuse.OpfuseError, match="'arg0' is donated, so it must share no memory with 'arg1'"):
        program(x[:8], x[4:12])
    (freed := x[16:]).data.ptr = 0
    with pytest.raises(opfuse.OpfuseError, match="'arg1' has no memory"):
        program(x[:8], freed)
    assert len(stand_in.launches) == 1


def test_an_array_between_two_elements_is_refused(stand_in):
    x, odd = np.zeros(4, np.int32), np.zeros(17, np.uint8)[1:].view(np.int32)
    with pytest.raises(opfuse.OpfuseError, match="'arg1' to start at a multiple of 4 bytes"):
        on_gpu(ADD)(stand_in.place(x), stand_in.place(odd))


def test_constants_outlive_their_program_until_the_gpu_is_idle(stand_in, monkeypatch):
    def call_and_drop():
        text = trace(lambda ops, x: ops.add(x, ops.constant([1, 2, 3], "3xi32")), "3xi32")
        (program := on_gpu(text))(np.zeros(3, np.int32))
        del program
        gc.collect()

    call_and_drop()
    call_and_drop()
    assert not stand_in.driver.cuMemFree.called and not stand_in.driver.cuCtxSynchronize.called
    monkeypatch.setattr(constants, "_RETIRED_BYTES", 0)
    stand_in.driver.cuMemFree.side_effect = lambda _: stand_in.driver.cuCtxSynchronize.assert_called()
    call_and_drop()
    assert stand_in.driver.cuMemFree.call_count == 2


def test_a_scalar_is_uploaded_as_a_vector(stand_in):
    uploaded = []
    stand_in.cupy.asarray = lambda host: uploaded.append(host.shape) or stand_in.place(host)
    assert arrays.cupy_framework().from_host(np.array(3.0), 0).shape == () and uploaded == [(1,)]


def test_each_stream_capture_and_threads_own_stream_has_its_own_counters(stand_in):
    found = [workspace_address(8, 0, stream) for stream in (1, 16, 1)]
    for _ in range(2):  # the second thread is likely to get the first one's number
        (thread := Thread(target=lambda: found.append(workspace_address(8, 0, 2)))).start()
        thread.join()
    for capture in (7, 8):
        stand_in.driver.cuStreamGetCaptureInfo.return_value = (0, 1, capture)
        found.append(workspace_address(8, 0, 16))
    assert found[0] == found[2] and len(set(found)) == 6


def test_a_dropped_cupy_stream_lives_until_its_kernels_are_done(stand_in):
    class Stream:
        ptr, is_capturing = 16, bool

    def call_on_a_new_stream():
        stream = Stream()
        stand_in.cupy.cuda.get_current_stream = lambda *_: stream
        program(x, y)
        return weakref.ref(stream)

    program, (x, y) = on_gpu(ADD), (stand_in.place(np.zeros(4, np.int32)) for _ in range(2))
    stand_in.driver.cuEventQuery.return_value = (NOT_READY,)
    streams = [call_on_a_new_stream() for _ in range(40)]
    assert all(each() for each in streams)
    stand_in.driver.cuEventQuery.return_value = (0,)
    call_on_a_new_stream()
    assert not any(each() for each in streams)


class Lender:
    """Another library's array on the GPU."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (2, 0)


def test_a_lent_array_is_donated_only_if_its_lender_allows(stand_in):
    program, x, y = on_gpu(ADD), np.zeros(4, np.int32), np.zeros(4, np.int32)
    y.flags.writeable = False
    assert program(Lender(x), Lender(y)).data.ptr == x.ctypes.data
    with pytest.raises(opfuse.OpfuseError, match="'arg0' is donated, so it must be writable"):
        program(Lender(y), Lender(x))


@pytest.mark.parametrize("call", ["cuEventQuery", "cuGraphExecDestroy"])
def test_tidying_up_spoils_no_capture(stand_in, call):
    modes, seen = [0], []
    stand_in.driver.cuThreadExchangeStreamCaptureMode.side_effect = lambda new: (modes.append(new) or 0, modes[-2])
    getattr(stand_in.driver, call).side_effect = lambda _: (seen.append(modes[-1]) or 0,)
    program, x, y = on_gpu(ADD, graph=True), np.zeros(4, np.int32), np.zeros(4, np.int32)
    for _ in range(2):
        program(stand_in.place(x), Lender(y))
    del program
    gc.collect()
    assert seen == [RELAXED] and modes[-1] == 0


def test_a_grid_past_cudas_limit_is_refused(stand_in):
    text = trace(lambda ops, n: ops.iota(n, type="?xi8", axis=0), "index")
    stand_in.cupy.empty = lambda shape, dtype: stand_in.place(np.zeros(1, dtype))
    with pytest.raises(opfuse.OpfuseError, match="blocks, and CUDA allows 2,147,483,647"):
        on_gpu(text)(2**50)


@pytest.mark.parametrize(
    "name, base, message",
    [
        ("OutOfMemoryError", MemoryError, "the GPU is out of memory"),
        ("OutOfMemoryError", RuntimeError, "the GPU is out of memory"),
        ("CUDARuntimeError", RuntimeError, "CUDA failed"),
    ],
)
def test_a_librarys_failure_is_one_line(stand_in, name, base, message):
    def fail(host):
        raise type(name, (base,), {})("the reason\nand advice")

    stand_in.cupy.asarray = fail
    with pytest.raises(opfuse.OpfuseError, match=f"^error: {message}: the reason$"):
        on_gpu(ADD)(np.zeros(4, np.int32), np.zeros(4, np.int32))
