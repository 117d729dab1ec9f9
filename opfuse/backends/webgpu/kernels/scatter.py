"""Plans the dispatches of kernel.scatter_reduce: a sort of the indices, and then a gather of the updates."""

from dataclasses import replace

from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.webgpu.codegen import combination, function, type_of
from opfuse.backends.webgpu.dispatch import adapter_of
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.kernels.ranking import order_source, plan_sort
from opfuse.backends.webgpu.kernels.tiling import FULL_GRID, THREADS, Tiling
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects.kernel import ScatterReduceOp, ScatterReduceSpec, SortSpec
from opfuse.dialects.values import element, rank
from opfuse.support.elements import I32

_UPDATES_PER_THREAD = 16


def scatter_source(op: ScatterReduceOp) -> str:
    of, axis = element(op.x), op.axis_of(op.x)
    identity, combined = combination(op, of)
    at = ", ".join("along" if other == axis else f"x.at{other}" for other in range(rank(op.x)))
    parts = [
        f"alias Partial = {type_of(of)};",
        function("identity() -> Partial", [f"return {identity};"]),
        function("combine(fold: u32, a: Partial, b: Partial) -> Partial", [f"return {combined};"], op),
        function("own_index(x: Inputs) -> u32", [f"return x.at{axis};"]),
        *(
            function(f"{name}_along(x: Inputs, along: u32) -> u32", [f"return {name}_at({at});"])
            for name in ("sorted", "order", "updates")
        ),
    ]
    return "\n".join(parts)


def plan_scatter(plan: Plan, kernel: Kernel[ScatterReduceSpec]) -> None:
    (x, indices, updates), (out,), axis = kernel.tensors(), kernel.outputs, kernel.spec.axis
    if not (count := updates.shape[axis]):
        plan.copy(x, out)
        return
    indices = indices.broadcast(updates.shape)
    shape = [
        size if stride or other == axis else 1
        for other, (size, stride) in enumerate(zip(updates.shape, indices.strides, strict=True))
    ]
    in_order, order = plan.allocate(shape, indices.element), plan.allocate(shape, I32)
    sort = Kernel(
        f"{kernel.name}_sort",
        order_source(False),
        SortSpec(axis=axis),
        [replace(indices, shape=tuple(shape))],
        [in_order, order],
    )
    plan_sort(plan, sort)

    # Each element gets threads for the updates that it has on average, or more if the GPU would be idle.
    wanted = max(count // (x.shape[axis] * _UPDATES_PER_THREAD), min(count // 64, THREADS * FULL_GRID // out.count))
    tiling = Tiling(out.count, 1, min(power_of_two(wanted), THREADS), 1)
    adapter_of(plan).check_turns(2 * ceil_div(count, tiling.lanes) + 64)
    domain = Domain(out.shape, (x, out), 1, (0, 1)).with_axis_coordinates()
    domain = domain.changed(lambda view: view.with_axis(len(out.shape)))
    domain.dispatch(
        plan,
        kernel.name,
        "scatter.wgsl",
        kernel.source,
        width=1,
        indices=(range(len(out.shape)), [len(out.shape)]),
        groups=tiling.groups,
        threads=tiling.threads,
        operands={"sorted": Operand(in_order), "order": Operand(order), "updates": Operand(updates)},
        scalars={**tiling.scalars(), "updates_along": count},
        constants={**tiling.constants(), **tiling.tree_constants(), "ELEMENT": x.element, "KEY": indices.element},
        shared_bytes=tiling.tree_bytes(8),
    )


SCATTER_REDUCE = Family(ScatterReduceSpec, scatter_source, plan_scatter)
