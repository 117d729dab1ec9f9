"""The route-attention pass."""

from opfuse.passes.attention import attention_masks, repeated_heads, score_ops, spelled_attention  # noqa: F401 (for rules)
from opfuse.passes.common.base import RulePass


class RouteAttention(RulePass):
    """Sends the attention ops, and matmul-softmax-matmul spelled out, to kernel.attention."""

    name = "route-attention"
    RULES = ("route_attention.rules",)
