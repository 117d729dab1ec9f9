"""A tensor's element at a point, as an expression over loads from the tensors that it is decoded from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from xdsl.ir import Operation, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.locations import named_location
from opfuse.dialects.sizes import Dim, Shape, count
from opfuse.dialects.values import element
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.quantised.affine import Affine, Atom, Axis, Computed, Digit, linearized, plain
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import I64, Element


@dataclass(frozen=True, eq=False)
class Constant:
    number: float
    element: Element


@dataclass(frozen=True, eq=False)
class Position:
    """A coordinate, or a size, as a value."""

    at: Affine
    element: Element = I64


@dataclass(frozen=True, eq=False)
class Load:
    tensor: SSAValue
    shape: Shape
    at: tuple[Affine, ...]

    @property
    def element(self) -> Element:
        return element(self.tensor)


@dataclass(frozen=True, eq=False)
class Apply:
    op: type[Op]
    operands: tuple[Term, ...]
    element: Element
    origin: Operation
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.op.name.partition(".")[2]


Term = Constant | Position | Load | Apply


def coordinates_of(term: Term) -> Sequence[Affine]:
    return term.at if isinstance(term, Load) else [term.at] if isinstance(term, Position) else ()


def walk(term: Term) -> Iterator[Term]:
    """Yields the term and, once each, all that it is computed from."""
    waiting, seen = [term], {term}
    while waiting:
        yield (term := waiting.pop())
        computed = (leaf.value for at in coordinates_of(term) for leaf in at.leaves() if isinstance(leaf, Computed))
        for each in term.operands if isinstance(term, Apply) else computed:
            if isinstance(each, Term) and each not in seen:
                seen.add(each)
                waiting.append(each)


def axes_of(term: Term) -> set[int]:
    """Returns the axes along which the term varies."""
    leaves = (leaf for each in walk(term) for at in coordinates_of(each) for leaf in at.leaves())
    return {leaf.number for leaf in leaves if isinstance(leaf, Axis)}


def regrouped(load: Load) -> tuple[Shape, tuple[Affine, ...]]:
    """Returns a reshape of the loaded tensor, and the load's subscripts in it: whole axes, where they can be."""
    pairs: list[tuple[Dim, Affine]] = []
    for size, at in zip(map(plain, load.shape), load.at, strict=True):
        pairs.append((size, at))
        for first in range(len(pairs) - 1):
            sizes, run = zip(*pairs[first:], strict=True)
            if isinstance(run[0].atom, Digit) and isinstance((joined := linearized(run, sizes)).atom, Axis):
                pairs[first:] = [(plain(count(sizes)), joined)]
                break
    split: list[tuple[Dim, Affine]] = []
    for size, at in pairs:
        axes = sorted((atom for atom, _ in at.terms if isinstance(atom, Axis)), key=lambda axis: axis.number)
        sizes, run = tuple(axis.extent for axis in axes), tuple(map(Affine.of, axes))
        is_flattened = len(axes) > 1 and plain(count(sizes)) == size and at + linearized(run, sizes) * -1 == Affine()
        split += zip(sizes, run, strict=True) if is_flattened else [(size, at)]
    return tuple(size for size, _ in split), tuple(at for _, at in split)


def _in_shape(rewrite: Rewrite, tensor: SSAValue, old: Shape, new: Shape) -> SSAValue:
    return tensor if tuple(map(plain, old)) == tuple(map(plain, new)) else rewrite.reshape(tensor, new)


def _spans(at: Affine, size: Dim) -> bool:
    """Returns whether a subscript is an axis of the point that runs over all of `size`.

    Two dynamic sizes that meet here are equal at every call, since the tracer hides an axis that it crops.
    """
    axis = at.atom
    return isinstance(axis, Axis) and (axis.extent == size or not isinstance(axis.extent + size, int))


