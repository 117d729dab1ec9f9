"""Splits an ATen graph into programs that opfuse compiles, and the ops between them that stay in torch."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import count, filterfalse
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opfuse.frontends.torch.convolution_layout import as_channels_last, convolves_channels_last, may_be_channels_last
from opfuse.frontends.torch.dump import saving
from opfuse.frontends.torch.layouts import channels_last_order
from opfuse.frontends.torch.nodes import (
    SIDE_EFFECT,
    example,
    has_side_effect,
    is_assertion,
    is_collective,
    is_getitem,
    is_input_update,
    is_mutation,
    is_supported_tensor,
    is_view,
    size_expression,
    tensors_of,
)
from opfuse.frontends.torch.strides import memory_order, restore_strides
from opfuse.frontends.torch.translation import Translation, is_rematerialized
from opfuse.passes.importing.builder import Unsupported
from opfuse.text.module import Module

# It takes the module, its device, and the nodes that the module computes as matrix products.
Compiler = Callable[[Module, torch.device, list[Node]], Callable[..., Sequence[Any]]]

# A program puts its results on the device of its first argument, so each takes an empty tensor on its device first.
_DEVICE_ARGUMENT = Graph().placeholder("device")
_DEVICE_ARGUMENT.meta["val"] = torch.empty(0, dtype=torch.int8, device="meta")


def _readers(node: Node) -> Iterator[Node]:
    """Yields the ops that read the node's data, directly or through views."""
    waiting, seen = [node], {node}
    while waiting:
        users = [user for user in waiting.pop().users if user not in seen]
        seen.update(users)
        waiting += filter(is_rematerialized, users)
        yield from filterfalse(is_rematerialized, users)


