"""The kernel families of the WebGPU back end. Each is a module under kernels/."""

from opfuse.backends.base.family import KernelLibrary
from opfuse.backends.webgpu.kernels.attention import ATTENTION
from opfuse.backends.webgpu.kernels.counting_sort import COUNTING_SORT
from opfuse.backends.webgpu.kernels.gemm import GEMM
from opfuse.backends.webgpu.kernels.map import MAP, plan_copy
from opfuse.backends.webgpu.kernels.plugin import PLUGIN
from opfuse.backends.webgpu.kernels.ranking import SAMPLE, SORT
from opfuse.backends.webgpu.kernels.reduce import REDUCE
from opfuse.backends.webgpu.kernels.scan import SCAN
from opfuse.backends.webgpu.kernels.scatter import SCATTER_REDUCE
from opfuse.backends.webgpu.kernels.stencil import STENCIL

WEBGPU_KERNELS = KernelLibrary(
    "WebGPU",
    [GEMM, ATTENTION, SCAN, SORT, COUNTING_SORT, SAMPLE, MAP, REDUCE, STENCIL, SCATTER_REDUCE, PLUGIN],
    plan_copy,
)
