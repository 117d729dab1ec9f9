"""The kernel of mixed_input.cuh: its configs, their cost model, and its launch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import ALIGNMENT, View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.cost import overlapped
from opfuse.backends.cuda.kernels.gemm.grouped.groups import GroupParams, one_group
from opfuse.backends.cuda.kernels.gemm.quantised.products import FactorsOfB, Product, RowPicks
from opfuse.backends.cuda.kernels.gemm.quantised.staged_decoder import StagedDecoder, staged_decoder
from opfuse.backends.cuda.kernels.gemm.quantised.staged_patch import K_BLOCK
from opfuse.backends.cuda.kernels.gemm.strided import vector_epilogue, vector_width
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Struct
from opfuse.backends.cuda.tensor_map import TensorMap

_ROW_STEP, _ROW_BYTES = 16, 2 * K_BLOCK
_SUMS_BYTES = 4 * _ROW_STEP * 68
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_MOST_STAGES = 8
_MOST_MMA_LOOP_ROWS = 5  # in a usual group
_LEAST_UNGROUPED_ROWS = 257  # fewer are one row of tiles for the wgmma main loop, which decodes in fewer instructions


class Shape(NamedTuple):
    heights: tuple[int, ...]  # for which the main loop is compiled
    consumers: int
    per_turn: int  # the k-blocks of a consumer's turn at wgmma, or 0 for mma.sync
    k_blocks: int  # in a stage, at most
    span: int  # in k-blocks, at most
    blocks: int = 1  # on a multiprocessor

    @property
    def rows(self) -> int:
        return self.heights[0]

    @property
    def producer_warps(self) -> int:
        return 4 // self.blocks


GROUPED_SHAPES = [
    Shape((16, 8), 1, 0, 4, 12, blocks=4),
    Shape((16, 8), 4, 0, 4, 12),
    Shape((32, 24, 16), 4, 0, 4, 9),
    Shape((48, 32, 16), 4, 2, 4, 9),
    Shape((96, 80, 64, 48), 4, 1, 3, 6),
    Shape((160, 144, 128, 64), 3, 1, 2, 6),
    Shape((192, 176, 160, 96), 3, 1, 2, 6),
]
UNGROUPED_SHAPES = [
    Shape((160, 144, 128), 3, 1, 2, 8),
    Shape((192, 176, 160), 3, 1, 2, 8),
    Shape((192, 176, 160), 2, 2, 2, 8),
]


class MixedInputParams(Struct):
    a: TensorMap
    codes: Annotated[Sequence[TensorMap | None], "TensorMap[2]"]
    box_rows: Divisor  # of A
    data: Annotated[View, "const void*"]  # of A, for a gather
    chunks_per_row: int
    picks: RowPicks
    b: Annotated[FactorsOfB, "FactorsOfB<First, Second>"]
    k: int
    groups: Annotated[GroupParams, "typename Table::Params"]


@dataclass(frozen=True)
class MixedInput:
    shape: Shape
    depth: int  # of a stage
    span: int  # in stages
    stages: int
    height: int  # of the tallest tile

    @property
    def name(self) -> str:
        return f"mixed_{self.shape.rows}x{64 * self.shape.consumers}x{self.depth}"

    @property
    def label(self) -> str:
        return f"{self.name}_{self.height}_rows"

    def decoders(self, product: Product) -> list[StagedDecoder]:
        options = self.depth, self.span, 64 // len(product.b), self.shape.per_turn > 0
        return [each for factor in product.b if (each := staged_decoder(factor, *options))]

    def can_decode(self, product: Product) -> bool:
        """Codes that TMA cannot load are copied a span at a time, and suit only wgmma's order of K."""
        decoders = self.decoders(product)
        agree = len(decoders) == len(product.b) and len({each.spread for each in decoders}) == 1
        return agree and (all(each.codes for each in decoders) or (self.span == 1 and self.shape.per_turn > 0))

    def columns(self, product: Product) -> int:
        return 64 * self.shape.consumers // len(product.b)

    def across(self, product: Product) -> int:
        return ceil_div(product.problem.domain[3], self.columns(product))

    def shared_bytes(self, product: Product) -> int:
        shape, decoders = self.shape, self.decoders(product)
        codes = sum(ceil_div(self.columns(product) * x.codes.bytes, 1024) * 1024 for x in decoders if x.codes)
        stage = shape.rows * _ROW_BYTES * ceil_div(self.depth, K_BLOCK) + codes
        records = 32 * shape.consumers * (decoders[0].record_bytes + decoders[-1].record_bytes)
        span = records + max(shape.consumers * sum(each.panel_bytes for each in decoders), 16)
        pipelines = self.stages * (stage + 16) + (ceil_div(self.stages - 1, self.span) + 1) * (span + 16)
        sums = shape.consumers * _SUMS_BYTES * min(shape.rows // _ROW_STEP, 2)
        return pipelines + sums + (product.grouped.table_bytes if product.grouped else 0) + 16

    def launch(self, plan: Plan, products: Sequence[Product]) -> None:
        (product,), shape = products, self.shape
        problem, grouped, decoders = product.problem, product.grouped, self.decoders(product)
        a, across = addressable(plan, product.stored_a), self.across(product)
        box_rows = min(math.gcd(shape.rows, 32) if grouped else self.height, a.shape[2])
        params = MixedInputParams(
            a=TensorMap(a, (1, 1, box_rows, K_BLOCK)),
            codes=[x.tensor_map(self.columns(product)) if x else None for x in (decoders[0].codes, decoders[-1].codes)],
            box_rows=Divisor.of(box_rows),
            data=a,
            chunks_per_row=a.element.bytes_for(a.strides[2]) // ALIGNMENT,
            picks=RowPicks.of(product),
            b=FactorsOfB.of(product.b, problem.b),
            k=problem.k,
            groups=grouped.params(self.height, across) if grouped else one_group(problem, self.height, across),
        )
        table = grouped.table if grouped else instance("OneGroup", problem.body)
        types = table, decoders[0].name, decoders[-1].name, vector_epilogue(problem, 8 // len(product.b))
        tile = product.index_type, instance("Heights", *shape.heights), shape.consumers, shape.producer_warps
        pipeline = shape.blocks, self.depth, self.stages, self.span, shape.per_turn
        tile_rows = grouped.most_tile_rows(self.height) if grouped else ceil_div(problem.domain[2], self.height)
        plan.launch(
            f"{problem.name}_{self.name}",
            "kernels/gemm/quantised/mixed_input.cuh",
            problem.source + "".join(dict.fromkeys(each.source for each in decoders)),
            instance("MixedInputGemm", *types, *tile, *pipeline),
            blocks=min(tile_rows * across, shape.blocks * plan.device.multiprocessors),
            threads=128 * shape.consumers + 32 * shape.producer_warps,
            shared_bytes=self.shared_bytes(product),
            params=params,
            is_tuned=True,
        )


def _suits(product: Product, device: DeviceInfo) -> bool:
    problem, a = product.problem, product.stored_a
    is_matrix = problem.domain[:2] == (1, 1) and problem.domain[2] >= _LEAST_UNGROUPED_ROWS
    is_plain = not problem.head and not problem.scattered and (product.grouped is not None or is_matrix)
    is_wide = vector_width(problem, 8) * len(product.b) >= 4 and all(each.is_weight for each in product.b)
    fits = product.can_pick_rows and a.shape[2] * max(a.strides[2], problem.k) < 2**34
    return device.is_hopper and a.element.bits == 16 and problem.k % 16 == 0 and is_plain and is_wide and fits


def _is_for_the_mma_loop(product: Product) -> bool:
    """Whether that main loop is as fast: for one token, and for some groups of a few rows in its whole steps of K.

    Those have narrow codes, or a K that allows only short spans. N counts too, since it is the K of a block's other
    product, and the two must agree: a kernel keeps the share of L1 that the one before it left.
    """
    n, k = product.problem.domain[3], product.problem.k
    is_narrow = all(b.stored_bytes < b.lines * b.k for b in product.b)
    suits = k % 128 == 0 and (is_narrow or 128 in (n % 256, k % 256)) and product.usual_rows <= _MOST_MMA_LOOP_ROWS
    return suits or (product.grouped is not None and not product.grouped.is_sorted)


def _pipelined(shape: Shape, product: Product, device: DeviceInfo) -> MixedInput | None:
    """Returns the config with the deepest stages of which shared memory holds enough. They must divide K."""
    room, k = (device.shared_bytes + _RESERVED_BYTES) // shape.blocks - _RESERVED_BYTES, product.problem.k
    step = math.gcd(k, K_BLOCK) if shape.per_turn else K_BLOCK
    for depth in (each for each in range(K_BLOCK * shape.k_blocks, 0, -step) if k % each == 0):
        longest = next(x for x in range(shape.span // ceil_div(depth, K_BLOCK), 0, -1) if k % (x * depth) == 0)
        for span in dict.fromkeys([longest, 1]):
            config = MixedInput(shape, depth, span, _MOST_STAGES, shape.rows)
            for stages in range(_MOST_STAGES, 1 if shape.blocks > 1 else 2, -1) if config.can_decode(product) else ():
                if (config := replace(config, stages=stages)).shared_bytes(product) <= room:
                    return config
    return None


def _heights(shape: Shape, product: Product) -> list[int]:
    """Returns the heights of tile that are worth a try. Without groups, lower tiles may fill their last wave better."""
    if not product.grouped:
        return list(shape.heights[:2])
    is_near = product.usual_rows <= 2 * shape.rows or shape.consumers == 3
    return [shape.rows] * (is_near and (shape.rows <= 48 or shape.rows <= 4 * product.usual_rows))


def estimates(plan: Plan, products: Sequence[Product]) -> Iterator[tuple[MixedInput, float]]:
    """Yields the configs that can run a lone product, each with its time in nanoseconds."""
    if len(products) > 1 or not _suits(product := products[0], plan.device) or _is_for_the_mma_loop(product):
        return
    for shape in GROUPED_SHAPES if product.grouped else UNGROUPED_SHAPES:
        if (heights := _heights(shape, product)) and (config := _pipelined(shape, product, plan.device)):
            for each in (replace(config, height=height) for height in heights):
                yield each, _nanoseconds(each, product, plan.device)


def _nanoseconds(config: MixedInput, product: Product, device: DeviceInfo) -> float:
    """Returns the estimated time. The constants are a fit to the configs' times on an H200.

    The consumers' decoding and products add up, as long as there are enough of them to hide each one's latency.
    """
    shape, problem, decoder = config.shape, product.problem, config.decoders(product)[0]
    tile_rows, decoding = product.tile_rows(config.height), max(decoder.instructions, 2.5)
    rounding = 0 if not product.grouped else 8 if shape.per_turn else 4
    rows = max(min(problem.domain[2] / tile_rows + rounding, config.height), shape.heights[-1])
    k_block = (8000 if shape.per_turn else 4000) / (config.depth * config.span)  # for the scattered copies
    if shape.per_turn:
        k_block += 12 * decoding + rows + 1600 / config.depth
        k_block += 42 if product.grouped else 14 if shape.consumers == 2 else -6
    else:
        k_block += 8 + 22 * decoding + 2.2 * rows + 5 * (shape.blocks > 1)
    tiles = math.ceil(tile_rows * config.across(product) / device.multiprocessors)
    one_tile = problem.k / K_BLOCK * k_block + rows * (3.5 + 2.7 * len(problem.inputs))
    busy = max(tiles * shape.consumers, 2 * ceil_div(tiles, shape.blocks)) * one_tile
    if not product.grouped:  # decoding at length throttles the card more than a plain GEMM does
        busy *= 1 + 0.15 * min(busy / 400_000, 1) ** 2
    return (6000 if product.grouped else 4000) + overlapped(8, busy, product.weight_bytes / 4100)
