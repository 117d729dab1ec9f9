"""The reference for attention: it cuts each layout into sequences, and computes each with a full score matrix."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opfuse.dialects.kernel.attention import CELL, WORD_CELLS
from opfuse.reference.layers import rope, theta_frequencies
from opfuse.reference.numerics import fold, load
from opfuse.support.elements import Array

# Runs a region of kernel.attention at the points with these coordinates, on the scores if it takes them.
Region = Callable[..., Array]


@dataclass
class _Sequence:
    number: int
    first_query: int  # where it begins along a mask's axis of queries
    first_key: int
    rows: int | slice  # where its queries are in q, and in the results
    k: Array  # [T, G, D]
    v: Array
    parents: Array | None = None


def at_points(x: Array, points: Sequence[Array]) -> Array:
    """Returns the elements of a tensor that is broadcast to [B, H, S, T], at these coordinates."""
    pairs = zip(x.shape, points[len(points) - x.ndim :], strict=True)
    return np.asarray(x[tuple(0 if size == 1 else coordinate for size, coordinate in pairs)])


def attention(
    q: Array,
    k: Array,
    v: Array,
    extras: Mapping[str, Array],
    options: Mapping[str, Any],
    regions: Mapping[str, Region] = {},
) -> tuple[Array, Array]:
    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    lse = np.full(q.shape[:-1], -np.inf)
    for sequence in _sequences(q, k, v, extras):
        out[sequence.rows], lse[sequence.rows] = _attend(q[sequence.rows], sequence, extras, options, regions)
    return out, lse


def block_mask(seen: Array, options: Mapping[str, Any] = {}) -> Array:
    """Returns the table of a kernel.block_mask, for a mask of [B, H, S, T]."""
    queries, keys = seen.shape[2:]

    def cells_of(x: Array) -> Array:
        x = np.pad(x, [(0, 0), (0, 0), (0, -queries % CELL), (0, -keys % (CELL * WORD_CELLS))])
        shape = *x.shape[:2], x.shape[2] // CELL, CELL, x.shape[3] // (CELL * WORD_CELLS), WORD_CELLS, CELL
        return np.asarray(np.bitwise_or.reduce(x.reshape(shape), (3, 6)))

    words = (cells_of(np.where(seen, 3 if options.get("empty_only") else 1, 2)) << 2 * np.arange(WORD_CELLS)).sum(-1)
    is_needed = cells_of(_visibility(queries, keys, None, options)[0][None, None]).any(-1)
    return np.where(is_needed, words, 0).astype(np.int32)


def _sequences(q: Array, k: Array, v: Array, extras: Mapping[str, Array]) -> Iterator[_Sequence]:
    if "q_starts" not in extras:
        for batch in range(len(q)):
            yield _Sequence(batch, 0, 0, batch, k[batch], v[batch])
        return
    for batch in range(len(extras["q_starts"]) - 1):
        rows, first_key = _span(extras["q_starts"], batch), 0
        if "k_starts" in extras:
            span = _span(extras["k_starts"], batch)
            keys, values, first_key = k[span], v[span], span.start
        else:
            table, length = extras["page_table"][batch], int(extras["kv_lens"][batch])
            keys, values = (_read_pages(pool, table, length) for pool in (k, v))
        parents = extras["parents"][rows] if "parents" in extras else None
        yield _Sequence(batch, rows.start, first_key, rows, keys, values, parents)


def _span(starts: Array, batch: int) -> slice:
    return slice(max(int(starts[batch]), 0), max(int(starts[batch + 1]), 0))


def _read_pages(pool: Array, table: Array, length: int) -> Array:
    _, page_size, heads, features = pool.shape
    slots, head, feature = np.ogrid[: max(min(length, len(table) * page_size), 0), :heads, :features]
    return load(pool, [table[slots // max(page_size, 1)], slots % max(page_size, 1), head, feature])


def _ancestry(parents: Array) -> Array:
    """Returns a matrix whose [i, j] is true if j is i or an ancestor of i."""
    sees = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if 0 <= parent < node:
            sees[node] |= sees[parent]
    return sees


def _visibility(queries: int, keys: int, parents: Array | None, options: Mapping[str, Any]) -> tuple[Array, ...]:
    """Returns which keys each query sees, the positions of the queries, and those of the keys."""
    offset = 0 if options.get("causal") == "top_left" else keys - queries
    q_positions, k_positions = np.arange(queries) + offset, np.arange(keys)
    visible = np.ones((queries, keys), bool)
    if parents is not None:
        ancestry, drafted = _ancestry(parents), min(queries, keys)
        q_positions = offset + ancestry.sum(1) - 1
        k_positions[keys - drafted :] = q_positions[queries - drafted :]
        visible[:, keys - drafted :] = ancestry[:, queries - drafted :]
    distance = q_positions[:, None] - k_positions
    if options.get("causal"):
        visible &= distance >= 0
    if options.get("window"):
        visible &= distance < options["window"]
    return visible, q_positions, k_positions


def _attend(
    q: Array,
    sequence: _Sequence,
    extras: Mapping[str, Array],
    options: Mapping[str, Any],
    regions: Mapping[str, Region],
) -> tuple[Array, Array]:
    (queries, heads, features), k, v = q.shape, sequence.k, sequence.v
    visible, q_positions, k_positions = _visibility(queries, len(k), sequence.parents, options)
    if theta := options.get("rope_theta"):
        frequencies = theta_frequencies(theta, features)
        q, k = rope(q, q_positions, frequencies), rope(k, k_positions, frequencies)
    fill = options.get("fill", -np.inf)
    query, key = np.indices((queries, len(k)), sparse=True)
    if fill == -np.inf:
        v = np.where(np.reshape(visible.any(0), (-1, 1, 1)), v, 0)  # a weight of 0 would not hide a NaN
    out, lse = np.zeros((queries, heads, v.shape[-1])), np.zeros((queries, heads))
    for head in range(heads):  # one at a time, to bound the scores' memory
        shared = head // (heads // k.shape[1])
        scores = q[:, head] @ k[:, shared].T * options.get("scale", max(features, 1) ** -0.5)
        points = [np.array(sequence.number), np.array(head), query + sequence.first_query, key + sequence.first_key]
        if cap := options.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        seen = visible
        if "mask" in extras:
            mask = at_points(extras["mask"], points)
            scores, seen = (scores, seen & mask) if mask.dtype == bool else (scores + mask, seen)
        if "score" in regions:
            scores = regions["score"](points, scores)
        if "mask" in regions:
            seen = seen & regions["mask"](points)
        scores = np.where(seen, scores, fill)
        if "sinks" in extras:
            scores = np.concatenate([scores, np.full((queries, 1), extras["sinks"][head])], 1)
        peak = fold("max", scores, [1])
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = weights.sum(1, keepdims=True)
        out[:, head] = np.where(total == 0, 0, weights[:, : len(k)] @ v[:, shared] / total)
        lse[:, head] = (peak + np.log(total))[:, 0]
    return out, lse
