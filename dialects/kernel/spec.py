"""The spec of a launch: what the planner must know of a kernel op once the op has become source code."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from types import NoneType, UnionType
from typing import Any, ClassVar, dataclass_transform, get_args, get_origin, get_type_hints

from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.values import is_tensor
from opfuse.support.elements import ELEMENTS, Element
from opfuse.support.errors import did_you_mean

SPECS: dict[str, type[KernelSpec]] = {}  # by family


@dataclass_transform(frozen_default=True, kw_only_default=True)
class KernelSpec:
    """The base class of specs. A subclass, such as `class SortSpec(KernelSpec, family="sort")`, is a frozen dataclass.

    Its fields are numbers, flags, strings, elements, tuples, or dataclasses of those, and may be optional.
    """

    FAMILY: ClassVar[str]
    WRITES_ANY_ORDER: ClassVar[bool] = False  # whether a result's outer axes may lie in any order at no cost

    def __init_subclass__(cls, family: str | None = None) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        if family is not None:
            cls.FAMILY, SPECS[family] = family, cls

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        """Raises a `VerifyException` unless the spec fits a launch with these operands."""

    def may_alias(self, operand: int, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> bool:
        """Returns whether an output may overwrite that input: only the thread that writes an element reads it."""
        return False

    def sources_of_first(self) -> tuple[int, ...]:
        """Returns the positions of the inputs that the first operand's elements come from."""
        return (0,)

    def reorders_cheaply(self, operand: int) -> bool:
        """Returns whether writing that output with its outer axes in another order costs less than a copy."""
        return self.WRITES_ANY_ORDER


def expect_tensors(name: str, positions: Iterable[int], operands: Sequence[SSAValue]) -> None:
    """Checks a field of a spec that refers to operands by position."""
    for position in positions:
        if not 0 <= position < len(operands) or not is_tensor(operands[position]):
            raise VerifyException(f"expected '{name}' to refer to tensors among the operands, got {position}")


def to_plain(value: Any) -> Any:
    """Returns a spec as dictionaries, lists, strings and numbers."""
    if isinstance(value, Element):
        return value.name
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [to_plain(each) for each in value] if isinstance(value, tuple) else value


def from_plain(value: Any, wanted: Any, name: str) -> Any:
    """The inverse of `to_plain`, for a field of that name and type. A mistake is a `VerifyException` that names it."""
    if isinstance(wanted, UnionType):
        (wanted,) = set(get_args(wanted)) - {NoneType}
    if wanted is Element:
        if found := next((each for each in ELEMENTS if each.name == value), None):
            return found
    elif dataclasses.is_dataclass(wanted) and isinstance(wanted, type) and isinstance(value, dict):
        fields, types = {field.name: field for field in dataclasses.fields(wanted)}, get_type_hints(wanted)
        for key in value.keys() - fields.keys():
            raise VerifyException(f"'{name}' has no field '{key}'{did_you_mean(key, fields)}")
        for key in fields.keys() - value.keys():
            if fields[key].default is dataclasses.MISSING:
                raise VerifyException(f"expected '{name}' to have the field '{key}'")
        return wanted(**{key: from_plain(each, types[key], key) for key, each in value.items()})
    elif get_origin(wanted) is tuple and isinstance(value, list):
        return tuple(from_plain(each, get_args(wanted)[0], name) for each in value)
    elif type(value) is wanted:
        return value
    raise VerifyException(f"expected '{name}' to be of type {wanted.__name__}, got {value!r}")
