"""Writes a kernel's region as WGSL functions. kernels/domain.py declares the `Inputs` and `Outputs` that they use."""

import math
import re
import struct
from collections.abc import Iterable, Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue

from opfuse.backends.base.places import place_comment, without_places
from opfuse.backends.base.region_writer import RegionWriter, may_approximate
from opfuse.backends.webgpu.index_widths import index_values
from opfuse.dialects import kernel, opf
from opfuse.dialects.base import Op
from opfuse.dialects.locations import error_at
from opfuse.dialects.values import element, is_index, splat
from opfuse.support.elements import F32, F64, I32, Element, Kind


def held_as(of: Element) -> Element:
    """Returns the element type that holds the values of another in registers."""
    return I32 if of.kind is Kind.INTEGER and of.bits < 32 else of.compute


def type_of(of: Element) -> str:
    return "bool" if of.kind is Kind.BOOL else held_as(of).name


def literal(number: float, spelled: str) -> str:
    """Returns the number in a WGSL type. Zeros are hidden from the compiler, which would fold `x * 0` to 0."""
    if spelled == "bool":
        return "true" if number else "false"
    if spelled not in ("f32", "f64"):
        return "lowest_i64()" if number == -(2**63) else f"{spelled}({int(number)})"
    is_beyond = abs(number) >= 2.0**128 - 2.0**103 if spelled == "f32" else math.isinf(number)
    if math.isnan(number) or is_beyond:
        return f"{'nan' if math.isnan(number) else 'highest' if number > 0 else 'lowest'}_{spelled}()"
    if number == 0:
        return f"neg_{spelled}(opaque_{spelled}(0))" if math.copysign(1, number) < 0 else f"opaque_{spelled}(0)"
    return f"{float(F32.dtype.type(number))!r}f" if spelled == "f32" else f"{float(number)!r}lf"


def function(head: str, lines: Iterable[str], op: Operation | None = None) -> str:
    return "\n".join([f"fn {head} {{{place_comment(op) if op else ''}", *(f"  {line}" for line in lines), "}"])


def wrapped(expression: str, of: Element) -> str:
    """Returns the expression wrapped to the range of its type, if that is an integer narrower than a register."""
    return f"rounded_{of}({expression})" if of.kind is Kind.INTEGER and of.bits < 32 else expression


def _limits(of: Element) -> tuple[int, int]:
    least = -(1 << (of.bits - 1)) if of.signed else 0
    return least, least + (1 << of.bits) - 1


def _without_unused(lines: Sequence[str]) -> list[str]:
    """Drops the definitions that nothing reads, such as f64 ones that `_unpacked` has gone around."""
    used, kept = set[str](), []
    for line in reversed(lines):
        defined = re.match(r"let (v\d+)", line)
        if defined is None or defined[1] in used:
            used.update(re.findall(r"\bv\d+\b", without_places(line)))
            kept.append(line)
    return kept[::-1]


