"""The kernels that only some sizes reach must build for a GPU too, with no spill."""

import importlib.util

import pytest

from tests.programs import trace
from tests.unit.test_kernels_build import build

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the cuda12 or cuda13 extra")


@pytest.mark.parametrize(
    "type, axis, kernel",
    [
        ("3x30000001xbf16", 1, "tiles"),
        ("1x33554432xi64", 1, "tiles"),
        ("1000000x33xf32", 1, "staged"),
        ("10000000x3xbf16", 0, "boxes"),
        ("40000x1001xbf16", 0, "boxes"),
        ("32768x160xf32", 0, "columns"),
        ("32x1048576xbf16", 0, "walk"),
    ],
)
def test_a_scan_is_clean(type, axis, kernel):
    assert build(trace(lambda ops, x: ops.cumsum(x, axis=axis), type), "sm_90a") == [f"scan_cumsum_{kernel}"]


@pytest.mark.parametrize(
    "type, kernel", [("1x16777216xf32", "radix"), ("1x16777216xi64", "radix"), ("999x8192xf16", "block")]
)
def test_a_radix_sort_is_clean(type, kernel):
    (name,) = build(trace(lambda ops, x: ops.sort(x, axis=1), type), "sm_90a")
    assert name.endswith(kernel)


def test_the_bins_of_a_scatter_hold_64_bit_terms():
    def body(ops, x, at, updates):
        return ops.scatter_reduce(x, at, updates, kind="max", axis=0)

    text = trace(body, "4000000xf64", "8000000xi64", "8000000xf64")
    assert build(text, "sm_90a") == ["scatter_reduce_binned"]


def test_a_large_scatter_of_odd_rows_is_clean():
    def body(ops, x, at, updates):
        return ops.scatter_reduce(x, at, updates, kind="sum", axis=0)

    text = trace(body, "100000x75xf16", "1000000x1xi64", "1000000x75xf16")
    assert build(text, "sm_90a") == ["scatter_reduce_row_bins", "scatter_reduce_block_sorted"]
