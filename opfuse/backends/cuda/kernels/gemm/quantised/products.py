"""A product together with the regions of its factors, and what the kernels that take such products share."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Protocol

from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm import configs, reduction
from opfuse.backends.cuda.kernels.gemm.grouped.groups import Grouped
from opfuse.backends.cuda.kernels.gemm.problem import Problem, problems_of
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import Decoder
from opfuse.backends.cuda.kernels.gemm.quantised.factor import Factor, FactorParams
from opfuse.backends.cuda.kernels.gemm.tensor_cores import (
    MakeMainloop,
    joint_sizes,
    launch_hopper,
    launch_scheduled,
    sizes_of,
)
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import GemmSpec


class FactorsOfB(Struct):
    """`FactorsOfB<First, Second>` of decoder.cuh. Unless the GEMM is dual, the second repeats the first."""

    first: Annotated[FactorParams, "typename First::Params"]
    second: Annotated[FactorParams, "typename Second::Params"]

    @staticmethod
    def of(factors: Sequence[Factor], stand_ins: Sequence[View]) -> "FactorsOfB":
        return FactorsOfB(first=factors[0].params(stand_ins[0]), second=factors[-1].params(stand_ins[-1]))


class RowPicks(Struct):
    """Which row of the stored A each row of a product is: `RowPicks` of row_picks.cuh."""

    rows: Annotated[Operand, "Operand<1>"]  # if they are gathered
    indices: int  # how many of them pick a row
    repeats: Divisor

    @staticmethod
    def of(product: "Product") -> "RowPicks":
        rows, repeats = (product.grouped.rows, product.grouped.repeats) if product.grouped else (None, 1)
        return RowPicks(
            rows=Operand.of(rows, 1), indices=product.stored_a.shape[2] * repeats, repeats=Divisor.of(repeats)
        )


@dataclass(frozen=True)
class Product:
    """A problem in which each factor that has a region is a stand-in."""

    problem: Problem
    a: Factor | None
    b: Sequence[Factor]
    grouped: Grouped | None = None

    def tile_rows(self, height: int) -> float:
        """Returns the number of rows of tiles over all batches, or the usual number over all groups."""
        outer, inner, m, _ = self.problem.domain
        return self.grouped.usual_tile_rows(height) if self.grouped else outer * inner * ceil_div(m, height)

    @property
    def stored_a(self) -> View:
        """A before any gather of its rows, with each broadcast batch axis cut to size 1."""
        return self.grouped.source.with_axis(0).with_axis(0) if self.grouped else self.problem.a.unbroadcast(2)

    @property
    def index_type(self) -> object:
        """The C++ type of the list of A's rows, or void if they are in order."""
        return self.grouped.rows.element if self.grouped and self.grouped.rows else "void"

    @property
    def can_pick_rows(self) -> bool:
        return not self.grouped or 0 < self.grouped.source.shape[0] * self.grouped.repeats < 2**31

    @property
    def usual_rows(self) -> int:
        """Those of one matrix, or of a group that has any."""
        m = self.problem.domain[2]
        return math.ceil(m / self.grouped.usual_tile_rows(m)) if self.grouped else m

    @property
    def weight_bytes(self) -> int:
        """The bytes of the Bs that it usually reads."""
        share = self.grouped.usual_tile_rows(self.grouped.m) / self.grouped.groups if self.grouped else 1
        return round(share * sum(factor.stored_bytes for factor in self.b))

    @property
    def flops(self) -> int:
        return self.problem.flops // (self.grouped.groups if self.grouped else 1)


class Config(Protocol):
    """A way to run some products in one launch."""

    @property
    def label(self) -> str: ...

    def launch(self, plan: Plan, products: Sequence[Product]) -> None: ...


@dataclass(frozen=True)
class HopperConfig:
    """What the configs that replace only the main loop of Hopper's GEMM share."""

    tiling: Tiling
    sizes: Sizes

    @property
    def label(self) -> str:
        return self.tiling.label


def with_operands(kernel: Kernel[GemmSpec], views: Mapping[int, View]) -> Kernel[GemmSpec]:
    """Returns the kernel with these factors replaced. Sizes that only regions read become views, to keep positions."""
    filler = kernel.outputs[0]
    inputs = [views.get(number, filler if isinstance(each, int) else each) for number, each in enumerate(kernel.inputs)]
    return replace(kernel, inputs=inputs)


def products_of(plan: Plan, kernel: Kernel[GemmSpec], factors: Mapping[int, Factor]) -> list[Product]:
    """`factors` has one for each B, and perhaps for A, by the position of its operand."""
    stand_ins = {operand: factor.stand_in(operand) for operand, factor in factors.items()}
    of_buffer = {view.buffer: factors[operand] for operand, view in stand_ins.items()}
    if kernel.spec.grouping:
        grouped = Grouped.of(with_operands(kernel, stand_ins))
        return [
            Product(grouped.problem, factors.get(0), [of_buffer[view.buffer] for view in grouped.problem.b], grouped)
        ]
    problems = problems_of(plan, with_operands(kernel, stand_ins))
    return [Product(each, factors.get(0), [of_buffer[view.buffer] for view in each.b]) for each in problems]


def source_of(decoders: Iterable[Decoder]) -> str:
    return "".join(dict.fromkeys(decoder.source for decoder in decoders))


def launch_tiles(
    plan: Plan,
    problems: Sequence[Problem],
    tiling: Tiling,
    sizes: Sizes,
    loops: Sequence[MakeMainloop],
    grouped: Grouped | None,
) -> None:
    """Adds the launch of Hopper's GEMM with these main loops, and a second if that cannot run the epilogue."""
    if grouped:
        tiles = grouped.scheduler(tiling, sizes, plan.device.multiprocessors)
        launch_scheduled(plan, problems, tiling, sizes, [tiles], loops)
        return
    if sizes.has_epilogue and (tiling.splits == 1 or tiling.in_cluster):
        launch_hopper(plan, problems, tiling, sizes, loops)
        return
    (problem,) = problems
    bare = reduction.without_epilogue(plan, problem, tiling.splits)
    launch_hopper(plan, [bare], tiling, sizes, loops)
    reduction.launch(plan, problem, bare.outputs, tiling.splits)


def grouped_tilings(product: Product, sizes: Sizes, candidates: Sequence[Tiling]) -> Iterator[tuple[Tiling, Sizes]]:
    """Yields the tilings that can run a grouped product, each with the sizes of a batch that has as many tiles."""
    for tiling in candidates:
        rows = min(tiling.m, product.problem.domain[2])
        alike = replace(sizes, batch=math.ceil(product.tile_rows(tiling.m)), m=rows, may_swap=False)
        if not tiling.in_cluster and configs.fits(tiling, alike):
            yield tiling, alike


def shared_sizes(plan: Plan, problems: Sequence[Problem], candidates: Sequence[Tiling], may_swap: bool) -> Sizes | None:
    """Returns the sizes of one launch of Hopper's GEMM for all the problems, or None if they cannot share one."""
    each = [replace(sizes_of(plan, problem, True, True), may_defer=False) for problem in problems]
    sizes = each[0] if len(each) == 1 else joint_sizes(plan, each)
    if sizes is None or len({problem.a for problem in problems}) > 1:
        return None
    sizes = replace(sizes, may_swap=sizes.may_swap and may_swap)
    if any(configs.fits(tiling, sizes) for tiling in candidates if not tiling.in_cluster):
        return sizes
    return replace(sizes, mixings=(), has_epilogue=False, direct_operands=0) if len(problems) == 1 else None
