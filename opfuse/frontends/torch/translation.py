"""Translates nodes of an ATen graph into one `opf` function."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IndexType, ModuleOp, UnknownLoc
from xdsl.ir import Block, BlockArgument, Region, SSAValue

from opfuse.dialects import opf
from opfuse.dialects.base import to_attributes
from opfuse.dialects.donation import final_values
from opfuse.dialects.locations import file_location
from opfuse.dialects.sizes import Dim, Size, Symbol, maximum, minimum
from opfuse.dialects.values import element, rank, tensor_type
from opfuse.frontends.torch import translators  # noqa: F401 (it fills the table)
from opfuse.frontends.torch.layouts import LayoutBuilder, has_channels_last
from opfuse.frontends.torch.nodes import (
    RECOMPUTED,
    element_for,
    example,
    is_getitem,
    is_size_arithmetic,
    is_supported_tensor,
    is_view,
    name_of,
    size_expression,
    source_location,
)
from opfuse.frontends.torch.strides import moves_elements
from opfuse.frontends.torch.table import Call, translator_for
from opfuse.passes.importing.builder import Unsupported
from opfuse.runtime.arrays import to_host
from opfuse.support.elements import F64
from opfuse.text.module import Module, name_exactly

MAX_CONSTANT_ELEMENTS = 4096  # a larger constant becomes an argument

# The functions that may occur in a symbolic int or float, by the name of their class in sympy or torch.
_SIZE_FUNCTIONS: dict[str, Callable[[Any, Any], Dim]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Pow": lambda a, b: math.prod([a] * b),
    "Max": maximum,
    "Min": minimum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - a // b * b),
}
_FLOAT_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Mul", "Pow", "Max", "Min")},
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "div"),
    "FloatPow": "pow",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "ToFloat": "cast",
}


def is_rematerialized(node: Node) -> bool:
    """Returns whether the node is a view, a constant, size arithmetic or part of an attention mask.

    These are free to compute, so they are never passed between programs and torch: each side computes its own.
    """
    source = node.args[0] if is_getitem(node) else node
    is_constant = node.op == "get_attr" or name_of(node) == "aten.lift_fresh_copy.default"
    is_plain_view = is_view(source) and translator_for(source.target) is not None and not moves_elements(source)
    return is_constant or is_size_arithmetic(node) or is_plain_view or RECOMPUTED in node.meta


class Translation:
    """An `opf` function under construction.

    `inputs` holds the node that each argument stands for. `available` holds the nodes that are computed before the
    function runs. If the function needs a symbolic size that no argument has, one of those becomes an argument.
    `channels_last` holds those of them that are passed in that order, whatever their traced strides.
    """

    def __init__(self, available: Iterable[Node] = (), channels_last: Container[Node] = ()) -> None:
        self.inputs: list[Node] = []
        self.products: list[Node] = []  # the nodes that have become matrix products or attention
        self._available, self._channels_last = available, channels_last
        self._terminator = func.ReturnOp()
        self._block = Block([self._terminator])
        self._ops = LayoutBuilder(self._terminator)
        self._values: dict[Node, Any] = {}
        self._symbols: dict[Any, Size] = {}

    def add(self, node: Node) -> None:
        """Translates a node. If that raises Unsupported, any ops that it has already inserted are dead."""
        if is_getitem(node):
            self._values[node] = self.value(node.args[0])[node.args[1]]
            return
        if (translate := translator_for(node.target)) is None:
            raise Unsupported
        args, kwargs = map_arg((node.args, node.kwargs), self.value)
        place = source_location(node)
        self._terminator.location = file_location(place) if place else UnknownLoc()
        found = example(node)
        is_several = isinstance(found, list | tuple)
        first = next(iter(found), None) if is_several else found
        earlier = len(self._ops.inserted)
        values = translate(Call(self._ops, node, self.size, first), *args, **kwargs)
        if any(
            isinstance(op, opf.MatmulOp | opf.GroupedMatmulOp | opf.Attention) for op in self._ops.inserted[earlier:]
        ):
            self.products.append(node)
        if not is_several:
            self._values[node] = self._with_traced_shape(values, found)
            return
        needed = {user.args[1] for user in node.users}
        if any(not is_getitem(user) or user.args[1] >= len(values) for user in node.users):
            raise Unsupported("the graph uses one of its results that opfuse does not compute")
        self._values[node] = {number: self._with_traced_shape(values[number], found[number]) for number in needed}

    def _with_traced_shape(self, value: SSAValue, wanted: torch.Tensor) -> SSAValue:
        """Returns the value with the shape that torch traced, which may be more static than the inferred one."""
        if not is_supported_tensor(wanted):
            raise Unsupported(f"opfuse has no {wanted.layout} tensors of {wanted.dtype}")
        assert element(value) is element_for(wanted.dtype) and rank(value) == wanted.ndim
        shape = tuple(map(self.size, wanted.shape))
        return value if value.type == tensor_type(shape, element(value)) else self._ops.reshape(value, shape)

    def value(self, node: Node) -> Any:
        """Returns the node's SSA value or size. A node that was computed elsewhere becomes an argument."""
        if node not in self._values:
            if isinstance(example(node), torch.SymInt | int):
                return self.size(example(node))
            if isinstance(example(node), torch.SymFloat):
                self._values[node] = self._symbolic_float(example(node).node.expr)
            elif node.op == "get_attr":
                self._values[node] = self._constant(node)
            elif is_rematerialized(node) and not is_size_arithmetic(node):
                self.add(node)
            else:
                self.argument(node)
        return self._values[node]

    def _constant(self, node: Node) -> SSAValue:
        tensor = reduce(getattr, node.target.split("."), node.graph.owning_module)
        if not is_supported_tensor(tensor) or tensor.numel() > MAX_CONSTANT_ELEMENTS:
            return self.argument(node)
        contents = to_host(tensor)
        return self._ops.constant(contents, tensor_type(contents.shape, element_for(tensor.dtype)))

    def argument(self, node: Node) -> BlockArgument:
        """Appends an argument that stands for the node, and returns it."""
        given = example(node)
        if isinstance(given, torch.SymInt):
            argument = self._block.insert_arg(IndexType(), len(self.inputs))
            self._symbols.setdefault(size_expression(given), Size.of(Symbol(argument)))
        elif is_supported_tensor(given):
            sizes = [size_expression(size) for size in given.shape]
            argument = self._block.insert_arg(tensor_type(sizes, element_for(given.dtype)), len(self.inputs))
            for axis, size in enumerate(sizes):
                if not isinstance(size, int) and size.is_Symbol:
                    self._symbols.setdefault(size, Size.of(Symbol(argument, axis)))
            if node in self._channels_last or (given.ndim > 3 and has_channels_last(given)):
                self._ops.channels_last.add(argument)
            self._values[node] = argument
        else:
            raise Unsupported(f"opfuse takes no {getattr(given, 'dtype', type(given).__name__)} operands")
        self.inputs.append(node)
        return argument

    def size(self, size: Any) -> Dim:
        """Returns an int, a SymInt or a sympy expression as a size in terms of the function's arguments."""
        size = size_expression(size)
        if isinstance(size, int):
            return size
        if size.is_Symbol:
            return self._symbols.get(size) or self._import_symbol(size)
        if type(size).__name__ not in _SIZE_FUNCTIONS or (size.is_Pow and not size.exp.is_positive):
            raise Unsupported(f"opfuse cannot compute the size {size}")
        return Size.of(reduce(_SIZE_FUNCTIONS[type(size).__name__], map(self.size, size.args)))

    def _symbolic_float(self, number: Any) -> SSAValue:
        """Returns a float that is computed from sizes, such as an attention's scale, as an f64 tensor of rank 0."""
        if number.is_number or number.is_integer:
            return self._ops.tensor(float(number) if number.is_number else self.size(number), F64)
        if (name := _FLOAT_FUNCTIONS.get(type(number).__name__)) is None:
            raise Unsupported(f"opfuse cannot compute the number {number}")
        first, *others = map(self._symbolic_float, number.args)
        if not others:
            return self._ops(name, first, type=first.type)
        return reduce(lambda a, b: self._ops(name, a, b), others, first)

    def _import_symbol(self, symbol: Any) -> Size:
        """Returns a size symbol, preferably as a tensor's dimension, so that passes can tell which sizes are equal."""
        for node in self._available:
            if is_supported_tensor(example(node)) and symbol in map(size_expression, example(node).shape):
                self.argument(node)
                return self._symbols[symbol]
        for node in self._available:
            if isinstance(example(node), torch.SymInt) and size_expression(example(node)) == symbol:
                self.argument(node)
                return self._symbols[symbol]
        raise Unsupported(f"opfuse cannot compute the size {symbol}")

    def is_channels_last(self, node: Node) -> bool:
        """Returns whether the function computes the node's value channels last."""
        return self.value(node) in self._ops.channels_last

    def transposed(self, node: Node, order: Sequence[int]) -> SSAValue:
        """Returns the node's value with its axes in the given order."""
        return self._ops.transposed(self.value(node), order)

    def finish(
        self, results: Sequence[SSAValue], updates: Mapping[Node, Node], names: Mapping[Node, str] = {}
    ) -> tuple[Module, list[Node]]:
        """Returns the finished module, and the inputs that are donated to it.

        `updates` maps each mutated input to its new value. The function returns the new values of the donated inputs,
        then those of the other mutated inputs, then `results`. An input is donated only if `final_values` would
        store that input's own new value in it. Unused arguments are removed, unless they are in `names`.
        """
        donated = sorted(updates, key=lambda node: self.value(node).index)
        while True:
            new = [self.value(updates[node]) for node in dict.fromkeys([*donated, *updates])]
            self._terminator.operands = [*new, *results]
            function = self._function(donated)
            final = final_values(function)
            donatable = [
                node
                for number, node in enumerate(donated)
                if final.get(self.value(node)) is new[number] and new[number] not in new[:number]
            ]
            if donatable == donated:
                break
            donated = donatable
            function.body.detach_block(self._block)
        from opfuse.passes.general.cleanup import Dce  # here, since a graph from the cache needs no pass

        Dce().run(function)
        for argument, node in reversed(list(zip(self._block.args, self.inputs, strict=True))):
            name_exactly(argument, names.get(node, node.name))
            if argument.first_use is None and node not in names and node not in donated:
                del self.inputs[argument.index]
                self._block.erase_arg(argument)
        function.body.detach_block(self._block)
        return Module.adopt(ModuleOp([self._function(donated)]), None), donated

    def _function(self, donated: Sequence[Node]) -> func.FuncOp:
        def attributes(node: Node) -> DictionaryAttr:
            sizes = map(size_expression, getattr(example(node), "shape", ()))
            dims = ["" if isinstance(size, int) else str(size) for size in sizes]
            return DictionaryAttr(to_attributes({"opf.dims": any(dims) and dims, "opf.donate": node in donated}))

        types = (self._block.arg_types, self._terminator.operand_types)
        return func.FuncOp("main", types, Region(self._block), arg_attrs=ArrayAttr(map(attributes, self.inputs)))
