"""Spells out `flex_attention` in ATen ops, from which route-attention makes one kernel with the same score and mask.

`score_mod` and `mask_mod` arrive as graphs on scalars. Mapped over the four axes, they become ordinary tensor ops, so
they may use any op that the front end translates.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from opfuse.frontends.torch.decompositions import decompositions
from opfuse.frontends.torch.nodes import example, has_side_effect, is_assertion, name_of

_ONE_BLOCK = 1 << 30  # the block size that torch gives a call with no block mask


def spell_out_flex_attention(module: GraphModule) -> None:
    """Replaces each call in the graph. The work that made its block tables goes too, unless they are needed."""
    graph = module.graph
    for node in [node for node in graph.nodes if name_of(node) == "flex_attention" and node.op == "call_function"]:
        results = _traced_before(node, module)
        for getitem in list(node.users):
            with graph.inserting_before(node):
                result = graph.call_function(torch.ops.aten.clone.default, (results[getitem.args[1]],))
            result.meta = dict(getitem.meta)  # with the strides that later views count on
            getitem.replace_all_uses_with(result)
            graph.erase_node(getitem)
        _erase_unused([node, *results])


def _erase_unused(waiting: list[Node]) -> None:
    while waiting:
        node = waiting.pop()
        is_needed = node.users or node.op == "placeholder" or is_assertion(node) or has_side_effect(node)
        if not is_needed and not node._erased:
            waiting += node.all_input_nodes
            node.graph.erase_node(node)


def _traced_before(call: Node, module: GraphModule) -> list[Node]:
    """Inserts the ops of `_attention` before the call, and returns its results."""
    inputs = [node for node in call.all_input_nodes if not isinstance(_attribute(module, node), GraphModule)]

    def function(*values: Any) -> Sequence[torch.Tensor]:
        given = dict(zip(inputs, values, strict=True))
        return _attention(*map_arg(call.args, lambda node: given[node] if node in given else _attribute(module, node)))

    examples = list(map(example, inputs))
    without_autocast = torch.autocast(examples[0].device.type, enabled=False)
    with detect_fake_mode(examples), enable_python_dispatcher(), torch.no_grad(), without_autocast:
        traced = make_fx(function, decompositions())(*examples)
    traced.graph.eliminate_dead_code()
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with module.graph.inserting_before(call):
        for node in traced.graph.nodes:
            if name_of(node) == "aten._to_copy.default" and not isinstance(
                map_arg(node.args[0], example), torch.Tensor
            ):
                _make_on_device(node, examples[0])
            if node.op == "get_attr":
                setattr(module, name := f"{call.name}_{node.target}", _attribute(traced, node))
                node.target = name
            if node.op not in ("placeholder", "output"):
                copies[node] = module.graph.node_copy(node, copies.__getitem__)
                copies[node].meta["stack_trace"] = call.meta.get("stack_trace")
    return [copies[node] for node in traced.graph.output_node().args[0]]


def _make_on_device(conversion: Node, like: torch.Tensor) -> None:
    """vmap turns a Python number into a CPU tensor, which would be an argument of a GPU program, not a constant."""
    dtype = example(conversion).dtype
    conversion.target = torch.ops.aten.scalar_tensor.default
    conversion.kwargs = {"dtype": dtype, "device": like.device}
    conversion.meta["val"] = like.new_empty((), dtype=dtype)


def _attribute(module: GraphModule, node: Node) -> Any:
    return reduce(getattr, node.target.split("."), module) if node.op == "get_attr" else None


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> Sequence[torch.Tensor]:
    """Returns the attention, and the logsumexp and the maximum of each row, which torch wants in units of log 2."""
    batch, heads = q.shape[:2]
    k, v = (x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    real = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(real) @ k.to(real).mT * scale
    point = [torch.arange(size, device=q.device) for size in scores.shape]
    *_, block_size, mask_mod = block_mask
    visible = _at_every_point(lambda *at: mask_mod(*at, *mask_buffers), 0)(*point)
    if block_size != _ONE_BLOCK and _shows_every_key(mask_mod):  # the tables were written by hand, and are the mask
        visible = visible & _listed_blocks(block_mask, *point[2:])
    scores = _at_every_point(lambda *at: score_mod(*at, *score_buffers), 1)(scores, *point)
    scores = torch.where(visible, scores.to(real), -math.inf).contiguous()
    out = torch._safe_softmax(scores, -1).to(v.dtype) @ v
    return out, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _at_every_point(function: Callable[..., torch.Tensor], tensors: int) -> Callable[..., torch.Tensor]:
    """Maps a function of some scalars and four indices over that many [B, H, S, T] tensors and four ranges."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * tensors, *(0 if other == axis else None for other in range(4))))
    return function


def _shows_every_key(mask_mod: GraphModule) -> bool:
    """Whether the graph is torch's `noop_mask`, which reads no index."""
    readers = (user for node in mask_mod.graph.find_nodes(op="placeholder") for user in node.users)
    return all(name_of(user) == "aten.new_ones.default" for user in readers)


def _listed_blocks(block_mask: Sequence[Any], queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Returns whether each score is in a block that the tables list, as partial or as full."""
    partial, full, (rows, columns) = block_mask[2:4], block_mask[4:6], block_mask[-3:-1]
    blocks = torch.arange((keys.shape[0] + columns - 1) // columns, device=keys.device)
    listed = []
    for counts, indices in (partial, full) if full[0] is not None else (partial,):
        is_used = torch.arange(indices.shape[-1], device=keys.device) < counts[..., None]
        listed.append((is_used[..., None] & (indices[..., None] == blocks)).any(-2))
    return reduce(torch.logical_or, listed)[:, :, (queries // rows)[:, None], keys // columns]
