"""The passes and pipelines that can be named."""

from xdsl.passes import ModulePass

from opfuse.passes.canonicalize import Canonicalize
from opfuse.passes.cleanup import Cse, Dce
from opfuse.passes.fuse_elementwise import FuseElementwise
from opfuse.passes.fuse_gemm import FuseGemm
from opfuse.passes.inline import Inline
from opfuse.passes.lower_to_cuda import LowerToCuda
from opfuse.passes.route_attention import RouteAttention
from opfuse.passes.route_scan import RouteScan

PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        Inline,
        Canonicalize,
        Cse,
        Dce,
        RouteAttention,
        RouteScan,
        FuseGemm,
        FuseElementwise,
        LowerToCuda,
    )
}

PIPELINES = {
    "to-kernels": "inline,cse,canonicalize,cse,dce,route-attention,route-scan,fuse-gemm,fuse-elementwise,"
    "canonicalize,cse,dce",
    "to-cuda": "to-kernels,lower-to-cuda",
}

# A kernel for each op that is still without one, and no fusion.
ONE_KERNEL_EACH = (
    "route-attention{skip=spelled_out_attention},route-scan,"
    "fuse-gemm{skip=pair_products,grow_epilogue,grow_shared_epilogue,hoist_over_reshape,unflatten_product},fuse-elementwise{skip=grow_region}"
)
