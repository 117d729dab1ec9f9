"""Questions about the nodes of a functional ATen graph."""

import operator
import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from opfuse.passes.importing.builder import Unsupported
from opfuse.support.elements import ELEMENTS, Element
from opfuse.support.errors import Location

_ELEMENTS = {getattr(torch, of.dtype_name): of for of in ELEMENTS}
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OWN_FOLDER = str(Path(__file__).parent)
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor")


def element_for(dtype: torch.dtype) -> Element:
    if dtype not in _ELEMENTS:
        raise Unsupported(f"opfuse has no {dtype} elements")
    return _ELEMENTS[dtype]


def example(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    found = example(node)
    return [each for each in (found if isinstance(found, list | tuple) else [found]) if isinstance(each, torch.Tensor)]


def is_held_by_opfuse(tensor: object) -> bool:
    is_plain = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and tensor.dtype in _ELEMENTS  # type: ignore[attr-defined]


def name_of(node: Node) -> str:
    """Such as aten.add.Tensor."""
    return str(node.target) if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")


def is_part(node: Node) -> bool:
    """Whether it picks one of an op's results."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    return is_view(node.args[0]) if is_part(node) else getattr(node.target, "is_view", False)


def is_size_arithmetic(node: Node) -> bool:
    is_number = isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    is_op = isinstance(node.target, torch._ops.OperatorBase) and not name_of(node).startswith("aten.sym_")
    return node.op == "call_function" and is_number and not is_op and not is_part(node)


def is_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", None) in _COLLECTIVES


def place_of(node: Node) -> Location | None:
    """The innermost line of the model that made it."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith((_OWN_FOLDER, "<eval_with_key>"))]
    outside = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return Location(outside[-1][0], int(outside[-1][1]), 1) if outside else None
