"""Translates the quantised products of ATen, and those that torchao calls, to `dequantize` and `matmul`."""

from collections.abc import Sequence
from typing import Any

import torch
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.opf.quantised import block_count
from opfuse.dialects.sizes import Dim, Shape, Size, count
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Unsupported
from opfuse.support.elements import F32, I8, I32

_BLOCK = 128
_TENSOR, _ROWS, _GROUPS, _BLOCKS = 0, 1, 4, 5  # of torch.nn.functional.ScalingType


def _dequantize(call: Call, q: SSAValue, *scale_and_zero: Any, block: Sequence[int]) -> SSAValue:
    of = F32 if call.element.is_fp8 else call.element
    return call.ops("dequantize", q, *scale_and_zero, type=tensor_type(static_shape(q), of), block=list(block))


def _linear(call: Call, x: SSAValue, weight: SSAValue, bias: SSAValue | None = None) -> SSAValue:
    """Returns `x @ weight.T + bias`, in the call's element type."""
    y = call.ops("matmul", x, call.ops.transposed(weight, [1, 0]))
    return call.promoted(y if bias is None else call.ops("add", y, call.ops.tensor(bias, element(y))))


def _in_blocks(call: Call, q: SSAValue, shape: Shape, scale: SSAValue, scales: Shape) -> SSAValue:
    """Dequantises a matrix. Along each axis there is one scale, or one for each element, or one for each 128."""

    def block(size: Dim, number: Dim) -> int:
        return 0 if number == 1 else 1 if Size.of(number) == Size.of(size) else _BLOCK

    if count(scales) == 1 or len(scales) != 2:
        scales = (1, 1) if count(scales) == 1 else (count(scales), 1)
        scale = call.ops.reshape(scale, scales)
    return _dequantize(call, q, scale, block=list(map(block, shape, scales)))


