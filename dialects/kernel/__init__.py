"""The `kernel` dialect: an op for each kernel, with the elementwise work that is fused into it as regions.

Nothing here knows of a back end. Each family has a file, with its op and the spec that the op is lowered to.
"""

from xdsl.ir import Dialect

from opfuse.dialects.kernel.attention import AttentionOp, AttentionSpec
from opfuse.dialects.kernel.base import KernelOp, RegionKernel
from opfuse.dialects.kernel.block_mask import BlockMaskOp, BlockMaskSpec
from opfuse.dialects.kernel.counting_sort import CountingSortOp, CountingSortSpec
from opfuse.dialects.kernel.decode import DecodeOp
from opfuse.dialects.kernel.domain import DomainKernel, DomainSpec
from opfuse.dialects.kernel.fused_region import FusedRegion, FusedRegionDef
from opfuse.dialects.kernel.gemm import GemmOp, GemmSpec, Part, PartSpec
from opfuse.dialects.kernel.map import MapOp, MapSpec
from opfuse.dialects.kernel.plugin import PluginKernelOp, PluginSpec
from opfuse.dialects.kernel.ranking import SampleOp, SampleSpec, SortOp, SortSpec
from opfuse.dialects.kernel.reduce import ReduceOp, ReduceSpec, Reduction
from opfuse.dialects.kernel.region_ops import (
    SLOT_AXIS,
    ConvertOp,
    FieldOp,
    FoldOp,
    IndexOp,
    LoadOp,
    PartnerOp,
    RotateOp,
    RowOp,
    RunningOp,
    ScatterOp,
    SortedOp,
    YieldOp,
)
from opfuse.dialects.kernel.route import RouteOp, RouteSpec
from opfuse.dialects.kernel.rows import RowsOp, RowsSpec
from opfuse.dialects.kernel.scan import ScanOp, ScanSpec
from opfuse.dialects.kernel.scatter_reduce import ScatterReduceOp, ScatterReduceSpec
from opfuse.dialects.kernel.spec import KernelSpec
from opfuse.dialects.kernel.stencil import StencilOp, StencilSpec

POINT_OPS = (
    *(IndexOp, ConvertOp, LoadOp, FieldOp, FoldOp, RunningOp, SortedOp),
    *(PartnerOp, RotateOp, ScatterOp, YieldOp),
)
# A plug-in appends its own op to this list, which the parser and the rule language read.
KERNEL_OPS: list[type[KernelOp]] = [
    GemmOp,
    AttentionOp,
    BlockMaskOp,
    ScanOp,
    RowsOp,
    SortOp,
    CountingSortOp,
    RouteOp,
    SampleOp,
    MapOp,
    DecodeOp,
    ReduceOp,
    StencilOp,
    ScatterReduceOp,
    PluginKernelOp,
]
KERNEL = Dialect("kernel", [*KERNEL_OPS, *POINT_OPS])
