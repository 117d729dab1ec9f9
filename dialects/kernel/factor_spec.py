"""A factor's region as plain data in a spec. Its code depends on the layouts, so it is written at the call."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import BlockArgument, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.fused_region import FusedRegion
from opfuse.dialects.opf.elementwise import TableOp
from opfuse.dialects.values import constant_array, element, is_index, splat, static_shape
from opfuse.support.elements import I64, Element

FP4, E8M0 = "f4E2M1FN", "f8E8M0FNU"
_SMALL_FLOATS = {
    FP4: np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel(),
    E8M0: np.append(2.0 ** np.arange(-127, 128), np.nan),
}


@dataclass(frozen=True)
class Node:
    """One value of a region. Its operands are the numbers of earlier nodes."""

    op: str  # the op's name without its dialect, or "input"
    element: Element
    operands: tuple[int, ...] = ()
    number: int = 0  # an input's number, an index's axis, or a field's bits
    options: tuple[str, ...] = ()  # a constant's value, the type that a table lists, or an elementwise op's attributes


@dataclass(frozen=True)
class FactorSpec:
    operand: int  # the position of the A or B that the region stands for
    inputs: tuple[int, ...]  # the positions of the region's inputs
    nodes: tuple[Node, ...]  # the last is the one yielded

    @staticmethod
    def of(operand: int, region: FusedRegion) -> "FactorSpec":
        nodes: dict[Node, int] = {}
        numbers: dict[SSAValue, int] = {}
        inputs: list[int] = []

        def visit(value: SSAValue) -> int:
            if value not in numbers:
                if isinstance(value, BlockArgument):
                    inputs.append(region.position_of(value))
                    table = _table(region.op.operands[inputs[-1]])
                    node = Node("input", I64 if is_index(value) else element(value), (), len(inputs) - 1, table)
                else:
                    node = _node(value, tuple(map(visit, value.owner.operands)))  # type: ignore[union-attr]
                numbers[value] = nodes.setdefault(node, len(nodes))
            return numbers[value]

        visit(region.yielded[0])
        return FactorSpec(operand, tuple(inputs), tuple(nodes))

    def verify(self, inputs: Sequence[SSAValue]) -> None:
        is_ordered = all(0 <= each < own for own, node in enumerate(self.nodes) for each in node.operands)
        if not self.nodes or not is_ordered or not {self.operand, *self.inputs} <= set(range(len(inputs))):
            raise VerifyException("expected each of 'factors' to refer to operands, and its nodes to earlier ones")


def _table(value: SSAValue) -> tuple[str, ...]:
    """Returns the name of the small float type whose values a constant lists, or else nothing."""
    entries = constant_array(value) if static_shape(value) in ((16,), (256,)) else None
    listed = () if entries is None else entries.astype(np.float64)
    return tuple(name for name, values in _SMALL_FLOATS.items() if np.array_equal(listed, values, equal_nan=True))


def _node(value: SSAValue, operands: tuple[int, ...]) -> Node:
    op, of = value.owner, element(value)
    if not operands and (number := splat(value)) is not None:
        return Node("constant", of, options=(repr(number),))
    name = op.name.removeprefix("opf.").removeprefix("kernel.")  # type: ignore[union-attr]
    if isinstance(op, TableOp):
        return Node(name, of, operands, options=tuple(op.option(each, "none") for each in op.ROW.attributes))
    options = op.options()  # type: ignore[union-attr]
    return Node(name, of, operands, options.get("axis", options.get("bits", 0)))
