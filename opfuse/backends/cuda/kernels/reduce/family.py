"""Plans the launches of kernel.reduce."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.map.tiling import TileOrder, large_accesses
from opfuse.backends.cuda.kernels.reduce.cost import copy_time, estimate
from opfuse.backends.cuda.kernels.reduce.groups import plan_rows_then_groups
from opfuse.backends.cuda.kernels.reduce.layout import (
    MAX_WIDTH,
    RowLayout,
    in_pieces,
    largest_of,
    out_of_order,
    rows_of,
    staged,
    vectorised,
)
from opfuse.backends.cuda.kernels.reduce.schedule import Crossed, Problem, Schedule, candidates
from opfuse.backends.cuda.kernels.reduce.source import reduce_source
from opfuse.backends.cuda.kernels.reduce.unrolled import UnrolledRows
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import ReduceSpec
from opfuse.support.elements import I64, Element

_HEADER = "kernels/reduce/reduce.cuh"
_COMBINE_THREADS = 256
_SMALL_POINTS = 1 << 17
_SHORT_ROWS, _SHORTEST_ROWS = 8, 3  # their lengths


class ReduceParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    grid: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the sizes, with the axis of the vectors counted in them
    length: int  # of that axis, in points
    gap: int  # between the rows of staged inputs
    rows: int
    vectors: int  # along one row
    tiles: TileOrder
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


class _Choice(NamedTuple):
    time: float
    rows: RowLayout  # with scalar accesses, and whole rows
    layout: RowLayout
    problem: Problem
    schedule: Schedule


def plan_reduce(plan: Plan, kernel: Kernel[ReduceSpec]) -> None:
    """Plans the reduction.

    A large operand that lies across the others is copied, if that beats scalar accesses. Very short rows run as a map
    instead, which transposes as it goes.
    """
    direct, (order, strays) = _best(kernel, plan.device), out_of_order(domain := Domain.of(kernel))
    if _is_mostly_transposing(direct) and (unrolled := UnrolledRows.of(kernel)):
        unrolled.add_to(plan, kernel)
        return
    if not strays:
        _plan_rows(plan, kernel, direct)
        return
    given, shape = [*kernel.inputs[: domain.inputs], *kernel.outputs], [domain.shape[axis] for axis in order]
    moved = {number: x for number, x in enumerate(given) if number in strays and isinstance(x, View)}

    def reordered(allocate: Callable[[Sequence[int], Element], View]) -> tuple[Kernel[ReduceSpec], dict[int, View]]:
        new = {n: allocate(shape, x.element).permuted(sorted(order, key=order.__getitem__)) for n, x in moved.items()}
        inputs = [new.get(number, x) if number < domain.inputs else x for number, x in enumerate(kernel.inputs)]
        outputs = [new.get(number, x) for number, x in enumerate(kernel.outputs, domain.inputs)]
        return replace(kernel, inputs=inputs, outputs=outputs), new

    trial, _ = reordered(Plan(plan.device, plan.copy_kernel).allocate)
    copies = sum(copy_time(x.distinct_bytes, plan.device) for x in moved.values())
    if direct.time <= _best(trial, plan.device).time + copies:
        _plan_rows(plan, kernel, direct)
        return
    if direct.rows.length <= _SHORTEST_ROWS and (unrolled := UnrolledRows.of(kernel)):
        unrolled.add_to(plan, kernel)
        return
    kernel, temporaries = reordered(plan.allocate)
    for number in filter(lambda number: number < domain.inputs, moved):
        plan.copy(moved[number].broadcast(domain.shape), temporaries[number])
    _plan_rows(plan, kernel, _best(kernel, plan.device))
    for number in filter(lambda number: number >= domain.inputs, moved):
        plan.copy(temporaries[number], moved[number])


def _is_mostly_transposing(choice: _Choice) -> bool:
    """Returns whether a few terms give each result, and the results lie in another order than the terms."""
    rows = choice.rows
    is_short = rows.length <= (_SHORTEST_ROWS if largest_of(rows.domain).strides[-1] == 1 else _SHORT_ROWS)
    return is_short and rows.tiling is not None and not choice.problem.writes_points


def _best(kernel: Kernel[ReduceSpec], device: DeviceInfo) -> _Choice:
    def choice(rows: RowLayout, layout: RowLayout) -> _Choice:
        problem = _problem(layout, kernel.spec)
        schedule = choose(problem, device)
        if schedule.splits:  # their states are numbered by row
            layout = replace(layout, tiling=None)
        return _Choice(estimate(problem, schedule, device), rows, layout, problem, schedule)

    return min((choice(rows, layout) for rows, layout in _layouts(kernel)), key=lambda each: each.time)


def _layouts(kernel: Kernel[ReduceSpec]) -> Iterator[tuple[RowLayout, RowLayout]]:
    """Yields the ways to cut the rows into vectors, each after the whole rows that it came from."""
    for rows in rows_of(kernel):
        is_small = math.prod(rows.domain.shape) <= _SMALL_POINTS  # narrow vectors then give more threads work
        pieces, found = in_pieces(rows, kernel.spec) or rows, []
        for most in (MAX_WIDTH, 2, 1) if is_small else (MAX_WIDTH,):
            layout = vectorised(pieces, kernel.spec, most)
            shared = staged(layout)
            options = (shared,) if shared and layout.cut.peeled_to else (layout, shared)  # short rows peel badly
            found += [each for each in options if each and each not in found]
        yield from ((rows, layout) for layout in found)


def _plan_rows(plan: Plan, kernel: Kernel[ReduceSpec], choice: _Choice) -> None:
    spec, (_, rows, layout, problem, chosen) = kernel.spec, choice
    tiles = layout.tiling.tiles(layout.sizes[: layout.outer], layout.tile_lanes) if layout.tiling else TileOrder.of()
    resident_blocks = chosen.blocks_per_sm(problem)
    if plan.device.has_static_sizes and chosen.cluster == 1:  # a small grid can have more registers
        wanted = max(ceil_div(chosen.blocks(problem), plan.device.multiprocessors), 512 // chosen.threads)
        resident_blocks = min(resident_blocks, wanted)

    def launch(suffix: str, step: int | str, states: View | None = None, totals: View | None = None) -> None:
        plan.launch(
            kernel.name + suffix,
            _HEADER,
            kernel.source,
            _instance(layout, chosen, resident_blocks, step),
            blocks=chosen.blocks(problem),
            threads=chosen.threads,
            cluster=chosen.cluster,
            specialise=_gains_from_constants(problem, chosen),
            params=ReduceParams(
                operands=Operands.of(layout.domain.operands, layout.domain.rank),
                grid=[Divisor.of(max(size, 1)) for size in layout.sizes],
                length=layout.domain.shape[layout.cut.axis],
                gap=layout.gap,
                rows=layout.rows,
                vectors=layout.vectors,
                tiles=tiles,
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


def _gains_from_constants(problem: Problem, schedule: Schedule) -> bool:
    """Returns whether to build the sizes into the kernel, which is so unless the compiler would use local memory.

    It keeps the parameters there for a loop that stores single elements, and spills when columns fill the registers.
    """
    if schedule.is_resident:
        return not (problem.columns and schedule.vectors * problem.width > 32)
    return problem.width > 1 or not problem.writes_points


def choose(problem: Problem, device: DeviceInfo) -> Schedule:
    return min(candidates(problem, device), key=lambda each: estimate(problem, each, device))


def _problem(layout: RowLayout, spec: ReduceSpec) -> Problem:
    domain, width, points = layout.domain, layout.cut.width, math.prod(layout.domain.shape)
    views = {number: x for number, x in enumerate(domain.operands) if isinstance(x, View)}
    gathered = [views[load.input] for load in spec.loads]
    held = [*gathered, *(views[number] for number in spec.folded if any(views[number].strides[layout.outer :]))]
    scalars = [x for x in held if x not in gathered and abs(x.strides[layout.cut.axis]) > 1]  # each takes a register
    writes_points, inner = len(spec.per_row) < len(domain.operands) - domain.inputs, domain.shape[layout.outer :]
    coordinates = 4 * len(inner) if writes_points and len(inner) > 2 else 0  # which are kept for the stores
    return Problem(
        columns=layout.columns,
        rows=layout.rows,
        vectors=layout.vectors,
        adjacent=layout.adjacent,
        width=width,
        vector_bytes=largest_of(domain).element.bytes_for(width),
        held_bytes=coordinates + sum(width * max(x.element.size, 4 * (x in scalars and width > 1)) for x in held),
        staged_bytes=layout.staged_bytes,
        folded_bytes=sum(min(x.distinct_bytes, x.element.bytes_for(points)) for x in set(held)),
        moved_bytes=domain.moved_bytes,
        folds=spec.folds,
        passes=spec.passes,
        writes_points=writes_points,
        must_split=layout.pieces > 1,
        is_peeled=layout.cut.peeled_to is not None,
        costly_ops=spec.costly_ops,
        crossed=tuple(_crossed(layout)),
        divisions=layout.outer - 1 + 2 * (layout.tiling is not None),
    )


def _crossed(layout: RowLayout) -> Iterator[Crossed]:
    domain, axis = layout.domain, layout.cut.axis
    other = len(domain.shape) - 1 if layout.columns else layout.outer - 1
    for each in () if 0 in domain.shape else large_accesses(domain):
        inner, size = each.inner_first[0], each.view.element.size
        is_staged = any(each.view == domain.operands[staged] for staged in layout.staged)
        if each.steps[axis] and inner != axis and not is_staged:
            is_tiled = layout.tiling is not None and inner == len(layout.tiling.row_axes) - 1
            lanes = layout.tile_lanes if layout.tiling else 32
            along_other = 32 if layout.columns else lanes
            run = min(32 // lanes if is_tiled else along_other if inner == other else 1, domain.shape[inner])
            yield Crossed(each.count, size, each.is_output, each.steps[axis] * size * layout.cut.width, run, is_tiled)


def _instance(layout: RowLayout, chosen: Schedule, resident_blocks: int, step: int | str) -> str:
    domain, index = layout.domain, layout.domain.index_type.replace("u", "i")
    modes = layout.cut.source(domain, layout.loads)
    axes = (layout.outer, len(domain.shape), domain.rank, index, instance("Tiled", modes) if layout.tiling else modes)
    staged_mask = sum(1 << number for number in layout.staged)
    tile = (chosen.threads, chosen.row_threads, chosen.depth, chosen.vectors, chosen.is_resident, chosen.cluster)
    return instance("Reduce", domain.body(), *axes, staged_mask, layout.most_gap, *tile, resident_blocks, step)


def _plan_combine(
    plan: Plan, kernel: Kernel[ReduceSpec], rows: RowLayout, step: int, states: View, totals: View
) -> None:
    domain, (count, splits, _) = rows.domain, states.shape
    row_threads = min(power_of_two(ceil_div(splits, 4)), _COMBINE_THREADS)
    plan.launch(
        f"{kernel.name}_combine",
        _HEADER,
        kernel.source,
        instance("CombineSplits", domain.body(), rows.outer + 1, domain.rank, row_threads, step),
        blocks=ceil_div(count * row_threads, _COMBINE_THREADS),
        threads=_COMBINE_THREADS,
        specialise=True,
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
