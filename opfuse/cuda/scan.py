"""Launches for kernel.scan."""

from opfuse.cuda.maps import reshape, zeroed_words
from opfuse.cuda.plan import Kernel, Plan, ceil_div, instance, operands_words
from opfuse.cuda.views import merge_axes

_ROW_THREADS = 128
_TILE_WARPS = 16


def plan_scan(plan: Plan, kernel: Kernel) -> None:
    (x,), (out,) = kernel.tensors(), kernel.outputs
    axis = kernel.settings.get("axis")
    if axis is None:
        x, axis = reshape(plan, x, out.shape), 0
    order = [*(other for other in range(len(x.shape)) if other != axis), axis]
    along = slice(None, None, -1 if kernel.settings.get("reverse") else 1)
    x, out = merge_axes([view.sliced(axis, along).permuted(order) for view in (x, out)], 0, len(order) - 1)
    axes, length = len(x.shape) - 1, x.shape[-1]
    rows = x.count // length

    widest = max(x.element.size, out.element.size)
    width = min(16 // widest, 8)  # elements in one access, as WarpSpan has it
    is_aligned = all(view.has_aligned_rows(width * view.element.size) for view in (x, out))
    vectors = (16 if widest == 8 else 32) // width
    state = None
    if abs(out.strides[-1]) > 1 and (length <= 64 or rows >= 32 * plan.machine.multiprocessors):
        strategy, template = "columns", instance("ScanColumns", "Spec", axes)
        threads, blocks = _ROW_THREADS, ceil_div(rows, _ROW_THREADS)
    elif length <= 32 * width * vectors or rows >= 16 * plan.machine.multiprocessors:
        vectors = 1 if length <= 32 * width else vectors
        strategy, template = "rows", instance("ScanRows", "Spec", axes, vectors, is_aligned)
        threads, blocks = _ROW_THREADS, ceil_div(rows * 32, _ROW_THREADS)
    else:
        warps = _TILE_WARPS
        strategy, template = "tiles", instance("ScanTiles", "Spec", axes, vectors, warps, is_aligned)
        threads = 32 * warps
        blocks = rows * ceil_div(length, threads * width * vectors)
        if blocks > rows:
            state = zeroed_words(plan, 2 + 2 * blocks)
    plan.launch(
        f"{kernel.name}_{strategy}",
        "scan.cuh",
        kernel.source,
        template,
        blocks=blocks,
        threads=threads,
        words=[rows, length, *operands_words([x, out], axes + 1), state],
        is_tuned=is_aligned,
    )
