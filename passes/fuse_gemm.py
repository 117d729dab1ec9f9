"""The fuse-gemm pass."""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.values import element
from opfuse.passes import absorb  # noqa: F401 (the rules call it)
from opfuse.passes.base import RulePass
from opfuse.passes.body import Body
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder


@builder
def bare_gemm(rewrite: Rewrite, a: SSAValue, b: SSAValue) -> SSAValue:
    """A kernel.gemm whose epilogue yields the product as it is."""
    body = Body(rewrite)
    product = body.argument(element(rewrite.root.results[0]).type, "product")
    return body.finish(kernel.GemmOp, [product], rewrite.root.result_types, own_operands=[a, b]).results[0]


@dataclass(frozen=True)
class FuseGemm(RulePass):
    """Makes each matmul a kernel.gemm, with the elementwise ops after it as its epilogue."""

    name = "fuse-gemm"
    RULES = "fuse_gemm.rules"
