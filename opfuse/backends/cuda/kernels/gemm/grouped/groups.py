"""A grouped product's problem, and the host side of groups.cuh and scheduler.cuh."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.backend import DeviceLimitError
from opfuse.backends.base.plan import Kernel, power_of_two
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.epilogue import EpilogueOperands
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.scheduler import Patch, Scheduler, last_starts
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import GemmSpec

_MAX_GROUPS = 4095
_MAX_ROWS = 2**30
_BAND_ROWS = 2048


class GroupParams(Struct):
    offsets: Annotated[Operand, "Operand<1>"]
    groups: int
    rows: int
    tile_rows: Divisor
    band_rows: Divisor  # of tiles
    across: Divisor  # the tiles in a row of them
    epilogue: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]
    inputs_by_group: int  # a bit for each


class GroupedSchedulerParams(Struct):
    groups: Annotated[GroupParams, "typename Table::Params"]
    patch: Patch
    n: int
    k: int
    width: int  # this and the rest are as in SchedulerParams
    last_column: int
    resident: int


def one_group(problem: Problem, tile_rows: int, across: int) -> GroupParams:
    """Returns the parameters of a product that is not grouped."""
    return GroupParams(
        offsets=Operand.of(None, 1),
        groups=1,
        rows=problem.domain[2],
        tile_rows=Divisor.of(tile_rows),
        band_rows=Divisor.of(max(_BAND_ROWS // tile_rows, 1)),
        across=Divisor.of(across),
        epilogue=EpilogueOperands.of(problem),
        inputs_by_group=0,
    )


@dataclass(frozen=True)
class Grouped:
    """A product whose outer batches are its groups. A and the outputs are broadcast along them."""

    problem: Problem
    offsets: View  # or each row's group, if they are not sorted
    inputs_by_group: int
    source: View  # the matrix that A's rows come from
    rows: View | None  # which of them, if they are gathered; `problem.a` then gives only sizes
    repeats: int
    is_sorted: bool

    @staticmethod
    def of(kernel: Kernel[GemmSpec]) -> "Grouped":
        given = {number: x for number, x in enumerate([*kernel.inputs, *kernel.outputs]) if isinstance(x, View)}
        (part,), (offsets, *rows) = kernel.spec.parts, (given[position] for position in kernel.spec.grouping)
        source, (groups, k, n), m = given[0], given[part.b[0]].shape, kernel.outputs[0].shape[0]
        if groups > _MAX_GROUPS or m >= _MAX_ROWS:
            raise DeviceLimitError(f"a grouped product on the GPU takes {_MAX_GROUPS:,} groups, and under 2^30 rows")

        def batched(view: View, *matrix: int) -> View:
            return view.broadcast((groups, *matrix)).with_axis(1)

        problem = Problem(
            kernel.name,
            kernel.source,
            kernel.spec.accumulator,
            batched(replace(source, shape=(m, k)), m, k),
            [batched(given[position].transposed(), n, k) for position in part.b],
            [batched(given[position], m, n) for position in part.inputs],
            [batched(given[position], m, n) for position in part.outputs],
        )
        by_group = sum((len(given[position].shape) == 3) << number for number, position in enumerate(part.inputs))
        is_sorted = m > kernel.spec.unsorted_up_to
        offsets = offsets if is_sorted else given[kernel.spec.grouping[-1] + 1]
        return Grouped(problem, offsets, by_group, source, rows[0] if rows else None, kernel.spec.repeats, is_sorted)

    @property
    def groups(self) -> int:
        return self.problem.domain[0]

    @property
    def m(self) -> int:
        return self.problem.domain[2]

    def most_tile_rows(self, height: int) -> int:
        """Returns the most rows of tiles that any offsets can give."""
        used = min(self.groups, self.m) if self.is_sorted else self.m
        return used + (self.m - used) // height

    def usual_tile_rows(self, height: int) -> float:
        """Returns the expected number, if each row picks its group at random. A token's k rows pick different ones."""
        mean = self.m / self.groups
        if mean <= 1 / 8 or not self.is_sorted:
            return self.m
        spread, least = math.sqrt(2 * mean), max(int((mean - 6 * math.sqrt(mean)) // height), 0)
        beyond = range(least + 1, int((mean + 6 * math.sqrt(mean)) // height) + 1)
        first = 1 if least else 1 - math.exp(-mean)
        return self.groups * (least + first + sum(math.erfc((n * height + 0.5 - mean) / spread) / 2 for n in beyond))

    @property
    def table_bytes(self) -> int:
        return 8 * max(power_of_two(self.groups + 1), 32) if self.is_sorted else 8 * 32 + 16

    @property
    def table(self) -> str:
        """The C++ type of the table of groups."""
        if not self.is_sorted:
            return instance("UnsortedGroups", self.problem.body, self.offsets.element)
        return instance("Groups", self.problem.body, self.table_bytes // 256)

    def params(self, tile_rows: int, across: int) -> GroupParams:
        whole, offsets = one_group(self.problem, tile_rows, across), Operand.of(self.offsets, 1)
        return replace(whole, offsets=offsets, groups=self.groups, inputs_by_group=self.inputs_by_group)

    def scheduler(self, tiling: Tiling, sizes: Sizes, most_clusters: int) -> Scheduler:
        height, (_, across) = tiling.m * tiling.patch[0], tiling.patches(sizes)
        clusters = min(most_clusters, self.most_tile_rows(height) * across)
        params = GroupedSchedulerParams(
            groups=self.params(height, across),
            patch=Patch.of(*tiling.patch),
            n=sizes.n,
            k=self.problem.k,
            width=tiling.columns(sizes),
            last_column=last_starts(self.problem, tiling, sizes)[1],
            resident=clusters,
        )
        name = instance("GroupedTileScheduler", self.problem.tile_shape(tiling), self.table)
        return Scheduler(name, params, self.table_bytes, blocks=clusters * tiling.patch_blocks, is_ragged=True)
