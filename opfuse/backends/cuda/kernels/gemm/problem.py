"""Brings a matmul of any rank, batching and strides into the one form that the GEMM kernels take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import View, merge_axes
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm.source import body_name
from opfuse.backends.cuda.kernels.gemm.tiles import Mixing, Tiling
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel import SLOT_AXIS, GemmSpec, PartSpec
from opfuse.support.elements import Element

_TILE_ROWS = 128


class ExtraStrides(Struct):
    """What an epilogue operand needs besides its four strides."""

    head: int = 0  # the stride between heads
    slot: int = 0  # the stride between the slots of a scattered output
    slots: int = 0  # how many of those there are
    sequence: int = 0  # what each sequence adds to the stride between rows, in a batch that was merged into m

    @property
    def strides(self) -> tuple[int, ...]:
        return self.head, self.slot, self.sequence


@dataclass(frozen=True)
class Problem:
    """A batched GEMM with its epilogue. Every view has two batch axes, and then two matrix axes."""

    name: str
    source: str
    result: Element  # of the matmul, before the epilogue
    a: View  # [., ., m, k]
    b: Sequence[View]  # [., ., n, k]; two for a dual GEMM
    inputs: Sequence[View]  # [., ., m, n]; with heads, the last stride is that within a head
    outputs: Sequence[View]
    body: str = "Body"
    head: int = 0  # the number of columns in a head, or 0
    partner: int = 0  # the distance between the columns that the epilogue pairs, or 0
    scattered: Sequence[int] = ()  # this and `extras` refer to positions in `operands`
    extras: Mapping[int, ExtraStrides] = field(default_factory=dict)
    folds: int = 0  # the number of sums that the epilogue takes over each head
    sequence: int = 1  # the rows after which `ExtraStrides.sequence` applies
    unmerged_a: View | None = None  # A as a batch with gaps, if its matrices make up m. Then `a` only has the shape

    @property
    def domain(self) -> tuple[int, ...]:
        return (*self.a.shape[:3], self.b[0].shape[2])

    @property
    def k(self) -> int:
        return self.a.shape[3]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.domain) * self.k * len(self.b)

    @property
    def own_bytes(self) -> int:
        """The bytes that it must read and write, without those of A, which the problems of one op share."""
        points = math.prod(self.domain)
        moved = (
            view.element.bytes_for(points) if number in self.scattered else view.distinct_bytes
            for number, view in enumerate(self.operands)
        )
        return sum(moved) + sum(view.distinct_bytes for view in self.b)

    @property
    def operands(self) -> list[View]:
        return [*self.inputs, *self.outputs]

    def extra(self, operand: int) -> ExtraStrides:
        return self.extras.get(operand, ExtraStrides())

    def is_matrix(self, operand: int) -> bool:
        """Whether the operand is an ordinary strided matrix: not scattered, and with no gaps in its rows or columns."""
        extra, stride = self.extra(operand), self.operands[operand].strides[3]
        return operand not in self.scattered and extra.head == self.head * stride and not extra.sequence

    @property
    def mixing(self) -> Mixing | None:
        """How the epilogue reads the accumulators of other columns, if it does."""
        is_whole = self.folds or (self.partner and self.head % (2 * self.partner))
        return Mixing(self.partner, self.head if is_whole else 0) if self.partner or self.folds else None

    @property
    def is_elementwise(self) -> bool:
        """Whether the epilogue treats all points alike, so that the product may be reshaped or transposed."""
        return not (self.head or self.partner or self.scattered)

    def tile_shape(self, tiling: Tiling) -> str:
        """Returns the C++ type that tells the scheduler, the main loop and the epilogue what a tile is."""
        schedule = tiling.ping_pong, tiling.decoders
        return instance("GemmTileShape", tiling.m, tiling.n, len(self.b), self.partner, *schedule)

    def swapped(self) -> "Problem":
        """Returns the same work as the transposed product, in which A and B change places."""
        (b,) = self.b
        inputs, outputs = ([view.transposed() for view in views] for views in (self.inputs, self.outputs))
        return replace(self, a=b, b=[self.a], inputs=inputs, outputs=outputs)

    def with_batch_in_rows(self) -> "Problem | None":
        """Returns the same work as one tall product, if only the gaps between A's matrices keep the batch apart."""
        outer, inner, m, _ = self.domain
        if outer * inner == 1 or not self.is_elementwise or any(any(view.strides[:2]) for view in self.b):
            return None
        merged = merge_axes(self.operands, 0, 3)
        if len(merged[0].shape) > 2:
            return None
        operands, rows = [view.broadcast((1, 1, *view.shape)) for view in merged], outer * inner * m
        return replace(
            self,
            a=replace(self.a, shape=(1, 1, rows, self.k)),
            b=[view.unbroadcast(2) for view in self.b],
            inputs=operands[: len(self.inputs)],
            outputs=operands[len(self.inputs) :],
            unmerged_a=self.a,
        )


