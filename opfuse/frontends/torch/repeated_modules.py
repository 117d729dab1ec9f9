"""Takes one of a model's identical layers through AOTAutograd, in place of all. That is half of torch's tracing time.

Each such call of a module in Dynamo's graph becomes one opaque op, and the module's nodes are lowered on their own.
AOTAutograd still sees all the inputs, outputs and mutations, so its runtime wrapper is the usual one. In the ATen graph
that it hands over, each opaque op is replaced by a copy of the lowered layer.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opfuse.frontends.torch.nodes import example, is_input_update, is_mutation, source_location

_FEWEST_CALLS, _FEWEST_NODES = 4, 10  # of one layer; lowering it on its own has a fixed cost
_HARMLESS = ("_log_api_usage_once", "setitem")  # they give no tensor, and change no global state
_AUTOCAST = {"_enter_autocast": 1, "_exit_autocast": -1}

# It lowers a graph with these inputs, and passes the ATen graph to a function whose result stands for it.
Lowering = Callable[[GraphModule, Sequence[Any], Callable[[GraphModule], GraphModule]], Callable[..., Any]]


class _OtherLayouts(Exception):
    """AOTAutograd found other strides for a layer's input than Dynamo did."""


@dataclass
class _Layer:
    graph: Graph  # functional; it returns its outputs, and then the new values of the inputs at `mutated`
    mutated: list[int]


_layers: WeakValueDictionary[int, _Layer] = WeakValueDictionary()
_numbers = count()


def _fake_layer(number: int, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    graph = _layers[number].graph
    if list(map(_layout, inputs)) != [_layout(example(node)) for node in graph.find_nodes(op="placeholder")]:
        raise _OtherLayouts
    return [_empty_like(example(node)) for node in graph.output_node().args[0]]


torch.library.define("opfuse::layer", "(int number, Tensor[] inputs) -> Tensor[]")
torch.library.register_fake("opfuse::layer", _fake_layer)
_LAYER = torch.ops.opfuse.layer.default


def lower_by_layers(
    module: GraphModule, examples: Sequence[Any], lower: Lowering, compile: Callable[[GraphModule], GraphModule]
) -> Callable[..., Any]:
    """Returns what `lower(module, examples, compile)` does."""
    original, layers = module.graph, dict[Node, tuple[_Call, int]]()
    kept = []  # `_layers` holds them only for as long as this does
    for calls in _repeated_calls(original):
        if (layer := _lowered(calls[0], lower)) is not None:
            kept.append(_layers.setdefault(number := next(_numbers), layer))
            layers |= {node: (call, number) for call in calls for node in call.nodes}
    if layers:
        module.graph = _outlined(original, layers)
        try:
            return lower(module, examples, lambda lowered: compile(_inlined(lowered)))
        except _OtherLayouts:
            pass
        finally:
            module.graph = original
    return lower(module, examples, compile)


def _traced(node: Node) -> Any:
    return node.meta.get("example_value")


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _is_plain(value: Any) -> bool:
    """Whether the value is a dense tensor with static sizes and no gradient."""
    if type(value) is not FakeTensor or value.layout is not torch.strided or value.is_nested or value.grad_fn:
        return False
    return all(type(each) is int for each in (*value.shape, *value.stride(), value.storage_offset()))


def _stands_alone(tensor: Any) -> bool:
    """Whether `_empty_like` gives a tensor just like it."""
    return _is_plain(tensor) and not (tensor.storage_offset() or tensor.is_neg() or tensor.is_conj())


def _share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    return len({each.untyped_storage()._cdata for each in tensors}) < len(tensors)


class _Call:
    """The nodes of one call of a module."""

    def __init__(self, nodes: list[Node]) -> None:
        inside = set(nodes)
        self.nodes = nodes
        self.inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]

    def form(self) -> Hashable:
        """Returns a value that is equal for calls that lower to the same ops, or None if it cannot be lowered alone."""
        inputs = list(map(_traced, self.inputs))
        if not all(map(_stands_alone, inputs)) or _share_memory(inputs):
            return None
        if not all(_is_plain(_traced(node)) for node in self.outputs):
            return None
        numbers = {node: number for number, node in enumerate([*self.inputs, *self.nodes])}
        operands = (repr(map_arg((node.args, node.kwargs), lambda x: {numbers[x]})) for node in self.nodes)
        steps = [(node.op, node.target, source_location(node), next(operands)) for node in self.nodes]
        return *steps, *((_layout(x), x.requires_grad) for x in inputs), *map(numbers.get, self.outputs)


def _ordinary_nodes(graph: Graph) -> Iterator[Node | None]:
    """Yields each op, or None for one that is not a plain op on tensors in the caller's own modes."""
    autocasts = 0
    for node in graph.nodes:
        name, value = getattr(node.target, "__name__", node.target), _traced(node)
        if node.op not in ("call_function", "call_method"):
            continue
        if name in _AUTOCAST or name == "_set_grad_enabled":
            autocasts += _AUTOCAST.get(name, 0)
            yield None
        elif value is None and name not in _HARMLESS:  # it may change a mode that is not known here
            return
        else:
            values = value if isinstance(value, list | tuple) else [] if value is None else [value]
            yield node if not autocasts and all(map(_is_plain, values)) else None


