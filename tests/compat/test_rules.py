"""Users' .rules files: the language, the predicates, and kernel ops in patterns."""

import re

import pytest

import opfuse

from .support import HERE, assert_same, op_names, results_for_random_inputs, stored

RULES = HERE / "rules"


def check_rewrites(name, passes):
    """Applies NAME.rules to NAME.mlir, and checks each function against its `ops:` comment and its earlier results."""
    path = RULES / f"{name}.mlir"
    before, after = opfuse.load(path), opfuse.load(path)
    opfuse.Pipeline(passes, rules=path.with_suffix(".rules")).run(after)
    expected = {each: ops.split() for ops, each in re.findall(r"// ops:(.*)\nfunc.func @(\w+)", path.read_text())}
    assert len(expected) == len(after.body.block.ops)
    assert {each: op_names(after, each) for each in expected} == expected
    for each in expected:
        assert_same(results_for_random_inputs(after, each), results_for_random_inputs(before, each))


def test_every_form_of_the_language():
    check_rewrites("language", "apply-rules,dce")


def test_matching_kernels_with_regions():
    check_rewrites("match_kernels", "route-scan,fuse-gemm,fuse-elementwise,apply-rules,dce")


KERNELS = {"attention": {"attention"}, "serving": {"attention"}, "scans": {"sort", "sample"}}
ROUTED = {"attention", "varlen_attention", "paged_attention", "sort", "topk", "sample"}


@pytest.mark.parametrize("name", KERNELS)
def test_emitting_kernels(name):
    module, (arguments, expected) = opfuse.load(HERE / "programs" / f"{name}.mlir"), stored(name)
    opfuse.Pipeline("apply-rules", rules=RULES / "to_kernels.rules").run(module)
    assert set(op_names(module)) - {"cumsum", "cumprod"} == {f"kernel.{each}" for each in KERNELS[name]}
    assert_same(opfuse.compile(module, target="cpu")(*arguments), expected)
    opfuse.Pipeline("to-cuda").run(module)


@pytest.mark.parametrize("name", KERNELS)
def test_matching_kernels_without_regions(name):
    module, (arguments, expected) = opfuse.load(HERE / "programs" / f"{name}.mlir"), stored(name)
    before = [each for each in op_names(module) if each in ROUTED]
    opfuse.Pipeline("route-attention,route-scan").run(module)
    assert ROUTED.isdisjoint(op_names(module))
    opfuse.Pipeline("apply-rules", rules=RULES / "from_kernels.rules").run(module)
    assert [each for each in op_names(module) if each in ROUTED] == before
    assert_same(opfuse.compile(module, target="cpu", pipeline="")(*arguments), expected)


PROBE = """
rule probe {{
  match  shared = add(x, list) | sub(x, absent)
         scaled = mul(shared, two)
         out    = layer_norm(scaled, row, concat(cast(ids), _) {{axis = axis}}) {{eps = eps}}
  where  {condition}
  emit   x
}}
"""


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ("matched(list)", "matched(absent)"),
        ("single_use(scaled, row)", "single_use(scaled, shared)"),
        ('is_op(scaled, "mul")', 'is_op(scaled, "add")'),
        ("rank(x) == 2", "rank(row) == 2"),
        ("dim(x, 1) == 8 and dim(x, -1) == 8", "dim(x, 0) == 8"),
        ("dim(x, 0) == none", "dim(x, 1) == none"),
        ('element(ids) == "i32"', 'element(x) == "f16"'),
        ("is_float(x, row)", "is_float(x, ids)"),
        ("is_integer(ids)", "is_integer(ids, x)"),
        ("is_constant(two, list)", "is_constant(two, row)"),
        ("is_splat(two)", "is_splat(two, list)"),
        ("value(two) == 2", "value(two, 3) == 3"),
        ("value(absent, 3) == 3", "value(absent, 3) == 2"),
        ("equals(two, 2)", "equals(two, 2.001)"),
        ("same_type(row, list)", "same_type(x, row)"),
        ("same_element(x, row, two)", "same_element(x, row, ids)"),
        ("same_shape(out, x)", "same_shape(out, row)"),
        ("is_last_axis(row, axis) and is_last_axis(x, -1)", "is_last_axis(x, axis)"),
        ("true or false", "true and false"),
        ("not false", "not true"),
        ("absent == none and x != row", "x == row"),
        ("eps < 1 and eps <= 0.5 and eps > -1 and eps >= 5e-1", "eps < 0.5 or eps > 0.5"),
        ("1 + 2 * 3 - 4 / 8 == 6.5", "1 + 2 * 3 == 9"),
        ("[axis, rank(x)] == [0, 2]", "[axis] == []"),
    ],
)
def test_conditions(true, false):
    for condition, fires in ((true, True), (false, False)):
        module = opfuse.load(RULES / "predicates.mlir")
        opfuse.Pipeline("apply-rules", rules=PROBE.format(condition=condition)).run(module)
        assert ("layer_norm" not in op_names(module)) == fires, condition


def test_remarks_quote_the_description_and_the_reason():
    remarks = []
    module = opfuse.load(RULES / "language.mlir")
    opfuse.Pipeline("apply-rules", rules=RULES / "language.rules", remarks=remarks.append).run(module)
    for text in ("was made an abs [root_of_square]", "was not made an abs: the square is needed anyway"):
        assert any(text in line for line in remarks)


@pytest.mark.parametrize(
    "rule",
    [
        "rule unknown_op { match out = rellu(x) emit x }",
        "rule unknown_predicate { match out = relu(x) where is_nice(x) emit x }",
        "rule loops { match out = relu(x) emit relu(x) }",
    ],
)
def test_a_bad_rule_is_an_opfuse_error(rule):
    with pytest.raises(opfuse.OpfuseError):
        opfuse.Pipeline(rules=rule).run(opfuse.load(RULES / "scaled.mlir"))
