"""The `kernel` dialect: one op for each kernel, with the elementwise work fused into it as a region.

Nothing here knows of CUDA.
"""

from xdsl.ir import Dialect

from opfuse.dialects.kernel.attention import AttentionOp
from opfuse.dialects.kernel.base import FreeDomainKernel, RegionKernel, absorbed
from opfuse.dialects.kernel.gemm import GemmOp, Part
from opfuse.dialects.kernel.map import MapOp
from opfuse.dialects.kernel.ranking import SampleOp, SortOp
from opfuse.dialects.kernel.reduce import ReduceOp
from opfuse.dialects.kernel.region_ops import (
    ConvertOp,
    FoldOp,
    IndexOp,
    LoadOp,
    PartnerOp,
    RotateOp,
    RunningOp,
    ScatterOp,
    YieldOp,
)
from opfuse.dialects.kernel.scan import ScanOp

__all__ = [
    "KERNEL",
    "KERNEL_OPS",
    "POINT_OPS",
    "AttentionOp",
    "ConvertOp",
    "FoldOp",
    "FreeDomainKernel",
    "GemmOp",
    "IndexOp",
    "LoadOp",
    "MapOp",
    "Part",
    "PartnerOp",
    "ReduceOp",
    "RegionKernel",
    "RotateOp",
    "RunningOp",
    "SampleOp",
    "ScanOp",
    "ScatterOp",
    "SortOp",
    "YieldOp",
    "absorbed",
]

KERNEL_OPS = (GemmOp, AttentionOp, ScanOp, SortOp, SampleOp, MapOp, ReduceOp)
POINT_OPS = (IndexOp, ConvertOp, LoadOp, FoldOp, RunningOp, PartnerOp, RotateOp, ScatterOp, YieldOp)
KERNEL = Dialect("kernel", [*KERNEL_OPS, *POINT_OPS])
