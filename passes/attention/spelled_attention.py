"""Works out which axes of a spelled-out attention are its batch, heads and tokens, however they are arranged."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from xdsl.ir import Operation, OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.locations import fused_location
from opfuse.dialects.sizes import Dim, Size
from opfuse.dialects.values import element, rank, static_shape, tensor_type
from opfuse.passes.attention import expressions, layouts
from opfuse.passes.attention.expressions import FALSE, TRUE, Expr
from opfuse.passes.attention.layouts import Group, Layout, NeedsSplit, Sizes, names_in
from opfuse.passes.attention.logsumexp import logsumexp_of
from opfuse.passes.attention.masks import without_weight
from opfuse.passes.attention.score_chain import Chain, Softmax
from opfuse.passes.attention.scores import with_attributes
from opfuse.passes.attention.scoring import Scoring, point_of, read_at
from opfuse.passes.common.absorb import dependents_between, move_after
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.rules.driver import Declined
from opfuse.rules.predicates import constant_number, is_float, is_splat
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder
from opfuse.support.elements import F16, F32, F64, Element

# The softmax's axes are named by their negative indices. The features of q and k, and those of v, are two more names.
_FEATURES, _VALUES = "features", "values"

# A constant factor on q or k moves to the scores only within these bounds, so that the unscaled product neither
# overflows nor underflows the accumulator. A product of f16 operands can do neither.
_MOVABLE_FACTORS, _MOVABLE_F16_FACTORS = (2.0**-5, 2.0**5), (2.0**-24, 2.0**16)
_MISALIGNED = "the queries, the keys and the values do not share a batch and heads"

Placed = tuple[SSAValue, Layout]


@dataclass(frozen=True)
class _Operands:
    sizes: dict[Hashable, Dim]
    weights: Layout  # the softmax's, with the keys moved last and the queries before them
    steps: dict[SSAValue, Layout]  # of the scores and the weights
    q: Placed
    k: Placed
    v: Placed
    out: Layout

    def batch_and_heads(self) -> tuple[Group, Group, Group, Group]:
        """Returns the axes that form the batch, the tokens, the KV heads, and the query heads within a group."""
        (k, layout), keys, sizes = self.k, self.weights[-1], self.sizes
        shared = tuple(name for name in names_in(layout) if name not in (*keys, _FEATURES))
        is_batch_alone = len(shared) == 1 and rank(k) > 3 and layout[0] == shared
        batch = shared if is_batch_alone else shared[:-1]
        own = [name for name in names_in(self.weights) if name not in (*shared, *keys)]
        tokens = tuple(name for name in own if name in self.weights[-2])
        length = Size.of(layouts.shape_of((keys,), sizes)[0])
        if tokens and Size.of(layouts.shape_of((tokens,), sizes)[0]) != length:  # the rows may be heads, or hold them
            tokens = next(((name,) for name in reversed(own) if Size.of(sizes[name]) == length), tokens)
        return batch, tokens, shared[len(batch) :], tuple(name for name in own if name not in tokens)


def _matmul_operand(product: SSAValue, side: int, batch: Layout, free: Group, contracted: Group) -> Placed:
    assert isinstance(product, OpResult)
    x = product.op.operands[side]
    batch = layouts.broadcast_from(x, (*batch, (), ()))[:-2]
    return x, (*batch, *((contracted, free) if side else (free, contracted)))


def _find(chain: Chain, out: OpResult, v_side: int) -> _Operands:
    """Names the axes of the three operands. Where a reshape splits an axis of the softmax, its parts get names."""
    weights, sizes = layouts.own_layout(chain.softmax.scores)
    while True:
        try:
            return _with_names(chain, out, v_side, weights, sizes)
        except NeedsSplit as split:
            weights, sizes = split.applied(weights, sizes)


def _with_names(chain: Chain, out: OpResult, v_side: int, weights: Layout, sizes: dict[Hashable, Dim]) -> _Operands:
    scores, steps = chain.product, chain.layouts(weights, sizes)
    assert isinstance(scores, OpResult)
    if min(map(rank, (*scores.op.operands, *out.op.operands, chain.softmax.scores))) < 2:
        raise Declined("an operand of a product is a vector")
    first: Layout = steps[scores]
    second: Layout | None = weights
    for op, _ in chain.softmax.later:
        second = second and (layouts.after(op, second, sizes) if isinstance(op, opf.ViewOp) else second)
        steps[op.results[0]] = second or ()

    keys = weights[chain.softmax.axis]
    if not second or keys not in first[-2:] or second[v_side - 2] != keys:
        raise Declined("the softmax does not run over the keys")
    k_side, rows = int(first[-1] == keys), second[-1 - v_side]
    q = _matmul_operand(scores, 1 - k_side, first[:-2], first[-1 - k_side], (_FEATURES,))
    k = _matmul_operand(scores, k_side, first[:-2], keys, (_FEATURES,))
    if not chain.softmax.is_along_rows:
        others = (group for axis, group in enumerate(weights) if axis != chain.softmax.axis)
        weights = (*sorted(others, key=lambda group: bool(set(group) - set(names_in(k[1])))), keys)
    if rank(out) != len(second) or any(
        not group and size != 1 for group, size in zip(second[:-2], static_shape(out), strict=False)
    ):
        raise Declined(_MISALIGNED)  # v has a batch that the weights lack
    v = _matmul_operand(out, v_side, second[:-2], (_VALUES,), keys)
    sizes = {**sizes, _FEATURES: traced_shapes(k[0])[0][-1 - k_side], _VALUES: traced_shapes(v[0])[0][v_side - 2]}
    if set(names_in(q[1])) != {*names_in(weights[:-1]), _FEATURES}:
        raise Declined(_MISALIGNED)
    if set(names_in(k[1])) - {_FEATURES} != set(names_in(v[1])) - {_VALUES}:
        raise Declined(_MISALIGNED)
    if len(shared := names_in(k[1][:-2])) == 1:  # heads that were merged with the batch would have to be copied
        _source_of(q, sizes, may_split=shared)
    placed = (*second[:-2], *((rows, (_VALUES,)) if v_side else ((_VALUES,), rows)))
    return _Operands(sizes, weights, steps, q, k, v, placed)


def _source_of(
    placed: Placed,
    sizes: Sizes,
    factor: float | None = None,
    narrow: Element | None = None,
    may_split: Sequence[Hashable] = (),
) -> tuple[SSAValue, Layout, float]:
    """Returns the operand before its reshapes and transposes, and before a cast that widened it from `narrow`.

    If a `factor` is given, constant factors are passed too, and the last result is their product with it.
    """
    x, layout = placed
    least, most = _MOVABLE_F16_FACTORS if (narrow or element(x)) is F16 else _MOVABLE_FACTORS
    while True:
        op = x.owner
        try:
            earlier = None if isinstance(op, opf.BroadcastOp) else layouts.before(op, layout, sizes)
        except NeedsSplit as split:
            if split.name in may_split:
                raise
            earlier = None
        if isinstance(op, opf.ViewOp) and earlier is not None:
            x, layout = op.x, earlier
        elif isinstance(op, opf.CastOp) and element(op.x) is narrow and element(x).bits > element(op.x).bits:
            x = op.x
        elif factor and (unscaled := _unscaled(x)) and least <= abs(factor * unscaled[1]) <= most:
            x, factor = unscaled[0], factor * unscaled[1]
        else:
            return x, layout, factor or 1.0


def _unscaled(x: SSAValue) -> tuple[SSAValue, float] | None:
    op = x.owner
    if isinstance(op, opf.TableOp) and op.ROW.name in ("mul", "div"):
        for source, constant in (op.operands, op.operands[::-1])[: 1 + op.ROW.commutative]:
            if source.type == x.type and is_splat(constant) and (number := constant_number(constant)):
                return source, number if op.ROW.name == "mul" else 1 / number
    return None


def _without_broadcast(x: SSAValue) -> SSAValue:
    while isinstance(x.owner, opf.BroadcastOp):
        x = x.owner.x
    return x


def _placed(rewrite: Rewrite, x: SSAValue, among: Layout, wanted: Layout, sizes: Sizes) -> SSAValue:
    """Returns x, which broadcasts to the layout `among`, in the `wanted` one, with size 1 where it does not vary."""
    x = _without_broadcast(x)
    layout = layouts.broadcast_from(x, among)
    varying = set(names_in(layout))
    wanted = tuple(group if varying.intersection(group) else () for group in wanted)
    if layout == wanted[len(wanted) - len(layout) :] and len(varying) == len(names_in(wanted)):
        return x
    if missing := [name for name in names_in(wanted) if name not in varying]:  # it varies along part of an axis
        layout = (*((name,) for name in missing), *layout)
        x = rewrite.broadcast(x, layouts.shape_of(layout, sizes))
    return layouts.rearranged(rewrite, x, layout, wanted, sizes)


def _final_elements(x: SSAValue) -> Iterator[Element]:
    """Yields the type in which each reader of x, or of a view of it, takes it."""
    for op in {use.operation for use in x.uses if use.operation.name != "tensor.dim"}:
        if isinstance(op, opf.ViewOp):
            yield from _final_elements(op.result)
        else:
            yield element(op.result if isinstance(op, opf.CastOp) else x)


def _element_for(found: _Operands, out: SSAValue) -> Element:
    """Returns the type for the kernel's operands. Casts that widen them go if the result is kept in the narrow type."""
    given = [element(x) for x, _ in (found.q, found.k, found.v)]
    if not is_float(found.q[0], found.v[0], out) or any(each.is_fp8 for each in given):
        raise Declined("the operands are integers or FP8")
    finals = set(_final_elements(out))
    for narrow in (element(out), *(finals if len(finals) == 1 else ())):
        sources = (_source_of(each, found.sizes, 1.0, narrow)[0] for each in (found.q, found.k))
        if all(element(x) is narrow for x in (*sources, _source_of(found.v, found.sizes, None, narrow)[0])):
            return narrow
    widest = max(given, key=lambda each: each.bits)
    if element(out).bits > widest.bits or any(each.bits == widest.bits and each is not widest for each in given):
        raise Declined("the operands and the result differ in element type")
    return widest


