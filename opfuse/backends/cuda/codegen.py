"""Writes the CUDA that is particular to one kernel op: its region as a `Body`, or its options as a `Spec`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import cast

from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.backends.base.places import place_comment
from opfuse.backends.base.region_writer import RegionWriter, is_rounding, may_approximate
from opfuse.dialects import kernel, opf
from opfuse.dialects.base import normalize_axes
from opfuse.dialects.kernel.loads import load_ops
from opfuse.dialects.kernel.ranges import Range, integer_ranges
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, is_index, rank, splat, static_shape
from opfuse.support.elements import BF16, F16, F32, F64, I32, I64, Element, Kind

_EXACT_OPS = ("abs", "neg", "relu", "rem")


def instance(template: str, *arguments: object) -> str:
    """Returns `template<arguments>` in C++."""
    spelled = (str(argument).lower() if isinstance(argument, bool) else str(argument) for argument in arguments)
    return f"{template}<{', '.join(spelled)}>"


def literal(number: float, of: Element) -> str:
    if of.kind is Kind.BOOL:
        return "true" if number else "false"
    if of.kind is Kind.INTEGER:
        return "lowest<i64>()" if number == -(2**63) else str(number)
    if math.isnan(number):
        return "infinity() * 0.f"
    if math.isinf(number):
        return "-infinity()" if number < 0 else "infinity()"
    return repr(number) + ("" if of is F64 else "f")


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def struct(name: str, op: Operation, members: Iterable[str]) -> str:
    return "\n".join([f"struct {name} {{{place_comment(op)}", *_indented(members), "};"])


def _is_rounded(value: SSAValue) -> bool:
    """Returns whether a float's own type holds it exactly: it is rounded or loaded, or an exact op on such values."""
    if isinstance(value, BlockArgument):
        return isinstance(value.block.parent_op(), kernel.MapOp)  # other kernels pass their accumulators in
    op = cast(Operation, value.owner)
    if isinstance(op, opf.TableOp) and op.ROW.name in _EXACT_OPS:
        return all(map(_is_rounded, op.operands))
    return is_rounding(op) or isinstance(op, kernel.LoadOp)


def _is_constant(value: SSAValue) -> bool:
    return splat(value.owner.x if isinstance(value.owner, opf.CastOp) else value) is not None


def _divides_by_constant(op: opf.TableOp) -> bool:
    """Returns whether `op::div_by_constant` can do the op. A power of two needs only a product."""
    is_division = op.ROW.name == "div" and element(op.result).compute is F32
    divisor = abs(splat(op.operands[1]) or 0) if is_division else 0
    return 1 < divisor < 2**20 and divisor == int(divisor) and int(divisor).bit_count() > 1


