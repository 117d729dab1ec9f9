"""A factor of a product that a region computes, and what each of the region's values depends on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from opfuse.backends.base.plan import Kernel
from opfuse.backends.base.views import View, contiguous_strides
from opfuse.backends.cuda.kernels.domain import Divisor
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import GemmSpec
from opfuse.dialects.kernel.factor_spec import FactorSpec, Node
from opfuse.support.elements import F16, I64, Element


class FactorParams(Struct):
    inputs: Annotated[Sequence[Operand], "Operand<RANK>[INPUTS]"]
    sizes: Annotated[Sequence[Divisor], "Divisor[AXES]"]  # of the factor's axes but K
    batch_strides: Annotated[Sequence[int], "i64[2]"]  # in lines


@dataclass(frozen=True)
class Factor:
    """A or B as a function of a line and of k. A line is a row of A or a column of B, counted on through the batch."""

    nodes: tuple[Node, ...]
    inputs: tuple[View | int, ...]
    shape: tuple[int, ...]
    k_axis: int
    element: Element
    operand: View | None = None  # that holds its elements as they are
    k_step: int = 1  # the nodes see each k multiplied by this
    is_weight: bool = False  # a program sees few shapes of those, so their strides go into the code

    @staticmethod
    def of(kernel: Kernel[GemmSpec], spec: FactorSpec) -> "Factor":
        view = kernel.tensors()[spec.operand]
        inputs = tuple(kernel.inputs[position] for position in spec.inputs)
        is_weight = spec.operand > 0 and (len(view.shape) == 2 or bool(kernel.spec.grouping))
        to = F16 if view.element.is_fp8 else view.element  # which holds FP8
        nodes = spec.nodes + (Node("convert", to, (len(spec.nodes) - 1,)),) * view.element.is_fp8
        return Factor(nodes, inputs, view.shape, _k_axis(view, spec.operand), to, is_weight=is_weight)

    @staticmethod
    def reading(view: View, operand: int) -> "Factor":
        """Returns the factor of an operand that has no region. FP8 is widened to f16, which holds it."""
        rank, to = len(view.shape), F16 if view.element.is_fp8 else view.element
        indices = (Node("index", I64, number=axis) for axis in range(rank))
        read = Node("load", view.element, tuple(range(rank + 1)))
        nodes = (Node("input", view.element), *indices, read, Node("convert", to, (rank + 1,)))
        stored, is_weight = view if to is view.element else None, operand > 0 and rank == 2
        return Factor(nodes, (view,), view.shape, _k_axis(view, operand), to, stored, is_weight=is_weight)

    @property
    def k(self) -> int:
        return self.shape[self.k_axis]

    @property
    def line_axes(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis != self.k_axis]

    @property
    def line_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.line_axes) or (1,)

    @property
    def lines(self) -> int:
        return math.prod(self.line_shape)

    @property
    def views(self) -> list[View]:
        return [each for each in self.inputs if isinstance(each, View)]

    @property
    def stored_bytes(self) -> int:
        """About how many bytes it reads. Its inputs may hold other factors too, as a fused weight does."""
        fields = [node.number for node in self.nodes if node.op == "field"]
        bits = max(fields or [view.element.bits for view in self.views if view.count >= self.lines * self.k] or [64])
        return min(sum(view.distinct_bytes for view in self.views), self.lines * self.k * (2 * bits + 1) // 16)

    @property
    def input_rank(self) -> int:
        return max([1, *(len(view.shape) for view in self.views)])

    def part(self, node: int) -> "Factor":
        """Returns the factor that yields one of this one's values."""
        return replace(self, nodes=self.nodes[: node + 1], element=self.nodes[node].element.compute, operand=None)

    def pruned(self) -> "Factor":
        """Returns the factor without the nodes and inputs that its value does not need."""
        needed = {len(self.nodes) - 1}
        for number in reversed(range(len(self.nodes))):
            needed.update(self.nodes[number].operands if number in needed else ())
        kept = sorted(needed)
        inputs = sorted({self.nodes[number].number for number in kept if self.nodes[number].op == "input"})

        def renumbered(node: Node) -> Node:
            number = inputs.index(node.number) if node.op == "input" else node.number
            return replace(node, operands=tuple(map(kept.index, node.operands)), number=number)

        nodes = tuple(renumbered(self.nodes[number]) for number in kept)
        return replace(self, nodes=nodes, inputs=tuple(self.inputs[number] for number in inputs))

    def in_own_order(self, view: View) -> View:
        """Returns a view of lines and then k with its axes in the factor's order."""
        if len(self.shape) == 1:
            return replace(view, shape=self.shape, strides=view.strides[-1:])
        return view if self.k_axis == len(self.shape) - 1 else view.transposed()

    def stand_in(self, number: int) -> View:
        """Returns a view with no memory, whose strides count lines. A `Problem` can carry it in the factor's place."""
        strides = (*contiguous_strides(self.line_shape), 0)
        return self.in_own_order(View(-1 - number, self.element, (*self.line_shape, self.k), strides))

    def params(self, stand_in: View | None = None) -> FactorParams:
        """Returns the parameters of its device code. `stand_in` is the factor's view in a `Problem`."""
        return FactorParams(
            inputs=[Operand.of(each, self.input_rank) for each in self.inputs or [None]],
            sizes=[Divisor.of(size) for size in self.line_shape],
            batch_strides=stand_in.strides[:2] if stand_in else (0, 0),
        )


def factors_of(kernel: Kernel[GemmSpec]) -> dict[int, Factor]:
    """Returns A and then each B, by the position of its operand."""
    regions = {spec.operand: Factor.of(kernel, spec) for spec in kernel.spec.factors}
    operands = sorted({0, *(each for part in kernel.spec.parts for each in part.b)})
    return {each: regions.get(each) or Factor.reading(kernel.tensors()[each], each) for each in operands}


def _k_axis(view: View, operand: int) -> int:
    return len(view.shape) - (2 if operand and len(view.shape) > 1 else 1)


def sources(nodes: Sequence[Node]) -> list[frozenset[int]]:
    """Returns, for each node, the fields and the coordinates that it depends on, other than through a field."""
    found: list[frozenset[int]] = []
    for number, node in enumerate(nodes):
        is_source = node.op in ("index", "field")
        found.append(frozenset([number]) if is_source else frozenset().union(*(found[each] for each in node.operands)))
    return found
