"""StableHLO's convolution, where it is depthwise, 1 x 1 or a patch embedding."""

import re
from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.dialects.opf.windows import Window
from opfuse.dialects.values import rank
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.convolution import Convolution
from opfuse.passes.importing.stablehlo.table import Source, shape, translates


@translates("convolution")
def _convolution(source: Source, x: SSAValue, kernel: SSAValue) -> SSAValue:
    """The dimension numbers name the axes of x, the kernel and the result, as in [b, 0, f]x[0, i, o]->[b, 0, f]."""
    ops, axes = source.ops, [str(axis) for axis in range(rank(x) - 2)]
    layouts = [
        names.replace(" ", "").split(",")
        for names in re.findall(r"\[(.*?)\]", str(source.op.get_attr_or_prop("dimension_numbers")))
    ]
    if list(map(sorted, layouts)) != [[*axes, *names] for names in ("bf", "io", "bf")]:
        raise Unsupported("its dimension numbers do not name each axis once")
    ones, padding = [1] * len(axes), source("padding") or [0] * 2 * len(axes)
    is_plain = source("lhs_dilation", ones) == ones and not any(source("window_reversal", []))
    if not is_plain or source("batch_group_count", 1) != 1:
        raise Unsupported("it is transposed, or groups its batch")

    def reordered(value: SSAValue, layout: Sequence[str], wanted: Sequence[str]) -> SSAValue:
        return ops.transposed(value, list(map(layout.index, wanted)))

    orders, is_channels_last = (["b", "f", *axes], ["b", *axes, "f"]), layouts[0][-1] == "f"
    x, kernel = (ops.tensor(each, source.element) for each in (x, kernel))
    inputs, weight = shape(x)[layouts[0].index("f")], reordered(kernel, layouts[1], ["o", "i", *axes])
    steps = (shape(weight)[2:], source("window_strides", ones), source("rhs_dilation", ones))
    windows = [Window(*each) for each in zip(range(2, rank(x)), *steps, padding[::2], padding[1::2], strict=True)]
    sizes = tuple(source.shape[layouts[2].index(name)] for name in orders[0])
    x, groups = reordered(x, layouts[0], orders[is_channels_last]), source("feature_group_count", 1)
    result, is_channels_last = Convolution(ops, x, is_channels_last, weight, windows, groups, inputs, sizes).build()
    return reordered(result, orders[is_channels_last], layouts[2])
