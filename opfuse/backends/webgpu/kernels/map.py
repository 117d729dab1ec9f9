"""Plans the dispatch of kernel.map, and the copies that other kernels need."""

import math
from collections.abc import Mapping

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.codegen import BodyWriter, function
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.kernels.tiling import FULL_GRID, THREADS, Tiling, most_points, vectors_for
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import DomainKernel, MapSpec

_COPY = function("body(x: Inputs) -> Outputs", ["return Outputs(x.x0);"])
_TRANSPOSING_LANES = 8


def map_source(op: DomainKernel) -> str:
    writer = BodyWriter(op.body, op.body.arguments, range(len(op.results)))
    return function("body(x: Inputs) -> Outputs", writer.outputs(), op)


def plan_map(plan: Plan, kernel: Kernel[MapSpec]) -> None:
    domain = Domain.of(kernel)
    plan.steps[-1].bytes = domain.moved_bytes
    plan_points(plan, kernel.name, kernel.source, domain)


def plan_copy(plan: Plan, source: View, target: View) -> None:
    plan_points(plan, "copy", _COPY, Domain(source.shape, (source, target), 1, (0, 1)))


def _transposed_axis(domain: Domain) -> int | None:
    """Returns a long axis other than the last along which some input is contiguous, if there is one."""
    for view in domain.views:
        is_transposed = view.buffer >= 0 and abs(view.strides[-1]) > 1 and 1 in view.strides
        if is_transposed and min(view.shape[axis := view.strides.index(1)], view.shape[-1]) >= 16:
            return axis
    return None


def plan_points(
    plan: Plan, name: str, source: str, domain: Domain, operands: Mapping[str, Operand] | None = None
) -> None:
    """Treats the whole domain as one row or, if an input is transposed, covers it in tiles that suit both orders."""
    if 0 in domain.shape:
        return
    domain = domain.merged(0, len(domain.shape)).changed(lambda view: view.with_axis(0))
    last, outer, lanes = len(domain.shape) - 1, 1, THREADS
    if (axis := _transposed_axis(domain)) is not None:
        order = [*(other for other in range(last) if other != axis), axis, last]
        domain, outer, lanes = domain.changed(lambda view: view.permuted(order)), last, _TRANSPOSING_LANES
    width = min(domain.max_vector_width(), most_points(source))
    while width > 1 and not (domain.stores_vectors(width) and domain.shape[-1] >= width):
        width //= 2
    extents = domain.extents(width)
    is_large = math.prod(extents) > 16 * THREADS * FULL_GRID
    vectors = min(vectors_for(domain, source, width, 8), 4) if is_large else 1
    tiling = Tiling(math.prod(extents[:outer]), math.prod(extents[outer:]), lanes, vectors).split()
    domain.dispatch(
        plan,
        name,
        "map.wgsl",
        source,
        width=width,
        indices=(range(outer), range(outer, last + 1)),
        groups=tiling.groups,
        threads=tiling.threads,
        operands=operands,
        scalars=tiling.scalars(),
        constants=tiling.constants(),
    )


MAP = Family(MapSpec, map_source, plan_map)
