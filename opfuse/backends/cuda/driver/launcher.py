"""Loads a plan's kernels, packs their parameters for given addresses, and launches them."""

import struct
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opfuse.backends.base.plan import LaunchConfig, Variant
from opfuse.backends.base.views import View
from opfuse.backends.cuda.driver import tensor_maps
from opfuse.backends.cuda.driver.contexts import Context
from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import checked
from opfuse.backends.cuda.driver.nvrtc import compile_variants
from opfuse.backends.cuda.tensor_map import TENSOR_MAP_BYTES, TensorMap
from opfuse.support.errors import OpfuseError

_MOST_BLOCKS = 2**31 - 1
_functions: dict[tuple[Context, str, Variant], Any] = {}  # by context and architecture; modules stay loaded
_loading = threading.Lock()


def load(variants: Iterable[Variant], context: Context, architecture: str) -> dict[Variant, Any]:
    """Returns the driver's function for each variant. The context must be current."""
    driver, wanted = load_driver(), list(dict.fromkeys(variants))
    with _loading:
        missing = [variant for variant in wanted if (context, architecture, variant) not in _functions]
        for variant, binary in compile_variants(missing, architecture).items():
            module = checked(driver.cuModuleLoadData(binary.contents), f"loading {variant.name}")
            function = checked(driver.cuModuleGetFunction(module, variant.name.encode()), f"loading {variant.name}")
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, variant.shared_bytes), "reserving shared memory")
            if architecture == "sm_90a":  # clusters of 16 blocks
                large = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
                checked(driver.cuFuncSetAttribute(function, large, 1), "allowing large clusters")
            _functions[context, architecture, variant] = function
    return {variant: _functions[context, architecture, variant] for variant in wanted}


def max_cluster(launch: LaunchConfig, function: Any) -> int:
    """Returns the most blocks of this kernel that the current context can schedule as one cluster."""
    config = driver_config(launch.variant, launch.blocks, 1, 0, False)
    status, size = load_driver().cuOccupancyMaxPotentialClusterSize(function, config)
    return 2 if status else int(size)  # every partition has room for a pair


def _address(view: View, addresses: Sequence[int]) -> int:
    return addresses[view.buffer] + view.offset * view.element.size


@lru_cache(maxsize=4096)
def _template(config: LaunchConfig) -> tuple[bytes, list[tuple[int, View | TensorMap]]]:
    """Returns the packed parameters with zeros for pointers and tensor maps, and the offset of each of those."""
    packed, gaps = bytearray(), []
    for value in config.params:
        if isinstance(value, View | TensorMap):
            gaps.append((len(packed), value))
            packed += bytes(8 if isinstance(value, View) else TENSOR_MAP_BYTES)
        else:
            packed += struct.pack("<d" if isinstance(value, float) else "<q", 0 if value is None else value)
    return bytes(packed), gaps


def _pack(config: LaunchConfig, addresses: Sequence[int]) -> bytearray:
    template, gaps = _template(config)
    packed = bytearray(template)
    for at, value in gaps:
        if isinstance(value, View):
            struct.pack_into("<q", packed, at, _address(value, addresses))
        else:
            packed[at : at + TENSOR_MAP_BYTES] = tensor_maps.encode(value, _address(value.view, addresses))
    return packed


class Ready(NamedTuple):
    """The arguments of cuLaunchKernelEx, and the memory that they point into."""

    config: Any
    function: Any
    parameters: int
    memory: object


@lru_cache(maxsize=4096)
def prepare(launch: LaunchConfig, function: Any, addresses: tuple[int, ...], stream: int, overlaps: bool) -> Ready:
    """Returns the launch with its parameters packed. `overlaps` turns on programmatic dependent launch."""
    if launch.blocks > _MOST_BLOCKS:
        raise OpfuseError(f"{launch.variant.name} needs {launch.blocks:,} blocks, and CUDA allows {_MOST_BLOCKS:,}")
    block = np.frombuffer(_pack(launch, addresses), np.uint8)
    pointers = np.array([block.ctypes.data], np.uint64)
    config = driver_config(launch.variant, launch.blocks, launch.cluster, stream, overlaps)
    return Ready(config, function, pointers.ctypes.data, (block, pointers))


def driver_config(variant: Variant, blocks: int, cluster_size: int, stream: int, overlaps: bool) -> Any:
    """Returns a CUlaunchConfig."""
    driver = load_driver()
    attributes = []
    if overlaps:
        attributes.append(early := driver.CUlaunchAttribute())
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if cluster_size > 1:
        attributes.append(cluster := driver.CUlaunchAttribute())
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sizes = cluster.value.clusterDim
        sizes.x, sizes.y, sizes.z = cluster_size, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = variant.threads, 1, 1
    config.sharedMemBytes, config.hStream = variant.shared_bytes, stream
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def start(launches: Iterable[tuple[Any, Any, int, object]]) -> None:
    launch_kernel = load_driver().cuLaunchKernelEx
    for config, function, parameters, _ in launches:
        if (outcome := launch_kernel(config, function, parameters, 0))[0]:
            checked(outcome, "launching a kernel")
