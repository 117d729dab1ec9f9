"""The route-attention pass."""

from opfuse.passes.attention import inlining, masks, repeated_heads, scores, spelled_attention  # noqa: F401 (for rules)
from opfuse.passes.common.base import RulePass


class RouteAttention(RulePass):
    """Sends the attention ops, and matmul-softmax-matmul spelled out, to kernel.attention, and grows its regions."""

    name = "route-attention"
    RULES = ("route_attention.rules", "attention_regions.rules")
