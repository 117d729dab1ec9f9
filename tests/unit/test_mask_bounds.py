"""The bounds of a mask against brute force. A block that is wrongly called empty or full is a wrong answer."""

import os
from random import Random

import numpy as np
import pytest

import opfuse
from opfuse.dialects import kernel
from opfuse.dialects.kernel.attention import MAX_DOMAIN
from opfuse.dialects.kernel.ranges import integer_ranges
from opfuse.reference import interpreter
from opfuse.reference.attention import block_mask
from tests.attention_regions import attention

SEEDS = int(os.environ.get("OPFUSE_TEST_EXAMPLES", "120"))
DOMAIN = 3, 4, 2**30 - 1, 2**30 - 1
WIDTHS = 1, 2, 5, 7  # of the largest block
LENGTHS = np.int64([40, -7, 2**63 - 20])
NUMBERS = [-9, -1, 0, 1, 2, 3, 5, 16, 37, 100, 127, 2**31 - 30, 2**40, 2**62, -(2**63)]


def derived(mask):
    """Returns the attention with this mask after derive-block-masks, and the arrays of its operands."""
    x = np.broadcast_to(np.float16(0), (DOMAIN[0], DOMAIN[2], DOMAIN[1], 0))
    text, arguments = attention("dense", x, x, x, mask=mask, lse=False)
    module = opfuse.parse(text)
    opfuse.Pipeline("derive-block-masks").run(module)
    module.verify()
    (op,) = (op for op in module.walk() if isinstance(op, kernel.AttentionOp))
    return op, [arguments[operand.index] for operand in op.operands]


def run_region(region, operands, given=(), points=()):
    with np.errstate(all="ignore"):
        return interpreter._run_region(region, given, operands, interpreter._Frame(True, domain=(), points=points))


def random_blocks(seed, count=400):
    """Returns the arguments of `bounds` for many blocks, and their points, with an axis for each coordinate."""
    generator = np.random.default_rng(seed)
    origin = generator.choice([0, 0, 0, 100, 2**30 - 70], count)
    firsts = [
        *(generator.integers(0, 3, count) for _ in "bh"),
        *(origin + generator.integers(0, 60, count) for _ in "qk"),
    ]
    lasts = [first + generator.integers(0, width, count) for first, width in zip(firsts, WIDTHS, strict=True)]
    offsets = np.indices(WIDTHS, sparse=True)
    points = [np.minimum(a + offset[..., None], b) for a, b, offset in zip(firsts, lasts, offsets, strict=True)]
    return [firsts[0], *(end for ends in zip(firsts[1:], lasts[1:], strict=True) for end in ends)], points


def bounds_and_truth(mask, seed=0):
    op, operands = derived(mask)
    ends, points = random_blocks(seed)
    (seen,) = run_region(op.mask, operands, points=points)
    seen = np.broadcast_to(seen, (*WIDTHS, len(ends[0]))).reshape(-1, len(ends[0]))
    bounds = np.broadcast_arrays(*run_region(op.bounds, operands, ends), ends[0])[:2]
    return np.array(bounds), np.array([seen.any(0), ~seen.all(0)])


def random_integer(at, draw, depth, of):
    def number():
        return at.scalar((draw.choice(NUMBERS) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1), of)

    def inner():
        return random_integer(at, draw, depth - 1, of)

    bits = int(of[1:])
    if depth == 0:
        return draw.choice([at.q, at.k, at.q, at.k, at.h, at.b, at.load(LENGTHS, at.b)]).to(of)
    return draw.choice(
        [
            lambda: inner().op(draw.choice(["add", "sub", "mul", "min", "max"]), draw.choice([inner, number])()),
            lambda: inner().op(draw.choice(["add", "sub"]), inner()),
            lambda: inner().op(draw.choice(["div", "rem", "shift_right"]), number()),
            lambda: inner().op(draw.choice(["neg", "abs"])),
            lambda: random_boolean(at, draw, depth - 1).where(inner(), inner()),
            lambda: random_boolean(at, draw, depth - 1).to(of),
            lambda: random_integer(at, draw, depth - 1, draw.choice(["i8", "i32", "i64"])).to(of),
        ]
    )()


def random_boolean(at, draw, depth):
    def inner():
        return random_boolean(at, draw, depth - 1)

    of, predicate = draw.choice(["i8", "i32", "i64", "i64"]), draw.choice(["eq", "ne", "lt", "le", "gt", "ge"])
    if depth == 0 or draw.random() < 0.6:
        return random_integer(at, draw, depth, of).compare(predicate, random_integer(at, draw, depth // 2, of))
    return draw.choice(
        [
            lambda: inner().op(draw.choice(["and", "or", "xor", "min", "max"]), inner()),
            lambda: ~inner(),
            lambda: inner().where(inner(), inner()),
            lambda: inner().compare(predicate, inner()),
            lambda: random_integer(at, draw, depth - 1, of).to("i1"),
        ]
    )()


def test_bounds_hold_for_random_masks():
    settled = []
    for seed in range(SEEDS):
        bounds, truth = bounds_and_truth(lambda at, seed=seed: random_boolean(at, Random(seed), 1 + seed % 3), seed)
        assert (bounds >= truth).all(), f"seed {seed}"
        settled.append((bounds == truth).all(0).mean())
    assert np.mean(settled) > 0.7


def test_integer_ranges_hold_for_random_expressions():
    for seed in range(SEEDS // 2):
        op, operands = derived(lambda at, seed=seed: random_integer(at, Random(seed), 1 + seed % 3, "i64") > 0)
        value = op.mask.yielded[0].owner.operands[0]
        low, high = integer_ranges(op.mask, MAX_DOMAIN)[value]
        op.mask.block.last_op.operands = [value]
        (found,) = run_region(op.mask, operands, points=random_blocks(seed, 50)[1])
        assert low <= found.min() and found.max() <= high, f"seed {seed}"


@pytest.mark.parametrize(
    "mask",
    [
        lambda at: at.k <= at.q,
        lambda at: (at.k <= at.q) & (at.q - at.k < 20),
        lambda at: abs(at.q - at.k) <= 9,
        lambda at: at.q // 16 == at.k // 16,
        lambda at: at.k % 16 < 5,
        lambda at: at.k <= at.q + at.load(np.int32([3, 0, 30]), at.b).to("i64"),
        lambda at: ~(at.k > at.q + at.read(np.array(12))),
    ],
)
def test_the_bounds_of_common_masks_are_exact(mask):
    np.testing.assert_array_equal(*bounds_and_truth(mask))


def test_the_table_of_a_block_mask():
    seen = np.tri(33, 545, 31, dtype=bool)[None, None]
    full, empty, partial = "01", "10", "11"
    rows = [empty * 14 + partial + full, empty * 2], [empty * 14 + full * 2, empty * 2]
    assert block_mask(seen)[0, 0].view(np.uint32).tolist() == [[int(word, 2) for word in row] for row in rows]
    assert not block_mask(seen, {"causal": "top_left"})[..., 1].any()
