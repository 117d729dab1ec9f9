"""The shape of attention's tiles, and the memory that handing them out needs. The device does the rest."""

from dataclasses import dataclass

from opfuse.backends.base.plan import Plan, Word, ceil_div
from opfuse.backends.cuda.kernels.attention.problem import Problem
from opfuse.support.elements import F32

_L2_BUDGET = 32 << 20  # for the keys and values of the heads that run together
_SLOTS_PER_BLOCK, _MOST_SLOTS = 3, 1024


@dataclass(frozen=True)
class Schedule:
    tokens: int
    heads: int
    blocks: int
    words: list[Word]  # an AttentionSchedule of attention_schedule.cuh


def _heads_per_tile(problem: Problem, rows: int) -> int:
    """The divisor of the group size that needs the fewest tiles; on a tie, the largest."""

    def tiles(heads: int) -> float:  # a ragged sequence leaves half a tile empty, on average
        filled = problem.mean_queries / (rows // heads)
        return (-(-filled // 1) if problem.layout == "dense" else max(filled + 0.5, 1)) / heads

    return min((heads for heads in range(min(problem.group, rows), 0, -1) if problem.group % heads == 0), key=tiles)


def schedule(plan: Plan, problem: Problem, rows: int, keys: int, head: int, most_blocks: int) -> Schedule:
    """For tiles of `rows` queries, blocks of `keys` keys, and sums `head` wide."""
    batch, queries, query_heads, features = problem.q.shape
    heads = _heads_per_tile(problem, rows)
    tokens, units = min(rows // heads, queries), batch * query_heads // heads
    least_tiles = units * ceil_div(queries, tokens)
    most_tiles = least_tiles + (0 if problem.layout == "dense" else units * (problem.sequences + 1))

    # With a key or less for each query, no sequence is long unless it has many tiles.
    is_even = problem.layout == "dense" or problem.most_keys <= queries
    may_split = problem.most_keys > keys and not (is_even and least_tiles >= 2 * most_blocks)
    most_items = most_tiles * (ceil_div(problem.most_keys, keys) if may_split else 1)
    blocks = min(most_items, most_blocks)
    slots = min(most_items, _SLOTS_PER_BLOCK * blocks, _MOST_SLOTS) if may_split else 0
    slot_rows = tokens * heads
    words: list[Word] = [
        tokens,
        heads,
        _L2_BUDGET // problem.k.element.bytes_for(features + problem.v.shape[3]),
        plan.counters(2 + 4 * slots),
        plan.allocate([slots, slot_rows, head + 4], F32) if slots else None,
        slots,
        slot_rows,
        2 + int(min(problem.mean_queries * heads, 64)) // 16,
    ]
    return Schedule(tokens, heads, blocks, words)
