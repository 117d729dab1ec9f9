"""Cuts a graph into programs for opfuse, and the ops between them that stay in torch."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opfuse.frontends.torch.nodes import (
    example,
    is_collective,
    is_held_by_opfuse,
    is_part,
    is_view,
    name_of,
    tensors_of,
)
from opfuse.frontends.torch.translation import Translation, is_free
from opfuse.passes.importing.builder import Unsupported
from opfuse.text.module import Module

Compiler = Callable[[Module, torch.device], Callable[..., Sequence[Any]]]
_UPDATE = "aten.copy_.default"

# Results are placed like the first argument, so each program first takes an empty tensor on its device.
_LEADER = Graph().placeholder("device")
_LEADER.meta["val"] = torch.empty(0, dtype=torch.int8, device="meta")


def _readers(node: Node) -> Iterator[Node]:
    """The ops that do any work on it, or on a view of it."""
    for user in node.users:
        yield from _readers(user) if is_free(user) else [user]


class Partition:
    """Goes through the ops in order. A program grows until an op that stays in torch needs one of its results.

    Views never cross from a program to torch: torch makes them again from their base, so that they alias it.
    """

    def __init__(self, source: GraphModule, compile: Compiler, report: Callable[[Node, str], None]) -> None:
        self._source, self._compile, self._report = source, compile, report
        self._graph = Graph()
        self._in_torch: dict[Node, Node] = {}
        self._done: set[Node] = set()
        self._assertions: list[Node] = []  # they can wait until the program that they ask about has ended
        self._has_gpu = any(each.is_cuda for node in source.graph.nodes for each in tensors_of(node))
        self._start_program(None)

    def _start_program(self, device: torch.device | None) -> None:
        self._translation, self._device = Translation(self._in_torch), device
        self._translation.argument(_LEADER)
        self._members: dict[Node, None] = {}

    def run(self) -> GraphModule:
        for node in self._source.graph.nodes:
            if node not in self._done and not is_free(node) and not self._joins_program(node):
                is_ordered = node.op == "output" or name_of(node) == _UPDATE
                if name_of(node).startswith("aten._assert") and self._needs_program(node):
                    self._assertions.append(node)
                    continue
                if is_ordered or self._needs_program(node):
                    self._finish_program()
                if node not in self._done:
                    self._copy(node)
            self._done.add(node)
        return GraphModule(self._source, self._graph)

    def _joins_program(self, node: Node) -> bool:
        if is_part(node) or (device := self._device_for(node)) is None:
            return False
        if self._device != device:
            self._finish_program()
            self._device = device
        try:
            self._translation.add(node)
        except Unsupported as error:
            self._report(node, str(error))
            return False
        self._members[node] = None
        for part in filter(is_part, node.users):  # before anything can end the program
            self._translation.add(part)
            self._members[part] = None
            self._done.add(part)
        return True

    def _device_for(self, node: Node) -> torch.device | None:
        """None for what is torch's business: transfers, collectives, assertions, and the host's share of the work."""
        results = tensors_of(node)
        if node.op != "call_function" or is_collective(node) or name_of(node) == _UPDATE:
            return None
        if not results:
            if node.users:
                self._report(node, "")
            return None
        device = results[0].device
        operands = [each for source in node.all_input_nodes for each in tensors_of(source)]
        is_transfer = any(each.device != device and (each.ndim or each.is_cuda) for each in operands)
        return device if device.type == ("cuda" if self._has_gpu else "cpu") and not is_transfer else None

    def _needs_program(self, node: Node) -> bool:
        return any(
            each in self._members or (is_free(each) and self._needs_program(each)) for each in node.all_input_nodes
        )

    def _copy(self, node: Node) -> Node:
        if node not in self._in_torch:
            self._in_torch[node] = self._graph.node_copy(node, self._copy)
        return self._in_torch[node]

    def _updates(self) -> dict[Node, Node]:
        """The ops that store this program's values in inputs whose old contents nothing needs any more, by input."""
        readers = (reader for member in self._members for reader in _readers(member))
        return {
            update.args[0]: update
            for update in readers
            if name_of(update) == _UPDATE
            and update.args[0].op == "placeholder"
            and all(
                is_held_by_opfuse(example(each)) and example(each).device == self._device for each in update.args[:2]
            )
            and all(each is update or (each in self._done and not is_view(each)) for each in _readers(update.args[0]))
        }

    def _finish_program(self) -> None:
        translation, device, updates = self._translation, self._device, self._updates()
        inside = {*self._members, *updates.values()}
        outputs = [node for node in self._members if not inside.issuperset(_readers(node))]
        self._start_program(None)
        if device is None or not (outputs or updates):
            return
        ordered = [translation.in_memory_order(node) for node in outputs]
        new_values = {target: update.args[1] for target, update in updates.items()}
        module, donated = translation.finish([value for value, _ in ordered], new_values, {_LEADER: "device"})
        call = self._graph.call_function(self._compile(module, device), tuple(map(self._copy, translation.inputs[1:])))
        results = (self._graph.call_function(operator.getitem, (call, number)) for number in count())
        for target, result in zip(dict.fromkeys([*donated, *updates]), results, strict=False):
            if target not in donated:
                self._graph.call_function(torch.ops.aten.copy_.default, (self._copy(target), result))
            self._in_torch[updates[target]] = self._copy(target)
            self._done.add(updates[target])
        for node, (_, order), result in zip(outputs, ordered, results, strict=False):
            back = sorted(order, key=order.__getitem__)
            self._in_torch[node] = (
                result if back == sorted(back) else self._graph.call_function(torch.permute, (result, back))
            )
        while self._assertions:
            self._copy(self._assertions.pop(0))
