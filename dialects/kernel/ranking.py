"""`kernel.sort` and `kernel.sample`."""

from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.base import KernelOp
from opfuse.dialects.kernel.spec import KernelSpec
from opfuse.dialects.opf.scans import Ranking, Sampling
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.values import rank


class SortSpec(KernelSpec, family="sort"):
    axis: int

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if (len(inputs), len(outputs)) != (1, 2):
            raise VerifyException("expected a sort to have one input and two outputs")
        normalize_axes([self.axis], rank(inputs[0]))


@irdl_op_definition
class SortOp(Ranking, KernelOp):
    """An `opf.sort` or, with `k`, an `opf.topk`."""

    name = "kernel.sort"
    axis = prop_def(IntegerAttr)
    descending = opt_prop_def(UnitAttr)
    k = opt_prop_def(IntegerAttr)

    def kernel_name(self) -> str:
        return "sort" if self.k is None else "topk"

    def spec(self, shapes: Shapes) -> SortSpec:
        return SortSpec(axis=self.axis_of(self.x))


class SampleSpec(KernelSpec, family="sample"):
    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if [rank(each) for each in (*inputs, *outputs)] != [2, 1, 1, 1, 1, 1]:
            raise VerifyException("expected the operands of a kernel.sample, and its result")


@irdl_op_definition
class SampleOp(Sampling, KernelOp):
    """An `opf.sample`."""

    name = "kernel.sample"

    def spec(self, shapes: Shapes) -> SampleSpec:
        return SampleSpec()
