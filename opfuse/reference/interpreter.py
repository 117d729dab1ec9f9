"""Interprets a function of the `opf` or `kernel` dialect in NumPy."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any

import numpy as np
from xdsl.dialects import arith, func, tensor
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import SymbolTable

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.rounding import rounded_values
from opfuse.dialects.locations import error_at, location
from opfuse.dialects.plugin import PluginOp
from opfuse.dialects.sizes import SIZE_ARITHMETIC
from opfuse.dialects.values import constant_array, element, is_index, is_tensor, static_shape
from opfuse.reference import attention, grouped, layers, quantised
from opfuse.reference.numerics import convert, fold, load, round_to, scatter, scatter_reduce, widen
from opfuse.reference.plugins import call_reference
from opfuse.reference.windows import reduce_window
from opfuse.support.elements import Array
from opfuse.support.errors import OpfuseError


@dataclass(frozen=True)
class _Frame:
    exact: bool
    rounded: Collection[SSAValue] = ()  # the values that feed a discontinuous op, such as a compare
    domain: tuple[int, ...] | None = None  # the iteration space, inside a region
    points: Sequence[Array] = ()  # the coordinates at which the region runs, if not at all of the domain
    axes: Sequence[int] = ()
    reverse: bool = False


def interpret(function: func.FuncOp, arguments: Sequence[Any], *, exact: bool = False) -> list[Array]:
    """Returns the function's results, with floats as float64. The caller must have checked the sizes.

    Each op's results are rounded to their type, and inside a region to the type that a device computes in. With
    `exact`, which gives the reference, only `opf.cast` and the values that feed a discontinuous op are rounded.
    """
    inputs = [widen(value, element(argument)) for argument, value in zip(function.args, arguments, strict=True)]
    with np.errstate(all="ignore"):
        return _run(function.body.block, inputs, _Frame(exact, rounded_values(function.body.block)))


def evaluate_alone(op: Operation, operands: Sequence[Any]) -> Array:
    """Returns the exact result of one op on the given operands."""
    inputs = [widen(array, element(operand)) for operand, array in zip(op.operands, operands, strict=True)]
    with np.errstate(all="ignore"):
        return widen(evaluate(op, _Frame(exact=True), *inputs), element(op.results[0]))


def _at_precision(array: Array, value: SSAValue, frame: _Frame) -> Array:
    """Returns the value's contents at the precision that it has in this frame."""
    of = element(value)
    if value in frame.rounded:
        return round_to(array, of)
    if frame.exact or isinstance(value.owner, opf.ViewOp):
        return widen(array, of)
    return round_to(array, of if frame.domain is None else of.compute)


def _run(block: Block, arguments: Sequence[Array], frame: _Frame) -> list[Array]:
    values: dict[SSAValue, Array] = dict(zip(block.args, arguments, strict=True))
    *body, terminator = block.ops
    uses_left = Counter(operand for op in block.ops for operand in op.operands)
    for op in body:
        results = evaluate(op, frame, *(values[operand] for operand in op.operands))
        for result, array in zip(op.results, results if isinstance(results, tuple) else [results], strict=False):
            values[result] = _at_precision(array, result, frame)
        for operand in op.operands:  # free dead values, since a deep model's would not all fit in memory
            uses_left[operand] -= 1
            if not uses_left[operand]:
                del values[operand]
    return [values[operand] for operand in terminator.operands]


@singledispatch
def evaluate(op: Operation, frame: _Frame, *operands: Array) -> Any:
    """Returns the op's result, or a tuple of its results."""
    if type(op) in SIZE_ARITHMETIC:
        left, right = map(int, operands)
        if isinstance(op, arith.FloorDivSIOp) and right == 0:
            raise error_at(op, "divides a size by zero")
        return SIZE_ARITHMETIC[type(op)](left, right)
    raise error_at(op, "does not run on the CPU target, which takes the opf and kernel levels")


@evaluate.register
def _constant(op: arith.ConstantOp, frame: _Frame) -> Any:
    return constant_array(op.result)


