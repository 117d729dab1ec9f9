"""Plans the launches of kernel.reduce."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.reduce.cost import estimate
from opfuse.backends.cuda.kernels.reduce.groups import plan_rows_then_groups
from opfuse.backends.cuda.kernels.reduce.layout import (
    RowLayout,
    in_pieces,
    largest_of,
    out_of_order,
    rows_of,
    staged,
    vectorised,
)
from opfuse.backends.cuda.kernels.reduce.schedule import Problem, Schedule, candidates
from opfuse.backends.cuda.kernels.reduce.source import reduce_source
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import ReduceSpec
from opfuse.support.elements import I64

_HEADER = "kernels/reduce/reduce.cuh"
_COMBINE_THREADS = 256


class ReduceParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    grid: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the sizes, with the axis of the vectors counted in them
    length: int  # of that axis, in points
    rows: int
    vectors: int  # along one row
    splits: int
    pieces: Divisor  # how many neighbouring rows share their totals
    states: Annotated[View | None, "void*"]  # of one pass, for each split of each row
    totals: Annotated[View | None, "void*"]  # of the earlier passes, for each row


class CombineParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[int], "i64[AXES - 1]"]
    rows: int
    splits: int
    states: Annotated[View, "void*"]
    totals: Annotated[View, "void*"]


def plan_reduce(plan: Plan, kernel: Kernel[ReduceSpec]) -> None:
    """Plans the reduction, with transposing copies for any large operand that is contiguous along another axis."""
    order, strays = out_of_order(domain := Domain.of(kernel))

    def in_order(x: View) -> View:
        return plan.allocate([domain.shape[axis] for axis in order], x.element).permuted(
            sorted(order, key=order.__getitem__)
        )

    inputs = [
        plan.copy(x.broadcast(domain.shape), in_order(x)) if number in strays and isinstance(x, View) else x
        for number, x in enumerate(kernel.inputs[: kernel.spec.inputs])
    ]
    outputs = [in_order(x) if number in strays else x for number, x in enumerate(kernel.outputs, len(inputs))]
    _plan_rows(plan, replace(kernel, inputs=[*inputs, *kernel.inputs[len(inputs) :]], outputs=outputs))
    for written, wanted in zip(outputs, kernel.outputs, strict=True):
        if written is not wanted:
            plan.copy(written, wanted)


def _plan_rows(plan: Plan, kernel: Kernel[ReduceSpec]) -> None:
    spec, rows = kernel.spec, rows_of(kernel)
    layout = vectorised(in_pieces(rows, spec) or rows, spec)
    layout = staged(layout) or layout
    problem = _problem(layout, spec)
    chosen = choose(problem, plan.device)

    def launch(suffix: str, step: int | str, states: View | None = None, totals: View | None = None) -> None:
        plan.launch(
            kernel.name + suffix,
            _HEADER,
            kernel.source,
            _instance(layout, problem, chosen, step),
            blocks=chosen.blocks(problem),
            threads=chosen.threads,
            cluster=chosen.cluster,
            params=ReduceParams(
                operands=Operands.of(layout.domain.operands, layout.domain.rank),
                grid=[Divisor.of(max(size, 1)) for size in layout.sizes],
                length=layout.domain.shape[layout.cut.axis],
                rows=layout.rows,
                vectors=layout.vectors,
                splits=chosen.splits,
                pieces=Divisor.of(layout.pieces),
                states=states,
                totals=totals,
            ),
        )

    if not chosen.splits:
        launch("", "ALL_PASSES")
        return
    # A fold's state takes at most 16 bytes, and its total 8.
    states = plan.allocate([rows.rows, layout.pieces * chosen.splits, 2 * spec.folds], I64)
    totals = plan.allocate([rows.rows, spec.folds + 1], I64)
    for step in range(spec.passes):
        launch("_split", step, states, totals)
        _plan_combine(plan, kernel, rows, step, states, totals)
    if problem.writes_points:
        launch("_write", spec.passes, totals=totals)


def choose(problem: Problem, device: DeviceInfo) -> Schedule:
    return min(candidates(problem, device), key=lambda each: estimate(problem, each, device))


def _problem(layout: RowLayout, spec: ReduceSpec) -> Problem:
    domain, width, points = layout.domain, layout.cut.width, math.prod(layout.domain.shape)
    views = {number: x for number, x in enumerate(domain.operands) if isinstance(x, View)}
    gathered = [x for number, x in views.items() if number not in domain.pointwise]
    held = [*gathered, *(views[number] for number in spec.folded if any(views[number].strides[layout.outer :]))]
    return Problem(
        columns=layout.columns,
        rows=layout.rows,
        vectors=layout.vectors,
        adjacent=layout.sizes[layout.cut.axis],
        width=width,
        vector_bytes=largest_of(domain).element.bytes_for(width),
        held_bytes=sum(x.element.bytes_for(width) for x in held),
        staged_bytes=sum(views[number].element.size for number in layout.staged),
        folded_bytes=sum(min(x.distinct_bytes, x.element.bytes_for(points)) for x in held),
        moved_bytes=domain.moved_bytes,
        folds=spec.folds,
        passes=spec.passes,
        writes_points=len(spec.per_row) < len(domain.operands) - domain.inputs,
        must_split=layout.pieces > 1,
    )


def _instance(layout: RowLayout, problem: Problem, chosen: Schedule, step: int | str) -> str:
    domain, index = layout.domain, layout.domain.index_type.replace("u", "i")
    axes = (layout.outer, len(domain.shape), domain.rank, index, layout.cut.source(domain, layout.loads))
    staged_mask = sum(1 << number for number in layout.staged)
    tile = (chosen.threads, chosen.row_threads, chosen.depth, chosen.vectors, chosen.is_resident, chosen.cluster)
    return instance("Reduce", "Body", *axes, staged_mask, *tile, chosen.blocks_per_sm(problem), step)


def _plan_combine(
    plan: Plan, kernel: Kernel[ReduceSpec], rows: RowLayout, step: int, states: View, totals: View
) -> None:
    domain, (count, splits, _) = rows.domain, states.shape
    row_threads = min(power_of_two(ceil_div(splits, 4)), _COMBINE_THREADS)
    plan.launch(
        f"{kernel.name}_combine",
        _HEADER,
        kernel.source,
        instance("CombineSplits", "Body", rows.outer + 1, domain.rank, row_threads, step),
        blocks=ceil_div(count * row_threads, _COMBINE_THREADS),
        threads=_COMBINE_THREADS,
        params=CombineParams(
            operands=Operands.of(domain.operands, domain.rank),
            sizes=domain.shape[: rows.outer],
            rows=count,
            splits=splits,
            states=states,
            totals=totals,
        ),
    )


REDUCE = Family(ReduceSpec, reduce_source, plan_reduce, plan_rows_then_groups)
