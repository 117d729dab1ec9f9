"""Gives a program's results the strides that torch traced for them.

A program's results are always contiguous. So for a channels-last NCHW result, the program returns a contiguous NHWC
tensor, and torch permutes that back to NCHW, which copies nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from opfuse.frontends.torch.nodes import example, size_expression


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


def moves_elements(node: Node) -> bool:
    """Returns whether the node is a view that opfuse cannot take.

    That is an `as_strided` that does more than change the strides of axes of size 1, or a view as another type, unless
    it reads integers as their bytes.
    """
    if node.target is torch.ops.aten.view.dtype:
        words, bytes_ = (torch.int64, torch.int32, torch.int16), (torch.int8, torch.uint8)
        return example(node.args[0]).dtype not in words + bytes_ or example(node).dtype not in bytes_
    if node.target is not torch.ops.aten.as_strided.default:
        return False
    old, new = (
        [
            x.storage_offset(),
            *x.shape,
            *(stride for stride, size in zip(x.stride(), x.shape, strict=True) if hint(size) != 1),
        ]
        for x in (example(node.args[0]), example(node))
    )
    return example(node.args[0]).ndim != example(node).ndim or [*map(size_expression, old)] != [
        *map(size_expression, new)
    ]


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
