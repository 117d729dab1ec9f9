"""Checks what the decoding loop assumes of a model. One that broke an assumption would just give other tokens."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from transformers import GenerationMixin, PreTrainedModel

from opfuse.frontends.torch.nodes import example, is_view, name_of, size_expression, source_location, tensors_of
from opfuse.support.errors import OpfuseError

_LOOP_METHODS = ("_sample", "_prefill", "_update_model_kwargs_for_generation")
_HARMLESS_INPUTS = ("use_cache", "logits_to_keep", "is_first_iteration")
_BY_SEQUENCE = ("_append", "paged_attention", "sort", "scatter", "scatter_add", "index_add")  # or by routing


def _is_inherited(model: PreTrainedModel, method: str) -> bool:
    return getattr(getattr(model, method, None), "__func__", None) is getattr(GenerationMixin, method, None)


def expect_plain_loop(model: PreTrainedModel) -> None:
    """Raises if the model adds something to transformers' loop, since only its `forward` is traced."""
    for method in _LOOP_METHODS:
        if not _is_inherited(model, method):
            raise OpfuseError(f"it has its own {method}")
    if _is_inherited(model, "prepare_inputs_for_generation"):
        return
    parameters = inspect.signature(model.forward).parameters
    tokens = torch.arange(3, device=model.device)[None]
    for is_first in (True, False):
        given: dict[str, Any] = {"attention_mask": torch.ones_like(tokens), "use_cache": True}
        given |= {"is_first_iteration": is_first, "next_sequence_length": None if is_first else 1}
        given |= {"position_ids": tokens} if "position_ids" in parameters else {}
        own = model.prepare_inputs_for_generation(tokens, **given)
        usual = GenerationMixin.prepare_inputs_for_generation(model, tokens, **given)
        for name in sorted({*own, *usual}.difference(_HARMLESS_INPUTS)):
            if not _are_equal(own.get(name), usual.get(name)):
                raise OpfuseError(f"its prepare_inputs_for_generation changes {name}")


def _are_equal(a: object, b: object) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b


def expect_independent_rows(graph: Graph, rows: Any) -> None:
    """Raises if tokens see each other outside the paged attention. `rows` is the symbol of their number.

    The rows belong to several sequences, and a step has only the newest of each. So a convolution, a shift or a
    reduction along them would mix the wrong tokens. A mixture of experts may still move whole rows about.
    """
    from_data = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if not from_data.isdisjoint(node.all_input_nodes):
            from_data.add(node)
        if hasattr(node.target, "_schema") and tensors_of(node) and _mixes_rows(node, rows, from_data):
            raise OpfuseError(f"it mixes tokens outside its attention, in {name_of(node)}", source_location(node))


def _mixes_rows(node: Node, rows: Any, from_data: Collection[Node]) -> bool:
    def row_axes(x: object) -> dict[int, Any]:
        sizes = map(size_expression, x.shape if isinstance(x, Tensor) else ())
        return {axis: size for axis, size in enumerate(sizes) if rows in getattr(size, "free_symbols", ())}

    name, after = node.target._opname, row_axes(tensors_of(node)[0])
    given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)) | node.kwargs
    first: Any = example(node.args[0]) if node.args and isinstance(node.args[0], Node) else None
    if any(size.subs(rows, 0) != 0 for size in after.values()):  # some rows were cut off, or added
        return True
    if not (axes := row_axes(first)) or name in _BY_SEQUENCE:
        return False
    if name in ("index", "index_select", "gather"):  # a roll is one, with indices that no routing chose
        indices = node.all_input_nodes[1:]
        return after == axes and any(x not in from_data and not _is_iota(x) for x in indices if row_axes(example(x)))
    if node.target.is_view:
        return not after
    if name in ("mm", "bmm"):
        return first.ndim - 1 in axes
    if name == "constant_pad_nd":
        return any(amount and first.ndim - 1 - number // 2 in axes for number, amount in enumerate(given["pad"]))
    if name == "convolution":
        return any(example(given["weight"]).shape[axis] != 1 for axis in axes if axis > 1)
    if "attention" in name or "scaled_dot_product" in name:
        return max(axes) > 0 and bool(row_axes(example(node.args[1])))
    along = given.get("dim", given.get("dims"))
    along = {axis % first.ndim for axis in ([along] if isinstance(along, int) else along or ())}
    is_scale = name in ("amax", "amin") and len(along) == first.ndim  # of a tensor that is quantised as a whole
    return not is_scale and not along.isdisjoint(axes)


def _is_iota(node: Node) -> bool:
    is_copy = is_view(node) or name_of(node).startswith(("aten.clone", "aten._to_copy", "aten._unsafe_view"))
    return _is_iota(node.args[0]) if is_copy else name_of(node).startswith(("aten.arange", "prims.iota"))
