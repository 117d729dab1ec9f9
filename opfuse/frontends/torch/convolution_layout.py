"""Runs the convolutions that stay in torch channels last, which is the order that tensor cores need.

Given NCHW, cuDNN transposes each convolution's input and result. So between these convolutions and programs, a tensor
that was traced as row-major is passed channels last. Any other reader gets it with the traced strides.
"""

import torch
from torch.fx import Node

from opfuse.frontends.torch.nodes import example, is_supported_tensor
from opfuse.frontends.torch.strides import is_dense, memory_order
from opfuse.frontends.torch.table import translator_for
from opfuse.frontends.torch.translation import is_rematerialized


def as_channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def _takes_any_strides(node: Node) -> bool:
    """Returns whether the node is expected to join a program or be a convolution. A view passes the question on."""
    if is_rematerialized(node):
        return all(map(_takes_any_strides, node.users))
    return translator_for(node.target) is not None


def may_be_channels_last(node: Node) -> bool:
    """Returns whether the node is a row-major image or volume, and its readers would take it channels last."""
    traced = example(node)
    is_image = (
        is_supported_tensor(traced)
        and traced.ndim in (4, 5)
        and memory_order(traced) == list(range(traced.ndim))
        and is_dense(traced)
    )
    return is_image and all(map(_takes_any_strides, node.users))


def convolves_channels_last(node: Node) -> bool:
    """Returns whether the node is a convolution that should be moved to channels last, if it stays in torch."""
    if node.target is not torch.ops.aten.convolution.default or not may_be_channels_last(node):
        return False
    dtype, groups = example(node).dtype, node.args[-1]
    is_tf32 = dtype is torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"
    return bool(dtype.itemsize == 2 or (is_tf32 and groups == 1))
