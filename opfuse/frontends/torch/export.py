"""Implements `from_torch`, which translates a whole model into one module through torch.export."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from opfuse.frontends.torch.decompositions import decompositions
from opfuse.frontends.torch.dynamic_shapes import for_each_input, record_bounds
from opfuse.frontends.torch.flex_attention import spell_out_flex_attention
from opfuse.frontends.torch.nodes import example, name_of, source_location, tensors_of
from opfuse.frontends.torch.translation import Translation, is_rematerialized
from opfuse.passes.importing.builder import Unsupported
from opfuse.support.errors import OpfuseError
from opfuse.text.module import Module, functions


class _TensorsOnly(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Wraps a model so that it returns only its tensors. torch.export refuses other results, such as a cache."""

    def __init__(self, model: Callable[..., Any], keywords: Sequence[str]) -> None:
        super().__init__()
        self.wrapped, self._keywords = model, keywords

    def forward(self, inputs: list[Any]) -> list[torch.Tensor]:
        """Takes the positional inputs and then the keywords' in one list, which `dynamic_shapes` can mirror."""
        count = len(inputs) - len(self._keywords)
        args, kwargs = inputs[:count], dict(zip(self._keywords, inputs[count:], strict=True))
        return [each for each in tree_leaves(self.wrapped(*args, **kwargs)) if isinstance(each, torch.Tensor)]


def _parameter_names(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Returns the name of the parameter that receives each example input."""
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    except ValueError:  # a built-in function has no signature
        parameters = {}.values()
    known = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*(known[number] if number < len(known) else f"arg{number}" for number in range(len(args))), *kwargs]


def _leaf_names(parameters: Sequence[str], inputs: Sequence[Any]) -> list[str]:
    """Returns a name for each leaf of the example inputs."""
    leaves = zip(parameters, map(tree_leaves, inputs), strict=True)
    return [name if len(found) == 1 else f"{name}.{number}" for name, found in leaves for number in range(len(found))]


def unique_name(name: str, taken: Sequence[str]) -> str:
    """Returns the name as a valid MLIR identifier that is not among `taken`."""
    name = re.sub(r"^(?=\d)|[^\w.$-]", "_", name, flags=re.ASCII)
    while name in taken:
        name += "_"
    return name


def _saveable(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weights in the form that safetensors can save: contiguous, and each with a storage of its own.

    Only the weights that lack this form are copied. The others share their memory with the model.
    """
    saveable, storages = {}, set()
    for name, weight in weights.items():
        storage = weight.untyped_storage()
        is_plain = weight.is_contiguous() and not weight.is_neg() and storage.nbytes() == weight.nbytes
        if not is_plain or storage.data_ptr() in storages:
            weight = weight.clone(memory_format=torch.contiguous_format)
        storages.add(weight.untyped_storage().data_ptr())
        saveable[name] = weight
    return saveable


def export(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any = None
) -> tuple[Module, dict[str, Any]]:
    """Returns the model as a module, and its weights by argument name."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    inputs, parameters = [*args, *kwargs.values()], _parameter_names(model, args, kwargs)
    shapes = None if dynamic_shapes is None else [for_each_input(dynamic_shapes, model, args, kwargs, parameters)]
    try:
        with torch.no_grad():
            # Given one tensor for two parameters, torch.export would read both from the same argument.
            copies = tree_map_only(torch.Tensor, torch.clone, (inputs,))
            exported = torch.export.export(_TensorsOnly(model, [*kwargs]), copies, dynamic_shapes=shapes, strict=False)
            exported = exported.run_decompositions(dict(decompositions(for_export=True)))
    except Exception as error:  # tracing runs the user's code, which may raise anything
        first, *others = str(error).strip().split("\n")
        reason = "\n".join([first, *(line for line in others if line.startswith("  - "))])  # the violated constraints
        raise OpfuseError(f"torch.export cannot trace the model: {type(error).__name__}: {reason}") from error

    spell_out_flex_attention(exported.graph_module)
    graph, signature, stored = exported.graph, exported.graph_signature, exported.state_dict | exported.constants
    placeholders = list(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    given = [node for node, spec in placeholders if spec.kind is InputKind.USER_INPUT]
    names: dict[Node, str] = {}
    for node, name in zip(given, _leaf_names(parameters, inputs), strict=True):
        if isinstance(example(node), torch.Tensor | torch.SymInt):
            names[node] = unique_name(name, [*names.values()])
    weights: dict[str, torch.Tensor] = {}
    for node, spec in placeholders:
        is_used = node.users or spec.target in signature.buffers_to_mutate.values()
        if spec.kind is not InputKind.USER_INPUT and is_used:
            names[node] = unique_name(spec.target.removeprefix("wrapped."), [*names.values()])
            weights[names[node]] = stored[spec.target].detach()

    by_target = {spec.target or node.name: node for node, spec in placeholders}
    outputs = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))
    updates = {by_target[spec.target]: node for node, spec in outputs if spec.kind is not OutputKind.USER_OUTPUT}
    translation, node = Translation(), graph.output_node()
    try:
        for node in names:
            translation.argument(node)
        for node in graph.nodes:
            if node.op == "call_function" and not is_rematerialized(node) and (tensors_of(node) or node.users):
                translation.add(node)
        results = [translation.value(node) for node, spec in outputs if spec.kind is OutputKind.USER_OUTPUT]
    except Unsupported as error:
        what, reason = name_of(node) or names.get(node), str(error) and f": {error}"
        raise OpfuseError(f"opfuse cannot compile {what}{reason}", source_location(node)) from None
    module, donated = translation.finish(results, updates, names)
    record_bounds(next(iter(functions(module))), translation.inputs, exported.range_constraints)
    for number, node in enumerate((node for node in updates if node not in donated), len(donated)):
        warnings.warn(f"opfuse cannot update '{names[node]}' in place: copy result {number} into it", stacklevel=3)
    return module, _saveable(weights)
