"""`kernel.attention`: dense, packed or paged attention."""

import math
from collections.abc import Sequence
from typing import Any, Self

from xdsl.dialects.builtin import FloatAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import Region, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import expect_rank
from opfuse.dialects.kernel.base import KernelOp
from opfuse.dialects.kernel.fused_region import FusedRegion, FusedRegionDef
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.opf.attention import LAYOUTS, Attention
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_tensor
from opfuse.support.elements import I1, I64

BATCH, HEAD, QUERY, KEY = range(4)  # the axes of a kernel.index in the regions
MAX_TOKENS = 2**30  # a device takes fewer queries, and fewer keys
MAX_DOMAIN = (2**31, 2**31, MAX_TOKENS, MAX_TOKENS)
BOUNDS_REGION_ARGUMENTS = ("batch", "first_head", "last_head", "first_query", "last_query", "first_key", "last_key")
NEGLIGIBLE = -1e38  # a score with an addend below this has no weight beside any score above a tenth of it
CELL, WORD_CELLS = 32, 16  # in the table of a kernel.block_mask: the queries and the keys of a cell; a word's cells


def table_shape(domain: Shape) -> Shape:
    """Returns the shape of the result of a kernel.block_mask over this domain."""
    batch, heads, queries, keys = domain
    return batch, heads, (queries + (CELL - 1)) // CELL, (keys + (CELL * WORD_CELLS - 1)) // (CELL * WORD_CELLS)


def check_score_regions(op: KernelOp) -> None:
    """Checks the arguments and results of those of `score`, `mask` and `bounds` that the op has."""
    for region in op.fused_regions():
        name = region.definition.name
        wanted = (element(op.operands[0]).compute if name == "score" else I1).type
        if name == "score" and region.given[0].type != wanted:
            raise VerifyException(f"expected the region 'score' to take the score as {wanted}, then each input")
        if name == "bounds" and (region.pointwise_inputs() or any(end.type != I64.type for end in region.given)):
            raise VerifyException("expected the region 'bounds' to take seven i64, and then whole tensors")
        if [value.type for value in region.yielded] != [wanted] * (2 if name == "bounds" else 1):
            raise VerifyException(
                f"expected the region '{name}' to yield {'two' if name == 'bounds' else 'one'} {wanted}"
            )
        for inner in region.block.ops:
            if isinstance(inner, IndexOp) and (name == "bounds" or inner.option("axis") not in range(KEY + 1)):
                raise VerifyException(f"has no axis {inner.option('axis')} for kernel.index")


def pointwise_positions(op: KernelOp) -> tuple[int, ...]:
    """Returns where the regions' inputs that are read at the point stand among the op's operands."""
    inputs = ((region, *each) for region in op.fused_regions() for each in region.inputs())
    return tuple(region.position_of(held) for region, x, held in inputs if is_tensor(x) and not is_tensor(held))


class AttentionSpec(KernelSpec, family="attention"):
    """The op's attributes, and where the regions' inputs stand among the operands of the launch."""

    WRITES_ANY_ORDER = True

    layout: str
    scale: float | None = None
    softcap: float | None = None
    causal: str | None = None
    window: int | None = None
    rope_theta: float | None = None
    fill: float | None = None
    sinks: bool = False  # if so, they follow the layout's operands
    block_mask: bool = False  # if so, it is the last operand before the regions' inputs
    score_inputs: tuple[int, ...] | None = None  # None if there is no such region
    mask_inputs: tuple[int, ...] | None = None
    bounds_inputs: tuple[int, ...] | None = None
    pointwise: tuple[int, ...] = ()  # those of the inputs that are read at the point

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if self.layout not in LAYOUTS:
            raise VerifyException(f"expected 'layout' to be one of {', '.join(LAYOUTS)}, got '{self.layout}'")
        expect_tensors("layout", range(3 + len(LAYOUTS[self.layout][:-1]) + self.sinks + self.block_mask), inputs)
        expect_tensors("pointwise", self.pointwise, inputs)
        positions = {*(self.score_inputs or ()), *(self.mask_inputs or ()), *(self.bounds_inputs or ())}
        if not set(self.pointwise) <= positions <= set(range(len(inputs))):
            raise VerifyException("expected the regions' inputs to refer to operands")


