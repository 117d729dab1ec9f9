"""opf.grouped_matmul, with the gathers, epilogues and routing that fuse around it."""

import numpy as np
import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.cuda.driver.discovery import load_cupy
from opfuse.backends.cuda.kernels.gemm.grouped import tensor_cores
from tests.programs import ROOT, kernels_of, random, trace
from tests.unit.test_plans import planner

EXAMPLE = (ROOT / "examples" / "experts.mlir").read_text()
OFFSETS = {  # for 300 rows and 5 groups
    "ragged": [0, 1, 130, 130, 283, 300],
    "one takes all": [0, 0, 0, 300, 300, 300],
    "rows left over": [7, 40, 40, 41, 170, 200],
    "malformed": [-5, 90, 20, 2**31 - 1, 100, -(2**31)],
    "no rows": [300, 0, 0, 0, 0, 0],
}


def weights(type, seed=0):
    return random(type, seed, scale=int(type.split("x")[1]) ** -0.5)


def transposed(w):
    return w.swapaxes(1, 2).copy().swapaxes(1, 2)


def offsets_of(ops, ids, groups):
    before = ops.compare(ids, ops.iota(type=f"{groups + 1}x1xi32", axis=0), predicate="lt")
    return ops.reduce(ops.cast(before, to="i32"), kind="sum", axes=[1])


@pytest.mark.parametrize("name", OFFSETS)
@pytest.mark.parametrize("element, k, n", [("bf16", 136, 200), ("f32", 40, 21), ("f16", 35, 64), ("i8", 64, 48)])
def test_any_offsets(run, name, element, k, n):
    def body(ops, a, b, offsets, residual):
        return ops.add(ops.grouped_matmul(a, b, offsets, to="i32" if element == "i8" else None), residual)

    residual = random(f"300x{n}x{'i32' if element == 'i8' else element}")
    a, b = random(f"300x{k}x{element}"), weights(f"5x{k}x{n}x{element}")
    run.check(body, a, transposed(b), np.int32(OFFSETS[name]), residual)


def test_an_empty_group_and_an_unwritten_tail_hide_what_they_hold(run):
    a, b = np.float32([[1], [1], [1], [np.nan]]), np.float32([1, np.nan, 3]).reshape(3, 1, 1)
    out = run.check(lambda ops, *given: ops.grouped_matmul(*given), a, b, np.int32([0, 1, 1, 3]))
    assert out.ravel().tolist() == [1, 3, 3, 0]


@pytest.mark.parametrize("rows, groups, k", [(0, 3, 16), (5, 0, 16), (5, 3, 0)])
def test_empty_sizes(run, rows, groups, k):
    program = trace(lambda ops, *given: ops.exp(ops.grouped_matmul(*given)), "?x?xbf16", "?x?x8xbf16", "?xi32")
    run.check_text(
        program, random(f"{rows}x{k}xbf16"), random(f"{groups}x{k}x8xbf16"), np.arange(groups + 1, dtype="i4")
    )


def test_checked_reports_malformed_offsets():
    program = opfuse.compile(
        trace(lambda ops, *x: ops.grouped_matmul(*x), "4x2xf32", "2x2x2xf32", "3xi32"), checked=True
    )
    with pytest.raises(opfuse.OpfuseError, match=r"expected offsets\[2\] to be at least the one before it, got 1"):
        program(random("4x2xf32"), random("2x2x2xf32"), np.int32([0, 3, 1]))


