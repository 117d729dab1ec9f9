"""The host side of the main loops in mainloop_sm90.cuh and mainloop_sm80.cuh."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.kernels.gemm.component import Component
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.tiles import K_BLOCK_BYTES, Sizes, Tiling
from opfuse.backends.cuda.kernels.map.family import addressable
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.backends.cuda.tensor_map import TensorMap
from opfuse.support.elements import BF16, F16, F32, I8, I32

_MAX_STAGES, _AMPERE_STAGES = 12, 3
_PREFETCHED_BYTES = 32768  # of the weights, by each block
_MOST_PREFETCHERS = 3  # with more tiles to a weight, tensor cores are the limit, and a longer prefetch only delays them
_SHORT_K_BLOCKS = 16  # up to which memory is the limit with many rows too, so that all the operands are prefetched
_EARLY_K_BLOCKS = 4  # of the activations, if they are; and the most blocks that then share out an operand's prefetch


class HopperMainloopParams(Struct):
    a: TensorMap
    b: Annotated[Sequence[TensorMap], "TensorMap[Tile::PRODUCTS]"]
    a_batch_strides: Annotated[Sequence[int], "i64[2]"]
    b_batch_strides: Annotated[Sequence[int], "i64[2 * Tile::PRODUCTS]"]
    loaded_bytes: Annotated[Sequence[int], "i64[2]"]  # of A and of B, in a stage
    is_read_once: Annotated[Sequence[bool], "i64[2]"]
    a_rows: Divisor  # the sizes of two axes of an im2col A
    a_inner: Divisor
    is_short: bool
    prefetched_k: Annotated[Sequence[int], "i64[2]"]
    prefetchers: Annotated[Sequence[Divisor], "Divisor[2]"]  # the blocks that share that out


class AmpereMainloopParams(Struct):
    a: Annotated[Operand, "Operand<4>"]
    b: Annotated[Sequence[Operand], "Operand<4>[Tile::PRODUCTS]"]


def can_multiply(problem: Problem, tf32: bool) -> bool:
    """Whether tensor cores take the problem's element types."""
    a, b, accumulator = problem.a.element, problem.b[0].element, problem.result.compute
    is_float = a in (F16, BF16) or (a is F32 and tf32)
    return a is b and ((a is I8 and accumulator is I32) or (is_float and accumulator is F32))


def suits_registers(plan: Plan, operand: View) -> bool:
    """Whether the operand is tf32 and MN-major, and may stay so if it is A. A constant is better transposed once."""
    view = operand.unbroadcast(2)
    is_mn_major = view.strides[2] == 1 and not TensorMap.can_address(view)
    return plan.device.is_hopper and view.element is F32 and is_mn_major and not view.is_constant


def lay_out(plan: Plan, operands: Sequence[View], in_registers: bool = False) -> tuple[list[View], bool]:
    """Returns the operands in one layout that the main loop can load, and whether that layout is K-major.

    Those that it cannot load are copied. A copy keeps the layout where it can, so that it reads memory in order.
    """
    first = operands[0]
    may_be_mn_major = (first.element.bits == 16 or in_registers) and first.strides[2] == 1
    is_k_major = not may_be_mn_major or TensorMap.can_address(first.unbroadcast(2))
    placed = []
    for view in operands:
        stored = addressable(plan, (view if is_k_major else view.transposed()).unbroadcast(2))
        placed.append((stored if is_k_major else stored.transposed()).broadcast(view.shape))
    return placed, is_k_major


