"""Launches for kernel.sort and kernel.sample."""

from opfuse.backends.base.plan import Kernel, Plan, ceil_div, instance, operand_words, operands_words, power_of_two
from opfuse.backends.base.views import View, merge_axes
from opfuse.support.elements import I64
from opfuse.support.errors import OpfuseError

_ITEMS_PER_THREAD = 8


def _check_length(length: int) -> None:
    if length >= 2**31:
        raise OpfuseError(f"expected rows short enough for i32 indices, got {length:,} elements")


def _team(plan: Plan, rows: int, length: int) -> tuple[int, int]:
    """The blocks and threads for one row: as many as keep the card busy."""
    threads = 1024 if length > 8192 else 256
    idle = power_of_two(plan.device.multiprocessors // rows + 1) // 2 if plan.device.is_hopper else 1
    team = max(min(idle, power_of_two(ceil_div(length, _ITEMS_PER_THREAD * threads)), plan.device.max_cluster), 1)
    # Sixteen blocks fit in any part of any Hopper only if two can share a multiprocessor.
    return (team, 512) if team > 8 and rows <= 4 else (min(team, 8), threads)


def plan_sort(plan: Plan, kernel: Kernel) -> None:
    views = [*kernel.tensors(), *kernel.outputs]
    axis = kernel.settings["axis"] % len(views[0].shape)
    order = [*(other for other in range(len(views[0].shape)) if other != axis), axis]
    x, values, indices = merge_axes([view.permuted(order) for view in views], 0, len(order) - 1)
    rank, length, kept = len(x.shape), x.shape[-1], values.shape[-1]
    rows, item_words = x.count // length, 2 if x.element.size == 8 else 1
    _check_length(length)
    threads = 512 // item_words if length > 1024 else 128
    source: View | None = None
    if length > threads * _ITEMS_PER_THREAD and kept <= length // 4:
        source, length = plan.allocate([rows, kept, item_words], I64), kept
        _plan_selection(plan, kernel, x, source)
        threads = threads if length > 1024 else 128

    tile = threads * _ITEMS_PER_THREAD
    stretch = min(max(power_of_two(length), _ITEMS_PER_THREAD), tile)
    blocks = ceil_div(rows * stretch, tile) * ceil_div(length, tile)
    spare: View | None = None
    while True:
        target = None if stretch >= length else spare or plan.allocate([rows, length, item_words], I64)
        plan.launch(
            f"{kernel.name}_{'tiles' if stretch <= tile else 'merge'}",
            "kernels/ranking/sort.cuh",
            kernel.source,
            instance("SortTiles" if stretch <= tile else "MergeStretches", "Spec", rank, threads),
            blocks=blocks,
            threads=threads,
            words=[*operands_words([x, values, indices], rank), source, target, rows, length, stretch],
        )
        if target is None:
            return
        source, spare, stretch = target, source, 2 * stretch


def _plan_selection(plan: Plan, kernel: Kernel, x: View, target: View) -> None:
    rows, kept, _ = target.shape
    team, threads = _team(plan, rows, x.shape[-1])
    plan.launch(
        f"{kernel.name}_select",
        "kernels/ranking/select.cuh",
        kernel.source,
        instance("SelectFirst", "Spec", len(x.shape), team, threads),
        blocks=rows * team,
        threads=threads,
        cluster=team,
        words=[*operand_words(x, len(x.shape)), target, kept],
    )


def plan_sample(plan: Plan, kernel: Kernel) -> None:
    logits, *settings = kernel.tensors()
    rows, vocabulary = logits.shape
    _check_length(vocabulary)
    team, threads = _team(plan, rows, vocabulary)
    plan.launch(
        kernel.name,
        "kernels/ranking/sample.cuh",
        kernel.source,
        instance("Sample", "Spec", team, threads),
        blocks=rows * team,
        threads=threads,
        cluster=team,
        words=[*operand_words(logits, 2), *operands_words([*settings, *kernel.outputs], 1)],
    )
