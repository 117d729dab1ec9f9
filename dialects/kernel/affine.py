"""Finds the i64 values that are affine in the point's coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from opfuse.dialects.kernel.fused_region import FusedRegion
from opfuse.dialects.kernel.region_ops import IndexOp
from opfuse.dialects.values import element, is_tensor, splat, static_shape
from opfuse.support.elements import I64


@dataclass(frozen=True)
class Affine:
    """A value as a function of the point: its step along each axis that it depends on. None stands for unknown."""

    steps: Mapping[int, int | None] = field(default_factory=dict)
    constant: int | None = None  # its value at the origin

    def times(self, factor: int) -> "Affine":
        steps = {axis: None if step is None else step * factor for axis, step in self.steps.items()}
        return Affine(steps, None if self.constant is None else self.constant * factor)

    def plus(self, other: "Affine") -> "Affine":
        steps = {axis: _sum(self.steps.get(axis, 0), other.steps.get(axis, 0)) for axis in {*self.steps, *other.steps}}
        return Affine(steps, _sum(self.constant, other.constant))


def _sum(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


def affine_result(op: Operation, operands: Sequence[Affine]) -> Affine:
    """Returns the form of a constant's or an elementwise op's result, from those of its operands."""
    if isinstance(op, IndexOp):
        return Affine({op.option("axis"): 1}, 0)
    if element(op.results[0]) is I64:
        if not operands and (number := splat(op.results[0])) is not None:
            return Affine({}, int(number))
        if op.name in ("opf.add", "opf.sub"):
            return operands[0].plus(operands[1].times(1 if op.name == "opf.add" else -1))
        for scaled, factor in (operands, operands[::-1]) if op.name == "opf.mul" else ():
            if not factor.steps and factor.constant is not None:
                return scaled.times(factor.constant)
    return Affine(dict.fromkeys(axis for operand in operands for axis in operand.steps))


def affine_forms(region: FusedRegion, rank: int) -> dict[SSAValue, Affine]:
    """Returns the form of each value in the region of a map whose domain has this rank."""
    forms: dict[SSAValue, Affine] = dict.fromkeys(region.given, Affine(dict.fromkeys(range(rank))))
    for value, argument in region.inputs():
        shape = static_shape(value) if is_tensor(value) and not is_tensor(argument) else ()
        forms[argument] = Affine({axis: None for axis, size in enumerate(shape, rank - len(shape)) if size != 1})
    for op in list(region.block.ops)[:-1]:
        forms[op.results[0]] = affine_result(op, [forms[operand] for operand in op.operands])
    return forms
