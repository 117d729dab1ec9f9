"""What the planner decides, which needs no GPU to see."""

import pytest

import opfuse
from opfuse.cuda.plan import Machine
from opfuse.cuda.planner import Planner
from opfuse.cuda.scratch import lay_out_scratch
from opfuse.cuda.views import Layout, contiguous_strides
from opfuse.program import entry_function
from tests.programs import trace


def planner(body, *types):
    module = opfuse.parse(trace(body, *types))
    opfuse.Pipeline("to-cuda").run(module)
    return Planner(entry_function(module))


def launched(planner, *layouts):
    layouts = [each if isinstance(each, Layout) else Layout(each, contiguous_strides(each)) for each in layouts]
    return [launch.variant for launch in planner.plan(layouts, Machine()).launches]


PRODUCT = (lambda ops, a, w: ops.matmul(a, ops.transpose(w, perm=[1, 0]))), "?x?xbf16", "?x?xbf16"


def test_many_layers_need_the_scratch_of_one():
    def layers(count):
        def body(ops, x, w, weight):
            for _ in range(count):
                x = ops.add(x, ops.matmul(ops.relu(ops.matmul(ops.rms_norm(x, weight, eps=1e-5), w)), w))
            return x

        return lay_out_scratch(planner(body, "?x512xbf16", "512x512xbf16", "512xbf16").main_plan(Machine()))[1]

    assert layers(32) == layers(3) == 3 * 4096 * 512 * 2


@pytest.mark.parametrize(
    "weights, copies",
    [
        (Layout((4096, 4096), (4096, 1)), 0),
        (Layout((4096, 4096), (1, 4096)), 0),
        (Layout((50257, 4096), (4096, 1)), 0),
        (Layout((4096, 4096), (4096, 1), misalignment=2), 1),
        (Layout((50257, 4096), (1, 50257)), 1),
    ],
)
def test_odd_weights_stay_on_tensor_cores_and_are_copied_only_if_need_be(weights, copies):
    *copied, product = launched(planner(*PRODUCT), (2048, 4096), weights)
    assert [each.name for each in copied] == ["copy"] * copies and product.instance.startswith("HopperGemm")


def test_a_small_menu_serves_every_number_of_rows():
    product = planner(*PRODUCT)
    assert len({variant for m in range(1, 4097, 3) for variant in launched(product, (m, 4096), (4096, 4096))}) <= 16


def test_a_small_result_of_a_long_contraction_is_split():
    assert [each.name.split("_")[1] for each in launched(planner(*PRODUCT), (64, 65536), (64, 65536))] == [
        "partial",
        "sum",
    ]
