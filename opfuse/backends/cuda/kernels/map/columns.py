"""Plans a map whose threads take points down columns, for rows that wide accesses do not suit: see columns.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.map.loads import followed_axis, tensor_of, varies
from opfuse.backends.cuda.kernels.map.tiling import Access, Tiling, large_accesses
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel.loads import Load

_THREADS, _LANES = 256, 32
_LEAST_ROWS = 4
_MAX_POINTS = 8
_LONGEST_TRANSPOSED = 64  # row, of which a block holds enough to use a transposed input's sectors
_LINE_BYTES = 128
_MAX_LOADED = 48  # elements in a thread's registers
_LINES_PER_BYTE = 10  # that L1 serves a warp while memory moves a byte for each of its threads
_SETUP_POINTS = 3  # a thread's work on its column, in that of points


class ColumnParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    # The domain's sizes, with the columns' axis as two: groups of rows, and the threads that share a group's column.
    grid: Annotated[Sequence[Divisor], "Divisor[AXES + 1]"]
    rows: int
    threads: int


@dataclass(frozen=True)
class Columns:
    """A thread takes `points` along `axis`, which are `step` apart, and `width` along the last axis."""

    axis: int
    points: int
    step: int
    width: int = 1

    @staticmethod
    def of(domain: Domain, loads: Sequence[Load], most: int, width: int = 1) -> "Columns | None":
        """Returns the best cut of at most so many points, or None if no outer axis is long and only selects rows."""
        last = max((axis for axis, size in enumerate(domain.shape) if size > 1), default=0)
        accesses = large_accesses(domain, loads)
        strays = [each for each in accesses if Tiling.of(domain.shape, [each]) or each.inner_first[0] < last]
        options = [
            Columns(axis, points, step, width)
            for axis in reversed(range(last))
            if domain.shape[axis] >= _LEAST_ROWS
            and not domain.scatters
            and all(_coalesces(domain, each, axis) for each in strays)
            and all(_row_subscript(domain, load, axis) is not None for load in loads if varies(load, axis))
            for points in range(2, min(most // width, _most_points(domain, loads, axis, width)) + 1)
            for step in (1, 2, 4, 8, 16, 32)
            if points * step <= domain.shape[axis]
        ]
        return min(options, key=lambda each: each.cost(domain), default=None)

    def grid(self, domain: Domain) -> list[int]:
        shape, axis = (*domain.shape[:-1], domain.shape[-1] // self.width), self.axis
        return [*shape[:axis], ceil_div(shape[axis], self.points * self.step), self.step, *shape[axis + 1 :]]

    def cost(self, domain: Domain) -> float:
        """Weighs spare points and short columns against warps whose accesses start within a sector."""
        run = self.step * math.prod(domain.shape[self.axis + 1 :]) // self.width
        broken = (1 - math.gcd(run, _LANES) / _LANES) * (0.2 + 8 / run)
        return math.prod(self.grid(domain)) * (self.points + _SETUP_POINTS) * (1 + broken)


def _coalesces(domain: Domain, access: Access, axis: int) -> bool:
    """Returns whether a block uses whole sectors of an operand that is in another order, and a warp few cache lines."""
    inner, size = domain.shape[axis + 1 :], access.view.element.size
    if access.inner_first[0] < axis or math.prod(domain.shape[access.inner_first[0] + 1 :]) > _LONGEST_TRANSPOSED:
        return False
    span = size * sum(step * (length - 1) for step, length in zip(access.steps[axis + 1 :], inner, strict=True))
    columns = access.count // math.prod(domain.shape[each] for each in range(axis + 1) if access.steps[each])
    lines = min(columns * _LANES / max(math.prod(inner), _LANES), span / _LINE_BYTES)
    return lines <= _LINES_PER_BYTE * size


def _row_subscript(domain: Domain, load: Load, axis: int) -> int | None:
    """Returns the tensor's axis whose subscript is just the coordinate on `axis`, if no other varies with that."""
    followed = followed_axis(load, axis)
    if followed is None or load.subscripts[followed].offset != 0:
        return None
    return followed if tensor_of(domain, load).shape[followed] >= domain.shape[axis] else None


def _spans(domain: Domain, load: Load) -> dict[int, range]:
    """Returns the coordinates at which the load is inside its tensor, along each axis that it follows at a distance."""
    return {
        each.follows: range(-each.offset, size - each.offset)
        for each, size in zip(load.subscripts, tensor_of(domain, load).shape, strict=True)
        if each.follows is not None and each.offset is not None
    }


def _groups(domain: Domain, loads: Sequence[Load], axis: int) -> list[list[int]]:
    """Sorts the numbers of the loads that vary down a column into sets, of which no column is inside two."""

    def may_share(a: Load, b: Load) -> bool:
        spans, others = _spans(domain, a), _spans(domain, b)
        pairs = ((spans[each], others[each]) for each in spans.keys() & others.keys())
        is_alike = tensor_of(domain, a).element is tensor_of(domain, b).element
        return is_alike and any(x.stop <= y.start or y.stop <= x.start for x, y in pairs)

    groups: list[list[int]] = []
    for number, load in enumerate(loads):
        if varies(load, axis):
            fits = (group for group in groups if all(may_share(load, loads[other]) for other in group))
            if (group := next(fits, None)) is None:
                groups.append(group := [])
            group.append(number)
    return groups


def _most_points(domain: Domain, loads: Sequence[Load], axis: int, width: int) -> int:
    read = [view for view in domain.input_views if view.strides[axis]]
    read += (tensor_of(domain, loads[first]) for first, *_ in _groups(domain, loads, axis))
    words = sum(ceil_div(view.element.bytes_for(width), 4) for view in read)
    return max(min(_MAX_LOADED // max(words, 1), _MAX_POINTS), 2)


def plan_columns(
    plan: Plan, name: str, source: str, body: str, domain: Domain, loads: Sequence[Load], columns: Columns
) -> None:
    axis, grid = columns.axis, columns.grid(domain)
    inputs = {number: domain.operands[number] for number in domain.pointwise if number < domain.inputs}
    varying = sum(1 << number for number, x in inputs.items() if isinstance(x, View) and x.strides[axis])
    leaders = {each: group[0] for group in _groups(domain, loads, axis) for each in group}
    followed = (_row_subscript(domain, load, axis) for load in loads)
    described = (
        instance("ColumnLoad", loads[number].input, -1 if own is None else own, leaders.get(number, number))
        for number, own in enumerate(followed)
    )
    layout = (len(domain.shape), domain.rank, domain.index_type, axis, columns.points, columns.width, varying)
    plan.launch(
        f"{name}_columns",
        "kernels/map/columns.cuh",
        source,
        instance("ColumnMap", domain.body(body), *layout, instance("Types", *described)),
        blocks=ceil_div(math.prod(grid), _THREADS),
        threads=_THREADS,
        params=ColumnParams(
            operands=Operands.of(domain.operands, domain.rank),
            grid=[Divisor.of(size) for size in grid],
            rows=domain.shape[axis],
            threads=math.prod(grid),
        ),
        specialise=domain.is_worth_specialising,
    )
