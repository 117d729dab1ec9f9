"""Gives a program's results the strides that torch traced for them.

A program's results are always contiguous. So for a channels-last NCHW result, the program returns a contiguous NHWC
tensor, and torch permutes that back to NCHW, which copies nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opfuse.frontends.torch.nodes import size_expression


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Returns the axes by decreasing stride. An axis of size 1 keeps its place."""
    strides, sizes = ([hint(each) for each in numbers] for numbers in (tensor.stride(), tensor.shape))
    long = [axis for axis, size in enumerate(sizes) if size != 1]
    by_stride = iter(long if None in strides else sorted(long, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in long else axis for axis in range(tensor.ndim)]


def hint(size: Any) -> Any:
    """Returns the value that a symbolic number had in the first call, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor has elements, and the strides that its memory order alone would give it."""
    dense = sympy.Integer(1)
    for axis in reversed(memory_order(tensor)):
        if sympy.expand(size_expression(tensor.stride(axis)) - dense) != 0:
            return False
        dense *= size_expression(tensor.shape[axis])
    return bool(dense != 0)


def as_alias(x: torch.Tensor, sizes: Any, strides: Any, offset: Any = None) -> Any:
    """Decomposes an `as_strided` that moves no element. torch's global pooling ends with one, for channels last."""
    pairs = [*zip(sizes, x.shape, strict=False), *([] if offset is None else [(offset, x.storage_offset())])]
    pairs += [(new, old) for new, old, size in zip(strides, x.stride(), sizes, strict=False) if hint(size) != 1]
    is_same = len(sizes) == x.ndim and all(statically_known_true(new == old) for new, old in pairs)
    return torch.ops.aten.alias.default(x) if is_same else NotImplemented


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns the tensor with the given strides. It is copied only if its elements have to move."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if not tensor.numel() or all(size == 1 or old == new for size, old, new in axes):
        return tensor.as_strided(tensor.shape, strides)
    result = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)  # torch refuses to write through a stride of 0
    result[once] = tensor[once]
    return result


def restore_strides(graph: Graph, result: Node, traced: torch.Tensor, node_for: Callable[[Any], Node | None]) -> Node:
    """Appends the ops that give a program's contiguous `result` the axes and strides of `traced`. Returns the last.

    `node_for` returns the node of `graph` that holds the value of a size symbol, or None.
    """
    order = memory_order(traced)
    if order != sorted(order):
        result = graph.call_function(torch.permute, (result, sorted(order, key=order.__getitem__)))
    if is_dense(traced):
        return result
    wanted = [sympy.sympify(size_expression(stride)) for stride in traced.stride()]
    symbols = {symbol: node_for(symbol) for stride in wanted for symbol in stride.free_symbols}
    if None in symbols.values():
        return result
    values = {symbol: Proxy(node, GraphAppendingTracer(graph)) for symbol, node in symbols.items()}
    strides = [
        int(stride) if stride.is_Integer else sympy_interp(PythonReferenceAnalysis, values, stride).node
        for stride in wanted
    ]
    return graph.call_function(with_strides, (result, strides))
