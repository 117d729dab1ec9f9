"""Plans the launches of kernel.map, and the copies that other kernels need."""

import math
from collections.abc import Sequence
from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import body_source, instance
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Struct
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.dialects.kernel import MapSpec

_THREADS = 256
_TILE_SIDE = 16  # a transposing block is a square of threads
_BAND = 32  # tile rows that go column by column, so that reads and writes both stay near each other in memory


class MapParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    vectors: int


class TransposingMapParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, AXES>"]
    # The grid's shape: the outer axes, the bands of tile rows, the tile columns, and the tile rows in a band.
    blocks: Annotated[Sequence[int], "i64[AXES + 1]"]


def plan_map(plan: Plan, kernel: Kernel[MapSpec]) -> None:
    domain = Domain.of(kernel)
    plan.steps[-1].bytes = domain.moved_bytes
    _plan_points(plan, kernel.name, kernel.source, "Body", domain)


def _plan_points(plan: Plan, name: str, source: str, body: str, domain: Domain) -> None:
    if 0 in domain.shape:
        return
    domain = domain.merged(0, len(domain.shape))
    if (permuted := _with_contiguous_axes_last(domain)) is not None:
        _plan_transposing(plan, name, source, body, permuted)
        return
    width = domain.vector_width()
    vectors = domain.vectors(width)
    fills_the_gpu = vectors > 4 * _THREADS * plan.device.multiprocessors
    per_thread = 1 if not fills_the_gpu or len(domain.operands) > 4 else 2 if width > 1 else 4
    layout = (len(domain.shape), domain.rank, domain.index_type, domain.access_modes(width))
    plan.launch(
        name,
        "kernels/map/map.cuh",
        source,
        instance("Map", body, *layout, per_thread),
        blocks=ceil_div(vectors, _THREADS * per_thread),
        threads=_THREADS,
        params=MapParams(domain=domain.params(width), vectors=vectors),
    )


def _with_contiguous_axes_last(domain: Domain) -> Domain | None:
    """Returns the domain permuted for the transposing kernel, or None if that kernel does not apply.

    It applies if an input is contiguous along a long axis other than the last. That axis becomes the second-to-last.
    """
    last = len(domain.shape) - 1
    if domain.keeps_axes or len(domain.pointwise) < len(domain.operands) or domain.shape[last] < 16:
        return None
    for view in domain.views[: domain.inputs]:
        if abs(view.strides[last]) > 1 and 1 in view.strides and view.shape[axis := view.strides.index(1)] >= 16:
            order = [*(other for other in range(last) if other != axis), axis, last]
            return domain.changed(lambda view: view.permuted(order))  # noqa: B023 (it is called at once)
    return None


def _plan_transposing(plan: Plan, name: str, source: str, body: str, domain: Domain) -> None:
    transposed = [view for view in domain.views[: domain.inputs] if view.strides[-2] == 1 and abs(view.strides[-1]) > 1]
    width = min(domain.max_vector_width(), 8 if domain.inputs <= 2 else 4 if domain.inputs <= 6 else 2)
    while (
        domain.shape[-1] % width
        or domain.shape[-2] % width
        or not all(view.transposed().has_aligned_rows(view.element.bytes_for(width)) for view in transposed)
    ):
        width //= 2
    tile_rows, tile_columns = (ceil_div(size, _TILE_SIDE * width) for size in domain.shape[-2:])
    bands = ceil_div(tile_rows, _BAND)
    blocks = [*domain.shape[:-2], bands, tile_columns, ceil_div(tile_rows, bands)]
    plan.launch(
        f"{name}_transposing",
        "kernels/map/map.cuh",
        source,
        instance("TransposingMap", body, len(domain.shape), domain.access_modes(width, transposed)),
        blocks=math.prod(blocks),
        threads=_THREADS,
        params=TransposingMapParams(domain=domain.params(width), blocks=blocks),
    )


def plan_copy(plan: Plan, source: View, target: View) -> None:
    body = instance("Copy", f"u{source.element.bits}")
    _plan_points(plan, "copy", "", body, Domain(source.shape, (source, target), 1, (0, 1)))


def addressable(plan: Plan, source: View) -> View:
    """Returns the view itself if TMA can read it, and otherwise a copy with padded rows.

    Before Hopper, rows must also end on a 16-byte boundary: cp.async accesses all 16 bytes even if it keeps fewer.
    """
    ends_aligned = plan.device.is_hopper or source.element.bytes_for(source.shape[-1]) % ALIGNMENT == 0
    if ends_aligned and TensorMap.can_address(source):
        return source
    return plan.copy(source, plan.allocate_aligned_rows(source.shape, source.element))


MAP = Family(MapSpec, body_source, plan_map)
