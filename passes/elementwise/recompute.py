"""Computes a kernel.map at other points than its own: those of a view of it, or of a kernel that broadcasts it.

In each function, `y` is a result of that map.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.backends.base.views import View, contiguous_strides
from opfuse.dialects import kernel, opf
from opfuse.dialects.kernel.domain import is_one_instruction
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import StaticShape, element, is_tensor, rank, static_shape, stretches
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_REGION_OPS
from opfuse.passes.common.dimensions import trace_sizes
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.elementwise.merge import count_gathers, is_position_formula, kernel_of, static_domain
from opfuse.passes.elementwise.merge_rows import reduced_axes
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import I64

# Costs are rough counts of instructions at each point.
_OTHER_COST = 8
_HIDDEN_COST = 16  # what a kernel that waits for memory can add at each point for free
_SHARED_COST = 4  # the same, for work that each of several kernels would repeat
BYTE_COST = 6  # the instructions that a GPU runs while it moves a byte
_ROW_COST = 4  # the factor on work in a reduction or a scan, which has fewer threads and holds its inputs in registers
LAUNCH_COST = 2**24  # the instructions that a GPU runs in the time of a launch

_TAKE_IN_MAPS = (kernel.DomainKernel, kernel.StencilOp)


def _readers(op: Operation) -> list[Operation]:
    return list(dict.fromkeys(use.operation for result in op.results for use in result.uses))


def _indexed_axes(op: kernel.DomainKernel) -> set[int]:
    return {inner.option("axis") for inner in op.body.block.ops if isinstance(inner, kernel.IndexOp)}


def _kept_axes(reshape: opf.ReshapeOp) -> dict[int, int] | None:
    """If a reshape only adds or drops axes of size 1, returns the result's axis for each other axis of its operand."""
    old, new = ([pair for pair in enumerate(static_shape(x)) if pair[1] != 1] for x in (reshape.x, reshape.result))
    sizes = [size for _, size in old]
    if sizes != [size for _, size in new] or sizes.count(None) > 1 or 0 in sizes:
        return None
    return {before: after for (before, _), (after, _) in zip(old, new, strict=True)}


def _same_views(view: OpResult, y: OpResult) -> list[Operation]:
    """Returns this view, and the later readers of the map's results that take the same one."""

    def is_alike(other: Operation) -> bool:
        is_same = type(other) is type(view.op) and other.properties == view.op.properties
        is_same = is_same and static_shape(other.results[0]) == static_shape(view)
        return is_same and list(other.operands[1:]) == list(view.op.operands[1:]) and view.op.is_before_in_block(other)

    return [reader for reader in _readers(y.op) if reader is view.op or is_alike(reader)]


@predicate
def is_read_only_through(view: OpResult, y: OpResult) -> bool:
    """Whether this view is the first reader of the map's results, and all the others take the same view."""
    return _same_views(view, y) == _readers(y.op)


def _last_view(view: Operation) -> Operation:
    """Returns the last of the slices and transposes that alone read this view, one after another."""
    reader = view.results[0].get_user_of_unique_use()
    return _last_view(reader) if isinstance(reader, opf.SliceOp | opf.TransposeOp) else view


@predicate
def is_cut_for_one_kernel(y: OpResult) -> bool:
    """Whether the map's only result is cut into chunks, as for a gate, and one kernel has room to compute them all."""
    cuts = [each for each in _readers(y.op) if isinstance(each, opf.SliceOp) and not each.bounds]
    if len(y.op.results) > 1 or cuts != _readers(y.op) or len({each.axis_of(y) for each in cuts}) != 1:
        return False
    ends = list(map(_last_view, cuts))
    length, (reader, *others) = static_shape(y)[cuts[0].axis_of(y)], _readers(ends[0]) or [y.op]
    if not length or others or any(_readers(each) != [reader] for each in ends):
        return False
    if not isinstance(reader, kernel.DomainKernel):
        return False
    parts = [each.results[0] for each in ends]
    is_pointwise = all(_reads_at_the_point(reader, x) for x in ends) and static_domain(reader) == static_shape(parts[0])
    if not is_pointwise and not all(count_gathers(reader.results[0], each, y) == 1 for each in parts):
        return False
    inputs = len(reader.operands) + len(cuts) * (len(y.op.operands) - 1)
    ops = len(reader.body.block.ops) + len(cuts) * len(kernel_of(y).body.block.ops)
    fits = inputs <= MAX_INPUTS and ops <= MAX_REGION_OPS
    return fits and sum(len(range(length)[each.as_slice(())]) for each in cuts) <= length


