"""`dynamic_shapes` of `from_torch`: what torch.export is told, and what the module keeps of its answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_map
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr

from opfuse.dialects.base import to_attributes
from opfuse.dialects.shapes import NO_BOUND
from opfuse.frontends.torch.nodes import example, size_expression
from opfuse.support.errors import OpfuseError, counted, did_you_mean

_LEAST_TRACED = 2  # torch traces every dynamic size as at least this, and then lets 0 and 1 pass


def for_each_input(
    given: Any, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]
) -> list[Any]:
    """Returns the dynamic shapes of each of the named inputs, from any of the forms that torch.export takes."""
    if isinstance(given, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        given = given.dynamic_shapes(model, args, kwargs)
    if not isinstance(given, Mapping):
        if not isinstance(given, list | tuple) or len(given) != len(names):
            raise OpfuseError(f"expected dynamic_shapes to be a dictionary, or to list {counted(len(names), 'input')}")
        given = dict(zip(names, given, strict=True))
    for name in given:
        if name not in names:
            raise OpfuseError(f"dynamic_shapes names '{name}', which is no input{did_you_mean(str(name), names)}")
    inputs = zip(names, (*args, *kwargs.values()), strict=True)
    return [tree_map(lambda _: None, each) if given.get(name) is None else given[name] for name, each in inputs]


def record_bounds(function: func.FuncOp, inputs: Sequence[Node], ranges: Mapping[Any, Any]) -> None:
    """Gives each argument the ranges that its sizes were traced for, since the model may do otherwise outside them."""

    def with_bounds(attributes: DictionaryAttr, node: Node) -> DictionaryAttr:
        found = [ranges.get(size_expression(size)) for size in getattr(example(node), "shape", [example(node)])]
        least = [int(each.lower) if each and each.lower > _LEAST_TRACED else NO_BOUND for each in found]
        most = [int(each.upper) if each and each.upper.is_Integer else NO_BOUND for each in found]
        bounds = {"opf.min_sizes": least, "opf.max_sizes": most}
        stated = {name: sizes for name, sizes in bounds.items() if set(sizes) - {NO_BOUND}}
        return DictionaryAttr({**attributes.data, **to_attributes(stated)})

    assert function.arg_attrs is not None
    function.arg_attrs = ArrayAttr(map(with_bounds, function.arg_attrs, inputs))
