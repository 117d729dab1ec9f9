"""The route-attention pass."""

from dataclasses import dataclass

from xdsl.ir import OpResult, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.locations import fused_location
from opfuse.dialects.values import rank, static_shape, stretches
from opfuse.passes import attention_masks, repeated_heads  # noqa: F401 (the rules call them)
from opfuse.passes.base import RulePass
from opfuse.rules.predicates import constant_number, is_splat
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate


@predicate
def heads_line_up(q: SSAValue, keys: SSAValue, v: SSAValue) -> bool:
    """Whether the operands are `[batch, heads, ., .]` or less, with only k's and v's heads broadcast."""
    q_axes, k_axes, v_axes = (static_shape(operand)[:-2] for operand in (q, keys, v))
    if not 2 <= rank(q) == rank(keys) == rank(v) <= 4:
        return False
    pairs = [(q_axes, k_axes), (k_axes[:-1], q_axes[:-1]), (k_axes, v_axes), (v_axes, k_axes)]
    return not any(stretches(*pair) for pair in pairs)


def _unscaled(rewrite: Rewrite, x: SSAValue) -> tuple[SSAValue, float]:
    """x without a constant factor, which may lie under a transpose, and that factor."""
    op = x.owner
    if isinstance(op, opf.TransposeOp):
        source, factor = _unscaled(rewrite, op.x)
        return (x if source is op.x else rewrite.op(opf.TransposeOp, source, type=x.type, **op.properties)), factor
    if isinstance(op, opf.TableOp) and op.ROW.name in ("mul", "div"):
        for source, constant in (op.operands, op.operands[::-1])[: 1 + op.ROW.commutative]:
            if source.type == x.type and is_splat(constant) and (number := constant_number(constant)):
                return source, number if op.ROW.name == "mul" else 1 / number
    return x, 1.0


@builder
def attention_of(
    rewrite: Rewrite,
    q: SSAValue,
    keys: SSAValue,
    v: SSAValue,
    mask: SSAValue | None,
    hidden: SSAValue | None,
    scale: float,
) -> SSAValue:
    """Attention on operands laid out for matmul: heads before tokens, and the keys transposed."""

    def view(x: SSAValue, perm: list[int]) -> SSAValue:
        if rank(x) < 4:
            x = rewrite.reshape(x, (1,) * (4 - rank(x)) + rewrite.shapes[x])
        return rewrite.op(opf.TransposeOp, x, perm=perm)

    (q, q_factor), (keys, k_factor) = _unscaled(rewrite, q), _unscaled(rewrite, keys)
    if hidden is not None:
        mask = rewrite.op(opf.TABLE_OPS["not"], hidden)
    swap = [0, 2, 1, 3]
    operands = [view(q, swap), view(keys, [0, 3, 1, 2]), view(v, swap), *([] if mask is None else [mask])]
    attended = rewrite.op(opf.AttentionOp, *operands, scale=float(scale) * q_factor * k_factor)
    assert isinstance(attended, OpResult)
    attended.op.location = fused_location([value.op for value in rewrite.matched if isinstance(value, OpResult)])
    (wanted,) = rewrite.root.result_types
    if rank(q) == 4:
        return rewrite.op(opf.TransposeOp, attended, perm=swap, type=wanted)
    heads_first = rewrite.op(opf.TransposeOp, attended, perm=swap)
    return rewrite.reshape(heads_first, (*rewrite.shapes[q][:-1], rewrite.shapes[v][-1]), wanted)


@dataclass(frozen=True)
class RouteAttention(RulePass):
    """Sends the attention ops, and matmul-softmax-matmul spelled out, to kernel.attention."""

    name = "route-attention"
    RULES = ("route_attention.rules",)
