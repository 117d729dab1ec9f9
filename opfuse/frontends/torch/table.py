"""The ATen ops that opfuse translates, and the decompositions that bring others down to them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx import Node
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import tensor_type
from opfuse.frontends.torch.nodes import element_for, example
from opfuse.passes.importing.builder import Builder, Operand
from opfuse.support.elements import F16, F32, Element

Translator = Callable[..., Any]
_Translator = TypeVar("_Translator", bound=Translator)

TRANSLATORS: dict[str, Translator] = {}  # by names such as "sum", or "max.dim" for one overload
_MORE_DECOMPOSITIONS = (
    "leaky_relu",
    "hardtanh",
    "repeat",
    "native_group_norm",
    "_native_batch_norm_legit_no_training",
    "_native_batch_norm_legit",  # the one above becomes this, which may not be left in a functional graph
)


@dataclass(frozen=True)
class Call:
    """A translator's first argument. The op's own follow: tensors as values, and symbolic ints as sizes."""

    ops: Builder
    node: Node
    size: Callable[[Any], Dim]
    result: torch.Tensor  # the first, as torch expects it

    @property
    def element(self) -> Element:
        return element_for(self.result.dtype)

    @property
    def roomy_element(self) -> Element:
        """For a step on the way to the result, which may overflow f16 although the result does not."""
        return F32 if self.element is F16 else self.element

    @property
    def shape(self) -> Shape:
        return tuple(map(self.size, self.result.shape))

    @property
    def type(self) -> TensorType:
        return tensor_type(self.shape, self.element)

    def shape_of(self, position: int) -> Shape:
        """An operand's."""
        return tuple(map(self.size, example(self.node.args[position]).shape))

    def promoted(self, x: Operand) -> SSAValue:
        return self.ops.tensor(x, self.element)


def translates(*names: str) -> Callable[[_Translator], _Translator]:
    def register(translator: _Translator) -> _Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


def _lookup(op: object) -> Translator | None:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    name = str(op).removeprefix("aten.")
    return TRANSLATORS.get(name) or TRANSLATORS.get(name.rpartition(".")[0])


def translator_for(node: Node) -> Translator | None:
    return _lookup(node.target)


@cache
def decompositions(for_export: bool = False) -> dict[Any, Callable[..., Any]]:
    """torch.export keeps composite ops, such as linear, unless it is told otherwise."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE_DECOMPOSITIONS])
    usual = torch.export.default_decompositions().materialize() if for_export else core_aten_decompositions()
    return {op: decompose for op, decompose in {**usual, **more}.items() if _lookup(op) is None}
