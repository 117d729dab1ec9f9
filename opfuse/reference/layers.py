"""Reference implementations of softmax, RoPE, scans, sorting and sampling."""

import numpy as np

from opfuse.reference.numerics import fold
from opfuse.support.elements import Array


def softmax(x: Array, axis: int) -> Array:
    weights = np.exp(x - fold("max", x, [axis]))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def theta_frequencies(theta: float, features: int) -> Array:
    return theta ** (-np.arange(0, features, 2) / max(features, 1))


def rope(x: Array, positions: Array, frequencies: Array, interleaved: bool = False) -> Array:
    pairs = len(frequencies)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    angles = positions[..., None, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    rotated = x.copy()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def scan(x: Array, kind: str, axis: int | None, exclusive: bool, reverse: bool) -> Array:
    if axis is None:
        x, axis = x.reshape(-1), 0
    rows = np.moveaxis(x, axis, -1)[..., :: -1 if reverse else 1]
    combine = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[kind]
    totals = combine.accumulate(rows, axis=-1, dtype=x.dtype)
    if kind in ("max", "min") and x.dtype.kind == "f":  # NumPy does not order -0 below 0
        has_won = np.logical_or.accumulate((rows == 0) & (np.signbit(rows) == (kind == "min")), axis=-1)
        totals = np.where(totals == 0, np.where(has_won == (kind == "min"), -0.0, 0.0), totals).astype(x.dtype)
    if exclusive:
        totals = np.roll(totals, 1, axis=-1)
        totals[..., :1] = fold(kind, rows[..., :0], [rows.ndim - 1])
    return np.moveaxis(totals[..., :: -1 if reverse else 1], -1, axis)


def running_extreme(x: Array, kind: str, axis: int, reverse: bool) -> tuple[Array, Array]:
    """Returns the running max or min, and for each the index of the latest element that equals it or is NaN."""
    values = scan(x, kind, axis, False, reverse)
    positions, first = np.indices(x.shape)[axis], x.shape[axis] if reverse else 0
    marked = np.where((x == values) | (x != x), positions, first)
    return values, scan(marked, "min" if reverse else "max", axis, False, reverse)


def sort(x: Array, axis: int, descending: bool, keep: int | None) -> tuple[Array, Array]:
    """Returns the sorted values and their indices. As in NumPy, NaN is the greatest, and -0 equals 0."""
    rows = np.moveaxis(x, axis, -1)
    if descending:  # reversing both before and after keeps the sort stable
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    order = np.moveaxis(order[..., :keep], -1, axis)
    return np.take_along_axis(x, order, axis), order.astype(np.int32)


def sample(logits: Array, u: float, temperature: float, top_k: int, top_p: float) -> int:
    """Returns the token drawn from one row of logits, for a uniform random number `u`."""
    if temperature == 0:
        return int(np.argmax(logits))
    scaled = logits / temperature
    mass = softmax(scaled, 0)
    if np.isnan(mass).any():  # a row without a valid softmax still gives an index in range
        return int(np.argmax(logits))
    ascending = np.sort(scaled)
    if 0 < top_k < len(scaled):
        mass = np.where(scaled >= ascending[-top_k], mass, 0)
        mass /= mass.sum()
    mass_of_top = np.concatenate([[0], np.cumsum(np.sort(mass)[::-1])])
    likelier = len(scaled) - np.searchsorted(ascending, scaled, side="right")
    mass = np.where((mass_of_top[likelier] < top_p) | (likelier == 0), mass, 0)
    running = np.cumsum(mass)
    beyond = np.flatnonzero((running > u * running[-1]) & (mass > 0))
    return int(beyond[0] if len(beyond) else np.flatnonzero(mass)[-1])
