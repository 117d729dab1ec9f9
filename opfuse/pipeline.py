"""A sequence of passes."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from opfuse.passes.spec import parse_pipeline
from opfuse.support.errors import OpfuseError, quoting
from opfuse.text.module import make_context, source_of
from opfuse.text.verify import verify

PassList = str | ModulePass | Sequence[str | ModulePass]


class Pipeline:
    """Passes to run in order: a text such as "fuse-gemm,dce", or a list of such texts and xDSL passes."""

    def __init__(self, passes: PassList = "to-kernels", *, target: str = "sm_90a") -> None:
        self.passes: list[ModulePass] = []
        for entry in passes if isinstance(passes, list | tuple) else [passes]:
            if isinstance(entry, str):
                self.passes += parse_pipeline(entry, {"target": target})
            elif isinstance(entry, ModulePass):
                self.passes.append(entry)
            else:
                raise OpfuseError(f"expected the name of a pass or an xDSL ModulePass object, got {entry!r}")

    def run(self, module: ModuleOp) -> None:
        """Rewrites the module in place."""
        if not isinstance(module, ModuleOp):
            raise OpfuseError(
                f"expected a module, got {type(module).__name__}; opfuse.parse makes one from text"
            )
        context = make_context()
        with quoting(source_of(module)):
            verify(module)
            for each in self.passes:
                each.apply(context, module)
            verify(module)
