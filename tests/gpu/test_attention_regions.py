"""Score regions, mask regions and sinks in every attention kernel, and the skipping of blocks that a mask hides."""

import numpy as np
import pytest

import opfuse
from opfuse.dialects import kernel
from opfuse.program import entry_function
from tests.attention_regions import attention
from tests.gpu.test_attention import qkv, starts
from tests.gpu.test_attention_range import LOWEST
from tests.gpu.test_paged_attention import forest, paged
from tests.programs import random


def check(run, *operands, **options):
    text, arguments = attention(*operands, **options)
    return run.check_text(text, *arguments)


def documents(tokens, length):
    return np.arange(tokens) // length


def alibi(heads):
    slopes = (0.5 ** np.arange(3, 3 + heads)).astype(np.float32)
    return lambda at, score: score - at.load(slopes, at.h) * abs(at.k - at.q).to("f32")


def same_document(ids):
    return lambda at: at.load(ids, at.q) == at.load(ids, at.k)


MASKS = {
    "window": lambda at: (at.k <= at.q) & (at.q - at.k < 150),
    "first keys and a band": lambda at: (at.k < 4) | (abs(at.q - at.k) <= 40),
    "chunks": lambda at: at.q // 200 == at.k // 200,
    "stripes for each head": lambda at: (at.k + at.h * 64) % 512 < 100,
    "prefix": lambda at: (at.k < at.load(np.int64([0, 290]), at.b)) | (at.k <= at.q),
    "documents": same_document(documents(700, 170)),
    "padding": lambda at: at.read(np.arange(700) >= np.reshape([300, 700], (2, 1, 1, 1))),
    "dense": lambda at: at.read(np.kron(random("2x4x5x5xi1"), np.ones((140, 140), bool))[:, :, :600] != 0),
}


@pytest.mark.parametrize("mask", MASKS)
def test_masks(run, mask):
    check(run, "dense", *qkv("2x600", "2x700", 4, 2, 64), mask=MASKS[mask])


@pytest.mark.parametrize(
    "queries, features, element",
    [(300, 128, "bf16"), (1, 128, "f16"), (300, 256, "f16"), (300, 64, "f32"), (70, 512, "bf16"), (2, 576, "bf16")],
)
def test_a_score_a_mask_and_sinks_in_each_kernel(gpu, queries, features, element):
    operands, ids = qkv(f"2x{queries}", "2x1500", 4, 1, features, element), documents(1500, 400) % 2

    def mask(at):
        return at.load(ids, at.k) == at.b

    check(gpu, "dense", *operands, score=alibi(4), mask=mask, sinks=random(f"4x{element}"), causal="bottom_right")


@pytest.mark.parametrize("origin", [0, 2**24 + 1])
def test_a_distance_becomes_a_float_exactly(gpu, origin):
    def score(at, score):
        return score + ((at.q - at.k + origin).to("f32") % 4.0 - (at.k - at.q).to("f32") / 64.0)

    check(gpu, "dense", *qkv("1x150", "1x300", 2, 1, 64), score=score)


def test_regions_in_f64(gpu):
    def score(at, score):
        return score + at.read(random("2x40x300xf64"))

    operands = qkv("1x40", "1x300", 2, 1, 8, "f64")
    check(gpu, "dense", *operands, score=score, mask=MASKS["window"], sinks=random("2xf64"))
    check(gpu, "dense", *operands, mask=lambda at: at.q > at.k * 9, fill=-1e9, window=280)


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_packed_and_paged(gpu, layout, is_table):
    queries, keys = [1, 0, 130, 200, 5], [900, 7, 130, 600, 0]
    if layout == "packed":
        operands = [*qkv(340, 1637, 4, 2, 64), starts(queries) + 2, starts(keys)]
        origins, width = starts(keys), 1637
    else:
        operands = paged(queries, keys, 16, 4, 2)
        origins, width = np.zeros(5, np.int32), operands[4].shape[1] * 16
    bias, is_kept = random(f"{len(operands[0])}x{width}xbf16"), documents(width, 140) % 3 == 0

    def mask(at):
        return at.load(is_kept, at.k) if is_table else (at.k - at.load(origins, at.b).to("i64")) % 400 < at.q // 2

    def score(at, score):
        return score + at.read(bias).to("f32")

    check(gpu, layout, *operands, score=score, mask=mask, sinks=random("4xf32"), causal="bottom_right")


def test_a_tree_with_a_mask(gpu):
    check(gpu, "paged", *paged([40, 9], [700, 300], 16, 4, 2), forest([40, 9]), mask=lambda at: at.k % 512 < 200)


