"""The fuse-elementwise pass."""

from dataclasses import replace

from xdsl.dialects import func
from xdsl.ir import BlockArgument, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.values import rank
from opfuse.passes.common.absorb import MAX_INPUTS
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.dimensions import resolve_dimensions
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise import (  # noqa: F401 (for the rules)
    gather_rows,
    merge,
    recompute,
    reshape_rows,
    scans,
    slice_updates,
    stencils,
    unroll,
    unroll_stencils,
)
from opfuse.passes.elementwise.expansions import expand
from opfuse.passes.gemm import through_reshape  # noqa: F401 (for the rules)
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

_LAST_RESORT = "unroll_between_kernels"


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


def _separate_counters(function: func.FuncOp) -> None:
    """Gives each op that offsets an iota by a scalar argument, such as a layer's cache length, an iota of its own.

    A shared one would chain all those layers' maps together, and the layers would no longer be alike.
    """
    for op in function.body.block.ops:
        for use in list(op.result.uses) if isinstance(op, opf.IotaOp) else ():
            reader = use.operation
            reads_scalar = any(isinstance(each, BlockArgument) and not rank(each) for each in reader.operands)
            if reader.name == "opf.add" and reads_scalar and not op.results[0].has_one_use():
                reader.operands[use.index] = Rewrite(reader).insert(op.clone(), op.location).results[0]


class FuseElementwise(RulePass):
    """Makes the remaining ops kernel.map and kernel.reduce, and merges those that feed one another."""

    name = "fuse-elementwise"
    RULES = ("fuse_elementwise.rules", "fuse_reductions.rules", "scans.rules", "recompute.rules")

    def run(self, function: func.FuncOp) -> None:
        _separate_counters(function)
        usual = replace(self, skip=(*self.skip, _LAST_RESORT))
        RulePass.run(usual, function)
        while resolve_dimensions(function):
            RulePass.run(usual, function)
        reductions = (op for op in function.body.block.ops if isinstance(op, kernel.ReduceOp))
        if any(unroll.may_merge_as_a_map(op.results[0]) for op in reductions):
            super().run(function)
