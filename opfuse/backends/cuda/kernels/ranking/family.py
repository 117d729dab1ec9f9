"""Writes the options of kernel.sort and kernel.sample as a C++ `Spec`, and plans their launches."""

from typing import Annotated

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View, merge_axes
from opfuse.backends.cuda.codegen import flags, instance, struct
from opfuse.backends.cuda.params import Operand, Struct
from opfuse.dialects.kernel import SampleOp, SampleSpec, SortOp, SortSpec
from opfuse.dialects.values import element
from opfuse.support.elements import I64
from opfuse.support.errors import OpfuseError

_ITEMS_PER_THREAD = 8


class SortParams(Struct):
    x: Annotated[Operand, "Operand<RANK>"]
    values: Annotated[Operand, "Operand<RANK>"]
    indices: Annotated[Operand, "Operand<RANK>"]
    source: Annotated[View | None, "const Item*"]  # [rows, length]; None to read x
    target: Annotated[View | None, "Item*"]  # [rows, length]; None to write the values and indices
    rows: int
    length: int
    sorted: int  # the length of the sorted runs after this launch: a power of two


class RadixSelectParams(Struct):
    x: Annotated[Operand, "Operand<RANK>"]
    target: Annotated[View, "typename Keys::Item*"]  # [rows, k]
    k: int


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


def _check_length(length: int) -> None:
    if length >= 2**31:
        raise OpfuseError(f"expected rows short enough for i32 indices, got {length:,} elements")


def _launch_shape(plan: Plan, rows: int, length: int) -> tuple[int, int]:
    """Returns the cluster size and the block size for one row. With few rows, larger clusters fill the GPU."""
    threads = 1024 if length > 8192 else 256
    idle = power_of_two(plan.device.multiprocessors // rows + 1) // 2 if plan.device.is_hopper else 1
    cluster = max(min(idle, power_of_two(ceil_div(length, _ITEMS_PER_THREAD * threads)), plan.device.max_cluster), 1)
    # A cluster of 16 fits every GPC of every Hopper only if two blocks can share a multiprocessor.
    return (cluster, 512) if cluster > 8 and rows <= 4 else (min(cluster, 8), threads)


def plan_sort(plan: Plan, kernel: Kernel[SortSpec]) -> None:
    """Plans a tile sort and then merge passes. A top-k of a long row first selects the k items to sort."""
    views = [*kernel.tensors(), *kernel.outputs]
    axis = kernel.spec.axis % len(views[0].shape)
    order = [*(other for other in range(len(views[0].shape)) if other != axis), axis]
    x, values, indices = merge_axes([view.permuted(order) for view in views], 0, len(order) - 1)
    rank, length, kept = len(x.shape), x.shape[-1], values.shape[-1]
    rows, item_words = x.count // length, 2 if x.element.bits == 64 else 1
    _check_length(length)
    threads = 512 // item_words if length > 1024 else 128
    source: View | None = None
    if length > threads * _ITEMS_PER_THREAD and kept <= length // 4:
        source, length = plan.allocate([rows, kept, item_words], I64), kept
        _plan_selection(plan, kernel, x, source)
        threads = threads if length > 1024 else 128

    tile = threads * _ITEMS_PER_THREAD
    run_length = min(max(power_of_two(length), _ITEMS_PER_THREAD), tile)
    blocks = ceil_div(rows * run_length, tile) * ceil_div(length, tile)
    spare: View | None = None
    while True:
        target = None if run_length >= length else spare or plan.allocate([rows, length, item_words], I64)
        plan.launch(
            f"{kernel.name}_{'tiles' if run_length <= tile else 'merge'}",
            "kernels/ranking/sort.cuh",
            kernel.source,
            instance("SortTiles" if run_length <= tile else "MergeRuns", "Spec", rank, threads),
            blocks=blocks,
            threads=threads,
            params=SortParams(
                x=Operand.of(x, rank),
                values=Operand.of(values, rank),
                indices=Operand.of(indices, rank),
                source=source,
                target=target,
                rows=rows,
                length=length,
                sorted=run_length,
            ),
        )
        if target is None:
            return
        source, spare, run_length = target, source, 2 * run_length


def _plan_selection(plan: Plan, kernel: Kernel[SortSpec], x: View, target: View) -> None:
    rows, kept, _ = target.shape
    cluster, threads = _launch_shape(plan, rows, x.shape[-1])
    plan.launch(
        f"{kernel.name}_select",
        "kernels/ranking/select.cuh",
        kernel.source,
        instance("RadixSelect", "Spec", len(x.shape), cluster, threads),
        blocks=rows * cluster,
        threads=threads,
        cluster=cluster,
        params=RadixSelectParams(x=Operand.of(x, len(x.shape)), target=target, k=kept),
    )


def plan_sample(plan: Plan, kernel: Kernel[SampleSpec]) -> None:
    logits, *settings = kernel.tensors()
    u, temperature, top_k, top_p, out = (Operand.of(view, 1) for view in (*settings, *kernel.outputs))
    rows, vocabulary = logits.shape
    _check_length(vocabulary)
    cluster, threads = _launch_shape(plan, rows, vocabulary)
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
