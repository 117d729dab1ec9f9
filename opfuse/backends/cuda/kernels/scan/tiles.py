"""What the plans of the scan kernels share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Domain, DomainParams
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel import ScanSpec

_LARGE_POINTS = 4096  # for each multiprocessor
_PREFETCH_BYTES = 8 << 20  # how far ahead inputs are prefetched into L2
_HEADER_BYTES = 128  # before the statuses: a cache line for the epoch


class ScanParams(Struct):
    domain: Annotated[DomainParams, "Domain<Body, AXES, RANK>"]
    rows: int
    tiles: int = 1  # along one row
    prefetch_distance: int = 0  # a block prefetches the inputs of the block this much later; 0 for no prefetch
    # A peeled row's first vector starts before the row by this, plus `row_shift` for each row, modulo the width.
    shift: int = 0
    row_shift: int = 0
    statuses: int = 0  # of one row's tiles
    tile_status: Annotated[View | None, "u64*"] = None  # see look_back.cuh


@dataclass(frozen=True)
class Scanning:
    """A scan in registers, over a domain whose last axis is the scanned one."""

    plan: Plan
    kernel: Kernel[ScanSpec]
    domain: Domain

    @property
    def body(self) -> str:
        spec = self.kernel.spec
        return instance("Indexed", "Body", self.domain.index_type, spec.reverse) if spec.indexed else "Body"

    @property
    def state_bytes(self) -> int:
        """The size of a running total in registers, with its index if it has one."""
        size = max(self.kernel.spec.accumulator.size, 4)
        return size if not self.kernel.spec.indexed else 8 if size == 4 and self.domain.index_type == "u32" else 16

    def tile_status(self, statuses: int, is_chained: bool = False) -> View | None:
        """Returns the workspace for this many statuses. A chain carries floats in f64."""
        size = 2 * max(self.state_bytes, 8 * is_chained)
        return self.plan.tile_status(_HEADER_BYTES + statuses * size) if statuses else None

    def vectors_held(self, width: int) -> int:
        """Returns the most vectors that a thread holds. A lone narrow input stays packed: see `keep_packed`."""
        is_packed = self.domain.inputs == 1 and width == 8 and not self.kernel.spec.indexed
        size = 2 if is_packed else self.state_bytes
        return max(128 // (size * width * (2 if self.domain.inputs > 2 else 1)), 1)

    def resident_threads(self, is_vectorised: bool) -> int:
        """Returns the threads per SM to compile for. An unfused scan fits in 64 registers, and others get 128."""
        is_plain = len(self.domain.operands) == 2 and not self.kernel.spec.indexed
        return 1024 if is_vectorised and is_plain and self.plan.device.is_hopper else 512

    def launch(
        self, name: str, modes: str, arguments: Sequence[object], blocks: int, threads: int, params: ScanParams
    ) -> None:
        layout = (len(self.domain.shape), self.domain.rank, modes, self.domain.index_type)
        self.plan.launch(
            f"{self.kernel.name}_{name}",
            "kernels/scan/scan.cuh" if name in ("rows", "tiles") else "kernels/scan/scan_columns.cuh",
            self.kernel.source,
            instance(f"Scan{name.title()}", self.body, *layout, *arguments),
            blocks=blocks,
            threads=threads,
            params=params,
            is_tuned="STRIDED" not in modes,
        )


def is_large(plan: Plan, domain: Domain) -> bool:
    """Returns whether a scan is bound by the rate of memory, and not by latency."""
    return math.prod(domain.shape) >= _LARGE_POINTS * plan.device.multiprocessors


def tree_nodes(tiles: int, threads: int, columns: int, slots: int = 8, children: int = 32) -> int:
    """Returns how many nodes `TreeLookBack` of look_back.cuh has over this many tiles."""
    groups = threads // columns
    radix = min(max(groups, children), slots * groups)
    return tiles + tree_nodes(ceil_div(tiles, radix), threads, columns, slots, children) if tiles > 1 else 0


def prefetch_distance(domain: Domain, blocks: int, tile_points: int) -> int:
    """Returns how many blocks ahead to prefetch, or 0 if the scan is too small to gain from it."""
    sizes = [view.element.bytes_for(tile_points) for view in domain.views]
    inputs = zip(domain.pointwise, domain.views, sizes, strict=True)
    read = sum(
        size
        for number, view, size in inputs
        if number < domain.inputs and view.distinct_bytes == view.element.bytes_for(view.count)
    )
    distance = _PREFETCH_BYTES // max(read, *sizes)
    return distance if blocks > 2 * distance else 0


def untransposed(plan: Plan, domain: Domain) -> Domain:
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
