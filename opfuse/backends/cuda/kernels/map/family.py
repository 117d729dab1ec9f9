"""Plans the launches of kernel.map, and the copies that other kernels need."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import body_source, instance
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.boxes import Box, has_three_orders, plan_boxes
from opfuse.backends.cuda.kernels.map.columns import Columns, plan_columns
from opfuse.backends.cuda.kernels.map.interleaving import Interleaving, plan_interleaving
from opfuse.backends.cuda.kernels.map.loads import picks_from_long_rows, with_long_rows
from opfuse.backends.cuda.kernels.map.tiling import SECTOR_BYTES, Access, large_accesses
from opfuse.backends.cuda.kernels.map.transposing import Matrices, fits_badly, plan_transposing
from opfuse.backends.cuda.kernels.map.vectors import gathers_elements, most_points, narrow_chunks, plan_vectors
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.dialects.kernel import MapSpec
from opfuse.dialects.kernel.loads import Load

_LEAST_TRANSPOSED = 16  # points for each thread; with fewer, the transposing kernels would leave the GPU partly idle
_LEAST_BOXED = 8  # the same
_LEAST_REPEATS, _LEAST_REORDERED = 4, 1 << 21  # of an input that is worth a copy, and the points of its map


def plan_map(plan: Plan, kernel: Kernel[MapSpec]) -> None:
    domain, loads = Domain.of(kernel), kernel.spec.loads
    plan.steps[-1].bytes = domain.moved_bytes
    domain = _with_repeated_inputs_in_order(plan, domain)
    if loads:
        domain, accesses = with_long_rows(domain, (*loads, *kernel.spec.scatters), kernel.spec.computed_axes)
        loads = accesses[: len(loads)]
    plan_points(plan, kernel.name, kernel.source, "Body", domain, loads)


def _with_repeated_inputs_in_order(plan: Plan, domain: Domain) -> Domain:
    """Copies each permuted input that a large map reads many times over, as a `repeat` does, to the results' order."""
    operands, points = list(domain.operands), math.prod(domain.shape)
    for number, view in zip(domain.pointwise, domain.input_views, strict=False):
        own = view.unbroadcast(len(view.shape))
        steps = [abs(stride) for stride in own.strides if stride]
        is_scattered = bool(steps) and steps[-1] > min(steps) and own.element.bytes_for(steps[-1]) >= SECTOR_BYTES
        if is_scattered and view.strides[-1] and points >= max(_LEAST_REPEATS * own.count, _LEAST_REORDERED):
            operands[number] = plan.contiguous_copy(own).broadcast(view.shape)
    return replace(domain, operands=tuple(operands))


def plan_points(plan: Plan, name: str, source: str, body: str, domain: Domain, loads: Sequence[Load] = ()) -> None:
    if 0 in domain.shape:
        return
    if not loads or not domain.shape:  # a load's subscripts name the axes
        domain = domain.merged(0, len(domain.shape))
    most = most_points(plan, domain)
    width = narrow_chunks(domain, loads, most) or int(gathers_elements(domain, loads, most))
    cut = Interleaving.of(domain) if most >= _LEAST_TRANSPOSED else None
    matrices = Matrices.of(domain, loads) if most >= _LEAST_TRANSPOSED and not cut else None
    if most >= _LEAST_BOXED and _suits_boxes(plan, domain, matrices) and (box := Box.of(domain)):
        plan_boxes(plan, name, source, body, domain, box)
    elif width and not picks_from_long_rows(domain, loads) and (columns := Columns.of(domain, loads, most, width)):
        plan_columns(plan, name, source, body, domain, loads, columns)
    elif cut:
        plan_interleaving(plan, name, source, body, domain, cut)
    elif matrices:
        plan_transposing(plan, name, source, body, matrices)
    else:
        plan_vectors(plan, name, source, body, domain, loads)


def _suits_boxes(plan: Plan, domain: Domain, matrices: Matrices | None) -> bool:
    """Returns whether no tile of two axes serves the operands well. Boxes' scalar accesses cost least for 64 bits."""
    if matrices:
        return has_three_orders(domain) or fits_badly(plan, matrices)
    return has_three_orders(domain) or all(each.view.element.size == 8 for each in large_accesses(domain))


def plan_copy(plan: Plan, source: View, target: View) -> None:
    order = Access(target, tuple(map(abs, target.strides))).in_order(range(len(target.shape)))
    source, target, body = source.permuted(order), target.permuted(order), instance("Copy", f"u{source.element.bits}")
    plan_points(plan, "copy", "", body, Domain(source.shape, (source, target), 1, (0, 1)))


def addressable(plan: Plan, source: View) -> View:
    """Returns the view itself if TMA can read it, and otherwise a copy with padded rows.

    Before Hopper, rows must also end on a 16-byte boundary: cp.async accesses all 16 bytes even if it keeps fewer.
    """
    ends_aligned = plan.device.is_hopper or source.element.bytes_for(source.shape[-1]) % ALIGNMENT == 0
    if ends_aligned and TensorMap.can_address(source):
        return source
    with plan.once(source):
        return plan.copy(source, plan.allocate_aligned_rows(source.shape, source.element))


MAP = Family(MapSpec, body_source, plan_map)
