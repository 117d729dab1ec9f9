"""A kernel op may have several regions, each with its own group of operands."""

import numpy as np
import pytest
from xdsl.dialects.builtin import TensorType
from xdsl.irdl import irdl_op_definition, operand_def, result_def, var_operand_def

import opfuse
from opfuse.dialects import kernel
from opfuse.passes.common.absorb import extend_region
from opfuse.program import entry_function
from opfuse.reference.interpreter import interpret
from opfuse.rules import vocabulary


@irdl_op_definition
class FlipOp(kernel.KernelOp):
    """Runs `before` on each element of a vector, reverses it, and runs `after`."""

    name = "kernel.flip"
    x = operand_def(TensorType)
    others = var_operand_def(TensorType)
    result = result_def(TensorType)
    before = kernel.FusedRegionDef(given=lambda op: 1, optional=True)
    after = kernel.FusedRegionDef(given=lambda op: 1, optional=True)

    def reference(self, run, x, *others):
        regions = {region.definition.name: region for region in self.fused_regions()}
        x = run(regions["before"], x)[0] if "before" in regions else x
        return run(regions["after"], x[::-1]) if "after" in regions else [x[::-1]]


def into_before(rewrite, out, y):
    op = out.op
    extend_region(rewrite, op.before, y.op, y.op.operands[0])
    op.operands[0] = y.op.operands[0]
    return rewrite.insert(op.clone(), op.location).results[0]


def into_after(rewrite, out, y):
    extend_region(rewrite, y.op.after, out.op, y)
    return y


@pytest.fixture(autouse=True)
def plug_in(monkeypatch):
    monkeypatch.setitem(vocabulary.BUILDERS, "into_before", into_before)
    monkeypatch.setitem(vocabulary.BUILDERS, "into_after", into_after)
    kernel.KERNEL_OPS.append(FlipOp)
    yield
    kernel.KERNEL_OPS.remove(FlipOp)


T = "tensor<4xf32>"
BEFORE = "before(%x0: f32, %a0: f32) { %0 = opf.mul %x0, %a0 : (f32, f32) -> f32  kernel.yield %0 : f32 }"
AFTER = "after(%x1: f32, %b1: f32) { %1 = opf.sub %x1, %b1 : (f32, f32) -> f32  kernel.yield %1 : f32 }"
X, A, B, C = ARGUMENTS = list(np.random.default_rng(0).integers(1, 9, (4, 4)).astype(np.float32))


def program(*lines):
    return opfuse.parse(
        f"func.func @main(%x: {T}, %a: {T}, %b: {T}, %c: {T}) -> {T} {{\n" + "\n".join([*lines, f"return %y : {T} }}"])
    )


def flip(result, operands, *regions):
    return (
        f"{result} = kernel.flip {', '.join(operands)} : ({', '.join([T] * len(operands))}) -> {T} {' '.join(regions)}"
    )


def the_flip(module):
    (op,) = (op for op in entry_function(module).body.ops if isinstance(op, FlipOp))
    return op


def names(region):
    return [value.name_hint for value, _ in region.inputs()]


def result_of(module):
    return interpret(entry_function(module), ARGUMENTS)[0]


@pytest.mark.parametrize(
    ("operands", "regions", "expected"),
    [
        (["%x", "%a", "%b"], [BEFORE, AFTER], (X * A)[::-1] - B),
        (["%x", "%a"], [BEFORE], (X * A)[::-1]),
        (["%x", "%b"], [AFTER], X[::-1] - B),
        (["%x"], [], X[::-1]),
    ],
)
def test_it_parses_prints_and_interprets(operands, regions, expected):
    module = program(flip("%y", operands, *regions))
    again = opfuse.parse(str(module))
    assert str(again) == str(module)
    np.testing.assert_array_equal(result_of(again), expected)


def test_each_region_owns_its_operands():
    op = the_flip(program(flip("%y", ["%x", "%a", "%b"], BEFORE, AFTER)))
    assert (op.main_operand_count(), names(op.before), names(op.after)) == (1, ["a"], ["b"])


def test_an_op_is_absorbed_into_the_first_region():
    module = program(f"%s = opf.add %x, %c : ({T}, {T}) -> {T}", flip("%y", ["%s", "%a", "%b"], BEFORE, AFTER))
    rule = "rule early { match y = add(p, q)  out = kernel.flip(y, others...)  emit into_before(out, y) }"
    opfuse.Pipeline("apply-rules", rules=rule).run(module)
    assert (names(the_flip(module).before), names(the_flip(module).after)) == (["a", "c"], ["b"])
    np.testing.assert_array_equal(result_of(opfuse.parse(str(module))), (X * A + C)[::-1] - B)


def test_an_op_is_absorbed_into_the_second_region():
    module = program(flip("%f", ["%x", "%a", "%b"], BEFORE, AFTER), f"%y = opf.add %f, %c : ({T}, {T}) -> {T}")
    rule = "rule late { match y = kernel.flip(operands...)  out = add(y, q)  emit into_after(out, y) }"
    opfuse.Pipeline("apply-rules", rules=rule).run(module)
    assert (names(the_flip(module).before), names(the_flip(module).after)) == (["a"], ["b", "c"])
    np.testing.assert_array_equal(result_of(opfuse.parse(str(module))), (X * A)[::-1] - B + C)


def test_a_rule_may_emit_an_op_whose_regions_are_optional():
    module = program(f"%y = opf.neg %x : ({T}) -> {T}")
    opfuse.Pipeline("apply-rules", rules="rule flip { match out = neg(x)  emit kernel.flip(x) }").run(module)
    np.testing.assert_array_equal(result_of(module), X[::-1])


def test_an_input_of_the_wrong_type_is_an_error_with_a_place():
    with pytest.raises(opfuse.OpfuseError, match=r"(?s):2:.*cannot pass tensor<4xf32> to the region as f16"):
        program(flip("%y", ["%x", "%b"], "after(%x1: f32, %b1: f16) { kernel.yield %x1 : f32 }"))
