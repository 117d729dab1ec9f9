"""Has each program compute its own attention masks, where ops that stay in torch cut a model into several.

A model builds its mask once, before the first layer. Passed from one program to the next, that would be a stored tensor
with an element for each query and key, which no pass could absorb into the later layers' kernels.
"""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from opfuse.frontends.torch.nodes import RECOMPUTED, example, is_supported_tensor, is_view, name_of, tensors_of
from opfuse.frontends.torch.table import translator_for

_MOVES = ("_to_copy", "_unsafe_view", "clone", "arange", "full", "scalar_tensor", "index", "embedding", "gather", "cat")
_MAX_STEPS = 64  # from a softmax back to its product, or from a mask back to the inputs


def _is_cheap(node: Node) -> bool:
    """Whether the node is an elementwise op or a move of data that the front end translates, on one device."""
    if translator_for(node.target) is None or not is_supported_tensor(result := example(node)):
        return False
    operands = [each for source in node.all_input_nodes for each in tensors_of(source)]
    is_pointwise = torch.Tag.pointwise in node.target.tags or is_view(node) or name_of(node).split(".")[1] in _MOVES
    return is_pointwise and all(is_supported_tensor(each) and each.device == result.device for each in operands)


def _scores_before(node: Node, steps: int, known: dict[Node, bool]) -> bool:
    """Whether cheap ops lead from a batched product to the node. `known` collects the answers on the way."""
    if node not in known:
        sources = node.all_input_nodes if steps and _is_cheap(node) else []
        found = [_scores_before(each, steps - 1, known) for each in sources]
        known[node] = any(found) or name_of(node).startswith(("aten.bmm.", "aten.baddbmm."))
    return known[node]


def _masks(graph: Graph) -> Iterator[Node]:
    """Yields the masks of `scaled_dot_product_attention`, and the other operands of the ops on spelled-out scores."""
    known: dict[Node, bool] = {}
    for node in graph.nodes:
        if name_of(node).startswith("aten.scaled_dot_product_attention."):
            yield from (each for each in node.args[3:4] if isinstance(each, Node))
        elif name_of(node).startswith(("aten._softmax.", "aten._safe_softmax.")):
            _scores_before(node.args[0], _MAX_STEPS, known)
    for scores in (node for node, is_score in known.items() if is_score and _is_cheap(node)):
        yield from (each for each in scores.all_input_nodes if not known.get(each))


def recompute_masks(graph: Graph) -> None:
    """Marks the cheap ops that build a mask or a bias."""
    if not (waiting := list(_masks(graph))):
        return
    depths: dict[Node, int] = {}  # of the nodes that cheap ops make from the inputs, and from integers
    for node in graph.nodes:
        is_constant = node.op == "get_attr" or name_of(node).startswith("aten.lift_fresh")
        if _is_cheap(node) and all(each in depths for each in node.all_input_nodes):
            depths[node] = 1 + max(map(depths.__getitem__, node.all_input_nodes), default=0)
        elif node.op == "placeholder" or is_constant or not any(each.is_floating_point() for each in tensors_of(node)):
            depths[node] = 0
    seen = set()
    while waiting:
        node = waiting.pop()
        is_translated = all(translator_for(user.target) for user in node.users)  # or torch would compute it too
        if node not in seen and _is_cheap(node) and is_translated:
            seen.add(node)
            waiting += node.all_input_nodes
            if depths.get(node, _MAX_STEPS) < _MAX_STEPS:
                node.meta[RECOMPUTED] = True
