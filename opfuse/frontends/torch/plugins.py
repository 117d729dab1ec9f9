"""Runs the translators that plug-ins add with `extend.torch_op`."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from xdsl.builder import Builder, ImplicitBuilder
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint

from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, is_tensor, static_shape
from opfuse.frontends.torch.nodes import element_for, example, name_of, source_location
from opfuse.passes.importing.builder import Translator, Unsupported
from opfuse.support.callers import raised_at
from opfuse.support.errors import OpfuseError
from opfuse.support.plugins import TORCH_OPS, load_installed

if TYPE_CHECKING:
    from opfuse.frontends.torch.table import Call


def with_plugins(op: torch._ops.OpOverload, built_in: Translator | None) -> Translator | None:
    """Returns a plug-in's translator for the op, which falls back on the built-in one, or else that one itself."""
    load_installed()
    _warn_of_unknown_ops(frozenset(TORCH_OPS))
    function = TORCH_OPS.get(str(op)) or TORCH_OPS.get(str(op).rpartition(".")[0])
    return built_in if function is None else partial(_translate, function, built_in)


@cache
def _warn_of_unknown_ops(names: frozenset[str]) -> None:
    """A misspelt ATen op would never be met. A custom op may just not be defined yet, so it is not checked."""
    for namespace, name, *overload in (each.split(".") for each in sorted(names)):
        packet = getattr(torch.ops.aten, name, None) if namespace == "aten" else None
        if namespace == "aten" and (packet is None or not set(overload) <= set(packet.overloads())):
            warnings.warn(
                f"a plug-in translates {'.'.join(['aten', name, *overload])}, which torch lacks", stacklevel=1
            )


def _translate(
    function: Callable[..., Any], built_in: Translator | None, call: "Call", /, *args: Any, **kwargs: Any
) -> Any:
    subject, place, root = f"the translation of {name_of(call.node)}", source_location(call.node), call.ops.root
    positional = [each for each in call.node.target._schema.arguments if not each.kwarg_only]
    named = dict(kwargs)
    rest = [named.pop(each.name, each.default_value) for each in positional[len(args) :]]
    given, named = tree_map_only(Size, call.ops.index, ([*args, *rest], named))
    builder = Builder(InsertPoint.before(root), operation_insertion_handler=[call.ops.inserted.append])
    first = len(call.ops.inserted)
    try:
        with ImplicitBuilder(builder):
            returned = function(*given, **named)
    except OpfuseError as error:
        raise OpfuseError(f"{subject} failed at {error.location}: {error.message}", place) from error
    except Exception as error:
        raise OpfuseError(f"{subject} raised {raised_at(error)}", place) from error
    for op in call.ops.inserted[first:]:
        op.location = root.location
    if returned is NotImplemented:
        if built_in is None:
            raise Unsupported("a plug-in declined this call")
        return built_in(call, *args, **kwargs)
    traced = example(call.node)
    results, wanted = tree_leaves(returned), tree_leaves(traced)
    if len(results) != len(wanted) or not all(map(_fits, results, wanted)):
        expected = ", ".join(f"{element_for(each.dtype)}{list(each.shape)}" for each in wanted)
        got = ", ".join(str(each.type) if isinstance(each, SSAValue) else repr(each) for each in results)
        raise OpfuseError(f"expected {subject} to give {expected}, got {got or 'nothing'}", place)
    return results if isinstance(traced, list | tuple) else results[0]


def _fits(value: object, traced: torch.Tensor) -> bool:
    if not isinstance(value, SSAValue) or not is_tensor(value) or element(value) is not element_for(traced.dtype):
        return False
    pairs = zip(static_shape(value), traced.shape, strict=False)
    agree = all(size is None or not isinstance(wanted, int) or size == wanted for size, wanted in pairs)
    return agree and len(static_shape(value)) == traced.ndim
