"""Kernel parameters, declared once: a Python class gives both the fields of the C++ struct and their packing.

    class MapParams(Struct):
        domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
        vectors: int

A header includes the fields inside a struct of its own, which may be a template and have methods:

    struct Params {
    #include "kernels/map/family.py:MapParams"
    };

The annotation says what a field accepts. `Annotated` adds the C++ type, where that does not follow:

    int, bool                                   i64
    float                                       f64
    Annotated[View | None, "f32*"]              a pointer to the view's first element, or null
    TensorMap | None                            a TMA descriptor, aligned to 64 bytes, or zeros
    a Struct class                              the C++ struct of the same name
    Annotated[Operand, "Operand<RANK>"]         that C++ struct
    Annotated[Sequence[int], "i64[AXES + 1]"]   an array, of any of the above

Only the compiler knows the value of a template parameter, so each kernel asserts that the sizes agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, cast, dataclass_transform, get_args, get_origin, get_type_hints

from opfuse.backends.base.plan import Value
from opfuse.backends.base.views import View
from opfuse.backends.cuda.tensor_map import TENSOR_MAP_BYTES, TensorMap

_TENSOR_MAP_ALIGNMENT = 64
_SCALARS: dict[object, str] = {int: "i64", bool: "i64", float: "f64"}


class _Field(NamedTuple):
    name: str
    types: tuple[type, ...]  # that the value, or each element of an array, may have
    is_array: bool
    declaration: str


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Struct:
    """The base class of parameter structs. A subclass is a frozen dataclass that takes its fields by name."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def declarations(cls) -> str:
        """Returns the C++ declarations of the fields, one to a line."""
        return "".join(f"  {field.declaration};\n" for field in _fields(cast(type, cls)))

    def flatten(self) -> tuple[list[Value], int]:
        """Returns the values in memory order, with C++'s padding, and their size. Views get addresses at the call."""
        flat = _flatten(self)
        return flat.values, flat.size


@cache
def _fields(struct: type) -> list[_Field]:
    return [_field(struct, name, hint) for name, hint in get_type_hints(struct, include_extras=True).items()]


def _field(struct: type, name: str, hint: Any) -> _Field:
    hint, spelled = get_args(hint) if get_origin(hint) is Annotated else (hint, "")
    is_array = get_origin(hint) is Sequence
    element = get_args(hint)[0] if is_array else hint
    types = get_args(element) or (element,)
    cpp_type, bracket, length = (spelled or _SCALARS.get(element, types[0].__name__)).partition("[")
    if View in types:
        agrees = cpp_type.endswith("*")
    elif TensorMap in types:
        agrees = cpp_type == "TensorMap"
    else:
        agrees = cpp_type == _SCALARS.get(element) or all(issubclass(each, Struct) for each in types)
    if not agrees or is_array != bool(bracket):
        raise TypeError(f"{struct.__name__}.{name}: {hint} cannot be packed as {cpp_type}{bracket}{length}")
    return _Field(name, (float, int) if element is float else types, is_array, f"{cpp_type} {name}{bracket}{length}")


class _Flattened:
    """A struct's values so far, with its size and alignment in bytes."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.size, self.alignment = 0, 8

    def append(self, values: Sequence[Value], size: int, alignment: int) -> None:
        padding = -self.size % alignment
        self.values += [None] * (padding // 8)
        self.values += values
        self.size += padding + size
        self.alignment = max(self.alignment, alignment)


def _flatten(struct: Struct) -> _Flattened:
    flat = _Flattened()
    for name, types, is_array, _ in _fields(cast(type, type(struct))):
        values = getattr(struct, name) if is_array else [getattr(struct, name)]
        for value in values:
            if not isinstance(value, types):
                expected = " or ".join(each.__name__ for each in types)
                raise TypeError(f"{type(struct).__name__}.{name}: expected {expected}, got {value!r}")
        if TensorMap in types:
            for value in values:
                slots = [value] if value else [None] * (TENSOR_MAP_BYTES // 8)
                flat.append(slots, TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT)
        elif issubclass(types[0], Struct):
            for nested in map(_flatten, values):
                flat.append(nested.values, nested.size, nested.alignment)
        else:
            flat.append([float(value) for value in values] if float in types else values, 8 * len(values), 8)
    flat.append([], 0, flat.alignment)
    return flat


class Operand(Struct):
    """A strided tensor: `Operand<RANK>` of point.cuh."""

    data: Annotated[View | int | None, "void*"]  # an `index` operand is passed in place of the pointer
    sizes: Annotated[Sequence[int], "i64[RANK]"]
    strides: Annotated[Sequence[int], "i64[RANK]"]  # in elements; 0 along a broadcast axis

    @staticmethod
    def of(operand: View | int | None, rank: int) -> Operand:
        """Returns the operand with its sizes and strides padded with zeros to `rank` axes."""
        shape, strides = (operand.shape, operand.strides) if isinstance(operand, View) else ((), ())
        padding = (0,) * (rank - len(shape))
        return Operand(data=operand, sizes=(*shape, *padding), strides=(*strides, *padding))


class Operands(Struct):
    """A region's inputs and then its outputs: `Operands<Body, RANK>` of point.cuh."""

    all: Annotated[Sequence[Operand], "Operand<RANK>[Body::Inputs::COUNT + Body::Outputs::COUNT]"]

    @staticmethod
    def of(operands: Sequence[View | int | None], rank: int) -> Operands:
        return Operands(all=[Operand.of(operand, rank) for operand in operands])
