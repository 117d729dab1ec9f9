"""The element types, with their NumPy types and the error that each may show."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

import ml_dtypes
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
    dtype: np.dtype
    tolerance: float = 0.0  # the bound on |out - ref| / |ref|

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def is_half(self) -> bool:
        return self.kind is Kind.FLOAT and self.size == 2

    def __str__(self) -> str:
        return self.name


I1 = Element("i1", Kind.BOOL, builtin.i1, np.dtype(np.bool_))
I8 = Element("i8", Kind.INTEGER, builtin.i8, np.dtype(np.int8))
I16 = Element("i16", Kind.INTEGER, builtin.i16, np.dtype(np.int16))
I32 = Element("i32", Kind.INTEGER, builtin.i32, np.dtype(np.int32))
I64 = Element("i64", Kind.INTEGER, builtin.i64, np.dtype(np.int64))
F16 = Element("f16", Kind.FLOAT, builtin.f16, np.dtype(np.float16), 4e-3)
BF16 = Element("bf16", Kind.FLOAT, builtin.bf16, np.dtype(ml_dtypes.bfloat16), 2e-2)
F32 = Element("f32", Kind.FLOAT, builtin.f32, np.dtype(np.float32), 2e-5)
F64 = Element("f64", Kind.FLOAT, builtin.f64, np.dtype(np.float64), 1e-12)

ELEMENTS = (I1, I8, I16, I32, I64, F16, BF16, F32, F64)
BY_TYPE: dict[Attribute, Element] = {element.type: element for element in ELEMENTS}
BY_DTYPE = {element.dtype: element for element in ELEMENTS}