@irdl_op_definition
class AttentionOp(KernelOp, Attention):
    """Any of the three `opf` attention ops, chosen by `layout`, with the same operands and attributes.

    Two optional regions run at each point (batch, head, query, key) of `domain`. `score` turns the scaled and capped
    score into the one that the softmax sees. `mask` yields whether the query sees the key. This is ALiBi with padding:

        kernel.attention %q, %k, %v, %slopes, %is_token {layout = "dense", causal = "top_left"} : ...
          score(%score: f32, %slope: f32) {
            %key = kernel.index {axis = 3} : () -> i64
            %0 = opf.cast %key : (i64) -> f32
            %1 = opf.mul %slope, %0 : (f32, f32) -> f32
            %2 = opf.add %score, %1 : (f32, f32) -> f32
            kernel.yield %2 : f32
          }
          mask(%is_token_1: i1) {
            kernel.yield %is_token_1 : i1
          }

    A key that `causal`, `window` or the mask hides has the score `fill`, which is -inf unless it is given.

    derive-block-masks adds one of two ways to skip the blocks that the mask hides. The region `bounds` takes a batch
    and inclusive ranges of heads, queries and keys, and yields whether the mask may be true there, and whether it may
    be false. With `block_mask`, the last operand before the regions' inputs is the result of a `kernel.block_mask`.
    If there is no mask, that table's empty cells are those where `score` adds a number below -1e38.
    """

    name = "kernel.attention"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    others = var_operand_def()  # a region's input may be an index
    layout = prop_def(StringAttr)
    fill = opt_prop_def(FloatAttr)
    block_mask = opt_prop_def(UnitAttr)
    score = FusedRegionDef(ops=(IndexOp, LoadOp), given=lambda op: 1, optional=True)
    mask = FusedRegionDef(ops=(IndexOp, LoadOp), optional=True)
    bounds = FusedRegionDef(ops=(IndexOp, LoadOp), given=lambda op: len(BOUNDS_REGION_ARGUMENTS), optional=True)

    @classmethod
    def create(cls, *, regions: Sequence[Region] = (), **rest: Any) -> Self:
        """Creates the op with its first regions. The others are absent."""
        return super().create(regions=[*regions, *(Region() for _ in cls.REGION_DEFS[len(regions) :])], **rest)

    def region_named(self, name: str) -> FusedRegion | None:
        """Returns the region of that name, or None if it is absent."""
        return next((each for each in self.fused_regions() if each.definition.name == name), None)

    def check_regions(self) -> None:
        super().check_regions()
        check_score_regions(self)
        if not all(map(is_tensor, self.operands[: self.main_operand_count()])):
            raise VerifyException("expected tensors, except among the regions' inputs")
        is_of_bias = self.region_named("score") and self.fill is None and not self.region_named("bounds")
        if self.skips_blocks() and not (self.region_named("mask") or is_of_bias):
            raise VerifyException("expected a region 'mask' for 'bounds' or 'block_mask' to describe")

    def skips_blocks(self) -> bool:
        return self.block_mask is not None or self.region_named("bounds") is not None

    def last_operands(self) -> list[str]:
        return [*super().last_operands(), *([] if self.block_mask is None else ["block_mask"])]

    def key_layout(self) -> str:
        return str(self.choice("layout", LAYOUTS))

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        results = super().result_shapes(shapes)
        for region in self.fused_regions():
            for value in region.pointwise_inputs():
                shapes.broadcast_to(shapes[value], self.domain(shapes), f"operand {list(self.operands).index(value)}")
        if self.block_mask is not None:
            table = self.extras()["block_mask"]
            expect_rank(table, 4, "'block_mask'")
            shapes.broadcast_to(shapes[table], table_shape(self.domain(shapes)), "'block_mask'")
        if self.fill is not None and (self.key_layout() != "dense" or not math.isfinite(self.option("fill"))):
            raise VerifyException("expected 'fill' to be finite, and only with the dense layout")
        return results

    def kernel_name(self) -> str:
        return f"attention_{self.key_layout()}"

    def spec(self, shapes: Shapes) -> AttentionSpec:
        options, pointwise = self.options(), pointwise_positions(self)
        for region in self.fused_regions():
            options[f"{region.definition.name}_inputs"] = tuple(region.positions)
        return AttentionSpec(pointwise=pointwise, **options)
