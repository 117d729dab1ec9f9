"""The reference for reductions over sliding windows."""

import itertools
from collections.abc import Sequence

import numpy as np

from opfuse.dialects.opf.windows import Window
from opfuse.reference.numerics import fold, load, widen
from opfuse.support.elements import Array, Element


def reduce_window(x: Array, weights: Array | None, kind: str, windows: Sequence[Window], of: Element) -> Array:
    """Folds in one tap at a time, for all the windows at once. A sum is taken in the element type `of`."""
    x, shape = widen(x, of) if kind == "sum" else x, list(x.shape)
    for window in windows:
        shape[window.axis] = int(window.places(shape[window.axis]))  # type: ignore[arg-type]
    places, extreme = np.indices(shape, sparse=True), kind.removeprefix("arg")
    identity = fold(extreme, np.zeros(0, x.dtype), [0])[0]
    total, position = np.full(shape, identity), np.full(shape, -1)
    for number, taps in enumerate(itertools.product(*(range(window.size) for window in windows))):
        at, inside, weight = list(places), np.array(True), weights
        for window, tap in zip(windows, taps, strict=True):
            own = at[window.axis] = places[window.axis] * window.stride + tap * window.dilation - window.before
            inside = inside & (own >= 0) & (own < x.shape[window.axis])
            weight = None if weight is None else weight.take([tap], window.axis)
        term = np.where(inside, load(x, at), identity)
        is_new_best = (position < 0) | (term > total) | ((term != term) & (total == total))
        position = np.where(inside & is_new_best, number, position)
        total = fold(extreme, np.stack([total, term if weight is None else term * weight]), [0])[0]
    return np.maximum(position, 0) if kind == "argmax" else total
