"""Reads the regions and the mask operand of a `kernel.attention` as expressions, and builds an op from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from xdsl.dialects import arith
from xdsl.ir import Attribute, Operation, Region, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.sizes import Shape, Size
from opfuse.dialects.values import constant_array, element, is_index, is_tensor, rank, static_shape
from opfuse.passes.attention import expressions
from opfuse.passes.attention.expressions import TRUE, ZERO, Affine, Expr, access, affine, all_of, apply, as_float
from opfuse.passes.common.dimensions import trace_sizes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import I1, I64

_OTHER_OPS: dict[str, Any] = {"cast": opf.CastOp, "convert": kernel.ConvertOp, "rotate": kernel.RotateOp}


def name_of(op: Operation) -> str:
    """Returns the name that an op has in an expression."""
    return op.ROW.name if isinstance(op, opf.TableOp) else op.name.partition(".")[2]


def point_of(domain: Shape) -> tuple[Expr, ...]:
    return tuple(expressions.index(axis, size) for axis, size in enumerate(domain))


def broadcast_point(x: SSAValue, point: Sequence[Expr]) -> tuple[Expr, ...]:
    """Returns the coordinates in x that correspond to a point, after broadcasting."""
    pairs = zip(static_shape(x), point[len(point) - rank(x) :], strict=True)
    return tuple(ZERO if size == 1 else coordinate for size, coordinate in pairs)


def element_at(x: SSAValue, coordinates: Sequence[Expr], covers: bool = False) -> Expr:
    """Returns a read of x if the coordinates are indices that run over the whole of it, and otherwise a load.

    `covers` says that the sizes are known to agree, even where nothing shows that two `?` are equal.
    """
    indices = [each for each in coordinates if each is not ZERO]
    is_pointwise = len(set(indices)) == len(indices) and all(
        each is ZERO if size == 1 else each.name == "index" and (covers or each.data[1] == Size.of(size))
        for each, size in zip(coordinates, trace_sizes(x)[x], strict=True)
    )
    return access(x, coordinates, is_pointwise)


def read_at(x: SSAValue, point: Sequence[Expr]) -> Expr:
    """Returns the element of a tensor that broadcasts to the domain."""
    return element_at(x, broadcast_point(x, point), covers=True)


@dataclass(frozen=True)
class Scoring:
    """A `kernel.attention`, with its mask operand and its regions as two expressions."""

    operands: Sequence[SSAValue]  # q, k, v, the layout's index operands, and the sinks
    options: Mapping[str, Any]
    domain: Shape
    score: Expr
    mask: Expr

    @staticmethod
    def of(out: SSAValue) -> "Scoring":
        assert isinstance(out.owner, kernel.AttentionOp)
        return _scoring_of(out.owner, tuple(out.owner.operands))

    @property
    def given(self) -> Expr:
        """The score, as the score region receives it."""
        return expressions.score(element(self.operands[0]).compute)

    def having(self, score: Expr | None = None, mask: Expr | None = None, **options: Any) -> Self:
        return replace(self, score=score or self.score, mask=mask or self.mask, options={**self.options, **options})

    def build(self, rewrite: Rewrite, result_types: Sequence[Attribute] | None = None) -> Sequence[SSAValue]:
        """Inserts the op, and returns its results."""
        operands, regions = list(self.operands), []
        for value, absent in ((self.score, self.given), (self.mask, TRUE)):
            body = RegionBuilder(rewrite)
            if value is not absent:
                given = {} if absent is TRUE else {absent: body.argument(absent.element.type, "score")}
                body.block.add_op(kernel.YieldOp.of([emit(body, value, given)], []))
                operands += body.inputs
            regions.append(Region() if value is absent else Region(body.block))
        op = kernel.AttentionOp.of(operands, result_types or rewrite.root.result_types, *regions, **self.options)
        return rewrite.insert(op, rewrite.root.location).results


@lru_cache(maxsize=1)  # several rules ask about each op in turn
def _scoring_of(op: kernel.AttentionOp, operands: tuple[SSAValue, ...]) -> Scoring:
    extras, domain = op.extras(), op.domain(trace_sizes(*operands))
    extras.pop("block_mask", None)  # like the region `bounds`, it is derived from the mask, which may now change
    point, real = point_of(domain), element(op.q).compute
    score, mask = expressions.score(real), TRUE
    if (operand := extras.pop("mask", None)) is not None and element(operand) is I1:
        mask = read_at(operand, point)
    elif operand is not None:
        score = apply("add", score, as_float(read_at(operand, point), real))
    if region := op.region_named("score"):
        score = _expression_of(region, point, score)
    if region := op.region_named("mask"):
        mask = all_of([mask, _expression_of(region, point)])
    return Scoring((*operands[:3], *extras.values()), op.options() | {"block_mask": None}, domain, score, mask)


def _expression_of(region: kernel.FusedRegion, point: Sequence[Expr], *given: Expr) -> Expr:
    found: dict[SSAValue, Expr] = dict(zip(region.given, given, strict=True))
    tensors: dict[SSAValue, SSAValue] = {}
    for value, argument in region.inputs():
        if is_tensor(argument):
            tensors[argument] = value
        else:
            found[argument] = size_of(value) if is_index(value) else read_at(value, point)
    for op in list(region.block.ops)[:-1]:
        (result,) = op.results
        if isinstance(op, arith.ConstantOp):
            contents = constant_array(result)
            assert contents is not None
            found[result] = expressions.constant(contents.item(), element(result))
        elif isinstance(op, kernel.IndexOp):
            found[result] = point[op.option("axis")]
        elif isinstance(op, kernel.LoadOp):
            found[result] = access(tensors[op.tensor], map(found.__getitem__, op.coordinates))
        else:
            assert isinstance(op, Op)
            found[result] = apply(name_of(op), *map(found.__getitem__, op.operands), of=element(result), **op.options())
    return found[region.yielded[0]]


def size_of(index: SSAValue) -> Expr:
    return affine(trace_sizes(index).size(index)).expr()


def emit(body: RegionBuilder, root: Expr, given: Mapping[Expr, SSAValue] = {}) -> SSAValue:
    """Adds the ops of an expression to a region over the four axes, and returns its value."""
    made = dict(given)

    def value(x: Expr) -> SSAValue:
        if x not in made:
            made[x] = new(x)
        return made[x]

    def size(size: Size) -> SSAValue:
        return body.size(size) if size.constant is None else value(expressions.constant(size.constant))

    def total(terms: Mapping[Expr, Size], offset: Size) -> SSAValue:
        parts = [value(x) if by.constant == 1 else body("mul", value(x), size(by)) for x, by in terms.items()]
        found, *others = [*parts, *([size(offset)] if offset.terms or not parts else [])]
        for other in others:
            found = body("add", found, other)
        return found

    def sides(x: Affine) -> tuple[SSAValue, SSAValue | None]:
        """Returns the sum of the positive terms, and that of the others, negated."""
        negative = {term: by * -1 for term, by in x.terms.items() if (by.constant or 0) < 0}
        below = x.offset * -1 if (x.offset.constant or 0) < 0 else Size({})
        positive = total({term: by for term, by in x.terms.items() if term not in negative}, x.offset + below)
        return positive, total(negative, below) if negative or below.terms else None

    def new(x: Expr) -> SSAValue:
        if x.number is not None:
            return body.constant(x.number, x.element)
        if x.name == "index":
            return body.make(kernel.IndexOp, [], I64, axis=x.data[0])
        if x.name == "read":
            return body.read(_in_axis_order(body.rewrite, x))
        if x.name == "load":
            return body.load(x.data, list(map(value, x.operands)))
        if x.name == "affine":
            plus, minus = sides(affine(x))
            return body.cast(body("sub", plus, minus) if minus else plus, x.element)
        if (slack := expressions.margin(x)) is not None:
            plus, minus = sides(slack)
            return body("compare", plus, minus or value(ZERO), predicate="ge")
        op_class = _OTHER_OPS.get(x.name) or opf.TABLE_OPS[x.name]
        return body.make(op_class, list(map(value, x.operands)), x.element, **dict(x.data))

    return value(root)


def _in_axis_order(rewrite: Rewrite, read: Expr) -> SSAValue:
    """Returns a view of the tensor that broadcasts to the domain."""
    x: SSAValue = read.data
    axes = {each.data[0]: own for own, each in enumerate(read.operands) if each is not ZERO}
    if rank(x) <= 4 and all(axis - 4 == own - rank(x) for axis, own in axes.items()):
        return x
    order = [axes[axis] for axis in sorted(axes)]
    shape = trace_sizes(x)[x]
    if order != sorted(order):
        x = rewrite.op(opf.TransposeOp, x, perm=[*(own for own in range(rank(x)) if own not in order), *order])
    return rewrite.reshape(x, [shape[axes[axis]] if axis in axes else 1 for axis in range(min(axes, default=4), 4)])
