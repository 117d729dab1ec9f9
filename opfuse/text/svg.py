"""The graph as a picture, laid out in layers here so that it needs no Graphviz."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import pairwise
from statistics import fmean

from opfuse.text.graph import COLORS, Node

_GAP, _RISE, _MARGIN = 16, 26, 12  # between neighbours, between layers, and around it all
_LETTER, _LINE, _PART = 7.3, 15, 22  # a letter's width, and the heights of a line and of an absorbed op
_SWEEPS = 12
_LONGEST_ROUTED = 40  # an arrow over more layers than this goes straight, behind the boxes


@dataclass(eq=False)
class _Spot:
    """A node's box or, with no node, the place where an arrow crosses a layer."""

    node: Node | None
    layer: int
    width: float = 0
    height: float = 0
    x: float = 0  # of the middle
    y: float = 0  # of the top
    above: list["_Spot"] = field(default_factory=list)
    below: list["_Spot"] = field(default_factory=list)


def _layers(nodes: Sequence[Node]) -> dict[Node, int]:
    """Each node as low as its readers allow, so that weights sit beside the kernel that reads them."""
    heights = dict.fromkeys(nodes, 0)
    for node in reversed(nodes):
        for source in node.inputs:
            heights[source] = max(heights[source], heights[node] + 1)
    top = max(heights.values(), default=0)
    return {node: top - height for node, height in heights.items()}


def _spots(nodes: Sequence[Node]) -> tuple[list[list[_Spot]], list[list[_Spot]]]:
    """The spots of each layer, and those that each arrow passes through."""
    boxes = {}
    for node, layer in _layers(nodes).items():
        letters = max(len(node.label), 0.85 * len(node.detail), *(len(part) + 2 for part in node.parts))
        boxes[node] = _Spot(
            node, layer, letters * _LETTER + 18, 10 + _LINE * (1 + bool(node.detail)) + _PART * len(node.parts)
        )
    rows: dict[int, list[_Spot]] = defaultdict(list)
    crossings: dict[tuple[Node, int], _Spot] = {}  # arrows from one source share theirs
    arrows = []
    for node, box in boxes.items():
        rows[box.layer].append(box)
        for source in node.inputs:
            between = range(boxes[source].layer + 1, box.layer)
            passed = [crossings.setdefault((source, layer), _Spot(None, layer)) for layer in between[:_LONGEST_ROUTED]]
            arrows.append([boxes[source], *passed, box])
            for upper, lower in pairwise(arrows[-1]):
                if upper not in lower.above:
                    upper.below.append(lower)
                    lower.above.append(upper)
    for spot in crossings.values():
        rows[spot.layer].append(spot)
    return [rows[layer] for layer in sorted(rows)], arrows


def _settle(row: list[_Spot], downwards: bool) -> None:
    """Orders a row by where its neighbours are, and puts each spot as near to that as the others allow."""
    wanted = {
        spot: fmean(other.x for other in (spot.above if downwards else spot.below) or spot.below or [spot])
        for spot in row
    }
    row.sort(key=wanted.__getitem__)
    offsets, edge = [], 0.0
    for spot in row:
        offsets.append(edge + spot.width / 2)
        edge += spot.width + _GAP
    runs: list[list[float]] = []  # spots that touch move together, by their mean wish
    for spot, offset in zip(row, offsets, strict=True):
        runs.append([wanted[spot] - offset])
        while len(runs) > 1 and fmean(runs[-2]) > fmean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    shifts = [shift for run in runs for shift in [fmean(run)] * len(run)]
    for spot, offset, shift in zip(row, offsets, shifts, strict=True):
        spot.x = offset + shift


def _lay_out(rows: list[list[_Spot]]) -> tuple[float, float]:
    """Gives every spot its place, and returns the picture's size."""
    for sweep in range(_SWEEPS + 1):
        for row in rows if sweep % 2 else reversed(rows):
            _settle(row, downwards=bool(sweep % 2))
    spots = [spot for row in rows for spot in row]
    left = min((spot.x - spot.width / 2 for spot in spots), default=0) - _MARGIN
    top = float(_MARGIN)
    for row in rows:
        tallest = max(spot.height for spot in row)
        for spot in row:
            spot.x -= left
            spot.height = spot.height or tallest
            spot.y = top + (tallest - spot.height) / 2
        top += tallest + _RISE
    return max((spot.x + spot.width / 2 for spot in spots), default=0) + _MARGIN, max(top - _RISE, 0) + _MARGIN


def _arrow(path: Sequence[_Spot]) -> str:
    target = path[-1]
    order = sorted(target.above, key=lambda spot: spot.x).index(path[-2])
    landing = target.x + target.width * ((order + 1) / (len(target.above) + 1) - 0.5)
    x, y = path[0].x, path[0].y + path[0].height
    steps = [f"M{x:.0f},{y:.0f}"]
    for spot in path[1:]:
        next_x, next_y = (landing, spot.y - 6) if spot is target else (spot.x, spot.y)
        middle = (y + next_y) / 2
        steps.append(f"C{x:.0f},{middle:.0f} {next_x:.0f},{middle:.0f} {next_x:.0f},{next_y:.0f}")
        x, y = next_x, spot.y - 1 if spot is target else spot.y + spot.height
        steps.append(f"V{y:.0f}")
    head = f'<path d="M{x - 3.5:.1f},{y - 6:.0f}h7l-3.5,7z" fill="#6b7580"/>'
    return f'<path d="{" ".join(steps)}" fill="none" stroke="#6b7580"/>{head}'


def _box(spot: _Spot, node: Node) -> list[str]:
    fill, outline = COLORS[node.kind]

    def rectangle(inset: float, y: float, height: float, color: str) -> str:
        left, width = spot.x - spot.width / 2 + inset, spot.width - 2 * inset
        place = f'x="{left:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
        return f'<rect {place} rx="6" fill="{color}" stroke="{outline}"/>'

    def text(words: str, y: float, style: str = "") -> str:
        return f'<text x="{spot.x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'

    shapes = [
        rectangle(0, spot.y, spot.height, fill),
        text(node.label, spot.y + 16, ' font-weight="bold"' * bool(node.parts)),
    ]
    for position, part in enumerate(node.parts):
        y = spot.y + 8 + _LINE + position * _PART
        shapes += [rectangle(8, y, _PART - 4, "#ffffff"), text(part, y + 13)]
    if node.detail:
        shapes.append(text(node.detail, spot.y + spot.height - 8, ' font-size="10" fill="#55606c"'))
    return shapes


def to_svg(nodes: Sequence[Node]) -> str:
    rows, arrows = _spots(nodes)
    width, height = _lay_out(rows)
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    font = (
        'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12" text-anchor="middle" fill="#1c2430"'
    )
    shapes = [shape for row in rows for spot in row if spot.node for shape in _box(spot, spot.node)]
    background = '<rect width="100%" height="100%" fill="#ffffff"/>'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
            background,
            *map(_arrow, arrows),
            *shapes,
            "</svg>\n",
        ]
    )
