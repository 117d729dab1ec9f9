"""Where one token's row of a tensor lies in a `kernel.route`, through the views of it."""

import math

from xdsl.ir import SSAValue

from opfuse.backends.base.views import View, contiguous_strides
from opfuse.dialects import opf
from opfuse.dialects.values import element, rank, static_shape


def row_shape(x: SSAValue) -> tuple[int, ...] | None:
    """Returns x's shape for one token, if x has rows and they are static and not empty."""
    rest = static_shape(x)[1:]
    return (1, *filter(None, rest)) if rank(x) and all(rest) else None


def own_row(x: SSAValue, buffer: int) -> View:
    shape = row_shape(x)
    assert shape is not None
    return View(buffer, element(x), shape, contiguous_strides(shape))


def viewed_row(op: opf.ViewOp, row: View) -> View | None:
    """Returns the op's view of a token's row, or None if it mixes tokens or needs a copy."""
    shape = row_shape(op.result)
    if shape is None:
        return None
    if isinstance(op, opf.ReshapeOp):
        return row.reshaped(shape) if math.prod(shape) == row.count else None
    if isinstance(op, opf.TransposeOp):
        return row.permuted(op.permutation()) if op.permutation()[0] == 0 else None
    if isinstance(op, opf.SliceOp):
        return row.sliced(op.axis_of(op.x), op.as_slice([])) if op.axis_of(op.x) and not op.bounds else None
    has_same_tokens = rank(op.x) == len(shape) and static_shape(op.x)[0] == static_shape(op.result)[0]
    return row.broadcast(shape) if isinstance(op, opf.BroadcastOp) and has_same_tokens else None
