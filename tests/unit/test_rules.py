import os
from dataclasses import dataclass

import numpy as np
import pytest
from xdsl.passes import ModulePass

import opfuse
from opfuse import extend
from opfuse.debug.check_rules import check_rule
from opfuse.dialects.opf import TABLE_OPS
from opfuse.passes.registry import built_in_rules
from opfuse.pipeline import load_rules
from opfuse.rules import matcher
from opfuse.rules.vocabulary import USERS_PREDICATES
from tests.programs import trace

# check_rule finds no instance of these rules, which are named by a part of their file's name or of their own.
CHECKED_ELSEWHERE = (
    "fuse_plugins",  # they need a plug-in's op, and test_plugin_ops.py checks them
    # These look further than their patterns, or need sizes that are never drawn. lit checks them with --check-each.
    *("quantised", "cast_in_epilogue", "route_experts", "read_by_group", "raise_reduce_window", "select_slice_update"),
    *("norm_in_epilogue", "head_sum_in", "rotate_half_in", "grow_transposed_heads", "cut_returned_heads"),
    *("repeat_map_in_epilogue", "drop_empty_part", "map_before_reshape", "unroll_gathered", "tabulate_positions"),
    *("short_dots_to_sum", "reduce_from_folds", "unroll_short_stencil", "unroll_between_kernels"),
)
CHECKED_RULES = [x for x in built_in_rules() if not any(word in x.place.file + x.name for word in CHECKED_ELSEWHERE)]


def rule(match, emit="x", where=""):
    return f"rule mine {{\n  match {match}\n  {where and 'where ' + where}\n  emit {emit}\n}}"


@pytest.mark.parametrize("each", CHECKED_RULES, ids=lambda each: each.name)
def test_every_built_in_rule_holds(each):
    usual = 30 if os.environ.get("OPFUSE_TEST_EXAMPLES") else 10  # opfuse-opt --check-rules tries 150
    wanted = 8 if "attention_regions" in each.place.file else usual
    verdict = check_rule(each, instances=wanted)
    assert verdict.counterexample is None and verdict.instances == wanted


