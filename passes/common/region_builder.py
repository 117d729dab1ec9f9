"""Builds the region of a kernel op."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import IndexType, LocationAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.locations import named_location
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape, Size
from opfuse.dialects.values import element, is_tensor, make_constant, rank, splat, static_shape, stretches
from opfuse.rules.rewrite import Rewrite
from opfuse.support.elements import I1, I32, I64, UI8, Element


class RegionBuilder:
    """Adds scalar ops to a kernel's region, and collects the tensors that they read as the region's inputs."""

    def __init__(self, rewrite: Rewrite, region: kernel.FusedRegion | None = None) -> None:
        """Starts an empty region, or continues `region` itself. Nothing is copied, so a long region grows as fast."""
        self.rewrite, self._region = rewrite, region
        self.block = Block() if region is None else region.block
        self._yield = self.block.last_op
        known = [] if region is None else list(region.inputs())
        self._inputs = [value for value, _ in known]
        self._arguments: dict[tuple[SSAValue, Attribute], SSAValue] = {(x, held.type): held for x, held in known}
        self._positions = range(0) if region is None else region.positions

    @property
    def inputs(self) -> Sequence[SSAValue]:
        return self._inputs

    def include(
        self,
        region: kernel.FusedRegion,
        given: Sequence[SSAValue] = (),
        known: Mapping[SSAValue, SSAValue] = {},
        at: Sequence[SSAValue] | None = None,
    ) -> list[SSAValue]:
        """Copies another region's ops into this one, and returns the copies of what it yields.

        `given` replace the arguments that its kernel passes. `known` maps the inputs that it reads at the point to
        values computed here, and may replace the results of its ops too. `at` are the coordinates of its point,
        if they are not this region's.
        """
        copies: dict[SSAValue, SSAValue] = dict(zip(region.given, given, strict=True))
        for value, held in region.inputs():
            copies[held] = known[value] if value in known and not is_tensor(held) else self.input(value, held.type)
        for inner in list(region.block.ops)[:-1]:
            if at is not None and isinstance(inner, kernel.IndexOp):
                copies[inner.result] = at[inner.option("axis")]
            elif inner.results[0] in known:
                copies[inner.results[0]] = known[inner.results[0]]
            else:
                self.block.add_op(inner.clone(copies))
        return [copies[value] for value in region.yielded]

    def argument(self, type: Attribute, name: str | None) -> SSAValue:
        argument = self.block.insert_arg(type, len(self.block.args))
        argument.name_hint = name if SSAValue.is_valid_name(name) else None
        return argument

    def input(self, value: SSAValue, type: Attribute) -> SSAValue:
        if (value, type) not in self._arguments:
            self._arguments[value, type] = self.argument(type, value.name_hint)
            self._inputs.append(value)
        return self._arguments[value, type]

    def read(self, value: SSAValue) -> SSAValue:
        """Returns the tensor's element at the point. A splat becomes a scalar constant, and needs no input."""
        if not is_tensor(value):
            return self.input(value, IndexType())
        if (number := splat(value)) is not None:
            return self.constant(number, element(value))
        return self.input(value, element(value).type)

    def whole(self, value: SSAValue) -> SSAValue:
        """Returns the argument that stands for the whole tensor, for a load or a scatter."""
        return self.input(value, value.type)

    def load(self, value: SSAValue, coordinates: Sequence[SSAValue]) -> SSAValue:
        return self.make(kernel.LoadOp, [self.whole(value), *coordinates], element(value))

    def broadcast_coordinates(self, value: SSAValue, at: Sequence[SSAValue]) -> list[SSAValue]:
        """Returns the coordinates in `value` that correspond to `at`, after broadcasting."""
        pairs = zip(static_shape(value), at[len(at) - rank(value) :], strict=True)
        return [self.constant(0, I64) if size == 1 else coordinate for size, coordinate in pairs]

    def load_broadcast(self, value: SSAValue, at: Sequence[SSAValue]) -> SSAValue:
        return self.load(value, self.broadcast_coordinates(value, at))

    def size(self, size: Dim) -> SSAValue:
        if (number := Size.of(size).constant) is not None:
            return self.constant(number, I64)
        return self.cast(self.read(self.rewrite.index(size)), I64)

    def coordinates(self, rank: int) -> list[SSAValue]:
        return [self.make(kernel.IndexOp, [], I64, axis=axis) for axis in range(rank)]

    def constant(self, number: float, of: Element) -> SSAValue:
        if of is UI8:  # arith.constant has no unsigned scalars
            return self.cast(self.constant(number, I32), of)
        return self.add(make_constant(number, of.type))

    def cast(self, x: SSAValue, to: Element) -> SSAValue:
        return x if x.type == to.type else self.make(opf.CastOp, [x], to)

    def convert(self, x: SSAValue, to: Element) -> SSAValue:
        return x if x.type == to.type else self.make(kernel.ConvertOp, [x], to)

    def fold(self, kind: str, x: SSAValue) -> SSAValue:
        return self.make(kernel.FoldOp, [x], I64 if kind.startswith("arg") else element(x), kind=kind)

    def __call__(self, name: str, *operands: SSAValue | float, **attributes: Any) -> SSAValue:
        """Adds an elementwise op. A Python number takes the type of the last value among the operands."""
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

    def update(self, yielded: Sequence[SSAValue]) -> None:
        """Finishes a continued region in place: it yields these values, and its op gains the new inputs."""
        assert self._region is not None and self._yield is not None
        self._yield.operands = yielded
        operands = list(self._region.op.operands)
        operands[self._positions.start : self._positions.stop] = self._inputs
        self._region.op.operands = operands

    def region(self, yielded: Sequence[SSAValue]) -> tuple[Region, list[SSAValue]]:
        """Finishes a new region, and returns it with its inputs."""
        self.block.add_op(kernel.YieldOp.of(yielded, []))
        self._drop_unused(len(self.block.args) - len(self._inputs))
        return Region(self.block), self._inputs

    def finish(
        self,
        op_class: type[kernel.RegionKernel],
        yielded: Sequence[SSAValue],
        result_types: Sequence[Attribute],
        domain: Shape | None = None,
        main_operands: Sequence[SSAValue] = (),
        location: LocationAttr | None = None,
        **attributes: Any,
    ) -> kernel.RegionKernel:
        """Inserts a new kernel op with this region as its body. A `DomainKernel` needs its `domain`.

        A continued body is taken from its op, whose main operands and other regions the new one gets too.
        """
        regions = [Region() for _ in op_class.REGION_DEFS[:-1]]
        if self._region is None or self._yield is None:
            self.block.add_op(kernel.YieldOp.of(yielded, []))
        else:
            old, self._yield.operands = self._region.op, yielded
            main_operands, regions = old.operands[: self._positions.start], [each.clone() for each in old.regions[:-1]]
            old.regions[-1].detach_block(self.block)
        given = len(self.block.args) - len(self._inputs)
        self._drop_unused(given)
        read = zip(self._inputs, self.block.args[given:], strict=True)
        pointwise = (value for value, held in read if not is_tensor(held))
        sizes = []
        if domain is not None and stretches(_static_broadcast(pointwise), _static(domain)):
            sizes = [self.rewrite.index(size) for size in domain]
        op = op_class.of(
            [*main_operands, *self._inputs, *sizes], result_types, *regions, Region(self.block), **attributes
        )
        return self.rewrite.insert(op, location)

    def close(self, yielded: Sequence[SSAValue]) -> tuple[Region, list[SSAValue]]:
        """Finishes a new region, and returns it with the inputs that it reads."""
        self.block.add_op(kernel.YieldOp.of(yielded, []))
        self._drop_unused(len(self.block.args) - len(self._inputs))
        return Region(self.block), self._inputs

    def _drop_unused(self, given: int) -> None:
        for op in reversed(list(self.block.ops)[:-1]):
            if op.results[0].first_use is None:
                self.block.erase_op(op)
        for argument in reversed(self.block.args[given:]):
            if argument.first_use is None:
                del self._inputs[argument.index - given]
                self.block.erase_arg(argument)


def _static(shape: Shape) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in shape)


def _static_broadcast(values: Iterable[SSAValue]) -> tuple[int | None, ...]:
    shapes = Shapes()
    return _static(shapes.broadcast(*(shapes[value] for value in values)))
