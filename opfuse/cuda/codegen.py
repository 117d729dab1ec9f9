"""Writes the CUDA that is particular to one kernel op: its region as a `Body`, or its options as a `Spec`."""

import math
import re
from collections.abc import Iterable, Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.cuda.plan import instance
from opfuse.dialects import kernel, opf, region
from opfuse.dialects.base import normalize_axes
from opfuse.dialects.locations import location
from opfuse.dialects.values import element, is_index, is_tensor, rank, splat
from opfuse.support.elements import F64, Element, Kind


def _compute_type(of: Element) -> str:
    return "f32" if of.is_half else of.name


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


def _place_comment(op: Operation) -> str:
    """File names are the user's text: only harmless characters of them get into a comment."""
    place = location(op)
    return f"  // at {re.sub(r'[^A-Za-z0-9_./<>:+ -]', '_', str(place))}" if place else ""


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _struct(name: str, op: Operation, members: Iterable[str]) -> str:
    return "\n".join([f"struct {name} {{{_place_comment(op)}", *_indented(members), "};"])


class _BodyWriter:
    def __init__(self, op: kernel.RegionKernel) -> None:
        self._op = op
        self._values = [*op.block.args, *(result for inner in op.block.ops for result in inner.results)]
        self._names = {value: f"v{number}" for number, value in enumerate(self._values)}
        self._own: Sequence[SSAValue] = op.block.args[: op.own_arguments]  # what `apply` is given
        self._running = op.running() if isinstance(op, kernel.ScanOp) else None
        if self._running is not None:
            self._own = self._running.results

    def members(self) -> list[str]:
        op = self._op
        lines = [
            f"using Inputs = {instance('Types', *(element(value) for value, _ in op.inputs()))};",
            f"using Outputs = {instance('Types', *map(element, op.results))};",
        ]
        if isinstance(op, kernel.ReduceOp):
            return [
                *lines,
                "template <class Row> static DEV void apply(Row& row) {",
                *_indented(self._rows(op)),
                "}",
            ]
        if isinstance(op, kernel.GemmOp):
            lines += [
                f"using Factor = {element(op.a)};",
                f"using Product = {element(self._own[0])};",
                f"static constexpr int PRODUCTS = {len(self._own)};",
            ]
        if self._running is not None:
            lines += self._terms(self._running)
        products = "".join(f", {_compute_type(element(value))} {self._names[value]}" for value in self._own)
        statements = _indented(self._writes(range(len(op.results))))
        return [
            *lines,
            f"template <class Point> static DEV void apply(Point& at{products}) {{",
            *statements,
            "}",
        ]

    def _terms(self, running: region.RunningOp) -> list[str]:
        return [
            f"using Sum = {element(running.x)};",
            f"using Fold = fold::{running.option('kind').title()};{_place_comment(running)}",
            *_flags(EXCLUSIVE=running.option("exclusive")),
            "template <class Point> static DEV auto term(Point& at) {",
            *_indented([*self._statements([running.x]), f"return {self._names[running.x]};"]),
            "}",
        ]

    def _coordinate(self, axis: int) -> str:
        """The kernel has the axes that pick a row first, and at least one of them."""
        op, count = self._op, rank(self._op.results[0])
        if self._running is None and not isinstance(op, kernel.ReduceOp):
            return f"coordinate<{axis}>(at)"
        along = sorted(normalize_axes(op.option("axes", [op.option("axis")]), count))
        order = [*([other for other in range(count) if other not in along] or [-1]), *along]
        return f"coordinate{'_from_end' if axis in along and op.option('reverse') else ''}<{order.index(axis)}>(at)"

    def _rows(self, op: kernel.ReduceOp) -> list[str]:
        """A sweep for each fold and one for the results, each redoing the work that it needs."""
        lines = []
        for fold in op.block.ops:
            if isinstance(fold, region.FoldOp):
                kind = f"fold::{fold.option('kind').title()}{{}}"
                lines += [
                    f"{self._declare(fold.result)} = row.fold({kind}, [&](auto& at) {{{_place_comment(fold)}",
                    *_indented([*self._statements([fold.x]), f"return {self._names[fold.x]};"]),
                    "});",
                ]
        for method, per_row in (("each_point", False), ("once", True)):
            if results := [index for index in range(len(op.results)) if op.is_per_row(index) == per_row]:
                lines += [f"row.{method}([&](auto& at) {{", *_indented(self._writes(results)), "});"]
        return lines

    def _writes(self, results: Iterable[int]) -> list[str]:
        needed: list[SSAValue] = []
        lines = []
        for index in results:
            value = self._op.yielded[index]
            scatters = isinstance(value.owner, region.ScatterOp)
            operands = value.owner.operands[1:] if isinstance(value.owner, region.ScatterOp) else [value]
            needed += operands
            lines.append(f"{'scatter' if scatters else 'write'}<{index}>({self._listed('at', operands)});")
        return self._statements(needed) + lines

    def _statements(self, wanted: Sequence[SSAValue]) -> list[str]:
        """Defines `wanted`, and all that they need short of folds, running totals and products."""
        needed, lines = set(wanted), []
        for value in reversed(self._values):
            if value in needed and value not in self._own and not is_tensor(value):
                if isinstance(value, BlockArgument):
                    method = "scalar" if is_index(value) else "read"
                    lines.append(f"{self._declare(value)} = {method}<{self._input_number(value)}>(at);")
                elif isinstance(op := value.owner, Operation) and not isinstance(op, region.FoldOp):
                    needed.update(op.operands)
                    lines.append(f"{self._declare(value)} = {self._expression(op)};{_place_comment(op)}")
        return lines[::-1]

    def _input_number(self, argument: SSAValue) -> int:
        assert isinstance(argument, BlockArgument)
        return argument.index - self._op.own_arguments

    def _declare(self, value: SSAValue) -> str:
        return f"const {_compute_type(element(value))} {self._names[value]}"

    def _listed(self, first: str, values: Iterable[SSAValue]) -> str:
        return ", ".join([first, *(self._names[value] for value in values)])

    def _expression(self, op: Operation) -> str:
        of, operands = element(op.results[0]), [self._names[operand] for operand in op.operands]
        if isinstance(op, opf.TableOp):
            template = (of.is_half and op.ROW.cuda_half) or op.ROW.cuda
            return template.format(*operands, **{name: op.option(name, "none") for name in op.ROW.attributes})
        if isinstance(op, opf.CastOp | region.ConvertOp):
            return f"op::{'cast' if isinstance(op, opf.CastOp) else 'convert'}<{of}>({operands[0]})"
        if isinstance(op, region.IndexOp):
            return self._coordinate(op.option("axis"))
        if isinstance(op, region.LoadOp):
            return f"load<{self._input_number(op.tensor)}>({self._listed('at', op.coordinates)})"
        number = splat(op.results[0])
        assert number is not None, f"{op.name} in a region"
        return _literal(number, of)