@predicate
def knows_coordinates(view: OpResult, y: OpResult) -> bool:
    """Whether each coordinate that the map uses can be computed from the view's, with no division."""
    if view is y:
        return True
    if isinstance(view.op, opf.ReshapeOp):
        return _kept_axes(view.op) is not None and not stretches(static_shape(y), static_domain(kernel_of(y)))
    if not isinstance(view.op, opf.SliceOp) or (axis := view.op.axis_of(y)) not in _indexed_axes(kernel_of(y)):
        return True
    return not view.op.bounds and static_shape(y)[axis] is not None


def _strided_readers(value: SSAValue, view: View | None) -> Iterator[Operation]:
    """Yields the ops that read a value through any further transposes and reshapes that need no copy."""
    for reader in (use.operation for use in value.uses):
        if isinstance(reader, opf.TransposeOp):
            yield from _strided_readers(reader.result, view and view.permuted(reader.permutation()))
        elif not isinstance(reader, opf.ReshapeOp):
            yield from _strided_readers(reader.result, None) if isinstance(reader, opf.ViewOp) else [reader]
        elif view and (shape := _known(static_shape(reader.result))) is not None and (merged := view.reshaped(shape)):
            yield from _strided_readers(reader.result, merged)


def _known(shape: StaticShape) -> tuple[int, ...] | None:
    sizes = tuple(size for size in shape if size is not None)
    return sizes if len(sizes) == len(shape) else None


@predicate
def brings_kernels_together(view: OpResult) -> bool:
    """Whether the view is no reshape, or is one that only kernels which could merge with the map read."""
    return not isinstance(view.op, opf.ReshapeOp) or all(map(_may_take_in_map, _readers(view.op)))


def _may_take_in_map(reader: Operation) -> bool:
    if isinstance(reader, opf.TransposeOp | opf.SliceOp):
        return all(map(_may_take_in_map, _readers(reader)))
    return isinstance(reader, _TAKE_IN_MAPS)


@predicate
def is_free_transpose(view: OpResult) -> bool:
    """Whether the view is a transpose that a kernel such as a GEMM reads as strides, with no map to merge into."""
    if not isinstance(view.op, opf.TransposeOp):
        return False
    shape = _known(static_shape(view.op.x))
    stored = None if shape is None else View(0, element(view), shape, contiguous_strides(shape))
    readers = _strided_readers(view, stored and stored.permuted(view.op.permutation()))
    return any(isinstance(each, kernel.KernelOp) and not isinstance(each, _TAKE_IN_MAPS) for each in readers)


def view_of_input(rewrite: Rewrite, view: Operation, x: SSAValue) -> SSAValue:
    """Takes the view of a tensor that broadcasts to the view's operand."""
    missing = rank(view.operands[0]) - rank(x)
    if rank(x) == 0:
        return x
    if isinstance(view, opf.ReshapeOp):
        source = {after: before - missing for before, after in (_kept_axes(view) or {}).items() if before >= missing}
        shape = rewrite.shapes[x]
        return rewrite.reshape(x, [shape[source[axis]] if axis in source else 1 for axis in range(rank(view.result))])
    if isinstance(view, opf.SliceOp):
        axis = view.axis_of(view.x) - missing
        if axis < 0 or (static_shape(x)[axis] == 1 and static_shape(view.x)[axis + missing] != 1):
            return x
        bounds = {name: view.option(name) for name in ("start", "stop", "step")}
        return rewrite.op(opf.SliceOp, x, *view.bounds, axis=axis, **bounds)
    assert isinstance(view, opf.TransposeOp)
    padded = rewrite.reshape(x, (1,) * missing + rewrite.shapes[x]) if missing else x
    return rewrite.op(opf.TransposeOp, padded, perm=view.permutation())


