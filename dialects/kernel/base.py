"""What the kernel ops with a region share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar

from xdsl.dialects import arith
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.irdl import (
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsolatedFromAbove, Pure
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import Op
from opfuse.dialects.kernel.region_ops import (
    ConvertOp,
    FoldOp,
    IndexOp,
    RotateOp,
    ScatterOp,
    YieldOp,
)
from opfuse.dialects.locations import Origin, origins
from opfuse.dialects.opf.elementwise import ElementwiseOp
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_index, is_tensor
from opfuse.support.elements import Element


class RegionKernel(Op):
    """A kernel that runs its region at every point of a domain.

    Its operands are its own (a product's factors), then the *inputs*, then any sizes of the domain. The
    region's arguments are the kernel's own (the product), then one for each input: a scalar for an input
    read at the point, with broadcasting; a tensor for one read by `kernel.load`; or an `index`.
    """

    REGION_OPS: ClassVar[tuple[type, ...]] = ()  # beyond the elementwise ops

    outputs = var_result_def(TensorType)
    traits = traits_def(Pure(), IsolatedFromAbove())

    @property
    def own_arguments(self) -> int:
        return 0

    @property
    def own_operands(self) -> int:
        return 0

    @property
    def block(self) -> Block:
        return self.regions[0].block

    @property
    def yielded(self) -> Sequence[SSAValue]:
        assert self.block.last_op is not None
        return self.block.last_op.operands

    def inputs(self) -> Iterator[tuple[SSAValue, BlockArgument]]:
        """Each input, with the region's argument for it."""
        return zip(tuple(self.operands)[self.own_operands :], self.block.args[self.own_arguments :], strict=False)

    def pointwise_inputs(self) -> list[SSAValue]:
        return [value for value, argument in self.inputs() if is_tensor(value) and not is_tensor(argument)]

    def sizes(self) -> Sequence[SSAValue]:
        return self.operands[self.own_operands + len(self.block.args) - self.own_arguments :]

    def scatter_target(self, result: int) -> SSAValue | None:
        """The operand that a scattered result starts from."""
        scatter = self.yielded[result].owner
        if not isinstance(scatter, ScatterOp):
            return None
        return next(value for value, argument in self.inputs() if argument is scatter.tensor)

    def _sources(self) -> defaultdict[SSAValue, set[SSAValue]]:
        """For each value of the region, the arguments and coordinates that it comes from, other than through a fold."""
        sources = defaultdict[SSAValue, set[SSAValue]](set, {argument: {argument} for argument in self.block.args})
        for op in self.block.ops:
            if isinstance(op, IndexOp):
                sources[op.result] = {op.result}
            elif not isinstance(op, FoldOp):
                for result in op.results:
                    sources[result] = {each for operand in op.operands for each in sources[operand]}
        return sources

    def result_elements(self) -> Sequence[Element]:
        self._check_region()
        return [element(value) for value in self.yielded]

    def _check_region(self) -> None:
        if len(self.regions[0].blocks) != 1:
            raise VerifyException("expected a region of one block")
        if not isinstance(self.block.last_op, YieldOp) or not 0 < len(self.yielded) == len(self.results):
            raise VerifyException("expected the region to end in a kernel.yield with a value for each result")
        inputs = len(self.block.args) - self.own_arguments
        if not 0 <= inputs <= len(self.operands) - self.own_operands or not all(map(is_index, self.sizes())):
            raise VerifyException("expected the region to have an argument for each input")
        for value, argument in self.inputs():
            is_whole = argument.type == value.type and (isinstance(self, FreeDomainKernel) or not is_index(value))
            if not is_whole and not (is_tensor(value) and argument.type == element(value).type):
                raise VerifyException(f"cannot pass {value.type} to the region as {argument.type}")
        for op in self.block.ops:
            if not isinstance(op, (ElementwiseOp, ConvertOp, RotateOp, arith.ConstantOp, YieldOp, *self.REGION_OPS)):
                raise VerifyException(f"cannot hold {op.name} in its region")
        for value in self.yielded:
            scatter = value.owner
            if is_tensor(value) and not (isinstance(scatter, ScatterOp) and scatter.tensor.owner is self.block):
                raise VerifyException("expected to yield scalars, or a kernel.scatter into an argument")


class FreeDomainKernel(RegionKernel):
    """A kernel whose domain is given as sizes, one for each axis, or else is its inputs' broadcast shape."""

    arguments = var_operand_def()
    body = region_def()

    def domain(self, shapes: Shapes) -> Shape:
        domain = shapes.nonnegative(self.sizes()) or shapes.broadcast(
            *(shapes[value] for value in self.pointwise_inputs())
        )
        for op in self.block.ops:
            if isinstance(op, IndexOp) and op.option("axis") not in range(len(domain)):
                raise VerifyException(f"has no axis {op.option('axis')} for kernel.index")
        return domain

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        domain = self.domain(shapes)
        for value in self.pointwise_inputs():
            shapes.broadcast_to(shapes[value], domain, f"operand {list(self.operands).index(value)}")
        targets = map(self.scatter_target, range(len(self.results)))
        return [domain if target is None else shapes[target] for target in targets]


def absorbed(op: Operation) -> list[Origin]:
    """The ops whose work a kernel does, in order. One that came from text knows only what its region holds."""
    inner = [each for held in op.regions for each in held.block.ops if not isinstance(each, arith.ConstantOp | YieldOp)]
    own = [] if isinstance(op, FreeDomainKernel) else origins(op)
    return list(dict.fromkeys([*own, *(origin for each in inner for origin in origins(each))]))