class BodyWriter(RegionWriter):
    """Writes a region as the members of a C++ `Body`, which reach the operands through point.cuh."""

    def types(self) -> list[str]:
        outputs = (self.region.yielded[number] for number in self.results)
        return [
            f"using Inputs = {instance('Types', *map(element, self.inputs))};",
            f"using Outputs = {instance('Types', *map(element, outputs))};",
        ]

    def _function(self, head: str, given: Sequence[SSAValue], lines: Iterable[str]) -> list[str]:
        parameters = "".join(f", {element(value).compute} {self.names[value]}" for value in given)
        return [f"template <class Point> static DEV {head}(Point& at{parameters}) {{", *_indented(lines), "}"]

    def apply(self) -> list[str]:
        return self._function("void apply", self.given, self._writes(self.results))

    def term(self, value: SSAValue) -> list[str]:
        """Returns a function for the value that the kernel collects from other points: a scan's term, or rope's x."""
        return self._function("auto term", self.given[:-1], [*self.statements([value]), f"return {self.names[value]};"])

    def _coordinate(self, axis: int) -> str:
        """Returns the point's coordinate. Reductions and scans reorder the axes, with the row's own last."""
        op, count = self.region.op, rank(self.region.op.results[0])
        if not self.given and not isinstance(op, kernel.Reduction):
            return f"coordinate<{axis}>(at)"
        along = sorted(normalize_axes(op.option("axes", [op.option("axis")]), count))
        order = [*([other for other in range(count) if other not in along] or [-1]), *along]
        return f"coordinate{'_from_end' if axis in along and op.option('reverse') else ''}<{order.index(axis)}>(at)"

    def _writes(self, results: Iterable[int]) -> list[str]:
        needed: list[SSAValue] = []
        lines = []
        for index in results:
            value = self.region.yielded[index]
            scatters = isinstance(value.owner, kernel.ScatterOp)
            operands = value.owner.operands[1:] if isinstance(value.owner, kernel.ScatterOp) else [value]
            needed += operands
            lines.append(
                f"{'scatter' if scatters else 'write'}<{self.results.index(index)}>({self._listed('at', operands)});"
            )
        return self.statements(needed) + lines

    def read(self, argument: BlockArgument) -> str:
        return f"{'scalar' if is_index(argument) else 'read'}<{self.inputs.index(argument)}>(at)"

    def declare(self, value: SSAValue) -> str:
        return f"const {element(value).compute} {self.names[value]}"

    def _listed(self, first: str, values: Iterable[SSAValue]) -> str:
        return ", ".join([first, *(self.names[value] for value in values)])

    @cached_property
    def _ranges(self) -> dict[SSAValue, Range]:
        if not isinstance(op := self.region.op, kernel.DomainKernel):
            return {}
        return integer_ranges(self.region, [Size.of(size).constant or 2**62 for size in op.domain(Shapes())])

    def _is_small(self, value: SSAValue) -> bool:
        """Returns whether the value is an i64 that 32 bits can hold."""
        return value in self._ranges and element(value) is I64 and self._ranges[value].is_within(Range.of(I32))

    def _subscripts(self, load: kernel.LoadOp) -> Iterator[str]:
        """Yields the load's coordinates, and marks those that are in bounds at every point of the domain."""
        for coordinate, size in zip(load.coordinates, static_shape(load.tensor), strict=True):
            is_inside = size and coordinate in self._ranges and self._ranges[coordinate].is_within(Range(0, size - 1))
            may_clamp = is_inside and isinstance(self.region.op, kernel.DomainKernel)
            yield f"InBounds{{{self.names[coordinate]}}}" if may_clamp else self.names[coordinate]

    def expression(self, op: Operation) -> str:
        of, operands = element(op.results[0]), [self.names[operand] for operand in op.operands]
        if isinstance(op, opf.TableOp):
            template = (may_approximate(op) and op.ROW.cuda_half) or op.ROW.cuda
            if template == op.ROW.cuda and _divides_by_constant(op):
                template = "op::div_by_constant({0}, {1})"
            is_small = self._is_small(op.result)
            is_narrow = of.kind is Kind.INTEGER and of.size < 4 and _is_constant(op.operands[-1])  # a product, in i32
            if op.ROW.name in ("div", "rem") and (is_narrow or (is_small and all(map(self._is_small, op.operands)))):
                operands = [f"i32({operand})" for operand in operands]
            text = template.format(*operands, **{name: op.option(name, "none") for name in op.ROW.attributes})
            return f"i32({text})" if is_small else text
        if is_rounding(op):
            return operands[0] if _is_rounded(op.operands[0]) else f"op::rounded<{of}>({operands[0]})"
        if isinstance(op, opf.CastOp | kernel.ConvertOp):
            of = I32 if self._is_small(op.result) else of
            return f"op::{'cast' if isinstance(op, opf.CastOp) else 'convert'}<{of}>({operands[0]})"
        if isinstance(op, kernel.FieldOp):
            return f"{instance('op::field', of, op.option('bits'))}({', '.join(operands)})"
        if isinstance(op, kernel.RotateOp):
            return f"rotate<{of}>({', '.join(operands)})"
        if isinstance(op, kernel.IndexOp):
            return self._coordinate(op.option("axis"))
        if isinstance(op, kernel.LoadOp):
            numbers = self.inputs.index(op.tensor), load_ops(self.region).index(op)
            return f"{instance('load', *numbers)}({', '.join(['at', *self._subscripts(op)])})"
        number = splat(op.results[0])
        assert number is not None, f"{op.name} in a region"
        return literal(number, of)


class StoringWriter(BodyWriter):
    """Writes a region whose results go straight to memory. A store rounds, so a last cast need not."""

    def expression(self, op: Operation) -> str:
        is_last = all(isinstance(use.operation, kernel.YieldOp) for use in op.results[0].uses)
        if is_last and isinstance(op, opf.CastOp) and element(op.x) is F32 and element(op.result) in (F16, BF16):
            return self.names[op.x]
        return super().expression(op)


def body_source(op: kernel.DomainKernel) -> str:
    """Returns the `Body` of a map."""
    writer = StoringWriter(op.body, op.body.arguments, range(len(op.results)))
    return struct("Body", op, writer.types() + writer.apply())


def flags(**values: object) -> list[str]:
    return [f"static constexpr bool {name} = {str(bool(value)).lower()};" for name, value in values.items()]
