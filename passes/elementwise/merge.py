"""Producer-consumer fusion of maps, reductions and scans. In each function, `out`'s kernel reads `y`."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.donation import is_update_of_donation, readers, versions
from opfuse.dialects.kernel.domain import is_one_instruction
from opfuse.dialects.kernel.loads import loads_of
from opfuse.dialects.kernel.ranges import Range, integer_ranges
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape, Size
from opfuse.dialects.values import StaticShape, element, is_index, is_tensor, rank, static_shape, stretches
from opfuse.passes.common import absorb
from opfuse.passes.common.dimensions import trace_sizes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.predicates import is_constant
from opfuse.rules.rewrite import Rewrite, is_dead
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import Kind

MAX_GATHERED_OPS = 8  # a gather may repeat these ops, and a concat runs those of every part at every point
_MAX_FORMULA_OPS = 24
_MAX_REGATHERED_ROWS = 3
SMALL_POINTS = 1 << 17
_UNROLLED_LOADS = 9
_CASTS = (opf.CastOp, kernel.ConvertOp)


def static_domain(op: kernel.DomainKernel) -> StaticShape:
    return tuple(Size.of(size).constant for size in op.domain(Shapes()))


def kernel_of(value: SSAValue) -> kernel.DomainKernel:
    assert isinstance(value.owner, kernel.DomainKernel)
    return value.owner


def _length(op: kernel.DomainKernel) -> int:
    """Returns the number of ops in the body, less its constants, coordinates and yield."""
    return sum(bool(inner.operands) for inner in op.body.block.ops) - 1


def _loads_of(reader: kernel.RegionKernel, y: SSAValue) -> list[Operation]:
    held = [argument for value, argument in reader.body.inputs() if value is y and is_tensor(argument)]
    return [use.operation for argument in held for use in argument.uses]


def _equal_sizes(op: kernel.DomainKernel, axis: int) -> set[Size]:
    """Returns the sizes that are known to equal the domain's along an axis, which is counted from the end."""
    shapes = trace_sizes(*op.operands)
    spanning = [op.domain(shapes), *(shapes[value] for value in op.body.pointwise_inputs())]
    return {Size.of(shape[axis]) for shape in spanning if len(shape) >= -axis and shape[axis] != 1}


@predicate
def reads_each_once(out: OpResult, y: OpResult) -> bool:
    """Whether both kernels have the same domain, and the consumer reads the producer only at its own point."""
    reader, producer = kernel_of(out), kernel_of(y)
    read = [(value, argument) for value, argument in reader.body.inputs() if value.owner is producer]
    own, other = static_domain(reader), static_domain(producer)
    if any(is_tensor(argument) for _, argument in read) or stretches(other, own) or stretches(own, other):
        return False
    # Where the values read have size 1, as a row's sum does, only other inputs can show that the domains are equal.
    untied = [axis for axis in range(-len(own), 0) if all(static_shape(value)[axis] == 1 for value, _ in read)]
    return all(own[axis] == 1 or _equal_sizes(reader, axis) & _equal_sizes(producer, axis) for axis in untied)


@predicate
def regathers(out: OpResult, y: OpResult) -> bool:
    """Whether a reduction with several folds would repeat costly gathers of the producer for each.

    A row's pointwise inputs stay in registers between folds, but gathered values do not. Loading a few whole rows
    again from the cache is cheap, and so is any gather in a small tensor.
    """
    reader, domain = kernel_of(out), static_domain(kernel_of(y))
    folds = sum(isinstance(inner, kernel.FoldOp) for inner in reader.body.block.ops)
    if folds <= 1 or math.prod(size or math.inf for size in domain) <= SMALL_POINTS:
        return False
    last = len(domain) - 1
    along = [[each for each in load.subscripts if last in each.axes] for load in loads_of(kernel_of(y).body, last + 1)]
    are_rows = all([each.follows for each in varying] in ([], [last]) for varying in along)
    return not are_rows or sum(map(bool, along)) > _MAX_REGATHERED_ROWS


@predicate
def reads_its_target(out: OpResult, y: OpResult) -> bool:
    """Whether the consumer scatters into a donated argument that the producer reads.

    Merged, the two could not update it in place.
    """
    writer = kernel_of(out)
    targets = (writer.body.scatter_target(result.index) for result in writer.results if is_update_of_donation(result))
    return any(
        use.operation is y.op for each in filter(None, targets) for old in versions(each) for use in readers(old)
    )


@predicate
def can_hold(out: OpResult, y: OpResult) -> bool:
    """Whether one kernel has room for both regions."""
    reader, producer = kernel_of(out), kernel_of(y)
    inputs = {value for op in (reader, producer) for value, _ in op.body.inputs()} - set(producer.results)
    results = len(reader.results) + sum(absorb.is_read_elsewhere(result, reader) for result in producer.results)
    length = len(reader.body.block.ops) + len(producer.body.block.ops)
    loads = sum(isinstance(inner, kernel.LoadOp) for op in (reader, producer) for inner in op.body.block.ops)
    return len(inputs) <= absorb.MAX_INPUTS and results <= absorb.MAX_RESULTS and length <= most_ops(loads)


