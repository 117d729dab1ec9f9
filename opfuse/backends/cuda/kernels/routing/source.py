"""Writes the region of a kernel.route as a C++ function, in which a warp takes one token through every kernel."""

import math
from collections.abc import Iterator, Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.backends.base.plan import power_of_two
from opfuse.backends.base.token_rows import own_row, row_shape, viewed_row
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import BodyWriter, instance, struct
from opfuse.dialects import kernel, opf
from opfuse.dialects.locations import error_at
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Size
from opfuse.dialects.values import element, is_index, rank, splat, static_shape

_WARP = 32


def _in_global_memory(operand: str, x: SSAValue, where: Sequence[str]) -> str:
    address = instance("address", element(x), "i64", "i64", max(len(where), 1))
    return f"*p.{operand}.template {address}({{{', '.join(where)}}})"


class _Tensors:
    """Writes the accesses to the region's tensors: its own are in the struct `own`, and the others are operands."""

    def __init__(self, op: kernel.RouteOp) -> None:
        self._op, self._rows, self.fields = op, dict[SSAValue, View](), list[str]()
        for inner in op.block.ops:
            for value in (
                inner.results if isinstance(inner, kernel.KernelOp) and all(map(row_shape, inner.results)) else ()
            ):
                row = self._rows[value] = own_row(value, len(self.fields))
                self.fields.append(f"{row.element} x{row.buffer}[{row.count}];")
            if isinstance(inner, opf.ViewOp):
                if inner.x not in self._rows or (viewed := viewed_row(inner, self._rows[inner.x])) is None:
                    raise error_at(inner, "is no view of one token's row, which a kernel.route needs")
                self._rows[inner.result] = viewed

    def at(self, x: SSAValue, where: Sequence[str]) -> str:
        """Returns the element at these coordinates, of which the first is the token."""
        if isinstance(x, BlockArgument):
            return _in_global_memory(f"input({x.index})", x, where)
        row = self._rows[x]
        terms = (f" + {own} * {stride}" for own, stride in zip(where[1:], row.strides[1:], strict=True) if stride)
        return f"own.x{row.buffer}[{row.offset}{''.join(terms)}]"

    def read(self, x: SSAValue, point: Sequence[str]) -> str:
        """Returns x at a point of a domain to which it broadcasts."""
        if is_index(x):
            return f"i64(p.input({x.index}).data)" if isinstance(x, BlockArgument) else f"i64({splat(x)})"
        pairs = zip(static_shape(x), point[len(point) - rank(x) :], strict=True)
        return f"widen({self.at(x, ['0' if size == 1 else own for size, own in pairs])})"

    def load(self, x: SSAValue, where: Sequence[str]) -> str:
        if isinstance(x, BlockArgument):
            load = instance("load_or_zero", element(x), element(x), "i64")
            return f"widen(p.input({x.index}).template {load}({', '.join(where)}))"
        inside = " && ".join(
            f"u64({own}) < {size}" for own, size in zip(where[1:], self._rows[x].shape[1:], strict=True)
        )
        return f"{inside or 'true'} ? widen({self.at(x, where)}) : {element(x).compute}()"

    def write(self, x: SSAValue, where: Sequence[str], value: str) -> str:
        """Returns the statement that stores a kernel's result, also to global memory if the region yields it."""
        outputs = (_in_global_memory(f"output({n})", x, where) for n, each in enumerate(self._op.yielded) if each is x)
        return f"{' = '.join([*outputs, self.at(x, where), value])};"


class _PointWriter(BodyWriter):
    """Writes the region of a map or a reduction, at the point whose coordinates are token, c1, c2 and so on."""

    def __init__(self, op: kernel.DomainKernel, tensors: _Tensors) -> None:
        super().__init__(op.body, op.body.arguments, range(len(op.results)))
        self._tensors, self._operands = tensors, {argument: value for value, argument in op.body.inputs()}
        self.point = ["token", *(f"c{axis}" for axis in range(1, rank(op.results[0])))]

    def read(self, argument: BlockArgument) -> str:
        return self._tensors.read(self._operands[argument], self.point)

    def expression(self, op: Operation) -> str:
        if isinstance(op, kernel.IndexOp):
            return self.point[op.option("axis")]  # type: ignore[no-any-return]
        if isinstance(op, kernel.LoadOp):
            assert isinstance(op.tensor, BlockArgument)
            return self._tensors.load(self._operands[op.tensor], [self.names[each] for each in op.coordinates])
        return super().expression(op)


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _loop(
    counter: str, start: str, step: int, axes: dict[int, int], body: Sequence[str], is_uniform: bool
) -> list[str]:
    """Returns a loop over the points that the axes span. If it `is_uniform`, spare lanes repeat the last point."""
    count, stride, coordinates = math.prod(axes.values()), 1, []
    for axis, size in reversed(axes.items()):
        coordinates.append(f"const int c{axis} = {counter} / {stride} % {size};")
        stride *= size
    number = f"first + {start}"
    head = [
        f"const int {counter} = least({number}, {count - 1});" if is_uniform else f"const int {counter} = {number};"
    ]
    inner = [*coordinates, *body] if is_uniform else _block(f"if ({counter} < {count})", [*coordinates, *body])
    return ["#pragma unroll 4", *_block(f"for (int first = 0; first < {count}; first += {step})", [*head, *inner])]