def hopper(problem: Problem, tiling: Tiling, sizes: Sizes, shared_bytes: int) -> Component:
    """Returns Hopper's main loop, with as many stages as fit in `shared_bytes`."""
    stages = min(shared_bytes // tiling.stage_bytes, _MAX_STAGES)
    assert sizes.b_is_k_major or tiling.n % 64 == 0, "a stage would wait for ever for part of a box"
    boxes_of_b = sizes.products + tiling.splits_head(problem.partner)
    # TMA is slow outside a tensor, so the box of a K-major operand with fewer rows than the tile is shorter.
    a_rows = min(tiling.m, sizes.m) if sizes.a_is_k_major else tiling.m
    b_rows = min(tiling.columns(sizes), problem.domain[3]) * sizes.products if sizes.b_is_k_major else tiling.n
    weights = problem.a if tiling.swaps else problem.b[0]
    is_read_once = tiling.patches(sizes)[tiling.swaps] == 1 and weights.unbroadcast(2).shape == weights.shape
    block_k = 8 * K_BLOCK_BYTES // problem.a.element.bits
    is_short = sizes.k_bytes <= _SHORT_K_BLOCKS * K_BLOCK_BYTES and min(sizes.m, sizes.n) > 64
    prefetches = _prefetches(tiling, sizes, a_rows if tiling.swaps else b_rows, is_short)
    a = problem.unmerged_a or problem.a
    params = HopperMainloopParams(
        a=replace(_tensor_map(a, sizes.a_is_k_major, a_rows), is_im2col=bool(problem.unmerged_a)),
        b=[_tensor_map(view, sizes.b_is_k_major, b_rows // boxes_of_b) for view in problem.b],
        a_batch_strides=problem.a.strides[:2],
        b_batch_strides=[stride for view in problem.b for stride in view.strides[:2]],
        loaded_bytes=[rows * tiling.k_blocks * K_BLOCK_BYTES for rows in (a_rows, b_rows)],
        is_read_once=[tiling.swaps and is_read_once, not tiling.swaps and is_read_once],
        a_rows=Divisor.of(a.shape[2]),
        a_inner=Divisor.of(a.shape[1]),
        is_short=is_short,
        prefetched_k=[k_blocks * block_k for k_blocks, _ in prefetches],
        prefetchers=[Divisor.of(sharers) for _, sharers in prefetches],
    )
    name = instance("HopperMainloop", *_template_arguments(problem, tiling, sizes), tiling.k_blocks, stages)
    loop = Component(name, params, stages * tiling.stage_bytes)
    if sizes.transposes_a:
        return replace(loop, instance=instance("TransposingMainloop", name), header="kernels/gemm/mainloop_tf32.cuh")
    return loop


def _prefetches(tiling: Tiling, sizes: Sizes, weight_rows: int, is_short: bool) -> list[tuple[int, int]]:
    """Returns, for A and for B, the k-blocks to prefetch at the start, and how many blocks share that out."""
    order = -1 if tiling.swaps else 1
    readers, others = [count * size for count, size in zip(tiling.patches(sizes), tiling.patch, strict=True)][::order]
    sharers = min(readers, _EARLY_K_BLOCKS) if is_short else readers if readers <= _MOST_PREFETCHERS else 1
    of_activations = _EARLY_K_BLOCKS * is_short, min(others, ceil_div(_EARLY_K_BLOCKS, tiling.k_blocks))
    return [of_activations, (sharers * _PREFETCHED_BYTES // K_BLOCK_BYTES // weight_rows, sharers)][::order]


def ampere(problem: Problem, tiling: Tiling, sizes: Sizes) -> Component:
    """Returns the main loop for sm_80."""
    params = AmpereMainloopParams(a=Operand.of(problem.a, 4), b=[Operand.of(view, 4) for view in problem.b])
    name = instance("AmpereMainloop", *_template_arguments(problem, tiling, sizes))
    return Component(name, params, _AMPERE_STAGES * tiling.stage_bytes)


def _tensor_map(view: View, is_k_major: bool, rows: int) -> TensorMap:
    stored = (view if is_k_major else view.transposed()).unbroadcast(2)
    block_k = 8 * K_BLOCK_BYTES // view.element.bits
    return TensorMap(stored, (1, 1, rows, block_k) if is_k_major else (1, 1, block_k, block_k), view.element is F32)


def _template_arguments(problem: Problem, tiling: Tiling, sizes: Sizes) -> list[str]:
    a = instance("GemmOperand", problem.a.element, sizes.a_is_k_major)
    a = instance("Im2colOperand", problem.a.element) if problem.unmerged_a else a
    return [a, instance("GemmOperand", problem.b[0].element, sizes.b_is_k_major), problem.tile_shape(tiling)]
