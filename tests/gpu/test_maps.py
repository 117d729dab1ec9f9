"""Everything that becomes a kernel.map or a kernel.reduce."""

import numpy as np
import pytest

from opfuse.dialects.opf.elementwise import TABLE
from tests.gpu.test_gemm import LAYOUTS, laid_out
from tests.programs import ELEMENT, kernels_of, random, trace


def awkward(element, seed):
    """Random values, among them those that ops treat specially."""
    of = ELEMENT[element]
    values = random(f"400x{element}", seed)
    if element != "i1":
        special = (
            [0, -0.0, 1, -1, np.nan, np.inf, -np.inf]
            if of.tolerance
            else [0, 1, -1, 2, 3, np.iinfo(of.dtype).min, np.iinfo(of.dtype).max]
        )
        values[:49] = np.array(np.tile(special, 7) if seed % 2 else np.repeat(special, 7), of.dtype)
    return values


@pytest.mark.parametrize("element", [name for name, of in ELEMENT.items() if not of.is_fp8])
def test_every_elementwise_op(run, element):
    def body(ops, a, b, condition):
        results = [
            ops.select(condition, a, b),
            ops.gelu(a, approximate="tanh") if ELEMENT[element].tolerance else a,
        ]
        results += [ops.compare(a, b, predicate=name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
        for row in TABLE:
            if ELEMENT[element].kind in row.kinds and row.name not in ("select", "compare"):
                first = ops.abs(a) if row.name == "pow" and element == "f16" else a
                results.append(getattr(ops, row.name)(*(first, b)[: row.arity]))
        return results

    a, b = awkward(element, 0), awkward(element, 1)
    if ELEMENT[element].tolerance:
        a[49:] += np.sign(a[49:]) / 4  # away from 0, where pow and div would overflow f16
        b[49:] += np.sign(b[49:]) / 4
    run.check(body, a, b, random("400xi1"))


@pytest.mark.parametrize("source", list(ELEMENT))
def test_every_cast(run, source):
    x = awkward(source, 0)
    if ELEMENT[source].tolerance:
        x[49:57] = np.array([127.5, 128, -128.5, -129, 40000, -40000, 0.99, -0.99]).astype(x.dtype)
        x[57:61] = np.array([2.0**31, -(2.0**31), 2.0**63, -(2.0**64)] if source != "f16" else [1] * 4).astype(x.dtype)
    results = run.check(lambda ops, x: [ops.cast(x, to=name) for name in ELEMENT], x)
    if source == "f32":
        assert results[1][28:57:7].tolist() == [0, 127, -128, 127, 0]  # NaN, inf, -inf, 127.5, -0.99 as i8


def test_an_explicit_cast_rounds_inside_a_fused_chain(run):
    x = np.array([1 + 2.0**-10], np.float32)
    assert run.check(lambda ops, x: ops.sub(ops.cast(ops.cast(x, to="bf16"), to="f32"), x), x) == -(2.0**-10)


MOVES = {
    "transposed copy": lambda ops, x, at: ops.transpose(x, perm=[2, 0, 1]),
    "reshape of a view": lambda ops, x, at: ops.reshape(ops.transpose(x, perm=[1, 0, 2]), type="20x6xf16"),
    "slices": lambda ops, x, at: ops.neg(ops.slice(ops.slice(x, axis=2, start=-2, step=-2), axis=0, stop=3)),
    "empty slice": lambda ops, x, at: ops.slice(x, axis=1, start=4, stop=2),
    "broadcast": lambda ops, x, at: ops.broadcast(at, type="2x3x4xi32"),
    "concat": lambda ops, x, at: ops.concat(x, ops.slice(x, axis=1, stop=0), ops.neg(x), axis=-2),
    "long concat": lambda ops, x, at: ops.concat(*(ops.slice(x, axis=2, start=-i) for i in range(30)), axis=2),
    "iota": lambda ops, x, at: (ops.iota(type="3x300xbf16", axis=1), ops.iota(type="300x2xi8", axis=0)),
    "take": lambda ops, x, at: ops.take(x, ops.reshape(at, type="2x2xi32"), axis=1),
    "take from nothing": lambda ops, x, at: ops.take(ops.slice(x, axis=0, stop=0), at, axis=0),
    "take along": lambda ops, x, at: ops.take_along(x, ops.reshape(at, type="1x1x4xi32"), axis=2),
    "put": lambda ops, x, at: ops.put(x, at, ops.neg(ops.slice(x, axis=1, stop=4)), axis=1),
    "put of a constant": lambda ops, x, at: ops.put(x, at, ops.constant(7, "4x5x4xf16"), axis=2),
    "arguments returned": lambda ops, x, at: (x, x, at, ops.constant(np.arange(3), "3xi64")),
    "constants": lambda ops, x, at: (
        ops.add(x, ops.constant(np.arange(6), "6xf16")),
        ops.constant(2, "3x3xf32"),
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_data_movement(run, name):
    run.check(MOVES[name], random("4x5x6xf16"), np.array([3, -1, 99, 0], np.int32))


def test_sizes_as_values(run):
    def body(ops, x, n, stop):
        return (
            ops.mul(ops.iota(n, type="?xf32", axis=0), ops.cast(n, to="f32")),
            ops.slice(x, n, stop, axis=0),
            n,
        )

    for n, stop in [(3, -1), (0, 100), (5, 2)]:
        run.check(body, random("9x2xf32"), n, stop, types=["?x2xf32", "index", "index"])


@pytest.mark.parametrize("kind", ["sum", "prod", "max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("element", ["f32", "i8"])
def test_reductions(run, kind, element):
    def body(ops, x):
        axes = [[0], [1], [-1], *([] if kind.startswith("arg") else [[0, 2], [0, 1, 2], []])]
        return [ops.reduce(x, kind=kind, axes=each, keepdims=each == [1]) for each in axes]

    x = random(f"3x9x700x{element}")
    run.check(body, 1 + x / 1000 if (kind, element) == ("prod", "f32") else x)


def test_reductions_of_nan_and_of_nothing(run):
    x = np.array([[1, np.nan, 5, np.nan], [-np.inf] * 4], np.float32)
    top, at = run.check(lambda ops, x: [ops.reduce(x, kind=kind, axes=[1]) for kind in ("max", "argmax")], x)
    assert np.isnan(top[0]) and at.tolist() == [1, 0]
    empty = run.check(lambda ops, x: [ops.reduce(x, kind=kind, axes=[1]) for kind in ("sum", "prod", "max")], x[:, :0])
    assert [each[0] for each in empty] == [0, 1, -np.inf]


@pytest.mark.parametrize("length", [1, 100, 5000, 70000])
@pytest.mark.parametrize("element", ["f16", "f32"])
def test_norms_and_softmax(run, length, element):
    def body(ops, x, weight, bias):
        normed = ops.add(ops.rms_norm(x, weight, eps=1e-6), x)
        return normed, ops.layer_norm(x, weight, bias, eps=1e-5), ops.softmax(x, axis=0)

    x, weight, bias = (
        random(f"3x{length}x{element}"),
        random(f"{length}x{element}", 1),
        random(f"{length}xf32", 2),
    )
    run.check(body, x, weight, bias, types=[f"?x?x{element}", f"?x{element}", "?xf32"])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_rope_at_far_positions(run, interleaved, element):
    def body(ops, x, positions, frequencies):
        return ops.rope(x, positions, theta=5e5, interleaved=interleaved), ops.rope(
            x, positions, frequencies, interleaved=interleaved
        )

    run.check(body, random(f"2x4x3x64x{element}"), np.array([0, 1, 131071, 10**6], np.int32), random("12xf32"))


def test_a_donated_cache_is_updated_in_place(run):
    def body(ops, pool, slots, rows):
        updated = ops.put(ops.reshape(pool, type="6x4xf32"), slots, rows, axis=0)
        return ops.reshape(updated, type="2x3x4xf32")

    pool, slots, rows = (
        np.zeros((2, 3, 4), np.float32),
        np.array([4, -1], np.int32),
        np.ones((2, 4), np.float32),
    )
    program = run.compile(trace(body, pool, slots, rows, donate=[0]))
    for given in (pool.copy(), np.asfortranarray(pool)):
        placed = run.place(given)
        assert program(placed, run.place(slots), run.place(rows)) is placed
        assert run.fetch(placed).sum(axis=2).tolist() == [[0, 0, 0], [0, 4, 0]]


def test_other_results_see_a_donated_argument_as_it_was(run):
    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    text = trace(lambda ops, x: (ops.transpose(x, perm=[1, 0]), ops.slice(x, axis=0, stop=1)), x, donate=[0])
    placed = run.place(x.copy())
    _, first_row = run.compile(text)(placed)
    assert run.fetch(placed).tolist() == [[0, 2], [1, 3]] and run.fetch(first_row).tolist() == [[0, 1]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", ["3x40x136", "2x33x77", "1x700x1600"])
@pytest.mark.parametrize("element", ["i8", "bf16", "f32"])
def test_vector_accesses_in_any_layout(run, element, shape, layout):
    x, y = laid_out(random(f"{shape}x{element}"), layout), random(f"{shape}x{element}", 1)
    run.check(lambda ops, x, y, row: (ops.add(ops.mul(x, row), y), x), x, y, y[0, 0])


@pytest.mark.parametrize("shape, axes", [("3000x40", [0]), ("5x70x33", [1]), ("6x64x10", [0, 2]), ("40000x8", [1])])
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_rows_that_lie_side_by_side_or_in_pieces(run, shape, axes, kind):
    def body(ops, x):
        folded = ops.reduce(x, kind=kind, axes=axes, keepdims=True)
        return folded, ops.softmax(x, axis=axes[0])

    run.check(body, random(f"{shape}xf32"))


def _rotate_half(ops, x, at):
    halves = ops.neg(ops.slice(x, axis=1, start=32)), ops.slice(x, axis=1, stop=32)
    return ops.add(x, ops.concat(*halves, axis=1))


FUSED = {
    "an embedding and its norm": (
        "reduce",
        lambda ops, x, at: ops.rms_norm(ops.take(x, at, axis=0), ops.constant(2, "64xf16"), eps=1e-5),
    ),
    "a gather from a map": ("map", lambda ops, x, at: ops.take(ops.exp(x), at, axis=0)),
    "a concat of maps": ("map", lambda ops, x, at: ops.concat(ops.exp(x), ops.sigmoid(x), axis=0)),
    "rotate half": ("map", _rotate_half),
    "a map beside a reduction": ("reduce", lambda ops, x, at: ops.mul(ops.exp(x), ops.softmax(x, axis=0))),
    "a reshape between": ("reduce", lambda ops, x, at: ops.softmax(ops.reshape(ops.exp(x), type="36x16xf16"), axis=1)),
    "coordinates in a reduction": (
        "reduce",
        lambda ops, x, at: ops.reduce(ops.mul(x, ops.iota(type="9x64xf16", axis=0)), kind="sum", axes=[0]),
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_gathers_concats_and_reductions_merge(run, name):
    kernel, body = FUSED[name]
    arguments = random("9x64xf16"), np.array([3, -1, 99, 0, 3], np.int32)
    assert kernels_of(trace(body, *arguments)) == [kernel]
    run.check(body, *arguments)


def test_a_gather_from_a_map_reads_zero_just_past_its_end(run):
    x, at = np.zeros(3, np.float32), np.array([-1, 0, 2, 3], np.int32)
    assert run.check(lambda ops, x, at: ops.take(ops.exp(x), at, axis=0), x, at).tolist() == [0, 1, 1, 0]


def test_transposes_that_do_not_commute(run):
    run.check(lambda ops, x: ops.transpose(ops.transpose(x, perm=[1, 0, 2]), perm=[0, 2, 1]), random("3x3x3xf32"))


def test_rope_moves_before_a_transpose_that_is_not_its_own_inverse(run):
    def body(ops, x, cos, sin):
        heads = ops.transpose(x, perm=[1, 2, 0, 3])
        other = ops.concat(ops.neg(ops.slice(heads, axis=3, start=2)), ops.slice(heads, axis=3, stop=2), axis=3)
        return ops.add(ops.mul(heads, cos), ops.mul(other, sin))

    run.check(body, *(random("3x3x3x4xf32", seed) for seed in range(3)))


def reordered(ops, pool, sources, targets):
    return ops.put(pool, targets, ops.take(pool, sources, axis=0), axis=0)


def test_a_donated_pool_is_reordered_from_its_old_contents(run):
    pool, targets = random("4096x512xf16"), np.arange(4096, dtype=np.int32)
    expected = pool[::-1].copy()
    text = trace(reordered, pool, targets, targets, donate=[0])
    assert np.array_equal(run.check_text(text, pool, targets[::-1].copy(), targets), expected)
