"""The lengths at which a model changes what it computes, which one trace cannot follow by itself."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest.mock import patch

from torch import Tensor
from torch.fx import Graph, Node
from transformers import ROPE_INIT_FUNCTIONS, PreTrainedModel

from opfuse.frontends.torch.nodes import example, name_of, tensors_of

_ENDLESS = 1 << 30


@dataclass
class Limits:
    tokens: int = _ENDLESS  # in a sequence, up to which the trace holds
    reason: str = "attention takes no more"
    counts_padding: bool = False  # as it does if it reads the length of transformers' cache, which holds padding
    short_tokens: int = _ENDLESS  # up to which longrope uses the first of its two sets of frequencies
    frequencies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by the id of the traced tensor

    def add(self, tokens: int, reason: str) -> None:
        self.tokens, self.reason = min((self.tokens, self.reason), (tokens, reason))

    def add_tables(self, graph: Graph, positions: Node) -> None:
        """Adds the end of each table that the positions index. Past it torch raises, but `take` would read 0."""
        offsets = {positions: 0}
        for node in graph.nodes:
            sources = [each for each in node.all_input_nodes if each in offsets]
            if not sources or not tensors_of(node):
                continue
            if (
                name_of(node).startswith(("aten.embedding", "aten.index", "aten.gather"))
                and node.args[0] not in offsets
            ):
                rows = example(node.args[0]).shape[node.args[1] if isinstance(node.args[1], int) else 0]
                if isinstance(rows, int) and rows > 1:
                    self.add(rows - offsets[sources[0]], "its table of positions ends there")
            elif not tensors_of(node)[0].is_floating_point():
                is_shift = name_of(node).startswith("aten.add.") and isinstance(node.args[1], int)
                offsets[node] = offsets[sources[0]] + (node.args[1] if is_shift else 0)


def fix_ropes(model: PreTrainedModel, stack: ExitStack) -> Limits:
    """Makes each rope that chooses its frequencies by the length read a fixed tensor, until the stack unwinds."""
    limits = Limits()
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, str) and hasattr(module, "original_inv_freq") and (kind == "longrope" or "dynamic" in kind):
            traced = module.original_inv_freq.clone()
            stack.enter_context(patch.object(module, "rope_type", "default"))
            stack.enter_context(patch.dict(module._buffers, inv_freq=traced))
            if kind == "longrope":
                limits.short_tokens = module.config.rope_parameters["original_max_position_embeddings"]
                long, _ = ROPE_INIT_FUNCTIONS[kind](module.config, seq_len=limits.short_tokens + 1)
                limits.frequencies[id(traced)] = (traced.clone(), long.to(traced))
            else:
                limits.add(module.original_max_seq_len, f"its rope of type '{kind}' changes its frequencies there")
    return limits