def most_ops(loads: int) -> int:
    """Returns how long a region with so many loads may be. Most ops of an unrolled window fold into its addresses."""
    return absorb.MAX_REGION_OPS * (2 if loads >= _UNROLLED_LOADS else 1)


@builder
def merged(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of one kernel that holds both regions.

    A result of the producer that has other readers becomes an extra result.
    """
    host = kernel_of(y if isinstance(out.op, kernel.MapOp) else out)
    return merged_as(rewrite, out, y, type(host), **host.options())


def merged_as(
    rewrite: Rewrite, out: OpResult, y: OpResult, op_class: type[kernel.DomainKernel], **options: Any
) -> Sequence[SSAValue]:
    reader, producer = kernel_of(out), kernel_of(y)
    dependents = absorb.dependents_between(producer, reader)
    keep = [result for result in producer.results if absorb.is_read_elsewhere(result, reader)]
    rewrite.shapes.visit(producer)  # so that no size is asked of its results

    body = RegionBuilder(rewrite)
    at_point: dict[SSAValue, SSAValue] = dict(zip(producer.results, body.include(producer.body), strict=True))
    yielded = [*body.include(reader.body, known=at_point), *(at_point[result] for result in keep)]
    types = [result.type for result in (*reader.results, *keep)]
    both = body.finish(op_class, yielded, types, reader.domain(rewrite.shapes), **options)

    for old, new in zip(keep, both.results[len(reader.results) :], strict=True):
        rewrite.redirect(old, new)
    absorb.move_after(both, dependents)
    if is_dead(producer):
        rewrite.erase(producer)
    return both.results[: len(reader.results)]


@predicate
def gathers_once(out: OpResult, y: OpResult) -> bool:
    """Whether the producer's only use is one kernel.load in the consumer."""
    loads = _loads_of(kernel_of(out), y)
    return len(y.op.results) == len(list(y.uses)) == len(loads) == 1 and isinstance(loads[0], kernel.LoadOp)


def is_position_formula(y: SSAValue) -> bool:
    """Whether y is integers that a map computes from its coordinates in a few cheap steps, as an interpolation does."""
    op = kernel_of(y)
    steps = [each for each in op.body.block.ops if each.results and each.operands]
    is_short = len(steps) <= _MAX_FORMULA_OPS and all(map(is_one_instruction, steps))
    return is_short and element(y).kind is Kind.INTEGER and not any(map(is_tensor, op.operands))


@predicate
def gathers_a_formula(out: OpResult, y: OpResult) -> bool:
    """Whether the consumer only loads from a short producer that reads only constants, such as a pad's positions."""
    reader, producer = kernel_of(out), kernel_of(y)
    loads, is_short = _loads_of(reader, y), len(producer.body.block.ops) - 1 <= MAX_GATHERED_OPS
    is_short = is_short or is_position_formula(y)
    is_only_loaded = loads and all(isinstance(each, kernel.LoadOp) for each in loads)
    fits = len(reader.body.block.ops) + len(loads) * len(producer.body.block.ops) <= absorb.MAX_REGION_OPS
    return bool(is_short and is_only_loaded and fits) and all(map(is_constant, filter(is_tensor, producer.operands)))


@predicate
def gathers_moved_data(out: OpResult, y: OpResult) -> bool:
    """Whether the producer only gathers and casts, for a few loads of one map, as in an interpolation."""
    value = kernel_of(y).body.yielded[y.index]
    while isinstance(value.owner, _CASTS):
        value = value.owner.x
    is_moved = isinstance(value.owner, kernel.LoadOp | Block)
    steps = (each for each in kernel_of(y).body.block.ops if each.results and each.operands)
    are_simple = all(isinstance(each, kernel.LoadOp) or is_one_instruction(each) for each in steps)
    return is_moved and are_simple and count_gathers(out, y, y) > 0


def count_gathers(out: OpResult, x: SSAValue, y: SSAValue) -> int:
    """Returns how often a map loads from x, which is y or a view of it, or 0 unless it alone can compute x."""
    reader, loads = kernel_of(out), _loads_of(kernel_of(out), x)
    is_only_loaded = len(kernel_of(y).results) == len(list(x.uses)) == 1 and all(
        isinstance(each, kernel.LoadOp) for each in loads
    )
    fits = len(reader.body.block.ops) + len(loads) * _length(kernel_of(y)) <= absorb.MAX_REGION_OPS
    return len(loads) if isinstance(reader, kernel.MapOp) and is_only_loaded and fits else 0


@predicate
def is_cheap(y: OpResult, out: OpResult) -> bool:
    """Whether the producer is short, or the consumer is known to be small or to have at most twice its points."""
    own, other = ([size or 0 for size in static_domain(kernel_of(each))] for each in (y, out))
    is_short = _length(kernel_of(y)) <= MAX_GATHERED_OPS or is_position_formula(y)
    return is_short or 0 < math.prod(other) <= max(2 * math.prod(own), SMALL_POINTS)


def _is_zero_outside(body: RegionBuilder, value: SSAValue, coordinate: SSAValue, size: Dim) -> bool:
    """Returns whether the value is a load, or a cast of one, with this coordinate along an axis of this size."""
    while isinstance(value.owner, _CASTS):
        value = value.owner.x
    if not isinstance(load := value.owner, kernel.LoadOp):
        return False
    assert isinstance(load.tensor, BlockArgument)
    sizes = body.rewrite.shapes[body.inputs[load.tensor.index]]
    return any(a is coordinate and Size.of(b) == Size.of(size) for a, b in zip(load.coordinates, sizes, strict=True))


def _computed_at(
    body: RegionBuilder, y: OpResult, at: Sequence[SSAValue], ranges: Sequence[Range], domain: Shape
) -> SSAValue:
    """Inlines a map's result at these coordinates, in a region over `domain`. Outside y it gives 0, as a load does."""
    producer = kernel_of(y)
    copies: dict[SSAValue, SSAValue] = {}
    for value, held in producer.body.inputs():
        is_pointwise = not is_tensor(held) and not is_index(held)
        copies[held] = body.load_broadcast(value, at) if is_pointwise else body.whole(value)
    for inner in list(producer.body.block.ops)[:-1]:
        if isinstance(inner, kernel.IndexOp):
            copies[inner.result] = at[inner.option("axis")]
        else:
            body.block.add_op(inner.clone(copies))
    value = computed = copies[producer.body.yielded[y.index]]
    zero = body.constant(0, element(y))
    for coordinate, reach, size in zip(at, ranges, producer.domain(body.rewrite.shapes), strict=True):
        index = coordinate.owner
        if isinstance(index, kernel.IndexOp) and Size.of(domain[index.option("axis")]) == Size.of(size):
            continue  # always in bounds
        if reach.is_within(Range(0, (Size.of(size).constant or 0) - 1)):
            continue
        if _is_zero_outside(body, computed, coordinate, size):
            continue
        is_low, is_high = (
            body("compare", coordinate, bound, predicate=name) for name, bound in (("lt", 0), ("ge", body.size(size)))
        )
        value = body("select", body("or", is_low, is_high), zero, value)
    return value


@builder
def computed_where_gathered(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a consumer that computes the producer's value in place of loading it."""
    reader, producer = kernel_of(out), kernel_of(y)
    rewrite.shapes.visit(producer)
    loads, body, domain = _loads_of(reader, y), RegionBuilder(rewrite), reader.domain(rewrite.shapes)
    copies: dict[SSAValue, SSAValue] = {held: body.input(value, held.type) for value, held in reader.body.inputs()}
    ranges = integer_ranges(reader.body, [Size.of(size).constant or 2**62 for size in domain])
    for inner in list(reader.body.block.ops)[:-1]:
        if inner in loads:
            at = inner.operands[1:]
            copies[inner.results[0]] = _computed_at(body, y, [copies[x] for x in at], [ranges[x] for x in at], domain)
        else:
            body.block.add_op(inner.clone(copies))
    yielded = [copies[value] for value in reader.body.yielded]
    return body.finish(type(reader), yielded, reader.result_types, domain, **reader.options()).results


@predicate
def ignores_shape(y: OpResult) -> bool:
    """Whether the producer would do the same work in any shape: it broadcasts nothing but scalars."""
    op = kernel_of(y)
    is_plain = not any(isinstance(inner, kernel.IndexOp | kernel.ScatterOp) for inner in op.body.block.ops)
    fits = all(
        rank(value) == 0 or not stretches(static_shape(value), static_shape(y)) for value in op.body.pointwise_inputs()
    )
    return is_plain and fits and len(op.results) == 1


@predicate
def scatters_into(out: OpResult, x: SSAValue) -> bool:
    """Whether x is the target of one of the kernel's scatters, which must be in memory."""
    writer = kernel_of(out)
    return any(writer.body.scatter_target(each.index) is x for each in writer.results)


@builder
def moved_past(rewrite: Rewrite, reshaped: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Moves a reshape from the producer's result to its inputs, and returns the new consumer's results."""
    op, view = kernel_of(y), reshaped.op
    assert isinstance(view, opf.ReshapeOp)
    rewrite.shapes.visit(op)
    rewrite.shapes.visit(view)
    shape, body = rewrite.shapes[reshaped], RegionBuilder(rewrite)
    known = {value: body.read(rewrite.reshape(value, shape)) for value in op.body.pointwise_inputs() if rank(value)}
    moved = body.finish(kernel.MapOp, body.include(op.body, known=known), [reshaped.type], shape, location=op.location)
    return rewrite.insert(rewrite.root.clone({reshaped: moved.results[0]}), rewrite.root.location).results
