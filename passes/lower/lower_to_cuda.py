"""The lower-to-cuda pass."""

from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.backends.cuda.families import CUDA_KERNELS, TARGETS
from opfuse.passes.lower.lower_to_launch import lower_to_launch
from opfuse.support.errors import OpfuseError, did_you_mean


@dataclass(frozen=True)
class LowerToCuda(ModulePass):
    """Turns kernel ops into CUDA source, buffers and launches."""

    name = "lower-to-cuda"

    target: str = field(default="sm_90a", metadata={"help": "sm_90a or sm_80"})

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise OpfuseError(
                f"expected the target {' or '.join(TARGETS)}, got '{self.target}'{did_you_mean(self.target, TARGETS)}"
            )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to_launch(op, CUDA_KERNELS, self.target)
