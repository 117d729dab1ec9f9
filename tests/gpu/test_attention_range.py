"""Attention keeps NaN, infinity and range: fills, scales, huge scores, and keys that no query sees."""

import numpy as np
import pytest

import opfuse
from opfuse.dialects import kernel
from tests.gpu.test_attention import attend, qkv, starts
from tests.gpu.test_paged_attention import forest, paged
from tests.programs import ELEMENT, kernels_of, random, trace

LOWEST = {"f16": -65504.0, "bf16": -3.3895313892515355e38, "f32": float(np.finfo(np.float32).min)}


def column(values, element, features=8):
    """A [len(values), features] array with each value in the first column of its row."""
    array = np.zeros((len(values), features), ELEMENT[element].dtype)
    array[:, 0] = values
    return array


def spelled(modify):
    """The body of softmax(modify(q @ k.T)) @ v."""

    def body(ops, q, k, v, *extras):
        perm = list(range(len(k.type.get_shape())))
        scores = ops.matmul(q, ops.transpose(k, perm=[*perm[:-2], perm[-1], perm[-2]]))
        return ops.matmul(ops.softmax(modify(ops, scores, *extras), axis=-1), v)

    return body


def check_fused(run, body, *operands):
    """Runs the program, which must be a single attention kernel, and holds it to the unfused reference."""
    text = trace(body, *operands)
    assert kernels_of(text) == ["attention"]
    return run.check_text(text, *operands)


def attention_options(body, *operands):
    module = opfuse.parse(trace(body, *operands))
    opfuse.Pipeline("to-kernels").run(module)
    (op,) = (op for op in module.walk() if isinstance(op, kernel.AttentionOp))
    return op.options()


def lower_triangle(ops, queries, keys):
    rows, columns = (ops.iota(axis=axis, type=f"{queries}x{keys}xi32") for axis in (0, 1))
    return ops.compare(rows, columns, predicate="ge")


@pytest.mark.parametrize("keeps_if", [True, False])
@pytest.mark.parametrize(
    "element, fill", [*LOWEST.items(), ("f16", -1e4), ("bf16", -1e9), ("f32", -1e9), ("f32", -1e4)]
)
def test_a_fill_hides_a_nan_key_and_a_row_with_no_key_is_the_mean(run, element, fill, keeps_if):
    def modify(ops, scores, mask):
        constant = ops.constant(fill, element)
        return ops.select(mask, scores, constant) if keeps_if else ops.select(mask, constant, scores)

    q, k, v = column([1, 1], element), column([1, 1, np.nan], element), column([1, 3, 8], element)
    visible = np.array([[True, True, False], [False] * 3])
    assert check_fused(run, spelled(modify), q, k, v, visible == keeps_if)[:, 0].tolist() == [2, 4]


@pytest.mark.parametrize("element", ["f16", "f32"])
@pytest.mark.parametrize(
    "order",
    [
        "mul fill", "fill div", "fill constant", "constant cap fill", "fill constant cap",
        "constant bias fill", "constant fill bias", "constant causal fill", "constant bias fill causal",
    ],
)  # fmt: skip
def test_score_ops_keep_their_order(run, order, element):
    def modify(ops, scores, mask, bias, scale):
        fill, cap = ops.constant(-2000.0, element), ops.constant(4.0, element)
        steps = {
            "mul": lambda x: ops.mul(x, scale),
            "div": lambda x: ops.div(x, scale),
            "constant": lambda x: ops.mul(x, ops.constant(0.25, element)),
            "cap": lambda x: ops.mul(ops.tanh(ops.div(x, cap)), cap),
            "bias": lambda x: ops.add(x, bias),
            "fill": lambda x: ops.select(mask, x, fill),
            "causal": lambda x: ops.select(lower_triangle(ops, 70, 200), x, fill),
        }
        for name in order.split():
            scores = steps[name](scores)
        return scores

    q, k, v = (random(f"2x2x{tokens}x32x{element}", seed) for seed, tokens in enumerate((70, 200, 200)))
    mask = random("2x1x1x200xi1")
    mask[1] = False
    scale = np.array(4 if "div" in order else 0.25, q.dtype)
    check_fused(run, spelled(modify), q, k, v, mask, random(f"2x70x200x{element}", 3), scale)


