"""An FX graph as lists, numbers and strings, which JSON can hold."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

PROGRAM = "opfuse_program"  # the name of each function that calls a compiled program

_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)


class NotPlain(Exception):
    """The graph holds an object that has no name."""


def to_plain(graph: Graph) -> list[Any]:
    """Returns the nodes without their `meta`, and with no word on which programs they call."""
    return [[node.name, node.op, _target(node), _plain(node.args), _plain(node.kwargs)] for node in graph.nodes]


def from_plain(listed: Sequence[Any], programs: Iterator[Callable[..., Any]]) -> Graph:
    """Returns the graph. `programs` are those that it calls, in order."""
    graph, nodes = Graph(), dict[str, Node]()

    def value(plain: Any) -> Any:
        if not isinstance(plain, list):
            return plain
        kind, *parts = plain
        if kind == "node":
            return nodes[parts[0]]
        return _BUILDERS[kind](*map(value, parts))

    for name, op, target, args, kwargs in listed:
        if op == "call_function":
            target = _resolve(*target) if target else next(programs)
        nodes[name] = graph.create_node(op, target, value(args), value(kwargs), name)
    return graph


def _target(node: Node) -> Any:
    if isinstance(target := node.target, str):
        return target
    if isinstance(target, torch._ops.OpOverload):
        return ["torch", f"ops.{target}"]
    if isinstance(target, torch._ops.HigherOrderOperator):
        path = "torch", f"ops.higher_order.{target.name()}"
    elif (name := getattr(target, "__name__", "")) == PROGRAM:
        return None
    else:
        path = getattr(target, "__module__", ""), name
    if _resolve(*path) is not target:
        raise NotPlain(_name(target))
    return path


def _name(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _resolve(module: str, path: str) -> Any:
    return reduce(lambda holder, name: getattr(holder, name, None), path.split("."), sys.modules.get(module))


def _plain(value: Any) -> Any:
    if isinstance(value, Node):
        return ["node", value.name]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *map(_plain, value)]
    if isinstance(value, dict):
        return ["dict", *map(_plain, value.items())]
    if isinstance(value, slice):
        return ["slice", *map(_plain, (value.start, value.stop, value.step))]
    if isinstance(value, (*_NAMED_IN_TORCH, torch.device)):
        return ["device" if isinstance(value, torch.device) else "torch", str(value).removeprefix("torch.")]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    raise NotPlain(_name(value))


_BUILDERS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "dict": lambda *items: dict(items),
    "slice": slice,
    "complex": complex,
    "device": torch.device,
    "torch": lambda name: getattr(torch, name),
}
