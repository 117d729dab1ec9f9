"""JAX's programs reach their kernels, and give JAX's results."""

import os
from collections import Counter
from random import Random

import numpy as np
import pytest

import opfuse
from opfuse.cli import run as run_command
from opfuse.reference.compare import compare
from opfuse.support.elements import BF16, F32
from tests.programs import kernels_of, random
from tests.targets import Runner

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it is the reference here, and would take most of a card's memory
jax = pytest.importorskip("jax")
jnp, lax, nn = jax.numpy, jax.lax, jax.nn


def check(run, function, *arguments):
    """Returns the number of each kind of kernel."""
    arguments = [random(each, seed) if isinstance(each, str) else each for seed, each in enumerate(arguments)]
    text = opfuse.from_jax(function, *arguments)
    wanted = [np.asarray(each) for each in jax.tree.leaves(jax.jit(function)(*arguments))]
    results = run.call(run.compile(text), *arguments)
    assert [each.dtype for each in results] == [each.dtype for each in wanted]
    assert compare(results, wanted, (BF16 if "bf16" in text else F32).tolerance).mismatch is None
    return Counter(kernels_of(text))


@pytest.mark.parametrize("element", ["f32", "bf16"])
@pytest.mark.parametrize("activation", [nn.gelu, lambda x: nn.gelu(x, approximate=False), nn.relu, nn.silu])
def test_a_residual_mlp_is_two_products(run, activation, element):
    def mlp(x, w1, b1, w2, b2):
        return x + activation(x @ w1 + b1) @ w2 + b2

    assert check(run, mlp, *(f"{shape}x{element}" for shape in ("2x9x16", "16x40", "40", "40x16", "16"))) == {"gemm": 2}


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_raised(approximate):
    module = opfuse.parse(opfuse.from_jax(lambda x: nn.gelu(x, approximate), random("3x8xf32")))
    opfuse.Pipeline("import-stablehlo,canonicalize,dce").run(module)
    assert [op.name for op in module.walk() if op.name.startswith("opf")] == ["opf.gelu"]


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("scan", [lax.cumsum, lax.cumprod, lax.cummax])
@pytest.mark.parametrize("reverse", [False, True])
def test_scans(run, scan, axis, reverse):
    assert check(run, lambda x: scan(x, axis, reverse), "3x70x5xf32") == {"scan": 1}


def test_the_direction_of_a_scan(run):
    x = np.array([1, 2, 3], np.int32)
    assert run.call(run.compile(opfuse.from_jax(lambda x: lax.cumsum(x, reverse=True), x)), x)[0].tolist() == [6, 5, 3]


