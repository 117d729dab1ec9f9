"""The ops that plug-ins define with `extend.add_op`. They stand beside the `opf` ops, and become `kernel.plugin`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from xdsl.dialects.builtin import FloatAttr, IntegerAttr, TensorType, UnitAttr
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import PureOp
from opfuse.dialects.schema import Schema
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element
from opfuse.support.elements import Element
from opfuse.support.errors import Location, OpfuseError, Source, did_you_mean

_ATTRIBUTE_CLASSES: dict[type, Any] = {int: IntegerAttr, float: FloatAttr, bool: UnitAttr}
_KEYWORDS = ("type", "like", "cls", "self")  # of the functions that take an op's attributes by name


@dataclass(frozen=True)
class DeviceCode:
    """A plug-in's kernel in one language."""

    source: Source
    grid: Callable[[Any], Sequence[int]]


@dataclass(frozen=True)
class Definition:
    """All that a plug-in says about one op."""

    schema: Schema
    numpy: Callable[..., Any]
    kernels: Mapping[str, DeviceCode]  # by the argument of `add_op`: "cuda" or "wgsl"
    has_epilogue: bool
    place: Location | None  # of the call of `add_op`


class PluginOp(PureOp):
    """An op whose operands, attributes and results follow its definition's schema."""

    DEFINITION: ClassVar[Definition]

    def result_elements(self) -> Sequence[Element]:
        return self.DEFINITION.schema.result_elements(list(map(element, self.operands)))

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return self.DEFINITION.schema.infer([shapes[each] for each in self.operands], self.options(), shapes).results


PLUGIN_OPS: dict[str, type[PluginOp]] = {}


def define(definition: Definition) -> type[PluginOp]:
    """Returns a new op class."""
    schema = definition.schema
    members: dict[str, Any] = {each.name: operand_def(TensorType) for each in schema.operands}
    members |= {each.name: result_def(TensorType) for each in schema.results}
    for name, (wanted, default) in schema.attributes.items():
        members[name] = (prop_def if default is None else opt_prop_def)(_ATTRIBUTE_CLASSES[wanted])
    for name in members.keys() & {*dir(PluginOp), *(each.name for each in fields(PluginOp)), *_KEYWORDS}:
        raise OpfuseError(f"in the schema of '{schema.name}': the name '{name}' is taken")
    op_class: type[PluginOp] = irdl_op_definition(type("PluginOp", (PluginOp,), members | {"name": schema.name}))
    op_class.DEFINITION = definition
    return op_class


def plugin_op(name: str) -> type[PluginOp]:
    """Returns the op that lowered IR refers to by name, or raises a VerifyException."""
    if name not in PLUGIN_OPS:
        raise VerifyException(f"needs the plug-in that defines '{name}'{did_you_mean(name, PLUGIN_OPS)}")
    return PLUGIN_OPS[name]
