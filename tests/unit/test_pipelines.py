"""The syntax of pipelines, the fixed point that ends to-kernels, and the pipeline without fusion."""

import pytest
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.test import TestOp as AnyOp

import opfuse
from opfuse.passes.general.cleanup import Cse, Dce
from opfuse.passes.general.fixed_point import FixedPoint, passes_to_run
from opfuse.passes.general.one_kernel_each import is_fusing
from opfuse.passes.pipeline_parser import parse_invocations
from opfuse.passes.registry import ONE_KERNEL_EACH
from opfuse.support.errors import Source
from tests.programs import ROOT


def parsed(text):
    return parse_invocations(Source("<pipeline>", text))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (" ", []),
        ("builtin.module()", []),
        ("cse , dce,", ["cse", "dce"]),
        ("builtin.module (func.func(cse,), any(dce{}))\n,inline", ["cse", "dce", "inline"]),
    ],
)
def test_entries(text, names):
    assert [invocation.name for invocation in parsed(text)] == names


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a-b", {"a_b": (True,)}),
        ('a=1,2.5,false,x,"1"', {"a": (1, 2.5, False, "x", "1")}),
        ('a = "x, }" b=../c.rules', {"a": ("x, }",), "b": ("../c.rules",)}),
        ("a=1,b=2", {"a": (1,), "b": (2,)}),
        ("a=1, b", {"a": (1,), "b": (True,)}),
        (",a=1 ,b,", {"a": (1,), "b": (True,)}),
    ],
)
def test_options(text, options):
    (invocation,) = parsed(f"cse{{{text}}}")
    assert repr(invocation.options) == repr(options)  # == would take 1 for True


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ("cse,,dce", "1:5", "expected the name of a pass"),
        ("any(", "1:5", "expected the name of a pass"),
        ("cse,)", "1:5", "expected the name of a pass"),
        ("cse dce", "1:5", "expected a comma, or options in balanced braces"),
        ("cse)", "1:4", "expected a comma, or options in balanced braces"),
        ('cse{a="}', "1:4", "expected a comma, or options in balanced braces"),
        ("any(cse, ", "1:10", "expected ')'"),
        ("cse{a=}", "1:6", "expected an option, as name=value"),
        ("cse{a=1,=2}", "1:8", "expected an option, as name=value"),
        ("cse,\n dcee", "2:2", "unknown pass 'dcee'; did you mean 'dce'?"),
        ("gpu.module(cse)", "1:1", "unknown pass 'gpu'"),
        ("cse,fuse-gemm{skips=a}", "1:5", "'fuse-gemm' has no option 'skips'; did you mean 'skip'?"),
        ("to-kernels{target=sm_80}", "1:1", "'to-kernels' has no option 'target'"),
        ("cse,route-scan{skip=a}", "1:5", "route-scan has no rule 'a'"),
    ],
)
def test_errors(text, place, message):
    with pytest.raises(opfuse.OpfuseError) as raised:
        opfuse.Pipeline(text)
    assert str(raised.value).splitlines()[0] == f"<pipeline>:{place}: error: {message}"


def test_a_fixed_point_ends_with_the_first_cleanup_that_changes_nothing():
    module, names = ModuleOp([AnyOp(), AnyOp()]), []
    for each in passes_to_run([FixedPoint(cleanup=[Dce()], fusing=[Cse()])], module):
        names.append(each.name)
        if each.name == "dce" and module.body.block.first_op is not None:
            module.body.block.erase_op(module.body.block.first_op)
    assert names == ["dce", "cse", "dce", "cse", "dce"]


def test_the_fusing_rules():
    """A rule that is wrongly counted as fusing leaves an op without a kernel, so check each new one here."""
    assert {rule.name for each in ONE_KERNEL_EACH.passes for rule in each.rules() if is_fusing(rule)} == {
        *("mask_is_causal", "split_mask", "group_repeated_heads", "spelled_out_attention"),
        *("absorb_mask_or_bias", "select_is_mask", "tabulate_by_distance", "gather_once_for_the_batch"),
        *("sink_in_denominator", "normalise_before_product", "drop_undone_transpose"),
        *("pair_products", "grow_epilogue", "grow_shared_epilogue", "hoist_over_reshape", "unflatten_product"),
        *("rope_in_epilogue", "rotate_half_in_epilogue", "append_in_epilogue"),
        *("grow_plugin_epilogue", "inline_epilogue_input"),
        *("grow_region", "merge_kernels", "merge_into_rows", "merge_into_gather", "map_after_reshape"),
        *("merge_reductions", "merge_sibling_reductions", "follow_reduction", "read_rows_in_place"),
        *("map_after_split", "reduce_before_reshape", "gather_from_rows", "map_in_view", "repeat_broadcast_map"),
        *("hoist_to_stencil", "map_before_reshape", "map_in_prologue", "map_in_search"),
        *("slice_weight", "cut_returned_heads", "grow_transposed_heads", "cast_in_epilogue", "repeat_map_in_epilogue"),
        *("gather_in_product", "read_by_group", "unroll_gathered_rows", "unroll_between_kernels"),
        *("reduction_in_view", "map_in_broadcast", "pick_from_rows", "slice_from_folds", "reduce_from_folds"),
        *("unroll_rows_of_one", "unroll_for_reader", "unroll_stencil", "unroll_short_stencil"),
        *("short_sort_to_scan", "scan_in_transpose", "scan_rows_of_one", "gather_repeat", "repeat_gathered_map"),
    }


def test_one_kernel_each_fuses_nothing():
    module = opfuse.load(ROOT / "examples" / "residual.mlir")
    opfuse.Pipeline([ONE_KERNEL_EACH]).run(module)
    (function,) = module.ops
    assert [op.name for op in function.body.ops] == ["kernel.gemm", *["kernel.map"] * 3, "func.return"]
