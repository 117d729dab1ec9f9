"""Works out which axes of a spelled-out attention are its batch, heads and tokens, however they are arranged."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.dialects import tensor
from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.locations import fused_location
from opfuse.dialects.sizes import Dim
from opfuse.dialects.values import element, rank, static_shape
from opfuse.passes.attention import layouts
from opfuse.passes.attention.attention_masks import without_broadcast
from opfuse.passes.attention.layouts import Group, Layout, Sizes, names_in
from opfuse.passes.attention.score_ops import ScoreOps
from opfuse.passes.common.dimensions import traced_shapes
from opfuse.rules.predicates import constant_number, is_splat
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate
from opfuse.support.elements import F16

# The softmax's axes are named by their negative indices. The features of q and k, and those of v, are two more names.
_KEYS, _TOKENS, _FEATURES, _VALUES = -1, -2, "features", "values"

# A constant factor on q or k moves to the scores only within these bounds, so that the unscaled product neither
# overflows nor underflows the accumulator. A product of f16 operands can do neither.
_MOVABLE_FACTORS, _MOVABLE_F16_FACTORS = (2.0**-5, 2.0**5), (2.0**-24, 2.0**16)

Placed = tuple[SSAValue, Layout]


@dataclass(frozen=True)
class _Operands:
    sizes: dict[Hashable, Dim]
    weights: Layout
    q: Placed
    k: Placed
    v: Placed
    out: Layout

    def batch_and_heads(self) -> tuple[Group, Group, Group, Group]:
        """Returns the axes that form the batch, the tokens, the KV heads, and the query heads within a group."""
        k, layout = self.k
        shared = tuple(name for name in names_in(layout) if name not in (_KEYS, _FEATURES))
        has_batch = len(shared) > 1 or (rank(k) > 3 and layout[0] == shared)
        own = [name for name in names_in(self.weights) if name not in (*shared, _KEYS)]
        tokens = tuple(name for name in own if name == _TOKENS)
        return shared[:has_batch], tokens, shared[has_batch:], tuple(name for name in own if name != _TOKENS)


def _views_between(later: SSAValue, earlier: SSAValue) -> list[opf.ViewOp]:
    """Returns the view ops between two values, from the last to the first."""
    views = []
    while later is not earlier and isinstance(later.owner, opf.ViewOp):
        views.append(later.owner)
        later = later.owner.x
    return views


def _matmul_operand(product: SSAValue, side: int, batch: Layout, free: Group, contracted: Group) -> Placed:
    assert isinstance(product, OpResult)
    x = product.op.operands[side]
    batch = layouts.broadcast_from(x, (*batch, (), ()))[:-2]
    return x, (*batch, *((contracted, free) if side else (free, contracted)))


def _find(
    scores: OpResult,
    spread: SSAValue,
    capped: SSAValue,
    turned: SSAValue,
    rounded: SSAValue,
    moved: SSAValue,
    out: OpResult,
) -> _Operands | None:
    if min(map(rank, (*scores.op.operands, *out.op.operands))) < 2:
        return None
    weights, sizes = layouts.own_layout(rounded)
    first: Layout | None = weights
    second: Layout | None = weights
    for view in (*_views_between(turned, capped), *_views_between(spread, scores)):
        first = first and layouts.before(view, first, sizes)
    for view in reversed(_views_between(moved, rounded)):
        second = second and layouts.after(view, second, sizes)

    keys, v_side = weights[-1], int(out.op.operands[0] is moved)
    if not first or not second or keys not in first[-2:] or second[v_side - 2] != keys:
        return None
    k_side, rows = int(first[-1] == keys), second[-1 - v_side]
    q = _matmul_operand(scores, 1 - k_side, first[:-2], first[-1 - k_side], (_FEATURES,))
    k = _matmul_operand(scores, k_side, first[:-2], keys, (_FEATURES,))
    v_value = out.op.operands[v_side]
    if rank(out) != len(second) or any(
        not group and size != 1 for group, size in zip(second[:-2], static_shape(out), strict=False)
    ):
        return None  # v has a batch that the weights lack
    v = _matmul_operand(out, v_side, second[:-2], (_VALUES,), keys)
    sizes[_FEATURES] = traced_shapes(k[0])[0][-1 - k_side]
    sizes[_VALUES] = traced_shapes(v_value)[0][v_side - 2]
    if set(names_in(q[1])) != {*names_in(weights[:-1]), _FEATURES}:
        return None
    if set(names_in(k[1])) - {_FEATURES} != set(names_in(v[1])) - {_VALUES}:
        return None
    return _Operands(sizes, weights, q, k, v, (*second[:-2], *((rows, (_VALUES,)) if v_side else ((_VALUES,), rows))))


@predicate
def heads_line_up(*steps: OpResult) -> bool:
    """Whether the two matmuls pair each query with the keys and the values of one batch and head."""
    return _find(*steps) is not None


@predicate
def feed_only(out: OpResult, *steps: SSAValue | None) -> bool:
    """Whether the steps, and the views between them, are used only by each other and by `out`."""
    inside: set[SSAValue] = set()
    for step in steps:
        while step is not None and step not in inside:
            inside.add(step)
            step = step.owner.x if isinstance(step.owner, opf.ViewOp) else None
    readers = {use.operation for step in inside for use in step.uses}
    return all(op is out.op or isinstance(op, tensor.DimOp) or inside.intersection(op.results) for op in readers)


def _source_of(placed: Placed, sizes: Sizes, factor: float, may_unscale: bool) -> tuple[SSAValue, Layout, float]:
    """Returns the operand before its reshapes, transposes and constant factors, and `factor` times those factors."""
    x, layout = placed
    least, most = _MOVABLE_F16_FACTORS if element(x) is F16 else _MOVABLE_FACTORS
    while True:
        op = x.owner
        earlier = None if isinstance(op, opf.BroadcastOp) else layouts.before(op, layout, sizes)
        if isinstance(op, opf.ViewOp) and earlier is not None:
            x, layout = op.x, earlier
        elif may_unscale and (unscaled := _unscaled(x)) and least <= abs(factor * unscaled[1]) <= most:
            x, factor = unscaled[0], factor * unscaled[1]
        else:
            return x, layout, factor


def _unscaled(x: SSAValue) -> tuple[SSAValue, float] | None:
    op = x.owner
    if isinstance(op, opf.TableOp) and op.ROW.name in ("mul", "div"):
        for source, constant in (op.operands, op.operands[::-1])[: 1 + op.ROW.commutative]:
            if source.type == x.type and is_splat(constant) and (number := constant_number(constant)):
                return source, number if op.ROW.name == "mul" else 1 / number
    return None


def _placed_mask(rewrite: Rewrite, mask: SSAValue, found: _Operands, wanted: Layout) -> SSAValue:
    """Returns the mask in the `wanted` layout, with size 1 along each axis where it does not vary."""
    mask = without_broadcast(mask)
    layout = layouts.broadcast_from(mask, found.weights)
    varying = set(names_in(layout))
    wanted = tuple(group if varying.intersection(group) else () for group in wanted)
    if layout == wanted[len(wanted) - len(layout) :] and len(varying) == len(names_in(wanted)):
        return mask
    if len(varying) < len(names_in(wanted)):  # it varies along only some of the axes that make the heads
        layout = tuple(group if set(group) <= set(names_in(wanted)) else () for group in found.weights)
        mask = rewrite.broadcast(mask, layouts.shape_of(layout, found.sizes))
    return layouts.rearranged(rewrite, mask, layout, wanted, found.sizes)


@builder
def attention_of(rewrite: Rewrite, *steps: OpResult, chain: Sequence[SSAValue], softcap: float | None) -> SSAValue:
    """Builds the attention. `chain` holds the successive values of the scores, from the first matmul on."""
    found = _find(*steps)
    assert found is not None
    batch, tokens, kv_heads, more_heads = found.batch_and_heads()
    keys, heads, operands, scale = found.weights[-1], kv_heads + more_heads, [], 1.0
    for placed, wanted in (
        (found.q, (batch, tokens, heads, (_FEATURES,))),
        (found.k, (batch, keys, kv_heads, (_FEATURES,))),
        (found.v, (batch, keys, kv_heads, (_VALUES,))),
    ):
        x, layout, scale = _source_of(placed, found.sizes, scale, may_unscale=placed is not found.v)
        operands.append(layouts.rearranged(rewrite, x, layout, wanted, found.sizes))
    score_ops = ScoreOps.of(chain, scale, softcap)
    extras, options = score_ops.build(
        rewrite, lambda mask: _placed_mask(rewrite, mask, found, (batch, heads, tokens, keys))
    )
    attended = rewrite.op(kernel.AttentionOp if "layout" in options else opf.AttentionOp, *operands, *extras, **options)
    assert isinstance(attended, OpResult)
    attended.op.location = fused_location([value.op for value in rewrite.matched if isinstance(value, OpResult)])
    layout = (batch, tokens, heads, (_VALUES,))
    return layouts.rearranged(rewrite, attended, layout, found.out, found.sizes, rewrite.root.result_types[0])
