"""Launches for kernel.map, and the copies that other kernels need."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, TensorMap, ceil_div, instance
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Struct

_THREADS, _SQUARES_ACROSS, _BAND = 256, 16, 32


class MapParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    runs: int


class TransposingMapParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, AXES>"]
    # The grid's shape: the outer axes, the bands of tile rows, the tile columns, and the tile rows in a band.
    blocks: Annotated[Sequence[int], "i64[AXES + 1]"]


def plan_map(plan: Plan, kernel: Kernel) -> None:
    domain = Domain.of(kernel)
    plan.steps[-1].bytes = domain.moved_bytes
    _plan_points(plan, kernel.name, kernel.source, "Body", domain)


def _plan_points(plan: Plan, name: str, source: str, body: str, domain: Domain) -> None:
    if 0 in domain.shape:
        return
    domain = domain.merged(0, len(domain.shape))
    if (turned := _with_contiguous_axes_last(domain)) is not None:
        _plan_transposing(plan, name, source, body, turned)
        return
    width = domain.run_width()
    runs = domain.runs(width)
    fills_the_card = runs > 4 * _THREADS * plan.device.multiprocessors
    each = 1 if not fills_the_card or len(domain.operands) > 4 else 2 if width > 1 else 4
    plan.launch(
        name,
        "kernels/map/map.cuh",
        source,
        instance("Map", body, len(domain.shape), domain.rank, domain.index_type, domain.reaches(width), each),
        blocks=ceil_div(runs, _THREADS * each),
        threads=_THREADS,
        params=MapParams(domain=domain.params(width), runs=runs),
    )


def _with_contiguous_axes_last(domain: Domain) -> Domain | None:
    """If a large input is contiguous along another axis than the last, the domain with that one next to last."""
    last = len(domain.shape) - 1
    if domain.keeps_axes or len(domain.pointwise) < len(domain.operands) or domain.shape[last] < 16:
        return None
    for view in domain.views[: domain.inputs]:
        if abs(view.strides[last]) > 1 and 1 in view.strides and view.shape[axis := view.strides.index(1)] >= 16:
            order = [*(other for other in range(last) if other != axis), axis, last]
            return domain.changed(lambda view: view.permuted(order))  # noqa: B023 (it is called at once)
    return None


def _plan_transposing(plan: Plan, name: str, source: str, body: str, domain: Domain) -> None:
    down = [view for view in domain.views[: domain.inputs] if view.strides[-2] == 1 and abs(view.strides[-1]) > 1]
    width = min(domain.widest_run(), 8 if domain.inputs <= 2 else 4 if domain.inputs <= 6 else 2)
    while (
        domain.shape[-1] % width
        or domain.shape[-2] % width
        or not all(view.transposed().has_aligned_rows(width * view.element.size) for view in down)
    ):
        width //= 2
    high, wide = (ceil_div(size, _SQUARES_ACROSS * width) for size in domain.shape[-2:])
    bands = ceil_div(high, _BAND)
    blocks = [*domain.shape[:-2], bands, wide, ceil_div(high, bands)]
    plan.launch(
        f"{name}_transposing",
        "kernels/map/map.cuh",
        source,
        instance("TransposingMap", body, len(domain.shape), domain.reaches(width, down)),
        blocks=math.prod(blocks),
        threads=_THREADS,
        params=TransposingMapParams(domain=domain.params(width), blocks=blocks),
    )


def copy(plan: Plan, source: View, target: View) -> View:
    body = instance("Copy", f"u{8 * source.element.size}")
    _plan_points(plan, "copy", "", body, Domain(source.shape, (source, target), 1, (0, 1)))
    return target


def contiguous_copy(plan: Plan, source: View) -> View:
    return copy(plan, source, plan.allocate(source.shape, source.element))


def reshape(plan: Plan, source: View, shape: Sequence[int]) -> View:
    """A view if the strides allow it, and otherwise a copy."""
    view = source.reshaped(shape) or contiguous_copy(plan, source).reshaped(shape)
    assert view is not None
    return view


def addressable(plan: Plan, source: View) -> View:
    """The view itself if TMA can read it, and otherwise a copy with padded rows.

    Before Hopper, rows must also end on 16 bytes: cp.async reaches for all of the last ones, and then drops some.
    """
    ends_well = plan.device.is_hopper or source.shape[-1] * source.element.size % ALIGNMENT == 0
    if ends_well and TensorMap.can_address(source):
        return source
    return copy(plan, source, plan.allocate_aligned_rows(source.shape, source.element))
