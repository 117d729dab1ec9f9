"""Helpers for the rules that move rope, and for the kernels that apply it with `kernel.rotate`."""

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import rank, static_shape, tensor_type
from opfuse.reference.layers import theta_frequencies
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import F64


@predicate
def keeps_last_axis(perm: list[int]) -> bool:
    return perm[-1] % len(perm) == len(perm) - 1


@builder
def untransposed(rewrite: Rewrite, table: SSAValue, perm: list[int]) -> SSAValue:
    """Returns a table that broadcasts to a transpose's result, permuted to broadcast to its operand."""
    if rank(table) < 2:
        return table
    if rank(table) < len(perm):
        table = rewrite.reshape(table, (1,) * (len(perm) - rank(table)) + rewrite.shapes[table])
    return rewrite.op(opf.TransposeOp, table, perm=sorted(range(len(perm)), key=lambda axis: perm[axis] % len(perm)))


def signed_frequencies(rewrite: Rewrite, rope: opf.RopeOp) -> SSAValue:
    """Returns a frequency for each feature, negated for the first of each pair.

    The head size must be static, and the rope must rotate all of it.
    """
    features, axis = static_shape(rope.x)[-1] or 0, int(rope.interleaved is not None)
    if rope.frequencies is None:
        each = theta_frequencies(rope.option("theta"), features)
        return rewrite.constant(np.stack([-each, each], axis).reshape(-1), tensor_type([features], F64))
    given = rewrite.reshape(rope.frequencies, (features // 2, 1) if axis else (1, features // 2))
    both = rewrite.op(opf.ConcatOp, rewrite.op(opf.TABLE_OPS["neg"], given), given, axis=axis)
    return rewrite.reshape(both, (features,))
