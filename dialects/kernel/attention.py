"""`kernel.attention`: dense, packed or paged attention."""

from xdsl.dialects.builtin import StringAttr, TensorType
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    var_operand_def,
)

from opfuse.dialects.opf.attention import LAYOUTS, Attention


@irdl_op_definition
class AttentionOp(Attention):
    name = "kernel.attention"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    others = var_operand_def(TensorType)
    layout = prop_def(StringAttr)

    def key_layout(self) -> str:
        return self.choice("layout", LAYOUTS)
