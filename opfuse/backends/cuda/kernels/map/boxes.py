"""Plans a map whose operands lie in memory in three orders or more: see boxes.cuh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.kernels.map.tiling import Access, large_accesses
from opfuse.backends.cuda.params import Operands, Struct

_THREADS, _NARROW_THREADS = 256, 512  # narrow elements need a larger box for their runs to fill sectors
_MAX_LOADED = 48  # words in a thread's registers
_SHARED_BYTES = 48 << 10
_MAX_POINTS = 16
_READ_RUN, _WRITTEN_RUN = 24, 40  # the cost of starting a run in memory, in bytes
_SPARE_POINT = 0.4  # the cost of a point outside the domain, as a part of one inside


class BoxParams(Struct):
    operands: Annotated[Operands, "Operands<Body, AXES>"]
    grid: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # the number of boxes along each axis
    sizes: Annotated[Sequence[int], "i64[AXES]"]


@dataclass(frozen=True)
class Box:
    logs: tuple[int, ...]  # of its sides
    threads: int
    staged: Sequence[Access]  # the inputs that pass through shared memory

    @staticmethod
    def of(domain: Domain) -> "Box | None":
        """Returns the box that has the longest runs in all large operands, or None if the kernel cannot hold them."""
        accesses, words = large_accesses(domain), _words(domain.input_views)
        strays = [x for x in accesses if not x.is_output and x.inner_first != sorted(x.inner_first, reverse=True)]
        is_narrow = any(each.view.element.size < 4 for each in strays)
        threads = _NARROW_THREADS if is_narrow else _THREADS
        staged = {each.view for each in strays}
        size = sum(view.element.size for view in domain.input_views if view in staged)
        points = min(_MAX_LOADED // max(words, 1), _MAX_POINTS, _SHARED_BYTES // max(threads * size, 1))
        if not strays or points < 4 or len(domain.pointwise) < len(domain.operands):
            return None
        logs, axes = (0,) * len(domain.shape), range(len(domain.shape))
        for _ in range((threads * points).bit_length() - 1):
            logs = min((_doubled(logs, axis) for axis in reversed(axes)), key=lambda x: _cost(domain, accesses, x))
        while True:  # the greedy choice may have left a side too long
            moves = (_doubled(_doubled(logs, a, -1), b) for a in axes if logs[a] for b in axes)
            best = min(moves, key=lambda x: _cost(domain, accesses, x))
            if _cost(domain, accesses, best) >= _cost(domain, accesses, logs):
                return Box(logs, threads, strays)
            logs = best

    def order(self, inner_first: Sequence[int]) -> str:
        """Returns where each axis starts among the bits of a point's number. The axes that are not listed come last."""
        axes = list(dict.fromkeys([*inner_first, *reversed(range(len(self.logs)))]))
        starts = dict(zip(axes, accumulate((self.logs[axis] for axis in axes), initial=0), strict=False))
        return instance("Numbers", *(starts[axis] for axis in sorted(axes)))


def has_three_orders(domain: Domain) -> bool:
    """Returns whether the large operands are contiguous along three axes, which no tile of two can serve."""
    return len({each.inner_first[0] for each in large_accesses(domain)}) > 2


def _words(views: Sequence[View]) -> int:
    return sum(ceil_div(view.element.size, 4) for view in views)


def _doubled(logs: tuple[int, ...], axis: int, times: int = 1) -> tuple[int, ...]:
    return (*logs[:axis], logs[axis] + times, *logs[axis + 1 :])


def _cost(domain: Domain, accesses: Sequence[Access], logs: Sequence[int]) -> float:
    """Returns the time for each point, in bytes of streaming."""
    counts = [ceil_div(size, 1 << log) for size, log in zip(domain.shape, logs, strict=True)]
    spare = (math.prod(counts) << sum(logs)) / math.prod(domain.shape) - 1
    cost = _SPARE_POINT * spare * sum(each.view.element.size for each in accesses)
    for each in accesses:
        run = 1.0
        for axis in each.inner_first:
            run *= domain.shape[axis] / counts[axis]
            if counts[axis] > 1:
                break
        cost += (_WRITTEN_RUN if each.is_output else _READ_RUN) / run
    return cost


def plan_boxes(plan: Plan, name: str, source: str, body: str, domain: Domain, box: Box) -> None:
    grid = [ceil_div(size, 1 << log) for size, log in zip(domain.shape, box.logs, strict=True)]
    staged = {each.view: box.order(each.inner_first) for each in box.staged}
    orders = instance("Types", *(staged.get(view, "void") for view in domain.input_views))
    layout = (domain.index_type, instance("Numbers", *box.logs), box.order(()), orders)
    plan.launch(
        f"{name}_boxes",
        "kernels/map/boxes.cuh",
        source,
        instance("BoxMap", domain.body(body), *layout, box.threads, (1 << sum(box.logs)) // box.threads),
        blocks=math.prod(grid),
        threads=box.threads,
        params=BoxParams(
            operands=Operands.of(domain.operands, domain.rank),
            grid=[Divisor.of(count) for count in grid],
            sizes=domain.shape,
        ),
        specialise=domain.is_worth_specialising,
    )
