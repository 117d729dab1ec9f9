"""The kernel families of the CUDA back end. Each is a folder under kernels/."""

from opfuse.backends.base.family import KernelLibrary
from opfuse.backends.cuda.kernels.attention.block_mask import BLOCK_MASK
from opfuse.backends.cuda.kernels.attention.family import ATTENTION
from opfuse.backends.cuda.kernels.gemm.family import GEMM
from opfuse.backends.cuda.kernels.map.family import MAP, plan_copy
from opfuse.backends.cuda.kernels.plugin.family import PLUGIN
from opfuse.backends.cuda.kernels.ranking.family import SAMPLE, SORT
from opfuse.backends.cuda.kernels.reduce.family import REDUCE
from opfuse.backends.cuda.kernels.routing.family import COUNTING_SORT, ROUTE
from opfuse.backends.cuda.kernels.scan.family import SCAN
from opfuse.backends.cuda.kernels.scatter.family import SCATTER_REDUCE
from opfuse.backends.cuda.kernels.stencil.family import STENCIL

TARGETS = ("sm_80", "sm_90a")
CUDA_KERNELS = KernelLibrary(
    "CUDA",
    [
        GEMM,
        ATTENTION,
        BLOCK_MASK,
        SCAN,
        SORT,
        COUNTING_SORT,
        ROUTE,
        SAMPLE,
        MAP,
        REDUCE,
        STENCIL,
        SCATTER_REDUCE,
        PLUGIN,
    ],
    plan_copy,
)
