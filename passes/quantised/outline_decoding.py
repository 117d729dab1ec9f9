"""The outline-decoding pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.canonicalize.canonicalize import is_argument_or_constant
from opfuse.passes.common.absorb import MAX_INPUTS, MAX_REGION_OPS
from opfuse.passes.common.base import RulePass
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.passes.gemm.fuse_gemm import finish_product
from opfuse.passes.gemm.grouped import has_group
from opfuse.passes.general.cleanup import merge_equal_ops
from opfuse.passes.quantised.affine import Affine, Axis, Computed
from opfuse.passes.quantised.terms import (
    Apply,
    Constant,
    Emitter,
    Load,
    Position,
    Term,
    as_view,
    axes_of,
    is_view,
    walk,
)
from opfuse.passes.quantised.tracing import TooLong, Tracer, is_code
from opfuse.rules.driver import Declined
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import BF16, F16, F32, I8, I32, Kind

_MAX_I8_DEPTH = 2**17 - 1  # a longer sum of products of i8 could overflow i32
_MAX_SCALE_INPUTS = 2  # for each factor, so that the epilogue keeps room for what follows


@dataclass(frozen=True)
class _Factor:
    """A decoded operand of a matmul, as `core` times or over some scales that do not vary along K."""

    value: SSAValue
    shape: Shape
    side: int  # 0 for the left, 1 for the right
    core: Term
    scales: Sequence[Apply]  # the steps after the core, in order
    sources: Sequence[int]  # for each step, which of its operands is the scale

    @staticmethod
    def of(value: SSAValue, side: int) -> "_Factor | None":
        tracer = Tracer(value)
        if not tracer.is_decoded(value) or 0 in static_shape(value):
            return None
        shape = tracer.shape(value)
        core, k = tracer.element_at(value, Affine.point(shape)), max(len(shape) - 1 - side, 0)
        scales, sources, inputs = list[Apply](), list[int](), 0
        while isinstance(core, Apply) and core.name in ("mul", "div") and core.element.kind is Kind.FLOAT:
            fits = [n for n in (1, 0)[: 1 + (core.name == "mul")] if _is_scale(core.operands[n], k)]
            inputs += sum(isinstance(each, Load) for each in walk(core.operands[fits[0]])) if fits else 0
            if not fits or inputs > _MAX_SCALE_INPUTS or not _is_small(core.operands[1 - fits[0]]):
                break
            scales, sources, core = [core, *scales], [fits[0], *sources], core.operands[1 - fits[0]]
        return _Factor(value, shape, side, core, scales, sources)

    @property
    def codes(self) -> Load | None:
        """The bytes that the core only widens, if a view can stand for them."""
        return _widened(self.core)

    @property
    def may_turn_zero_to_nan(self) -> bool:
        """Whether its scales could spoil a row of no group, where the right factor's are 0 and the left's are any."""
        return any(self.side == 0 or step.name == "div" for step in self.scales)

    @property
    def code_kind(self) -> Kind | None:
        """Whether the core is FP8 or i8 codes, perhaps times scales: the kind of those, or None."""
        parts = self.core.operands if isinstance(self.core, Apply) and self.core.name == "mul" else [self.core]
        return next((codes.element.kind for codes in map(_widened, parts) if codes and codes.element.signed), None)

    def stored_codes(self, rewrite: Rewrite) -> SSAValue:
        assert self.codes is not None
        view = as_view(rewrite, self.codes, range(len(self.shape)))
        is_whole = static_shape(view) == tuple(size if isinstance(size, int) else None for size in self.shape)
        return view if is_whole else rewrite.broadcast(view, self.shape)

    def outlined(self, rewrite: Rewrite) -> SSAValue:
        body = RegionBuilder(rewrite)
        decode = body.finish(kernel.DecodeOp, [Emitter(body)(self.core)], [self.value.type], self.shape)
        merge_equal_ops(decode.body.block)
        return decode.results[0]

    def scaled(self, body: RegionBuilder, product: SSAValue, other_rank: int) -> SSAValue:
        """Applies the scales to an element of the product, in its epilogue."""
        *batch, rows, columns = (None, None, *range(len(self.shape)))[-max(len(self.shape), 2) :]
        own = [] if len(self.shape) == 1 else [(rows, columns)[self.side]]
        other = [None] * (other_rank > 1)
        places = [*batch, *(other + own if self.side else own + other)]
        emit, wide = Emitter(body), element(body.rewrite.root.results[0]).compute
        for step, source in zip(self.scales, self.sources, strict=True):
            for load in walk(step.operands[source]):
                if isinstance(load, Load):
                    varying = axes_of(load)
                    first = next((n for n, place in enumerate(places) if place in varying), len(places))
                    emit.known[load] = body.read(as_view(body.rewrite, load, places[first:]))
            scale = step.operands[source]
            scale = scale.operands[0] if isinstance(scale, Apply) and scale.name == "convert" else scale
            product = emit.apply(step, [body.convert(product, wide), body.convert(emit(scale), wide)], wide)
        return product


def _widened(term: Term) -> Load | None:
    while isinstance(term, Apply) and term.name in ("cast", "convert") and term.element.kind is Kind.FLOAT:
        if is_code(term.element):
            return None
        (term,) = term.operands
    return term if isinstance(term, Load) and is_code(term.element) and is_view(term) else None


def _is_scale(term: Term, k: int) -> bool:
    """Returns whether an epilogue could compute the term from inputs that it reads at the point."""
    is_plain = all(is_view(each) for each in walk(term) if isinstance(each, Load | Position))
    return is_plain and k not in axes_of(term)


def _is_small(term: Term) -> bool:
    """Returns whether the term is made of codes, constants and tables, so that unscaled sums of it stay in range."""
    if isinstance(term, Apply) and not is_code(term.element):
        return all(map(_is_small, term.operands))
    is_table = isinstance(term, Load) and any(isinstance(at.atom, Computed) for at in term.at)
    return is_code(term.element) or is_table or isinstance(term, Constant)


def _traced(value: SSAValue, side: int) -> _Factor | None:
    try:
        return _Factor.of(value, side) if element(value) in (F16, BF16, F32) else None
    except TooLong:
        return None


@predicate
def is_decoded(factor: SSAValue) -> bool:
    """Whether the value comes from codes, by ops that each compute an element from a few others."""
    return 0 not in static_shape(factor) and not is_code(element(factor)) and Tracer(factor).is_decoded(factor)


def _for_a_region(value: SSAValue, side: int) -> _Factor:
    """Returns a decoded factor, or raises Declined with the reason that it must be stored in full."""
    if element(value) not in (F16, BF16, F32):
        raise Declined("it is no float of 16 or 32 bits, so it is expanded in memory")
    factor, tracer = _traced(value, side), Tracer(value)
    terms = list(walk(factor.core)) if factor else []
    loads = [each for each in terms if isinstance(each, Load)]
    if factor is None or len(terms) > MAX_REGION_OPS or len({each.tensor for each in loads}) > MAX_INPUTS:
        raise Declined("one region cannot hold its decoding, so it is expanded in memory")
    if any(tracer.is_decoded(each.tensor) and isinstance(each.tensor.owner, opf.SliceOp) for each in loads):
        raise Declined("a slice of it has no static bounds, so it is expanded in memory")
    if any(tracer.is_decoded(each.tensor) and isinstance(each.tensor.owner, opf.PutOp) for each in loads):
        raise Declined("it is put together at computed places, so it is expanded in memory")
    matrix = {axis.atom for axis in Affine.point(factor.shape)[-2:]} - {None}
    for load in loads:
        whole = {atom for at in load.at for atom, _ in at.terms if isinstance(atom, Axis)}
        if load.element.bits >= element(value).bits and len(matrix) == 2 and matrix <= whole:
            raise Declined("it is computed from a tensor as large as itself, so it is expanded in memory")
    return factor


def _fits_a_region(value: SSAValue, side: int) -> bool:
    try:
        return bool(_for_a_region(value, side))
    except Declined:
        return False


def _are_plain_codes(left: _Factor, right: _Factor) -> bool:
    """Returns whether the factors, less their scales, are operands that a kernel.gemm takes as they are."""
    if left.codes is None or right.codes is None:
        return False
    if left.codes.element.is_fp8 and right.codes.element.is_fp8:
        return True
    depth = left.shape[-1] if isinstance(left.shape[-1], int) else right.shape[-2:][0]
    fits = isinstance(depth, int) and depth <= _MAX_I8_DEPTH
    return left.codes.element is right.codes.element is I8 and fits


@predicate
def are_narrow_factors(a: SSAValue, b: SSAValue) -> bool:
    right = _traced(b, 1)
    left = right and _traced(a, 0)
    if left is None or right is None:
        return False
    are_alike = left.code_kind is not None and left.code_kind is right.code_kind
    return _are_plain_codes(left, right) or (are_alike and _fits_a_region(a, 0) and _fits_a_region(b, 1))


@predicate
def is_the_weight(a: SSAValue, b: SSAValue) -> bool:
    """Whether a is a matrix that is decoded from arguments, and is not known to be smaller than the other factor."""
    rows, columns = static_shape(a)[0], static_shape(b)[-1] if rank(b) > 1 else 1
    if rank(a) != 2 or rows is None or rows < (columns or 0) or not _fits_a_region(a, 0):
        return False
    return all(
        is_argument_or_constant(each.tensor) for each in walk(_for_a_region(a, 0).core) if isinstance(each, Load)
    )


@builder
def transposed_product(rewrite: Rewrite, a: SSAValue, b: SSAValue) -> SSAValue:
    def turned(x: SSAValue) -> SSAValue:
        return rewrite.op(opf.TransposeOp, x, perm=[*range(rank(x) - 2), -1, -2]) if rank(x) > 1 else x

    (out,) = rewrite.root.results
    shape = static_shape(out)
    type = tensor_type((*shape[:-2], *shape[-2:][::-1]), element(out))
    return turned(rewrite.op(opf.MatmulOp, turned(b), turned(a), type=type))


def _gemm(rewrite: Rewrite, out: OpResult, operands: Sequence[SSAValue], *factors: _Factor) -> SSAValue:
    """Inserts a kernel.gemm of the operands, whose epilogue applies the factors' scales."""
    body, of = RegionBuilder(rewrite), element(out)
    is_scaled = any(factor.scales for factor in factors)
    value = body.argument((I32 if element(operands[0]) is I8 else of.compute if is_scaled else of).type, "product")
    for factor in factors:
        value = factor.scaled(body, value, rank(operands[1 - factor.side]))
    if isinstance(out.op, opf.GroupedMatmulOp) and any(factor.may_turn_zero_to_nan for factor in factors):
        value = body("select", has_group(body, out.op.offsets), value, 0)
    return finish_product(body, body.convert(value, element(out)), operands)


