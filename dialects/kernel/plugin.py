"""`kernel.plugin`: the kernel of a plug-in's op, with an epilogue."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import DictionaryAttr, StringAttr, TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, var_operand_def
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.kernel.base import RegionKernel
from opfuse.dialects.kernel.fused_region import FusedRegionDef
from opfuse.dialects.kernel.spec import KernelSpec, expect_tensors
from opfuse.dialects.plugin import Definition, plugin_op
from opfuse.dialects.shapes import Shapes
from opfuse.dialects.sizes import Shape
from opfuse.dialects.values import element, is_tensor
from opfuse.support.elements import Element


@dataclass(frozen=True)
class EpilogueSpec:
    """What the epilogue does with one result of the plug-in's op. If nothing reads that result, it has no outputs."""

    element: Element
    inputs: tuple[int, ...]  # among the inputs of the launch
    outputs: tuple[int, ...]  # among its outputs


class PluginSpec(KernelSpec, family="plugin"):
    """The operands of the launch are those of the plug-in's op, the epilogue's inputs, and the outputs."""

    op: str
    attributes: str  # as JSON
    epilogues: tuple[EpilogueSpec, ...]

    def verify(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        schema = plugin_op(self.op).DEFINITION.schema
        expect_tensors("op", range(len(schema.operands)), inputs)
        if len(self.epilogues) != len(schema.results):
            raise VerifyException(f"expected 'epilogues' to have an entry for each result of '{self.op}'")
        for epilogue in self.epilogues:
            expect_tensors("inputs", epilogue.inputs, inputs)
            expect_tensors("outputs", epilogue.outputs, outputs)
        try:
            given = {name: each.type(json.loads(self.attributes)[name]) for name, each in schema.attributes.items()}
        except (ValueError, LookupError, TypeError):
            raise VerifyException(f"expected 'attributes' to hold those of '{self.op}', as JSON") from None
        shapes = Shapes()
        schema.infer([shapes[each] for each in inputs[: len(schema.operands)]], given, shapes)


@irdl_op_definition
class PluginKernelOp(RegionKernel):
    """Runs a plug-in's kernel. Each element that the kernel stores first passes through the epilogue.

    %y = kernel.plugin %a, %b {op = "mylib.recurrence"} : (!t, !t) -> !t
      epilogue(%out: f32) {
        %0 = opf.relu %out : (f32) -> f32
        kernel.yield %0 : f32
      }

    The epilogue receives an element of each result of the plug-in's op. Each value that it yields depends on one.
    """

    name = "kernel.plugin"
    arguments = var_operand_def(TensorType)
    op = prop_def(StringAttr)
    options_ = opt_prop_def(DictionaryAttr, prop_name="with")  # the attributes of the plug-in's op
    epilogue = FusedRegionDef(given=lambda op: len(op.definition.schema.results))

    @property
    def definition(self) -> Definition:
        return plugin_op(self.option("op")).DEFINITION

    def main_operands(self) -> Sequence[SSAValue]:
        return self.operands[: self.main_operand_count()]

    def plugin_attributes(self) -> dict[str, Any]:
        return self.definition.schema.with_defaults(self.option("with", {}))

    def source_of(self, number: int) -> int:
        """Returns which result of the plug-in's op a result of this one is computed from."""
        sources = self.epilogue.sources()[self.epilogue.yielded[number]]
        found = [each.index for each in self.epilogue.given if each in sources]
        if len(found) != 1:
            raise VerifyException(f"expected result {number} to depend on one result of '{self.option('op')}'")
        return found[0]

    def epilogues(self) -> list[EpilogueSpec]:
        epilogue, sources, specs = self.epilogue, self.epilogue.sources(), []
        for given in epilogue.given:
            outputs = tuple(number for number in range(len(self.results)) if self.source_of(number) == given.index)
            read = {each for number in outputs for each in sources[epilogue.yielded[number]]}
            inputs = tuple(epilogue.position_of(each) for each in epilogue.arguments if each in read)
            specs.append(EpilogueSpec(element(given), inputs, outputs))
        return specs

    def check_regions(self) -> None:
        super().check_regions()
        if any(map(is_tensor, self.epilogue.block.args)):
            raise VerifyException("expected the epilogue's arguments to be scalars")
        if not self.definition.has_epilogue and len(self.epilogue.block.ops) > 1:
            raise VerifyException(f"expected an empty epilogue, since '{self.option('op')}' takes none")
        if not self.definition.has_epilogue and any(len(each.outputs) > 1 for each in self.epilogues()):
            raise VerifyException(f"expected to yield each result of '{self.option('op')}' once")

    def result_elements(self) -> Sequence[Element]:
        op_class = plugin_op(self.option("op"))
        plain = op_class.create(operands=self.main_operands(), attributes=self.options_.data if self.options_ else {})
        try:
            plain.check_operands()
            wanted = list(plain.result_elements())
        finally:
            plain.erase()
        if [element(each) for each in self.epilogue.given] != wanted:
            raise VerifyException(f"expected the epilogue's first arguments to be {', '.join(map(str, wanted))}")
        return super().result_elements()

    def result_shapes(self, shapes: Shapes) -> Sequence[Shape]:
        operands = [shapes[each] for each in self.main_operands()]
        computed = self.definition.schema.infer(operands, self.option("with", {}), shapes).results
        for epilogue, shape in zip(self.epilogues(), computed, strict=True):
            for position in epilogue.inputs:
                shapes.broadcast_to(shapes[self.operands[position]], shape, f"operand {position}")
        return [computed[self.source_of(number)] for number in range(len(self.results))]

    def kernel_name(self) -> str:
        own = self.option("op").replace(".", "_")
        return f"{own}{super().kernel_name().removeprefix('plugin')}"[:64]

    def spec(self, shapes: Shapes) -> PluginSpec:
        attributes = json.dumps(self.plugin_attributes())
        return PluginSpec(op=self.option("op"), attributes=attributes, epilogues=tuple(self.epilogues()))