def _cast(rewrite: Rewrite, x: SSAValue, to: Element) -> SSAValue:
    return x if element(x) is to else rewrite.op(opf.CastOp, x, type=tensor_type(static_shape(x), to))


def _sinks(rewrite: Rewrite, sink: SSAValue, found: _Operands, heads: Group) -> SSAValue:
    """Returns the column beside the scores as one number for each head."""
    sink, rows = _without_broadcast(sink), (*found.weights[:-1], ())
    if not set(names_in(layouts.broadcast_from(sink, rows))) <= set(heads) and constant_number(sink) is None:
        raise Declined("the sink is not one number for each head")
    if (number := constant_number(sink)) is not None:
        sink = rewrite.constant(number, tensor_type((), element(sink)))
    shape = layouts.shape_of((heads,), found.sizes)
    placed = _placed(rewrite, sink, rows, (heads,), found.sizes)
    return placed if rank(placed) and static_shape(placed) != (1,) else rewrite.broadcast(placed, shape)


def _logsumexp(chain: Chain) -> list[SSAValue]:
    """Returns the values that compute the logsumexp of the scores, if the kernel's, which is f32, can replace it."""
    scores = chain.softmax.scores
    if chain.softmax.sink is not None or not chain.softmax.is_along_rows or element(scores) is F64:
        return []
    uncast = scores.owner.x if isinstance(scores.owner, opf.CastOp) and is_float(scores.owner.x) else scores
    return logsumexp_of(scores) or logsumexp_of(uncast)


