"""The derive-block-masks pass."""

from xdsl.dialects import func
from xdsl.ir import Region, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.kernel.attention import BATCH, KEY, QUERY, table_shape
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape, Size
from opfuse.dialects.values import tensor_type
from opfuse.passes.attention.mask_bounds import MaskBounds, axes_of
from opfuse.passes.common.base import FunctionPass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import I32

_FEW_KEYS = 256  # with no more, skipping saves less than another kernel costs


class DeriveBlockMasks(FunctionPass):
    """Tells each attention with a mask region which blocks of keys it may skip."""

    name = "derive-block-masks"

    def run(self, function: func.FuncOp) -> None:
        attentions = (op for op in function.body.block.ops if isinstance(op, kernel.AttentionOp))
        masked = [op for op in attentions if op.region_named("mask") and not op.skips_blocks()]
        if not masked:
            return
        shapes = Shapes.of_function(function)
        for op, domain in [(op, op.domain(shapes)) for op in masked]:
            _derive(op, domain)
        merge_equal_ops(function.body.block)  # layers with one mask share its table


def _derive(op: kernel.AttentionOp, domain: Shape) -> None:
    rewrite, options, main = Rewrite(op), op.options(), list(op.operands[: op.main_operand_count()])
    bounds, inputs, is_arithmetic = _bounds(rewrite, op.mask, domain)
    axes = axes_of(op.mask, domain)[op.mask.yielded[0]]
    # Packed queries are numbered across all sequences, so a table for each sequence would be mostly unused.
    is_table_small = op.key_layout() == "dense" or not {BATCH, QUERY} <= axes
    if not is_arithmetic and is_table_small and (Size.of(domain[KEY]).constant or _FEW_KEYS + 1) > _FEW_KEYS:
        sizes = tuple(size if axis in axes | {KEY} else 1 for axis, size in enumerate(domain))
        main.append(_table(rewrite, op, sizes, bounds, inputs))
        bounds, inputs, options["block_mask"] = Region(), [], True
    operands = [*main, *op.operands[op.main_operand_count() :], *inputs]
    regions = [region.clone() for region in op.regions[:2]]
    new = kernel.AttentionOp.of(operands, op.result_types, *regions, bounds, **options)
    rewrite.replace(op, rewrite.insert(new, op.location).results)


def _bounds(rewrite: Rewrite, mask: kernel.FusedRegion, domain: Shape) -> tuple[Region, list[SSAValue], bool]:
    """Returns the mask's `bounds`, their inputs, and whether the mask is all arithmetic."""
    body = RegionBuilder(rewrite)
    analysis = MaskBounds(body, mask, domain)
    yielded = analysis.yielded()
    return *((Region(), []) if yielded is None else body.close(yielded)), analysis.is_arithmetic


def _table(rewrite: Rewrite, op: kernel.AttentionOp, domain: Shape, bounds: Region, inputs: list[SSAValue]) -> SSAValue:
    """Inserts the kernel.block_mask of the op's mask."""
    has_positions = op.key_layout() == "dense" and domain[QUERY] != 1
    options = {name: op.option(name) for name in ("causal", "window") if has_positions}
    operands = [*map(rewrite.index, domain), *(value for value, _ in op.mask.inputs()), *inputs]
    mask, types = op.regions[op.mask.definition.index].clone(), [tensor_type(table_shape(domain), I32)]
    return rewrite.insert(kernel.BlockMaskOp.of(operands, types, mask, bounds, **options)).table
