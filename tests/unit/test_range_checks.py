"""--check-rules and --check-each find rewrites that lose NaN, infinity, range or the sign of zero, and only those."""

import numpy as np
import pytest

import opfuse
from opfuse.debug.check_rules import check_rule
from opfuse.pipeline import load_rules
from tests.programs import trace


def rule(match, emit, where="is_float(out)"):
    return f"rule mine {{\n  match {match}\n  where {where}\n  emit {emit}\n}}"


def attention_rule(scores, where, q="q", mask=""):
    """Returns a rule that raises softmax(scores) @ v, with heads before tokens, to opf.attention."""
    swap = "{perm = [0, 2, 1, 3]}"
    operands = f"transpose({q}) {swap}, transpose(keys) {{perm = [0, 3, 1, 2]}}, transpose(v) {swap}{mask}"
    return rule(
        f"product = matmul(q, keys)  weights = softmax({scores}) {{axis = -1}}  out = matmul(weights, v)",
        f"transpose(attention({operands}) {{scale = 1.0}}) {swap}",
        f"{where} and rank(q) == 4 and same_shape(weights, product) and same_element(q, out)\n"
        "dim(q, 0) == dim(v, 0) and dim(q, 1) == dim(v, 1) and dim(q, 0) == dim(keys, 0) and dim(q, 1) == dim(keys, 1)",
    )


def attend(scores):
    return lambda ops, q, keys, v, extra: ops.matmul(ops.softmax(scores(ops, ops.matmul(q, keys), extra), axis=-1), v)


def filled(number, of):
    return attend(lambda ops, product, hidden: ops.select(hidden, ops.constant(number, of), product))


def heads(of, extra):
    return [f"1x2x3x4x{of}", f"1x2x4x5x{of}", f"1x2x5x4x{of}", extra]


FILL = "select(hidden, fill, product)"

# Each has a rule, a program on which it fires, and the types of the program's arguments.
WRONG = {
    "a fill is added": (
        attention_rule(FILL, "is_splat(fill) and value(fill) <= -1e30", mask=", select(hidden, fill, 0)"),
        filled(-3e38, "f32"),
        heads("f32", "3x5xi1"),
    ),
    "the scale moves onto q": (
        attention_rule("mul(product, scale)", "rank(scale) == 0 and not is_constant(scale)", q="mul(q, scale)"),
        attend(lambda ops, product, scale: ops.mul(product, scale)),
        heads("f16", "f16"),
    ),
    "adding 0 is dropped": (
        rule("out = add(x, 0)", "x"),
        lambda ops, x: ops.add(x, ops.constant(0, "f32")),
        ["4xf32"],
    ),
    "a step overflows": (
        rule("out = relu(x)", "div(mul(max(x, 0), 60000), 60000)"),
        lambda ops, x: ops.relu(x),
        ["4xf16"],
    ),
    "a step underflows": (
        rule("out = abs(x)", "mul(div(div(abs(x), 8192), 8192), 67108864)"),
        lambda ops, x: ops.abs(x),
        ["4xf32"],
    ),
    "a square overflows": (rule("out = abs(x)", "sqrt(mul(x, x))"), lambda ops, x: ops.abs(x), ["4xf32"]),
    "infinity becomes NaN": (rule("out = add(x, x)", "sub(mul(x, 3), x)"), lambda ops, x: ops.add(x, x), ["4xf64"]),
    "NaN is lost": (rule("out = sub(x, x)", "0"), lambda ops, x: ops.sub(x, x), ["4xf32"]),
    "softmax loses its shift": (
        rule("out = softmax(x) {axis = a}", 'div(exp(x), reduce(exp(x)) {kind = "sum", axes = [a], keepdims})'),
        lambda ops, x: ops.softmax(x, axis=-1),
        ["3x4xf32"],
    ),
}
RIGHT = {
    "zeros for a query that sees no key": (
        attention_rule(FILL, "equals(fill, -inf)", mask=", opf.not(hidden)"),
        filled(-np.inf, "f32"),
        heads("f32", "3x1xi1"),
    ),
    "an overflow is avoided": (
        rule("out = div(mul(x, 1024), 1024)", "x"),
        lambda ops, x: ops.div(ops.mul(x, ops.constant(1024, "f16")), ops.constant(1024, "f16")),
        ["4xf16"],
    ),
    "a rounding is dropped": (
        rule("out = mul(mul(x, 3), 7)", "mul(x, 21)"),
        lambda ops, x: ops.mul(ops.mul(x, ops.constant(3, "bf16")), ops.constant(7, "bf16")),
        ["64xbf16"],
    ),
    "a cast saturates": (
        rule(
            "out = cast(x)", "cast(neg(neg(x)), like = out)", 'is_integer(out) and is_float(x) and not is_op(x, "neg")'
        ),
        lambda ops, x: ops.cast(x, to="i8"),
        ["4xf32"],
    ),
    "integers are divided by 0": (
        rule("out = rem(x, y)", "mul(sub(x, mul(div(x, y), y)), abs(div(y, y)))", "is_integer(out)"),
        lambda ops, x, y: ops.rem(x, y),
        ["64xi32", "64xi32"],
    ),
}


def check_each(rules, program, types):
    """Applies the rule and fuses the program under --check-each. Returns whether the rule fired."""
    remarks = []
    pipeline = opfuse.Pipeline("apply-rules,to-kernels", rules=rules, check_each=True, remarks=remarks.append)
    pipeline.run(opfuse.parse(trace(program, *types)))
    return any("was rewritten [mine]" in each for each in remarks)


@pytest.mark.parametrize("name", WRONG)
def test_check_each_names_a_rule_that_loses_range(name):
    with pytest.raises(opfuse.OpfuseError, match=r"the rule 'mine' .* changed a value: .* each op rounds to its type"):
        check_each(*WRONG[name])


@pytest.mark.parametrize("name", WRONG)
def test_check_rules_gives_a_counterexample_that_check_each_confirms(name):
    rules = WRONG[name][0]
    counterexample = check_rule(*load_rules(rules)).counterexample
    assert counterexample is not None
    with pytest.raises(opfuse.OpfuseError, match=r"the rule 'mine' .* changed a value"):
        opfuse.Pipeline("apply-rules", rules=rules, check_each=True).run(opfuse.parse(counterexample))


@pytest.mark.parametrize("name", RIGHT)
def test_a_documented_difference_raises_no_alarm(name):
    assert check_each(*RIGHT[name])
    verdict = check_rule(*load_rules(RIGHT[name][0]), instances=30)
    assert verdict.counterexample is None and verdict.instances == 30
