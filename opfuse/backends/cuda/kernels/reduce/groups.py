"""Plans one launch for a reduction along rows and a second one along groups of its result: see groups.cuh."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor, Domain
from opfuse.backends.cuda.params import Operands, Struct
from opfuse.dialects.kernel import ReduceSpec

_MAX_WIDTH = 8
_MAX_THREADS = 512
# A GPU starts about one block a nanosecond, which is too few for many short rows. The length is in vectors.
_FEW_ROWS, _SHORT_ROW = 2048, 64
_MAX_HELD_BYTES = 192  # of the first reduction's inputs, in a thread's registers


class HeldRowParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    sizes: Annotated[Sequence[Divisor], "Divisor[AXES - 1]"]
    length: int


class RowsThenGroupsParams(Struct):
    rows: Annotated[HeldRowParams, "typename Rows::Params"]
    groups: Annotated[HeldRowParams, "typename Groups::Params"]


def _as_rows(kernel: Kernel[Any]) -> Domain | None:
    """Returns the domain of a reduction along one axis, if its region neither gathers nor reads coordinates."""
    spec = kernel.spec
    if not isinstance(spec, ReduceSpec) or spec.coordinates or spec.loads or not spec.folds:
        return None
    domain, outer = Domain.of(kernel).as_rows(spec.axes)
    return domain if outer == len(domain.shape) - 1 and domain.index_type == "u32" and 0 not in domain.shape else None


def _is_whole(view: View | int, other: View | int) -> bool:
    """Returns whether two views list the same memory in the same order."""
    if not isinstance(view, View) or not isinstance(other, View) or not (view.is_contiguous and other.is_contiguous):
        return False
    return (view.buffer, view.offset, view.count) == (other.buffer, other.offset, other.count)


def plan_rows_then_groups(plan: Plan, producer: Kernel[Any], kernel: Kernel[ReduceSpec]) -> None:
    """Adds nothing unless the kernel's first input is the producer's rows, cut into groups that a warp can hold."""
    if (rows := _as_rows(producer)) is None or (groups := _as_rows(kernel)) is None:
        return
    results = [_is_whole(each, groups.operands[0]) for each in rows.operands[rows.inputs :]]
    written, own = ({view.buffer for view in each.outputs} for each in (producer, kernel))
    would_race = any(view.buffer in written for view in kernel.tensors()[1:]) or any(
        view.buffer in own for view in (*producer.tensors(), *producer.outputs)
    )
    if not any(results) or would_race or groups.pointwise[0] != 0:
        return
    dense = [view for view in (*rows.views, *groups.views) if view.strides[-1]]
    length, width = rows.shape[-1], min(ALIGNMENT // max(view.element.size for view in dense), _MAX_WIDTH)
    lanes, is_vectorised = groups.shape[-1] // width, rows.is_vectorised(width) and groups.is_vectorised(width)
    if groups.shape[-1] % width or lanes not in (1, 2, 4, 8, 16, 32) or length % groups.shape[-1] or not is_vectorised:
        return
    if math.prod(rows.shape[:-1]) > _FEW_ROWS and length < _SHORT_ROW * width:
        return
    threads = min(max(power_of_two(ceil_div(length, 2 * width)), 32), _MAX_THREADS)
    vectors = ceil_div(length, threads * width)
    if vectors * sum(view.element.bytes_for(width) for view in producer.tensors()) > _MAX_HELD_BYTES:
        return

    def held(domain: Domain, body: str, count: int) -> tuple[str, HeldRowParams]:
        sizes, operands = list(map(Divisor.of, domain.shape[:-1])), Operands.of(domain.operands, domain.rank)
        layout = len(domain.shape), domain.rank, domain.access_modes(width)
        params = HeldRowParams(operands=operands, sizes=sizes, length=domain.shape[-1])
        return instance("HeldRow", body, *layout, count, threads * width), params

    first, first_params = held(rows, "rows::Body", vectors)
    second, second_params = held(replace(groups, pointwise=groups.pointwise[1:]), "Body", 1)  # input 0 is not loaded
    plan.steps[-1].bytes = rows.moved_bytes + groups.moved_bytes - kernel.tensors()[0].distinct_bytes
    plan.launch(
        f"{producer.name}_{kernel.name}",
        "kernels/reduce/groups.cuh",
        f"namespace rows {{\n{producer.source}\n}}\n{kernel.source}",
        instance("RowsThenGroups", first, second, results.index(True), threads, lanes),
        blocks=math.prod(rows.shape[:-1]),
        threads=threads,
        params=RowsThenGroupsParams(rows=first_params, groups=second_params),
    )
