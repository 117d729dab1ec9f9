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
@pytest.mark.parametrize("scan", [lax.cumsum, lax.cumprod])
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
    assert kernels["sort"] == kernels["scan"] == 1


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
    "einsum": (lambda a, b: jnp.einsum("abcd,dbef->feca", a, b), "2x3x4x5xf32", "5x3x2x6xf32"),
    "outer and inner": (lambda a, b: (jnp.einsum("i,j->ij", a, b), a @ b), "5xf32", "5xf32"),
    "wider product": (lambda a: jnp.dot(a, a.T, preferred_element_type=jnp.int32), "4x32xi8"),
    "product of booleans": (lambda a: a @ a.T, np.array([[1, 1], [0, 1], [0, 0]], bool)),
    "an unused argument": (lambda a, b: -b, "2xf32", "3xf32"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_ops(run, name):
    assert check(run, *OTHERS[name])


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
        (lambda x: x.astype(jnp.uint8), "'stablehlo.convert' is not supported: .*ui8"),
        (lambda x: jnp.cbrt(x), "'stablehlo.cbrt' is not supported"),
        (lambda x: lax.cummax(x), "'stablehlo.reduce_window' is not supported: it is not a cumsum"),
        (lambda x: x.at[x.astype(int)].add(x), "'stablehlo.scatter' is not supported: it combines"),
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
