"""`kernel.counting_sort`: sorts ids into groups, as a mixture of experts does with its tokens' choices."""

from collections.abc import Sequence

from xdsl.dialects.builtin import IntegerAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import expect_kind, expect_positive, expect_rank
from opfuse.dialects.kernel.base import KernelOp
from opfuse.dialects.kernel.spec import KernelSpec
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, rank
from opfuse.support.elements import I32, I64, Element, Kind


class CountingSortSpec(KernelSpec, family="counting_sort"):
    unsorted_up_to: int = 0

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if [rank(each) for each in (*inputs, *outputs)] != [1] * 5 or len(inputs) != 1:
            raise VerifyException("expected the operand of a kernel.counting_sort, and its four results")


@irdl_op_definition
class CountingSortOp(KernelOp):
    """A stable sort of ids, which is fast if nearly all are from 0 to `groups` - 1.

    `values` and `order` are as an `opf.sort` gives them, and `inverse` is the permutation that undoes `order`.
    `offsets[e]` counts the ids below e, for each e up to `groups`.

    With at most `unsorted_up_to` ids, a back end may make `order` and `inverse` the identity, and write nothing else.
    """

    name = "kernel.counting_sort"
    ids = operand_def(TensorType)
    groups = prop_def(IntegerAttr)
    unsorted_up_to = opt_prop_def(IntegerAttr)
    values = result_def(TensorType)
    order = result_def(TensorType)
    inverse = result_def(TensorType)
    offsets = result_def(TensorType)

    def result_elements(self) -> Sequence[Element]:
        position = I64 if self.results and element(self.order) is I64 else I32
        return [expect_kind(self.ids, Kind.INTEGER, "'ids'"), position, position, I32]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        expect_rank(self.ids, 1, "'ids'")
        expect_positive(self, "groups")
        return [*[shapes[self.ids]] * 3, (self.option("groups") + 1,)]

    def spec(self, shapes: Shapes) -> CountingSortSpec:
        return CountingSortSpec(unsorted_up_to=self.option("unsorted_up_to", 0))