def _source_coordinates(body: RegionBuilder, view: Operation) -> list[SSAValue]:
    """Returns the coordinates in the view's operand of the point in its result."""
    at = body.coordinates(rank(view.results[0]))
    if isinstance(view, opf.ReshapeOp):
        kept = _kept_axes(view) or {}
        return [at[kept[axis]] if axis in kept else body.constant(0, I64) for axis in range(rank(view.x))]
    if isinstance(view, opf.TransposeOp):
        return [at[view.permutation().index(axis)] for axis in range(len(at))]
    assert isinstance(view, opf.SliceOp)
    axis = view.axis_of(view.x)
    if (size := static_shape(view.x)[axis]) is not None and not view.bounds:
        start, _, step = view.as_slice(()).indices(size)
        at[axis] = at[axis] if step == 1 else body("mul", at[axis], step)
        at[axis] = body("add", at[axis], start) if start else at[axis]
    return at


@builder
def computed_in_view(rewrite: Rewrite, view: OpResult, y: OpResult) -> SSAValue:
    """Moves a view from the map's results to its inputs, and returns what replaces `view`."""
    return kernel_in_view(rewrite, view, y)


def kernel_in_view(rewrite: Rewrite, view: OpResult, y: OpResult, **options: Any) -> SSAValue:
    """The same for a map or a scan. The new kernel gets these options."""
    op, body, views = kernel_of(y), RegionBuilder(rewrite), _same_views(view, y)
    rewrite.shapes.visit(op)
    rewrite.shapes.visit(view.op)
    known = {value: body.read(view_of_input(rewrite, view.op, value)) for value in op.body.pointwise_inputs()}
    yielded = dict[SSAValue, SSAValue](
        zip(op.results, body.include(op.body, known=known, at=_source_coordinates(body, view.op)), strict=True)
    )
    types = [each.results[0].type for each in views]
    results = [yielded[each.operands[0]] for each in views]
    moved = body.finish(type(op), results, types, rewrite.shapes[view], location=op.location, **options)
    for each, result in zip(views, moved.results, strict=True):
        if each is not view.op:
            rewrite.replace(each, [result])
    return moved.results[views.index(view.op)]


@predicate
def leaves_rows_whole(view: OpResult, x: SSAValue, y: OpResult) -> bool:
    """Whether the view leaves the reduction's rows whole. It is of x, which is y with perhaps other unit axes."""
    kept = axes_through(x, y)
    if kept is None or len(y.op.results) > 1 or _known(static_domain(kernel_of(y))) is None:
        return False
    if isinstance(view.op, opf.SliceOp):
        source = {after: before for before, after in kept.items()}.get(view.op.axis_of(x))
        is_plain = not view.op.bounds and 0 not in static_shape(view)
        return is_plain and source is not None and source not in reduced_axes(kernel_of(y))
    return True


def axes_through(x: SSAValue, y: SSAValue) -> dict[int, int] | None:
    """Returns x's axis for each of y's, where x is y, or a reshape of it that only adds or drops unit axes."""
    return _kept_axes(x.owner) if isinstance(x.owner, opf.ReshapeOp) else {axis: axis for axis in range(rank(y))}


@builder
def reduced_in_view(rewrite: Rewrite, view: OpResult, x: SSAValue, y: OpResult) -> SSAValue:
    """Moves a transpose or a slice from a reduction's result to its inputs, and returns what replaces `view`."""
    op, body, kept = kernel_of(y), RegionBuilder(rewrite), axes_through(x, y) or {}
    source, domain = {after: before for before, after in kept.items()}, list(_known(static_domain(op)) or ())
    axes = reduced_axes(op)
    if isinstance(view.op, opf.SliceOp):
        axis, bounds = source[view.op.axis_of(x)], {name: view.op.option(name) for name in ("start", "stop", "step")}
        own = rewrite.op(opf.SliceOp, y, axis=axis, **bounds)
        domain[axis] = static_shape(own)[axis] or 0
    else:
        assert isinstance(view.op, opf.TransposeOp)
        moved = (source[axis] for axis in view.op.permutation() if axis in source)
        order = [next(moved) if axis in kept else axis for axis in range(rank(y))]
        own = rewrite.op(opf.TransposeOp, y, perm=order)
        domain, axes = [domain[axis] for axis in order], sorted(map(order.index, axes))
    assert isinstance(own, OpResult)
    known = {value: body.read(view_of_input(rewrite, own.op, value)) for value in op.body.pointwise_inputs()}
    yielded = body.include(op.body, known=known, at=_source_coordinates(body, own.op))
    (result,) = body.finish(kernel.ReduceOp, yielded, [own.type], tuple(domain), (), op.location, axes=axes).results
    return result if x is y else rewrite.reshape(result, rewrite.result_shape(), view.type)