def _domain_kernel(op: kernel.DomainKernel, tensors: _Tensors) -> list[str]:
    """Returns the code of a reduction, in which some lanes share each row. A map has one row, and no folds."""
    writer, sizes = _PointWriter(op, tensors), [Size.of(size).constant or 0 for size in op.domain(Shapes())]
    reduced = op.reduced_axes() if isinstance(op, kernel.ReduceOp) else range(1, len(sizes))
    along, across = (
        {axis: sizes[axis] for axis in range(1, len(sizes)) if (axis in reduced) == flag} for flag in (True, False)
    )
    lanes, lines = min(power_of_two(math.prod(along.values())), _WARP), []

    def each_point(wanted: Sequence[SSAValue], ending: Sequence[str]) -> list[str]:
        return _loop("point", f"lane % {lanes}", lanes, along, [*writer.statements(wanted), *ending], False)

    for fold in (each.owner for each in writer.values if isinstance(each.owner, kernel.FoldOp)):
        name, of, kind = writer.names[fold.result], element(fold.x).compute, f"fold::{fold.option('kind').title()}"
        lines += [f"{of} {name} = {kind}::identity<{of}>();"]
        lines += each_point([fold.x], [f"{name} = {kind}::combine({name}, {writer.names[fold.x]});"])
        lines += [f"{name} = across_lanes<{kind}, {lanes}>({name});"]
    writes = []
    for result, value in zip(op.results, op.body.yielded, strict=True):
        is_per_row = any(static_shape(result)[axis] != sizes[axis] for axis in along)
        stored = tensors.write(result, writer.point, f"narrow<{element(result)}>({writer.names[value]})")
        writes.append(f"if ({'point == 0 && ' * is_per_row}has_row) {stored}")
    count = math.prod(across.values())
    lines = [f"const bool has_row = first + lane / {lanes} < {count};", *lines, *each_point(op.body.yielded, writes)]
    return _loop("row", f"lane / {lanes}", _WARP // lanes, across, lines, True)


def _sort(op: kernel.SortOp, tensors: _Tensors) -> list[str]:
    *rows, length = row_shape(op.x) or ()
    where, picks = ["token", *(f"c{axis}" for axis in range(1, len(rows)))], static_shape(op.values)[-1]
    top = instance("pick_in_warp", element(op.x), op.descending is not None, length, picks)
    writes = [
        tensors.write(op.values, [*where, "lane"], tensors.at(op.x, [*where, "pick"])),
        tensors.write(op.indices, [*where, "lane"], "pick"),
    ]
    lines = [f"const int pick = {top}([&](int i) {{ return {tensors.at(op.x, [*where, 'i'])}; }});"]
    return _loop(
        "row", "0", 1, dict(list(enumerate(rows))[1:]), [*lines, *_block(f"if (lane < {picks})", writes)], True
    )


def _stages(op: kernel.RouteOp, tensors: _Tensors) -> Iterator[str]:
    for inner in op.block.ops:
        if isinstance(inner, kernel.KernelOp):
            if not isinstance(inner, kernel.SortOp | kernel.MapOp | kernel.ReduceOp) or not all(
                map(row_shape, inner.results)
            ):
                raise error_at(inner, "cannot run in a kernel.route")
            yield from _sort(inner, tensors) if isinstance(inner, kernel.SortOp) else _domain_kernel(inner, tensors)
            yield "__syncwarp();"


def route_source(op: kernel.RouteOp) -> str:
    tensors = _Tensors(op)
    head = "template <class Operands> static DEV void apply(const Operands& p, Row& own, i64 token, int lane)"
    members = [
        f"using Inputs = {instance('Types', *map(element, op.inputs))};",
        f"using Outputs = {instance('Types', *map(element, op.results))};",
        *_block("struct alignas(8) Row", tensors.fields)[:-1],
        "};",
        *_block(head, list(_stages(op, tensors))),
    ]
    return struct("Body", op, members)