def gated(groups, is_interleaved):
    """The first half of gpt-oss's experts: a gather, a bias for each expert, and a clamped gate."""

    def body(ops, x, ids, w, bias):
        sorted_ids, order = ops.sort(ids, axis=0)
        rows, offsets = ops.take(x, ops.div(order, ops.constant(2, "i32")), axis=0), offsets_of(ops, ids, groups)
        y = ops.add(ops.grouped_matmul(rows, w, offsets), ops.take(bias, sorted_ids, axis=0))
        half = y.type.get_shape()[1] // 2
        cuts = [{"step": 2}, {"start": 1, "step": 2}] if is_interleaved else [{"stop": half}, {"start": half}]
        gate, up = (ops.slice(y, axis=1, **cut) for cut in cuts)
        factors = ops.silu(ops.min(gate, ops.constant(0.5, "bf16"))), up
        return ops.mul(*factors[:: 1 if groups % 2 else -1])

    return body


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    "tokens, groups, is_k_major", [(1, 32, True), (20, 40, False), (400, 3, False), (400, 3, True)]
)
def test_a_gather_a_bias_for_each_group_and_a_gate_are_one_kernel(run, tokens, groups, is_k_major, is_interleaved):
    ids = np.random.default_rng(0).integers(-2, groups + 3, 2 * tokens, dtype=np.int32)
    w = weights(f"{groups}x200x400xbf16")
    arguments = random(f"{tokens}x200xbf16"), ids, transposed(w) if is_k_major else w, random(f"{groups}x400xbf16")
    assert kernels_of(trace(gated(groups, is_interleaved), *arguments)) == ["counting_sort", "gemm"]
    run.check(gated(groups, is_interleaved), *arguments)


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("number", range(6))
def test_tilings_of_every_kind(hopper, monkeypatch, number, gathers):
    kinds = [
        lambda each: each.ping_pong,
        lambda each: each.defers,
        lambda each: each.patch[0] > 1,
        lambda each: each.patch[1] > 1 or gathers,
        lambda each: each.m == 64 and each.width,
        lambda each: each.m == 128 and each.n == 208,
    ]
    options = tensor_cores._options

    def of_one_kind(*given):
        found = list(options(*given))
        return [each for each in found if kinds[number](each[1])] or pytest.skip("no such tiling for these sizes")

    def body(ops, a, rows, b, offsets):
        return ops.relu(ops.grouped_matmul(ops.take(a, rows, axis=0) if gathers else a, b, offsets))

    monkeypatch.setattr(tensor_cores, "_options", of_one_kind)
    rows = np.random.default_rng(0).integers(-9, 5009, 5000)
    offsets = np.int32([3, 3, 2500, 2501, 2900, 4000, 4990])
    hopper.check(body, random("5000x192xbf16"), rows, transposed(weights("6x192x1400xbf16")), offsets)


@pytest.mark.parametrize("count, least, most", [(0, 0, 1), (9, 0, 7), (512, -3, 12), (513, 2, 3), (5000, -4, 12)])
def test_the_counting_sort_is_a_stable_sort_of_any_ids(run, count, least, most):
    def body(ops, ids, a, b):
        sorted_ids, order = ops.sort(ids, axis=0)
        offsets = offsets_of(ops, sorted_ids, 7)
        return sorted_ids, order, ops.sort(order, axis=0)[1], ops.grouped_matmul(a, b, offsets)

    ids, types = np.random.default_rng(0).integers(least, most, count, np.int32), ["?xi32", "?x2xf32", "7x2x2xf32"]
    assert kernels_of(trace(body, *types)) == ["counting_sort", "gemm"]
    run.check(body, ids, random(f"{count}x2xf32"), random("7x2x2xf32"), types=types)


def test_offsets_that_count_up_to_each_group_put_negative_ids_in_the_first(run):
    def body(ops, ids, a, b):
        rows = ops.take(a, ops.sort(ids, axis=0)[1], axis=0)
        is_within = ops.compare(ids, ops.iota(type="3x1xi32", axis=0), predicate="le")
        ends = ops.reduce(ops.cast(is_within, to="i32"), kind="sum", axes=[1])
        return ops.grouped_matmul(rows, b, ops.concat(ops.constant(0, "1xi32"), ends, axis=0))

    arguments = np.int32([2, -1, 0, 3, 2, -7]), random("6x2xf32"), random("3x2x2xf32")
    assert kernels_of(trace(body, *arguments)) == ["counting_sort", "gemm", "map"]
    run.check(body, *arguments)


