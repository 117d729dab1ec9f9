"""Plans a grouped kernel.gemm. Sizes alone decide the plan, so that one graph serves any offsets."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.gemm import mainloop, reduction, tiled
from opfuse.backends.cuda.kernels.gemm.grouped.groups import Grouped, GroupParams
from opfuse.backends.cuda.kernels.gemm.grouped.tensor_cores import can_gather, interleaved, launch_grouped
from opfuse.backends.cuda.kernels.gemm.problem import Problem
from opfuse.backends.cuda.kernels.gemm.strided import StridedParams
from opfuse.backends.cuda.kernels.gemm.tensor_cores import launch_ampere, sizes_of
from opfuse.backends.cuda.kernels.gemm.tiles import Tiling
from opfuse.backends.cuda.kernels.map.family import addressable, plan_points
from opfuse.backends.cuda.params import Struct
from opfuse.dialects.kernel import GemmSpec
from opfuse.dialects.kernel.loads import Load, Subscript
from opfuse.support.elements import Element

_HEADER = "kernels/gemm/grouped/grouped_sm80.cuh"
_MIN_INTERLEAVED = 256  # columns, so that the second half of a tile starts inside the matrix
_GATHER = """struct Body {{
  using Inputs = Types<{element}, {index}>;
  using Outputs = Types<{element}>;
  template <class Point> static DEV void apply(Point& at) {{
    const i64 index = read<1>(at);
    write<0>(at, load<0, 0>(at, index < 0 ? index : index / {repeats}, coordinate<1>(at)));
  }}
}};"""


class GroupedTiledParams(Struct):
    product: Annotated[StridedParams, "typename Tiled::Params"]
    groups: Annotated[GroupParams, "typename Table::Params"]


def _with_a(grouped: Grouped, a: View) -> Grouped:
    problem = replace(grouped.problem, a=a.broadcast(grouped.problem.a.shape))
    return replace(grouped, problem=problem, source=a, rows=None, repeats=1)


def gathered_first(plan: Plan, grouped: Grouped) -> Grouped:
    """Returns the product with any gather of its rows done by a launch of its own."""
    if grouped.rows is None:
        return grouped
    a = plan.allocate_aligned_rows((grouped.m, grouped.problem.k), grouped.source.element)
    domain = Domain(a.shape, (grouped.source, grouped.rows.with_axis(1).broadcast(a.shape), a), 2, (1, 2), True)
    source = _GATHER.format(element=a.element, index=grouped.rows.element, repeats=grouped.repeats)
    plan_points(plan, "gather_rows", source, "Body", domain, [Load(0, (Subscript((0,)), Subscript((1,), 1, 0)))])
    return _with_a(grouped, a)


def _layout_of_b(plan: Plan, problem: Problem) -> bool | None:
    """Returns whether B is K-major, or None if the tensor cores' kernels cannot read it where it is."""
    whole, trial = interleaved(problem), Plan(plan.device, lambda *_: None)
    is_interleaved = whole is not None and plan.device.is_hopper and whole.shape[2] >= _MIN_INTERLEAVED
    _, is_k_major = mainloop.lay_out(trial, [whole] if whole and is_interleaved else problem.b)
    return None if trial.buffers else is_k_major


def _launch_tiled(plan: Plan, grouped: Grouped) -> None:
    """Adds the GEMM for any type and strides, with the config that suits a batch of groups of the usual size."""
    problem, used = grouped.problem, max(round(grouped.usual_tile_rows(grouped.m)), 1)
    usual = replace(problem, a=replace(problem.a, shape=(used, 1, ceil_div(grouped.m, used), problem.k)))
    config, _ = min((each for each in tiled.estimates(usual, plan.device) if each[0].splits == 1), key=lambda x: x[1])
    config = replace(config, staged=())  # its loads may be wide along the rows
    columns = config.n // len(problem.b)
    across = ceil_div(problem.domain[3], columns)
    a, b = config.layouts(problem)  # a group may start at any row, so no vector of A lies along them
    product = StridedParams.of(problem, 0, 1, config.depth, goes_down=False)
    plan.launch(
        f"{problem.name}_grouped_{config.m}x{config.n}",
        _HEADER,
        problem.source,
        instance(
            "GroupedTiledGemm",
            config.instance(problem, [a if a.is_k_major else replace(a, width=1), b]),
            grouped.table,
            columns,
        ),
        blocks=grouped.most_tile_rows(config.m) * across,
        threads=config.threads,
        shared_bytes=max(config.shared_bytes(problem), grouped.table_bytes),
        params=GroupedTiledParams(product=product, groups=grouped.params(config.m, across)),
    )


def _plan_without_groups(plan: Plan, grouped: Grouped) -> None:
    """Runs the epilogue on products of 0."""
    problem = grouped.problem
    shape, by_group = (1, *problem.domain[1:]), grouped.inputs_by_group

    def zeros(of: Element) -> View:
        return plan.allocate([1], of, np.zeros(1, of.dtype)).broadcast(shape)

    inputs = [zeros(x.element) if by_group >> n & 1 else replace(x, shape=shape) for n, x in enumerate(problem.inputs)]
    outputs, a = [replace(x, shape=shape) for x in problem.outputs], replace(problem.a, shape=(*shape[:3], 0))
    products = [zeros(problem.result.compute)] * len(problem.b)
    reduction.launch(plan, replace(problem, a=a, inputs=inputs, outputs=outputs), products, 1)


def plan_grouped(plan: Plan, kernel: Kernel[GemmSpec]) -> None:
    grouped = Grouped.of(kernel)
    problem, step = grouped.problem, plan.steps[-1]
    if not grouped.groups:
        _plan_without_groups(plan, grouped)
        return
    weights = sum(view.distinct_bytes for view in problem.b) * grouped.usual_tile_rows(grouped.m) / grouped.groups
    step.flops = problem.flops // grouped.groups
    step.bytes = round(weights) + sum(view.distinct_bytes for view in (grouped.source, *problem.operands))
    suits_tensor_cores = (
        mainloop.can_multiply(problem, plan.device.tf32) and 0 < max(problem.domain[3], problem.k) < 2**30
    )
    b_is_k_major = _layout_of_b(plan, problem) if suits_tensor_cores and problem.k else None
    if b_is_k_major is None or not plan.device.is_hopper or not can_gather(grouped):
        grouped = gathered_first(plan, grouped)
    if b_is_k_major is None:
        _launch_tiled(plan, grouped)
        return
    if grouped.rows is None:
        grouped = _with_a(grouped, addressable(plan, grouped.source))
    if plan.device.is_hopper:
        launch_grouped(plan, grouped, b_is_k_major)
    else:
        tiling, sizes = Tiling(128, 128), sizes_of(plan, grouped.problem, True, b_is_k_major)
        tiles = grouped.scheduler(tiling, sizes, 2 * plan.device.multiprocessors)
        launch_ampere(plan, [grouped.problem], tiling, sizes, replace(tiles, header=_HEADER))
