"""Draws the dataflow graph as SVG, with a layered (Sugiyama) layout that needs no Graphviz."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import pairwise
from statistics import fmean

from opfuse.text.graph import COLORS, Node

_GAP, _LAYER_GAP, _MARGIN = 16, 26, 12  # between neighbours, between layers, and around the picture
_LETTER, _LINE, _PART = 7.3, 15, 22  # a character's width, and the heights of a text line and of a fused op
_SWEEPS = 12
_LONGEST_ROUTED = 40  # an arrow over more layers than this goes straight, behind the boxes


@dataclass(eq=False)
class _Vertex:
    """A node's box or, without a node, a dummy vertex where an edge crosses a layer."""

    node: Node | None
    layer: int
    width: float = 0
    height: float = 0
    x: float = 0  # of the middle
    y: float = 0  # of the top
    above: list["_Vertex"] = field(default_factory=list)
    below: list["_Vertex"] = field(default_factory=list)


def _layers(nodes: Sequence[Node]) -> dict[Node, int]:
    """Returns each node's layer: the last that its users allow, so that weights sit next to the kernel using them."""
    heights = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):
        for source in node.inputs:
            heights[source] = max(heights[source], heights[node] + 1)
    top = max(heights.values(), default=0)
    return {node: top - height for node, height in heights.items()}


def _layered_graph(nodes: Sequence[Node]) -> tuple[list[list[_Vertex]], list[list[_Vertex]]]:
    """Returns the vertices of each layer, and the path of each edge."""
    boxes = {}
    for node, layer in _layers(nodes).items():
        letters = max(len(node.label), 0.85 * len(node.detail), *(len(part) + 2 for part in node.parts))
        boxes[node] = _Vertex(
            node, layer, letters * _LETTER + 18, 10 + _LINE * (1 + bool(node.detail)) + _PART * len(node.parts)
        )
    rows: dict[int, list[_Vertex]] = defaultdict(list)
    dummies: dict[tuple[Node, int], _Vertex] = {}  # shared by the edges from one source
    arrows = []
    for node, box in boxes.items():
        rows[box.layer].append(box)
        for source in node.inputs:
            between = range(boxes[source].layer + 1, box.layer)
            passed = [dummies.setdefault((source, layer), _Vertex(None, layer)) for layer in between[:_LONGEST_ROUTED]]
            arrows.append([boxes[source], *passed, box])
            for upper, lower in pairwise(arrows[-1]):
                if upper not in lower.above:
                    upper.below.append(lower)
                    lower.above.append(upper)
    for vertex in dummies.values():
        rows[vertex.layer].append(vertex)
    return [rows[layer] for layer in sorted(rows)], arrows


def _place_layer(row: list[_Vertex], downwards: bool) -> None:
    """Sorts a layer by the barycentre of each vertex's neighbours, and moves each as close to that as fits."""
    wanted = {
        vertex: fmean(other.x for other in (vertex.above if downwards else vertex.below) or vertex.below or [vertex])
        for vertex in row
    }
    row.sort(key=wanted.__getitem__)
    offsets, edge = [], 0.0
    for vertex in row:
        offsets.append(edge + vertex.width / 2)
        edge += vertex.width + _GAP
    groups: list[list[float]] = []  # vertices that would overlap move as a group, by their mean offset
    for vertex, offset in zip(row, offsets, strict=True):
        groups.append([wanted[vertex] - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = [shift for group in groups for shift in [fmean(group)] * len(group)]
    for vertex, offset, shift in zip(row, offsets, shifts, strict=True):
        vertex.x = offset + shift


def _lay_out(rows: list[list[_Vertex]]) -> tuple[float, float]:
    """Positions every vertex, and returns the picture's width and height."""
    for sweep in range(_SWEEPS + 1):
        for row in rows if sweep % 2 else reversed(rows):
            _place_layer(row, downwards=bool(sweep % 2))
    vertices = [vertex for row in rows for vertex in row]
    left = min((vertex.x - vertex.width / 2 for vertex in vertices), default=0) - _MARGIN
    top = float(_MARGIN)
    for row in rows:
        tallest = max(vertex.height for vertex in row)
        for vertex in row:
            vertex.x -= left
            vertex.height = vertex.height or tallest
            vertex.y = top + (tallest - vertex.height) / 2
        top += tallest + _LAYER_GAP
    right = max((vertex.x + vertex.width / 2 for vertex in vertices), default=0)
    return right + _MARGIN, max(top - _LAYER_GAP, 0) + _MARGIN


def _arrow(path: Sequence[_Vertex]) -> str:
    target = path[-1]
    order = sorted(target.above, key=lambda vertex: vertex.x).index(path[-2])
    landing = target.x + target.width * ((order + 1) / (len(target.above) + 1) - 0.5)
    x, y = path[0].x, path[0].y + path[0].height
    steps = [f"M{x:.0f},{y:.0f}"]
    for vertex in path[1:]:
        next_x, next_y = (landing, vertex.y - 6) if vertex is target else (vertex.x, vertex.y)
        middle = (y + next_y) / 2
        steps.append(f"C{x:.0f},{middle:.0f} {next_x:.0f},{middle:.0f} {next_x:.0f},{next_y:.0f}")
        x, y = next_x, vertex.y - 1 if vertex is target else vertex.y + vertex.height
        steps.append(f"V{y:.0f}")
    head = f'<path d="M{x - 3.5:.1f},{y - 6:.0f}h7l-3.5,7z" fill="#6b7580"/>'
    return f'<path d="{" ".join(steps)}" fill="none" stroke="#6b7580"/>{head}'


def _box(vertex: _Vertex, node: Node) -> list[str]:
    fill, outline = COLORS[node.kind]

    def rectangle(inset: float, y: float, height: float, color: str) -> str:
        left, width = vertex.x - vertex.width / 2 + inset, vertex.width - 2 * inset
        place = f'x="{left:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
        return f'<rect {place} rx="6" fill="{color}" stroke="{outline}"/>'

    def text(words: str, y: float, style: str = "") -> str:
        return f'<text x="{vertex.x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'

    shapes = [
        rectangle(0, vertex.y, vertex.height, fill),
        text(node.label, vertex.y + 16, ' font-weight="bold"' * bool(node.parts)),
    ]
    for position, part in enumerate(node.parts):
        y = vertex.y + 8 + _LINE + position * _PART
        shapes += [rectangle(8, y, _PART - 4, "#ffffff"), text(part, y + 13)]
    if node.detail:
        shapes.append(text(node.detail, vertex.y + vertex.height - 8, ' font-size="10" fill="#55606c"'))
    return shapes


def to_svg(nodes: Sequence[Node]) -> str:
    rows, arrows = _layered_graph(nodes)
    width, height = _lay_out(rows)
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    font = (
        'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12" text-anchor="middle" fill="#1c2430"'
    )
    shapes = [shape for row in rows for vertex in row if vertex.node for shape in _box(vertex, vertex.node)]
    background = '<rect width="100%" height="100%" fill="#ffffff"/>'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, background, *map(_arrow, arrows), *shapes, "</svg>\n"])
