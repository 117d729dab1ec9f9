"""Writes the options of a kernel.attention as a C++ `Spec`."""

from opfuse.backends.cuda.codegen import flags, struct
from opfuse.dialects import kernel
from opfuse.dialects.values import element


def attention_source(op: kernel.AttentionOp) -> str:
    mask = op.extras().get("mask")
    types = [f"using T = {element(op.q)};", f"using Mask = {'void' if mask is None else element(mask)};"]
    options = flags(
        CAUSAL=op.option("causal"),
        TOP_LEFT=op.option("causal") == "top_left",
        TREE="parents" in op.extras(),
        WINDOWED=op.option("window"),
        CAPPED=op.option("softcap"),
        ROPE=op.option("rope_theta"),
    )
    return struct("Spec", op, [*types, f"static constexpr KeyLayout LAYOUT = {op.key_layout().upper()};", *options])
