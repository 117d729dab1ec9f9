"""Translates ATen's grouped products, and the stand-in for them that transformers defines."""

from typing import Any

from xdsl.ir import SSAValue

from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Unsupported
from opfuse.support.elements import I32


def _product(call: Call, a: SSAValue, b: SSAValue, ends: SSAValue | None) -> SSAValue:
    ops = call.ops
    if ends is None:
        return ops("matmul", a, b, type=call.type)
    if rank(a) == rank(b):
        raise Unsupported("its groups divide the contracted axis")
    offsets = ops("concat", ops.filled([1], 0, I32), ops.tensor(ends, I32), axis=0)
    if rank(a) == 2:
        return ops("grouped_matmul", a, b, offsets, type=call.type)
    factors = ops.transposed(b, [1, 0]), ops.transposed(a, [0, 2, 1])  # the groups divide the columns
    return ops.transposed(
        ops("grouped_matmul", *factors, offsets, type=tensor_type(call.shape[::-1], call.element)), [1, 0]
    )


@translates("_grouped_mm", "transformers.grouped_mm_fallback")
def _grouped_mm(
    call: Call, a: SSAValue, b: SSAValue, offs: SSAValue | None = None, bias: Any = None, out_dtype: Any = None
) -> SSAValue:
    if bias is not None:
        raise Unsupported("torch's own kernels take no bias")
    return _product(call, a, b, offs)


def _scaled(call: Call, codes: SSAValue, scales: SSAValue, position: int) -> SSAValue:
    """Dequantises a factor, which has a scale for each row if it is the left one, and else for each column."""
    if element(scales).is_fp8 or rank(scales) != rank(codes) - 1:
        raise Unsupported("its scales are not by row")
    shape = list(call.shape_of(position))
    block = [int(axis != len(shape) - 1 - position) for axis in range(len(shape))]
    scales = call.ops.reshape(scales, [size if whole else 1 for size, whole in zip(shape, block, strict=True)])
    return call.ops("dequantize", codes, scales, type=tensor_type(static_shape(codes), call.element), block=block)


@translates("_scaled_grouped_mm")
def _scaled_grouped_mm(
    call: Call,
    a: SSAValue,
    b: SSAValue,
    scale_a: SSAValue,
    scale_b: SSAValue,
    offs: SSAValue | None = None,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> SSAValue:
    if scale_result is not None or (offs is not None and rank(a) == rank(b)):
        raise Unsupported("it scales its result, or its groups divide the contracted axis")
    return _grouped_mm(call, _scaled(call, a, scale_a, 0), _scaled(call, b, scale_b, 1), offs, bias)
