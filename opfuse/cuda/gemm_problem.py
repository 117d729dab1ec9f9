"""Brings a matmul of any rank, batching and strides into the one form that the GEMM kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opfuse.cuda.maps import contiguous_copy
from opfuse.cuda.plan import Kernel, Plan, Word, operands_words
from opfuse.cuda.views import View, merge_axes


@dataclass(frozen=True)
class Problem:
    """A GemmProblem of gemm.cuh. Every view has two batch axes, and then two more."""

    name: str
    source: str
    a: View  # [., ., m, k]
    b: Sequence[View]  # [., ., n, k]
    inputs: Sequence[View]  # [., ., m, n]
    outputs: Sequence[View]

    @property
    def domain(self) -> tuple[int, ...]:
        return (*self.a.shape[:3], self.b[0].shape[2])

    @property
    def k(self) -> int:
        return self.a.shape[3]

    def words(self, splits: int = 1, k_per_split: int | None = None) -> list[Word]:
        views = [self.a, *self.b, *self.inputs, *self.outputs]
        return [*self.domain, self.k, splits, k_per_split or self.k, *operands_words(views, 4)]


def normalize(plan: Plan, kernel: Kernel) -> Problem:
    products = kernel.settings["products"]
    a, *rest = kernel.tensors()
    weights = rest[:products]
    results = [view.broadcast(kernel.outputs[0].shape) for view in (*rest[products:], *kernel.outputs)]
    if len(weights[0].shape) == 1:
        weights = [view.with_axis(1) for view in weights]
        results = [view.with_axis(len(view.shape)) for view in results]
    if len(a.shape) == 1:
        a, results = a.with_axis(0), [view.with_axis(len(view.shape) - 1) for view in results]
    batch = results[0].shape[:-2]
    factors = [view.broadcast((*batch, *view.shape[-2:])) for view in (a, *(b.transposed() for b in weights))]
    views = merge_axes([*factors, *results], 0, len(batch))

    if len(views[0].shape) > 4:  # broadcasts that alternate over three batch axes or more
        reads = len(views) - len(kernel.outputs)
        views[:reads] = [contiguous_copy(plan, view) if any(view.strides[:-2]) else view for view in views[:reads]]
        views = merge_axes(views, 0, len(views[0].shape) - 2)
    views = _fold_batch_into_rows(views, products)
    a, *rest = (view.broadcast((1,) * (4 - len(view.shape)) + view.shape) for view in views)
    first_output = len(rest) - len(kernel.outputs)
    return Problem(
        kernel.name,
        kernel.source,
        a,
        rest[:products],
        rest[products:first_output],
        rest[first_output:],
    )


def _fold_batch_into_rows(views: list[View], products: int) -> list[View]:
    """Where the inner batch shares its weights, taller matrices fill the tiles better."""
    a, weights, results = views[0], views[1 : 1 + products], views[1 + products :]
    inner = len(a.shape) - 3
    folded = merge_axes([a, *results], inner, inner + 2)
    if len(folded[0].shape) == len(a.shape) or any(view.strides[inner] for view in weights):
        return views
    weights = [
        replace(view, shape=view.shape[:inner] + view.shape[-2:], strides=view.strides[:inner] + view.strides[-2:])
        for view in weights
    ]
    return [folded[0], *weights, *folded[1:]]
