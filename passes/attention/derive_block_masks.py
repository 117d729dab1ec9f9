"""The derive-block-masks pass."""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.ir import Operation, Region, SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.kernel.attention import BATCH, HEAD, KEY, NEGLIGIBLE, QUERY, table_shape
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape, Size
from opfuse.dialects.values import element, tensor_type
from opfuse.passes.attention.mask_bounds import MaskBounds, axes_of
from opfuse.passes.common.base import FunctionPass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import I32, Kind

# With no more keys than these, skipping saves less than another kernel costs. A bias may well hide nothing.
_FEW_MASKED_KEYS, _FEW_BIASED_KEYS = 256, 1024


class DeriveBlockMasks(FunctionPass):
    """Tells each attention with a mask which blocks of keys it may skip."""

    name = "derive-block-masks"

    def run(self, function: func.FuncOp) -> None:
        attentions = (op for op in function.body.block.ops if isinstance(op, kernel.AttentionOp))
        found = [op for op in attentions if op.fused_regions() and not op.skips_blocks()]
        if not found:
            return
        shapes = Shapes.of_function(function)
        for op, domain in [(op, op.domain(shapes)) for op in found]:
            (_from_mask if op.region_named("mask") else _from_bias)(op, domain)
        merge_equal_ops(function.body.block)  # layers with one mask share its table


def _from_mask(op: kernel.AttentionOp, domain: Shape) -> None:
    rewrite, axes = Rewrite(op), axes_of(op.mask, domain)[op.mask.yielded[0]]
    bounds = RegionBuilder(rewrite)
    analysis = MaskBounds(bounds, op.mask, domain)
    yielded = analysis.yielded()
    bounded = (Region(), []) if yielded is None else bounds.close(yielded)
    if not analysis.is_arithmetic and _suits_a_table(op, domain, axes, _FEW_MASKED_KEYS):
        mask = RegionBuilder(rewrite)
        _use_table(rewrite, op, domain, axes, mask.close(mask.include(op.mask)), bounded)
    elif yielded is not None:
        _replace(rewrite, op, [*op.operands, *bounded[1]], bounded[0])


def _from_bias(op: kernel.AttentionOp, domain: Shape) -> None:
    """Finds an additive mask, whose hidden scores are -inf or the lowest float, among what is added to the scores."""
    axes = axes_of(op.score, domain)
    inputs: dict[SSAValue, SSAValue] = {held: value for value, held in op.score.inputs()}
    for addend in _addends(op.score.yielded[0]) if op.fill is None else ():
        is_shared = addend in inputs and axes[addend] & {HEAD, KEY} == {KEY}
        if is_shared and _suits_a_table(op, domain, axes[addend], _FEW_BIASED_KEYS):
            mask = RegionBuilder(rewrite := Rewrite(op))
            bias = mask.convert(mask.read(inputs[addend]), element(addend).compute)
            counts = mask("not", mask("compare", bias, NEGLIGIBLE, predicate="lt"))
            return _use_table(rewrite, op, domain, axes[addend], mask.close([counts]), (Region(), []), empty_only=True)


def _addends(value: SSAValue) -> Iterator[SSAValue]:
    """Yields the floats that add up to the value, seen through changes of type."""
    waiting, found = [value], set[SSAValue]()
    while waiting:
        if (each := waiting.pop()) not in found and element(each).kind is Kind.FLOAT:
            found.add(each)
            if isinstance(op := each.owner, Operation) and op.name in ("opf.add", "opf.cast", "kernel.convert"):
                waiting += op.operands
            else:
                yield each


def _suits_a_table(op: kernel.AttentionOp, domain: Shape, axes: set[int], few_keys: int) -> bool:
    # Packed queries are numbered across all sequences, so a table for each sequence would be mostly unused.
    is_small = op.key_layout() == "dense" or not {BATCH, QUERY} <= axes
    keys = Size.of(domain[KEY]).constant
    return is_small and (keys is None or keys > few_keys)


def _use_table(
    rewrite: Rewrite,
    op: kernel.AttentionOp,
    domain: Shape,
    axes: set[int],
    *regions: tuple[Region, list[SSAValue]],
    empty_only: bool = False,
) -> None:
    """Gives the op a kernel.block_mask with these regions and inputs, whose mask depends only on `axes`."""
    sizes = tuple(size if axis in axes | {KEY} else 1 for axis, size in enumerate(domain))
    has_positions = op.key_layout() == "dense" and QUERY in axes
    table = kernel.BlockMaskOp.of(
        [*map(rewrite.index, sizes), *(value for _, inputs in regions for value in inputs)],
        [tensor_type(table_shape(sizes), I32)],
        *(region for region, _ in regions),
        empty_only=empty_only,
        **{name: op.option(name) for name in ("causal", "window") if has_positions},
    )
    operands = list(op.operands)
    operands.insert(op.main_operand_count(), rewrite.insert(table).table)
    _replace(rewrite, op, operands, Region(), block_mask=True)


def _replace(rewrite: Rewrite, op: kernel.AttentionOp, operands: list[SSAValue], bounds: Region, **added: bool) -> None:
    regions = [*(region.clone() for region in op.regions[:2]), bounds]
    new = kernel.AttentionOp.of(operands, op.result_types, *regions, **op.options(), **added)
    rewrite.replace(op, rewrite.insert(new, op.location).results)