@pytest.mark.parametrize("element, fill", [("f16", -1e4), ("bf16", -1e9), ("f32", -1e4)])
@pytest.mark.parametrize("queries, keys, features", [(150, 333, 64), (700, 600, 128), (3, 5, 20)])
def test_a_finite_causal_fill_outweighs_lower_scores(run, queries, keys, features, element, fill):
    def modify(ops, scores):
        scaled = ops.mul(scores, ops.constant(0.125, element))
        return ops.select(lower_triangle(ops, queries, keys), scaled, ops.constant(fill, element))

    q, k, v = (random(f"{n}x{features}x{element}", seed) for seed, n in enumerate((queries, keys, keys)))
    low = np.arange(0, min(queries, keys - 1), 3)  # these rows score twice the fill on every key
    q[:, 0], k[:, 0] = 0, 4 * (-fill) ** 0.5
    q[low, 0] = -k[0, 0]
    assert attention_options(spelled(modify), q, k, v)["causal"] == "top_left"
    out = check_fused(run, spelled(modify), q, k, v)
    assert np.allclose(out[0].astype(float), v[1:].astype(float).mean(0), atol=1e-2)


def test_a_finite_causal_bias_does_not_hide_a_much_larger_score(run):
    def modify(ops, scores):
        return ops.add(scores, ops.constant(np.array([[0, -1e4], [0, 0]], np.float32), "2x2xf32"))

    operands = column([1, 1], "f32"), column([0, 3e4], "f32"), column([1, 3], "f32")
    assert check_fused(run, spelled(modify), *operands)[:, 0].tolist() == [3, 3]


@pytest.mark.parametrize("scale_element", ["f16", "f32"])
def test_a_run_time_scale_is_not_rounded_into_q(run, scale_element):
    def modify(ops, scores, scale):
        if scale_element == "f16":
            return ops.mul(scores, scale)
        return ops.cast(ops.mul(ops.cast(scores, to="f32"), scale), to="f16")

    operands = column([1000], "f16"), column([0.001, 0.001], "f16"), column([1, 3], "f16")
    assert check_fused(run, spelled(modify), *operands, np.array(100, ELEMENT[scale_element].dtype))[0, 0] == 2


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", ["mul", "div"])
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_any_scale(run, element, name, is_constant):
    q, k, v = column([1], element), column([1, 2, 2], element), column([1, 3, 5], element)
    products = {0.0: 3, -1e30: 1, 1e30: 4, 1e-30: 3, np.inf: np.nan, np.nan: np.nan}
    quotients = {0.0: np.nan, -1e-30: 1, 1e30: 3, 1e-30: 4, np.inf: 3, np.nan: np.nan}
    for number, expected in (products if name == "mul" else quotients).items():

        def modify(ops, scores, scale, number=number):
            return getattr(ops, name)(scores, ops.constant(number, element) if is_constant else scale)

        out = check_fused(run, spelled(modify), q, k, v, np.array(number, q.dtype))
        np.testing.assert_allclose(float(out[0, 0]), expected, rtol=1e-6)


@pytest.mark.parametrize("element", ["bf16", "f32"])
@pytest.mark.parametrize("size, factor", [(2.0**80, 2.0**-80), (2.0**-80, 2.0**80)])
def test_a_factor_stays_on_q_and_k_where_their_product_would_leave_the_range(run, size, factor, element):
    def body(ops, q, k, v):
        constant = ops.constant(factor, element)
        return spelled(lambda ops, scores: scores)(ops, ops.mul(q, constant), ops.mul(k, constant), v)

    out = run.check(body, column([8 * size], element), column([size, 8 * size], element), column([1, 3], element))
    assert out[0, 0] == 3


