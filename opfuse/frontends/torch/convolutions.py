"""Translates the convolutions that are a matrix product or a stencil. The others stay in torch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opfuse.dialects.values import static_shape
from opfuse.frontends.torch.nodes import example
from opfuse.frontends.torch.pooling import windows_of
from opfuse.frontends.torch.strides import hint
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.convolution import Convolution

_LARGE = 1 << 25  # multiplications, from which true f32 would be slower than cuDNN's TF32
_FEWEST_CHANNELS = 32  # with fewer, cuDNN may not use tensor cores


def are_large_convolutions(products: Sequence[Node]) -> bool:
    """Returns whether a program's matrix products all stand for convolutions, one of which is worth TF32."""

    def is_large(node: Node) -> bool:
        outputs, inputs, *window = (hint(size) or 0 for size in example(node.args[1]).shape)
        results = math.prod(hint(size) or 0 for size in example(node).shape)
        return min(outputs, inputs) >= _FEWEST_CHANNELS and results * inputs * math.prod(window) >= _LARGE

    return all(node.target is torch.ops.aten.convolution.default for node in products) and any(map(is_large, products))


def split_off_bias(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> Any:
    """Decomposes a convolution into one with no bias and an addition, which then fuses with the ops that follow.

    It also makes the window static: a graph with dynamic sizes gets a guard on it.
    """
    stride, padding, dilation, *others = options
    steps = [[int(number) for number in each] for each in (stride, padding, dilation, weight.shape[2:])]
    if bias is None:
        return NotImplemented
    product = torch.ops.aten.convolution.default(x, weight, None, *steps[:3], *others)
    return product + bias.view(-1, *[1] * (weight.ndim - 2))


@translates("convolution.default")
def _convolution(call: Call, x: SSAValue, weight: SSAValue, bias: None, *options: Any) -> SSAValue:
    strides, padding, dilations, is_transposed, _, groups = options
    window = static_shape(weight)[2:]
    if is_transposed:
        raise Unsupported("it is transposed")
    if bias is not None or not all(isinstance(each, int) for each in (*window, *strides, *padding, *dilations)):
        raise Unsupported
    ops, windows = call.ops, windows_of(x, len(window), window, strides, dilations, padding)
    is_channels_last = call.is_channels_last(x)
    x, inputs = ops.to_channels_last(x) if is_channels_last else x, call.shape_of(0)[1]
    convolution = Convolution(ops, x, is_channels_last, weight, windows, groups, inputs, call.shape)
    result, is_channels_last = convolution.build()
    return ops.from_channels_last(result) if is_channels_last else result
