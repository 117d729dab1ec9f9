"""Unrolls a reduction of short rows, such as an adaptive pooling's windows, into a kernel.map."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.affine import affine_forms
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.kernel.loads import loads_of
from opfuse.dialects.values import element, is_index, is_tensor, rank, static_shape, tensor_type
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_REGION_OPS
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import kernel_of, static_domain
from opfuse.passes.elementwise.recompute import BYTE_COST, LAUNCH_COST, axes_through, cost_of_ops
from opfuse.rules.predicates import is_constant
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64, Kind

MAX_UNROLLED_POINTS = 32  # of a row
_MAX_MERGED_POINTS = 8  # the same, where only a merge with the next kernel gains from it
_MAX_LOADS = 160  # in an unrolled region; NVRTC instantiates templates to a depth of 200
_MAX_INTERLEAVED = 1 << 20  # points in the longest of those rows, if contiguous: a map reads those an element at a time
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_LOGICAL = {"max": "or", "min": "and"}


def _row_length(op: kernel.ReduceOp) -> int:
    """Returns the number of points in a row, or 0 if that is not static."""
    return math.prod(static_domain(op)[axis] or 0 for axis in op.reduced_axes())


def _combiner(fold: kernel.FoldOp) -> str | None:
    return (_LOGICAL if element(fold.x).kind is Kind.BOOL else COMBINERS).get(fold.option("kind"))


def _is_plain(op: kernel.ReduceOp) -> bool:
    """Returns whether each result has one element for each row, and no fold is a search."""
    return all(map(_combiner, folds_of(op.body))) and all(map(op.is_per_row, range(len(op.results))))


@predicate
def has_rows_of_one(out: OpResult) -> bool:
    """Whether each row is a single point, and no other reduction of those rows has yet to join this one."""
    assert isinstance(out.op, kernel.ReduceOp)
    readers = (use.operation for x in out.op.body.pointwise_inputs() for use in x.uses)
    return _row_length(out.op) == 1 and not any(isinstance(each, opf.ReduceOp) for each in readers)


def reads_once(reader: kernel.DomainKernel, x: SSAValue) -> bool:
    """Returns whether the kernel has one load of x, or reads it at the point and has its shape."""
    uses = [
        use.operation for value, held in reader.body.inputs() if value is x and is_tensor(held) for use in held.uses
    ]
    return [type(each) for each in uses] == [kernel.LoadOp] if uses else static_domain(reader) == static_shape(x)


@predicate
def merges_once_unrolled(out: OpResult, x: SSAValue, y: OpResult) -> bool:
    """Whether y's rows are so short that the kernel which reads x, a reshape of y or y itself, could take it in."""
    op, reader = y.op, kernel_of(out)
    assert isinstance(op, kernel.ReduceOp)
    length, sizes = _row_length(op), static_domain(op)
    if not 0 < length <= _MAX_MERGED_POINTS or len(op.results) > 1 or not _is_plain(op) or axes_through(x, y) is None:
        return False
    is_interleaved = all(size == 1 for size in sizes[op.reduced_axes()[-1] + 1 :])
    if (
        is_interleaved
        and length == _MAX_MERGED_POINTS
        and math.prod(size or math.inf for size in sizes) > _MAX_INTERLEAVED
    ):
        return False
    inputs = len(reader.operands) + length * len(op.operands)
    steps = len(reader.body.block.ops) + length * len(op.body.block.ops)
    return reads_once(reader, x) and inputs <= MAX_INPUTS and steps <= MAX_REGION_OPS


def _next_kernels(x: SSAValue) -> Iterator[Operation]:
    """Yields the maps, reductions and scans that read x or a view of it, and the views that may have to be copied."""
    for reader in (use.operation for use in x.uses):
        if isinstance(reader, kernel.DomainKernel | opf.BroadcastOp | opf.SliceOp):
            yield reader
        if isinstance(reader, opf.ViewOp):
            yield from _next_kernels(reader.results[0])


@predicate
def may_merge_as_a_map(out: OpResult) -> bool:
    """Whether the rows are very short, and a kernel that did not take in the reduction reads its only result.

    If that has an element for each point, each repeats its row's folds. That must cost less than storing the result.
    """
    op = out.op
    assert isinstance(op, kernel.ReduceOp)
    length, points = _row_length(op), math.prod(size or math.inf for size in static_domain(op))
    if not 1 < length < _MAX_MERGED_POINTS or len(op.results) > 1 or not all(map(_combiner, folds_of(op.body))):
        return False
    sources = op.body.sources()
    repeated = [each for each in op.body.block.ops if each.results and sources[each.results[0]]]
    if not any(_next_kernels(out)) or length * len(repeated) > MAX_REGION_OPS // 2:
        return False
    cost = length * (cost_of_ops(repeated) + len(op.operands))
    return op.is_per_row(0) or cost <= 2 * BYTE_COST * element(out).size + LAUNCH_COST / points