def example_arguments(tokens):
    x = random(f"{tokens}x256xbf16")
    router = np.round(random("256x16xbf16") * 2) / np.float32(32)
    stacks = weights("16x256x128xbf16"), weights("16x256x128xbf16", 1), weights("16x128x256xbf16")
    return [(np.round(x * 2) / 2).astype(x.dtype), router.astype(x.dtype), *stacks]  # so the logits are exact


@pytest.mark.parametrize("tokens", [1, 8, 9, 64, 65, 700])
def test_the_example(run, tokens):
    run.check_text(EXAMPLE, *example_arguments(tokens))


@pytest.mark.parametrize("element, picks", [("bf16", 6), ("f32", 32)])
def test_one_tokens_choices_are_not_sorted(gpu, element, picks):
    """The first is of no group, as when another rank holds that expert."""

    def body(ops, x, logits, stack, bias):
        ids = ops.reshape(ops.topk(logits, k=picks)[1], type=f"{picks}xi32")
        chosen, order = ops.sort(ids, axis=0)
        is_before = ops.compare(chosen, ops.iota(type="31x1xi32", axis=0), predicate="lt")
        offsets = ops.reduce(ops.cast(is_before, to="i32"), kind="sum", axes=[1])
        rows = ops.take(x, ops.div(order, ops.constant(picks, "i32")), axis=0)
        y = ops.add(ops.grouped_matmul(rows, stack, offsets), ops.take(bias, chosen, axis=0))
        return ops.put(y, order, y, axis=0)

    logits = random("1x40xf32")
    logits[0, 35] = 9
    arguments = random(f"1x128x{element}"), logits, weights(f"30x128x72x{element}"), random(f"30x72x{element}")
    gpu.check(body, *arguments)
    assert any("UnsortedGroups" in each.instance for each in planner(body, *arguments).main_plan(DeviceInfo()).variants)


def test_a_row_of_nan_harms_no_other(run):
    x, *rest = example_arguments(6)
    program = run.compile(EXAMPLE)
    (clean,) = run.call(program, x, *rest)
    x[2] = np.nan
    (found,) = run.call(program, x, *rest)
    np.testing.assert_array_equal(np.delete(found, 2, 0), np.delete(clean, 2, 0))


@pytest.mark.parametrize("tokens", [5, 300])
def test_one_graph_serves_any_routing_with_the_same_bits(gpu, tokens):
    x, *rest = example_arguments(tokens)
    program, placed = gpu.compile(EXAMPLE, graph=True), list(map(gpu.place, rest))
    first, *again = (gpu.call(program, x, *placed)[0] for _ in range(20))
    assert all(first.tobytes() == each.tobytes() for each in again)
    alike = np.repeat(x[:1], tokens, 0)  # every token picks the same experts
    np.testing.assert_array_equal(gpu.call(program, alike, *placed)[0], np.repeat(first[:1], tokens, 0))


def test_the_last_row_past_2_to_the_31_elements(hopper):
    """The 448,000 rows that the second product stores have 3.2 billion elements."""
    cupy, hidden = load_cupy(), 7168
    program = hopper.compile(EXAMPLE.replace("256", str(hidden)))
    few, router = np.round(random(f"56x{hidden}xbf16")), np.round(random(f"{hidden}x16xbf16")) / np.float32(64)
    stacks = weights(f"16x{hidden}x128xbf16"), weights(f"16x{hidden}x128xbf16", 1), weights(f"16x128x{hidden}xbf16")
    few, *rest = (hopper.place(each.astype(stacks[0].dtype)) for each in (few, router, *stacks))
    many = cupy.tile(few.view(np.uint16), (2000, 1)).view(few.dtype)
    last, alone = (hopper.fetch(program(each, *rest)[-56:]).astype(np.float32) for each in (many, few))
    np.testing.assert_allclose(last, alone, rtol=2e-2, atol=2e-2)
