"""The launch of transposed.cuh, for either of its main loops."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

from opfuse.backends.base.plan import COUNTER_BYTES, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm import scheduler
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.epilogue import EpilogueOperands
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.quantised.decoder import Decoder
from opfuse.backends.cuda.kernels.gemm.quantised.products import FactorsOfB, Product, source_of
from opfuse.backends.cuda.kernels.gemm.strided import vector_epilogue
from opfuse.backends.cuda.kernels.gemm.tensor_cores import side_by_side
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import F32

_SPLIT_STEP = 128  # K is split at multiples of this
_MOST_SPLITS = 8


class TransposedParams(Struct):
    mainloop: Annotated[Struct, "typename Mainloop::Params"]
    scheduler: Annotated[Struct, "typename Scheduler::Params"]
    b: Annotated[FactorsOfB, "FactorsOfB<First, Second>"]
    b_is_settled: bool  # whether it may be read before the previous kernel ends
    epilogue: Annotated[EpilogueOperands, "EpilogueOperands<Body>"]
    partials: Annotated[Sequence[Operand], "Operand<4>[PRODUCTS]"]
    splits: int
    group_columns: Divisor
    groups: int  # across the matrix
    counters: Annotated[View | None, "u32*"]
    first_counter: int


@dataclass(frozen=True, kw_only=True)
class Transposed(ABC):
    """A config of the kernel. A subclass supplies the main loop."""

    HEADER: ClassVar[str]
    rows: int
    columns: int  # of each B
    warps: int
    splits: int = 1

    @abstractmethod
    def decoders(self, product: Product) -> list[Decoder]:
        """Returns one for each B that the main loop can decode."""

    @abstractmethod
    def readable(self, plan: Plan, product: Product) -> View:
        """Returns A in a form that the main loop can load."""

    @abstractmethod
    def mainloop(self, product: Product, a: View) -> Component: ...

    def resident(self, products: Sequence[Product]) -> int:
        """Returns how many blocks a multiprocessor holds."""
        return 1

    @property
    def label(self) -> str:
        return f"{self}_by_{self.splits}"

    def can_decode(self, products: Sequence[Product]) -> bool:
        return all(len(self.decoders(each)) == len(each.b) for each in products)

    def tiles(self, products: Sequence[Product]) -> int:
        counts = (each.tile_rows(self.rows) * ceil_div(each.problem.domain[3], self.columns) for each in products)
        return self.splits * math.ceil(sum(counts))

    def with_splits(self, products: Sequence[Product], room: int, least_k: int) -> Iterator[Self]:
        """Yields the config, and again with the most splits of K that fit in `room` blocks and are not too short."""
        k = products[0].problem.k
        steps = ceil_div(k, _SPLIT_STEP)
        for most in {
            1,
            max(min(room // self.tiles(products), k // least_k, 1 if products[0].grouped else _MOST_SPLITS), 1),
        }:
            config = replace(self, splits=ceil_div(steps, ceil_div(steps, most)))
            if 4 * sum(config.counters(each.problem) for each in products) <= COUNTER_BYTES:
                yield config

    def sums_bytes(self, slices: int) -> int:
        """Returns the shared memory for this many slices' sums, counted over every B."""
        return 4 * slices * self.rows * (self.columns + 4)

    def heads_nanoseconds(self, products: Sequence[Product]) -> float:
        """Returns the time of an epilogue on whole heads, of which each warp takes one row at a time."""
        mixing = [each.problem for each in products if each.problem.mixing]
        heads = (min(self.rows, each.domain[2]) * self._group_columns(each) // each.head for each in mixing)
        gathers = self.splits == 1 and any(map(self.counters, mixing))
        return 700 * ceil_div(max(heads, default=0), self.warps) + 1200 * gathers

    def _bands(self, problem: Problem) -> int:
        return math.prod(problem.domain[:2]) * ceil_div(problem.domain[2], self.rows)

    def _group_columns(self, problem: Problem) -> int:
        return math.lcm(self.columns, problem.head) if problem.mixing else self.columns

    def counters(self, problem: Problem) -> int:
        """Returns the number of groups of tiles that their last block finishes."""
        gathers = self.splits > 1 or self._group_columns(problem) > self.columns
        return self._bands(problem) * ceil_div(problem.domain[3], self._group_columns(problem)) if gathers else 0

    def launch(self, plan: Plan, products: Sequence[Product]) -> None:
        first, kernels, blocks, counters = products[0].problem, [], 0, 0
        readable = {a: self.readable(plan, each) for a, each in {x.stored_a: x for x in products}.items()}
        for product in products:
            tiles, loop = self._scheduler(plan, product, blocks), self.mainloop(product, readable[product.stored_a])
            kernels.append(self._kernel(plan, product, tiles, loop, counters))
            blocks, counters = blocks + tiles.blocks, counters + self.counters(product.problem)
        fused = side_by_side(kernels)
        plan.launch(
            f"{first.name}_{self}",
            self.HEADER,
            first.source + source_of(each for product in products for each in self.decoders(product)),
            fused.instance,
            blocks=blocks,
            threads=32 * self.warps,
            shared_bytes=fused.shared_bytes,
            params=fused.params,
            is_tuned=True,
        )

    def _scheduler(self, plan: Plan, product: Product, first_block: int) -> scheduler.Scheduler:
        problem, (outer, inner, m, n), size = product.problem, product.problem.domain, product.problem.a.element.size
        tiling = Tiling(self.rows, self.columns * len(product.b), k_blocks=size, splits=self.splits)
        sizes = Sizes(outer * inner, m, n, size * problem.k, len(product.b), True, True)
        if product.grouped:
            return product.grouped.scheduler(tiling, sizes, self.resident([product]) * plan.device.multiprocessors)
        return scheduler.single_tile(replace(problem, partner=0), tiling, sizes, first_block)

    def _kernel(self, plan: Plan, product: Product, tiles: Component, loop: Component, first_counter: int) -> Component:
        problem, decoders = product.problem, self.decoders(product)
        n, gathers = problem.domain[3], self.counters(problem) > 0
        shape = self.splits * problem.domain[0], *problem.domain[1:]
        partials = [plan.allocate_aligned_rows(shape, F32) if gathers else None for _ in decoders]
        params = TransposedParams(
            mainloop=loop.params,
            scheduler=tiles.params,
            b=FactorsOfB.of(product.b, problem.b),
            b_is_settled=all(plan.is_settled(view) for factor in product.b for view in factor.views),
            epilogue=EpilogueOperands.of(problem),
            partials=[Operand.of(view, 4) for view in partials],
            splits=self.splits,
            group_columns=Divisor.of(self._group_columns(problem)),
            groups=ceil_div(n, self._group_columns(problem)),
            counters=plan.counters(first_counter + self.counters(problem)) if gathers else None,
            first_counter=first_counter,
        )
        is_large = self.warps <= 8 and self.rows * self.columns >= 2048 * self.warps and not (gathers or problem.mixing)
        widest = math.gcd(8 if is_large else 4, problem.head, problem.partner if problem.partner > 1 else 0)
        width = widest if problem.mixing else min(widest, max(self.rows * self.columns // (32 * self.warps), 1))
        parts = tiles.instance, loop.instance, decoders[0].name, decoders[-1].name, vector_epilogue(problem, width)
        return Component(
            instance("TransposedGemm", *parts, gathers), params, loop.shared_bytes + tiles.shared_bytes + 16
        )