def _attention(rewrite: Rewrite, chain: Chain, out: OpResult, v_side: int) -> SSAValue:
    found = _find(chain, out, v_side)
    v, lse = out.op.operands[v_side], _logsumexp(chain)
    last = lse[-1].owner if lse else None  # its readers before `out` move after the attention
    late = dependents_between(last, out.op) if isinstance(last, Operation) and last.is_before_in_block(out.op) else []
    if not chain.is_read_only_by(out.op, lse) or v in (*chain.values, *chain.softmax.values, *lse) or v.owner in late:
        raise Declined("the scores or the weights have other uses")
    of, sizes, keys = _element_for(found, out), found.sizes, found.weights[-1]
    batch, tokens, kv_heads, more_heads = found.batch_and_heads()
    heads, operands, scale = kv_heads + more_heads, [], 1.0
    for placed, wanted in (
        (found.q, (batch, tokens, heads, (_FEATURES,))),
        (found.k, (batch, keys, kv_heads, (_FEATURES,))),
        (found.v, (batch, keys, kv_heads, (_VALUES,))),
    ):
        x, layout, factor = _source_of(placed, sizes, None if placed is found.v else scale, of)
        scale = scale if placed is found.v else factor
        operands.append(layouts.rearranged(rewrite, _cast(rewrite, x, of), layout, wanted, sizes))
    domain = layouts.shape_of((batch, heads, tokens, keys), sizes)

    @cache
    def element_of(x: SSAValue, among: Layout) -> Expr:
        if (number := constant_number(x)) is not None:
            return expressions.constant(number, element(x))
        return read_at(_placed(rewrite, x, among, (batch, heads, tokens, keys), sizes), point_of(domain))

    score, sink = chain.score(of.compute, lambda x, result: element_of(x, found.steps[result])), chain.softmax.sink
    operands += [] if sink is None else [_sinks(rewrite, sink, found, heads)]
    options = {"scale": scale, "layout": "dense", "sinks": sink is not None}
    rows, values = static_shape(operands[0])[:-1], static_shape(operands[2])[-1]
    scoring, by_query = Scoring(operands, options, domain, score, TRUE), []
    for op, weights in (each for each in chain.softmax.later if not isinstance(each[0], opf.ViewOp)):
        other, among = op.operands[op.operands[0] is weights], found.steps[op.results[0]]
        if not set(keys) & set(names_in(layouts.broadcast_from(_without_broadcast(other), among))):
            by_query.append((op, weights, _placed(rewrite, other, among, (batch, tokens, heads, ()), sizes)))
            continue
        shown = TRUE if op.operands[1] is weights else FALSE
        hidden = op.name == "opf.select" and not lse and without_weight(scoring, element_of(other, among), shown)
        if not hidden:
            raise Declined(f"the weights pass through '{op.name}' after the softmax, with an operand for each key")
        scoring = hidden
    scoring = with_attributes(scoring)
    attended, *more = scoring.build(
        rewrite, [tensor_type((*rows, values), of), tensor_type(rows, F32)][: 1 + bool(lse)]
    )
    steps = (x.owner for x in (*chain.values, *reversed(chain.softmax.values), out))
    attended.owner.location = fused_location([op for op in steps if isinstance(op, Operation)])  # type: ignore[union-attr]
    for op, weights, other in by_query:  # what treats all of a query's weights alike can treat its result instead
        attended, zero = _cast(rewrite, attended, element(weights)), tensor_type((), element(weights))
        arms = (attended if each is weights else rewrite.constant(0, zero) for each in op.operands[1:])
        attended = rewrite.op(type(op), *((other, *arms) if op.name == "opf.select" else (attended, other)))
    layout = (batch, tokens, heads, (_VALUES,))
    if lse:
        by_row, total = (*found.weights[:-1], ())[: rank(lse[-1])], _cast(rewrite, more[0], element(lse[-1]))
        rewrite.redirect(lse[-1], layouts.rearranged(rewrite, total, layout[:-1], by_row, sizes, lse[-1].type))
    result = layouts.rearranged(rewrite, _cast(rewrite, attended, element(out)), layout, found.out, sizes, out.type)
    if isinstance(last, Operation):
        move_after(out.op, late)
        rewrite.erase(last)
    return result


@builder
def attention_of(rewrite: Rewrite, out: OpResult, weights: SSAValue) -> SSAValue:
    """Builds the attention that ends in the product `out`, or raises Declined with the reason that there is none."""
    softmax, v_side = Softmax.before(weights), int(out.op.operands[0] is weights)
    if not (products := softmax.products()):
        raise Declined("the scores are sliced, joined or repeated before the softmax")
    *others, last = products
    for product in others:  # such as a product of q with relative positions
        try:
            return _attention(rewrite, Chain(product, softmax), out, v_side)
        except Declined:
            pass
    return _attention(rewrite, Chain(last, softmax), out, v_side)
