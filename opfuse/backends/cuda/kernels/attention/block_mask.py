"""Plans the launch of kernel.block_mask."""

from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.attention.problem import RegionInputs, region_operands
from opfuse.backends.cuda.kernels.attention.source import block_mask_source
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel.block_mask import BlockMaskSpec

_WARPS = 4


class BlockMaskParams(Struct):
    table: Annotated[Operand, "Operand<4>"]
    queries: int
    keys: int
    nearest: int  # the least of query - key that `causal` allows
    farthest: int  # the greatest that `window` allows
    inputs: RegionInputs


def plan_block_mask(plan: Plan, kernel: Kernel[BlockMaskSpec]) -> None:
    (table,), domain = kernel.outputs, [size for size in kernel.inputs[:4] if isinstance(size, int)]
    inputs: Sequence[View | int] = [
        each.broadcast(domain) if isinstance(each, View) and position in kernel.spec.pointwise else each
        for position, each in enumerate(kernel.inputs)
    ][4:]
    spec, (queries, keys) = kernel.spec, domain[2:]
    diagonal = 0 if spec.causal == "top_left" else queries - keys
    params = BlockMaskParams(
        table=Operand.of(table, 4),
        queries=queries,
        keys=keys,
        nearest=diagonal if spec.causal else -keys,
        farthest=min(diagonal + spec.window - 1, queries) if spec.window else queries,
        inputs=region_operands(inputs),
    )
    plan.launch(
        kernel.name,
        "kernels/attention/block_mask.cuh",
        kernel.source,
        instance("BlockMask", "Spec", spec.empty_only),
        blocks=ceil_div(table.count, _WARPS),
        threads=32 * _WARPS,
        params=params,
    )


BLOCK_MASK = Family(BlockMaskSpec, block_mask_source, plan_block_mask)