def is_view(term: Term) -> bool:
    """Returns whether the term is a load that transposes, slices and broadcasts could stand for."""
    if not isinstance(term, Load):
        return False
    axes = []
    for size, at in zip(*regrouped(term), strict=True):
        axes += [atom for atom, _ in at.terms]
        is_whole = _spans(at, size) or (size, at) == (1, Affine())
        is_slice = len(at.terms) <= 1 and isinstance(size, int) and 0 <= at.bounds[0] <= at.bounds[1] < size
        if not (is_whole or (is_slice and all(isinstance(step, int) and step > 0 for _, step in at.terms))):
            return False
    return all(isinstance(axis, Axis) for axis in axes) and len(set(axes)) == len(axes)


def as_view(rewrite: Rewrite, load: Load, places: Sequence[int | None]) -> SSAValue:
    """Returns a view of what `is_view` accepted. `places` has the point's axis for each of its own, or None for a 1."""
    shape, subscripts = regrouped(load)
    view, sizes = _in_shape(rewrite, load.tensor, load.shape, shape), list(shape)
    for own, at in enumerate(subscripts):
        if not _spans(at, shape[own]) and shape[own] != 1:
            (start, last), step = map(int, at.bounds), sum(step for _, step in at.terms if isinstance(step, int)) or 1
            view = rewrite.op(opf.SliceOp, view, axis=own, start=start, stop=last + 1, step=None if step == 1 else step)
            sizes[own] = (last - start) // step + 1
    owners = {axis.number: own for own, at in enumerate(subscripts) for axis in at.leaves() if isinstance(axis, Axis)}
    ordered = (owners[number] for number in sorted(owners))
    perm = [next(ordered) if at.terms else own for own, at in enumerate(subscripts)]
    view = view if perm == sorted(perm) else rewrite.op(opf.TransposeOp, view, perm=perm)
    wanted = tuple(sizes[owners[place]] if place is not None and place in owners else 1 for place in places)
    return _in_shape(rewrite, view, tuple(sizes[own] for own in perm), wanted)


class Emitter:
    """Adds terms to a region as scalar ops. It repeats arithmetic on coordinates, which `merge_equal_ops` removes."""

    def __init__(self, body: RegionBuilder) -> None:
        self.body = body
        self.known: dict[Term, SSAValue] = {}

    def __call__(self, term: Term) -> SSAValue:
        if term not in self.known:
            self.known[term] = self._emit(term)
        return self.known[term]

    def _emit(self, term: Term) -> SSAValue:
        body = self.body
        if isinstance(term, Constant):
            return body.constant(term.number, term.element)
        if isinstance(term, Position):
            return self._affine(term.at)
        if isinstance(term, Load):
            shape, at = regrouped(term)
            return body.load(_in_shape(body.rewrite, term.tensor, term.shape, shape), list(map(self._affine, at)))
        return self.apply(term, list(map(self, term.operands)), term.element)

    def apply(self, term: Apply, operands: Sequence[SSAValue], of: Element) -> SSAValue:
        value = self.body.make(term.op, operands, of, **term.options)
        assert isinstance(value.owner, Operation)
        value.owner.location = named_location(term.origin)
        return value

    def _affine(self, at: Affine) -> SSAValue:
        body = self.body
        added, subtracted = list[SSAValue](), list[SSAValue]()
        for atom, by in (*at.terms, *[(None, at.constant)] * (at.constant != 0)):
            parts, by = (subtracted, -by) if isinstance(by, int) and by < 0 else (added, by)
            factors = [self._atom(atom)] if atom else []
            parts.append(reduce(partial(body, "mul"), factors if factors and by == 1 else [*factors, body.size(by)]))
        return reduce(partial(body, "sub"), subtracted, reduce(partial(body, "add"), added or [body.size(0)]))

    def _atom(self, atom: Atom) -> SSAValue:
        body = self.body
        if isinstance(atom, Computed):
            assert isinstance(atom.value, Term)
            return body.cast(self(atom.value), I64)
        if isinstance(atom, Axis):
            return body.make(kernel.IndexOp, [], I64, axis=atom.number)
        value = self._affine(atom.of)
        value = value if atom.divisor == 1 else body("div", value, body.size(atom.divisor))
        return value if atom.modulus is None else body("rem", value, body.size(atom.modulus))
