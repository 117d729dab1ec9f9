"""Launches for kernel.map and kernel.reduce, and the copies that other kernels need."""

import math
from collections.abc import Sequence

from opfuse.cuda.plan import MAX_BLOCKS, Kernel, Plan, TensorMap, ceil_div, instance, operands_words
from opfuse.cuda.views import View, merge_axes
from opfuse.support.elements import I64

_MAP_THREADS, _MAP_POINTS = 256, 4


def _split(kernel: Kernel) -> tuple[tuple[int, ...], list[View | int], list[int]]:
    """The domain; the operands, those read at the point broadcast to it; and which those are."""
    pointwise: list[int] = kernel.settings["pointwise"]
    operands = [*kernel.inputs[: kernel.settings["inputs"]], *kernel.outputs]
    domain = tuple(size for size in kernel.inputs[kernel.settings["inputs"] :] if isinstance(size, int))
    for number in pointwise:
        view = operands[number]
        assert isinstance(view, View)
        operands[number] = view.broadcast(domain)
    return domain, operands, pointwise


def _merge(operands: list[View | int], which: Sequence[int], first: int, last: int) -> tuple[int, ...]:
    """Merges axes of the chosen operands, in place, and returns their new shape."""
    merged = merge_axes([view for number in which if isinstance(view := operands[number], View)], first, last)
    for number, view in zip(which, merged, strict=True):
        operands[number] = view
    return merged[0].shape


def plan_map(plan: Plan, kernel: Kernel) -> None:
    domain, operands, pointwise = _split(kernel)
    if not kernel.settings.get("coordinates") and pointwise:
        domain = _merge(operands, pointwise, 0, len(domain))
    _launch_map(plan, kernel.name, kernel.source, "Body", domain or (1,), operands)


def _launch_map(
    plan: Plan, name: str, source: str, body: str, domain: Sequence[int], operands: Sequence[View | int]
) -> None:
    count = math.prod(domain)
    rank = max(len(domain), *(len(view.shape) for view in operands if isinstance(view, View)))
    plan.launch(
        name,
        "map.cuh",
        source,
        instance("Map", body, len(domain), rank, "u32" if count < 2**31 else "u64"),
        blocks=ceil_div(count, _MAP_THREADS * _MAP_POINTS),
        threads=_MAP_THREADS,
        words=[count, *domain, *operands_words(operands, rank)],
    )


def copy(plan: Plan, source: View, target: View) -> View:
    views = merge_axes([source, target], 0, len(source.shape))
    bits = f"u{8 * source.element.size}"
    _launch_map(plan, "copy", "", instance("Copy", bits), views[0].shape, views)
    return target


def contiguous_copy(plan: Plan, source: View) -> View:
    return copy(plan, source, plan.allocate(source.shape, source.element))


def reshape(plan: Plan, source: View, shape: Sequence[int]) -> View:
    """A view if the strides allow it, and otherwise a copy."""
    view = source.reshaped(shape) or contiguous_copy(plan, source).reshaped(shape)
    assert view is not None
    return view


def addressable(plan: Plan, source: View) -> View:
    """The view itself if TMA can read it, and otherwise a copy with padded rows."""
    if TensorMap.can_address(source):
        return source
    return copy(plan, source, plan.allocate_aligned_rows(source.shape, source.element))


def zeroed_words(plan: Plan, count: int) -> View:
    words = plan.allocate([count], I64)
    _launch_map(plan, "clear", "", "Clear", [count], [words])
    return words


def plan_reduce(plan: Plan, kernel: Kernel) -> None:
    domain, operands, pointwise = _split(kernel)
    axes: list[int] = kernel.settings["axes"]
    order = [axis for axis in range(len(domain)) if axis not in axes] + axes
    for number in pointwise:
        view = operands[number]
        assert isinstance(view, View)
        operands[number] = view.permuted(order)
    outer = len(domain) - len(axes)
    inner = len(_merge(operands, pointwise, outer, len(domain))) - outer
    sizes = _merge(operands, pointwise, 0, outer)
    rows, length = math.prod(sizes[:-inner]), math.prod(sizes[-inner:])

    row_threads = 32 if length <= 512 else 256 if length <= 16384 else 1024
    threads = max(row_threads, 128)
    plan.launch(
        kernel.name,
        "reduce.cuh",
        kernel.source,
        instance("Reduce", "Body", len(sizes) - inner, inner, row_threads),
        blocks=min(ceil_div(rows * row_threads, threads), MAX_BLOCKS),
        threads=threads,
        words=[rows, length, *sizes, *operands_words(operands, len(sizes))],
    )
