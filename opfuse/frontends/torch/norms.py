"""Translates ATen's group norm."""

from typing import Any

from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Dim, count
from opfuse.frontends.torch.elementwise import arithmetic
from opfuse.frontends.torch.table import Call, translates


def _per_channel(call: Call, x: SSAValue) -> SSAValue:
    """Returns a value for each channel, shaped to broadcast against the result."""
    return call.ops.reshape(x, [call.shape[1], *[1] * (len(call.shape) - 2)])


def _statistics(call: Call, rows: SSAValue, length: Dim, eps: float) -> list[SSAValue]:
    """Returns each row's mean, and the reciprocal of its standard deviation."""
    ops, of = call.ops, call.opmath_element

    def mean_of(x: SSAValue) -> SSAValue:
        return arithmetic("div", call, ops("reduce", x, kind="sum", axes=[-1], keepdims=True), length, result=of)

    mean = mean_of(rows := ops.tensor(rows, of))
    centred = ops("sub", rows, mean)
    return [mean, ops("rsqrt", ops("add", mean_of(ops("mul", centred, centred)), eps))]


@translates("native_group_norm")
def _group_norm(
    call: Call, x: SSAValue, weight: SSAValue | None, bias: SSAValue | None, *sizes_and_eps: Any
) -> list[SSAValue]:
    ops, (batch, channels, pixels, groups, eps) = call.ops, sizes_and_eps
    length = count((channels // groups, pixels))
    rows = ops.reshape(x, [batch, groups, length])
    normed = ops("layer_norm", rows, *(ops.filled([length], each, call.element) for each in (1, 0)), eps=eps)
    result = ops.reshape(normed, call.shape)
    for name, operand in (("mul", weight), ("add", bias)):
        result = result if operand is None else arithmetic(name, call, result, _per_channel(call, operand))
    statistics = _statistics(call, rows, length, eps)
    return [result, *(call.promoted(ops.reshape(each, [batch, groups])) for each in statistics)]
