"""The reference for attention: it cuts each layout into sequences, and computes each with a full score matrix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opfuse.reference.layers import rope, theta_frequencies
from opfuse.reference.numerics import fold, load
from opfuse.support.elements import Array


@dataclass
class _Sequence:
    rows: int | slice  # where its queries are in q, and in the results
    k: Array  # [T, G, D]
    v: Array
    score_operands: Mapping[str, Array] = field(default_factory=dict)  # each is [H, S, T]
    parents: Array | None = None


def attention(
    q: Array, k: Array, v: Array, extras: Mapping[str, Array], options: Mapping[str, Any]
) -> tuple[Array, Array]:
    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    lse = np.full(q.shape[:-1], -np.inf)
    for sequence in _sequences(q, k, v, extras):
        out[sequence.rows], lse[sequence.rows] = _attend(q[sequence.rows], sequence, options)
    return out, lse


def _sequences(q: Array, k: Array, v: Array, extras: Mapping[str, Array]) -> Iterator[_Sequence]:
    if "q_starts" not in extras:
        shape = (len(q), q.shape[2], q.shape[1], k.shape[1])
        for batch in range(len(q)):
            score_operands = {name: np.broadcast_to(operand, shape)[batch] for name, operand in extras.items()}
            yield _Sequence(batch, k[batch], v[batch], score_operands)
        return
    for batch in range(len(extras["q_starts"]) - 1):
        rows = _span(extras["q_starts"], batch)
        if "k_starts" in extras:
            keys, values = (cache[_span(extras["k_starts"], batch)] for cache in (k, v))
        else:
            table, length = extras["page_table"][batch], int(extras["kv_lens"][batch])
            keys, values = (_read_pages(pool, table, length) for pool in (k, v))
        yield _Sequence(rows, keys, values, parents=extras["parents"][rows] if "parents" in extras else None)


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


def _apply_score_ops(scores: Array, operands: Mapping[str, Array], options: Mapping[str, Any]) -> Array:
    """Applies the `score_ops` of a kernel.attention, or else the cap and then the mask."""
    cap = options.get("softcap")
    for position, name in enumerate(options.get("score_ops", ["softcap"] if cap else [])):
        if name == "softcap":
            scores = cap * np.tanh(scores / cap)
        elif name == "add":
            scores = scores + operands[f"bias.{position}"]
        elif name in ("mul", "div"):
            scale = operands[f"scale.{position}"]
            scores = scores * scale if name == "mul" else scores / scale
        else:
            scores = np.where(operands[f"mask.{position}"] == (name == "where"), scores, operands[f"fill.{position}"])
    if (mask := operands.get("mask")) is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return scores


def _attend(q: Array, sequence: _Sequence, options: Mapping[str, Any]) -> tuple[Array, Array]:
    (queries, heads, features), k, v = q.shape, sequence.k, sequence.v
    visible, q_positions, k_positions = _visibility(queries, len(k), sequence.parents, options)
    if theta := options.get("rope_theta"):
        frequencies = theta_frequencies(theta, features)
        q, k = rope(q, q_positions, frequencies), rope(k, k_positions, frequencies)
    if "causal_fill" not in options:
        v = np.where(np.reshape(visible.any(0), (-1, 1, 1)), v, 0)  # a weight of 0 would not hide a NaN
    out, lse = np.zeros((queries, heads, v.shape[-1])), np.zeros((queries, heads))
    for head in range(heads):  # one at a time, to bound the scores' memory
        shared = head // (heads // k.shape[1])
        scores = q[:, head] @ k[:, shared].T * options.get("scale", max(features, 1) ** -0.5)
        operands = {name: operand[head] for name, operand in sequence.score_operands.items()}
        scores = np.where(visible, _apply_score_ops(scores, operands, options), options.get("causal_fill", -np.inf))
        peak = fold("max", scores, [1])
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = weights.sum(1, keepdims=True)
        out[:, head] = np.where(total == 0, 0, weights @ v[:, shared] / total)
        lse[:, head] = (peak + np.log(total))[:, 0]
    return out, lse
