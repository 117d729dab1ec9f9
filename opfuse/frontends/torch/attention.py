"""Translates `scaled_dot_product_attention`, and keeps torch from taking it apart first.

It is a composite op, so tracing would replace it by whichever kernel torch picks. For many masks, head sizes and
types, that is a sequence of f32 products. For the others it adds padding, and turns a boolean mask into a bias.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Dim, Shape, count
from opfuse.dialects.values import rank
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Builder, Unsupported

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_SWAP_HEADS = [0, 2, 1, 3]  # between torch's (batch, heads, sequence, width) and opf's order


def attention_kept_whole(graph: GraphModule) -> AbstractContextManager[Any]:
    """Returns a context in which AOTAutograd traces the op as one node, as torch.export does.

    That node has no derivative, so a graph that records gradients is traced as usual.
    """
    examples = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"])
    if any(getattr(example, "grad_fn", None) is not None for example in examples):
        return nullcontext()
    context: AbstractContextManager[Any] = _override_composite_implicit_decomp({_SDPA: lambda *_, **__: NotImplemented})
    return context


def _attention(
    ops: Builder, qkv: Sequence[SSAValue], mask: SSAValue | None, dropout: Any, causal: Any, scale: float | None
) -> SSAValue:
    if dropout:
        raise Unsupported("it has dropout")
    masks = [] if mask is None else [mask]
    attended = ops("attention", *(ops.transposed(x, _SWAP_HEADS) for x in qkv), *masks, causal=causal, scale=scale)
    return ops.transposed(attended, _SWAP_HEADS)


def _with_one_batch_axis(ops: Builder, x: SSAValue, shape: Shape, batch: Shape) -> SSAValue:
    """Returns x, whose last three axes stay as they are, with the others broadcast to `batch` and merged."""
    inner = (1, *shape)[-3:]
    if batch and shape[:-3] != batch:
        x = ops.broadcast(x, (*batch, *inner))
    return x if rank(x) == 4 else ops.reshape(x, (count(batch), *inner))


def _with_heads(ops: Builder, x: SSAValue, shape: Shape, heads: Dim) -> SSAValue:
    """Returns x, of rank 4, with each head repeated in place until there are `heads`."""
    batch, own, *inner = shape
    if own == heads:
        return x
    repeated = ops.broadcast(ops.reshape(x, (batch, own, 1, *inner)), (batch, own, heads // own, *inner))
    return ops.reshape(repeated, (batch, heads, *inner))


@translates("scaled_dot_product_attention")
def _sdpa(call: Call, *args: Any, scale: float | None = None, enable_gqa: bool = False) -> SSAValue:
    """Translates the op for operands of any rank from 2, whose batch axes and heads may broadcast."""
    mask, dropout, is_causal = (*args[3:], None, None, None)[:3]
    ops, batch, heads = call.ops, call.shape[:-3], (1, *call.shape)[-3]
    shapes = [(count(batch), *(1, *call.shape_of(position))[-3:]) for position in range(3)]
    kv_heads = shapes[1][1] if shapes[1][1] == shapes[2][1] else heads
    qkv = [
        _with_heads(ops, _with_one_batch_axis(ops, args[position], call.shape_of(position), batch), shapes[position], n)
        for position, n in enumerate((heads, kv_heads, kv_heads))
    ]
    if mask is not None and rank(mask) > 3 and len(batch) != 1:
        is_shared = count(call.shape_of(3)[:-3]) == 1
        mask = _with_one_batch_axis(ops, mask, call.shape_of(3), () if is_shared else batch)
    attended = _attention(ops, qkv, mask, dropout, bool(is_causal) and "top_left", scale)
    return attended if len(batch) == 1 else ops.reshape(attended, call.shape)


# A program may also call one of torch's attention kernels by name.
@translates("_scaled_dot_product_flash_attention_for_cpu")
def _cpu_attention(call: Call, *args: Any, attn_mask: SSAValue | None = None, scale: float | None = None) -> Any:
    dropout, is_causal = (*args[3:], 0, False)[:2]
    return [_attention(call.ops, args[:3], attn_mask, dropout, bool(is_causal) and "top_left", scale)]


@translates("_scaled_dot_product_flash_attention.default")
def _flash_attention(call: Call, *args: Any, scale: float | None = None) -> Any:
    dropout, is_causal = (*args[3:], 0, False)[:2]
    return [_attention(call.ops, args[:3], None, dropout, bool(is_causal) and "bottom_right", scale)]


@translates("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(call: Call, *args: Any, scale: float | None = None) -> Any:
    dropout, is_causal = (*args[5:], 0, False)[:2]
    return [_attention(call.ops, args[:3], args[3], dropout, bool(is_causal) and "top_left", scale)]
