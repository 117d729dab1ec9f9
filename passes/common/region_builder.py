"""Builds the region of a kernel op."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import IndexType, LocationAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.locations import named_location
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import element, is_tensor, make_constant, rank, splat, static_shape, stretches
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import I1, I64, Element


class Body:
    """A region under construction, and the inputs that it reads. Its methods give scalars."""

    def __init__(self, rewrite: Rewrite, block: Block | None = None) -> None:
        self.rewrite = rewrite
        self.block = Block() if block is None else block
        self._yield = self.block.last_op
        self._arguments: dict[tuple[SSAValue, Attribute], SSAValue] = {}  # by input, and how it is read
        self.inputs: list[SSAValue] = []

    @staticmethod
    def reopened(rewrite: Rewrite, op: kernel.RegionKernel) -> "Body":
        """The op's own region, not a copy, so that growing a kernel costs the same at any length."""
        body = Body(rewrite, op.block)
        body._arguments = {(value, argument.type): argument for value, argument in op.inputs()}
        body.inputs = [value for value, _ in op.inputs()]
        return body

    def include(
        self, op: kernel.RegionKernel, own_arguments: Sequence[SSAValue] = (), known: Mapping[SSAValue, SSAValue] = {}
    ) -> list[SSAValue]:
        """Copies in another kernel's region, and gives what it yields. `known` inputs are already computed here."""
        copies: dict[SSAValue, SSAValue] = dict(zip(op.block.args, own_arguments, strict=False))
        copies |= {held: known.get(value) or self.input(value, held.type) for value, held in op.inputs()}
        self.block.add_ops(inner.clone(copies) for inner in list(op.block.ops)[:-1])
        return [copies[value] for value in op.yielded]

    def argument(self, type: Attribute, name: str | None) -> SSAValue:
        argument = self.block.insert_arg(type, len(self.block.args))
        argument.name_hint = name if SSAValue.is_valid_name(name) else None
        return argument

    def input(self, value: SSAValue, type: Attribute) -> SSAValue:
        if (value, type) not in self._arguments:
            self._arguments[value, type] = self.argument(type, value.name_hint)
            self.inputs.append(value)
        return self._arguments[value, type]

    def read(self, value: SSAValue) -> SSAValue:
        """The value's element at the point. A constant that repeats one number needs no input."""
        if not is_tensor(value):
            return self.input(value, IndexType())
        if (number := splat(value)) is not None:
            return self.constant(number, element(value))
        return self.input(value, element(value).type)

    def whole(self, value: SSAValue) -> SSAValue:
        return self.input(value, value.type)

    def load(self, value: SSAValue, coordinates: Sequence[SSAValue]) -> SSAValue:
        return self.make(kernel.LoadOp, [self.whole(value), *coordinates], element(value))

    def broadcast_coordinates(self, value: SSAValue, at: Sequence[SSAValue]) -> list[SSAValue]:
        """Where `value` is read when it is broadcast against the coordinates `at`."""
        pairs = zip(static_shape(value), at[len(at) - rank(value) :], strict=True)
        return [self.constant(0, I64) if size == 1 else coordinate for size, coordinate in pairs]

    def load_broadcast(self, value: SSAValue, at: Sequence[SSAValue]) -> SSAValue:
        return self.load(value, self.broadcast_coordinates(value, at))

    def size(self, size: Dim) -> SSAValue:
        if isinstance(size, int):
            return self.constant(size, I64)
        return self.cast(self.read(self.rewrite.index(size)), I64)

    def coordinates(self, rank: int) -> list[SSAValue]:
        return [self.make(kernel.IndexOp, [], I64, axis=axis) for axis in range(rank)]

    def constant(self, number: float, of: Element) -> SSAValue:
        return self.add(make_constant(number, of.type))

    def cast(self, x: SSAValue, to: Element) -> SSAValue:
        return x if x.type == to.type else self.make(opf.CastOp, [x], to)

    def convert(self, x: SSAValue, to: Element) -> SSAValue:
        return x if x.type == to.type else self.make(kernel.ConvertOp, [x], to)

    def fold(self, kind: str, x: SSAValue) -> SSAValue:
        return self.make(kernel.FoldOp, [x], I64 if kind.startswith("arg") else element(x), kind=kind)

    def __call__(self, name: str, *operands: SSAValue | float, **attributes: Any) -> SSAValue:
        """An elementwise op. A Python number takes the type of the last value among the operands."""
        of = element([operand for operand in operands if isinstance(operand, SSAValue)][-1])
        values = [operand if isinstance(operand, SSAValue) else self.constant(operand, of) for operand in operands]
        return self.make(opf.TABLE_OPS[name], values, I1 if name == "compare" else of, **attributes)

    def make(self, op_class: type[Op], operands: Sequence[SSAValue], of: Element, **attributes: Any) -> SSAValue:
        return self.add(op_class.of(operands, [of.type], **attributes))

    def add(self, op: Operation) -> SSAValue:
        root = self.rewrite.root
        op.location = root.location if op.name == root.name else named_location(root)
        if self._yield is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self._yield)
        return op.results[0]

    def finish(
        self,
        op_class: type[kernel.RegionKernel],
        yielded: Sequence[SSAValue],
        result_types: Sequence[Attribute],
        domain: Shape | None = None,
        own_operands: Sequence[SSAValue] = (),
        location: LocationAttr | None = None,
        **attributes: Any,
    ) -> kernel.RegionKernel:
        """Inserts the kernel op. Any but a gemm needs its `domain`."""
        if self._yield is None:
            self.block.add_op(kernel.YieldOp.of(yielded, []))
        else:
            self._yield.operands = yielded
            assert self.block.parent is not None
            self.block.parent.detach_block(self.block)
        own_arguments = len(self.block.args) - len(self.inputs)
        self._drop_unused(own_arguments)
        read = zip(self.inputs, self.block.args[own_arguments:], strict=True)
        pointwise = (value for value, held in read if not is_tensor(held))
        sizes = []
        if domain is not None and stretches(_static_broadcast(pointwise), _static(domain)):
            sizes = [self.rewrite.index(size) for size in domain]
        operands = [*own_operands, *self.inputs, *sizes]
        return self.rewrite.insert(op_class.of(operands, result_types, Region(self.block), **attributes), location)

    def _drop_unused(self, own_arguments: int) -> None:
        for op in reversed(list(self.block.ops)[:-1]):
            if op.results[0].first_use is None:
                self.block.erase_op(op)
        for argument in reversed(self.block.args[own_arguments:]):
            if argument.first_use is None:
                del self.inputs[argument.index - own_arguments]
                self.block.erase_arg(argument)


def _static(shape: Shape) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _static_broadcast(values: Iterable[SSAValue]) -> tuple[int | None, ...]:
    shapes = Shapes()
    return _static(shapes.broadcast(*(shapes[value] for value in values)))
