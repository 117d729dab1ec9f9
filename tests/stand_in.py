"""Stand-ins for CuPy and the driver, so that the runtime's own logic is tested with no GPU.

Device memory is host memory, and a kernel does nothing but get recorded.
"""

import ctypes
import gc
import re
import sys
from types import SimpleNamespace
from unittest.mock import DEFAULT, MagicMock, Mock

import numpy as np
import pytest

from opfuse.backends.cuda.driver import (
    arrays,
    constants,
    contexts,
    discovery,
    keep_alive,
    launcher,
    parameters,
    tensor_maps,
    workspace,
)
from opfuse.backends.cuda.driver.nvrtc import Binary

_CACHES = (
    discovery.load_cupy,
    discovery.gpu,
    contexts._primary_handle,
    arrays.cupy_framework,
    launcher.driver_config,
    parameters._pack,
    tensor_maps.without_address,
)
PRIMARY = 0x100  # the handle of the primary context


class DeviceArray:
    device = SimpleNamespace(id=0)

    def __init__(self, host):
        self._host = host
        self.data = SimpleNamespace(ptr=host.ctypes.data, device_id=0, mem=SimpleNamespace(size=host.nbytes))

    def __getattr__(self, name):
        return getattr(self._host, name)

    def __getitem__(self, where):
        return DeviceArray(self._host[where])

    def reshape(self, shape):
        return DeviceArray(self._host.reshape(shape))

    def get(self):
        return self._host.copy()


class StandIn:
    """`cupy` and `driver` are mocks. `launches` holds the words of each launch's parameters.

    `context_stack` is the calling thread's, `stream_contexts` has the context of each stream that is not the current
    one's, and `partitions` the multiprocessors of each green context.
    """

    def __init__(self, bindings):
        self.launches, self.descriptions = [], []
        self.context_stack, self.stream_contexts, self.partitions = [PRIMARY], {}, {}
        self.card = dict(zip(discovery._ATTRIBUTES, [9, 0, 132, 227 << 10, 2], strict=True))
        self.cupy, self.driver = self._cupy(), self._driver(bindings)

    def place(self, host):
        return DeviceArray(host)

    def _cupy(self):
        def allocate(size):
            memory = np.empty(size, np.uint8)
            return Mock(ptr=memory.ctypes.data, memory=memory)

        cupy = MagicMock(ndarray=DeviceArray, asarray=DeviceArray, empty=lambda *given: DeviceArray(np.zeros(*given)))
        cupy.from_dlpack = lambda lender: DeviceArray(np.from_dlpack(lender))
        cupy.cuda.alloc, cupy.cuda.get_elapsed_time = allocate, lambda *_: 1.0
        cupy.cuda.get_current_stream().ptr = 0
        cupy.cuda.Stream().__enter__().ptr = 16
        cupy.cuda.runtime.getDevice = int
        cupy.cuda.runtime.setDevice = lambda _: self.context_stack.__setitem__(slice(-1, None), [PRIMARY])
        cupy.cuda.runtime.memcpyAsync = lambda target, source, size, *_: ctypes.memmove(target, source, size)
        return cupy

    def _driver(self, bindings):
        def words(function, parameters):
            packed = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, int(function))
            return np.frombuffer(packed, np.int64).tolist()

        def launch(config, function, parameters, extra):
            (capturing[0] if capturing else self.launches).append(words(function, parameters))
            return (0,)

        def set_node(graph, number, node):
            graph[number] = words(node.func, node.kernelParams)
            return (0,)

        capturing = []  # the graph that is being captured: a list of launches, whose positions are its nodes

        calls = [
            name
            for name in dir(bindings)
            if re.match("cu(Ctx|Device|Event|Func|Graph|Launch|Mem|Module|Occ|Stream|Thread)", name)
        ]
        driver = SimpleNamespace(**{name: Mock(return_value=(0, 0, 0)) for name in calls})
        driver.cuMemAlloc.side_effect = lambda _: (0, driver.cuMemAlloc.call_count << 32)
        # A cubin, its module and its function are all just the size of the parameters.
        driver.cuModuleLoadData = driver.cuModuleGetFunction = lambda size, *_: (0, size)
        driver.cuMemcpyDtoDAsync.side_effect = lambda target, source, size, _: (
            ctypes.memmove(target, source, size) and 0,
        )
        driver.cuLaunchKernelEx.side_effect = launch
        driver.cuStreamBeginCapture.side_effect = lambda *_: (capturing.append([]) or 0,)
        driver.cuStreamGetCaptureInfo.side_effect = lambda _: (
            (0, 1, 1, None, [len(capturing[0]) - 1]) if capturing else DEFAULT
        )
        driver.cuStreamEndCapture.side_effect = lambda _: (0, capturing.pop())
        driver.cuGraphInstantiate.side_effect = lambda graph, _: (0, list(graph))
        driver.cuGraphExecKernelNodeSetParams.side_effect = set_node
        driver.cuGraphLaunch.side_effect = lambda graph, _: (self.launches.extend(graph) or 0,)
        driver.cuDeviceGetName = lambda size, _: (0, b"A stand-in".ljust(size, b"\0"))
        driver.cuDeviceGetAttribute = lambda name, _: (0, self.card[name.name.removeprefix("CU_DEVICE_ATTRIBUTE_")])
        stack = self.context_stack
        driver.cuCtxGetCurrent = lambda: (0, stack[-1] if stack else 0)
        driver.cuCtxPushCurrent = lambda handle: (stack.append(handle) or 0,)
        driver.cuCtxPopCurrent = lambda: (0, stack.pop())
        driver.cuStreamGetCtx = lambda stream: (
            (0, self.stream_contexts.get(stream, stack[-1])) if stack else (201, None)
        )
        driver.cuDevicePrimaryCtxRetain.return_value = (0, PRIMARY)
        driver.cuCtxGetDevResource = lambda handle, _: (0, Mock(sm=Mock(smCount=self.partitions.get(handle, 132))))
        driver.cuOccupancyMaxPotentialClusterSize.return_value = (0, 8)
        return driver

    def cuTensorMapEncodeTiled(self, description, kind, rank, address, *arrays_and_modes):
        self.descriptions.append((description.value, *map(list, arrays_and_modes[:3])))
        ctypes.c_void_p.from_address(description.value).value = address.value
        return 0

    def cuTensorMapEncodeIm2col(self, description, kind, rank, address, sizes, strides, _low, _high, *box_and_modes):
        return self.cuTensorMapEncodeTiled(description, kind, rank, address, sizes, strides, box_and_modes[:2])


def _clear_caches():
    for each in _CACHES:
        each.cache_clear()


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    bindings = pytest.importorskip("cuda.bindings.driver", reason="needs the cuda12 or cuda13 extra")
    machine = StandIn(bindings)
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    for name, call in vars(machine.driver).items():
        monkeypatch.setattr(bindings, name, call)
    monkeypatch.setattr(tensor_maps, "driver_library", lambda: machine)
    monkeypatch.setattr(launcher, "compile_variants", lambda each, _: {v: Binary(v.param_bytes, "") for v in each})
    monkeypatch.setattr(launcher, "_functions", {})
    monkeypatch.setattr(workspace, "_workspaces", {})
    monkeypatch.setattr(contexts, "_contexts", {})
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(keep_alive, "_kept", {})
    monkeypatch.setattr(constants, "_retired", [])
    _clear_caches()
    gc.freeze()  # so that collections skip what earlier tests left, such as all of torch
    yield machine
    gc.collect()  # no graph of a stand-in's may reach the real driver
    gc.unfreeze()
    _clear_caches()
