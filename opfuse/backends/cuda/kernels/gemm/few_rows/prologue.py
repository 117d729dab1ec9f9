"""The host side of prologue.cuh: how the few-row GEMM gets A."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.few_rows.configs import LINE_BYTES, THREADS, rounded_rows
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.reduce.groups import HeldRowParams
from opfuse.backends.cuda.params import Operand, Operands, Struct
from opfuse.dialects.kernel import ReduceSpec

_MAX_POINTS = 32  # for each thread. Every block repeats the work, so with more a launch of its own is quicker
_MAX_GROUPED_POINTS = 64  # the same, where groups of points need nothing from each other
_MAX_HELD_BYTES = 256  # of the reduction's inputs, in a thread's registers
_MAX_FOLDS = 4  # whose states, of up to 16 bytes each, have room in shared memory


class CopiedAParams(Struct):
    a: Annotated[Operand, "Operand<2>"]


class ReducedAParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    rows: int
    length: int


class QuantisedAParams(Struct):
    groups: Annotated[HeldRowParams, "typename Group::Params"]
    k_blocks: int


def matrix(view: View) -> View:
    """Returns an operand of a problem that has no batch, without its batch axes."""
    return replace(view, shape=view.shape[2:], strides=view.strides[2:])


def copied(a: View) -> Component:
    return Component(instance("CopiedA", "Shape"), CopiedAParams(a=Operand.of(matrix(a), 2)))


def reduced(producer: Kernel[ReduceSpec], problems: Sequence[Problem], scales: Sequence[View] = ()) -> Component | None:
    """Returns the prologue that runs the reduction, or None if it is not along the rows of A or is too large.

    `scales` is what the main loop reads besides A and B.
    """
    spec, a = producer.spec, matrix(problems[0].a)
    domain, _ = Domain.of(producer).as_rows(spec.axes)
    (rows, k), last = a.shape, len(domain.shape) - 1
    row_axis = domain.shape.index(rows) if rows in domain.shape[:last] else 0
    if domain.shape != (*(rows if axis == row_axis else 1 for axis in range(last)), k):
        return None
    written = [
        replace(view, shape=a.shape, strides=(view.strides[row_axis], view.strides[last]))
        for view in domain.views[len(domain.views) - len(producer.outputs) :]
    ]
    if a not in written or written.index(a) in spec.per_row or spec.folds > _MAX_FOLDS or domain.index_type != "u32":
        return None
    width = _vector_width(domain)
    vectors = ceil_div(k * rounded_rows(rows), THREADS * width)
    held = vectors * sum(view.element.bytes_for(width) for view in domain.views[: -len(written)])
    if (
        vectors * width > _MAX_POINTS
        or held > _MAX_HELD_BYTES
        or not domain.is_vectorised(width)
        or _would_race(producer, problems, scales, spec.per_row)
    ):
        return None
    axes = row_axis, len(domain.shape), domain.rank
    return Component(
        instance("ReducedA", "Shape", "prologue::Body", written.index(a), *axes, domain.access_modes(width), vectors),
        ReducedAParams(operands=Operands.of(domain.operands, domain.rank), rows=rows, length=k),
        source=f"namespace prologue {{\n{producer.source}\n}}\n",
    )


def quantised(
    producer: Kernel[ReduceSpec], problems: Sequence[Problem], of_a: View, of_b: Sequence[View], k_per_split: int
) -> Component | None:
    """Returns the prologue that runs the reduction, if that makes A's codes and scales, `of_a`, a k-block at a time."""
    spec, a = producer.spec, matrix(problems[0].a)
    domain, outer = Domain.of(producer).as_rows(spec.axes)
    if domain.shape[outer:] != (LINE_BYTES,) or spec.coordinates or spec.loads or domain.index_type != "u32":
        return None

    def number_of(wanted: View, per_row: bool) -> int | None:
        for number, view in enumerate(domain.views[-len(producer.outputs) :]):
            whole = view.sliced(outer, slice(1)) if per_row else view
            is_alike = (number in spec.per_row) == per_row and whole.count == wanted.count
            if is_alike and whole.reshaped(wanted.shape) == wanted:
                return number
        return None

    codes, scales, width = number_of(a, False), number_of(of_a, True), _vector_width(domain)
    turns = ceil_div(k_per_split * rounded_rows(a.shape[0]), THREADS * width)
    held = turns * sum(view.element.bytes_for(width) for view in domain.views[: -len(producer.outputs)])
    is_small = width >= 4 and turns * width <= _MAX_GROUPED_POINTS and held <= _MAX_HELD_BYTES
    if None in (codes, scales) or not is_small or not domain.is_vectorised(width):
        return None
    if _would_race(producer, problems, of_b):
        return None
    layout = len(domain.shape), domain.rank, domain.access_modes(width)
    sizes, operands = list(map(Divisor.of, domain.shape[:-1])), Operands.of(domain.operands, domain.rank)
    groups = HeldRowParams(operands=operands, sizes=sizes, length=LINE_BYTES)
    return Component(
        instance("QuantisedA", "Shape", instance("HeldRow", "prologue::Body", *layout, 1, 0), codes, scales, turns),
        QuantisedAParams(groups=groups, k_blocks=of_a.shape[1]),
        source=f"namespace prologue {{\n{producer.source}\n}}\n",
    )


def _vector_width(domain: Domain) -> int:
    return min(ALIGNMENT // max(view.element.size for view in domain.views if view.strides[-1]), 8)


def _would_race(
    producer: Kernel[ReduceSpec], problems: Sequence[Problem], scales: Sequence[View], by_all: Sequence[int] = ()
) -> bool:
    """Whether, in one launch, some block could read a buffer that another block writes.

    Every block stores the outputs `by_all` for itself, before its epilogue reads anything.
    """
    read = [*producer.tensors(), *scales, *(view for each in problems for view in each.b)]
    stored, products = producer.outputs, [view for each in problems for view in each.outputs]
    by_one = [view for number, view in enumerate(stored) if number not in by_all]
    return (
        _share_buffer(stored, [*read, *products])
        or _share_buffer(by_one, [view for each in problems for view in each.inputs])
        or _share_buffer(products, producer.tensors())
    )


def _share_buffer(first: Sequence[View], second: Sequence[View]) -> bool:
    return not {view.buffer for view in first}.isdisjoint(view.buffer for view in second)
