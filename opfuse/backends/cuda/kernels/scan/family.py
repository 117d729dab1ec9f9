"""Chooses among the kernels for kernel.scan."""

import math

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import ALIGNMENT
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.loads import loads_as_rows
from opfuse.backends.cuda.kernels.scan.box_layout import SECTOR, THREADS
from opfuse.backends.cuda.kernels.scan.boxes import plan_boxes
from opfuse.backends.cuda.kernels.scan.columns import MAX_WALKED, plan_columns
from opfuse.backends.cuda.kernels.scan.resident_rows import plan_resident
from opfuse.backends.cuda.kernels.scan.rows import MIN_PEELED, plan_rows, row_width
from opfuse.backends.cuda.kernels.scan.sort_rows import plan_sort_rows
from opfuse.backends.cuda.kernels.scan.source import scan_source
from opfuse.backends.cuda.kernels.scan.staged import plan_staged, tile_points
from opfuse.backends.cuda.kernels.scan.tiles import Scanning, is_large, untransposed
from opfuse.dialects.kernel import ScanSpec

_MAX_STAGED_NARROW = 768  # points in a row of a narrow type; a longer one is faster peeled
_MIN_COLUMNS = 32  # with fewer, the accesses of scan_columns.cuh are scattered
_MIN_BOXED_BYTES = 16 << 20  # moved by a scan in boxes, which take longer to start than the other kernels
_HUGE_BYTES = 64 << 20  # the same, from which the larger tiles of boxes pay on layouts that registers suit too
_MIN_BOXED_ROW = 1 << 16
_UNBOXED_WIDTH = 4  # of the vectors of a long, fused row that is faster in registers
_MAX_TINY, _MAX_TINY_ROW = 1 << 17, 1024  # points
_MAX_ACROSS = 40 << 10  # the same, if the rows are far from contiguous
_BOXED_COLUMNS = range(128, 513)  # of a huge scan that registers suit too
_MIN_UNTRANSPOSED = 32  # points along the last axis of a sort; with fewer, scalar loads still share sectors


def _as_rows(kernel: Kernel[ScanSpec], domain: Domain) -> Domain:
    """Returns the domain with the scanned axis last, and in the direction of the scan."""
    along = slice(None, None, -1 if kernel.spec.reverse else 1)
    return domain.changed(lambda view: view.sliced(kernel.spec.axis, along)).as_rows([kernel.spec.axis])[0]


def _is_by_rows(domain: Domain) -> bool:
    return domain.traffic_along(-2) <= domain.traffic_along(-1)


def _is_tiny(domain: Domain) -> bool:
    """Returns whether a scan is bound by latency alone, and so is fastest with a thread for each point or two."""
    most = _MAX_TINY if 0 < abs(domain.views[-1].strides[-1]) <= 4 else _MAX_ACROSS
    return domain.shape[-1] <= _MAX_TINY_ROW and math.prod(domain.shape) <= most


def _suits_boxes(plan: Plan, domain: Domain) -> bool:
    """Returns whether a large scan has operands that vectors in registers would cover badly, or hold too little of."""
    whole = [view for view in domain.views if view.distinct_bytes == view.element.bytes_for(view.count)]
    steps = [[abs(stride) for stride in view.strides] for view in whole]
    if not is_large(plan, domain) or not all(1 in each for each in steps):
        return False
    pays = domain.moved_bytes >= _MIN_BOXED_BYTES
    innermost = {each.index(1) for each in steps}
    if len(innermost) != 1:
        return pays and bool(innermost)  # one is transposed
    (axis,), length, width = innermost, domain.shape[-1], domain.max_vector_width()
    is_huge, row_bytes = domain.moved_bytes >= _HUGE_BYTES, whole[-1].element.bytes_for(domain.shape[axis])
    if axis < len(domain.shape) - 1:
        columns = domain.shape[axis]
        if columns < _MIN_COLUMNS or (columns % width != 0 and (pays or columns <= THREADS)):
            return True
        # Registers are nearly as fast on whole cache lines of wide elements, and need less of the workspace.
        is_plain = len(domain.operands) == 2 and width < 8 and row_bytes % (4 * SECTOR) == 0
        is_plain &= columns not in _BOXED_COLUMNS
        return (pays and row_bytes % SECTOR != 0) or (is_huge and length > MAX_WALKED and not is_plain)
    is_fused = len(whole) > 2 and len(whole) == len(domain.operands)
    if length <= _MAX_STAGED_NARROW and width == 8 and row_bytes % ALIGNMENT:
        return is_huge and (is_fused or length <= 4 or (length > 128 and length % 4 != 0))
    return is_huge and is_fused and length >= _MIN_BOXED_ROW and width != _UNBOXED_WIDTH


def plan_scan(plan: Plan, kernel: Kernel[ScanSpec]) -> None:
    if kernel.spec.sorts:
        domain = Domain.of(kernel)
        plan_sort_rows(plan, kernel, untransposed(plan, domain) if domain.shape[-1] >= _MIN_UNTRANSPOSED else domain)
        return
    if _suits_boxes(plan, whole := _as_rows(kernel, Domain.of(kernel))):
        plan_boxes(Scanning(plan, kernel, whole))
        return
    if _is_tiny(whole):
        body = instance("OneScan", "Body", kernel.spec.indexed, kernel.spec.reverse)
        plan_resident(plan, kernel, body, whole, is_wide=kernel.spec.indexed or kernel.spec.accumulator.size == 8)
        return
    axis, given = kernel.spec.axis, untransposed(plan, Domain.of(kernel))
    domain = _as_rows(kernel, given)
    if _is_by_rows(domain) and _needs_staging(plan, kernel, given):
        plan_staged(Scanning(plan, kernel, given))
    elif _is_by_rows(domain):
        plan_rows(Scanning(plan, kernel, domain), loads_as_rows(given, kernel.spec.loads, [axis]))
    else:
        plan_columns(Scanning(plan, kernel, domain))


def _needs_staging(plan: Plan, kernel: Kernel[ScanSpec], domain: Domain) -> bool:
    """Returns whether a large scan has short rows that vectors in registers would cover badly."""
    axis, length = kernel.spec.axis, domain.shape[kernel.spec.axis]
    if not is_large(plan, domain) or math.prod(domain.shape[axis + 1 :]) != 1:
        return False
    if (domain.keeps_axes or kernel.spec.indexed) and (not 0 < axis == len(domain.shape) - 1 or kernel.spec.reverse):
        return False  # the region finds its coordinates in the order of the other kernels
    if kernel.spec.loads and length >= MIN_PEELED:
        return False  # peeled rows keep the loads wide
    most = _MAX_STAGED_NARROW if domain.max_vector_width() == 8 else tile_points(Scanning(plan, kernel, domain))
    return length % row_width(domain, length) != 0 and length <= most


SCAN = Family(ScanSpec, scan_source, plan_scan)
