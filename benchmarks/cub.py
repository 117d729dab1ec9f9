"""Calls CUB's inclusive sum on torch's current stream. It needs nvcc to build the wrapper."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

_SOURCE = """
#include <cub/device/device_scan.cuh>
#define SUM(name, T)                                                                          \\
  extern "C" int name(void* scratch, size_t bytes, T* x, T* out, int count, cudaStream_t on) { \\
    return cub::DeviceScan::InclusiveSum(scratch, bytes, x, out, count, on);                  \\
  }
SUM(sum_int32, int)
SUM(sum_float32, float)
"""


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "sum.cu"), Path(folder, "sum.so")
        source.write_text(_SOURCE)
        subprocess.run(["nvcc", "-O3", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def cumsum(x: torch.Tensor) -> torch.Tensor:
    out, scratch = torch.empty_like(x), x.new_empty(x.numel() // 256 + 4096)
    function = getattr(_library(), f"sum_{str(x.dtype).removeprefix('torch.')}")
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_void_p] * 2, ctypes.c_int, ctypes.c_void_p]
    stream = torch.cuda.current_stream().cuda_stream
    if status := function(scratch.data_ptr(), scratch.nbytes, x.data_ptr(), out.data_ptr(), x.numel(), stream):
        raise RuntimeError(f"CUB failed with CUDA error {status}")
    return out
