"""A norm as scalar ops and folds, for the kernels that compute one."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Dim
from opfuse.dialects.values import element
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.support.elements import F64


def normed(body: RegionBuilder, op: opf.NormOp, x: SSAValue, length: Dim, rows: Sequence[SSAValue]) -> SSAValue:
    """Returns the norm's result at a point. `rows` are the elements of its weight and any bias there."""
    of, (weight, *bias) = element(x), rows
    count = body.convert(body.size(length), of)
    if bias:
        x = body("sub", x, body("div", body.fold("sum", x), count))
    variance = body("div", body.fold("sum", body("mul", x, x)), count)
    epsilon = body.convert(body.constant(op.option("eps"), F64), of)  # it keeps its precision in a 16-bit type
    scaled = body("mul", body("mul", x, body("rsqrt", body("add", variance, epsilon))), body.convert(weight, of))
    shifted = body("add", scaled, body.convert(bias[0], of)) if bias else scaled
    return body.make(kernel.ConvertOp, [shifted], of)  # so that a decision rounds the result, and none of the steps
