"""Builds the dataflow graph that the DOT and SVG writers draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from opfuse.dialects import kernel, launch, opf
from opfuse.dialects.values import is_tensor, splat

# The fill and outline colours of each kind of node.
COLORS = {
    "argument": ("#ffffff", "#8a94a0"),
    "view": ("#f4f5f7", "#b4bcc6"),
    "op": ("#ffffff", "#4a5562"),
    "gemm": ("#dbe9ff", "#2f66c4"),
    "attention": ("#ffe6cc", "#c46a12"),
    "scan": ("#dcf3df", "#2e8540"),
    "kernel": ("#ece4f8", "#7751b5"),
}
_MAX_LABEL = 48


@dataclass(eq=False)
class Node:
    label: str
    kind: str  # a key of COLORS
    detail: str = ""
    parts: Sequence[str] = ()  # the ops that were fused into a kernel
    inputs: list["Node"] = field(default_factory=list)


def _sanitized(text: str) -> str:
    """Returns a user's name as a label: truncated, and with unprintable characters replaced."""
    shown = "".join(character if character.isprintable() else "?" for character in text)
    return shown if len(shown) <= _MAX_LABEL else f"{shown[: _MAX_LABEL - 3]}..."


def _types(values: Sequence[SSAValue]) -> str:
    return _sanitized(", ".join(str(value.type).removeprefix("tensor<").removesuffix(">") for value in values))


def _node(op: Operation) -> Node:
    family = op.spec.data.FAMILY if isinstance(op, launch.RunOp) else op.name.partition(".")[2]
    kind = family if family in ("gemm", "attention", "scan") else "kernel"
    if isinstance(op, launch.RunOp):
        return Node(_sanitized(op.kernel.string_value()), kind, _types(op.written()))
    if isinstance(op, kernel.KernelOp):
        return Node(op.name, kind, _types(op.results), [_sanitized(origin.name) for origin in op.absorbed()])
    if isinstance(op, func.CallOp):
        return Node(_sanitized(f"call @{op.callee.string_value()}"), "op", _types(op.results))
    if isinstance(op, func.ReturnOp):
        return Node("return", "argument")
    if op.name == "arith.constant":
        number = splat(op.results[0])
        return Node("constant" if number is None else f"{number:.4g}", "view", _types(op.results))
    return Node(op.name.removeprefix("opf."), "view" if isinstance(op, opf.ViewOp) else "op", _types(op.results))


def graph_of(functions: Sequence[func.FuncOp]) -> list[Node]:
    """Returns the nodes in topological order. It omits `index` computations, which would add clutter."""
    nodes: list[Node] = []
    for function in functions:
        prefix = f"@{function.sym_name.data} " if len(functions) > 1 else ""
        producers: dict[SSAValue, Node] = {}
        for argument in filter(is_tensor, function.args):
            label = _sanitized(f"{prefix}%{argument.name_hint or argument.index}")
            producers[argument] = Node(label, "argument", _types([argument]))
        nodes += producers.values()
        for op in function.body.block.ops:
            written = op.written() if isinstance(op, launch.RunOp) else list(filter(is_tensor, op.results))
            if (written or isinstance(op, func.ReturnOp)) and not isinstance(op, launch.AllocOp):
                node = _node(op)
                node.inputs = list(dict.fromkeys(producers[operand] for operand in op.operands if operand in producers))
                producers |= dict.fromkeys(written, node)
                nodes.append(node)
    return nodes
