"""Writes the options of kernel.sort and kernel.sample as a C++ `Spec`, and plans their launches."""

from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.cuda.codegen import flags, instance, struct
from opfuse.backends.cuda.kernels.ranking.rows import check_length, cluster_shape
from opfuse.backends.cuda.kernels.ranking.sort import plan_sort
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import SampleOp, SampleSpec, SortOp, SortSpec
from opfuse.dialects.values import element


class SampleParams(Struct):
    logits: Annotated[Operand, "Operand<2>"]
    u: Annotated[Operand, "Operand<1>"]
    temperature: Annotated[Operand, "Operand<1>"]
    top_k: Annotated[Operand, "Operand<1>"]
    top_p: Annotated[Operand, "Operand<1>"]
    out: Annotated[Operand, "Operand<1>"]


def sort_source(op: SortOp) -> str:
    return struct("Spec", op, [f"using T = {element(op.x)};", *flags(DESCENDING=op.option("descending"))])


def sample_source(op: SampleOp) -> str:
    names = zip(("Logit", "U", "Temperature", "TopK", "TopP"), op.operands, strict=True)
    return struct("Spec", op, [f"using {name} = {element(operand)};" for name, operand in names])


def plan_sample(plan: Plan, kernel: Kernel[SampleSpec]) -> None:
    logits, *settings = kernel.tensors()
    u, temperature, top_k, top_p, out = (Operand.of(view, 1) for view in (*settings, *kernel.outputs))
    rows, vocabulary = logits.shape
    check_length(vocabulary)
    cluster, threads = cluster_shape(plan, rows, vocabulary)
    plan.launch(
        kernel.name,
        "kernels/ranking/sample.cuh",
        kernel.source,
        instance("Sample", "Spec", cluster, threads),
        blocks=rows * cluster,
        threads=threads,
        cluster=cluster,
        params=SampleParams(
            logits=Operand.of(logits, 2), u=u, temperature=temperature, top_k=top_k, top_p=top_p, out=out
        ),
    )


SORT = Family(SortSpec, sort_source, plan_sort)
SAMPLE = Family(SampleSpec, sample_source, plan_sample)
