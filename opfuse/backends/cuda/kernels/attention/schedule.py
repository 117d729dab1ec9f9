"""Chooses the shape of attention's work tiles, and allocates the tile scheduler's memory."""

from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.attention.problem import Problem
from opfuse.backends.cuda.params import Struct
from opfuse.support.elements import F32

_L2_BUDGET = 16 << 20  # for the keys and values of the heads that run together
_SLOTS_PER_BLOCK, _MAX_SLOTS = 3, 1024
_MAX_MEASURED = 64  # the largest dense batch whose lengths the scheduler reads from the mask, whatever its tiles


class AttentionSchedule(Struct):
    tokens: int  # in one work tile
    heads: int  # in one work tile
    heads_reciprocal: int  # `row // heads == row * heads_reciprocal >> 16` for any row below 256
    l2_keys: int  # how many keys, with their values, the heads that run together may have; 0 runs them in turn
    counters: Annotated[View, "u32*"]  # zero between launches: tiles claimed, blocks done, then four for each slot
    partials: Annotated[View | None, "f32*"]  # the splits' results: [slots, slot_rows, V's head size + 4]
    slots: int
    slot_rows: int
    merge_cost: int  # in blocks of keys


def tile_bytes(problem: Problem, has_short_list: bool = False) -> int:
    """Returns the size of an AttentionTile, with its BlockList."""
    return 88 + (0 if not problem.skips_blocks else 128 if has_short_list else 512)


def _heads_per_tile(problem: Problem, rows: int) -> int:
    """Returns the divisor of the group size that needs the fewest tiles, and on a tie the largest."""
    divisors = (heads for heads in range(min(problem.group, rows), 0, -1) if problem.group % heads == 0)
    return min(divisors, key=lambda heads: problem.tiles_per_sequence(rows // heads) / heads)


def _merge_cost(problem: Problem, heads: int, keys: int) -> int:
    """Returns the time of merging a tile's splits, in blocks of keys. A block in f32 takes many times as long."""
    rows = int(min(problem.mean_queries * heads, 64))
    return 2 if problem.q.element is F32 else 2 + rows // 16 * max(128 // keys, 1)


def schedule(
    plan: Plan, problem: Problem, rows: int, keys: int, values: int, cap: int
) -> tuple[int, AttentionSchedule]:
    """Returns the grid size, at most `cap`, and the schedule for tiles of `rows` rows and blocks of `keys` keys."""
    batch, queries, query_heads, features = problem.q.shape
    heads = _heads_per_tile(problem, rows)
    tokens, units = min(rows // heads, queries), batch * query_heads // heads
    if problem.spec.layout == "dense" and not problem.spec.causal:  # TMA is slow beyond the last query
        tokens = ceil_div(queries, ceil_div(queries, tokens))
    min_tiles = units * ceil_div(queries, tokens)
    max_tiles = min_tiles + (0 if problem.spec.layout == "dense" else units * (problem.sequences + 1))

    # With at most one key for each query, a long sequence also has many tiles, so the load is balanced.
    is_even = problem.spec.layout == "dense" or problem.max_keys <= queries
    is_even &= not (problem.skips_blocks and problem.is_decode and problem.sequences <= _MAX_MEASURED)
    may_split = problem.max_keys > keys and not (is_even and min_tiles >= 2 * cap)
    max_items = max_tiles * (ceil_div(problem.max_keys, keys) if may_split else 1)
    blocks = min(max_items, cap)
    slots = min(max_items, _SLOTS_PER_BLOCK * blocks, _MAX_SLOTS) if may_split else 0
    has_equal_tiles = not (problem.spec.causal or problem.skips_blocks)
    l2_keys = 0 if has_equal_tiles else _L2_BUDGET // problem.k.element.bytes_for(features + problem.v.shape[3])
    return blocks, AttentionSchedule(
        tokens=tokens,
        heads=heads,
        heads_reciprocal=ceil_div(1 << 16, heads),
        l2_keys=l2_keys,
        counters=plan.counters(2 + 4 * slots),
        partials=plan.allocate([slots, tokens * heads, values + 4], F32) if slots else None,
        slots=slots,
        slot_rows=tokens * heads,
        merge_cost=_merge_cost(problem, heads, keys),
    )
