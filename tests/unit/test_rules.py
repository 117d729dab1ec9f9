import pytest

import opfuse
from opfuse.passes.registry import built_in_rules
from opfuse.pipeline import load_rules
from opfuse.toolkit.check_rules import check_rule
from tests.programs import trace


def rule(match, emit="x", where=""):
    return f"rule mine {{\n  match {match}\n  {where and 'where ' + where}\n  emit {emit}\n}}"


@pytest.mark.parametrize("each", built_in_rules(), ids=lambda each: each.name)
def test_every_built_in_rule_holds(each):
    verdict = check_rule(each, instances=30)  # opfuse-opt --check-rules tries five times as many
    assert verdict.counterexample is None and verdict.instances == 30


@pytest.mark.parametrize(
    "text, message, at",
    [
        (rule("out = rellu(x)"), "unknown op 'rellu'; did you mean 'relu'?", "rellu"),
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


def test_a_long_chain_is_not_taken_for_a_loop():
    def body(ops, x):
        for _ in range(500):
            x = ops.abs(x)
        return x

    assert rewritten(rule("out = abs(abs(x))", "abs(x)"), body, "4xf32").count("opf.abs") == 1


def test_a_rule_does_not_fire_where_it_would_change_the_type():
    remarks = []
    text = rewritten(
        rule("out = max(x, y)"), lambda ops, x, y: ops.add(ops.max(x, y), y), "f32", "4xf32", remarks=remarks.append
    )
    assert "opf.add %arg1, %arg1" in text  # max is commutative, and only y has the result's type
    text = rewritten(rule("out = sub(x, y)"), lambda ops, x, y: ops.sub(x, y), "f32", "4xf32", remarks=remarks.append)
    assert "opf.sub" in text and "it would give tensor<f32> in place of tensor<4xf32>" in remarks[-1]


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