def body_source(op: kernel.RegionKernel) -> str:
    return _struct("Body", op, _BodyWriter(op).members())


def _flags(**flags: object) -> list[str]:
    return [f"static constexpr bool {name} = {str(bool(value)).lower()};" for name, value in flags.items()]


def sort_source(op: kernel.SortOp) -> str:
    return _struct("Spec", op, [f"using T = {element(op.x)};", *_flags(DESCENDING=op.option("descending"))])


def sample_source(op: kernel.SampleOp) -> str:
    names = zip(("Logit", "U", "Temperature", "TopK", "TopP"), op.operands, strict=True)
    return _struct("Spec", op, [f"using {name} = {element(operand)};" for name, operand in names])


def attention_source(op: kernel.AttentionOp) -> str:
    mask = op.extras().get("mask")
    types = [f"using T = {element(op.q)};", f"using Mask = {'void' if mask is None else element(mask)};"]
    flags = _flags(
        CAUSAL=op.option("causal"),
        TOP_LEFT=op.option("causal") == "top_left",
        TREE="parents" in op.extras(),
        WINDOWED=op.option("window"),
        CAPPED=op.option("softcap"),
        ROPE=op.option("rope_theta"),
    )
    return _struct("Spec", op, [*types, f"static constexpr KeyLayout LAYOUT = {op.key_layout().upper()};", *flags])
