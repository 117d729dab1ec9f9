"""An opfuse plug-in for the linear recurrence h[t] = a[t] * h[t - 1] + b[t], as in Mamba."""

import math
from pathlib import Path

import numpy as np

from opfuse import build, extend

HERE = Path(__file__).parent


def reference(a, b):
    out, h = np.empty_like(b), 0
    for t in range(b.shape[-2]):
        out[..., t, :] = h = a[..., t, :] * h + b[..., t, :]
    return out


def grid(sizes):
    """A block takes 32 channels of one sequence, and cuts the steps into 8 chunks."""
    return sizes.batch * math.ceil(sizes.channels / 32), 32 * 8


extend.add_op(
    "ssm.recurrence(a: float[..., steps, channels], b: float[..., steps, channels]) -> float[..., steps, channels]",
    numpy=reference,
    cuda=extend.Kernel(HERE / "recurrence.cu", grid),
    wgsl=extend.Kernel(HERE / "recurrence.wgsl", grid),
    epilogue=True,
)
extend.add_rules(HERE / "recurrence.rules")


@extend.torch_op("ssm::recurrence")
def from_torch(a, b):
    return build.op("ssm.recurrence", a, b)
