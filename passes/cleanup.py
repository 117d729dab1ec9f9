"""The cse and dce passes."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.rewriter import Rewriter
from xdsl.transforms.common_subexpression_elimination import cse

from opfuse.dialects import kernel, opf
from opfuse.passes.absorb import rebuild
from opfuse.passes.base import FunctionPass
from opfuse.rules.rewrite import Rewrite, is_dead


@dataclass(frozen=True)
class Cse(FunctionPass):
    """Merges ops that compute the same value, inside kernels too."""

    name = "cse"

    def run(self, function: func.FuncOp) -> None:
        cse(function)


@dataclass(frozen=True)
class Dce(FunctionPass):
    """Removes ops whose results nobody reads, and the unread results of kernels."""

    name = "dce"

    def run(self, function: func.FuncOp) -> None:
        for op in reversed(list(function.body.block.ops)):
            if op.parent is None:
                continue
            read = [result for result in op.results if result.first_use is not None]
            if is_dead(op):
                Rewriter.erase_op(op)
            elif isinstance(op, kernel.RegionKernel) and 0 < len(read) < len(op.results):
                rewrite = Rewrite(op)
                rebuild(rewrite, op, read)
                rewrite.erase(op)
            elif isinstance(op, opf.Attention) and op.lse is not None and op.lse.first_use is None:
                rewrite = Rewrite(op)
                rewrite.replace(op, [rewrite.op(type(op), *op.operands, type=op.result.type, **op.properties), None])
