"""The table of translators, each of which turns one ATen op into `opf` ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import tensor_type
from opfuse.frontends.torch.layouts import LayoutBuilder, has_channels_last
from opfuse.frontends.torch.nodes import element_for, example
from opfuse.frontends.torch.plugins import with_plugins
from opfuse.passes.importing.builder import Operand, Translator, Translators
from opfuse.support.elements import Element

TRANSLATORS = Translators()  # by op name, such as "sum", or by overload, such as "max.dim"
translates = TRANSLATORS.register


@dataclass(frozen=True)
class Call:
    """The call of an ATen op that is being translated.

    A translator takes this first, and then the op's own arguments, with SSA values for tensors and sizes for SymInts.
    """

    ops: LayoutBuilder
    node: Node
    size: Callable[[Any], Dim]  # converts an int or a SymInt to a size in the function
    result: torch.Tensor  # the fake tensor of the op's first result

    @property
    def element(self) -> Element:
        return element_for(self.result.dtype)

    @property
    def opmath_element(self) -> Element:
        """The element type that torch's kernels compute in, which is f32 for a 16-bit float."""
        return self.element.compute

    @property
    def shape(self) -> Shape:
        return tuple(map(self.size, self.result.shape))

    @property
    def type(self) -> TensorType:
        return tensor_type(self.shape, self.element)

    def shape_of(self, position: int) -> Shape:
        """Returns the shape of the op's argument at that position."""
        return tuple(map(self.size, example(self.node.args[position]).shape))

    def is_channels_last(self, x: SSAValue) -> bool:
        """Returns whether x, the op's first operand, has axis 1 innermost in memory."""
        return x in self.ops.channels_last or has_channels_last(example(self.node.args[0]))

    def promoted(self, x: Operand) -> SSAValue:
        """Returns a tensor, a size or a number as a tensor of the result's element type."""
        return self.ops.tensor(x, self.element)


def translator_for(op: Any) -> Translator | None:
    """Returns the translator for the target of an FX node, or None."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return TRANSLATORS.get(op.name())
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    name = str(op).removeprefix("aten.")
    return with_plugins(op, TRANSLATORS.get(name) or TRANSLATORS.get(name.rpartition(".")[0]))
