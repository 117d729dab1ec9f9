"""The direct, tiled and emulated GEMMs build with no spill, and fit the cards that they are planned for."""

import pytest

from opfuse.backends.base.device_info import DeviceInfo
from tests.gpu.test_gemm import layer
from tests.programs import trace
from tests.unit.test_kernels_build import build, pytestmark  # noqa: F401
from tests.unit.test_plans import contiguous, planner


@pytest.mark.parametrize(
    "element, m, n, k, machine, name",
    [
        ("f32", 4096, 4096, 4096, {}, "emulated_128x128"),
        ("f32", 1, 4096, 4096, {}, "direct_1x4"),
        ("f32", 4096, 4096, 4096, {"target": "sm_80"}, "tiled_64x64"),
        ("f32", 4096, 4096, 4096, {"target": "sm_80", "has_fast_f64": False}, "tiled_64x64"),
        ("f64", 4095, 4095, 4095, {}, "tiled_64x64"),
    ],
)
def test_a_layer_is_clean(element, m, n, k, machine, name):
    text = trace(layer, *(f"{shape}x{element}" for shape in (f"{m}x{k}", f"{k}x{n}", n, f"{m}x{n}")))
    assert build(text, **{"target": "sm_90a", **machine})[-1].endswith(name)


@pytest.mark.parametrize("element", ["f32", "f64", "i64"])
def test_a_card_with_little_shared_memory_gets_kernels_that_fit(element):
    product = planner(lambda ops, a, b: ops.matmul(a, b), f"?x?x{element}", f"?x?x{element}")
    card = DeviceInfo("sm_80", 82, shared_bytes=99 << 10, has_fast_f64=False)
    for m in (5, 16, 40, 300, 5000):
        for launch in product.plan([contiguous((m, 4096)), contiguous((4096, 1024))], card).launches:
            assert launch.variant.shared_bytes <= card.shared_bytes
            assert element == "f64" or "F64Warp" not in launch.variant.instance
