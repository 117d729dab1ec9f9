"""Plans the dispatches of kernel.sort and kernel.sample."""

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View, merge_axes
from opfuse.backends.webgpu.codegen import type_of
from opfuse.backends.webgpu.dispatch import adapter_of, dispatch
from opfuse.backends.webgpu.kernels.tiling import THREADS, Tiling
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import SampleOp, SampleSpec, SortOp, SortSpec
from opfuse.dialects.values import element
from opfuse.support.elements import I32

_TILE_BYTES = 16 << 10
_MERGE_SHARE = 8


def order_source(is_descending: bool) -> str:
    return f"const DESCENDING = {str(is_descending).lower()};"


def sort_source(op: SortOp) -> str:
    return order_source(op.descending is not None)


def _by_rows(view: View, axis: int, is_written: bool = False) -> Operand:
    others = [other for other in range(len(view.shape)) if other != axis]
    (merged,) = merge_axes([view.permuted([*others, axis])], 0, len(others))
    return Operand(merged, is_written=is_written, flattened=len(merged.shape) - 1)


def plan_sort(plan: Plan, kernel: Kernel[SortSpec]) -> None:
    """Plans a sort of tiles, and then a merge for each doubling.

    A top-k keeps only the first k of each run. While that makes runs much shorter than a tile, it sorts tiles again.
    """
    (given,), axis = kernel.tensors(), kernel.spec.axis % len(kernel.outputs[0].shape)
    x, (values, indices) = _by_rows(given, axis), (_by_rows(view, axis, True) for view in kernel.outputs)
    length, wanted, words = given.shape[axis], values.view.shape[-1], 4 if given.element.size == 8 else 2
    rows, most = given.count // length, _TILE_BYTES // (4 * words)
    types = {"WORDS": words, "ITEM": f"vec{words}u", "ELEMENT": given.element, "POSITION": indices.view.element}
    source: View | None = None
    kept = 0  # the length of the source's runs
    while True:
        is_merge = kept > most // 4
        span = kept if is_merge else min(power_of_two(length), most)
        tile, run_count = max(span, 2 * THREADS), ceil_div(length, 2 * span if is_merge else span)
        kept = min(2 * span if is_merge else span, wanted)
        runs = plan.allocate([rows, run_count * kept, words], I32) if run_count > 1 else None
        operands = {"runs": Operand(runs, words, True)} if runs else {"values": values, "indices": indices}
        operands |= ({"source": Operand(source, words)} if source else {}) | ({} if source and runs else {"x": x})
        shares = rows * run_count * ceil_div(kept, _MERGE_SHARE)
        share = {"SHARE": _MERGE_SHARE} if is_merge else {"TILE": tile}
        dispatch(
            plan,
            f"{kernel.name}_{'merge' if is_merge else 'tiles'}",
            "sort.wgsl",
            kernel.source,
            groups=ceil_div(shares, THREADS) if is_merge else ceil_div(rows, tile // span) * run_count,
            threads=THREADS,
            operands=operands,
            scalars={"rows": rows, "length": length, "span": span, "kept": kept, "run_count": run_count},
            constants={"MERGE": is_merge, **share, "FIRST": source is None, "LAST": runs is None, **types},
            shared_bytes=0 if is_merge else 4 * words * tile,
        )
        if runs is None:
            return
        source, length = runs, run_count * kept


def sample_source(op: SampleOp) -> str:
    """Names the operands' types, so that one which the adapter lacks is found before any call."""
    return "\n".join(f"alias Operand{number} = {type_of(element(each))};" for number, each in enumerate(op.operands))


def plan_sample(plan: Plan, kernel: Kernel[SampleSpec]) -> None:
    given = dict(zip(("logits", "u", "temperature", "top_k", "top_p"), kernel.tensors(), strict=True))
    (rows, vocabulary), real, adapter = given["logits"].shape, given["logits"].element.compute, adapter_of(plan)
    threads = 1024 if vocabulary > 8192 and adapter.threads >= 1024 and adapter.shared_bytes >= 32 << 10 else THREADS
    tiling, index_bits = Tiling(rows, vocabulary, threads, 1, threads=threads), max(vocabulary - 1, 1).bit_length()
    adapter.check_turns((2 * real.size + 5) * (tiling.tiles + 512))
    placeholders = ("LOGIT", "UNIFORM", "TEMPERATURE", "TOPK", "TOPP")
    types = {name: view.element for name, view in zip(placeholders, given.values(), strict=True)}
    dispatch(
        plan,
        kernel.name,
        "sample.wgsl",
        kernel.source,
        groups=rows,
        threads=threads,
        operands={**{name: Operand(view) for name, view in given.items()}, "out": Operand(kernel.outputs[0], 1, True)},
        scalars={
            "unit": 2.0 ** (63 - index_bits),
            "spare_bits": 32 - index_bits,
            "index_bytes": ceil_div(index_bits, 8),
        },
        constants={
            **tiling.constants(),
            **tiling.tree_constants(),
            **types,
            "KEY_BYTES": real.size,
            "REAL": real,
            "SIGNED": type_of(given["top_k"].element),
        },
        shared_bytes=tiling.tree_bytes(16) + 2048 + 32,
    )


SORT = Family(SortSpec, sort_source, plan_sort)
SAMPLE = Family(SampleSpec, sample_source, plan_sample)
