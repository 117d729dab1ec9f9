"""The lower-to-cuda pass."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.backends.cuda.families import CUDA_KERNELS, TARGETS
from opfuse.passes.attention.derive_block_masks import DeriveBlockMasks
from opfuse.passes.attention.mask_operand import to_regions
from opfuse.passes.experts.fuse_routing import FuseRouting
from opfuse.passes.experts.skip_sort import mark_skippable_sorts
from opfuse.passes.lower.lower_to_launch import expect_target, lower_to_launch
from opfuse.passes.scan.fuse_rows import FuseRows
from opfuse.text.module import functions


@dataclass(frozen=True)
class LowerToCuda(ModulePass):
    """Turns kernel ops into CUDA source, buffers and launches."""

    name = "lower-to-cuda"

    target: str = field(default="sm_90a", metadata={"help": "sm_90a or sm_80"})

    def __post_init__(self) -> None:
        expect_target(self.target, TARGETS)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            to_regions(function)
        DeriveBlockMasks().apply(ctx, op)
        FuseRouting().apply(ctx, op)
        FuseRows().apply(ctx, op)
        for function in functions(op):
            mark_skippable_sorts(function)
        lower_to_launch(op, CUDA_KERNELS, self.target)
