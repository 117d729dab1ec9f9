"""Brings a call's arguments to one GPU."""

import math
from collections.abc import Collection, Sequence

from opfuse.backends.base.views import contiguous_strides
from opfuse.backends.cuda.driver.arrays import CudaFramework, cupy_framework
from opfuse.backends.cuda.driver.discovery import current_gpu
from opfuse.backends.cuda.driver.host_arguments import MAX_BYTES
from opfuse.runtime.arrays import NUMPY, Argument, ArrayInfo
from opfuse.support.elements import Element
from opfuse.support.errors import OpfuseError


def is_on_gpu(argument: Argument | None) -> bool:
    return isinstance(argument, ArrayInfo) and isinstance(argument.framework, CudaFramework)


def byte_count(array: ArrayInfo) -> int:
    assert isinstance(array.element, Element)
    return math.prod(array.shape) * array.element.dtype.itemsize


def copied_to(array: ArrayInfo, framework: CudaFramework, device: int) -> ArrayInfo:
    assert isinstance(array.element, Element)
    contents = array.framework.to_host(array.array).astype(array.element.dtype, copy=False)
    return framework.describe(framework.from_host(contents, device))


def place(
    arguments: Sequence[Argument], donated: Collection[int], names: Sequence[str]
) -> tuple[list[Argument], CudaFramework, int]:
    """Returns the arguments on the first CUDA array's GPU, with that array's framework and device.

    If that array is the first of all, small host arrays stay on the host, contiguous, to be passed by value.
    """
    tensors = {number: each for number, each in enumerate(arguments) if isinstance(each, ArrayInfo)}
    leader = next(filter(is_on_gpu, tensors.values()), None)
    framework = cupy_framework() if leader is None else leader.framework
    device = current_gpu().index if leader is None else leader.device
    assert isinstance(framework, CudaFramework) and device is not None
    placed, takes_values = list(arguments), leader is next(iter(tensors.values()), None)
    for number, each in tensors.items():
        if is_on_gpu(each):
            if each.device != device:
                where = f"is on GPU {each.device}, and an earlier one is on GPU {device}"
                raise OpfuseError(f"the argument '{names[number]}' {where}")
        elif not takes_values or number in donated or byte_count(each) > MAX_BYTES:
            placed[number] = copied_to(each, framework, device)
        elif each.device is not None or each.strides != contiguous_strides(each.shape):
            placed[number] = NUMPY.describe(each.framework.to_host(each.array))
    return placed, framework, device
