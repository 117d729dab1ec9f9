"""Writes the folds of kernel.reduce, and plans its dispatches."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.codegen import BodyWriter, combination, function, held_as, type_of, wrapped
from opfuse.backends.webgpu.dispatch import adapter_of
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.kernels.tiling import FULL_GRID, THREADS, Tiling, rows_of
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import FoldOp, ReduceOp, ReduceSpec
from opfuse.dialects.kernel.fold_passes import folds_of
from opfuse.dialects.opf.layers import SEARCHES
from opfuse.dialects.values import element
from opfuse.support.elements import F32, I32

_ITEMS = 16
_FEWEST_THREADS = 64
_PARTIAL_BYTES = 16


def _is_by_extremes(fold: FoldOp) -> bool:
    return fold.option("kind") in ("max", "min") and held_as(element(fold.x)) is F32


def _flip(fold: FoldOp) -> str:
    return str(fold.option("kind") == "min").lower()


def _packed(fold: FoldOp, value: str, position: str = "0u") -> str:
    of = held_as(element(fold.x))
    if _is_by_extremes(fold):
        return f"extremes_of({value}, {_flip(fold)})"
    return f"Partial(encode_{of}({value}), {'0u, ' * (of.size < 8)}{position}, 0u)"


def _unpacked(fold: FoldOp, partial: str) -> str:
    of = held_as(element(fold.x))
    if _is_by_extremes(fold):
        return f"extreme_in({partial}, {_flip(fold)})"
    return f"decode_{of}({partial}.{'xy' if of.size == 8 else 'x'})"


def _combine(fold: FoldOp) -> list[str]:
    kind, of = fold.option("kind"), element(fold.x)
    if _is_by_extremes(fold):
        return ["return wider_extremes(first, second);"]
    searched = f"better_{type_of(of)}(first, second, a, b, {str(kind == 'argmax').lower()})"
    combined = searched if kind in SEARCHES else _packed(fold, combination(fold, of)[1])
    return [f"let a = {_unpacked(fold, 'first')};", f"let b = {_unpacked(fold, 'second')};", f"return {combined};"]


def _by_fold(head: str, cases: Iterable[Sequence[str]]) -> str:
    lines = []
    for number, case in enumerate(cases):
        lines += [f"if fold == {number}u {{", *(f"  {line}" for line in case), "}"]
    return function(f"{head} -> Partial", [*lines, "return Partial();"])


def reduce_source(op: ReduceOp) -> str:
    results, folds = range(len(op.results)), folds_of(op.body)
    given: dict[SSAValue, str] = {
        fold.result: f"position_of(known[{number}])"
        if fold.option("kind") in SEARCHES
        else wrapped(_unpacked(fold, f"known[{number}]"), element(fold.x))
        for number, fold in enumerate(folds)
    }
    writer = BodyWriter(op.body, op.body.arguments, results, given)
    identities = ([f"return {_packed(fold, combination(fold, element(fold.x))[0], '~0u')};"] for fold in folds)
    terms = (writer.lines([fold.x], [f"return {_packed(fold, writer.value(fold.x), 'position')};"]) for fold in folds)
    parts = [
        f"const FOLDS = {max(len(folds), 1)}u;",
        _by_fold("identity(fold: u32)", identities),
        _by_fold("term(fold: u32, x: Inputs, known: Folds, position: u32)", terms),
        _by_fold("combine(fold: u32, first: Partial, second: Partial)", map(_combine, folds)),
        function("body(x: Inputs, known: Folds) -> Outputs", writer.outputs(), op),
    ]
    return "\n".join(parts)


def plan_reduce(plan: Plan, kernel: Kernel[ReduceSpec]) -> None:
    adapter, axes, folds = adapter_of(plan), kernel.spec.axes, max(kernel.spec.folds, 1)
    domain = Domain.of(kernel)
    is_per_row = [number in kernel.spec.per_row for number in range(len(kernel.outputs))]
    is_narrow = domain.max_vector_width() == 8  # then instructions are the limit, so a thread takes more points
    rows = rows_of(domain, kernel.source, axes, _ITEMS * (1 + is_narrow))
    if rows.tiling.tiles > 1 and (folds > 1 or not all(is_per_row)):  # more threads may hold it in registers
        most_lanes = min(adapter.threads, 1024 if adapter.shared_bytes > 1024 * _PARTIAL_BYTES else THREADS)
        options = ((_ITEMS, 512), (2 * _ITEMS, 512), (2 * _ITEMS, 1024))
        held = (rows_of(domain, kernel.source, axes, items, min(lanes, most_lanes)) for items, lanes in options)
        if (
            rows.tiling.rows >= FULL_GRID and not rows.tiling.across
        ):  # with fewer rows in flight, they stay in the cache
            rows = rows_of(domain, kernel.source, axes, _ITEMS, most_lanes)
        rows = next((each for each in held if each.tiling.tiles == 1 and not each.tiling.across), rows)
    if rows.tiling.tiles == 1 and not rows.tiling.across:  # fewer rows then wait at each barrier
        rows = replace(rows, tiling=replace(rows.tiling, threads=max(rows.tiling.lanes, _FEWEST_THREADS)))

    def add(name: str, tiling: Tiling, known: int, chunked: View | None) -> None:
        is_split = chunked is not None and known < folds
        stage = {"KNOWN": known, "PASSES": 1 if is_split else folds - known, "SPLIT": is_split}
        results = {"PER_ROW": any(is_per_row), "PER_POINT": not all(is_per_row), "SIDE": rows.side}
        rows.domain.dispatch(
            plan,
            name,
            "reduce.wgsl",
            kernel.source,
            width=rows.width,
            indices=rows.indices,
            per_row={number: rows.side for number, flag in zip(domain.outputs, is_per_row, strict=True) if flag},
            groups=tiling.groups,
            threads=tiling.threads,
            operands={"chunked": Operand(chunked, 4, is_split)} if chunked else {},
            scalars=tiling.scalars(),
            constants={
                **tiling.constants(),
                "IN_REGISTERS": chunked is None and tiling.tiles <= 1,
                **stage,
                **results,
                **tiling.tree_constants(),
            },
            shared_bytes=tiling.tree_bytes(_PARTIAL_BYTES),
        )

    if not rows.tiling.should_split:
        add(kernel.name, rows.tiling, 0, None)
        return
    split = rows.tiling.split(4 * FULL_GRID)
    chunked = plan.allocate([folds, split.rows * rows.side, split.chunks, 4], I32)
    for fold in range(folds):
        add(f"{kernel.name}_chunks", split, fold, chunked)
    add(kernel.name, replace(split, chunks=1) if all(is_per_row) else split, folds, chunked)


REDUCE = Family(ReduceSpec, reduce_source, plan_reduce)
