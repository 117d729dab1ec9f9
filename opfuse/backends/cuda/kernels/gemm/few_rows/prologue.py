"""The host side of prologue.cuh: how the few-row GEMM gets A."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.few_rows.configs import THREADS, rounded_rows
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.params import Operand, Operands, Struct
from opfuse.dialects.kernel import ReduceSpec

_MAX_POINTS = 32  # for each thread. Every block repeats the work, so with more a launch of its own is quicker
_MAX_HELD_BYTES = 256  # of the reduction's inputs, in a thread's registers
_MAX_FOLDS = 4  # whose states, of up to 16 bytes each, have room in shared memory


class CopiedAParams(Struct):
    a: Annotated[Operand, "Operand<2>"]


class ReducedAParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    rows: int
    length: int


def matrix(view: View) -> View:
    """Returns an operand of a problem that has no batch, without its batch axes."""
    return replace(view, shape=view.shape[2:], strides=view.strides[2:])


def copied(a: View) -> Component:
    return Component(instance("CopiedA", "Shape"), CopiedAParams(a=Operand.of(matrix(a), 2)))


def reduced(producer: Kernel[ReduceSpec], problems: Sequence[Problem]) -> Component | None:
    """Returns the prologue that runs the reduction, or None if it is not along the rows of A or is too large."""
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
    if a not in written or spec.per_row or spec.folds > _MAX_FOLDS or domain.index_type != "u32":
        return None
    width = domain.max_vector_width()
    vectors = ceil_div(k * rounded_rows(rows), THREADS * width)
    held = vectors * sum(view.element.bytes_for(width) for view in domain.views[: -len(written)])
    if (
        vectors * width > _MAX_POINTS
        or held > _MAX_HELD_BYTES
        or not domain.is_vectorised(width)
        or _would_race(producer, problems)
    ):
        return None
    axes = row_axis, len(domain.shape), domain.rank
    return Component(
        instance("ReducedA", "Shape", "prologue::Body", written.index(a), *axes, domain.access_modes(width), vectors),
        ReducedAParams(operands=Operands.of(domain.operands, domain.rank), rows=rows, length=k),
        source=f"namespace prologue {{\n{producer.source}\n}}\n",
    )


def _would_race(producer: Kernel[ReduceSpec], problems: Sequence[Problem]) -> bool:
    """Whether, in one launch, some block could read a buffer that another block writes."""
    read = [*producer.tensors(), *(view for each in problems for view in (*each.b, *each.inputs))]
    stored, products = producer.outputs, [view for each in problems for view in each.outputs]
    return _share_buffer(stored, [*read, *products]) or _share_buffer(products, producer.tensors())


def _share_buffer(first: Sequence[View], second: Sequence[View]) -> bool:
    return not {view.buffer for view in first}.isdisjoint(view.buffer for view in second)