def cost_of_ops(ops: Sequence[Operation]) -> int:
    return sum(1 if is_one_instruction(op) else _OTHER_COST for op in ops if op.name != "arith.constant")


def cost_of(op: kernel.DomainKernel) -> int:
    return cost_of_ops(list(op.body.block.ops)[:-1]) + len(op.body.pointwise_inputs())


@predicate
def gives_gathered_positions(view: OpResult, y: OpResult) -> bool:
    """Whether y is a short formula of positions, and kernels only load from this view of it."""
    are_loads = (isinstance(x, kernel.DomainKernel) and not _reads_at_the_point(x, view.op) for x in _readers(view.op))
    return is_position_formula(y) and all(are_loads)


@predicate
def is_cheap_to_regather(out: OpResult, y: OpResult) -> bool:
    """Whether computing y for each of a map's few loads of it, as in an interpolation, costs less than storing it."""
    stored, points = (math.prod(size or 0 for size in static_domain(kernel_of(each))) for each in (y, out))
    saved = 2 * LAUNCH_COST + 2 * BYTE_COST * element(y).bytes_for(stored)
    return 0 < count_gathers(out, y, y) * cost_of(kernel_of(y)) * points <= saved


@predicate
def is_returned_in_full(spread: OpResult) -> bool:
    """Whether only the function's results read the broadcast, perhaps reshaped, so that it would be copied."""
    reader = spread.get_user_of_unique_use()
    readers = _readers(reader) if isinstance(reader, opf.ReshapeOp) else [reader]
    return all(isinstance(each, func.ReturnOp) for each in readers)


@predicate
def is_cheap_to_spread(y: OpResult, spread: OpResult) -> bool:
    return len(y.op.results) == 1 and _hides_in(kernel_of(y), static_shape(spread))


@builder
def computed_spread(rewrite: Rewrite, spread: OpResult, x: SSAValue, y: OpResult) -> SSAValue:
    """Returns a map that computes y at each point of a broadcast of x, which is y with perhaps other unit axes."""
    op, body = kernel_of(y), RegionBuilder(rewrite)
    for each in (op, x.owner, spread.op):
        assert isinstance(each, Operation)
        rewrite.shapes.visit(each)
    views = {each: each for each in op.body.pointwise_inputs()}
    at = body.broadcast_coordinates(x, body.coordinates(rank(spread)))
    if isinstance(x.owner, opf.ReshapeOp):
        views, kept = {each: view_of_input(rewrite, x.owner, each) for each in views}, _kept_axes(x.owner) or {}
        at = [at[kept[axis]] if axis in kept else body.constant(0, I64) for axis in range(rank(y))]
    yielded = body.include(op.body, known={each: body.read(view) for each, view in views.items()}, at=at)
    return body.finish(kernel.MapOp, yielded, [spread.type], rewrite.shapes[spread], location=op.location).results[0]


def _hides_in(producer: kernel.DomainKernel, points: StaticShape) -> bool:
    """Whether the map's work at so many points costs less than its own kernel, or hides behind memory traffic."""
    stored, cost = math.prod(size or 0 for size in static_domain(producer)), cost_of(producer)
    saved = LAUNCH_COST + BYTE_COST * 2 * stored * sum(element(each).size for each in producer.results)
    return cost <= _HIDDEN_COST or cost * math.prod(size or math.inf for size in points) <= saved


def _reads_at_the_point(reader: Operation, producer: Operation) -> bool:
    if not isinstance(reader, kernel.DomainKernel):
        return False
    return not any(value.owner is producer and is_tensor(held) for value, held in reader.body.inputs())


