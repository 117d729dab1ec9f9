"""`kernel.scatter_reduce`."""

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.base import KernelOp
from opfuse.dialects.kernel.spec import KernelSpec
from opfuse.dialects.opf.movement import SCATTER_KINDS, ScatterReduction
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import rank


class ScatterReduceSpec(KernelSpec, family="scatter_reduce"):
    axis: int
    kind: str

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        ranks = {rank(each) for each in (*inputs, *outputs)}
        if (len(inputs), len(outputs), len(ranks)) != (3, 1, 1) or self.axis not in range(min(ranks)):
            raise VerifyException("expected the operands of a kernel.scatter_reduce, its result, and an axis of theirs")
        if self.kind not in SCATTER_KINDS:
            raise VerifyException(f"expected 'kind' to be one of {', '.join(SCATTER_KINDS)}")

    def may_alias(self, operand: int, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> bool:
        return operand == 0


@irdl_op_definition
class ScatterReduceOp(ScatterReduction, KernelOp):
    """An `opf.scatter_reduce`."""

    name = "kernel.scatter_reduce"

    def spec(self, shapes: Shapes) -> ScatterReduceSpec:
        return ScatterReduceSpec(axis=self.axis_of(self.x), kind=self.option("kind"))
