"""Queries on the nodes of a functional ATen graph."""

import operator
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from opfuse.passes.importing.builder import Unsupported
from opfuse.support.elements import ELEMENTS, Element
from opfuse.support.errors import Location

SIDE_EFFECT = "opfuse_side_effect"  # a key in a node's `meta`, for a side effect that torch does not know of
RECOMPUTED = "opfuse_recomputed"  # another, for a node that each program computes for itself

_ELEMENTS = {getattr(torch, of.dtype_name): of for of in ELEMENTS}
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OWN_FOLDER = str(Path(__file__).parent)
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor")


def element_for(dtype: torch.dtype) -> Element:
    """Returns the element type for a dtype, or raises Unsupported."""
    if dtype not in _ELEMENTS:
        raise Unsupported(f"opfuse has no {dtype} elements")
    return _ELEMENTS[dtype]


def example(node: Node) -> Any:
    """Returns the value that tracing recorded for the node: a fake tensor, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Returns the fake tensors among the node's results."""
    found = example(node)
    return [each for each in (found if isinstance(found, list | tuple) else [found]) if isinstance(each, torch.Tensor)]


def size_expression(size: Any) -> Any:
    """Returns a size as an int or a sympy expression. Comparing the SymInt itself would add a guard."""
    size = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(size) if isinstance(size, int) or size.is_Integer else size


def is_supported_tensor(tensor: Any) -> bool:
    """Returns whether the value is a strided tensor of an element type that opfuse has."""
    is_plain = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.dtype in _ELEMENTS


def name_of(node: Node) -> str:
    """Returns the name of the node's op, such as "aten.add.Tensor"."""
    return str(node.target) if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")


def is_getitem(node: Node) -> bool:
    """Returns whether the node picks one result of an op that has several."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    """Returns whether the node's result aliases its operand."""
    return is_view(node.args[0]) if is_getitem(node) else getattr(node.target, "is_view", False)


def is_size_arithmetic(node: Node) -> bool:
    """Returns whether the node computes a number from sizes, without reading a tensor's contents."""
    is_number = isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    is_op = isinstance(node.target, torch._ops.OperatorBase) and not name_of(node).startswith("aten.sym_")
    return node.op == "call_function" and is_number and not is_op and not is_getitem(node)


def is_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", None) in _COLLECTIVES


def is_assertion(node: Node) -> bool:
    return name_of(node).startswith(("aten._assert", "aten.sym_constrain_range"))


def is_input_update(node: Node) -> bool:
    """Returns whether the node is a `copy_`, which is how functionalization writes a mutated input back."""
    return node.target is torch.ops.aten.copy_.default


def is_mutation(node: Node) -> bool:
    """Returns whether the node's op changes an operand's contents, size or storage."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def has_side_effect(node: Node) -> bool:
    """Returns whether other ops must keep their order relative to the node.

    Random numbers and assertions do not count, since they change nothing that a program reads.
    """
    if node.op not in ("call_function", "call_method") or is_assertion(node):
        return False
    return SIDE_EFFECT in node.meta or name_of(node) == "with_effects" or bool(node.is_impure(impure_random=False))


def source_location(node: Node) -> Location | None:
    """Returns the innermost line of the user's code that created the node."""
    return _innermost(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=1024)
def _innermost(stack_trace: str) -> Location | None:
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith((_OWN_FOLDER, "<eval_with_key>"))]
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return Location(outside[-1][0], int(outside[-1][1]), 1) if outside else None
