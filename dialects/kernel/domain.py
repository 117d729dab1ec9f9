"""What `kernel.map`, `kernel.reduce` and `kernel.scan` share: an iteration domain that no main operand defines."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects import opf
from opfuse.dialects.kernel.base import RegionKernel
from opfuse.dialects.kernel.loads import Load
from opfuse.dialects.kernel.region_ops import IndexOp
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.locations import Origin
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Dim, Shape
from opfuse.dialects.values import is_index, is_tensor, rank

_ONE_INSTRUCTION = {"abs", "add", "and", "cast", "compare", "convert", "index", "max", "min", "mul", "neg", "not", "or"}
_ONE_INSTRUCTION |= {"relu", "select", "sub", "xor"}


def is_one_instruction(op: Operation) -> bool:
    return op.name.partition(".")[2] in _ONE_INSTRUCTION


class DomainSpec(KernelSpec):
    """The operands of the launch are the body's inputs, the sizes of the domain, and the outputs."""

    inputs: int  # how many the body has
    pointwise: tuple[int, ...]  # those read or written at the point, numbered among the inputs and the outputs
    coordinates: bool = False  # whether the body holds a kernel.index
    loads: tuple[Load, ...] = ()  # each kernel.load of the body, or none to leave them all as scalar accesses
    costly_ops: int = 0  # how many at each point take many instructions, as a division or an exponential does

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        if not 0 <= self.inputs <= len(inputs) or not all(map(is_index, inputs[self.inputs :])):
            raise VerifyException("expected 'inputs' to count the operands before the sizes of the domain")
        expect_tensors("pointwise", self.pointwise, [*inputs[: self.inputs], *outputs])
        expect_tensors("loads", (load.input for load in self.loads), inputs[: self.inputs])
        if any(len(load.subscripts) != rank(inputs[load.input]) for load in self.loads):
            raise VerifyException("expected each of 'loads' to have a subscript for each axis of its tensor")

    def may_alias(self, operand: int, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> bool:
        return operand in self.pointwise and all(each.type == inputs[operand].type for each in outputs)


class DomainKernel(RegionKernel):
    """A kernel whose domain is given by a size for each axis, or else is the broadcast shape of its inputs."""

    arguments = var_operand_def()

    def main_operand_count(self) -> int:
        return 0

    def own_origins(self) -> list[Origin]:
        return []

    def domain(self, shapes: Shapes) -> Shape:
        domain = shapes.nonnegative(self.sizes()) or shapes.broadcast(
            *(shapes[value] for value in self.body.pointwise_inputs())
        )
        for op in self.body.block.ops:
            if isinstance(op, IndexOp) and op.option("axis") not in range(len(domain)):
                raise VerifyException(f"has no axis {op.option('axis')} for kernel.index")
        return domain

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        domain = self.domain(shapes)
        for value in self.body.pointwise_inputs():
            shapes.broadcast_to(shapes[value], domain, f"operand {list(self.operands).index(value)}")
        targets = map(self.body.scatter_target, range(len(self.results)))
        return [domain if target is None else shapes[target] for target in targets]

    def launch_inputs(self, shapes: Shapes) -> Sequence[SSAValue | Dim]:
        return [*(value for value, _ in self.body.inputs()), *self.domain(shapes)]

    def domain_fields(self) -> dict[str, Any]:
        """Returns the fields of a `DomainSpec`."""
        body, count = self.body, len(self.body.arguments)
        read = [argument.index for value, argument in body.inputs() if is_tensor(value) and not is_tensor(argument)]
        written = [count + number for number, value in enumerate(body.yielded) if not is_tensor(value)]
        has_index = any(isinstance(op, IndexOp) for op in body.block.ops)
        sources = body.sources()
        costly = [op for op in body.block.ops if isinstance(op, opf.TableOp) and not is_one_instruction(op)]
        costly_ops = sum(not all(map(is_index, sources[op.result])) for op in costly)
        return {"inputs": count, "pointwise": (*read, *written), "coordinates": has_index, "costly_ops": costly_ops}
