"""The option `freeze`, which makes a model's parameters and buffers the constants of its programs."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opfuse.frontends.torch.nodes import is_mutation


def model_state(graph: GraphModule, examples: Sequence[Any]) -> set[int]:
    """Returns the positions of the parameters and buffers among the inputs of a graph from Dynamo.

    Other tensors with static addresses, such as a KV cache, are not among them.
    """
    sources = (getattr(node.meta.get("grapharg"), "source", None) for node in graph.graph.find_nodes(op="placeholder"))
    return {
        position
        for position, (source, example) in enumerate(zip(sources, examples, strict=False))
        if isinstance(example, torch.nn.Parameter) or getattr(getattr(source, "base", None), "member", "") == "_buffers"
    }


def frozen_inputs(graph: GraphModule, state: Collection[int]) -> set[str]:
    """Returns the names of an ATen graph's inputs that come from those positions, and that it does not write."""
    return {
        node.name
        for node in graph.graph.find_nodes(op="placeholder")
        if getattr(node.meta.get("desc"), "idx", None) in state
        and not any(is_mutation(user) and user.args[0] is node for user in node.users)
    }


class FrozenProgram:
    """Compiles a program for each model that calls it, since Dynamo runs one graph for all the models of a class.

    A model is known by its tensors' addresses, so one that is moved gets a new program too, as does one whose
    parameters torch has written. A buffer that turns out to change, as when another graph updates it, becomes an
    ordinary argument.
    """

    def __init__(
        self, compile: Callable[[Mapping[str, Any]], Callable[..., Any]], names: Sequence[str], frozen: Collection[str]
    ) -> None:
        """`compile` takes the constants. `names` are those of the program's arguments."""
        self._compile, self._names = compile, names
        self._freeze([position for position, name in enumerate(names) if name in frozen])

    def _freeze(self, positions: Sequence[int]) -> None:
        self._frozen, self._others = positions, sorted(set(range(len(self._names))).difference(positions))
        self._models: dict[tuple[int, ...], _Model] = {}

    def __call__(self, *arguments: Any) -> Any:
        addresses = tuple([arguments[position].data_ptr() for position in self._frozen])
        model = self._models.get(addresses) or self._add(addresses, arguments)
        if changed := [position for position, version in model.versions if arguments[position]._version != version]:
            del self._models[addresses]
            if buffers := {position for position in changed if not isinstance(arguments[position], torch.nn.Parameter)}:
                self._freeze([position for position in self._frozen if position not in buffers])
            return self(*arguments)
        return model.program(*[arguments[position] for position in self._others])

    def _add(self, addresses: tuple[int, ...], arguments: Sequence[Any]) -> "_Model":
        tensors, models = {position: arguments[position] for position in self._frozen}, self._models
        for key, model in list(models.items()):
            if model.has_moved(key):
                del models[key]
        # Aliases keep the memory, so that no other model gets these addresses, and yet let the tensors themselves die.
        program = self._compile({self._names[position]: tensor.detach() for position, tensor in tensors.items()})
        models[addresses] = _Model(program, tensors, lambda _: models.pop(addresses, None))
        return models[addresses]


class _Model:
    def __init__(
        self, program: Callable[..., Any], tensors: Mapping[int, torch.Tensor], forget: Callable[[Any], object]
    ) -> None:
        """`forget` is called when one of the tensors dies."""
        self.program = program
        self._tensors = [weakref.ref(tensor, forget) for tensor in tensors.values()]
        self.versions = [(position, each._version) for position, each in tensors.items() if not each.is_inference()]

    def has_moved(self, addresses: Sequence[int]) -> bool:
        tensors = (each() for each in self._tensors)
        return any(x is None or x.data_ptr() != address for x, address in zip(tensors, addresses, strict=True))