@evaluate.register
def _dim(op: tensor.DimOp, frame: _Frame, x: Array, axis: Array) -> int:
    return int(x.shape[int(axis)])


@evaluate.register
def _call(op: func.CallOp, frame: _Frame, *arguments: Array) -> tuple[Array, ...]:
    callee = SymbolTable.lookup_symbol(op, op.callee)
    assert isinstance(callee, func.FuncOp)
    return tuple(_run(callee.body.block, arguments, replace(frame, rounded=rounded_values(callee.body.block))))


@evaluate.register
def _elementwise(op: opf.TableOp, frame: _Frame, *operands: Array) -> Array:
    try:
        return np.asarray(op.ROW.numpy(*operands, **op.options()))
    except OpfuseError as error:  # from a plug-in's function
        error.location = location(op)
        raise


@evaluate.register
def _cast(op: opf.CastOp, frame: _Frame, x: Array) -> Array:
    return round_to(convert(x, element(op.result)), element(op.result))


@evaluate.register
def _unpack(op: opf.UnpackOp, frame: _Frame, x: Array) -> Array:
    return quantised.unpack(x, op.axis_of(op.x), op.option("bits"), op.option("signed"))


@evaluate.register
def _dequantize(op: opf.DequantizeOp, frame: _Frame, q: Array, scale: Array, zero: Array | None = None) -> Array:
    return quantised.dequantize(q, scale, zero, op.block_sizes())


def _declared_shape(result: SSAValue, sizes: Sequence[Array]) -> list[int]:
    given = iter(map(int, sizes))
    return [next(given, -1) if size is None else size for size in static_shape(result)]


@evaluate.register
def _reshape(op: opf.ReshapeOp, frame: _Frame, x: Array, *sizes: Array) -> Array:
    return x.reshape(_declared_shape(op.result, sizes))


@evaluate.register
def _broadcast(op: opf.BroadcastOp, frame: _Frame, x: Array, *sizes: Array) -> Array:
    return np.broadcast_to(x, op.target_shape(x.shape, [int(size) for size in sizes]))


@evaluate.register
def _transpose(op: opf.TransposeOp, frame: _Frame, x: Array) -> Array:
    return x.transpose(op.permutation())


@evaluate.register
def _slice(op: opf.SliceOp, frame: _Frame, x: Array, *bounds: Array) -> Array:
    return x[(slice(None),) * op.axis_of(op.x) + (op.as_slice([int(bound) for bound in bounds]),)]


@evaluate.register
def _concat(op: opf.ConcatOp, frame: _Frame, *parts: Array) -> Array:
    return np.concatenate(parts, op.option("axis"))


def _coordinates(shape: Sequence[int]) -> list[Array]:
    return list(np.indices(shape, sparse=True))


@evaluate.register
def _iota(op: opf.IotaOp, frame: _Frame, *sizes: Array) -> Array:
    shape = _declared_shape(op.result, sizes)
    return np.broadcast_to(_coordinates(shape)[op.option("axis")], shape)


