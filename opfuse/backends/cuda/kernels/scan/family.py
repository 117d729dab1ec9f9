"""Chooses among the kernels for kernel.scan."""

import math
from dataclasses import replace

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import body_source
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.loads import loads_as_rows
from opfuse.backends.cuda.kernels.scan.columns import plan_columns
from opfuse.backends.cuda.kernels.scan.rows import MIN_PEELED, plan_rows, row_width
from opfuse.backends.cuda.kernels.scan.staged import MAX_COLUMNS, plan_staged, tile_points
from opfuse.backends.cuda.kernels.scan.tiles import Scanning, is_large
from opfuse.dialects.kernel import ScanSpec

_MAX_STAGED_NARROW = 768  # points in a row of a narrow type; a longer one is faster peeled
_MIN_COLUMNS = 32  # with fewer, the accesses of scan_columns.cuh are scattered


def plan_scan(plan: Plan, kernel: Kernel[ScanSpec]) -> None:
    axis, given = kernel.spec.axis, _untransposed(plan, Domain.of(kernel))
    along = slice(None, None, -1 if kernel.spec.reverse else 1)
    domain, _ = given.changed(lambda view: view.sliced(axis, along)).as_rows([axis])
    is_by_rows = domain.traffic_along(-2) <= domain.traffic_along(-1)
    if _needs_staging(plan, kernel, given, is_by_rows):
        plan_staged(plan, kernel, given)
    elif is_by_rows:
        plan_rows(Scanning(plan, kernel, domain), loads_as_rows(given, kernel.spec.loads, [axis]))
    else:
        plan_columns(Scanning(plan, kernel, domain))


def _untransposed(plan: Plan, domain: Domain) -> Domain:
    """Returns the domain with a copy in place of each large input that is transposed with respect to the results."""
    last = max((axis for axis, size in enumerate(domain.shape) if size > 1), default=0)

    def copied(number: int, view: View | int) -> View | int:
        if number >= domain.inputs or number not in domain.pointwise or isinstance(view, int):
            return view
        is_whole = view.distinct_bytes == view.element.bytes_for(view.count)
        return plan.contiguous_copy(view) if is_whole and abs(view.strides[last]) > 1 and 1 in view.strides else view

    if not is_large(plan, domain):
        return domain
    return replace(domain, operands=tuple(copied(*each) for each in enumerate(domain.operands)))


def _needs_staging(plan: Plan, kernel: Kernel[ScanSpec], domain: Domain, is_by_rows: bool) -> bool:
    """Returns whether a large scan has rows or columns that vectors in registers would cover badly."""
    axis, width, most = kernel.spec.axis, domain.max_vector_width(), tile_points(kernel, domain)
    length, columns = domain.shape[axis], math.prod(domain.shape[axis + 1 :])
    if not is_large(plan, domain) or is_by_rows != (columns == 1):
        return False
    if domain.keeps_axes and (not 0 < axis == len(domain.shape) - 1 or kernel.spec.reverse):
        return False  # the region finds its coordinates in the order of the other kernels
    if columns == 1 and kernel.spec.loads and length >= MIN_PEELED:
        return False  # peeled rows keep the loads wide
    if columns == 1:
        return length % row_width(domain, length) != 0 and length <= (_MAX_STAGED_NARROW if width == 8 else most)
    return (length * columns <= most or columns <= MAX_COLUMNS) and (columns % width != 0 or columns < _MIN_COLUMNS)


SCAN = Family(ScanSpec, body_source, plan_scan)
