"""A scatter in the form that its kernels take."""

import math
from dataclasses import dataclass, replace

from opfuse.backends.base.plan import Plan
from opfuse.backends.base.views import View
from opfuse.support.elements import Kind

MAX_MARKED = 64  # indices for each thread


def marked_per_thread(length: int, threads: int) -> int:
    """Returns how many indices each thread of a block has marks for, of the counts that marks.cuh can unroll."""
    return next(count for count in (2, 4, 6, 8, 12, 16, 24, 32, 48, MAX_MARKED) if count * threads >= length)


@dataclass(frozen=True)
class Scatter:
    """The indices are broadcast to the updates, and pick rows of `out`.

    Every operand is [batches, rows, columns]. Until it is `flattened`, the batches and the columns may be several axes.
    """

    name: str
    source: str
    kind: str
    x: View
    indices: View | None  # None if they are all 0
    updates: View
    out: View
    axis: int = 1

    @property
    def rows(self) -> int:
        return self.out.shape[self.axis]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The batches, the rows and the columns of the updates."""
        shape = self.updates.shape
        return math.prod(shape[: self.axis]), shape[self.axis], math.prod(shape[self.axis + 1 :])

    @property
    def moves_rows(self) -> bool:
        """Whether all of a row's columns have the same index."""
        return self.indices is not None and not any(self.indices.strides[self.axis + 1 :])

    def flattened(self, plan: Plan) -> "Scatter":
        """Returns the scatter with three axes. That copies an operand whose strides do not allow it."""
        assert self.indices is not None
        batches, _, columns = self.sizes
        x = self.x if self.x.reshaped([batches, self.rows, columns]) else plan.copy(self.x, self.out)
        x, indices, updates, out = (
            plan.reshape(view, [batches, view.shape[self.axis], columns])
            for view in (x, self.indices, self.updates, self.out)
        )
        return replace(self, x=x, indices=indices, updates=updates, out=out, axis=1)

    def loads_early(self, plan: Plan) -> bool:
        """Whether the next launch may read the indices and the updates while the one before it still runs."""
        return all(plan.is_settled(view) for view in (self.indices, self.updates) if view)

    @property
    def has_accumulator(self) -> bool:
        """Whether accumulators.cuh can combine the terms in any order. f64 is too wide for a fixed-point sum."""
        of = self.x.element
        return self.kind != "prod" and (self.kind != "sum" or of.kind is not Kind.FLOAT or of.bits <= 32)

    @property
    def has_atomics(self) -> bool:
        """Whether one atomic instruction combines a term, with the same outcome in any order."""
        return self.kind != "prod" and self.x.element.kind is Kind.INTEGER and self.x.element.size >= 4

    @property
    def passes(self) -> int:
        """How many times an accumulator takes each term: twice for a sum in fixed point."""
        return 2 if self.kind == "sum" and self.x.element.kind is Kind.FLOAT else 1

    @property
    def cell_bytes(self) -> int:
        """The size of an accumulator."""
        return 12 if self.passes == 2 else max(self.x.element.size, 4)

    @property
    def fixed_point_bits(self) -> int:
        """The bits of a term, such that 64 hold the sum of them all."""
        return 62 - self.updates.shape[1].bit_length()

    @property
    def distinct_indices(self) -> View:
        """The indices without their broadcast along the batches and the columns."""
        indices = self.indices
        assert indices is not None
        for axis in (0, 2):
            indices = indices if indices.strides[axis] else indices.sliced(axis, slice(1))
        return indices

    @property
    def copied_bytes(self) -> int:
        """What a strategy that works in place must first copy from x."""
        return 0 if self.x == self.out else self.out.distinct_bytes

    @property
    def has_short_offsets(self) -> bool:
        """Whether 32 bits can number the elements of each operand, and hold any offset into it."""
        views = (view for view in (self.x, self.indices, self.updates, self.out) if view)
        spans = (sum(size * abs(step) for size, step in zip(x.shape, x.strides, strict=True)) for x in views)
        return max(self.updates.count, self.out.count, *spans) < 2**31 - 2**16
