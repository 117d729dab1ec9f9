"""Writes a kernel's region as straight-line device code. Each back end supplies its language in a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.backends.base.places import place_comment
from opfuse.dialects import kernel, opf
from opfuse.dialects.values import element, is_tensor
from opfuse.support.elements import Kind


def is_rounding(op: Operation) -> bool:
    """Returns whether the op is a cast to its operand's own type, which asks for the correctly rounded value."""
    return isinstance(op, opf.CastOp) and op.x.type == op.result.type and element(op.x).kind is Kind.FLOAT


def may_approximate(op: opf.TableOp) -> bool:
    """Returns whether the op has a 16-bit result on which no decision depends, and so may use faster arithmetic."""
    of = element(op.result)
    return of.compute is not of and not any(is_rounding(use.operation) for use in op.result.uses)


def _post_order(wanted: Sequence[SSAValue]) -> list[SSAValue]:
    """Returns these values and all that they need, operands first. Equal work gets equal code in any order of ops."""
    ordered: dict[SSAValue, None] = {}
    waiting = list(reversed(wanted))
    while waiting:
        owner = waiting[-1].owner
        missing = [each for each in owner.operands if each not in ordered] if isinstance(owner, Operation) else []
        if missing:
            waiting += reversed(missing)
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


class RegionWriter(ABC):
    """Names a region's values, and writes the statements that compute some of them.

    `inputs` are the region's arguments in the order of the kernel's operands. `results` picks among the values that
    the region yields. `given` are the values that the kernel passes in, such as a GEMM's accumulators.
    """

    def __init__(
        self,
        region: kernel.FusedRegion,
        inputs: Sequence[SSAValue],
        results: Sequence[int],
        given: Sequence[SSAValue] = (),
    ) -> None:
        self.region, self.inputs, self.results, self.given = region, inputs, results, given
        self.values = _post_order([*given, *(region.yielded[number] for number in results)])
        self.names = {value: f"v{number}" for number, value in enumerate(self.values)}

    @abstractmethod
    def declare(self, value: SSAValue) -> str:
        """Returns what stands before the `=` in the value's definition."""

    @abstractmethod
    def read(self, argument: BlockArgument) -> str:
        """Returns an expression for an input at the point."""

    @abstractmethod
    def expression(self, op: Operation) -> str:
        """Returns an expression for the op's result."""

    def statements(self, wanted: Sequence[SSAValue]) -> list[str]:
        """Returns the definitions of `wanted` and of all that they need, except for folds and given values."""
        needed, lines = set(wanted), []
        for value in reversed(self.values):
            if value in needed and value not in self.given and not is_tensor(value):
                if isinstance(value, BlockArgument):
                    lines.append(f"{self.declare(value)} = {self.read(value)};")
                elif isinstance(op := value.owner, Operation) and not isinstance(op, kernel.FoldOp):
                    needed.update(op.operands)
                    lines.append(f"{self.declare(value)} = {self.expression(op)};{place_comment(op)}")
        return lines[::-1]
