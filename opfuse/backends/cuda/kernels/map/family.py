"""Plans the launches of kernel.map, and the copies that other kernels need."""

from collections.abc import Sequence

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import body_source, instance
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.boxes import Box, has_three_orders, plan_boxes
from opfuse.backends.cuda.kernels.map.columns import Columns, plan_columns
from opfuse.backends.cuda.kernels.map.interleaving import Interleaving, plan_interleaving
from opfuse.backends.cuda.kernels.map.loads import with_long_rows
from opfuse.backends.cuda.kernels.map.transposing import Matrices, plan_transposing
from opfuse.backends.cuda.kernels.map.vectors import gathers_elements, most_points, narrow_chunks, plan_vectors
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.dialects.kernel import MapSpec
from opfuse.dialects.kernel.loads import Load

_LEAST_TRANSPOSED = 16  # points for each thread; with fewer, the transposing kernels would leave the GPU partly idle
_LEAST_BOXED = 8  # the same


def plan_map(plan: Plan, kernel: Kernel[MapSpec]) -> None:
    domain, loads = Domain.of(kernel), kernel.spec.loads
    plan.steps[-1].bytes = domain.moved_bytes
    if loads:
        domain, loads = with_long_rows(domain, loads, kernel.spec.computed_axes)
    plan_points(plan, kernel.name, kernel.source, "Body", domain, loads)


def plan_points(plan: Plan, name: str, source: str, body: str, domain: Domain, loads: Sequence[Load] = ()) -> None:
    if 0 in domain.shape:
        return
    if not loads or not domain.shape:  # a load's subscripts name the axes
        domain = domain.merged(0, len(domain.shape))
    most = most_points(plan, domain)
    width = narrow_chunks(domain, loads, most) or int(gathers_elements(domain, loads, most))
    if most >= _LEAST_BOXED and has_three_orders(domain) and (box := Box.of(domain)):
        plan_boxes(plan, name, source, body, domain, box)
    elif width and (columns := Columns.of(domain, loads, most, width)):
        plan_columns(plan, name, source, body, domain, loads, columns)
    elif most >= _LEAST_TRANSPOSED and (cut := Interleaving.of(domain)):
        plan_interleaving(plan, name, source, body, domain, cut)
    elif most >= _LEAST_TRANSPOSED and (matrices := Matrices.of(domain, loads)) is not None:
        plan_transposing(plan, name, source, body, matrices)
    else:
        plan_vectors(plan, name, source, body, domain, loads)


def plan_copy(plan: Plan, source: View, target: View) -> None:
    body = instance("Copy", f"u{source.element.bits}")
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
