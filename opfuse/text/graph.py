"""A program as boxes and arrows, for the pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from opfuse.dialects import kernel, launch, opf
from opfuse.dialects.values import is_tensor, splat

# Fill and outline.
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
    parts: Sequence[str] = ()  # the ops that a kernel absorbed
    inputs: list["Node"] = field(default_factory=list)


def _plain(text: str) -> str:
    """Names are the user's: they are cut short, and lose what no picture can show."""
    shown = "".join(character if character.isprintable() else "?" for character in text)
    return shown if len(shown) <= _MAX_LABEL else f"{shown[: _MAX_LABEL - 3]}..."


def _types(values: Sequence[SSAValue]) -> str:
    return _plain(", ".join(str(value.type).removeprefix("tensor<").removesuffix(">") for value in values))


def _node(op: Operation) -> Node:
    family = op.spec.data.FAMILY if isinstance(op, launch.RunOp) else op.name.partition(".")[2]
    kind = family if family in ("gemm", "attention", "scan") else "kernel"
    if isinstance(op, launch.RunOp):
        return Node(_plain(op.kernel.string_value()), kind, _types(op.written()))
    if isinstance(op, kernel.KernelOp):
        return Node(op.name, kind, _types(op.results), [_plain(origin.name) for origin in op.absorbed()])
    if isinstance(op, func.CallOp):
        return Node(_plain(f"call @{op.callee.string_value()}"), "op", _types(op.results))
    if isinstance(op, func.ReturnOp):
        return Node("return", "argument")
    if op.name == "arith.constant":
        number = splat(op.results[0])
        return Node("constant" if number is None else f"{number:.4g}", "view", _types(op.results))
    return Node(op.name.removeprefix("opf."), "view" if isinstance(op, opf.ViewOp) else "op", _types(op.results))


def graph_of(functions: Sequence[func.FuncOp]) -> list[Node]:
    """The nodes, each after its inputs. Sizes are left out: they would only add clutter."""
    nodes: list[Node] = []
    for function in functions:
        prefix = f"@{function.sym_name.data} " if len(functions) > 1 else ""
        made: dict[SSAValue, Node] = {
            argument: Node(_plain(f"{prefix}%{argument.name_hint or argument.index}"), "argument", _types([argument]))
            for argument in function.args
            if is_tensor(argument)
        }
        nodes += made.values()
        for op in function.body.block.ops:
            written = op.written() if isinstance(op, launch.RunOp) else list(filter(is_tensor, op.results))
            if (written or isinstance(op, func.ReturnOp)) and not isinstance(op, launch.AllocOp):
                node = _node(op)
                node.inputs = list(dict.fromkeys(made[operand] for operand in op.operands if operand in made))
                made |= dict.fromkeys(written, node)
                nodes.append(node)
    return nodes