class Partition:
    """Splits a graph greedily: it visits the ops in order, and adds each translatable one to the pending program.

    That program ends when an op that stays in torch needs one of its results, or has a side effect. A program never
    returns a view: it returns the base, and torch takes the view again, so that the two alias.

    `report` is called with each op that opfuse cannot translate, and the reason.
    """

    def __init__(self, source: GraphModule, compile: Compiler, report: Callable[[Node, str], None]) -> None:
        self._source, self._compile, self._report = source, saving(compile), report
        self._graph = Graph()
        self._in_torch: dict[Node, Node] = {}  # maps a node of the source graph to its value in the new one
        self._channels_last: dict[Node, Node] = {}  # the same, where programs read a value in that order instead
        self._handled: set[Node] = set()
        self._assertions: list[Node] = []  # those that read the pending program's results, and run after it
        self._has_gpu = any(each.is_cuda for node in source.graph.nodes for each in tensors_of(node))
        self._start_program(None)

    def _start_program(self, device: torch.device | None) -> None:
        self._translation, self._device = Translation(self._in_torch, self._channels_last), device
        self._translation.argument(_DEVICE_ARGUMENT)
        self._program_nodes: dict[Node, None] = {}

    def run(self) -> GraphModule:
        """Returns a graph that calls the compiled programs and the remaining ops."""
        for node in self._source.graph.nodes:
            if node not in self._handled and not is_rematerialized(node) and not self._add_to_program(node):
                self._leave_in_torch(node)
            self._handled.add(node)
        for node in self._channels_last:
            if not self._in_torch[node].users:
                self._graph.erase_node(self._in_torch[node])
        return GraphModule(self._source, self._graph)

    def _leave_in_torch(self, node: Node) -> None:
        if is_assertion(node) and self._needs_program(node):
            self._assertions.append(node)
            return
        if node.op == "output" or has_side_effect(node) or self._needs_program(node):
            self._finish_program()
        if is_mutation(node) and not is_input_update(node):
            for operand in node.all_input_nodes:
                self._copy_earlier_views(operand)
        if convolves_channels_last(node):
            x, weight, *options = node.args
            operands = (self._graph.call_function(as_channels_last, (self._operand(x),)), self._operand(weight))
            call = self._graph.call_function(node.target, (*operands, *map_arg(options, self._copy)))
            self._keep_channels_last(node, call)
        elif node not in self._handled:  # the program may have performed this input update
            self._copy(node)

    def _keep_channels_last(self, node: Node, value: Node) -> None:
        """Records a channels-last value for a row-major node. Its row-major copy is erased unless torch reads it."""
        self._channels_last[node], self._in_torch[node] = value, self._graph.call_method("contiguous", (value,))

    def _operand(self, node: Node) -> Node:
        """Returns the node's value in the new graph, for a reader that takes any strides."""
        return self._channels_last.get(node) or self._copy(node)

    def _copy_earlier_views(self, node: Node) -> None:
        """Appends the views and sizes of the node that are still needed, before an op such as `set_` changes it."""
        for user in node.users:
            if user in self._handled and is_rematerialized(user) and not self._handled.issuperset(_readers(user)):
                self._copy(user)

    def _add_to_program(self, node: Node) -> bool:
        """Translates the node into the pending program, and returns whether that was possible."""
        if is_getitem(node) or (device := self._device_for(node)) is None:
            return False
        if self._device != device:
            self._finish_program()
            self._device = device
        try:
            self._translation.add(node)
        except Unsupported as error:
            self._report(node, str(error))
            return False
        self._program_nodes[node] = None
        for result in filter(is_getitem, node.users):  # now, since the program may end before they are visited
            self._translation.add(result)
            self._program_nodes[result] = None
            self._handled.add(result)
        return True

    def _device_for(self, node: Node) -> torch.device | None:
        """Returns the device of the program that would run the node, or None if the node must stay in torch.

        Mutations, stream ops, transfers, collectives, assertions, and the CPU ops of a GPU graph stay. A GPU op with a
        CPU operand of rank 0 is not a transfer: eager mode allows it too.
        """
        results = tensors_of(node)
        if node.op != "call_function" or is_collective(node) or is_mutation(node) or SIDE_EFFECT in node.meta:
            return None
        if not results:
            if node.users and node.target is not torch.ops.aten._local_scalar_dense.default:  # a transfer to the host
                self._report(node, "")
            return None
        device = results[0].device
        operands = [each for source in node.all_input_nodes for each in tensors_of(source)]
        is_transfer = any(each.device != device and (each.ndim or each.is_cuda) for each in operands)
        return device if device.type == ("cuda" if self._has_gpu else "cpu") and not is_transfer else None

    def _needs_program(self, node: Node) -> bool:
        """Returns whether the node reads a result of the pending program."""
        waiting, seen = [node], {node}
        while waiting:
            sources = [each for each in waiting.pop().all_input_nodes if each not in seen]
            seen.update(sources)
            waiting += filter(is_rematerialized, sources)
        return any(each in self._program_nodes for each in seen - {node})

    def _copy(self, node: Node) -> Node:
        """Returns the node's counterpart in the new graph, and appends it if there is none yet."""
        if node not in self._in_torch:
            self._in_torch[node] = self._graph.node_copy(node, self._copy)
        return self._in_torch[node]

    def _node_for_symbol(self, symbol: Any) -> Node | None:
        """Returns a node of the new graph whose value is the size symbol, or None."""
        for node, copy in self._in_torch.items():
            if isinstance(example(node), torch.SymInt) and size_expression(example(node)) == symbol:
                return copy
        for node in self._in_torch:
            sizes = map(size_expression, example(node).shape if is_supported_tensor(example(node)) else ())
            if axes := [axis for axis, size in enumerate(sizes) if size == symbol]:
                return self._graph.call_method("size", (self._operand(node), axes[0]))
        return None

    def _input_updates(self) -> dict[Node, Node]:
        """Returns the `copy_` ops that the pending program can perform itself, by the input that each one writes.

        Nothing may still need that input's old contents: no later op, no view in torch, and no collective, which
        reads its operand asynchronously.
        """

        def has_finished(reader: Node) -> bool:
            return reader in self._handled and not is_view(reader) and not is_collective(reader)

        readers = (reader for node in self._program_nodes for reader in _readers(node))
        return {
            update.args[0]: update
            for update in filter(is_input_update, readers)
            if update.args[0].op == "placeholder"
            and all(is_supported_tensor(each) and each.device == self._device for each in map(example, update.args[:2]))
            and all(each is update or has_finished(each) for each in _readers(update.args[0]))
        }

    def _finish_program(self) -> None:
        """Compiles the pending program, and appends a call of it to the new graph."""
        translation, device, updates = self._translation, self._device, self._input_updates()
        inside = {*self._program_nodes, *updates.values()}
        outputs = [node for node in self._program_nodes if not inside.issuperset(_readers(node))]
        self._start_program(None)
        if device is None or not (outputs or updates):
            return
        moved = {
            node: channels_last_order(example(node).ndim)
            for node in outputs
            if (translation.is_channels_last(node) or any(map(convolves_channels_last, set(node.users) - inside)))
            and may_be_channels_last(node)
        }
        values = [translation.transposed(node, moved.get(node) or memory_order(example(node))) for node in outputs]
        new_values = {target: update.args[1] for target, update in updates.items()}
        module, donated = translation.finish(values, new_values, {_DEVICE_ARGUMENT: "device"})
        arguments = map(self._operand, translation.inputs[1:])
        call = self._graph.call_function(self._compile(module, device, translation.products), tuple(arguments))
        results = (self._graph.call_function(operator.getitem, (call, number)) for number in count())
        for target, result in zip(dict.fromkeys([*donated, *updates]), results, strict=False):
            if target not in donated:
                self._graph.call_function(torch.ops.aten.copy_.default, (self._copy(target), result))
            self._in_torch[updates[target]] = self._copy(target)
            self._handled.add(updates[target])
        for node, result in zip(outputs, results, strict=False):
            if node in moved:
                self._keep_channels_last(node, self._graph.call_function(torch.movedim, (result, -1, 1)))
            else:
                self._in_torch[node] = restore_strides(self._graph, result, example(node), self._node_for_symbol)
        while self._assertions:
            self._copy(self._assertions.pop(0))
