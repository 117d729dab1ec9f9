"""How the segmented reduction of segments.cuh covers a row."""

from opfuse.backends.base.plan import ceil_div
from opfuse.backends.base.views import ALIGNMENT, View

_STRIP_BYTES, _MAX_LANES = 512, 128


def vector_width(updates: View, out: View) -> int:
    """Returns how many columns a thread takes: the most that it can access at once in every row."""
    width = min(ALIGNMENT // out.element.size, 8)
    while width > 1 and (
        out.shape[2] % width or not all(view.has_aligned_rows(view.element.bytes_for(width)) for view in (updates, out))
    ):
        width //= 2
    return width


def row_lanes(vectors: int, vector_bytes: int) -> int:
    """Returns how many threads lie side by side in a row of this many vectors."""
    return ceil_div(vectors, ceil_div(vectors, min(_STRIP_BYTES // vector_bytes, _MAX_LANES)))
