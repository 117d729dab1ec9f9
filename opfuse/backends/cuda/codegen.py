"""Writes the CUDA that is particular to one kernel op: its region as a `Body`, or its options as a `Spec`."""

import math
from collections.abc import Iterable, Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.backends.base.places import place_comment
from opfuse.backends.base.plan import instance
from opfuse.dialects import kernel, opf
from opfuse.dialects.base import normalize_axes
from opfuse.dialects.values import element, is_index, is_tensor, rank, splat
from opfuse.support.elements import F64, Element, Kind


def _is_rounding(op: Operation) -> bool:
    """Returns whether the op is a cast to its operand's own type, which asks for the correctly rounded value."""
    return isinstance(op, opf.CastOp) and op.x.type == op.result.type and element(op.x).kind is Kind.FLOAT


def _literal(number: float, of: Element) -> str:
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


def _in_order_of_need(wanted: Sequence[SSAValue]) -> list[SSAValue]:
    """These and all that they need, operands first. Equal work comes out equal, however the region lists it."""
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


class BodyWriter:
    """Writes a region, or one part of an epilogue. `given` are the values that the kernel hands to `apply`."""

    def __init__(
        self,
        region: kernel.FusedRegion,
        inputs: Sequence[SSAValue],
        results: Sequence[int],
        given: Sequence[SSAValue] = (),
    ) -> None:
        self._region, self._inputs, self._results, self._given = region, inputs, results, given
        self._values = _in_order_of_need([*given, *(region.yielded[number] for number in results)])
        self._names = {value: f"v{number}" for number, value in enumerate(self._values)}

    def types(self) -> list[str]:
        outputs = (self._region.yielded[number] for number in self._results)
        return [
            f"using Inputs = {instance('Types', *map(element, self._inputs))};",
            f"using Outputs = {instance('Types', *map(element, outputs))};",
        ]

    def _function(self, head: str, given: Sequence[SSAValue], lines: Iterable[str]) -> list[str]:
        parameters = "".join(f", {element(value).compute} {self._names[value]}" for value in given)
        return [f"template <class Point> static DEV {head}(Point& at{parameters}) {{", *_indented(lines), "}"]

    def apply(self) -> list[str]:
        return self._function("void apply", self._given, self._writes(self._results))

    def term(self, value: SSAValue) -> list[str]:
        """The value that the kernel takes from other points, to make the last of what it hands to `apply`."""
        return self._function(
            "auto term", self._given[:-1], [*self._statements([value]), f"return {self._names[value]};"]
        )

    def _coordinate(self, axis: int) -> str:
        """The kernel has the axes that pick a row first, and at least one of them."""
        op, count = self._region.op, rank(self._region.op.results[0])
        if not self._given and not isinstance(op, kernel.ReduceOp):
            return f"coordinate<{axis}>(at)"
        along = sorted(normalize_axes(op.option("axes", [op.option("axis")]), count))
        order = [*([other for other in range(count) if other not in along] or [-1]), *along]
        return f"coordinate{'_from_end' if axis in along and op.option('reverse') else ''}<{order.index(axis)}>(at)"

    def rows(self, op: kernel.ReduceOp) -> list[str]:
        """A sweep for each fold and one for the results, each redoing the work that it needs."""
        lines = []
        for fold in (value.owner for value in self._values):
            if isinstance(fold, kernel.FoldOp):
                kind = f"fold::{fold.option('kind').title()}{{}}"
                lines += [
                    f"{self._declare(fold.result)} = row.fold({kind}, [&](auto& at) {{{place_comment(fold)}",
                    *_indented([*self._statements([fold.x]), f"return {self._names[fold.x]};"]),
                    "});",
                ]
        for method, per_row in (("each_point", False), ("once", True)):
            if results := [index for index in range(len(op.results)) if op.is_per_row(index) == per_row]:
                lines += [f"row.{method}([&](auto& at) {{", *_indented(self._writes(results)), "});"]
        return ["template <class Row> static DEV void apply(Row& row) {", *_indented(lines), "}"]

    def _writes(self, results: Iterable[int]) -> list[str]:
        needed: list[SSAValue] = []
        lines = []
        for index in results:
            value = self._region.yielded[index]
            scatters = isinstance(value.owner, kernel.ScatterOp)
            operands = value.owner.operands[1:] if isinstance(value.owner, kernel.ScatterOp) else [value]
            needed += operands
            lines.append(
                f"{'scatter' if scatters else 'write'}<{self._results.index(index)}>({self._listed('at', operands)});"
            )
        return self._statements(needed) + lines

    def _statements(self, wanted: Sequence[SSAValue]) -> list[str]:
        """Defines `wanted`, and all that they need short of folds and what is given."""
        needed, lines = set(wanted), []
        for value in reversed(self._values):
            if value in needed and value not in self._given and not is_tensor(value):
                if isinstance(value, BlockArgument):
                    method = "scalar" if is_index(value) else "read"
                    lines.append(f"{self._declare(value)} = {method}<{self._input_number(value)}>(at);")
                elif isinstance(op := value.owner, Operation) and not isinstance(op, kernel.FoldOp):
                    needed.update(op.operands)
                    lines.append(f"{self._declare(value)} = {self._expression(op)};{place_comment(op)}")
        return lines[::-1]

    def _input_number(self, argument: SSAValue) -> int:
        return self._inputs.index(argument)

    def _declare(self, value: SSAValue) -> str:
        return f"const {element(value).compute} {self._names[value]}"

    def _listed(self, first: str, values: Iterable[SSAValue]) -> str:
        return ", ".join([first, *(self._names[value] for value in values)])

    def _expression(self, op: Operation) -> str:
        of, operands = element(op.results[0]), [self._names[operand] for operand in op.operands]
        if isinstance(op, opf.TableOp):
            may_approximate = of.is_storage_only and not any(_is_rounding(use.operation) for use in op.result.uses)
            template = (may_approximate and op.ROW.cuda_half) or op.ROW.cuda
            return template.format(*operands, **{name: op.option(name, "none") for name in op.ROW.attributes})
        if _is_rounding(op):
            return f"op::rounded<{of}>({operands[0]})"
        if isinstance(op, opf.CastOp | kernel.ConvertOp):
            return f"op::{'cast' if isinstance(op, opf.CastOp) else 'convert'}<{of}>({operands[0]})"
        if isinstance(op, kernel.RotateOp):
            return f"rotate<{of}>({', '.join(operands)})"
        if isinstance(op, kernel.IndexOp):
            return self._coordinate(op.option("axis"))
        if isinstance(op, kernel.LoadOp):
            return f"load<{self._input_number(op.tensor)}>({self._listed('at', op.coordinates)})"
        number = splat(op.results[0])
        assert number is not None, f"{op.name} in a region"
        return _literal(number, of)


def body_source(op: kernel.DomainKernel) -> str:
    """Returns the `Body` of a map, a reduction or a scan."""
    running = op.running() if isinstance(op, kernel.ScanOp) else None
    writer = BodyWriter(op.body, op.body.arguments, range(len(op.results)), running.results if running else ())
    members = writer.types()
    if running is not None:
        members += [
            f"using Sum = {element(running.x)};",
            f"using Fold = fold::{running.option('kind').title()};{place_comment(running)}",
            *flags(EXCLUSIVE=running.option("exclusive")),
            *writer.term(running.x),
        ]
    return struct("Body", op, members + (writer.rows(op) if isinstance(op, kernel.ReduceOp) else writer.apply()))


def flags(**values: object) -> list[str]:
    return [f"static constexpr bool {name} = {str(bool(value)).lower()};" for name, value in values.items()]
