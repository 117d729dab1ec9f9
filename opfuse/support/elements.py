"""The table of element types, with their NumPy dtypes and error tolerances."""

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
    """A scalar type. Code tests these properties rather than the name, so that a new type is one row of the table."""

    name: str
    kind: Kind
    type: Any  # the xDSL type
    dtype_name: str  # in NumPy or in ml_dtypes
    bits: int  # in memory, where an i1 takes a whole byte
    tolerance: float = 0.0  # the bound on the relative error, |out - ref| / |ref|
    computed_in: "Element | None" = None  # see `compute`
    signed: bool = True
    saturates_at: float | None = None  # for a float with no infinity, its largest value

    @cached_property
    def dtype(self) -> np.dtype:
        if not hasattr(np, self.dtype_name):
            import ml_dtypes  # noqa: F401 (it registers its names with NumPy, and can take a second to load)
        return np.dtype(self.dtype_name)

    @property
    def compute(self) -> "Element":
        """The type in which arithmetic is done: f32 for the narrower floats, and otherwise this type."""
        return self.computed_in or self

    @property
    def is_storage_only(self) -> bool:
        """Whether values are widened for arithmetic, and rounded again when stored."""
        return self.computed_in is not None

    @property
    def is_fp8(self) -> bool:
        """Whether it is a float of 8 bits, which may be moved, cast and multiplied, but takes no other arithmetic."""
        return self.kind is Kind.FLOAT and self.bits == 8

    @property
    def is_in_numpy(self) -> bool:
        """Whether NumPy itself, and so its files, have the type. The others come from ml_dtypes."""
        return hasattr(np, self.dtype_name)

    def stored(self, array: Any) -> Array:
        """Returns numbers as an array of this type. Where ml_dtypes would overflow to NaN, this saturates."""
        array = np.asarray(array)
        if self.saturates_at is not None and array.dtype != self.dtype:
            array = np.asarray(np.clip(array.astype(np.float32), -self.saturates_at, self.saturates_at))
        return array.astype(self.dtype, copy=False)  # type: ignore[no-any-return]

    @cached_property
    def size(self) -> int:
        """The bytes in one element, for address arithmetic. A packed sub-byte type has none: use `bytes_for`."""
        assert self.bits % 8 == 0, f"one {self} has no address of its own"
        return self.bits // 8

    def bytes_for(self, count: int) -> int:
        """Returns the bytes that `count` consecutive elements take, rounded up."""
        return (count * self.bits + 7) // 8

    def can_hold(self, number: float) -> bool:
        """Returns whether the number converts to this type: exactly for an integer or i1, rounded for a float."""
        span = 2 if self.kind is Kind.BOOL else 1 << self.bits
        lowest = -span // 2 if self.signed else 0
        return self.kind is Kind.FLOAT or (lowest <= number < lowest + span and number == int(number))

    def __str__(self) -> str:
        return self.name


I1 = Element("i1", Kind.BOOL, builtin.i1, "bool", 8, signed=False)
I8 = Element("i8", Kind.INTEGER, builtin.i8, "int8", 8)
UI8 = Element("ui8", Kind.INTEGER, builtin.IntegerType(8, builtin.Signedness.UNSIGNED), "uint8", 8, signed=False)
I16 = Element("i16", Kind.INTEGER, builtin.i16, "int16", 16)
I32 = Element("i32", Kind.INTEGER, builtin.i32, "int32", 32)
I64 = Element("i64", Kind.INTEGER, builtin.i64, "int64", 64)
F32 = Element("f32", Kind.FLOAT, builtin.f32, "float32", 32, 2e-5)
F16 = Element("f16", Kind.FLOAT, builtin.f16, "float16", 16, 4e-3, F32)
BF16 = Element("bf16", Kind.FLOAT, builtin.bf16, "bfloat16", 16, 2e-2, F32)
F64 = Element("f64", Kind.FLOAT, builtin.f64, "float64", 64, 1e-12)
# The reference reads the same codes, so the tolerance of FP8 is only that of a product on FP8 tensor cores.
F8E4M3FN = Element("f8E4M3FN", Kind.FLOAT, builtin.f8E4M3FN, "float8_e4m3fn", 8, 4e-3, F32, saturates_at=448)
F8E5M2 = Element("f8E5M2", Kind.FLOAT, builtin.f8E5M2, "float8_e5m2", 8, 4e-3, F32)

ELEMENTS = (I1, I8, I16, I32, I64, F16, BF16, F32, F64, UI8, F8E4M3FN, F8E5M2)
BY_TYPE: dict[Attribute, Element] = {element.type: element for element in ELEMENTS}


@cache
def find_element(dtype: np.dtype) -> Element | None:
    """Returns the element type of a NumPy dtype in either byte order, or None if it has none."""
    return next((element for element in ELEMENTS if element.dtype_name == dtype.name), None)


def element_of(array: Array) -> Element:
    found = find_element(array.dtype)
    assert found is not None, array.dtype
    return found
