"""A parameter struct writes its C++ fields, and packs its values as C++ lays those out."""

import importlib.util
from collections.abc import Sequence
from typing import Annotated

import pytest

from opfuse.backends.base.views import View
from opfuse.backends.cuda.driver.nvrtc import compile_source
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import F32

X = View(0, F32, (2, 3), (3, 1))
MAP = TensorMap(X, (1, 1, 2, 3))


class Inner(Struct):
    flag: bool
    maps: Annotated[Sequence[TensorMap | None], "TensorMap[COUNT]"]
    scale: float


class Outer(Struct):
    out: Annotated[View | None, "f32*"]
    inner: Annotated[Inner, "Inner<2>"]
    rows: int


def outer(**changed):
    return Outer(**{"rows": 7, "inner": Inner(scale=2, maps=[MAP, None], flag=True), "out": X} | changed)


def test_fields_are_declared_in_order():
    assert Inner.declarations() == "  i64 flag;\n  TensorMap maps[COUNT];\n  f64 scale;\n"
    assert Outer.declarations() == "  f32* out;\n  Inner<2> inner;\n  i64 rows;\n"


def test_values_are_packed_by_name_and_tensor_maps_are_aligned():
    gap, flat = [None] * 7, outer().flatten()[0]
    assert flat == [X, *gap, 1, *gap, MAP, *[None] * 16, 2.0, *gap, 7, *gap]
    assert isinstance(flat[flat.index(2)], float)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the cuda12 or cuda13 extra")
def test_the_compiler_agrees_on_the_size():
    size = outer().flatten()[1]
    source = f"""using i64 = long long; using f32 = float; using f64 = double;
    struct alignas(64) TensorMap {{ i64 opaque[16]; }};
    template <int COUNT> struct Inner {{ {Inner.declarations()} }};
    struct Outer {{ {Outer.declarations()} }};
    static_assert(sizeof(Outer) == {size});"""
    assert compile_source(source, "sm_80").contents


def test_an_operand_is_padded_to_its_rank():
    assert Operand.of(X, 3).flatten()[0] == [X, 2, 3, 0, 3, 1, 0]
    assert Operand.of(5, 1).flatten()[0] == [5, 0, 0]


@pytest.mark.parametrize("field, value", [("rows", 1.5), ("rows", X), ("rows", None), ("out", 8), ("inner", X)])
def test_a_value_of_the_wrong_kind_is_an_error(field, value):
    with pytest.raises(TypeError, match=f"Outer.{field}: expected"):
        outer(**{field: value}).flatten()


def test_values_cannot_be_given_by_position():
    with pytest.raises(TypeError, match="positional"):
        Inner(True, [], 1.0)


@pytest.mark.parametrize(
    "hint", [View, Annotated[int, "f64"], Annotated[int, "i32"], Sequence[int], Annotated[int, "i64[2]"], str]
)
def test_a_cpp_type_that_does_not_match_is_an_error(hint):
    with pytest.raises(TypeError, match=r"Wrong\.field: .* cannot be packed"):
        type("Wrong", (Struct,), {"__annotations__": {"field": hint}}).declarations()
