"""A scatter in the form that its kernels take."""

from dataclasses import dataclass

from opfuse.backends.base.views import View


@dataclass(frozen=True)
class Scatter:
    """Every operand is [batches, rows, columns]. The indices are broadcast to the updates, and pick rows of `out`."""

    name: str
    source: str
    kind: str
    x: View
    indices: View | None  # None if they are all 0
    updates: View
    out: View
