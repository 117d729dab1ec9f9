"""The passes and pipelines that users can name. `extend.add_pass` adds to `PASSES`."""

from xdsl.passes import ModulePass

from opfuse.passes.attention.derive_block_masks import DeriveBlockMasks
from opfuse.passes.attention.route_attention import RouteAttention
from opfuse.passes.canonicalize.canonicalize import Canonicalize
from opfuse.passes.common.base import RulePass
from opfuse.passes.elementwise.fuse_elementwise import FuseElementwise
from opfuse.passes.elementwise.group_counters import GroupCounters
from opfuse.passes.experts.fuse_routing import FuseRouting
from opfuse.passes.experts.route_experts import RouteExperts
from opfuse.passes.gemm.fuse_gemm import FuseGemm
from opfuse.passes.gemm.group_gemm import GroupGemm
from opfuse.passes.general.apply_rules import ApplyRules
from opfuse.passes.general.cleanup import Cse, Dce
from opfuse.passes.general.inline import Inline
from opfuse.passes.general.one_kernel_each import OneKernelEach
from opfuse.passes.importing.import_linalg import ImportLinalg
from opfuse.passes.importing.import_stablehlo import ImportStablehlo
from opfuse.passes.lower.lower_to_cuda import LowerToCuda
from opfuse.passes.lower.lower_to_webgpu import LowerToWebGpu
from opfuse.passes.plugins.fuse_plugins import FusePlugins
from opfuse.passes.quantised.fuse_decoding import FuseDecoding
from opfuse.passes.quantised.outline_decoding import OutlineDecoding
from opfuse.passes.scan.route_scan import RouteScan
from opfuse.rules.syntax import Rule

PASSES: dict[str, type[ModulePass]] = {
    each.name: each
    for each in (
        ImportStablehlo,
        ImportLinalg,
        Inline,
        ApplyRules,
        Canonicalize,
        Cse,
        Dce,
        RouteAttention,
        RouteExperts,
        RouteScan,
        OutlineDecoding,
        FuseGemm,
        GroupGemm,
        FusePlugins,
        FuseElementwise,
        GroupCounters,
        FuseDecoding,
        DeriveBlockMasks,
        FuseRouting,
        LowerToCuda,
        LowerToWebGpu,
    )
}

PIPELINES = {
    # apply-rules runs twice, so users' rules can match the program as it was written or in its canonical form.
    "to-kernels": "import-stablehlo,import-linalg,inline,apply-rules,cse,canonicalize,apply-rules,cse,dce,"
    "route-attention,route-experts,cse,dce,route-scan,outline-decoding,fuse-gemm,fuse-plugins,fuse-elementwise",
    "to-cuda": "to-kernels,lower-to-cuda",
    "to-webgpu": "to-kernels,lower-to-webgpu",
}

# to-kernels ends with a FixedPoint of these two lists of passes, and then with LAST.
CLEANUP, FUSING = "canonicalize,cse,dce,group-gemm", "fuse-gemm,fuse-plugins,fuse-elementwise"
LAST = "fuse-decoding,group-counters"

# It has no name in PASSES: `compile` runs it on whatever the user's pipeline left without a kernel.
ONE_KERNEL_EACH = OneKernelEach([RouteAttention, RouteScan, FuseGemm, FusePlugins, FuseElementwise])


def built_in_rules() -> list[Rule]:
    """Returns the rules of all the passes that are made of rules."""
    return [rule for each in PASSES.values() if issubclass(each, RulePass) for rule in each.rules()]
