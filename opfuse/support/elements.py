"""The element types, with their NumPy types and the error that each may show."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import builtin
from xdsl.ir import Attribute

Array = NDArray[Any]


class Kind(Flag):
    BOOL = auto()
    INTEGER = auto()
    FLOAT = auto()
    NUMBER = INTEGER | FLOAT
    BITS = BOOL | INTEGER
    ANY = BOOL | INTEGER | FLOAT

    def describe(self) -> str:
        words = {Kind.BOOL: "i1", Kind.INTEGER: "integer", Kind.FLOAT: "float"}
        return " or ".join(word for kind, word in words.items() if kind in self)


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    kind: Kind
    type: Any  # the xDSL type
    dtype_name: str
    size: int  # in bytes
    tolerance: float = 0.0  # the bound on |out - ref| / |ref|
    computed_in: "Element | None" = None  # a wider type that does its arithmetic

    @cached_property
    def dtype(self) -> np.dtype:
        if self.dtype_name != "bfloat16":
            return np.dtype(self.dtype_name)
        import ml_dtypes  # it can take a second to load, and rewriting seldom needs it

        return np.dtype(ml_dtypes.bfloat16)

    @property
    def compute(self) -> "Element":
        """The type that arithmetic on this one is done in."""
        return self.computed_in or self

    @property
    def is_half(self) -> bool:
        return self.kind is Kind.FLOAT and self.size == 2

    def __str__(self) -> str:
        return self.name


I1 = Element("i1", Kind.BOOL, builtin.i1, "bool", 1)
I8 = Element("i8", Kind.INTEGER, builtin.i8, "int8", 1)
I16 = Element("i16", Kind.INTEGER, builtin.i16, "int16", 2)
I32 = Element("i32", Kind.INTEGER, builtin.i32, "int32", 4)
I64 = Element("i64", Kind.INTEGER, builtin.i64, "int64", 8)
F32 = Element("f32", Kind.FLOAT, builtin.f32, "float32", 4, 2e-5)
F16 = Element("f16", Kind.FLOAT, builtin.f16, "float16", 2, 4e-3, F32)
BF16 = Element("bf16", Kind.FLOAT, builtin.bf16, "bfloat16", 2, 2e-2, F32)
F64 = Element("f64", Kind.FLOAT, builtin.f64, "float64", 8, 1e-12)

ELEMENTS = (I1, I8, I16, I32, I64, F16, BF16, F32, F64)
BY_TYPE: dict[Attribute, Element] = {element.type: element for element in ELEMENTS}


@cache
def find_element(dtype: np.dtype) -> Element | None:
    """The element that a NumPy type holds, in either byte order."""
    return next((element for element in ELEMENTS if element.dtype_name == dtype.name), None)


def element_of(array: Array) -> Element:
    found = find_element(array.dtype)
    assert found is not None, array.dtype
    return found
