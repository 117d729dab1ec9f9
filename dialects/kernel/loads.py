"""How the coordinates of a region's `kernel.load`s follow the point's own, so that a planner can widen them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from opfuse.dialects.kernel.fused_region import FusedRegion
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp
from opfuse.dialects.values import element, is_tensor, splat, static_shape
from opfuse.support.elements import I64


@dataclass(frozen=True)
class Subscript:
    """One coordinate of a load."""

    axes: tuple[int, ...] = ()  # those of the domain on which it depends
    follows: int | None = None  # one of them, along which it advances by exactly 1
    offset: int | None = None  # its distance from the point's coordinate on that axis, if that is a constant


@dataclass(frozen=True)
class Load:
    input: int  # the tensor's number among the region's inputs
    subscripts: tuple[Subscript, ...]


@dataclass(frozen=True)
class _Affine:
    """A value as a function of the point: its step along each axis that it depends on. None stands for unknown."""

    steps: Mapping[int, int | None] = field(default_factory=dict)
    constant: int | None = None  # its value at the origin

    def times(self, factor: int) -> "_Affine":
        steps = {axis: None if step is None else step * factor for axis, step in self.steps.items()}
        return _Affine(steps, None if self.constant is None else self.constant * factor)

    def plus(self, other: "_Affine") -> "_Affine":
        steps = {axis: _sum(self.steps.get(axis, 0), other.steps.get(axis, 0)) for axis in {*self.steps, *other.steps}}
        return _Affine(steps, _sum(self.constant, other.constant))

    def subscript(self) -> Subscript:
        follows = max((axis for axis, step in self.steps.items() if step == 1), default=None)
        is_shift = follows is not None and len(self.steps) == 1 and abs(self.constant or 0) < 2**63
        return Subscript(tuple(sorted(self.steps)), follows, self.constant if is_shift else None)


def _sum(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


def _affine(op: Operation, operands: list[_Affine]) -> _Affine:
    if isinstance(op, IndexOp):
        return _Affine({op.option("axis"): 1}, 0)
    if element(op.results[0]) is I64:
        if not operands and (number := splat(op.results[0])) is not None:
            return _Affine({}, int(number))
        if op.name in ("opf.add", "opf.sub"):
            return operands[0].plus(operands[1].times(1 if op.name == "opf.add" else -1))
        for scaled, factor in (operands, operands[::-1]) if op.name == "opf.mul" else ():
            if not factor.steps and factor.constant is not None:
                return scaled.times(factor.constant)
    return _Affine(dict.fromkeys(axis for operand in operands for axis in operand.steps))


def load_ops(region: FusedRegion) -> list[LoadOp]:
    return [op for op in region.block.ops if isinstance(op, LoadOp)]


def loads_of(region: FusedRegion, rank: int) -> tuple[Load, ...]:
    """Describes each of `load_ops`, in the region of a map whose domain has this rank."""
    forms: dict[SSAValue, _Affine] = {}
    for value, argument in region.inputs():
        shape = static_shape(value) if is_tensor(value) and not is_tensor(argument) else ()
        forms[argument] = _Affine({axis: None for axis, size in enumerate(shape, rank - len(shape)) if size != 1})
    for op in list(region.block.ops)[:-1]:
        forms[op.results[0]] = _affine(op, [forms[operand] for operand in op.operands])
    return tuple(
        Load(region.arguments.index(op.tensor), tuple(forms[each].subscript() for each in op.coordinates))
        for op in load_ops(region)
    )


def computed_axes(region: FusedRegion) -> tuple[int, ...]:
    """Returns the axes whose coordinate the region uses in any other way than as a load's subscript."""
    indices = (op for op in region.block.ops if isinstance(op, IndexOp))
    used = (op for op in indices if not all(isinstance(use.operation, LoadOp) for use in op.result.uses))
    return tuple(sorted({op.option("axis") for op in used}))
