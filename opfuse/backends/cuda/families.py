"""The kernel families of the CUDA back end. Each is a folder under kernels/."""

from opfuse.backends.base.family import KernelLibrary
from opfuse.backends.cuda import kernels
from opfuse.backends.cuda.kernels.gemm.family import GEMM
from opfuse.backends.cuda.kernels.map.family import MAP, plan_copy
from opfuse.dialects import kernel

TARGETS = ("sm_80", "sm_90a")
_DEFERRED: dict[type[kernel.KernelSpec], str] = {
    kernel.AttentionSpec: "attention.family:ATTENTION",
    kernel.BlockMaskSpec: "attention.block_mask:BLOCK_MASK",
    kernel.ScanSpec: "scan.family:SCAN",
    kernel.RowsSpec: "scan.resident_rows:ROWS",
    kernel.SortSpec: "ranking.family:SORT",
    kernel.SampleSpec: "ranking.family:SAMPLE",
    kernel.CountingSortSpec: "routing.family:COUNTING_SORT",
    kernel.RouteSpec: "routing.family:ROUTE",
    kernel.ReduceSpec: "reduce.family:REDUCE",
    kernel.StencilSpec: "stencil.family:STENCIL",
    kernel.ScatterReduceSpec: "scatter.family:SCATTER_REDUCE",
    kernel.PluginSpec: "plugin.family:PLUGIN",
}
CUDA_KERNELS = KernelLibrary(
    "CUDA", [GEMM, MAP], plan_copy, deferred={spec: f"{kernels.__name__}.{name}" for spec, name in _DEFERRED.items()}
)
