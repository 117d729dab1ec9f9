"""The properties of element types, against NumPy and on a row for a type that is not in the table."""

import math

import numpy as np
import pytest
from xdsl.dialects import builtin

from opfuse.support.elements import ELEMENTS, F32, I1, Element, Kind

I4 = Element("i4", Kind.INTEGER, builtin.IntegerType(4), "int4", 4)


@pytest.mark.parametrize("of", ELEMENTS, ids=str)
def test_sizes_agree_with_numpy(of):
    assert of.size == of.dtype.itemsize
    assert of.bytes_for(7) == np.zeros(7, of.dtype).nbytes


def test_sub_byte_elements_are_packed():
    assert [I4.bytes_for(count) for count in range(5)] == [0, 1, 1, 2, 2]
    with pytest.raises(AssertionError):
        _ = I4.size


@pytest.mark.parametrize("of", [*(each for each in ELEMENTS if each.kind is Kind.INTEGER), I4, I1], ids=str)
def test_an_integer_holds_exactly_its_range(of):
    low, high = {I4: (-8, 7), I1: (0, 1)}.get(of) or (np.iinfo(of.dtype).min, np.iinfo(of.dtype).max)
    assert all(map(of.can_hold, (low, high, 1.0)))
    assert not any(map(of.can_hold, (low - 1, high + 1, 0.5, math.inf, math.nan)))


def test_narrow_floats_are_computed_in_f32():
    computed = {each.name: each.compute for each in ELEMENTS if each.is_storage_only}
    assert computed == dict.fromkeys(("f16", "bf16", "f8E4M3FN", "f8E5M2"), F32)