@pytest.mark.parametrize(
    "text, message, at",
    [
        (rule("out = rellu(x)"), "unknown op 'rellu'; did you mean 'relu'?", "rellu"),
        (rule("out = add(x, y)", where="x != y\n (rank(x) == 1)"), "join the two with 'and'", "y"),
        (rule("out = add(x)"), "'add' takes 2 operands (a, b), got 1", "add"),
        (rule("out = neg(value)", "valeu"), "'valeu' is not bound by the match; did you mean 'value'?", "valeu"),
        (
            rule("out = neg(x)", where="single_us(x)"),
            "unknown predicate 'single_us'; did you mean 'single_use'?",
            "single_us",
        ),
        (rule("out = neg(x)", where="same_shape(x)"), "'same_shape' takes (result, operand)", "same_shape"),
        (rule("out = neg(x)", "sigmod(x)"), "unknown op or builder 'sigmod'; did you mean 'sigmoid'?", "sigmod"),
        (rule("out = softmax(x)"), "'softmax' needs the attribute 'axis'", "softmax"),
        (rule("out = softmax(x) {axes = 0}"), "no attribute 'axes'; did you mean 'axis'?", "0"),
        (rule('out = softmax(x) {axis = "last"}'), "expected 'axis' to be an integer", '"last"'),
        (rule("out = softmax(x, axis = 0)"), "attributes go in braces", "0"),
        (rule("y = exp(x) out = neg(x)"), "'y' is not used by any later line", "y = exp"),
        (rule("out = neg(x) out = abs(out)"), "'out' is already bound", "out = abs"),
        (rule("out = x"), "expected an op", "x"),
        (rule("out = neg(x + 1)"), "compute in 'where'", "+"),
        (rule("out = neg(x)", "abs(out)"), "'out' is what the rule replaces", "out)"),
        (rule("out = neg(x)", "abs(x) | x"), "belong in the match", "abs"),
        (rule("out = softmax(a) {axis = a}", "a"), "'a' is already a value, so it cannot be an attribute", "a}"),
        (rule("_ = neg(x)"), "'_' binds nothing", "_ ="),
        (rule("out = add(x, constant(c))"), "'constant' takes nothing", "constant"),
        (rule("out = neg(x)", "cast(x, like = abs(x))"), "'abs' is not a predicate", "abs"),
        (rule("out = neg(x"), "or ')' or", "emit"),
        (rule("out = neg($)"), "unexpected character '$'", "$"),
        (rule("out = neg(x)") * 2, "already a rule named 'mine'", "mine"),
        ("pattern twice(x) = add(x, y)", "'y' is not a parameter", "y)"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_reported_at_load_with_a_caret(text, message, at):
    with pytest.raises(opfuse.OpfuseError) as caught:
        opfuse.Pipeline(rules=text)
    heading, line, caret = str(caught.value).splitlines()
    assert message in heading and line[len(caret) - 1 :].startswith(at)


def rewritten(rules, body, *types, **options):
    module = opfuse.parse(trace(body, *types))
    opfuse.Pipeline("", rules=rules, **options).run(module)
    return str(module)


@pytest.mark.parametrize(
    "rules, message",
    [
        (
            "rule there { match o = abs(x) emit relu(x) } rule back { match o = relu(x) emit abs(x) }",
            "'there' and 'back' loop",
        ),
        ("rule grow { match o = abs(x) emit add(abs(x), abs(x)) }", "the rule 'grow' loops"),
    ],
)
def test_rules_that_loop_are_named(rules, message):
    with pytest.raises(opfuse.OpfuseError, match=message):
        rewritten(rules, lambda ops, x: ops.abs(x), "4xf32")


@pytest.mark.parametrize(
    "emit, where, message",
    [
        ("cumsum(x) {axis = x}", "", "expected 'axis' to be a number"),
        ("transpose(x) {perm = [none]}", "", "expected 'perm' to be a number"),
        ("abs(x) {x...}", "", "expected 'x...' to stand for attributes"),
        ("add(x...)", "", "expected 'x...' to stand for operands"),
        ("x", "is_float(x...)", "expected 'x...' to stand for operands"),
        ("out or x", "", "'out' is what the rule replaces"),
        ("y = value(none, out) abs(y)", "", "'out' is what the rule replaces"),
        ("[]", "", "expected the rule to emit a value"),
        ("x", "[1] * 999999999999999999", "takes numbers"),
    ],
)
def test_a_mistake_that_needs_a_match_has_a_place(emit, where, message):
    with pytest.raises(opfuse.OpfuseError, match=f"<rules>:[34]:.*{message}"):
        rewritten(rule("out = neg(x)", emit, where), lambda ops, x: ops.neg(x), "4xf32")


@pytest.mark.parametrize(
    "type, number, fires", [("i8", -128, True), ("i8", 128, False), ("i1", 1, True), ("i1", 5, False)]
)
def test_a_number_is_emitted_only_where_its_element_holds_it(type, number, fires):
    text = rewritten(rule("out = opf.not(x)", str(number)), lambda ops, x: ops.not_(x), f"4x{type}")
    assert ("opf.not" not in text) == fires


def test_a_long_chain_is_not_taken_for_a_loop():
    def body(ops, x):
        for _ in range(500):
            x = ops.abs(x)
        return x

    assert rewritten(rule("out = abs(abs(x))", "abs(x)"), body, "4xf32").count("opf.abs") == 1


def sum_of_products(terms):
    """Returns a pattern, and a function that builds what it matches."""

    def body(ops, x, y):
        for _ in range(terms):
            x = ops.add(x, ops.mul(y, ops.neg(y)))
        return x

    return "out = " + "add(" * terms + "x" + "".join(f", mul(a{n}, b{n}))" for n in range(terms)), body


@pytest.mark.parametrize("where, fires", [("rank(x) == 7", False), ('is_op(a0, "neg") and is_op(a25, "neg")', True)])
def test_orders_that_no_condition_tells_apart_are_tried_once(monkeypatch, where, fires):
    monkeypatch.setattr(matcher, "MAX_MATCH_STEPS", 10_000)
    match, body = sum_of_products(26)
    assert ("opf.add" not in rewritten(rule(match, where=where), body, "4xf32", "4xf32")) == fires


def test_a_search_that_takes_too_long_names_its_rule(monkeypatch):
    monkeypatch.setattr(matcher, "MAX_MATCH_STEPS", 10_000)
    match, body = sum_of_products(26)
    where = f"is_integer({', '.join(f'a{n}' for n in range(26))})"
    with pytest.raises(opfuse.OpfuseError, match="<rules>:1:6: error: the rule 'mine' is too costly to match at <str"):
        rewritten(rule(match, where=where), body, "4xf32", "4xf32")
    with pytest.raises(opfuse.OpfuseError, match="the rule 'mine' expands to more than 10,000 terms"):
        load_rules(rule("out = abs(" + "neg(" * 40 + "x" + ")?" * 40 + ")"))


SIZES = """!t = tensor<?x?x4xf32>
func.func @main(%x: !t {opf.dims = ["n", "", ""]}, %y: !t {opf.dims = ["m", "n", ""]}) -> !t {
  %z = opf.transpose %y {perm = [1, 0, 2]} : (!t) -> !t
  %0 = opf.sub %x, %z : (!t, !t) -> !t
  return %0 : !t
}"""


@pytest.mark.parametrize(
    "where, holds",
    [
        ("dim(x, 0) == dim(x, 1)", None),
        ("dim(x, 0) != dim(x, 1)", None),
        ("dim(x, 0) + 1 == dim(x, 1) * 2", None),
        ("dim(x, 0) / 2 == dim(x, 1) / 2", None),
        ("dim(x, 0) != 1", None),
        ("dim(x, 0) > 4", None),
        ("dim(x, 0) == dim(x, 9)", None),
        ("[dim(x, 0), 4] == [dim(x, 1), 4]", None),
        ("equals(x, dim(x, 0))", None),
        ("value(x) == value(y)", None),
        ("value(x) != 0", True),
        ("value(x) == none", True),
        ("dim(x, 0) == none", True),
        ("dim(x, 0) * 2 != none", False),
        ("[dim(x, 0), dim(x, 2)] == [none, 4]", True),
        ("[dim(x, 0), 3] == [dim(x, 1), 4]", False),
        ("dim(x, 2) == none", False),
        ("dim(x, 9) == none", True),
        ("matched(dim(x, 0))", False),
        ("dim(x, 0) == dim(x, -3)", True),
        ("dim(x, 0) + 1 > dim(x, 0)", True),
        ("dim(z, 1) == dim(y, 0)", True),
        ("dim(out, 1) == dim(x, 1)", True),
        ("dim(x, 0) != dim(z, 0)", False),
    ],
)
def test_a_condition_on_an_unknown_size_holds_only_if_it_must(where, holds):
    def fires(where):
        module = opfuse.parse(SIZES)
        opfuse.Pipeline("", rules=rule("z = transpose(y, ...) out = sub(x, z)", where=where)).run(module)
        return "opf.sub" not in str(module)

    assert (fires(where), fires(f"not {where}")) == (holds is True, holds is False)
    assert fires(f"{where} or true") and fires(f"{where} or false") == fires(f"{where} and true") == (holds is True)


def test_a_rule_does_not_fire_where_it_would_change_the_type():
    remarks = []
    text = rewritten(
        rule("out = max(x, y)"), lambda ops, x, y: ops.add(ops.max(x, y), y), "f32", "4xf32", remarks=remarks.append
    )
    assert "opf.add %arg1, %arg1" in text  # max is commutative, and only y has the result's type
    text = rewritten(rule("out = sub(x, y)"), lambda ops, x, y: ops.sub(x, y), "f32", "4xf32", remarks=remarks.append)
    assert "opf.sub" in text and "the replacement has type tensor<f32>, but the result has tensor<4xf32>" in remarks[-1]


def test_a_number_can_be_emitted_for_any_shape():
    text = rewritten(rule("out = xor(x, x)", "0"), lambda ops, x: ops.xor(x, x), "?x3xi32", check_each=True)
    assert "opf.broadcast" in text and "opf.xor" not in text


def test_a_users_predicate_decides_and_its_failure_has_a_place():
    @opfuse.extend.predicate
    def is_wider_than(x, least):
        return x.type.get_shape()[-1] > least

    rules = rule("out = neg(x)", where="is_wider_than(x, 4)")
    assert ["opf.neg" in rewritten(rules, lambda ops, x: ops.neg(x), type) for type in ("4xf32", "5xf32")] == [
        True,
        False,
    ]
    with pytest.raises(opfuse.OpfuseError, match="<rules>:3:9: error: 'is_wider_than' raised IndexError"):
        rewritten(rules, lambda ops, x: ops.neg(x), "f32")


@pytest.mark.parametrize(
    "wrong",
    [
        rule("out = mul(x, 0)", "0"),  # loses a NaN
        rule("out = gelu(x)", 'gelu(x) {approximate = "tanh"}'),  # close enough for 16 bits only
        rule("out = cast(cast(x))"),  # drops a rounding
        rule("out = transpose(x) {perm = _}"),  # right in type on a square
        rule("out = softmax(add(x, c)) {axis = a}", "softmax(x) {axis = a}"),  # right for a scalar
    ],
)
def test_the_checker_catches_subtle_mistakes(wrong):
    (loaded,) = load_rules(wrong)
    assert "func.func @main" in check_rule(loaded).counterexample


def test_a_rule_that_never_fires_is_not_called_right():
    (loaded,) = load_rules(rule("out = neg(x)", where="rank(x) == 9"))
    assert check_rule(loaded).instances == 0


def test_a_predicate_hides_a_built_in_one_in_users_rules_alone():
    asked = []

    @extend.predicate
    def is_cheap(x):
        asked.append(x.owner.name)
        return False

    module = opfuse.parse(trace(lambda ops, x, at: ops.take(ops.abs(x), at, axis=0), "4xf32", "2xi32"))
    try:
        opfuse.Pipeline(rules="rule mine { match out = abs(x) where is_cheap(out) emit x }").run(module)
    finally:
        del USERS_PREDICATES["is_cheap"]
    assert set(asked) == {"opf.abs"} and str(module).count("kernel.map") == 1


def add_op(**changes):
    extend.add_elementwise(**{"name": "test.op", "arity": 1, "numpy": abs, "cuda": "{0}"} | changes)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: add_op(name=3),
        lambda: add_op(name="folded"),  # a builder's
        lambda: add_op(name="view"),
        lambda: add_op(arity=1.0),
        lambda: add_op(numpy="abs"),
        lambda: add_op(cuda=None),
        lambda: add_op(cuda="{0.x}"),
        lambda: add_op(elements=["float"]),
        lambda: extend.predicate(lambda x: True),
        lambda: extend.add_pass(type("NoApply", (ModulePass,), {"name": "no-apply"})),
        lambda: extend.add_pass(type("NoName", (ModulePass,), {"apply": print})),
        lambda: opfuse.Pipeline(type("NoName", (ModulePass,), {"apply": print})()),
        lambda: opfuse.Pipeline(remarks=True),
    ],
)
def test_the_wrong_kind_of_extension_is_refused(misuse):
    with pytest.raises(opfuse.OpfuseError):
        misuse()


@pytest.mark.parametrize(
    "numpy, message",
    [
        (lambda x: 1 // 0, "raised ZeroDivisionError"),
        (np.sum, r"to give real numbers of shape \[3\]"),
        (lambda x: np.negative(x, out=x), None),
    ],
)
def test_a_users_op_is_held_to_its_shape_and_cannot_write_an_argument(numpy, message):
    add_op(numpy=numpy)
    try:
        program = opfuse.compile(trace(lambda ops, x: getattr(ops, "test.op")(x), "3xf64"), target="cpu")
        if message is None:
            assert program(x := np.ones(3)).tolist() == [-1] * 3 and x.tolist() == [1] * 3
        else:
            with pytest.raises(opfuse.OpfuseError, match=f"<string>:3:5: error: .*{message}"):
                program(np.ones(3))
    finally:
        del TABLE_OPS["test.op"]


def test_an_exception_in_a_users_pass_has_its_line():
    @dataclass(frozen=True)
    class Faulty(ModulePass):
        name = "faulty"

        def apply(self, ctx, op):
            return {}["key"]

    with pytest.raises(opfuse.OpfuseError, match=r"test_rules.py:\d+:1: error: the pass 'faulty' raised KeyError"):
        opfuse.Pipeline(Faulty()).run(opfuse.parse(""))
