"""Loads a plan's kernels, and launches them."""

import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from opfuse.backends.base.plan import LaunchConfig, Variant
from opfuse.backends.cuda.driver.contexts import Context
from opfuse.backends.cuda.driver.discovery import load_driver
from opfuse.backends.cuda.driver.driver import checked
from opfuse.backends.cuda.driver.nvrtc import compile_variants

_functions: dict[tuple[Context, str, Variant], Any] = {}  # by context and architecture; modules stay loaded
_loading = threading.Lock()


def load(variants: Iterable[Variant], context: Context, architecture: str) -> dict[Variant, Any]:
    """Returns the driver's function for each variant. The context must be current."""
    driver, wanted = load_driver(), list(dict.fromkeys(variants))
    missing = [variant for variant in wanted if (context, architecture, variant) not in _functions]
    binaries = compile_variants(missing, architecture)  # outside the lock, so that threads build side by side
    with _loading:
        for variant, binary in binaries.items():
            if (context, architecture, variant) in _functions:
                continue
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
    config = driver_config(launch.variant.threads, launch.variant.shared_bytes, launch.blocks, 1, 0, False)
    status, size = load_driver().cuOccupancyMaxPotentialClusterSize(function, config)
    return 2 if status else int(size)  # every partition has room for a pair


@lru_cache(maxsize=4096)
def driver_config(threads: int, shared_bytes: int, blocks: int, cluster_size: int, stream: int, overlaps: bool) -> Any:
    """Returns a CUlaunchConfig. `overlaps` turns on programmatic dependent launch."""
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
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def node_parameters(config: Any, function: Any, parameters: int) -> Any:
    """Returns a launch as CUDA_KERNEL_NODE_PARAMS. Its node keeps the attributes that it was captured with."""
    node = load_driver().CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams, node.sharedMemBytes = function, parameters, config.sharedMemBytes
    node.gridDimX, node.gridDimY, node.gridDimZ = config.gridDimX, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = config.blockDimX, 1, 1
    return node


def start(launches: Iterable[tuple[Any, Any, int]]) -> None:
    launch_kernel = load_driver().cuLaunchKernelEx
    for config, function, parameters in launches:
        if (outcome := launch_kernel(config, function, parameters, 0))[0]:
            checked(outcome, "launching a kernel")
