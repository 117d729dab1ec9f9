"""Raises a reduction over gathered windows, as torch's `unfold` makes them, to `reduce_window`."""

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.opf.windows import Window
from opfuse.dialects.values import element, rank, static_shape
from opfuse.passes.common.progressions import progression_of
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import Kind

_MAX_WINDOW = 64  # a longer one is better shared among threads


def _window(out: OpResult, taken: OpResult) -> Window | None:
    """Returns the window, if the reduction is over the taps of all the windows that fit in the gathered tensor."""
    reduction, take = out.op, taken.op
    assert isinstance(reduction, opf.ReduceOp) and isinstance(take, opf.TakeOp)
    positions, axis, view = progression_of(take.indices), take.axis_of(take.x), reduction.x.owner
    order = list(view.permutation() if isinstance(view, opf.TransposeOp) else range(rank(taken)))
    kept = [source for own, source in enumerate(order) if own not in reduction.reduced_axes()]
    if positions is None or rank(take.indices) != 2 or kept != [each for each in sorted(order) if each != axis + 1]:
        return None
    (places, size), (stride, dilation) = static_shape(take.indices), positions.steps
    if positions.start or dilation != 1 or stride < 1 or size is None or size > _MAX_WINDOW:
        return None
    fits = places == ((static_shape(take.x)[axis] or 0) - size) // stride + 1
    return Window(axis, size, stride) if fits else None


@predicate
def reduces_windows(out: OpResult, taken: OpResult, kind: str) -> bool:
    is_plain = kind in ("sum", "max", "min") and element(out) is element(taken) and element(out).kind is not Kind.BOOL
    return is_plain and _window(out, taken) is not None


@builder
def as_reduce_window(rewrite: Rewrite, out: OpResult, taken: OpResult, kind: str) -> SSAValue:
    window = _window(out, taken)
    assert window is not None
    axes, sizes, strides = [window.axis], [window.size], [window.stride]
    return rewrite.op(opf.ReduceWindowOp, taken.op.operands[0], kind=kind, axes=axes, window=sizes, strides=strides)
