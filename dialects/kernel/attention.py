"""`kernel.attention`: dense, packed or paged attention."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ArrayAttr, FloatAttr, StringAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import common_element, expect_kind, expect_rank
from opfuse.dialects.kernel.base import KernelOp
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.opf.attention import LAYOUTS, Attention
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.support.elements import F32, Element, Kind

# The roles of each score op's operands. A mask or a bias broadcasts to [B, H, S, T]; the others have rank 0.
SCORE_OPS: dict[str, tuple[str, ...]] = {
    "mul": ("scale",),
    "div": ("scale",),
    "softcap": (),
    "add": ("bias",),
    "where": ("mask", "fill"),
    "masked_fill": ("mask", "fill"),
}
MAX_SCORE_OPERANDS = 9


def score_operand_names(score_ops: Sequence[str]) -> list[str]:
    """Returns a name for each operand of the score ops, such as `fill.1` for the fill of the second op."""
    return [f"{role}.{position}" for position, name in enumerate(score_ops) for role in SCORE_OPS[name]]


def is_per_score(operand_name: str) -> bool:
    """Whether the named operand has an element for each score, as a mask or a bias does."""
    return operand_name.startswith(("mask", "bias"))


class AttentionSpec(KernelSpec, family="attention"):
    """The op's attributes."""

    WRITES_ANY_ORDER = True

    layout: str
    scale: float | None = None
    softcap: float | None = None
    causal: str | None = None
    window: int | None = None
    rope_theta: float | None = None
    score_ops: tuple[str, ...] = ()
    causal_fill: float | None = None

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if self.layout not in LAYOUTS:
            raise VerifyException(f"expected 'layout' to be one of {', '.join(LAYOUTS)}, got '{self.layout}'")
        if not set(self.score_ops) <= set(SCORE_OPS):
            raise VerifyException(f"expected each of 'score_ops' to be one of {', '.join(SCORE_OPS)}")
        expect_tensors("score_ops", range(3 + len(score_operand_names(self.score_ops))), inputs)
        expect_tensors("layout", range(2 + len(LAYOUTS[self.layout])), inputs)


@irdl_op_definition
class AttentionOp(Attention, KernelOp):
    """Any of the three `opf` attention ops, chosen by `layout`, with the same operands and attributes.

    Two more attributes let a dense attention match a spelled-out one exactly.

    `score_ops` lists what is done to the scaled scores before the softmax, in order. Their operands follow v, in place
    of the mask. `where` keeps a score where its mask is true and `masked_fill` where it is false; any other score
    becomes the fill. This is `softmax((q @ k.mT * s).masked_fill(padding, fill)) @ v`:

        kernel.attention %q, %k, %v, %s, %padding, %fill
            {layout = "dense", scale = 1.0, score_ops = ["mul", "masked_fill"]}

    `causal_fill` is the score of the keys that `causal` hides, in place of -inf.
    """

    name = "kernel.attention"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    others = var_operand_def(TensorType)
    layout = prop_def(StringAttr)
    score_ops = opt_prop_def(ArrayAttr)
    causal_fill = opt_prop_def(FloatAttr)

    def key_layout(self) -> str:
        return str(self.choice("layout", LAYOUTS))

    def extras(self) -> dict[str, SSAValue]:
        if self.score_ops is None:
            return super().extras()
        score_ops = self.option("score_ops")
        if self.key_layout() != "dense":
            raise VerifyException("expected 'score_ops' only with the dense layout")
        if not all(isinstance(name, str) and name in SCORE_OPS for name in score_ops):
            raise VerifyException(f"expected each of 'score_ops' to be one of {', '.join(SCORE_OPS)}")
        if ("softcap" in score_ops) != (self.softcap is not None):
            raise VerifyException("expected 'softcap' both as an attribute and in 'score_ops', or in neither")
        names = score_operand_names(score_ops)
        if len(names) > MAX_SCORE_OPERANDS:
            raise VerifyException(f"expected 'score_ops' to take {MAX_SCORE_OPERANDS} operands at most")
        if len(names) != len(self.operands[3:]):
            raise VerifyException(f"expected the operands {', '.join(['q', 'k', 'v', *names])}")
        return dict(zip(names, self.operands[3:], strict=True))

    def result_elements(self) -> Sequence[Element]:
        if self.score_ops is None:
            return super().result_elements()
        for name, operand in self.extras().items():
            expect_kind(operand, Kind.BOOL if name.startswith("mask") else Kind.FLOAT, f"'{name}'")
        return [common_element(self.operands[:3], Kind.FLOAT), F32]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        results = super().result_shapes(shapes)
        is_plain_causal = self.key_layout() == "dense" and self.option("causal") == "top_left" and self.window is None
        if self.causal_fill is not None and not is_plain_causal:
            raise VerifyException("expected 'causal_fill' only with the dense layout, a top_left causal and no window")
        if self.score_ops is not None:
            q, k = shapes[self.q], shapes[self.k]
            for name, operand in self.extras().items():
                if is_per_score(name):
                    shapes.broadcast_to(shapes[operand], (q[0], q[2], q[1], k[1]), f"'{name}'")
                else:
                    expect_rank(operand, 0, f"'{name}'")
        return results

    def kernel_name(self) -> str:
        return f"attention_{self.key_layout()}"

    def spec(self, shapes: Shapes) -> AttentionSpec:
        options = self.options()
        return AttentionSpec(score_ops=tuple(options.pop("score_ops", ())), **options)
