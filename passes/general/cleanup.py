"""The cse and dce passes."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter
from xdsl.traits import is_side_effect_free

from opfuse.dialects import kernel, opf
from opfuse.dialects.donation import is_update_of_donation
from opfuse.passes.common.absorb import rebuild
from opfuse.passes.common.base import FunctionPass
from opfuse.rules.rewrite import Rewrite, is_dead


@dataclass(frozen=True)
class Cse(FunctionPass):
    """Merges ops that compute the same value, inside kernels too."""

    name = "cse"

    def run(self, function: func.FuncOp) -> None:
        merge_equal_ops(function.body.block)


def merge_equal_ops(block: Block) -> None:
    """xDSL's own cse hashes every type of every op, and takes several times as long."""
    seen: dict[object, list[Operation]] = {}
    for op in list(block.ops):
        for region in op.regions:
            merge_equal_ops(region.block)
        alike = seen.setdefault((type(op), *op.operands, *op.properties.values()), [])
        earlier = next((other for other in alike if _is_same(other, op)), None)
        if earlier is None:
            alike.append(op)
        else:
            Rewriter.replace_op(op, [], earlier.results)


def _is_same(a: Operation, b: Operation) -> bool:
    """xDSL's structural equivalence ignores result types, which are all that tells two casts apart."""
    if (a.properties, a.attributes) != (b.properties, b.attributes) or not is_side_effect_free(a):
        return False
    if not all(x.is_structurally_equivalent(y) for x, y in zip(a.regions, b.regions, strict=True)):
        return False
    return all(x.result_types == y.result_types for x, y in zip(a.walk(), b.walk(), strict=True))


@dataclass(frozen=True)
class Dce(FunctionPass):
    """Removes ops whose results nobody reads, and the unread results of kernels."""

    name = "dce"

    def run(self, function: func.FuncOp) -> None:
        for op in reversed(list(function.body.block.ops)):
            if op.parent is None:
                continue
            read = [result for result in op.results if result.first_use is not None or is_update_of_donation(result)]
            if is_dead(op):
                Rewriter.erase_op(op)
            elif isinstance(op, kernel.RegionKernel) and 0 < len(read) < len(op.results):
                rebuild(Rewrite(op), op, read)
            elif isinstance(op, opf.Attention) and op.lse is not None and op.lse.first_use is None:
                rewrite = Rewrite(op)
                rewrite.replace(op, [rewrite.op(type(op), *op.operands, type=op.result.type, **op.properties), None])
