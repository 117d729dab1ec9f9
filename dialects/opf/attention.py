"""Attention over dense, packed and paged keys."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import FloatAttr, IntegerAttr, StringAttr, TensorType, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, opt_result_def, result_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import PureOp, common_element, expect_element, expect_kind, expect_positive, expect_rank
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element
from opfuse.support.elements import F32, I32, Element, Kind

# The index operands after q, k and v. The last of each is optional. A mask may follow them, and then the sinks.
LAYOUTS: dict[str, tuple[str, ...]] = {
    "dense": (),
    "packed": ("q_starts", "k_starts", "parents"),
    "paged": ("q_starts", "page_table", "kv_lens", "parents"),
}


class Attention(PureOp):
    """The attributes and verifier that the attention ops of the `opf` and `kernel` dialects share."""

    LAYOUT: ClassVar[str]

    result = result_def(TensorType)
    lse = opt_result_def(TensorType)
    scale = opt_prop_def(FloatAttr)
    softcap = opt_prop_def(FloatAttr)
    causal = opt_prop_def(StringAttr)
    window = opt_prop_def(IntegerAttr)
    rope_theta = opt_prop_def(FloatAttr)
    sinks = opt_prop_def(UnitAttr)

    def key_layout(self) -> str:
        return self.LAYOUT

    def main_operand_count(self) -> int:
        return len(self.operands)

    def last_operands(self) -> list[str]:
        """Returns the names of the last operands, whose presence an attribute tells."""
        return [] if self.sinks is None else ["sinks"]

    def extras(self) -> dict[str, SSAValue]:
        """Returns the operands after q, k and v, by name. Its element type tells a mask from the parents."""
        indices, given = LAYOUTS[self.key_layout()], self.operands[3 : self.main_operand_count()]
        last = self.last_operands()
        optional = given[len(indices[:-1]) : len(given) - len(last)]
        has_parents = bool(indices and optional) and element(optional[0]).kind is Kind.INTEGER
        names = [*(indices if has_parents else indices[:-1]), *(["mask"] if optional[has_parents:] else []), *last]
        if len(given) != len(names):
            wanted = ["q", "k", "v", *indices[:-1], *(f"{name}?" for name in (*indices[-1:], "mask")), *last]
            raise VerifyException(f"expected the operands {', '.join(wanted)}")
        return dict(zip(names, given, strict=True))

    def domain(self, shapes: Shapes) -> Shape:
        """Returns the sizes along batch, head, query and key, to which a mask broadcasts."""
        q, k, extras = shapes[self.operands[0]], shapes[self.operands[1]], self.extras()
        if self.key_layout() == "dense":
            return q[0], q[2], q[1], k[1]
        keys = shapes[extras["page_table"]][1] * k[1] if "page_table" in extras else k[0]
        return shapes[extras["q_starts"]][0] - 1, q[1], q[0], keys

    def result_elements(self) -> Sequence[Element]:
        for name, operand in self.extras().items():
            if name == "mask":
                expect_kind(operand, Kind.BOOL | Kind.FLOAT, "'mask'")
            elif name == "sinks":
                expect_kind(operand, Kind.FLOAT, "'sinks'")
            else:
                expect_element(operand, I32, f"'{name}'")
        return [common_element(self.operands[:3], Kind.FLOAT), F32]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        layout, extras = self.key_layout(), self.extras()
        for name in ("softcap", "window", "rope_theta"):
            expect_positive(self, name)
        if self.choice("causal", ("bottom_right", "top_left")) and "parents" in extras:
            raise VerifyException("expected either 'parents' or 'causal': a tree takes the place of causal")
        ranks = {"dense": (4, 4, 4), "packed": (3, 3, 3), "paged": (3, 4, 4)}[layout]
        for name, operand, wanted in zip("qkv", self.operands, ranks, strict=False):
            expect_rank(operand, wanted, f"'{name}'")

        q, k, v = (shapes[operand] for operand in self.operands[:3])
        shapes.equal(k[-1], q[-1], "the head size of 'k'")
        shapes.same(v[:-1], k[:-1], "'v'")
        shapes.require(q[-2], "a multiple of", k[-2], "the number of query heads")
        if self.rope_theta is not None:
            shapes.require(q[-1], "a multiple of", 2, "the head size")
        if layout == "dense":
            shapes.equal(k[0], q[0], "the batch size of 'k'")
        else:
            self._check_index_operands(shapes, {name: extras[name] for name in LAYOUTS[layout] if name in extras}, q)
        if "mask" in extras:
            shapes.broadcast_to(shapes[extras["mask"]], self.domain(shapes), "'mask'")
        if "sinks" in extras:
            expect_rank(extras["sinks"], 1, "'sinks'")
            shapes.equal(shapes[extras["sinks"]][0], q[-2], "the length of 'sinks'")
        return [(*q[:-1], v[-1]), q[:-1]]

    @staticmethod
    def _check_index_operands(shapes: Shapes, extras: dict[str, SSAValue], q: Shape) -> None:
        for name, operand in extras.items():
            expect_rank(operand, 2 if name == "page_table" else 1, f"'{name}'")
        starts = shapes[extras["q_starts"]][0]
        shapes.require(starts, "at least", 1, "the length of 'q_starts'")
        lengths = {"k_starts": starts, "page_table": starts - 1, "kv_lens": starts - 1, "parents": q[0]}
        for name, length in lengths.items():
            if name in extras:
                shapes.equal(shapes[extras[name]][0], length, f"the length of '{name}'")


@irdl_op_definition
class AttentionOp(Attention):
    name = "opf.attention"
    LAYOUT: ClassVar[str] = "dense"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    others = var_operand_def(TensorType)


@irdl_op_definition
class VarlenAttentionOp(Attention):
    name = "opf.varlen_attention"
    LAYOUT: ClassVar[str] = "packed"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    q_starts = operand_def(TensorType)
    k_starts = operand_def(TensorType)
    others = var_operand_def(TensorType)


@irdl_op_definition
class PagedAttentionOp(Attention):
    name = "opf.paged_attention"
    LAYOUT: ClassVar[str] = "paged"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    q_starts = operand_def(TensorType)
    page_table = operand_def(TensorType)
    kv_lens = operand_def(TensorType)
    others = var_operand_def(TensorType)
