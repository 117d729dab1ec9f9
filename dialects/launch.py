"""The `launch` dialect: device source, buffers and launches.

Here a tensor is a buffer that launches write, and a view aliases it.
"""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, IndexType, IntegerAttr, StringAttr, SymbolRefAttr, TensorType
from xdsl.ir import Data, Dialect, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import Op, Statement, from_attribute, to_attribute, to_attributes
from opfuse.dialects.kernel.spec import SPECS, KernelSpec, from_plain, to_plain
from opfuse.dialects.shapes import RELATIONS, Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.symbols import lookup_symbol
from opfuse.dialects.values import element, is_tensor
from opfuse.support.elements import Element
from opfuse.support.errors import did_you_mean

# Attributes of a lowered module.
VERSION_STAMP = "launch.version"
TARGET_STAMP = "launch.target"


@irdl_attr_definition
class SpecAttr(Data[KernelSpec]):
    """A kernel's family and its spec: `#launch.spec<sort {axis = 1}>`."""

    name = "launch.spec"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> KernelSpec:
        with parser.in_angle_brackets():
            start, family = parser.pos, parser.parse_identifier()
            if family not in SPECS:
                parser.raise_error(f"unknown kernel family '{family}'{did_you_mean(family, SPECS)}", start)
            try:
                spec: KernelSpec = from_plain(from_attribute(parser.parse_attribute()), SPECS[family], family)
            except VerifyException as error:
                parser.raise_error(str(error), start)
            return spec

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string(f"{self.data.FAMILY} ")
            printer.print_attribute(to_attribute(to_plain(self.data)))


@irdl_op_definition
class SourceOp(IRDLOperation):
    """The device code that is particular to one kernel, as one string for each line. Its family supplies the rest."""

    name = "launch.source"
    sym_name = prop_def(StringAttr)
    lines = prop_def(ArrayAttr[StringAttr])
    traits = traits_def(SymbolOpInterface())

    @classmethod
    def of(cls, name: str, text: str) -> Self:
        return cls.create(properties=to_attributes({"sym_name": name, "lines": text.splitlines()}))

    @property
    def text(self) -> str:
        return "\n".join(line.data for line in self.lines)

    def verify_(self) -> None:
        if not (self.sym_name.data.isidentifier() and self.sym_name.data.isascii()):
            raise VerifyException("expected a name that is a C identifier")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name().data
        lines = []
        with parser.in_braces():
            while (line := parser.parse_optional_str_literal()) is not None:
                lines.append(line)
        return cls.of(name, "\n".join(lines))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        printer.print_string(" {")
        with printer.indented():
            for line in self.lines:
                printer.print_string("\n")
                printer.print_string_literal(line.data)
        printer.print_string("\n}")


@irdl_op_definition
class AllocOp(Op):
    """A buffer whose contents are not yet set."""

    name = "launch.alloc"
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)

    def result_elements(self) -> Sequence[Element]:
        return [element(self.result)]

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        return [shapes.with_sizes(self.result, self.sizes)]


@irdl_op_definition
class CopyOp(Op):
    """A new contiguous buffer with the contents of x."""

    name = "launch.copy"
    x = operand_def(TensorType)
    result = result_def(TensorType)


@irdl_op_definition
class RequireOp(Statement):
    """A relation between sizes. A call checks all of them before its first launch."""

    name = "launch.require"
    left = operand_def(IndexType)
    right = operand_def(IndexType)
    relation = prop_def(StringAttr)
    subject = prop_def(StringAttr)

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        relation = self.choice("relation", RELATIONS)
        shapes.require(shapes.size(self.left), relation, shapes.size(self.right), self.subject.data)
        return []


@irdl_op_definition
class RunOp(Statement):
    """Runs a kernel, which writes its last `outputs` operands. The call picks the variant and the grid."""

    name = "launch.run"
    arguments = var_operand_def()
    kernel = prop_def(SymbolRefAttr)
    spec = prop_def(SpecAttr)
    outputs = prop_def(IntegerAttr)

    def read(self) -> Sequence[SSAValue]:
        return self.operands[: -self.option("outputs")]

    def written(self) -> Sequence[SSAValue]:
        return self.operands[-self.option("outputs") :]

    def result_elements(self) -> Sequence[Element]:
        if not 0 < self.option("outputs") <= len(self.operands) or not all(map(is_tensor, self.written())):
            raise VerifyException("expected 'outputs' to count the buffers at the end of the operands")
        if not isinstance(lookup_symbol(self, self.kernel), SourceOp):
            raise VerifyException(f"expected {self.kernel} to name a launch.source")
        self.spec.data.verify(self.read(), self.written())
        return []


LAUNCH = Dialect("launch", [SourceOp, AllocOp, CopyOp, RequireOp, RunOp], [SpecAttr])