@pytest.mark.parametrize("options", [{}, {"scale": 1.0}, {"scale": -0.3}], ids=str)
@pytest.mark.parametrize("element, features", [("bf16", 64), ("f16", 128), ("f32", 64)])
@pytest.mark.parametrize("queries, keys", [(1, 2), (200, 300), (1, 5000)], ids=["tiny", "prefill", "split"])
def test_huge_equal_scores(run, queries, keys, element, features, options):
    for size in (300, -6e4) if element == "f16" else (300, 1e5, -1e5, 1e18):
        q, k, v = qkv(f"1x{queries}", f"1x{keys}", 1, 1, features, element)
        q[:], k[:], v[:, ::2], v[:, 1::2] = abs(size), size, 1, 3
        out, lse = attend(run, "attention", q, k, v, **options)
        assert np.allclose(out.astype(float), 2, atol=2e-2) and np.isfinite(lse).all()


@pytest.mark.parametrize("features", [64, 128])
def test_large_scores_keep_their_differences_beside_ordinary_rows(run, features):
    q, k, v = qkv("1x130", "1x700", 1, 1, features, "f16")
    q[..., 0], k[..., 0] = 0, 2048
    q[0, ::3], k[0, :, 0, 1] = 0, np.arange(700) % 7 + np.arange(700) // 200
    q[0, ::3, 0, :2] = 2048, 4  # scores of 2^22 plus a few, which f32 holds exactly
    attend(run, "attention", q, k, v, scale=0.125)


def test_scores_near_the_largest_float(run):
    q, k, v = column([2.0**64], "bf16"), column([1.5 * 2.0**63] * 2 + [-(2.0**63)], "bf16"), column([1, 3, 9], "bf16")
    out, lse = attend(run, "attention", *(each[None, :, None] for each in (q, k, v)), scale=1.0)
    assert out[0, 0, 0, 0] == 2 and np.isfinite(lse).all()


@pytest.mark.parametrize("cap", [1e-4, 1e8])
def test_an_extreme_cap(run, cap):
    attend(run, "attention", *qkv("1x70", "1x200", 2, 1, 64, "f16"), softcap=cap)


def test_a_page_outside_the_window(run):
    q, k, v, *rest = paged([1], [32], 16)
    first, second = rest[1][0, :2]
    k[first], v[first], v[second] = np.nan, np.nan, 3
    out, _ = attend(run, "paged_attention", q, k, v, *rest, window=16)
    assert np.allclose(out.astype(float), 3, atol=2e-2)


@pytest.mark.parametrize("element", ["bf16", "f32"])
@pytest.mark.parametrize("causal", [None, "bottom_right", "tree"])
@pytest.mark.parametrize("queries, keys, window", [(1, 100, 7), (150, 700, 200), (2, 6000, 4001)])
def test_keys_before_the_window_may_hold_nan(run, queries, keys, window, causal, element):
    unseen = np.arange(keys - queries - window + 1)
    extras, options = ([forest([queries])], {}) if causal == "tree" else ([], {"causal": causal})
    q, k, v = qkv(queries, keys, 2, 1, 64, element)
    k[unseen] = v[unseen] = np.nan
    calls = [("varlen_attention", q, k, v, starts([queries]), starts([keys]), *extras)]
    calls += [] if extras else [("attention", q[None], k[None], v[None])]
    for page in (3, 16):
        q, k, v, *rest = paged([queries], [keys], page, 2, 1, element=element)
        slots = rest[1][0, unseen // page], unseen % page
        k[slots] = v[slots] = np.nan
        calls.append(("paged_attention", q, k, v, *rest, *extras))
    for call in calls:
        assert np.isfinite(attend(run, *call, window=window, **options)[0].astype(float)).all()


@pytest.mark.parametrize("options", [{}, {"window": 40}], ids=str)
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_keys_after_the_last_causal_query_may_hold_nan(run, element, options):
    q, k, v = qkv(150, 300, 2, 1, 64, element)
    k[150:] = v[150:] = np.nan
    for call in (("attention", q[None], k[None], v[None]), ("varlen_attention", q, k, v, starts([150]), starts([300]))):
        assert np.isfinite(attend(run, *call, causal="top_left", **options)[0].astype(float)).all()


def test_a_nan_key_reaches_only_the_queries_that_see_it(run):
    q, k, v = qkv("1x200", "1x200", 1, 1, 64)
    k[0, 90] = np.nan
    out, _ = attend(run, "attention", q, k, v, causal="bottom_right", window=20)
    assert np.flatnonzero(np.isnan(out.astype(float)).any((0, 2, 3))).tolist() == list(range(90, 110))
