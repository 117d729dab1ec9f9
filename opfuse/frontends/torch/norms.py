"""Translates ATen's group norm, and its batch norm at inference. torch turns an instance norm into a batch norm."""

from typing import Any

from xdsl.ir import SSAValue

from opfuse.dialects.sizes import count
from opfuse.dialects.values import rank
from opfuse.frontends.torch.table import Call, translates


@translates("native_group_norm")
def _group_norm(
    call: Call, x: SSAValue, weight: SSAValue | None, bias: SSAValue | None, *sizes_and_eps: Any
) -> list[SSAValue]:
    """Splits the channels into groups, in x's memory order. No axes are merged, since that could need a copy."""
    ops, of, (batch, channels, pixels, groups, eps) = call.ops, call.opmath_element, sizes_and_eps
    split, places, is_channels_last = [groups, channels // groups], call.shape[2:], call.is_channels_last(x)
    if is_channels_last:
        x, axis, joined = ops.to_channels_last(x), len(places) + 1, [batch, *places, channels]
    else:
        axis, joined = 1, list(call.shape)
    if split[1] == 1 and places:  # with no new axis, the kernel can merge with another reduction of its rows
        split = split[:1]
    x = ops.tensor(ops.reshape(x, [*joined[:axis], *split, *joined[axis + 1 :]]), of)

    def mean_of(y: SSAValue) -> SSAValue:
        total = ops("reduce", y, kind="sum", axes=[each for each in range(1, rank(y)) if each != axis], keepdims=True)
        return ops("div", total, count((*split[1:], pixels)))

    centred = ops("sub", x, mean := mean_of(x))
    scale = ops("rsqrt", ops("add", mean_of(ops("mul", centred, centred)), eps))
    result = ops("mul", centred, scale)
    for name, given in (("mul", weight), ("add", bias)):
        if given is not None:
            result = ops(name, result, ops.tensor(ops.reshape(given, [*split, *[1] * len(joined[axis + 1 :])]), of))
    result = ops.reshape(call.promoted(result), joined)
    statistics = (call.promoted(ops.reshape(each, [batch, groups])) for each in (mean, scale))
    return [ops.from_channels_last(result) if is_channels_last else result, *statistics]


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call, x: SSAValue, *parameters: Any) -> list[SSAValue]:
    """Returns `(x - mean) * scale + bias`, where one small kernel computes the scale of each channel.

    For a 16-bit x, that kernel also merges the mean into the bias: f32 has the precision to spare.
    """
    ops, of, (*tensors, _, eps) = call.ops, call.opmath_element, parameters
    weight, bias, mean, variance = (None if each is None else ops.tensor(each, of) for each in tensors)
    assert mean is not None and variance is not None
    scale = ops("rsqrt", ops("add", variance, eps))
    scale = scale if weight is None else ops("mul", scale, weight)
    steps = [("sub", mean), ("mul", scale), ("add", bias)]
    if call.element.is_storage_only:
        steps = [("mul", scale), ("add", ops("sub", 0 if bias is None else bias, ops("mul", mean, scale)))]
    x = ops.tensor(x, of)
    for name, operand in steps:
        if operand is not None:
            x = ops(name, x, ops.reshape(operand, [call.shape[1], *[1] * (rank(x) - 2)]))
    return [call.promoted(x)]
