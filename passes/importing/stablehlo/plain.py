"""StableHLO's elementwise ops, views and products."""

import math
from collections.abc import Sequence
from functools import partial

from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import SSAValue

from opfuse.dialects.values import element, rank, tensor_type
from opfuse.passes.importing.builder import Unsupported, for_element
from opfuse.passes.importing.stablehlo.table import Source, shape, translates
from opfuse.support.elements import F32, I8, I32, UI8, Kind

ELEMENTWISE = {
    **{name: name for name in ("abs", "add", "and", "log", "not", "or", "rsqrt", "select", "sqrt", "tanh", "xor")},
    **{name: name for name in ("atan2", "ceil", "floor", "shift_left", "shift_right_logical", "tan")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "remainder": "rem",
    "power": "pow",
    "negate": "neg",
    "maximum": "max",
    "minimum": "min",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "round_nearest_even": "round",
    "shift_right_arithmetic": "shift_right",
    "logistic": "sigmoid",
    "sine": "sin",
    "cosine": "cos",
    "chlo.erf": "erf",
    "chlo.erfc": "erfc",
}


def _elementwise(name: str, source: Source, *operands: SSAValue) -> SSAValue:
    if source.element.is_fp8 and name != "select":
        return source.ops.tensor(source.ops(name, *(_widened(source, x) for x in operands)), source.element)
    if name == "shift_right" and source.element is UI8:  # the arithmetic shift copies the top bit, whatever the type
        return source.ops.tensor(source.ops(name, *(source.ops.tensor(x, I8) for x in operands)), UI8)
    return source.ops(for_element(name, source.element), *operands)


def _widened(source: Source, x: SSAValue) -> SSAValue:
    return source.ops.tensor(x, F32) if element(x).is_fp8 else x


for _name, _own in ELEMENTWISE.items():
    translates(_name)(partial(_elementwise, _own))
translates("chlo.square")(lambda source, x: source.ops("mul", x, x))
translates("clamp")(lambda source, low, x, high: source.ops("min", source.ops("max", x, low), high))
translates("is_finite")(lambda source, x: source.ops.compare(source.ops("abs", x), "lt", math.inf))
translates("convert")(lambda source, x: source.ops.tensor(x, source.element))
translates("optimization_barrier", "sdy.sharding_constraint")(lambda source, *operands: operands)
translates("reshape")(lambda source, x: source.reshaped(x, source.shape))
translates("transpose")(lambda source, x: source.ops.transposed(x, source("permutation")))
translates("reverse")(lambda source, x: source.ops.reversed(x, source("dimensions")))
translates("concatenate")(lambda source, *parts: source.ops("concat", *parts, axis=source("dimension")))
translates("iota")(lambda source: source.ops.iota(source.shape, source("iota_dimension"), source.element))


@translates("bitcast_convert")
def _bitcast(source: Source, x: SSAValue) -> SSAValue:
    if element(x).kind is not Kind.INTEGER or source.element not in (I8, UI8):
        raise Unsupported("it does not read integers as their bytes")
    if element(x).bits == 8:
        return source.ops.tensor(x, source.element)
    return source.ops("unpack", source.reshaped(x, [*shape(x), 1]), bits=8, axis=-1, signed=source.element.signed)


@translates("sign")
def _sign(source: Source, x: SSAValue) -> SSAValue:
    ops = source.ops
    return ops("select", ops.compare(x, "gt", 0), 1, ops("select", ops.compare(x, "lt", 0), -1, x))


@translates("round_nearest_afz")
def _round_half_away(source: Source, x: SSAValue) -> SSAValue:
    ops, whole = source.ops, source.ops("trunc", x)
    goes_away = ops.compare(ops("abs", ops("sub", x, whole)), "ge", 0.5)
    return ops("select", goes_away, ops("add", whole, _sign(source, x)), whole)


@translates("compare")
def _compare(source: Source, a: SSAValue, b: SSAValue) -> SSAValue:
    if source("compare_type") == "TOTALORDER":
        raise Unsupported("it orders NaN and signed zeros, outside a sort")
    return source.ops.compare(_widened(source, a), source("comparison_direction").lower(), _widened(source, b))


@translates("constant")
def _constant(source: Source) -> SSAValue:
    if not isinstance(value := source.op.get_attr_or_prop("value"), DenseIntOrFPElementsAttr):
        raise Unsupported("its value is not a dense<...>")
    return source.ops.insert(arith.ConstantOp(value)).result


@translates("broadcast_in_dim")
def _broadcast(source: Source, x: SSAValue) -> SSAValue:
    sizes = dict(zip(axes := source("broadcast_dimensions"), shape(x), strict=True))
    x = source.ops.transposed(x, sorted(range(rank(x)), key=axes.__getitem__))
    aligned = [sizes.get(axis, 1) for axis in range(len(source.shape))]
    if aligned == source.shape:
        return source.reshaped(x, aligned)
    return source.ops.broadcast(source.reshaped(x, aligned[min(axes, default=len(aligned)) :]), source.shape)


def sliced(source: Source, x: SSAValue, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> SSAValue:
    for axis, (size, start, stop, step) in enumerate(zip(shape(x), starts, stops, steps, strict=True)):
        if (start, stop, step) != (0, size, 1):
            x = source.ops("slice", x, axis=axis, start=start or None, stop=stop, step=step != 1 and step)
    return x


translates("slice")(lambda source, x: sliced(source, x, *map(source, ("start_indices", "limit_indices", "strides"))))


def padded(source: Source, x: SSAValue, fill: SSAValue, lows: Sequence[int], highs: Sequence[int]) -> SSAValue:
    for axis, (low, high) in enumerate(zip(lows, highs, strict=True)):
        before, after = (
            [source.ops.broadcast(fill, [*shape(x)[:axis], amount, *shape(x)[axis + 1 :]])] if amount > 0 else []
            for amount in (low, high)
        )
        x = source.ops("concat", *before, x, *after, axis=axis) if before or after else x
    stops = [size + min(high, 0) for size, high in zip(shape(x), highs, strict=True)]
    return sliced(source, x, [max(-low, 0) for low in lows], stops, [1] * rank(x))


@translates("pad")
def _pad(source: Source, x: SSAValue, fill: SSAValue) -> SSAValue:
    if any(source("interior_padding")):
        raise Unsupported("it pads between elements")
    return padded(source, x, fill, source("edge_padding_low"), source("edge_padding_high"))


@translates("dot_general")
def _dot(source: Source, a: SSAValue, b: SSAValue) -> SSAValue:
    numbers, factors = source("dot_dimension_numbers"), []
    of = element(a) if element(a) is element(b) and element(a).kind is source.element.kind else source.element
    of = I32 if of.kind is Kind.BOOL else of  # it counts the pairs that are both true
    narrow, wide = sorted(map(element, (a, b)), key=lambda each: each.bits)
    if narrow.bits == 8 and wide.kind is source.element.kind is Kind.FLOAT and narrow.is_fp8 >= wide.is_fp8:
        of = wide  # it holds every code
    for side, x in (("lhs", a), ("rhs", b)):
        batch, summed = (numbers.get(f"{side}_{kind}_dimensions", []) for kind in ("batching", "contracting"))
        free = [axis for axis in range(rank(x)) if axis not in batch + summed]
        rows = [free] if batch or not free else [[axis] for axis in free]  # matmul broadcasts over these itself
        groups = [*([axis] for axis in batch), *([*rows, summed] if side == "lhs" else [summed, free])]
        sizes = [math.prod(shape(x)[axis] for axis in group) for group in groups]
        x = source.ops.transposed(
            x if of.is_fp8 and element(x).is_fp8 else source.ops.tensor(x, of),
            [axis for group in groups for axis in group],
        )
        factors.append(source.reshaped(x, sizes))
    wider = source.element if source.element.bits > of.bits else F32 if of.is_fp8 else of
    product = source.ops("matmul", *factors, type=tensor_type([*shape(factors[0])[:-1], shape(factors[1])[-1]], wider))
    return source.reshaped(source.ops.tensor(product, source.element), source.shape)


@translates("chlo.top_k")
def _top_k(source: Source, x: SSAValue) -> tuple[SSAValue, SSAValue]:
    return source.ops("topk", x, k=source("k"))
