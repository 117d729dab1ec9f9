"""The passes and pipelines that can be named."""

from xdsl.passes import ModulePass

from opfuse.passes.attention.route_attention import RouteAttention
from opfuse.passes.canonicalize.canonicalize import Canonicalize
from opfuse.passes.common.base import RulePass
from opfuse.passes.elementwise.fuse_elementwise import FuseElementwise
from opfuse.passes.gemm.fuse_gemm import FuseGemm
from opfuse.passes.gemm.group_gemm import GroupGemm
from opfuse.passes.general.apply_rules import ApplyRules
from opfuse.passes.general.cleanup import Cse, Dce
from opfuse.passes.general.inline import Inline
from opfuse.passes.importing.import_stablehlo import ImportStablehlo
from opfuse.passes.lower.lower_to_cuda import LowerToCuda
from opfuse.passes.scan.route_scan import RouteScan
from opfuse.rules.syntax import Rule

PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        ImportStablehlo,
        Inline,
        ApplyRules,
        Canonicalize,
        Cse,
        Dce,
        RouteAttention,
        RouteScan,
        FuseGemm,
        GroupGemm,
        FuseElementwise,
        LowerToCuda,
    )
}

PIPELINES = {
    # Users' rules see the program as it was written, and again in its canonical form.
    "to-kernels": "import-stablehlo,inline,apply-rules,cse,canonicalize,apply-rules,cse,dce,"
    "route-attention,cse,route-scan,fuse-gemm,fuse-elementwise",
    "to-cuda": "to-kernels,lower-to-cuda",
}

# Tidying can make way for more fusion, so to-kernels ends by taking turns at the two until tidying changes nothing.
TIDYING, FUSING = "canonicalize,cse,dce,group-gemm", "fuse-gemm,fuse-elementwise"

# A kernel for each op that is still without one, and no fusion.
ONE_KERNEL_EACH = (
    "route-attention{skip=mask_is_causal,split_mask,group_repeated_heads,spelled_out_attention},route-scan,"
    "fuse-gemm{skip=pair_products,grow_epilogue,grow_shared_epilogue,hoist_over_reshape,unflatten_product,"
    "rope_in_epilogue,rotate_half_in_epilogue,append_in_epilogue},"
    "fuse-elementwise{skip=grow_region,merge_kernels,merge_into_rows,merge_into_gather,map_after_reshape}"
)


def built_in_rules() -> list[Rule]:
    return [rule for each in PASSES.values() if issubclass(each, RulePass) for rule in each.rules()]
