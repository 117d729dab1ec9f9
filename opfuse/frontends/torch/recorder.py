"""Records torch code as an ATen graph, as `make_fx` does, but infers the result of each distinct call only once.

Nearly all the time of a symbolic trace goes into inferring shapes, and a model's layers repeat the same calls.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Interpreter, Node
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from opfuse.frontends.torch.decompositions import decompositions
from opfuse.frontends.torch.nodes import example, is_mutation, size_expression
from opfuse.frontends.torch.table import translator_for

STORED = "opfuse_stored"  # a key in a placeholder's `meta`, for the real tensor that it stands for

_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor)
_ATOMS = (int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_LIBRARIES = (torch.__path__[0] + "/", str(Path(__file__).parents[2]) + "/")


class _Ops(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Appends a node for each ATen op that has no decomposition."""

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.place = Graph(), ""
        self.added: list[Node] = []
        self._decompositions = decompositions(for_export=True)
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # by id, which holding the tensor keeps unique

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = (tensor, node)

    def placeholder(self, tensor: Tensor) -> Node:
        node = self.graph.placeholder("input")
        node.meta["val"] = tensor
        self.bind(tensor, node)
        return node

    def add(self, target: Any, arguments: Any, value: Any) -> Node:
        """`arguments` is a pair: the positional ones and the keywords."""
        args, kwargs = arguments
        node = self.graph.create_node("call_function", target, args, kwargs, getattr(target, "_opname", "value"))
        node.meta.update(val=value, stack_trace=self.place)
        self.added.append(node)
        return node

    def node_for(self, x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return self.add(lambda: x, ((), {}), x)
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self._nodes:
            self.placeholder(x).meta[STORED] = x
        return self._nodes[id(x)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(each in _PLAIN for each in types):
            return NotImplemented  # so a subclass, such as a quantised weight, runs its ops on its inner tensors
        if op in self._decompositions or (op.namespace != "prim" and translator_for(op) is None):
            with self:  # a composite op arrives whole from a decomposition, or on tensors of inference mode
                if (result := self._decompositions.get(op, op.decompose)(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            op = torch.ops.aten.lift_fresh_copy.default
        if isinstance(result, Tensor):
            self.bind(result, self.add(op, map_aggregate((args, kwargs), self.node_for), result))
        elif isinstance(result, list | tuple) and any(isinstance(each, Tensor) for each in result):
            node = self.add(op, map_aggregate((args, kwargs), self.node_for), result)
            for number, each in enumerate(result):
                self.bind(each, self.add(operator.getitem, ((node, number), {}), each))
        return result


@dataclass
class _Template:
    """What one call added to the graph."""

    operands: list[Node]
    nodes: list[Node]
    result: Tensor
    result_node: Node
    returned_operand: int | None  # as by a `contiguous()` with nothing to do

    def is_closed(self) -> bool:
        """Returns whether it reads nothing but its operands, so that a copy with other operands is right."""
        read = {self.result_node, *(each for node in self.nodes for each in node.all_input_nodes)}
        return read <= {*self.operands, *self.nodes}


class _Calls(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Copies the nodes of an earlier call of a torch function, if its arguments had the same types and values."""

    def __init__(self, ops: _Ops) -> None:
        super().__init__()
        self._ops = ops
        self._templates: dict[Hashable, _Template] = {}
        self._types: dict[int, tuple[Tensor, Hashable]] = {}  # by id

    def _type_of(self, x: Tensor) -> Hashable:
        if id(x) not in self._types:
            sizes = tuple(map(size_expression, (*x.shape, *x.stride())))
            self._types[id(x)] = (x, (sizes, x.dtype, x.device))
        return self._types[id(x)][1]

    def _key(self, x: Any, tensors: list[Tensor]) -> Hashable:
        """Returns what a call's outcome may depend on, and lists its tensors. Raises TypeError if that is unknown."""
        kind: Any = type(x)
        if kind in _PLAIN and getattr(x, "constant", None) is None and x.layout is torch.strided:
            tensors.append(x)
            return self._type_of(x), next(number for number, each in enumerate(tensors) if each is x)
        if kind in (tuple, list, torch.Size, dict, slice):
            parts = x.items() if kind is dict else (x.start, x.stop, x.step) if kind is slice else x
            return kind, *(self._key(each, tensors) for each in parts)
        if kind in (*_ATOMS, float, torch.SymInt):
            return kind, size_expression(x) if kind is torch.SymInt else repr(x)
        raise TypeError

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, ops, tensors = kwargs or {}, self._ops, list[Tensor]()
        if getattr(function, "__name__", "") == "__get__":  # such as `shape`
            return function(*args, **kwargs)
        if not all(each in _PLAIN for each in types) and torch._C._is_torch_function_enabled():
            return NotImplemented  # so the calls that the subclass makes come back here
        ops.place = _place()
        try:
            key: Hashable = (function, self._key((args, kwargs), tensors), torch._C._is_any_autocast_enabled())
        except TypeError:
            key = None
        if key in self._templates:
            return self._repeat(self._templates[key], tensors)
        ops.added, operands = [], list(map(ops.node_for, tensors))  # now, since an op may return its operand
        result = function(*args, **kwargs)
        if any(map(is_mutation, ops.added)):
            self._types.clear()  # the op may have changed a shape
        elif key is not None and isinstance(result, FakeTensor) and result.constant is None:
            returned = next((number for number, each in enumerate(tensors) if each is result), None)
            template = _Template(operands, ops.added, _twin(result), ops.node_for(result), returned)
            if template.is_closed():
                self._templates[key] = template
            ops.added = []
        return result

    def _repeat(self, template: _Template, tensors: Sequence[Tensor]) -> Tensor:
        if template.returned_operand is not None:
            return tensors[template.returned_operand]
        ops = self._ops
        copies = dict(zip(template.operands, map(ops.node_for, tensors), strict=True))
        for node in template.nodes:
            arguments = map_arg((node.args, node.kwargs), lambda each: copies[each])
            copies[node] = ops.add(node.target, arguments, example(node))
        result = _twin(template.result)
        ops.bind(result, copies[template.result_node])
        self._types[id(result)] = (result, self._type_of(template.result))
        return result


def _twin(x: FakeTensor) -> FakeTensor:
    """Returns another fake tensor of the same type."""
    with no_dispatch():
        twin = Tensor._make_subclass(FakeTensor, x, False, dispatch_device=True, device_for_backend_keys=x.fake_device)
    vars(twin).update(vars(x))
    return twin


def _place() -> str:
    """Returns the innermost line outside torch and opfuse, as a traceback has it."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'


class _Replay(Interpreter):  # type: ignore[misc, unused-ignore]
    """Runs a graph on its placeholders' values, and keeps the lines that its nodes came from."""

    def __init__(self, graph: Graph, ops: _Ops) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self._ops = ops

    def run_node(self, node: Node) -> Any:
        self._ops.place = node.meta.get("stack_trace", "")
        return super().run_node(node)


def _finished(ops: _Ops, results: Sequence[Tensor]) -> Graph:
    ops.graph.output(list(map(ops.node_for, results)))
    return ops.graph


def record(function: Callable[..., Sequence[Tensor]], inputs: Mapping[str, Tensor]) -> Graph:
    """Returns the functional graph of a call on fake tensors, whose mode must be active.

    The inputs are its first placeholders. Each real tensor that the function reads is another, with STORED in its meta.
    """
    ops = _Ops()
    for each in inputs.values():
        ops.placeholder(each)
    with enable_python_dispatcher(), ops, _Calls(ops):
        results = function(**inputs)
    graph = _finished(ops, results)
    if not any(map(is_mutation, graph.nodes)):
        return graph
    ops, given = _Ops(), list(map(example, graph.find_nodes(op="placeholder")))
    for each in inputs.values():
        ops.placeholder(each)
    with enable_python_dispatcher(), ops:
        results = torch.func.functionalize(_Replay(graph, ops).run)(*given)
    return _finished(ops, results)