@builder
def product_of_codes(rewrite: Rewrite, out: OpResult, a: SSAValue, b: SSAValue) -> SSAValue:
    left, right = _traced(a, 0), _traced(b, 1)
    assert left is not None and right is not None
    are_plain = _are_plain_codes(left, right)
    operands = [each.stored_codes(rewrite) if are_plain else each.outlined(rewrite) for each in (left, right)]
    return _gemm(rewrite, out, operands, left, right)


@builder
def product_with_decoding(rewrite: Rewrite, out: OpResult, a: SSAValue, b: SSAValue) -> SSAValue:
    right = _for_a_region(b, 1)
    return _gemm(rewrite, out, [a, right.outlined(rewrite)], right)


@predicate
def takes_part(out: SSAValue, table: SSAValue) -> bool:
    """Whether the result is not known to have as many elements as the table, which is taken to be large."""
    taken, whole = (math.prod(size or unknown for size in static_shape(x)) for x, unknown in ((out, 1), (table, 2**16)))
    return taken < whole


@builder
def decoded_where_taken(rewrite: Rewrite, out: OpResult) -> SSAValue:
    tracer, body = Tracer(out), RegionBuilder(rewrite)
    try:
        term = tracer.element_at(out, Affine.point(shape := tracer.shape(out)))
    except TooLong:
        raise Declined("one region cannot hold its table's decoding, so that is expanded in memory") from None
    taken = body.finish(kernel.MapOp, [Emitter(body)(term)], [out.type], shape)
    merge_equal_ops(taken.body.block)
    return taken.results[0]


class OutlineDecoding(RulePass):
    """Makes a kernel.gemm of each matmul of quantised factors, and a kernel.decode of the ops that decode each."""

    name = "outline-decoding"
    RULES = ("outline_decoding.rules",)

    def run(self, function: func.FuncOp) -> None:
        super().run(function)
        if any(isinstance(op, kernel.GemmOp) for op in function.body.block.ops):
            merge_equal_ops(function.body.block)  # products of one left factor each made their own copy of it