def _loads_at_the_point(reader: Operation, producer: kernel.DomainKernel) -> list[kernel.LoadOp] | None:
    """Returns the reader's loads from the map, if all are at the point's last coordinates, as a table of indices is."""
    if not isinstance(reader, kernel.DomainKernel):
        return None
    held = (held for value, held in reader.body.inputs() if value.owner is producer and is_tensor(held))
    uses = [use.operation for each in held for use in each.uses]
    if not uses:
        return []
    shapes = trace_sizes(*reader.operands, *producer.operands)
    own, other = ([Size.of(size) for size in each.domain(shapes)] for each in (reader, producer))
    last = list(range(len(own) - len(other), len(own)))

    def axes(load: kernel.LoadOp) -> list[int | None]:
        return [x.owner.option("axis") if isinstance(x.owner, kernel.IndexOp) else None for x in load.coordinates]

    loads = [each for each in uses if isinstance(each, kernel.LoadOp) and axes(each) == last]
    return loads if loads == uses and own[len(own) - len(other) :] == other else None


@predicate
def is_cheap_to_repeat(out: OpResult, y: OpResult) -> bool:
    """Whether the map's launch costs more than repeating its work at each point of all the kernels that read it."""
    producer, readers = kernel_of(y), _readers(y.op)
    if any(_loads_at_the_point(reader, producer) is None for reader in readers):
        return False
    if stretches(static_shape(y), static_domain(producer)):  # only its type says that a `?` is 1, so that may broadcast
        return False
    if len(readers) == 1 and isinstance(out.op, kernel.MapOp):
        return _hides_in(producer, static_domain(out.op))
    points = math.prod(size or math.inf for size in static_domain(kernel_of(out)))
    if len(readers) == 1 and _ROW_COST * cost_of(producer) * points <= LAUNCH_COST:
        return True
    return cost_of(producer) <= _SHARED_COST and sum(map(is_tensor, producer.operands)) <= 1


@builder
def repeated_in(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a reader that computes the map's values itself, in place of reading them."""
    reader, producer, body = kernel_of(out), kernel_of(y), RegionBuilder(rewrite)
    rewrite.shapes.visit(producer)
    domain = reader.domain(rewrite.shapes)
    at = body.broadcast_coordinates(y, body.coordinates(len(domain)))
    known = dict[SSAValue, SSAValue](zip(producer.results, body.include(producer.body, at=at), strict=True))
    tensors: dict[SSAValue, SSAValue] = {held: value for value, held in reader.body.inputs()}
    loaded = {load.result: known[tensors[load.tensor]] for load in _loads_at_the_point(reader, producer) or ()}
    yielded = body.include(reader.body, known=known | loaded)
    return body.finish(type(reader), yielded, reader.result_types, domain, **reader.options()).results


@predicate
def is_cheap_row_of_epilogue(out: OpResult, y: OpResult) -> bool:
    """Whether a map takes a few steps on one row of a product, such as a norm's weight, for epilogues alone."""
    gemm, producer = out.op, kernel_of(y)
    assert isinstance(gemm, kernel.GemmOp)
    read = [held for value, held in gemm.epilogue.inputs() if value is y and not is_tensor(held)]
    if gemm.has_factor_regions or len(read) != sum(operand.owner is producer for operand in gemm.operands):
        return False
    inputs, columns = producer.body.pointwise_inputs(), max(static_shape(each)[-1] or 0 for each in gemm.factors[1:])
    is_plain = len(inputs) == len(producer.operands) == 1 and not _indexed_axes(producer)
    is_row = rank(y) < rank(out) and 0 < math.prod(size or 0 for size in static_shape(y)) <= columns
    are_epilogues = all(isinstance(reader, kernel.GemmOp) for reader in _readers(producer))
    return is_plain and is_row and are_epilogues and cost_of(producer) <= _SHARED_COST


@builder
def repeated_in_epilogue(rewrite: Rewrite, out: OpResult, y: OpResult) -> Sequence[SSAValue]:
    """Returns the results of a kernel.gemm whose epilogue computes the map's values, in place of reading them."""
    gemm, producer, body = out.op, kernel_of(y), RegionBuilder(rewrite)
    assert isinstance(gemm, kernel.GemmOp)
    products = [body.argument(each.type, each.name_hint) for each in gemm.epilogue.given]
    known = dict[SSAValue, SSAValue](zip(producer.results, body.include(producer.body), strict=True))
    yielded = body.include(gemm.epilogue, products, known)
    types, operands = gemm.result_types, gemm.main_operands
    return body.finish(kernel.GemmOp, yielded, types, None, operands, gemm.location, **gemm.properties).results
