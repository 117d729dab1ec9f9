"""How the coordinates of a region's `kernel.load`s follow the point's own, so that a planner can widen them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue, Use

from opfuse.dialects.kernel.affine import Affine, affine_forms
from opfuse.dialects.kernel.fused_region import FusedRegion
from opfuse.dialects.kernel.region_ops import IndexOp, LoadOp, ScatterOp
from opfuse.dialects.values import constant_array, is_tensor

_MAX_STEP = 1 << 10


@dataclass(frozen=True)
class Subscript:
    """One coordinate of a load."""

    axes: tuple[int, ...] = ()  # those of the domain on which it depends
    follows: int | None = None  # one of them, along which it advances by exactly 1
    offset: int | None = None  # its distance from the point's coordinate on that axis, if that is a constant
    skips: int | None = None  # if it follows none: one along which it advances by another constant, `step`
    step: int = 1
    is_data: bool = False  # whether it depends on a tensor other than a constant, and so may jump anywhere


@dataclass(frozen=True)
class Load:
    input: int  # the tensor's number among the region's inputs
    subscripts: tuple[Subscript, ...]


def _subscript(form: Affine) -> Subscript:
    follows = max((axis for axis, step in form.steps.items() if step == 1), default=None)
    if follows is None and (known := [pair for pair in form.steps.items() if pair[1] and abs(pair[1]) <= _MAX_STEP]):
        skips, step = max(known)
        return Subscript(tuple(sorted(form.steps)), skips=skips, step=step or 1)
    is_shift = follows is not None and len(form.steps) == 1 and abs(form.constant or 0) < 2**63
    return Subscript(tuple(sorted(form.steps)), follows, form.constant if is_shift else None)


def load_ops(region: FusedRegion) -> list[LoadOp]:
    return [op for op in region.block.ops if isinstance(op, LoadOp)]


def loads_of(region: FusedRegion, rank: int) -> tuple[Load, ...]:
    """Describes each of `load_ops`, in the region of a map whose domain has this rank."""
    return _described(region, rank, [(region.arguments.index(op.tensor), op.coordinates) for op in load_ops(region)])


def scatters_of(region: FusedRegion, rank: int) -> tuple[Load, ...]:
    """Describes each scattered result alike. They are numbered on from the region's inputs."""
    owners = enumerate((each.owner for each in region.yielded), len(region.arguments))
    return _described(region, rank, [(number, op.coordinates) for number, op in owners if isinstance(op, ScatterOp)])


def _described(region: FusedRegion, rank: int, accesses: Sequence[tuple[int, Sequence[SSAValue]]]) -> tuple[Load, ...]:
    if not accesses:
        return ()
    forms = affine_forms(region, rank)
    data: set[SSAValue] = {held for x, held in region.inputs() if is_tensor(x) and constant_array(x) is None}
    for op in region.block.ops:
        data.update(() if data.isdisjoint(op.operands) else op.results)

    def subscript(coordinate: SSAValue) -> Subscript:
        return replace(_subscript(forms[coordinate]), is_data=coordinate in data and bool(forms[coordinate].steps))

    return tuple(Load(number, tuple(map(subscript, coordinates))) for number, coordinates in accesses)


def computed_axes(region: FusedRegion) -> tuple[int, ...]:
    """Returns the axes whose coordinate the region uses in any other way than as a load's or a scatter's subscript."""

    def is_subscript(use: Use) -> bool:
        return isinstance(use.operation, LoadOp) or (isinstance(use.operation, ScatterOp) and use.index > 1)

    indices = (op for op in region.block.ops if isinstance(op, IndexOp))
    return tuple(sorted({op.option("axis") for op in indices if not all(map(is_subscript, op.result.uses))}))