@evaluate.register
def _take(op: opf.TakeOp, frame: _Frame, x: Array, indices: Array) -> Array:
    axis = op.axis_of(op.x)
    at = _coordinates([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    at[axis : axis + indices.ndim] = [indices.reshape(indices.shape + (1,) * (x.ndim - axis - 1))]
    return load(x, at)


@evaluate.register
def _take_along(op: opf.TakeAlongOp, frame: _Frame, x: Array, indices: Array) -> Array:
    at = _coordinates(x.shape)
    at[op.option("axis")] = indices
    return load(x, at)


@evaluate.register
def _put(op: opf.PutOp, frame: _Frame, x: Array, indices: Array, updates: Array) -> Array:
    at = _coordinates(updates.shape)
    at[op.option("axis")] = indices[at[op.option("axis")]]
    return scatter(x, updates, at)


@evaluate.register
def _scatter_reduce(op: opf.ScatterReduction, frame: _Frame, x: Array, indices: Array, updates: Array) -> Array:
    at = _coordinates(updates.shape)
    at[op.option("axis")] = indices
    return scatter_reduce(x, updates, at, op.option("kind"))


@evaluate.register
def _reduce(op: opf.ReduceOp, frame: _Frame, x: Array) -> Array:
    folded = fold(op.option("kind"), x, op.reduced_axes())
    return folded if op.option("keepdims") else folded.squeeze(tuple(op.reduced_axes()))


@evaluate.register
def _reduce_window(op: opf.ReduceWindowOp, frame: _Frame, x: Array, weights: Array | None = None) -> Array:
    return reduce_window(x, weights, op.option("kind"), op.windows(), element(op.result))


@evaluate.register
def _matmul(op: opf.MatmulOp, frame: _Frame, a: Array, b: Array) -> Array:
    return widen(a, element(op.result)) @ widen(b, element(op.result))


@evaluate.register
def _softmax(op: opf.SoftmaxOp, frame: _Frame, x: Array) -> Array:
    return layers.softmax(x, op.option("axis"))


@evaluate.register
def _norm(op: opf.NormOp, frame: _Frame, x: Array, weight: Array, bias: Array | None = None) -> Array:
    def mean(terms: Array) -> Array:
        total: Array = terms.sum(-1, keepdims=True)  # it overflows where a kernel's, or eager torch's, would
        return np.asarray((total if frame.exact else round_to(total, element(op.result).compute)) / terms.shape[-1])

    if bias is not None:
        x = x - mean(x)
    normed: Array = x / np.sqrt(mean(x * x) + op.option("eps")) * weight
    return normed if bias is None else normed + bias


@evaluate.register
def _rope(op: opf.RopeOp, frame: _Frame, x: Array, positions: Array, frequencies: Array | None = None) -> Array:
    if frequencies is None:
        frequencies = layers.theta_frequencies(op.option("theta"), x.shape[-1])
    return layers.rope(x, positions, frequencies, op.option("interleaved"))


@evaluate.register
def _running_extreme(op: opf.RunningExtreme, frame: _Frame, x: Array) -> tuple[Array, Array]:
    return layers.running_extreme(x, op.KIND, op.axis_of(op.x), op.option("reverse"))


@evaluate.register
def _scan(op: opf.Scan, frame: _Frame, x: Array) -> Array:
    kind = "prod" if isinstance(op, opf.CumprodOp) else "sum"
    x = convert(x, element(op.result))
    return layers.scan(x, kind, op.option("axis"), op.option("exclusive"), op.option("reverse"))


@evaluate.register
def _sort(op: opf.Ranking, frame: _Frame, x: Array) -> tuple[Array, Array]:
    descending = op.option("descending", isinstance(op, opf.TopkOp))
    return layers.sort(x, op.sorted_axis(), descending, op.option("k"))


@evaluate.register
def _sample(op: opf.Sampling, frame: _Frame, *operands: Array) -> Array:
    return np.array([layers.sample(*row) for row in zip(*operands, strict=True)])


@evaluate.register
def _attention(op: opf.Attention | kernel.AttentionOp, frame: _Frame, *operands: Array) -> Any:
    def run(region: kernel.FusedRegion, points: Sequence[Array], *scores: Array) -> Array:
        read = list(operands)
        for value, argument in region.inputs():
            if is_tensor(value) and not is_tensor(argument):
                read[region.position_of(argument)] = attention.at_points(operands[region.position_of(argument)], points)
        return _run_region(region, scores, read, replace(frame, domain=(), points=points))[0]

    fused = op.fused_regions() if isinstance(op, kernel.AttentionOp) else []
    regions = {region.definition.name: partial(run, region) for region in fused}
    q, k, v, *others = operands
    return attention.attention(q, k, v, dict(zip(op.extras(), others, strict=False)), op.options(), regions)


@evaluate.register
def _block_mask(op: kernel.BlockMaskOp, frame: _Frame, *operands: Array) -> Array:
    domain = tuple(map(int, operands[:4]))
    (seen,) = _run_region(op.mask, [], operands, replace(frame, domain=domain))
    return attention.block_mask(np.broadcast_to(seen, domain), op.options())


def _run_region(
    region: kernel.FusedRegion, given: Sequence[Array], operands: Sequence[Array], frame: _Frame
) -> list[Array]:
    """Runs a region at all its points at once. `operands` are those of its op."""
    inputs = [_at_precision(array, argument, frame) for array, argument in zip(given, region.given, strict=True)]
    return _run(region.block, [*inputs, *(operands[position] for position in region.positions)], frame)


@evaluate.register
def _plug_in(op: kernel.KernelOp, frame: _Frame, *operands: Array) -> tuple[Array, ...]:
    def run(region: kernel.FusedRegion, *given: Array) -> list[Array]:
        return _run_region(region, given, operands, replace(frame, domain=np.broadcast_shapes(*map(np.shape, given))))

    return tuple(op.reference(run, *operands))


@evaluate.register
def _plugin_op(op: PluginOp, frame: _Frame, *operands: Array) -> tuple[Array, ...]:
    return tuple(call_reference(op, op.DEFINITION, operands, op.options()))


@evaluate.register
def _plugin_kernel(op: kernel.PluginKernelOp, frame: _Frame, *operands: Array) -> tuple[Array, ...]:
    computed = call_reference(op, op.definition, operands[: op.main_operand_count()], op.plugin_attributes())
    return tuple(_run_region(op.epilogue, computed, operands, replace(frame, domain=())))


@evaluate.register
def _grouped_matmul(op: opf.GroupedMatmulOp, frame: _Frame, a: Array, b: Array, offsets: Array) -> Array:
    return grouped.grouped_matmul(widen(a, element(op.result)), widen(b, element(op.result)), offsets)


@evaluate.register
def _counting_sort(op: kernel.CountingSortOp, frame: _Frame, ids: Array) -> tuple[Array, ...]:
    return grouped.counting_sort(ids, op.option("groups"))


@evaluate.register
def _route(op: kernel.RouteOp, frame: _Frame, *operands: Array) -> tuple[Array, ...]:
    return tuple(_run(op.block, operands, frame))


@evaluate.register
def _gemm(op: kernel.GemmOp, frame: _Frame, *operands: Array) -> tuple[Array, ...]:
    def factor(array: Array, region: kernel.FusedRegion | None) -> Array:
        if region is not None:
            (computed,) = _run_region(region, [], operands, replace(frame, domain=array.shape))
            array = np.broadcast_to(computed, array.shape)
        return widen(array, op.accumulator)

    a, *right = map(factor, operands, op.factor_regions())
    if op.grouping:
        offsets, *rows = operands[len(op.factors) :][: len(op.grouping)]
        a = grouped.gathered(a, rows[0], op.option("repeats")) if rows else a
        products = [grouped.grouped_matmul(a, b, offsets) for b in right]
        operands = grouped.by_row(operands, op.epilogue.positions, offsets, len(a), len(right[0]))
    else:
        products = [np.asarray(a @ b) for b in right]
    for number, head in enumerate(op.option("heads", [])):
        if head:
            *rows, columns = products[number].shape
            products[number] = products[number].reshape(*rows, columns // head, head)
    results = _run_region(op.epilogue, products, operands, replace(frame, domain=products[0].shape))
    for part in op.parts():
        for number in part.results:
            if op.epilogue.scatter_target(number) is None:
                results[number] = np.broadcast_to(results[number], products[part.products[0].index].shape)
    return tuple(results)


@evaluate.register
def _stencil(op: kernel.StencilOp, frame: _Frame, x: Array, *others: Array) -> tuple[Array, ...]:
    weights, of = None if op.weighted is None else others[0], element(op.epilogue.given[0])
    if op.has_prologue:
        x = np.broadcast_to(_run_region(op.prologue, [x], [x, *others], replace(frame, domain=x.shape))[0], x.shape)
    reduced = reduce_window(x, weights, op.option("kind"), op.windows(), of)
    results = _run_region(op.epilogue, [reduced], [x, *others], replace(frame, domain=reduced.shape))
    return tuple(np.broadcast_to(result, reduced.shape) for result in results)


@evaluate.register
def _domain_kernel(op: kernel.DomainKernel, frame: _Frame, *operands: Array) -> tuple[Array, ...]:
    inputs, sizes = operands[: len(op.body.arguments)], operands[len(op.body.arguments) :]
    pointwise = [
        array.shape
        for array, argument in zip(inputs, op.body.arguments, strict=True)
        if not is_tensor(argument) and not is_index(argument)
    ]
    domain = tuple(map(int, sizes)) or np.broadcast_shapes(*pointwise)
    axes = normalize_axes([op.option("axis")] if isinstance(op, kernel.ScanOp) else op.option("axes", []), len(domain))
    rows = tuple(1 if axis in axes else size for axis, size in enumerate(domain))

    def broadcast_result(index: int, result: Array) -> Array:
        if op.body.scatter_target(index) is not None:
            return result
        return np.broadcast_to(result, rows if isinstance(op, kernel.Reduction) and op.is_per_row(index) else domain)

    inside = replace(frame, domain=domain, axes=axes, reverse=bool(op.option("reverse")))
    return tuple(broadcast_result(*pair) for pair in enumerate(_run_region(op.body, [], operands, inside)))


@evaluate.register
def _index(op: kernel.IndexOp, frame: _Frame) -> Array:
    return (frame.points or _coordinates(frame.domain or ()))[int(op.option("axis"))]


@evaluate.register
def _convert(op: kernel.ConvertOp, frame: _Frame, x: Array) -> Array:
    return x


@evaluate.register
def _load(op: kernel.LoadOp, frame: _Frame, source: Array, *coordinates: Array) -> Array:
    return load(source, coordinates)


@evaluate.register
def _field(op: kernel.FieldOp, frame: _Frame, word: Array, position: Array) -> Array:
    return quantised.field(word, position, op.option("bits"), op.option("signed"))


@evaluate.register
def _fold(op: kernel.FoldOp, frame: _Frame, x: Array) -> Array:
    if isinstance(op.parent_op(), kernel.GemmOp):  # x has its product's shape, which others in the kernel may not share
        return fold("sum", x, [x.ndim - 1])
    return fold(op.option("kind"), np.broadcast_to(x, frame.domain or ()), frame.axes)


@evaluate.register
def _running(op: kernel.RunningOp, frame: _Frame, x: Array) -> Array:
    terms = np.broadcast_to(x, frame.domain or ())
    if op.gives_index:
        return layers.running_extreme(terms, op.value_kind, frame.axes[0], frame.reverse)[1]
    return layers.scan(terms, op.value_kind, frame.axes[0], op.option("exclusive"), frame.reverse)


@evaluate.register
def _sorted(op: kernel.SortedOp, frame: _Frame, x: Array) -> Array:
    rows = np.broadcast_to(x, frame.domain or ())
    return layers.sort(rows, frame.axes[0], op.option("descending"), None)[op.gives_index]


@evaluate.register
def _scatter(op: kernel.ScatterOp, frame: _Frame, target: Array, values: Array, *coordinates: Array) -> Array:
    if op.axes is not None:
        own = _coordinates(values.shape)
        at = [coordinates[0] if axis == kernel.SLOT_AXIS else own[axis] for axis in op.option("axes")]
        return scatter(target, values, at)
    return scatter(target, np.broadcast_to(values, frame.domain or ()), coordinates)


@evaluate.register
def _partner(op: kernel.PartnerOp, frame: _Frame, x: Array) -> Array:
    features, distance = np.arange(x.shape[-1]), op.option("distance")
    paired = features[: len(features) - len(features) % (2 * distance)]
    paired[:] = paired.reshape(-1, 2, distance)[:, ::-1].flatten()
    return x[..., features]


@evaluate.register
def _rotate(op: kernel.RotateOp, frame: _Frame, x: Array, y: Array, position: Array, frequency: Array) -> Array:
    return np.asarray(x * np.cos(position * frequency) + y * np.sin(position * frequency))
