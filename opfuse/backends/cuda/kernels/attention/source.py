"""Writes the options of a kernel.attention as a C++ `Spec`."""

from collections.abc import Iterator
from itertools import count

from opfuse.backends.cuda.codegen import flags, instance, struct
from opfuse.dialects import kernel
from opfuse.dialects.values import element
from opfuse.support.elements import I1


def attention_source(op: kernel.AttentionOp) -> str:
    options = flags(
        CAUSAL=op.option("causal"),
        TOP_LEFT=op.option("causal") == "top_left",
        CAUSAL_FILL=op.causal_fill is not None,
        TREE="parents" in op.extras(),
        WINDOWED=op.option("window"),
        ROPE=op.option("rope_theta"),
    )
    is_dense = op.key_layout() == "dense"
    members = [
        f"using T = {element(op.q)};",
        f"using ScoreOperands = {instance('Types', *map(element, op.operands[3:] if is_dense else ()))};",
        f"static constexpr KeyLayout LAYOUT = {op.key_layout().upper()};",
        *options,
        "template <class Ops> static DEV void modify(Ops ops) {",
        *(f"  ops.{call};" for call in _score_op_calls(op)),
        "}",
    ]
    return struct("Spec", op, members)


def _score_op_calls(op: kernel.AttentionOp) -> Iterator[str]:
    """Yields the calls to `ScoreOps` of score_ops.cuh, starting with the one that applies the scale."""
    operands = count()
    names = op.option("score_ops")
    if names is None:
        mask = op.extras().get("mask")
        names = ["softcap"] if op.softcap is not None else []
        names += [] if mask is None else ["mask" if element(mask) is I1 else "add"]
    if not names or names[0] not in ("softcap", "add"):  # these two apply the scale at no extra cost
        yield "scale()"
    for position, name in enumerate(names):
        factor = "1" if position else "ops.p.scale"
        if name == "softcap":
            is_fast = 1e-3 <= op.option("softcap") <= 1e3 and abs(op.option("scale", 1)) < 1e20
            yield f"template softcap<{str(is_fast).lower()}>({factor})"
            continue
        index = next(operands)
        if name == "mask":
            yield f"template select<{index}, true>()"
        elif name in ("where", "masked_fill"):
            yield f"template {instance('select', index, name == 'where')}(ops.template scalar<{next(operands)}>())"
        else:
            yield f"template {name}<{index}>({factor if name == 'add' else ''})"
