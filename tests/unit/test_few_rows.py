"""Which products get the few-row GEMM, which norms it absorbs, and what it may load early."""

import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.backends.cuda.kernels.gemm.few_rows import launch
from opfuse.program import entry_function
from tests.programs import trace
from tests.unit.test_kernels_build import build, pytestmark  # noqa: F401
from tests.unit.test_plans import contiguous, launched, planner

X, SCALE, WEIGHT = "?x1024xbf16", "1024xbf16", "1024x1024xbf16"


def linear(ops, x, w):
    return ops.matmul(x, ops.transpose(w, perm=[1, 0]))


def normed(ops, x, scale, w):
    return ops.add(linear(ops, ops.rms_norm(x, scale, eps=1e-5), w), x)


def names(variants):
    return [variant.name.split("_")[0] + "_few_rows" * variant.name.endswith("few_rows") for variant in variants]


@pytest.mark.parametrize("rows, expected", [(1, ["gemm_few_rows"]), (5, ["gemm_few_rows"]), (17, ["reduce", "gemm"])])
def test_the_row_count_of_the_call_decides_whether_a_norm_is_absorbed(rows, expected):
    assert names(launched(planner(normed, X, SCALE, WEIGHT), (rows, 1024), (1024,), (1024, 1024))) == expected


def test_a_reduction_across_the_rows_is_not_absorbed():
    product = planner(lambda ops, x, w: linear(ops, ops.softmax(x, axis=0), w), X, WEIGHT)
    assert names(launched(product, (4, 1024), (1024, 1024))) == ["reduce", "gemm_few_rows"]


def test_a_norm_whose_input_the_product_overwrites_is_not_absorbed():
    module = opfuse.parse(trace(normed, X, SCALE, WEIGHT, donate=[0]))
    opfuse.Pipeline("to-cuda").run(module)
    layouts = [contiguous(shape) for shape in ((1, 1024), (1024,), (1024, 1024))]
    plan = Planner(entry_function(module), CUDA_KERNELS, {0: 0}).plan(layouts, DeviceInfo())
    assert names(each.variant for each in plan.launches) == ["reduce", "gemm_few_rows"]


def test_only_weights_that_no_running_kernel_can_write_are_loaded_early(monkeypatch):
    def body(ops, x, scale, w):
        return linear(ops, linear(ops, normed(ops, x, scale, w), w), ops.cumsum(w, axis=0))

    made, params = [], launch.FewRowParams
    monkeypatch.setattr(launch, "FewRowParams", lambda **fields: made.append(fields) or params(**fields))
    launched(planner(body, X, SCALE, WEIGHT), (1, 1024), (1024,), (1024, 1024))
    early = [(fields["loads_early"], fields["lets_next_start"]) for fields in made]
    assert early == [(False, False), (True, True), (False, True)]


@pytest.mark.parametrize("rows, target", [(1, "sm_80"), (16, "sm_90a")])
def test_it_builds_with_no_spill(rows, target):
    assert build(trace(normed, f"{rows}x1024xbf16", SCALE, WEIGHT), target) == ["gemm_add_few_rows"]
