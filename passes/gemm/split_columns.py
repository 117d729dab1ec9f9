"""Moves slices of a product's columns onto its weight, so that a fused QKV weight fuses as separate ones do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from xdsl.dialects import tensor
from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.backends.base.views import ALIGNMENT
from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.gemm.group_gemm import MAX_GROUP
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

_FUSING = (opf.ElementwiseOp, opf.NormOp, opf.RopeOp, opf.PutOp)
_SMALL_WEIGHT = 1 << 16  # elements, whose copy costs no more than a launch
_HORIZON = 32  # the ops that a search for a slice's readers visits


@dataclass(frozen=True)
class _Cut:
    """A slice of a product's result, through a reshape and then a transpose if there are any."""

    op: opf.SliceOp
    shaped: SSAValue  # the result, or its reshape
    axis: int  # of `shaped`
    columns: range


def _readers(value: SSAValue) -> list[Operation]:
    return [use.operation for use in value.uses if not isinstance(use.operation, tensor.DimOp)]


def _cut(op: Operation, shaped: SSAValue, width: int) -> _Cut | None:
    if not isinstance(op, opf.SliceOp) or op.bounds:
        return None
    axis = op.axis_of(op.x)
    axis = op.x.owner.permutation()[axis] if isinstance(op.x.owner, opf.TransposeOp) else axis
    size, *inner = (each or 0 for each in static_shape(shaped)[axis:])
    chosen, run = range(size)[op.as_slice([])], math.prod(inner)
    if size * run != width or not chosen or chosen.step < 0 or (run > 1 and chosen.step > 1):
        return None
    return _Cut(op, shaped, axis, range(chosen.start * run, (chosen[-1] + 1) * run, chosen.step))


def _cuts(y: SSAValue) -> list[_Cut]:
    """Returns the slices that read the product, or none if anything else does."""
    found: list[_Cut | None] = []
    for first in _readers(y):
        shaped = first.result if isinstance(first, opf.ReshapeOp) else y
        for second in _readers(shaped) if shaped is not y else [first]:
            last = _readers(second.result) if isinstance(second, opf.TransposeOp) else [second]
            found += [_cut(each, shaped, static_shape(y)[-1] or 0) for each in last]
    return [] if None in found else [each for each in found if each is not None]


def _reached(value: SSAValue, through: type[Operation] | tuple[type[Operation], ...]) -> Iterator[Operation]:
    """Yields the nearest ops that read the value, directly or through ops of those classes."""
    found = _readers(value)
    for op in found:
        yield op
        if isinstance(op, through) and len(found) < _HORIZON:
            found += [each for each in _readers(op.results[0]) if each not in found]


@predicate
def is_only_sliced(y: OpResult) -> bool:
    """Whether a product with a matrix is read only through a few slices of its columns, which do not overlap."""
    op = y.op
    assert isinstance(op, kernel.GemmOp)
    if not op.is_open() or op.heads is not None or op.product_count + len(op.results) > 2:
        return False
    if rank(op.b) != 2 and op.grouped is None:
        return False
    cuts = _cuts(y) if static_shape(op.b)[-1] else []
    are_apart = all(set(a.columns).isdisjoint(b.columns) for a, b in combinations(cuts, 2))
    return 0 < len(cuts) <= MAX_GROUP and are_apart


@predicate
def gains_from_slicing(y: OpResult) -> bool:
    """Whether columns go unread, or an op could join a slice's product. One epilogue can combine only two products."""
    cuts = _cuts(y)
    later = [set(_reached(each.op.result, (opf.ViewOp, opf.ElementwiseOp))) for each in cuts]
    for three in combinations(later, 3):
        if any(isinstance(op, opf.ElementwiseOp) for op in set.intersection(*three)):
            return False
    fuses = any(isinstance(op, _FUSING) for each in cuts for op in _reached(each.op.result, opf.ViewOp))
    return fuses or sum(len(each.columns) for each in cuts) < (static_shape(y)[-1] or 0)


@predicate
def slices_stay_aligned(y: OpResult) -> bool:
    """Whether the weight's slices need no copy that the whole would not. A transposed one is cut between rows."""
    assert isinstance(y.op, kernel.GemmOp)
    weight, vector = y.op.b, 8 * ALIGNMENT // element(y.op.b).bits
    *_, depth, width = static_shape(weight)
    is_cheap = depth is not None and depth * (width or 0) <= _SMALL_WEIGHT
    if isinstance(weight.owner, opf.TransposeOp) or is_cheap or (width or 0) % vector:
        return True
    if y.op.grouped is not None and sorted((each.columns.start, each.columns.step) for each in _cuts(y)) == [
        (0, 2),
        (1, 2),
    ]:
        return True  # a grouped product reads alternate columns where they are
    return all(each.columns.step == 1 and each.columns.start % vector == 0 for each in _cuts(y))


@builder
def product_for_each_slice(rewrite: Rewrite, y: OpResult) -> SSAValue:
    """Gives each slice a copy of the kernel that computes only its columns, and returns what replaces the root."""
    op, cuts = y.op, _cuts(y)
    assert isinstance(op, kernel.GemmOp)
    (own,) = (each for each in cuts if each.op is rewrite.root)
    for cut in cuts:
        if cut is not own:
            there = Rewrite(cut.op)
            there.replace(cut.op, [_product_of(there, op, cut)])
    return _product_of(rewrite, op, own)


def _product_of(rewrite: Rewrite, op: kernel.GemmOp, cut: _Cut) -> SSAValue:
    def columns_of(x: SSAValue) -> SSAValue:
        if static_shape(x)[-1:] in ((), (1,)):
            return x
        start, stop, step = cut.columns.start, cut.columns.stop, cut.columns.step
        return rewrite.op(opf.SliceOp, x, axis=rank(x) - 1, start=start, stop=stop, step=step)

    body, (y,) = RegionBuilder(rewrite), op.results
    product = body.argument(op.accumulator.type, "product")
    known = {value: body.read(columns_of(value)) for value in op.epilogue.pointwise_inputs()}
    types = [tensor_type((*static_shape(y)[:-1], len(cut.columns)), element(y))]
    yielded = body.include(op.epilogue, [product], known)
    operands = [op.a, columns_of(op.b), *op.grouping]
    result: SSAValue
    (result,) = body.finish(kernel.GemmOp, yielded, types, None, operands, op.location, **op.grouping_options()).results
    if isinstance(reshape := cut.shaped.owner, opf.ReshapeOp):
        shape = list(static_shape(cut.shaped))
        shape[cut.axis] = static_shape(cut.op.result)[cut.op.axis_of(cut.op.x)]
        result = rewrite.op(opf.ReshapeOp, result, *reshape.sizes, type=tensor_type(shape, element(y)))
    if isinstance(transpose := cut.op.x.owner, opf.TransposeOp):
        return rewrite.op(opf.TransposeOp, result, perm=transpose.permutation(), type=cut.op.result.type)
    for reader in _readers(cut.op.result):
        if isinstance(reader, opf.ReshapeOp) and isinstance(result.owner, opf.ReshapeOp):
            reader.operands[0] = result.owner.x  # a chain of reshapes would hide the product from the rules
    return result