def _repeated_calls(graph: Graph) -> list[list[_Call]]:
    """Returns the sets of identical calls, at the outermost depth of the model that has any."""
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    has_gradients = torch.is_grad_enabled() or any(node.args[0] for node in switches)
    if has_gradients or len(graph.nodes) < _FEWEST_CALLS * _FEWEST_NODES:
        return []
    nodes = list(_ordinary_nodes(graph))
    stacks = [list(node.meta.get("nn_module_stack", ())) if node else [] for node in nodes]
    for depth in range(max(map(len, stacks), default=0)):
        alike: dict[Hashable, list[_Call]] = {}
        pairs = groupby(zip(nodes, stacks, strict=True), lambda pair: pair[1][depth : depth + 1])  # noqa: B023
        runs = [[node for node, _ in run if node] for module, run in pairs if module]
        for call in (_Call(run) for run in runs if len(run) >= _FEWEST_NODES and len(runs) >= _FEWEST_CALLS):
            alike.setdefault(call.form(), []).append(call)
        if repeated := [calls for form, calls in alike.items() if form and len(calls) >= _FEWEST_CALLS]:
            return repeated
    return []


def _lowered(call: _Call, lower: Lowering) -> _Layer | None:
    """Returns the call in ATen ops, or None if it does more than compute new tensors and update its inputs."""
    graph, captured = Graph(), []
    copies = {node: graph.placeholder(node.name) for node in call.inputs}
    for node in call.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in call.outputs))
    if (outer := torch._guards.TracingContext.try_get()) is None or outer.fake_mode is None:
        return None
    with outer.fake_mode:
        examples = [_empty_like(x).requires_grad_(x.requires_grad) for x in map(_traced, call.inputs)]

    def capture(lowered: GraphModule) -> GraphModule:
        captured.append((lowered.graph, torch._guards.TracingContext.get().fw_metadata))
        return lowered

    with torch._guards.tracing(torch._guards.TracingContext(outer.fake_mode)):
        lower(GraphModule({}, graph), examples, capture)
    ((lowered, metadata),) = captured
    inputs, outputs = list(lowered.find_nodes(op="placeholder")), lowered.output_node().args[0]
    if metadata.num_mutated_inp_runtime_indices or (len(inputs), len(outputs)) != (len(examples), len(call.outputs)):
        return None
    updates = [node for node in lowered.nodes if is_mutation(node)]
    if lowered.find_nodes(op="get_attr") or not all(is_input_update(x) and x.args[0] in inputs for x in updates):
        return None
    results = [*outputs, *(update.args[1] for update in updates)]
    values = list(map(example, [*inputs, *results]))
    if any(update.users for update in updates) or not all(map(_stands_alone, values)) or _share_memory(values):
        return None
    if _share_memory(list(map(_traced, [*call.inputs, *call.outputs]))):  # a later update of one would miss the other
        return None
    mutated = [inputs.index(update.args[0]) for update in updates]
    lowered.output_node().args = (results,)
    for update in updates:
        lowered.erase_node(update)
    return _Layer(lowered, mutated)


def _outlined(original: Graph, layers: dict[Node, tuple[_Call, int]]) -> Graph:
    """Returns a copy of Dynamo's graph with one op for each of these calls, which are listed by their nodes."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in original.nodes:
        if node not in layers:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if hasattr(node, "_dynamo_source"):
                copies[node]._dynamo_source = node._dynamo_source
        elif node is (call := layers[node][0]).nodes[-1]:
            number, inputs = layers[node][1], [copies[each] for each in call.inputs]
            op = graph.call_function(_LAYER, (number, inputs))
            results = (graph.call_function(operator.getitem, (op, at)) for at in count())
            copies.update(zip(call.outputs, results, strict=False))
            for position, result in zip(_layers[number].mutated, results, strict=False):
                graph.call_method("copy_", (inputs[position], result))
    return graph


def _inlined(module: GraphModule) -> GraphModule:
    """Replaces each opaque op of the ATen graph by its layer's ops."""
    graph = module.graph
    for op in graph.find_nodes(op="call_function", target=_LAYER):
        number, inputs = op.args
        layer = _layers[number].graph
        with graph.inserting_before(op):
            results = graph.graph_copy(layer, dict(zip(layer.find_nodes(op="placeholder"), inputs, strict=True)))
        for picked in list(op.users):
            result = results[picked.args[1]]
            is_new_value = picked.args[1] >= len(results) - len(_layers[number].mutated)
            for user in list(picked.users) if is_new_value else ():  # functionalization's form of `_outlined`'s copy_
                if user.target is torch.ops.aten.copy.default and _layout(example(user)) == _layout(example(result)):
                    user.replace_all_uses_with(result)
                    graph.erase_node(user)
            picked.replace_all_uses_with(result)
            graph.erase_node(picked)
        graph.erase_node(op)
    return module
