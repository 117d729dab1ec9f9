"""The lower-to-webgpu pass."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.backends.registry import DEFAULT_TARGET
from opfuse.backends.webgpu.families import WEBGPU_KERNELS
from opfuse.backends.webgpu.limits import TARGETS
from opfuse.passes.attention.mask_operand import to_regions
from opfuse.passes.elementwise.group_counters import ungroup_counters
from opfuse.passes.lower.lower_to_launch import expect_target, lower_to_launch
from opfuse.passes.scan.split_scans import SplitScans
from opfuse.text.module import functions


@dataclass(frozen=True)
class LowerToWebGpu(ModulePass):
    """Turns kernel ops into WGSL source, buffers and launches."""

    name = "lower-to-webgpu"

    target: str = field(default="webgpu", metadata={"help": "webgpu, vulkan or metal"})

    def __post_init__(self) -> None:
        if self.target != DEFAULT_TARGET:  # a pipeline passes that on if it was given no target
            expect_target(self.target, TARGETS)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            to_regions(function)
            ungroup_counters(function, most=3)
        SplitScans().apply(ctx, op)
        lower_to_launch(op, WEBGPU_KERNELS, self.target if self.target in TARGETS else "webgpu")
