"""Recognises tensors of indices that are affine in their coordinates, such as the positions of a slice."""

from dataclasses import dataclass

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.affine import Affine, affine_forms, affine_result
from opfuse.dialects.values import element, rank, static_shape
from opfuse.support.elements import I64

_LARGEST = 2**31  # start or step, so that no index overflows


@dataclass(frozen=True)
class Progression:
    start: int
    steps: tuple[int, ...]  # along each axis; 0 along one of size 1


def progression_of(x: SSAValue) -> Progression | None:
    """Returns x as a progression, if it has static sizes and is computed from `iota` and constants."""
    form, sizes = _form(x, depth=4), static_shape(x)
    numbers = [form.constant, *(form.steps.get(axis, 0) if size != 1 else 0 for axis, size in enumerate(sizes))]
    known = [each for each in numbers if each is not None and abs(each) < _LARGEST]
    return Progression(known[0], tuple(known[1:])) if all(sizes) and known == numbers else None


def _form(x: SSAValue, depth: int) -> Affine:
    if not isinstance(x, OpResult) or element(x) is not I64 or not depth:
        return Affine()
    if isinstance(op := x.op, kernel.MapOp):
        return affine_forms(op.body, rank(x))[op.body.yielded[x.index]]
    if isinstance(op, opf.IotaOp):
        axis = op.option("axis") % rank(x)
        return Affine({axis: 1} if static_shape(x)[axis] != 1 else {}, 0)
    if not all(rank(each) in (0, rank(x)) for each in op.operands):
        return Affine()
    return affine_result(op, [_form(each, depth - 1) for each in op.operands])
