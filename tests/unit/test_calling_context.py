"""A call follows its caller's context and stream, and takes small host arrays by value. It runs on stand-ins."""

from unittest.mock import Mock

import numpy as np
import pytest

import opfuse
from opfuse.backends.cuda.driver import host_arguments
from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.backends.cuda.driver.nvrtc import compile_variants
from tests.programs import trace
from tests.stand_in import PRIMARY

GREEN, GREEN_STREAM = 0x200, 0x30
SCALED = trace(lambda ops, x, y: ops.mul(x, y), "?xi64", "?xi64")
CUMSUM = trace(lambda ops, x: ops.add(ops.cumsum(x, axis=0), ops.constant(3, "i32")), "?xi32")
TOPK = trace(lambda ops, x: ops.topk(x, k=4), "1x200000xf32")


def on_gpu(text, **options):
    return opfuse.compile(text, target="sm_90a", **options)


def configs(stand_in):
    return [call.args[0] for call in stand_in.driver.cuLaunchKernelEx.call_args_list]


def use_stream(stand_in, handle):
    stand_in.cupy.cuda.get_current_stream().configure_mock(ptr=handle, is_capturing=bool)


def host_array(kind, values):
    array = np.array(values, np.int64)
    array = np.repeat(array, 2)[::2] if "strided" in kind else array
    return pytest.importorskip("torch").from_numpy(array) if "torch" in kind else array


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("kind", ["numpy", "strided numpy", "torch", "strided torch"])
def test_a_small_host_array_travels_in_kernel_parameters(stand_in, kind, graph):
    program, x = on_gpu(SCALED, graph=graph), stand_in.place(np.zeros(3, np.int64))
    stand_in.cupy.asarray = Mock(side_effect=AssertionError("a copy from the host waits"))
    for first in range(3):
        stand_in.launches.clear()
        program(x, host_array(kind, [first, 7, 8]))
        (target, count, *words), *kernels = stand_in.launches
        assert count == 4 and words[:3] == [first, 7, 8] and all(target in each for each in kernels)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_call_with_a_host_array_gets_warm(stand_in, kind):
    program, x = on_gpu(SCALED), stand_in.place(np.zeros(3, np.int64))
    program(x, host_array(kind, [1, 2, 3]))
    program._signature.describe = Mock(side_effect=AssertionError("the call was checked again"))
    program(x, host_array(kind, [4, 5, 6]))
    assert stand_in.launches[-2][2:5] == [4, 5, 6]


def test_several_host_arrays_fill_several_uploads(stand_in):
    program = on_gpu(trace(lambda ops, x, y, z: ops.add(ops.mul(x, y), z), "301xi64", "301xi64", "i64"))
    program(stand_in.place(np.zeros(301, np.int64)), np.arange(301), np.int64(-5))
    *uploads, kernel = stand_in.launches
    memory = {target + 8 * at: word for target, count, *words in uploads for at, word in enumerate(words[:count])}
    y, z = sorted(set(kernel) & set(memory))
    assert [memory[y + 8 * at] for at in range(301)] == list(range(301)) and memory[z] == -5


def test_a_host_tensor_with_no_memory_is_refused_on_a_warm_call(stand_in):
    program, x, y = on_gpu(SCALED), stand_in.place(np.zeros(3, np.int64)), host_array("torch", [1, 2, 3]).clone()
    program(x, y)
    y.untyped_storage().resize_(0)
    with pytest.raises(opfuse.OpfuseError, match="'arg1' has no memory"):
        program(x, y)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_the_upload_kernel_builds(architecture):
    pytest.importorskip("cupy", reason="needs the cuda12 or cuda13 extra")
    load_cupy()
    (binary,) = compile_variants([host_arguments.UPLOAD], architecture).values()
    assert not binary.slowdowns() and " 0 bytes stack frame" in binary.log


def test_a_pushed_context_stays_current_and_gets_modules_and_memory_of_its_own(stand_in):
    def upload(host):  # as CuPy does
        stand_in.cupy.cuda.runtime.setDevice(0)
        return stand_in.place(host)

    def call():
        stand_in.driver.cuFuncSetAttribute.reset_mock()
        before = stand_in.driver.cuMemAlloc.call_count
        program(x)
        return stand_in.driver.cuFuncSetAttribute.called, stand_in.driver.cuMemAlloc.call_count > before

    program, x, stand_in.cupy.asarray = on_gpu(CUMSUM), np.ones(500_000, np.int32), upload
    assert [call(), call()] == [(True, True), (False, False)]
    stand_in.context_stack.append(GREEN)
    assert [call(), call()] == [(True, True), (False, False)] and stand_in.context_stack == [PRIMARY, GREEN]
    stand_in.driver.cuCtxGetId.return_value = (0, 77)  # another context, with the handle of a destroyed one
    assert call() == (True, True)


def test_a_new_thread_gets_the_primary_context(stand_in):
    program, x = on_gpu(CUMSUM), stand_in.place(np.ones(5, np.int32))
    program(x)
    stand_in.context_stack.clear()
    program(x)
    assert stand_in.context_stack == [PRIMARY]


@pytest.mark.parametrize("by_stream", [False, True])
@pytest.mark.parametrize("multiprocessors, allowed, expected", [(8, 8, 8), (16, 8, 8), (16, 4, 4), (2, 2, 2)])
def test_clusters_fit_the_partition(stand_in, by_stream, multiprocessors, allowed, expected):
    def largest_cluster():
        stand_in.driver.cuLaunchKernelEx.reset_mock()
        program(x)
        return max(each.attrs[-1].value.clusterDim.x for each in configs(stand_in) if each.numAttrs > 1)

    program, x = on_gpu(TOPK), stand_in.place(np.zeros((1, 200_000), np.float32))
    stand_in.partitions[GREEN], stand_in.stream_contexts[GREEN_STREAM] = multiprocessors, GREEN
    stand_in.driver.cuOccupancyMaxPotentialClusterSize.return_value = (0, allowed)
    for _ in range(2):
        assert largest_cluster() == 16
        use_stream(stand_in, GREEN_STREAM) if by_stream else stand_in.context_stack.append(GREEN)
        assert [largest_cluster(), largest_cluster()] == [expected, expected]
        use_stream(stand_in, 0) if by_stream else stand_in.context_stack.pop()
    assert stand_in.context_stack == [PRIMARY]


def test_a_graph_for_a_green_stream_is_captured_in_its_context(stand_in):
    program, x, seen = on_gpu(SCALED, graph=True), stand_in.place(np.zeros(3, np.int64)), []
    stand_in.cupy.empty = lambda *_, result=stand_in.place(np.zeros(3, np.int64)): result  # noqa: B008
    stand_in.stream_contexts[GREEN_STREAM] = GREEN
    stand_in.driver.cuStreamCreate.side_effect = lambda _: (seen.append(stand_in.context_stack[-1]) or 0, 0x40)
    use_stream(stand_in, GREEN_STREAM)
    for _ in range(2):
        program(x, x)
    assert seen == [GREEN] and stand_in.driver.cuGraphLaunch.called


def test_the_default_stream_is_named_so_that_no_setting_changes_its_meaning(stand_in):
    on_gpu(CUMSUM)(stand_in.place(np.ones(5, np.int32)))
    assert {int(each.hStream) for each in configs(stand_in)} == {1}  # CU_STREAM_LEGACY