@pytest.mark.parametrize("sink", [-np.inf, 0.5, 80.0])
def test_sinks_alone_with_split_keys_and_with_none(run, sink):
    sinks = np.float32([sink, 1, -3, 0])
    check(run, "dense", *qkv("1x1", "1x3000", 4, 2, 64), sinks=sinks)
    check(run, "dense", *qkv("1x200", "1x70", 4, 2, 64), sinks=sinks, causal="bottom_right")


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("lengths", [[500] * 16, [3000, *range(0, 380, 10)], [4096], [129]], ids=len)
def test_the_empty_slots_of_a_static_cache_are_not_read(gpu, lengths, is_table):
    lengths = np.reshape(lengths, (-1, 1, 1, 1))
    q, k, v = qkv(f"{len(lengths)}x1", f"{len(lengths)}x4096", 4, 2, 32)

    def mask(at):
        return at.read(np.arange(4096) < lengths) if is_table else at.k < at.read(lengths)

    text, arguments = attention("dense", q, k, v, mask=mask)
    expected = gpu.check_text(text, *arguments)
    for row, length in enumerate(lengths.flat):
        k[row, length + 128 :] = v[row, length + 128 :] = np.nan
    np.testing.assert_equal(gpu.call(gpu.compile(text), *arguments), expected)


def test_more_blocks_than_a_list_holds(gpu):
    operands = qkv("1x70", "1x150000", 1, 1, 16)
    check(gpu, "dense", *operands, mask=lambda at: (at.k % 1000 < 300) | (at.k > 149900))


@pytest.mark.parametrize("element, fill", [("bf16", LOWEST["bf16"]), ("f16", -1e4), ("f32", LOWEST["f32"])])
@pytest.mark.parametrize("queries", [1, 700])
def test_with_a_finite_fill_a_row_that_sees_no_key_is_the_mean(gpu, queries, element, fill):
    q, k, v = qkv(f"3x{queries}", "3x700", 4, 2, 64, element)
    is_token = np.arange(700) >= np.reshape([0, 330, 700], (3, 1, 1, 1))
    options = {"mask": lambda at: at.read(is_token), "causal": "bottom_right", "fill": fill, "lse": False}
    out = check(gpu, "dense", q, k, v + 1, **options)
    assert np.allclose(out[2].astype(float), 1, atol=0.3)


@pytest.mark.parametrize("batch", [1, 40])
def test_a_finite_fill_outweighs_lower_scores_in_skipped_blocks(gpu, batch):
    def score(at, score):
        return (at.q % 50 == 0).where(score - 201.0, score)

    operands = qkv(f"{batch}x260", f"{batch}x1400", 4, 1, 32)
    check(gpu, "dense", *operands, score=score, mask=lambda at: (at.k + at.q) % 1200 < 800, fill=-200.0)
    check(gpu, "dense", *operands, score=score, window=300, causal="bottom_right", fill=-200.0)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_table_of_relative_positions_that_the_distances_overrun(gpu, is_transposed):
    table = random("601x4xbf16").T if is_transposed else random("4x601xbf16")

    def score(at, score):
        return score + at.load(table, at.h, at.k - at.q + 300).to("f32")

    check(gpu, "dense", *qkv("1x500", "1x500", 4, 4, 64), score=score, softcap=20.0)


def test_one_program_serves_any_contents_of_a_mask(gpu):
    ids = documents(1000, 1000)
    text, arguments = attention("dense", *qkv("1x1000", "1x1000", 2, 1, 64), mask=same_document(ids), causal="top_left")
    for length in (1000, 1, 333):
        ids[:] = documents(1000, length)
        gpu.check_text(text, *arguments)


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST["bf16"]])
@pytest.mark.parametrize("queries", [1, 300])
def test_an_additive_mask_hides_blocks_too(gpu, queries, hidden):
    q, k, v = qkv(f"3x{queries}", "3x1200", 4, 2, 64)
    is_seen = np.arange(1200) < np.reshape([0, 300, 1200], (3, 1, 1, 1)) + np.arange(queries)[:, None] // 2
    bias = np.where(is_seen, random(f"{queries}x1200xf32"), hidden).astype(q.dtype)
    text, arguments = attention("dense", q, k, v, score=lambda at, score: score + at.read(bias).to("f32"), lse=False)
    expected = gpu.check_text(text, *arguments)
    k[1, 600:] = v[1, 600:] = np.nan
    np.testing.assert_equal(gpu.call(gpu.compile(text), *arguments)[0], expected)


def test_the_table_of_a_block_mask(gpu):
    ids = documents(1100, 300)
    seen = np.kron(random("2x1x6x25xi1"), np.ones((50, 44), bool)) != 0
    for mask, options in [
        (same_document(ids), {"causal": "bottom_right", "window": 400}),
        (lambda at: at.read(seen), {}),
    ]:
        text, arguments = attention("dense", *qkv("2x300", "2x1100", 1, 1, 8), mask=mask, **options)
        module = opfuse.parse(text)
        opfuse.Pipeline("derive-block-masks").run(module)
        function = entry_function(module)
        (table,) = (op.table for op in function.walk() if isinstance(op, kernel.BlockMaskOp))
        function.get_return_op().operands = [table]
        function.update_function_type()
        gpu.check_text(str(module), *arguments)
