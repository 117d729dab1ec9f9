"""Finds the floats that must be rounded to their own type because a decision depends on them.

A decision turns a float into a discrete outcome: a comparison, a remainder, a cast to an integer, an argmax, a sort.
Extra precision is harmless elsewhere, but here it would change the outcome: in f16, 300 * 300 is infinite.
docs/dialect.md states the rule, which the interpreter and every back end follow.
"""

from xdsl.ir import Block, Operation, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.kernel.base import KernelOp, RegionKernel
from opfuse.dialects.kernel.plugin import PluginKernelOp
from opfuse.dialects.kernel.region_ops import FoldOp, LoadOp, PartnerOp, RunningOp, ScatterOp, SortedOp
from opfuse.dialects.kernel.route import RouteOp
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.opf.windows import Windowed
from opfuse.dialects.plugin import PluginOp
from opfuse.dialects.values import element
from opfuse.support.elements import Kind

MOVES_DATA = (opf.ViewOp, opf.ConcatOp, opf.TakeOp, opf.TakeAlongOp, opf.PutOp, LoadOp, PartnerOp, ScatterOp)


def is_decision(op: Operation) -> bool:
    """Returns whether the op's result is a discontinuous function of its float operands."""
    if isinstance(op, opf.TableOp):
        return op.ROW.discrete
    if isinstance(op, opf.CastOp):
        return element(op.result).kind is not Kind.FLOAT
    if isinstance(op, opf.ReduceOp | FoldOp | RunningOp | Windowed):
        return op.option("kind") in SEARCHES
    if isinstance(op, PluginOp | PluginKernelOp):
        computed = op.results if isinstance(op, PluginOp) else op.epilogue.given
        return any(element(each).kind is not Kind.FLOAT for each in computed)
    return isinstance(op, opf.Indexed | opf.Sampling | SortedOp)


def rounded_values(block: Block) -> set[SSAValue]:
    """Returns the results in a function's block, and the values in its kernels, that must be rounded.

    These are the results of all the elementwise ops that lead to a decision, so that it sees what an unfused program
    would give it. The search passes through reductions and moves of data, and ends at products, scans and layers.
    A result of one of those ops is rounded too, unless only elementwise arithmetic reads it: a linear layer rounds
    once, after its bias.
    """
    must_round: dict[SSAValue, bool] = {}  # for each float that leads to a decision, whether its reader asks for it
    found: set[SSAValue] = set()

    def reach(value: SSAValue, is_asked: bool) -> None:
        if element(value).kind is Kind.FLOAT:
            must_round[value] = is_asked or must_round.get(value, False)

    def forward(source: SSAValue, copy: SSAValue) -> None:
        if copy in must_round:
            reach(source, must_round[copy])

    def visit(op: Operation) -> None:
        if isinstance(op, RegionKernel):
            for yielded, result in zip(op.body.yielded, op.results, strict=True):
                forward(yielded, result)
        if isinstance(op, RouteOp):
            for yielded, result in zip(op.yielded, op.results, strict=True):
                forward(yielded, result)
            for inner in reversed(op.block.ops):
                visit(inner)
            for value, argument in zip(op.inputs, op.block.args, strict=True):
                forward(value, argument)
        for region in op.fused_regions() if isinstance(op, KernelOp) else ():
            for inner in reversed(region.block.ops):
                visit(inner)
            for value, argument in region.inputs():
                forward(value, argument)
            found.update(each for each in region.given if must_round.get(each))
        reached = [result for result in op.results if result in must_round]
        if is_decision(op) or (reached and isinstance(op, opf.ElementwiseOp | opf.ReduceOp | FoldOp)):
            for operand in op.operands:
                reach(operand, is_decision(op) or not isinstance(op, opf.TableOp))
        if reached and isinstance(op, MOVES_DATA):
            for operand in op.operands:
                forward(operand, reached[0])
        elif op.operands and not isinstance(op, opf.CastOp):  # a constant or a cast is rounded already
            found.update(result for result in reached if must_round[result] or isinstance(op, opf.TableOp))

    for op in reversed(block.ops):
        visit(op)
    return found
