"""Helpers for the rules that move rope, and for the kernels that apply it with `kernel.rotate`."""

import numpy as np
from xdsl.ir import SSAValue

from opfuse.dialects import opf
from opfuse.dialects.values import constant_array, rank, static_shape, tensor_type
from opfuse.reference.layers import theta_frequencies
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import F64, I32, Array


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


def rotated_features(rope: opf.RopeOp) -> int:
    """Returns how many of a head's features the rope rotates, or 0 if that is not static."""
    if rope.frequencies is None:
        return static_shape(rope.x)[-1] or 0
    return 2 * (static_shape(rope.frequencies)[0] or 0)


def signed_frequencies(rewrite: Rewrite, rope: opf.RopeOp, features: Array | None = None) -> SSAValue:
    """Returns the frequency of each of these features, or of all that turn, negated for the first of each pair."""
    turned = rotated_features(rope)
    features = np.arange(turned) if features is None else features
    pairs, is_second = (
        np.divmod(features, 2) if rope.interleaved is not None else np.divmod(features, turned // 2)[::-1]
    )
    signs, given = 2.0 * is_second - 1, rope.frequencies
    known = theta_frequencies(rope.option("theta"), turned) if given is None else constant_array(given)
    if known is not None:
        return rewrite.constant(known[pairs].astype(np.float64) * signs, tensor_type([len(features)], F64))
    assert given is not None
    taken = rewrite.op(opf.TakeOp, given, rewrite.constant(pairs, tensor_type([len(features)], I32)), axis=0)
    return rewrite.op(opf.TABLE_OPS["mul"], taken, rewrite.constant(signs, taken.type))