@predicate
def gathers_short_rows(out: OpResult) -> bool:
    """Whether a reduction of floats gathers a few terms: single elements, or rows at fixed positions.

    A map's thread then shares the work on coordinates among them, and exchanges nothing with other threads.
    """
    op = out.op
    assert isinstance(op, kernel.ReduceOp)
    domain, axes, folds = static_domain(op), op.reduced_axes(), folds_of(op.body)
    loads = [load.subscripts for load in loads_of(op.body, len(domain))]
    if not 0 < _row_length(op) <= min(MAX_UNROLLED_POINTS, _MAX_LOADS // max(len(loads), 1)) or len(folds) != 1:
        return False
    last = max((axis for axis, size in enumerate(domain) if size != 1 and axis not in axes), default=-1)
    windows = [each for each in loads if any(set(axes) & set(subscript.axes) for subscript in each)]
    is_scalar = any(last in each[-1].axes and each[-1].follows != last for each in windows)
    indices = (value for value, _ in op.body.inputs() if is_tensor(value) and element(value).kind is Kind.INTEGER)
    are_fixed_rows = bool(windows) and last > max(axes) and all(map(is_constant, indices))
    return (is_scalar or are_fixed_rows) and _is_plain(op) and element(folds[0].x).kind is Kind.FLOAT


@predicate
def may_grow(out: SSAValue) -> bool:
    """Whether an elementwise op, which has no kernel yet, reads the value or a view of it."""
    readers = [use.operation for use in out.uses]
    return any(
        isinstance(x, opf.ElementwiseOp) or (isinstance(x, opf.ViewOp) and may_grow(x.results[0])) for x in readers
    )


@builder
def unrolled(rewrite: Rewrite, out: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a map that has a copy of each op for each point of the row on which it depends.

    Its points are the rows, unless the results have an element for each of the reduction's own points.
    """
    op, body = out.op, RegionBuilder(rewrite)
    assert isinstance(op, kernel.ReduceOp)
    domain, axes, sizes = op.domain(rewrite.shapes), op.reduced_axes(), static_domain(op)
    forms, tensors = affine_forms(op.body, len(domain)), {held: value for value, held in op.body.inputs()}
    kept = [axis for axis in range(len(domain)) if axis not in axes or not op.is_per_row(0)]
    own = dict(zip(kept, body.coordinates(len(kept)), strict=True))
    copies = dict[tuple[SSAValue, tuple[int | None, ...]], SSAValue]()

    later = max((len(each.operands) for each in _next_kernels(out)), default=0) + len(op.operands) * (
        not op.is_per_row(0)
    )
    is_sliced = _row_length(op) * len(op.operands) + later <= MAX_INPUTS  # a view is cheaper to read than a gather is
    sources = op.body.sources()

    def coordinate(axis: int, point: dict[int, int]) -> SSAValue:
        return own[axis] if axis in own and axis not in point else body.constant(point.get(axis, 0), I64)

    def at(value: SSAValue, point: dict[int, int]) -> SSAValue:
        varying = {axis for source in sources[value] for axis in forms[source].steps}
        key = value, tuple(point.get(axis) for axis in axes if axis in varying)
        if key not in copies:
            copies[key] = compute(value, point)
        return copies[key]

    def compute(value: SSAValue, point: dict[int, int]) -> SSAValue:
        if isinstance(value, BlockArgument):
            x = tensors[value]
            if is_tensor(value) or is_index(value) or not rank(x):
                return body.input(x, value.type)
            if set(point) & set(forms[value].steps) and not is_sliced:
                return body.load_broadcast(x, [coordinate(axis, point) for axis in range(len(domain))])
            x = _sliced(rewrite, x, point, len(domain))
            shape = (1,) * (len(domain) - rank(x)) + rewrite.shapes[x]
            return body.read(rewrite.reshape(x, [shape[axis] for axis in kept]))
        assert isinstance(value, OpResult)
        if isinstance(inner := value.op, kernel.IndexOp):
            return coordinate(inner.option("axis"), point)
        if isinstance(inner, kernel.FoldOp):
            if (combiner := _combiner(inner)) is None:  # a search, which is unrolled only in rows of one
                return body.constant(0, I64)
            row = (dict(zip(axes, each, strict=True)) for each in product(*(range(sizes[axis] or 0) for axis in axes)))
            terms = (body.convert(at(inner.x, each), element(value).compute) for each in row)
            total = reduce(lambda a, b: body(combiner, a, b), terms)
            return body.convert(total, element(value))
        body.block.add_op(copy := inner.clone({operand: at(operand, point) for operand in inner.operands}))
        return copy.results[0]

    yielded = [at(value, {}) for value in op.body.yielded]
    types = [tensor_type([static_shape(x)[axis] for axis in kept], element(x)) for x in op.results]
    mapped = body.finish(kernel.MapOp, yielded, types, tuple(domain[axis] for axis in kept), location=op.location)
    rows = [size if axis in kept else 1 for axis, size in enumerate(domain)]
    return [rewrite.reshape(new, rows, old.type) for new, old in zip(mapped.results, op.results, strict=True)]


def _sliced(rewrite: Rewrite, x: SSAValue, point: dict[int, int], axes: int) -> SSAValue:
    """Returns the part of x, which broadcasts to a domain with so many axes, that lies at one point of each row."""
    for axis, position in point.items():
        if (own := axis - axes + rank(x)) >= 0 and static_shape(x)[own] != 1:
            x = rewrite.op(opf.SliceOp, x, axis=own, start=position, stop=position + 1)
    return x


@builder
def reading_unrolled(rewrite: Rewrite, x: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a copy of the matched kernel that reads x from the unrolled reduction."""
    rewrite.shapes.visit(y.op)
    return with_source(rewrite, x, y, unrolled(rewrite, y)[0])


def with_source(rewrite: Rewrite, x: OpResult, y: OpResult, new: SSAValue) -> Sequence[SSAValue]:
    """Returns the results of a copy of the matched op, whose operand x, y or a reshape of it, now comes from `new`."""
    if x is not y:
        (new,) = rewrite.insert(x.op.clone({y: new}), x.op.location).results
    return rewrite.insert(rewrite.root.clone({x: new}), rewrite.root.location).results
