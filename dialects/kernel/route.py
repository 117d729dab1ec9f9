"""`kernel.route`: several small kernels that each work on a token's own row, run as one."""

import math
from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, region_def, var_operand_def, var_result_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.base import KernelOp
from opfuse.dialects.kernel.region_ops import YieldOp
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.locations import Origin
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, rank, static_shape
from opfuse.support.elements import Element


def row_bytes(kernels: Iterable[Operation]) -> int:
    """Returns the size of one token's rows of the kernels' results, each padded to 8 bytes."""
    rows = (element(x).bytes_for(math.prod(filter(None, static_shape(x)[1:]))) for op in kernels for x in op.results)
    return sum(size + -size % 8 for size in rows)


class RouteSpec(KernelSpec, family="route"):
    row_bytes: int  # a bound on what the kernels' results take for one token

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if not outputs or not all(map(rank, outputs)):
            raise VerifyException("expected outputs with a row for each token")


@irdl_op_definition
class RouteOp(KernelOp):
    """Runs the kernels and views in its region. Each value there has a row for each token, along its first axis.

    A row depends only on the same row of the others, so a warp takes a token through all the kernels. The first
    operand has the tokens too. fuse-routing makes this op of a router's softmax, top-k and renormalising.
    """

    name = "kernel.route"
    inputs = var_operand_def()
    outputs = var_result_def(TensorType)
    rows_region = region_def()

    @property
    def block(self) -> Block:
        return self.rows_region.block

    @property
    def yielded(self) -> Sequence[SSAValue]:
        assert self.block.last_op is not None
        return self.block.last_op.operands

    def check_regions(self) -> None:
        if len(self.rows_region.blocks) != 1 or not isinstance(self.block.last_op, YieldOp):
            raise VerifyException("expected a region of one block, 'rows', that ends in a kernel.yield")
        expect_tensors("inputs", [0], self.inputs)
        if tuple(self.block.arg_types) != tuple(self.operand_types) or not rank(self.inputs[0]):
            raise VerifyException("expected the region to take the operands, of which the first has the tokens")
        if [each.type for each in self.yielded] != list(self.result_types):
            raise VerifyException("expected the region to yield the results")
        if not all(rank(each) and None not in static_shape(each)[1:] for each in self.results):
            raise VerifyException("expected each result to have rows of a static shape")

    def result_elements(self) -> Sequence[Element]:
        return [element(each) for each in self.yielded]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [(shapes[self.inputs[0]][0], *(size or 0 for size in static_shape(each)[1:])) for each in self.yielded]

    def absorbed(self) -> list[Origin]:
        kernels = (op for op in self.block.ops if isinstance(op, KernelOp))
        return list(dict.fromkeys(origin for op in kernels for origin in op.absorbed()))

    def kernel_name(self) -> str:
        return "route"

    def spec(self, shapes: Shapes) -> RouteSpec:
        return RouteSpec(row_bytes=row_bytes(op for op in self.block.ops if isinstance(op, KernelOp)))