class BodyWriter(RegionWriter):
    """Writes functions of a point's inputs `x`. Its operands are named x0, x1 and so on, and its results y0, y1."""

    def __init__(
        self,
        region: kernel.FusedRegion,
        inputs: Sequence[SSAValue],
        results: Sequence[int],
        given: dict[SSAValue, str] | None = None,
    ) -> None:
        """`given` has an expression for each value that the kernel passes in."""
        super().__init__(region, inputs, results, list(given or {}))
        self._given, (self._indices, self._condition) = given or {}, index_values(self.values)

    def type_of(self, value: SSAValue) -> str:
        return "INDEX" if value in self._indices else type_of(element(value))

    def value(self, value: SSAValue, spelled: str | None = None) -> str:
        """Returns the value in a WGSL type, which by default is that of its element."""
        spelled = spelled or type_of(element(value))
        return self.names[value] if self.type_of(value) == spelled else f"{spelled}({self.names[value]})"

    def lines(self, wanted: Sequence[SSAValue], ending: Iterable[str]) -> list[str]:
        """Returns the statements that compute `wanted`, and then the ending that uses them."""
        given = [f"{self.declare(value)} = {self.type_of(value)}({text});" for value, text in self._given.items()]
        return _without_unused([*self._condition, *given, *self.statements(wanted), *ending])

    def returning(self, value: SSAValue) -> list[str]:
        return self.lines([value], [f"return {self.value(value)};"])

    def outputs(self) -> list[str]:
        """Returns the body of a function that returns the point's `Outputs`, and does its scatters."""
        wanted: list[SSAValue] = []
        ending = ["var y: Outputs;"]
        for own, value in enumerate(self.region.yielded[number] for number in self.results):
            if isinstance(scatter := value.owner, kernel.ScatterOp):
                wanted += scatter.operands[1:]
                at = self._coordinates(scatter.coordinates)
                if scatter.axes is not None:
                    at = [at[0] if axis == kernel.SLOT_AXIS else f"x.at{axis}" for axis in scatter.option("axes")]
                ending.append(f"y{own}_scatter({', '.join([self._encoded(scatter.value), *at])});")
            else:
                wanted.append(value)
                ending.append(f"y.y{own} = {self._encoded(value)};")
        return self.lines(wanted, [*ending, "return y;"])

    def _encoded(self, value: SSAValue) -> str:
        return f"encode_{element(value)}({self.value(value)})"

    def _coordinates(self, values: Iterable[SSAValue]) -> list[str]:
        return [f"coordinate_{self.type_of(value)}({self.names[value]})" for value in values]

    def declare(self, value: SSAValue) -> str:
        return f"let {self.names[value]}: {self.type_of(value)}"

    def bits(self, value: SSAValue) -> str:
        """Returns the bits of an element that is read at the point, or by a kernel.load."""
        if isinstance(load := value.owner, kernel.LoadOp):
            return f"x{self.inputs.index(load.tensor)}_load({', '.join(self._coordinates(load.coordinates))})"
        return f"x.x{self.inputs.index(value)}"

    def coordinate(self, axis: int) -> str:
        return f"x.at{axis}"

    def read(self, argument: BlockArgument) -> str:
        if is_index(argument):
            return "scalar_INDEX(p.x{0}_low, p.x{0}_high)".format(self.inputs.index(argument))
        return f"decode_{element(argument)}({self.bits(argument)})"

    def expression(self, op: Operation) -> str:
        result = op.results[0]
        if isinstance(op, opf.TableOp):
            return self._table_op(op)
        if isinstance(op, opf.CastOp | kernel.ConvertOp):
            return self._cast(op)
        if isinstance(op, kernel.FieldOp):
            sizes = f"{op.option('bits')}u, {element(op.word).bits}u, {literal(op.signed is not None, 'bool')}"
            return f"field_{self.type_of(op.word)}({self.names[op.word]}, u32({self.names[op.position]}), {sizes})"
        if isinstance(op, kernel.RotateOp):
            angle = map(self.value if element(result) is F64 else self._unpacked, (op.position, op.frequency))
            return f"rotate_{self.type_of(result)}({', '.join([self.names[op.x], self.names[op.y], *angle])})"
        if isinstance(op, kernel.IndexOp):
            return f"INDEX({self.coordinate(op.option('axis'))})"
        if isinstance(op, kernel.LoadOp):
            return f"decode_{element(result)}({self.bits(result)})"
        if (number := splat(result)) is None:
            raise error_at(op, "has no code in the WebGPU back end")
        return literal(number, self.type_of(result))

    def _table_op(self, op: opf.TableOp) -> str:
        if op.ROW.wgsl is None:
            raise error_at(op, "has no `wgsl` expression, which the WebGPU back end needs")
        typed = op.operands[op.ROW.condition :]
        of, are_indices = element(typed[0]), self._indices.issuperset(typed if op.ROW.result else op.results)
        spelled = "INDEX" if are_indices else type_of(of)
        operands = [self.value(each, spelled if each in typed else None) for each in op.operands]
        attributes = {name: op.option(name, "none") for name in op.ROW.attributes}
        template = (may_approximate(op) and op.ROW.wgsl_half) or op.ROW.wgsl
        text = template.format(*operands, type=spelled, bits=f"{of.bits}u", **attributes)
        return wrapped(" ".join(text.splitlines()), element(op.result))

    def _cast(self, op: opf.CastOp | kernel.ConvertOp) -> str:
        source, to, x, spelled = element(op.x), element(op.result), self.names[op.x], self.type_of(op.result)
        if to.kind is Kind.BOOL:
            return f"is_ne_{self.type_of(op.x)}({x}, {self.type_of(op.x)}())"
        if to.kind is Kind.FLOAT:
            number = splat(op.x)  # an f64 constant, such as a norm's epsilon, needs no f64 on the device
            converted = self.value(op.x, spelled) if number is None else literal(number, spelled)
            return f"rounded_{to}({converted})" if isinstance(op, opf.CastOp) else converted
        if source.kind is not Kind.FLOAT:
            return wrapped(self.value(op.x, spelled), to)
        saturated = f"saturated_{spelled}_{self.type_of(op.x)}({x})"
        return "clamp({}, {}, {})".format(saturated, *_limits(to)) if to.bits < 32 else saturated

    def _unpacked(self, value: SSAValue) -> str:
        """Returns an f64 of a rotation's angle as an `Unpacked`. Unless it was computed, that takes no f64."""
        op = value.owner
        if element(value) is not F64 or value in self._given:
            return f"unpacked_{self.type_of(value)}({self.names[value]})"
        if (number := splat(value)) is not None:
            return "unpacked_double(vec2u({:#x}u, {:#x}u))".format(*struct.unpack("II", struct.pack("d", number)))
        if isinstance(value, BlockArgument) or isinstance(op, kernel.LoadOp):
            return f"unpacked_double({self.bits(value)})"
        if isinstance(op, opf.CastOp | kernel.ConvertOp):
            return self._unpacked(op.x)
        if isinstance(op, opf.TableOp) and op.ROW.name in ("neg", "select"):
            condition = [self.names[each] for each in op.operands[: op.ROW.condition]]
            operands = [*condition, *map(self._unpacked, op.operands[len(condition) :])]
            return f"unpacked_{op.ROW.name}({', '.join(operands)})"
        return f"unpacked_f64({self.names[value]})"


def combination(op: Op, of: Element) -> tuple[str, str]:
    """Returns the identity of a reduction of the op's `kind`, and how it combines two values `a` and `b`."""
    kind, spelled = op.option("kind"), type_of(of)
    if spelled == "bool":
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    if kind in ("sum", "prod"):
        return (f"{spelled}(0)", "a + b") if kind == "sum" else (f"{spelled}(1)", "a * b")
    is_greatest = kind.endswith("max")
    identity = f"{'lowest' if is_greatest else 'highest'}_{spelled}()"
    if of.kind is Kind.INTEGER and of.bits < 32:
        identity = literal(_limits(of)[not is_greatest], spelled)
    return identity, f"{kind[-3:]}_{spelled}(a, b)"