@translates("_scaled_mm.default")
def _scaled_mm(
    call: Call,
    a: SSAValue,
    b: SSAValue,
    scale_a: SSAValue,
    scale_b: SSAValue,
    bias: SSAValue | None = None,
    scale_result: SSAValue | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> SSAValue:
    ops = call.ops
    if scale_result is not None and call.element.is_fp8:
        raise Unsupported("torch's own kernels disagree on what scale_result does")
    if element(scale_a).is_fp8:
        raise Unsupported("its scales are in a swizzled layout")
    weight, scale_b = (ops.transposed(each, [1, 0]) if rank(each) == 2 else each for each in (b, scale_b))
    x = _in_blocks(call, a, call.shape_of(0), scale_a, call.shape_of(2))
    return _linear(call, x, _in_blocks(call, weight, call.shape_of(1)[::-1], scale_b, call.shape_of(3)[::-1]), bias)


@translates("_scaled_mm_v2.default")
def _scaled_mm_v2(
    call: Call,
    a: SSAValue,
    b: SSAValue,
    scale_a: Sequence[SSAValue],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[SSAValue],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: SSAValue | None = None,
    out_dtype: Any = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> SSAValue:
    ops, recipes = call.ops, [*recipe_a, *recipe_b]
    if len(recipes) != 2 or not {*recipes} <= {_TENSOR, _ROWS, _GROUPS, _BLOCKS} or any([*swizzle_a, *swizzle_b]):
        raise Unsupported("its scales are not by tensor, by row or by blocks of 128")
    if [axis % 2 for axis in contraction_dim] not in ([], [1, 0]):
        raise Unsupported("it contracts other axes than a matrix product does")

    def factor(q: SSAValue, shape: Shape, scale: SSAValue, recipe: int) -> SSAValue:
        if recipe == _BLOCKS:  # these are transposed, and may be padded along K
            groups = block_count(shape[1], _BLOCK)
            bounds = [] if isinstance(groups, int) else [ops.index(0), ops.index(groups)]
            scale = ops.transposed(ops("slice", scale, *bounds, axis=0, stop=None if bounds else groups), [1, 0])
        elif recipe != _GROUPS:
            scale = ops.reshape(scale, (shape[0] if recipe == _ROWS else 1, 1))
        block = {_TENSOR: [0, 0], _ROWS: [1, 0], _GROUPS: [1, _BLOCK], _BLOCKS: [_BLOCK, _BLOCK]}[recipe]
        return _dequantize(call, q, scale, block=block)

    x = factor(a, call.shape_of(0), scale_a[0], recipe_a[0])
    return _linear(call, x, factor(ops.transposed(b, [1, 0]), call.shape_of(1)[::-1], scale_b[0], recipe_b[0]), bias)


@translates("ao.blockwise_fp8_gemm")
def _blockwise_fp8_gemm(
    call: Call, x: SSAValue, x_scale: SSAValue, weight: SSAValue, scale: SSAValue, block_size: int = _BLOCK
) -> SSAValue:
    *rows, k = call.shape_of(0)
    x_scale = call.ops.reshape(x_scale, (*rows, block_count(k, block_size)))  # torchao passes it as one column
    x = _dequantize(call, x, x_scale, block=[*[1] * (rank(x) - 1), block_size])
    return _linear(call, x, _dequantize(call, weight, scale, block=[block_size, block_size]))


@translates("mslk.f8f8bf16_rowwise")
def _fp8_by_rows(
    call: Call,
    x: SSAValue,
    weight: SSAValue,
    x_scale: SSAValue,
    scale: SSAValue,
    bias: SSAValue | None = None,
    use_fast_accum: bool = True,
) -> SSAValue:
    def by_rows(q: SSAValue, shape: Shape, scale: SSAValue) -> SSAValue:
        return _dequantize(call, q, call.ops.reshape(scale, (*shape[:-1], 1)), block=[*[1] * (len(shape) - 1), 0])

    return _linear(call, by_rows(x, call.shape_of(0), x_scale), by_rows(weight, call.shape_of(1), scale), bias)


@translates("_weight_int8pack_mm")
def _int8_weight(call: Call, x: SSAValue, weight: SSAValue, scale: SSAValue) -> SSAValue:
    return _linear(call, x, _dequantize(call, weight, call.ops.reshape(scale, (call.shape[-1], 1)), block=[1, 0]))


def _with_offsets(call: Call, codes: SSAValue, zero: int, scale: SSAValue, offset: SSAValue, group: int) -> SSAValue:
    """Returns `(codes - zero) * scale + offset`, for codes of [N, K] and the others of [K / group, N]."""
    ops, (n, k) = call.ops, (call.shape[-1], call.shape_of(0)[-1])
    scale, offset = (ops.reshape(ops.transposed(each, [1, 0]), (n, k // group, 1)) for each in (scale, offset))
    zeros = [ops.tensor(zero, element(codes))] if zero else []
    scaled = _dequantize(call, ops.reshape(codes, (n, k // group, group)), scale, *zeros, block=[1, 1, 0])
    return ops.reshape(ops("add", scaled, call.promoted(offset)), (n, k))


@translates("_weight_int4pack_mm")
def _int4_weight(call: Call, x: SSAValue, words: SSAValue, group: int, scales_and_offsets: SSAValue) -> SSAValue:
    """The words are in the order in which a warp's threads read them for `mma.sync`: tinygemm's."""
    ops, shape = call.ops, call.shape_of(1)
    if len(shape) != 4 or shape[2] != 32 or not isinstance(group, int):
        raise Unsupported("its weight is not packed as on NVIDIA's GPUs")
    fields = ops.reshape(ops("unpack", words, bits=4, axis=3), (*shape[:2], 8, 4, shape[3], 2, 4))
    scale, offset = (
        ops.reshape(ops("slice", scales_and_offsets, axis=2, start=number, stop=number + 1), call.shape_of(3)[:2])
        for number in (0, 1)
    )
    return _linear(call, x, _with_offsets(call, ops.transposed(fields, [0, 2, 1, 4, 6, 3, 5]), 8, scale, offset, group))


@translates("mslk.bf16i4bf16_rowwise")
def _plain_int4_weight(call: Call, x: SSAValue, pairs: SSAValue, scale: SSAValue, offset: SSAValue) -> SSAValue:
    k, groups = call.shape_of(0)[-1], call.shape_of(2)[0]
    if not isinstance(k, int) or not isinstance(groups, int):
        raise Unsupported("its group size is not static")
    codes = call.ops("unpack", pairs, bits=4, axis=1, signed=True)
    return _linear(call, x, _with_offsets(call, codes, 0, scale, offset, k // groups))


@translates("out_dtype")
def _out_dtype(call: Call, op: Any, dtype: torch.dtype, *operands: Any) -> SSAValue:
    """torchao multiplies int8 through this higher-order op. On a CPU it first casts the operands to floats."""
    if op is not torch.ops.aten.mm.default:
        raise Unsupported("it wraps another op than mm")
    codes = [x.owner.x if isinstance(x.owner, opf.CastOp) else x for x in operands]
    if call.element is I32 and all(element(each) is I8 for each in codes):
        return call.ops("matmul", *codes, type=call.type)
    if any(element(each).kind is not call.element.kind for each in operands):
        raise Unsupported("its operands and its result are different kinds of number")
    return call.ops("matmul", *operands, type=call.type)
