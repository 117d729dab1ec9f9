"""Translates `scaled_dot_product_attention` and `varlen_attn`, and keeps torch from taking the first apart.

That is a composite op, so tracing would replace it by whichever kernel torch picks. For many masks, head sizes and
types, that is a sequence of f32 products. For the others it adds padding, and turns a boolean mask into a bias.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any

import torch
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from xdsl.ir import SSAValue

from opfuse.dialects.sizes import Dim, Shape, count
from opfuse.dialects.values import rank, tensor_type
from opfuse.frontends.torch.table import Call, translates
from opfuse.passes.importing.builder import Builder, Unsupported
from opfuse.rules.vocabulary import built_in_op
from opfuse.support.elements import F32, I32, I64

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


@translates("torch_attn._varlen_attn")
def _varlen_attention(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Translates the packed form and the paged one. Causal masks and windows are aligned to the last query and key."""
    names = (argument.name for argument in call.node.target._schema.arguments)
    ops, given = call.ops, dict(zip(names, args, strict=False)) | kwargs
    starts, table, used = given["cu_seq_q"], given.get("block_table"), given.get("seqused_k")
    before, after = given.get("window_size") or (-1, -1)
    after = 0 if given.get("is_causal") else after
    if not isinstance(before, int) or not isinstance(after, int):
        raise Unsupported("its window is not a constant")
    if given["cu_seq_k" if table is None else "seqused_k"] is None:
        raise Unsupported("it is given no lengths for the keys")

    def per_sequence(x: SSAValue, **bounds: Any) -> SSAValue:
        column = ops("slice", x, axis=0, **bounds) if bounds else x
        return ops.reshape(ops.tensor(column, I64), (call.shape_of(3)[0] - 1, 1, 1, 1))

    if table is None:
        name, indices, keys = "varlen_attention", [starts, given["cu_seq_k"]], call.shape_of(1)[0]
    else:
        name, indices, keys = "paged_attention", [starts, table, used], ops.shapes[table][1] * call.shape_of(1)[1]
    is_cut_short = table is None and used is not None  # so the keys end before the next sequence's begin
    conditions = []
    if is_cut_short or after > 0:
        ends = per_sequence(indices[1], start=1) if used is None else per_sequence(used)
        ends = ops("add", ends, per_sequence(indices[1], stop=-1)) if is_cut_short else ends
        key = ops("sub", ops.along(3, keys, 4), ends)
        distance = ops("sub", key, ops("sub", ops.along(2, call.shape[0], 4), per_sequence(starts, start=1)))
        conditions += [ops.compare(key, "lt", 0)] if is_cut_short else []
        conditions += [ops.compare(distance, "le", after)] if after >= 0 else []
        conditions += [ops.compare(distance, "ge", -before)] if before >= 0 and is_cut_short else []
    masks = [reduce(lambda a, b: ops("and", a, b), conditions)] if conditions else []
    band = {"causal": after == 0 and "bottom_right", "window": before >= 0 and before + 1}
    op_class = built_in_op(name)
    assert op_class is not None
    operands = [*args[:3], *(ops.tensor(each, I32) for each in indices), *masks]
    types = [call.type, tensor_type(call.shape[:2], F32)]
    out, lse = ops.insert(
        op_class.of(operands, types, scale=given.get("scale"), **({} if is_cut_short else band))
    ).results
    return out, ops.transposed(lse, [1, 0])
