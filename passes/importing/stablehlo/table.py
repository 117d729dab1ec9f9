"""The table of translators, and how they read an op that xDSL knows nothing about."""

import re
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import DenseArrayBase, DenseIntOrFPElementsAttr, UnregisteredAttr
from xdsl.ir import Operation, SSAValue

from opfuse.dialects.base import from_attribute
from opfuse.dialects.values import element, static_shape
from opfuse.passes.importing.builder import Builder, Translators
from opfuse.support.elements import Element

TRANSLATORS = Translators()  # StableHLO's own ops go without their prefix
translates = TRANSLATORS.register


def shape(x: SSAValue) -> list[int]:
    return [size or 0 for size in static_shape(x)]


def attribute(op: Operation, name: str, default: Any = None) -> Any:
    """A number, a list of them, the word of an enum, or a dictionary for a struct such as #stablehlo.dot<...>."""
    held = op.get_attr_or_prop(name)
    if isinstance(held, DenseArrayBase | DenseIntOrFPElementsAttr):
        return list(held.get_values())
    if not isinstance(held, UnregisteredAttr):
        return default if held is None else from_attribute(held)
    fields = re.findall(r"(\w+)\s*=\s*(\[[^\]]*\]|-?\d+)", held.value.data)
    if held.is_opaque.data:
        return held.value.data.split()[-1]
    return {key: [*map(int, re.findall(r"-?\d+", text))] if "[" in text else int(text) for key, text in fields}


@dataclass(frozen=True)
class Source:
    """A translator's first argument. The op's operands follow."""

    ops: Builder
    op: Operation

    def __call__(self, name: str, default: Any = None) -> Any:
        return attribute(self.op, name, default)

    @property
    def shape(self) -> list[int]:
        return shape(self.op.results[0])

    @property
    def element(self) -> Element:
        return element(self.op.results[0])

    def reshaped(self, x: SSAValue, sizes: list[int]) -> SSAValue:
        return x if shape(x) == sizes else self.ops.reshape(x, sizes)