def problems_of(plan: Plan, kernel: Kernel[GemmSpec]) -> list[Problem]:
    """Returns a problem for each part of the kernel whose result is not empty."""
    problems = [_normalize(plan, kernel, part, may_fold=True) for part in kernel.spec.parts]
    if len({problem.domain[:3] for problem in problems}) > 1:  # only problems with the same rows can share a launch
        problems = [_normalize(plan, kernel, part, may_fold=False) for part in kernel.spec.parts]
    return [problem for problem in problems if 0 not in problem.domain]


def _epilogue_views(kernel: Kernel[GemmSpec], part: PartSpec) -> tuple[list[View], dict[int, ExtraStrides]]:
    """Returns the part's inputs and outputs in the shape of its matmul's result, and their extra strides."""
    given, head = [*kernel.tensors(), *kernel.outputs], part.head
    a, b = given[0].shape, given[part.b[0]].shape
    shape = (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    domain = (*shape[:-1], shape[-1] // head, head) if head else shape
    views, extras = [], {}
    for number, view in enumerate(given[each] for each in (*part.inputs, *part.outputs)):
        extra = ExtraStrides()
        if number - len(part.inputs) in part.scattered:
            axes = part.scatter_axes[part.scattered.index(number - len(part.inputs))]
            strides = dict(zip(axes, view.strides, strict=True))
            extra = ExtraStrides(slot=strides[SLOT_AXIS], slots=view.shape[axes.index(SLOT_AXIS)])
            view = replace(view, shape=domain, strides=tuple(strides.get(axis, 0) for axis in range(len(domain))))
        view = view.broadcast(domain)
        if head:
            *leading, across_heads, within = view.strides
            extra = replace(extra, head=across_heads if shape[-1] > head else head * within)
            view = replace(view, shape=shape, strides=(*leading, within))
        views.append(view)
        extras[number] = extra
    return views, extras


def _normalize(plan: Plan, kernel: Kernel[GemmSpec], part: PartSpec, may_fold: bool) -> Problem:
    a, weights = kernel.tensors()[0], [kernel.tensors()[number] for number in part.b]
    results, extras = _epilogue_views(kernel, part)
    if len(weights[0].shape) == 1:
        weights = [view.with_axis(1) for view in weights]
        results = [view.with_axis(len(view.shape)) for view in results]
    if len(a.shape) == 1:
        a, results = a.with_axis(0), [view.with_axis(len(view.shape) - 1) for view in results]
    batch = results[0].shape[:-2]
    a_and_b = [view.broadcast((*batch, *view.shape[-2:])) for view in (a, *(b.transposed() for b in weights))]
    views = merge_axes([*a_and_b, *results], 0, len(batch))

    reads = len(views) - len(part.outputs)
    if len(views[0].shape) > 4:  # broadcasts that alternate over three batch axes or more
        views[:reads] = [plan.contiguous_copy(view) if any(view.strides[:-2]) else view for view in views[:reads]]
        views = merge_axes(views, 0, len(views[0].shape) - 2)
    sequence, gaps = views[0].shape[-2], [_gap_between_sequences(view) for view in views[len(a_and_b) :]]
    # Rope's tables and a cache's rows have gaps. They cost an operand TMA, which is worth it to fill the tiles.
    allows_gaps = part.head > 0 and sequence % _TILE_ROWS != 0 and math.prod(views[0].shape[-3:-1]) < 2**31
    is_folded = may_fold and _can_fold_batch(views[0], views[1 : len(a_and_b)]) and (allows_gaps or not any(gaps))
    if is_folded:
        views = [_batch_in_rows(view, is_weight=0 < number < len(a_and_b)) for number, view in enumerate(views)]
        extras = {number: replace(extra, sequence=gaps[number]) for number, extra in extras.items()}
    views = [view.broadcast((1,) * (4 - len(view.shape)) + view.shape) for view in views]
    a, b, inputs, outputs = views[0], views[1 : len(a_and_b)], views[len(a_and_b) : reads], views[reads:]
    body, scattered = body_name(kernel.spec.parts.index(part)), [len(part.inputs) + own for own in part.scattered]
    epilogue = (inputs, outputs, body, part.head, part.partner, scattered, extras, part.folds)
    return Problem(
        kernel.name, kernel.source, kernel.spec.accumulator, a, b, *epilogue, sequence if is_folded and any(gaps) else 1
    )


def _gap_between_sequences(view: View) -> int:
    """Returns how far each matrix of the inner batch axis starts past where the rows of the one before would go on."""
    (batches, rows), (across, down) = view.shape[-3:-1], view.strides[-3:-1]
    return 0 if 1 in (batches, rows) else across - rows * down


def _can_fold_batch(a: View, weights: Sequence[View]) -> bool:
    """Whether the inner batch axis may merge into m, which fills tiles better. B must not vary along it."""
    return not _gap_between_sequences(a) and not any(view.strides[-3] for view in weights)


def _batch_in_rows(view: View, is_weight: bool) -> View:
    (*outer, batches, rows, columns), (*between, across, down, along) = view.shape, view.strides
    if not is_weight:
        rows, down = batches * rows, across if rows == 1 else down
    return replace(view, shape=(*outer, rows, columns), strides=(*between, down, along))