@pytest.mark.parametrize("padding", [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_a_window_of_two_is_not_a_scan(run, padding):
    assert "scan" not in check(run, lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (1,), [padding]), "3xf32")


@pytest.mark.parametrize("heads, groups, element", [(3, 3, "f32"), (6, 3, "bf16"), (4, 1, "f32")])
@pytest.mark.parametrize("batch, queries", [(2, 7), (1, 1)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.sampled
def test_dot_product_attention_is_one_kernel(run, causal, batch, queries, heads, groups, element):
    q, k = f"{batch}x{queries}x{heads}x16x{element}", f"{batch}x9x{groups}x16x{element}"
    kernels = check(run, lambda q, k, v: nn.dot_product_attention(q, k, v, is_causal=causal), q, k, k)
    assert kernels["attention"] == 1 and set(kernels) <= {"attention", *["map"] * (queries == 1)}


@pytest.mark.parametrize(
    "options, extra",
    [
        (lambda mask: {"mask": mask}, "2x1x7x9xi1"),
        (lambda mask: {"mask": mask, "is_causal": True}, "2x6x7x9xi1"),
        (lambda bias: {"bias": bias}, "1x6x7x9xf32"),
        (lambda lengths: {"key_value_seq_lengths": lengths}, np.array([0, 4], np.int32)),
        (lambda _: {"local_window_size": (2, 0), "scale": 0.3}, "f32"),
    ],
    ids=["mask", "causal and mask", "bias", "lengths", "window"],
)
def test_attention_with_options(run, options, extra):
    def attend(q, k, v, extra):
        return nn.dot_product_attention(q, k, v, **options(extra))

    kernels = check(run, attend, "2x7x6x16xf32", "2x9x3x16xf32", "2x9x3x16xf32", extra)
    assert kernels["attention"] == 1 and "gemm" not in kernels


def test_hand_written_attention(run):
    def attend(q, k, v):
        scores = jnp.einsum("bshd,bthd->bhst", q, k) / jnp.sqrt(q.shape[-1])
        weights = nn.softmax(jnp.where(jnp.tri(7, dtype=bool), scores, -1e9))
        return jnp.einsum("bhst,bthd->bshd", weights, v)

    assert check(run, attend, *["2x7x3x16xf32"] * 3) == {"attention": 1}


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPFUSE_TEST_EXAMPLES", 12))))
@pytest.mark.sampled
def test_attention_by_einsum_with_its_axes_in_any_order(run, seed):
    pick = Random(seed)
    sizes = {axis: pick.choice([1, 2, 2, 3]) for axis in "bhgstde"}

    def shuffled(axes):
        return "".join(pick.sample(axes, len(axes)))

    def operand(axes):
        return "x".join([*(str(sizes[axis]) for axis in axes), "f32"])

    q, k, v, out, weights = *map(shuffled, ("bhgsd", "bhtd", "bhte", "bhgse")), shuffled("bhgs") + "t"
    mask = "x".join([*(str(pick.choice([1, sizes[axis]])) for axis in weights), "f32"])

    def attend(queries, keys, values, mask):
        scores = jnp.einsum(f"{q},{k}->{weights}", queries, keys) * 0.5 + mask
        return jnp.einsum(f"{weights},{v}->{out}", nn.softmax(scores), values)

    kernels = check(run, attend, *map(operand, (q, k, v)), mask)
    assert kernels["attention"] == 1 or 1 in sizes.values()


def by_threshold(logits):
    ordered = jnp.sort(logits, descending=True)
    probabilities = nn.softmax(ordered)
    is_kept = jnp.cumsum(probabilities, -1) - probabilities < 0.9
    return jnp.where(logits >= jnp.min(jnp.where(is_kept, ordered, jnp.inf), -1, keepdims=True), logits, -jnp.inf)


def by_scatter(logits):
    order = jnp.argsort(logits, descending=True)
    is_kept = jnp.cumsum(nn.softmax(jnp.take_along_axis(logits, order, -1)), -1) < 0.9
    return jnp.zeros_like(is_kept).at[jnp.arange(len(logits))[:, None], order].set(is_kept)


@pytest.mark.parametrize("top_p", [by_threshold, by_scatter])
def test_a_top_p_mask(run, top_p):
    kernels = check(run, top_p, "3x50xf32")
    assert (kernels["sort"], kernels["scan"]) == (0, 2)  # a scan sorts rows this short


SPECIAL = np.array([[3, np.nan, -0.0, 0, 3, -np.inf], [1, 1, np.inf, -2.5, 2.5, 0.5]], np.float32)
OTHERS = {
    "sorts": (lambda x: (jnp.sort(x), jnp.argsort(x), jnp.argsort(x, 0, descending=True)), SPECIAL),
    "positions": (lambda x: (x.argmax(-1), x.argmin(0), x.argmax()), SPECIAL),
    "ties": (lambda x: (jnp.round(x), jax.lax.round(x), x // 2), np.arange(-9, 9, dtype=np.float32) / 4),
    "near 0 and 1": (lambda x: (jnp.log1p(x), jnp.expm1(x), jax.nn.elu(x), jax.nn.softplus(x)), SPECIAL),
    "shifts": (
        lambda x, n: (x << n, x >> n, jax.lax.shift_right_logical(x, n)),
        np.array([-77, 5] * 6, np.int8),
        np.repeat(np.array([-1, 0, 3, 7, 8, 33], np.int8), 2),
    ),
    "rounding": (lambda x: (jnp.floor(x), jnp.ceil(x), jnp.sign(x), jnp.isfinite(x), jnp.clip(x, -1, 2)), SPECIAL),
    "top k": (lambda x: lax.top_k(x, 3), "4x9xf32"),
    "reductions": (lambda x: (x.sum(), x.prod(0), x.max((0, 2)), (x > 0).any(1), (x > -9).all()), "2x3x4xi32"),
    "reduction from a start": (lambda x: lax.reduce(x, 5, lax.add, (1,)), "2x3xi32"),
    "integers": (lambda x, y: (x // (y | 1), x % (y | 1), ~x ^ y, x**2), "9xi32", "9xi32"),
    "tail of erfc": (lambda x: lax.erfc(x * x + 5), "9xf32"),
    "layer norm": (lambda x: nn.standardize(x), "3x8xf32"),
    "slices": (lambda x: (x[1:, ::2], x[::-1], jnp.concatenate([x, x], 1), jnp.pad(x, ((1, 0), (2, 3)))), "3x5xf32"),
    "negative padding": (lambda x: lax.pad(x, 7.0, [(-1, 2, 0), (1, -2, 0)]), "3x5xf32"),
    "take": (lambda x, at: (x[at], x[:, at], x[at, at], x[at, 1:3], jnp.take(x, at, 2)), "7x8x9xf32", "2x3xi32"),
    "take along": (lambda x, at: jnp.take_along_axis(x, at, 1), "2x8xf32", "2x3xi32"),
    "set": (lambda x, at, y: x.at[:, at, 1:3].set(y), "2x5x4xf32", np.array([4, -4, 9], np.int32), "2x3x2xf32"),
    "dynamic slice": (lambda x, at: lax.dynamic_slice(x, (at[0], 0, at[1]), (2, 3, 2)), "5x3x4xf32", "2xi32"),
    "dynamic update": (lambda x, y, at: lax.dynamic_update_slice(x, y, (at[0], at[1])), "5x6xf32", "2x3xf32", "2xi32"),
    "pooling": (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2), (1, 2, 2), "SAME"), "2x7x5xf32"),
    "dilated windows": (
        lambda x: (
            lax.reduce_window(x, 0.0, lax.add, (9, 8), (2, 1), "VALID", None, (1, 2)),
            lax.reduce_window(x, 1.0, lax.mul, (2, 2), (2, 1), "VALID", None, (1, 2)),
        ),
        "12x17xf32",
    ),
    "scatters that combine": (
        lambda x, at, y: (x.at[at].add(y), x.at[at, 1:3].max(y[:, :2]), x.at[at].min(y), jnp.bincount(at, length=4)),
        "5x4xf32",
        np.array([4, -1, 9, 0, 4, 1], np.int32),
        "6x4xf32",
    ),
    "convolutions": (
        lambda x, a, b: (
            lax.conv_general_dilated(x, a, (1, 2), "SAME", None, (2, 1), ("NHWC", "HWIO", "NHWC"), 4),
            lax.conv_general_dilated(x, b, (2, 3), "VALID", dimension_numbers=("NHWC", "HWIO", "NCHW")),
            lax.conv(x, jnp.ones((3, 7, 1, 1)), (1, 1), "VALID"),
        ),
        "2x7x6x4xf32",
        "3x2x1x8xf32",
        "2x3x4x5xf32",
    ),
    "einsum": (lambda a, b: jnp.einsum("abcd,dbef->feca", a, b), "2x3x4x5xf32", "5x3x2x6xf32"),
    "outer and inner": (lambda a, b: (jnp.einsum("i,j->ij", a, b), a @ b), "5xf32", "5xf32"),
    "wider product": (lambda a: jnp.dot(a, a.T, preferred_element_type=jnp.int32), "4x32xi8"),
    "product of booleans": (lambda a: a @ a.T, np.array([[1, 1], [0, 1], [0, 0]], bool)),
    "an unused argument": (lambda a, b: -b, "2xf32", "3xf32"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_ops(run, name):
    assert check(run, *OTHERS[name])


def check_exactly(run, function, *arguments):
    """Compares with JAX run op by op, where XLA can neither simplify nor keep extra precision. -0 differs from 0."""
    wanted = jax.tree.leaves(function(*map(jnp.asarray, arguments)))
    results = run.call(run.compile(opfuse.from_jax(function, *arguments)), *arguments)
    for result, expected in zip(results, wanted, strict=True):
        assert result.dtype == expected.dtype
        result, expected = (np.asarray(each).astype(np.float64) for each in (result, expected))
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(np.signbit(result[result == 0]), np.signbit(expected[expected == 0]))
    return results


FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])


@FLOATS
def test_neutral_operands_keep_the_sign_of_zero(run, dtype):
    def function(x):
        sums = [x + 0.0, 0.0 + x, x - 0.0, x + -0.0, x - -0.0, x + jnp.zeros_like(x), x * 1, x / 1, (x + 0.0) * 2]
        return sums, [1 / each for each in sums], lax.rsqrt(x[:2] + 0.0)

    results = check_exactly(run, function, np.array([-0.0, 0.0, 2], dtype))
    assert results[9].tolist() == [np.inf, np.inf, 0.5]


def test_adding_zero_does_not_break_up_attention(run):
    def attend(q, k, v, mask):
        scores = sum([jnp.einsum("bshd,bthd->bhst", q + 0.0, k)]) / 4 + 0.0
        return jnp.einsum("bhst,bthd->bshd", nn.softmax(scores + mask) + 0.0, v)

    assert check(run, attend, *["2x7x3x16xf32"] * 3, "7x7xf32") == {"attention": 1}


@FLOATS
def test_extremes_of_zeros(run, dtype):
    x, y = np.array([0.0, -0.0, 0.0, -0.0], dtype), np.array([-0.0, 0.0, 0.0, -0.0], dtype)

    def function(x, y):
        pairs = jnp.stack([x, y])
        return jnp.maximum(x, y), jnp.minimum(x, y), pairs.max(0), pairs.min(0), nn.relu(x)

    results = check_exactly(run, function, x, y)
    assert np.signbit(results[0].astype(np.float32)).tolist() == [False, False, False, True]


@pytest.mark.parametrize("beats", [lax.gt, lax.lt])
def test_an_argmax_from_any_start(run, beats):
    def keep_better(a, b):
        wins = beats(a[0], b[0]) | (a[0] != a[0])
        return lax.select(wins, a[0], b[0]), lax.select(wins | ((a[0] == b[0]) & (a[1] < b[1])), a[1], b[1])

    def function(x, *given):
        def search(x, start):
            return lax.reduce((x, lax.broadcasted_iota(np.int32, x.shape, 1)), start, keep_better, (1,))

        return [search(x, start) for start in (given, *starts)], search(x[:, :0], given)

    pairs = [(10, -1), (-10, 7), (3, 0), (3, 2), (1, -1), (np.nan, 5), (-np.inf, -1)]
    starts = [(np.float32(value), np.int32(at)) for value, at in pairs]
    x = np.array([[1, 3, 2], [-np.inf] * 3, [0, np.nan, 20]], np.float32)
    check_exactly(run, jax.jit(function), x, *starts[0])


@pytest.mark.parametrize("combine", [lax.add, lax.mul, lax.max, lax.min])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_reductions_from_any_start(run, combine, dtype):
    def function(x, given):
        starts = dtype(2), given
        reduced = [lax.reduce(x, start, combine, axes) for start in starts for axes in ((1,), (0, 1), ())]
        empty = lax.reduce(x[:0], given, combine, (0,))
        return reduced, empty, lax.reduce_window(x, starts[0], combine, (1, 2), (1, 1), "VALID")

    check_exactly(run, jax.jit(function), np.array([[1, 3, 2], [-4, 1, -1]], dtype), dtype(-2))


def test_f16_overflow_guards(run):
    def t5_clamp(hidden):
        limit = jnp.where(jnp.isinf(hidden).any(), 65504.0 - 1000, 65504.0).astype(hidden.dtype)
        return jnp.clip(hidden, -limit, limit)

    def function(x, y):
        return jnp.isinf(x * x), jnp.isfinite(x * x), jnp.nan_to_num(x * x, posinf=0), t5_clamp(y + y)

    results = check_exactly(run, function, np.array([300, 2], np.float16), np.array([60000, 1], np.float16))
    assert [each.tolist() for each in results] == [[True, False], [False, True], [0, 4], [64512, 2]]


def test_t5s_position_buckets(run):
    def buckets(distance):
        logarithmic = 8 + (jnp.log(distance / 8) / np.log(128 / 8) * 8).astype(np.int32)
        return jnp.where(distance < 8, distance, jnp.minimum(logarithmic, 15))

    (result,) = check_exactly(run, buckets, np.arange(1, 200, dtype=np.int32))
    assert result[[15, 31, 63]].tolist() == [10, 12, 14]


def divide(x, rows):
    return x / jnp.broadcast_to(rows, x.shape)  # XLA would multiply by the rounded reciprocal of a column


def rms_norm(x):
    return divide(x, jnp.sqrt(lax.reduce(x * x, x.dtype.type(0), lax.add, (1,))[:, None] / 2 + 0.25))


SPELLED_OUT = {
    "rsqrt": lambda x: 1 / jnp.sqrt(abs(x)),
    "sigmoid": lambda x: 1 / (1 + jnp.exp(-x)),
    "silu": lambda x: x / (1 + jnp.exp(-x)),
    "gelu": lambda x: x * 0.5 * (1 + lax.erf(x * 0.7071067811865476)),
    "tanh gelu": lambda x: 0.5 * x * (1 + jnp.tanh(0.7978845608028654 * (x + 0.044715 * (x * x * x)))),
    "softmax": lambda x: divide(weights := jnp.exp(x - x.max(-1, keepdims=True)), weights.sum(-1, keepdims=True)),
    "rms norm": rms_norm,
    "norm in f32": lambda x: rms_norm(x.astype(np.float32)).astype(x.dtype),
}


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", SPELLED_OUT)
def test_a_decision_sees_each_step_of_a_spelled_out_layer_rounded(name, dtype):
    def function(x):
        y = SPELLED_OUT[name](x) * 1.5
        return (y * 1024).astype(np.int32), jnp.floor(y * 256), y > 0.75

    check_exactly(Runner("cpu"), function, (random("64x2xf32") * 2).astype(dtype))


def test_arguments_keep_their_names():
    one = np.ones(2, np.float32)
    assert opfuse.compile(opfuse.from_jax(lambda x, y: x - y, one, one), target="cpu")(y=one, x=3 * one)[0] == 2


def test_text_without_locations_runs_from_the_command(tmp_path, capsys):
    lowered = jax.jit(lambda x: nn.softmax(jnp.cumsum(x))).lower(random("5xf32"))
    (tmp_path / "a.mlir").write_text(lowered.compiler_ir().operation.get_asm(print_generic_op_form=True))
    assert run_command.main([str(tmp_path / "a.mlir"), "--input", "arg0=[1,2,3,4,5]", "--check"]) == 0
    assert "check passed" in capsys.readouterr().out


def test_a_custom_calls_comparator_is_named():
    with pytest.raises(opfuse.OpfuseError, match="belongs to a custom call"):
        opfuse.compile(opfuse.from_jax(lambda x: lax.approx_max_k(x, 2), np.ones(8, np.float32)))


def test_pretty_form_is_told_how_to_print_the_generic_one():
    with pytest.raises(opfuse.OpfuseError, match=r"<string>:\d+:\d+: error: .*print_generic_op_form=True"):
        opfuse.compile(jax.jit(lambda x: jnp.cumsum(x) + 1).lower(random("5xf32")).as_text())


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x.astype(jnp.uint16), "'stablehlo.convert' is not supported: .*ui16"),
        (lambda x: jnp.cbrt(x), "'stablehlo.cbrt' is not supported"),
        (
            lambda x: lax.reduce_window(x, 1.0, lax.mul, (99,), (1,), "SAME"),
            "'stablehlo.reduce_window' is not supported: it is not a scan",
        ),
        (lambda x: x.at[x.astype(int)].apply(jnp.sin), "'stablehlo.scatter' is not supported: its region is not"),
        (lambda x: lax.sort((x, -x), num_keys=2), "'stablehlo.sort' is not supported"),
        (lambda x: lax.scan(lambda c, x: (c + x, c), 0.0, x), "'stablehlo.while' is not supported"),
        (lambda x: lax.while_loop(lambda x: x[0] < 9, lambda x: 2 * x, x), "'stablehlo.while' is not supported"),
    ],
)
def test_an_unsupported_op_is_named_with_its_place(function, message):
    with pytest.raises(
        opfuse.OpfuseError, match=rf"test_jax.py:{function.__code__.co_firstlineno}:\d+: error: {message}"
    ):
        opfuse.compile(opfuse.from_jax(function, random("70xf32")), target="cpu")


def test_a_function_that_jax_cannot_trace():
    with pytest.raises(opfuse.OpfuseError, match="JAX cannot trace the function: TracerBoolConversionError"):
        opfuse.from_jax(lambda x: x if x[0] else -x, random("2xf32"))


def test_quantised_products_are_one_kernel_each():
    def function(x, words, scales, a, b):
        pairs = lax.bitcast_convert_type(words, jnp.uint8).reshape(24, 32)
        codes = jnp.stack([pairs & 15, pairs >> 4], -1).reshape(24, 64)
        return x @ (codes.astype(x.dtype) * scales).T, lax.dot(a, b, preferred_element_type=jnp.float32)

    types = "3x64xf32 24x8xi32 24x1xf32 8x32xf8E4M3FN 32x8xf8E5M2"
    arguments = [jnp.asarray(random(type)) for type in types.split()]
    program = opfuse.compile(opfuse.from_jax(function, *arguments), target="cpu")
    for result, expected in zip(program(*arguments), function(*arguments), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    assert str(program.module).count("kernel.gemm") == 2 and "kernel.map" not in str(program.module)


def test_fp8_and_bytes_keep_their_meaning():
    def function(x, y):
        return x * x, x > 0.5, lax.shift_right_arithmetic(y, jnp.uint8(2)), y >> 2, y.astype(jnp.float32)

    arguments = jnp.asarray(random("16xf8E4M3FN")), jnp.array([200, 7], jnp.uint8)
    results = opfuse.compile(opfuse.from_jax(function, *arguments), target="cpu")(*arguments)
    for result, expected in zip(results, function(*arguments), strict=True):
        assert result.dtype == expected.dtype and result.tolist() == expected.tolist()
