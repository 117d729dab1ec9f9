"""True f32 products on Hopper's bf16 tensor cores: the host side of bf16_terms.cuh and mainloop_emulated.cuh."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.gemm import mainloop, reduction
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.strided import is_k_major, split_counts
from opfuse.backends.cuda.kernels.gemm.tensor_cores import launch_hopper
from opfuse.backends.cuda.kernels.gemm.tiles import Sizes, Tiling
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.support.elements import BF16, F32, I32

TERMS, BLOCK = 3, 64
_THREADS, _WIDTH, _BLOCKS_PER_MULTIPROCESSOR = 256, 8, 16
_MOST_SCRATCH_BYTES = 4 << 30  # the tiled kernel is half as fast, but needs none


class SplitOperand(Struct):
    source: Annotated[Operand, "Operand<4>"]  # with its densest axis last
    terms: Annotated[Operand, "Operand<4>"]
    vectors: Annotated[Sequence[int], "i64[4]"]  # along each axis, with K rounded up to whole blocks
    count: int  # of vectors
    is_k_major: bool
    is_aligned: bool


class SplitParams(Struct):
    operands: Annotated[Sequence[SplitOperand], "SplitOperand[OPERANDS]"]
    has_large: Annotated[View, "i32*"]


class EmulatedParams(Struct):
    terms: Annotated[Struct, "typename Base::Params"]
    a: Annotated[Operand, "Operand<4>"]
    b: Annotated[Sequence[Operand], "Operand<4>[Tile::PRODUCTS]"]
    has_large: Annotated[View, "i32*"]
    split_blocks: int


def _sizes(problems: Sequence[Problem]) -> Sizes:
    """Returns the sizes of the products of the terms, as if they were one."""
    first, n = problems[0], sum(problem.domain[3] for problem in problems)
    outer, inner, m, _ = first.domain
    k_bytes = BF16.bytes_for(TERMS * ceil_div(first.k, BLOCK) * BLOCK)
    return Sizes(outer * inner, m, n, k_bytes, len(first.b), is_k_major(first.a), is_k_major(first.b[0]))


def _scratch_bytes(problems: Sequence[Problem]) -> int:
    operands = (problems[0].a, *(view for problem in problems for view in problem.b))
    return sum(math.prod(view.unbroadcast(2).shape[:3]) for view in operands) * _sizes(problems).k_bytes


@dataclass(frozen=True)
class Emulated:
    """A config of the emulated GEMM."""

    m: int
    n: int  # over both B operands of a dual GEMM
    splits: int = 1

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.m, self.n, k_blocks=TERMS, splits=self.splits)

    def can_mix(self, problem: Problem) -> bool:
        return not problem.mixing or self.tiling.can_mix(problem.mixing, is_k_major(problem.b[0]))

    def launch(self, plan: Plan, *problems: Problem) -> None:
        """Adds one launch that splits all the operands, and one for all the products, which must share A."""
        sizes = _sizes(problems)
        weights = [(view, sizes.b_is_k_major) for problem in problems for view in problem.b]
        (a, *b), has_large = _split(plan, [(problems[0].a, sizes.a_is_k_major), *weights])
        source_of = {terms.buffer: view for terms, (view, _) in zip(b, weights, strict=True)}

        def loop(problem: Problem, tiling: Tiling, sizes: Sizes, shared_bytes: int) -> Component:
            base = mainloop.hopper(problem, tiling, sizes, shared_bytes)
            params = EmulatedParams(
                terms=base.params,
                a=Operand.of(problems[0].a, 4),
                b=[Operand.of(source_of[terms.buffer], 4) for terms in problem.b],
                has_large=has_large,
                split_blocks=has_large.count,
            )
            name = instance("EmulatedMainloop", base.instance)
            return replace(base, instance=name, params=params, header="kernels/gemm/mainloop_emulated.cuh")

        remaining = iter(b)
        of_terms = [
            replace(problem, name=f"{problem.name}_emulated", a=a, b=[next(remaining) for _ in problem.b])
            for problem in problems
        ]
        launch_hopper(plan, of_terms, self.tiling, sizes, [loop] * len(problems))


def estimates(problems: Sequence[Problem], device: DeviceInfo) -> Iterator[tuple[Emulated, float]]:
    """Yields the configs that can run these problems in one launch, each with its time in nanoseconds."""
    first, sizes = problems[0], _sizes(problems)
    is_f32 = all(view.element is F32 for each in problems for view in (each.a, *each.b)) and first.result is F32
    are_alike = all(each.a == first.a and is_k_major(each.b[0]) == sizes.b_is_k_major for each in problems)
    fits = first.k > 0 and max(sizes.m, sizes.n, sizes.k_bytes) < 2**30 and sizes.batch * sizes.m * sizes.n < 2**40
    if not (device.is_hopper and is_f32 and are_alike and fits and _scratch_bytes(problems) <= _MOST_SCRATCH_BYTES):
        return
    for shape in (Emulated(m, n) for m in (128, 64) for n in (128, 64)):
        if not sizes.b_is_k_major and shape.n // sizes.products < 64:  # the width of a swizzled tile
            continue
        for splits in split_counts(first.k, BLOCK, shape.tiling.tiles(sizes), device.multiprocessors):
            config = replace(shape, splits=splits)
            if len(problems) == 1 or (splits == 1 and all(map(config.can_mix, problems))):
                yield config, _nanoseconds(config, problems, sizes, device.multiprocessors)


def _nanoseconds(config: Emulated, problems: Sequence[Problem], sizes: Sizes, multiprocessors: int) -> float:
    """Returns the estimated time of both launches. The constants are a least-squares fit to times on an H200."""
    first, area = problems[0], config.m * config.n
    splitting = 3570 + _scratch_bytes(problems) / 2190
    tile = ceil_div(first.k, config.splits * BLOCK) * (0.072 * area + 2.1 * (config.m + config.n)) + 0.106 * area + 520
    if not all(view.has_aligned_rows() for view in first.outputs):  # a fragment's stores then fill few sectors
        splitting, tile = splitting + 1400, tile + 0.0035 * area * config.n * (config.splits == 1)
    waves = ceil_div(config.tiling.tiles(sizes), multiprocessors)
    return splitting + waves * tile + reduction.nanoseconds(first, config.splits)


def _split(plan: Plan, operands: Sequence[tuple[View, bool]]) -> tuple[list[View], View]:
    """Adds the launch that splits each operand, K-major or not. Returns their terms, and its blocks' reports."""
    each, terms = [], []
    for view, along_k in operands:
        *leading, k = view.unbroadcast(2).shape
        k = ceil_div(k, BLOCK) * BLOCK
        source = (view if along_k else view.transposed()).unbroadcast(2)
        lines, length = (leading[2], k) if along_k else (k, leading[2])
        shape = (lines, TERMS * length) if along_k else (TERMS * lines, length)
        stored = plan.allocate_aligned_rows((*leading[:2], *shape), BF16)
        vectors = (*leading[:2], lines, ceil_div(length, _WIDTH))
        each.append(
            SplitOperand(
                source=Operand.of(source, 4),
                terms=Operand.of(stored, 4),
                vectors=vectors,
                count=math.prod(vectors),
                is_k_major=along_k,
                is_aligned=source.has_aligned_rows(),
            )
        )
        terms.append((stored if along_k else stored.transposed()).broadcast((*view.shape[:3], TERMS * k)))
    needed = ceil_div(sum(operand.count for operand in each), _THREADS)
    has_large = plan.allocate([min(needed, _BLOCKS_PER_MULTIPROCESSOR * plan.device.multiprocessors)], I32)
    plan.launch(
        "split_into_bf16",
        "kernels/gemm/bf16_terms.cuh",
        "",
        instance("SplitIntoTerms", len(each)),
        blocks=has_large.count,
        threads=_THREADS,
        params=SplitParams(operands=each, has_large=has_large),
        is_tuned=True,
    )
    return terms, has_large
