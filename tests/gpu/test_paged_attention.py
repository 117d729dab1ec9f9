"""Attention for serving: pages, trees, split keys, and batches that mix prefill with decode."""

import random as python_random

import numpy as np
import pytest

from opfuse.backends.cuda.driver.discovery import load_cupy
from tests.gpu.test_attention import attend, flat_scores, qkv, starts
from tests.programs import assert_matches_reference, random, trace, type_of


def paged(queries, keys, page, heads=4, groups=2, features=64, element="bf16", values=None, width=None):
    """Operands over shuffled pages, with NaN in every unused slot and nonsense in every unused table entry."""
    q, *packed = qkv(sum(queries), sum(keys), heads, groups, features, element, values)
    counts = [-(-length // page) for length in keys]
    order = iter(np.random.default_rng(page).permutation(sum(counts) + 2))
    table = np.resize(np.array([-7, 2**31 - 1, 0], np.int32), (len(keys), width or max(counts) + 1))
    slots = [np.zeros(0, int)]
    for row, count, length in zip(table, counts, keys, strict=True):
        row[:count] = [next(order) for _ in range(count)]
        slots.append(row[np.arange(length) // page] * page + np.arange(length) % page)
    pools = [np.full((sum(counts) + 2, page, *each.shape[1:]), np.nan, each.dtype) for each in packed]
    for pool, each in zip(pools, packed, strict=True):
        pool.reshape(-1, *each.shape[1:])[np.concatenate(slots)] = each
    return [q, *pools, starts(queries), table, np.array(keys, np.int32)]


def forest(sizes, reach=6):
    """Each node's parent is one of the `reach` nodes before it, or none."""
    pick = python_random.Random(reach)
    return np.array([pick.randint(max(node - reach, -1), node - 1) for size in sizes for node in range(size)], np.int32)


MIXED = [1, 150, 1, 0, 37, 1, 1, 2], [700, 150, 1, 40, 400, 0, 129, 1]


@pytest.mark.parametrize("page", [1, 3, 8, 16, 48, 100, 256])
def test_any_page_size_with_prefill_and_decode_in_one_call(run, page):
    attend(run, "paged_attention", *paged(*MIXED, page, features=128), causal="bottom_right")


@pytest.mark.parametrize("group", [1, 3, 6, 16, 71, 130])
@pytest.mark.parametrize("keys", [[5000], [300, 0, 1, 2500, 128], [140] * 70], ids=["one", "uneven", "many"])
def test_decode(run, keys, group):
    attend(run, "paged_attention", *paged([1] * len(keys), keys, 16, group, 1), causal="bottom_right")


@pytest.mark.parametrize(
    "features, values", [(8, 8), (20, 20), (32, 64), (80, 80), (96, 40), (100, 100), (192, 128), (256, 256), (264, 8)]
)
@pytest.mark.parametrize("queries", [[1, 1], [90, 1]], ids=["decode", "mixed"])
def test_head_sizes(run, queries, features, values):
    attend(run, "paged_attention", *paged(queries, [300, 900], 16, 6, 1, features, "f16", values), causal="top_left")


@pytest.mark.parametrize("options", [{}, {"window": 3}, {"window": 200, "rope_theta": 1e4}], ids=str)
@pytest.mark.parametrize("element", ["f16", "f32"])
def test_trees(run, options, element):
    nodes, keys = [1, 64, 0, 200, 9], [1, 600, 5, 200, 4]
    attend(run, "paged_attention", *paged(nodes, keys, 16, element=element), forest(nodes), **options)
    operands = qkv(sum(nodes), sum(keys), 3, 1, 64, element)
    attend(run, "varlen_attention", *operands, starts(nodes), starts(keys), forest(nodes, 2), **options)


@pytest.mark.parametrize("reach", [1, 400])
def test_a_tree_of_1024_nodes(run, reach):
    attend(run, "paged_attention", *paged([1024], [1100], 48, 2, 1, element="f16"), forest([1024], reach))


def test_a_node_sees_the_prefix_its_ancestors_and_itself(run):
    bounds, parents = (starts([3]), starts([4])), np.array([-1, 0, 0], np.int32)
    out, _ = attend(run, "varlen_attention", *flat_scores([0, 3, 6, 9], 3), *bounds, parents)
    assert out[:, 0, 0].tolist() == [1.5, 3, 4]


def test_malformed_tables_lengths_and_parents_read_nothing_else(run):
    *operands, table, _ = paged([5, 5, 5], [64, 64, 64], 16, width=4)
    for pool in operands[1:3]:
        pool[np.isnan(pool.astype(np.float32))] = 1
    table[0, 1], table[1, 0], table[2, 3] = -1, 10**6, -(2**31)
    parents = np.array([0, 5, -9, 2**31 - 1, 1] * 3, np.int32)
    attend(run, "paged_attention", *operands, table, np.array([2**31 - 1, 60, -4], np.int32), parents)


def test_rope_at_a_large_position(run):
    operands = paged([1, 3], [70_000, 9], 256, 2, 1, 32, "f16")
    attend(run, "paged_attention", *operands, rope_theta=5e5, window=50, causal="bottom_right")


def test_one_pool_with_keys_and_values_and_heads_outside_the_page(run):
    q, k, v, *rest = paged(*MIXED, 16)
    pool = np.ascontiguousarray(np.stack([k, v], 1).transpose(0, 1, 3, 2, 4))

    half_type = type_of(pool[:, 0])

    def body(ops, q, pool, *rest):
        halves = (ops.slice(pool, axis=1, start=half, stop=half + 1) for half in range(2))
        k, v = (ops.transpose(ops.reshape(each, type=half_type), perm=[0, 2, 1, 3]) for each in halves)
        return ops.paged_attention(q, k, v, *rest, causal="bottom_right")

    run.check(body, q, pool, *rest)


def test_split_keys_give_the_same_bits_on_every_run(gpu):
    operands = paged([1, 40], [9000, 3000], 16)
    program = gpu.compile(trace(lambda ops, *given: ops.paged_attention(*given), *operands))
    placed = [gpu.place(each) for each in operands]
    assert len({gpu.fetch(program(*placed)).tobytes() for _ in range(20)}) == 1


def test_dense_decode_over_a_long_masked_cache(run):
    mask = random("2x1x1x3000xi1")
    mask[0, ..., 100:] = mask[1] = False
    attend(run, "attention", *qkv("2x1", "2x3000", 8, 2, 128), mask)


def test_one_graph_serves_any_lengths(gpu):
    batches = [([1, 1, 1, 1], [9, 2000, 0, 31]), ([100, 0, 1, 19], [100, 0, 1500, 400]), ([0, 0, 0, 0], [1, 1, 1, 1])]
    q, k, v = random("120x6x64xbf16"), *(random("200x16x2x64xbf16", seed) for seed in (1, 2))
    table = np.random.default_rng(0).integers(0, 200, (4, 125), np.int32)
    operands = [q, k, v, starts([0] * 4), table, np.zeros(4, np.int32)]
    text = trace(lambda ops, *given: ops.paged_attention(*given, causal="bottom_right"), *operands)
    program = gpu.compile(text)
    with load_cupy().cuda.Stream(non_blocking=True) as stream:
        placed = [gpu.place(each) for each in operands]
        program(*placed)
        stream.begin_capture()
        out = program(*placed)
        graph = stream.end_capture()
        for queries, keys in batches:
            for number, contents in ((3, starts(queries)), (5, np.array(keys, np.int32))):
                operands[number] = contents
                placed[number].set(contents)
            graph.launch(stream)
            assert_matches_reference(text, operands, [gpu.fetch(out)])


def test_a_key_in_the_last_page_of_a_pool_beyond_32_bits(gpu):
    cupy = load_cupy()
    pool = cupy.empty((131073, 16, 8, 128), np.float16)
    pool[-1, 0].set(np.full((8, 128), 7, np.float16))
    rest = starts([1]), np.array([[131072]], np.int32), np.array([1], np.int32)
    q = np.zeros((1, 8, 128), np.float16)
    text = trace(lambda ops, q, pool, *rest: ops.paged_attention(q, pool, pool, *rest), q, "?x16x8x128xf16", *rest)
    assert (gpu.compile(text)(q, pool, *rest) == 7).all()
    del pool
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("seed", range(30))
def test_random_batches(run, seed):
    pick = python_random.Random(seed)
    queries = [pick.choice([0, 1, 1, 1, pick.randint(2, 200)]) for _ in range(pick.choice([1, 3, 9, 40]))]
    keys = [pick.choice([0, 1, count, count + pick.randint(0, 1500), 128]) for count in queries]
    groups, page = pick.randint(1, 3), pick.choice([1, 16, 16, 48, 256])
    heads = groups * pick.choice([1, 2, 3, 4, 5, 6, 7, 8, 12])
    operands = paged(queries, keys, page, heads, groups, pick.choice([64, 128]), pick.choice(["f16", "bf16"]))
    causal = pick.choice([None, "bottom_right", "bottom_right", "top_left", "tree"])
    options = pick.choice([{}, {}, {"window": pick.randint(1, 400)}, {"softcap": 5.0}, {"rope_theta": 1e4}])
    extras, options = ([forest(queries)], options) if causal == "tree" else ([], {"causal": causal, **options})
    attend(run, "paged_attention", *operands, *extras, **options)
