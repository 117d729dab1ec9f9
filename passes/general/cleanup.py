"""The cse and dce passes."""

from xdsl.dialects import func
from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter
from xdsl.traits import is_side_effect_free

from opfuse.dialects import kernel, opf
from opfuse.dialects.donation import is_update_of_donation
from opfuse.passes.common.absorb import rebuild
from opfuse.passes.common.base import FunctionPass
from opfuse.rules.rewrite import Rewrite, is_dead
from opfuse.text.foreign import is_opaque


class Cse(FunctionPass):
    """Merges ops that compute the same value, including those inside a kernel's region."""

    name = "cse"

    def run(self, function: func.FuncOp) -> None:
        merge_equal_ops(function.body.block)


def merge_equal_ops(block: Block, except_for: tuple[type[Operation], ...] = ()) -> None:
    """Replaces each op of the block, and of the regions in it, by an earlier equivalent op if there is one.

    xDSL's own cse is not used because it hashes every type of every op, which takes several times as long.
    """
    seen: dict[object, list[Operation]] = {}
    for op in list(block.ops):
        if is_opaque(op) or isinstance(op, except_for):
            continue
        for region in op.regions:
            for inner in region.blocks:
                merge_equal_ops(inner)
        candidates = seen.setdefault((type(op), *op.operands, *op.properties.values()), [])
        earlier = next((other for other in candidates if _are_equivalent(other, op)), None)
        if earlier is None:
            candidates.append(op)
        else:
            Rewriter.replace_op(op, [], earlier.results)


def _are_equivalent(a: Operation, b: Operation) -> bool:
    """Whether two ops of one class, with the same operands, are free of side effects and compute the same results.

    Result types are compared here because xDSL's structural equivalence ignores them, and two casts differ in nothing
    else.
    """
    if (a.properties, a.attributes) != (b.properties, b.attributes) or not is_side_effect_free(a):
        return False
    if not all(x.is_structurally_equivalent(y) for x, y in zip(a.regions, b.regions, strict=True)):
        return False
    return all(x.result_types == y.result_types for x, y in zip(a.walk(), b.walk(), strict=True))


class Dce(FunctionPass):
    """Removes ops whose results are unused, and the unused results of kernels."""

    name = "dce"

    def run(self, function: func.FuncOp) -> None:
        for op in reversed(list(function.body.block.ops)):
            if op.parent is None:  # it was erased along with an op that used it
                continue
            live = [result for result in op.results if result.first_use is not None or is_update_of_donation(result)]
            if is_dead(op):
                Rewriter.erase_op(op)
            elif isinstance(op, kernel.RegionKernel) and 0 < len(live) < len(op.results):
                rebuild(Rewrite(op), op, live)
            elif isinstance(op, opf.Attention) and op.lse is not None and op.lse.first_use is None:
                rewrite = Rewrite(op)
                regions = [region.clone() for region in op.regions]
                without_lse = rewrite.insert(op.of(op.operands, [op.result.type], *regions, **op.properties))
                rewrite.replace(op, [without_lse.result, None])
