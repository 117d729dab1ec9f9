"""Writes the dataflow graph in Graphviz's DOT language, with a cluster for each kernel."""

from collections.abc import Sequence
from itertools import pairwise

from opfuse.text.graph import COLORS, Node


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines if line)
    return '"' + "\\n".join(escaped) + '"'


def to_dot(nodes: Sequence[Node]) -> str:
    lines = [
        "compound=true;",
        'graph [fontname="Helvetica", fontsize=11, style="rounded,filled"];',
        'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", height=0.3];',
    ]
    numbers = {node: number for number, node in enumerate(nodes)}
    for node, number in numbers.items():
        fill, outline = COLORS[node.kind]
        style = f'label={_quoted(node.label, node.detail)}, fillcolor="{fill}", color="{outline}"'
        if node.parts:
            names = [f"n{number}_{position}" for position in range(len(node.parts))]
            lines += [f"subgraph cluster_{number} {{", f"  graph [{style}];"]
            lines += (
                f'  {name} [label={_quoted(part)}, fillcolor="white"];'
                for name, part in zip(names, node.parts, strict=True)
            )
            lines += [*(f"  {first} -> {second};" for first, second in pairwise(names)), "}"]
        else:
            lines.append(f"n{number}_0 [{style}];")
        for source in node.inputs:
            ends = [
                f"{end}=cluster_{numbers[each]}" for end, each in (("ltail", source), ("lhead", node)) if each.parts
            ]
            tail = f"n{numbers[source]}_{max(len(source.parts) - 1, 0)}"
            lines.append(f"{tail} -> n{number}_0{' [' + ', '.join(ends) + ']' if ends else ''};")
    return "\n".join(["digraph program {", *(f"  {line}" for line in lines), "}\n"])
