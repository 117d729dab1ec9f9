"""Writes the options of a kernel.sort or kernel.sample as a C++ `Spec`."""

from opfuse.backends.cuda.codegen import flags, struct
from opfuse.dialects import kernel
from opfuse.dialects.values import element


def sort_source(op: kernel.SortOp) -> str:
    return struct("Spec", op, [f"using T = {element(op.x)};", *flags(DESCENDING=op.option("descending"))])


def sample_source(op: kernel.SampleOp) -> str:
    names = zip(("Logit", "U", "Temperature", "TopK", "TopP"), op.operands, strict=True)
    return struct("Spec", op, [f"using {name} = {element(operand)};" for name, operand in names])
