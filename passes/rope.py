"""What a kernel needs to apply rope with `kernel.rotate`."""

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import static_shape, tensor_type
from opfuse.reference.layers import theta_frequencies
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import F64


def signed_frequencies(rewrite: Rewrite, rope: opf.RopeOp) -> SSAValue:
    """One for each feature, negative for the first of each pair. The head size must be static, and all turned."""
    features, axis = static_shape(rope.x)[-1] or 0, int(rope.interleaved is not None)
    if rope.frequencies is None:
        each = theta_frequencies(rope.option("theta"), features)
        return rewrite.constant(np.stack([-each, each], axis).reshape(-1), tensor_type([features], F64))
    given = rewrite.reshape(rope.frequencies, (features // 2, 1) if axis else (1, features // 2))
    both = rewrite.op(opf.ConcatOp, rewrite.op(opf.TABLE_OPS["neg"], given), given, axis=axis)
    return rewrite.reshape(both, (features,))
