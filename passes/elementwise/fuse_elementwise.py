"""The fuse-elementwise pass."""

from xdsl.dialects import func
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.passes.common.absorb import MAX_INPUTS
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.dimensions import resolve_dimensions
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise import (  # noqa: F401 (for the rules)
    gather_rows,
    merge,
    recompute,
    reshape_rows,
    slice_updates,
    stencils,
)
from opfuse.passes.elementwise.expansions import expand
from opfuse.passes.gemm import through_reshape  # noqa: F401 (for the rules)
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@builder
def kernel_for(rewrite: Rewrite, out: OpResult) -> SSAValue:
    """Returns the result of a new kernel.map or kernel.reduce that does the work of this one op."""
    return expand(out.op, RegionBuilder(rewrite))


@predicate
def exceeds_one_kernel(parts: list[SSAValue]) -> bool:
    return len(parts) > MAX_INPUTS


@builder
def concat_in_groups(rewrite: Rewrite, parts: list[SSAValue], axis: int) -> SSAValue:
    groups = [parts[start : start + MAX_INPUTS] for start in range(0, len(parts), MAX_INPUTS)]
    joined = [rewrite.op(opf.ConcatOp, *group, axis=axis) if len(group) > 1 else group[0] for group in groups]
    return rewrite.op(opf.ConcatOp, *joined, axis=axis, type=rewrite.root.result_types[0])


class FuseElementwise(RulePass):
    """Makes the remaining ops kernel.map and kernel.reduce, and merges those that feed one another."""

    name = "fuse-elementwise"
    RULES = ("fuse_elementwise.rules", "fuse_reductions.rules", "recompute.rules")

    def run(self, function: func.FuncOp) -> None:
        super().run(function)
        while resolve_dimensions(function):
            super().run(function)
