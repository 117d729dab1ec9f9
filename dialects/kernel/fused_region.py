"""A region of a kernel op, together with the operands that it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from xdsl.dialects import arith
from xdsl.ir import Block, BlockArgument, Region, SSAValue
from xdsl.irdl import region_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.region_ops import ConvertOp, FieldOp, FoldOp, IndexOp, RotateOp, ScatterOp, YieldOp
from opfuse.dialects.opf.elementwise import ElementwiseOp
from opfuse.dialects.values import element, is_index, is_tensor

if TYPE_CHECKING:
    from opfuse.dialects.kernel.base import KernelOp

    _Descriptor = object
else:
    _Descriptor = property  # xDSL accepts no other kind of descriptor in an op's class


class FusedRegionDef(_Descriptor):
    """Declares a region in the class of a kernel op, as xDSL's `region_def` does. On an op it gives a `FusedRegion`.

    `ops` are those that the region may hold beside the elementwise ones. `given` counts the arguments that the kernel
    itself passes, such as a GEMM's accumulators. A region that is `optional` is left out by having no block.
    """

    def __init__(
        self, *, ops: Sequence[type] = (), given: Callable[[Any], int] = lambda op: 0, optional: bool = False
    ) -> None:
        self.ops = (ElementwiseOp, ConvertOp, FieldOp, RotateOp, arith.ConstantOp, YieldOp, *ops)
        self.given, self.optional = given, optional

    def __set_name__(self, owner: type[KernelOp], name: str) -> None:
        self.name, self.index = name, len(owner.REGION_DEFS)
        owner.REGION_DEFS = (*owner.REGION_DEFS, self)
        owner.__annotations__["REGION_DEFS"] = "ClassVar[tuple]"  # xDSL refuses a constant that is not annotated
        setattr(owner, f"{name}_region", region_def())

    def __get__(self, op: Any, owner: type | None = None) -> FusedRegion:
        return FusedRegion(op, self)


class FusedRegion:
    """Scalar code that a kernel runs at each point, and the group of the op's operands that it reads: its inputs.

    The block's arguments are those that the kernel gives, and then one for each input. An input's argument is a
    scalar if the input is read at the point, with broadcasting; a tensor if `kernel.load` reads it; or an `index`.
    """

    def __init__(self, op: KernelOp, definition: FusedRegionDef) -> None:
        self.op, self.definition = op, definition

    @property
    def region(self) -> Region:
        return self.op.regions[self.definition.index]

    @property
    def block(self) -> Block:
        return self.op.regions[self.definition.index].block

    @property
    def given(self) -> Sequence[BlockArgument]:
        """The arguments that the kernel itself passes."""
        return self.block.args[: self.definition.given(self.op)]

    @property
    def arguments(self) -> Sequence[BlockArgument]:
        """The arguments that stand for the inputs."""
        return self.block.args[self.definition.given(self.op) :]

    @property
    def yielded(self) -> Sequence[SSAValue]:
        assert self.block.last_op is not None
        return self.block.last_op.operands

    @property
    def positions(self) -> range:
        """Where the inputs stand among the op's operands."""
        earlier = self.op.fused_regions(before=self.definition.index) if self.definition.index else ()
        first = self.op.main_operand_count() + sum(len(each.arguments) for each in earlier)
        return range(first, first + len(self.arguments))

    def inputs(self) -> Iterator[tuple[SSAValue, BlockArgument]]:
        """Yields each input with its argument."""
        return zip(tuple(self.op.operands)[self.positions.start :], self.arguments, strict=False)

    def pointwise_inputs(self) -> list[SSAValue]:
        """Returns the tensors that are read at the point."""
        return [value for value, argument in self.inputs() if is_tensor(value) and not is_tensor(argument)]

    def position_of(self, argument: BlockArgument) -> int:
        """Returns where the argument's input stands among the op's operands."""
        return self.positions[argument.index - len(self.given)]

    def scatter_target(self, number: int) -> SSAValue | None:
        """Returns the input that a yielded `kernel.scatter` updates, or None if that yielded value is a scalar."""
        scatter = self.yielded[number].owner
        if not isinstance(scatter, ScatterOp):
            return None
        return next(value for value, argument in self.inputs() if argument is scatter.tensor)

    def sources(self) -> defaultdict[SSAValue, set[SSAValue]]:
        """Maps each value to the arguments and coordinates that it depends on, other than through a `kernel.fold`."""
        sources = defaultdict[SSAValue, set[SSAValue]](set, {argument: {argument} for argument in self.block.args})
        for op in self.block.ops:
            if isinstance(op, IndexOp):
                sources[op.result] = {op.result}
            elif not isinstance(op, FoldOp):
                for result in op.results:
                    sources[result] = {each for operand in op.operands for each in sources[operand]}
        return sources

    def verify(self) -> None:
        if not isinstance(self.block.last_op, YieldOp) or not self.yielded:
            raise VerifyException("expected the region to end in a kernel.yield with a value for each result")
        if len(self.given) != self.definition.given(self.op) or self.positions.stop > len(self.op.operands):
            raise VerifyException("expected the region to have an argument for each input")
        for value, argument in self.inputs():
            is_whole = argument.type == value.type and (IndexOp in self.definition.ops or not is_index(value))
            if not is_whole and not (is_tensor(value) and argument.type == element(value).type):
                raise VerifyException(f"cannot pass {value.type} to the region as {argument.type}")
        for op in self.block.ops:
            if not isinstance(op, self.definition.ops):
                raise VerifyException(f"cannot hold {op.name} in its region")
        for value in self.yielded:
            scatter = value.owner
            if is_tensor(value) and not (isinstance(scatter, ScatterOp) and scatter.tensor.owner is self.block):
                raise VerifyException("expected to yield scalars, or a kernel.scatter into an argument")
