"""Keeps the streams, events and waits of a compiled function.

Dynamo records `with torch.cuda.stream(s)` only as an annotation on each node, and AOTAutograd drops or wraps waits and
event records, differently in each torch version. So the annotations become explicit stream switches, and every stream
op passes through AOTAutograd as an opaque marker that is replaced by the original op afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import has_side_effect

from opfuse.frontends.torch.nodes import SIDE_EFFECT, is_input_update, is_view

torch.library.define("opfuse::stream_op", "(int number, Tensor[] tensors) -> ()")
torch.library.register_fake("opfuse::stream_op", lambda number, tensors: None)
_MARKER = has_side_effect(torch.ops.opfuse.stream_op.default)


def _external_object(index: int) -> Any:
    """Returns one of the objects, such as streams and events, that Dynamo passes to a graph by index.

    Dynamo passes the current stream as a generic `torch.Stream`, whose methods do not work on a `torch.cuda.Event`.
    So a CUDA stream is returned as a `torch.cuda.Stream`, which takes either kind of event.
    """
    found = get_external_object_by_index(index)
    if type(found) is not torch.Stream or found.device.type != "cuda":
        return found
    return torch.cuda.Stream(stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type)


def _record_event(event: int, stream: int) -> None:
    _external_object(event).record(_external_object(stream))


def _wait_event(event: int, stream: int) -> None:
    _external_object(event).wait(_external_object(stream))


def _wait_stream(waiting: int, awaited: int) -> None:
    _external_object(waiting).wait_stream(_external_object(awaited))


_REPLACEMENTS = {"record_event": _record_event, "wait_event": _wait_event, "wait_stream": _wait_stream}
_SYNCHRONIZE = (torch.cuda.synchronize, torch.accelerator.synchronize)


def _stream_context(stream: torch.Stream) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch.cuda.stream(stream) if stream.device.type == "cuda" else nullcontext()
    return context


def _enter_stream(stream: torch.Stream) -> ExitStack:
    stack = ExitStack()
    stack.enter_context(_stream_context(stream))
    return stack


def _keep_alive(*_: Any) -> None:
    """Does nothing. As the last reader of its arguments, it keeps FX from freeing them earlier."""


def _dynamo_example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_stream_or_event(node: Node) -> bool:
    return isinstance(_dynamo_example(node), torch.Stream | torch.Event)


def _is_stream_op(node: Node) -> bool:
    """Returns whether a node of Dynamo's graph acts on a stream or an event, rather than just looking one up."""
    if node.op not in ("call_function", "call_method"):
        return False
    if node.target in _SYNCHRONIZE or str(node.target).startswith("streams."):
        return True
    return any(map(_is_stream_or_event, node.all_input_nodes))


def _tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if isinstance(_dynamo_example(each), torch.Tensor)]


def _insert_switches(graph: Graph) -> list[Node]:
    """Inserts ops that enter and leave a stream wherever the nodes' annotation changes, and returns them."""
    switches: list[Node] = []
    current = None
    for node in list(graph.nodes):
        stream = None if node.op == "output" else node.meta.get("custom", {}).get("stream")
        if stream == current or node.op in ("placeholder", "get_attr"):
            continue
        with graph.inserting_before(node):
            if current is not None:
                switches.append(graph.call_method("close", (switches[-1],)))
            if stream is not None:
                found = graph.call_function(_external_object, (stream,))
                switches.append(graph.call_function(_enter_stream, (found,)))
        current = stream
    return switches


def _users_through_views(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield user
        if is_view(user):
            yield from _users_through_views(user)


def _hoist_input_updates(graph: Graph) -> None:
    """Moves each update of an input up to the stream that computed its value, before any later event or wait.

    Functionalization has put them all at the end of the graph.
    """
    for update in filter(is_input_update, list(graph.nodes)):
        must_follow = {*update.all_input_nodes, *_users_through_views(update.args[0])}
        node = update.prev
        while node not in must_follow:
            node, passed = node.prev, node
            if passed.target is _MARKER:
                passed.prepend(update)


class StreamOps:
    """Carries one Dynamo graph's stream ops through AOTAutograd. The constructor inserts the stream switches."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        switches = set(_insert_switches(module.graph))
        self._ops = [node for node in module.graph.nodes if node in switches or _is_stream_op(node)]
        if not self._ops:
            return
        for node in module.graph.nodes:
            if node.target is get_external_object_by_index and _is_stream_or_event(node):
                node.target = _external_object
            elif str(node.target).startswith("streams."):
                node.target = _REPLACEMENTS.get(str(node.target).split(".")[1], node.target)
        module.recompile()

    def __len__(self) -> int:
        return len(self._ops)

    def hide(self) -> None:
        """Replaces each stream op in Dynamo's graph by a marker, and keeps the ops in a graph of their own."""
        if not self._ops:
            return
        graph, hidden = self._module.graph, Graph()
        copies: dict[Node, Node] = {}

        def copy(node: Node) -> Node:
            if node not in copies:
                is_tensor = isinstance(_dynamo_example(node), torch.Tensor)
                copies[node] = hidden.placeholder(node.name) if is_tensor else hidden.node_copy(node, copy)
                copies[node].meta = {"example_value": _dynamo_example(node)}
            return copies[node]

        originals, self._ops = self._ops, list(map(copy, self._ops))
        for number, node in enumerate(originals):
            with graph.inserting_before(node):
                graph.call_function(_MARKER, (number, _tensor_inputs(node)))
        for node in reversed(originals):
            if not node.users:
                graph.erase_node(node)
        self._module.recompile()

    def restore(self, module: GraphModule) -> GraphModule:
        """Returns the ATen graph with each marker replaced by its stream op."""
        if not self._ops:
            return module
        graph = module.graph
        _hoist_input_updates(graph)
        copies: dict[Node, Node] = {}

        def copy(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
                copies[node].meta = {SIDE_EFFECT: True}
            return copies[node]

        for marker in graph.find_nodes(op="call_function", target=_MARKER):
            number, tensors = marker.args
            copies.update(zip(_tensor_inputs(self._ops[number]), tensors, strict=True))
            with graph.inserting_before(marker):
                copy(self._ops[number])
            graph.erase_node(marker)
        module.recompile()
        return module

    def runnable(self, module: GraphModule) -> Callable[..., Sequence[Any]]:
        """Returns a function that runs a graph with these stream ops, and restores the caller's stream if it raises.

        FX frees a tensor after its last reader is queued, which is too early if that reader is on another stream than
        the tensor's own. So the tensors live until the function returns, as its local variables do in eager mode.
        """
        if not self._ops:
            forward: Callable[..., Sequence[Any]] = module.forward
            return forward
        graph = module.graph
        values = tuple(node for node in graph.nodes if node.users)
        with graph.inserting_before(graph.output_node()):
            graph.call_function(_keep_alive, values)
        module.recompile()

        def run(*arguments: Any) -> Sequence[Any]:
            callers_stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
            try:
                results: Sequence[Any] = module.forward(*arguments)
            except BaseException:
                if callers_stream is not None:
                    torch.cuda.set_stream(callers_stream)
                raise
            return results

        return run
